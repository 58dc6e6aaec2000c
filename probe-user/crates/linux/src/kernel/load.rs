//! Fits the eBPF object to the running kernel, or says why that cannot be done.

use std::{
    collections::HashMap,
    fs, io,
    os::unix::fs::MetadataExt,
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

use aya::{EbpfLoader, VerifierLogLevel};
use nix::{
    sys::{
        resource::{RLIM_INFINITY, Resource, setrlimit},
        stat::minor,
    },
    time::{ClockId, clock_getres},
};
use probe_ebpf::layout::{ABSENT, Field, Layout};
use probe_model::{event::Namespace, exchange::Mode};

use super::{
    btf::{BTF_PATH, Btf, BtfError},
    decode::Decoder,
    error::LoadError,
    hooks::{self, Hooks},
    ring::Events,
    shared::SharedMemory,
    symbols::Symbols,
};

/// A socket that has heard nothing for this long has stalled. TCP repairs ordinary loss sooner.
const STALL: Duration = Duration::from_millis(400);
/// The callers of this many connections to a range are stored. The oldest are evicted.
const MAX_CONNECTING: u32 = 8192;
/// The programs' hashes rely on the sizes of the last four.
const TIMING_MAPS: [(&str, u32); 7] = [
    ("TIMED", 8192),
    ("SERVING", 8192),
    ("HISTOGRAMS", 1024),
    ("LOOKUPS", 1024),
    ("FINISHED", 1024),
    ("BACKLOGS", 4096),
    ("WAITS", 4096),
];
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

/// What is not wanted is never loaded, and its maps have one entry.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub ranges: bool,
    pub inbound: bool,
    pub slow: Option<Duration>,
}

/// Loads the programs, and attaches those that stay attached.
pub fn load(node: Namespace, mode: Mode, wanted: Wanted) -> Result<(Hooks, Events), LoadError> {
    if fs::read_to_string("/sys/kernel/security/lockdown")
        .is_ok_and(|modes| modes.contains("[confidentiality]"))
    {
        return Err(LoadError::Lockdown);
    }
    // Kernels before 5.11 count maps against this limit. If it cannot be raised, loading says so.
    _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    // aya parses the kernel's BTF here, for relocations that Rust does not have. That memory is freed at once.
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    crate::heap::release();
    let symbols = thread::spawn(Symbols::read);
    let file = read_btf().map_err(LoadError::NoBtf)?;
    let btf = Btf::parse(&file)?;
    let ((mut layout, reasons), attach_points) = (inspect(&btf)?, btf.attach_points(hooks::attach_points()));
    let watches_ranges = wanted.ranges || wanted.inbound;
    layout[Field::HasRanges as usize] = watches_ranges.into();
    layout[Field::HasInbound as usize] = wanted.inbound.into();
    layout[Field::SlowMicros as usize] = wanted.slow.map_or(0, |slow| slow.as_micros() as u32);
    let jiffy: Duration = clock_getres(ClockId::CLOCK_MONOTONIC_COARSE).map_err(LoadError::refused)?.into();
    layout[Field::StallJiffies as usize] = STALL.div_duration_f64(jiffy) as u32;
    drop(file);

    if let Ok(pids) = fs::metadata("/proc/self/ns/pid") {
        // The device's major number is 0, so the kernel's own encoding of it is the minor one.
        layout[Field::PidNamespaceDevice as usize] = minor(pids.dev()) as u32;
        layout[Field::PidNamespaceInode as usize] = pids.ino() as u32;
    }
    let log_level = if tracing::enabled!(tracing::Level::DEBUG) { u8::MAX } else { 0 };
    for (name, entries) in TIMING_MAPS.into_iter().filter(|_| wanted.slow.is_some()) {
        loader.map_max_entries(name, entries);
    }
    let mut ebpf = loader
        .map_max_entries("CONNECTING", if watches_ranges { MAX_CONNECTING } else { 1 })
        // The daemon follows few packets.
        .map_max_entries("EVENTS", if mode == Mode::Daemon { 1 << 20 } else { 2 << 20 })
        .map_max_entries("AUTHORS", if mode == Mode::Check { 64 << 10 } else { 512 << 10 })
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("LAYOUT", &layout[..], true)
        .override_global("AYA_LOG_LEVEL", &log_level, true)
        .load(aya::include_bytes_aligned!("programs.bpf.o"))
        .map_err(LoadError::refused)?;
    let shared = Arc::new(SharedMemory::map(&ebpf).map_err(LoadError::refused)?);
    shared.node.store(node.0, Ordering::Relaxed);
    let mut hooks = Hooks::attach(&mut ebpf, &attach_points)?;
    hooks.note("ebpf", None::<&str>);
    if wanted.slow.is_some() {
        hooks.time_requests(&mut ebpf, &attach_points, watches_ranges);
    }
    let symbols = symbols.join().unwrap_or_default();
    hooks.note(
        "drop_reasons",
        reasons.is_empty().then_some("this kernel gives none; drops are told apart by location"),
    );
    hooks.note(
        "symbols",
        symbols.is_empty().then_some("/proc/kallsyms hides addresses; drops have no location"),
    );
    let decoder = Decoder::new(node, reasons, symbols, jiffy);
    let events = Events::new(&mut ebpf, shared.clone(), node, decoder).map_err(LoadError::refused)?;
    Ok((hooks.keep(ebpf, shared, attach_points), events))
}

fn read_btf() -> io::Result<Vec<u8>> {
    // Ten times that of a distro's kernel.
    const MAX_BYTES: u64 = 64 << 20;
    if fs::metadata(BTF_PATH)?.len() > MAX_BYTES {
        Err(io::ErrorKind::FileTooLarge.into())
    } else {
        fs::read(BTF_PATH)
    }
}

pub fn require_root() -> Result<(), LoadError> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let has = |capability: u32| effective.is_none_or(|mask| mask >> capability & 1 == 1);
    (has(CAP_SYS_ADMIN) || (has(CAP_BPF) && has(CAP_PERFMON))).then_some(()).ok_or(LoadError::NotRoot)
}

/// The programs read an entry's tuples and status in one piece. They have had this shape since long before 5.10.
fn has_usual_tuples(layout: &Layout) -> bool {
    use Field::{TupleDestination, TupleDestinationPort, TupleFamily, TupleProtocol, TupleSourcePort};
    let fields = [TupleSourcePort, TupleFamily, TupleDestination, TupleDestinationPort, TupleProtocol];
    fields.map(|field| layout[field as usize].wrapping_sub(layout[Field::TupleSource as usize]))
        == [16, 18, 20, 36, 38]
        && layout[Field::TupleSize as usize] == 56
        && layout[Field::EntryStatus as usize].wrapping_sub(layout[Field::EntryTuples as usize]) == 2 * 56
}

/// The offsets for the programs, and the names of the drop reasons.
fn inspect(btf: &Btf) -> Result<(Layout, HashMap<u32, String>), BtfError> {
    let mut layout = btf.layout()?;
    if !has_usual_tuples(&layout) {
        layout[Field::SkbConntrack as usize] = ABSENT;
    }
    let has_reasons = btf.tracepoint_arguments("kfree_skb").is_some_and(|count| count >= 3);
    layout[Field::HasDropReason as usize] = has_reasons.into();
    // Offsets in `struct pt_regs`, which is part of the kernel's ABI.
    let (first, second, fifth, returned, syscall) =
        if cfg!(target_arch = "x86_64") { (112, 104, 72, 80, 120) } else { (0, 8, 32, 0, 280) };
    layout[Field::RegisterArg4 as usize] = fifth;
    layout[Field::AcceptSyscall as usize] = nix::libc::SYS_accept as u32;
    layout[Field::Accept4Syscall as usize] = nix::libc::SYS_accept4 as u32;
    layout[Field::SendtoSyscall as usize] = nix::libc::SYS_sendto as u32;
    layout[Field::SendmsgSyscall as usize] = nix::libc::SYS_sendmsg as u32;
    layout[Field::SendmmsgSyscall as usize] = nix::libc::SYS_sendmmsg as u32;
    layout[Field::RegisterSyscall as usize] = syscall;
    layout[Field::ConnectSyscall as usize] = nix::libc::SYS_connect as u32;
    layout[Field::RegisterArg0 as usize] = first;
    layout[Field::RegisterArg1 as usize] = second;
    layout[Field::RegisterReturn as usize] = returned;
    let reasons = ["skb_drop_reason", "qdisc_drop_reason"]
        .into_iter()
        .filter(|_| has_reasons)
        .flat_map(|name| btf.enumerators(name));
    let short =
        |(name, number): (String, u32)| (number, name.trim_start_matches("SKB_DROP_REASON_").to_owned());
    Ok((layout, reasons.map(short).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use probe_model::words::drop_reason;

    #[test]
    fn every_drop_reason_of_the_running_kernel_has_a_sentence() {
        let (_, reasons) = inspect(&Btf::parse(&read_btf().unwrap()).unwrap()).unwrap();
        let is_marker = |name: &str| {
            ["SKB_NOT_DROPPED_YET", "SKB_CONSUMED", "NOT_SPECIFIED", "MAX", "SUBSYS_MASK"].contains(&name)
                || name.starts_with("__")
        };
        let unknown: Vec<_> =
            reasons.values().filter(|name| !is_marker(name) && drop_reason(name).is_none()).collect();
        assert!(!reasons.is_empty() && unknown.is_empty(), "{unknown:?}");
    }
}
