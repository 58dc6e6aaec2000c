//! Decides which packets concern a target.
//!
//! After NAT a packet may bear neither the target's address nor a conntrack entry, so the clients' own
//! ends are remembered too. This ignores namespaces and may let too much through: userspace joins and
//! scopes exactly.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{Array, HashMap, LruHashMap},
};
use probe_ebpf::{
    BUSY_WINDOW_NS, Endpoint, PortUse, TCP, payload,
    records::{self, Headers},
};

use crate::kernel::now;

/// Longer than the keepalive interval of Kubernetes clients.
const TCP_MEMORY_SECONDS: u32 = 120;
const UDP_MEMORY_SECONDS: u32 = 5;
const PACKETS_PER_WINDOW: u32 = 200;

const SYN: u16 = 0x02;
const ACK: u16 = 0x10;

#[repr(C)]
struct Client {
    until: u32,
    first_seq: u32,
    window: u32,
    packets: u32,
}

#[map]
static TARGETS: HashMap<Endpoint, u8> = HashMap::with_max_entries(512, 0);

#[map]
static CLIENTS: LruHashMap<Endpoint, Client> = LruHashMap::with_max_entries(16384, 0);

#[map]
static PORTS: Array<PortUse> = Array::with_max_entries(1 << 16, 0);

#[inline(always)]
fn seconds() -> u32 {
    (now() >> 30) as u32
}

#[inline(always)]
pub fn port_has(port: u16, role: u32) -> bool {
    PORTS.get(u32::from(port)).is_some_and(|used| used.roles & role != 0)
}

#[inline(always)]
pub fn port_had_client(port: u16) -> bool {
    PORTS.get(u32::from(port)).is_some_and(|used| used.client_until != 0)
}

#[inline(always)]
pub fn port_is_idle(port: u16) -> bool {
    PORTS.get(u32::from(port)).is_none_or(|used| used.roles | used.client_until == 0)
}

/// What may be read of this target's payload; `None` if it is no target.
#[inline(always)]
pub fn target(end: &Endpoint) -> Option<u8> {
    if port_has(end.port, PortUse::TARGET) { listed(end) } else { None }
}

#[inline(always)]
pub fn listed(end: &Endpoint) -> Option<u8> {
    // SAFETY: a racing update can give a stale byte, and the memory stays valid while we run.
    unsafe { TARGETS.get(end) }.copied()
}

/// Treats a socket load balancer's endpoint as a target, where the client's own port is not yet known.
#[inline(always)]
pub fn follow_server(end: &Endpoint) {
    if let Some(port) = PORTS.get_ptr_mut(u32::from(end.port)) {
        // SAFETY: map values stay valid while we run, and bits are only ever added.
        unsafe { (*port).roles |= PortUse::TARGET };
    }
    // It is there already, or the map is full and this endpoint goes unseen.
    _ = TARGETS.insert(end, payload::OPAQUE, BPF_NOEXIST.into());
}

#[inline(always)]
fn client(end: &Endpoint) -> Option<&'static mut Client> {
    // SAFETY: map values stay valid while we run. Races between CPUs only blur a count or a deadline.
    let port = unsafe { &mut *PORTS.get_ptr_mut(u32::from(end.port))? };
    if port.client_until == 0 {
        return None;
    }
    let seconds = seconds();
    if port.client_until < seconds {
        port.client_until = 0;
        return None;
    }
    // SAFETY: as above.
    let client = unsafe { &mut *CLIENTS.get_ptr_mut(end)? };
    (client.until >= seconds).then_some(client)
}

#[inline(always)]
pub fn is_client(end: &Endpoint) -> bool {
    client(end).is_some()
}

/// Starts or prolongs following `end`. `first_seq` is 0 unless a TCP connection starts now.
#[inline(never)]
pub fn remember(end: &Endpoint, first_seq: u32) {
    let memory = if end.protocol == u16::from(TCP) { TCP_MEMORY_SECONDS } else { UDP_MEMORY_SECONDS };
    let until = seconds() + memory;
    if let Some(port) = PORTS.get_ptr_mut(u32::from(end.port)) {
        // SAFETY: as in `client`.
        unsafe { (*port).client_until = (*port).client_until.max(until) };
    }
    match CLIENTS.get_ptr_mut(end) {
        // SAFETY: as in `client`.
        Some(client) if first_seq == 0 => unsafe { (*client).until = until },
        // The map evicts rather than fills, so there is no failure to handle.
        _ => _ = CLIENTS.insert(end, Client { until, first_seq, window: 0, packets: 0 }, 0),
    }
}

#[inline(always)]
pub fn first_seq(headers: &Headers) -> u32 {
    if headers.control & (SYN | ACK) == SYN { headers.seq } else { 0 }
}

#[inline(always)]
pub fn client_end(headers: &Headers, flags: u32) -> &Endpoint {
    if flags & records::REPLY == 0 { &headers.source } else { &headers.destination }
}

/// How a packet was recognised.
#[derive(Clone, Copy)]
pub struct Match {
    pub reply: bool,
    /// By the target's address or a conntrack entry, rather than by the client's end alone.
    pub by_target: bool,
}

#[inline(always)]
pub fn by_address(headers: &Headers) -> Option<Match> {
    let (reply, by_target) = if target(&headers.destination).is_some() {
        (false, true)
    } else if target(&headers.source).is_some() {
        (true, true)
    } else if is_client(&headers.source) {
        (false, false)
    } else if is_client(&headers.destination) {
        (true, false)
    } else {
        return None;
    };
    Some(Match { reply, by_target })
}

/// Keeps the client's entry fresh and rations bulk transfers. Gives the packet's flags, or `None` if it
/// is not to be reported.
#[inline(always)]
pub fn admit(headers: &Headers, found: Match, rationed: bool) -> Option<u32> {
    let flags = if found.reply { records::REPLY } else { 0 };
    let end = client_end(headers, flags);
    let is_tcp = end.protocol == u16::from(TCP);
    let first_seq = first_seq(headers);
    if !found.by_target
        && first_seq != 0
        && let Some(known) = client(end).filter(|known| known.first_seq != first_seq)
    {
        // The port now serves an unrelated connection.
        known.until = 0;
        return None;
    }
    if found.by_target {
        remember(end, first_seq);
    }
    if !is_tcp || !rationed {
        return Some(flags);
    }
    let Some(client) = client(end) else { return Some(flags) };
    let window = (now() / BUSY_WINDOW_NS) as u32;
    if client.window != window {
        client.window = window;
        client.packets = 0;
        remember(end, 0);
    }
    let packets = client.packets + 1;
    client.packets = packets;
    match packets {
        ..PACKETS_PER_WINDOW => Some(flags),
        PACKETS_PER_WINDOW => Some(flags | records::BUSY),
        _ => None,
    }
}
