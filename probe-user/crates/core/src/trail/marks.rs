//! Finds the rule whose mark kept a packet from a later chain's ACCEPT or SNAT.
//!
//! Several programs share the mark's bits, and one may set or clear what another tests.

use probe_model::{
    lookup::RulesFor,
    trail::{Decided, RuleEffect},
};
use probe_netfilter::chains::{Act, Action, BaseChain, Subject};

use super::Walker;

const MAX_TRIED: usize = 4;

/// A base chain that changed the mark.
pub struct Marking {
    /// The index of the last decision by which it did.
    decision: usize,
    before: u32,
}

impl Walker<'_> {
    /// After a base chain, whose decisions start at `first` and which got the packet with the mark `before`.
    pub(super) fn note_mark(&mut self, first: usize, before: Option<u32>) {
        let marks = |index: &usize| matches!(&self.decisions[*index].what, Decided::Rule(rule) if rule.effect == RuleEffect::Act(Act::Mark));
        let marking = (first..self.decisions.len()).rfind(marks).zip(before);
        self.markings.extend(marking.map(|(decision, before)| Marking { decision, before }));
    }

    /// `base` has dropped the packet, or else has not translated it. Walks it again with each earlier mark.
    pub(super) fn without_marks(&mut self, subject: &Subject, base: &BaseChain, has_dropped: bool) {
        let is_own = |marking: &&Marking| {
            self.decisions
                .get(marking.decision)
                .is_some_and(|made| (made.namespace, made.leg) == (self.namespace, self.packet.leg))
        };
        let found = self.markings.iter().rev().filter(is_own).take(MAX_TRIED).find_map(|marking| {
            let subject =
                Subject { mark: Some(marking.before), from_priority: Some(base.priority), ..subject.clone() };
            let walks = self.state.get(RulesFor { namespace: self.namespace, subject: Box::new(subject) })?;
            let [ending] = &walks.iter().find(|walk| walk.base == *base)?.endings[..] else { return None };
            let wanted = if has_dropped { Action::Accept } else { Action::Snat };
            (ending.action == wanted && ending.rule.is_some()).then(|| (marking.decision, ending.clone()))
        });
        if let Some((index, ending)) = found
            && let Decided::Rule(rule) = &mut self.decisions[index].what
        {
            rule.hides = Some((base.clone(), ending));
        }
    }
}
