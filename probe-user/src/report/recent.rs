//! The findings that daemons serve as JSON, as text. A daemon may be of another release, so all is optional.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::{
    card::{Card, Remedy, change_line},
    layout::Style,
};

const MOST_LISTED: usize = 20;

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn texts(value: &Value) -> Vec<String> {
    value.as_array().into_iter().flatten().map(|item| text(item).to_owned()).collect()
}

fn occurrence(finding: &Value) -> String {
    let client = finding["client"]["pod"].as_str().unwrap_or(text(&finding["client"]["ip"]));
    let ago = humantime::format_duration(Duration::from_secs(finding["seconds_ago"].as_u64().unwrap_or(0)));
    format!(
        "{client} on {}: {} times since {}, the last {ago} ago",
        text(&finding["node"]),
        finding["count"],
        text(&finding["time"])
    )
}

/// One fault is explained once, by its latest finding.
pub fn render(findings: &[Value]) -> String {
    let (style, mut groups) = (Style::for_stdout(), Vec::<Vec<&Value>>::new());
    let fault = |finding: &Value| {
        [
            &finding["cause"],
            &finding["target"],
            &finding["origin"]["id"],
            &finding["expected"],
            &finding["changed"]["parent"],
        ]
        .map(Value::clone)
    };
    for finding in findings.iter().rev() {
        match groups.iter_mut().find(|group| fault(group[0]) == fault(finding)) {
            Some(group) => group.push(finding),
            None => groups.push(vec![finding]),
        }
    }
    groups.iter().rev().map(|group| card(group).render(style)).collect()
}

fn card(group: &[&Value]) -> Card {
    let (latest, origin) = (group[0], &group[0]["origin"]);
    let mut when: Vec<String> = group.iter().take(MOST_LISTED).map(|finding| occurrence(finding)).collect();
    when.extend((group.len() > MOST_LISTED).then(|| format!("and {} more", group.len() - MOST_LISTED)));
    Card {
        is_expected: latest["expected"] == true,
        is_inferred: latest["confidence"] == "inferred",
        subject: format!("{} {}", text(&latest["target"]), text(&latest["address"])),
        cause: text(&latest["cause"]).to_owned(),
        summary: text(&latest["summary"]).to_owned(),
        when,
        slow: (latest["cause"] == "slow").then(|| latest["details"].clone()),
        path: texts(&latest["path"]),
        proof: texts(&latest["evidence"]),
        changed: change_line(&latest["changed"]),
        origin: Vec::from_iter(origin["summary"].as_str().map(str::to_owned)),
        fix: remedy(latest),
        for_good: remedy(origin),
        ..Card::default()
    }
}

/// In JSON, `fix` is the advice and then the commands, one on each line.
fn remedy(fields: &Value) -> Remedy {
    Remedy {
        advice: Vec::from_iter(text(&fields["fix"]).lines().next().map(str::to_owned)),
        steps: Vec::deserialize(&fields["steps"]).unwrap_or_default(),
    }
}
