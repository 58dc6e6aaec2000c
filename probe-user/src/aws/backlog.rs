//! Holds a run's findings back until EC2 has answered for them, while the run goes on.

use std::collections::VecDeque;

use probe_core::ec2;
use probe_model::{exchange::Effect, finding::Finding, words::Cause};

use super::Aws;

const MAX_HELD: usize = 65_536;

pub struct Backlog {
    pub aws: Aws,
    /// In their order, since a finding comes before its repeats, its connection and its withdrawal.
    held: VecDeque<Effect>,
}

fn finding_of(effect: &mut Effect) -> Option<&mut Finding> {
    match effect {
        Effect::Announced(finding) | Effect::Finding { finding, .. } | Effect::Answered { finding, .. } => {
            Some(finding)
        }
        _ => None,
    }
}

impl Backlog {
    pub fn new(aws: Aws) -> Self {
        Self { aws, held: VecDeque::new() }
    }

    /// Says whether it has taken the effect, which [`Self::next`] then gives back.
    pub fn hold(&mut self, effect: &Effect) -> bool {
        let is_new = match effect {
            Effect::Announced(finding) if ec2::lead(&finding.diagnosis).is_some() => true,
            Effect::Finding { finding, repeat, is_announced } if ec2::lead(&finding.diagnosis).is_some() => {
                !repeat && !is_announced
            }
            Effect::Answered { finding, .. } if finding.diagnosis.ec2.is_some() => false,
            Effect::Connection(connection) if connection.cause == Some(Cause::NoReply) => false,
            _ => return false,
        };
        if self.held.len() >= MAX_HELD {
            self.aws.say_once("full", || {
                "--aws: too many failures waited for EC2, so some are as the node alone gave them.".to_owned()
            });
            return false;
        }
        if is_new && self.held.is_empty() {
            self.aws.forget_old_answers();
        }
        self.held.push_back(effect.clone());
        true
    }

    /// The effects that are ready, revised; none if nothing is held. It can be cancelled.
    pub async fn next(&mut self) -> Vec<Effect> {
        loop {
            self.aws.read().await;
            let aws = &mut self.aws;
            let waiting = self
                .held
                .iter_mut()
                .position(|effect| finding_of(effect).is_some_and(|finding| !aws.revise(finding)));
            if waiting != Some(0) {
                return self.held.drain(..waiting.unwrap_or(self.held.len())).collect();
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    /// What is still held, as the node alone gave it.
    pub fn give_up(&mut self) -> Vec<Effect> {
        self.aws.note_interruption();
        self.held.drain(..).collect()
    }
}
