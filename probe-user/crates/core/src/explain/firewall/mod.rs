//! A drop in a netfilter hook: which rule was it, or was it conntrack's own doing?

mod hooks;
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
    words::{Sentence, fault, say},
};
use probe_netfilter::chains::{Action, Backend, BaseChain, Ending, Hook, Subject, Walk, plain};

use self::hooks::{hooks_of, subject};
use super::{Inquiry, Ruling, first_of};
use crate::{facts::Pending, story::Sighting};

const MAX_CANDIDATES_SHOWN: usize = 5;
/// Where a packet dies for want of a listener.
const QUEUEING: &[&str] = &["nf_queue"];
/// Where it dies by a listener's verdict, or by a later chain's.
const REINJECTING: &[&str] = &["nf_reinject", "nfqnl_reinject", "nfqnl_recv_verdict", "nfqnl_enqueue_packet"];

/// An ending that could have been the drop.
#[derive(Clone, Copy)]
struct Suspect<'a> {
    walk: &'a Walk,
    ending: &'a Ending,
}

impl Suspect<'_> {
    fn is_certain(&self) -> bool {
        self.walk.endings.iter().all(|ending| ending.action.discards())
    }

    fn describe(&self) -> Sentence {
        say::rule(&self.walk.base, self.ending)
    }
}

pub fn is_netfilters(site: &DropSite) -> bool {
    site.reason_is(&["NETFILTER_DROP"])
        || [&["nf_hook_slow", "nft_do_chain"], QUEUEING, REINJECTING]
            .iter()
            .any(|names| site.location_is(names))
}

/// The drop did happen, so if only one remains, that is it.
fn suspects<'a>(walks: &'a [Walk], site: &DropSite) -> Vec<Suspect<'a>> {
    let in_nftables = site.location_is(&["nft_do_chain"]);
    let fits = |action: Action| match action {
        Action::Queue(_) => !in_nftables && !site.location_is(&["nf_hook_slow"]),
        _ => action.may_discard() && !site.location_is(QUEUEING),
    };
    let mut found = Vec::new();
    for walk in walks.iter().filter(|walk| !in_nftables || walk.base.backend == Backend::Nftables) {
        found.extend(
            walk.endings.iter().filter(|ending| fits(ending.action)).map(|ending| Suspect { walk, ending }),
        );
        if walk.complete && walk.endings.iter().all(|ending| ending.action.discards()) {
            break;
        }
    }
    let has_counted =
        |suspect: &Suspect| suspect.ending.rule.as_ref().is_none_or(|rule| rule.packets != Some(0));
    if found.iter().any(has_counted) {
        found.retain(has_counted);
    }
    found
}

impl<'a> Inquiry<'a> {
    /// Lists the chain in which `ending` lies, if its names are safe in a command.
    pub(super) fn list_chain(&self, namespace: Namespace, base: &BaseChain, ending: &Ending) -> Option<Step> {
        let table = plain(&base.table)?;
        let chain = plain(ending.rule.as_ref().map_or(&base.name, |rule| &rule.chain))?;
        let command = match base.iptables_tool() {
            Some(tool) => format!("{tool} -t {table} -S {chain}"),
            None => format!("nft -a list chain {} {table} {chain}", base.family.id()),
        };
        Some(self.look(namespace, &command))
    }

    /// The first of the possible hooks that has a rule or policy that could have done it; else the likeliest.
    fn locate(
        &self,
        at: &Sighting,
        site: &DropSite,
        network: &Network,
    ) -> Result<(Subject, &'a [Walk]), Pending> {
        let (hooks, bridged) = hooks_of(site, &at.packet, network);
        let mut likeliest = None;
        for hook in &hooks {
            // Rules in this hook may have changed the mark after testing it.
            for mark in [Some(at.packet.mark), None] {
                let subject = Subject { mark, ..subject(&at.packet, *hook, bridged, network) };
                let question = RulesFor { namespace: at.namespace, subject: Box::new(subject.clone()) };
                let walks = self.ask(question)?.map_or(&[][..], Vec::as_slice);
                if !suspects(walks, site).is_empty() {
                    return Ok((subject, walks));
                }
                likeliest.get_or_insert(walks);
            }
        }
        Ok((subject(&at.packet, hooks[0], bridged, network), likeliest.unwrap_or_default()))
    }

    /// What else drops packets in netfilter's hooks, where no rule did so for certain.
    fn not_by_a_rule(&self, at: &Sighting, site: &DropSite, subject: &Subject, found: &[Suspect]) -> Ruling {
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

    pub(super) fn netfilter(&self, at: &Sighting, site: &DropSite) -> Result<Diagnosis, Pending> {
        let unknown = Network::default();
        let network = self.network(at.namespace)?.unwrap_or(&unknown);
        let (subject, walks) = self.locate(at, site, network)?;
        let (found, fate) = (suspects(walks, site), self.fate(at, site));
        if let Some(diagnosis) = self.not_by_a_rule(at, site, &subject, &found)? {
            return Ok(diagnosis.proof(fate));
        }
        if subject.hook == Hook::Output && !found.iter().any(Suspect::is_certain) {
            first_of!(self.unroutable_after_nat(at, site));
        }
        let Some(first) = found.first() else {
            let proof =
                if walks.iter().all(|walk| walk.complete) { say::no_rule_drops } else { say::chains_unread };
            return Ok(self.by_reason(at, site).proof(proof(subject.hook)));
        };
        if let Some(diagnosis) = self.kube_proxys_drop(found.iter().map(|suspect| suspect.ending))? {
            return Ok(diagnosis.proof(first.describe()).proof(fate));
        }
        if at.packet.tracking == Tracking::Absent
            && !first.walk.base.precedes_conntrack()
            && let Some(invalid) = self.invalid(at)?
        {
            return Ok(invalid.proof(first.describe()).proof(fate));
        }
        let diagnosis = blame(&found).proof(fate);
        match first.ending.action {
            Action::Queue(number) if found.len() == 1 => {
                self.queue_dropped(diagnosis, at, site, *first, number)
            }
            Action::Tproxy if found.len() == 1 => Ok(diagnosis
                .proof(say::tproxy_drops())
                .advise(say::start_transparent_proxy())
                .steps([self.list_node_pods()])),
            _ => self.with_remedy(diagnosis, at.namespace, &subject, &found, walks),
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
