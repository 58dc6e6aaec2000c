//! Fills a [`Seen`] from a packet's bytes, through any tunnel, ICMP error or fragmentation.

use probe_ebpf::{
    TCP, UDP,
    records::{self, fragment},
};

use super::{
    config::times_requests,
    fragments,
    headers::{self, Bytes},
    seen::Seen,
    verifier::barrier,
};

impl Seen {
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
        barrier();
        if times_requests() && self.flags & records::DNS != 0 {
            self.hash_label(bytes);
        }
        Some(())
    }

    /// The names of one search list differ only after their first label.
    #[inline(never)]
    fn hash_label(&mut self, bytes: &impl Bytes) {
        const DNS_HEADER: u32 = 12;
        let start =
            bytes.read::<u64>(self.headers.offset + self.headers.header_length + DNS_HEADER).unwrap_or(0);
        let own = start << (8 * (7 - (start & 0xff).min(7)));
        self.label = (own.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
    }

    #[inline(never)]
    fn parse_any(&mut self, bytes: &impl Bytes) -> Option<()> {
        headers::parse(bytes, 0, &mut self.headers)?;
        barrier();
        if !self.is_later_fragment()
            && let Some((offset, wrapping)) = headers::inner_packet(bytes, &mut self.headers)
        {
            (self.outer, self.flags) = (self.headers, wrapping);
            headers::parse(bytes, offset, &mut self.headers)?;
        }
        barrier();
        if !matches!(self.headers.source.protocol as u8, TCP | UDP) {
            return None;
        }
        if !self.is_later_fragment() {
            headers::parse_transport(bytes, &mut self.headers);
            barrier();
            if self.is_udp()
                && let Some(word) = bytes.read::<u32>(self.headers.offset + self.headers.header_length)
            {
                (self.dns, self.flags) = (u32::from_be(word), self.flags | records::DNS);
            }
        }
        barrier();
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
}
