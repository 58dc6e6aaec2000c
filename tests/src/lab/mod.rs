//! A node, its pods and a VPC, made of network namespaces.
//!
//! ```text
//! container --- pod --veth-- node --ens5-- vpc (IMDS, API servers, DNS)
//! ```
//!
//! Scripts see the addresses of [`addresses::Addresses`] as shell variables.

pub mod actors;
pub mod addresses;
pub mod cgroups;
pub mod clients;
pub mod dataplane;
pub mod debian;
pub mod ec2;
pub mod far_node;
pub mod kubernetes;
mod loads;
mod netlink;
mod open_vswitch;
pub mod probe;
pub mod processes;
pub mod queues;
pub mod random_rules;
mod remedies;
pub mod rules;
pub mod servers;
mod story;
pub mod tardy;
pub mod usage;
mod wiring;

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{
    errno::Errno,
    libc,
    sched::{CloneFlags, setns},
};
use socket2::Socket;

use self::{
    addresses::Addresses,
    probe::Probe,
    rules::Backend,
    servers::{Resolver, Servers},
};
pub use self::{story::Finding, wiring::Client};
use crate::{guest, seal::Sealed};

pub const HOST_ROOT: &str = "/run/host";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// As the AWS VPC CNI does it: a host route, and a permanent neighbour for a gateway that nobody owns.
    Routed,
    Bridged,
    /// A container inside a routed pod.
    Nested,
    Host,
}

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub wiring: Wiring,
    pub ipv6: bool,
    pub backend: Backend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Target {
    Imds,
    Api,
    Dns,
    /// A server in the VPC that speaks first, and in the clear.
    Db,
}

impl Target {
    pub const ALL: [Self; 3] = [Self::Imds, Self::Api, Self::Dns];

    pub fn id(self) -> &'static str {
        ["imds", "api", "dns", "db"][self as usize]
    }
}

pub struct Lab {
    pub variant: Variant,
    pub at: Addresses,
    /// Who makes the requests.
    pub client: Client,
    /// Other pods, for which a remedy must break nothing.
    pub bystanders: Vec<Client>,
    pub servers: Servers,
    /// More arguments for the client's requests.
    pub client_flags: Vec<String>,
    /// The flags that probe is started with.
    pub probe_flags: Vec<String>,
    pub probe_environment: Vec<(&'static str, String)>,
    /// A fresh request from `probe check` would not meet the fault.
    pub passive_only: bool,
    /// Where [`Target::Db`] is asked.
    pub database: SocketAddr,
    probe: Option<Probe>,
}

/// Under emulation everything takes longer, so every time-out is multiplied.
pub fn scaled(span: Duration) -> Duration {
    span * if guest::is_guest() { guest::SLOWDOWN } else { 1 }
}

/// Runs `work` on a thread in `namespace`. A socket stays in the namespace in which it was made.
pub fn within<T: Send>(namespace: &str, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let enter = || {
        setns(File::open(Path::new("/run/netns").join(namespace))?, CloneFlags::CLONE_NEWNET)?;
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join()).ok().context("a thread panicked")?
}

/// For the options that socket2 lacks.
pub fn set_option(socket: &Socket, level: i32, name: i32, value: &[u8]) -> nix::Result<()> {
    // SAFETY: the pointer and the length describe a slice that outlives the call.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as u32)
    };
    Errno::result(result).map(drop)
}

pub fn command_in(namespace: &str, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net={}", Path::new("/run/netns").join(namespace).display())).arg(program);
    command
}

impl Lab {
    /// A node that works: its client, the three servers, their Services and masquerading.
    pub fn healthy(sealed: Sealed, variant: Variant) -> Result<Self> {
        let lab = Self::without_rules(sealed, variant)?;
        lab.api_endpoint(lab.at.api_server())?;
        lab.masquerade()?;
        Ok(lab)
    }

    pub fn without_rules(_: Sealed, variant: Variant) -> Result<Self> {
        let at = Addresses::new(variant.ipv6);
        let client = Client { namespace: "node".into(), ip: at.node, link: String::new(), outer_ip: at.node };
        let mut lab = Self {
            variant,
            at,
            client,
            servers: Servers::new()?,
            bystanders: vec![],
            client_flags: vec![],
            probe_flags: vec![],
            probe_environment: vec![],
            passive_only: false,
            database: SocketAddr::new(at.spare_server().ip(), 5432),
            probe: None,
        };
        lab.probe_flags =
            Target::ALL.iter().map(|target| format!("--{}={}", target.id(), lab.address(*target))).collect();
        lab.host_file("etc/os-release", "ID=debian\nVERSION_ID=\"11\"\n")?;
        lab.build_node()?;
        lab.client = lab.build_client()?;
        lab.servers.imds("vpc", lab.address(Target::Imds))?;
        lab.servers.api("vpc", at.api_server())?;
        lab.servers.dns("vpc", at.resolver(), Resolver::Answers)?;
        Ok(lab)
    }

    pub fn address(&self, target: Target) -> SocketAddr {
        let (ip, port): (IpAddr, u16) = [
            (self.at.imds, 80),
            (self.at.api, 443),
            (self.at.dns, 53),
            (self.database.ip(), self.database.port()),
        ][target as usize];
        SocketAddr::new(ip, port)
    }

    /// `wrapper` is a command that runs the shell.
    fn shell(&self, namespace: &str, script: &str, wrapper: &[&str]) -> Result<Command> {
        let words = [wrapper, &["sh", "-ec", script]].concat();
        let mut command = command_in(namespace, words[0]);
        command
            .args(&words[1..])
            .envs(self.at.variables())
            .env("TOOLS", processes::tools()?)
            .env("LINK", &self.client.link)
            .env("POD", self.client.outer_ip.to_string());
        Ok(command)
    }

    pub fn sh(&self, namespace: &str, script: &str) -> Result<String> {
        let seconds = scaled(Duration::from_secs(60)).as_secs().to_string();
        let output = self.shell(namespace, script, &["timeout", &seconds])?.output()?;
        ensure!(
            output.status.success(),
            "in {namespace}: {script}\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    pub fn node(&self, script: &str) -> Result<String> {
        self.sh("node", script)
    }

    pub fn vpc(&self, script: &str) -> Result<String> {
        self.sh("vpc", script)
    }

    pub fn host_file(&self, name: &str, text: &str) -> Result<()> {
        let path = Path::new(HOST_ROOT).join(name);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        Ok(fs::write(path, text)?)
    }

    /// Leaves the files that the kubelet keeps for the pod `NAMESPACE_NAME`, and gives its UID.
    pub fn kubelet_knows(&self, pod: &str, ip: IpAddr) -> Result<String> {
        let uid = fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned();
        self.kubelet_knows_as(pod, &uid, ip).map(|()| uid)
    }

    pub fn kubelet_knows_as(&self, pod: &str, uid: &str, ip: IpAddr) -> Result<()> {
        self.host_file(&format!("var/log/pods/{pod}_{uid}/app/0.log"), "")?;
        self.host_file(
            &format!("var/lib/kubelet/pods/{uid}/etc-hosts"),
            &format!("127.0.0.1\tlocalhost\n{ip}\t{pod}\n"),
        )
    }

    pub fn host(&self) -> Client {
        Client { namespace: "node".into(), ip: self.at.node, link: String::new(), outer_ip: self.at.node }
    }

    pub fn is_host(&self) -> bool {
        self.variant.wiring == Wiring::Host
    }
}
