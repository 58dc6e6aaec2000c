//! iptables-legacy tables. `info` is a `struct ipt_getinfo`, and `blob` a run of entries.

use std::collections::HashMap;

use super::xtables;
use crate::{
    chains::{Action, Backend, BaseChain, Family, Hook},
    decode::bytes::{from_c, native},
    rule::{Rule, Step, Test, Verdict},
};

const EXTENSION_HEADER: usize = 32;

/// Where `struct ipt_entry` and `struct ip6t_entry` keep what.
struct Shape {
    address: usize,
    flags: usize,
    goto: u8,
    target_offset: usize,
    counters: usize,
    size: usize,
}

const IPV4: Shape = Shape { address: 4, flags: 82, goto: 2, target_offset: 88, counters: 96, size: 112 };
const IPV6: Shape = Shape { address: 16, flags: 131, goto: 4, target_offset: 140, counters: 152, size: 168 };

#[derive(Default)]
pub struct Table {
    pub bases: Vec<BaseChain>,
    pub chains: HashMap<String, Vec<Rule>>,
}

struct RawEntry<'a> {
    offset: usize,
    bytes: &'a [u8],
    matches: &'a [u8],
    target: Extension<'a>,
}

struct Extension<'a> {
    size: usize,
    name: String,
    revision: u8,
    info: &'a [u8],
}

fn size_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

fn extension(bytes: &[u8]) -> Option<Extension<'_>> {
    let size = size_at(bytes, 0)?;
    let info = bytes.get(EXTENSION_HEADER..size)?;
    Some(Extension { size, name: from_c(&bytes[2..31]), revision: bytes[31], info })
}

pub fn parse(family: Family, name: &str, info: &[u8], blob: &[u8]) -> Option<Table> {
    let shape = if family == Family::Ip { &IPV4 } else { &IPV6 };
    let (mut entries, mut offset) = (Vec::new(), 0);
    while offset < blob.len() {
        let bytes = blob.get(offset..offset + size_at(blob, offset + shape.target_offset + 2)?)?;
        let target_offset = size_at(bytes, shape.target_offset)?;
        let matches = bytes.get(shape.size..target_offset)?;
        entries.push(RawEntry { offset, bytes, matches, target: extension(&bytes[target_offset..])? });
        offset += bytes.len();
    }

    // A user's chain starts after an ERROR entry that holds its name.
    let heads = entries.iter().filter(|entry| entry.target.name == "ERROR");
    let mut starts: HashMap<usize, String> =
        heads.map(|head| (head.offset + head.bytes.len(), from_c(head.target.info))).collect();
    let hooks: Vec<Hook> = Hook::IP
        .into_iter()
        .filter(|hook| native(info, 32).unwrap_or(0) >> *hook as usize & 1 == 1)
        .collect();
    for hook in &hooks {
        starts.insert(native(info, 36 + 4 * *hook as usize)? as usize, hook.id().to_uppercase());
    }

    let (mut table, mut chain) = (Table::default(), None);
    for entry in entries.iter().filter(|entry| entry.target.name != "ERROR") {
        chain = starts.get(&entry.offset).or(chain);
        table.chains.entry(chain?.clone()).or_default().push(rule(entry, shape, &starts)?);
    }
    // Each chain ends with its policy, or with an implied RETURN.
    let policies: HashMap<String, Option<Rule>> =
        table.chains.iter_mut().map(|(name, rules)| (name.clone(), rules.pop())).collect();
    for hook in hooks {
        let chain = hook.id().to_uppercase();
        let policy = policies.get(&chain)?.as_ref()?.steps.last();
        table.bases.push(BaseChain {
            backend: Backend::IptablesLegacy,
            family,
            table: name.to_owned(),
            name: chain,
            hook,
            priority: priority(name, hook),
            nat: name == "nat",
            drops_by_default: matches!(policy, Some(Step::Verdict(Verdict::End(Action::Drop)))),
            devices: Vec::new(),
        });
    }
    Some(table)
}

fn priority(table: &str, hook: Hook) -> i32 {
    match table {
        "raw" => -300,
        "mangle" => -150,
        "nat" if hook.is_entrance() => -100,
        "nat" => 100,
        "security" => 50,
        _ => 0,
    }
}

fn rule(entry: &RawEntry, shape: &Shape, starts: &HashMap<usize, String>) -> Option<Rule> {
    let (bytes, width) = (entry.bytes, shape.address);
    let (flags, inverted) = (bytes[shape.flags], bytes[shape.flags + 1]);
    let packets = u64::from_ne_bytes(*bytes[shape.counters..].first_chunk()?);
    let mut rule = Rule { packets: Some(packets), ..Rule::default() };
    let mut test = |test, flag: u8| rule.steps.push(Step::Test { test, inverted: inverted & flag != 0 });
    for (index, flag) in [(0, 0x08), (1, 0x10)] {
        let (address, mask) = (&bytes[index * width..][..width], &bytes[(index + 2) * width..][..width]);
        if mask.iter().any(|byte| *byte != 0) {
            test(Test::Address { source: index == 0, address: address.to_vec(), mask: mask.to_vec() }, flag);
        }
    }
    for (index, flag) in [(0, 0x01), (1, 0x02)] {
        let significant =
            bytes[4 * width + (index + 2) * 16..][..16].iter().filter(|byte| **byte != 0).count();
        if significant > 0 {
            test(
                Test::Interface {
                    output: index == 1,
                    prefix: bytes[4 * width + index * 16..][..significant].to_vec(),
                },
                flag,
            );
        }
    }
    if let protocol @ 1.. = size_at(bytes, 4 * width + 64)? {
        test(Test::Protocol(protocol as u8), 0x40);
    }
    if width == 4 && flags & 1 != 0 {
        test(Test::Fragment, 0x20);
    }
    let mut matches = entry.matches;
    while !matches.is_empty() {
        let found = extension(matches)?;
        xtables::add_match(&mut rule, &found.name, found.revision, found.info);
        matches = &matches[found.size..];
    }
    if !entry.target.name.is_empty() {
        xtables::add_target(&mut rule, &entry.target.name, entry.target.revision, entry.target.info);
        return Some(rule);
    }
    let code = native(entry.target.info, 0)? as i32;
    rule.steps.push(Step::Verdict(match (code, starts.get(&(code as usize)).cloned()) {
        (-1, _) => Verdict::End(Action::Drop),
        (-2, _) => Verdict::End(Action::Accept),
        (-5, _) => Verdict::Return,
        (..0, _) => Verdict::End(Action::Queue(Some(0))),
        (_, Some(chain)) if flags & shape.goto != 0 => Verdict::Goto(chain),
        (_, Some(chain)) => Verdict::Jump(chain),
        (_, None) => Verdict::Continue,
    }));
    Some(rule)
}
