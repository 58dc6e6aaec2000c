//! `probe replay` on a recording of format 1, as it was made and as bug reports deliver it.

use std::{
    fs::File,
    io::Write,
    process::{Command, Output},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use tempfile::NamedTempFile;

/// Made in the lab. Never regenerate it: it stands for the files that users already have.
const FORMAT_1: &str = include_str!("format-1.jsonl");
const FINDINGS: [&str; 3] = ["imds-hop-limit", "firewall-drop", "veth-mac-stale/udev-mac-policy"];

fn replay_file(file: &NamedTempFile) -> Output {
    Command::new(env!("CARGO_BIN_EXE_probe"))
        .args(["replay", "--output=json"])
        .arg(file.path())
        .output()
        .unwrap()
}

fn replay(bytes: &[u8]) -> Output {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    replay_file(&file)
}

fn findings(output: &Output) -> Vec<String> {
    let lines = String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    let ids = |line: &Value| {
        [&line["cause"], &line["origin"]["id"]]
            .into_iter()
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join("/")
    };
    lines.iter().filter(|line| line["type"] == "finding").map(ids).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn assert_refused(output: &Output, words: &str) {
    let said = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(output.status.code() == Some(2) && said.contains(words), "wanted `{words}`: {said}");
}

#[test]
fn format_1_still_gives_its_findings() {
    let output = replay(FORMAT_1.as_bytes());
    assert_eq!((findings(&output), output.status.code()), (FINDINGS.map(String::from).into(), Some(1)));
}

#[test]
fn gzip_and_windows_change_nothing() {
    let windows = format!("\u{feff}{}\r\n", FORMAT_1.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    for form in [
        &gzip(FORMAT_1.as_bytes()),
        windows.as_bytes(),
        format!("```json\n{FORMAT_1}```\n").as_bytes(),
        &little,
        &big,
        &gzip(&little),
        FORMAT_1.trim_end().as_bytes(),
    ] {
        assert_eq!(replay(form).stdout, replay(FORMAT_1.as_bytes()).stdout);
    }
}

#[test]
fn a_cut_file_gives_only_findings_that_the_whole_one_has() {
    let header = FORMAT_1.find('\n').unwrap() + 1;
    for length in (header..FORMAT_1.len()).step_by(FORMAT_1.len() / 60) {
        let output = replay(&FORMAT_1.as_bytes()[..length]);
        assert!(matches!(output.status.code(), Some(0 | 1)), "cut at {length}: {output:?}");
        let found = findings(&output);
        assert!(
            found.iter().all(|id| FINDINGS.iter().any(|whole| whole.starts_with(id))),
            "cut at {length}: {found:?}"
        );
    }
    let packed = gzip(FORMAT_1.as_bytes());
    assert_eq!(findings(&replay(&packed[..packed.len() * 9 / 10]))[0], FINDINGS[0]);
}

#[test]
fn a_cut_line_may_gain_a_newline_or_a_fence() {
    for length in FORMAT_1.len() / 2..FORMAT_1.len() / 2 + 12 {
        let cut = &FORMAT_1[..length];
        let plain = replay(cut.as_bytes());
        for ending in ["\n", "\r\n\r\n", "\n```\n", "```\n"] {
            let output = replay(format!("{cut}{ending}").as_bytes());
            assert_eq!((&output.stdout, output.status), (&plain.stdout, plain.status), "{length} {ending:?}");
        }
    }
}

#[test]
fn other_files_are_refused_by_name() {
    let newer = FORMAT_1.replacen(r#""probe_recording":1"#, r#""probe_recording":99"#, 1);
    let damaged = FORMAT_1.replacen("\n{", "\n{{", 1);
    for (bytes, words) in [
        (&b""[..], "it is empty"),
        (b"\xd4\xc3\xb2\xa1\x02\0\x04\0", "not a probe recording"),
        (b"PK\x03\x04", "zip archive"),
        (b"{\"type\":\"ready\"}\n", "JSON output"),
        (newer.as_bytes(), "use a newer probe"),
        (damaged.as_bytes(), "line 2 is damaged"),
        (&gzip(&vec![b'x'; 2 << 20]), "longer than 1 MiB"),
    ] {
        assert_refused(&replay(bytes), words);
    }
}

#[test]
fn an_oversized_file_is_refused_unread() {
    let file = NamedTempFile::new().unwrap();
    File::set_len(file.as_file(), 1 << 40).unwrap();
    assert_refused(&replay_file(&file), "larger than 256 MiB");
}

#[test]
fn a_pipe_may_be_named_like_a_file() {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(FORMAT_1.as_bytes()).unwrap();
    let script = r#"cat "$1" | "$0" replay --output=json /dev/stdin"#;
    let output = Command::new("sh")
        .args(["-c", script, env!("CARGO_BIN_EXE_probe")])
        .arg(file.path())
        .output()
        .unwrap();
    assert_eq!(findings(&output), FINDINGS);
}

#[test]
fn copies_end_to_end_are_one_recording() {
    let cut = &FORMAT_1[..FORMAT_1.len() / 2];
    for both in [FORMAT_1.repeat(2), format!("{cut}{FORMAT_1}"), format!("{FORMAT_1}\u{feff}{FORMAT_1}")] {
        let (output, summary) = (replay(both.as_bytes()), |output: &Output| {
            output.stdout.rsplit(|byte| *byte == b'\n').nth(1).map(<[u8]>::to_vec)
        });
        assert_eq!(
            (findings(&output), summary(&output)),
            (FINDINGS.map(String::from).into(), summary(&replay(FORMAT_1.as_bytes())))
        );
    }
}
