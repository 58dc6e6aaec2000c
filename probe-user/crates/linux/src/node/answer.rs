//! Answers the engine's look-ups from the live node.

use std::{collections::HashMap, io};

use probe_model::{
    event::{Entry, Namespace},
    lookup::{
        Answer, BridgeEntry, Counters, CountersOf, EntryOf, HolderOf, IpsecPolicies, ListenersIn, Lookup,
        MappedBackends, NetworkOf, OwnerOf, PlaceOf, PodBehind, PodNamed, PodsAt, PrecedentsFor, ProcessWith,
        QdiscsOf, QueuesIn, RulesFor, SearchListOf, SocketErrorsIn, SocketsOn, SourcePortsFor, Sysctl,
        TcFilters, VirtualServer,
    },
    node::Place,
};
use probe_netfilter::{kube_proxy::services, walk::walk_hook};

use super::{
    allowances::Allowances, conntrack, dataplane, discovery, ethtool, host::kernel_release, ipsec, ipvs,
    journal::Journal, kubelet, namespaces, network, pods, processes, root::HostRoot, ruleset::Ruleset,
    service_maps, sockets, tc, topology::Topology,
};

/// Belongs to one thread, which it moves between namespaces.
pub struct Node {
    host: HostRoot,
    topology: Topology,
    rulesets: HashMap<Namespace, Ruleset>,
    answered: Option<(Vec<Entry>, bool)>,
    allowances: Allowances,
    journal: Option<Journal>,
}

impl Node {
    pub fn new(node: Namespace, host: HostRoot, journal: Option<Journal>) -> Self {
        Self {
            journal,
            topology: Topology::new(node, host.clone()),
            host,
            rulesets: HashMap::new(),
            answered: None,
            allowances: Allowances::default(),
        }
    }

    /// Look-ups that were asked together share one reading of what is large.
    pub fn answer_all(
        &mut self,
        lookups: impl IntoIterator<Item = Lookup>,
        mut deliver: impl FnMut(Lookup, Answer),
    ) {
        let (lookups, node): (Vec<_>, _) = (lookups.into_iter().collect(), self.topology.node);
        let is_for_a_pod =
            |lookup: &Lookup| matches!(lookup, Lookup::PlaceOf(asked) if asked.namespace != node);
        if lookups.iter().all(is_for_a_pod) {
            self.topology.forget_what_is_old();
        } else {
            self.topology.forget();
        }
        for lookup in lookups {
            let answer = match self.answer(&lookup) {
                Ok(found) => found.unwrap_or(Answer::Absent),
                Err(error) if is_absence(&error) => Answer::Absent,
                Err(error) => Answer::Unknown(error.to_string()),
            };
            deliver(lookup, answer);
        }
        // A pod's namespace may have gone, and another have its number.
        self.rulesets.retain(|namespace, _| *namespace == node);
        self.rulesets.values_mut().for_each(Ruleset::forget);
        self.answered = None;
    }

    fn answer(&mut self, lookup: &Lookup) -> io::Result<Option<Answer>> {
        Ok(match lookup {
            Lookup::PlaceOf(PlaceOf { namespace }) => self.topology.place(*namespace)?.map(Answer::PlaceOf),
            Lookup::OwnerOf(OwnerOf { address }) => {
                let mut owners = self.topology.places_at(*address).into_iter();
                owners.next().filter(|_| owners.next().is_none()).map(Answer::OwnerOf)
            }
            Lookup::PodsAt(PodsAt { address }) => {
                let mut pods = self.topology.places_at(*address);
                pods.retain(|place| place.attachments.len() == 1);
                Some(Answer::PodsAt(pods))
            }
            &Lookup::ListenersIn(ListenersIn { namespace, protocol }) => {
                Some(Answer::ListenersIn(self.within(namespace, || sockets::listeners(protocol))?))
            }
            &Lookup::PodBehind(PodBehind { device }) => {
                let is_behind = |place: &Place| matches!(&place.attachments[..], [veth] if veth.parent_device == device && !veth.shared);
                self.topology.places_where(is_behind).pop().map(Answer::PodBehind)
            }
            &Lookup::BridgeEntry(BridgeEntry { namespace, bridge, mac }) => {
                self.within(namespace, || network::forwarding_entry(bridge, mac))?.map(Answer::BridgeEntry)
            }
            &Lookup::SocketsOn(SocketsOn { namespace, protocol, port }) => {
                Some(Answer::SocketsOn(self.within(namespace, || sockets::on_port(protocol, port))?))
            }
            &Lookup::ProcessWith(ProcessWith { namespace, inode }) => {
                processes::with_socket(namespace, inode).map(Answer::ProcessWith)
            }
            &Lookup::SourcePortsFor(SourcePortsFor { namespace, protocol, destination }) => {
                Some(Answer::SourcePortsFor(
                    self.within(namespace, || sockets::source_ports(protocol, destination))?,
                ))
            }
            &Lookup::SocketErrorsIn(SocketErrorsIn { namespace }) => {
                Some(Answer::SocketErrorsIn(self.within(namespace, sockets::errors)?))
            }
            &Lookup::QueuesIn(QueuesIn { namespace }) => {
                Some(Answer::QueuesIn(self.within(namespace, sockets::queues)?))
            }
            &Lookup::IpsecPolicies(IpsecPolicies { namespace }) => {
                Some(Answer::IpsecPolicies(self.within(namespace, ipsec::policies)?))
            }
            &Lookup::QdiscsOf(QdiscsOf { namespace, device }) => {
                Some(Answer::QdiscsOf(self.within(namespace, || tc::qdiscs(device))?))
            }
            Lookup::ClusterIpsOf(question) => {
                let ruleset = self.rulesets.entry(self.topology.node).or_default();
                Some(Answer::ClusterIpsOf(services(ruleset.read_whole()?, &question.service)))
            }
            Lookup::ProxyProcess(_) => kubelet::has_kube_proxy_beside().map(Answer::ProxyProcess),
            Lookup::EndpointsOf(_) | Lookup::PoliciesFor(_) => {
                Some(Answer::Unknown("there are no credentials; give --kubeconfig".to_owned()))
            }
            &Lookup::MappedBackends(MappedBackends { dataplane, protocol, address }) => {
                service_maps::backends(dataplane, protocol, address)?.map(Answer::MappedBackends)
            }
            &Lookup::SearchListOf(SearchListOf { namespace }) => {
                self.topology.index.rescan();
                discovery::resolv_conf(self.topology.index.processes(namespace))
                    .map(|config| Answer::SearchListOf(config.search_list()))
            }
            Lookup::PodNamed(PodNamed { uid }) => pods::name_of_uid(&self.host, uid).map(Answer::PodNamed),
            Lookup::HostSetting(question) => self.host.setting(&question.topic).map(Answer::HostSetting),
            Lookup::ModuleNamed(question) => {
                self.host.module_state(&kernel_release(), &question.name).map(Answer::ModuleNamed)
            }
            Lookup::DataplaneNow(_) => {
                let ruleset = self.rulesets.entry(self.topology.node).or_default();
                Some(Answer::DataplaneNow(dataplane::detect(&self.host, ruleset.read_whole()?)))
            }
            Lookup::ChecksumOffload(question) => {
                Some(Answer::ChecksumOffload(ethtool::offloads_checksums(&question.device)?))
            }
            Lookup::NetworkOf(NetworkOf { namespace }) => {
                Some(Answer::NetworkOf(self.within(*namespace, network::read)?))
            }
            Lookup::RouteFor(_) => return Err(io::ErrorKind::Unsupported.into()),
            Lookup::Sysctl(Sysctl { namespace, key }) => {
                Some(Answer::Sysctl(self.within(*namespace, || conntrack::sysctl(key))?))
            }
            Lookup::CountersOf(CountersOf { namespace }) => {
                let conntrack = self.within(*namespace, || Ok(conntrack::counters().ok()))?;
                let is_node = *namespace == self.topology.node;
                let allowances = if is_node { self.allowances.read()? } else { Default::default() };
                Some(Answer::CountersOf(Counters { conntrack, allowances }))
            }
            Lookup::RulesFor(RulesFor { namespace, subject }) => {
                let mut ruleset = self.rulesets.remove(namespace).unwrap_or_default();
                let walks = self.within(*namespace, || Ok(walk_hook(ruleset.read_whole()?, subject)))?;
                self.rulesets.insert(*namespace, ruleset);
                Some(Answer::RulesFor(walks))
            }
            Lookup::ChangesTo(question) => {
                self.journal.as_ref().and_then(|journal| journal.changes(question)).map(Answer::ChangesTo)
            }
            Lookup::RuleChangeFor(question) => {
                let Some(search) = self.journal.as_ref().map(|journal| journal.rule_change(question)) else {
                    return Ok(None);
                };
                let mut ruleset = self.rulesets.remove(&question.namespace).unwrap_or_default();
                let found = self.within(question.namespace, || Ok(search(ruleset.read_whole()?)))?;
                self.rulesets.insert(question.namespace, ruleset);
                found.map(Answer::RuleChangeFor)
            }
            &Lookup::HolderOf(HolderOf { namespace, protocol, tuple }) => Some(Answer::HolderOf(
                self.within(namespace, || conntrack::holder(protocol, tuple))?.original,
            )),
            &Lookup::EntryOf(EntryOf { namespace, protocol, tuple }) => {
                Some(Answer::EntryOf(self.within(namespace, || conntrack::holder(protocol, tuple))?))
            }
            &Lookup::PrecedentsFor(PrecedentsFor { source, .. }) => {
                let answered = self.answered.take().map_or_else(conntrack::answered, Ok)?;
                let (answered, is_whole) = self.answered.insert(answered);
                let precedents = conntrack::precedents(answered, source, self.topology.own());
                if !precedents.source_answered && !*is_whole {
                    return Err(io::Error::other("its table is too large to search"));
                }
                Some(Answer::PrecedentsFor(precedents))
            }
            &Lookup::TcFilters(TcFilters { namespace, device }) => {
                Some(Answer::TcFilters(self.within(namespace, || tc::filters(device))?))
            }
            &Lookup::VirtualServer(VirtualServer { protocol, address }) => {
                ipvs::destinations(&ipvs::table()?, protocol, address).map(Answer::VirtualServer)
            }
        })
    }

    fn within<T>(&mut self, namespace: Namespace, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if namespace == self.topology.node {
            return work();
        }
        let (_, file) = self.topology.index.open(namespace).ok_or(io::ErrorKind::NotFound)?;
        namespaces::within(&file, work)
    }
}

/// The namespace, device, file or entry does not exist.
fn is_absence(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
        || matches!(error.raw_os_error(), Some(nix::libc::ENODEV | nix::libc::ENXIO))
}
