//! Process 1 of a QEMU guest. Only here may a scenario change what belongs to the whole machine.

use std::fs;

use anyhow::{Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sys::reboot::{RebootMode, reboot},
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Set {
    /// That each hook loads and shows what it should.
    Hooks,
    /// Those, and a PID namespace that ends around probe.
    Deadlock,
    /// The hooks, what changes the whole machine, and the devices of the newest kernel.
    Machine,
    /// Those but the devices, and what 5.10 shows in another way.
    Oldest,
    /// Those, and the other causes.
    EveryCause,
    All,
    /// The chart, under a real kubelet.
    Kubelet,
    /// No scenarios, but the benchmark against pwru.
    Pwru,
}

/// How much longer everything may take under emulation.
pub const SLOWDOWN: u32 = 3;

/// Where a lab finds the guest's first network namespace. An absolute path replaces `/run/netns`.
pub const FIRST_NAMESPACE: &str = "/first-namespace";

pub fn is_guest() -> bool {
    fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.contains("rdinit=/lab/lab"))
}

/// Containers need `pivot_root`, which the kernel's first mount refuses and a bind mount of it allows.
fn leave_the_initial_root() -> Result<()> {
    mount(Some("/"), "/tmp", None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    std::env::set_current_dir("/tmp")?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    Ok(std::os::unix::fs::chroot(".")?)
}

pub fn main(passes: impl FnOnce() -> bool) -> Result<()> {
    ensure!(std::process::id() == 1, "this is only for a guest's process 1");
    leave_the_initial_root()?;
    for (kind, at) in
        [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("securityfs", "/sys/kernel/security")]
    {
        mount(Some(kind), at, Some(kind), MsFlags::empty(), None::<&str>)?;
    }
    ensure!(
        is_guest() && fs::read_dir("/sys/class/net")?.count() == 1,
        "not sealed: this is no guest, or it has a network device"
    );
    fs::write(FIRST_NAMESPACE, "")?;
    mount(Some("/proc/1/ns/net"), FIRST_NAMESPACE, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    println!("Linux {}", fs::read_to_string("/proc/sys/kernel/osrelease")?);
    if passes() {
        println!("the guest's scenarios passed");
    }
    // The console is a slow serial line.
    nix::sys::termios::tcdrain(std::io::stdout())?;
    reboot(RebootMode::RB_POWER_OFF)?;
    Ok(())
}
