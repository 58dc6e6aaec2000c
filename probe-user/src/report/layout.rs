//! Colour, and wrapping to 100 columns.

use std::io::IsTerminal;

use anstyle::AnsiColor;
use probe_model::text::printable;

pub const WIDTH: usize = 100;

#[derive(Clone, Copy, Default)]
pub struct Style {
    colour: bool,
}

impl Style {
    pub fn for_stdout() -> Self {
        Self {
            colour: std::io::stdout().is_terminal()
                && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        }
    }

    fn paint(self, style: anstyle::Style, text: &str) -> String {
        if self.colour { format!("{style}{text}{style:#}") } else { text.to_owned() }
    }

    pub fn bad(self, text: &str) -> String {
        self.paint(AnsiColor::Red.on_default().bold(), text)
    }

    pub fn good(self, text: &str) -> String {
        self.paint(AnsiColor::Green.on_default(), text)
    }

    pub fn strong(self, text: &str) -> String {
        self.paint(anstyle::Style::new().bold(), text)
    }
}

/// Wraps `text` under a hanging `label`. Whatever is in the text stays text.
pub fn paragraph(label: &str, text: &str) -> String {
    let indent = " ".repeat(label.chars().count());
    let options = textwrap::Options::new(WIDTH)
        .initial_indent(label)
        .subsequent_indent(&indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options) + "\n"
}

/// Joins `parts` with spaces, and starts a new line, after `ending`, where one would not fit.
fn flow<'a>(label: &str, parts: impl Iterator<Item = &'a str>, ending: &str) -> String {
    let indent = label.chars().count();
    let (mut text, mut column) = (label.to_owned(), indent);
    for (index, part) in parts.map(printable).enumerate() {
        let width = part.chars().count();
        if index > 0 && column + 1 + width + ending.len() > WIDTH {
            text += &format!("{ending}\n{:indent$}  ", "");
            column = indent + 2;
        } else if index > 0 {
            text.push(' ');
            column += 1;
        }
        text += &part;
        column += width;
    }
    text + "\n"
}

/// Joins the hops with arrows. One that ends the path begins with `X` instead.
pub fn path(label: &str, hops: &[impl ToString]) -> String {
    let arrow = |(index, hop): (usize, String)| {
        if index == 0 || hop.starts_with("X ") { hop } else { format!("--> {hop}") }
    };
    let parts: Vec<String> = hops.iter().map(ToString::to_string).enumerate().map(arrow).collect();
    if parts.is_empty() { String::new() } else { flow(label, parts.iter().map(String::as_str), "") }
}

/// Breaks a command only between its words, with backslashes, so that it can still be pasted.
pub fn command(label: &str, line: &str) -> String {
    let (mut quote, mut escaped) = (None, false);
    let words = line.split(|c| {
        let is_break = c == ' ' && quote.is_none() && !escaped;
        if !std::mem::replace(&mut escaped, c == '\\' && quote.is_none()) && matches!(c, '\'' | '"') {
            quote = if quote == Some(c) { None } else { quote.or(Some(c)) };
        }
        is_break
    });
    flow(label, words, " \\")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_command_still_means_the_same_to_a_shell() {
        let line = format!("printf '%s|' {} 'a b'\\''c d' \"e f\"", "word ".repeat(40));
        let wrapped = command("      ", line.replace("  ", " ").as_str());
        assert!(wrapped.lines().count() > 2 && wrapped.lines().all(|line| line.len() <= WIDTH));
        let run =
            |script: &str| std::process::Command::new("sh").args(["-c", script]).output().unwrap().stdout;
        assert_eq!(run(&wrapped), run(&line));
    }
}
