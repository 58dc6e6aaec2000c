//! `--aws`: makes the calls that findings ask for, side by side and each once.

mod backlog;
mod command;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use probe_core::ec2;
use probe_model::{finding::Finding, text::printable};
use probe_vpc::{Answers, Call, Output, Unread};

pub use self::backlog::Backlog;
use self::command::Failure;

const MAX_RUNNING: usize = 8;
/// EC2 takes no more values in a filter.
const INSTANCES_IN_A_CALL: usize = 200;
/// During a long trace somebody may mend the VPC, or break it further.
const ANSWERS_LAST: Duration = Duration::from_secs(60);

/// `None` is the one of the user's profile.
type Region = Option<String>;
type Done = (Region, Vec<Call>, Result<Output, Failure>);

#[derive(Default)]
pub struct Aws {
    answers: BTreeMap<Region, Answers>,
    last_answer: Option<Instant>,
    wanted: BTreeSet<(Region, Call)>,
    started: BTreeSet<(Region, Call)>,
    running: FuturesUnordered<BoxFuture<'static, Done>>,
    /// The recordings were made earlier.
    is_replay: bool,
    notes: Vec<String>,
    /// The kinds of notes that have been given.
    said: BTreeSet<String>,
}

impl Aws {
    pub fn new(is_replay: bool) -> Self {
        Self { is_replay, ..Self::default() }
    }

    /// What the user should hear, each in one line.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    pub fn note_interruption(&mut self) {
        self.say_once("interrupted", || {
            "--aws was interrupted, so some findings are as the node alone gave them.".to_owned()
        });
    }

    fn say_once(&mut self, kind: &str, note: impl FnOnce() -> String) {
        const MAX_NOTES: usize = 16;
        if self.said.len() < MAX_NOTES && self.said.insert(kind.to_owned()) {
            self.notes.push(printable(&note()).into_owned());
        }
    }

    /// Says whether it is done. If not, it has to be tried again after [`Self::read`].
    fn revise(&mut self, finding: &mut Finding) -> bool {
        let Some(lead) = ec2::lead(&finding.diagnosis).filter(|_| !finding.expected) else { return true };
        if lead.instance.id.is_none() {
            let node = finding.node.as_deref().unwrap_or("the node");
            self.say_once("no instance", || {
                format!("--aws: nothing on {node} names an EC2 instance, so its VPC was not read.")
            });
            return true;
        }
        let region = &lead.instance.region;
        match ec2::revise(&finding.diagnosis, self.answers.entry(region.clone()).or_default()) {
            Ok(revised) => finding.diagnosis = revised,
            Err(calls) => {
                let calls = calls.into_iter().map(|call| (region.clone(), call));
                self.wanted.extend(calls.filter(|call| !self.started.contains(call)));
                return false;
            }
        }
        if let Some([Unread::Instance(id)]) = finding.diagnosis.vpc.as_ref().map(|vpc| &vpc.walk.unread[..]) {
            self.say_once("not listed", || {
                format!(
                    "--aws: EC2 does not list {id}. It is terminated, or your profile is for another account."
                )
            });
        }
        true
    }

    pub async fn revise_all(&mut self, mut findings: Vec<&mut Finding>) {
        while !findings.is_empty() {
            findings.retain_mut(|finding| !self.revise(finding));
            self.read().await;
        }
    }

    fn is_reading(&self) -> bool {
        !self.wanted.is_empty() || !self.running.is_empty()
    }

    fn forget_old_answers(&mut self) {
        if !self.is_replay
            && !self.is_reading()
            && self.last_answer.is_some_and(|at| at.elapsed() > ANSWERS_LAST)
        {
            (self.answers, self.started, self.last_answer) = Default::default();
        }
    }

    /// Makes every call that is wanted. It can be cancelled, and goes on at the next use.
    async fn read(&mut self) {
        while self.is_reading() {
            while self.running.len() < MAX_RUNNING
                && let Some((region, calls)) = self.next_calls()
            {
                let made = async move {
                    let result = command::make(region.as_deref(), &calls).await;
                    (region, calls, result)
                };
                self.running.push(made.boxed());
            }
            if let Some(done) = self.running.next().await {
                self.store(done);
            }
        }
    }

    /// Those that one run of `aws` can answer.
    fn next_calls(&mut self) -> Option<(Region, Vec<Call>)> {
        let (region, first) = self.wanted.pop_first()?;
        let is_instance = |call: &Call| matches!(call, Call::Instance(_));
        let room = if is_instance(&first) { INSTANCES_IN_A_CALL - 1 } else { 0 };
        let more =
            self.wanted.extract_if(.., |(other, call)| *other == region && is_instance(call)).take(room);
        let calls = Vec::from_iter([first].into_iter().chain(more.map(|(_, call)| call)));
        self.started.extend(calls.iter().map(|call| (region.clone(), call.clone())));
        Some((region, calls))
    }

    fn store(&mut self, (region, calls, result): Done) {
        match &result {
            Err(Failure { kind, reason }) => {
                self.say_once(kind, || format!("--aws: `aws ec2 {}` failed: {reason}", calls[0].verb()))
            }
            Ok(_) if self.is_replay => self.say_once("today", || {
                "--aws reads the VPC as it is today, which may not be how it was at the time of the recording.".to_owned()
            }),
            Ok(_) => {}
        }
        let (answers, output) = (self.answers.entry(region).or_default(), result.ok().map(Arc::new));
        calls.into_iter().for_each(|call| answers.insert(call, output.clone()));
        self.last_answer = Some(Instant::now());
    }
}
