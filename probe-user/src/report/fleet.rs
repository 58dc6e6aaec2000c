//! Nodes by outcome, and what sets the failing ones apart.

use std::collections::{BTreeMap, BTreeSet};

use probe_model::{
    text::{counted, listed},
    words::Cause,
};
use serde_json::json;

use super::{
    card::Card,
    diff::{ABSENT, Comparison, spoken, suspects},
    json::{self, line},
    layout::{Style, paragraph},
};
use crate::fleet::{Node, State};

const MAX_GROUPS_EXPLAINED: usize = 5;
const MAX_FACTS_SHOWN: usize = 6;

pub struct Group<'a> {
    state: State,
    nodes: Vec<&'a Node>,
}

/// A setting in which no failing node is like any that works.
struct Difference<'a> {
    name: &'a str,
    failing: BTreeSet<&'a str>,
    working: BTreeSet<&'a str>,
}

/// The failing ones come first, and of those the largest.
pub fn group(nodes: &[Node]) -> Vec<Group<'_>> {
    let mut by_state: BTreeMap<State, Vec<&Node>> = BTreeMap::new();
    nodes.iter().for_each(|node| by_state.entry(node.state()).or_default().push(node));
    let mut groups: Vec<Group> = by_state.into_iter().map(|(state, nodes)| Group { state, nodes }).collect();
    groups.iter_mut().for_each(|group| group.nodes.sort_by_key(|node| &node.name));
    groups.sort_by_key(|group| if group.fails() { usize::MAX / 2 - group.nodes.len() } else { usize::MAX });
    groups
}

impl<'a> Group<'a> {
    fn fails(&self) -> bool {
        matches!(self.state, State::Fails(_))
    }

    fn outcome(&self) -> String {
        match &self.state {
            State::Fails(causes) => listed(&Vec::from_iter(causes)),
            State::Unseen(_) => "not seen in full".to_owned(),
            State::Works => "works".to_owned(),
            State::Idle => {
                "no fault was found on this node, and none of its requests was seen to work".to_owned()
            }
        }
    }

    fn names(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.name.as_str()).collect()
    }

    fn values(&self, fact: &str) -> BTreeSet<&'a str> {
        self.nodes.iter().map(|node| node.side.facts.get(fact).map_or(ABSENT, String::as_str)).collect()
    }

    /// Such as ", all debian 11 with 5.10".
    fn systems(&self) -> String {
        let series = |kernel: &str| kernel.splitn(3, '.').take(2).collect::<Vec<_>>().join(".");
        let (distros, kernels) =
            (self.values("distro"), BTreeSet::from_iter(self.values("kernel").into_iter().map(series)));
        let all = if self.nodes.len() > 1 && distros.len() == 1 { "all " } else { "" };
        let or = |values: Vec<String>| if values.len() > 3 { listed(&values) } else { values.join(" or ") };
        format!(
            "{all}{} with {}",
            or(distros.into_iter().map(str::to_owned).collect()),
            or(kernels.into_iter().collect())
        )
    }

    /// Those that bear on its causes come first.
    fn differences(&self, working: &Self) -> Vec<Difference<'a>> {
        let names: BTreeSet<&String> =
            self.nodes.iter().chain(&working.nodes).flat_map(|node| node.side.facts.keys()).collect();
        let all = names.into_iter().map(|name| Difference {
            name,
            failing: self.values(name),
            working: working.values(name),
        });
        // What only some runs happened to observe is no difference between the nodes.
        let is_real = |own: &Difference| {
            own.failing.is_disjoint(&own.working)
                && !(own.name.starts_with("IMDS")
                    && own.failing.union(&own.working).any(|value| *value == ABSENT))
        };
        let mut differences: Vec<Difference> = all.filter(is_real).collect();
        let causes = if let State::Fails(ids) = &self.state {
            ids.iter().filter_map(|id| Cause::from_id(id)).collect()
        } else {
            Vec::new()
        };
        differences.sort_by_key(|own| {
            !causes.iter().flat_map(|cause| suspects(*cause)).any(|part| own.name.contains(part))
        });
        differences
    }

    fn apart_from(&self, working: Option<&Self>) -> String {
        let own =
            format!("{}: fails on {}, {}", self.outcome(), counted(self.nodes.len(), "node"), self.systems());
        let Some(working) = working else { return paragraph("", &format!("{own}.")) };
        let differences = self.differences(working);
        let show = |values: &BTreeSet<&str>| listed(&Vec::from_iter(values.iter().copied().map(spoken)));
        let facts =
            differences.iter().filter(|own| !["distro", "kernel"].contains(&own.name)).take(MAX_FACTS_SHOWN);
        let facts = facts.map(|own| {
            paragraph(
                "  ",
                &format!(
                    "{}: {} where it fails, {} where it works",
                    own.name,
                    show(&own.failing),
                    show(&own.working)
                ),
            )
        });
        let none = if differences.is_empty() { "  No recorded setting sets them apart.\n" } else { "" };
        paragraph("", &format!("{own}; works on {}, {}.", working.nodes.len(), working.systems()))
            + &facts.collect::<String>()
            + none
    }
}

fn working<'a, 'b>(groups: &'a [Group<'b>]) -> Option<&'a Group<'b>> {
    groups.iter().find(|group| group.state == State::Works)
}

pub fn text(groups: &[Group], style: Style, verbose: bool) -> String {
    let mut text = style.strong("Nodes  Outcome") + "\n";
    for group in groups {
        let why = if let State::Unseen(why) = &group.state { format!(": {why}") } else { String::new() };
        text += &paragraph(&format!("{:5}  ", group.nodes.len()), &format!("{}{why}", group.outcome()));
        text += &paragraph("         ", &listed(&group.names()));
    }
    let failing = || groups.iter().filter(|group| group.fails());
    for group in failing().take(MAX_GROUPS_EXPLAINED) {
        text += &format!("\n{}\n", group.apart_from(working(groups)));
        text.extend(
            group.nodes[0]
                .side
                .tally
                .groups()
                .iter()
                .map(|alike| Card::of(alike[0], &alike[1..], verbose).render(style)),
        );
    }
    if let Some((bad, good)) =
        failing().next().zip(working(groups)).map(|(bad, good)| (bad.nodes[0], good.nodes[0]))
    {
        text +=
            &paragraph("", &format!("In this comparison, GOOD is {} and BAD is {}.", good.name, bad.name));
        text += &Comparison::new(&good.side, &bad.side).text();
    }
    text + "\n"
}

pub fn json(groups: &[Group]) -> String {
    let nodes = groups.iter().flat_map(|group| &group.nodes);
    let findings =
        nodes.flat_map(|node| &node.side.tally.listed).map(|listed| json::finding(&listed.finding));
    let row = |group: &Group| {
        let (outcome, causes, reason) = match &group.state {
            State::Fails(causes) => ("failed", Vec::from_iter(causes), None),
            State::Unseen(why) => ("unseen", Vec::new(), Some(why)),
            State::Works => ("ok", Vec::new(), None),
            State::Idle => ("idle", Vec::new(), None),
        };
        let differences = working(groups)
            .filter(|_| group.fails())
            .map(|working| group.differences(working))
            .unwrap_or_default();
        let differences = Vec::from_iter(
            differences
                .iter()
                .map(|own| json!({ "name": own.name, "bad": own.failing, "good": own.working })),
        );
        line(
            "nodes",
            &json!({ "outcome": outcome, "causes": causes, "reason": reason, "nodes": group.names(), "differences": differences }),
        )
    };
    findings.chain(groups.iter().map(row)).collect()
}
