//! Decides which packets concern a target.
//!
//! After NAT a packet may bear neither the target's address nor a conntrack entry, so the clients' own
//! ends are remembered too. This ignores namespaces and may let too much through: userspace joins and
//! scopes exactly.

use aya_ebpf::{
    macros::map,
    maps::{Array, HashMap, LruHashMap},
};
use probe_ebpf::{
    BUSY_WINDOW_NS, Endpoint, PortUse, TCP,
    board::Board,
    records::{self, Headers},
    watched,
};

use crate::{
    board::board,
    conntrack::Conntrack,
    kernel::{blurred, now},
};

/// Longer than the keepalive interval of Kubernetes clients.
const TCP_MEMORY_SECONDS: u32 = 120;
const UDP_MEMORY_SECONDS: u32 = 5;
const PACKETS_PER_WINDOW: u32 = 200;

pub const SYN: u16 = 0x02;
pub const ACK: u16 = 0x10;

#[repr(C)]
struct Client {
    until: u32,
    first_seq: u32,
    window: u32,
    packets: u32,
    /// The address before SNAT.
    origin: [u32; 4],
}

#[map]
static TARGETS: HashMap<Endpoint, u8> = HashMap::with_max_entries(4096, 0);
/// By an endpoint that a socket load balancer chose: what the client had asked for.
#[map]
static BALANCED: LruHashMap<Endpoint, Endpoint> = LruHashMap::with_max_entries(1024, 0);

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
pub fn give_role(port: u16, role: u32) {
    // SAFETY: map values stay valid while we run, and bits are only ever added.
    let port = PORTS.get_ptr_mut(u32::from(port)).map(|port| unsafe { &mut *port });
    // Reading first keeps the cache line shared between CPUs.
    if let Some(port) = port.filter(|port| port.roles & role != role) {
        port.roles |= role;
    }
}

/// False is certain. `address` is folded.
#[inline(always)]
pub fn may_be_target(address: u32, port: u16) -> bool {
    let (word, bit) = Board::place_of(address, port);
    board().is_some_and(|board| board.ends[word].get() & bit != 0)
}

/// Whether this end is certainly of no interest. Most ports say so without the folded address.
#[inline(always)]
pub fn is_idle(address: impl FnOnce() -> u32, port: u16) -> bool {
    PORTS.get(u32::from(port)).is_none_or(|used| {
        used.roles | used.client_until == 0
            || (used.roles & (PortUse::TUNNEL | PortUse::DNS) | used.client_until == 0
                && !may_be_target(address(), port))
    })
}

/// Its bits from `watched`; 0 if it is no target.
#[inline(always)]
pub fn target(end: &Endpoint) -> u8 {
    if port_has(end.port, PortUse::TARGET) { listed(end) } else { 0 }
}

#[inline(never)]
pub fn listed(end: &Endpoint) -> u8 {
    // SAFETY: a racing update can give a stale byte, and the memory stays valid while we run.
    let bits = unsafe { TARGETS.get(end) }.copied();
    blurred(bits.or_else(|| balanced(end).map(|_| watched::BALANCED)).unwrap_or(0).into()) as u8
}

/// The target that this endpoint has stood in for.
#[inline(always)]
pub fn balanced(end: &Endpoint) -> Option<&'static Endpoint> {
    // SAFETY: the memory stays valid while we run, and an entry is evicted only after a thousand others came.
    unsafe { BALANCED.get(end) }
}

/// From now on, packets for `endpoint` count as packets for `dialled`.
#[inline(never)]
pub fn note_balanced(endpoint: &Endpoint, dialled: &Endpoint) {
    let differs = endpoint.folded() != dialled.folded() || endpoint.port != dialled.port;
    let Some(board) = board().filter(|_| differs) else { return };
    let (word, bit) = Board::place_of(endpoint.folded(), endpoint.port);
    board.ends[word].set(board.ends[word].get() | bit);
    let dns = if endpoint.protocol == u16::from(TCP) { 0 } else { PortUse::DNS };
    give_role(endpoint.port, PortUse::TARGET | PortUse::BALANCED | dns);
    // The map evicts rather than fills, so there is no failure to handle.
    _ = BALANCED.insert(endpoint, dialled, 0);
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

/// The address that the client at `end` had before SNAT.
#[inline(always)]
pub fn origin(end: &Endpoint) -> [u32; 4] {
    // SAFETY: as in `client`.
    unsafe { CLIENTS.get(end) }.map_or(end.address, |client| client.origin)
}

/// Starts or prolongs following `end`. `first_seq` is 0 unless a TCP connection starts now.
#[inline(never)]
pub fn remember(end: &Endpoint, first_seq: u32, conntrack: Conntrack) {
    let memory = if end.protocol == u16::from(TCP) { TCP_MEMORY_SECONDS } else { UDP_MEMORY_SECONDS };
    let until = seconds() + memory;
    keep_port(end.port, until);
    match CLIENTS.get_ptr_mut(end) {
        // SAFETY: as in `client`.
        Some(client) if first_seq == 0 => unsafe { (*client).until = until },
        _ => {
            let mut original = [*end; 2];
            if conntrack.has_entry() {
                conntrack.read_original(&mut original);
            }
            // The map evicts rather than fills, so there is no failure to handle.
            _ = CLIENTS.insert(
                end,
                Client { until, first_seq, window: 0, packets: 0, origin: original[0].address },
                0,
            );
        }
    }
}

#[inline(always)]
fn keep_port(port: u16, until: u32) {
    if let Some(port) = PORTS.get_ptr_mut(u32::from(port)) {
        // SAFETY: as in `client`.
        unsafe { (*port).client_until = (*port).client_until.max(until) };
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
    let (reply, by_target) = if target(&headers.destination) != 0 {
        (false, true)
    } else if target(&headers.source) != 0 {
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
pub fn admit(headers: &Headers, conntrack: Conntrack, found: Match, rationed: bool) -> Option<u32> {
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
        remember(end, first_seq, conntrack);
    }
    if !is_tcp || !rationed {
        return Some(flags);
    }
    let Some(client) = client(end) else { return Some(flags) };
    let window = (now() / BUSY_WINDOW_NS) as u32;
    if client.window != window {
        client.window = window;
        client.packets = 0;
        client.until = seconds() + TCP_MEMORY_SECONDS;
        keep_port(end.port, client.until);
    }
    let packets = client.packets + 1;
    client.packets = packets;
    match packets {
        ..PACKETS_PER_WINDOW => Some(flags),
        PACKETS_PER_WINDOW => Some(flags | records::BUSY),
        _ => None,
    }
}
