//! The join on hand-written recordings. A pod on `near` asks a server on `far`, and gets no answer.

use std::time::Duration;

use probe_model::{
    diagnosis::Diagnosis,
    event::{Protocol, Tuple},
    exchange::{Effect, Input, Settings},
    finding::{Client, Connection},
    node::{HookStatus, NodeInfo},
    passage::{Crossing, Passage},
    recording::{Clock, Header, Milestone, Ready},
    target::{BuiltIn, Source, Target},
    time::Time,
    words::fault,
};

use super::*;
use crate::fixtures::{CLUSTER_IP, ENDPOINT, POD_IP, place_of_pod};

const ASKED_AT: u64 = 100;

fn at(seconds: u64) -> Time {
    Time(0) + Duration::from_secs(seconds)
}

fn crossing() -> Crossing {
    let tuple = Tuple { source: (POD_IP, 40000).into(), destination: ENDPOINT };
    Crossing { id: RequestId::FirstSeq(7), tuple, sent_by: Some("ens5".to_owned()), tunnel_peer: None }
}

fn side(name: &str, boot: &str, inputs: impl IntoIterator<Item = Input>) -> Side {
    let hook = |name: &str| HookStatus { name: name.to_owned(), available: true, note: None };
    let ready = Ready {
        node: NodeInfo { name: Some(name.to_owned()), ..NodeInfo::default() },
        hooks: ["uplink_filter", "net_dev_queue"].map(hook).into(),
        clock: Clock { boot_id: Some(boot.to_owned()), error: None },
        ..Ready::default()
    };
    let settings = Settings { timeout: Duration::from_secs(1), ..Settings::default() };
    let mut side = Side::new(&Header::new(settings, ready, Default::default()), "");
    inputs.into_iter().for_each(|input| side.hear(&input));
    side
}

fn near(inputs: impl IntoIterator<Item = Input>) -> Side {
    let (mut side, client) = (side("near", "one", inputs), Client::at(&place_of_pod(), POD_IP));
    let finding = Finding {
        diagnosis: Diagnosis::inferred(fault::NoReply::new(ENDPOINT)),
        target: BuiltIn::API.name.clone(),
        address: Some(CLUSTER_IP),
        client: Some(client.clone()),
        path: Vec::new(),
        expected: false,
        time: None,
        node: None,
    };
    let passage = Passage {
        started: at(ASKED_AT),
        protocol: Protocol::Tcp,
        id: Some(crossing().id),
        crossing: Some(crossing()),
        is_lossless: true,
        request_path: Vec::new(),
        reply_path: Vec::new(),
        packets: Vec::new(),
        finding: Some(finding.clone()),
    };
    let connection = Connection {
        target: finding.target.clone(),
        address: CLUSTER_IP,
        client,
        endpoint: ENDPOINT,
        by_check: false,
        count: 1,
        outcome: Outcome::Failed,
        replaces: None,
        cause: Some(Cause::NoReply),
        started: None,
        latency: None,
        protocol: Protocol::Tcp,
        method: None,
        status: None,
        request_path: Vec::new(),
        reply_path: Vec::new(),
        passage: Some(Box::new(passage)),
    };
    assert!(
        side.take(&Effect::finding(finding, false)) && side.take(&Effect::Connection(Box::new(connection)))
    );
    side
}

/// On the boot `one`, it has the clock of `near`. On any other, nothing relates the two.
fn far(boot: &str, since: u64, rest: impl IntoIterator<Item = Input>) -> Side {
    let target = Target { served: vec![ENDPOINT], ..BuiltIn::API.at(CLUSTER_IP, Source::Default) };
    side("far", boot, [Input::Tick(at(since)), Input::Targets(vec![target])].into_iter().chain(rest))
}

fn causes(sides: &[Side]) -> Vec<Cause> {
    join(sides).iter().filter_map(|joined| joined.failure.connection.cause).collect()
}

#[test]
fn a_node_proves_a_loss_only_of_a_time_when_it_was_recording() {
    let (end, cut) = (|seconds| Input::Finish(at(seconds)), |seconds| Input::Tick(at(seconds)));
    let lost = |seconds| Input::LostOf { at: at(seconds), count: 1, clients: None };
    let unlisted = Input::Unlisted { since: at(99), until: at(101) };
    for (case, since, rest, cause) in [
        ("all along", 90, vec![end(110)], Cause::LostBetweenNodes),
        ("started late", 101, vec![end(110)], Cause::NoReply),
        ("ended early", 90, vec![end(99)], Cause::NoReply),
        ("broke off long after", 90, vec![cut(110)], Cause::LostBetweenNodes),
        ("broke off before it would have written it", 90, vec![cut(101)], Cause::NoReply),
        ("lost events then", 90, vec![cut(99), lost(101), end(110)], Cause::NoReply),
        ("lost events later", 90, vec![cut(105), lost(106), end(110)], Cause::LostBetweenNodes),
        ("was too busy to list it", 90, vec![unlisted, end(110)], Cause::NoReply),
    ] {
        assert_eq!(causes(&[near([]), far("one", since, rest)]), [cause], "{case}");
    }
}

#[test]
fn one_run_needs_no_clocks_between_its_go_and_its_done() {
    let reached = |milestone, seconds| Input::Reached(milestone, at(seconds));
    for (case, go, done, far_run, far_stops, cause) in [
        ("within", 95, 105, 1, true, Cause::LostBetweenNodes),
        ("before the go", 101, 105, 1, true, Cause::NoReply),
        ("after it was done", 95, 99, 1, true, Cause::NoReply),
        ("another run", 95, 105, 2, true, Cause::NoReply),
        ("the far link dropped", 95, 105, 1, false, Cause::NoReply),
    ] {
        let stop = far_stops.then(|| reached(Milestone::Stop, 5009));
        let rest =
            [reached(Milestone::Go(far_run), 5001)].into_iter().chain(stop).chain([Input::Finish(at(5010))]);
        let sides =
            [near([reached(Milestone::Go(1), go), reached(Milestone::Done, done)]), far("other", 5000, rest)];
        assert_eq!(causes(&sides), [cause], "{case}");
    }
}

#[test]
fn a_listed_arrival_shows_that_the_reply_was_lost() {
    let arrival = Input::Crossed { at: at(5003), is_inbound: true, crossing: crossing() };
    let joined = join(&[near([]), far("other", 5000, [arrival])]);
    assert_eq!((joined[0].failure.connection.cause, joined[0].side), (Some(Cause::LostBetweenNodes), 1));
}

#[test]
fn recordings_of_one_node_have_each_failure_once() {
    let sides = [near([]), far("one", 101, []), near([]), side("near", "another boot", [])];
    assert_eq!((nodes(&sides), causes(&sides)), (vec![0, 1, 0, 3], vec![Cause::NoReply]));
}
