//! A packet socket on each exit. It only carries the filter program, which never accepts a byte.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::Result;
use aya::programs::SocketFilter;
use nix::{
    errno::Errno,
    libc,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};

use crate::model::node::Exit;

const PACKET_IGNORE_OUTGOING: libc::c_int = 23;

#[derive(Default)]
pub struct UplinkSockets {
    sockets: HashMap<u32, OwnedFd>,
    outgoing: bool,
}

impl UplinkSockets {
    /// Whether this process may have packet sockets at all.
    pub fn try_out() -> Result<()> {
        Ok(unbound().map(drop)?)
    }

    pub fn watch(&mut self, exits: &[Exit], filter: &SocketFilter) {
        self.sockets.retain(|index, _| exits.iter().any(|exit| exit.index == *index));
        for exit in exits {
            if !self.sockets.contains_key(&exit.index) {
                match open(exit.index, filter, self.outgoing) {
                    Ok(socket) => _ = self.sockets.insert(exit.index, socket),
                    Err(error) => tracing::debug!("cannot watch {:?}: {error:#}", exit.name),
                }
            }
        }
    }

    /// Seeing a packet leave costs a clone of it, so this is off unless it is needed.
    pub fn see_outgoing(&mut self, outgoing: bool) {
        self.outgoing = outgoing;
        for socket in self.sockets.values() {
            if let Err(error) = set_outgoing(socket, outgoing) {
                tracing::debug!("cannot set PACKET_IGNORE_OUTGOING: {error}");
            }
        }
    }
}

/// With protocol 0 it receives nothing until it is bound, and by then it has its filter.
fn unbound() -> nix::Result<OwnedFd> {
    socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)
}

fn open(device: u32, filter: &SocketFilter, outgoing: bool) -> Result<OwnedFd> {
    let socket = unbound()?;
    filter.attach(&socket)?;
    set_outgoing(&socket, outgoing)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        // Bound to one protocol, it would miss what a tc program redirects.
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: device as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the pointer and the length describe `address`, which outlives the call.
    Errno::result(unsafe {
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
    })?;
    Ok(socket)
}

fn set_outgoing(socket: &OwnedFd, outgoing: bool) -> io::Result<()> {
    let ignore = libc::c_int::from(!outgoing);
    let (value, length) = ((&raw const ignore).cast(), size_of_val(&ignore) as u32);
    // SAFETY: the pointer and the length describe `ignore`, which outlives the call.
    Errno::result(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, PACKET_IGNORE_OUTGOING, value, length)
    })?;
    Ok(())
}
