//! Decides which namespaces belong to the node.
//!
//! A namespace is placed from the inside out, by following its veth to the other end. That costs the same
//! however many pods there are.

use std::{
    cell::OnceCell,
    collections::HashSet,
    fs::File,
    io,
    net::IpAddr,
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use nix::{libc, sys::socket::SockProtocol};
use probe_model::{
    event::Namespace,
    network::{Link, Network},
    node::{Attachment, Place},
    target::is_link_local,
    text::{counted, listed},
};
use probe_netfilter::decode::bytes::{Attributes, attribute};

use super::{
    namespaces::{self, Index},
    netlink::Netlink,
    network,
    pods::PodFiles,
    root::HostRoot,
};

const MAX_NESTING: usize = 4;
pub(super) const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;

pub struct Topology {
    pub node: Namespace,
    pub index: Index,
    host: HostRoot,
    /// The node's own links and routes, and when they were read.
    own: OnceCell<(Network, Instant)>,
    pod_files: PodFiles,
    /// A node that loses its default route does not gain the outside world as a pod.
    former_uplinks: Vec<u32>,
    all_places: Option<AllPlaces>,
}

/// Every place, as it was while the node had these links.
struct AllPlaces {
    taken: Instant,
    took: Duration,
    links: Vec<u32>,
    places: Vec<Place>,
    /// It was taken after the questions at hand were asked.
    is_fresh: bool,
}

impl Topology {
    pub fn new(node: Namespace, host: HostRoot) -> Self {
        let mut topology = Self {
            node,
            index: Index::new(&host),
            host,
            own: OnceCell::new(),
            pod_files: PodFiles::default(),
            former_uplinks: Vec::new(),
            all_places: None,
        };
        topology.former_uplinks = topology.own().uplinks().map(|link| link.index).collect();
        topology
    }

    /// Makes the next question read the node's own wiring again.
    pub fn forget(&mut self) {
        self.own.take();
        self.pod_files = PodFiles::default();
        self.all_places.iter_mut().for_each(|all_places| all_places.is_fresh = false);
    }

    /// Enough before pods are placed. They come one by one, and the node's wiring is as long as they are many.
    pub fn forget_what_is_old(&mut self) {
        const RECENT: Duration = Duration::from_millis(500);
        self.pod_files = PodFiles::default();
        if self.own.get().is_none_or(|(_, read)| read.elapsed() > RECENT) {
            self.forget();
        }
    }

    pub fn own(&self) -> &Network {
        &self.own.get_or_init(|| (network::wiring().unwrap_or_default(), Instant::now())).0
    }

    /// The node itself, then its pods.
    pub fn places(&mut self) -> Vec<Place> {
        self.index.rescan();
        let others = self.index.all().into_iter().filter(|namespace| *namespace != self.node);
        let namespaces: Vec<Namespace> = [self.node].into_iter().chain(others).collect();
        namespaces.into_iter().filter_map(|namespace| self.place(namespace).ok().flatten()).collect()
    }

    pub fn places_at(&mut self, address: IpAddr) -> Vec<Place> {
        self.places_where(|place| place.addresses.contains(&address))
    }

    /// Entering every pod is expensive, so it is done again only if the node's links have changed or no place fits.
    pub fn places_where(&mut self, fits: impl Fn(&Place) -> bool) -> Vec<Place> {
        const TRUSTED_FOR: Duration = Duration::from_secs(10);
        /// Searches for addresses that no pod has may take one part in this many of the time.
        const MOST_TIME_SPENT: u32 = 20;
        let links: Vec<u32> = self.own().links.iter().map(|link| link.index).collect();
        let known = self.all_places.take().filter(|all_places| {
            let is_current = all_places.links == links && all_places.taken.elapsed() < TRUSTED_FOR;
            // Whoever can send the node a packet can make it look for an address that no place has.
            let is_too_soon = all_places.taken.elapsed() < all_places.took * MOST_TIME_SPENT;
            all_places.is_fresh || (is_current && (is_too_soon || all_places.places.iter().any(&fits)))
        });
        let all_places = known.unwrap_or_else(|| {
            let (taken, places) = (Instant::now(), self.places());
            AllPlaces { taken, took: taken.elapsed(), links, places, is_fresh: true }
        });
        self.all_places.insert(all_places).places.iter().filter(|place| fits(place)).cloned().collect()
    }

    /// Says which of the node's veths lead to pods that cannot be seen or entered, and what would help.
    pub fn blind_spot(&mut self) -> Option<String> {
        const TEARING_DOWN: Duration = Duration::from_millis(500);
        let refused = namespaces::try_entering().err();
        let mut unseen = self.unseen_veths(refused.is_none());
        // A dead namespace's veth outlives its last process by a moment.
        if refused.is_none() && !unseen.is_empty() {
            thread::sleep(TEARING_DOWN);
            let still = self.unseen_veths(true);
            unseen.retain(|name| still.contains(name));
        }
        let pods = format!("{} ({})", counted(unseen.len(), "veth"), listed(&unseen));
        (!unseen.is_empty()).then(|| match refused {
        Some(error) => format!(
            "The pods behind {pods} cannot be examined: entering a network namespace is refused ({error}). \
             Run probe as root, or give its container the SYS_ADMIN capability."
        ),
        None => format!(
            "The pods behind {pods} cannot be examined: their network namespaces were not found. In a \
             container, probe needs hostPID, the SYS_PTRACE capability, no AppArmor profile, and the host's \
             /run/netns under --host-root."
        ),
    })
    }

    fn unseen_veths(&mut self, may_enter: bool) -> Vec<String> {
        self.forget();
        self.index.rescan();
        let own = self.own();
        let netlink = Netlink::open(SockProtocol::NetlinkRoute).ok().filter(|_| may_enter);
        let id = |namespace| id_of(netlink.as_ref()?, &self.index.open_known(namespace)?.1).ok();
        let mut accounted: HashSet<i32> = self.index.all().into_iter().filter_map(id).collect();
        let uplinks: Vec<&Link> = own.uplinks().collect();
        let is_bare_bridge = |bridge: &Link| {
            own.links.iter().all(|port| port.master != Some(bridge.index) || port.kind == "veth")
        };
        let leads_out = |link: &&Link| {
            self.former_uplinks.contains(&link.index)
                || uplinks.iter().any(|uplink| {
                    uplink.index == link.index
                        || (uplink.peer == Some(link.index) && uplink.peer_namespace.is_none())
                        || (link.master == Some(uplink.index) && is_bare_bridge(uplink))
                })
        };
        accounted.extend(own.links.iter().filter(leads_out).filter_map(|link| link.peer_namespace));
        let pairs = own.links.iter().filter(|link| matches!(link.kind.as_str(), "veth" | "netkit"));
        let unseen = pairs.filter(|link| link.peer_namespace.is_some_and(|id| !accounted.contains(&id)));
        unseen.map(|link| link.name.clone()).collect()
    }

    /// `None` if it is not the node's, or has gone.
    pub fn place(&mut self, namespace: Namespace) -> io::Result<Option<Place>> {
        if namespace == self.node {
            return Ok(Some(Place {
                namespace,
                addresses: usable_addresses(self.own()),
                ..Place::default()
            }));
        }
        if self.index.open(namespace).is_none() {
            return Ok(None);
        }
        namespaces::try_entering()?;
        Ok(self.named_place(namespace))
    }

    fn named_place(&mut self, namespace: Namespace) -> Option<Place> {
        let mut place = self.trace_out(namespace, &mut Vec::new())?;
        // A container inside a pod goes by that pod's name.
        let outermost = place.attachments.last()?.namespace;
        place.pod =
            self.pod_files.name_of_namespace(&self.host, self.index.processes(outermost), &place.addresses);
        Some(place)
    }

    fn trace_out(&mut self, namespace: Namespace, inner: &mut Vec<Namespace>) -> Option<Place> {
        let (path, file) = self.index.open_known(namespace).filter(|_| inner.len() < MAX_NESTING)?;
        let wiring = namespaces::within(&file, network::wiring).ok()?;
        let defaults: Vec<u32> = wiring.uplinks().map(|link| link.index).collect();
        let mut links: Vec<&Link> =
            wiring.links.iter().filter(|link| link.peer_namespace.is_some()).collect();
        links.sort_by_key(|link| (link.shares_a_device(), !defaults.contains(&link.index)));
        inner.push(namespace);
        let mut found = None;
        for link in links {
            let (Some(parent), Some(parent_device)) = (self.far_side(&file, link), link.peer) else {
                continue;
            };
            let outer = if parent == self.node {
                if !self.own().links.iter().any(|link| link.index == parent_device) {
                    self.own.take();
                }
                if self.has_gateway(&wiring)
                    || (!link.shares_a_device() && self.is_beyond_uplink(parent_device, &wiring))
                {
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
                let attachment = Attachment {
                    namespace,
                    handle,
                    device: link.index,
                    parent,
                    parent_device,
                    shared: link.shares_a_device(),
                };
                found = Some([vec![attachment], outer].concat());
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

        self.former_uplinks.contains(&device)
            || own.uplinks().any(|link| is_uplink(link) || Some(link.index) == enslaved)
            || (own.uplinks().next().is_none() && wiring.uplinks().next().is_none())
    }

    /// Whether the namespace with `wiring` is the node's router.
    fn has_gateway(&self, wiring: &Network) -> bool {
        let defaults = self.own().routes.iter().filter(|route| route.is_default());
        defaults
            .filter_map(|route| route.gateway)
            .any(|gateway| !is_link_local(gateway) && wiring.owner_of(gateway).is_some())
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
pub(super) fn id_of(netlink: &Netlink, other: &File) -> io::Result<i32> {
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
    let addresses = links.into_iter().flat_map(|link| &link.addresses).map(|subnet| subnet.addr());
    addresses.filter(|address| address.is_ipv4() || !is_link_local(*address)).take(MAX_ADDRESSES).collect()
}
