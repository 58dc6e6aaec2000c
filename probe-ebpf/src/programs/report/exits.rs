//! Watches the devices by which packets leave the node, as a packet socket's filter or from tcx.
//!
//! That is far cheaper than a tracepoint. And only these programs can read page fragments, where TCP payload
//! usually lies.

use aya_ebpf::{bindings::__sk_buff, helpers::generated::bpf_skb_load_bytes};
use bytemuck::Pod;
use core::{
    arch::asm,
    mem::{MaybeUninit, offset_of},
};
use probe_ebpf::{
    layout::{ABSENT, Field},
    records::{self, Packet, kind},
    shared::switch,
    token, watched,
};

use super::{pending, ring};
use crate::{
    filter::{clients, targets, unwatched},
    read::{
        config::is_on,
        conntrack::Conntrack,
        headers::{self, Bytes, ETH_P_IP, ETH_P_IPV6},
        kernel::{Typed, layout, now},
        seen::{Seen, site},
        verifier::{barrier, hide_bounds, read_words},
    },
};

const PACKET_OUTGOING: u32 = 4;

// What a program reports. It is a constant, so that each is verified only for its own part.
pub const EITHER_WAY: u8 = 0;
pub const INWARD: u8 = 1;
pub const OUTWARD: u8 = 2;

/// The linear part of an Ethernet frame, which a tcx program reads without a helper.
struct Direct {
    start: usize,
    end: usize,
}

impl Direct {
    #[inline(always)]
    fn of(skb: *mut __sk_buff) -> Self {
        let (data, end): (usize, usize);
        // SAFETY: it is the context of a tcx program, to which these are open. They are pointers that pass for
        // `u32`, which the compiler would otherwise cut to that size.
        unsafe {
            asm!("{data} = *(u32 *)({skb} + {DATA})", "{end} = *(u32 *)({skb} + {END})",
                skb = in(reg) skb, data = out(reg) data, end = lateout(reg) end,
                DATA = const offset_of!(__sk_buff, data), END = const offset_of!(__sk_buff, data_end),
                options(nostack, readonly, pure));
        }
        Self { start: data + headers::ETHERNET_HEADER as usize, end }
    }
}

impl Bytes for Direct {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        let at = self.start + offset as usize;
        // SAFETY: it lies within the packet.
        (at + size_of::<T>() <= self.end).then(|| unsafe { read_words(at as *const u8) })
    }
}

/// A packet whose IP header lies `start` bytes in.
struct Frame {
    skb: *mut __sk_buff,
    start: u32,
}

impl Bytes for Frame {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper checks the offset, and fills all of `value` when it returns 0. Any bytes
        // make a valid `Pod`.
        unsafe {
            let status = bpf_skb_load_bytes(
                self.skb.cast(),
                self.start.wrapping_add(offset),
                value.as_mut_ptr().cast(),
                size_of::<T>() as u32,
            );
            (status == 0).then(|| value.assume_init())
        }
    }
}

#[inline(always)]
fn is_plainly_unrelated(bytes: &impl Bytes, protocol: u16) -> bool {
    !matches!(protocol, ETH_P_IP | ETH_P_IPV6)
        || (unwatched::has_unwatched_ends(bytes, protocol)
            && !unwatched::may_be_range_handshake(bytes, protocol))
}

#[inline(always)]
pub fn crossed<const PART: u8>(skb: *mut __sk_buff) {
    if may_matter::<PART>(skb) {
        look_closer::<PART>(skb);
    }
}

#[inline(always)]
pub fn may_matter<const PART: u8>(skb: *mut __sk_buff) -> bool {
    // SAFETY: it is the program's context, and this field is open to both kinds of program.
    let protocol = u16::from_be(unsafe { (*skb).protocol } as u16);
    match PART {
        EITHER_WAY => !is_plainly_unrelated(&Frame { skb, start: 0 }, protocol),
        _ => !is_plainly_unrelated(&Direct::of(skb), protocol),
    }
}

#[inline(always)]
fn is_outgoing<const PART: u8>(skb: *mut __sk_buff) -> bool {
    // SAFETY: as in `may_matter`.
    PART == OUTWARD || (PART == EITHER_WAY && unsafe { (*skb).pkt_type } == PACKET_OUTGOING)
}

#[inline(always)]
pub fn look_closer<const PART: u8>(skb: *mut __sk_buff) {
    let start = if PART == EITHER_WAY { 0 } else { headers::ETHERNET_HEADER };
    Seen::with(kind::UPLINK_IN, |seen| _ = examine::<PART>(skb, start, seen));
}

#[inline(never)]
fn examine<const PART: u8>(skb: *mut __sk_buff, start: u32, seen: &mut Seen) -> Option<()> {
    let frame = &Frame { skb, start };
    if PART == EITHER_WAY { seen.parse(frame, frame) } else { seen.parse(&Direct::of(skb), frame) }?;
    // SAFETY: as in `may_matter`.
    (seen.device, seen.mark, seen.ingress) = unsafe { ((*skb).ifindex, (*skb).mark, (*skb).ingress_ifindex) };
    let is_outgoing = is_outgoing::<PART>(skb);
    seen.site = site::IN_NODE | site::AT_EXIT | if is_outgoing { site::LEAVING } else { site::FROM_OUTSIDE };
    if is_outgoing && !seen.is_wrapped() && layout(Field::SkbConntrack) != ABSENT {
        // The context is the kernel's own packet, which has fields that the context does not show.
        seen.conntrack = Conntrack(Typed(skb.cast()).get(Field::SkbConntrack));
    }
    barrier();
    if pending::is_settled_in_kernel(seen) {
        return None;
    }
    report::<PART>(skb, start, seen)
}

#[inline(never)]
fn report<const PART: u8>(skb: *mut __sk_buff, start: u32, seen: &mut Seen) -> Option<()> {
    let frame = &Frame { skb, start };
    let found = clients::by_address(&seen.headers)?;
    let server = targets::target(if found.reply { &seen.headers.source } else { &seen.headers.destination });
    let is_http = server & watched::HTTP != 0 && seen.flags & records::QUOTED == 0;
    let has_data = seen.headers.length > seen.headers.header_length;
    let is_request = PART != INWARD && is_http && !found.reply && has_data;
    let is_inbound = server & watched::SERVED != 0 && found.reply == seen.is_at(site::LEAVING);
    if (PART == OUTWARD && !is_request) || (is_inbound && !is_on(switch::TRACING)) {
        return None;
    }
    seen.flags |= clients::admit(&seen.headers, seen.conntrack, found, true)?;
    barrier();
    let (is_http, is_request) = (hide_bounds(is_http.into()), hide_bounds(is_request.into()));
    ring::report(clients::client_end(&seen.headers, seen.flags), |packet: &mut Packet| {
        packet.head.kind = if seen.is_at(site::LEAVING) { kind::UPLINK_OUT } else { kind::UPLINK_IN };
        packet.head.nanoseconds = now();
        seen.describe(packet);
        if is_http != 0 {
            headers::summarise_http(frame, packet);
        }
        // This comes last, where the verifier's paths have merged, so that it checks the search only once.
        if PART != INWARD && is_request != 0 {
            packet.flags |=
                token_flag(skb, hide_bounds(start + seen.headers.offset + seen.headers.header_length));
        }
    });
    Some(())
}

#[inline(never)]
fn token_flag(skb: *mut __sk_buff, start: u32) -> u32 {
    let request = Frame { skb, start };
    if token::is_borne(|offset| request.read(offset), |offset| request.read(offset)) {
        records::TOKEN
    } else if request.read::<u8>(token::REACH - 32).is_none() {
        records::NO_TOKEN
    } else {
        0
    }
}
