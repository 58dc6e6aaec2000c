//! The daemon's metrics, and its list of recent findings. Every label has a bounded set of values.

mod families;
mod imds_v1;
mod queries;
mod requests;

use std::{
    collections::{HashSet, VecDeque},
    time::{Duration, Instant},
};

use anyhow::Result;
use probe_model::{
    exchange::Effect,
    finding::{Finding, Outcome},
    recording::Ready,
    target::{BuiltIn, TargetName},
    text::printable,
    words::Cause,
};
use prometheus::{
    HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder,
    core::Collector,
};
use serde_json::Value;

use crate::report::json;

/// Longer than a crash loop's back-off, so that a pod that keeps failing stays active.
const ACTIVE_FOR: Duration = Duration::from_secs(360);
const MAX_RECENT: usize = 256;
const MAX_DROP_REASONS: usize = 64;
const CONNECT_BUCKETS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.5, 5.0];

struct Recent {
    finding: Finding,
    count: u64,
    last_seen: Instant,
}

pub struct Metrics {
    registry: Registry,
    findings: IntCounterVec,
    active: IntGaugeVec,
    connections: IntCounterVec,
    connect_duration: HistogramVec,
    drops: IntCounterVec,
    token_ttl: IntGaugeVec,
    hops_needed: IntGaugeVec,
    conntrack_entries: IntGaugeVec,
    conntrack_limit: IntGaugeVec,
    node_info: IntGaugeVec,
    hook_available: IntGaugeVec,
    target_known: IntGaugeVec,
    blind: IntGaugeVec,
    lost: IntCounter,
    cut_off: IntGaugeVec,
    imds_v1: imds_v1::Clients,
    queries: queries::Queries,
    requests: requests::Requests,
    untimed: IntCounterVec,
    /// Those that are wanted, whether or not they have an address.
    targets: Vec<TargetName>,
    drop_reasons: HashSet<String>,
    recent: VecDeque<Recent>,
}

/// A gauge without labels is left out until it is first set, so that unknown never reads as zero.
fn only(gauge: &IntGaugeVec) -> prometheus::IntGauge {
    gauge.with_label_values::<&str>(&[])
}

impl Metrics {
    pub fn new(other_targets: impl Iterator<Item = TargetName>, inbound: bool) -> Result<Self> {
        fn register<C: Collector + Clone + 'static>(
            registry: &Registry,
            collector: prometheus::Result<C>,
        ) -> Result<C> {
            let collector = collector?;
            registry.register(Box::new(collector.clone()))?;
            Ok(collector)
        }
        let registry = Registry::new();
        let counter =
            |name, help, labels| register(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let gauge = |name, help, labels| register(&registry, IntGaugeVec::new(Opts::new(name, help), labels));
        let latency = HistogramOpts::new("probe_connect_duration_seconds", "From the SYN to the SYN-ACK.")
            .buckets(CONNECT_BUCKETS.into());
        let metrics = Self {
            findings: counter(
                "probe_findings_total",
                "Failures with a known cause, repeats too, expected ones not.",
                &["cause", "target"],
            )?,
            active: gauge(
                "probe_finding_active",
                "1 while a client has failed this way in the last six minutes.",
                &["cause", "target", "origin", "client_namespace", "client_pod"],
            )?,
            connections: counter(
                "probe_connections_total",
                "Connections by how they ended.",
                &["target", "outcome"],
            )?,
            connect_duration: register(&registry, HistogramVec::new(latency, &["target"]))?,
            drops: counter(
                "probe_drops_total",
                "Packets of those connections that the kernel dropped.",
                &["target", "reason"],
            )?,
            token_ttl: gauge(
                "probe_imds_token_reply_ttl",
                "The instance's hop limit, as seen on the wire.",
                &[],
            )?,
            hops_needed: gauge(
                "probe_imds_hops_needed",
                "The hop limit that the furthest client seen needs.",
                &[],
            )?,
            conntrack_entries: gauge(
                "probe_conntrack_entries",
                "Entries in the node's conntrack table.",
                &[],
            )?,
            conntrack_limit: gauge("probe_conntrack_limit", "The most entries that it may have.", &[])?,
            node_info: gauge(
                "probe_node_info",
                "Always 1.",
                &["distro", "distro_version", "kernel", "arch", "cni", "proxy_mode"],
            )?,
            hook_available: gauge("probe_hook_available", "1 if this kernel hook could be used.", &["hook"])?,
            target_known: gauge(
                "probe_target_known",
                "1 if the target is watched: it has an address, or the cluster could be checked.",
                &["target"],
            )?,
            blind: gauge("probe_blind", "1 while some pods or state cannot be seen; /readyz says why.", &[])?,
            lost: register(
                &registry,
                IntCounter::new("probe_events_lost_total", "Events that there was no room for."),
            )?,
            imds_v1: imds_v1::Clients::new(counter(
                "probe_imds_v1_requests_total",
                "Requests to IMDS that bore no token.",
                &["client_namespace", "client_pod", "process"],
            )?),
            cut_off: gauge(
                "probe_pods_cut_off",
                "1 while two or more pods have failed, and none has got through since.",
                &["target"],
            )?,
            queries: queries::Queries::default(),
            requests: requests::Requests::default(),
            untimed: counter(
                "probe_requests_untimed_total",
                "Requests that there was no room to time.",
                &[],
            )?,
            targets: BuiltIn::USUAL.iter().map(|known| known.name.clone()).chain(other_targets).collect(),
            drop_reasons: HashSet::new(),
            recent: VecDeque::new(),
            registry,
        };
        metrics.note_cluster_checked(false);
        if inbound {
            metrics.start_at_zero(TargetName::INBOUND.id());
        }
        Ok(metrics)
    }

    /// A counter that starts at its first failure shows no increase.
    fn start_at_zero(&self, target: &str) {
        let cluster = TargetName::CLUSTER;
        for cause in Cause::ALL.iter().filter(|cause| !cause.is_of_vpc()) {
            self.findings
                .with_label_values(&[cause.id(), if cause.is_of_cluster() { cluster.id() } else { target }]);
        }
        Outcome::ALL
            .iter()
            .for_each(|outcome| _ = self.connections.with_label_values(&[target, outcome.id()]));
        self.connect_duration.with_label_values(&[target]);
        self.drops.with_label_values(&[target, "other"]);
    }

    pub fn describe(&self, Ready { node, targets, hooks, .. }: &Ready) {
        self.node_info.reset();
        let labels = [
            node.distro.as_str(),
            &node.distro_version,
            &node.kernel,
            &node.arch,
            &node.networking.cni,
            node.networking.proxy_mode.id(),
        ];
        self.node_info.with_label_values(&labels.map(|label| printable(label))).set(1);
        for hook in hooks {
            self.hook_available.with_label_values(&[&hook.name]).set(hook.available.into());
        }
        for name in self.targets.iter().chain(targets.iter().map(|target| &target.name)) {
            self.start_at_zero(name.id());
            self.target_known
                .with_label_values(&[name.id()])
                .set(targets.iter().any(|target| target.name == *name).into());
        }
    }

    pub fn note_cut_off(&self, target: &TargetName, is_cut_off: bool) {
        self.cut_off.with_label_values(&[target.id()]).set(is_cut_off.into());
    }

    pub fn note_blind(&self, is_blind: bool) {
        only(&self.blind).set(is_blind.into());
    }

    pub fn note_cluster_checked(&self, checked: bool) {
        self.target_known.with_label_values(&[TargetName::CLUSTER.id()]).set(checked.into());
    }

    pub fn take(&mut self, effect: &Effect) {
        match effect {
            Effect::Finding { finding, .. } => self.note_finding(finding),
            Effect::Connection(connection) => {
                self.connections
                    .with_label_values(&[connection.target.id(), connection.outcome.id()])
                    .inc_by(connection.count);
                if let Some(latency) = connection.latency {
                    self.connect_duration
                        .with_label_values(&[connection.target.id()])
                        .observe(latency.as_secs_f64());
                }
            }
            Effect::Drop { target, reason } => {
                if self.drop_reasons.len() < MAX_DROP_REASONS {
                    self.drop_reasons.insert(reason.clone());
                }
                self.drops
                    .with_label_values(&[
                        target.id(),
                        if self.drop_reasons.contains(reason) { reason } else { "other" },
                    ])
                    .inc();
            }
            Effect::Counted { target, endpoint: Some(endpoint), counts } => {
                self.queries.add(target, *endpoint, counts)
            }
            Effect::Counted { target, counts, .. } => {
                self.connections
                    .with_label_values(&[target.id(), Outcome::Ok.id()])
                    .inc_by(counts.unfollowed);
            }
            Effect::Tokenless(client, count) => self.imds_v1.add(client, *count, Instant::now()),
            Effect::TokenTtl(ttl) => only(&self.token_ttl).set((*ttl).into()),
            Effect::HopLimitNeeded(needed) => {
                only(&self.hops_needed).set(only(&self.hops_needed).get().max((*needed).into()))
            }
            Effect::Counters(counters) => {
                if let Some(conntrack) = counters.conntrack {
                    only(&self.conntrack_entries).set(conntrack.entries as i64);
                    only(&self.conntrack_limit).set(conntrack.limit as i64);
                }
            }
            Effect::Lost(count) => self.lost.inc_by(*count),
            Effect::Timed { target, histogram, .. } => {
                histogram.iter().for_each(|rise| self.requests.add(target, rise))
            }
            Effect::Untimed(count) => self.untimed.with_label_values::<&str>(&[]).inc_by(*count),
            Effect::Announced(_)
            | Effect::Served(_)
            | Effect::Total(..)
            | Effect::Worked(..)
            | Effect::Answered { .. }
            | Effect::Lookup(_)
            | Effect::Lease(_)
            | Effect::Blind(_) => {}
        }
    }

    fn note_finding(&mut self, finding: &Finding) {
        if !finding.expected {
            self.findings.with_label_values(&[finding.diagnosis.cause().id(), finding.target.id()]).inc();
        }
        let pod = |finding: &Finding| finding.client.as_ref().and_then(|client| client.pod.clone());
        let known = self.recent.iter().position(|recent| {
            recent.finding.is_repeated_by(finding) && pod(&recent.finding) == pod(finding)
        });
        let (finding, count) = known
            .and_then(|index| self.recent.remove(index))
            .map_or_else(|| (finding.clone(), 0), |recent| (recent.finding.after(finding), recent.count));
        self.recent.push_front(Recent { finding, count: count + 1, last_seen: Instant::now() });
        self.recent.truncate(MAX_RECENT);
    }

    pub fn exposition(&self) -> Result<String> {
        self.active.reset();
        for Recent { finding, .. } in self
            .recent
            .iter()
            .filter(|recent| recent.last_seen.elapsed() < ACTIVE_FOR && !recent.finding.expected)
        {
            let pod = printable(
                finding.client.as_ref().and_then(|client| client.pod.as_deref()).unwrap_or_default(),
            );
            let (namespace, name) = pod.split_once('/').unwrap_or_default();
            let origin = finding.diagnosis.origin.as_ref().map_or("", |origin| origin.origin.id());
            self.active
                .with_label_values(&[
                    finding.diagnosis.cause().id(),
                    finding.target.id(),
                    origin,
                    namespace,
                    name,
                ])
                .set(1);
        }
        Ok(TextEncoder::new().encode_to_string(
            &[self.registry.gather(), self.queries.families(), self.requests.families()].concat(),
        )?)
    }

    /// One `finding` line each, the latest first.
    pub fn recent_findings(&self) -> String {
        let line = |recent: &Recent| {
            let mut fields = json::finding_fields(&recent.finding);
            fields["count"] = recent.count.into();
            fields["seconds_ago"] = Value::from(recent.last_seen.elapsed().as_secs());
            json::line("finding", &fields)
        };
        self.recent.iter().map(line).collect()
    }
}
