//! Listens on each exit, with a packet socket that only carries the filter program and never accepts a byte.
//!
//! Where the kernel has tcx, that is used instead, at half the cost. The socket is added where every packet
//! must be seen leaving, or if another tcx program has got in front of ours and may take packets away.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::ProgramArray,
    programs::{
        LinkOrder, SchedClassifier, SocketFilter, TcAttachType,
        tc::{SchedClassifierLink, TcAttachOptions},
    },
};
use nix::{
    errno::Errno,
    libc,
    net::if_::if_nametoindex,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};
use probe_model::node::Exit;

use super::programs::{Depth, program};

const PACKET_IGNORE_OUTGOING: libc::c_int = 23;

#[derive(Default)]
struct Uplink {
    name: String,
    may_use_tcx: bool,
    socket: Option<OwnedFd>,
    tcx: Option<SchedClassifierLink>,
    /// Shows DNS queries, and whether IMDS requests bear a token, without the clone that the socket would cost.
    tcx_egress: Option<SchedClassifierLink>,
    /// Why the last try to listen failed.
    problem: Option<String>,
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
            let new = Uplink { may_use_tcx: ethernet.contains(index), ..Uplink::default() };
            self.by_index.entry(*index).or_insert(new).name.clone_from(name);
        }
        self.listen_again(ebpf);
    }

    pub fn listen_again(&mut self, ebpf: &mut Ebpf) {
        if let Some(depth) = self.depth {
            self.listen(depth, ebpf);
        }
    }

    pub fn listen(&mut self, depth: Depth, ebpf: &mut Ebpf) {
        self.depth = Some(depth);
        for (index, uplink) in &mut self.by_index {
            let error = uplink.listen(*index, depth, ebpf).err();
            // A device that has just gone carries nothing.
            uplink.problem = error
                .filter(|_| if_nametoindex(uplink.name.as_str()).is_ok())
                .map(|error| format!("{error:#}"));
        }
    }

    /// The names of the exits that are not watched, each with the reason.
    pub fn unwatched(&self) -> impl Iterator<Item = (String, String)> {
        self.by_index.values().filter_map(|uplink| Some((uplink.name.clone(), uplink.problem.clone()?)))
    }
}

impl Uplink {
    fn listen(&mut self, index: u32, depth: Depth, ebpf: &mut Ebpf) -> Result<()> {
        let [inward, outward] = probe_ebpf::TCX_PROGRAMS;
        for (link, name, side, is_wanted) in [
            (&mut self.tcx, inward, TcAttachType::Ingress, depth != Depth::Everything),
            (&mut self.tcx_egress, outward, TcAttachType::Egress, depth != Depth::Everything),
        ] {
            if is_wanted && self.may_use_tcx && link.is_none() {
                let attached = attach_to_tcx(&self.name, name, side, ebpf);
                *link = attached.inspect_err(|error| tracing::debug!("no tcx: {error:#}")).ok();
            }
        }
        if depth == Depth::Paths && self.tcx.is_some() && !is_first(&self.name, inward, ebpf) {
            self.tcx = None;
            self.may_use_tcx = false;
        }
        let needs_socket = depth == Depth::Everything || self.tcx.is_none() || self.tcx_egress.is_none();
        // The daemon has it ready for a lease.
        if needs_socket || depth == Depth::Nothing {
            load_filter(ebpf)?;
        }
        if !needs_socket {
            self.socket = None;
            return Ok(());
        }
        // Seeing a packet leave costs a clone of it.
        let outgoing = depth == Depth::Everything || self.tcx_egress.is_none();
        match &self.socket {
            Some(socket) => set_outgoing(socket, outgoing)?,
            None => self.socket = Some(open(index, program(ebpf, "probe_uplink")?, outgoing)?),
        }
        Ok(())
    }
}

fn load_filter(ebpf: &mut Ebpf) -> Result<()> {
    if program::<SocketFilter>(ebpf, "probe_uplink")?.fd().is_ok() {
        return Ok(());
    }
    let examiner: &mut SocketFilter = program(ebpf, "probe_examine")?;
    if examiner.fd().is_err() {
        examiner.load()?;
    }
    let examiner = examiner.fd()?.try_clone()?;
    ProgramArray::try_from(ebpf.map_mut("EXAMINER").context("no EXAMINER map")?)?.set(0, &examiner, 0)?;
    Ok(program::<SocketFilter>(ebpf, "probe_uplink")?.load()?)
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

fn is_first(device: &str, name: &str, ebpf: &Ebpf) -> bool {
    let own = ebpf.program(name).and_then(|program| program.info().ok()).map(|info| info.id());
    let attached = SchedClassifier::query_tcx(device, TcAttachType::Ingress);
    attached.is_ok_and(|(_, programs)| programs.first().map(|first| first.id()) == own)
}

/// With protocol 0 it receives nothing until it is bound, and by then it has its filter.
fn unbound() -> nix::Result<OwnedFd> {
    socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)
}

fn open(device: u32, filter: &mut SocketFilter, outgoing: bool) -> Result<OwnedFd> {
    let socket = unbound()?;
    filter.attach(&socket).context("its socket takes no filter; is net.core.optmem_max too low?")?;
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
