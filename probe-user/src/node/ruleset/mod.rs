//! Reads netfilter rules from the kernel, a chain at a time, in the namespace that this thread is in.

#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod legacy;
mod nftables;
mod xtables;

use std::{collections::HashMap, rc::Rc};

use crate::{
    diagnosis::ruleset::{Element, Rule, RuleSource},
    model::firewall::{Backend, BaseChain, Family},
};

type Key = (Backend, Family, String, String);

/// Keeps what it has read.
#[derive(Default)]
pub struct Ruleset {
    bases: Option<Rc<[BaseChain]>>,
    chains: HashMap<Key, Option<Rc<[Rule]>>>,
    sets: HashMap<Key, Option<Rc<[Element]>>>,
}

fn key(base: &BaseChain, name: &str) -> Key {
    (base.backend, base.family, base.table.clone(), name.to_owned())
}

fn readable<T>(what: &str, result: std::io::Result<T>) -> Option<T> {
    result.inspect_err(|error| tracing::debug!("cannot read {what:?}: {error}")).ok()
}

impl RuleSource for Ruleset {
    fn base_chains(&mut self) -> Rc<[BaseChain]> {
        if let Some(bases) = &self.bases {
            return bases.clone();
        }
        let mut bases = readable("nftables", nftables::base_chains()).unwrap_or_default();
        // A legacy table comes only as a whole.
        for (family, name) in legacy::table_names() {
            let Some(table) = readable(&name, legacy::table(family, &name)) else { continue };
            bases.extend(table.bases);
            for (chain, rules) in table.chains {
                self.chains
                    .insert((Backend::IptablesLegacy, family, name.clone(), chain), Some(rules.into()));
            }
        }
        self.bases.insert(bases.into()).clone()
    }

    fn chain(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Rule]>> {
        let read = || {
            readable(name, nftables::rules(base, name))
                .filter(|_| base.backend == Backend::Nftables)
                .map(Into::into)
        };
        self.chains.entry(key(base, name)).or_insert_with(read).clone()
    }

    fn set(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Element]>> {
        let read = || readable(name, nftables::elements(base, name)).map(Into::into);
        self.sets.entry(key(base, name)).or_insert_with(read).clone()
    }
}
