//! A drop in a netfilter hook: which rule was it, or was it conntrack's own doing?

mod opening;
mod owners;
mod policy;
mod queue;

use probe_model::{
    diagnosis::Diagnosis,
    event::{DropSite, Namespace, Tracking},
    lookup::RulesFor,
    network::Network,
    step::Step,
    trail::{Decision, Verdict},
    words::{Sentence, fault, say},
};
use probe_netfilter::chains::{Action, BaseChain, Ending, Hook, Subject, Walk, plain};

use super::{Diagnoser, MaybeDiagnosis, first_of};
use crate::{
    facts::Pending,
    history::Sighting,
    trail::{
        stage::{QUEUEING, REINJECTING},
        verdict::{Suspect, locate, suspects},
    },
};

const MAX_CANDIDATES_SHOWN: usize = 5;
impl Suspect<'_> {
    fn is_certain(&self) -> bool {
        self.walk.endings.iter().all(|ending| ending.action.discards())
    }

    fn describe(&self) -> Sentence {
        say::rule(&self.walk.base, self.ending)
    }
}

impl<'a> Diagnoser<'a> {
    /// Lists the chain in which `ending` lies.
    pub(super) fn list_chain(&self, namespace: Namespace, base: &BaseChain, ending: &Ending) -> Option<Step> {
        self.list_chain_named(namespace, base, ending.rule.as_ref().map_or(&base.name, |rule| &rule.chain))
    }

    /// `None` if the names are not safe in a command.
    pub(super) fn list_chain_named(
        &self,
        namespace: Namespace,
        base: &BaseChain,
        chain: &str,
    ) -> Option<Step> {
        // `nft` lists a chain without a name only inside the rule that jumps to it.
        let chain = if chain.starts_with("__chain") { &base.name } else { chain };
        let (table, chain) = (plain(&base.table)?, plain(chain)?);
        let command = match base.iptables_tool() {
            Some(tool) => format!("{tool} -t {table} -S {chain}"),
            None => format!("nft -a list chain {} {table} {chain}", base.family.id()),
        };
        Some(self.look(namespace, &command))
    }

    /// A rule that is sure to drop an ARP or ND message, whose drop no hook reports.
    pub(super) fn rule_in_the_way(&self, at: &Decision, verdict: &Verdict) -> Diagnosis {
        let walks: Vec<Walk> = verdict
            .suspects
            .iter()
            .map(|(base, ending)| Walk::ending_at(base.clone(), ending.clone()))
            .collect();
        let found: Vec<Suspect> =
            walks.iter().map(|walk| Suspect { walk, ending: &walk.endings[0] }).collect();
        let listing =
            verdict.suspects.first().and_then(|(base, ending)| self.list_chain(at.namespace, base, ending));
        Diagnosis::inferred(culprit(&found))
            .summed_up(say::discovery_dies(at))
            .advise(say::let_discovery_through())
            .steps(listing)
            .deliberate()
    }

    /// What else drops packets in netfilter's hooks, where no rule did so for certain.
    fn not_by_a_rule(
        &self,
        at: &Sighting,
        site: &DropSite,
        subject: &Subject,
        found: &[Suspect],
    ) -> MaybeDiagnosis {
        let by_queue = site.location_is(QUEUEING) || (site.location_is(REINJECTING) && !found.is_empty());
        if site.location_is(&["nft_do_chain"]) || subject.bridged || by_queue {
            return Ok(None);
        }
        if subject.hook.is_entrance()
            && !found.iter().any(|suspect| suspect.is_certain() && suspect.walk.base.precedes_conntrack())
        {
            first_of!(self.table_full(at));
        }
        if found.iter().any(Suspect::is_certain) {
            return Ok(None);
        }
        if matches!(subject.hook, Hook::Postrouting | Hook::Input) {
            first_of!(self.insert_failed(at));
        }
        if matches!(subject.hook, Hook::Input | Hook::Output) && !at.packet.reply {
            first_of!(self.empty_virtual_server());
        }
        Ok(None)
    }

    pub(super) fn netfilter(&self, at: &Sighting) -> Result<Diagnosis, Pending> {
        let (unknown, nowhere) = (Network::default(), DropSite::default());
        let site = at.packet.drop_site().unwrap_or(&nowhere);
        let network = self.network(at.namespace)?.unwrap_or(&unknown);
        let ask = |subject: &Subject| {
            Ok(self
                .ask(RulesFor { namespace: at.namespace, subject: Box::new(subject.clone()) })?
                .map_or(&[][..], Vec::as_slice))
        };
        let (subject, walks) = locate::<Pending>(&at.packet, site, network, ask)?;
        let found = suspects(walks, site);
        first_of!(self.not_by_a_rule(at, site, &subject, &found));
        let Some(first) = found.first() else {
            let proof =
                if walks.iter().all(|walk| walk.complete) { say::no_rule_drops } else { say::chains_unread };
            let diagnosis =
                self.by_reason().unwrap_or(Diagnosis::observed(fault::UnexplainedDrop::new(None, None)));
            let is_unfinished = at.packet.tracking.entry().is_some_and(|entry| entry.snat().is_none());
            let last_met = walks.iter().find_map(|walk| match &walk.endings[..] {
                [only] if only.action == Action::Snat && is_unfinished => Some(say::rule(&walk.base, only)),
                _ => None,
            });
            return Ok(match last_met {
                Some(rule) => diagnosis
                    .proof(say::snat_did_not_happen(&rule))
                    .advise(say::give_snat_an_address(&at.packet)),
                None => diagnosis.proof(proof(subject.hook)),
            });
        };
        if let Some(diagnosis) = self.kube_proxys_drop(found.iter().map(|suspect| suspect.ending))? {
            return Ok(diagnosis.proof(first.describe()));
        }
        if at.packet.tracking == Tracking::Absent
            && !first.walk.base.precedes_conntrack()
            && let Some(invalid) = self.invalid(at)?
        {
            return Ok(invalid.proof(first.describe()));
        }
        let diagnosis = blame(&found);
        match first.ending.action {
            Action::Queue(number) if found.len() == 1 => {
                self.queue_dropped(diagnosis, at, site, *first, number)
            }
            Action::Tproxy if found.len() == 1 => Ok(diagnosis
                .proof(say::tproxy_drops())
                .advise(say::start_transparent_proxy())
                .steps([self.list_node_pods()])),
            _ => self.with_remedy(diagnosis, at, &subject, &found, walks),
        }
    }
}

/// The details of a drop by one of `found`.
fn culprit(found: &[Suspect]) -> fault::FirewallDrop {
    let Suspect { walk: Walk { base, .. }, ending } = found[0];
    let fault = fault::FirewallDrop::new(base.backend, &base.table, base.hook, &base.name);
    match (found.len(), &ending.rule) {
        (1, Some(rule)) => fault.rule(&rule.text).rule_chain(&rule.chain).comment(rule.comment.clone()),
        (1, None) => fault.policy(Action::Drop),
        _ => fault
            .candidates(found.iter().take(MAX_CANDIDATES_SHOWN).map(Suspect::describe).collect::<Vec<_>>()),
    }
}

fn blame(found: &[Suspect]) -> Diagnosis {
    let fault = culprit(found);
    let proofs = match &fault.candidates {
        Some(candidates) => candidates.iter().map(say::candidate).collect(),
        None => vec![found[0].describe()],
    };
    let one_chain = found.iter().all(|suspect| suspect.walk.base == found[0].walk.base);
    if one_chain { Diagnosis::observed(fault) } else { Diagnosis::inferred(fault) }.proofs(proofs)
}
