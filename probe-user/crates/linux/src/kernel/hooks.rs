//! Attaches the programs. Those that cost every packet are attached only on request.

use std::{collections::BTreeSet, env, fs, net::IpAddr, os::unix::fs::MetadataExt};

use anyhow::{Context, Result, ensure};
use aya::{
    Btf, Ebpf,
    maps::{Array, HashMap},
    programs::{
        BtfTracePoint, FEntry, FExit, KProbe, ProgramType, SocketFilter, loaded_programs,
        tp_btf::BtfTracePointLinkId,
    },
};
use probe_ebpf::{Endpoint, PortUse, payload};
use probe_model::{
    event::Protocol,
    node::{Exit, HookStatus},
    target::Target,
};

use super::{
    error::LoadError,
    programs::{Depth, program},
    uplinks::Uplinks,
};

const PER_PACKET: [(&str, &str); 2] =
    [("probe_transmit", "net_dev_queue"), ("probe_receive", "netif_receive_skb")];

/// Loaded only where functions cannot be hooked.
const PER_SYSCALL: [(&str, &str); 2] = [("probe_t_done", "sys_exit"), ("probe_t_dial", "sys_enter")];

/// Exits come first: an entry without its exit would leave a note behind for the next `connect`.
const CONNECT: [(&str, &str, &str); 5] = [
    ("probe_syn", "probe_k_syn", "tcp_connect"),
    ("probe_tcp_done", "probe_k_done", "inet_stream_connect"),
    ("probe_udp_done", "probe_k_done", "inet_dgram_connect"),
    ("probe_tcp_dial", "probe_k_dial", "inet_stream_connect"),
    ("probe_udp_dial", "probe_k_dial", "inet_dgram_connect"),
];

/// The hooks, while the object is still being set up.
pub struct Attached(Vec<HookStatus>);

impl Attached {
    pub fn note(&mut self, name: &str, problem: Option<impl ToString>) {
        let note = problem.map(|problem| problem.to_string());
        self.0.push(HookStatus { name: name.to_owned(), available: note.is_none(), note });
    }

    fn tried(&mut self, name: &str, cost: &str, result: Result<()>) {
        if let Err(error) = &result {
            tracing::debug!("{name}: {error:#}");
        }
        self.note(name, result.err().map(|error| format!("{cost} ({})", error.root_cause())));
    }

    pub fn keep(self, ebpf: Ebpf) -> Hooks {
        Hooks {
            needs_syscalls: ebpf.program(PER_SYSCALL[0].0).is_some_and(|program| program.fd().is_ok()),
            ebpf,
            status: self.0,
            leased: Vec::new(),
            uplinks: Uplinks::default(),
            targets: Vec::new(),
        }
    }
}

pub struct Hooks {
    ebpf: Ebpf,
    status: Vec<HookStatus>,
    /// `connect` could not be hooked itself.
    needs_syscalls: bool,
    leased: Vec<(&'static str, BtfTracePointLinkId)>,
    uplinks: Uplinks,
    targets: Vec<[u8; size_of::<Endpoint>()]>,
}

impl Hooks {
    pub(super) fn attach(ebpf: &mut Ebpf) -> Result<Attached, LoadError> {
        let btf = Btf::from_sys_fs().map_err(LoadError::refused)?;
        let mut attached = Attached(Vec::new());
        let functions = attach_fentries(ebpf, &btf).or_else(|error| {
            tracing::debug!("no fentry, so trying kprobes: {error:#}");
            attach_kprobes(ebpf)
                .inspect_err(|error| tracing::debug!("no kprobes, so using tracepoints: {error:#}"))
        });
        let mut standing = |name, tracepoint| attach_for_good(ebpf, &btf, name, tracepoint);
        let drops = standing("probe_drop", "kfree_skb");
        let states =
            standing(if functions.is_ok() { "probe_state" } else { "probe_t_state" }, "inet_sock_set_state");
        let resends = standing("probe_resend", "tcp_retransmit_skb");
        let sees_states = states.is_ok();
        match drops {
            // With neither, tracing as such is forbidden, and the first error says how.
            Err(error) if !sees_states => return Err(LoadError::refused(error)),
            drops => attached.tried("kfree_skb", "drops are not seen", drops),
        }
        attached.tried("inet_sock_set_state", "the ends of connections are not seen", states);
        attached.tried("tcp_retransmit_skb", "the daemon misses stalled connections", resends);
        for (name, tracepoint) in PER_PACKET {
            let loaded =
                program::<BtfTracePoint>(ebpf, name).and_then(|program| Ok(program.load(tracepoint, &btf)?));
            attached.tried(tracepoint, "paths are incomplete", loaded);
        }
        let connect = functions
            .or_else(|error| if sees_states { attach_syscall_tracepoints(ebpf, &btf) } else { Err(error) });
        attached.tried(
            "connect",
            "processes are not named and socket load balancers are not followed",
            connect,
        );
        let filter = program::<SocketFilter>(ebpf, "probe_uplink").and_then(|program| Ok(program.load()?));
        attached.tried(
            "uplink_filter",
            "IMDS status codes are not seen",
            filter.and_then(|()| Uplinks::try_out()),
        );
        Ok(attached)
    }

    pub fn status(&self) -> &[HookStatus] {
        &self.status
    }

    /// Attaches or detaches the per-packet programs, and says whether packets are now traced.
    pub fn trace_packets(&mut self, depth: Depth) -> bool {
        self.uplinks.listen(depth, &mut self.ebpf);
        if depth == Depth::Nothing {
            for (name, link) in self.leased.drain(..) {
                if let Err(error) =
                    program::<BtfTracePoint>(&mut self.ebpf, name).and_then(|hook| Ok(hook.detach(link)?))
                {
                    tracing::warn!("cannot detach {name}: {error:#}");
                }
            }
        } else if self.leased.is_empty() {
            let sees_syscalls =
                self.needs_syscalls && (depth == Depth::Everything || may_have_socket_balancer());
            let per_packet = &PER_PACKET[..if depth == Depth::Everything { 2 } else { 1 }];
            for &(name, _) in per_packet.iter().chain(PER_SYSCALL.iter().filter(|_| sees_syscalls)) {
                match program::<BtfTracePoint>(&mut self.ebpf, name).and_then(|hook| Ok(hook.attach()?)) {
                    Ok(link) => self.leased.push((name, link)),
                    Err(error) => tracing::debug!("cannot attach {name}: {error:#}"),
                }
            }
        }
        self.leased.iter().any(|(name, _)| *name == PER_PACKET[0].0)
    }

    pub fn watch_exits(&mut self, exits: &[Exit], ethernet: &[u32], tunnel_ports: &[u16]) -> Result<()> {
        for port in tunnel_ports {
            self.mark_port(*port, PortUse::TUNNEL)?;
        }
        self.uplinks.watch(exits, ethernet, &mut self.ebpf);
        Ok(())
    }

    pub fn watch_targets(&mut self, targets: &[Target]) -> Result<()> {
        let map = self.ebpf.map_mut("TARGETS").context("no TARGETS map")?;
        let mut map: HashMap<_, [u8; size_of::<Endpoint>()], u8> = map.try_into()?;
        let former = std::mem::take(&mut self.targets);
        for target in targets {
            let address = match target.address.ip() {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            let protocols: &[Protocol] =
                if target.is_resolver() { &[Protocol::Tcp, Protocol::Udp] } else { &[Protocol::Tcp] };
            // A `connect` that found no IPv6 route may leave no port behind.
            let portless = target.address.is_ipv6().then_some((Protocol::Tcp, 0));
            for (protocol, port) in
                protocols.iter().map(|protocol| (*protocol, target.address.port())).chain(portless)
            {
                let key = bytemuck::cast(Endpoint {
                    address: bytemuck::cast(address.octets()),
                    port,
                    protocol: protocol.number().into(),
                });
                let readable = if target.is_metadata() { payload::HTTP } else { payload::OPAQUE };
                map.insert(key, readable, 0).with_context(|| format!("cannot watch {target}"))?;
                self.targets.push(key);
            }
        }
        for key in former.iter().filter(|key| !self.targets.contains(key)).collect::<BTreeSet<_>>() {
            map.remove(key)?;
        }
        targets.iter().try_for_each(|target| self.mark_port(target.address.port(), PortUse::TARGET))
    }

    fn mark_port(&mut self, port: u16, role: u32) -> Result<()> {
        let mut ports: Array<_, u64> = self.ebpf.map_mut("PORTS").context("no PORTS map")?.try_into()?;
        let used: PortUse = bytemuck::cast(ports.get(&port.into(), 0)?);
        Ok(ports.set(
            port.into(),
            bytemuck::cast::<_, u64>(PortUse { roles: used.roles | role, ..used }),
            0,
        )?)
    }
}

fn may_have_socket_balancer() -> bool {
    loaded_programs().flatten().any(|program| program.program_type() == ProgramType::CgroupSockAddr.into())
}

fn attach_for_good(ebpf: &mut Ebpf, btf: &Btf, name: &str, tracepoint: &str) -> Result<()> {
    let program: &mut BtfTracePoint = program(ebpf, name)?;
    program.load(tracepoint, btf)?;
    Ok(program.attach().map(drop)?)
}

/// Releasing an fentry hook waits for every exiting task, and a dying PID namespace's first process waits
/// for us. Some kernels, Debian's 6.1 among them, then deadlock and take all of ftrace with them.
fn may_use_fentry() -> bool {
    const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
    env::var_os("PROBE_FENTRY").is_some_and(|value| value == "always")
        || fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == FIRST_PID_NAMESPACE)
}

fn attach_fentries(ebpf: &mut Ebpf, btf: &Btf) -> Result<()> {
    ensure!(may_use_fentry(), "it is not safe outside the first PID namespace");
    for (name, _, function) in CONNECT {
        if name.ends_with("done") {
            let exit: &mut FExit = program(ebpf, name)?;
            exit.load(function, btf)?;
            exit.attach()?;
        } else {
            let entry: &mut FEntry = program(ebpf, name)?;
            entry.load(function, btf)?;
            entry.attach()?;
        }
    }
    Ok(())
}

fn attach_syscall_tracepoints(ebpf: &mut Ebpf, btf: &Btf) -> Result<()> {
    attach_for_good(ebpf, btf, "probe_t_close", "tcp_destroy_sock")?;
    PER_SYSCALL
        .into_iter()
        .try_for_each(|(name, tracepoint)| Ok(program::<BtfTracePoint>(ebpf, name)?.load(tracepoint, btf)?))
}

fn attach_kprobes(ebpf: &mut Ebpf) -> Result<()> {
    for (_, name, function) in CONNECT {
        let probe: &mut KProbe = program(ebpf, name)?;
        if probe.fd().is_err() {
            probe.load()?;
        }
        probe.attach(function, 0)?;
    }
    Ok(())
}
