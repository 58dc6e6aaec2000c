//! The events of one flow that has not been in trouble.

use probe_model::{
    digest::FlowNote,
    event::{Event, What},
    exchange::Input,
    time::Time,
};

use super::Fact;

/// The handshake and the first exchange, at every device.
const FIRST: usize = 48;
/// Of a long connection, at least so many of the latest are held too.
const LATEST: usize = 48;

#[derive(Clone, Debug, Default)]
pub struct Held {
    pub(super) facts: Vec<Fact>,
    pub(super) inputs: Vec<Input>,
}

impl Held {
    pub fn len(&self) -> usize {
        self.inputs.len()
    }

    pub(super) fn push(&mut self, event: &Event, facts: Vec<Fact>) {
        for fact in facts {
            if !self.facts.iter().any(|known| known.has_subject_of(&fact)) {
                self.facts.push(fact);
            }
        }
        if self.inputs.len() >= FIRST + 2 * LATEST {
            self.skip(FIRST, self.inputs.len() - LATEST, event.at);
        }
        self.inputs.push(Input::Event(event.clone()));
    }

    pub fn note(&mut self, note: FlowNote) {
        self.inputs
            .pop_if(|last| matches!((last, note), (Input::Note(FlowNote::Skipped(_)), FlowNote::Skipped(_))));
        self.inputs.push(Input::Note(note));
    }

    /// Leaves who connected, and when the handshake ended.
    pub fn shrink(&mut self, now: Time) {
        let is_socket = |input: &Input| matches!(input, Input::Event(Event { what: What::Socket(_), .. }));
        if let Some(established) = self.inputs.iter().position(is_socket).filter(|index| *index > 0) {
            self.inputs.drain(1..established);
        }
        self.skip(2.min(self.len()), self.len(), now);
        self.inputs.shrink_to_fit();
    }

    fn skip(&mut self, start: usize, end: usize, now: Time) {
        let resumed = self.inputs[end..].iter().find_map(|input| match input {
            Input::Event(event) => Some(event.at),
            _ => None,
        });
        let counted =
            self.inputs[start..end].iter().rfind(|input| matches!(input, Input::Note(FlowNote::Counted(_))));
        let notes =
            counted.cloned().into_iter().chain([Input::Note(FlowNote::Skipped(resumed.unwrap_or(now)))]);
        self.inputs.splice(start..end, notes);
    }
}
