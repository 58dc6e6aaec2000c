//! Reads a packet's conntrack entry.

use probe_ebpf::{Endpoint, TCP, UDP, layout::Field, records::Entry};

use super::{
    kernel::{AF_INET, Pointer, layout, mapped},
    verifier::mask_if_zero,
};

const INFO_MASK: u64 = 7;
const IP_CT_IS_REPLY: u64 = 3;
const IP_CT_UNTRACKED: u64 = 7;
// In words, from the start of the first tuple. An end is an address and a word that starts with its port.
// The loader makes sure of this shape.
const END: usize = 5;
const REPLY: usize = 14;
const STATUS: usize = 24;

/// An entry, from its first tuple to its status.
pub type Words = [u32; STATUS + 2];

/// `skb->_nfct`: a pointer with an `enum ip_conntrack_info` in its low bits.
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Conntrack(pub u64);

impl Conntrack {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    fn entry(self) -> Pointer {
        Pointer(self.0 & !INFO_MASK)
    }

    #[inline(always)]
    fn original(self) -> Pointer {
        self.entry().plus(layout(Field::EntryTuples))
    }

    #[inline(always)]
    fn reply(self) -> Pointer {
        self.original().plus(4 * REPLY as u32)
    }

    #[inline(always)]
    pub fn has_entry(self) -> bool {
        !self.entry().is_null()
    }

    #[inline(always)]
    pub fn is_reply(self) -> bool {
        self.0 & INFO_MASK >= IP_CT_IS_REPLY
    }

    #[inline(always)]
    pub fn is_untracked(self) -> bool {
        self.0 == IP_CT_UNTRACKED
    }

    #[inline(always)]
    pub fn status(self) -> u32 {
        self.entry().get::<u64>(Field::EntryStatus) as u32
    }

    /// The client's port after SNAT.
    #[inline(always)]
    pub fn translated_port(self) -> u16 {
        u16::from_be(self.reply().get(Field::TupleDestinationPort))
    }

    /// The client's end, and what it asked for. Their protocols stay.
    #[inline(always)]
    pub fn read_original(self, ends: &mut [Endpoint; 2]) {
        read_ends(self.original(), ends);
    }

    /// Gets those two ends and the entry's status in one read.
    #[inline(never)]
    pub fn read_original_and_status(self, room: &mut Words, ends: &mut [Endpoint; 2]) -> u32 {
        self.original().plus(layout(Field::TupleSource)).read_into(room);
        fill_ends(&core::array::from_fn(|end| core::array::from_fn(|word| room[end * END + word])), ends);
        room[STATUS]
    }

    /// The server's end, and the client's after SNAT.
    #[inline(always)]
    pub fn read_reply(self, ends: &mut [Endpoint; 2]) {
        read_ends(self.reply(), ends);
    }

    #[inline(always)]
    pub fn describe(self, entry: &mut Entry) {
        let [original, reply] = bytemuck::must_cast_mut(&mut entry.ends);
        read_ends(self.original(), original);
        read_ends(self.reply(), reply as &mut [Endpoint; 2]);
        entry.status = self.status();
        entry.info = (self.0 & INFO_MASK) as u32;
    }

    /// Whether it is for TCP or UDP, and `test` holds for each end that its packets bear before and after NAT.
    /// `test` gets a folded address and a port. One read of the entry covers all four ends.
    #[inline(always)]
    pub fn all_ends(self, test: impl Fn(u32, u16) -> bool) -> bool {
        let words: [u32; REPLY + 2 * END] = self.original().plus(layout(Field::TupleSource)).read();
        let test = |at: usize| test(words[at] ^ words[at + 3], (u32::from_be(words[at + 4]) >> 16) as u16);
        matches!(words[END + 4].to_ne_bytes()[2], TCP | UDP)
            && test(0)
            && test(END)
            && test(REPLY)
            && test(REPLY + END)
    }
}

#[inline(never)]
fn read_ends(tuple: Pointer, ends: &mut [Endpoint; 2]) {
    fill_ends(&tuple.get(Field::TupleSource), ends);
}

#[inline(always)]
fn fill_ends(words: &[[u32; END]; 2], ends: &mut [Endpoint; 2]) {
    let [_, family]: [u16; 2] = bytemuck::must_cast(words[0][4]);
    // This has no branch, since each one would double the verifier's work.
    let is_four = mask_if_zero(u32::from(family ^ AF_INET));
    for (end, words) in ends.iter_mut().zip(words) {
        let four = mapped(words[0]);
        end.address = core::array::from_fn(|index| words[index] & !is_four | four[index] & is_four);
        end.port = (u32::from_be(words[4]) >> 16) as u16;
    }
}
