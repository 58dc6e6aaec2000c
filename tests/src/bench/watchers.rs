//! probe and its peers, each watching the same targets.

use std::{
    io::{BufRead, BufReader},
    os::fd::OwnedFd,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use crate::{
    guest::is_guest,
    lab::{Lab, cgroups::Cgroups, command_in, processes::Background, usage::Usage},
};

/// The number of the pod that [`Watcher::BesideResolver`] is told to take for a resolver.
pub const LOCAL_RESOLVER: u8 = 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watcher {
    Daemon,
    /// In a guest, where the other has fentry.
    DaemonOnKprobes,
    /// On a node that hosts a resolver, where it keeps a per-packet tracepoint.
    BesideResolver,
    /// On a node with a socket load balancer, where it keeps that and more.
    BesideBalancer,
    Trace,
    /// `trace -v`, which hooks what the daemon does under a lease.
    Verbose,
    /// `trace --target any`.
    Any,
    /// The daemon with `--slow`, and with the benchmark's two TCP servers as targets on another machine.
    Slow,
    /// The daemon with those servers as a range.
    Range,
    /// The same with `--slow`, which then times the servers' ends too.
    SlowRange,
    /// The daemon with `--inbound`.
    Inbound,
    Tcpdump,
    /// With the host of those servers in its filter, as it must be to time their requests.
    TcpdumpOfServers,
    /// What one runs when nobody knows which destination fails.
    TcpdumpOfHandshakes,
    Bpftrace,
    Pwru,
}

pub struct Running {
    child: Background,
    pub time_to_ready: Duration,
    /// Its cgroup is empty, so it rewrites nothing and costs nothing itself.
    _balancer: Option<(OwnedFd, Cgroups)>,
}

/// The three tracepoints that `probe trace -v` has on every packet, with a filter on the addresses.
fn bpftrace_script(lab: &Lab) -> String {
    let numbers = [lab.at.imds, lab.at.api, lab.at.dns].map(|ip| match ip {
        std::net::IpAddr::V4(ip) => u32::from_ne_bytes(ip.octets()),
        std::net::IpAddr::V6(_) => 0,
    });
    let tests =
        numbers.map(|number| format!("$ip->saddr == {number} || $ip->daddr == {number}")).join(" || ");
    format!(
        r#"tracepoint:net:net_dev_queue, tracepoint:net:netif_receive_skb, tracepoint:skb:kfree_skb {{
            $skb = (struct sk_buff *)args->skbaddr; $ip = (struct iphdr *)($skb->head + $skb->network_header);
            if ({tests}) {{ printf("%s %d\n", probe, $ip->ttl); }}
        }}
        interval:ms:50 {{ printf("ready\n"); }}"#
    )
}

impl Watcher {
    /// With the word by which it says that it is watching.
    fn command(self, lab: &Lab) -> Result<(Command, &'static str)> {
        let filter = format!("host {} or host {} or host {}", lab.at.imds, lab.at.api, lab.at.dns);
        let peer = |program: &str, arguments: &[&str]| {
            let mut command = command_in("node", program);
            command.args(arguments);
            command
        };
        Ok(match self {
            Self::Daemon | Self::BesideBalancer => {
                (lab.probe_command(&["daemon", "--output=json"])?, r#""ready""#)
            }
            Self::DaemonOnKprobes => {
                let (mut command, ready) = Self::Daemon.command(lab)?;
                command.env_remove("PROBE_FENTRY");
                (command, ready)
            }
            Self::BesideResolver => {
                let (mut command, ready) = Self::Daemon.command(lab)?;
                command.arg(format!("--target=cache=dns://{}", lab.at.pod(LOCAL_RESOLVER)));
                (command, ready)
            }
            Self::Slow | Self::Range | Self::SlowRange | Self::Inbound => {
                let ((mut command, ready), ip) = (Self::Daemon.command(lab)?, lab.at.api_server().ip());
                match self {
                    Self::Slow => command.args(["--slow=500ms", &format!("--target={ip}:443,{ip}:9000")]),
                    Self::Range => command.arg(format!("--target={ip}/32")),
                    Self::SlowRange => command.args(["--slow=500ms", &format!("--target={ip}/32")]),
                    _ => command.arg("--inbound"),
                };
                (command, ready)
            }
            Self::Trace => (lab.probe_command(&["trace", "--output=json"])?, r#""ready""#),
            Self::Verbose => (lab.probe_command(&["trace", "-v", "--output=json"])?, r#""ready""#),
            Self::Tcpdump | Self::TcpdumpOfServers => {
                let more = (self == Self::TcpdumpOfServers)
                    .then(|| format!(" or (tcp and host {})", lab.at.api_server().ip()));
                let filter = filter + &more.unwrap_or_default();
                (peer("tcpdump", &["-i", "any", "-nZ", "root", "-w", "/dev/null", &filter]), "listening on")
            }
            Self::Any => (lab.probe_command(&["trace", "--target=any", "--output=json"])?, r#""ready""#),
            Self::TcpdumpOfHandshakes => {
                let handshakes = "tcp[tcpflags] & (tcp-syn | tcp-rst) != 0";
                (peer("tcpdump", &["-i", "any", "-n", "-w", "/dev/null", handshakes]), "listening on")
            }
            Self::Bpftrace => (peer("bpftrace", &["-B", "line", "-e", &bpftrace_script(lab)]), "ready"),
            Self::Pwru => (peer("pwru", &[&filter]), "Listening for events"),
        })
    }

    pub fn start(self, lab: &Lab) -> Result<Running> {
        let ((mut command, ready), (reader, writer)) = (self.command(lab)?, std::io::pipe()?);
        let balancer = || {
            let cgroups = Cgroups::new(None)?;
            anyhow::Ok((cgroups.socket_balancer("", None)?, cgroups))
        };
        let _balancer = (self == Self::BesideBalancer).then(balancer).transpose()?;
        let started = Instant::now();
        let child = Background(command.stdout(writer.try_clone()?).stderr(writer).spawn()?);
        drop(command);
        let (mut reader, mut said) = (BufReader::new(reader), String::new());
        while !said.contains(ready) {
            ensure!(reader.read_line(&mut said)? > 0, "{self:?} ended early: {said}");
        }
        let time_to_ready = started.elapsed();
        said.lines().filter(|line| line.contains("kprobes (via")).for_each(|line| println!("{line}"));
        thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
        Ok(Running { child, time_to_ready, _balancer })
    }
}

impl Running {
    pub fn usage(&self) -> Usage {
        Usage(self.child.0.id())
    }

    /// Gives the time from Ctrl-C to its end.
    pub fn stop(mut self) -> Result<Duration> {
        ensure!(self.child.0.try_wait()?.is_none(), "a watcher ended early");
        let started = Instant::now();
        self.child.signal(Signal::SIGINT)?;
        // bpftrace sometimes misses the signal. Dropping it kills it.
        while self.child.0.try_wait()?.is_none() && (is_guest() || started.elapsed() < Duration::from_secs(5))
        {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(started.elapsed())
    }
}
