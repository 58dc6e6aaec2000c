//! Faults of conntrack and NAT.

use probe_model::{
    diagnosis::Diagnosis,
    event::{Entry, Namespace, Packet, Protocol, Tracking},
    lookup::{ConntrackCounters, CountersOf, HolderOf, RulesFor},
    step::{Change, Step},
    trail::Bypass,
    words::{Sentence, fault, say},
};
use probe_netfilter::chains::{Act, Hook};

use super::{Diagnoser, MaybeDiagnosis, first_of, remedy::NewRule};
use crate::{facts::Pending, history::Sighting, trail::verdict};

impl Diagnoser<'_> {
    /// Conntrack's counters, with the events counted from just before the flow began where that is known.
    fn conntrack_since_start(&self, namespace: Namespace) -> Result<Option<ConntrackCounters>, Pending> {
        let now = self.ask(CountersOf { namespace })?.and_then(|counters| counters.conntrack);
        let before = self.memory.counters_before(self.history.started).filter(|_| namespace == self.node());
        let before = before.and_then(|counters| counters.conntrack).unwrap_or_default();
        Ok(now.map(|now| ConntrackCounters {
            invalid: now.invalid.saturating_sub(before.invalid),
            drop: now.drop.saturating_sub(before.drop),
            insert_failed: now.insert_failed.saturating_sub(before.insert_failed),
            ..now
        }))
    }

    pub(super) fn table_full(&self, at: &Sighting) -> MaybeDiagnosis {
        const KEY: &str = "net/netfilter/nf_conntrack_max";
        let Some(counters) = self.conntrack_since_start(at.namespace)? else { return Ok(None) };
        let ConntrackCounters { entries, limit, drop, insert_failed, .. } = counters;
        let is_full =
            at.packet.tracking == Tracking::Absent && limit > 0 && (entries >= limit || drop > insert_failed);
        if !is_full {
            return Ok(None);
        }
        let diagnosis = Diagnosis::observed(fault::ConntrackFull { entries, limit })
            .proof(say::table_full(entries, limit, drop));
        self.needing_sysctl(diagnosis, self.node(), KEY, (limit as i64).saturating_mul(2).max(262_144))
            .map(Some)
    }

    pub(super) fn insert_failed(&self, at: &Sighting) -> MaybeDiagnosis {
        let Some(entry) =
            at.packet.tracking.entry().filter(|entry| !at.packet.reply && !entry.has(Entry::SEEN_REPLY))
        else {
            return Ok(None);
        };
        let Some(rise) = self
            .conntrack_since_start(at.namespace)?
            .map(|counters| counters.insert_failed)
            .filter(|rise| *rise > 0)
        else {
            return Ok(None);
        };
        let holder =
            self.ask(HolderOf { namespace: at.namespace, protocol: at.packet.protocol, tuple: entry.reply })?;
        let clash = holder.map(|holder| say::reply_tuple_taken(entry, holder));
        let (source, server) = (entry.original.source.ip(), entry.reply.source.ip());
        let widen = entry.snat().map(|to| {
            let rule = NewRule {
                iptables: format!("-s {source} -d {server} -j SNAT --to-source {} --random-fully", to.ip()),
                nft: format!(
                    "{0} saddr {source} {0} daddr {server} snat to {1} fully-random",
                    self.family(),
                    to.ip()
                ),
            };
            self.add_first(at.namespace, "nat", Hook::Postrouting, &rule, Change::Limit)
        });
        Ok(Some(
            Diagnosis::observed(fault::ConntrackInsertFailed::new())
                .proofs(clash)
                .proof(say::insert_failed_rose(rise))
                .steps(widen.transpose()?),
        ))
    }

    /// A packet without an entry in a namespace where conntrack has just called something INVALID.
    pub(super) fn invalid(&self, at: &Sighting) -> MaybeDiagnosis {
        const KEY: &str = "net/netfilter/nf_conntrack_tcp_be_liberal";
        if at.packet.tracking != Tracking::Absent {
            return Ok(None);
        }
        let Some(rise) = self
            .conntrack_since_start(at.namespace)?
            .map(|counters| counters.invalid)
            .filter(|rise| *rise > 0)
        else {
            return Ok(None);
        };
        let diagnosis =
            Diagnosis::observed(fault::ConntrackInvalid::new()).proof(say::invalid_rose(&at.packet, rise));
        let untracked = self
            .history
            .requests()
            .any(|stop| stop.namespace == at.namespace && stop.packet.tracking == Tracking::Untracked);
        let is_exempt =
            |stop: &&Sighting| stop.namespace == at.namespace && stop.packet.tracking == Tracking::Untracked;
        if let Some(reply) = self.history.replies().find(is_exempt).filter(|_| !untracked) {
            return Ok(Some(diagnosis.proof(say::reply_untracked()).proofs(self.exempting_rule(reply)?)));
        }
        if !untracked {
            // Being liberal only forgives a segment for lying outside the window.
            let may_help = at.packet.protocol == Protocol::Tcp
                && !at.packet.has(Packet::SYN)
                && self.sysctl(at.namespace, KEY)? == Some(0);
            return if may_help {
                self.needing_sysctl(diagnosis, at.namespace, KEY, 1).map(Some)
            } else {
                Ok(Some(diagnosis))
            };
        }
        // NOTRACK leaves alone what already has a template, and this goes around no rule that drops.
        let (source, target) =
            (self.history.source_on_entering(at.namespace), self.history.target.address.ip());
        let rule = NewRule {
            iptables: format!("-s {source} -d {target} -j CT"),
            nft: format!("{0} saddr {source} {0} daddr {target} ct zone set 0", self.family()),
        };
        let track = self.add_first(at.namespace, "raw", self.entrance(at.namespace), &rule, Change::Track)?;
        Ok(Some(diagnosis.proof(say::request_untracked()).step(track)))
    }

    fn exempting_rule(&self, reply: &Sighting) -> Result<Option<Sentence>, Pending> {
        let Some(network) = self.network(reply.namespace)? else { return Ok(None) };
        let is_own = network.owner_of(reply.packet.tuple.source.ip()).is_some();
        let arrived = Packet { device: reply.packet.ingress, ..reply.packet.clone() };
        let hook = if is_own { Hook::Output } else { Hook::Prerouting };
        let subject = Box::new(verdict::subject(&arrived, hook, false, network));
        let walks = self.try_ask(RulesFor { namespace: reply.namespace, subject })?;
        Ok(walks.into_iter().flatten().find_map(|walk| {
            let acted = walk.acts.iter().find(|acted| acted.act == Act::Notrack)?;
            Some(say::rule_at(&walk.base, &acted.rule))
        }))
    }

    pub(super) fn stale_entry(&self) -> MaybeDiagnosis {
        let history = self.history;
        let Some(entry) = history
            .entry_in(self.node())
            .filter(|entry| entry.has(Entry::CONFIRMED) && !entry.has(Entry::SEEN_REPLY))
        else {
            return Ok(None);
        };
        let today = self
            .todays_endpoints()?
            .filter(|today| !today.is_empty() && !today.contains(&entry.reply.source));
        let (Some(today), true) = (today, entry.original.destination == history.target.address) else {
            return Ok(None);
        };
        // A rule that only may match does not contradict an entry that it did not translate.
        if entry.dnat().is_none() && !self.always_translates(self.node())? {
            return Ok(None);
        }

        let (source, destination) = (entry.original.source, entry.original.destination);

        Ok(Some(
            Diagnosis::observed(fault::ConntrackStale::new(entry.reply.source))
                .proof(say::entry_pins(entry))
                .proof(say::todays_endpoints(&today))
                .step(
                    Step::on_node(format!(
                        "conntrack -D -p {} -s {} --sport {} -d {} --reply-src {}",
                        history.protocol.name(),
                        source.ip(),
                        source.port(),
                        destination.ip(),
                        entry.reply.source.ip()
                    ))
                    .making(self.node(), Change::ForgetEntry),
                ),
        ))
    }

    pub(super) fn bridged_past_conntrack(&self, bypass: &Bypass) -> Result<Diagnosis, Pending> {
        let load = bypass
            .setting
            .is_none()
            .then(|| Step::on_node("modprobe br_netfilter").undone_by("modprobe -r br_netfilter"));
        let diagnosis = Diagnosis::observed(fault::ReplyNotTranslated::new())
            .steps(load)
            .advise(say::show_bridge_to_conntrack(bypass));
        self.needing_sysctl(diagnosis, self.node(), bypass.key, 1)
    }

    /// Whether conntrack has called the reply INVALID, on the node or where it was dropped.
    pub(super) fn invalid_reply(&self) -> MaybeDiagnosis {
        let replies = self
            .dropped()
            .into_iter()
            .chain(self.history.replies())
            .filter(|at| at.packet.reply && at.packet.tracking == Tracking::Absent);
        replies
            .min_by_key(|at| at.namespace != self.node())
            .filter(|_| self.history.protocol == Protocol::Tcp)
            .map_or(Ok(None), |at| self.invalid(at))
    }

    /// The client got its reply from an address that it had not asked, and no decision on the way says why.
    pub(super) fn wrong_source(&self, at: &Sighting) -> Result<Diagnosis, Pending> {
        let proof = say::came_from_stranger(&at.packet, self.history.tuple.destination);
        first_of!(self.invalid_reply().map(|found| found.map(|invalid| invalid.proof(proof.clone()))));
        let diagnosis = Diagnosis::observed(fault::ReplyNotTranslated::new()).proof(proof);
        Ok(match self.history.redirect() {
            Some(_) => diagnosis,
            None => diagnosis
                .summed_up(say::answered_from_elsewhere())
                .advise(say::answer_from_the_asked_address()),
        })
    }
}
