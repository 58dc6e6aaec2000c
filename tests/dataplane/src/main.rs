//! A likeness of the eBPF dataplanes that cannot run in the lab. It speaks only IPv4, TCP and UDP.
//!
//! Its programs and maps have the real ones' names and layouts, and use the same kernel helpers.

#![no_std]
#![no_main]

use aya_ebpf::{
    bindings::{BPF_F_MARK_MANGLED_0, BPF_F_NO_PREALLOC, BPF_F_PSEUDO_HDR, TC_ACT_OK, TC_ACT_SHOT},
    helpers::{bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer},
    macros::{classifier, map},
    maps::{Array, HashMap, LpmTrie},
    programs::TcContext,
};

const IP: usize = 14;
const L4: usize = IP + 20;
const TCP: u8 = 6;
const UDP: u8 = 17;
const NO_BACKEND: u32 = 158;
const TTL_EXCEEDED: u32 = 196;

/// The indices of `SETTINGS`. A zero turns each off.
const UPLINK: u32 = 0;
const MASQUERADE_TO: u32 = 1;
const NETKIT: u32 = 2;

/// An address and a port, each as it lies in a packet.
type End = [u32; 2];

#[map(name = "cilium_lb4_services_v2")]
static SERVICES: HashMap<[u32; 3], [u32; 3]> = HashMap::with_max_entries(64, 0);
#[map(name = "cilium_lb4_backends_v3")]
static BACKENDS: HashMap<u32, [u32; 3]> = HashMap::with_max_entries(64, 0);
/// Only probe reads these two.
#[map(name = "cali_v4_nat_fe3")]
static CALICO_FRONTENDS: LpmTrie<[u8; 12], [u8; 20]> = LpmTrie::with_max_entries(64, BPF_F_NO_PREALLOC);
#[map(name = "cali_v4_nat_be")]
static CALICO_BACKENDS: HashMap<[u8; 8], [u8; 8]> = HashMap::with_max_entries(64, 0);
#[map]
static SETTINGS: Array<u32> = Array::with_max_entries(3, 0);
/// The device of each local pod's address.
#[map]
static PODS: HashMap<u32, u32> = HashMap::with_max_entries(64, 0);
/// For a destination: the action, and the reason and the endpoint that a note names.
#[map]
static VERDICTS: HashMap<End, [u32; 3]> = HashMap::with_max_entries(64, 0);
/// What undoes each translation in a reply.
#[map]
static REPLIES: HashMap<[End; 2], [End; 2]> = HashMap::with_max_entries(4096, 0);

struct Packet {
    context: TcContext,
    protocol: u8,
    /// Its source and its destination.
    ends: [End; 2],
}

/// The error is the action that ends its way through the program.
type Step = Result<(), i32>;

fn setting(index: u32) -> u32 {
    SETTINGS.get(index).copied().unwrap_or(0)
}

#[inline(always)]
fn lookup<K, V: Copy>(map: &HashMap<K, V>, key: &K) -> Option<V> {
    // SAFETY: the value is copied at once, and the lab changes no entry while a packet uses it.
    unsafe { map.get(key) }.copied()
}

impl Packet {
    #[inline(always)]
    fn parse(context: TcContext) -> Option<Self> {
        let protocol = context.load(IP + 9).ok().filter(|protocol| [TCP, UDP].contains(protocol))?;
        let end = |side: usize| {
            Some([context.load(IP + 12 + 4 * side).ok()?, context.load::<u16>(L4 + 2 * side).ok()?.into()])
        };
        let (ends, is_ipv4) = ([end(0)?, end(1)?], context.load(12) == Ok(0x0800_u16.to_be()));
        is_ipv4.then_some(Self { context, protocol, ends })
    }

    /// The helpers fail only for a packet that is cut short, and then the client's request fails too.
    #[inline(always)]
    fn set(&mut self, side: usize, [address, port]: End) {
        let [old_address, old_port] = core::mem::replace(&mut self.ends[side], [address, port]);
        let (sum, flags) = if self.protocol == TCP { (L4 + 16, 0) } else { (L4 + 6, BPF_F_MARK_MANGLED_0) };
        let context = &self.context;
        _ = context.l4_csum_replace(
            sum,
            old_address.into(),
            address.into(),
            (flags | BPF_F_PSEUDO_HDR | 4).into(),
        );
        _ = context.l4_csum_replace(sum, old_port.into(), port.into(), (flags | 2).into());
        _ = context.l3_csum_replace(IP + 10, old_address.into(), address.into(), 4);
        _ = context.store(IP + 12 + 4 * side, &address, 0);
        _ = context.store(L4 + 2 * side, &(port as u16), 0);
    }

    #[inline(always)]
    fn translate(&mut self, side: usize, end: End) {
        let [source, destination] = self.ends;
        self.set(side, end);
        _ = REPLIES.insert([self.ends[1], self.ends[0]], [destination, source], 0);
    }

    #[inline(always)]
    fn undo_translation(&mut self) {
        if let Some([source, destination]) = lookup(&REPLIES, &self.ends) {
            self.set(0, source);
            self.set(1, destination);
        }
    }

    /// Leaves Cilium's note, if there is a reason.
    #[inline(always)]
    fn end_with(&mut self, [action, reason, endpoint]: [u32; 3]) -> Step {
        if reason != 0 {
            let words = self.context.cb_mut().as_mut_ptr();
            for (index, word) in [1, 2, reason, endpoint, action].into_iter().enumerate() {
                // SAFETY: there are five words. The verifier takes only writes of one word each.
                unsafe { words.add(index).write_volatile(word) };
            }
        }
        Err(action as i32)
    }

    #[inline(always)]
    fn enforce(&mut self) -> Step {
        lookup(&VERDICTS, &self.ends[1]).map_or(Ok(()), |verdict| self.end_with(verdict))
    }

    /// Always picks the first backend.
    #[inline(always)]
    fn balance(&mut self) -> Step {
        let ([address, port], protocol) = (self.ends[1], self.protocol.into());
        let slot = |slot: u32| lookup(&SERVICES, &[address, port | slot << 16, protocol]);
        match (slot(0), slot(1).and_then(|[id, ..]| lookup(&BACKENDS, &id))) {
            (None, _) => {}
            (_, Some([address, port, _])) => self.translate(1, [address, port & 0xffff]),
            _ => return self.end_with([TC_ACT_SHOT as u32, NO_BACKEND, 0]),
        }
        Ok(())
    }

    #[inline(always)]
    fn hop(&mut self) -> Step {
        let old: u16 = self.context.load(IP + 8).map_err(|_| TC_ACT_SHOT)?;
        if old & 0xff <= 1 {
            return self.end_with([TC_ACT_SHOT as u32, TTL_EXCEEDED, 0]);
        }
        _ = self.context.l3_csum_replace(IP + 10, old.into(), (old - 1).into(), 2);
        self.context.store(IP + 8, &(old - 1), 0).map_err(|_| TC_ACT_SHOT)
    }

    /// A netkit's program runs as the pod sends, where the kernel allows no `bpf_redirect_peer`.
    #[inline(always)]
    fn deliver(&mut self, by_peer: bool) -> Step {
        let Some(device) = lookup(&PODS, &self.ends[1][0]) else { return Ok(()) };
        self.hop()?;
        // SAFETY: these helpers take only numbers.
        Err(unsafe { if by_peer { bpf_redirect_peer(device, 0) } else { bpf_redirect(device, 0) } } as i32)
    }

    #[inline(always)]
    fn leave_pod(&mut self) -> Step {
        self.balance()?;
        self.enforce()?;
        self.undo_translation();
        self.deliver(setting(NETKIT) == 0)?;
        self.hop()?;
        // SAFETY: without parameters, the helper finds the next hop itself.
        Err(unsafe { bpf_redirect_neigh(setting(UPLINK), core::ptr::null_mut(), 0, 0) } as i32)
    }

    #[inline(always)]
    fn leave_node(&mut self) -> Step {
        let ([address, port], own) = (self.ends[0], setting(MASQUERADE_TO));
        if own != 0 && lookup(&PODS, &address).is_some() {
            self.translate(0, [own, port ^ 0x0100]);
        }
        Ok(())
    }

    #[inline(always)]
    fn enter_node(&mut self) -> Step {
        self.undo_translation();
        self.undo_translation();
        self.deliver(true)
    }
}

macro_rules! programs {
    ($($name:ident => $step:ident,)*) => {$(
        #[classifier]
        fn $name(context: TcContext) -> i32 {
            Packet::parse(context).and_then(|mut packet| packet.$step().err()).unwrap_or(TC_ACT_OK)
        }
    )*};
}

programs! {
    cil_from_container => leave_pod,
    cil_to_netdev => leave_node,
    cil_from_netdev => enter_node,
    cali_tc_from_wep => leave_pod,
    cali_tc_to_hep => leave_node,
    cali_tc_from_hep => enter_node,
    own_from_pod => leave_pod,
    own_to_uplink => leave_node,
    own_from_uplink => enter_node,
    handle_egress => enforce,
    handle_ingress => enforce,
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
