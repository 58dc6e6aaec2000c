//! How a request died, and who set the node up that way.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    dataplane::Dataplane,
    ec2::{Lead, VpcTrail},
    finding::Server,
    host::sysctl_name,
    journal::Changed,
    network::Direction,
    node::NodeInfo,
    step::Step,
    timing::Timed,
    trail::Trail,
    words::{Cause, Fault, Origin, Sentence, fault, say},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    /// The kernel showed it.
    Observed,
    /// It follows from what was seen, but the kernel did not show it.
    Inferred,
}

/// How a request died.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub fault: Fault,
    pub confidence: Confidence,
    /// The verdict, where the cause's general one would not be true or not say enough.
    pub summary: Option<Sentence>,
    pub trail: Arc<Trail>,
    pub server: Option<Server>,
    pub sysctl: Option<Setting>,
    pub enforcement: Enforcement,
    /// The request that a slow finding shows.
    pub timed: Option<Arc<Timed>>,
    /// A retransmission got through later.
    pub recovered: bool,
    pub evidence: Vec<Sentence>,
    /// What to do here, where that differs from the cause's general advice.
    pub advice: Option<Sentence>,
    pub steps: Vec<Step>,
    /// Somebody may have meant it, so no step goes around it and `--expect` is offered.
    pub deliberate: bool,
    pub origin: Option<Attribution>,
    pub changed: Option<Arc<Changed>>,
    pub ec2: Option<Arc<Lead>>,
    pub vpc: Option<Arc<VpcTrail>>,
}

/// Who dropped a packet, and for which policy.
#[derive(Clone, Debug, Default)]
pub struct Enforcement {
    pub dataplane: Option<Dataplane>,
    /// The dataplane's own number.
    pub reason: Option<u8>,
    pub direction: Option<Direction>,
    pub network_policy: Option<String>,
}

/// The sysctl that a fault rests on.
#[derive(Clone, Debug)]
pub struct Setting {
    /// A path below `/proc/sys`.
    pub key: String,
    /// Given where the host's files could keep it so.
    pub needed: Option<i64>,
}

/// Who set the node up that way.
#[derive(Clone, Debug)]
pub struct Attribution {
    pub origin: Origin,
    /// It is observed if the origin was seen to make the change.
    pub confidence: Confidence,
    pub distro: String,
    pub evidence: Vec<Sentence>,
    pub advice: Option<Sentence>,
    pub steps: Vec<Step>,
}

impl Attribution {
    pub fn steps(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.steps.extend(steps);
        self
    }

    pub fn advise(self, advice: impl Into<Option<Sentence>>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    pub fn fix(&self) -> String {
        self.advice.as_ref().map_or(self.origin.text().fix.to_owned(), Sentence::to_string)
    }

    pub fn summary(&self) -> String {
        let summary = self.origin.text().summary;
        if self.distro == NodeInfo::UNKNOWN_DISTRO {
            summary.to_owned()
        } else {
            format!("{}: {summary}", self.distro)
        }
    }
}

impl Diagnosis {
    pub const MAX_PROOF_LINES: usize = 12;

    pub fn observed(fault: impl Into<Fault>) -> Self {
        Self {
            fault: fault.into(),
            confidence: Confidence::Observed,
            summary: None,
            trail: Arc::default(),
            server: None,
            sysctl: None,
            enforcement: Enforcement::default(),
            timed: None,
            recovered: false,
            evidence: vec![],
            advice: None,
            steps: vec![],
            deliberate: false,
            origin: None,
            changed: None,
            ec2: None,
            vpc: None,
        }
    }

    pub fn inferred(fault: impl Into<Fault>) -> Self {
        Self { confidence: Confidence::Inferred, ..Self::observed(fault) }
    }

    pub fn cause(&self) -> Cause {
        self.fault.cause()
    }

    /// Replaces the fault with one that has more details.
    pub fn of(self, fault: impl Into<Fault>) -> Self {
        Self { fault: fault.into(), ..self }
    }

    /// The Node that it is about, for the causes that have no client.
    pub fn node(&self) -> Option<&str> {
        match &self.fault {
            Fault::NodeUninitialized(fault::NodeUninitialized { node })
            | Fault::ProviderIdInvalid(fault::ProviderIdInvalid { node, .. }) => Some(node),
            Fault::NodeNotRegistered(fault::NodeNotRegistered { node, .. })
            | Fault::NodeclaimMismatch(fault::NodeclaimMismatch { node, .. }) => node.as_deref(),
            _ => None,
        }
    }

    /// That Node, or else the NodeClaim.
    pub fn object(&self) -> Option<String> {
        match (self.node(), &self.fault) {
            (None, Fault::NodeclaimMismatch(fault)) => {
                fault.nodeclaim.as_ref().map(|name| format!("NodeClaim {name}"))
            }
            (node, _) => node.map(|name| format!("Node {name}")),
        }
    }

    pub fn proof(self, line: Sentence) -> Self {
        self.proofs([line])
    }

    pub fn proofs(mut self, lines: impl IntoIterator<Item = Sentence>) -> Self {
        for line in lines {
            if self.evidence.len() < Self::MAX_PROOF_LINES && !self.evidence.contains(&line) {
                self.evidence.push(line);
            }
        }
        self
    }

    /// Adds lines that matter more than the earliest ones, which give way.
    pub fn closing_proofs(mut self, lines: impl IntoIterator<Item = Sentence>) -> Self {
        self.evidence.extend(lines.into_iter().take(Self::MAX_PROOF_LINES));
        self.evidence.drain(..self.evidence.len().saturating_sub(Self::MAX_PROOF_LINES));
        self
    }

    pub fn summed_up(self, summary: Sentence) -> Self {
        Self { summary: Some(summary), ..self }
    }

    pub fn summary(&self) -> String {
        self.summary.as_ref().map_or(self.cause().text().summary.to_owned(), Sentence::to_string)
    }

    pub fn step(self, step: Step) -> Self {
        self.steps([step])
    }

    pub fn steps(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        self.steps.extend(steps);
        self
    }

    pub fn advise(self, advice: impl Into<Option<Sentence>>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    pub fn only_inferred(self) -> Self {
        Self { confidence: Confidence::Inferred, ..self }
    }

    pub fn deliberate(self) -> Self {
        Self { deliberate: true, ..self }
    }

    pub fn fix(&self) -> String {
        let advice = self.advice.as_ref().map_or(self.cause().text().fix.to_owned(), Sentence::to_string);
        match self.changed.as_ref().and_then(|changed| changed.stamp.actor.as_ref()) {
            Some(actor) => format!("{advice} {}", say::stop_actor(actor)),
            None => advice,
        }
    }

    /// `details`, as JSON has them. They are only shown and compared: rules read the fault.
    pub fn details(&self) -> BTreeMap<&'static str, Value> {
        let unread = self.vpc.as_ref().map(|vpc| &vpc.walk.unread).filter(|unread| !unread.is_empty());
        let shared = [
            ("sysctl", self.sysctl.as_ref().map(|setting| sysctl_name(&setting.key).into())),
            ("sysctl_needed", self.sysctl.as_ref().and_then(|setting| setting.needed).map(Value::from)),
            ("recovered", self.recovered.then_some(true.into())),
            ("dataplane", self.enforcement.dataplane.map(|dataplane| json!(dataplane))),
            ("dataplane_reason", self.enforcement.reason.map(Value::from)),
            ("direction", self.enforcement.direction.map(|direction| direction.id().into())),
            ("network_policy", self.enforcement.network_policy.clone().map(Value::from)),
            ("unread", unread.map(|unread| json!(Vec::from_iter(unread.iter().map(say::unread_in_vpc))))),
        ];
        self.fault
            .details()
            .into_iter()
            .chain(shared)
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }

    pub fn key_details(&self) -> KeyDetails {
        const NAMES: [&str; 18] = [
            "stage",
            "culprit",
            "dataplane_reason",
            "fell_back_to_v1",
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
        let mut known = self.details();
        if let Some(policy) = known.remove("policy") {
            known.insert("rule", policy);
        }
        known.retain(|name, _| NAMES.contains(name));
        KeyDetails(known)
    }
}

/// The details that tell apart two failures with one cause.
#[derive(Clone, Debug)]
pub struct KeyDetails(BTreeMap<&'static str, Value>);

impl KeyDetails {
    /// What only one of the two knows is no difference: the daemon sees some attempts in less detail.
    pub fn agree_with(&self, other: &Self) -> bool {
        self.0.iter().all(|(name, value)| other.0.get(name).is_none_or(|theirs| theirs == value))
    }
}

impl Diagnosis {
    /// The trail, as it is shown.
    pub fn trail_lines(&self) -> impl Iterator<Item = TrailLine> {
        let pod = self.server.as_ref().and_then(|server| server.pod.as_deref());
        let on_the_node = self.trail.decisions.iter().enumerate().map(move |(index, decision)| TrailLine {
            zone: decision.zone.id(),
            kind: decision.what.kind(),
            text: say::decision(decision).naming_server(pod),
            culprit: self.trail.culprit == Some(index),
        });
        let in_the_vpc = self.vpc.iter().flat_map(|vpc| {
            vpc.walk.hops.iter().enumerate().map(|(index, hop)| TrailLine {
                zone: "vpc",
                kind: hop.what.kind(),
                text: say::hop(hop),
                culprit: vpc.culprit == Some(index),
            })
        });
        on_the_node.chain(in_the_vpc)
    }
}

#[derive(Serialize)]
pub struct TrailLine {
    pub zone: &'static str,
    pub kind: &'static str,
    pub text: Sentence,
    pub culprit: bool,
}
