//! Joining and grouping the recordings of a thousand nodes, which are generated from those of real pairs.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    process::Command,
    time::Instant,
};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use nix::sys::{
    resource::{UsageWho, getrusage},
    signal::Signal,
};
use serde_json::Value;

use super::judge;
use crate::lab::{Lab, far_node::RECORDINGS, probe::binary};

const PAIRS: u64 = 500;
const FAILING_PAIRS: u64 = 12;
const PODS: u8 = 30;

/// A check on one node, while its server's node records.
fn record_pair(lab: &Lab) -> Result<[String; 2]> {
    let far = lab.record_far_node()?;
    lab.check(&["--record", RECORDINGS[0]])?;
    far.stop(Signal::SIGINT)?;
    Ok([fs::read_to_string(RECORDINGS[0])?, fs::read_to_string(RECORDINGS[1])?])
}

/// Gives each pair sequence numbers of its own. Their addresses stay, which is the join's worst case.
fn shift(value: &mut Value, pair: u64) {
    for (name, field) in value.as_object_mut().into_iter().flatten() {
        match (name.as_str(), field.as_u64()) {
            ("seq" | "ack" | "first_seq" | "unacked" | "send_next" | "receive_next", Some(number)) => {
                *field = ((number + pair * 1_000_003) as u32).into();
            }
            _ => shift(field, pair),
        }
    }
}

pub fn measure(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.dns_endpoint(lab.at.resolver())?;
    (1..PODS)
        .try_for_each(|number| lab.routed_pod(&format!("pod{number}"), lab.at.pod(10 + number)).map(drop))?;
    let healthy = record_pair(lab)?;
    lab.sh("far", "$IPTABLES -P FORWARD DROP")?;
    let failing = record_pair(lab)?;
    let mut replay = Command::new(binary()?);
    replay.arg("replay");
    for pair in 0..PAIRS {
        for (side, text) in (if pair < FAILING_PAIRS { &failing } else { &healthy }).iter().enumerate() {
            let path = format!("/run/{pair}-{side}.jsonl.gz");
            let mut file = BufWriter::new(GzEncoder::new(File::create(&path)?, Compression::fast()));
            for line in text.replace("\"node-", &format!("\"node-{pair}")).lines() {
                let mut input = serde_json::from_str(line)?;
                shift(&mut input, pair);
                writeln!(file, "{input}")?;
            }
            replay.arg(path);
        }
    }
    let started = Instant::now();
    let report = String::from_utf8(replay.output()?.stdout)?;
    ensure!(report.contains(&format!("fails on {FAILING_PAIRS} nodes")), "{report}");
    println!("A pair's recordings have {} KiB", healthy.concat().len() >> 10);
    judge("seconds to join 1,000 nodes", started.elapsed().as_secs_f64(), 10.0);
    judge("peak MiB", getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss() as f64 / 1024.0, 500.0);
    Ok(())
}
