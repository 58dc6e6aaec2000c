//! The text output around the findings: the start, each connection, and the summary.

use std::time::Duration;

use probe_model::{
    finding::{Client, Connection, Outcome},
    recording::Ready,
    text::{counted, listed, printable},
    timing::span,
};

use super::{
    Listed, Tally,
    card::Card,
    json::timestamp,
    layout::{self, Style, WIDTH, paragraph},
};

pub const INDENT: &str = "      ";
const MAX_FINDINGS_LISTED: usize = 20;

pub fn label(name: &str) -> String {
    format!("{INDENT}{name:9}")
}

/// The first line has the label, and the rest line up under it.
pub fn section(name: &str, lines: &[String], write: fn(&str, &str) -> String) -> String {
    lines
        .iter()
        .enumerate()
        .map(|(index, line)| write(&label(if index == 0 { name } else { "" }), line))
        .collect()
}

pub fn ready(ready: &Ready, style: Style) -> String {
    let (node, dataplane) = (&ready.node, &ready.node.networking);
    let title = format!(
        "probe on {}{}, kernel {}, CNI {}, proxy mode {}{}",
        node.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default(),
        node.title(),
        node.kernel,
        dataplane.cni,
        dataplane.proxy_mode.id(),
        timestamp(ready.time).map(|time| format!(", {time}")).unwrap_or_default()
    );
    let targets = ready
        .targets
        .iter()
        .map(|target| format!("  {:15} {:28} {}\n", target.name.title(), target.place(), target.source));
    format!("{}\n{}\n", style.strong(paragraph("", &title).trim_end()), targets.collect::<String>())
}

pub fn note(note: &str, _: Style) -> String {
    paragraph("note  ", note) + "\n"
}

/// `verdict`, then `subject`, and `cause` at the right margin.
pub fn headline(verdict: &str, subject: &str, cause: &str, style: Style) -> String {
    match (WIDTH - INDENT.len()).checked_sub(subject.chars().count() + cause.len() + 2) {
        Some(gap) => format!("{verdict}  {subject}  {:gap$}{}\n", "", style.strong(cause)),
        None => format!("{verdict}  {}\n{}", style.strong(cause), paragraph(INDENT, subject)),
    }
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
    let latency = connection
        .latency
        .map(|latency| format!("{} {:.1} ms", connection.timed_part(), latency.as_secs_f64() * 1000.0));
    let facts: Vec<String> =
        connection.exchange().into_iter().chain(latency).chain(outcome.map(str::to_owned)).collect();
    let subject = format!("{} -> {} {}", connection.client, connection.target.title(), connection.address);
    let paths = [("request", &connection.request_path), ("reply", &connection.reply_path)];
    let paths = paths.into_iter().map(|(name, hops)| layout::path(&label(name), hops));
    headline(&verdict, &printable(&subject), &facts.join(", "), style) + &paths.collect::<String>()
}

fn imds_v1(tally: &Tally) -> String {
    let user = |(client, count): &(Client, u64)| {
        let process =
            client.process.as_ref().filter(|_| client.pod.is_some()).map(|name| format!(" ({name})"));
        paragraph("    ", &format!("{client}{}: {}", process.unwrap_or_default(), counted(*count, "request")))
    };
    let (shown, rest) = tally.imds_v1.split_at(tally.imds_v1.len().min(MAX_FINDINGS_LISTED));
    let others = rest.iter().map(|(_, count)| count).sum::<u64>() + tally.imds_v1_unlisted;
    let others = (others > 0).then(|| format!("    and {} of others\n", counted(others, "request")));
    let title = (!shown.is_empty()).then(|| {
        "  These asked IMDS without a token (IMDSv1), which fails where tokens are required:\n".to_owned()
    });
    title.into_iter().chain(shown.iter().map(user)).chain(others).collect()
}

/// Ends on the verdict, which is what stays on the screen. `has_table` says that the failures were just listed.
pub fn summary(
    tally: &Tally,
    watched: Duration,
    verdict_line: Option<&str>,
    has_table: bool,
    style: Style,
) -> String {
    let mut text = String::new();
    for Listed { finding, count, worked_since, .. } in
        tally.listed.iter().take(if has_table { 0 } else { MAX_FINDINGS_LISTED })
    {
        let over =
            timestamp(*worked_since).and_then(|time| Some(format!(", over since {}", time.get(11..19)?)));
        text += &Card::of(finding, &[], false)
            .headline(&format!(" (x{count}{})", over.unwrap_or_default()), style);
    }
    for (target, counts) in &tally.outcomes {
        let total: u64 = counts.values().sum();
        let others =
            counts.iter().filter(|(outcome, _)| **outcome != Outcome::Ok).map(
                |(outcome, count)| match outcome {
                    Outcome::Slow => format!(" ({count} slow)"),
                    _ => format!(", {count} {}", outcome.id().replace('_', " ")),
                },
            );
        let line = match total {
            _ if tally.uncounted.contains(target) => {
                format!(
                    "{} looked wrong{}; under --pod, the others are not counted",
                    counted(total, "connection"),
                    others.collect::<String>()
                )
            }
            0 => "no connections seen".to_owned(),
            _ => format!(
                "{} of {} worked{}",
                [Outcome::Ok, Outcome::Slow].iter().filter_map(|outcome| counts.get(outcome)).sum::<u64>(),
                counted(total, "connection"),
                others.collect::<String>()
            ),
        };
        text += &format!("  {:15} {line}\n", target.title());
        if let Some(timed) = tally.timed.get(target) {
            let worst = (timed.slow > 0).then(|| {
                format!(", and the worst took {}", span(Duration::from_millis(timed.worst_ms as u64)))
            });
            let all = counted(timed.requests.max(timed.slow), "request");
            text +=
                &format!("  {:15} {} of {all} reached --slow{}\n", "", timed.slow, worst.unwrap_or_default());
        }
    }
    text += &imds_v1(tally);
    let unlisted = (tally.findings + tally.expected).saturating_sub(MAX_FINDINGS_LISTED as u64);
    let remarks = [
        (unlisted > 0 && !has_table).then(|| format!("{unlisted} more findings are shown above.")),
        (tally.connections() == 0 && !tally.outcomes.is_empty() && tally.uncounted.is_empty()).then(|| {
            "Nothing tried a target, so nothing is proved. `probe check` makes its own requests.".to_owned()
        }),
        (tally.with_outcome(Outcome::Slow) > 0 && tally.timed.is_empty())
            .then(|| "With --slow 500ms, probe says where the time of a slow request goes.".to_owned()),
        (tally.untimed > 0)
            .then(|| format!("There was no room to time {}.", counted(tally.untimed, "more request"))),
        (tally.lost > 0).then(|| {
            format!(
                "{} were lost, so some failures may be missing or undiagnosed.",
                counted(tally.lost, "event")
            )
        }),
    ];
    text.extend(remarks.iter().flatten().chain(&tally.blind_spots).map(|remark| paragraph("", remark)));
    text.extend(
        tally
            .unmet_expectations()
            .iter()
            .map(|unmet| paragraph("", &format!("--expect {unmet} matched nothing."))),
    );
    let unexpected = tally.listed.iter().map(|listed| &listed.finding).filter(|finding| !finding.expected);
    let causes: std::collections::BTreeSet<&str> =
        unexpected.map(|finding| finding.diagnosis.cause().id()).collect();
    let causes =
        if causes.is_empty() { String::new() } else { format!(" ({})", listed(&Vec::from_iter(causes))) };
    let last = format!(
        "Summary after {:.1} s: {}{causes}.{}",
        watched.as_secs_f64(),
        counted(tally.findings, "finding"),
        verdict_line.map(|line| format!(" {line}")).unwrap_or_default()
    );
    text + &style.strong(paragraph("", &last).trim_end()) + "\n"
}
