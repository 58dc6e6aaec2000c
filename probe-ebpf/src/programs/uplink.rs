//! Watches the uplinks, as a packet socket's filter or from tcx.
//!
//! It is far cheaper than a tracepoint, and only these programs here can read page
//! fragments, where TCP payload usually lies.

use core::mem::MaybeUninit;

use aya_ebpf::{bindings::__sk_buff, helpers::generated::bpf_skb_load_bytes};
use bytemuck::{Pod, Zeroable};
use probe_ebpf::{
    TCP, UDP, payload,
    records::{self, Headers, Packet, kind},
    token,
};

use crate::{
    filter,
    headers::{self, Bytes, ETH_P_IP, ETH_P_IPV6},
    kernel::{blurred, now, zero},
    ring,
};

const PACKET_OUTGOING: u32 = 4;

// What a program reports. It is a constant, so that each is verified only for its own part.
pub const EITHER_WAY: u8 = 0;
pub const INWARD: u8 = 1;
pub const IMDS_REQUESTS: u8 = 2;

#[derive(Zeroable)]
#[repr(align(8))]
struct Layers {
    inner: Headers,
    outer: Headers,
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
pub fn crossed<const PART: u8>(skb: *mut __sk_buff, start: u32) {
    // SAFETY: it is the program's context, and this field is open to both kinds of program.
    let protocol = u16::from_be(unsafe { (*skb).protocol } as u16);
    if matches!(protocol, ETH_P_IP | ETH_P_IPV6) && !headers::has_idle_ports(&Frame { skb, start }, protocol)
    {
        report::<PART>(skb, start);
    }
}

#[inline(never)]
fn report<const PART: u8>(skb: *mut __sk_buff, start: u32) -> Option<()> {
    let context = &Frame { skb, start };
    // SAFETY: as in `crossed`.
    let (packet_type, device) = unsafe { ((*skb).pkt_type, (*skb).ifindex) };
    let mut room = MaybeUninit::uninit();
    let (Layers { inner, outer }, mut flags) = (zero(&mut room), 0);
    headers::parse(context, 0, inner)?;
    if let Some((offset, wrapping)) = headers::inner_packet(context, inner) {
        (*outer, flags) = (*inner, wrapping);
        headers::parse(context, offset, inner)?;
    }
    if !matches!(inner.source.protocol as u8, TCP | UDP) {
        return None;
    }
    let found = filter::by_address(inner)?;
    headers::parse_transport(context, inner);
    let server = if found.reply { &inner.source } else { &inner.destination };
    let is_http = filter::target(server) == Some(payload::HTTP) && flags & records::QUOTED == 0;
    let is_request = PART != INWARD && is_http && !found.reply && inner.length > inner.header_length;
    if PART == IMDS_REQUESTS && !is_request {
        return None;
    }
    flags |= filter::admit(inner, found, true)?;
    let is_outgoing = PART == IMDS_REQUESTS || packet_type == PACKET_OUTGOING;
    ring::report(filter::client_end(inner, flags), |packet: &mut Packet| {
        packet.head.kind = if is_outgoing { kind::UPLINK_OUT } else { kind::UPLINK_IN };
        packet.head.nanoseconds = now();
        packet.headers = *inner;
        packet.outer = *outer;
        packet.flags = flags;
        packet.device = device;
        if is_http {
            headers::summarise_http(context, packet);
        } else {
            headers::summarise_dns(context, packet);
        }
        // Last, where the verifier's paths have met again, so that it checks the search only once.
        if is_request {
            packet.flags |= token_flag(skb, blurred(start + inner.offset + inner.header_length));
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
