//! Tells the user: text for people, JSON lines for programs.

pub mod card;
pub mod diff;
pub mod ending;
pub mod explain;
pub mod fleet;
pub mod json;
pub mod layout;
mod log_line;
pub mod output;
pub mod pcap;
pub mod policy;
pub mod recent;
mod revisions;
pub mod table;
mod tally;
pub mod text;

use std::time::Duration;

use probe_model::{
    exchange::{Effect, Mode},
    finding::{CheckResult, Finding},
    recording::{Conclusion, Ready},
    text::printable,
    words::say,
};

use self::{
    card::Card,
    layout::Style,
    output::{Output, Stream},
};

use crate::aws::Backlog;

pub use self::tally::{Listed, Tally};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

#[cfg(any(test, feature = "fuzz"))]
pub fn in_both_formats(finding: &probe_model::finding::Finding) -> String {
    Card::of(finding, &[], true).render(Style::default()) + &json::finding(finding)
}

pub struct Report {
    pub format: Format,
    pub tally: Tally,
    /// Findings wait for the end, so that one fault is explained once.
    groups_findings: bool,
    has_table: bool,
    verdict: Option<String>,
    verbose: bool,
    style: Style,
    output: Output,
    /// Under `--aws`.
    backlog: Option<Backlog>,
}

impl Report {
    pub fn new(format: Format, mode: Mode, verbose: bool) -> std::io::Result<Self> {
        Self::to(Stream::Stdout, format, mode, verbose)
    }

    pub fn to(stream: Stream, format: Format, mode: Mode, verbose: bool) -> std::io::Result<Self> {
        Ok(Self {
            format,
            groups_findings: mode == Mode::Check && format == Format::Text,
            has_table: false,
            verdict: None,
            verbose,
            tally: Tally::default(),
            style: if stream == Stream::Stdout { Style::for_stdout() } else { Style::default() },
            output: Output::start(stream)?,
            backlog: None,
        })
    }

    pub fn print(&mut self, json: impl FnOnce() -> String, text: impl FnOnce(Style) -> String) {
        let lines = if self.format == Format::Json { json() } else { text(self.style) };
        if !lines.is_empty() && !self.output.print(lines) {
            self.tally.lost += 1;
        }
    }

    pub fn ready(&mut self, ready: &Ready) {
        self.tally.expect_targets(&ready.targets);
        self.print(|| json::ready(ready), |style| text::ready(ready, style));
    }

    pub fn take(&mut self, effect: &Effect) {
        if !self.backlog.as_mut().is_some_and(|backlog| backlog.hold(effect)) {
            self.show_effect(effect);
        }
    }

    fn show_effect(&mut self, effect: &Effect) {
        let verbose = self.verbose;
        let is_held = self.groups_findings && !self.tally.is_full();
        if let Effect::Blind(why) = effect
            && self.tally.is_new_blind_spot(why)
        {
            tracing::warn!("{}", printable(why));
            self.print(|| json::note(why), |_| String::new());
        }
        self.tally.count(effect);
        match effect {
            Effect::Finding { .. } | Effect::Announced(_) | Effect::Answered { is_withdrawn: true, .. }
                if is_held => {}
            Effect::Answered { finding, after, is_withdrawn } => {
                let words = if *is_withdrawn {
                    say::withdrawn(finding, *after)
                } else {
                    say::overcome(finding, *after)
                };
                let (words, withdrawn) = (words.to_string(), is_withdrawn.then_some(finding.as_ref()));
                self.print(|| json::answered(&words, withdrawn), |style| text::note(&words, style))
            }
            Effect::Announced(finding) | Effect::Finding { finding, repeat: false, is_announced: false } => {
                self.print(|| json::finding(finding), |style| Card::of(finding, &[], verbose).render(style))
            }
            Effect::Connection(connection) if self.verbose => {
                self.print(|| json::connection(connection), |style| text::connection(connection, style))
            }
            _ => {}
        }
    }

    /// Every finding given here is new, and none is a repeat.
    pub fn take_findings(&mut self, findings: &[Finding]) {
        findings.iter().for_each(|finding| self.take(&Effect::finding(finding.clone(), false)));
    }

    pub fn note(&mut self, note: &str) {
        self.print(|| json::note(note), |style| text::note(note, style));
    }

    pub fn results(&mut self, results: &[CheckResult]) {
        self.has_table = !results.is_empty();
        let explained = |group: &Vec<_>| Card::of(group[0], &group[1..], self.verbose).render(self.style);
        let groups: String = if self.groups_findings {
            self.tally.groups().iter().map(explained).collect()
        } else {
            String::new()
        };
        self.print(
            || results.iter().map(json::result).collect(),
            |style| table::render(results, style) + &groups,
        );
    }

    /// The end of a `check`, or of its replay.
    pub fn show(&mut self, conclusion: &Conclusion) {
        conclusion.blind_spots.iter().for_each(|why| self.take(&Effect::Blind(why.clone())));
        self.results(&conclusion.results);
        conclusion.notes.iter().for_each(|note| self.note(note));
        conclusion.verdict.iter().for_each(|verdict| self.conclude(verdict.clone()));
    }

    /// Something else has listed the failures, so the summary does not.
    pub fn skip_list(&mut self) {
        self.has_table = true;
    }

    /// What the run as a whole has shown. Text ends on it.
    pub fn conclude(&mut self, verdict: String) {
        self.print(|| json::note(&verdict), |_| String::new());
        self.verdict = Some(verdict);
    }

    /// A line that is redrawn in place, if stderr is a terminal.
    pub fn status(&self, line: &str) {
        self.output.status(line);
    }

    /// Where nothing is being traced, a slow reader can be waited for.
    pub fn never_skip(&mut self) {
        self.output.patient = true;
    }

    /// Whether anybody still reads stdout.
    pub fn is_heard(&self) -> bool {
        self.output.is_open()
    }

    /// Prints the summary, and gives the output so that the caller can wait for it.
    pub fn summarise(self, watched: Duration) -> Output {
        let summary = if self.format == Format::Json {
            json::summary(&self.tally)
        } else {
            text::summary(&self.tally, watched, self.verdict.as_deref(), self.has_table, self.style)
        };
        self.output.print_last(summary)
    }
}
