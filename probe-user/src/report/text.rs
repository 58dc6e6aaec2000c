//! For someone on SSH at 3 a.m.: the verdict first, then the proof, then what to type.

use std::time::Duration;

use super::{
    Ready, Tally,
    layout::{self, Style, WIDTH, paragraph},
};
use crate::model::{
    finding::{Client, Confidence, Connection, Finding, Outcome},
    text::{counted, printable},
};

const INDENT: &str = "      ";
const MAX_CLIENTS_NAMED: usize = 8;
const MAX_FINDINGS_LISTED: usize = 20;

fn label(name: &str) -> String {
    format!("{INDENT}{name:9}")
}

/// The first line has the label, and the rest line up under it.
fn section(name: &str, lines: &[String], write: fn(&str, &str) -> String) -> String {
    lines
        .iter()
        .enumerate()
        .map(|(index, line)| write(&label(if index == 0 { name } else { "" }), line))
        .collect()
}

pub fn ready(ready: &Ready, style: Style) -> String {
    let (node, dataplane) = (&ready.node, &ready.node.dataplane);
    let title = format!(
        "probe on {}, kernel {}, CNI {}, proxy mode {}",
        node.title(),
        node.kernel,
        dataplane.cni,
        dataplane.proxy_mode
    );
    let targets = ready.targets.iter().map(|target| {
        format!("  {:15} {:28} {}\n", target.kind.title(), target.address.to_string(), target.source)
    });
    format!("{}\n{}\n", style.strong(paragraph("", &title).trim_end()), targets.collect::<String>())
}

pub fn note(note: &str, _: Style) -> String {
    paragraph("note  ", note) + "\n"
}

fn subject(finding: &Finding) -> String {
    printable(&finding.subject()).into_owned()
}

/// `verdict`, then `subject`, and `cause` at the right margin.
fn headline(verdict: &str, subject: &str, cause: &str, style: Style) -> String {
    match (WIDTH - INDENT.len()).checked_sub(subject.chars().count() + cause.len() + 2) {
        Some(gap) => format!("{verdict}  {subject}  {:gap$}{}\n", "", style.strong(cause)),
        None => format!("{verdict}  {}\n{}", style.strong(cause), paragraph(INDENT, subject)),
    }
}

fn verdict(finding: &Finding, style: Style) -> String {
    if finding.expected { style.strong("NOTE") } else { style.bad("FAIL") }
}

fn cause_label(finding: &Finding) -> String {
    format!("{}{}", finding.diagnosis.cause.id(), if finding.expected { " (expected)" } else { "" })
}

pub fn finding(finding: &Finding, others: &[String], style: Style) -> String {
    let (diagnosis, about) = (&finding.diagnosis, finding.diagnosis.cause.text());
    let mut text = headline(&verdict(finding, style), &subject(finding), &cause_label(finding), style);
    let hedge = if diagnosis.confidence == Confidence::Inferred {
        " (Inferred: the rest was ruled out.)"
    } else {
        ""
    };
    text += &(paragraph(INDENT, &format!("{}{hedge}", about.summary)) + "\n");
    if let Some(Client { ip, pod: Some(_), process, .. }) = &finding.client {
        text += &paragraph(
            &label("client"),
            &process.as_ref().map_or(ip.to_string(), |process| format!("{process} at {ip}")),
        );
    }
    if !others.is_empty() {
        let mut names: Vec<String> = others.iter().take(MAX_CLIENTS_NAMED).cloned().collect();
        names.extend(
            (others.len() > MAX_CLIENTS_NAMED)
                .then(|| format!("and {} more", others.len() - MAX_CLIENTS_NAMED)),
        );
        text += &paragraph(&label("likewise"), &names.join(", "));
    }
    if !finding.path.is_empty() {
        text += &layout::path(&label("path"), &finding.path);
    }
    text += &section("proof", &diagnosis.evidence, paragraph);
    if let Some(origin) = &diagnosis.origin {
        text += &section(
            "origin",
            &[&[format!("{} ({})", origin.summary(), origin.origin.id())], &origin.evidence[..]].concat(),
            paragraph,
        );
    }
    if finding.expected {
        return text + &paragraph(&label("quiet"), "--expect says that this is on purpose.") + "\n";
    }
    let advice: Vec<String> = [about.fix.to_owned()].into_iter().chain(finding.expect_hint()).collect();
    text += &(section("fix", &advice, paragraph) + &section("run", &diagnosis.commands, layout::command));
    if let Some(origin) = &diagnosis.origin {
        text += &(paragraph(&label("for good"), origin.origin.text().fix)
            + &section("run", &origin.commands, layout::command));
    }
    text + "\n"
}

pub fn connection(connection: &Connection, style: Style) -> String {
    let verdict = match connection.outcome {
        Outcome::Ok => style.good("ok  "),
        Outcome::Failed | Outcome::Undiagnosed => style.bad("fail"),
        _ => "    ".to_owned(),
    };
    let outcome = connection
        .cause
        .map(|cause| cause.id())
        .or((connection.outcome != Outcome::Ok).then(|| connection.outcome.id()));
    let latency = connection.latency.map(|latency| format!("{:.1} ms", latency.as_secs_f64() * 1000.0));
    let facts: Vec<String> =
        connection.exchange.clone().into_iter().chain(latency).chain(outcome.map(str::to_owned)).collect();
    let subject = format!("{} -> {} {}", connection.client, connection.target.title(), connection.address);
    let paths = [("request", &connection.request_path), ("reply", &connection.reply_path)];
    let paths = paths
        .into_iter()
        .filter(|(_, steps)| !steps.is_empty())
        .map(|(name, steps)| layout::path(&label(name), steps));
    headline(&verdict, &printable(&subject), &facts.join(", "), style) + &paths.collect::<String>()
}

pub fn summary(tally: &Tally, watched: Duration, style: Style) -> String {
    let mut text = style.strong(&format!(
        "Summary after {:.1} s: {}",
        watched.as_secs_f64(),
        counted(tally.findings, "finding")
    )) + "\n";
    for (target, counts) in &tally.outcomes {
        let total: u64 = counts.values().sum();
        let others = counts
            .iter()
            .filter(|(outcome, _)| **outcome != Outcome::Ok)
            .map(|(outcome, count)| format!(", {count} {}", outcome.id().replace('_', " ")));
        let line = match total {
            0 => "no connections seen".to_owned(),
            _ => format!(
                "{} of {} worked{}",
                counts.get(&Outcome::Ok).unwrap_or(&0),
                counted(total, "connection"),
                others.collect::<String>()
            ),
        };
        text += &format!("  {:15} {line}\n", target.title());
    }
    for (finding, count) in tally.listed.iter().take(MAX_FINDINGS_LISTED) {
        text += &headline(
            &verdict(finding, style),
            &subject(finding),
            &format!("{} (x{count})", cause_label(finding)),
            style,
        );
    }
    let unlisted = (tally.findings + tally.expected).saturating_sub(MAX_FINDINGS_LISTED as u64);
    let remarks = [
        (unlisted > 0).then(|| format!("{unlisted} more are shown above.")),
        (tally.connections() == 0 && !tally.outcomes.is_empty()).then(|| {
            "Nothing tried a target, so nothing is proved. `probe check` makes its own requests.".to_owned()
        }),
        (tally.lost > 0).then(|| {
            format!(
                "{} were lost, so some failures may be missing or undiagnosed.",
                counted(tally.lost, "event")
            )
        }),
    ];
    text + &remarks.iter().flatten().map(|remark| paragraph("", remark)).collect::<String>()
}
