//! The engine on hand-written inputs, for what no lab can stage.

use std::{collections::BTreeMap, time::Duration};

use probe_model::{
    event::{DropSite, Event, Packet, Point, Process, Protocol, Socket, SocketChange, SocketId, Tuple, What},
    finding::Outcome,
    lookup::Counters,
    network::{Link, Network},
    node::Place,
    target::{BuiltIn, Source},
    words::Cause,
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

fn giving_up() -> Socket {
    Socket {
        id: None,
        change: SocketChange::Closed,
        tuple: tuple(40000),
        error: None,
        was_connecting: true,
        was_open: false,
        has_sent: false,
        has_received: false,
        unacked: 40000,
        send_next: 40001,
        held_back: None,
        receive_next: 0,
        out_of_order: false,
        idle_ms: 0,
    }
}

impl Bench {
    fn new() -> Self {
        Self::in_mode(Mode::Trace)
    }

    fn in_mode(mode: Mode) -> Self {
        let settings = Settings {
            mode,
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
                Effect::Announced(finding)
                | Effect::Finding { finding, repeat: false, is_announced: false } => {
                    self.causes.push(finding.diagnosis.cause())
                }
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
            socket: None,
            error: None,
            handshake: Default::default(),
            process: Process::default(),
        };
        for what in [What::Connect(connect), What::Packet(syn(tuple))] {
            self.feed(Input::Event(Event { at: at(100), namespace: NODE, what }));
        }
    }

    fn tell(&mut self, time: u64, socket: Socket) {
        self.feed(Input::Event(Event { at: at(time), namespace: NODE, what: What::Socket(socket) }));
        self.feed(Input::Tick(at(time + 100)));
        self.feed(Input::Tick(at(time + 200)));
    }

    fn give_up(&mut self, time: u64) {
        self.tell(time, giving_up());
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
    bench.give_up(3000);
    assert_eq!((bench.causes, bench.outcomes, bench.lost), (vec![], vec![Outcome::Undiagnosed], 7));
}

#[test]
fn a_failure_that_went_unseen_takes_a_lease_unless_events_were_lost() {
    for (unseen, takes_lease) in [(Input::Tracing(false), true), (Input::Lost(7), false)] {
        let mut bench = Bench::in_mode(Mode::Daemon);
        bench.send_syn(40000);
        bench.feed(unseen);
        // The lease for the doubt has ended by then.
        (100..6000).step_by(25).for_each(|milliseconds| bench.feed(Input::Tick(at(milliseconds))));
        assert_eq!(bench.engine.lease.is_held(), takes_lease);
        bench.give_up(6000);
        assert_eq!(bench.outcomes, [Outcome::Undiagnosed]);
    }
}

#[test]
fn silence_counts_only_under_its_last_outcome() {
    let answered = Socket { change: SocketChange::Established, unacked: 40001, ..giving_up() };
    for (end, outcome) in [(giving_up(), Outcome::Failed), (answered, Outcome::Slow)] {
        let mut bench = Bench::new();
        bench.send_syn(40000);
        bench.wait_until_due();
        assert_eq!((&bench.causes[..], &bench.outcomes[..]), (&[Cause::NoReply][..], &[][..]));
        bench.tell(4000, end);
        bench.feed(Input::Finish(at(4500)));
        assert_eq!((bench.causes, bench.outcomes), (vec![Cause::NoReply], vec![outcome]));
    }
}

#[test]
fn a_late_syn_belongs_to_its_own_socket_and_not_to_the_newest() {
    let mut bench = Bench::new();
    for (time, id) in [(100, 1), (900, 2)] {
        let connect = Connect { socket: Some(SocketId(id)), ..intake::anonymous(Protocol::Tcp, tuple(0)) };
        bench.feed(Input::Event(Event { at: at(time), namespace: NODE, what: What::Connect(connect) }));
    }
    let again = Packet { socket: Some(SocketId(1)), ..syn(tuple(40000)) };
    bench.feed(Input::Event(Event { at: at(1100), namespace: NODE, what: What::Packet(again) }));
    let flows = &bench.engine.flows;
    let owner = flows.of_first_seq(40000).and_then(|id| flows.peek(id));
    assert_eq!(owner.map(|flow| flow.history.started), Some(at(100)));
}

#[test]
fn a_connection_whose_handshake_went_untold_worked_if_it_closes_from_open() {
    let (mut bench, id) = (Bench::new(), Some(SocketId(1)));
    let connect = Connect { socket: id, ..intake::anonymous(Protocol::Tcp, tuple(0)) };
    let closing = Socket { id, was_connecting: false, was_open: true, unacked: 40001, ..giving_up() };
    bench.feed(Input::Tracing(false));
    for (time, what) in [(100, What::Connect(connect)), (600, What::Socket(closing))] {
        bench.feed(Input::Event(Event { at: at(time), namespace: NODE, what }));
    }
    bench.wait_until_due();
    assert_eq!(bench.outcomes, [Outcome::Ok]);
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
fn a_reply_that_misses_a_socket_as_it_closes_is_no_loss() {
    let site = |reason: Option<&str>| DropSite {
        reason: reason.map(str::to_owned),
        location: Some("tcp_v4_rcv".to_owned()),
        ..DropSite::default()
    };
    for (site, closed, failures) in
        [(site(Some("NO_SOCKET")), 121, 0), (site(None), 121, 0), (site(Some("NO_SOCKET")), 900, 1)]
    {
        let reply = Packet {
            point: Point::Drop(site.into()),
            reply: true,
            tcp_flags: Packet::SYN | Packet::ACK,
            ack: 40001,
            ..Packet::bare(Protocol::Tcp, tuple(40000).reversed())
        };
        let mut bench = Bench::new();
        bench.send_syn(40000);
        for (time, what) in [(120, What::Packet(reply)), (closed, What::Socket(giving_up()))] {
            bench.feed(Input::Event(Event { at: at(time), namespace: NODE, what }));
        }
        bench.wait_until_due();
        assert_eq!((bench.causes.len(), bench.outcomes.len()), (failures, 1), "closed at {closed} ms");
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

#[test]
fn leases_keep_to_their_budget_however_many_clients_fail() {
    const SECONDS: u64 = 3000;
    let (mut lease, mut held) = (super::lease::Lease::default(), 0);
    let imds = std::sync::Arc::new(BuiltIn::IMDS.at(tuple(0).destination, Source::Default));
    for second in 0..SECONDS {
        let place = Place { namespace: probe_model::event::Namespace(second as u32), ..Place::default() };
        let history = crate::history::History::new(
            imds.clone(),
            Protocol::Tcp,
            tuple(1),
            place.into(),
            at(1000 * second),
        );
        lease.doubt(&history, history.started);
        lease.missed(&history, history.started);
        lease.update(history.started);
        held += u64::from(lease.is_held());
    }
    assert!((SECONDS / 10..SECONDS / 10 + 35).contains(&held), "{held} s");
}
