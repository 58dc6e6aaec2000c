//! One table that is held in memory, for tests.

use std::{collections::HashMap, rc::Rc};

use crate::{
    chains::{Backend, BaseChain, Family, Hook, Subject},
    packet::{Protocol, SYN, Tracking, Tuple},
    rule::{Element, Rule, RuleSource},
};

#[derive(Default)]
pub struct Fixed {
    pub bases: Vec<BaseChain>,
    pub chains: HashMap<String, Rc<[Rule]>>,
    pub sets: HashMap<String, Rc<[Element]>>,
}

impl Fixed {
    /// It has one base chain at the forward hook, which drops by default.
    pub fn forwarding(table: &str) -> Self {
        let base = BaseChain {
            is_dormant: false,
            backend: Backend::Nftables,
            family: Family::Inet,
            table: table.to_owned(),
            name: "FORWARD".to_owned(),
            hook: Hook::Forward,
            priority: 0,
            nat: false,
            drops_by_default: true,
            devices: Vec::new(),
        };
        Self { bases: vec![base], ..Self::default() }
    }
}

/// At the forward hook, with its interfaces and its conntrack entry unknown.
pub fn syn(tuple: Tuple) -> Subject {
    Subject {
        hook: Hook::Forward,
        bridged: false,
        protocol: Protocol::Tcp,
        tuple,
        reply: false,
        tcp_flags: SYN,
        ttl: Some(64),
        length: Some(60),
        mark: Some(0),
        input: None,
        output: None,
        tracking: Tracking::Unknown,
        source_is_local: false,
        destination_is_local: false,
        discovery: None,
        from_priority: None,
    }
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
