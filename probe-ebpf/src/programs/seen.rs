//! A packet that got past the first test, from whichever hook.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use probe_ebpf::{
    Endpoint, TCP, UDP,
    records::{self, Headers, Packet, fragment},
    requests::Way,
};

use crate::{
    conntrack::{self, Conntrack},
    fragments,
    headers::{self, Bytes},
    queries, ranges,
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
}

#[repr(C)]
pub struct Seen {
    pub headers: Headers,
    pub outer: Headers,
    /// None where the entry would be a wrapper's.
    pub conntrack: Conntrack,
    /// As in a record.
    pub flags: u32,
    pub site: u32,
    pub namespace: u32,
    pub device: u32,
    pub mark: u32,
    /// The device by which it came into this namespace, or 0.
    pub ingress: u32,
    /// A DNS message's id and flags, if `flags` says so.
    pub dns: u32,
    /// It is a fragment, and not all of its datagram has come.
    pub lacks_fragments: u32,

    /// See [`Seen::read_original`].
    pub original: [Endpoint; 2],
    /// Read with `original`.
    pub status: u32,
    entry: conntrack::Words,
    /// Room for a request's way.
    pub way: Way,
    is_lent: u32,
}

/// By the kind of program. In a map it costs no stack, and the verifier keeps no track of its values, so that it
/// checks each later step once rather than once for each way there.
#[map]
static SCRATCH: PerCpuArray<Seen> = PerCpuArray::with_max_entries(8, 0);

impl Seen {
    /// Lends `work` a blank one. A drop may interrupt the program of another on old kernels, and then goes unseen.
    #[inline(always)]
    pub fn with(kind: u32, work: impl FnOnce(&mut Self)) {
        // SAFETY: it is this CPU's own value, which `is_lent` keeps from being lent twice.
        let Some(seen) = SCRATCH.get_ptr_mut(kind).map(|seen| unsafe { &mut *seen }) else { return };
        if seen.is_lent == 0 {
            seen.is_lent = 1;
            seen.blur();
            (seen.flags, seen.dns, seen.conntrack) = (0, 0, Conntrack::NONE);
            (seen.headers.seq, seen.headers.ack, seen.lacks_fragments) = (0, 0, 0);
            work(seen);
            seen.blur();
            seen.is_lent = 0;
        }
    }

    /// `start` is the same packet, or its first part if that is quicker to read.
    #[inline(always)]
    pub fn parse(&mut self, start: &impl Bytes, bytes: &impl Bytes) -> Option<()> {
        match headers::parse_plain_datagram(start, &mut self.headers) {
            Some(word) => (self.dns, self.flags) = (word, records::DNS),
            None => {
                self.parse_any(bytes)?;
                if self.headers.fragment != 0 {
                    self.name_fragment()?;
                }
            }
        }
        self.blur();
        Some(())
    }

    #[inline(never)]
    fn parse_any(&mut self, bytes: &impl Bytes) -> Option<()> {
        headers::parse(bytes, 0, &mut self.headers)?;
        self.blur();
        if !self.is_later_fragment()
            && let Some((offset, wrapping)) = headers::inner_packet(bytes, &mut self.headers)
        {
            (self.outer, self.flags) = (self.headers, wrapping);
            headers::parse(bytes, offset, &mut self.headers)?;
        }
        self.blur();
        if !matches!(self.headers.source.protocol as u8, TCP | UDP) {
            return None;
        }
        if !self.is_later_fragment() {
            headers::parse_transport(bytes, &mut self.headers);
            self.blur();
            if self.is_udp()
                && let Some(word) = bytes.read::<u32>(self.headers.offset + self.headers.header_length)
            {
                (self.dns, self.flags) = (u32::from_be(word), self.flags | records::DNS);
            }
        }
        self.blur();
        Some(())
    }

    #[inline(always)]
    fn is_later_fragment(&self) -> bool {
        self.headers.fragment & fragment::OFFSET != 0
    }

    /// Only UDP is followed through its fragments. Of anything else, the first stands for the whole.
    #[inline(always)]
    fn name_fragment(&mut self) -> Option<()> {
        if self.is_udp() && self.flags & records::QUOTED == 0 {
            return fragments::complete(self, self.conntrack.has_entry());
        }
        (!self.is_later_fragment()).then(|| self.headers.fragment = 0)
    }

    /// Fills `original` with the client and what it asked for, as the packet's entry has them. Without an
    /// entry, it takes the packet for a request.
    #[inline(always)]
    pub fn read_original(&mut self) {
        (self.original, self.status) = ([self.headers.source, self.headers.destination], 0);
        if self.conntrack.has_entry() {
            self.status = self.conntrack.read_original_and_status(&mut self.entry, &mut self.original);
        }
        self.blur();
    }

    /// Makes the compiler read its fields again, which lets the verifier's paths meet.
    #[inline(always)]
    pub fn blur(&mut self) {
        // SAFETY: it has no instruction.
        unsafe { core::arch::asm!("", options(nostack, preserves_flags)) };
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

    /// Keeps account of its request in the kernel, and says whether that is all that it needs.
    #[inline(always)]
    pub fn is_settled_in_kernel(&mut self) -> bool {
        let is_settled = match self.flags & (records::DNS | records::QUOTED) {
            records::DNS => queries::note(self),
            0 if ranges::are_watched() && self.headers.control & crate::filter::SYN != 0 => {
                ranges::note_handshake(self);
                false
            }
            _ => false,
        };
        self.blur();
        is_settled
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
