//! iptables-legacy tables. `info` is a `struct ipt_getinfo`, and `blob` a run of entries.

use std::{collections::HashMap, ops::Range};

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

/// A chain is decoded only when it is asked for: a large cluster has 100,000, of which a packet meets a few.
#[derive(Default)]
pub struct Table {
    pub bases: Vec<BaseChain>,
    is_ipv6: bool,
    blob: Vec<u8>,
    /// Where the entries of each lie, without the last, which is its policy or an implied RETURN.
    chains: HashMap<Box<str>, Range<usize>>,
}

struct RawEntry<'a> {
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

impl Table {
    pub fn chain_names(&self) -> impl Iterator<Item = &str> {
        self.chains.keys().map(AsRef::as_ref)
    }

    pub fn rules(&self, chain: &str) -> Option<Vec<Rule>> {
        let (Range { start: mut offset, end }, mut rules) = (self.chains.get(chain)?.clone(), Vec::new());
        while offset < end {
            let entry = self.entry(offset)?;
            offset += entry.bytes.len();
            rules.push(rule(&entry, self)?);
        }
        Some(rules)
    }

    fn shape(&self) -> &'static Shape {
        if self.is_ipv6 { &IPV6 } else { &IPV4 }
    }

    fn entry(&self, offset: usize) -> Option<RawEntry<'_>> {
        let (shape, rest) = (self.shape(), self.blob.get(offset..)?);
        let bytes = rest.get(..size_at(rest, shape.target_offset + 2)?)?;
        let target_offset = size_at(bytes, shape.target_offset)?;
        Some(RawEntry {
            bytes,
            matches: bytes.get(shape.size..target_offset)?,
            target: extension(&bytes[target_offset..])?,
        })
    }

    /// A user's chain starts after an ERROR entry that holds its name.
    fn chain_at(&self, offset: usize) -> Option<String> {
        const ERROR_TARGET: usize = 64;
        let name = from_c(self.entry(offset.checked_sub(self.shape().size + ERROR_TARGET)?)?.target.info);
        (self.chains.get(name.as_str())?.start == offset).then_some(name)
    }
}

pub fn parse(family: Family, name: &str, info: &[u8], blob: Vec<u8>) -> Option<Table> {
    let mut table = Table { is_ipv6: family != Family::Ip, blob, ..Table::default() };
    let is_valid = |hook: &Hook| native(info, 32).unwrap_or(0) >> *hook as usize & 1 == 1;
    let start = |hook: Hook| Some((native(info, 36 + 4 * hook as usize)? as usize, hook));
    let hooks: Vec<(usize, Hook)> =
        Hook::IP.into_iter().filter(is_valid).map(start).collect::<Option<_>>()?;
    let (mut chains, mut current, mut offset) = (HashMap::<Box<str>, _>::new(), None, 0);
    while offset < table.blob.len() {
        let entry = table.entry(offset)?;
        let next = offset + entry.bytes.len();
        if entry.target.name == "ERROR" {
            chains.extend(current.replace((from_c(entry.target.info).into(), next..next)));
        } else if let Some((_, hook)) = hooks.iter().find(|(start, _)| *start == offset) {
            chains.extend(current.replace((hook.id().to_uppercase().into(), offset..offset)));
        } else {
            current.as_mut()?.1.end = offset;
        }
        offset = next;
    }
    // The table ends with an ERROR entry, which starts no chain.
    chains.extend(current.filter(|(_, entries)| entries.start < offset));
    table.chains = chains;
    for (_, hook) in hooks {
        let chain = hook.id().to_uppercase();
        let policy = rule(&table.entry(table.chains.get(chain.as_str())?.end)?, &table)?.steps.pop();
        table.bases.push(BaseChain {
            is_dormant: false,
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

fn rule(entry: &RawEntry, table: &Table) -> Option<Rule> {
    let shape = table.shape();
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
    rule.steps.push(Step::Verdict(match (code, table.chain_at(code as usize)) {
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
