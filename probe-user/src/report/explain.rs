//! The catalog, as `probe explain` prints it and as docs/causes.md holds it.

use probe_model::{
    finding::Outcome,
    words::{Cause, ERROR_STRINGS, Origin, Text},
};

use super::layout::paragraph;

fn causes() -> impl Iterator<Item = &'static Text> {
    Cause::ALL.iter().map(|cause| cause.text())
}

fn origins() -> impl Iterator<Item = &'static Text> {
    Origin::ALL.iter().map(|origin| origin.text())
}

pub fn list() -> String {
    let entry = |text: &Text| paragraph(&format!("  {:25}", text.id), text.summary);
    let errors = ERROR_STRINGS.iter().map(|(error, causes)| {
        format!(
            "  {error}\n{}",
            paragraph("      ", &causes.iter().map(|cause| cause.id()).collect::<Vec<_>>().join(", "))
        )
    });
    format!(
        "Causes\n{}\nOrigins\n{}\nFrom an error to its likely causes\n{}",
        causes().map(entry).collect::<String>(),
        origins().map(entry).collect::<String>(),
        errors.collect::<String>()
    )
}

/// The likely causes of an error message, by the most specific pattern that it fits.
fn of_error(message: &str) -> Option<String> {
    let message = message.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
    let fits = |pattern: &str| {
        let pattern = pattern.to_lowercase();
        pattern
            .split("...")
            .try_fold(message.as_str(), |rest, part| Some(rest.split_once(part.trim())?.1))
            .is_some()
    };
    let (pattern, causes) =
        ERROR_STRINGS.iter().filter(|(pattern, _)| fits(pattern)).max_by_key(|(pattern, _)| pattern.len())?;
    let entries = causes.iter().map(|cause| paragraph(&format!("  {:25}", cause.id()), cause.text().summary));
    Some(format!(
        "{pattern}\n\nThe likeliest causes come first.\n{}\n`probe check` on the pod's node tells which it is, and \
         `probe explain ID` says more.\n",
        entries.collect::<String>()
    ))
}

/// The long text of an id, an Event's reason, an outcome or an error message; or else the ids that it resembles.
pub fn one(id: &str) -> Result<String, Vec<&'static str>> {
    let letters = |text: &str| text.replace(|c: char| !c.is_alphanumeric(), "").to_lowercase();
    if let Some(outcome) = Outcome::ALL.iter().find(|outcome| letters(outcome.id()) == letters(id)) {
        return Ok(format!("{}\n\n{}", outcome.id(), paragraph("", outcome.meaning())));
    }
    let Some(text) = causes().chain(origins()).find(|text| letters(text.id) == letters(id)) else {
        if let Some(text) = of_error(id) {
            return Ok(text);
        }
        let resembles = |known: &&str| {
            id.split(['-', '_', ' ']).any(|word| word.len() > 2 && known.contains(&word.to_lowercase()))
        };
        return Err(causes().chain(origins()).map(|text| text.id).filter(resembles).collect());
    };
    Ok(format!(
        "{}\n\n{}\n{}\n{}",
        text.id,
        paragraph("", text.summary),
        paragraph("", text.background),
        paragraph("Fix: ", text.fix)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn markdown() -> String {
        let link = |cause: &Cause| format!("[`{0}`](#{0})", cause.id());
        let row = |(error, causes): &(&str, &[Cause])| {
            format!("| `{error}` | {} |\n", causes.iter().map(link).collect::<Vec<_>>().join(", "))
        };
        let entry = |text: &Text| {
            let verdict = paragraph("", &format!("**{}** {}", text.summary, text.background));
            format!("\n### {}\n\n{verdict}\n{}", text.id, paragraph("", &format!("**Fix.** {}", text.fix)))
        };
        format!(
            "<!-- Made from probe-user/crates/model/src/words. To update: UPDATE_DOCS=1 cargo test -->\n# Causes\n\n\
             `probe explain ID` prints the same texts. A finding adds its evidence, and commands for its node.\n\n\
             ## From an error to its likely causes\n\n| The log says | Likeliest first |\n|---|---|\n{}\n## How requests die\n{}\n## Origins: who set the node up that way\n{}",
            ERROR_STRINGS.iter().map(row).collect::<String>(),
            causes().map(entry).collect::<String>(),
            origins().map(entry).collect::<String>(),
        )
    }

    #[test]
    fn the_docs_hold_the_catalog() {
        let path = "../docs/causes.md";
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, markdown()).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == markdown(),
            "{path} is stale: UPDATE_DOCS=1 cargo test"
        );
    }

    #[test]
    fn logs_events_and_outcomes_are_understood_as_they_are_shown() {
        for (text, words) in [
            (
                "Get \"https://203.0.113.1:443/version\": dial tcp 203.0.113.1:443:\n i/o timeout",
                "veth-mac-stale",
            ),
            (
                "dial tcp: lookup db on 203.0.113.10:53: read udp 192.0.2.7:4->203.0.113.10:53: i/o timeout",
                "answer-late",
            ),
            ("operation error ec2imds: GetMetadata, canceled, context deadline exceeded", "imds-hop-limit"),
            ("ImdsHopLimit", "runs out of TTL"),
            ("not offered", "does not exist"),
        ] {
            assert!(one(text).unwrap().contains(words), "{text}");
        }
    }

    #[test]
    fn an_unknown_id_gets_suggestions() {
        assert_eq!(one("hop_limit"), Err(vec!["imds-hop-limit", "extra-hop"]));
    }
}
