//! Why the programs cannot be loaded, and what to do about it.

use std::io;

use super::btf::{BTF_PATH, BtfError};

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("tracing needs root. Run it with sudo; in a container, add the capabilities in docs/security.md")]
    NotRoot,
    #[error(
        "this kernel has no BTF ({BTF_PATH}: {0}). Boot a kernel from 5.10 on that was built with \
         CONFIG_DEBUG_INFO_BTF=y; in a container, mount /sys"
    )]
    NoBtf(io::Error),
    #[error("cannot use {BTF_PATH}: {0}. probe needs Linux 5.10 or later; please report this kernel")]
    BadBtf(#[from] BtfError),
    #[error(
        "kernel lockdown is in confidentiality mode, which forbids eBPF programs to read the kernel. Boot \
         with lockdown=integrity"
    )]
    Lockdown,
    #[error(
        "the kernel refused the eBPF programs: {0}. Check that no seccomp, SELinux or AppArmor policy denies bpf()"
    )]
    Refused(String),
    #[error("the kernel's verifier rejected an eBPF program: {0}. Please report this kernel")]
    Rejected(String),
}

impl LoadError {
    pub(super) fn refused(error: impl Into<anyhow::Error>) -> Self {
        let text = format!("{:#}", error.into());
        // Under lockdown the verifier does not know the helper. securityfs may not be mounted to ask.
        if ["unknown func bpf_probe_read", "cannot use helper bpf_probe_read"]
            .iter()
            .any(|sign| text.contains(sign))
        {
            return Self::Lockdown;
        }
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        let end = lines[lines.len().saturating_sub(6)..].join("; ");
        // A policy refuses before the verifier runs, whose log ends in this count.
        if text.contains(" insns (limit ") { Self::Rejected(end) } else { Self::Refused(end) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_without_a_verifiers_log_is_blamed_on_a_policy() {
        let blames_a_policy =
            |text| LoadError::refused(anyhow::Error::msg(text)).to_string().contains("seccomp");
        assert!(blames_a_policy("Operation not permitted"));
        assert!(!blames_a_policy(
            "R1 invalid mem access\nprocessed 12 insns (limit 1000000) max_states_per_insn 0"
        ));
    }
}
