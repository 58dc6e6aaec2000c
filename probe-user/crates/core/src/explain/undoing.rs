//! Walks the trail as it was before some changes, to learn whether those broke it, and makes steps that undo them.

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    journal::{Entry, State},
    network::{Link, Network, Route, RouteKind},
    step::{Change, Site, Step},
    text::shell_word,
    words::route_listing,
};

use super::Diagnoser;
use crate::{facts::Pending, trail};

/// Each costs a walk.
const MAX_CANDIDATES: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub namespace: Namespace,
    /// As it is today.
    pub network: &'a Network,
    pub entry: &'a Entry,
}

impl Candidate<'_> {
    /// `so_far` are those of later changes, which may be to the same device.
    fn undone(&self, so_far: &[(Namespace, Change)]) -> Option<Change> {
        let link = |index: u32| -> Option<Link> {
            let edited = so_far.iter().rev().find_map(|(namespace, change)| match change {
                Change::Link(link) if (*namespace, link.index) == (self.namespace, index) => Some(link),
                _ => None,
            });
            edited.or(self.network.link(index)).cloned()
        };
        Some(match (&self.entry.old, &self.entry.new) {
            (Some(State::Route(old)), _) => Change::Route(old.clone()),
            (None, Some(State::Route(new))) => Change::NoRoute(new.clone()),
            (Some(State::PolicyRule(old)), _) => Change::PolicyRule(old.as_ref().clone()),
            (None, Some(State::PolicyRule(new))) => Change::NoPolicyRule(new.as_ref().clone()),
            (Some(State::Neighbour(old)), _) => Change::Neighbour(old.clone()),
            (None, Some(State::Neighbour(new))) => Change::NoNeighbour(new.clone()),
            (Some(State::Sysctl(key, old)), _) => Change::Sysctl(key.clone(), *old),
            (Some(State::Link(aspect, old)), _) => {
                let mut link = link(old.index)?;
                aspect.copy(old, &mut link);
                Change::Link(link)
            }
            (Some(State::Address(device, address)), _) | (None, Some(State::Address(device, address))) => {
                let mut link = link(*device)?;
                link.addresses.retain(|own| own != address);
                link.addresses.extend(self.entry.old.as_ref().map(|_| *address));
                Change::Link(link)
            }
            _ => return None,
        })
    }
}

fn undoing(candidates: &[Candidate]) -> Vec<(Namespace, Change)> {
    candidates.iter().fold(Vec::new(), |mut changes, candidate| {
        changes.extend(candidate.undone(&changes).map(|change| (candidate.namespace, change)));
        changes
    })
}

/// The first of them, if one program made them all. Of two who each broke it, nothing tells which made the culprit.
pub(super) fn first_of_one_program<'a>(blamed: &[Candidate<'a>]) -> Option<Candidate<'a>> {
    let parent = |candidate: &Candidate<'a>| candidate.entry.stamp.actor.as_ref().map(|actor| &actor.parent);
    blamed.last().copied().filter(|first| blamed.iter().all(|other| parent(other) == parent(first)))
}

impl<'a> Diagnoser<'a> {
    fn gets_through(&self, candidates: &[Candidate]) -> Result<bool, Pending> {
        let changes = undoing(candidates);
        let after = trail::rehearse(self.evidence, &changes)?;
        let changes: Vec<Change> = changes.into_iter().map(|(_, change)| change).collect();
        Ok(self.remaining_fault(&after, &changes)?.is_none())
    }

    /// The fewest changes without which the packet gets through. Both lists go from the latest backwards.
    pub(super) fn to_blame(&self, candidates: &[Candidate<'a>]) -> Result<Vec<Candidate<'a>>, Pending> {
        let candidates = &candidates[..candidates.len().min(MAX_CANDIDATES)];
        // A fault that the model does not show would seem cured by anything.
        if candidates.is_empty() || self.gets_through(&[])? {
            return Ok(Vec::new());
        }
        // What came later may have been needed, as when a CNI wires a pod. So each process's changes are tried alone first.
        let alone = candidates.chunk_by(|one, other| one.entry.stamp.actor == other.entry.stamp.actor);
        for tried in alone.chain((2..=candidates.len()).map(|count| &candidates[..count])) {
            if !self.gets_through(tried)? {
                continue;
            }
            let mut needed = tried.to_vec();
            for index in (0..tried.len()).rev() {
                let without = [&needed[..index], &needed[index + 1..]].concat();
                if self.gets_through(&without)? {
                    needed = without;
                }
            }
            return Ok(needed);
        }
        Ok(Vec::new())
    }

    /// If all of `blamed` were deletions that can be put back, those steps replace the diagnosis's own on the node.
    pub(super) fn put_back(&self, blamed: &[Candidate], candidates: &[Candidate], diagnosis: &mut Diagnosis) {
        let steps: Option<Vec<Step>> = blamed.iter().map(|candidate| self.putting_back(candidate)).collect();
        // Policy rules work together, and one without the others can misroute what works today.
        let is_rule = |candidate: &&Candidate| matches!(candidate.entry.old, Some(State::PolicyRule(_)));
        let is_whole = !blamed.iter().any(|own| is_rule(&own))
            || (candidates.iter().filter(is_rule).count() == 1
                && diagnosis.steps.iter().all(|step| step.changes.is_empty()));
        // A route that went with its address is of no use without that.
        let lacks_address = candidates.iter().any(|own| matches!(own.entry.old, Some(State::Address(..))));
        if let Some(steps) =
            steps.filter(|steps| !steps.is_empty() && is_whole && !lacks_address && !diagnosis.deliberate)
        {
            diagnosis.steps.retain(|step| step.on == Site::Workstation);
            diagnosis.steps.splice(..0, steps);
        }
    }

    /// Only what takes nothing away from others: a deleted route or policy rule, if all of it is known.
    fn putting_back(&self, candidate: &Candidate) -> Option<Step> {
        let Candidate { namespace, network, entry } = candidate;
        let (ipv4, object, verb, words) = match (entry.old.as_ref()?, &entry.new) {
            (State::Route(route), None) => {
                (route.destination.addr().is_ipv4(), "route", "replace", route_words(route, network)?)
            }
            (State::PolicyRule(rule), None)
                if !rule.tests_more
                    && rule.discards.is_none()
                    && rule.input.is_none()
                    && rule.output.is_none() =>
            {
                (!rule.ipv6, "rule", "add", format!("priority {}", rule.to_string().replacen(':', "", 1)))
            }
            _ => return None,
        };
        let command = |verb| format!("ip{} {object} {verb} {words}", if ipv4 { "" } else { " -6" });
        Some(self.change(*namespace, &command(verb), &command("del"), candidate.undone(&[])?))
    }
}

fn route_words(route: &Route, network: &Network) -> Option<String> {
    let link = network
        .link(route.device?)
        .filter(|_| route.kind == RouteKind::Unicast && !route.options.is_multipath)?;
    let is_off_link = route.gateway.is_some_and(|gateway| !network.is_on_link(link, gateway));
    Some(route_listing(route, Some(&shell_word(&link.name))) + if is_off_link { " onlink" } else { "" })
}
