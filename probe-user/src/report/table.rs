//! The pod-by-target table of `probe check`.

use std::collections::BTreeSet;

use probe_model::{
    finding::{CheckResult, Outcome},
    target::TargetName,
    text::printable,
};

use super::layout::Style;

const CELL: usize = 23;
const COLUMNS: usize = 3;
const NAME: usize = 100 - COLUMNS * CELL;

fn cell(result: &CheckResult, style: Style) -> String {
    let word = match (result.outcome, result.cause) {
        (Outcome::Failed, Some(cause)) => cause.id(),
        (Outcome::Abandoned, _) => "skipped",
        (Outcome::NotOffered, _) => "not offered",
        (outcome, _) => outcome.id(),
    };
    let padded = format!("{word:width$} ", width = CELL - 1);
    match result.outcome {
        _ if result.is_failure() => style.bad(&padded),
        Outcome::Ok => style.good(&padded),
        _ => padded,
    }
}

/// `results` are in the order of their clients. Of several addresses of one target, the worst shows.
pub fn render(results: &[CheckResult], style: Style) -> String {
    let names = Vec::from_iter(BTreeSet::from_iter(results.iter().map(|result| &result.target)));
    names.chunks(COLUMNS).map(|names| columns(results, names, style)).collect()
}

/// A long name is cut at its start, since its end tells most.
fn head(name: &TargetName) -> String {
    let title: Vec<char> = name.title().chars().collect();
    match title.len() < CELL {
        true => format!("{:CELL$}", name.title()),
        false => format!("...{} ", String::from_iter(&title[title.len() + 4 - CELL..])),
    }
}

fn columns(results: &[CheckResult], names: &[&TargetName], style: Style) -> String {
    let heads: String = names.iter().map(|name| head(name)).collect();
    let mut text = style.strong(format!("{:NAME$}{heads}", "Client").trim_end()) + "\n";
    for row in results.chunk_by(|a, b| a.client.namespace == b.client.namespace) {
        let client = &row[0].client;
        let name =
            printable(&if client.host_network { "host".to_owned() } else { client.to_string() }).into_owned();
        let mut line = if name.chars().count() < NAME {
            format!("{name:NAME$}")
        } else {
            format!("{name}\n{:NAME$}", "")
        };
        for target in names {
            let cells = row.iter().filter(|result| result.target == **target);
            let worst = cells.max_by_key(|result| {
                (result.is_failure(), result.outcome != Outcome::NotOffered, result.outcome)
            });
            line += &worst.map_or(format!("{:CELL$}", "-"), |result| cell(result, style));
        }
        text += &format!("{}\n", line.trim_end());
    }
    text + "\n"
}
