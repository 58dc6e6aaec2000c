//! The walk through a ruleset, judged by the kernel: seeded random rules, real packets, and the rule whose
//! counter moved.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use probe_linux::node::ruleset::Ruleset;
use probe_netfilter::{
    chains::{Hook, Interface, Subject},
    packet::{Entry, Protocol, Tracking, Tuple},
    walk::walk_hook,
};
use socket2::{Domain, Socket, Type};

use super::{Scenario, scenario};
use crate::lab::{
    Lab, Wiring,
    processes::eventually,
    random_rules::{PORTS, RandomRules, SEEN, SOURCE_PORTS},
    within,
};

/// Six variants are each backend with each family.
pub const ALL: &[Scenario] =
    &[scenario!(the_walk_ends_where_the_kernel_does, &[Wiring::Routed; 6]).without_rules()];

const RULESETS: u64 = 30;
const PACKETS: usize = 10;
/// With the options that Linux gives a SYN.
const SYN_BYTES: u32 = 40;
const UDP_BYTES: u32 = 8;

fn the_walk_ends_where_the_kernel_does(lab: &mut Lab) -> Result<()> {
    let (sources, servers) =
        ([lab.client.ip, lab.at.pod(70)], [lab.at.vpc(20), lab.at.vpc(21), lab.at.vpc(53)]);
    lab.sh("pod", &format!("ip address add {} dev eth0", sources[1]))?;
    // No reply may move a counter.
    servers.iter().try_for_each(|server| lab.security_group(*server, true))?;
    let (mut source_ports, mut by_rule) = (SOURCE_PORTS, 0);
    for seed in 0..RULESETS {
        let mut random = Rng::with_seed(seed);
        let rules = RandomRules::new(lab, &mut random, &[&sources[..], &servers].concat(), seed % 3 == 0);
        lab.node(&rules.script)?;
        let mut before = rules.counters(lab)?;
        for _ in 0..PACKETS {
            let mut end = |ips: &[IpAddr], port| SocketAddr::new(ips[random.usize(..ips.len())], port);
            let source = end(&sources, source_ports.next().context("no port left")?);
            let mut tuple = Tuple { source, destination: end(&servers, 0) };
            tuple.destination.set_port(PORTS[random.usize(..PORTS.len())]);
            let subject = send(lab, tuple, random.bool().then(|| random.u32(1..100)))?;
            let after = eventually(|| {
                let now = rules.counters(lab)?;
                (now[SEEN] > before[SEEN]).then_some(now).context("the packet has not come")
            })?;
            let real = decider(&rules, &std::mem::replace(&mut before, after), &before);
            let walked = walked(&subject)?;
            let agrees = walked.contains(&real) && (walked.len() == 1 || rules.has_chance);
            ensure!(
                agrees,
                "seed {seed}: {real:?} decided, not {walked:?}, for {subject:#?}\n{}",
                rules.script
            );
            by_rule += usize::from(real.is_some());
        }
    }
    let total = RULESETS as usize * PACKETS;
    ensure!(
        (total / 3..total).contains(&by_rule),
        "rules decided {by_rule} of {total}, which shows too little"
    );
    Ok(())
}

/// Sends a datagram with this much payload, or else a SYN, and gives it as the node's forward hook sees it.
fn send(lab: &Lab, tuple: Tuple, payload: Option<u32>) -> Result<Subject> {
    within("pod", || {
        let kind = if payload.is_some() { Type::DGRAM } else { Type::STREAM };
        let socket = Socket::new(Domain::for_address(tuple.source), kind.nonblocking(), None)?;
        socket.bind(&tuple.source.into())?;
        // A connection is only ever in progress here, and closing it at once leaves one SYN.
        _ = socket.connect(&tuple.destination.into());
        Ok(payload.map(|bytes| socket.send(&vec![0; bytes as usize])).transpose()?)
    })?;
    let interface = |name: &str| Some(Interface { index: 0, name: name.to_owned() });
    let ip_bytes = if tuple.source.is_ipv4() { 20 } else { 40 };
    Ok(Subject {
        discovery: None,
        from_priority: None,
        hook: Hook::Forward,
        bridged: false,
        protocol: if payload.is_some() { Protocol::Udp } else { Protocol::Tcp },
        tuple,
        reply: false,
        tcp_flags: if payload.is_some() { 0 } else { probe_netfilter::packet::SYN },
        ttl: Some(63),
        length: Some(ip_bytes + payload.map_or(SYN_BYTES, |bytes| UDP_BYTES + bytes)),
        mark: Some(0),
        input: interface(&lab.client.link),
        output: interface("ens5"),
        tracking: Tracking::Entry(Entry { original: tuple, reply: tuple.reversed(), status: 0 }),
        source_is_local: false,
        destination_is_local: false,
    })
}

/// The comment of the rule that gave the verdict; `None` for the policy.
fn decider(
    rules: &RandomRules,
    before: &BTreeMap<String, u64>,
    after: &BTreeMap<String, u64>,
) -> Option<String> {
    rules.deciding.iter().find(|name| after[*name] > before[*name]).cloned()
}

fn walked(subject: &Subject) -> Result<Vec<Option<String>>> {
    let walks = within("node", || Ok(walk_hook(Ruleset::default().read_whole()?, subject)))?;
    let [walk] = &walks[..] else { anyhow::bail!("wanted one base chain: {walks:#?}") };
    ensure!(walk.complete, "{walk:#?}");
    Ok(walk.endings.iter().map(|ending| ending.rule.as_ref().and_then(|rule| rule.comment.clone())).collect())
}
