//! The findings that daemons serve as JSON, as text. A daemon may be of another release, so all is optional.

use std::time::Duration;

use serde_json::Value;

use super::{
    layout::{self, Style, paragraph},
    text::{INDENT, headline, section},
};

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
    const MOST_LISTED: usize = 20;
    let (style, mut groups) = (Style::for_stdout(), Vec::<Vec<&Value>>::new());
    let fault = |finding: &Value| {
        [&finding["cause"], &finding["target"], &finding["origin"]["id"], &finding["expected"]]
            .map(Value::clone)
    };
    for finding in findings.iter().rev() {
        match groups.iter_mut().find(|group| fault(group[0]) == fault(finding)) {
            Some(group) => group.push(finding),
            None => groups.push(vec![finding]),
        }
    }
    let explain = |group: &Vec<&Value>| {
        let (latest, printable) = (group[0], |words: &str| probe_model::text::printable(words).into_owned());
        let verdict = if latest["expected"] == true { style.strong("NOTE") } else { style.bad("FAIL") };
        let subject = printable(&format!("{} {}", text(&latest["target"]), text(&latest["address"])));
        let mut when: Vec<String> =
            group.iter().take(MOST_LISTED).map(|finding| occurrence(finding)).collect();
        when.extend((group.len() > MOST_LISTED).then(|| format!("and {} more", group.len() - MOST_LISTED)));
        let advice = |part: &Value| Vec::from_iter(text(&part["fix"]).lines().next().map(str::to_owned));
        [
            headline(&verdict, &subject, &printable(text(&latest["cause"])), style),
            paragraph(INDENT, text(&latest["summary"])) + "\n",
            section("when", &when, paragraph),
            section("proof", &texts(&latest["evidence"]), paragraph),
            section("fix", &advice(latest), paragraph),
            section("run", &texts(&latest["commands"]), layout::command),
            section(
                "origin",
                &Vec::from_iter(latest["origin"]["summary"].as_str().map(str::to_owned)),
                paragraph,
            ),
            section("for good", &advice(&latest["origin"]), paragraph),
            section("run", &texts(&latest["origin"]["commands"]), layout::command),
        ]
        .concat()
            + "\n"
    };
    groups.iter().rev().map(explain).collect()
}
