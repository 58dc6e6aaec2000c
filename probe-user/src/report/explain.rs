//! The catalog, as `probe explain` prints it and as docs/causes.md holds it.

use super::layout::paragraph;
use crate::catalog::{Cause, ERROR_STRINGS, Origin, Text};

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

/// The long text of `id`, or else the ids that it resembles.
pub fn one(id: &str) -> Result<String, Vec<&'static str>> {
    let Some(text) = causes().chain(origins()).find(|text| text.id.eq_ignore_ascii_case(id)) else {
        let resembles = |own: &&str| {
            id.split(['-', '_', ' ']).any(|word| word.len() > 2 && own.contains(&word.to_lowercase()))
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
            "<!-- Made from probe-user/src/catalog. To update: UPDATE_DOCS=1 cargo test -->\n# Causes\n\n\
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
    fn an_unknown_id_gets_suggestions() {
        assert_eq!(one("hop_limit"), Err(vec!["imds-hop-limit", "extra-hop"]));
    }
}
