//! Two nodes side by side: the outcomes, then what explains them, then the rest.

use std::collections::{BTreeMap, BTreeSet};

use probe_model::{
    exchange::Effect,
    finding::{Finding, Outcome},
    recording::Header,
    target::TargetName,
    text::printable,
    words::{Cause, Sentence},
};
use serde_json::json;

use super::{Tally, json::line, layout::paragraph};
use crate::recording::ReplayItem;

const NAME: usize = 18;
const COLUMN: usize = 40;

/// Stands for the value of a fact that a node lacks, in JSON too.
pub const ABSENT: &str = "-";

pub fn spoken(value: &str) -> &str {
    if value == ABSENT { "none" } else { value }
}

pub struct Side {
    pub facts: BTreeMap<String, String>,
    pub tally: Tally,
}

pub struct Comparison<'a> {
    sides: [&'a Side; 2],
    /// What the bad node shows and the good one does not.
    news: Vec<Finding>,
}

/// Parts of the names of the facts that can bring a cause about.
pub fn suspects(cause: Cause) -> &'static [&'static str] {
    match cause {
        Cause::ImdsHopLimit => &["IMDS", "CNI"],
        Cause::VethMacStale => &["udev", "CNI"],
        Cause::VethDown => &["ifupdown"],
        Cause::ForwardingDisabled => &["ip_forward", "forwarding"],
        Cause::RpFilter => &["rp_filter", "ip rule"],
        Cause::Misrouted | Cause::NoRoute => &["ip rule", "networkd", "ec2-net-utils"],
        Cause::NeighbourUnresolved => &["gc_thresh"],
        Cause::MtuBlackhole => &["MTU"],
        Cause::ServiceNotTranslated | Cause::SnatMissing | Cause::ImdsRedirectDead => {
            &["proxy mode", "NAT ", "module "]
        }
        Cause::ReplyNotTranslated => &["bridge-nf", "br_netfilter"],
        Cause::ConntrackFull => &["nf_conntrack_max"],
        Cause::ConntrackInvalid => &["be_liberal", "firewall "],
        Cause::FirewallDrop => &["firewall ", "iptables backend"],
        _ => &[],
    }
}

impl Side {
    pub fn new(header: &Header) -> Self {
        let mut side = Self { facts: header.snapshot.clone(), tally: Tally::default() };
        side.tally.expect_targets(&header.ready.targets);
        side.tally.take_settings(&header.settings, &header.ready.targets);
        side
    }

    pub fn take(&mut self, heard: ReplayItem) {
        let ReplayItem::Effect(effect) = heard else { return };
        self.tally.count(effect);
        if let Effect::TokenTtl(ttl) = effect {
            self.facts.insert("IMDS hop limit".to_owned(), ttl.to_string());
        }
    }

    fn outcome(&self, target: &TargetName) -> String {
        let counts = self.tally.outcomes.get(target).cloned().unwrap_or_default();
        let (worked, total) = (counts.get(&Outcome::Ok).unwrap_or(&0), counts.values().sum::<u64>());
        let causes: BTreeSet<&str> = self
            .findings()
            .filter(|finding| finding.target == *target)
            .map(|finding| finding.diagnosis.cause().id())
            .collect();
        let summary = if total == 0 { "no connections".to_owned() } else { format!("{worked}/{total} ok") };
        [summary.as_str()].into_iter().chain(causes).collect::<Vec<_>>().join(", ")
    }

    fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.tally.listed.iter().map(|listed| &listed.finding)
    }
}

impl<'a> Comparison<'a> {
    pub fn new(good: &'a Side, bad: &'a Side) -> Self {
        let key = |finding: &Finding| (finding.diagnosis.cause(), finding.target.clone());
        let mut news: Vec<Finding> = bad
            .findings()
            .filter(|finding| !finding.expected && !good.findings().any(|other| key(other) == key(finding)))
            .cloned()
            .collect();
        news.sort_by_key(|finding| (finding.diagnosis.cause(), finding.diagnosis.origin.is_none()));
        news.dedup_by_key(|finding| finding.diagnosis.cause());
        Self { sides: [good, bad], news }
    }

    pub fn finds_something(&self) -> bool {
        !self.news.is_empty()
    }

    /// Each fact that differs, with the cause that it may explain.
    fn differences(&self) -> Vec<(&'a str, [&'a str; 2], Option<Cause>)> {
        let names: BTreeSet<&String> = self.sides.iter().flat_map(|side| side.facts.keys()).collect();
        let difference = |name: &'a String| {
            let values = self.sides.map(|side| side.facts.get(name).map_or(ABSENT, String::as_str));
            let cause = self
                .news
                .iter()
                .map(|finding| finding.diagnosis.cause())
                .find(|cause| suspects(*cause).iter().any(|part| name.contains(part)));
            // What only one run happened to observe is no difference between the nodes.
            let is_unobserved = name.starts_with("IMDS") && values.contains(&ABSENT);
            (values[0] != values[1] && !is_unobserved).then_some((name.as_str(), values, cause))
        };
        names.into_iter().filter_map(difference).collect()
    }

    fn targets(&self) -> impl Iterator<Item = &'a TargetName> {
        self.sides.iter().flat_map(|side| side.tally.outcomes.keys()).collect::<BTreeSet<_>>().into_iter()
    }

    pub fn json(&self) -> String {
        let [good, bad] = self.sides;
        let outcomes = self.targets().map(|target| {
            line(
                "outcome",
                &json!({ "target": target, "good": good.outcome(target), "bad": bad.outcome(target) }),
            )
        });
        let differences = self.differences().into_iter().map(|(name, [good, bad], cause)| {
            line(
                "difference",
                &json!({ "name": name, "good": good, "bad": bad, "explains": cause.map(Cause::id) }),
            )
        });
        outcomes.chain(differences).collect()
    }

    pub fn text(&self) -> String {
        let row = |name: &str, [good, bad]: [String; 2]| match printable(&good) {
            good if good.chars().count() < COLUMN => paragraph(&format!("{name:NAME$}{good:COLUMN$}"), &bad),
            _ => paragraph(&format!("{name:NAME$}"), &good) + &paragraph(&" ".repeat(NAME + COLUMN), &bad),
        };
        let mut text = row("", ["GOOD", "BAD"].map(str::to_owned));
        for name in ["distro", "kernel"] {
            text += &row(name, self.sides.map(|side| side.facts.get(name).cloned().unwrap_or_default()));
        }
        text.extend(
            self.targets().map(|target| row(&target.title(), self.sides.map(|side| side.outcome(target)))),
        );
        let differences = self.differences();
        let lines = |cause: Option<Cause>| {
            let bearing = differences
                .iter()
                .filter(|(name, _, explained)| *explained == cause && !["distro", "kernel"].contains(name));
            bearing
                .map(|(name, [good, bad], _)| {
                    paragraph("  ", &format!("{name}: {} on GOOD, {} on BAD", spoken(good), spoken(bad)))
                })
                .collect::<String>()
        };
        for Finding { diagnosis, .. } in &self.news {
            text += &format!(
                "\n{}",
                paragraph("", &format!("Why {} on BAD: {}", diagnosis.cause().id(), diagnosis.summary()))
            );
            let differing = lines(Some(diagnosis.cause()));
            text += if differing.is_empty() {
                "  No recorded setting that bears on it differs.\n"
            } else {
                &differing
            };
            if let Some(origin) = &diagnosis.origin {
                text += &paragraph(
                    &format!("  {}: ", origin.origin.id()),
                    &format!(
                        "{} {}",
                        origin.origin.text().summary,
                        origin.evidence.iter().map(Sentence::to_string).collect::<Vec<_>>().join("; ")
                    ),
                );
            }
        }
        if self.news.is_empty() {
            text += "\nBAD shows no failure that GOOD does not.\n";
        }
        match lines(None) {
            rest if rest.is_empty() => text + "\nNothing else differs.\n",
            rest => text + "\nOther differences\n" + &rest,
        }
    }
}
