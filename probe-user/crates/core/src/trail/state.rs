//! The node's state as a walk reads it.
//!
//! An answer that is not in yet reads as unknown, and the walk goes on, so that one walk asks many questions.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};

use probe_model::{
    event::Namespace,
    lookup::{Answer, Lookup, NetworkOf, Question, RulesFor, Sysctl},
    network::Network,
    step::Change,
    time::Time,
};

use probe_netfilter::chains::Walk;

use super::Evidence;
use crate::facts::{Facts, Pending};

pub struct State<'a> {
    facts: &'a Facts,
    since: Time,
    changes: &'a [(Namespace, Change)],
    /// The networks that `changes` touch, as they would be afterwards.
    changed: HashMap<Namespace, Network>,
    missing: RefCell<Vec<Lookup>>,
    unread: RefCell<Vec<(Lookup, String)>>,
    /// A recording of an older format lacks some of it.
    pub has_gaps: Cell<bool>,
    /// Each packet whose walk through a hook was asked for.
    pub subjects: RefCell<Vec<RulesFor>>,
}

impl<'a> State<'a> {
    pub fn new(
        Evidence { history, node, facts, since, .. }: Evidence<'a>,
        changes: &'a [(Namespace, Change)],
    ) -> Self {
        let (changed, missing, unread, subjects) = Default::default();
        let mut state =
            Self { facts, since, changes, changed, missing, unread, subjects, has_gaps: Cell::new(false) };
        for namespace in history.place().attachments.iter().map(|veth| veth.namespace).chain([node]) {
            state.get(NetworkOf { namespace });
        }
        for (namespace, change) in changes {
            if let Some(network) = state.get(NetworkOf { namespace: *namespace }) {
                apply(change, state.changed.entry(*namespace).or_insert_with(|| network.clone()));
            }
        }
        state
    }

    /// The outer `None` is unknown, and the inner one absent.
    pub fn read<Q: Question>(&self, question: Q) -> Option<Option<&'a Q::Answer>> {
        let Pending(lookups) = match self.facts.get(question, self.since) {
            Ok(answer) => return Some(answer),
            Err(pending) => pending,
        };
        for lookup in lookups {
            match self.facts.failure(&lookup, self.since) {
                Some(Answer::Unknown(reason)) => self.unread.borrow_mut().push((lookup, reason.clone())),
                Some(_) => self.has_gaps.set(true),
                None => self.missing.borrow_mut().push(lookup),
            }
        }
        None
    }

    /// Nothing may be concluded from `None`.
    pub fn get<Q: Question>(&self, question: Q) -> Option<&'a Q::Answer> {
        self.read(question).flatten()
    }

    pub fn walks(&self, question: RulesFor) -> Option<&'a Vec<Walk>> {
        self.subjects.borrow_mut().push(question.clone());
        self.get(question)
    }

    /// For what most nodes lack, so that failing to read it is no blind spot.
    pub fn get_if_readable<Q: Question + Clone>(&self, question: Q) -> Option<&'a Q::Answer> {
        self.facts.failure(&question.clone().into(), self.since).is_none().then(|| self.get(question))?
    }

    pub fn network(&self, namespace: Namespace) -> Option<&Network> {
        self.changed.get(&namespace).or_else(|| self.get(NetworkOf { namespace }))
    }

    pub fn sysctl(&self, namespace: Namespace, key: &str) -> Option<i64> {
        let changed = self.changes(namespace).find_map(|change| match change {
            Change::Sysctl(own, value)
                if own == key || (own == "net/ipv4/ip_forward" && key.ends_with("/forwarding")) =>
            {
                Some(*value)
            }
            _ => None,
        });
        changed.or_else(|| self.get(Sysctl { namespace, key: key.to_owned() }).copied())
    }

    pub fn changes(&self, namespace: Namespace) -> impl Iterator<Item = &'a Change> + use<'a> {
        self.changes.iter().filter(move |(own, _)| *own == namespace).map(|(_, change)| change)
    }

    /// What could not be read, once everything has been asked.
    pub fn finish(self) -> Result<Vec<(Lookup, String)>, Pending> {
        let missing = self.missing.into_inner();
        if missing.is_empty() { Ok(self.unread.into_inner()) } else { Err(Pending(missing)) }
    }
}

fn apply(change: &Change, network: &mut Network) {
    match change {
        Change::Route(route) => {
            network.routes.retain(|old| (old.table, old.destination) != (route.table, route.destination));
            network.routes.insert(0, route.clone());
        }
        Change::PolicyRule(rule) => {
            let place =
                network.rules.iter().position(|old| old.ipv6 == rule.ipv6 && old.priority > rule.priority);
            network.rules.insert(place.unwrap_or(network.rules.len()), rule.clone());
        }
        Change::NoRoute(route) => network.routes.retain(|old| {
            (old.table, old.destination, old.options.metric)
                != (route.table, route.destination, route.options.metric)
        }),
        Change::NoPolicyRule(rule) => network.rules.retain(|old| old != rule),
        Change::NoNeighbour(entry) => {
            network.neighbours.retain(|old| (old.device, old.address) != (entry.device, entry.address))
        }
        Change::Neighbour(entry) => network.neighbours.insert(0, entry.clone()),
        Change::Link(link) => network
            .links
            .iter_mut()
            .filter(|old| old.index == link.index)
            .for_each(|old| old.clone_from(link)),
        _ => {}
    }
}
