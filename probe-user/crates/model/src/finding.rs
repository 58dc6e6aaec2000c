//! What probe tells its user.

use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{
    event::Namespace,
    step::Step,
    target::TargetName,
    words::{Cause, Origin},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    /// The kernel showed it.
    Observed,
    /// It follows from what was seen, but the kernel did not show it.
    Inferred,
}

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
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = if self.host_network { "host " } else { "" };
        match (&self.pod, &self.process) {
            (Some(pod), _) => f.write_str(pod),
            (None, Some(process)) => write!(f, "{host}{} ({process})", self.ip),
            (None, None) => write!(f, "{host}{}", self.ip),
        }
    }
}

/// How a request died.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub cause: Cause,
    pub confidence: Confidence,
    pub details: BTreeMap<&'static str, serde_json::Value>,
    pub evidence: Vec<String>,
    /// What to do here, where that differs from the cause's general advice.
    pub advice: Option<String>,
    pub steps: Vec<Step>,
    /// Somebody may have meant it, so no step goes around it and `--expect` is offered.
    pub deliberate: bool,
    pub origin: Option<Attribution>,
}

/// Who set the node up that way.
#[derive(Clone, Debug)]
pub struct Attribution {
    pub origin: Origin,
    pub distro: String,
    pub evidence: Vec<String>,
    pub advice: Option<String>,
    pub steps: Vec<Step>,
}

impl Attribution {
    pub fn steps(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.steps.extend(steps);
        self
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }

    pub fn fix(&self) -> &str {
        self.advice.as_deref().unwrap_or(self.origin.text().fix)
    }

    pub fn summary(&self) -> String {
        format!("{}: {}", self.distro, self.origin.text().summary)
    }
}

impl Diagnosis {
    pub fn observed(cause: Cause) -> Self {
        Self {
            cause,
            confidence: Confidence::Observed,
            details: BTreeMap::new(),
            evidence: vec![],
            advice: None,
            steps: vec![],
            deliberate: false,
            origin: None,
        }
    }

    pub fn inferred(cause: Cause) -> Self {
        Self { confidence: Confidence::Inferred, ..Self::observed(cause) }
    }

    /// The Kubernetes object that it is about, for the causes that have no client.
    pub fn object(&self) -> Option<String> {
        let named = |(kind, detail)| Some(format!("{kind} {}", self.details.get(detail)?.as_str()?));
        [("Node", "node"), ("NodeClaim", "nodeclaim")].into_iter().find_map(named)
    }

    pub fn detail(mut self, name: &'static str, value: impl Into<serde_json::Value>) -> Self {
        self.details.insert(name, value.into());
        self
    }

    pub fn proof(mut self, line: impl Into<String>) -> Self {
        self.evidence.push(line.into());
        self
    }

    pub fn proofs(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn step(self, step: Step) -> Self {
        self.steps([step])
    }

    pub fn steps(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.steps.extend(steps);
        self
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }

    pub fn deliberate(self) -> Self {
        Self { deliberate: true, ..self }
    }

    pub fn fix(&self) -> &str {
        self.advice.as_deref().unwrap_or(self.cause.text().fix)
    }

    pub fn text_detail(&self, name: &str) -> Option<&str> {
        self.details.get(name)?.as_str()
    }

    pub fn particulars(&self) -> Particulars {
        const NAMES: [&str; 14] = [
            "endpoint",
            "interface",
            "neighbour",
            "backend",
            "table",
            "chain",
            "rule_chain",
            "rule",
            "comment",
            "network_policy",
            "sysctl",
            "reason",
            "rcode",
            "status",
        ];
        let mut known: BTreeMap<_, _> =
            NAMES.into_iter().filter_map(|name| Some((name, self.details.get(name)?.clone()))).collect();
        known.extend(self.details.get("policy").map(|policy| ("rule", policy.clone())));
        Particulars(known)
    }
}

/// What sets two failures with one cause apart.
#[derive(Clone, Debug)]
pub struct Particulars(BTreeMap<&'static str, serde_json::Value>);

impl Particulars {
    /// What only one of the two knows is no difference: the daemon sees some attempts in less detail.
    pub fn agree_with(&self, other: &Self) -> bool {
        self.0.iter().all(|(name, value)| other.0.get(name).is_none_or(|theirs| theirs == value))
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub diagnosis: Diagnosis,
    pub target: TargetName,
    pub address: Option<SocketAddr>,
    pub client: Option<Client>,
    /// The way that the fatal packet took, step by step.
    pub path: Vec<String>,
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
            (who, _) => who.unwrap_or_else(|| self.target.title().into_owned()),
        }
    }

    pub fn is_repeated_by(&self, other: &Self) -> bool {
        let who = |finding: &Self| {
            finding
                .client
                .as_ref()
                .map(|client| (client.namespace, client.ip, client.host_network.then(|| client.pod.clone())))
        };
        (self.diagnosis.cause, &self.target, who(self)) == (other.diagnosis.cause, &other.target, who(other))
            && (self.address, self.diagnosis.object()) == (other.address, other.diagnosis.object())
            && self.diagnosis.particulars().agree_with(&other.diagnosis.particulars())
    }

    /// Whether `other` is the same fault, met by another client or on the way to another target.
    pub fn is_like(&self, other: &Self) -> bool {
        const PERSONAL: [&str; 6] =
            ["interface", "entries", "node", "nodeclaim", "recovered", "delay_seconds"];
        let shared = |Self { diagnosis, address, expected, .. }: &Self| {
            let mut details = diagnosis.details.clone();
            details.retain(|name, _| !PERSONAL.contains(name));
            let address = address.filter(|_| !diagnosis.cause.spans_targets());
            (diagnosis.cause, diagnosis.origin.as_ref().map(|own| own.origin), address, *expected, details)
        };
        shared(self) == shared(other)
    }

    /// For what may be deliberate.
    pub fn expect_hint(&self) -> Option<String> {
        let (cause, target) = (self.diagnosis.cause.id(), self.target.id());
        self.diagnosis.deliberate.then(|| format!("If this is on purpose: --expect {cause}:{target}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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
    pub by_check: bool,
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// From the SYN to the SYN-ACK, or from a query to its answer.
    pub latency: Option<Duration>,
    /// For IMDS, such as `PUT 200`.
    pub exchange: Option<String>,
    /// Filled in only on request.
    pub request_path: Vec<String>,
    pub reply_path: Vec<String>,
}

/// How one request of `check` fared.
pub struct CheckResult {
    pub client: Client,
    pub target: TargetName,
    pub address: SocketAddr,
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// What the request itself ended with.
    pub error: Option<String>,
}

impl CheckResult {
    pub fn is_failure(&self) -> bool {
        matches!(self.outcome, Outcome::Failed | Outcome::Undiagnosed)
    }
}

/// `CAUSE[:TARGET[:POD]]`: a failure that is on purpose.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expectation {
    cause: String,
    target: Option<TargetName>,
    pod: Option<String>,
}

impl Expectation {
    pub fn covers(&self, cause: Cause, target: &TargetName, pod: Option<&str>) -> bool {
        self.cause == cause.id()
            && self.target.as_ref().is_none_or(|name| name == target)
            && self.pod.as_deref().is_none_or(|glob| pod_matches(glob, pod))
    }
}

impl FromStr for Expectation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.splitn(3, ':');
        let cause = parts.next().unwrap_or_default();
        Cause::from_id(cause).ok_or_else(|| format!("`{cause}` is no cause; `probe explain` lists them"))?;
        let target = match parts.next().unwrap_or_default() {
            "" | "*" => None,
            id => {
                let name = TargetName::new(id);
                if name.built_in().is_none() && name != TargetName::CLUSTER {
                    return Err(format!("`{id}` is no target; use imds, api, dns, cluster or *"));
                }
                Some(name)
            }
        };
        Ok(Self { cause: cause.to_owned(), target, pod: parts.next().map(pod_glob).transpose()? })
    }
}

pub fn pod_glob(text: &str) -> Result<String, String> {
    glob::Pattern::new(text).map_err(|error| error.msg)?;
    if text.contains(['/', '*']) {
        Ok(text.to_owned())
    } else {
        Err(format!("give NAMESPACE/NAME, or '*/{text}'"))
    }
}

pub fn pod_matches(glob: &str, pod: Option<&str>) -> bool {
    pod.is_some_and(|pod| glob::Pattern::new(glob).is_ok_and(|glob| glob.matches(pod)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::BuiltIn;

    #[test]
    fn an_expectation_narrows_by_target_and_pod() {
        let expectation: Expectation = "firewall-drop:api:shop/*".parse().unwrap();
        assert!(expectation.covers(Cause::FirewallDrop, &BuiltIn::API.name, Some("shop/cart")));
        assert!(!expectation.covers(Cause::FirewallDrop, &BuiltIn::DNS.name, Some("shop/cart")));
        assert!(!expectation.covers(Cause::FirewallDrop, &BuiltIn::API.name, Some("bank/cart")));
        assert!(!expectation.covers(Cause::FirewallDrop, &BuiltIn::API.name, None));
        assert!(!expectation.covers(Cause::NoReply, &BuiltIn::API.name, Some("shop/cart")));
    }

    #[test]
    fn a_misspelt_expectation_is_refused_by_name() {
        assert!("firewall".parse::<Expectation>().unwrap_err().contains("`firewall` is no cause"));
        assert!("no-reply:apis".parse::<Expectation>().unwrap_err().contains("`apis` is no target"));
    }
}
