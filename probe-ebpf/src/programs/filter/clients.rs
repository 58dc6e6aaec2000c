//! Decides which packets concern a target, and remembers their clients.
//!
//! After NAT a packet may bear neither the target's address nor a conntrack entry, so the clients' own
//! ends are remembered too. This ignores namespaces and may let too much through: userspace joins and
//! scopes exactly.

use aya_ebpf::{macros::map, maps::LruHashMap};
use probe_ebpf::{
    BUSY_WINDOW_NS, Endpoint, TCP,
    records::{self, Headers},
};

use super::targets::target;
use crate::read::{
    config::{PORTS, keep_port},
    conntrack::Conntrack,
    headers::{ACK, SYN},
    kernel::now,
    seen::Seen,
};

/// Longer than the keepalive interval of Kubernetes clients.
const TCP_MEMORY_SECONDS: u32 = 120;
const UDP_MEMORY_SECONDS: u32 = 5;
/// Long enough for a SYN to be sent five times.
const HOLD_SECONDS: u32 = 16;
const PACKETS_PER_WINDOW: u32 = 200;

/// A connection in trouble. It stays followed even if its client uses the same port for another server.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Hold {
    until: u32,
    first_seq: u32,
}

#[repr(C)]
struct Client {
    until: u32,
    first_seq: u32,
    window: u32,
    packets: u32,
    /// The address before SNAT.
    origin: [u32; 4],
    hold: Hold,
}

#[map]
static CLIENTS: LruHashMap<Endpoint, Client> = LruHashMap::with_max_entries(16384, 0);

#[inline(always)]
fn seconds() -> u32 {
    (now() >> 30) as u32
}

#[inline(always)]
fn client(end: &Endpoint) -> Option<&'static mut Client> {
    // SAFETY: map values stay valid while we run. Races between CPUs can only miscount, or shorten a deadline.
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
        known => {
            // SAFETY: as in `client`.
            let hold = known.map(|known| unsafe { (*known).hold }).unwrap_or_default();
            let mut original = [*end; 2];
            if conntrack.has_entry() {
                conntrack.read_original(&mut original);
            }
            // The map evicts rather than fills, so there is no failure to handle.
            _ = CLIENTS.insert(
                end,
                Client { until, first_seq, window: 0, packets: 0, origin: original[0].address, hold },
                0,
            );
        }
    }
}

/// Starts following a connection that looks wrong, and that may bear no target's address.
#[inline(always)]
pub fn hold(end: &Endpoint, first_seq: u32) {
    remember(end, first_seq, Conntrack::NONE);
    if let Some(client) = CLIENTS.get_ptr_mut(end) {
        // SAFETY: as in `client`.
        unsafe { (*client).hold = Hold { until: seconds() + HOLD_SECONDS, first_seq } };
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
        && let Some(known) = client(end)
        && first_seq != known.first_seq
        && first_seq != known.hold.first_seq
    {
        // The port now serves an unrelated connection.
        if known.hold.until < seconds() {
            known.until = 0;
        }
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

/// Recognises a packet by how its connection began.
#[inline(always)]
pub fn by_conntrack(seen: &mut Seen) -> Option<Match> {
    let conntrack = seen.conntrack;
    if !conntrack.has_entry() {
        return None;
    }
    seen.read_original();
    let [client, dialled] = &seen.original;
    // After a socket load balancer and SNAT, only the entry still has the client's own end.
    let is_ours = target(dialled) != 0 || is_client(client);
    is_ours.then_some(Match { reply: conntrack.is_reply(), by_target: true })
}
