//! Boots Debian's kernels under QEMU, with no network device, and runs the lab in them.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Mutex, mpsc},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{build, debian::Archive, kubelet, machine};

pub struct Kernel {
    pub name: &'static str,
    suites: &'static [&'static str],
    architecture: &'static str,
    /// The scenarios that it runs unless all are asked for.
    set: &'static str,
}

impl Kernel {
    pub fn programs(&self, shell: &Shell) -> Result<PathBuf> {
        build::for_guests(shell, if self.architecture == "arm64" { "aarch64" } else { "x86_64" })
    }
}

/// The longest run comes first, and arm64 last, since its programs are built meanwhile.
pub const KERNELS: [Kernel; 6] = [
    Kernel { name: "5.10", suites: &["bullseye"], architecture: "amd64", set: "oldest" },
    Kernel { name: "kubelet", suites: &["bullseye"], architecture: "amd64", set: "kubelet" },
    Kernel { name: "7", suites: &["trixie", "trixie-backports"], architecture: "amd64", set: "machine" },
    Kernel { name: "6.1", suites: &["bookworm"], architecture: "amd64", set: "deadlock" },
    Kernel { name: "6.12", suites: &["trixie"], architecture: "amd64", set: "hooks" },
    Kernel { name: "arm64", suites: &["bullseye"], architecture: "arm64", set: "hooks" },
];

/// pwru attaches in one of two ways, depending on the kernel.
pub const PWRU: [Kernel; 3] = [
    Kernel { name: "pwru-5.10", suites: &["bullseye"], architecture: "amd64", set: "pwru" },
    Kernel { name: "pwru-6.1", suites: &["bookworm"], architecture: "amd64", set: "pwru" },
    Kernel { name: "pwru-6.12", suites: &["trixie"], architecture: "amd64", set: "pwru" },
];

const USERLAND: &[&str] = &[
    "bash",
    "conntrack",
    "coreutils",
    "dash",
    "ethtool",
    "grep",
    "iproute2",
    "iptables",
    "ipvsadm",
    "kmod",
    "mount",
    "nftables",
    "procps",
    "sed",
    "util-linux",
];
const MODULES: &[&str] =
    &["net", "lib", "crypto", "drivers/net/veth.ko", "drivers/net/dummy.ko", "drivers/net/vxlan"];
/// What the lab prints when every scenario has passed.
const SUCCESS: &str = "the guest's scenarios passed";
const SECONDS_ALLOWED: &str = "3600";

/// The one whose recordings are kept: it gives no drop reasons, so it takes other rules than today's kernels.
const RECORDED: &str = "5.10";

/// What the guests are to do.
#[derive(Default)]
pub struct Run {
    pub everything: bool,
    pub filter: Option<String>,
    /// The folder for recordings.
    pub record: Option<PathBuf>,
}

/// A guest that is ready to boot.
struct Guest {
    name: &'static str,
    qemu: Command,
    record: Option<PathBuf>,
}

pub fn test(shell: &Shell, kernels: &[&Kernel], run: &Run) -> Result<()> {
    let ((prepared, queue), failed) = (mpsc::channel::<Guest>(), Mutex::new(Vec::new()));
    let queue = Mutex::new(queue);
    let boot_all = || {
        while let Some(guest) = queue.lock().ok().and_then(|queue| queue.recv().ok()) {
            let name = guest.name;
            if let (Err(error), Ok(mut failed)) = (boot(guest), failed.lock()) {
                failed.push(format!("{name}: {error:#}"));
            }
        }
    };
    // Emulation keeps one core busy for each guest. This thread prepares them all before it boots any.
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(boot_all);
        }
        let preparing = kernels.iter().try_for_each(|kernel| {
            let set = match kernel.name {
                "kubelet" => kernel.set,
                _ if run.everything => "all",
                RECORDED if run.record.is_some() || run.filter.is_some() => "every-cause",
                _ => kernel.set,
            };
            prepared.send(prepare(shell, kernel, set, run)?).context("no thread boots guests")
        });
        drop(prepared);
        boot_all();
        preparing
    })?;
    let failed = failed.into_inner()?;
    ensure!(failed.is_empty(), "guests failed: {}", failed.join("; "));
    Ok(())
}

fn boot(Guest { name, mut qemu, record }: Guest) -> Result<()> {
    eprintln!("Booting kernel {name}");
    let started = Instant::now();
    let mut child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot run QEMU")?;
    let mut passed = false;
    for line in BufReader::new(child.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == SUCCESS;
        match (line.strip_prefix("recording ").and_then(|rest| rest.split_once(' ')), &record) {
            (Some((file, hex)), Some(folder)) => {
                let digits = |pair| u8::from_str_radix(&String::from_utf8_lossy(pair), 16);
                let bytes = hex.as_bytes().chunks(2).map(digits).collect::<Result<Vec<u8>, _>>()?;
                std::fs::write(folder.join(format!("{name}-{file}")), bytes)?;
            }
            _ => println!("[{name}] {line}"),
        }
    }
    child.wait()?;
    eprintln!("Kernel {name} took {} s", started.elapsed().as_secs());
    ensure!(passed, "see its console above");
    Ok(())
}

/// Gives the folder of its kernel, and those of the archives that its root is made of.
pub fn fetch(shell: &Shell, kernel: &Kernel) -> Result<(PathBuf, Vec<PathBuf>)> {
    let _only_one = machine::lock(shell, "guests")?;
    let is_arm = kernel.architecture == "arm64";
    machine::install(
        shell,
        &[
            "cpio",
            "debian-archive-keyring",
            "kmod",
            "xz-utils",
            if is_arm { "qemu-system-arm" } else { "qemu-system-x86" },
        ],
    )?;
    let system =
        cached(shell, &format!("kernel-{}-{}", kernel.suites.join("+"), kernel.architecture), |folder| {
            fetch_kernel(shell, kernel, folder)
        })?;
    let userland = cached(shell, &format!("userland-{}", kernel.architecture), |folder| {
        fetch_userland(shell, kernel.architecture, folder)
    })?;
    let mut parts = vec![userland, system.clone()];
    if kernel.set == "kubelet" {
        parts.push(cached(shell, "kubelet", |folder| kubelet::fetch(shell, &folder.join("root")))?);
    }
    if kernel.set == "pwru" {
        let fetch = |folder: &Path| {
            Archive::open(shell, &["trixie"], "amd64")?.unpack(
                &["pwru", "tcpdump"],
                |_| true,
                &folder.join("root"),
            )
        };
        parts.push(cached(shell, "pwru-and-tcpdump", fetch)?);
    }
    Ok((system, parts))
}

fn prepare(shell: &Shell, kernel: &Kernel, set: &str, run: &Run) -> Result<Guest> {
    let record = run.record.clone().filter(|_| kernel.name == RECORDED);
    let (is_arm, (system, parts)) = (kernel.architecture == "arm64", fetch(shell, kernel)?);
    let programs = kernel.programs(shell)?;

    // The kernel unpacks archives that follow each other into one tree.
    let staging = shell.create_dir(format!("target/guests/{}", kernel.name))?;
    shell.create_dir(staging.join("root/lab"))?;
    for program in ["probe", "lab"] {
        shell.copy_file(programs.join(program), staging.join("root/lab").join(program))?;
    }
    if set == "kubelet" {
        kubelet::stage(shell, &programs, &staging.join("root/lab/tools"))?;
    }
    let mut initramfs = Vec::new();
    for part in parts {
        initramfs.extend(shell.read_binary_file(part.join("root.cpio"))?);
    }
    initramfs.extend(archive(shell, &staging.join("root"))?);
    shell.write_file(staging.join("initramfs"), initramfs)?;

    let (emulator, machine, console): (_, &[&str], _) = if is_arm {
        ("qemu-system-aarch64", &["-M", "virt", "-cpu", "cortex-a72"], "ttyAMA0")
    } else {
        ("qemu-system-x86_64", &["-cpu", "Nehalem"], "ttyS0")
    };
    // With random addresses, QEMU would translate each program anew every time that it runs.
    const FASTER: &str = "mitigations=off cryptomgr.notests norandmaps init_on_alloc=0";
    let arguments = format!(
        "console={console} quiet loglevel=1 panic=-1 {FASTER} rdinit=/lab/lab -- guest {set} {} {}",
        run.filter.as_deref().unwrap_or_default(),
        if record.is_some() { "--record" } else { "" }
    );
    let mut qemu = Command::new("timeout");
    qemu.args([
        SECONDS_ALLOWED,
        emulator,
        "-nic",
        "none",
        "-accel",
        "tcg",
        "-m",
        "4096",
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "stdio",
        "-no-reboot",
    ]);
    if kernel.set == "pwru" {
        // The guest's clock then counts a nanosecond for each instruction, however busy this machine is.
        qemu.args(["-icount", "shift=0,sleep=off"]);
    }
    qemu.args(machine)
        .arg("-kernel")
        .arg(system.join("vmlinuz"))
        .arg("-initrd")
        .arg(staging.join("initramfs"))
        .args(["-append", &arguments]);
    Ok(Guest { name: kernel.name, qemu, record })
}

/// A folder in the cache that `make` fills once. Delete it to get Debian's newer packages.
fn cached(shell: &Shell, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = machine::cache(shell)?.join("guests").join(name);
    if !folder.join("root.cpio").exists() {
        eprintln!("Fetching {name} from Debian");
        shell.remove_path(&folder)?;
        make(&shell.create_dir(&folder)?)?;
        shell.write_file(folder.join("root.partial"), archive(shell, &folder.join("root"))?)?;
        std::fs::rename(folder.join("root.partial"), folder.join("root.cpio"))?;
        shell.remove_path(folder.join("root"))?;
    }
    Ok(folder)
}

fn archive(shell: &Shell, root: &Path) -> Result<Vec<u8>> {
    let _inside = shell.push_dir(root);
    Ok(cmd!(shell, "cpio --quiet -o -H newc -R 0:0").stdin(cmd!(shell, "find .").read()?).output()?.stdout)
}

fn fetch_kernel(shell: &Shell, kernel: &Kernel, folder: &Path) -> Result<()> {
    let (unpacked, root) = (folder.join("unpacked"), folder.join("root"));
    let archive = Archive::open(shell, kernel.suites, kernel.architecture)?;
    archive.unpack(
        &[&format!("linux-image-{}", kernel.architecture)],
        |name| name.starts_with("linux-"),
        &unpacked,
    )?;
    let image = cmd!(shell, "find {unpacked} -name 'vmlinuz*' -type f").read()?;
    shell.copy_file(image.lines().next().context("the package has no kernel")?, folder.join("vmlinuz"))?;

    let modules =
        shell.read_dir(unpacked.join("usr/lib/modules"))?.pop().context("the package has no modules")?;
    let version = modules.file_name().context("no version")?;
    let kept = shell.create_dir(root.join("usr/lib/modules").join(version))?;
    let inside = shell.push_dir(&modules);
    let files = cmd!(shell, "find . -type f").read()?;
    let is_needed = |file: &&str| {
        file.starts_with("./modules.")
            || MODULES.iter().any(|part| file.starts_with(&format!("./kernel/{part}")))
    };
    let needed: Vec<&str> = files.lines().filter(is_needed).collect();
    cmd!(shell, "cp --parents {needed...} {kept}").quiet().run()?;
    drop(inside);
    // Unpacking them under emulation would cost seconds each.
    cmd!(shell, "find {kept} -name '*.xz' -exec unxz").args(["{}", "+"]).quiet().run()?;
    cmd!(shell, "/sbin/depmod -b {root}/usr {version}").quiet().run()?;
    shell.remove_path(&unpacked)?;
    if (kernel.suites, kernel.architecture) == (&["bullseye"], "amd64") {
        archive.unpack(&["base-files", "coreutils", "dash", "udev"], |_| true, &root.join("debian-11"))?;
    }
    Ok(())
}

fn fetch_userland(shell: &Shell, architecture: &str, folder: &Path) -> Result<()> {
    let root = folder.join("root");
    Archive::open(shell, &["bookworm"], architecture)?.unpack(USERLAND, |_| true, &root)?;
    // Installing would have made these.
    for tool in
        ["iptables", "iptables-restore", "iptables-save", "ip6tables", "ip6tables-restore", "ip6tables-save"]
    {
        std::os::unix::fs::symlink("xtables-nft-multi", root.join("usr/sbin").join(tool))?;
    }
    ["proc", "sys", "dev", "run", "tmp"]
        .into_iter()
        .try_for_each(|name| shell.create_dir(root.join(name)).map(drop))?;
    Ok(())
}
