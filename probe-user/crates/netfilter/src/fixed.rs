//! One table that is held in memory, for tests.

use std::{collections::HashMap, rc::Rc};

use crate::{
    chains::BaseChain,
    packet::{Protocol, Tuple},
    rule::{Element, Rule, RuleSource},
};

#[derive(Default)]
pub struct Fixed {
    pub bases: Vec<BaseChain>,
    pub chains: HashMap<String, Rc<[Rule]>>,
    pub sets: HashMap<String, Rc<[Element]>>,
}

impl RuleSource for Fixed {
    fn base_chains(&mut self) -> Rc<[BaseChain]> {
        self.bases.as_slice().into()
    }

    fn chain(&mut self, _: &BaseChain, name: &str) -> Option<Rc<[Rule]>> {
        self.chains.get(name).cloned()
    }

    fn set(&mut self, _: &BaseChain, name: &str) -> Option<Rc<[Element]>> {
        self.sets.get(name).cloned()
    }

    fn ipset_holds(&mut self, _: &str, _: &[bool], _: Protocol, _: Tuple) -> Option<bool> {
        None
    }
}
