//! Cuts a lab off from the machine. Everything in it ends with its process 1, and nothing stays behind.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sys::signal::{SigHandler, Signal::SIGHUP, signal},
};

/// A lab can be built only with this.
pub struct Sealed(());

pub fn command(name: &str) -> Result<Command> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the lab needs root, to make namespaces and load eBPF programs"
    );
    let mut command = Command::new("unshare");
    command
        .args(["--net", "--mount", "--pid", "--uts", "--mount-proc", "--kill-child"])
        .arg(std::env::current_exe()?)
        .args(["sealed", name]);
    // The machine's own cluster, proxy or settings must not reach what runs inside.
    let tools = crate::lab::processes::tools()?;
    command.env_clear().env(
        "PATH",
        format!(
            "/run/bin:{}/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            tools.display()
        ),
    );
    command.envs(
        std::env::vars().filter(|(name, _)| ["TERM", "NO_COLOR", "PROBE_LOG"].contains(&name.as_str())),
    );
    Ok(command)
}

/// Shows that no packet can leave and that no other namespace can be found, before anything is sent.
pub fn prove() -> Result<Sealed> {
    ensure!(
        fs::read_link("/proc/self")?.as_os_str() == "1",
        "not sealed: this is not process 1 of its own /proc"
    );
    let up = Command::new("ip").args(["-o", "link", "show", "up"]).output()?;
    ensure!(up.status.success() && up.stdout.is_empty(), "not sealed: a network device is up");
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), Some("size=512m"))?;
    // Recordings hold the node's name.
    nix::unistd::sethostname("node-a")?;
    // Under `nohup` every probe in the lab would inherit a SIGHUP that is ignored.
    // SAFETY: it installs no handler.
    unsafe { signal(SIGHUP, SigHandler::SigDfl) }?;
    Ok(Sealed(()))
}
