//! Listens on each exit, with a packet socket that only carries the filter program and never accepts a byte.
//!
//! Between leases the daemon uses tcx where the kernel has it, which costs half as much. Whatever is traced
//! still has the socket, since another tcx program may get in front of ours and take packets away.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::Result;
use aya::{
    Ebpf,
    programs::{
        LinkOrder, SchedClassifier, SocketFilter, TcAttachType,
        tc::{SchedClassifierLink, TcAttachOptions},
    },
};
use nix::{
    errno::Errno,
    libc,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};
use probe_model::node::Exit;

use super::programs::{Depth, program};

const PACKET_IGNORE_OUTGOING: libc::c_int = 23;

struct Uplink {
    name: String,
    is_ethernet: bool,
    socket: Option<OwnedFd>,
    tcx: Option<SchedClassifierLink>,
    /// Shows whether IMDS requests bear a token, without the clone that the socket would cost.
    tcx_egress: Option<SchedClassifierLink>,
}

#[derive(Default)]
pub struct Uplinks {
    by_index: HashMap<u32, Uplink>,
    depth: Option<Depth>,
}

impl Uplinks {
    /// Whether this process may have packet sockets at all.
    pub fn try_out() -> Result<()> {
        Ok(unbound().map(drop)?)
    }

    pub fn watch(&mut self, exits: &[Exit], ethernet: &[u32], ebpf: &mut Ebpf) {
        self.by_index.retain(|index, _| exits.iter().any(|exit| exit.index == *index));
        for Exit { index, name, .. } in exits {
            let is_ethernet = ethernet.contains(index);
            let new = Uplink { name: String::new(), is_ethernet, socket: None, tcx: None, tcx_egress: None };
            self.by_index.entry(*index).or_insert(new).name.clone_from(name);
        }
        if let Some(depth) = self.depth {
            self.listen(depth, ebpf);
        }
    }

    pub fn listen(&mut self, depth: Depth, ebpf: &mut Ebpf) {
        self.depth = Some(depth);
        for (index, uplink) in &mut self.by_index {
            if let Err(error) = uplink.listen(*index, depth, ebpf) {
                tracing::debug!("cannot watch {:?}: {error:#}", uplink.name);
            }
        }
    }
}

impl Uplink {
    fn listen(&mut self, index: u32, depth: Depth, ebpf: &mut Ebpf) -> Result<()> {
        let [inward, outward] = probe_ebpf::TCX_PROGRAMS;
        for (link, name, side, is_wanted) in [
            (&mut self.tcx, inward, TcAttachType::Ingress, depth == Depth::Nothing),
            (&mut self.tcx_egress, outward, TcAttachType::Egress, depth != Depth::Everything),
        ] {
            if is_wanted && self.is_ethernet && link.is_none() {
                let attached = attach_to_tcx(&self.name, name, side, ebpf);
                *link = attached.inspect_err(|error| tracing::debug!("no tcx: {error:#}")).ok();
            }
        }
        if depth == Depth::Nothing && self.tcx.is_some() {
            self.socket = None;
            return Ok(());
        }
        // Seeing a packet leave costs a clone of it.
        let outgoing = depth == Depth::Everything || (depth == Depth::Paths && self.tcx_egress.is_none());
        match &self.socket {
            Some(socket) => set_outgoing(socket, outgoing)?,
            None => {
                self.socket = Some(open(index, program::<SocketFilter>(ebpf, "probe_uplink")?, outgoing)?)
            }
        }
        Ok(())
    }
}

/// Never falls back to a qdisc, which would outlive the process.
fn attach_to_tcx(
    device: &str,
    name: &str,
    side: TcAttachType,
    ebpf: &mut Ebpf,
) -> Result<SchedClassifierLink> {
    let classifier: &mut SchedClassifier = program(ebpf, name)?;
    if classifier.fd().is_err() {
        classifier.load()?;
    }
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let link = classifier.attach_with_options(device, side, first)?;
    Ok(classifier.take_link(link)?)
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
