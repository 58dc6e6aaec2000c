//! What probe tells its user.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{
    diagnosis::Diagnosis,
    event::{Method, Namespace, Protocol},
    node::Place,
    passage::Passage,
    path::Hop,
    target::TargetName,
    text::shell_word,
    words::Cause,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Client {
    /// Before any NAT.
    pub ip: IpAddr,
    pub pod: Option<String>,
    pub process: Option<String>,
    #[serde(skip)]
    pub namespace: Namespace,
    #[serde(skip)]
    pub host_network: bool,
    /// It is on another node, and `namespace` is its server's.
    #[serde(skip)]
    pub is_remote: bool,
}

impl Client {
    /// Whoever has this address in that place.
    pub fn at(place: &Place, ip: IpAddr) -> Self {
        Self {
            ip,
            pod: place.pod.clone(),
            process: None,
            namespace: place.namespace,
            host_network: place.is_node(),
            is_remote: false,
        }
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = if self.host_network { "host " } else { "" };
        match (&self.pod, &self.process) {
            (Some(pod), _) => f.write_str(pod),
            (None, Some(process)) => write!(f, "{host}{} ({process})", self.ip),
            (None, None) if self.is_remote => write!(f, "{} (from outside)", self.ip),
            (None, None) => write!(f, "{host}{}", self.ip),
        }
    }
}

/// A server on a node that was seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Server {
    pub ip: IpAddr,
    pub port: u16,
    pub pod: Option<String>,
    pub process: Option<String>,
    #[serde(skip)]
    pub namespace: Namespace,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub diagnosis: Diagnosis,
    pub target: TargetName,
    pub address: Option<SocketAddr>,
    pub client: Option<Client>,
    /// The way that the fatal packet took, step by step.
    pub path: Vec<Hop>,
    /// The user said with `--expect` that this is on purpose.
    pub expected: bool,
    /// Recordings of format 1 have neither this nor the node's name.
    pub time: Option<SystemTime>,
    pub node: Option<String>,
}

impl Finding {
    /// The client, or else the object.
    pub fn who(&self) -> Option<String> {
        self.client.as_ref().map(Client::to_string).or_else(|| self.diagnosis.object())
    }

    pub fn subject(&self) -> String {
        match (self.who(), self.address) {
            (Some(client), Some(address)) => format!("{client} -> {} {address}", self.target.title()),
            (Some(client), None) if self.client.is_some() => format!("{client} -> {}", self.target.title()),
            (who, _) => who.unwrap_or_else(|| self.target.title().into_owned()),
        }
    }

    /// The pod whose owner should hear of it.
    pub fn pod(&self) -> Option<&str> {
        match self.target == TargetName::INBOUND {
            true => self.diagnosis.server.as_ref()?.pod.as_deref(),
            false => self.client.as_ref()?.pod.as_deref(),
        }
    }

    /// Its client, unless that is one of the many that may come in from outside.
    pub fn distinct_client(&self) -> Option<&Client> {
        self.client.as_ref().filter(|client| !(client.is_remote && self.target == TargetName::INBOUND))
    }

    pub fn is_repeated_by(&self, other: &Self) -> bool {
        let who = |finding: &Self| {
            finding
                .distinct_client()
                .map(|client| (client.namespace, client.ip, client.host_network.then(|| client.pod.clone())))
        };
        (self.diagnosis.cause(), &self.target, who(self))
            == (other.diagnosis.cause(), &other.target, who(other))
            && (self.address, self.diagnosis.object()) == (other.address, other.diagnosis.object())
            && self.diagnosis.key_details().agree_with(&other.diagnosis.key_details())
    }

    /// What is shown once it has had this repeat. That of a slow one has the counts and the worst so far.
    pub fn after(self, repeat: &Self) -> Self {
        if self.diagnosis.cause() == Cause::Slow {
            Self { diagnosis: repeat.diagnosis.clone(), ..self }
        } else {
            self
        }
    }

    /// Whether `other` is the same fault, met by another client or on the way to another target.
    pub fn is_like(&self, other: &Self) -> bool {
        const PERSONAL: [&str; 10] = [
            "budget",
            "total_ms",
            "slow_requests",
            "requests",
            "interface",
            "entries",
            "node",
            "nodeclaim",
            "recovered",
            "delay_seconds",
        ];
        let shared = |Self { diagnosis, address, expected, .. }: &Self| {
            let mut details = diagnosis.details();
            details.retain(|name, _| !PERSONAL.contains(name));
            let address = address.filter(|_| !diagnosis.cause().spans_targets());
            (
                diagnosis.cause(),
                diagnosis.origin.as_ref().map(|claim| claim.origin),
                address,
                *expected,
                diagnosis.changed.as_ref().map(|changed| changed.stamp.actor.clone()),
                details,
            )
        };
        shared(self) == shared(other)
    }

    /// For what may be deliberate.
    pub fn expect_hint(&self) -> Option<String> {
        let (cause, target) = (self.diagnosis.cause().id(), self.target.id());
        let expectation = format!("{cause}:{target}");
        self.diagnosis
            .deliberate
            .then(|| format!("If this is on purpose: --expect {}", shell_word(&expectation)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    /// It worked after a drop, or after a silence longer than the time-out.
    Slow,
    Failed,
    /// It failed, and too little was seen to say why.
    Undiagnosed,
    Expected,
    /// The client lost interest, or probe stopped, too early to tell.
    Abandoned,
    /// A local proxy took it over; the proxy's own connection is judged.
    Proxied,
    /// A default address that does not exist here.
    NotOffered,
}

impl Outcome {
    pub const ALL: [Self; 8] = [
        Self::Ok,
        Self::Slow,
        Self::Failed,
        Self::Undiagnosed,
        Self::Expected,
        Self::Abandoned,
        Self::Proxied,
        Self::NotOffered,
    ];

    pub fn id(self) -> &'static str {
        ["ok", "slow", "failed", "undiagnosed", "expected", "abandoned", "proxied", "not_offered"]
            [self as usize]
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::Ok => "The request was answered.",
            Self::Slow => "It worked, but only after a drop or after a silence longer than --timeout.",
            Self::Failed => "It failed, and a finding says why.",
            Self::Undiagnosed => {
                "It failed, and too little was seen to say why. The daemon follows that client's next attempt \
                 in full; `probe trace` follows every one."
            }
            Self::Expected => "It failed in a way that --expect says is on purpose.",
            Self::Abandoned => "The client lost interest, or probe stopped, too early to tell.",
            Self::Proxied => "A local proxy took it over. The proxy's own connection is judged.",
            Self::NotOffered => "The address is a default that does not exist on this network.",
        }
    }
}

/// A connection or query whose fate is known.
#[derive(Clone, Debug)]
pub struct Connection {
    pub target: TargetName,
    pub address: SocketAddr,
    pub client: Client,
    /// Where it was last seen heading.
    pub endpoint: SocketAddr,
    pub by_check: bool,
    /// How many like it this stands for.
    pub count: u64,
    pub outcome: Outcome,
    /// The outcome that it was counted under while it still worked.
    pub replaces: Option<Outcome>,
    pub cause: Option<Cause>,
    pub started: Option<SystemTime>,
    /// From the SYN to the SYN-ACK, or from a query to its answer.
    pub latency: Option<Duration>,
    pub protocol: Protocol,
    /// For a metadata service: its latest request and status, as far as they were seen.
    pub method: Option<Method>,
    pub status: Option<u16>,
    /// Filled in only on request.
    pub request_path: Vec<Hop>,
    pub reply_path: Vec<Hop>,
    /// Also filled in only on request.
    pub passage: Option<Box<Passage>>,
}

impl Connection {
    /// What its latency covers.
    pub fn timed_part(&self) -> &'static str {
        if self.protocol == Protocol::Tcp { "handshake" } else { "answer" }
    }

    /// Such as `PUT 200`.
    pub fn exchange(&self) -> Option<String> {
        let method = self.method.map(|method| if method == Method::Put { "PUT" } else { "GET" }.to_owned());
        let words: Vec<String> =
            method.into_iter().chain(self.status.map(|status| status.to_string())).collect();
        (!words.is_empty()).then(|| words.join(" "))
    }
}

/// How one request of `check` fared.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckResult {
    #[serde(with = "WholeClient")]
    pub client: Client,
    pub target: TargetName,
    /// `None` for a name that could not be resolved.
    pub address: Option<SocketAddr>,
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// What the request itself ended with.
    pub error: Option<String>,
}

/// With the fields that the output leaves out.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Client")]
struct WholeClient {
    ip: IpAddr,
    pod: Option<String>,
    process: Option<String>,
    namespace: Namespace,
    host_network: bool,
    is_remote: bool,
}

impl CheckResult {
    pub fn is_failure(&self) -> bool {
        matches!(self.outcome, Outcome::Failed | Outcome::Undiagnosed)
    }
}
