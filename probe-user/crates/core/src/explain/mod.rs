//! The rules that turn a symptom into a cause, by family.
//!
//! A rule asks for what it needs with `?`: if the answer is not in yet, the engine fetches it and runs the
//! rules again. A look-up that failed stops the rule in the same way, so "unknown" never reads as "absent".
//! Rules are tried in the order in which a packet meets things, so the first fault is named.

pub mod cluster;
mod conntrack;
mod drops;
mod firewall;
mod imds;
mod inbound;
mod ipsec;
mod misrouting;
mod mtu;
mod neighbours;
mod origins;
pub mod path;
mod pods;
mod rehearsal;
mod remedy;
mod resolver;
mod routing;
mod server;
mod service;
mod silence;
mod sysctls;
#[cfg(test)]
mod tests;
mod untraced;
mod wiring;

pub use self::drops::{is_routine_drop, is_unawaited, may_be_repeated_syn};

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    exchange::Settings,
    finding::Outcome,
    lookup::{Lookup, NetworkOf, Question, Sysctl},
    network::Network,
    path::Zone,
    time::Time,
    words::say,
};

use crate::{
    facts::{Facts, Pending},
    memory::Memory,
    story::{Story, Symptom},
};

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most verdicts are the large one")]
pub enum Verdict {
    Found(Diagnosis),
    /// It only looked like a failure, or it is the consequence of one that has its own finding.
    Harmless(Outcome),
    /// Too little was seen, and a guess would be worse than nothing.
    Undecided,
}

/// The answer of one rule: its cause, or that it does not apply.
type Ruling = Result<Option<Diagnosis>, Pending>;

/// Returns with the first rule that applies.
macro_rules! first_of {
    ($($rule:expr),+ $(,)?) => {
        $(if let Some(diagnosis) = $rule? {
            return Ok(diagnosis.into());
        })+
    };
}
use first_of;

impl From<Diagnosis> for Verdict {
    fn from(diagnosis: Diagnosis) -> Self {
        Self::Found(diagnosis)
    }
}

pub struct Inquiry<'a> {
    pub story: &'a Story,
    pub settings: &'a Settings,
    pub memory: &'a Memory,
    pub facts: &'a Facts,
    /// Only answers from this time on count.
    pub since: Time,
}

impl<'a> Inquiry<'a> {
    pub fn diagnose(&self, symptom: &Symptom) -> Result<Verdict, Pending> {
        let mut diagnosis = match self.cause(symptom)? {
            Verdict::Found(diagnosis) => diagnosis,
            other => return Ok(other),
        };
        if let Some(Some(stale)) = self.unless_unknown(self.stale_rules(&diagnosis))? {
            diagnosis = stale;
        }
        if diagnosis.origin.is_none() {
            diagnosis.origin = self.unless_unknown(self.origin_of(&diagnosis))?.flatten();
        }
        Ok(diagnosis.into())
    }

    /// What can still be said when a rule was stopped by a look-up that failed for this `reason`.
    pub fn despite(&self, symptom: &Symptom, lookup: &Lookup, reason: &str) -> Verdict {
        let Symptom::Dropped(at, site) = symptom else { return Verdict::Undecided };
        self.by_reason(at, site).proof(say::unread(lookup, reason)).into()
    }

    fn cause(&self, symptom: &Symptom) -> Result<Verdict, Pending> {
        // A pod that is torn down takes its connections with it, which is nobody's fault. A container in
        // it may well have exited because of the failure, so that excuses only a drop.
        let attachments = &self.story.place.attachments;
        let excuse = match symptom {
            Symptom::HttpStatus(_) | Symptom::DnsError(_) => None,
            Symptom::Dropped(..) => attachments.first(),
            _ => attachments.last(),
        };
        if excuse.map(|attachment| self.is_unplugged(attachment)).transpose()? == Some(true) {
            return Ok(Verdict::Harmless(Outcome::Abandoned));
        }
        match symptom {
            Symptom::Dropped(sighting, site) => self.dropped(sighting, site),
            Symptom::ConnectFailed(errno) => self.connect_failed(*errno),
            Symptom::ReplyLeft(sighting) => self.reply_left(sighting),
            Symptom::WrongSource(sighting) => Ok(self.wrong_source(sighting)?.into()),
            Symptom::Untraced(reply) => self.untraced(reply),
            Symptom::Unfilled => Ok(self.unfilled()?.into()),
            Symptom::Silence if self.story.is_inbound => self.unanswered_here(),
            Symptom::Silence => self.silence(),
            Symptom::Refused => Ok(self.refused(say::reset_answered())?.into()),
            // Only the path shows whether the router was asked for the ClusterIP itself.
            Symptom::Icmp(..) if !self.story.is_traced() && self.story.target.cluster_ip => {
                Ok(Verdict::Undecided)
            }
            Symptom::Icmp(from, error) => Ok(self.icmp(*from, *error)?.into()),
            Symptom::HttpStatus(status) => Ok(self.http_status(*status)),
            Symptom::DnsError(rcode) => Ok(self.dns_error(*rcode)?.into()),
            Symptom::HungUp { .. } | Symptom::Mute | Symptom::Gap(_) | Symptom::Unacknowledged { .. } => {
                self.stuck(symptom)
            }
        }
    }

    /// `None` means that there is no such thing.
    fn ask<Q: Question>(&self, question: Q) -> Result<Option<&'a Q::Answer>, Pending> {
        self.facts.get(question, self.since)
    }

    /// For what only adds to a finding: `None` if a look-up that it needs has failed.
    fn unless_unknown<T>(&self, result: Result<T, Pending>) -> Result<Option<T>, Pending> {
        match result {
            Err(Pending(lookup)) if self.facts.failure(&lookup, self.since).is_some() => Ok(None),
            result => result.map(Some),
        }
    }

    /// Nothing may be concluded from `None`.
    fn try_ask<Q: Question>(&self, question: Q) -> Result<Option<&'a Q::Answer>, Pending> {
        Ok(self.unless_unknown(self.ask(question))?.flatten())
    }

    fn network(&self, namespace: Namespace) -> Result<Option<&'a Network>, Pending> {
        self.ask(NetworkOf { namespace })
    }

    fn sysctl(&self, namespace: Namespace, key: &str) -> Result<Option<i64>, Pending> {
        Ok(self.ask(Sysctl { namespace, key: key.to_owned() })?.copied())
    }

    fn node(&self) -> Namespace {
        self.settings.namespace
    }

    /// Whether the client's requests pass through `namespace` on their way out.
    fn is_on_the_way(&self, namespace: Namespace) -> bool {
        namespace == self.node() || self.story.place.attachment_of(namespace).is_some()
    }

    fn zone(&self, namespace: Namespace) -> Zone {
        path::zone(&self.story.place, namespace, self.node())
    }

    /// The client's address as the node sees it.
    fn client_address(&self) -> std::net::IpAddr {
        self.story.source_on_entering(self.node())
    }

    /// Whether the client's packets go straight to a device of the node, past its routes and rules.
    fn skips_the_node(&self) -> bool {
        self.story.place.attachments.last().is_some_and(|attachment| attachment.shared)
    }
}
