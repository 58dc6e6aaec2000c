//! Replays the recordings of the lab's scenarios, and compares text and JSON with what they gave before.
//!
//! `UPDATE_EXPECT=1 cargo test` rewrites the snapshots. Read their diff as an operator would.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use expect_test::expect_file;
use libtest_mimic::{Arguments, Trial};

fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(name)
}

fn names_in(name: &str, ending: &str) -> BTreeSet<String> {
    let files =
        fs::read_dir(folder(name)).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    files.map(|file| file.strip_suffix(ending).unwrap().to_owned()).collect()
}

fn replay(name: &str, format: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_probe"))
        .env_clear()
        .current_dir(folder("recordings"))
        .args(["replay", "--output", format, &format!("{name}.jsonl.gz")])
        .output()
        .unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    format!("{}{}\n", String::from_utf8(output.stdout).unwrap(), output.status)
}

fn main() -> ExitCode {
    let recordings = names_in("recordings", ".jsonl.gz");
    let mut trials = Vec::from_iter(recordings.iter().cloned().map(|name| {
        Trial::test(name.clone(), move || {
            let both = format!("{}\n{}", replay(&name, "text"), replay(&name, "json"));
            expect_file![folder("snapshots").join(format!("{name}.txt"))].assert_eq(&both);
            Ok(())
        })
    }));
    trials.push(Trial::test("every_snapshot_has_its_recording", move || {
        assert_eq!(Vec::from_iter(names_in("snapshots", ".txt").difference(&recordings)), [&""; 0]);
        Ok(())
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
