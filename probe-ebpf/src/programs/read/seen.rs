//! A packet that passed the first filter, as parsed from whichever hook.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use probe_ebpf::{
    Endpoint, UDP,
    records::{self, Headers, Packet},
    requests::Destination,
};

use super::{
    conntrack::{self, Conntrack},
    verifier::barrier,
};

/// The bits of [`Seen::site`].
pub mod site {
    /// It is still in its socket's namespace.
    pub const AT_SOCKET: u32 = 1;
    pub const IN_NODE: u32 = 1 << 1;
    /// It is being handed to an exit.
    pub const LEAVING: u32 = 1 << 2;
    /// It came in by an exit.
    pub const FROM_OUTSIDE: u32 = 1 << 3;
    pub const DROP: u32 = 1 << 4;
    /// An exit's own program sees it, and not a tracepoint.
    pub const AT_EXIT: u32 = 1 << 5;
    /// It is on a pod's own end of its link to the node. Set only for UDP, beside other tc programs.
    pub const POD_EDGE: u32 = 1 << 6;
}

#[repr(C)]
pub struct Seen {
    pub headers: Headers,
    pub outer: Headers,
    /// Empty for a tunnelled or quoted packet, since the entry belongs to the outer one.
    pub conntrack: Conntrack,
    /// The flags that its record will have.
    pub flags: u32,
    pub site: u32,
    pub namespace: u32,
    pub device: u32,
    pub mark: u32,
    /// The device by which it came into this namespace, or 0.
    pub ingress: u32,
    /// A DNS message's id and flags, if `flags` says so.
    pub dns: u32,
    /// A hash of the first label of its question, while requests are timed. It never leaves the kernel.
    pub label: u32,
    /// It is a fragment, and not all of its datagram has come.
    pub lacks_fragments: u32,

    /// See [`Seen::read_original`].
    pub original: [Endpoint; 2],
    /// Read with `original`.
    pub status: u32,
    entry: conntrack::Words,
    /// Scratch space for a request's destination.
    pub destination: Destination,
    is_lent: u32,
}

/// One for each kind of program. In a map it costs no stack, and the verifier does not track its values, so that it
/// checks each later step once rather than once for each way there.
#[map]
static SCRATCH: PerCpuArray<Seen> = PerCpuArray::with_max_entries(8, 0);

impl Seen {
    /// Runs `work` on a cleared value. On old kernels a drop may interrupt the program of another drop, and goes
    /// unseen.
    #[inline(always)]
    pub fn with(kind: u32, work: impl FnOnce(&mut Self)) {
        // SAFETY: it is this CPU's own value, which `is_lent` keeps from being lent twice.
        let Some(seen) = SCRATCH.get_ptr_mut(kind).map(|seen| unsafe { &mut *seen }) else { return };
        if seen.is_lent == 0 {
            seen.is_lent = 1;
            barrier();
            (seen.flags, seen.dns, seen.conntrack) = (0, 0, Conntrack::NONE);
            (seen.headers.seq, seen.headers.ack, seen.lacks_fragments) = (0, 0, 0);
            work(seen);
            barrier();
            seen.is_lent = 0;
        }
    }

    /// Fills `original` with the client and what it asked for, as the packet's entry has them. Without an
    /// entry, it takes the packet for a request.
    #[inline(always)]
    pub fn read_original(&mut self) {
        (self.original, self.status) = ([self.headers.source, self.headers.destination], 0);
        if self.conntrack.has_entry() {
            self.status = self.conntrack.read_original_and_status(&mut self.entry, &mut self.original);
        }
        barrier();
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        self.headers.source.protocol == u16::from(UDP)
    }

    #[inline(always)]
    pub fn is_at(&self, site: u32) -> bool {
        self.site & site != 0
    }

    #[inline(always)]
    pub fn is_wrapped(&self) -> bool {
        self.flags & (records::TUNNELLED | records::QUOTED) != 0
    }

    #[inline(never)]
    pub fn describe(&self, packet: &mut Packet) {
        packet.headers = self.headers;
        packet.outer = self.outer;
        packet.flags = self.flags;
        packet.device = self.device;
        packet.mark = self.mark;

        packet.dns_id = (self.dns >> 16) as u16;
        packet.code = (self.dns & 0xf) as u16;
    }
}
