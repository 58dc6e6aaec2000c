//! Fits what `--aws` has made of a finding into the rest of a report.

use std::{future::pending, net::SocketAddr};

use probe_model::{
    exchange::Effect,
    finding::{CheckResult, Client, Finding, Outcome},
    words::Cause,
};

use super::{Report, Tally};
use crate::{
    aws::{Aws, Backlog},
    signals::Signals,
};

impl Report {
    pub fn ask(&mut self, aws: Aws) {
        self.backlog = Some(Backlog::new(aws));
    }

    /// Shows the next findings that EC2 has answered for. It never ends while there are none, and can be cancelled.
    pub async fn show_revised(&mut self) {
        match self.backlog.as_mut().filter(|backlog| !backlog.is_empty()) {
            Some(backlog) => {
                let effects = backlog.next().await;
                self.take_revised(effects);
            }
            None => pending().await,
        }
    }

    /// Waits for all of them, or for a further signal. Then it names their causes in `results`.
    pub async fn await_revisions(&mut self, signals: &mut Signals, results: &mut [CheckResult]) {
        while self.backlog.as_ref().is_some_and(|backlog| !backlog.is_empty()) {
            self.status("asking EC2");
            tokio::select! {
                () = self.show_revised() => {}
                () = signals.next() => {
                    let rest = self.backlog.as_mut().map(Backlog::give_up).unwrap_or_default();
                    self.take_revised(rest);
                }
            }
        }
        self.tally.revise_results(results);
    }

    fn take_revised(&mut self, effects: Vec<Effect>) {
        let notes = self.backlog.as_mut().map(|backlog| backlog.aws.take_notes());
        notes.iter().flatten().for_each(|note| self.note(note));
        for mut effect in effects {
            self.tally.fit(&mut effect);
            self.show_effect(&effect);
        }
    }
}

impl Tally {
    /// `--expect` may cover a finding's new cause, a repeat may have another cause than its first, and a connection
    /// has that of its finding.
    pub fn fit(&self, effect: &mut Effect) {
        match effect {
            Effect::Announced(finding) | Effect::Answered { finding, .. } => {
                finding.expected |= self.expects(finding)
            }
            Effect::Finding { finding, repeat, .. } => {
                finding.expected |= self.expects(finding);
                *repeat &=
                    self.is_full() || self.listed.iter().any(|listed| listed.finding.is_repeated_by(finding));
            }
            Effect::Connection(connection) => {
                let ends = (&connection.client, Some(connection.address), Some(connection.endpoint));
                self.revise(ends, &mut connection.cause, &mut connection.outcome);
            }
            _ => {}
        }
    }

    pub fn revise_results(&self, results: &mut [CheckResult]) {
        for CheckResult { client, address, cause, outcome, .. } in results {
            self.revise((client, *address, None), cause, outcome);
        }
    }

    /// For a request of this client, to this address and endpoint, that the node alone called silence.
    fn revise(
        &self,
        (client, address, endpoint): (&Client, Option<SocketAddr>, Option<SocketAddr>),
        cause: &mut Option<Cause>,
        outcome: &mut Outcome,
    ) {
        let explains = |finding: &&Finding| {
            let lead = finding.diagnosis.ec2.as_ref().filter(|_| finding.diagnosis.cause().is_of_vpc());
            lead.is_some_and(|lead| endpoint.is_none_or(|endpoint| endpoint == lead.endpoint))
                && finding.address == address
                && finding
                    .client
                    .as_ref()
                    .is_some_and(|own| (own.namespace, own.ip) == (client.namespace, client.ip))
        };
        let is_silence =
            matches!((*cause, *outcome), (Some(Cause::NoReply | Cause::LostBetweenNodes), Outcome::Failed));
        if is_silence && let Some(finding) = self.listed.iter().map(|listed| &listed.finding).rfind(explains)
        {
            *cause = Some(finding.diagnosis.cause());
            *outcome = if finding.expected { Outcome::Expected } else { Outcome::Failed };
        }
    }
}
