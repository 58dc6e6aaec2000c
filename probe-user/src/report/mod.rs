//! Tells the user: text for people, JSON lines for programs.

pub mod diff;
pub mod explain;
pub mod http;
mod json;
pub mod layout;
pub mod metrics;
pub mod output;
pub mod table;
mod tally;
mod text;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::tally::Tally;
use self::{layout::Style, output::Output, table::CheckResult};
use crate::{
    engine::{Effect, Mode},
    model::{
        node::{HookStatus, NodeInfo},
        target::Target,
    },
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// What probe watches, and with what.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ready {
    pub node: NodeInfo,
    pub targets: Vec<Target>,
    pub hooks: Vec<HookStatus>,
}

#[cfg(any(test, feature = "fuzz"))]
pub fn in_both_formats(finding: &crate::model::finding::Finding) -> String {
    text::finding(finding, &[], Style::default()) + &json::finding(finding)
}

pub struct Report {
    pub format: Format,
    pub tally: Tally,
    mode: Mode,
    verbose: bool,
    style: Style,
    output: Output,
}

impl Report {
    pub fn new(format: Format, mode: Mode, verbose: bool) -> std::io::Result<Self> {
        Ok(Self {
            format,
            mode,
            verbose,
            tally: Tally::default(),
            style: Style::for_stdout(),
            output: Output::start()?,
        })
    }

    fn print(&mut self, json: impl FnOnce() -> String, text: impl FnOnce(Style) -> String) {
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
        self.tally.count(effect);
        match effect {
            // `check` shows its findings after its table, in groups.
            Effect::Finding { .. } if self.mode == Mode::Check && self.format == Format::Text => {}
            Effect::Finding { finding, repeat: false } => {
                self.print(|| json::finding(finding), |style| text::finding(finding, &[], style))
            }
            Effect::Connection(connection) if self.verbose => {
                self.print(|| json::connection(connection), |style| text::connection(connection, style))
            }
            _ => {}
        }
    }

    pub fn note(&mut self, note: &str) {
        self.print(|| json::note(note), |style| text::note(note, style));
    }

    pub fn results(&mut self, results: &[CheckResult]) {
        let groups = self.tally.groups();
        let grouped = |style| {
            groups.iter().map(|(finding, others)| text::finding(finding, others, style)).collect::<String>()
        };
        self.print(
            || results.iter().map(json::result).collect(),
            |style| table::render(results, style) + &grouped(style),
        );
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
            text::summary(&self.tally, watched, self.style)
        };
        self.output.print_last(summary)
    }
}
