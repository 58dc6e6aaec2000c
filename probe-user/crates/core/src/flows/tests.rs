//! The engine on hand-written inputs, for what no lab can stage.

use std::{collections::BTreeMap, time::Duration};

use probe_model::{
    event::{Event, Process, Protocol, Tuple, What},
    finding::Outcome,
    lookup::Counters,
    network::{Link, Network},
    node::Place,
    target::{BuiltIn, Source},
};

use super::*;
use crate::fixtures::{NODE, UPLINK, syn};

/// A node whose own client asks a silent IMDS. `allowance` is ENA's counter.
struct Bench {
    engine: Engine,
    allowance: u64,
    causes: Vec<Cause>,
    outcomes: Vec<Outcome>,
    lost: u64,
}

fn at(milliseconds: u64) -> Time {
    Time(0) + Duration::from_millis(milliseconds)
}

fn tuple(port: u16) -> Tuple {
    Tuple { source: ([192, 0, 2, 10], port).into(), destination: ([169, 254, 169, 254], 80).into() }
}

impl Bench {
    fn new() -> Self {
        let settings = Settings {
            namespace: NODE,
            timeout: Duration::from_secs(1),
            sees_connect: true,
            ..Settings::default()
        };
        let mut bench =
            Self { engine: Engine::new(settings), allowance: 40, causes: vec![], outcomes: vec![], lost: 0 };
        let imds = BuiltIn::IMDS.at(tuple(0).destination, Source::Default);
        let uplink = Exit { index: UPLINK, name: "ens5".to_owned(), tunnel: false };
        for input in
            [Input::Tick(at(1)), Input::Targets(vec![imds]), Input::Exits(vec![uplink]), Input::Tracing(true)]
        {
            bench.feed(input);
        }
        bench
    }

    fn answer(&self, lookup: &Lookup) -> Answer {
        let uplink =
            Link { index: UPLINK, addresses: vec!["192.0.2.10/25".parse().unwrap()], ..Link::default() };
        let allowances = BTreeMap::from([("linklocal_allowance_exceeded".to_owned(), self.allowance)]);
        match lookup {
            Lookup::PlaceOf(_) => Answer::PlaceOf(Place { namespace: NODE, ..Place::default() }),
            Lookup::NetworkOf(_) => Answer::NetworkOf(Network { links: vec![uplink], ..Network::default() }),
            Lookup::CountersOf(_) => Answer::CountersOf(Counters { conntrack: None, allowances }),
            _ => Answer::Absent,
        }
    }

    fn feed(&mut self, input: Input) {
        for effect in self.engine.step(input) {
            match effect {
                Effect::Lookup(lookup) => {
                    self.feed(Input::Answer(Box::new(lookup.clone()), self.answer(&lookup)))
                }
                Effect::Finding { finding, repeat: false } => self.causes.push(finding.diagnosis.cause()),
                Effect::Connection(connection) => self.outcomes.push(connection.outcome),
                Effect::Lost(count) => self.lost += count,
                _ => {}
            }
        }
    }

    fn send_syn(&mut self, port: u16) {
        let (tuple, seq) = (tuple(port), u32::from(port));
        let connect = Connect {
            protocol: Protocol::Tcp,
            dialled: tuple.destination,
            tuple,
            first_seq: Some(seq),
            error: None,
            process: Process::default(),
        };
        for what in [What::Connect(connect), What::Packet(syn(tuple))] {
            self.feed(Input::Event(Event { at: at(100), namespace: NODE, what }));
        }
    }

    /// A finding is due within 3 s.
    fn wait_until_due(&mut self) {
        (100..3000).step_by(25).for_each(|milliseconds| self.feed(Input::Tick(at(milliseconds))));
    }
}

#[test]
fn silence_while_an_allowance_counter_rises_is_blamed_on_the_allowance() {
    let mut bench = Bench::new();
    bench.send_syn(40000);
    bench.allowance += 3;
    bench.wait_until_due();
    assert_eq!(bench.causes, [Cause::AllowanceExceeded]);
}

#[test]
fn an_allowance_counter_that_rose_long_ago_explains_nothing() {
    let mut bench = Bench::new();
    bench.send_syn(40000);
    bench.wait_until_due();
    assert_eq!(bench.causes, [Cause::NoReply]);
}

#[test]
fn nothing_is_inferred_once_events_were_lost() {
    let mut bench = Bench::new();
    bench.send_syn(40000);
    bench.feed(Input::Lost(7));
    bench.wait_until_due();
    assert_eq!((bench.causes, bench.outcomes, bench.lost), (vec![], vec![Outcome::Undiagnosed], 7));
}

#[test]
fn a_stop_judges_only_what_has_been_silent_for_the_time_out() {
    for (stop, causes, outcome) in
        [(600, vec![], Outcome::Abandoned), (1200, vec![Cause::NoReply], Outcome::Failed)]
    {
        let mut bench = Bench::new();
        bench.send_syn(40000);
        bench.feed(Input::Finish(at(stop)));
        assert!(bench.engine.is_settled());
        assert_eq!((bench.causes, bench.outcomes), (causes, vec![outcome]));
    }
}

#[test]
fn every_connection_of_a_flood_is_judged_or_counted_as_lost() {
    let mut bench = Bench::new();
    (10_000..15_000).for_each(|port| bench.send_syn(port));
    bench.wait_until_due();
    assert_eq!(bench.causes, [Cause::NoReply]);
    assert!(bench.lost > 0 && bench.outcomes.len() as u64 + bench.lost >= 5000);
}
