//! nftables over netlink. The numbers are those of the kernel's `nf_tables.h`.

use super::xtables;
use crate::{
    chains::{Action, Backend, BaseChain, Family, Hook},
    decode::bytes::{Attributes, from_c, text_attribute},
    rule::{Comparison, Element, Field, Rule, Step, Verdict},
};

/// `struct nfgenmsg`, which starts with the family.
pub const HEADER_BYTES: usize = 4;
const FAMILIES: [(u8, Family); 5] =
    [(1, Family::Inet), (2, Family::Ip), (5, Family::Netdev), (7, Family::Bridge), (10, Family::Ip6)];

/// Asks for the chain or set `name` in the table of `base`.
pub fn request(base: &BaseChain, name: &str) -> Vec<u8> {
    let family = FAMILIES.iter().find(|(_, own)| *own == base.family).map_or(0, |(number, _)| *number);
    [vec![family, 0, 0, 0], text_attribute(1, &base.table), text_attribute(2, name)].concat()
}

pub fn base_chain(message: &[u8]) -> Option<BaseChain> {
    let chain = Attributes::after(message, 4);
    let hook = Attributes(chain.get(4)?);
    let (_, family) = *FAMILIES.iter().find(|(number, _)| message.first() == Some(number))?;
    Some(BaseChain {
        backend: Backend::Nftables,
        family,
        table: chain.text(1)?,
        name: chain.text(3)?,
        hook: match (family, hook.big(1)?) {
            (Family::Netdev, 0) | (Family::Inet, 5) => Hook::Ingress,
            (Family::Netdev, _) => Hook::Egress,
            (_, number) => *Hook::IP.get(number as usize)?,
        },
        priority: hook.big(2)? as i32,
        nat: chain.text(7).as_deref() == Some("nat"),
        drops_by_default: chain.big(5) == Some(0),
        devices: hook.nested(4).map(|(_, name)| from_c(name)).chain(hook.text(3)).collect(),
    })
}

pub fn rule(message: &[u8]) -> Rule {
    let attributes = Attributes::after(message, 4);
    let mut rule =
        Rule { handle: attributes.big(3), comment: attributes.get(7).and_then(comment), ..Rule::default() };
    for expression in attributes.nested(4).items() {
        let (name, data) = (expression.text(1).unwrap_or_default(), expression.nested(2));
        let extension = || Some((data.text(1)?, data.big(2)? as u8, data.get(3)?));
        match (name.as_str(), extension()) {
            ("counter", _) => rule.packets = data.big(2),
            ("log" | "notrack" | "flow_offload" | "dup", _) => {}
            ("match", Some((name, revision, info))) => xtables::add_match(&mut rule, &name, revision, info),
            ("target", Some((name, revision, info))) => xtables::add_target(&mut rule, &name, revision, info),
            _ => rule.steps.push(step(&name, data).unwrap_or(Step::Undecidable(name))),
        }
    }
    rule
}

/// `nft` keeps a comment as the first item of a type-length-value list.
fn comment(user_data: &[u8]) -> Option<String> {
    let [0, length, text @ ..] = user_data else { return None };
    text.get(..usize::from(*length)).map(from_c)
}

/// The byte offset of a register. The first four are 16 bytes wide, and the others alias them in fours.
fn register(data: Attributes, kind: u16) -> Option<usize> {
    Some(match data.big(kind)? as usize {
        wide @ 0..=4 => wide * 16,
        narrow @ 8..24 => 16 + (narrow - 8) * 4,
        _ => return None,
    })
}

fn step(name: &str, data: Attributes) -> Option<Step> {
    let value = |kind| data.nested(kind).get(1).map(<[u8]>::to_vec);
    let load = |kind, field| Some(Step::Load { field, register: register(data, kind)? });
    let opaque = || Field::Opaque(name.to_owned());
    match name {
        "payload" if data.get(1).is_some() => {
            let (offset, length) = (data.big(3)? as usize, data.big(4)? as usize);
            let field = match data.big(2)? {
                1 => Field::Network { offset, length },
                2 => Field::Transport { offset, length },
                _ => opaque(),
            };
            load(1, field)
        }
        "meta" if data.get(1).is_some() => load(1, meta_field(data.big(2)?).unwrap_or_else(opaque)),
        "meta" if data.big(2) == Some(3) => Some(Step::SetMarkFrom(register(data, 3)?)),
        "ct" if data.get(1).is_some() => {
            load(1, conntrack_field(data.big(2)?, data.big(3)).unwrap_or_else(opaque))
        }
        "payload" | "meta" | "ct" => Some(Step::Nothing),
        "fib" if data.big(2) == Some(3) && matches!(data.big(3), Some(1 | 2)) => {
            load(1, Field::AddressType { source: data.big(3) == Some(1) })
        }
        "fib" | "numgen" | "rt" | "exthdr" | "osf" | "xfrm" => load(1, opaque()),
        "hash" | "socket" | "tunnel" | "byteorder" => load(2, opaque()),
        "cmp" => {
            use Comparison::*;
            let comparison = *[Equal, NotEqual, Less, AtMost, Greater, AtLeast].get(data.big(2)? as usize)?;
            Some(Step::Compare { register: register(data, 1)?, comparison, value: value(3)? })
        }
        "range" => Some(Step::Range {
            register: register(data, 1)?,
            low: value(3)?,
            high: value(4)?,
            inverted: data.big(2)? == 1,
        }),
        "bitwise" if data.big(6).unwrap_or(0) == 0 => Some(Step::Mask {
            from: register(data, 1)?,
            to: register(data, 2)?,
            mask: value(4)?,
            xor: value(5)?,
        }),
        "bitwise" => load(2, opaque()),
        "immediate" => match verdict(data.nested(2)) {
            Some(verdict) => Some(Step::Verdict(verdict)),
            None => load(1, Field::Constant(value(2)?)),
        },
        "lookup" => Some(Step::Lookup {
            set: data.text(1)?,
            register: register(data, 2)?,
            into: register(data, 3),
            inverted: data.big(5).unwrap_or(0) & 1 == 1,
        }),
        "reject" => Some(Step::Verdict(Verdict::End(Action::Reject))),
        "nat" if data.big(1) == Some(1) => Some(Step::Dnat {
            address: register(data, 3),
            port: register(data, 5),
            ipv6: data.big(2) == Some(10),
        }),
        "nat" | "masq" => Some(Step::Verdict(Verdict::End(Action::Snat))),
        "redir" => Some(Step::Verdict(Verdict::End(Action::Dnat(None)))),
        "queue" => Some(Step::Verdict(Verdict::End(Action::Queue(data.big(1).map(|number| number as u16))))),
        _ => None,
    }
}

fn meta_field(key: u64) -> Option<Field> {
    Some(match key {
        0 => Field::Length,
        1 => Field::EtherType,
        3 => Field::Mark,
        4 | 5 => Field::InterfaceIndex { output: key == 5 },
        6 | 7 => Field::InterfaceName { output: key == 7 },
        15 => Field::Family,
        16 => Field::Protocol,
        _ => return None,
    })
}

fn conntrack_field(key: u64, direction: Option<u64>) -> Option<Field> {
    let reply = direction == Some(1);
    Some(match key {
        0 => Field::State,
        1 => Field::Direction,
        2 => Field::Status,
        10 => Field::Protocol,
        8 | 19 | 21 => Field::EntryAddress { reply, source: true },
        9 | 20 | 22 => Field::EntryAddress { reply, source: false },
        11 | 12 => Field::EntryPort { reply, source: key == 11 },
        _ => return None,
    })
}

fn verdict(data: Attributes) -> Option<Verdict> {
    let verdict = Attributes(data.get(2)?);
    Some(match verdict.big(1)? as i32 {
        0 => Verdict::End(Action::Drop),
        1 => Verdict::End(Action::Accept),
        -1 | -2 => Verdict::Continue,
        -3 => Verdict::Jump(verdict.text(2)?),
        -4 => Verdict::Goto(verdict.text(2)?),
        -5 => Verdict::Return,
        code => Verdict::End(Action::Queue(Some((code >> 16) as u16))),
    })
}

pub fn elements(message: &[u8]) -> Vec<Element> {
    Attributes::after(message, 4).nested(3).items().map(element).collect()
}

pub(crate) fn element(attributes: Attributes) -> Element {
    let value = |kind| attributes.nested(kind).get(1).map(<[u8]>::to_vec);
    Element {
        key: value(1),
        last_key: value(10),
        ends_interval: attributes.big(3).unwrap_or(0) & 1 == 1,
        value: value(2),
        verdict: verdict(attributes.nested(2)),
        comment: attributes.get(6).and_then(comment),
    }
}
