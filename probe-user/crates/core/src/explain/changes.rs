//! Finds the change that made the culprit, and who made it.
//!
//! Being the latest is never enough. A change counts if it made the very thing that is blamed, or if the packet gets
//! through once it is undone.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::SystemTime};

use humantime::format_rfc3339_seconds;
use probe_model::{
    diagnosis::{Attribution, Confidence, Diagnosis},
    event::Namespace,
    exchange::Mode,
    journal::{
        ANNOUNCED_SYSCTLS, Aspect, Changed, Entry, Extract, POLLED_SYSCTLS, Scope, Stamp, State, is_among,
        sysctl_key,
    },
    lookup::{ChangesTo, RuleChangeFor},
    network::{Network, TcFilter},
    trail::{Decided, Decision, DeviceState, Refusal, Switching},
    words::{Fault, Origin, Sentence, say},
};
use probe_netfilter::{
    chains::{Backend, BaseChain, Hook, RuleRef},
    edits::Fate,
    kube_proxy,
};

use super::{
    Diagnoser,
    undoing::{Candidate, first_of_one_program},
};
use crate::facts::Pending;

/// The programs behind the origins that are otherwise inferred from files alone.
const PROGRAMS: [(Origin, &[&str]); 3] = [
    (Origin::UdevMacPolicy, &["systemd-udevd", "(udev-worker)"]),
    (Origin::NetworkdForeignRules, &["systemd-network"]),
    (Origin::CloudIfupdown, &["cloud-ifupdown", "ifup", "ifdown", "dhclient"]),
];
/// And those behind the origins that hold whoever made the change.
const OWNERS: [(Origin, &[&str]); 5] = [
    (Origin::Firewalld, &["firewalld"]),
    (Origin::Ufw, &["ufw"]),
    (Origin::DockerForwardPolicy, &["dockerd"]),
    (Origin::NmCloudSetup, &["nm-cloud-setup", "NetworkManager"]),
    (Origin::SysctlOverride, &["systemd-sysctl"]),
];

enum Finding {
    Change(Stamp, Sentence),
    /// The journal would have it, from this time on; with whether it has a gap before.
    Nothing(SystemTime, bool),
    Unknown,
}

/// A recording may hold any number, and RFC 3339 ends at the year 9999.
fn date(time: SystemTime) -> impl std::fmt::Display {
    format_rfc3339_seconds(time.min(SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(1 << 37)))
}

/// Whether `entry` made the very thing that `culprit` quotes.
fn made(entry: &Entry, culprit: &Decision, network: &Network) -> bool {
    let is_on = |device: &u32, name: &str| network.name_of(*device) == name;
    match (&entry.new, &culprit.what) {
        (Some(State::Ipsec(new)), Decided::Ipsec(policy)) => new.to_string() == policy.to_string(),
        (Some(State::Qdisc(device, new)), Decided::Queue(queue)) => {
            is_on(device, &queue.device) && queue.qdiscs.iter().any(|qdisc| qdisc.kind == new.kind)
        }
        (Some(State::Filter(device, new)), Decided::Program(program)) => {
            // Which of several takes the packet is not worked out.
            let acts = |filter: &&TcFilter| filter.is_program() || filter.description.contains("action");
            is_on(device, &program.device) && program.filters.iter().filter(acts).eq([new])
        }
        // A rehearsal has neither the packet's size, nor its user or TOS.
        (Some(State::Route(route)), Decided::Device(device)) => {
            matches!(device.state, DeviceState::TooBig { mtu, by_route: true, .. } if route.options.mtu == Some(mtu))
        }
        (Some(State::PolicyRule(rule)), Decided::Route(routing)) => {
            (rule.tests_more || rule.users.is_some()) && routing.rule.as_ref() == Some(rule)
        }
        (Some(State::Link(Aspect::Up, link)), Decided::Device(device)) => {
            device.state == DeviceState::Down && !link.up && link.index == device.link.index
        }
        _ => false,
    }
}

/// Whether `entry` gave a device the setting that `culprit` fails by. A rehearsal may not show that, since the neighbours
/// remember the fault.
fn spoiled(entry: &Entry, culprit: &Decision) -> bool {
    let (Some(State::Link(aspect, old)), Some(State::Link(_, new))) = (&entry.old, &entry.new) else {
        return false;
    };
    match &culprit.what {
        Decided::Unanswered(asked) if asked.link.index == new.index => {
            matches!(asked.why, Refusal::NoArp) && new.flags.no_arp && !old.flags.no_arp
        }
        Decided::Device(device) if device.link.index == new.index => match (aspect, &device.state) {
            (Aspect::Mac, DeviceState::OtherHost(mac)) => old.mac == Some(*mac),
            (Aspect::Mtu, DeviceState::TooBig { mtu, by_route: false, .. }) => {
                new.mtu == *mtu && old.mtu > new.mtu
            }
            (Aspect::Mtu, DeviceState::Ipv6Off) => new.is_too_narrow_for_ipv6(),
            (Aspect::Master, DeviceState::InBridge(..) | DeviceState::OffBridge(_)) => true,
            _ => false,
        },
        _ => false,
    }
}

/// Whether the kernel announces changes to all that such a decision rests on.
fn is_announced(what: &Decided) -> bool {
    match what {
        Decided::Program(program) => {
            program.xdp.is_some() || program.filters.iter().all(TcFilter::is_classic)
        }
        Decided::Switched(switched) => {
            !matches!(switched.how, Switching::Forwards { .. } | Switching::Keeps | Switching::NoSuchMac)
        }
        Decided::Ipsec(policy) => !policy.is_fallback,
        Decided::Device(device) if matches!(device.state, DeviceState::NoLocalRoute(_)) => false,
        _ => matches!(
            what,
            Decided::Route(_)
                | Decided::NotForwarded { .. }
                | Decided::ReversePath(_)
                | Decided::NextHop(_)
                | Decided::Device(_)
                | Decided::Queue(_)
        ),
    }
}

impl<'a> Diagnoser<'a> {
    pub(super) fn with_change(&self, mut diagnosis: Diagnosis) -> Result<Diagnosis, Pending> {
        if self.settings.mode == Mode::Check {
            return Ok(diagnosis);
        }
        let trail = diagnosis.trail.clone();
        let culprit = trail.culprit.and_then(|index| trail.decisions.get(index));
        let by_rules = self.unless_unknown(self.rule_change(&diagnosis, culprit))?.flatten();
        let finding = match by_rules {
            Some(found @ Finding::Change(..)) => found,
            _ => match self.unless_unknown(self.state_change(&mut diagnosis, culprit))? {
                Some(found @ Finding::Change(..)) => found,
                other => by_rules.or(other).unwrap_or(Finding::Unknown),
            },
        };
        Ok(match finding {
            Finding::Change(stamp, what) => {
                let what = stamp.after.map_or(what.clone(), |after| say::change_after(&what, date(after)));
                let what =
                    what.naming_server(diagnosis.server.as_ref().and_then(|server| server.pod.as_deref()));
                let origin = self.origin_seen(&diagnosis, &stamp)?;
                Diagnosis { origin, changed: Some(Arc::new(Changed { stamp, what })), ..diagnosis }
            }
            Finding::Nothing(start, false) => diagnosis.proof(say::unchanged_since(date(start))),
            Finding::Nothing(end, true) => diagnosis.proof(say::journal_has_gap(date(end))),
            Finding::Unknown => diagnosis,
        })
    }

    /// What was seen beats what the files suggest.
    fn origin_seen(&self, diagnosis: &Diagnosis, stamp: &Stamp) -> Result<Option<Attribution>, Pending> {
        let Some(actor) = &stamp.actor else { return Ok(diagnosis.origin.clone()) };
        let is_only_from_files = |origin| PROGRAMS.iter().any(|(own, _)| *own == origin);
        let seen = PROGRAMS
            .iter()
            .chain(&OWNERS)
            .find(|(_, names)| actor.is_one_of(names))
            .map(|(origin, _)| *origin);
        let fits = |origin: &Origin| match (origin, &diagnosis.fault) {
            (Origin::UdevMacPolicy, fault) => {
                matches!(fault, Fault::VethMacStale(_) | Fault::TunnelMacStale(_))
            }
            (Origin::NetworkdForeignRules, Fault::Misrouted(fault)) => fault.missing_rule.is_some(),
            _ => false,
        };
        let observed = |claim: Attribution| Attribution { confidence: Confidence::Observed, ..claim };
        Ok(match diagnosis.origin.clone() {
            Some(mut claim) if Some(claim.origin) == seen => {
                claim.evidence.insert(0, say::seen_at_work(actor));
                Some(observed(claim))
            }
            Some(claim) if !is_only_from_files(claim.origin) => Some(claim),
            _ => seen.filter(fits).map(|origin| observed(self.claim(origin, say::seen_at_work(actor)))),
        })
    }

    /// The outer `None` for a namespace whose notices do not reach the node's.
    fn scope(&self, namespace: Namespace) -> Result<Option<Scope>, Pending> {
        if namespace == self.node() {
            return Ok(Some(None));
        }
        let veth = self
            .veths()
            .find(|veth| veth.namespace == namespace && veth.parent == self.node() && !veth.shared);
        let link =
            veth.zip(self.network(self.node())?).and_then(|(veth, node)| node.link(veth.parent_device));
        Ok(link.and_then(|link| link.peer_namespace).map(Some))
    }

    /// `None` if no ruleset is to blame.
    fn rule_change(
        &self,
        diagnosis: &Diagnosis,
        culprit: Option<&Decision>,
    ) -> Result<Option<Finding>, Pending> {
        let meets = |base: &BaseChain, rule: Option<&RuleRef>| Fate::Meets {
            table: base.table.clone(),
            chain: rule.map_or(&base.name, |rule| &rule.chain).clone(),
            rule: rule.map(|rule| rule.text.clone()),
        };
        let entrance = if self.history.is_from_outside() || !self.history.place().is_node() {
            Hook::Prerouting
        } else {
            Hook::Output
        };
        let (namespace, hook, base, rule) =
            match (culprit.map(|culprit| (culprit.namespace, &culprit.what)), &diagnosis.fault) {
                (Some((namespace, Decided::Verdict(verdict))), _) => match &verdict.suspects[..] {
                    [(base, ending)] => (namespace, base.hook, Some(base), ending.rule.as_ref()),
                    _ => return Ok(Some(Finding::Unknown)),
                },
                // The journal does not follow a table's flags.
                (Some((_, Decided::Rule(act))), _) if act.base.is_dormant => {
                    return Ok(Some(Finding::Unknown));
                }
                (Some((namespace, Decided::Rule(act))), _) => {
                    (namespace, act.base.hook, Some(&act.base), Some(&act.rule))
                }
                (_, Fault::ServiceNotTranslated(_)) => (self.node(), entrance, None, None),
                (_, Fault::SnatMissing(_)) => (self.node(), Hook::Postrouting, None, None),
                _ => return Ok(None),
            };
        let is_legacy_in_a_pod =
            namespace != self.node() && base.is_some_and(|base| base.backend == Backend::IptablesLegacy);
        let Some(scope) = self.scope(namespace)?.filter(|_| !is_legacy_in_a_pod) else {
            return Ok(Some(Finding::Unknown));
        };
        let fate = base.map_or(Fate::Untranslated, |base| meets(base, rule));
        let at_the_hook = self
            .trail
            .subjects
            .iter()
            .filter(|asked| asked.namespace == namespace && asked.subject.hook == hook);
        for asked in
            at_the_hook.filter(|asked| base.is_some() || !(asked.subject.reply || asked.subject.bridged))
        {
            let question =
                RuleChangeFor { namespace, scope, subject: asked.subject.clone(), fate: fate.clone() };
            let Some(Extract { entries, since, has_gap }) = self.ask(question)? else { continue };
            // The journal has neither kube-proxy's own changes nor those of an ipset.
            let is_unfollowed = matches!(diagnosis.fault, Fault::ServiceNotTranslated(_))
                || base.is_some_and(|base| {
                    kube_proxy::owns(&base.table, rule.map_or(&base.name, |rule| &rule.chain))
                })
                || rule.is_some_and(|rule| rule.text.contains("ipset"));
            return Ok(Some(match entries.first() {
                Some(entry) => {
                    Finding::Change(entry.stamp.clone(), say::rule_change(entry, self.zone(namespace)))
                }
                None if is_unfollowed => Finding::Unknown,
                None => Finding::Nothing(*since, *has_gap),
            }));
        }
        Ok(Some(Finding::Unknown))
    }

    /// The changes in `namespace` that bear on the trail's addresses and devices.
    fn changes_in(
        &self,
        namespace: Namespace,
        network: &Network,
    ) -> Result<Option<&'a Extract<Entry>>, Pending> {
        let (history, Some(scope)) = (self.history, self.scope(namespace)?) else { return Ok(None) };
        let ends =
            [history.tuple.source, history.tuple.destination, history.target.address, history.endpoint()];
        let mut addresses: BTreeSet<IpAddr> =
            ends.iter().map(|end| end.ip()).chain([self.client_address()]).collect();
        let ends =
            self.veths().flat_map(|veth| [(veth.namespace, veth.device), (veth.parent, veth.parent_device)]);
        let mut devices: BTreeSet<u32> =
            ends.filter(|(own, _)| *own == namespace).map(|(_, device)| device).collect();
        let named = |name: &str| network.links.iter().find(|link| link.name == name).map(|link| link.index);
        for decision in self.trail.decisions.iter().filter(|decision| decision.namespace == namespace) {
            let (address, device) = match &decision.what {
                Decided::Route(routing) => (Some(routing.destination), routing.output()),
                Decided::NextHop(hop) => (Some(hop.address), Some(hop.link.index)),
                Decided::Unanswered(asked) => (Some(asked.address), Some(asked.link.index)),
                Decided::ReversePath(path) => (Some(path.back.destination), Some(path.ingress.index)),
                Decided::Device(device) => (None, Some(device.link.index)),
                Decided::Switched(switched) => (None, switched.port.as_ref().map(|port| port.index)),
                Decided::Queue(queue) => (None, named(&queue.device)),
                Decided::Program(program) => (None, named(&program.device)),
                _ => (None, None),
            };
            addresses.extend(address);
            devices.extend(device);
        }
        let masters: Vec<u32> = devices.iter().filter_map(|device| network.link(*device)?.master).collect();
        devices.extend(masters.into_iter().chain(network.uplinks().map(|link| link.index)));
        self.ask(ChangesTo { scope, addresses: Vec::from_iter(addresses), devices: Vec::from_iter(devices) })
    }

    fn state_change(
        &self,
        diagnosis: &mut Diagnosis,
        culprit: Option<&Decision>,
    ) -> Result<Finding, Pending> {
        let key = diagnosis.sysctl.as_ref().map(|setting| sysctl_key(&setting.key).to_owned());
        if culprit.is_none() && key.is_none() {
            return Ok(Finding::Unknown);
        }
        let home = culprit.map_or(self.node(), |culprit| culprit.namespace);
        let namespaces = self.trail.decisions.iter().map(|decision| decision.namespace);
        let namespaces = BTreeSet::from_iter(
            namespaces.chain(self.veths().map(|veth| veth.namespace)).chain([self.node()]),
        );
        let (mut candidates, mut coverage) = (Vec::new(), None);
        for namespace in namespaces {
            let Some(network) = self.network(namespace)? else { continue };
            let Some(extract) = self.changes_in(namespace, network)? else { continue };
            candidates.extend(extract.entries.iter().map(|entry| Candidate { namespace, network, entry }));
            coverage = coverage.or((namespace == home).then_some(extract));
        }
        candidates.sort_by_key(|candidate| std::cmp::Reverse(candidate.entry.stamp.time));
        let is_it = |Candidate { namespace, network, entry }: &&Candidate| match (&entry.new, culprit) {
            (Some(State::Sysctl(own, _)), _) => *namespace == home && key.as_ref() == Some(own),
            // A CNI may pin a MAC just after udev has replaced it, so the order tells nothing.
            (Some(State::Link(Aspect::Mac, _)), Some(Decision { what: Decided::NextHop(hop), .. })) => {
                let pinned = hop.entry.as_ref().and_then(|entry| entry.pinned());
                matches!(&entry.old, Some(State::Link(_, old)) if pinned.is_some() && old.mac == pinned)
            }
            // Nothing passes a pod's veth while either end is down.
            (Some(State::Link(Aspect::Up, link)), _)
                if !link.up
                    && self.veths().any(|veth| {
                        [(veth.namespace, veth.device), (veth.parent, veth.parent_device)]
                            .contains(&(*namespace, link.index))
                    }) =>
            {
                true
            }
            (_, culprit) => {
                *namespace == home && culprit.is_some_and(|culprit| made(entry, culprit, network))
            }
        };
        let found = match candidates.iter().find(is_it) {
            Some(found) => Some(*found),
            None => {
                let blamed = self.to_blame(&candidates)?;
                self.put_back(&blamed, &candidates, diagnosis);
                first_of_one_program(&blamed).or_else(|| {
                    let culprit = culprit?;
                    candidates
                        .iter()
                        .find(|own| own.namespace == home && spoiled(own.entry, culprit))
                        .copied()
                })
            }
        };
        let is_followed = match &key {
            Some(key) => {
                is_among(key, &ANNOUNCED_SYSCTLS) || (home == self.node() && is_among(key, &POLLED_SYSCTLS))
            }
            None => culprit.is_some_and(|culprit| is_announced(&culprit.what)),
        };
        Ok(match (found, coverage) {
            (Some(Candidate { namespace, network, entry }), _) => {
                Finding::Change(entry.stamp.clone(), say::change(entry, network, self.zone(namespace)))
            }
            // With changes nearby that explain nothing alone, neither can be said.
            (None, Some(extract)) if is_followed && (extract.has_gap || candidates.is_empty()) => {
                Finding::Nothing(extract.since, extract.has_gap)
            }
            _ => Finding::Unknown,
        })
    }
}
