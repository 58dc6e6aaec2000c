//! From a symptom to a diagnosis, in three steps: `trail` observes, `blame` picks the decision that turned the
//! packet from a working way, and `name` gives that decision a cause, its words and its steps.
//!
//! What names a cause asks for anything more with `?`: if the answer is not in yet, the engine fetches it and
//! starts again. A look-up that failed stops it in the same way, so "unknown" never reads as "absent".

mod blame;
mod changes;
pub mod cluster;
mod conntrack;
mod context;
mod dataplanes;
mod devices;
mod firewall;
mod imds;
mod inbound;
mod lead;
mod misrouting;
mod mtu;
mod name;
mod neighbours;
mod origins;
mod other;
pub mod path;
mod pods;
mod policies;
mod proof;
mod rehearsal;
mod remedy;
mod resolver;
mod routing;
mod server;
mod service;
mod silence;
pub mod slow;
mod sysctls;
#[cfg(test)]
mod tests;
mod today;
mod undoing;
mod untraced;

use std::{net::IpAddr, sync::Arc};

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    exchange::Settings,
    finding::Outcome,
    lookup::{Answer, Lookup, NetworkOf, Question, Sysctl},
    network::Network,
    path::Zone,
    time::Time,
    words::{Fault, say},
};

use self::blame::Blame;
use crate::{
    facts::{Facts, Pending},
    history::{History, Symptom},
    memory::Memory,
    trail::{self, Evidence, Observation},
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

/// A cause, or that it does not apply.
type MaybeDiagnosis = Result<Option<Diagnosis>, Pending>;

/// Returns with the first cause that applies.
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

struct Diagnoser<'a> {
    evidence: Evidence<'a>,
    history: &'a History,
    settings: &'a Settings,
    memory: &'a Memory,
    facts: &'a Facts,
    /// Only answers from this time on count.
    since: Time,
    trail: &'a Observation,
}

/// Gives the look-ups that failed too, with their reasons.
pub fn diagnose(
    evidence: Evidence,
    settings: &Settings,
    memory: &Memory,
) -> Result<(Verdict, Vec<(Lookup, String)>), Pending> {
    let Evidence { history, symptom, facts, since, .. } = evidence;
    let trail = &trail::observe(evidence)?;
    let diagnoser = Diagnoser { evidence, history, settings, memory, facts, since, trail };
    let mut unread = trail.unread.clone();
    let verdict = match diagnoser.conclude() {
        Ok(verdict) => verdict,
        Err(pending) => match (facts.first_failure(&pending, since), symptom) {
            (None, _) => return Err(pending),
            (Some((lookup, Answer::Unknown(reason))), _) => {
                unread.push((lookup.clone(), reason.clone()));
                diagnoser.by_reason().map_or(Verdict::Undecided, |diagnosis| {
                    diagnosis.proof(say::unread(lookup, reason)).into()
                })
            }
            _ => Verdict::Undecided,
        },
    };
    Ok((verdict, unread))
}

impl<'a> Diagnoser<'a> {
    fn conclude(&self) -> Result<Verdict, Pending> {
        if self.is_torn_down()? {
            return Ok(Verdict::Harmless(Outcome::Abandoned));
        }
        let blame = Blame::of(self.trail, self.history, self.evidence.symptom, self.memory);
        let mut diagnosis = match self.name(&blame)? {
            Verdict::Found(diagnosis) => diagnosis,
            other => return Ok(other),
        };
        if self.is_unpublished(&diagnosis)? {
            return Ok(Verdict::Harmless(Outcome::NotOffered));
        }
        // The kernel's reason is the last resort, so a recording that was cut before the node was read has no say.
        if matches!(diagnosis.fault, Fault::KernelDrop(_) | Fault::UnexplainedDrop(_)) {
            self.network(self.node())?;
        }
        // Each of these is the reason behind several causes.
        for deeper in [
            Self::stale_rules,
            Self::container_unmasqueraded,
            Self::sent_from_stray_address,
            Self::gateway_is_gone,
        ] {
            diagnosis = self.if_known(deeper(self, &diagnosis))?.unwrap_or(diagnosis);
        }
        diagnosis = self.in_dataplanes_terms(diagnosis)?;
        diagnosis.ec2 = self.lead(&diagnosis).map(Arc::new);
        if diagnosis.origin.is_none() {
            diagnosis.origin = self.unless_unknown(self.origin_of(&diagnosis))?.flatten();
        }
        Ok(self.with_change(self.with_proof(self.rehearsed(diagnosis)?, &blame)?)?.into())
    }

    /// A pod that is torn down takes its connections with it, which is nobody's fault. A container in it may well
    /// have exited because of the failure, so that excuses only a drop.
    fn is_torn_down(&self) -> Result<bool, Pending> {
        let attachments = &self.history.place().attachments;
        let veth = match self.evidence.symptom {
            Symptom::HttpStatus(_) | Symptom::DnsError(_) => None,
            Symptom::Dropped(..) => attachments.first(),
            _ => attachments.last(),
        };
        let Some(veth) = veth else { return Ok(false) };
        Ok(self.network(veth.namespace)?.is_none_or(|inside| inside.link(veth.device).is_none()))
    }

    /// `None` means that there is no such thing.
    fn ask<Q: Question>(&self, question: Q) -> Result<Option<&'a Q::Answer>, Pending> {
        self.facts.get(question, self.since)
    }

    /// For what only adds to a finding: `None` if a look-up that it needs has failed.
    fn unless_unknown<T>(&self, result: Result<T, Pending>) -> Result<Option<T>, Pending> {
        match result {
            Err(pending) if self.facts.first_failure(&pending, self.since).is_some() => Ok(None),
            result => result.map(Some),
        }
    }

    /// For a cause that only sharpens another: it does not apply if a look-up that it needs has failed.
    fn if_known(&self, diagnosis: MaybeDiagnosis) -> MaybeDiagnosis {
        Ok(self.unless_unknown(diagnosis)?.flatten())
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

    /// Whether the packets of the flow's local end pass through `namespace` on their way out.
    fn is_on_the_way(&self, namespace: Namespace) -> bool {
        namespace == self.node() || self.history.place().attachment_of(namespace).is_some()
    }

    fn zone(&self, namespace: Namespace) -> Zone {
        let known = self.trail.decisions.iter().rfind(|decision| decision.namespace == namespace);
        known.map_or_else(|| self.history.zone(namespace, self.node()), |decision| decision.zone)
    }

    /// The client's address as the node sees it.
    fn client_address(&self) -> IpAddr {
        self.history.source_on_entering(self.node())
    }

    /// Whether the client's packets go straight to a device of the node, past its routes and rules.
    fn skips_the_node(&self) -> bool {
        self.history.place().attachments.last().is_some_and(|attachment| attachment.shared)
    }
}
