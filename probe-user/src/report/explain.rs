//! The catalog, as `probe explain` prints it and as docs/causes.md holds it.

use probe_model::{
    finding::Outcome,
    words::{Cause, KNOWN_ERRORS, KnownError, Origin, Text},
};

use super::{layout::paragraph, log_line};

fn causes() -> impl Iterator<Item = &'static Text> {
    Cause::ALL.iter().map(|cause| cause.text())
}

fn origins() -> impl Iterator<Item = &'static Text> {
    Origin::ALL.iter().map(|origin| origin.text())
}

pub fn list() -> String {
    let entry = |text: &Text| paragraph(&format!("  {:25}", text.id), text.summary);
    let errors = KNOWN_ERRORS.iter().map(|KnownError { texts, causes }| {
        format!(
            "{}{}",
            paragraph("  ", &texts.join(" | ")),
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

/// The likely causes of an error message, and the command that tells which it is.
fn of_error(message: &str) -> Option<String> {
    let message = message.split_whitespace().collect::<Vec<_>>().join(" ");
    let Some((error, text)) = log_line::recognise(&message) else {
        let command = log_line::check_command(&message)?;
        return Some(format!(
            "probe does not know this error. To see whether the network is at fault, run this on the client's node:\n\n  {command}\n"
        ));
    };
    let entries =
        error.causes.iter().map(|cause| paragraph(&format!("  {:25}", cause.id()), cause.text().summary));
    let usual = if error.causes.iter().all(|cause| cause.is_of_cluster()) {
        "probe check --cluster"
    } else {
        "probe check"
    };
    Some(format!(
        "{text}\n\nThe likeliest causes come first, and `probe explain ID` says more of each.\n{}\n\
         To tell which it is, run this on the client's node:\n\n  {}\n",
        entries.collect::<String>(),
        log_line::check_command(&message).unwrap_or(usual.to_owned())
    ))
}

/// The long text of an id, an Event's reason, an outcome or an error message; or else the ids that it is a part of.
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
            let is_part = |word: &str| known.split('-').any(|own| own.eq_ignore_ascii_case(word));
            id.split(['-', '_', ' ']).all(is_part)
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
        let row = |KnownError { texts, causes }: &KnownError| {
            format!(
                "| `{}` | {} |\n",
                texts.join("`, `"),
                causes.iter().map(link).collect::<Vec<_>>().join(", ")
            )
        };
        let entry = |text: &Text| {
            let verdict = paragraph("", &format!("**{}** {}", text.summary, text.background));
            format!("\n### {}\n\n{verdict}\n{}", text.id, paragraph("", &format!("**Fix.** {}", text.fix)))
        };
        format!(
            "<!-- Made from probe-user/crates/model/src/words. To update: UPDATE_DOCS=1 cargo test -->\n# Causes\n\n\
             `probe explain ID` prints the same texts. A finding adds its evidence, and commands for its node.\n\n\
             ## From an error to its likely causes\n\n| The log says | Likeliest first |\n|---|---|\n{}\n## How requests die\n{}\n## Origins: who set the node up that way\n{}",
            KNOWN_ERRORS.iter().map(row).collect::<String>(),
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
    fn only_an_id_that_has_all_the_words_is_suggested() {
        assert_eq!(one("hop_limit"), Err(vec!["imds-hop-limit"]));
        assert_eq!(one("node is not ready"), Err(vec![]));
    }
}
