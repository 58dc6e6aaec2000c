//! Puts a dropped request to the cluster's NetworkPolicies, whichever dataplane dropped it.

use std::net::SocketAddr;

use probe_model::{
    dataplane::Dataplane,
    diagnosis::{Attribution, Diagnosis, Enforcement},
    event::Packet,
    lookup::{Answer, PodsAt, PoliciesFor, PolicyEnd},
    network::Direction,
    step::Step,
    target::BuiltIn,
    text::shell_word,
    words::{Origin, fault, say},
};
use probe_policy::{Judgement, Side};

use super::Diagnoser;
use crate::facts::Pending;

/// What the dataplane itself says of its drop.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Word {
    None,
    /// No policy allows it.
    Policy,
    /// A NetworkPolicy cannot say that, so another kind did.
    ExplicitDeny,
}

pub struct PolicyClaim<'a> {
    /// Whose policy it would be, where that is known.
    pub side: Option<Direction>,
    pub word: Word,
    /// The policies that the dataplane put it to, where it names them.
    pub consulted: &'a [String],
}

fn side_of(judgement: &Judgement, direction: Direction) -> &Side {
    if direction == Direction::Egress { &judgement.egress } else { &judgement.ingress }
}

impl Diagnoser<'_> {
    /// `None` if no NetworkPolicy on this node could apply, or the endpoint is not known.
    fn policy_question(&self, dropped: &Packet) -> Result<Option<PoliciesFor>, Pending> {
        let (history, target) = (self.history, &self.history.target);
        let mut to = dropped.tuple.destination;
        if to == target.address && !history.has_far_client() {
            let today = self.unless_unknown(self.todays_endpoints())?.flatten().unwrap_or_default();
            match today.iter().chain(&target.endpoints).next() {
                Some(endpoint) => to = *endpoint,
                None if target.cluster_ip => return Ok(None),
                None => {}
            }
        }
        let server = self.try_ask(PodsAt { address: to.ip() })?.and_then(|pods| pods.first());
        let is_local_pod = !history.has_far_client();
        let from = match is_local_pod {
            true => PolicyEnd { address: self.client_address(), is_local_pod, name: history.pod.clone() },
            false => PolicyEnd { address: dropped.tuple.source.ip(), is_local_pod, name: None },
        };
        let end = PolicyEnd {
            address: to.ip(),
            is_local_pod: server.is_some(),
            name: server.and_then(|pod| pod.pod.clone()),
        };
        // Policies never keep a node from its own pods.
        let applies = !(is_local_pod && history.place().is_node()) && (is_local_pod || end.is_local_pod);
        Ok(applies.then_some(PoliciesFor { from, to: end, protocol: history.protocol, port: to.port() }))
    }

    /// Policies are stateful, so they say nothing of a reply.
    pub(super) fn with_policies(
        &self,
        diagnosis: Diagnosis,
        claim: PolicyClaim,
    ) -> Result<Diagnosis, Pending> {
        let dropped =
            self.dropped().map(|at| &at.packet).filter(|packet| !packet.reply && packet.wrapper.is_none());
        let Some(question) = dropped.map(|packet| self.policy_question(packet)).transpose()?.flatten() else {
            return Ok(diagnosis);
        };
        let Some(judgement) = self.try_ask(question.clone())? else {
            let lookup = question.into();
            let Some(Answer::Unknown(reason)) = self.facts.failure(&lookup, self.since) else {
                return Ok(diagnosis);
            };
            return Ok(diagnosis.proof(say::unread(&lookup, reason)));
        };
        // Each pod's policies are enforced on its own node.
        let local = [(Direction::Egress, &question.from), (Direction::Ingress, &question.to)];
        let local: Vec<Direction> =
            local.into_iter().filter(|(_, end)| end.is_local_pod).map(|(side, _)| side).collect();
        let (own, others): (Vec<Direction>, Vec<Direction>) =
            local.iter().partition(|side| claim.side.is_none_or(|known| known == **side));
        let denies = |side: &&Direction| !side_of(judgement, **side).allows();
        let later = others.iter().filter(denies).flat_map(|side| say::policies_say(judgement, *side));
        let diagnosis = match own.iter().find(denies) {
            Some(side) if claim.word != Word::ExplicitDeny => {
                self.denied(diagnosis, judgement, *side, &question)
            }
            _ => {
                let said = own.iter().flat_map(|side| say::policies_say(judgement, *side));
                self.not_denied(diagnosis.proofs(said), judgement, &own, &claim)
            }
        };
        Ok(diagnosis.proofs(later))
    }

    fn denied(
        &self,
        mut diagnosis: Diagnosis,
        judgement: &Judgement,
        side: Direction,
        question: &PoliciesFor,
    ) -> Diagnosis {
        let (target, endpoint) =
            (self.history.target.address, SocketAddr::new(question.to.address, question.port));
        let (names, lines) = (&side_of(judgement, side).isolated_by, say::policies_say(judgement, side));
        let namespace = names.first().and_then(|name| name.split('/').next()).unwrap_or_default();
        let show = Step::on_workstation(format!(
            "kubectl get networkpolicy --namespace={} -o yaml",
            shell_word(namespace)
        ));
        let origin =
            diagnosis.origin.take().unwrap_or_else(|| self.claim(Origin::NetworkPolicy, lines[0].clone()));
        diagnosis.origin = Some(Attribution { steps: vec![show], ..origin });
        diagnosis.enforcement = Enforcement {
            direction: Some(side),
            network_policy: Some(names.join(", ")),
            ..diagnosis.enforcement
        };
        let is_translated = side == Direction::Egress && endpoint != target;
        diagnosis
            .summed_up(say::policy_denies(side))
            .proofs(lines)
            .proofs(is_translated.then(|| say::judged_after_translation(target, endpoint)))
            .advise(say::admit(judgement, side))
            .deliberate()
    }

    /// The NetworkPolicies of `sides` are not why it was dropped.
    fn not_denied(
        &self,
        diagnosis: Diagnosis,
        judgement: &Judgement,
        sides: &[Direction],
        claim: &PolicyClaim,
    ) -> Diagnosis {
        let dataplane = diagnosis.enforcement.dataplane;
        let isolated: Vec<&Side> = sides
            .iter()
            .map(|side| side_of(judgement, *side))
            .filter(|side| !side.isolated_by.is_empty())
            .collect();
        let is_theirs = |name: &String| isolated.iter().any(|side| side.isolated_by.contains(name));
        let is_by_another =
            isolated.is_empty() || claim.word == Word::ExplicitDeny || !claim.consulted.iter().all(is_theirs);
        let is_cilium = dataplane == Some(Dataplane::Cilium);
        match claim.word {
            Word::None if isolated.is_empty() => match dataplane {
                Some(known) if known.profile().enforces_in_place => self.by_another_policy(diagnosis),
                Some(_) => diagnosis.advise(say::ask_the_dataplane(dataplane)),
                None => diagnosis,
            },
            Word::None => diagnosis.advise(say::may_be_out_of_sync()),
            _ if is_by_another => self.by_another_policy(diagnosis),
            _ if is_cilium && isolated.iter().any(|side| side.is_pod_by_block) => {
                diagnosis.proof(say::only_a_block_allows()).advise(say::select_the_pod())
            }
            _ => {
                let allowed_by =
                    Vec::from_iter(isolated.iter().flat_map(|side| side.allowed_by.clone())).join(", ");
                let is_api = self.history.target.name == BuiltIn::API.name;
                Diagnosis {
                    enforcement: Enforcement { network_policy: None, ..diagnosis.enforcement },
                    ..Diagnosis::inferred(fault::PolicyOutOfSync::new(allowed_by))
                }
                .proofs(diagnosis.evidence)
                .advise((is_cilium && is_api).then(say::api_server_is_no_block))
                .steps(diagnosis.steps)
            }
        }
    }

    pub(super) fn by_another_policy(&self, diagnosis: Diagnosis) -> Diagnosis {
        let dataplane = diagnosis.enforcement.dataplane;
        let kinds = dataplane.and_then(|known| known.profile().own_policies);
        let list = kinds.map(|kinds| Step::on_workstation(format!("kubectl get {kinds} -A")));
        let list = list.filter(|step| !diagnosis.steps.contains(step));
        Diagnosis { origin: None, ..diagnosis }.advise(say::see_own_policies(dataplane)).steps(list)
    }
}
