//! Changes to a ruleset, and which of them decided a packet's fate.
//!
//! They are undone from the latest backwards. The one at which the walk comes out otherwise is the one that counts.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use crate::{
    chains::{Action, Backend, BaseChain, Family, Subject, Walk},
    describe,
    listing::spelled,
    packet::{Protocol, Tuple, ip_from},
    rule::{Element, Rule, RuleSource},
    walk::walk_hook,
};

/// Each walk may read chains from the kernel.
const MAX_WALKS: usize = 256;

/// A chain or a set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub backend: Backend,
    pub family: Family,
    pub table: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub enum Item {
    Rule(Rule),
    /// An element of a set or a map.
    Element(Element),
    /// A base chain, which an addition makes and a deletion ends.
    Chain(BaseChain),
    /// A policy of DROP.
    Policy,
}

#[derive(Clone, Debug)]
pub struct Edit {
    pub holder: Holder,
    pub item: Item,
    pub is_addition: bool,
}

/// What the walk did not give before the change that is sought.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    /// It meets the rule with this text in this chain, or without a text the chain's policy of DROP.
    Meets { table: String, chain: String, rule: Option<String> },
    /// No chain translates it.
    Untranslated,
}

impl Holder {
    pub fn of(base: &BaseChain, name: &str) -> Self {
        Self { backend: base.backend, family: base.family, table: base.table.clone(), name: name.to_owned() }
    }

    pub fn is_kube_proxys(&self) -> bool {
        crate::kube_proxy::owns(&self.table, &self.name)
    }

    fn is(&self, base: &BaseChain, name: &str) -> bool {
        (self.name.as_str(), &self.table, self.family, self.backend)
            == (name, &base.table, base.family, base.backend)
    }

    fn is_iptables(&self) -> bool {
        matches!(self.family, Family::Ip | Family::Ip6)
            && ["filter", "nat", "mangle", "raw", "security"].contains(&self.table.as_str())
    }

    /// Such as `FORWARD (nftables ip filter)`.
    pub fn title(&self) -> String {
        format!("{} ({} {} {})", self.name, self.backend.id(), self.family.id(), self.table)
    }
}

impl Edit {
    /// Tells its item from the others of its holder.
    pub fn identity(&self) -> String {
        match &self.item {
            Item::Rule(rule) => {
                format!("{} {:?}", describe::rule(rule, self.holder.family != Family::Ip6), rule.comment)
            }
            Item::Element(element) => format!("{:?} {}", element.key, element.ends_interval),
            Item::Chain(_) => "chain".to_owned(),
            Item::Policy => "policy".to_owned(),
        }
    }

    /// Its item, as the tool that manages it lists it.
    pub fn listing(&self, ipv4: bool) -> String {
        match &self.item {
            Item::Rule(rule) => {
                let comment =
                    rule.comment.as_ref().map(|comment| format!(" \"{comment}\"")).unwrap_or_default();
                format!("the rule `{}{comment}`", spelled(rule, self.holder.is_iptables(), ipv4))
            }
            Item::Element(element) => match element.key.as_deref().and_then(ip_from) {
                Some(address) => format!("the element {address}"),
                None => "an element".to_owned(),
            },
            Item::Chain(base) => format!("the {} hook", base.hook.id()),
            Item::Policy => "the policy DROP".to_owned(),
        }
    }
}

impl Fate {
    fn is_in(&self, walks: &[Walk]) -> bool {
        let Self::Meets { table, chain, rule } = self else {
            return !walks.iter().flat_map(|walk| &walk.endings).any(|ending| ending.action.translates());
        };
        walks.iter().filter(|walk| walk.base.table == *table).any(|walk| match rule {
            Some(text) => {
                let endings = walk.endings.iter().flat_map(|ending| &ending.rule);
                endings
                    .chain(walk.acts.iter().map(|acted| &acted.rule))
                    .any(|met| met.chain == *chain && met.text == *text)
            }
            None => {
                walk.base.name == *chain
                    && walk
                        .endings
                        .iter()
                        .any(|ending| ending.rule.is_none() && ending.action == Action::Drop)
            }
        })
    }
}

/// A ruleset as it was before some edits, which are given from the latest backwards.
struct Earlier<'a, S> {
    today: &'a mut S,
    undone: Vec<&'a Edit>,
    /// The chains and sets that the last walk read.
    read: Vec<Holder>,
}

impl<'a, S> Earlier<'a, S> {
    fn edits_of(&mut self, base: &BaseChain, name: &str) -> Vec<&'a Edit> {
        self.read.push(Holder::of(base, name));
        self.undone.iter().copied().filter(|edit| edit.holder.is(base, name)).collect()
    }
}

impl<S: RuleSource> RuleSource for Earlier<'_, S> {
    fn base_chains(&mut self) -> Rc<[BaseChain]> {
        let mut bases = self.today.base_chains().to_vec();
        for edit in &self.undone {
            let is_it = |base: &BaseChain| edit.holder.is(base, &base.name);
            match &edit.item {
                Item::Chain(former) => {
                    bases.retain(|base| !is_it(base));
                    bases.extend((!edit.is_addition).then(|| former.clone()));
                }
                Item::Policy => bases
                    .iter_mut()
                    .filter(|base| is_it(base))
                    .for_each(|base| base.drops_by_default = !edit.is_addition),
                Item::Rule(_) | Item::Element(_) => {}
            }
        }
        bases.into()
    }

    fn chain(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Rule]>> {
        let (edits, today) = (self.edits_of(base, name), self.today.chain(base, name));
        if edits.is_empty() {
            return today;
        }
        let mut rules = today.as_deref().unwrap_or_default().to_vec();
        for edit in edits {
            let Item::Rule(rule) = &edit.item else { continue };
            let is_it = |own: &Rule| match rule.handle {
                Some(_) => own.handle == rule.handle,
                None => describe::rule(own, true) == describe::rule(rule, true),
            };
            match edit.is_addition {
                true => _ = rules.iter().rposition(is_it).map(|position| rules.remove(position)),
                // A notice of deletion does not say where the rule stood.
                false => rules.insert(0, rule.clone()),
            }
        }
        Some(rules.into())
    }

    fn set(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Element]>> {
        let (edits, today) = (self.edits_of(base, name), self.today.set(base, name));
        if edits.is_empty() {
            return today;
        }
        let mut elements = today.as_deref().unwrap_or_default().to_vec();
        for edit in edits {
            let Item::Element(element) = &edit.item else { continue };
            elements.retain(|own| (&own.key, own.ends_interval) != (&element.key, element.ends_interval));
            elements.extend((!edit.is_addition).then(|| element.clone()));
        }
        Some(elements.into())
    }

    fn ipset_holds(&mut self, name: &str, sides: &[bool], protocol: Protocol, tuple: Tuple) -> Option<bool> {
        self.today.ipset_holds(name, sides, protocol, tuple)
    }
}

/// The search for an edit was given up, or the ruleset has changed again.
#[derive(Debug, PartialEq, Eq)]
pub struct Undecided;

/// The index of the edit that gave `subject` its fate, among `edits`, which are given from the latest backwards.
pub fn decisive(
    source: &mut impl RuleSource,
    edits: &[&Edit],
    subject: &Subject,
    fate: &Fate,
) -> Result<Option<usize>, Undecided> {
    let mut earlier = Earlier { today: source, undone: Vec::new(), read: Vec::new() };
    if !fate.is_in(&walk_hook(&mut earlier, subject)) {
        return Err(Undecided);
    }
    let mut walks = 0;
    for (index, edit) in edits.iter().enumerate() {
        earlier.undone.push(edit);
        let is_at_the_hook = matches!(&edit.item, Item::Chain(base) if base.hook == subject.hook);
        // A map that goes with its table has no notice for its elements, so it cannot be put back.
        let served = is_at_the_hook
            && edit.holder.is_kube_proxys()
            && matches!(&edit.item, Item::Chain(base) if base.nat);
        if served && !edit.is_addition && *fate == Fate::Untranslated {
            return Ok(Some(index));
        }
        if is_at_the_hook || earlier.read.contains(&edit.holder) {
            walks += 1;
            if walks > MAX_WALKS {
                return Err(Undecided);
            }
            earlier.read.clear();
            if !fate.is_in(&walk_hook(&mut earlier, subject)) {
                return Ok(Some(index));
            }
        }
    }
    Ok(None)
}
