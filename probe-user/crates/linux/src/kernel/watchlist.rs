//! Tells the programs what to watch: the targets, their ports and the node's exits.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf, Pod,
    maps::{Array, HashMap, LpmTrie, Map, MapData, lpm_trie::Key},
};
use bytemuck::Zeroable;
use ipnet::IpNet;
use probe_ebpf::{
    Endpoint, PortUse,
    requests::{Destination, RangeKey},
    shared::switch,
    watched,
};
use probe_model::{event::Protocol, node::Exit, target::Target};

use super::{ends::end, shared::SharedMemory};

/// Three for each endpoint. With the targets and the endpoints on this node, they fit the map.
const MAX_ONWARD: usize = 3 * 256;
const MAX_POD_RANGES: usize = 4096;

fn map<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut Map> {
    ebpf.map_mut(name).with_context(|| format!("no {name} map"))
}

/// Adds before it removes, so that what stays is never missing.
fn replace<K: Pod + Ord>(ebpf: &mut Ebpf, name: &str, wanted: &BTreeMap<K, u8>) -> Result<()> {
    let mut map: HashMap<_, K, u8> = map(ebpf, name)?.try_into()?;
    wanted.iter().try_for_each(|(key, value)| map.insert(key, value, 0))?;
    let former: Vec<K> = map.keys().flatten().filter(|key| !wanted.contains_key(key)).collect();
    Ok(former.iter().try_for_each(|key| map.remove(key))?)
}

fn give_role(ebpf: &mut Ebpf, port: u16, role: u32) -> Result<()> {
    let mut ports: Array<_, u64> = map(ebpf, "PORTS")?.try_into()?;
    let used: PortUse = bytemuck::cast(ports.get(&port.into(), 0)?);
    Ok(ports.set(port.into(), bytemuck::cast::<_, u64>(PortUse { roles: used.roles | role, ..used }), 0)?)
}

pub fn set_exits(ebpf: &mut Ebpf, exits: &[Exit], tunnel_ports: &[u16]) -> Result<()> {
    tunnel_ports.iter().try_for_each(|port| give_role(ebpf, *port, PortUse::TUNNEL))?;
    replace(ebpf, "EXITS", &exits.iter().map(|exit| (exit.index, 1)).collect())
}

pub fn set_targets(ebpf: &mut Ebpf, shared: &SharedMemory, targets: &[Target]) -> Result<()> {
    let mut wanted = BTreeMap::<[u8; size_of::<Endpoint>()], u8>::new();
    for target in targets.iter().filter(|target| target.range.is_none()) {
        let dialled = watched::DIALLED | if target.is_metadata() { watched::HTTP } else { 0 };
        // A `connect` that found no IPv6 route may leave no port behind.
        let portless = target.address.is_ipv6().then(|| (SocketAddr::new(target.address.ip(), 0), dialled));
        let served = target.served.iter().map(|address| (*address, watched::SERVED));
        for (address, bits) in [(target.address, dialled)].into_iter().chain(portless).chain(served) {
            for protocol in [Protocol::Tcp, target.protocol()] {
                *wanted.entry(bytemuck::cast(end(address, protocol))).or_default() |= bits;
            }
        }
    }
    for address in targets.iter().flat_map(Target::onward_addresses).take(MAX_ONWARD) {
        *wanted.entry(bytemuck::cast(end(address, Protocol::Tcp))).or_default() |= watched::DIALLED;
    }
    replace(ebpf, "TARGETS", &wanted).context("cannot watch the targets")?;
    for end in
        wanted.keys().map(|key| bytemuck::pod_read_unaligned::<Endpoint>(key)).filter(|end| end.port != 0)
    {
        shared.mark(&end);
        give_role(ebpf, end.port, PortUse::TARGET)?;
    }
    for address in targets.iter().flat_map(|target| &target.served) {
        give_role(ebpf, address.port(), PortUse::SERVED)?;
    }
    let resolvers = targets.iter().filter(|target| target.is_resolver());
    for address in resolvers.clone().flat_map(|target| target.endpoints.iter().chain([&target.address])) {
        give_role(ebpf, address.port(), PortUse::DNS)?;
    }
    let has_own_resolver = resolvers.clone().any(|target| !target.served.is_empty());
    if has_own_resolver {
        give_role(ebpf, 53, PortUse::DNS)?;
    }
    shared.switch(switch::ONWARD, has_own_resolver);
    set_ranges(ebpf, targets)
}

type RangeBytes = [u8; size_of::<RangeKey>()];
type DestinationBytes = [u8; size_of::<Destination>()];

fn ranges(ebpf: &mut Ebpf) -> Result<LpmTrie<&mut MapData, RangeBytes, DestinationBytes>> {
    Ok(map(ebpf, "RANGES")?.try_into()?)
}

fn range_key(range: IpNet, port: u16) -> Key<RangeBytes> {
    let key = RangeKey { port: port.into(), address: end((range.addr(), 0).into(), Protocol::Tcp).address };
    let bits = 8 * size_of::<RangeKey>() as u32 - u32::from(range.max_prefix_len() - range.prefix_len());
    Key::new(bits, bytemuck::cast(key))
}

/// The pods' ranges that the kernel has been given.
#[derive(Default)]
pub struct Pods(BTreeSet<IpNet>);

impl Pods {
    pub fn set(&mut self, ebpf: &mut Ebpf, wanted: BTreeSet<IpNet>, ports: &BTreeSet<u16>) -> Result<()> {
        const ONLY_IF_NEW: u64 = 1;
        ensure!(
            wanted.len() <= MAX_POD_RANGES,
            "the pods have over {MAX_POD_RANGES} ranges, so new ones are not watched"
        );
        let mut trie = ranges(ebpf)?;
        self.0.retain(|range| wanted.contains(range) || trie.remove(&range_key(*range, 0)).is_err());
        let value: DestinationBytes = bytemuck::cast(Destination::INBOUND);
        for range in wanted {
            // A range that the user gave as a target stays that target's.
            if !self.0.contains(&range) && trie.insert(&range_key(range, 0), value, ONLY_IF_NEW).is_ok() {
                self.0.insert(range);
            }
        }
        ports.iter().try_for_each(|port| give_role(ebpf, *port, PortUse::PUBLISHED))
    }
}

/// These come only from flags, so none is ever taken away.
fn set_ranges(ebpf: &mut Ebpf, targets: &[Target]) -> Result<()> {
    let mut trie = ranges(ebpf)?;
    let mut insert = |range: IpNet, port: u16, destination: Destination| {
        trie.insert(&range_key(range, port), bytemuck::cast::<_, DestinationBytes>(destination), 0)
    };
    for (target, range) in
        targets.iter().filter_map(|target| Some((target, target.range.as_ref()?.addresses)))
    {
        let endpoint = Endpoint { port: range.prefix_len().into(), ..Endpoint::zeroed() };
        insert(
            range,
            target.address.port(),
            Destination { dialled: end(target.address, Protocol::Tcp), endpoint },
        )?;
        for loopback in
            [IpNet::new(Ipv4Addr::LOCALHOST.into(), 8)?.trunc(), IpNet::new(Ipv6Addr::LOCALHOST.into(), 128)?]
        {
            insert(loopback, target.address.port(), Destination::zeroed())?;
        }
    }
    Ok(())
}
