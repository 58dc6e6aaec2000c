//! Puts the trail into a diagnosis: its culprit, the decisions that prove it, and its server.

use std::sync::Arc;

use probe_model::{
    diagnosis::{Confidence, Diagnosis},
    finding::Server,
    lookup::{PodsAt, ProcessWith, SocketsOn},
    trail::{Decided, Decision, Leg, RuleEffect, Trail},
    words::{Fault, Sentence, say},
};

use super::{Diagnoser, blame::Blame};
use crate::{facts::Pending, history::Symptom, trail::End};

/// The rest of the proof's lines are the cause's own.
const MAX_CONTEXT: usize = 4;

impl Diagnoser<'_> {
    pub(super) fn with_proof(&self, mut diagnosis: Diagnosis, blame: &Blame) -> Result<Diagnosis, Pending> {
        let mut decisions = self.trail.decisions.clone();
        // An answer that says no, or a hole in a stream, is not about any decision on the way.
        let is_about_the_way =
            !matches!(
                self.evidence.symptom,
                Symptom::HttpStatus(_)
                    | Symptom::DnsError(_)
                    | Symptom::HungUp { .. }
                    | Symptom::Mute
                    | Symptom::WindowClosed(_)
                    | Symptom::Gap(_)
                    | Symptom::Unfilled
                    | Symptom::Reset { .. }
                    | Symptom::Fragmentary
                    | Symptom::Undelivered
            ) && !matches!(diagnosis.fault, Fault::AnswerLate(_) | Fault::ConnectionStalled(_))
                && (self.history.is_traced() || matches!(self.trail.end, End::Stopped(_)));
        let is_held = self.decision(blame.turn).is_some_and(|turn| matches!(turn.what, Decided::Queue(_)))
            && blame.turn == blame.death;
        if self.trail.end == End::Vanished || is_held {
            decisions.truncate(blame.death.map_or(decisions.len(), |death| death + 1));
        }
        let culprit = self.culprit(&diagnosis, blame).filter(|_| is_about_the_way);
        // What the model made of a request that was lost in a dataplane is no evidence.
        let entry = culprit.filter(|_| self.is_lost_in_dataplane(&diagnosis, blame));
        let own_blame = entry.map(|entry| Blame {
            death: None,
            turn: None,
            context: blame.context.iter().copied().filter(|index| *index < entry).collect(),
        });
        let blame = own_blame.as_ref().unwrap_or(blame);
        if let Some(entry) = entry {
            decisions = self.trail.decisions[..=entry].to_vec();
        }
        let context = blame
            .context
            .iter()
            .rev()
            .take(MAX_CONTEXT)
            .copied()
            .chain(blame.death)
            .filter(|_| is_about_the_way);
        let mut quoted: Vec<usize> = context.chain(culprit).collect();
        quoted.sort_unstable();
        for decision in &mut decisions {
            // The cause has said which rule it was, or that it was none.
            if let Decided::Verdict(verdict) = &mut decision.what
                && matches!(diagnosis.fault, Fault::ConntrackFull(_) | Fault::ConntrackInsertFailed(_))
            {
                verdict.suspects.clear();
            }
        }
        let is_said = |decision: &&Decision| !matches!(&decision.what, Decided::Verdict(verdict) if verdict.suspects.len() != 1);
        let quotes = quoted.iter().map(|index| &decisions[*index]).filter(is_said).map(say::decision);
        let fate = self
            .dropped()
            .and_then(|at| Some(say::dropped(&at.packet, at.packet.drop_site()?, self.zone(at.namespace))));
        let unread = self.trail.unread.first().map(|(lookup, reason)| say::unread(lookup, reason));
        let (own, server) = (std::mem::take(&mut diagnosis.evidence), self.server()?);
        let lines: Vec<Sentence> =
            quotes.chain(own).chain(fate.filter(|_| is_about_the_way)).chain(unread).collect();
        let is_doubtful = self
            .decision(blame.turn)
            .is_some_and(|turn| matches!(&turn.what, Decided::Rule(rule) if !rule.is_certain));
        let is_presumed = |decision: &Decision| matches!(&decision.what, Decided::Redirected(redirected) if !redirected.is_seen && decision.leg == Leg::Request);
        if is_doubtful
            || decisions.iter().any(is_presumed)
            || (is_about_the_way && matches!(self.evidence.symptom, Symptom::Untraced(_)))
        {
            diagnosis.confidence = Confidence::Inferred;
        }
        let pod = server.as_ref().and_then(|server| server.pod.as_deref());
        let diagnosis = diagnosis.proofs(lines.into_iter().map(|line| line.naming_server(pod)));
        Ok(Diagnosis { trail: Arc::new(Trail { decisions, culprit }), server, ..diagnosis })
    }

    fn is_lost_in_dataplane(&self, diagnosis: &Diagnosis, blame: &Blame) -> bool {
        matches!(diagnosis.fault, Fault::PathBroken(_))
            && blame.turn.is_none()
            && !matches!(self.trail.end, End::Stopped(_))
            && matches!(self.evidence.symptom, Symptom::Silence)
    }

    /// Some causes are about one kind of decision, wherever the packet went on to die.
    fn culprit(&self, diagnosis: &Diagnosis, blame: &Blame) -> Option<usize> {
        let last = |is_it: fn(&Decided) -> bool| {
            let until = blame.death.map_or(self.trail.decisions.len(), |death| death + 1);
            self.trail.decisions[..until].iter().rposition(|decision| is_it(&decision.what))
        };
        match &diagnosis.fault {
            _ if self.is_lost_in_dataplane(diagnosis, blame) => self.dataplanes_entry(),
            Fault::Misrouted(fault) if fault.local_on.is_none() => {
                last(|what| matches!(what, Decided::Route(routing) if !routing.is_local()))
            }
            Fault::ConntrackStale(_) => last(|what| matches!(what, Decided::Conntrack(_))),
            Fault::ServiceRulesStale(_) | Fault::SidecarBlocked(_) => last(|what| match what {
                Decided::Rule(rule) => matches!(rule.effect, RuleEffect::Dnat { .. }),
                other => other.new_destination().is_some(),
            }),
            // Nothing on this node is to blame.
            Fault::NoReply(_) | Fault::EndpointDead(_) | Fault::AllowanceExceeded(_) => None,
            _ => blame.culprit(),
        }
    }

    fn server(&self) -> Result<Option<Server>, Pending> {
        let history = self.history;
        let reached = self.last(|decision| match &decision.what {
            Decided::Listener(listener) if decision.leg == Leg::Request => {
                Some((decision.namespace, listener.tuple.destination))
            }
            _ => None,
        });
        let address = reached.map(|(_, address)| address).or(self.heading()).unwrap_or(history.endpoint());
        let is_known = history.target.is_inbound()
            || history.target.served.contains(&address)
            || self.trail.pods.iter().any(|pod| pod.addresses.contains(&address.ip()));
        let pod = if is_known {
            self.try_ask(PodsAt { address: address.ip() })?.and_then(|pods| pods.first())
        } else {
            None
        };
        let is_passed_on = history.place().is_node() && address != history.target.address;
        let far_clients = (history.has_far_client() && !is_passed_on).then(|| history.place().namespace);
        let Some(namespace) =
            reached.map(|(namespace, _)| namespace).or(pod.map(|pod| pod.namespace)).or(far_clients)
        else {
            return Ok(None);
        };
        let sockets =
            self.try_ask(SocketsOn { namespace, protocol: history.protocol, port: address.port() })?;
        let socket = sockets.and_then(|sockets| sockets.iter().min_by_key(|socket| !socket.covers(address)));
        let process = socket
            .map(|socket| self.try_ask(ProcessWith { namespace, inode: socket.inode }))
            .transpose()?
            .flatten();
        let mut places = [history.place().as_ref()].into_iter().chain(pod).chain(&self.trail.pods);
        let pod = places.find(|place| place.namespace == namespace).and_then(|place| place.pod.clone());
        Ok(Some(Server { ip: address.ip(), port: address.port(), pod, process: process.cloned(), namespace }))
    }
}
