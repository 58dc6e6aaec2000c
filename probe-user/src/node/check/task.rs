//! What one client asks of one address, and how that went.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    thread,
    time::Duration,
};

use probe_linux::{
    node::namespaces,
    requests::{self, dns::Setup, sniffer::Sniffer},
};
use probe_model::{
    event::CLUSTER_THREAD,
    finding::{Connection, Outcome},
    host::Reply,
    target::{Dialect, Target, is_link_local},
};
use tokio::time::Instant;

use super::clients::Asker;

/// The tracer holds a failure for 2.5 s, and then has its look-ups to do.
pub const WAIT_FOR_VERDICT: Duration = Duration::from_secs(4);
/// Enough requests are sent to meet this many endpoints.
pub const MAX_ENDPOINTS: usize = 32;

#[derive(Clone)]
pub enum Request {
    /// What a resolver is asked for, or what a TLS server is called; and whether a resolver's TCP port is tried too.
    Plain(String, bool),
    /// A handshake that is not completed.
    Knock,
    /// A connection that stays open for a while, since a proxy may take it.
    Hold,
    /// As many queries as it takes to resolve the name.
    LookUp(String, Arc<Setup>),
}

#[derive(Default)]
pub struct Ending {
    pub reply: Reply,
    pub addresses: Vec<IpAddr>,
    /// Why a resolver that answered could not be reached over TCP.
    pub tcp_error: Option<String>,
}

#[derive(PartialEq, Eq)]
pub enum Stage {
    /// Its address is a default, and the host has yet to show that it exists here.
    Held,
    Active,
    /// Its pod has gone, or it could not be started.
    Skipped(String),
}

pub struct Task {
    pub asker: Arc<Asker>,
    pub target: Target,
    pub stage: Stage,
    /// The kinds of request to make, in order. Any further request is of the first kind.
    pub requests: Vec<Request>,
    /// It goes on until it has met every endpoint, and not only those that others found failing.
    pub is_scout: bool,
    pub sent: usize,
    pub ended: usize,
    pub judged: usize,
    pub last_activity: Instant,
    /// The reply of the first request that failed, or else of the first request.
    pub ending: Option<Ending>,
    /// The worst outcome of its requests.
    pub verdict: Option<Connection>,
    pub met: BTreeSet<SocketAddr>,
    pub explained_to_engine: bool,
    /// Whether the connections that a proxy in its pod made to the target worked, once one is judged.
    pub onward_worked: Option<bool>,
}

impl Task {
    pub fn new(asker: &Arc<Asker>, target: &Target, requests: Vec<Request>) -> Self {
        Self {
            stage: if target.is_default() && !asker.place.is_node() { Stage::Held } else { Stage::Active },
            asker: asker.clone(),
            target: target.clone(),
            requests,
            is_scout: false,
            sent: 0,
            ended: 0,
            judged: 0,
            last_activity: Instant::now(),
            ending: None,
            verdict: None,
            met: BTreeSet::new(),
            explained_to_engine: false,
            onward_worked: None,
        }
    }

    /// A proxy in its pod may take the connection, and its handshake then says nothing of the server.
    pub fn may_meet_proxy(&self) -> bool {
        self.target.dialect == Dialect::Tcp && self.target.proxied_in.contains(&self.asker.place.namespace)
    }

    pub fn rate_class(&self) -> usize {
        (self.target.is_metadata() || is_link_local(self.target.address.ip())).into()
    }

    pub fn error(&self) -> Option<&String> {
        self.ending.as_ref()?.reply.error.as_ref()
    }

    pub fn unmet(&self) -> impl Iterator<Item = &SocketAddr> {
        self.target.endpoints.iter().filter(|endpoint| !self.met.contains(endpoint))
    }

    /// Whether it has yet to meet an endpoint that it should. The node picks them, so that takes some tries.
    fn seeks_endpoints(&self, failing: &BTreeSet<SocketAddr>) -> bool {
        let count = self.target.endpoints.len().min(MAX_ENDPOINTS) as f64;
        // Where each is as likely as the next, one is missed once in 160,000 runs.
        let enough = (count * (count.ln() + 12.0)) as usize;
        let is_stopped_before = self.verdict.as_ref().is_some_and(|verdict| {
            verdict.outcome != Outcome::Ok && !self.target.endpoints.contains(&verdict.endpoint)
        });
        count > 1.0
            && self.sent < enough
            && !is_stopped_before
            && self.unmet().any(|endpoint| self.is_scout || failing.contains(endpoint))
    }

    pub fn may_send(&self, failing: &BTreeSet<SocketAddr>) -> bool {
        // While one hangs, others must be answered, to show that only its endpoint is dead.
        const BESIDE_A_SILENT_ONE: Duration = Duration::from_millis(40);
        let has_waited = || {
            self.judged >= self.sent
                || (self.is_scout && self.last_activity.elapsed() > BESIDE_A_SILENT_ONE)
                || (self.is_scout
                    && self.ended == self.sent
                    && self.sent - self.judged < self.unmet().count())
        };
        self.stage == Stage::Active
            && (self.sent < self.requests.len() || (self.seeks_endpoints(failing) && has_waited()))
    }

    pub fn next_request(&self) -> Request {
        match (self.requests.get(self.sent), &self.requests[0]) {
            (None, Request::Plain(name, _)) => Request::Plain(name.clone(), false),
            (listed, first) => listed.unwrap_or(first).clone(),
        }
    }

    pub fn take_verdict(&mut self, connection: &Connection) {
        self.judged += 1;
        self.met.insert(connection.endpoint);
        let badness = |verdict: &Connection| {
            (verdict.outcome == Outcome::Failed, verdict.cause.is_some(), verdict.outcome != Outcome::Ok)
        };
        if self.verdict.as_ref().is_none_or(|verdict| badness(connection) > badness(verdict)) {
            self.verdict = Some(connection.clone());
        }
    }

    /// The request was refused, and the tracer, which saw no status at an uplink, thinks that it worked.
    pub fn was_refused_unseen(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.reply.refusal.is_some())
            && self.judged >= self.sent
            && self
                .verdict
                .as_ref()
                .is_some_and(|verdict| verdict.outcome == Outcome::Ok && verdict.exchange().is_none())
            && !self.explained_to_engine
            && !self.is_look_up()
    }

    pub fn is_look_up(&self) -> bool {
        matches!(self.requests[0], Request::LookUp(..))
    }

    pub fn is_over(&self, failing: &BTreeSet<SocketAddr>) -> bool {
        let (outcome, has_ended) =
            (self.verdict.as_ref().map(|verdict| verdict.outcome), self.ended == self.sent);
        let is_explained = matches!(outcome, Some(Outcome::Failed | Outcome::Expected | Outcome::NotOffered));
        let has_waited = has_ended && self.last_activity.elapsed() >= WAIT_FOR_VERDICT;
        match self.stage {
            Stage::Skipped(_) => true,
            Stage::Held => false,
            Stage::Active if self.sent < self.requests.len() || self.was_refused_unseen() => false,
            Stage::Active if self.is_look_up() => {
                has_waited || (has_ended && (is_explained || self.error().is_none()))
            }
            Stage::Active if self.judged < self.sent => has_waited,
            Stage::Active if self.seeks_endpoints(failing) => false,
            Stage::Active if outcome == Some(Outcome::Proxied) && self.may_meet_proxy() => {
                has_waited || (has_ended && self.onward_worked.is_some())
            }
            // Once the tracer knows why it fails, there is no need to wait out its time-out.
            Stage::Active => {
                is_explained
                    || has_waited
                    || (has_ended && (self.error().is_none() || outcome != Some(Outcome::Proxied)))
            }
        }
    }
}

impl Request {
    /// Makes it from the asker's namespace. With `sniff`, it notes the TTL of the answer.
    pub fn make(&self, asker: &Asker, target: &Target, timeout: Duration, sniff: bool) -> io::Result<Ending> {
        let make = || match self {
            Self::LookUp(name, setup) => {
                let (reply, addresses) = setup.resolve(target.address, name, timeout);
                Ok(Ending { reply, addresses, tcp_error: None })
            }
            Self::Hold => Ok(Ending { reply: requests::hold(target.address, timeout), ..Ending::default() }),
            Self::Knock => {
                Ok(Ending { reply: requests::knock(target.address, timeout), ..Ending::default() })
            }
            Self::Plain(name, tries_tcp) => {
                let sniffer = sniff.then(|| Sniffer::start(target.address.ip()).ok()).flatten();
                let reply = requests::send(target.dialect, target.address, name, timeout);
                let reply =
                    Reply { host_token_ttl: sniffer.and_then(|sniffer| sniffer.lowest_ttl()), ..reply };
                let tcp_error = if *tries_tcp && reply.error.is_none() {
                    connect_unjudged(target.address, timeout)?
                } else {
                    None
                };
                Ok(Ending { reply, addresses: Vec::new(), tcp_error })
            }
        };
        asker.enter().map_or_else(make, |file| namespaces::within(&file?, make))
    }
}

/// Small answers work without TCP, so its failure is no finding. A new thread stays in this one's namespace.
fn connect_unjudged(address: SocketAddr, timeout: Duration) -> io::Result<Option<String>> {
    let connect = move || requests::send(Dialect::Tcp, address, "", timeout).error;
    Ok(thread::Builder::new().name(CLUSTER_THREAD.to_owned()).spawn(connect)?.join().unwrap_or_default())
}
