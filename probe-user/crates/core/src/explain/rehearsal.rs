//! Walks the trail again as the steps would leave the node, and keeps them only if the packet then gets through.

use probe_model::{
    diagnosis::Diagnosis,
    lookup::Lookup,
    step::{Change, Site, Step},
    trail::{Decided, Decision, Left, Leg},
    words::{Sentence, say},
};

use super::{Diagnoser, blame::Blame};
use crate::{
    facts::Pending,
    history::Symptom,
    trail::{self, End, Observation},
};

fn departure(trail: &Observation) -> Option<(&Decision, &Left)> {
    trail.decisions.iter().find_map(|decision| match &decision.what {
        Decided::Left(left) if decision.leg == Leg::Request => Some((decision, left.as_ref())),
        _ => None,
    })
}

impl Diagnoser<'_> {
    pub(super) fn rehearsed(&self, mut diagnosis: Diagnosis) -> Result<Diagnosis, Pending> {
        let steps = diagnosis.steps.iter().chain(diagnosis.origin.iter().flat_map(|origin| &origin.steps));
        let changes: Vec<_> = steps.flat_map(|step| step.changes.clone()).collect();
        if changes.is_empty() {
            return Ok(diagnosis);
        }
        let after = trail::rehearse(self.evidence, &changes)?;
        let Some(why) =
            self.remaining_fault(&after, &changes.into_iter().map(|(_, change)| change).collect::<Vec<_>>())?
        else {
            return Ok(diagnosis);
        };
        let only_looks = |step: &Step| {
            step.on == Site::Workstation || (step.changes.is_empty() && step.undo.is_none() && !step.lasts)
        };
        diagnosis.steps.retain(only_looks);
        if let Some(origin) = &mut diagnosis.origin {
            origin.steps.retain(|step| step.on == Site::Workstation);
        }
        let advice = say::no_step_cures(diagnosis.cause());
        Ok(diagnosis.proof(why).advise(advice))
    }

    /// `None` if the packet gets through.
    pub(super) fn remaining_fault(
        &self,
        after: &Observation,
        changes: &[Change],
    ) -> Result<Option<Sentence>, Pending> {
        // A recording of an older format keeps the steps that it gave when it was made.
        if after.has_gaps {
            return Ok(None);
        }
        if let Some((lookup, reason)) = after
            .unread
            .iter()
            .find(|(lookup, _)| matches!(lookup, Lookup::RulesFor(_) | Lookup::NetworkOf(_)))
        {
            return Ok(Some(say::unread(lookup, reason)));
        }
        let is_netfilters = |change: &Change| matches!(change, Change::Masquerade(_) | Change::Track);
        let unseen = self.trail.decisions.iter().find(|decision| {
            matches!(decision.what, Decided::Unseen(_) | Decided::Redirected(_) | Decided::Entered(..))
                && decision.namespace == self.node()
        });
        if let Some(unseen) = unseen
            .filter(|_| changes.iter().any(is_netfilters) && self.history.entry_in(self.node()).is_none())
        {
            return Ok(Some(say::skips_netfilter(unseen)));
        }
        if let Some((decision, left)) = departure(after) {
            let is_as_before = self.trail.end == End::Left
                && self.trail.decisions.last().is_some_and(|last| last.leg == Leg::Request)
                && !changes.iter().any(|change| matches!(change, Change::Limit))
                && departure(self.trail).is_some_and(|(_, old)| {
                    (old.link.index, old.tuple.source.ip(), old.tuple.destination, old.next_hop)
                        == (left.link.index, left.tuple.source.ip(), left.tuple.destination, left.next_hop)
                });
            if is_as_before
                || (left.tuple.destination == self.history.target.address && self.needs_translation()?)
            {
                return Ok(Some(say::even_so(decision)));
            }
        }
        let blame = Blame::of(after, self.history, &Symptom::Silence, self.memory);
        let goes_round = |last: &Decision| matches!(&last.what, Decided::Left(left) if self.history.place().is_node() && left.tuple.destination.ip() == self.history.tuple.source.ip());
        Ok(match (after.end, blame.culprit().map(|index| &after.decisions[index])) {
            // A policy rule has it leave on purpose, to come back by another device.
            (End::Left, _) if after.decisions.last().is_some_and(goes_round) => None,
            (End::Stopped(_) | End::Left, Some(culprit)) => Some(say::even_so(culprit)),
            (End::Unknown, _) => after.unread.first().map(|(lookup, reason)| say::unread(lookup, reason)),
            _ => None,
        })
    }
}
