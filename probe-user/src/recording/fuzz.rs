//! Recordings, through the engine to the words of a finding; see [`crate::fuzz`].

use std::{io::Cursor, path::Path};

use probe_model::exchange::Effect;

use super::{Detail, Recording, ReplayItem};
use crate::report;

/// Gives how many findings there were, unless the recording was refused.
fn replay(bytes: &[u8]) -> Option<usize> {
    let mut findings = 0;
    let mut take = |effect: &Effect| {
        if let Effect::Finding { finding, .. } = effect {
            let words = report::in_both_formats(finding);
            assert!(!words.contains(|c: char| c.is_control() && c != '\n'), "{words:?}");
            findings += 1;
        }
    };
    Recording::read(Cursor::new(bytes.to_vec()), Path::new("fuzz"))
        .ok()?
        .replay(Detail { paths: true, passages: true, policies: None }, |heard| {
            if let ReplayItem::Effect(effect) = heard {
                take(effect)
            }
        })
        .ok()?;
    Some(findings)
}

/// A file given to `probe replay`.
pub fn recording(bytes: &[u8]) {
    replay(bytes);
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::Index};
    use serde_json::Value;

    use super::replay;

    const WHOLE: &str = include_str!("../../tests/format-1.jsonl");

    fn leaves(value: &mut Value) -> Vec<&mut Value> {
        match value {
            Value::Array(items) => items.iter_mut().flat_map(leaves).collect(),
            Value::Object(fields) => fields.values_mut().flat_map(leaves).collect(),
            leaf => vec![leaf],
        }
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(100))]

        #[test]
        fn a_recording_that_is_cut_after_its_header_replays(at in WHOLE.find('\n').unwrap()..WHOLE.len()) {
            prop_assert!(replay(&WHOLE.as_bytes()[..at]).is_some());
        }

        #[test]
        fn extreme_values_and_any_order_replay(edits in prop::collection::vec(any::<(Index, Index, u8)>(), 1..200)) {
            let mut lines: Vec<Value> = WHOLE.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            for (line, other, how) in edits {
                let (inputs, count) = (&mut lines[1..], WHOLE.lines().count() - 1);
                let mut edited = line.get(inputs).clone();
                match other.get_mut(&mut leaves(&mut edited)) {
                    _ if how < 16 => inputs.swap(line.index(count), other.index(count)),
                    Value::Number(number) => *number = (u64::MAX >> [0, 32, 48, 56, 63][how as usize % 5]).into(),
                    Value::Bool(flag) => *flag = !*flag,
                    Value::String(text) => *text = "\x1b[2J\n'".to_owned(),
                    _ => {}
                }
                if how >= 16 && serde_json::from_value::<probe_model::exchange::Input>(edited.clone()).is_ok() {
                    *line.get_mut(inputs) = edited;
                }
            }
            let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
            prop_assert!(replay(text.as_bytes()).is_some());
        }
    }
}
