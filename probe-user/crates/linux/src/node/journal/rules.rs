//! Changes to the rulesets: those of nftables from its notices, and the legacy ones by comparing the tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use probe_model::journal::{Scope, Stamp};
use probe_netfilter::{
    chains::{Backend, BaseChain, Family},
    decode::{legacy::Table, nftables},
    edits::{Edit, Holder, Item},
    kube_proxy,
    rule::Step,
};

use super::store::Store;
use crate::node::{netlink::Message, ruleset::legacy};

const MAX_BYTES: usize = 3 << 19;
const MAX_BASE_CHAINS: usize = 1024;
/// About 800 rules, in all tables together. The kernel hands a table out only whole.
const MAX_LEGACY_BYTES: u32 = 256 << 10;
/// A tool that rewrites a chain deletes its rules and adds them again within this time.
const REWRITE: Duration = Duration::from_secs(1);

/// An edit, and for a deletion who had added the same.
type Change = (Edit, Option<Stamp>);

pub struct Rules {
    pub store: Store<Change>,
    /// Those of nftables.
    bases: BTreeMap<(Scope, Holder), BaseChain>,
    /// `None` for one that is too large.
    legacy: BTreeMap<(Family, String), Option<Table>>,
    compared: Option<SystemTime>,
}

fn name(edit: &Edit) -> String {
    format!("{} {}", edit.holder.title(), edit.identity())
}

/// Each rule, and each policy of DROP, by its name.
fn contents(family: Family, table_name: &str, table: &Table) -> BTreeMap<String, Edit> {
    let addition = |chain: &str, item| {
        let holder = Holder {
            backend: Backend::IptablesLegacy,
            family,
            table: table_name.to_owned(),
            name: chain.to_owned(),
        };
        Edit { holder, item, is_addition: true }
    };
    let rules = table.chain_names().flat_map(|chain| {
        table.rules(chain).into_iter().flatten().map(move |rule| addition(chain, Item::Rule(rule)))
    });
    let policies = table
        .bases
        .iter()
        .filter(|base| base.drops_by_default)
        .map(|base| addition(&base.name, Item::Policy));
    rules.chain(policies).map(|edit| (name(&edit), edit)).collect()
}

impl Rules {
    pub fn new() -> Self {
        Self { store: Store::new(MAX_BYTES), bases: BTreeMap::new(), legacy: BTreeMap::new(), compared: None }
    }

    pub fn start_from(&mut self, scope: Scope, bases: Vec<BaseChain>) {
        let room = MAX_BASE_CHAINS.saturating_sub(self.bases.len());
        self.bases.extend(
            bases.iter().take(room).map(|base| ((scope, Holder::of(base, &base.name)), base.clone())),
        );
    }

    pub fn note_loss(&mut self) {
        self.store.note_loss();
        self.bases.clear();
    }

    pub fn forget(&mut self, scope: Scope) {
        self.store.forget(scope, None);
        self.bases.retain(|(own, _), _| *own != scope);
    }

    /// What others did to its chains may since have been mended, and done again by itself.
    pub fn note_commit_of_kube_proxy(&mut self) {
        self.store.retain(|_, kept| {
            let (edit, _) = &kept.change;
            let leads_there = matches!(&edit.item, Item::Rule(rule) if rule.jumps().any(|chain| kube_proxy::owns(&edit.holder.table, chain)));
            !(edit.holder.is_kube_proxys() || leads_there)
        });
    }

    pub fn take(&mut self, scope: Scope, stamp: &Stamp, notice: &Message) {
        let known = |holder: &Holder| self.bases.get(&(scope, holder.clone())).cloned();
        for mut edit in nftables::edits(notice.kind as u8, notice.body, known) {
            if let Item::Chain(base) = &edit.item {
                let (drops, key) = (base.drops_by_default, (scope, edit.holder.clone()));
                let dropped = self.bases.remove(&key).map(|former| former.drops_by_default);
                if edit.is_addition && self.bases.len() < MAX_BASE_CHAINS {
                    self.bases.insert(key, base.clone());
                }
                match dropped.filter(|_| edit.is_addition) {
                    Some(dropped) if dropped == drops => continue,
                    // iptables makes a built-in chain when it is first used, so a new one may be a new policy too.
                    None if !(edit.is_addition && drops) => {}
                    _ => (edit.item, edit.is_addition) = (Item::Policy, drops),
                }
            }
            // A set without a name lives and dies with its rule.
            if !edit.holder.name.starts_with("__") {
                self.record(scope, stamp, edit);
            }
        }
    }

    fn record(&mut self, scope: Scope, stamp: &Stamp, edit: Edit) {
        let key = (scope, 0, name(&edit));
        let bytes = if let Item::Rule(rule) = &edit.item {
            rule.steps.capacity() * size_of::<Step>() * 3 / 2
        } else {
            0
        };
        let former = self.store.remove(&key).filter(|former| former.change.0.is_addition != edit.is_addition);
        let is_rewrite = |former: &Stamp| {
            former.actor == stamp.actor
                && stamp.time.duration_since(former.time).is_ok_and(|span| span < REWRITE)
        };
        match former {
            Some(deletion) if edit.is_addition && is_rewrite(&deletion.stamp) => {
                if let Some(first) = deletion.change.1 {
                    self.store.insert(key, first, (edit, None), bytes);
                }
            }
            former => {
                let added = former.filter(|_| !edit.is_addition).map(|addition| addition.stamp);
                self.store.insert(key, stamp.clone(), (edit, added), bytes);
            }
        }
    }

    /// iptables-legacy sends no notice, so only the span of time is known.
    pub fn compare_legacy(&mut self) {
        let now = SystemTime::now();
        let (after, mut room) = (self.compared.replace(now), MAX_LEGACY_BYTES);
        let sized = |(family, name): (Family, String)| Some((legacy::size(family, &name)?, family, name));
        for (size, family, name) in BTreeSet::from_iter(legacy::table_names().into_iter().filter_map(sized)) {
            let table = (size <= room).then(|| legacy::table(family, &name, &mut None).ok()).flatten();
            room = room.saturating_sub(size);
            let former = self.legacy.remove(&(family, name.clone()));
            if let (Some(table), Some(_), None | Some(Some(_))) = (&table, after, &former) {
                let old = former.flatten().map(|former| contents(family, &name, &former)).unwrap_or_default();
                let new = contents(family, &name, table);
                let deleted = old
                    .iter()
                    .filter(|(name, _)| !new.contains_key(*name))
                    .map(|(_, edit)| Edit { is_addition: false, ..edit.clone() });
                let added =
                    new.iter().filter(|(name, _)| !old.contains_key(*name)).map(|(_, edit)| edit.clone());
                deleted
                    .chain(added)
                    .for_each(|edit| self.record(None, &Stamp { time: now, after, actor: None }, edit));
            }
            self.legacy.insert((family, name), table);
        }
    }

    /// Whether finding no change means that there was none.
    pub fn has_every_legacy_table(&self) -> bool {
        self.legacy.values().all(Option::is_some)
    }
}
