//! Reports the packets that tracepoints show.

use aya_ebpf::{
    EbpfContext, helpers::generated::bpf_get_stack, macros::map, maps::HashMap,
    programs::BtfTracePointContext,
};
use aya_log_ebpf::debug;
use bytemuck::Pod;
use core::ffi::c_void;
use probe_ebpf::{
    layout::{ABSENT, Field},
    records::{self, Dropped, Packet, kind},
    shared::switch,
};

use super::{connect, pending, queues, ring};
use crate::{
    filter::{clients, ranges, rewrites, targets, unwatched},
    read::{
        config::{is_on, shared, watches_ranges},
        conntrack::Conntrack,
        headers::{Bytes, ETH_P_IP, ETH_P_IPV6},
        kernel::{Pointer, Typed, has_direct_reads, layout, read_directly},
        seen::{Seen, site},
        socket,
        verifier::{barrier, hide_bounds},
    },
};

/// The indexes of the devices by which packets leave the node.
#[map]
static EXITS: HashMap<u32, u8> = HashMap::with_max_entries(1024, 0);

/// The linear part of a packet. Tracing programs cannot reach page fragments; the uplink filter can.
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

/// The same, where [`has_direct_reads`].
struct Direct(Typed);

impl Bytes for Direct {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        let offset = offset + u32::from(self.0.load::<u16>(Field::SkbNetworkHeader));
        (offset + size_of::<T>() as u32 <= self.0.load(Field::SkbTail))
            .then(|| read_directly(self.0, Field::SkbHead, offset))
    }
}

#[inline(always)]
pub fn crossed<const KIND: u32>(context: &BtfTracePointContext) {
    // At rest only DNS and handshakes are wanted here, and their headers tell them, as they do at an exit.
    if !is_plainly_unrelated(Typed(context.arg(0)), is_on(switch::TRACING)) {
        report_crossing::<KIND>(context.as_ptr());
    }
}

#[inline(always)]
pub fn dropped(context: &BtfTracePointContext) {
    if !is_plainly_unrelated(Typed(context.arg(0)), true) {
        // Before 5.17 there is no third argument. The constant makes the read dead code there.
        let reason = if layout(Field::HasDropReason) == 1 { context.arg::<u32>(2) } else { 0 };
        report_drop(context.as_ptr(), context.arg(1), reason);
    }
}

/// A packet enters a qdisc, or leaves it.
#[inline(always)]
pub fn queued<const IS_LEAVING: bool>(skb: Typed) {
    /// No kind of record has this number or the next.
    const SCRATCH: u32 = 6;
    if skb.0.is_null() || (is_plainly_unrelated(skb, true) && !watches_ranges()) {
        return;
    }
    Seen::with(SCRATCH + u32::from(IS_LEAVING), |seen| {
        let bytes = linear_part(skb);
        if seen.parse(&bytes, &bytes).is_none() || seen.flags & records::QUOTED != 0 {
            return;
        }
        if !IS_LEAVING {
            return queues::entered(seen);
        }
        seen.conntrack = Conntrack(conntrack_of(skb).0 & u64::from(seen.is_wrapped()).wrapping_sub(1));
        locate(skb, seen);
        seen.read_original();
        let is_reply = !seen.conntrack.has_entry() && targets::target(&seen.headers.source) != 0;
        queues::left(seen, if is_reply { &seen.original[1] } else { &seen.original[0] });
    });
}

/// The rare paths are functions of their own, which keeps the common one in a few cache lines.
#[inline(never)]
fn report_crossing<const KIND: u32>(context: *mut c_void) {
    let context = &BtfTracePointContext::new(context);
    let skb = Typed(context.arg(0));
    Seen::with(KIND, |seen| {
        if recognise::<KIND>(context, skb, seen).is_some() {
            report_packet::<KIND>(skb.opaque(), seen);
        }
    });
}

#[inline(never)]
fn report_packet<const KIND: u32>(skb: Pointer, seen: &Seen) {
    if KIND == kind::TRANSMIT {
        name_sender(skb, seen);
    }
    ring::report(clients::client_end(&seen.headers, seen.flags), |packet: &mut Packet| {
        describe(skb, seen, KIND, packet)
    });
}

#[inline(never)]
fn report_drop(context: *mut c_void, location: u64, reason: u32) {
    let context = &BtfTracePointContext::new(context);
    let skb = Typed(context.arg(0));
    Seen::with(kind::DROP, |seen| {
        if recognise::<{ kind::DROP }>(context, skb, seen).is_some() {
            report_dropped(context.as_ptr(), skb.opaque(), seen, location, reason);
        }
    });
}

#[inline(never)]
fn report_dropped(context: *mut c_void, skb: Pointer, seen: &Seen, location: u64, reason: u32) {
    name_sender(skb, seen);
    ring::report(clients::client_end(&seen.headers, seen.flags), |record: &mut Dropped| {
        describe(skb, seen, kind::DROP, &mut record.packet);
        record.location = location;
        record.reason = u64::from(reason);
        let mac_header: u16 = skb.get(Field::SkbMacHeader);
        if mac_header != u16::MAX {
            skb.follow(Field::SkbHead).plus(u32::from(mac_header)).read_into(&mut record.frame_destination);
        }
        // A tc program's five words follow the eight bytes that the qdisc layer keeps there.
        skb.at(Field::SkbControl).plus(8).read_into(&mut record.control);
        let size = size_of_val(&record.stack) as u32;
        // SAFETY: the helper writes at most `size` bytes, and zeros where it has no frames.
        unsafe { bpf_get_stack(context, record.stack.as_mut_ptr().cast(), size, 0) };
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
fn conntrack_of(skb: Typed) -> Conntrack {
    Conntrack(if layout(Field::SkbConntrack) == ABSENT { 0 } else { skb.load(Field::SkbConntrack) })
}

/// Runs for every packet on the machine, so it takes at most one helper: for the conntrack entry, or else the headers.
#[inline(always)]
fn is_plainly_unrelated(skb: Typed, sees_past_nat: bool) -> bool {
    let protocol = u16::from_be(skb.load(Field::SkbProtocol));
    let conntrack = if sees_past_nat { conntrack_of(skb) } else { Conntrack::NONE };
    if !matches!(protocol, ETH_P_IP | ETH_P_IPV6) {
        true
    } else if has_direct_reads() && !conntrack.has_entry() {
        is_unwatched(&Direct(skb), protocol, Conntrack::NONE)
    } else {
        is_unwatched_by_helper(skb, protocol, conntrack)
    }
}

/// It is a function of its own, so that its buffers do not add to the stack of the rest.
#[inline(never)]
fn is_unwatched_by_helper(skb: Typed, protocol: u16, conntrack: Conntrack) -> bool {
    is_unwatched(&linear_part(skb), protocol, conntrack)
}

#[inline(always)]
fn is_unwatched(bytes: &impl Bytes, protocol: u16, conntrack: Conntrack) -> bool {
    let has_unwatched_ends = if conntrack.has_entry() {
        conntrack.all_ends(|address, port| unwatched::is_unwatched(|| address, port))
    } else {
        unwatched::has_unwatched_ends(bytes, protocol) && !unwatched::may_be_rewritten_syn(bytes, protocol)
    };
    has_unwatched_ends && !unwatched::may_be_range_handshake(bytes, protocol)
}

/// In the output hook a packet has a socket and no device yet.
#[inline(always)]
fn net_of(device: Pointer, own_net: Pointer) -> Pointer {
    if device.is_null() { own_net } else { device.follow(Field::DeviceNet) }
}

/// The inode of the namespace that `field` of `owner` points to; 0 without one.
#[inline(always)]
fn namespace_of(owner: Option<Typed>, field: Field) -> u32 {
    hide_bounds(owner.and_then(|owner| owner.follow(field)).map_or(0, |net| net.load(Field::NetInode)))
}

#[inline(never)]
fn locate(skb: Typed, seen: &mut Seen) {
    let own = namespace_of(skb.follow(Field::SkbSocket), Field::SockNet);
    (seen.namespace, seen.device, seen.mark) = (own, 0, skb.load(Field::SkbMark));
    seen.ingress = skb.load(Field::SkbIngress);
    if let Some(device) = skb.follow(Field::SkbDevice) {
        (seen.namespace, seen.device) =
            (namespace_of(Some(device), Field::DeviceNet), device.load(Field::DeviceIndex));
    }
    barrier();
    if seen.namespace == own {
        seen.site |= site::AT_SOCKET;
    }
    if shared().is_some_and(|shared| shared.node.get() == seen.namespace) {
        let is_exit = |index: u32| EXITS.get_ptr(index).is_some();
        seen.site |= site::IN_NODE;
        if is_exit(seen.ingress) {
            seen.site |= site::FROM_OUTSIDE;
        }
        if !seen.is_at(site::DROP) && is_exit(seen.device) {
            seen.site |= site::LEAVING;
        }
    } else if seen.is_udp() && is_on(switch::PROGRAMS) && leads_to_the_node(skb.get(Field::SkbDevice)) {
        seen.site |= site::POD_EDGE;
    }
    barrier();
}

/// A veth's and a netkit's private data start with their other end, and follow the device at a multiple of 32 bytes.
#[inline(never)]
fn leads_to_the_node(device: u64) -> bool {
    let peer = Pointer(Pointer(device).plus((layout(Field::DeviceSize) + 31) & !31).read());
    let namespace: u32 = peer.follow(Field::DeviceNet).get(Field::NetInode);
    shared().is_some_and(|shared| shared.node.get() == namespace)
}

#[inline(always)]
fn recognise<const KIND: u32>(context: &BtfTracePointContext, skb: Typed, seen: &mut Seen) -> Option<()> {
    let (bytes, is_drop) = (linear_part(skb), KIND == kind::DROP);
    (seen.conntrack, seen.site) = (conntrack_of(skb), if is_drop { site::DROP } else { 0 });
    seen.parse(&bytes, &bytes)?;
    if !seen.is_wrapped() && seen.headers.header_length > bytes.length {
        debug!(context, "a transport header lies outside the linear data");
        return None;
    }
    seen.conntrack = Conntrack(conntrack_of(skb).0 & u64::from(seen.is_wrapped()).wrapping_sub(1));
    locate(skb, seen);
    let is_settled = match KIND {
        // What arrives was sent before, or has passed an exit's program.
        kind::RECEIVE => seen.is_udp() && !is_on(switch::EVERY_QUERY),
        _ => pending::is_settled_in_kernel(seen),
    };
    if is_settled || !(is_drop || seen.is_udp() || is_on(switch::TRACING)) {
        return None;
    }
    admit::<KIND>(seen)
}

#[inline(never)]
fn admit<const KIND: u32>(seen: &mut Seen) -> Option<()> {
    let found = clients::by_conntrack(seen)
        .or_else(|| rewrites::by_first_seq(seen))
        .or_else(|| clients::by_address(&seen.headers));
    let found =
        if KIND == kind::DROP { found.or_else(|| ranges::by_dropped_handshake(seen)) } else { found }?;
    barrier();
    seen.flags |= clients::admit(&seen.headers, seen.conntrack, found, KIND != kind::DROP)?;
    if KIND == kind::TRANSMIT && seen.is_at(site::AT_SOCKET) && !found.reply {
        rewrites::note_syn(seen);
    }
    Some(())
}

#[inline(never)]
fn name_sender(skb: Pointer, seen: &Seen) {
    if seen.is_udp() && !seen.is_wrapped() && seen.flags & records::REPLY == 0 {
        connect::sending_datagram(skb.follow(Field::SkbSocket), &seen.headers);
    }
}

#[inline(always)]
fn describe(skb: Pointer, seen: &Seen, kind: u32, packet: &mut Packet) {
    seen.describe(packet);
    packet.ingress = skb.get(Field::SkbIngress);
    // The lowest bit says whether the packet holds a reference on its route.
    let route = Pointer(skb.get::<u64>(Field::SkbRoute) & !1);
    packet.routed_to = route.follow(Field::RouteDevice).get(Field::DeviceIndex);
    let (device, sock) = (skb.follow(Field::SkbDevice), skb.follow(Field::SkbSocket));
    device.at(Field::DeviceName).read_text(&mut packet.device_name);
    ring::stamp(&mut packet.head, kind, net_of(device, sock.follow(Field::SockNet)));
    if seen.is_at(site::AT_SOCKET) && seen.flags & (records::REPLY | records::QUOTED) == 0 {
        socket::describe_sender(sock, packet);
    }
    // Rules test a wrapper by its own entry.
    let conntrack = Conntrack(skb.get(Field::SkbConntrack));
    if conntrack.is_untracked() {
        packet.flags |= records::UNTRACKED;
    } else if conntrack.has_entry() {
        packet.flags |= records::TRACKED;
        conntrack.describe(&mut packet.entry);
    }
}
