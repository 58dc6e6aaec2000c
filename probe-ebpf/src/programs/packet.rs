//! Reports the packets that tracepoints show.

use core::{ffi::c_void, mem::MaybeUninit};

use aya_ebpf::{EbpfContext, helpers::generated::bpf_get_stack, programs::BtfTracePointContext};
use aya_log_ebpf::debug;
use bytemuck::{Pod, Zeroable};
use probe_ebpf::{
    Endpoint, PortUse, TCP, UDP,
    layout::{ABSENT, Field},
    records::{self, Dropped, Entry, Headers, Packet, kind},
};

use crate::{
    caller,
    filter::{self, Match},
    headers::{self, Bytes, ETH_P_IP, ETH_P_IPV6},
    kernel::{AF_INET, Pointer, Typed, layout, mapped, zero},
    ring, socket,
};

/// `skb->_nfct` is a pointer with an `enum ip_conntrack_info` in its low bits.
const INFO_MASK: u64 = 7;
const IP_CT_IS_REPLY: u64 = 3;
const IP_CT_UNTRACKED: u64 = 7;

/// The linear part of a packet. Tracing programs cannot reach page fragments; the uplink filter can.
#[derive(Zeroable)]
struct Linear {
    start: Pointer,
    length: u32,
}

impl Bytes for Linear {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        (offset + size_of::<T>() as u32 <= self.length).then(|| self.start.plus(offset).read())
    }
}

/// A packet that concerns a target.
#[derive(Zeroable)]
struct Sighting {
    bytes: Linear,
    headers: Headers,
    outer: Headers,
    conntrack: u64,
    flags: u32,
}

#[inline(always)]
pub fn crossed(context: &BtfTracePointContext, kind: u32) {
    if !is_plainly_unrelated(Typed(context.arg(0))) {
        report_crossing(context.as_ptr(), kind);
    }
}

#[inline(always)]
pub fn dropped(context: &BtfTracePointContext, location: u64, reason: u32) {
    if !is_plainly_unrelated(Typed(context.arg(0))) {
        report_drop(context.as_ptr(), location, reason);
    }
}

/// The rare paths are functions of their own, which keeps the common one in a few cache lines.
#[inline(never)]
fn report_crossing(context: *mut c_void, kind: u32) {
    let context = &BtfTracePointContext::new(context);
    let skb = Typed(context.arg(0));
    let mut room = MaybeUninit::uninit();
    let sighting = zero(&mut room);
    if recognise(context, skb, sighting, true).is_some() {
        let skb = skb.opaque();
        if kind == kind::TRANSMIT {
            name_sender(skb, sighting);
        }
        ring::report(filter::client_end(&sighting.headers, sighting.flags), |packet: &mut Packet| {
            describe(skb, sighting, kind, packet)
        });
    }
}

#[inline(never)]
fn report_drop(context: *mut c_void, location: u64, reason: u32) {
    let context = &BtfTracePointContext::new(context);
    let skb = Typed(context.arg(0));
    let mut room = MaybeUninit::uninit();
    let sighting = zero(&mut room);
    if recognise(context, skb, sighting, false).is_none() {
        return;
    }
    let skb = skb.opaque();
    name_sender(skb, sighting);
    ring::report(filter::client_end(&sighting.headers, sighting.flags), |record: &mut Dropped| {
        describe(skb, sighting, kind::DROP, &mut record.packet);
        record.location = location;
        record.reason = u64::from(reason);
        let mac_header: u16 = skb.get(Field::SkbMacHeader);
        if mac_header != u16::MAX {
            skb.follow(Field::SkbHead).plus(u32::from(mac_header)).read_into(&mut record.frame_destination);
        }
        let size = size_of_val(&record.stack) as u32;
        // SAFETY: the helper writes at most `size` bytes, and zeros where it has no frames.
        unsafe { bpf_get_stack(context.as_ptr(), record.stack.as_mut_ptr().cast(), size, 0) };
    });
}

#[inline(always)]
fn linear_part(skb: Typed) -> Linear {
    let network_header = u32::from(skb.load::<u16>(Field::SkbNetworkHeader));
    Linear {
        start: Pointer(skb.load(Field::SkbHead)).plus(network_header),
        length: skb.load::<u32>(Field::SkbTail).saturating_sub(network_header),
    }
}

#[inline(always)]
fn conntrack_of(skb: Typed) -> u64 {
    if layout(Field::SkbConntrack) == ABSENT { 0 } else { skb.load(Field::SkbConntrack) }
}

/// Runs for every packet on the machine, so it takes one read: of the conntrack entry, or else of the headers.
#[inline(always)]
fn is_plainly_unrelated(skb: Typed) -> bool {
    let protocol = u16::from_be(skb.load(Field::SkbProtocol));
    if !matches!(protocol, ETH_P_IP | ETH_P_IPV6) {
        return true;
    }
    let entry = Pointer(conntrack_of(skb) & !INFO_MASK);
    if entry.is_null() {
        headers::has_idle_ports(&linear_part(skb), protocol)
    } else {
        has_idle_tuples(entry)
    }
}

/// The entry's two tuples hold every port that its packets bear, before and after NAT.
#[inline(always)]
fn has_idle_tuples(entry: Pointer) -> bool {
    const TO_DESTINATION: usize = 20;
    const TO_PROTOCOL: usize = 22;
    const TO_REPLY: usize = 56;
    let distance = |field| layout(field).wrapping_sub(layout(Field::TupleSourcePort)) as usize;
    if distance(Field::TupleDestinationPort) != TO_DESTINATION
        || distance(Field::TupleProtocol) != TO_PROTOCOL
        || layout(Field::TupleSize) as usize != TO_REPLY
    {
        return false;
    }
    let halves: [u16; 40] = entry.at(Field::EntryTuples).get(Field::TupleSourcePort);
    let is_idle = |offset: usize| filter::port_is_idle(u16::from_be(halves[offset / 2]));
    matches!(halves[TO_PROTOCOL / 2].to_ne_bytes()[0], TCP | UDP)
        && is_idle(0)
        && is_idle(TO_DESTINATION)
        && is_idle(TO_REPLY)
        && is_idle(TO_REPLY + TO_DESTINATION)
}

#[inline(always)]
fn recognise(context: &BtfTracePointContext, skb: Typed, seen: &mut Sighting, rationed: bool) -> Option<()> {
    (seen.bytes, seen.conntrack) = (linear_part(skb), conntrack_of(skb));
    headers::parse(&seen.bytes, 0, &mut seen.headers)?;
    if let Some((offset, wrapping)) = headers::inner_packet(&seen.bytes, &mut seen.headers) {
        seen.outer = seen.headers;
        seen.flags = wrapping;
        headers::parse(&seen.bytes, offset, &mut seen.headers)?;
    }
    if !matches!(seen.headers.source.protocol as u8, TCP | UDP) {
        return None;
    }
    let translated = if seen.flags == 0 { by_conntrack(seen.conntrack, &seen.headers) } else { None };
    let found = match translated {
        Some(found) => found,
        None => filter::by_address(&seen.headers)?,
    };
    headers::parse_transport(&seen.bytes, &mut seen.headers);
    if seen.flags == 0 && seen.headers.header_length > seen.bytes.length {
        debug!(context, "a transport header lies outside the linear data");
        return None;
    }
    seen.flags |= filter::admit(&seen.headers, found, rationed)?;
    Some(())
}

/// Recognises a packet by how its connection began.
#[inline(always)]
fn by_conntrack(conntrack: u64, headers: &Headers) -> Option<Match> {
    if conntrack & !INFO_MASK == 0 {
        return None;
    }
    let original = Pointer(conntrack & !INFO_MASK).at(Field::EntryTuples);
    let mut end = headers.source;
    let mut is_ours = false;
    if filter::port_has(u16::from_be(original.get(Field::TupleDestinationPort)), PortUse::TARGET) {
        tuple_end(original, Field::TupleDestination, Field::TupleDestinationPort, &mut end);
        is_ours = filter::target(&end).is_some();
    }
    // After a socket load balancer and SNAT, only the entry still has the client's own end.
    if !is_ours && filter::port_had_client(u16::from_be(original.get(Field::TupleSourcePort))) {
        tuple_end(original, Field::TupleSource, Field::TupleSourcePort, &mut end);
        is_ours = filter::is_client(&end);
    }
    is_ours.then_some(Match { reply: conntrack & INFO_MASK >= IP_CT_IS_REPLY, by_target: true })
}

#[inline(always)]
fn tuple_end(tuple: Pointer, address: Field, port: Field, end: &mut Endpoint) {
    tuple.at(address).read_into(&mut end.address);
    if tuple.get::<u16>(Field::TupleFamily) == AF_INET {
        end.address = mapped(end.address[0]);
    }
    end.port = u16::from_be(tuple.get(port));
}

#[inline(never)]
fn describe_entry(conntrack: u64, entry: &mut Entry) {
    let pointer = Pointer(conntrack & !INFO_MASK);
    let original = pointer.at(Field::EntryTuples);
    let reply = original.plus(layout(Field::TupleSize));
    let [client, dialled, server, translated] = &mut entry.ends;
    tuple_end(original, Field::TupleSource, Field::TupleSourcePort, client);
    tuple_end(original, Field::TupleDestination, Field::TupleDestinationPort, dialled);
    tuple_end(reply, Field::TupleSource, Field::TupleSourcePort, server);
    tuple_end(reply, Field::TupleDestination, Field::TupleDestinationPort, translated);
    entry.status = pointer.get::<u64>(Field::EntryStatus) as u32;
    entry.info = (conntrack & INFO_MASK) as u32;
}

#[inline(always)]
fn name_sender(skb: Pointer, seen: &Sighting) {
    if seen.flags == 0 && seen.headers.source.protocol == u16::from(UDP) {
        caller::sending_datagram(skb.follow(Field::SkbSocket), &seen.headers);
    }
}

#[inline(always)]
fn describe(skb: Pointer, seen: &Sighting, kind: u32, packet: &mut Packet) {
    packet.headers = seen.headers;
    packet.outer = seen.outer;
    packet.flags = seen.flags;
    packet.ingress = skb.get(Field::SkbIngress);
    packet.mark = skb.get(Field::SkbMark);
    // The lowest bit says whether the packet holds a reference on its route.
    let route = Pointer(skb.get::<u64>(Field::SkbRoute) & !1);
    packet.routed_to = route.follow(Field::RouteDevice).get(Field::DeviceIndex);
    let device = skb.follow(Field::SkbDevice);
    packet.device = device.get(Field::DeviceIndex);
    device.at(Field::DeviceName).read_text(&mut packet.device_name);

    // In the output hook a packet has a socket and no device yet.
    let sock = skb.follow(Field::SkbSocket);
    let own_net = sock.follow(Field::SockNet);
    let net = if device.is_null() { own_net } else { device.follow(Field::DeviceNet) };
    ring::stamp(&mut packet.head, kind, net);
    if net.0 == own_net.0 && seen.flags & (records::REPLY | records::QUOTED) == 0 {
        socket::describe_sender(sock, packet);
    }

    if seen.conntrack == IP_CT_UNTRACKED {
        packet.flags |= records::UNTRACKED;
    } else if seen.conntrack != 0 {
        packet.flags |= records::TRACKED;
        describe_entry(seen.conntrack, &mut packet.entry);
    }
    headers::summarise_dns(&seen.bytes, packet);
}
