//! A recording leaves out what worked. Its replay must not show that.

use std::{fs, io::Cursor, path::Path};

use probe_core::Engine;
use probe_model::{
    exchange::Effect,
    recording::{FORMAT, Header},
};

use super::{Detail, Recording, ReplayItem, Source};
use crate::report::{Tally, json};

/// All that JSON would say of a run.
#[derive(Default)]
struct Said {
    findings: String,
    tally: Tally,
}

impl Said {
    fn take(&mut self, heard: ReplayItem) {
        let ReplayItem::Effect(effect) = heard else { return };
        self.tally.count(effect);
        if let Effect::Finding { finding, .. } | Effect::Announced(finding) = effect {
            self.findings += &json::finding(finding);
        }
    }

    fn text(&self) -> String {
        format!("{}{}", self.findings, json::summary(&self.tally))
    }
}

/// The older recordings hold every event of a real run, so they can stand in for the kernel.
#[test]
fn what_is_kept_of_each_run_replays_as_the_whole_does() {
    let (mut differing, mut sizes) = (Vec::new(), (0, 0));
    for file in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recordings")).unwrap() {
        let path = file.unwrap().path();
        let mut recording = Source::File(path.clone()).open().unwrap();
        if recording.header.probe_recording >= 5 {
            continue;
        }
        let (mut whole, mut kept) = (Said::default(), Said::default());
        let engine = Engine::recording(recording.header.settings.clone());
        let (_, mut engine) = recording
            .run(engine, None, |heard| {
                sizes.0 += usize::from(matches!(heard, ReplayItem::Input(_)));
                whole.take(heard);
            })
            .unwrap();
        let (header, records) =
            (Header { probe_recording: FORMAT, ..recording.header }, engine.take_records());
        let mut text = serde_json::to_string(&header).unwrap();
        records.iter().for_each(|input| text += &format!("\n{}", serde_json::to_string(input).unwrap()));
        sizes.1 += records.len();
        Recording::read(Cursor::new(text), &path)
            .unwrap()
            .replay(Detail::default(), |heard| kept.take(heard))
            .unwrap();
        if whole.text() != kept.text() {
            eprintln!("{}\n{}{}", path.display(), whole.text(), kept.text());
            differing.push(path.file_name().unwrap().to_owned());
        }
    }
    assert!(differing.is_empty() && 0 < sizes.1 && sizes.1 < sizes.0, "{differing:#?} {sizes:?}");
}
