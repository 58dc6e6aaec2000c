//! The devices by which packets leave the node, as they come and go.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use nix::{
    libc,
    sys::socket::{
        AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
    },
};
use probe_model::{dataplane::Dataplane, network::TcFilter, node::Exit};

use super::{network, tc};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Exits {
    pub devices: Vec<Exit>,
    /// The indexes of those that have Ethernet frames.
    pub ethernet: Vec<u32>,
    pub tunnel_ports: Vec<u16>,
    /// The same devices show it.
    pub dataplane: Option<Dataplane>,
    /// eBPF programs may hand packets from pod to pod. Those of an unknown dataplane show on its uplinks too.
    pub has_redirects: bool,
}

pub fn read() -> io::Result<Exits> {
    let network = network::wiring()?;
    let uplinks: Vec<u32> = network.uplinks().map(|link| link.index).collect();
    let leads_out = network.links.iter().filter(|link| {
        let physical = link.kind.is_empty() && !link.loopback && link.master.is_none();
        // What enters Open vSwitch is still to be translated, and leaves only by one of its cards.
        (uplinks.contains(&link.index) && !link.is_open_vswitch())
            || (link.up && (link.is_tunnel() || physical || network.is_open_vswitchs_card(link)))
    });
    let has_program =
        |device: &u32| tc::filters(*device).is_ok_and(|filters| filters.iter().any(TcFilter::is_program));
    let dataplane = Dataplane::of_node(&network.links);
    Ok(Exits {
        dataplane,
        has_redirects: dataplane.is_some_and(Dataplane::redirects) || uplinks.iter().any(has_program),
        ethernet: leads_out.clone().filter(|link| link.mac.is_some()).map(|link| link.index).collect(),
        devices: leads_out
            .map(|link| Exit { index: link.index, name: link.name.clone(), tunnel: link.is_tunnel() })
            .collect(),
        tunnel_ports: network.links.iter().filter_map(|link| link.tunnel_port).collect(),
    })
}

/// Becomes readable when a link or a route changes.
pub struct Changes(OwnedFd);

impl Changes {
    pub fn subscribe() -> io::Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Discards the notifications: only that something changed matters, so an overflow is harmless too.
    pub fn clear(&self) {
        while matches!(
            recv(self.as_raw_fd(), &mut [0; 1], MsgFlags::empty()),
            Ok(_) | Err(nix::Error::ENOBUFS)
        ) {}
    }
}

impl AsRawFd for Changes {
    fn as_raw_fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}
