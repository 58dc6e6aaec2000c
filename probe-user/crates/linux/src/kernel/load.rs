//! Fits the eBPF object to the running kernel, or says why that cannot be done.

use std::{collections::HashMap, fs, io, os::unix::fs::MetadataExt, thread};

use aya::{EbpfLoader, VerifierLogLevel};
use nix::sys::{
    resource::{RLIM_INFINITY, Resource, setrlimit},
    stat::minor,
};
use probe_ebpf::layout::{Field, Layout};
use probe_model::event::Namespace;

use super::{
    btf::{BTF_PATH, Btf, BtfError},
    decode::Events,
    error::LoadError,
    hooks::Hooks,
    symbols::Symbols,
};

const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;
const CAP_BPF: u32 = 39;

/// Loads the programs, and attaches those that stay attached.
pub fn load(node: Namespace) -> Result<(Hooks, Events), LoadError> {
    if fs::read_to_string("/sys/kernel/security/lockdown")
        .is_ok_and(|modes| modes.contains("[confidentiality]"))
    {
        return Err(LoadError::Lockdown);
    }
    // Kernels before 5.11 count maps against this limit. If it cannot be raised, loading says so.
    _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    let symbols = thread::spawn(Symbols::read);
    let (mut layout, reasons) = inspect(&read_btf().map_err(LoadError::NoBtf)?)?;
    if let Ok(pids) = fs::metadata("/proc/self/ns/pid") {
        // The device's major number is 0, so the kernel's own encoding of it is the minor one.
        layout[Field::PidNamespaceDevice as usize] = minor(pids.dev()) as u32;
        layout[Field::PidNamespaceInode as usize] = pids.ino() as u32;
    }
    let log_level = if tracing::enabled!(tracing::Level::DEBUG) { u8::MAX } else { 0 };
    let mut ebpf = EbpfLoader::new()
        .btf(None)
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global("LAYOUT", &layout[..], true)
        .override_global("AYA_LOG_LEVEL", &log_level, true)
        .load(aya::include_bytes_aligned!("programs.bpf.o"))
        .map_err(LoadError::refused)?;
    let mut hooks = Hooks::attach(&mut ebpf)?;
    hooks.note("ebpf", None::<&str>);
    let symbols = symbols.join().unwrap_or_default();
    hooks.note(
        "drop_reasons",
        reasons.is_empty().then_some("this kernel gives none; drops are told apart by location"),
    );
    hooks.note(
        "symbols",
        symbols.is_empty().then_some("/proc/kallsyms hides addresses; drops have no location"),
    );
    let events = Events::new(&mut ebpf, node, reasons, symbols).map_err(LoadError::refused)?;
    Ok((hooks.keep(ebpf), events))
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

/// The offsets for the programs, and the names of the drop reasons.
fn inspect(file: &[u8]) -> Result<(Layout, HashMap<u32, String>), BtfError> {
    let btf = Btf::parse(file)?;
    let mut layout = btf.layout()?;
    let has_reasons = btf.tracepoint_arguments("kfree_skb").is_some_and(|count| count >= 3);
    layout[Field::HasDropReason as usize] = has_reasons.into();
    // Offsets in `struct pt_regs`, which is part of the kernel's ABI.
    let (first, second, returned, syscall) =
        if cfg!(target_arch = "x86_64") { (112, 104, 80, 120) } else { (0, 8, 0, 280) };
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
        let (_, reasons) = inspect(&read_btf().unwrap()).unwrap();
        let is_marker = |name: &str| {
            ["SKB_NOT_DROPPED_YET", "SKB_CONSUMED", "NOT_SPECIFIED", "MAX", "SUBSYS_MASK"].contains(&name)
        };
        let unknown: Vec<_> =
            reasons.values().filter(|name| !is_marker(name) && drop_reason(name).is_none()).collect();
        assert!(!reasons.is_empty() && unknown.is_empty(), "{unknown:?}");
    }
}
