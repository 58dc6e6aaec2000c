//! Looks at a flow and says whether it works, is still open, or shows a symptom.

use std::time::Duration;

use probe_model::{
    errno::Errno,
    event::{Protocol, Socket},
    exchange::{Mode, SILENCE_HOLD, Settings},
    finding::Outcome,
    target::Dialect,
    time::Time,
};

use super::flow::{Flow, LossStage};
use crate::history::{History, Symptom};

/// How long a drop is held, in case the connection recovers. Findings are due within 3 s.
pub const HOLD: Duration = Duration::from_millis(2500);
/// How much later than the time-out the kernel's sweep may tell of a resolver's own query.
const SWEEP_MARGIN: Duration = Duration::from_millis(400);
/// Lets the last events of a burst arrive: they come from several CPUs.
pub const SETTLE: Duration = Duration::from_millis(20);
/// A client that gives up sooner has changed its mind, as in Happy Eyeballs.
pub const LEAST_PATIENCE: Duration = Duration::from_millis(200);
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(150);
/// After this long a SYN has been sent twice, so the silence is more than ordinary loss.
const SUSPICIOUS_HANDSHAKE: Duration = Duration::from_millis(1250);
/// After this long it has been sent a third time, with per-packet tracing on.
const UNTRACED_HANDSHAKE: Duration = Duration::from_millis(3500);

/// How long to wait for the answer to a SYN that was only just seen to leave.
const ROUND_TRIP: Duration = Duration::from_millis(300);
/// A server under load is slow to shake hands.
const BUSY_TLS_SERVER: Duration = Duration::from_secs(10);
/// A client that tries IMDSv1 first asks for a token at once.
const TIME_TO_FETCH_TOKEN: Duration = Duration::from_secs(1);

pub enum Review {
    /// Nothing is awaited.
    Working,
    Waiting,
    /// If it is not yet `due`, it may still go away.
    Failing {
        symptom: Symptom,
        due: bool,
    },
    Over(Outcome),
}

pub struct Clock {
    pub now: Time,
    pub timeout: Duration,
    pub silence_hold: Duration,
    /// No more events will come.
    pub last_call: bool,
    /// Packets are traced only under a lease.
    leases: bool,
}

impl Clock {
    fn passed(&self, since: Time, span: Duration) -> bool {
        self.now.since(since) >= span
    }

    fn held(&self, since: Time, span: Duration) -> bool {
        self.last_call || self.passed(since, span)
    }

    pub fn new(settings: &Settings, now: Time, last_call: bool) -> Self {
        Self {
            now,
            timeout: settings.timeout,
            silence_hold: settings.silence_hold(),
            last_call,
            leases: settings.mode == Mode::Daemon,
        }
    }
}

pub fn review(flow: &Flow, clock: &Clock) -> Review {
    let closed = flow.closed.as_ref();
    if flow.awaits_first_write && flow.rejection.is_none() {
        return if closed.is_some() || clock.last_call {
            Review::Over(Outcome::Abandoned)
        } else {
            Review::Working
        };
    }
    let ending = closed.map(|(at, _)| *at).or(flow.rejection.as_ref().map(|(at, _)| *at));
    if let Some(loss) = &flow.loss {
        // Without the per-packet hooks a recovery can go unseen, so one lost segment proves nothing.
        let in_handshake = flow.history.established.is_none();
        let confirmed = in_handshake || loss.stage == LossStage::Repeated || flow.history.is_traced();
        let over = loss.is_recovered() || ending.is_some_and(|at| clock.held(at, SETTLE));
        if over || confirmed || !clock.held(loss.sighting.at, HOLD) {
            return Review::Failing {
                symptom: loss.symptom.clone(),
                due: over || clock.held(loss.sighting.at, HOLD),
            };
        }
    }
    if ending.is_some_and(|at| !clock.held(at, SETTLE)) {
        return Review::Waiting;
    }
    if let Some((at, symptom)) = &flow.rejection {
        let wait = if matches!(symptom, Symptom::HttpStatus(401)) { TIME_TO_FETCH_TOKEN } else { SETTLE };
        let awaits_upstream = matches!(symptom, Symptom::DnsError(_))
            && flow.history.is_served_here()
            && !clock.held(flow.history.started, clock.timeout.min(SILENCE_HOLD) + SWEEP_MARGIN);
        return if clock.held(*at, wait) && !awaits_upstream {
            Review::Failing { symptom: symptom.clone(), due: true }
        } else {
            Review::Waiting
        };
    }
    match closed {
        Some((at, socket)) => review_closed(flow, *at, socket, clock),
        None => review_open(flow, clock),
    }
}

/// What the client is waiting for, and since when.
pub fn awaited(flow: &Flow) -> Option<(Time, Symptom)> {
    let history = &flow.history;
    if history.established.is_none() && history.answered.is_none() {
        let symptom = if flow.fragments.lacks_some() { Symptom::Fragmentary } else { Symptom::Silence };
        return Some((history.started, symptom));
    }
    if let Some(lost) = flow.unfinished_handshake().filter(|lost| lost.is_repeated) {
        return Some((lost.since, lost.symptom.clone()));
    }
    let stalled = if let Some((since, bytes)) = flow.stream.hole {
        Some((since, Symptom::Gap(bytes)))
    } else {
        let waiting = flow.stream.outstanding.as_ref();
        waiting.map(|waiting| {
            (waiting.since, Symptom::Unacknowledged { bytes: waiting.bytes, idle: waiting.idle })
        })
    };
    let stalled = stalled.map(|(since, symptom)| (since, flow.minor_loss.clone().unwrap_or(symptom)));
    let unanswered = history.asked.filter(|_| {
        expects_an_answer(history) && flow.is_whole() && history.answered.is_none() && flow.replied.is_none()
    });
    stalled.or(unanswered.map(|asked| (asked, Symptom::Mute)))
}

/// A server of an unknown protocol may take its time, or never speak.
fn expects_an_answer(history: &History) -> bool {
    history.target.dialect != Dialect::Tcp
}

/// Whether an end before the server's first byte is a failure.
fn ended_too_soon(flow: &Flow, by_reset: bool) -> bool {
    let history = &flow.history;
    let is_proxied = |(namespace, _)| {
        expects_an_answer(history) || (by_reset && history.place().attachment_of(namespace).is_some())
    };
    flow.is_whole()
        && history.answered.is_none()
        && ((history.asked.is_some() && (by_reset || expects_an_answer(history)))
            || history.redirect().is_some_and(is_proxied))
}

fn review_open(flow: &Flow, clock: &Clock) -> Review {
    let history = &flow.history;
    if flow.peer_closed.is_some() && ended_too_soon(flow, false) {
        return Review::Failing { symptom: Symptom::HungUp { reset: false }, due: true };
    }
    let Some((since, symptom)) = awaited(flow) else {
        let fresh = history.answered.or(flow.replied).is_some_and(|at| !clock.held(at, SETTLE));
        let resending = flow.retransmitted.is_some_and(|at| !history.is_traced() && !clock.held(at, HOLD));
        return if fresh || resending { Review::Waiting } else { Review::Working };
    };
    let is_mute = matches!(symptom, Symptom::Mute);
    let patience = if is_mute && history.target.dialect == Dialect::Tls {
        BUSY_TLS_SERVER.max(clock.timeout)
    } else {
        clock.timeout
    };
    // One segment without an acknowledgement may be an event that we missed. Its retransmission is not.
    let proven =
        flow.stream.hole.is_some() || flow.stream.outstanding.as_ref().is_none_or(|waiting| waiting.repeated);
    if clock.passed(since, patience) && proven {
        return Review::Failing {
            symptom,
            due: clock.held(since, patience.max(clock.silence_hold)) && has_shown_its_way(flow, clock),
        };
    }
    if clock.passed(since, patience.saturating_mul(4).max(BUSY_TLS_SERVER)) {
        return Review::Working;
    }
    Review::Waiting
}

/// Whether a flow that is not yet judged has more trouble than TCP makes up for at its first try.
pub fn is_in_doubt(flow: &Flow, clock: &Clock) -> bool {
    match awaited(flow) {
        _ if flow.loss.is_some() => true,
        _ if flow.history.protocol == Protocol::Udp || flow.history.is_traced() => false,
        Some((since, Symptom::Silence)) => clock.passed(since, SUSPICIOUS_HANDSHAKE),
        Some((since, Symptom::Gap(_))) => clock.passed(since, SUSPICIOUS_SILENCE),
        _ => flow.resent.is_some_and(|(_, times)| times > 1),
    }
}

/// The daemon starts to trace a handshake only after its second SYN, and so waits for the third.
fn has_shown_its_way(flow: &Flow, clock: &Clock) -> bool {
    match flow.history.is_traced() {
        _ if !clock.leases
            || flow.history.protocol == Protocol::Udp
            || flow.history.established.is_some() =>
        {
            true
        }
        true => clock.held(flow.last_seen, ROUND_TRIP),
        false => clock.held(flow.history.started, UNTRACED_HANDSHAKE),
    }
}

fn review_closed(flow: &Flow, at: Time, socket: &Socket, clock: &Clock) -> Review {
    let history = &flow.history;
    let error = socket.error.map(Errno);
    let ill = |symptom| Review::Failing { symptom, due: true };
    let was_reset = matches!(error, Some(Errno::ECONNRESET | Errno::EPIPE));
    if error == Some(Errno::ECONNREFUSED) {
        return ill(Symptom::Refused);
    }
    // `check` wants no more than the handshake.
    let is_reset_at_once = was_reset
        && socket.was_open
        && !socket.has_received
        && flow.is_whole()
        && !history.process.is_check
        && at.since(history.started) < clock.timeout;
    if is_reset_at_once || ((was_reset || flow.peer_closed.is_some()) && ended_too_soon(flow, was_reset)) {
        return ill(Symptom::HungUp { reset: was_reset });
    }
    let has_waited = |since: Time| at.since(since) >= LEAST_PATIENCE && !socket.has_received;
    if let Some(bytes) = socket.held_back.filter(|_| socket.was_open && !socket.has_sent)
        && history.established.is_some_and(has_waited)
    {
        return ill(Symptom::WindowClosed(bytes));
    }
    // Later, the server would have sent its SYN-ACK again, and a second ACK may have got through.
    if let Some(lost) = flow.unfinished_handshake()
        && has_waited(lost.since)
        && at.since(lost.since) < SUSPICIOUS_HANDSHAKE
    {
        return ill(lost.symptom.clone());
    }
    let idle = Duration::from_millis(socket.idle_ms);
    // A client that writes just as the server says goodbye with a reset had not paused.
    let pause = flow.stream.outstanding.as_ref().map_or(idle, |waiting| waiting.idle);
    let is_request_pending =
        socket.was_open && socket.unacked != socket.send_next && flow.peer_closed.is_none();
    if was_reset && is_request_pending && pause >= LEAST_PATIENCE {
        return ill(Symptom::Reset { idle: pause });
    }
    // Ordinary loss is repaired within a round trip or two.
    if socket.out_of_order
        && idle >= LEAST_PATIENCE * 2
        && flow.stream.hole.is_none()
        && history.is_lossless()
    {
        return ill(Symptom::Unfilled);
    }
    let untraced_stall = || {
        let stuck = socket.unacked != socket.send_next && flow.retransmitted.is_some();
        (error == Some(Errno::ETIMEDOUT) || (stuck && idle >= LEAST_PATIENCE))
            .then_some(Symptom::Unacknowledged { bytes: 0, idle })
    };
    match awaited(flow) {
        // A reset after the answer only closes the connection, and is no failure.
        Some(_) if was_reset => Review::Over(Outcome::Ok),
        Some(_)
            if error.is_none()
                && flow
                    .stream
                    .outstanding
                    .as_ref()
                    .is_some_and(|waiting| waiting.bytes == 0 && !waiting.repeated) =>
        {
            Review::Over(Outcome::Ok)
        }
        // Untraced, only the socket knows that the request was never acknowledged.
        Some((since, Symptom::Mute))
            if socket.unacked != socket.send_next && at.since(since) >= LEAST_PATIENCE =>
        {
            ill(Symptom::Unacknowledged {
                bytes: socket.send_next.wrapping_sub(socket.unacked),
                idle: Duration::ZERO,
            })
        }
        Some((since, symptom)) if at.since(since) >= LEAST_PATIENCE || error.is_some() => {
            // The next connection may show whether another endpoint answers.
            let wait = matches!(symptom, Symptom::Silence)
                && history.departure.is_some()
                && history.endpoint() != history.target.address;
            Review::Failing { symptom, due: !wait || clock.held(since, SILENCE_HOLD) }
        }
        // The hole showed only in the server's answer to the client's FIN.
        Some((_, symptom @ Symptom::Gap(_)))
            if history.answered.is_none()
                && history.asked.is_some_and(|asked| at.since(asked) >= LEAST_PATIENCE) =>
        {
            ill(symptom)
        }
        _ if !socket.has_received
            && flow.is_whole()
            && flow.replied.is_some_and(|replied| at.since(replied) >= LEAST_PATIENCE) =>
        {
            ill(Symptom::Undelivered)
        }
        Some(_) if history.answered.is_none() => Review::Over(Outcome::Abandoned),
        _ if !history.is_traced() => untraced_stall().map_or(Review::Over(Outcome::Ok), ill),
        _ => Review::Over(Outcome::Ok),
    }
}
