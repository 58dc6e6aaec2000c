//! One JSON object per line. docs/reference.md lists the fields, which are kept for good.

use std::time::SystemTime;

use probe_model::{
    finding::{CheckResult, Connection, Finding},
    journal::Changed,
    recording::Ready,
    step::Step,
};
use serde_json::{Value, json};

use super::{Listed, Tally};

const SCHEMA: u32 = 1;

/// `type` comes first, for people who read the stream.
pub fn line(kind: &str, fields: &Value) -> String {
    // serde_json leaves these control characters as they are, and terminals obey them.
    let escape = |c: char| {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}') {
            format!("\\u{:04x}", c as u32)
        } else {
            c.to_string()
        }
    };
    format!("{{\"type\":\"{kind}\",{}\n", fields.to_string().chars().skip(1).map(escape).collect::<String>())
}

/// A finding that a daemon has served.
pub fn relayed(mut finding: Value) -> String {
    finding
        .as_object_mut()
        .and_then(|fields| fields.remove("type"))
        .map(|_| line("finding", &finding))
        .unwrap_or_default()
}

pub fn timestamp(time: Option<SystemTime>) -> Option<String> {
    use std::fmt::Write;
    let mut text = String::new();
    // A recording may hold any number, and RFC 3339 ends at the year 9999.
    write!(
        text,
        "{}",
        humantime::format_rfc3339_seconds(time.filter(|time| *time >= SystemTime::UNIX_EPOCH)?)
    )
    .ok()?;
    Some(text)
}

fn commands(steps: &[Step]) -> Vec<String> {
    steps.iter().map(|step| step.run.clone()).collect()
}

pub fn ready(ready: &Ready) -> String {
    line(
        "ready",
        &json!({ "schema": SCHEMA, "time": timestamp(ready.time), "node": ready.node, "targets": ready.targets, "hooks": ready.hooks }),
    )
}

pub fn changed(Changed { stamp, what }: &Changed) -> Value {
    let actor = stamp.actor.as_ref();
    json!({
        "time": timestamp(Some(stamp.time)),
        "what": what,
        "process": actor.map(|actor| &actor.process),
        "pid": actor.map(|actor| actor.pid),
        "parent": actor.map(|actor| &actor.parent),
        "owner": actor.map(|actor| &actor.owner),
    })
}

pub fn finding_fields(finding: &Finding) -> Value {
    let (diagnosis, text) = (&finding.diagnosis, finding.diagnosis.cause().text());
    let fix: Vec<String> = [diagnosis.fix()]
        .into_iter()
        .chain(finding.expect_hint())
        .chain(commands(&diagnosis.steps))
        .collect();
    json!({
        "cause": text.id,
        "time": timestamp(finding.time),
        "node": finding.node,
        "target": finding.target,
        "address": finding.address,
        "confidence": diagnosis.confidence,
        "expected": finding.expected,
        "client": finding.client,
        "server": diagnosis.server,
        "summary": diagnosis.summary(),
        "details": diagnosis.details(),
        "changed": diagnosis.changed.as_deref().map(changed),
        "path": finding.path,
        "evidence": diagnosis.evidence,
        "trail": diagnosis.trail_lines().collect::<Vec<_>>(),
        "fix": fix.join("\n"),
        "commands": commands(&diagnosis.steps),
        "steps": diagnosis.steps,
        "origin": diagnosis.origin.as_ref().map(|origin| json!({
            "id": origin.origin.id(),
            "confidence": origin.confidence,
            "summary": origin.summary(),
            "evidence": origin.evidence,
            "fix": ([vec![origin.fix()], commands(&origin.steps)].concat().join("\n")),
            "commands": commands(&origin.steps),
            "steps": origin.steps,
        })),
    })
}

pub fn finding(finding: &Finding) -> String {
    line("finding", &finding_fields(finding))
}

pub fn connection(connection: &Connection) -> String {
    let fields = json!({
        "target": connection.target,
        "address": connection.address,
        "client": connection.client,
        "outcome": connection.outcome,
        "cause": connection.cause.map(|cause| cause.id()),
        "seconds": connection.latency.map(|latency| latency.as_secs_f64()),
        "seconds_of": connection.latency.map(|_| connection.timed_part()),
        "exchange": connection.exchange(),
        "request_path": connection.request_path,
        "reply_path": connection.reply_path,
    });
    line("connection", &fields)
}

pub fn result(result: &CheckResult) -> String {
    let fields = json!({
        "target": result.target,
        "address": result.address,
        "client": result.client,
        "outcome": result.outcome,
        "cause": result.cause.map(|cause| cause.id()),
        "error": result.error,
    });
    line("result", &fields)
}

pub fn note(text: &str) -> String {
    line("note", &json!({ "text": text }))
}

/// The note about a late answer.
pub fn answered(text: &str, withdrawn: Option<&Finding>) -> String {
    line("note", &json!({ "text": text, "withdraws": withdrawn.map(identity) }))
}

/// What tells a finding from the others.
fn identity(finding: &Finding) -> Value {
    json!({
        "cause": finding.diagnosis.cause().id(),
        "target": finding.target,
        "address": finding.address,
        "client": finding.client,
    })
}

pub fn summary(tally: &Tally) -> String {
    let count = |listed: &Listed| {
        let mut fields = identity(&listed.finding);
        fields["count"] = listed.count.into();
        fields["first_seen"] = timestamp(listed.first_seen).into();
        fields["last_seen"] = timestamp(listed.last_seen).into();
        fields["worked_since"] = timestamp(listed.worked_since).into();
        fields
    };
    let mut fields = json!({
        "connections": tally.connections(),
        "findings": tally.findings,
        "expected": tally.expected,
        "lost_events": tally.lost,
        "targets": tally.outcomes,
        "imds_v1": tally.imds_v1.iter().map(|(client, count)| json!({ "client": client, "count": count })).collect::<Vec<_>>(),
        "counts": tally.listed.iter().map(count).collect::<Vec<_>>(),
    });
    for (name, list) in
        [("unmatched_expect", json!(tally.unmet_expectations())), ("uncounted", json!(tally.uncounted))]
    {
        if list != json!([]) {
            fields[name] = list;
        }
    }
    if !tally.timed.is_empty() {
        (fields["timed"], fields["untimed"]) = (json!(tally.timed), tally.untimed.into());
    }
    line("summary", &fields)
}
