//! Tells which addresses are targets, or stand in for one behind a socket load balancer.

use aya_ebpf::{
    macros::map,
    maps::{HashMap, LruHashMap},
};
use probe_ebpf::{Endpoint, PortUse, TCP, layout::Field, shared::SharedMemory, watched};

use crate::read::{
    config::{give_role, port_has, shared},
    kernel::{AF_INET6, Typed},
    verifier::hide_bounds,
};

#[map]
static TARGETS: HashMap<Endpoint, u8> = HashMap::with_max_entries(4096, 0);

/// Maps an endpoint that a socket load balancer chose to what the client had asked for.
#[map]
static BALANCED: LruHashMap<Endpoint, Endpoint> = LruHashMap::with_max_entries(1024, 0);

/// May wrongly say true, but never wrongly false. `address` is folded.
#[inline(always)]
pub fn may_be_target(address: u32, port: u16) -> bool {
    let (word, bit) = SharedMemory::bit_of(address, port);
    shared().is_some_and(|shared| shared.ends[word].get() & bit != 0)
}

/// Gives the end's bits from `watched`, or 0 if it is no target.
#[inline(always)]
pub fn target(end: &Endpoint) -> u8 {
    if port_has(end.port, PortUse::TARGET) { listed(end) } else { 0 }
}

#[inline(never)]
pub fn listed(end: &Endpoint) -> u8 {
    // SAFETY: a racing update can give a stale byte, and the memory stays valid while we run.
    let bits = unsafe { TARGETS.get(end) }.copied();
    hide_bounds(bits.or_else(|| balanced(end).map(|_| watched::BALANCED)).unwrap_or(0).into()) as u8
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
    let Some(shared) = shared().filter(|_| differs) else { return };
    let (word, bit) = SharedMemory::bit_of(endpoint.folded(), endpoint.port);
    shared.ends[word].set(shared.ends[word].get() | bit);
    let dns = if endpoint.protocol == u16::from(TCP) { 0 } else { PortUse::DNS };
    give_role(endpoint.port, PortUse::TARGET | PortUse::BALANCED | dns);
    // The map evicts rather than fills, so there is no failure to handle.
    _ = BALANCED.insert(endpoint, dialled, 0);
}

/// Whether the socket may be a target's. It is never wrongly false, and needs no helper call.
#[inline(always)]
pub fn may_be_targets(sock: Typed) -> bool {
    let port = u16::from_be(sock.load(Field::SockRemotePort));
    port_has(port, PortUse::TARGET)
        && (sock.load::<u16>(Field::SockFamily) == AF_INET6
            || may_be_target(sock.load(Field::SockRemote4), port))
}
