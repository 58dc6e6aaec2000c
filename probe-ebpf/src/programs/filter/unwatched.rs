//! The first filter, which nearly every packet on the machine ends at: are both of its ends unwatched?

use probe_ebpf::{PortUse, TCP, UDP, shared::switch};

use super::targets::may_be_target;
use crate::read::{
    config::{PORTS, is_on, watches_ranges},
    headers::{Bytes, ETH_P_IP, IPV4_OFFSET, PLAIN_IPV4, SYN},
};

/// Whether this end is certainly of no interest. Most ports say so without the folded address.
#[inline(always)]
pub fn is_unwatched(address: impl FnOnce() -> u32, port: u16) -> bool {
    PORTS.get(u32::from(port)).is_none_or(|used| {
        used.roles | used.client_until == 0
            || (used.roles & (PortUse::TUNNEL | PortUse::DNS) | used.client_until == 0
                && !may_be_target(address(), port))
    })
}

/// Nearly every packet ends here, after one read: plain TCP or UDP between ends that nobody watches.
#[inline(always)]
pub fn has_unwatched_ends(bytes: &impl Bytes, ether_type: u16) -> bool {
    let found = if ether_type == ETH_P_IP {
        let has_ports = |words: &[u32; 6]| {
            words[0].to_ne_bytes()[0] == PLAIN_IPV4 && u32::from_be(words[1]) & IPV4_OFFSET == 0
        };
        let plain = bytes.read(0).filter(has_ports);
        plain.map(|words| (words[2].to_ne_bytes()[1], words[3], words[4], words[5]))
    } else {
        let words = bytes.read::<[u32; 10]>(4);
        words.map(|words| (words[0].to_ne_bytes()[2], words[1] ^ words[4], words[5] ^ words[8], words[9]))
    };
    let Some((TCP | UDP, source, destination, ports)) = found else { return false };
    let ports = u32::from_be(ports);
    is_unwatched(|| destination, ports as u16) && is_unwatched(|| source, (ports >> 16) as u16)
}

/// Whether a packet with idle ends is part of a handshake that may be with a range.
#[inline(always)]
pub fn may_be_range_handshake(bytes: &impl Bytes, ether_type: u16) -> bool {
    watches_ranges() && may_have_syn(bytes, ether_type)
}

/// Whether it may be a traced SYN that a program has given two other ends.
#[inline(always)]
pub fn may_be_rewritten_syn(bytes: &impl Bytes, ether_type: u16) -> bool {
    is_on(switch::PROGRAMS) && is_on(switch::TRACING) && may_have_syn(bytes, ether_type)
}

#[inline(always)]
fn may_have_syn(bytes: &impl Bytes, ether_type: u16) -> bool {
    let has_syn = |control: u8| u16::from(control) & SYN != 0;
    bytes.read(if ether_type == ETH_P_IP { 20 + 13 } else { 40 + 13 }).is_some_and(has_syn)
}
