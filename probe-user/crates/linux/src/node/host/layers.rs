//! systemd's rules for configuration that is spread over several folders.

use std::collections::BTreeMap;

use probe_model::host::Quote;

use crate::node::root::HostRoot;

/// Of two files with one name, the one in the earlier folder counts.
const ROOTS: [&str; 5] = ["etc", "run", "usr/local/lib", "usr/lib", "lib"];
const MAX_QUOTE_CHARS: usize = 200;

pub struct ConfigFile {
    pub name: String,
    path: String,
    text: String,
}

impl HostRoot {
    /// The files in `folder` of every root, in the order of their names. One that is empty or a link to
    /// `/dev/null` still masks its namesakes.
    pub(super) fn layered(&self, folder: &str, suffix: &str) -> Vec<ConfigFile> {
        let mut paths = BTreeMap::new();
        for root in ROOTS {
            for name in self
                .list(&format!("{root}/{folder}"))
                .into_iter()
                .filter(|name| name.ends_with(suffix) && !name.starts_with('.'))
            {
                paths.entry(name.clone()).or_insert(format!("{root}/{folder}/{name}"));
            }
        }
        paths.into_values().map(|path| self.config_file(&path)).collect()
    }

    pub(super) fn config_file(&self, path: &str) -> ConfigFile {
        let name = path.rsplit('/').next().unwrap_or_default().to_owned();
        ConfigFile { name, path: format!("/{path}"), text: self.read(path).unwrap_or_default() }
    }
}

impl ConfigFile {
    /// The lines that are neither blank nor comments, as quotes whose `value` is the whole line.
    pub fn lines(&self) -> impl Iterator<Item = Quote> {
        // systemd ends a line at a lone carriage return too.
        let lines = self.text.lines().flat_map(|line| line.split('\r')).map(str::trim).enumerate();
        lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(['#', ';'])).map(|(index, line)| {
            Quote {
                path: self.path.clone(),
                line: index + 1,
                text: line.chars().take(MAX_QUOTE_CHARS).collect(),
                value: line.to_owned(),
            }
        })
    }

    /// The section, key and value of each assignment in a unit-style file.
    pub fn assignments(&self) -> Vec<(String, String, Quote)> {
        let (mut section, mut found, mut lines) = (String::new(), Vec::new(), self.lines());
        while let Some(mut quote) = lines.next() {
            while let Some(start) = quote.value.strip_suffix('\\') {
                quote.value.truncate(start.len());
                quote.value += &lines.next().map(|next| format!(" {}", next.value)).unwrap_or_default();
            }
            if let Some(name) = quote.value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                section = name.to_owned();
            } else if let Some((key, value)) = quote.value.split_once('=') {
                found.push((
                    section.clone(),
                    key.trim().to_owned(),
                    Quote { value: value.trim().to_owned(), ..quote.clone() },
                ));
            }
        }
        found
    }
}

/// As `fnmatch` with `FNM_PATHNAME`.
pub fn glob_matches(pattern: &str, text: &str) -> bool {
    let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    glob::Pattern::new(&pattern.replace("[^", "[!")).is_ok_and(|pattern| pattern.matches_with(text, options))
}
