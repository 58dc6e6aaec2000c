//! The filter of the packet sockets on the uplinks.
//!
//! It is far cheaper than a tracepoint, and it is the only kind of program here that can read page
//! fragments, where TCP payload usually lies.

use core::mem::MaybeUninit;

use aya_ebpf::{
    EbpfContext, bindings::__sk_buff, helpers::generated::bpf_skb_load_bytes, programs::SkBuffContext,
};
use bytemuck::{Pod, Zeroable};
use probe_ebpf::{
    TCP, UDP, payload,
    records::{self, Headers, Packet, kind},
};

use crate::{
    filter,
    headers::{self, Bytes},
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

impl Bytes for SkBuffContext {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper checks the offset, and fills all of `value` when it returns 0. Any bytes
        // make a valid `Pod`.
        unsafe {
            let status =
                bpf_skb_load_bytes(self.as_ptr(), offset, value.as_mut_ptr().cast(), size_of::<T>() as u32);
            (status == 0).then(|| value.assume_init())
        }
    }
}

#[inline(always)]
pub fn crossed(context: &SkBuffContext) -> Option<()> {
    let skb = context.as_ptr().cast::<__sk_buff>();
    // SAFETY: a socket filter's context is a `__sk_buff`, and these fields are open to it.
    let (protocol, packet_type, device) = unsafe { ((*skb).protocol, (*skb).pkt_type, (*skb).ifindex) };
    if !matches!(u16::from_be(protocol as u16), 0x0800 | 0x86dd) {
        return None;
    }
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
    ring::report(|packet: &mut Packet| {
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
