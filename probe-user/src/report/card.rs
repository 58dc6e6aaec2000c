//! The text of one finding: the verdict first, then the proof, then what to type.
//!
//! A card is filled from a finding here, or from a daemon's JSON in [`super::recent`].

use std::{borrow::Cow, net::SocketAddr, time::Duration};

use probe_model::{
    diagnosis::{Confidence, TrailLine},
    finding::{Client, Finding, Server},
    step::{Site, Step},
    text::{listed, printable},
    timing::span,
    words::{Cause, Sentence},
};
use serde_json::{Value, json};

use super::{
    json::{self, timestamp},
    layout::{self, Style, paragraph},
    text::{INDENT, headline, label, section},
};

const MAX_STEPS_SHOWN: usize = 12;

#[derive(Default)]
pub struct Card {
    pub is_expected: bool,
    pub is_inferred: bool,
    pub subject: String,
    pub cause: String,
    pub summary: String,
    pub when: Vec<String>,
    pub client: Option<String>,
    pub server: Option<String>,
    pub likewise: Option<String>,
    /// The details of a slow finding, as JSON has them.
    pub slow: Option<Value>,
    pub path: Vec<String>,
    pub proof: Vec<String>,
    pub changed: Option<String>,
    pub trail: Vec<TrailLine>,
    pub origin: Vec<String>,
    pub fix: Remedy,
    pub for_good: Remedy,
}

#[derive(Default)]
pub struct Remedy {
    pub advice: Vec<String>,
    pub steps: Vec<Step>,
}

impl Card {
    /// `others` are the same fault, met by other clients or on the way to other targets.
    pub fn of(finding: &Finding, others: &[&Finding], with_trail: bool) -> Self {
        let (diagnosis, origin) = (&finding.diagnosis, finding.diagnosis.origin.as_ref());
        let group = || [finding].into_iter().chain(others.iter().copied()).map(|member| &member.diagnosis);
        let node = finding.node.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let origin_lines = origin.map(|origin| {
            let own_proof = origin.evidence.iter().filter(|line| !diagnosis.evidence.contains(line));
            [vec![format!("{} ({})", origin.summary(), origin.origin.id())], lines(own_proof)].concat()
        });
        Self {
            is_expected: finding.expected,
            is_inferred: diagnosis.confidence == Confidence::Inferred,
            subject: finding.subject(),
            cause: diagnosis.cause().id().to_owned(),
            summary: diagnosis.summary(),
            when: Vec::from_iter(timestamp(finding.time).map(|time| time + &node)),
            client: finding.client.as_ref().filter(|client| client.pod.is_some()).map(client),
            server: diagnosis.server.as_ref().map(server),
            likewise: (!others.is_empty()).then(|| likewise(others)),
            slow: (diagnosis.cause() == Cause::Slow).then(|| json!(diagnosis.details())),
            path: finding.path.iter().map(ToString::to_string).collect(),
            proof: lines(&diagnosis.evidence),
            changed: diagnosis.changed.as_deref().map(json::changed).as_ref().and_then(change_line),
            trail: diagnosis.trail_lines().filter(|_| with_trail).collect(),
            origin: origin_lines.unwrap_or_default(),
            fix: Remedy {
                advice: [diagnosis.fix()].into_iter().chain(finding.expect_hint()).collect(),
                steps: group().flat_map(|member| member.steps.clone()).collect(),
            },
            for_good: Remedy {
                advice: Vec::from_iter(origin.map(|origin| origin.fix())),
                steps: group().flat_map(|member| &member.origin).flat_map(|own| own.steps.clone()).collect(),
            },
        }
    }

    /// The first line, with `remark` after the cause.
    pub fn headline(&self, remark: &str, style: Style) -> String {
        let (verdict, expected) = match (self.is_expected, &self.slow) {
            (true, _) => (style.strong("NOTE"), " (expected)"),
            (_, Some(_)) => (style.bad("SLOW"), ""),
            _ => (style.bad("FAIL"), ""),
        };
        let cause = format!("{}{expected}{remark}", printable(&self.cause));
        headline(&verdict, &printable(&self.subject), &cause, style)
    }

    pub fn render(&self, style: Style) -> String {
        let hedge = if self.is_inferred { " (Inferred from the proof below.)" } else { "" };
        let trail = self.trail.iter().enumerate().map(|(index, line)| {
            let (name, mark) = (if index == 0 { "trail" } else { "" }, if line.culprit { '>' } else { ' ' });
            paragraph(&format!("{}{mark} {:10}", label(name), line.kind), &line.text.to_string())
        });
        let remedies = match self.is_expected {
            true => paragraph(&label("expected"), "--expect says that this is on purpose."),
            false => self.fix.render("fix") + &self.for_good.render("for good"),
        };
        [
            self.headline("", style),
            paragraph(INDENT, &format!("{}{hedge}", self.summary)) + "\n",
            section("when", &self.when, paragraph),
            section("client", self.client.as_slice(), paragraph),
            section("server", self.server.as_slice(), paragraph),
            section("likewise", self.likewise.as_slice(), paragraph),
            self.slow.as_ref().map(budget).unwrap_or_default(),
            layout::path(&label("path"), &self.path),
            section("proof", &self.proof, paragraph),
            trail.collect(),
            section("changed", self.changed.as_slice(), paragraph),
            section("origin", &self.origin, paragraph),
            remedies + "\n",
        ]
        .concat()
    }
}

impl Remedy {
    fn render(&self, name: &str) -> String {
        section(name, &self.advice, paragraph) + &steps(self.steps.iter())
    }
}

/// How many were slow, and a bar for each stage of the worst.
fn budget(details: &Value) -> String {
    const LONGEST_BAR: f64 = 40.0;
    let ms = |value: &Value| value.as_f64().unwrap_or_default().clamp(0.0, 1e9);
    let words = |value: &Value| span(Duration::from_secs_f64(ms(value) / 1000.0));
    let bar = |share: &Value| {
        let length = (LONGEST_BAR * ms(&share["ms"]) / ms(&details["total_ms"]).max(1e-3))
            .min(LONGEST_BAR)
            .round() as usize;
        let stage = printable(share["stage"].as_str().unwrap_or_default());
        format!("{stage:8}{:>8}  {}", words(&share["ms"]), "#".repeat(length)).trim_end().to_owned()
    };
    let bars: Vec<String> = details["budget"].as_array().into_iter().flatten().map(bar).collect();
    let count = format!(
        "{} of {} so far, and the worst took {}",
        details["slow_requests"],
        details["requests"],
        words(&details["total_ms"])
    );
    section("slow", &[count], paragraph) + &section("budget", &bars, |label, line| format!("{label}{line}\n"))
}

/// From `changed`, as JSON has it.
pub fn change_line(changed: &Value) -> Option<String> {
    let text = |name: &str| changed[name].as_str();
    let owner = text("owner").map(|owner| format!(", in {owner}")).unwrap_or_default();
    let actor = text("process")
        .zip(text("parent"))
        .map(|(process, parent)| format!(" by {process} (pid {}, run by {parent}{owner})", changed["pid"]));
    Some(format!("{}{}: {}", text("time")?, actor.unwrap_or_default(), text("what")?))
}

fn client(Client { ip, process, .. }: &Client) -> String {
    process.as_ref().map_or(ip.to_string(), |process| format!("{process} at {ip}"))
}

fn server(Server { ip, port, pod, process, .. }: &Server) -> String {
    let names: Vec<&str> = [pod, process].into_iter().flatten().map(String::as_str).collect();
    let address = SocketAddr::new(*ip, *port);
    if names.is_empty() { address.to_string() } else { format!("{} at {address}", names.join(", ")) }
}

fn lines<'a>(sentences: impl IntoIterator<Item = &'a Sentence>) -> Vec<String> {
    sentences.into_iter().map(Sentence::to_string).collect()
}

/// Each step once, with where it is run and how it is undone.
fn steps<'a>(all: impl Iterator<Item = &'a Step>) -> String {
    let mut distinct: Vec<&Step> = Vec::new();
    for step in all {
        distinct.extend((!distinct.contains(&step)).then_some(step));
    }
    let shown = &distinct[..distinct.len().min(MAX_STEPS_SHOWN)];
    let mut text = String::new();
    for alike in shown.chunk_by(|a, b| a.on == b.on) {
        let remark = (alike[0].on == Site::Workstation).then(|| "# on a workstation:".to_owned());
        let lines: Vec<String> =
            remark.into_iter().chain(alike.iter().map(|step| step.run.clone())).collect();
        text += &section("run", &lines, layout::command);
    }
    if distinct.len() > shown.len() {
        text += &paragraph(
            &label(""),
            &format!("# and {} more, which --output json gives", distinct.len() - shown.len()),
        );
    }
    let undoing: Vec<String> = shown.iter().rev().filter_map(|step| step.undo.clone()).collect();
    text + &section("to undo", &undoing, layout::command)
}

/// Each of the other clients, with the targets that it fails on.
fn likewise(others: &[&Finding]) -> String {
    let mut clients: Vec<(String, Vec<Cow<str>>)> = Vec::new();
    for finding in others {
        let (who, target) =
            (finding.who().unwrap_or_default(), finding.address.map(|_| finding.target.title()));
        match clients.iter_mut().find(|(known, _)| *known == who) {
            Some((_, targets)) => targets.extend(target.filter(|target| !targets.contains(target))),
            None => clients.push((who, Vec::from_iter(target))),
        }
    }
    let words = |(who, targets): (String, Vec<Cow<str>>)| match &targets[..] {
        [] => who,
        [only] => format!("{who} -> {only}"),
        several => format!("{who} -> ({})", several.join(", ")),
    };
    listed(&clients.into_iter().map(words).collect::<Vec<_>>())
}
