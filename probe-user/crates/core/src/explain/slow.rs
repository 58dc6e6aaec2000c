//! Names what each stage of a slow request waited for, and advises on the largest.

use std::sync::Arc;

use probe_model::{
    diagnosis::{Confidence, Diagnosis},
    event::{Namespace, Protocol},
    finding::Server,
    lookup::{NetworkOf, QdiscsOf, Question, SearchListOf},
    step::Step,
    text::shell_word,
    time::Time,
    timing::{Budget, Served, Stage, Timed},
    words::{Fault, Sentence, fault, say},
};

use crate::facts::{Facts, Pending};

/// A slow request, and what is known of its node.
pub struct SlowRequest<'a> {
    pub timed: &'a Timed,
    pub client: Namespace,
    pub node: Namespace,
    /// Of a drop that it got past.
    pub loss: Option<&'a Diagnosis>,
    pub facts: &'a Facts,
    /// Only answers from this time on count.
    pub since: Time,
}

fn fault_of(budget: &Budget) -> fault::Slow {
    let total_ms = budget.total().as_micros() as f64 / 1000.0;
    fault::Slow { stage: budget.largest(), budget: budget.shares(), total_ms, slow_requests: 1, requests: 1 }
}

impl<'a> SlowRequest<'a> {
    /// Each of these only adds a detail, so one that failed is left out.
    fn ask<Q: Question>(&self, question: Q) -> Result<Option<&'a Q::Answer>, Pending> {
        match self.facts.get(question, self.since) {
            Err(pending) if self.facts.first_failure(&pending, self.since).is_some() => Ok(None),
            answer => answer,
        }
    }

    pub fn diagnose(&self) -> Result<Diagnosis, Pending> {
        let (timed, budget) = (self.timed, &self.timed.budget);
        let mut diagnosis = Diagnosis::observed(fault_of(budget))
            .summed_up(say::was_slow(budget))
            .proofs(timed.is_handshake.then(say::only_the_handshake));
        let mut stages = Stage::ALL.into_iter().filter(|stage| budget.matters(*stage)).collect::<Vec<_>>();
        stages.sort_by_key(|stage| budget[*stage]);
        // The largest comes last, and so its advice stands.
        for stage in stages {
            diagnosis = match stage {
                Stage::Lookups => self.lookups(diagnosis)?,
                Stage::Resend => self.resend(diagnosis),
                Stage::Queue => self.queue(diagnosis)?,
                Stage::Network => self.network(diagnosis),
                _ => self.server(diagnosis, stage),
            };
        }
        if timed.queries > 0 && timed.connect.protocol == Protocol::Tcp && budget.matters(Stage::Lookups) {
            diagnosis = diagnosis.proof(say::joined_to_its_lookup()).only_inferred();
        }
        Ok(Diagnosis {
            timed: Some(Arc::new(timed.clone())),
            server: timed.served.as_ref().map(server),
            ..diagnosis
        })
    }

    fn lookups(&self, diagnosis: Diagnosis) -> Result<Diagnosis, Pending> {
        let diagnosis =
            diagnosis.proof(say::went_through_search_list(self.timed)).advise(say::shorten_the_search());
        Ok(match self.ask(SearchListOf { namespace: self.client })? {
            Some((ndots, domains)) => diagnosis.proof(say::search_list(*ndots, *domains)),
            None => diagnosis.proof(say::search_list_unread()).only_inferred(),
        })
    }

    fn resend(&self, diagnosis: Diagnosis) -> Diagnosis {
        let diagnosis = diagnosis.proof(say::waited_to_resend(&self.timed.budget));
        let Some(loss) = self.loss else {
            return diagnosis.proof(say::loss_unseen()).advise(say::find_the_loss()).only_inferred();
        };
        // A step that was rehearsed on one packet says nothing of a rule that takes only some.
        let looks = loss.steps.iter().filter(|step| step.undo.is_none() && step.changes.is_empty()).cloned();
        let diagnosis =
            diagnosis.proofs(loss.evidence.clone()).advise(say::stop_the_loss(&loss.fix())).steps(looks);
        let confidence =
            if loss.confidence == Confidence::Inferred { loss.confidence } else { diagnosis.confidence };
        Diagnosis { confidence, trail: loss.trail.clone(), origin: loss.origin.clone(), ..diagnosis }
    }

    fn queue(&self, diagnosis: Diagnosis) -> Result<Diagnosis, Pending> {
        let (mut link, mut qdisc) = (None, None);
        if let Some((namespace, device)) = self.timed.queue {
            link = self.ask(NetworkOf { namespace })?.and_then(|network| network.link(device));
            let all = self.ask(QdiscsOf { namespace, device })?.map_or(&[][..], Vec::as_slice);
            qdisc = all.iter().find(|qdisc| qdisc.kind != "mq");
        }
        let on_node = link.filter(|_| self.timed.queue.is_some_and(|(namespace, _)| namespace == self.node));
        let advice = match on_node.filter(|_| qdisc.is_some_and(|qdisc| qdisc.kind == "tbf")) {
            Some(link) if link.kind == "ifb" && link.name.starts_with("bwp") => {
                say::raise_pods_bandwidth("egress")
            }
            Some(link) if link.name.starts_with("veth") && link.is_pair() => {
                say::raise_pods_bandwidth("ingress")
            }
            _ => say::look_at_the_qdisc(),
        };
        let show =
            on_node.map(|link| Step::on_node(format!("tc -s qdisc show dev {}", shell_word(&link.name))));
        Ok(diagnosis.proof(say::sat_in_qdisc(&self.timed.budget, qdisc, link)).advise(advice).steps(show))
    }

    fn network(&self, diagnosis: Diagnosis) -> Diagnosis {
        match self.timed.connect.protocol {
            Protocol::Tcp => diagnosis.proof(say::on_its_way(self.timed)).advise(say::look_at_the_path()),
            Protocol::Udp => diagnosis
                .proof(say::resolver_beyond_took(&self.timed.budget))
                .advise(say::look_at_the_resolver()),
        }
    }

    fn server(&self, diagnosis: Diagnosis, stage: Stage) -> Diagnosis {
        let budget = &self.timed.budget;
        match &self.timed.served {
            Some(served) => with_server(diagnosis, budget, served, stage),
            None if self.timed.connect.protocol == Protocol::Udp => {
                diagnosis.proof(say::resolver_here_took(budget)).advise(say::look_at_the_resolver())
            }
            None => diagnosis.proofs(clients_view(budget)).advise(say::trace_the_servers_node()),
        }
    }
}

fn server(Served { address, pod, process, namespace, .. }: &Served) -> Server {
    Server {
        ip: address.ip(),
        port: address.port(),
        pod: pod.clone(),
        process: process.clone(),
        namespace: *namespace,
    }
}

fn clients_view(budget: &Budget) -> Vec<Sentence> {
    let lines = [
        (Stage::Unread, say::window_was_closed(budget)),
        (Stage::Server, say::acknowledged_and_silent(budget)),
    ];
    lines.into_iter().filter(|(stage, _)| budget.matters(*stage)).map(|(_, line)| line).collect()
}

fn with_server(diagnosis: Diagnosis, budget: &Budget, served: &Served, stage: Stage) -> Diagnosis {
    let was_throttled = served.throttled_micros > 0;
    let advice = match stage {
        _ if u128::from(served.throttled_micros) * 4 >= budget.total().as_micros() => say::raise_cpu_limit(),
        Stage::Accept => say::accept_sooner(),
        Stage::Unread => say::read_sooner(),
        _ => say::profile_the_server(),
    };
    diagnosis
        .proofs(say::servers_part(budget, served))
        .proofs(was_throttled.then(|| say::was_throttled(served)))
        .advise(advice)
}

/// Gives the stages of a server on another node their share of what its client only saw as a wait.
pub fn with_far_server(diagnosis: &Diagnosis, served: &Served, node: &str) -> Option<Diagnosis> {
    let (Fault::Slow(slow), Some(timed)) = (&diagnosis.fault, &diagnosis.timed) else { return None };
    let (mut budget, mut diagnosis) = (timed.budget, diagnosis.clone());
    let outdated = clients_view(&budget);
    diagnosis.evidence.retain(|line| !outdated.contains(line));
    budget.shift(Stage::Unread, Stage::Server, u32::MAX);
    for stage in [Stage::Accept, Stage::Unread] {
        let before_its_last_read = budget[Stage::Server].saturating_sub(served.budget[Stage::Server]);
        budget.shift(Stage::Server, stage, served.budget[stage].min(before_its_last_read));
    }
    let (largest, advice) = (budget.largest(), diagnosis.advice.clone());
    let fault =
        fault::Slow { slow_requests: slow.slow_requests, requests: slow.requests, ..fault_of(&budget) };
    let mut diagnosis =
        with_server(diagnosis.of(fault), &budget, served, largest).proof(say::told_by_far_node(node));
    if !matches!(largest, Stage::Accept | Stage::Unread | Stage::Server) {
        diagnosis.advice = advice;
    }
    Some(Diagnosis { server: Some(server(served)), ..diagnosis.summed_up(say::was_slow(&budget)) })
}
