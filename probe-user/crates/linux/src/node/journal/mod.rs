//! A bounded journal of the changes to the state that a trail reads, on the node and in its pods.
//!
//! It subscribes only in the node's namespace, so it pins no pod's.

mod rules;
mod states;
mod store;
mod subscription;

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant, SystemTime},
};

use nix::{
    libc,
    poll::{PollFd, PollFlags, poll},
    sys::socket::SockProtocol,
};
use probe_ebpf::notice::{Author, COMMIT, PROXY};
use probe_model::{
    event::Namespace,
    journal::{Actor, Entry, Extract, RuleEntry, Scope, Stamp},
    lookup::{ChangesTo, RuleChangeFor},
    time::Time,
};
use probe_netfilter::{
    decode::bytes::{Attributes, from_c},
    edits::decisive,
};

use self::{
    rules::Rules,
    states::States,
    subscription::{Heard, Subscription},
};
use super::{
    ipsec::NETLINK_XFRM,
    modules, namespaces,
    netlink::{Message, Netlink, messages},
    network, pods,
    root::HostRoot,
    ruleset::{Ruleset, nftables::BaseChains},
    topology::{NETNSA_NSID, Topology, id_of},
};
use crate::kernel::{self, Authors};

/// How often what sends no notice is compared. A finding has it compared at once.
const POLL: Duration = Duration::from_secs(30);
/// A pod's start makes a burst of notices, which one reading takes.
const BATCH: Duration = Duration::from_millis(10);
/// Bounds how long a flood keeps a question waiting.
const DATAGRAMS_PER_TURN: usize = 4096;
/// More than a socket's backlog holds.
const MAX_WAITING: usize = 65_536;
const ROUTING_GROUPS: [u32; 12] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV6_NETCONF,
    libc::RTNLGRP_NSID,
];
const XFRMNLGRP_POLICY: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Routing,
    Nftables,
    Ipsec,
}

#[derive(Clone)]
pub struct Journal(Arc<Mutex<Keeper>>);

struct Keeper {
    node: Namespace,
    host: HostRoot,
    authors: Authors,
    sources: Vec<(Source, Arc<Subscription>)>,
    states: States,
    rules: Rules,
    /// A namespace may have an id for itself, and some kernels then put that on its own notices.
    own_id: Scope,
    /// The last pod that made a change, by its UID. It may be gone by the time of a finding.
    last_pod: (String, Option<String>),
}

fn own_id() -> Scope {
    id_of(&Netlink::open(SockProtocol::NetlinkRoute).ok()?, &File::open(namespaces::OWN).ok()?).ok()
}

impl Journal {
    /// Every change after this returns is noted.
    pub fn start(node: Namespace, host: HostRoot, authors: Authors) -> io::Result<Self> {
        let routing =
            Subscription::open(SockProtocol::NetlinkRoute, &ROUTING_GROUPS, authors.filter.as_fd())?;
        if !routing.hears_pods {
            tracing::warn!("changes inside pods are not followed; that takes CAP_NET_BROADCAST");
        }
        let (sources, states, rules) = (vec![(Source::Routing, routing.into())], States::new(), Rules::new());
        let mut keeper = Keeper {
            node,
            host,
            authors,
            sources,
            states,
            rules,
            own_id: own_id(),
            last_pod: Default::default(),
        };
        keeper.subscribe();
        keeper.read_all(&[Source::Routing, Source::Nftables]);
        keeper.rules.compare_legacy();
        let journal = Self(Arc::new(Mutex::new(keeper)));
        let own = journal.clone();
        thread::Builder::new().name("probe-journal".to_owned()).spawn(move || own.keep())?;
        Ok(journal)
    }

    fn up_to_date(&self) -> MutexGuard<'_, Keeper> {
        let mut keeper = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        keeper.listen();
        keeper
    }

    fn keep(&self) {
        let mut polled = Instant::now();
        loop {
            let mut keeper = self.up_to_date();
            if polled.elapsed() >= POLL {
                polled = Instant::now();
                keeper.subscribe_late();
                let devices = keeper.states.node_devices();
                keeper.states.poll_sysctls(&devices);
                keeper.rules.compare_legacy();
            }
            let sources = keeper.sources.clone();
            drop(keeper);
            let mut waiting: Vec<_> =
                sources.iter().map(|(_, own)| PollFd::new(own.as_fd(), PollFlags::POLLIN)).collect();
            // Whatever ends the wait, the sockets are read.
            _ = poll(&mut waiting, POLL.saturating_sub(polled.elapsed()).as_millis() as u16);
            thread::sleep(BATCH);
        }
    }

    pub(super) fn changes(
        &self,
        ChangesTo { scope, addresses, devices }: &ChangesTo,
    ) -> Option<Extract<Entry>> {
        let mut keeper = self.up_to_date();
        keeper.subscribe_late();
        if scope.is_none() {
            keeper.states.poll_sysctls(&[devices, &[0][..]].concat());
        }
        keeper.hears(*scope).then(|| keeper.states.extract(*scope, addresses, devices))
    }

    /// Gives the search, which is to be run in the question's namespace.
    pub(super) fn rule_change<'a>(
        &self,
        RuleChangeFor { scope, subject, fate, .. }: &'a RuleChangeFor,
    ) -> impl FnOnce(&mut Ruleset) -> Option<Extract<RuleEntry>> + use<'a> {
        let mut keeper = self.up_to_date();
        keeper.subscribe_late();
        keeper.rules.compare_legacy();
        let (store, hears) = (&keeper.rules.store, keeper.hears(*scope));
        let (since, has_gap, is_whole) = (store.since, store.has_gap, keeper.rules.has_every_legacy_table());
        let kept: Vec<_> = store
            .latest(*scope)
            .into_iter()
            .map(|(_, kept)| (kept.stamp.clone(), kept.change.0.clone()))
            .collect();
        move |ruleset| {
            let found =
                decisive(ruleset, &Vec::from_iter(kept.iter().map(|(_, edit)| edit)), subject, fate).ok()?;
            let entries = Vec::from_iter(found.map(|index| &kept[index]).map(|(stamp, edit)| RuleEntry {
                stamp: stamp.clone(),
                item: edit.listing(subject.tuple.source.is_ipv4()),
                holder: edit.holder.title(),
                is_addition: edit.is_addition,
            }));
            (hears && (is_whole || found.is_some())).then_some(Extract { entries, since, has_gap })
        }
    }
}

impl Keeper {
    fn hears(&self, scope: Scope) -> bool {
        scope.is_none() || self.sources.iter().all(|(_, own)| own.hears_pods)
    }

    /// To subscribe would load these modules, so it waits until somebody else has.
    fn subscribe(&mut self) {
        for (source, module, protocol, group) in [
            (
                Source::Nftables,
                &modules::NFTABLES,
                SockProtocol::NetlinkNetFilter,
                libc::NFNLGRP_NFTABLES as u32,
            ),
            (Source::Ipsec, &modules::XFRM, NETLINK_XFRM, XFRMNLGRP_POLICY),
        ] {
            if !self.sources.iter().any(|(own, _)| *own == source)
                && module.is_present()
                && let Ok(subscription) = Subscription::open(protocol, &[group], self.authors.filter.as_fd())
            {
                self.sources.push((source, subscription.into()));
            }
        }
    }

    /// What came between a module's loading and now was not heard.
    fn subscribe_late(&mut self) {
        let known = self.sources.len();
        self.subscribe();
        for (source, _) in self.sources.clone().into_iter().skip(known) {
            if source == Source::Nftables {
                self.rules.store.note_omission(SystemTime::now());
                self.read_all(&[source]);
            } else {
                self.states.store.note_omission(SystemTime::now());
            }
        }
    }

    /// Reads today's values, which the next changes are compared with.
    fn read_all(&mut self, sources: &[Source]) {
        let mut topology = Topology::new(self.node, self.host.clone());
        let pods = topology.places_where(|place| matches!(&place.attachments[..], [veth] if !veth.shared));
        let mut read = |scope| {
            if sources.contains(&Source::Routing) {
                network::read().into_iter().for_each(|network| self.states.start_from(scope, network));
            }
            if sources.contains(&Source::Nftables) {
                BaseChains::default()
                    .read()
                    .into_iter()
                    .for_each(|bases| self.rules.start_from(scope, bases));
            }
        };
        read(None);
        for pod in pods {
            let id =
                topology.own().link(pod.attachments[0].parent_device).and_then(|link| link.peer_namespace);
            if let Some((id, (_, file))) = id.zip(topology.index.open_known(pod.namespace)) {
                // A pod that has gone has nothing to compare.
                _ = namespaces::within(&file, || {
                    read(Some(id));
                    Ok(())
                });
            }
        }
    }

    fn listen(&mut self) {
        let (mut buffer, mut lost) = (vec![0; 32 << 10], Vec::new());
        for (source, subscription) in self.sources.clone() {
            // After a loss all that waits is thrown away, or it would be taken for newer than the state that is then read.
            for count in 0..MAX_WAITING {
                if count >= DATAGRAMS_PER_TURN && !lost.contains(&source) {
                    break;
                }
                match subscription.next(&mut buffer) {
                    None => break,
                    Some(Heard::Loss) => lost.extend((!lost.contains(&source)).then_some(source)),
                    Some(Heard::Notices(..)) if lost.contains(&source) => {}
                    Some(Heard::Notices(scope, bytes)) => {
                        let author = self.authors.take(bytes);
                        let stamp = self.stamp(author.as_ref());
                        messages(bytes)
                            .flatten()
                            .for_each(|notice| self.take(source, scope, &stamp, &notice));
                    }
                }
            }
        }
        if !lost.is_empty() {
            self.authors.forget();
            if lost.contains(&Source::Nftables) {
                self.rules.note_loss();
            }
            if lost.iter().any(|source| *source != Source::Nftables) {
                self.states.note_loss();
                lost.push(Source::Routing);
            }
            self.read_all(&lost);
        }
    }

    fn take(&mut self, source: Source, scope: Scope, stamp: &Stamp, notice: &Message) {
        let scope = scope.filter(|_| scope != self.own_id);
        match (source, notice.kind) {
            (Source::Routing, libc::RTM_NEWNSID) => self.own_id = self.own_id.or_else(own_id),
            // Its id may be given to another namespace.
            (Source::Routing, libc::RTM_DELNSID) if scope.is_none() => {
                if let Some(id) = Attributes::after(notice.body, 4).native(NETNSA_NSID) {
                    self.states.forget(Some(id as i32));
                    self.rules.forget(Some(id as i32));
                }
            }
            (Source::Routing, _) => _ = self.states.take(scope, stamp, notice),
            (Source::Nftables, COMMIT) => {
                if stamp
                    .actor
                    .as_ref()
                    .is_some_and(|actor| [&actor.process, &actor.parent].contains(&&from_c(&PROXY)))
                {
                    self.rules.note_commit_of_kube_proxy();
                }
            }
            (Source::Nftables, _) => self.rules.take(scope, stamp, notice),
            (Source::Ipsec, _) => self.states.take_ipsec(scope, stamp, notice),
        }
    }

    fn stamp(&mut self, author: Option<&Author>) -> Stamp {
        let age = author.map(|author| kernel::now().since(Time(author.nanoseconds))).unwrap_or_default();
        let actor = author.filter(|author| author.process_id != 0).map(|author| Actor {
            process: from_c(&author.process),
            pid: author.process_id,
            parent: from_c(&author.parent),
            owner: self.owner(author),
        });
        Stamp { time: SystemTime::now() - age, after: None, actor }
    }

    fn owner(&mut self, author: &Author) -> Option<String> {
        let cgroups = [from_c(&author.cgroup), from_c(&author.outer_cgroup)];
        let Some(uid) = pods::uid_in_cgroup(&cgroups[0]) else {
            return cgroups.into_iter().find(|name| name.ends_with(".service") || name.ends_with(".scope"));
        };
        if self.last_pod.0 != uid {
            self.last_pod = (uid.clone(), pods::name_of_uid(&self.host, &uid));
        }
        self.last_pod.1.clone()
    }
}
