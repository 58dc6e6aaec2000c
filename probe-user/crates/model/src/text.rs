//! Keeps text from the node harmless. Any pod can choose its process and interface names.

use std::{borrow::Cow, fmt::Write, hash::Hasher};

/// Escapes whatever could move a terminal's cursor, start a line or reorder one.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let escape = |c: char| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect::<String>().into()
}

fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One word of a shell command, safe to show and to paste.
pub fn shell_word(word: &str) -> Cow<'_, str> {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-+=.,:/@".contains(c)) {
        return word.into();
    }
    if !word.contains(is_unsafe) {
        return format!("'{}'", word.replace('\'', r"'\''")).into();
    }
    let mut quoted = String::from("$'");
    for byte in word.bytes() {
        if byte.is_ascii_alphanumeric() {
            quoted.push(byte.into());
        } else {
            _ = write!(quoted, "\\x{byte:02x}");
        }
    }
    (quoted + "'").into()
}

/// "1 pod", "2 pods".
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn listed(items: &[impl ToString]) -> String {
    const MOST: usize = 8;
    let shown: Vec<String> = items.iter().take(MOST).map(ToString::to_string).collect();
    match items.len().saturating_sub(MOST) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A hash for tags that outlive the process. Unlike the standard library's, it is the same in every release.
pub fn stable_hash(text: &str) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(text.as_bytes());
    hasher.finish()
}

#[cfg(test)]
#[expect(clippy::disallowed_types, reason = "only a shell can say what a shell reads")]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn escape_codes_and_newlines_become_visible() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), r"a\u{1b}[2J\nb\u{202e}é");
    }

    #[test]
    fn a_shell_reads_each_word_back_unchanged() {
        for word in ["eth0", "", "a b", "$(id)", "it's", "x\ny", "\x1b]0;'\x07", "`id`;*"] {
            let quoted = shell_word(word);
            assert_eq!(printable(&quoted), quoted);
            let output = Command::new("bash").args(["-c", &format!("printf %s {quoted}")]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), word);
        }
    }
}
