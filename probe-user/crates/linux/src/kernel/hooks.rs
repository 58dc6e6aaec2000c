//! Attaches the programs. Those that cost every packet are attached only on request.

use std::{collections::BTreeSet, env, fs, os::unix::fs::MetadataExt, sync::Arc};

use anyhow::{Result, ensure};
use aya::{
    Ebpf,
    programs::{
        BtfTracePoint, FEntry, FExit, KProbe, ProgramInfo, ProgramType, loaded_programs,
        tp_btf::BtfTracePointLinkId,
    },
};
use ipnet::IpNet;
use probe_ebpf::shared::switch;
use probe_model::{node::HookStatus, target::Target};

use super::{
    authors::Authors,
    btf::AttachPoints,
    error::LoadError,
    preload::preload,
    programs::{Depth, program},
    shared::SharedMemory,
    uplinks::Uplinks,
    watchlist,
};
use crate::node::exits::Exits;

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

/// Where a datagram without `connect` starts. They are hooked only under a socket load balancer.
const SEND: [(&str, &str, &str); 2] =
    [("probe_send4", "probe_k_send", "udp_sendmsg"), ("probe_send6", "probe_k_send", "udpv6_sendmsg")];
const STANDING: [&str; 4] = ["kfree_skb", "inet_sock_set_state", "tcp_retransmit_skb", "tcp_destroy_sock"];

/// Under `--slow`, with what is lost without each.
const TIMING: [(&str, &str, &str); 3] = [
    ("probe_segment", "tcp_probe", "TCP requests are not timed past their handshake"),
    ("probe_enqueue", "qdisc_enqueue", "time in a qdisc counts as the network's"),
    ("probe_dequeue", "qdisc_dequeue", "time in a qdisc counts as the network's"),
];
/// These too, where a target's server may be on this node.
const SERVING: [(&str, &str); 2] = [("probe_read", "tcp_rcv_space_adjust"), ("probe_accept", "sys_exit")];

const UPLINK_FILTER: &str = "uplink_filter";
const SIGN_OF_TCX: &str = "tcx_prog_attach";

/// The names in BTF of all that is attached to.
pub fn attach_points() -> Vec<String> {
    let tracepoints = PER_PACKET
        .iter()
        .chain(&PER_SYSCALL)
        .chain(&SERVING)
        .map(|(_, tracepoint)| tracepoint)
        .chain(&STANDING)
        .chain(TIMING.iter().map(|(_, tracepoint, _)| tracepoint));
    let functions = CONNECT.iter().chain(&SEND).map(|(.., function)| (*function).to_owned());
    tracepoints
        .map(|name| format!("btf_trace_{name}"))
        .chain(functions)
        .chain([SIGN_OF_TCX.to_owned()])
        .collect()
}

/// How this kernel lets `connect` be hooked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ConnectHook {
    Fentry,
    Kprobe,
    Syscalls,
}

/// The hooks, while the object is still being set up.
pub struct Attached(Vec<HookStatus>, ConnectHook, Timing);

/// How requests are timed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    Off,
    ToTargets,
    /// Any server on this node may be a range's.
    ToRanges,
}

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

    pub fn time_requests(&mut self, ebpf: &mut Ebpf, btf: &AttachPoints, has_ranges: bool) {
        self.2 = if has_ranges { Timing::ToRanges } else { Timing::ToTargets };
        preload(ebpf, btf, &TIMING.map(|(name, tracepoint, _)| (name, tracepoint)));
        for (name, tracepoint, cost) in TIMING {
            self.tried(tracepoint, cost, attach_for_good(ebpf, btf, name, tracepoint));
        }
    }

    pub fn keep(self, ebpf: Ebpf, shared: Arc<SharedMemory>, btf: AttachPoints) -> Hooks {
        let (leased, uplinks, is_for_every_query) = Default::default();
        let (status, connect_hook, depth) = (self.0, self.1, Depth::Nothing);
        Hooks {
            ebpf,
            shared,
            btf,
            status,
            connect_hook,
            depth,
            leased,
            uplinks,
            is_for_every_query,
            has_own_resolver: false,
            has_balancer: false,
            has_redirects: false,
            timing: self.2,
            has_own_server: false,
            pods: Default::default(),
        }
    }
}

pub struct Hooks {
    ebpf: Ebpf,
    shared: Arc<SharedMemory>,
    btf: AttachPoints,
    status: Vec<HookStatus>,
    connect_hook: ConnectHook,
    depth: Depth,
    leased: Vec<(&'static str, BtfTracePointLinkId)>,
    uplinks: Uplinks,
    /// A client's DNS queries are all reported, however many they are.
    pub is_for_every_query: bool,
    /// A resolver runs on this node. Queries to it pass no exit, so only the per-packet hook can count them.
    has_own_resolver: bool,
    /// A socket load balancer is loaded. Only the per-packet hook shows which endpoint it sent a datagram to.
    has_balancer: bool,
    /// The node's dataplane translates and redirects packets in its own programs, which only that hook sees past.
    has_redirects: bool,
    timing: Timing,
    /// A target that is reached by TCP has a server on this node.
    has_own_server: bool,
    pods: watchlist::Pods,
}

impl Hooks {
    pub(super) fn attach(ebpf: &mut Ebpf, btf: &AttachPoints) -> Result<Attached, LoadError> {
        let functions = attach_fentries(ebpf, btf, &CONNECT).map(|()| ConnectHook::Fentry).or_else(|error| {
            tracing::debug!("no fentry, so trying kprobes: {error:#}");
            attach_kprobes(ebpf, &CONNECT)
                .map(|()| ConnectHook::Kprobe)
                .inspect_err(|error| tracing::debug!("no kprobes, so using tracepoints: {error:#}"))
        });
        let mut attached =
            Attached(Vec::new(), *functions.as_ref().unwrap_or(&ConnectHook::Syscalls), Timing::Off);
        let state = if functions.is_ok() { "probe_state" } else { "probe_t_state" };
        let [inward, outward] = probe_ebpf::TCX_PROGRAMS;
        let at_exits = if btf.has(SIGN_OF_TCX) {
            vec![(inward, ""), (outward, "")]
        } else {
            vec![("probe_examine", "")]
        };
        let always =
            [("probe_drop", STANDING[0]), (state, STANDING[1]), ("probe_resend", STANDING[2]), PER_PACKET[0]];
        preload(ebpf, btf, &[&always[..], &at_exits].concat());
        let mut standing = |name, tracepoint| attach_for_good(ebpf, btf, name, tracepoint);
        let drops = standing("probe_drop", "kfree_skb");
        let states = standing(state, "inet_sock_set_state");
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
            // The second only adds detail, so it is loaded when it is first wanted.
            let loaded = match name == PER_PACKET[0].0 {
                true => loaded(ebpf, btf, name, tracepoint).map(drop),
                false if btf.has(&format!("btf_trace_{tracepoint}")) => Ok(()),
                false => Err(anyhow::anyhow!("this kernel has no such tracepoint")),
            };
            attached.tried(tracepoint, "paths are incomplete", loaded);
        }
        let connect = functions.map(drop).or_else(|error| match sees_states {
            true => attach_for_good(ebpf, btf, "probe_t_close", "tcp_destroy_sock"),
            false => Err(error),
        });
        attached.tried(
            "connect",
            "processes are not named and socket load balancers are not followed",
            connect,
        );
        attached.tried(UPLINK_FILTER, "IMDS status codes and DNS answers may go unseen", Uplinks::try_out());
        Ok(attached)
    }

    /// Loads the filter that names who changes the node.
    pub fn authors(&mut self) -> Result<Authors> {
        Authors::load(&mut self.ebpf)
    }

    pub fn status(&self) -> &[HookStatus] {
        &self.status
    }

    /// Attaches or detaches the per-packet programs, and says whether packets are now traced.
    pub fn trace_packets(&mut self, depth: Depth) -> bool {
        self.depth = depth;
        self.uplinks.listen(depth, &mut self.ebpf);
        self.attach_what_is_wanted();
        let is_tracing =
            depth != Depth::Nothing && self.leased.iter().any(|(name, _)| *name == PER_PACKET[0].0);
        self.shared.switch(switch::EVERY_QUERY, is_tracing && self.is_for_every_query);
        self.shared.switch(switch::TRACING, is_tracing);
        is_tracing
    }

    fn attach_what_is_wanted(&mut self) {
        let is_everything = self.depth == Depth::Everything;
        let sees_syscalls =
            self.connect_hook == ConnectHook::Syscalls && (is_everything || self.has_balancer);
        let times_servers =
            self.timing == Timing::ToRanges || (self.timing == Timing::ToTargets && self.has_own_server);
        let wanted = [
            (
                PER_PACKET[0],
                self.depth != Depth::Nothing
                    || self.has_own_resolver
                    || self.has_balancer
                    || self.has_redirects,
            ),
            (PER_PACKET[1], is_everything),
            (PER_SYSCALL[0], sees_syscalls),
            (PER_SYSCALL[1], sees_syscalls),
            (SERVING[0], times_servers),
            (SERVING[1], times_servers),
        ];
        // A lease must start before the client's next try, which leaves no time for the verifier.
        let is_for_leases = |name| {
            let is_per_syscall = PER_SYSCALL.iter().any(|(own, _)| *own == name);
            self.depth == Depth::Nothing
                && ((is_per_syscall && self.connect_hook == ConnectHook::Syscalls) || name == PER_PACKET[1].0)
        };
        for ((name, tracepoint), is_wanted) in wanted {
            let position = self.leased.iter().position(|(leased, _)| *leased == name);
            let mut change = || {
                if let (Some(position), false) = (position, is_wanted) {
                    loaded(&mut self.ebpf, &self.btf, name, tracepoint)?
                        .detach(self.leased.remove(position).1)?;
                } else if is_wanted && position.is_none() {
                    self.leased.push((name, loaded(&mut self.ebpf, &self.btf, name, tracepoint)?.attach()?));
                } else if is_for_leases(name) {
                    loaded(&mut self.ebpf, &self.btf, name, tracepoint)?;
                }
                anyhow::Ok(())
            };
            if let Err(error) = change() {
                tracing::warn!("cannot attach or detach {name}: {error:#}");
            }
        }
    }

    /// Nothing announces a new tcx program, or that a failed attachment would now succeed.
    pub fn keep_watching(&mut self) {
        if self.depth == Depth::Paths || !self.unwatched().is_empty() {
            self.uplinks.listen_again(&mut self.ebpf);
        }
    }

    /// The exits that are not watched, each with the reason. If the hook is missing altogether, its status has said
    /// so.
    pub fn unwatched(&self) -> Vec<(String, String)> {
        let is_available = self.status.iter().any(|hook| hook.name == UPLINK_FILTER && hook.available);
        self.uplinks.unwatched().filter(|_| is_available).collect()
    }

    pub fn watch_exits(&mut self, exits: &Exits) -> Result<()> {
        watchlist::set_exits(&mut self.ebpf, &exits.devices, &exits.tunnel_ports)?;
        self.uplinks.watch(&exits.devices, &exits.ethernet, &mut self.ebpf);
        self.has_redirects = exits.has_redirects;
        if self.has_redirects {
            self.shared.switch(switch::PROGRAMS, true);
            self.attach_what_is_wanted();
        }
        Ok(())
    }

    /// Under `--inbound`: these are the pods' addresses, and those the node's published ports.
    pub fn watch_inbound(&mut self, pods: BTreeSet<IpNet>, ports: &BTreeSet<u16>) -> Result<()> {
        self.pods.set(&mut self.ebpf, pods, ports)
    }

    pub fn watch_targets(&mut self, targets: &[Target]) -> Result<()> {
        self.has_own_resolver =
            targets.iter().any(|target| target.is_resolver() && !target.served.is_empty());
        self.has_own_server = targets.iter().any(|target| !target.is_resolver() && !target.served.is_empty());
        let others = others_programs();
        let has = |kind: ProgramType| others.iter().any(|program| program.program_type() == kind.into());
        self.shared.switch(switch::PROGRAMS, self.has_redirects || has(ProgramType::SchedClassifier));
        if !self.has_balancer && has(ProgramType::CgroupSockAddr) {
            self.has_balancer = true;
            self.shared.switch(switch::BALANCER, true);
            let hooked = match self.connect_hook {
                ConnectHook::Fentry => attach_fentries(&mut self.ebpf, &self.btf, &SEND),
                ConnectHook::Kprobe => attach_kprobes(&mut self.ebpf, &SEND),
                ConnectHook::Syscalls => Ok(()),
            };
            if let Err(error) = hooked {
                tracing::warn!("DNS queries without connect may go unseen: {error:#}");
            }
        }
        self.attach_what_is_wanted();
        self.btf.shrink();
        watchlist::set_targets(&mut self.ebpf, &self.shared, targets)
    }
}

/// The programs on this machine, other than probe's own classifiers.
fn others_programs() -> Vec<ProgramInfo> {
    let is_ours = |name: &[u8]| probe_ebpf::TCX_PROGRAMS.map(str::as_bytes).contains(&name);
    loaded_programs().flatten().filter(|program| !is_ours(program.name())).collect()
}

fn loaded<'a>(
    ebpf: &'a mut Ebpf,
    btf: &AttachPoints,
    name: &str,
    tracepoint: &str,
) -> Result<&'a mut BtfTracePoint> {
    let program: &mut BtfTracePoint = program(ebpf, name)?;
    if program.fd().is_err() {
        program.load(tracepoint, btf.btf()?)?;
    }
    Ok(program)
}

fn attach_for_good(ebpf: &mut Ebpf, btf: &AttachPoints, name: &str, tracepoint: &str) -> Result<()> {
    Ok(loaded(ebpf, btf, name, tracepoint)?.attach().map(drop)?)
}

/// Releasing an fentry hook waits for every exiting task, and a dying PID namespace's first process waits
/// for us. Some kernels, Debian's 6.1 among them, then deadlock and take all of ftrace with them.
fn may_use_fentry() -> bool {
    const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
    env::var_os("PROBE_FENTRY").is_some_and(|value| value == "always")
        || fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == FIRST_PID_NAMESPACE)
}

fn attach_fentries(ebpf: &mut Ebpf, btf: &AttachPoints, hooks: &[(&str, &str, &str)]) -> Result<()> {
    ensure!(may_use_fentry(), "it is not safe outside the first PID namespace");
    for &(name, _, function) in hooks {
        if name.ends_with("done") {
            let exit: &mut FExit = program(ebpf, name)?;
            exit.load(function, btf.btf()?)?;
            exit.attach()?;
        } else {
            let entry: &mut FEntry = program(ebpf, name)?;
            entry.load(function, btf.btf()?)?;
            entry.attach()?;
        }
    }
    Ok(())
}

fn attach_kprobes(ebpf: &mut Ebpf, hooks: &[(&str, &str, &str)]) -> Result<()> {
    for &(_, name, function) in hooks {
        let probe: &mut KProbe = program(ebpf, name)?;
        if probe.fd().is_err() {
            probe.load()?;
        }
        probe.attach(function, 0)?;
    }
    Ok(())
}
