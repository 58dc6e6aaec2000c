//! Keeps the output in docs/guide.md true.
//!
//! A block that follows `<!-- replay NAME... -->` must be what those recordings replay to. A line `...` stands for
//! any number of lines.

use std::process::Command;

fn replay(names: &str) -> String {
    let word = |name: &str| {
        if name.starts_with("--") { name.to_owned() } else { format!("tests/recordings/{name}.jsonl.gz") }
    };
    let output = Command::new(env!("CARGO_BIN_EXE_probe"))
        .env_clear()
        .envs([("PATH", "tests/ec2"), ("ANSWERS", "tests/ec2/answers.json")])
        .arg("replay")
        .args(names.split(' ').map(word))
        .output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
fn the_guide_shows_real_output() {
    let guide = include_str!("../../docs/guide.md");
    let blocks: Vec<&str> = guide.split("<!-- replay ").skip(1).collect();
    assert_eq!(
        blocks.len(),
        guide.matches("```text").count(),
        "each block of output must name its recordings"
    );
    for block in blocks {
        let (names, rest) = block.split_once(" -->\n```text\n").unwrap();
        let (shown, output) = (rest.split_once("```").unwrap().0, replay(names));
        let mut unread = output.as_str();
        for part in shown.split("...\n").map(|part| part.trim_end_matches(' ')) {
            let found = unread.split_once(part);
            unread =
                found.unwrap_or_else(|| panic!("the guide shows\n{part}\nbut {names} gives\n{output}")).1;
        }
    }
}
