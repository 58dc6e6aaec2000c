//! Follows a packet through a hook's chains.

use std::net::IpAddr;

use crate::{
    chains::{Act, Acted, Action, BaseChain, Ending, Family, Hook, RuleRef, Shadow, Subject, Walk},
    describe,
    fields::View,
    listing::listing,
    mark::Mark,
    packet::Entry,
    registers::Registers,
    rule::{Comparison, Field, Rule, RuleSource, Step, Verdict},
    sets,
};

/// The kernel's own limit on nested jumps is 16.
const MAX_DEPTH: usize = 32;
const MAX_RULES_VISITED: usize = 1_000_000;
const MAX_ENDINGS: usize = 256;
const MAX_JUMPS: usize = 64;
const MAX_TRAIL: usize = 32;
const MAX_ACTS: usize = 32;
const MAX_SHADOWS_TRIED: usize = 4;

/// What each base chain at the subject's hook may do with it, in the order in which they run.
pub fn walk_hook(source: &mut impl RuleSource, subject: &Subject) -> Vec<Walk> {
    let mut bases: Vec<BaseChain> =
        source.base_chains().iter().filter(|base| sees(base, subject)).cloned().collect();
    bases.sort_by_key(|base| base.priority);
    let mut mark = Mark::new(subject.mark);
    bases
        .into_iter()
        .filter_map(|base| {
            let (mut walked, after) = walk(source, &base, subject, mark, None);
            if base.is_dormant {
                return missed_translation(walked, mark);
            }
            walked.shadow = shadow(source, &walked, subject, mark);
            mark = after;
            Some(walked)
        })
        .collect()
}

/// A dormant chain does nothing, and is worth a word only if it would have translated the packet.
fn missed_translation(walked: Walk, mark: Mark) -> Option<Walk> {
    let rule = walked.endings.iter().find(|ending| ending.action.translates())?.rule.clone()?;
    let is_certain = walked.endings.iter().all(|ending| ending.action.translates());
    let (via, entry, trail, snat_to) = Default::default();
    let passes = Ending { action: Action::Accept, rule: None, via, catch_all: true, entry, trail, snat_to };
    let acts = vec![Acted { act: Act::Dormant, rule, is_certain }];
    Some(Walk { acts, mark: mark.value(), ..Walk::ending_at(walked.base, passes) })
}

/// Walks a NAT chain again without each rule that ended it or returned from it, to see what that rule hides.
fn shadow(source: &mut impl RuleSource, walked: &Walk, subject: &Subject, mark: Mark) -> Option<Box<Shadow>> {
    let [only] = &walked.endings[..] else { return None };
    let returns = walked
        .acts
        .iter()
        .filter(|acted| acted.act == Act::Return && acted.is_certain)
        .map(|acted| &acted.rule);
    // kube-proxy returns early for every packet that it has not marked.
    let returns = returns.filter(|rule| !rule.tests_the_mark());
    returns.chain(&only.rule).filter(|_| walked.base.nat).take(MAX_SHADOWS_TRIED).find_map(|rule| {
        let (without, _) = walk(source, &walked.base, subject, mark, Some(rule));
        let differs = |ending: &Ending| {
            ending.action.translates() && (ending.action, ending.snat_to) != (only.action, only.snat_to)
        };
        Some(Box::new(Shadow { by: rule.clone(), hidden: without.endings.into_iter().find(differs)? }))
    })
}

fn sees(base: &BaseChain, subject: &Subject) -> bool {
    let family = match base.family {
        Family::Arp => subject.is_arp() && !subject.bridged,
        Family::Ip | Family::Inet if subject.is_arp() => false,
        Family::Ip => subject.tuple.source.is_ipv4() && !subject.bridged,
        Family::Ip6 => subject.tuple.source.is_ipv6() && !subject.bridged,
        Family::Inet | Family::Netdev => !subject.bridged,
        Family::Bridge => subject.bridged,
    };
    let device = if subject.hook == Hook::Egress { &subject.output } else { &subject.input };
    let on_device =
        base.devices.is_empty() || device.as_ref().is_none_or(|device| base.devices.contains(&device.name));
    // NAT chains see only the first packet of a connection.
    let is_first =
        !subject.reply && subject.tracking.entry().is_some_and(|entry| !entry.has(Entry::CONFIRMED));
    let is_ahead = subject.from_priority.is_none_or(|priority| base.priority >= priority);
    base.hook == subject.hook && is_ahead && family && on_device && (is_first || !base.nat)
}

fn walk(
    source: &mut impl RuleSource,
    base: &BaseChain,
    subject: &Subject,
    mark: Mark,
    skipped: Option<&RuleRef>,
) -> (Walk, Mark) {
    let rules = source.chain(base, &base.name).unwrap_or_default();
    let jumps = rules.iter().flat_map(Rule::jumps).cloned();
    let view = View::new(subject, base);
    let mut walker = Walker {
        source,
        base,
        view,
        mark,
        skipped,
        acts: vec![],
        via: vec![],
        entry: None,
        left_by: None,
        trail: vec![],
        entered: vec![],
        unconditional: true,
        endings: vec![],
        visited: 0,
        complete: true,
    };
    if walker.chain(&base.name, true) {
        walker.entry = walker.left_by.take();
        walker.end(if base.drops_by_default { Action::Drop } else { Action::Accept }, None, None, 0);
    }
    let Walker { endings, complete, entered, acts, mark, .. } = walker;
    let jumps = jumps.take(MAX_JUMPS).collect();
    (
        Walk {
            jumps,
            base: base.clone(),
            endings,
            complete,
            entered,
            acts,
            mark: mark.value(),
            shadow: None,
        },
        mark,
    )
}

struct Walker<'a, S> {
    source: &'a mut S,
    base: &'a BaseChain,
    view: View<'a>,
    mark: Mark,
    skipped: Option<&'a RuleRef>,
    acts: Vec<Acted>,
    via: Vec<String>,
    entry: Option<Box<RuleRef>>,
    /// The base chain's own RETURN or goto by which the packet may skip the rest of it.
    left_by: Option<Box<RuleRef>>,
    trail: Vec<String>,
    entered: Vec<String>,
    /// No rule on the way here tested anything.
    unconditional: bool,
    endings: Vec<Ending>,
    visited: usize,
    complete: bool,
}

/// A verdict that a rule may give, and the map and the comment of the element that it came from.
struct Choice {
    verdict: Verdict,
    map: Option<(String, Option<String>)>,
    snat_to: Option<IpAddr>,
}

impl<S: RuleSource> Walker<'_, S> {
    /// `since` is how long the trail was when the rule's chain was entered.
    fn end(&mut self, action: Action, rule: Option<RuleRef>, snat_to: Option<IpAddr>, since: usize) {
        if self.endings.len() >= MAX_ENDINGS {
            self.complete = false;
        } else if !self.endings.iter().any(|ending| ending.action == action && ending.rule == rule) {
            self.endings.push(Ending {
                action,
                rule,
                via: self.via.clone(),
                catch_all: self.unconditional,
                entry: self.entry.clone(),
                trail: self.trail[since..].iter().take(MAX_TRAIL).cloned().collect(),
                snat_to,
            });
        }
    }

    fn reference(&self, chain: &str, index: usize, rule: &Rule) -> RuleRef {
        let ipv4 = self.view.is_ipv4();
        RuleRef {
            chain: chain.to_owned(),
            position: index + 1,
            handle: rule.handle,
            text: describe::rule(rule, ipv4),
            comment: rule.comment.clone(),
            packets: rule.packets,
            source: describe::source_range(rule, ipv4),
            listing: Some(listing(rule, self.base, ipv4)),
        }
    }

    fn note(&mut self, act: Act, rule: RuleRef, is_certain: bool) {
        // A rule that has counted no packet has not met this one.
        if self.acts.len() < MAX_ACTS && (is_certain || rule.packets != Some(0)) {
            self.acts.push(Acted { act, rule, is_certain });
        }
    }

    /// Whether the packet may come back from this chain. `sure` says that it did enter.
    fn chain(&mut self, name: &str, mut sure: bool) -> bool {
        let rules = self
            .source
            .chain(self.base, name)
            .filter(|_| self.via.len() < MAX_DEPTH && self.visited < MAX_RULES_VISITED);
        let Some(rules) = rules else {
            self.complete = false;
            return true;
        };
        self.visited += rules.len() + 1;
        if !rules.is_empty()
            && self.entered.len() < MAX_JUMPS
            && !self.entered.iter().any(|entered| entered == name)
        {
            self.entered.push(name.to_owned());
        }
        let (since, entered_unconditionally) = (self.trail.len(), self.unconditional);
        self.trail.extend(
            rules
                .first()
                .filter(|first| first.jumps().next().is_none())
                .and_then(|first| first.comment.clone()),
        );
        let mut may_return = false;
        for (index, rule) in rules.iter().enumerate() {
            if self.skipped.is_some_and(|skipped| skipped.position == index + 1 && skipped.chain == name) {
                continue;
            }
            let mut acts = Vec::new();
            let (choices, mut may_go_on) = self.rule(rule, sure, &mut acts);
            for (act, is_certain) in acts {
                self.note(act, self.reference(name, index, rule), is_certain);
            }
            let only_way = choices.len() == 1 && !may_go_on;
            for Choice { verdict, map, snat_to } in choices {
                let depth = self.via.len();
                let (map, element_comment) = map.unzip();
                self.via.extend(map);
                let mut reference = self.reference(name, index, rule);
                reference.comment = element_comment.flatten().or(reference.comment);
                self.unconditional = entered_unconditionally
                    && rule
                        .steps
                        .iter()
                        .all(|step| matches!(step, Step::Verdict(_) | Step::Act(..) | Step::Nothing));
                match verdict {
                    Verdict::End(action) => self.end(action, Some(reference), snat_to, since),
                    Verdict::Continue => may_go_on = true,
                    Verdict::Return => {
                        may_return = true;
                        if self.base.nat {
                            self.note(Act::Return, reference, sure && only_way);
                        }
                    }
                    Verdict::Jump(ref next) | Verdict::Goto(ref next) => {
                        self.via.push(next.clone());
                        self.trail.extend(reference.comment.clone());
                        let outer = self.entry.replace(Box::new(reference));
                        let came_back = self.chain(next, sure && only_way);
                        self.entry = outer;
                        *(if matches!(verdict, Verdict::Jump(_)) {
                            &mut may_go_on
                        } else {
                            &mut may_return
                        }) |= came_back;
                    }
                }
                self.via.truncate(depth);
            }
            if may_return && self.via.is_empty() && self.left_by.is_none() {
                self.left_by = Some(Box::new(self.reference(name, index, rule)));
            }
            if !may_go_on {
                return may_return;
            }
            sure &= !may_return;
        }
        true
    }

    /// The verdicts that a rule may give, and whether it may give none. `acts` gets what else it does.
    fn rule(&mut self, rule: &Rule, sure: bool, acts: &mut Vec<(Act, bool)>) -> (Vec<Choice>, bool) {
        let mut registers = Registers::default();
        let mut may_fail = false;
        // A data map's register and its possible values, where the key does not pick just one.
        let mut picks: Option<(usize, Vec<Vec<u8>>)> = None;
        let plain = |verdict, may_fail| (vec![Choice { verdict, map: None, snat_to: None }], may_fail);
        for step in &rule.steps {
            let passes = match step {
                Step::Verdict(verdict) => return plain(verdict.clone(), may_fail),
                &Step::Dnat { address, port, ipv6 } => {
                    let Some((into, values)) = picks else {
                        return plain(
                            Verdict::End(Action::Dnat(registers.destination(address, port, ipv6))),
                            may_fail,
                        );
                    };
                    let choices = values.into_iter().map(|value| {
                        registers.store(into, value.into_iter().map(Some).collect());
                        let to = registers.destination(address, port, ipv6);
                        Choice { verdict: Verdict::End(Action::Dnat(to)), map: None, snat_to: None }
                    });
                    return (choices.collect(), may_fail);
                }
                &Step::Snat { address, ipv6 } => {
                    let snat_to = registers.destination(address, None, ipv6).map(|to| to.ip());
                    return (
                        vec![Choice { verdict: Verdict::End(Action::Snat), map: None, snat_to }],
                        may_fail,
                    );
                }
                Step::NatToRange(_) => {
                    let action = if self.base.hook.is_entrance() { Action::Dnat(None) } else { Action::Snat };
                    return plain(Verdict::End(action), may_fail);
                }
                Step::Act(act, _) => {
                    acts.push((*act, sure && !may_fail));
                    Some(true)
                }
                Step::Store { field, register } => {
                    acts.extend(
                        self.view
                            .stored(field, registers.from(*register))
                            .map(|act| (act, sure && !may_fail)),
                    );
                    Some(true)
                }
                Step::Lookup { set, register, into, inverted } => {
                    let Some(elements) = self.source.set(self.base, set) else {
                        self.complete = false;
                        may_fail = true;
                        continue;
                    };
                    let (possible, may_miss) = sets::select(&elements, registers.from(*register));
                    if *into == Some(0) {
                        let map = |comment: &Option<String>| Some((format!("@{set}"), comment.clone()));
                        let choices = possible.iter().filter_map(|element| {
                            Some(Choice {
                                verdict: element.verdict.clone()?,
                                map: map(&element.comment),
                                snat_to: None,
                            })
                        });
                        // kube-proxy picks an endpoint with a map that covers every value of `numgen`.
                        let (choices, exhaustive): (Vec<_>, _) =
                            (choices.collect(), describe::is_random_choice(rule));
                        let may_go_on = may_fail || choices.is_empty() || (may_miss && !exhaustive);
                        return (choices, may_go_on);
                    }
                    if let Some(into) = into {
                        let value = possible
                            .first()
                            .and_then(|only| only.value.as_ref())
                            .filter(|_| possible.len() == 1);
                        registers.store(
                            *into,
                            value.map_or(vec![None; 32], |value| value.iter().copied().map(Some).collect()),
                        );
                        let values: Vec<_> =
                            possible.iter().filter_map(|element| element.value.clone()).collect();
                        picks = (values.len() > 1).then_some((*into, values));
                    }
                    let may_miss = may_miss && (possible.is_empty() || !describe::is_random_choice(rule));
                    (possible.is_empty() == may_miss).then_some(may_miss == *inverted)
                }
                Step::Ipset { name, sides, inverted, .. } => {
                    let (protocol, tuple) = (self.view.protocol(), self.view.tuple);
                    let holds =
                        name.as_ref().and_then(|name| self.source.ipset_holds(name, sides, protocol, tuple));
                    holds.map(|holds| holds != *inverted)
                }
                Step::SetMarkFrom(_) | Step::SetMark(..) | Step::ForgetMark(_) => {
                    let new = match *step {
                        Step::SetMarkFrom(register) => registers
                            .mark_in(register)
                            .unwrap_or_else(|| Mark::new(registers.known(register).map(u32::from_ne_bytes))),
                        Step::SetMark(value, mask) => self.mark.masked(!mask, value),
                        Step::ForgetMark(bits) => self.mark.without(bits),
                        _ => self.mark,
                    };
                    acts.extend((new != self.mark).then_some((Act::Mark, sure && !may_fail)));
                    self.mark = if sure && !may_fail { new } else { new.or(self.mark) };
                    Some(true)
                }
                _ => self.test(step, &mut registers),
            };
            match passes {
                Some(true) => {}
                Some(false) => break,
                None => may_fail = true,
            }
        }
        (Vec::new(), true)
    }

    fn test(&self, step: &Step, registers: &mut Registers) -> Option<bool> {
        match step {
            Step::Load { field, register } => {
                let Some(bytes) = self.view.load(field, self.mark) else { return Some(false) };
                registers.store(*register, bytes);
                if *field == Field::Mark {
                    registers.mark = Some((*register, self.mark));
                }
                Some(true)
            }
            Step::Mask { from, to, mask, xor } if let Some(mark) = registers.mark_in(*from) => {
                let word = |bytes: &[u8]| bytes.first_chunk().copied().map(u32::from_ne_bytes);
                let mark =
                    word(mask).zip(word(xor)).map(|(and, xor)| mark.masked(and, xor)).unwrap_or_default();
                registers.store(*to, mark.bytes());
                registers.mark = Some((*to, mark));
                Some(true)
            }
            Step::Mask { from, to, mask, xor } => {
                let masked = registers.from(*from).iter().zip(mask.iter().zip(xor));
                let bytes =
                    masked.map(
                        |(byte, (mask, xor))| {
                            if *mask == 0 { Some(*xor) } else { byte.map(|byte| byte & mask ^ xor) }
                        },
                    );
                registers.store(*to, bytes.collect());
                Some(true)
            }
            &Step::Swap { from, to, length, width } => {
                let mut bytes: Vec<_> = registers.from(from).iter().copied().take(length).collect();
                if cfg!(target_endian = "little") {
                    bytes.chunks_mut(width).for_each(<[_]>::reverse);
                }
                registers.store(to, bytes);
                Some(true)
            }
            Step::Compare { register, comparison, value } => registers.compare(*register, *comparison, value),
            Step::Range { register, low, high, inverted } => {
                let above = registers.compare(*register, Comparison::AtLeast, low)?;
                Some((above && registers.compare(*register, Comparison::AtMost, high)?) != *inverted)
            }
            Step::Test { test, inverted } => Some(self.view.passes(test, self.mark)? != *inverted),
            Step::Undecidable(_) => None,
            _ => Some(true),
        }
    }
}
