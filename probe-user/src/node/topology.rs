//! Decides which namespaces belong to the node.
//!
//! A namespace is placed from the inside out, by following its veth to the other end. That costs the same
//! however many pods there are.

use std::{cell::OnceCell, fs::File, io, net::IpAddr, os::fd::AsRawFd};

use nix::{libc, sys::socket::SockProtocol};

use super::{
    host::HostRoot,
    namespaces::{self, Index},
    netlink::{Attributes, Netlink, attribute},
    network, pods,
};
use crate::model::{
    event::Namespace,
    network::{Link, Network},
    node::{Attachment, Place},
    target::is_link_local,
};

const MAX_NESTING: usize = 4;
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;

pub struct Topology {
    pub node: Namespace,
    pub index: Index,
    host: HostRoot,
    own: OnceCell<Network>,
    /// A node that loses its default route does not gain the outside world as a pod.
    former_uplinks: Vec<u32>,
}

impl Topology {
    pub fn new(node: Namespace, host: HostRoot) -> Self {
        let mut topology =
            Self { node, index: Index::default(), host, own: OnceCell::new(), former_uplinks: Vec::new() };
        topology.former_uplinks = topology.own().uplinks().map(|link| link.index).collect();
        topology
    }

    /// Makes the next question read the node's own wiring again.
    pub fn forget(&mut self) {
        self.own.take();
    }

    pub fn own(&self) -> &Network {
        self.own.get_or_init(|| network::wiring().unwrap_or_default())
    }

    /// The node itself, then its pods.
    pub fn places(&mut self) -> Vec<Place> {
        self.index.rescan();
        let others = self.index.all().into_iter().filter(|namespace| *namespace != self.node);
        let namespaces: Vec<Namespace> = [self.node].into_iter().chain(others).collect();
        namespaces.into_iter().filter_map(|namespace| self.place(namespace)).collect()
    }

    pub fn place(&mut self, namespace: Namespace) -> Option<Place> {
        if namespace == self.node {
            return Some(Place { namespace, addresses: usable_addresses(self.own()), ..Place::default() });
        }
        self.index.open(namespace)?;
        let mut place = self.trace_out(namespace, &mut Vec::new())?;
        // A container inside a pod goes by that pod's name.
        let outermost = place.attachments.last()?.namespace;
        place.pod = pods::name_of_namespace(&self.host, self.index.processes(outermost), &place.addresses);
        Some(place)
    }

    fn trace_out(&mut self, namespace: Namespace, inner: &mut Vec<Namespace>) -> Option<Place> {
        let (path, file) = self.index.open_known(namespace).filter(|_| inner.len() < MAX_NESTING)?;
        let wiring = namespaces::within(&file, network::wiring).ok()?;
        let defaults: Vec<u32> = wiring.uplinks().map(|link| link.index).collect();
        let mut links: Vec<&Link> =
            wiring.links.iter().filter(|link| link.peer_namespace.is_some()).collect();
        links.sort_by_key(|link| !defaults.contains(&link.index));
        inner.push(namespace);
        let mut found = None;
        for link in links {
            let (Some(parent), Some(parent_device)) = (self.far_side(&file, link), link.peer) else {
                continue;
            };
            let outer = if parent == self.node {
                if self.is_beyond_uplink(parent_device, &wiring) {
                    found = None;
                    break;
                }
                Some(Vec::new())
            } else if found.is_some() || inner.contains(&parent) {
                None
            } else {
                self.trace_out(parent, inner).map(|place| place.attachments)
            };
            if let (None, Some(outer)) = (&found, outer) {
                let handle = path.to_string_lossy().into_owned();
                let own = Attachment { namespace, handle, device: link.index, parent, parent_device };
                found = Some([vec![own], outer].concat());
            }
        }
        inner.pop();
        Some(Place { namespace, attachments: found?, pod: None, addresses: usable_addresses(&wiring) })
    }

    /// Whether the namespace with `wiring`, which the node reaches by `device`, is the outside world.
    fn is_beyond_uplink(&self, device: u32, wiring: &Network) -> bool {
        let own = self.own();
        let is_uplink = |link: &Link| {
            link.index == device || (link.peer == Some(device) && link.peer_namespace.is_none())
        };
        let enslaved = own.routing_link(device).filter(|link| link.kind != "bridge").map(|link| link.index);
        let mut gateways =
            own.routes.iter().filter(|route| route.is_default()).filter_map(|route| route.gateway);
        self.former_uplinks.contains(&device)
            || own.uplinks().any(|link| is_uplink(link) || Some(link.index) == enslaved)
            || gateways.any(|gateway| !is_link_local(gateway) && wiring.owner_of(gateway).is_some())
            || (own.uplinks().next().is_none() && wiring.uplinks().next().is_none())
    }

    /// The namespace that holds the other end of `link`.
    fn far_side(&mut self, namespace: &File, link: &Link) -> Option<Namespace> {
        let netlink = namespaces::within(namespace, || Netlink::open(SockProtocol::NetlinkRoute)).ok()?;
        let is_far_side = |file: &File| id_of(&netlink, file).ok() == link.peer_namespace;
        if is_far_side(&File::open("/proc/thread-self/ns/net").ok()?) {
            return Some(self.node);
        }
        self.index
            .all()
            .into_iter()
            .find(|other| self.index.open_known(*other).is_some_and(|(_, file)| is_far_side(&file)))
    }
}

/// The id by which the socket's namespace knows `other`.
fn id_of(netlink: &Netlink, other: &File) -> io::Result<i32> {
    let request = [vec![0; 4], attribute(NETNSA_FD, &other.as_raw_fd().to_ne_bytes())].concat();
    let reply = netlink.get(libc::RTM_GETNSID, &request)?;
    let id = Attributes::after(&reply, 4).native(NETNSA_NSID).map(|id| id as i32);
    id.filter(|id| *id >= 0).ok_or(io::ErrorKind::NotFound.into())
}

/// The addresses that a client here could send from, those of the uplinks first.
fn usable_addresses(wiring: &Network) -> Vec<IpAddr> {
    const MAX_ADDRESSES: usize = 32;
    let mut links: Vec<&Link> = wiring.uplinks().collect();
    let uplinks: Vec<u32> = links.iter().map(|link| link.index).collect();
    links.extend(
        wiring
            .links
            .iter()
            .filter(|link| !link.loopback && link.kind != "dummy" && !uplinks.contains(&link.index)),
    );
    let addresses = links.into_iter().flat_map(|link| &link.addresses).map(|own| own.addr());
    addresses.filter(|address| address.is_ipv4() || !is_link_local(*address)).take(MAX_ADDRESSES).collect()
}
