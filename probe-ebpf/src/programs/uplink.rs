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
};

use crate::{
    filter,
    headers::{self, Bytes, ETH_P_IP, ETH_P_IPV6},
    kernel::{now, zero},
    ring,
};

const PACKET_OUTGOING: u32 = 4;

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
                self.start + offset,
                value.as_mut_ptr().cast(),
                size_of::<T>() as u32,
            );
            (status == 0).then(|| value.assume_init())
        }
    }
}

#[inline(always)]
pub fn crossed(skb: *mut __sk_buff, start: u32) {
    // SAFETY: it is the program's context, and this field is open to both kinds of program.
    let protocol = u16::from_be(unsafe { (*skb).protocol } as u16);
    if matches!(protocol, ETH_P_IP | ETH_P_IPV6) && !headers::has_idle_ports(&Frame { skb, start }, protocol)
    {
        report(skb, start);
    }
}

#[inline(never)]
fn report(skb: *mut __sk_buff, start: u32) -> Option<()> {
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
    flags |= filter::admit(inner, found, true)?;
    let server = if found.reply { &inner.source } else { &inner.destination };
    let is_http = filter::target(server) == Some(payload::HTTP) && flags & records::QUOTED == 0;
    ring::report(filter::client_end(inner, flags), |packet: &mut Packet| {
        packet.head.kind = if packet_type == PACKET_OUTGOING { kind::UPLINK_OUT } else { kind::UPLINK_IN };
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
    });
    Some(())
}
