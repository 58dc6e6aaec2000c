//! Finds the plan's targets: their addresses, their endpoints, and which of those are on this node.

mod names;
mod services;

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use probe_linux::{
    heap,
    node::{
        discovery,
        inbound::Published,
        root::HostRoot,
        services::{Services, proxied, range_around},
        topology::Topology,
    },
};
use probe_model::{
    event::{CLUSTER_THREAD, Namespace},
    exchange::Mode,
    node::{NodeInfo, Place},
    target::{BuiltIn, Dialect, Range, Source, Target, TargetName, is_link_local},
    text::printable,
};
use tokio::sync::mpsc;

use self::names::Names;
use crate::{
    cluster::Access,
    plan::{Targets, spec::Where},
};

/// The most addresses of all targets together.
pub const MAX_ADDRESSES: usize = 256;
const MAX_ENDPOINTS: usize = 256;
const MAX_SERVED: usize = 1024;
const DEFAULT_IMDS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
];
/// Host names are looked up this often. So is all else while a target is missing, as on a new node.
const OFTEN: Duration = Duration::from_secs(10);
/// A new pod may be an endpoint, but only once it is ready.
const AFTER_A_CHANGE: Duration = Duration::from_secs(30);
const SELDOM: Duration = Duration::from_secs(300);

/// The node, and what is to be watched on it.
#[derive(Clone)]
pub struct Inventory {
    pub host: HostRoot,
    pub node: Namespace,
    pub info: NodeInfo,
    pub targets: Vec<Target>,
    /// The targets that have no address yet, and why.
    pub missing: Vec<(TargetName, String)>,
    /// Only under `--inbound`.
    pub published: Option<Published>,
    wanted: Targets,
    mode: Mode,
    access: Access,
    names: Names,
}

impl Inventory {
    pub fn survey(
        wanted: &Targets,
        mode: Mode,
        host: HostRoot,
        node: Namespace,
        access: Access,
    ) -> Result<Self> {
        let (info, targets, missing, published, names) = Default::default();
        let mut inventory = Self {
            host,
            node,
            info,
            targets,
            missing,
            published,
            wanted: wanted.clone(),
            mode,
            access,
            names,
        };
        thread::scope(|scope| {
            let work = thread::Builder::new()
                .name(CLUSTER_THREAD.to_owned())
                .spawn_scoped(scope, || inventory.look())?;
            work.join().map_err(|_| anyhow!("the survey of the node ended"))?
        })?;
        let is_users = |name: &TargetName| name.built_in().is_none();
        match inventory.missing.iter().find(|(name, _)| is_users(name) && mode != Mode::Daemon) {
            Some((name, why)) => bail!("--target {}: {why}", name.id()),
            None => Ok(inventory),
        }
    }

    /// Gives the inventory again whenever it has changed. `rewired` is set by whoever sees the node's links change.
    pub fn follow(mut self, rewired: Arc<AtomicBool>) -> Result<mpsc::Receiver<Self>> {
        let (sender, inventories) = mpsc::channel(1);
        let (mut looked, mut owed) = (Instant::now(), 0);
        let follow = move || {
            while !sender.is_closed() {
                thread::sleep(OFTEN);
                owed = if rewired.swap(false, Ordering::Relaxed) { 2 } else { owed };
                let pause = if owed > 0 { AFTER_A_CHANGE } else { SELDOM };
                let is_due = !self.missing.is_empty() || looked.elapsed() >= pause || self.names.refresh();
                if is_due {
                    (looked, owed) = (Instant::now(), 0.max(owed - 1));
                    match self.look() {
                        Ok(()) => _ = sender.blocking_send(self.clone()),
                        Err(error) => tracing::warn!(
                            "the targets stay as they were: {}",
                            printable(&format!("{error:#}"))
                        ),
                    }
                    heap::release();
                }
            }
        };
        thread::Builder::new()
            .name(CLUSTER_THREAD.to_owned())
            .spawn(follow)
            .context("cannot start a thread")?;
        Ok(inventories)
    }

    fn look(&mut self) -> Result<()> {
        let mut topology = Topology::new(self.node, self.host.clone());
        let (places, mut services) = (topology.places(), Services::of(topology.own()));
        self.info = self.host.identify(services.ruleset());
        self.published = self
            .wanted
            .inbound
            .then(|| Published::read(&places, services.ruleset(), self.info.networking.proxy_mode));
        self.missing.clear();
        let mut targets = self.built_in(&topology, &mut services)?;
        let cluster_ips: Vec<IpAddr> =
            targets.iter().filter(|target| target.cluster_ip).map(|target| target.address.ip()).collect();
        for spec in self.wanted.others.clone() {
            let at = |address| {
                Target::new(spec.name.clone(), address, Source::Flag("target".to_owned()), spec.dialect)
            };
            let found = match &spec.place {
                Where::Address(address) => Ok(vec![at(*address)]),
                // `check` looks it up as each client would.
                Where::Host { .. } if self.mode == Mode::Check => Ok(Vec::new()),
                Where::Host { name, port } => self
                    .names
                    .addresses(name)
                    .map(|ips| ips.into_iter().map(|ip| at((ip, *port).into())).collect()),
                Where::Service { service, port } => self.service(
                    &at((Ipv4Addr::UNSPECIFIED, 0).into()),
                    service,
                    port.as_deref(),
                    &mut services,
                ),
                Where::Ranges { ranges, port } => {
                    let range = |addresses: &IpNet| Some(Range { addresses: *addresses, cluster_ips: None });
                    Ok(ranges
                        .iter()
                        .map(|addresses| Target {
                            range: range(addresses),
                            ..at((addresses.addr(), *port).into())
                        })
                        .collect())
                }
            };
            for mut target in found
                .map_err(|error| self.missing.push((spec.name.clone(), format!("{error:#}"))))
                .unwrap_or_default()
            {
                place_among_services(&mut target, &cluster_ips, &mut services);
                add(&mut targets, target, matches!(spec.place, Where::Host { .. }))?;
            }
        }
        // A target is not forgotten when its source goes: vanished rules are just what is to be explained.
        let vanished: Vec<Target> = self
            .targets
            .iter()
            .filter(|known| !targets.iter().any(|target| target.name == known.name))
            .cloned()
            .collect();
        targets.extend(vanished);
        self.missing.retain(|(name, _)| !targets.iter().any(|target| target.name == *name));
        ensure!(
            targets.len() <= MAX_ADDRESSES,
            "the targets have {} addresses, and the limit is {MAX_ADDRESSES}",
            targets.len()
        );

        let pods =
            places.iter().filter(|place| place.attachments.len() == 1).flat_map(|place| &place.addresses);
        let mut room = MAX_SERVED;
        for target in targets.iter_mut().filter(|target| target.range.is_none() && !target.is_metadata()) {
            let client =
                pods.clone().chain(&places[0].addresses).find(|ip| ip.is_ipv4() == target.address.is_ipv4());
            if let (Some(client), true) = (client, target.endpoints.is_empty()) {
                target.endpoints = services.endpoints(target.protocol(), target.address, *client);
            }
            self.add_endpoints_of_balancer(target);
            // IPVS puts every ClusterIP on a device of the node.
            let own = services.listed(target.protocol(), target.address).is_none().then_some(&target.address);
            let is_here = |address: &&SocketAddr| {
                topology.own().owner_of(address.ip()).is_some() || pods.clone().any(|ip| *ip == address.ip())
            };
            target.served =
                own.into_iter().chain(&target.endpoints).filter(is_here).take(room).copied().collect();
            room -= target.served.len();
            target.endpoints.truncate(MAX_ENDPOINTS);
        }
        find_proxies(&mut targets, &places, &topology);
        self.targets = targets;
        Ok(())
    }

    fn built_in(&mut self, topology: &Topology, services: &mut Services) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        for built_in in BuiltIn::ALL {
            let flag = built_in.name.id();
            let found: Vec<(SocketAddr, Source)> = match self.wanted.given(built_in) {
                Some(given) => {
                    given.into_iter().map(|address| (address, Source::Flag(flag.to_owned()))).collect()
                }
                None if built_in == BuiltIn::IMDS => {
                    DEFAULT_IMDS.map(|ip| (SocketAddr::new(ip, 80), Source::Default)).into()
                }
                None => {
                    let discovered = discovery::discover(built_in, &self.host, topology, services.ruleset());
                    if discovered.is_empty() && BuiltIn::USUAL.contains(&built_in) {
                        self.missing.push((
                            built_in.name.clone(),
                            format!("no address was found, so it is not watched; give one with --{flag}"),
                        ));
                    }
                    discovered
                        .into_iter()
                        .map(|found| (found.address, Source::Found(found.source.to_owned())))
                        .collect()
                }
            };
            for (address, source) in found {
                let target = built_in.at(address, source);
                let cluster_ip = is_cluster_ip(&target, &targets);
                add(&mut targets, Target { cluster_ip, ..target }, false)?;
            }
        }
        Ok(targets)
    }
}

/// Notes in which pods a mesh takes each target's connections.
fn find_proxies(targets: &mut [Target], places: &[Place], topology: &Topology) {
    let mut targets: Vec<&mut Target> =
        targets.iter_mut().filter(|target| target.range.is_none() && !target.is_resolver()).collect();
    // The proxy's own connection to any other is followed anyway, and `check` gets an answer from the server itself.
    targets.retain(|target| {
        !target.endpoints.is_empty() || (target.dialect == Dialect::Tcp && !target.is_agent())
    });
    targets.iter_mut().for_each(|target| target.proxied_in.clear());
    let addresses: Vec<SocketAddr> = targets.iter().map(|target| target.address).collect();
    for pod in places.iter().filter(|place| !place.is_node() && !addresses.is_empty()) {
        let taken = proxied(pod, topology, &addresses);
        for target in targets.iter_mut().filter(|target| taken.contains(&target.address)) {
            target.proxied_in.push(pod.namespace);
        }
    }
}

/// An address belongs to one target. Host names `may_share` theirs, and the first then has it.
fn add(targets: &mut Vec<Target>, target: Target, may_share: bool) -> Result<()> {
    match targets.iter().find(|known| known.place() == target.place()) {
        None => targets.push(target),
        Some(known) if known.name == target.name || may_share => {}
        Some(known) if !matches!(known.source, Source::Flag(_)) => {
            tracing::warn!(
                "{} is watched as {}, which has that address",
                target.name.title(),
                known.name.id()
            );
        }
        Some(known) => bail!(
            "{} is given for two different targets, {} and {}",
            target.place(),
            known.name.id(),
            target.name.id()
        ),
    }
    Ok(())
}

/// Says whether a target that the user gave is a ClusterIP, on the evidence of those that are known.
fn place_among_services(target: &mut Target, built_in: &[IpAddr], services: &mut Services) {
    let (address, ports) = (target.address, services.ports());
    let known = ports
        .iter()
        .filter(|port| port.is_cluster_ip)
        .map(|port| port.address.ip())
        .chain(built_in.iter().copied());
    let cluster_ips = range_around(known.filter(|ip| ip.is_ipv4() == address.is_ipv4()));
    if let Some(range) = &mut target.range {
        range.cluster_ips = cluster_ips;
    } else if !target.cluster_ip {
        target.service =
            ports.iter().find(|port| port.address.ip() == address.ip()).map(|port| port.service.clone());
        target.cluster_ip = cluster_ips.is_some_and(|range| range.contains(&address.ip()))
            || services.listed(target.protocol(), address).is_some();
    }
}

/// A resolver that was given by hand may be a real host. It is taken for a Service if it is near the API's.
pub fn is_cluster_ip(target: &Target, known: &[Target]) -> bool {
    let (address, is_api) = (target.address.ip(), |target: &Target| target.name == BuiltIn::API.name);
    let range = IpNet::new(address, if address.is_ipv4() { 16 } else { 108 }).ok();
    let near_api =
        known.iter().any(|api| is_api(api) && range.is_some_and(|range| range.contains(&api.address.ip())));
    target.service.is_some()
        && !is_link_local(address)
        && !address.is_loopback()
        && (is_api(target) || matches!(target.source, Source::Found(_)) || near_api)
}
