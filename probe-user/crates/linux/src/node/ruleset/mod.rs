//! Reads netfilter rules from the kernel, a chain at a time, in the namespace that this thread is in.

mod ipsets;
pub(super) mod legacy;
pub(super) mod nftables;

use std::{collections::HashMap, io, rc::Rc};

use probe_model::event::{Protocol, Tuple};
use probe_netfilter::{
    chains::{Backend, BaseChain, Family},
    decode::legacy::Table,
    rule::{Element, Rule, RuleSource, Step},
};

type Key = (Backend, Family, String, String);

/// Caches the chains and tables that it has read.
#[derive(Default)]
pub struct Ruleset {
    nftables_bases: nftables::BaseChains,
    bases: Option<Rc<[BaseChain]>>,
    chains: HashMap<Key, Option<Rc<[Rule]>>>,
    sets: HashMap<Key, Option<Rc<[Element]>>>,
    ipset_names: HashMap<u16, Option<String>>,
    /// Why some base chains are missing.
    failure: Option<String>,
    legacy: HashMap<(Family, String), Table>,
    /// This field comes last, so that it is dropped after the tables.
    turn: Option<legacy::Turn>,
}

impl Ruleset {
    /// Fails unless every base chain was read, since only then does finding no rule mean that there is none.
    pub fn read_whole(&mut self) -> io::Result<&mut Self> {
        self.base_chains();
        self.failure.clone().map_or(Ok(self), |failure| Err(io::Error::other(failure)))
    }

    /// What is asked next is read from the kernel again.
    pub fn forget(&mut self) {
        *self = Self { nftables_bases: std::mem::take(&mut self.nftables_bases), ..Self::default() };
    }

    fn noting_failure<T>(&mut self, what: &str, result: io::Result<T>) -> Option<T> {
        result.inspect_err(|error| self.failure = Some(format!("{what}: {error}"))).ok()
    }

    fn with_ipset_names(&mut self, mut rules: Vec<Rule>) -> Rc<[Rule]> {
        for step in rules.iter_mut().flat_map(|rule| &mut rule.steps) {
            if let Step::Ipset { index, name, .. } = step {
                name.clone_from(self.ipset_names.entry(*index).or_insert_with(|| ipsets::name(*index)));
            }
        }
        rules.into()
    }
}

fn key(base: &BaseChain, name: &str) -> Key {
    (base.backend, base.family, base.table.clone(), name.to_owned())
}

fn readable<T>(what: &str, result: io::Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::debug!("cannot read {what:?}: {error}")).ok()
}

impl RuleSource for Ruleset {
    fn base_chains(&mut self) -> Rc<[BaseChain]> {
        if let Some(bases) = &self.bases {
            return bases.clone();
        }
        let bases = self.nftables_bases.read();
        let mut bases = self.noting_failure("nftables", bases).unwrap_or_default();
        // A legacy table comes only as a whole.
        for (family, name) in legacy::table_names() {
            let table = legacy::table(family, &name, &mut self.turn);
            let Some(mut table) = self.noting_failure(&name, table) else { continue };
            bases.append(&mut table.bases);
            self.legacy.insert((family, name), table);
        }
        self.bases.insert(bases.into()).clone()
    }

    fn chain(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Rule]>> {
        if let Some(known) = self.chains.get(&key(base, name)) {
            return known.clone();
        }
        let read = match base.backend {
            Backend::Nftables => readable(name, nftables::rules(base, name)),
            Backend::IptablesLegacy => self.legacy.get(&(base.family, base.table.clone()))?.rules(name),
        };
        let rules = read.map(|rules| self.with_ipset_names(rules));
        self.chains.insert(key(base, name), rules.clone());
        rules
    }

    fn ipset_holds(&mut self, name: &str, sides: &[bool], protocol: Protocol, tuple: Tuple) -> Option<bool> {
        ipsets::holds(name, sides, protocol, tuple)
    }

    fn set(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Element]>> {
        let read = || readable(name, nftables::elements(base, name)).map(Into::into);
        self.sets.entry(key(base, name)).or_insert_with(read).clone()
    }
}
