//! The workstation's side of the protocol, against scripted nodes on in-memory channels and a paused clock.

use std::{fs, time::Duration};

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, DuplexStream, duplex, split},
    time::{Instant, sleep},
};

use super::{
    agent_link::AgentLink,
    barrier::{Barrier, Stage},
    store::Folders,
};
use crate::{
    plan::{Plan, Work},
    protocol::{FromNode, HEARTBEAT, Hello, encode},
};

const DURATION: Duration = Duration::from_secs(100);

/// What a scripted node does next.
#[derive(Clone)]
enum Act {
    Say(String),
    /// Reads up to the frame that starts so.
    Await(&'static str),
    /// With heartbeats.
    Work(Duration),
    Hang,
}

fn say(frame: &FromNode) -> Act {
    Act::Say(encode(frame).unwrap())
}

fn beginning(time_to_start: Duration) -> Vec<Act> {
    let (hello, header) =
        (Act::Say(encode(&Hello::ours()).unwrap()), say(&FromNode::Recorded("first\n".into())));
    vec![
        hello,
        Act::Await(r#"{"start""#),
        Act::Work(time_to_start),
        header,
        say(&FromNode::Ready),
        Act::Await(r#"{"go""#),
    ]
}

fn ending() -> Vec<Act> {
    vec![
        say(&FromNode::Done),
        Act::Await(r#""stop""#),
        say(&FromNode::Recorded("last\n".into())),
        say(&FromNode::Ended(None)),
    ]
}

/// Gives when each awaited frame came.
async fn play(stream: DuplexStream, script: Vec<Act>) -> Vec<u64> {
    let ((input, mut output), started, mut times) = (split(stream), Instant::now(), Vec::new());
    let (mut lines, alive) = (BufReader::new(input).lines(), encode(&FromNode::Alive).unwrap());
    for act in script {
        match act {
            Act::Say(line) => _ = output.write_all(line.as_bytes()).await,
            Act::Await(start) => {
                while lines.next_line().await.unwrap().is_some_and(|line| !line.starts_with(start)) {
                    _ = output.write_all(alive.as_bytes()).await;
                }
                times.push(started.elapsed().as_secs());
            }
            Act::Work(span) => {
                for _ in 0..span.as_secs() / HEARTBEAT.as_secs() {
                    sleep(HEARTBEAT).await;
                    _ = output.write_all(alive.as_bytes()).await;
                }
            }
            Act::Hang => while lines.next_line().await.unwrap().is_some() {},
        }
    }
    times
}

/// For each node: what `--record` has kept or why there is nothing, and the times that [`play`] gave.
async fn run(
    scripts: Vec<Vec<Act>>,
    interrupt_after: Option<Duration>,
) -> Vec<(Result<String, String>, Vec<u64>)> {
    let (folder, barrier) = (tempfile::tempdir().unwrap(), &Barrier::new(scripts.len(), true).unwrap());
    let mut folders = Folders::new(Some(folder.path().to_owned()), true).unwrap();
    let node_runs = scripts.into_iter().enumerate().map(|(index, script)| {
        let (mut store, kept) =
            (folders.store_for(&index.to_string()), folder.path().join(format!("{index}.jsonl")));
        let (ours, theirs) = duplex(1 << 16);
        let node_run = async move {
            let (participant, (output, input)) = (barrier.join(), split(ours));
            let mut agent_link = AgentLink::new("node", &participant, output, input);
            let ending = match agent_link.greet().await {
                Ok(()) => agent_link.run(Plan::default(), Work::Trace(Some(DURATION)), &mut store).await,
                failure => failure,
            };
            participant.reach(Stage::Ended);
            let (recording, saved) = store.close(ending);
            saved.unwrap();
            recording.map(|_| fs::read_to_string(kept).unwrap())
        };
        async { tokio::join!(node_run, play(theirs, script)) }
    });
    let interrupt = async {
        if let Some(span) = interrupt_after {
            sleep(span).await;
            barrier.interrupt();
        }
    };
    tokio::join!(join_all(node_runs), interrupt).0
}

fn why_it_broke_off(kept: &Result<String, String>) -> String {
    let conclusion: Value =
        serde_json::from_str(kept.as_ref().unwrap().strip_prefix("first\n").unwrap()).unwrap();
    assert_eq!(conclusion["concluded"]["broke_off"], json!(true));
    conclusion["concluded"]["blind_spots"][0].to_string()
}

#[tokio::test(start_paused = true)]
async fn no_node_goes_before_all_are_ready_or_stops_before_all_are_done() {
    let script = |start, work| {
        [beginning(Duration::from_secs(start)), vec![Act::Work(Duration::from_secs(work))], ending()].concat()
    };
    for (kept, times) in run(vec![script(0, 100), script(60, 10)], None).await {
        assert_eq!((kept.as_deref(), &times[..]), (Ok("first\nlast\n"), &[0, 60, 160][..]));
    }
}

#[tokio::test(start_paused = true)]
async fn what_arrived_is_kept_however_a_node_fails_and_the_others_go_on() {
    let failures = [
        (vec![], "the connection was lost"),
        (vec![Act::Say(r#"{"recorded":"a line that was c"#.to_owned())], "the connection was lost"),
        (vec![Act::Hang], "nothing came from it for 30 s"),
        (vec![Act::Work(10 * DURATION)], "it did not finish"),
        (vec![say(&FromNode::Ended(Some("it has reached 85 MiB".to_owned())))], "it has reached 85 MiB"),
    ];
    for (failure, words) in failures {
        let start = || beginning(Duration::ZERO);
        let results = run(vec![[start(), failure].concat(), [start(), ending()].concat()], None).await;
        assert!(why_it_broke_off(&results[0].0).contains(words), "{results:?}");
        assert_eq!(results[1].0.as_deref(), Ok("first\nlast\n"));
    }
}

#[tokio::test(start_paused = true)]
async fn ctrl_c_asks_each_node_to_finish_and_still_brings_its_recording_back() {
    let script = [beginning(Duration::ZERO), vec![Act::Await(r#""finish""#)], ending()].concat();
    let results = run(vec![script], Some(Duration::from_secs(7))).await;
    assert_eq!(results, [(Ok("first\nlast\n".to_owned()), vec![0, 0, 7, 7])]);
}

#[tokio::test(start_paused = true)]
async fn an_agent_of_another_version_is_named_and_sent_no_plan() {
    let hello = Act::Say(format!("{}\n", json!({ "probe_protocol": 99, "release": "9.0.0", "more": 1 })));
    let results = run(vec![vec![hello, Act::Hang]], None).await;
    assert!(
        results[0].0.as_ref().is_err_and(|why| why.contains("release 9.0.0 with protocol 99")),
        "{results:?}"
    );
}
