//! Cgroups as the kubelet makes them, and a socket load balancer on one.
//!
//! Cgroups belong to the whole machine, so the lab makes one folder of its own and removes it again.

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nix::{
    errno::Errno,
    libc,
    mount::{MsFlags, mount},
    sys::resource::{RLIM_INFINITY, Resource, setrlimit},
};

pub struct Cgroups(PathBuf);

impl Cgroups {
    /// With a controller, a version 1 hierarchy.
    pub fn new(controller: Option<&str>) -> Result<Self> {
        let (root, kind) =
            (Path::new("/run/cgroup"), if controller.is_some() { "cgroup" } else { "cgroup2" });
        if !root.exists() {
            fs::create_dir(root)?;
            mount(Some(kind), root, Some(kind), MsFlags::empty(), controller)?;
        }
        let own =
            root.join(format!("probe-lab-{}", fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim()));
        fs::create_dir(&own)?;
        Ok(Self(own))
    }

    /// Makes a cgroup, and gives the client's flag that joins it.
    pub fn make(&self, path: &str) -> Result<String> {
        fs::create_dir_all(self.0.join(path))?;
        Ok(format!("--cgroup={}/{path}/cgroup.procs", self.0.display()))
    }

    /// Rewrites every IPv4 `connect` in the cgroup to `endpoint`, as Cilium does; with none, refuses it.
    /// It stays attached as long as the returned link is open.
    pub fn socket_balancer(&self, path: &str, endpoint: Option<SocketAddr>) -> Result<OwnedFd> {
        const INET4_CONNECT: u32 = 10;
        self.rewrite(path, endpoint, INET4_CONNECT)
    }

    /// The same for datagrams without `connect`: where they go, and where their answers seem to come from.
    pub fn datagram_balancer(
        &self,
        path: &str,
        service: SocketAddr,
        endpoint: SocketAddr,
    ) -> Result<[OwnedFd; 2]> {
        const UDP4_SENDMSG: u32 = 14;
        const UDP4_RECVMSG: u32 = 19;
        Ok([
            self.rewrite(path, Some(endpoint), UDP4_SENDMSG)?,
            self.rewrite(path, Some(service), UDP4_RECVMSG)?,
        ])
    }

    fn rewrite(&self, path: &str, endpoint: Option<SocketAddr>, hook: u32) -> Result<OwnedFd> {
        const PROG_LOAD: i32 = 5;
        const LINK_CREATE: i32 = 28;
        const CGROUP_SOCK_ADDR: u32 = 18;
        let instruction = |code: u8, registers: u8, offset: u16, value: u32| {
            u64::from(code) | u64::from(registers) << 8 | u64::from(offset) << 16 | u64::from(value) << 32
        };
        // r2 = value; *(u32 *)(context + offset) = r2
        let store = |offset, value| [instruction(0xb4, 0x02, 0, value), instruction(0x63, 0x21, offset, 0)];
        let mut program = match endpoint.map(|endpoint| (endpoint.ip(), endpoint.port())) {
            Some((IpAddr::V4(ip), port)) => {
                [store(4, u32::from_ne_bytes(ip.octets())), store(24, port.to_be().into())].concat()
            }
            Some(_) => bail!("the lab's balancer speaks only IPv4"),
            None => Vec::new(),
        };
        // return allowed
        program.extend([instruction(0xb7, 0, 0, endpoint.is_some().into()), instruction(0x95, 0, 0, 0)]);
        // Kernels before 5.11 count it, and probe's maps, against this limit. If that fails, loading says so.
        _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        let halves = |pointer: u64| [pointer as u32, (pointer >> 32) as u32];
        let mut load = [
            [CGROUP_SOCK_ADDR, program.len() as u32],
            halves(program.as_ptr() as u64),
            halves(c"Dual MIT/GPL".as_ptr() as u64),
        ]
        .concat();
        load.resize(17, 0);
        load.push(hook);
        let (loaded, cgroup) =
            (bpf(PROG_LOAD, &load).context("cannot load the balancer")?, File::open(self.0.join(path))?);
        bpf(LINK_CREATE, &[loaded.as_raw_fd() as u32, cgroup.as_raw_fd() as u32, hook, 0])
            .context("cannot attach the balancer")
    }
}

pub fn bpf(command: i32, attributes: &[u32]) -> Result<OwnedFd> {
    // SAFETY: the commands that the lab uses only read the attributes and what they point to, and return a new descriptor.
    Ok(unsafe {
        OwnedFd::from_raw_fd(Errno::result(libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            size_of_val(attributes),
        ))? as i32)
    })
}

fn remove(cgroup: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let path = entry?.path();
        if path.is_dir() {
            remove(&path)?;
        }
    }
    fs::remove_dir(cgroup)
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        if let Err(error) = remove(&self.0) {
            eprintln!("cannot remove {}: {error}", self.0.display());
        }
    }
}
