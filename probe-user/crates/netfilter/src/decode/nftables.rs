//! nftables' netlink messages.

use super::{nf_tables::*, xtables};
use crate::{
    chains::{Act, Action, Backend, BaseChain, Family, Hook},
    decode::bytes::{Attributes, from_c, text_attribute},
    edits::{Edit, Holder, Item},
    rule::{Comparison, Element, Field, Rule, Step, Verdict},
};

/// `struct nfgenmsg`, which starts with the family.
pub const HEADER_BYTES: usize = 4;
/// Its offset in a frame, and its length.
const ETHER_TYPE_AT: (usize, usize) = (12, 2);
const FAMILIES: [(u8, Family); 6] = [
    (family::ARP, Family::Arp),
    (family::INET, Family::Inet),
    (family::IPV4, Family::Ip),
    (family::NETDEV, Family::Netdev),
    (family::BRIDGE, Family::Bridge),
    (family::IPV6, Family::Ip6),
];

/// Asks for the chain or set `name` in the table of `base`. The two requests use the same numbers.
pub fn request(base: &BaseChain, name: &str) -> Vec<u8> {
    in_table_of(base, text_attribute(rule::CHAIN, name))
}

/// Asks for this base chain itself.
pub fn chain_request(base: &BaseChain) -> Vec<u8> {
    in_table_of(base, text_attribute(chain::NAME, &base.name))
}

fn in_table_of(base: &BaseChain, name: Vec<u8>) -> Vec<u8> {
    let family = FAMILIES.iter().find(|(_, known)| *known == base.family).map_or(0, |(number, _)| *number);
    [vec![family, 0, 0, 0], text_attribute(rule::TABLE, &base.table), name].concat()
}

/// The number that each commit raises.
pub fn generation(message: &[u8]) -> Option<u64> {
    const NFTA_GEN_ID: u16 = 1;
    Attributes::after(message, HEADER_BYTES).big(NFTA_GEN_ID)
}

pub fn base_chain(message: &[u8]) -> Option<BaseChain> {
    let chain = Attributes::after(message, HEADER_BYTES);
    let hook = Attributes(chain.get(chain::HOOK)?);
    let (_, family) = *FAMILIES.iter().find(|(number, _)| message.first() == Some(number))?;
    Some(BaseChain {
        backend: Backend::Nftables,
        family,
        table: chain.text(chain::TABLE)?,
        name: chain.text(chain::NAME)?,
        hook: match (family, hook.big(hook::HOOKNUM)?) {
            (Family::Netdev, nft::NETDEV_INGRESS) | (Family::Inet, nft::INET_INGRESS) => Hook::Ingress,
            (Family::Netdev, _) => Hook::Egress,
            (Family::Arp, nft::ARP_IN) => Hook::Input,
            (Family::Arp, _) => Hook::Output,
            (_, number) => *Hook::IP.get(number as usize)?,
        },
        priority: hook.big(hook::PRIORITY)? as i32,
        nat: chain.text(chain::TYPE).as_deref() == Some("nat"),
        drops_by_default: chain.big(chain::POLICY) == Some(code::DROP as u64),
        devices: hook.nested(hook::DEVS).map(|(_, name)| from_c(name)).chain(hook.text(hook::DEV)).collect(),
        is_dormant: false,
    })
}

/// The family and the name of a table, if it is dormant.
pub fn dormant_table(message: &[u8]) -> Option<(Family, String)> {
    let attributes = Attributes::after(message, HEADER_BYTES);
    let (_, family) = *FAMILIES.iter().find(|(number, _)| message.first() == Some(number))?;
    (attributes.big(table::FLAGS)? & table::F_DORMANT != 0).then_some((family, attributes.text(table::NAME)?))
}

/// What a notice of this `NFT_MSG_` type tells of. That of a base chain does not say whether it is new, and that of
/// its deletion may have only its name, so `known` gives it as it was.
pub fn edits(command: u8, message: &[u8], known: impl Fn(&Holder) -> Option<BaseChain>) -> Vec<Edit> {
    const NEW_CHAIN: u8 = 3;
    const DELETED_CHAIN: u8 = 5;
    const RULE: [u8; 2] = [6, 8];
    const ELEMENTS: [u8; 2] = [12, 14];
    let attributes = Attributes::after(message, HEADER_BYTES);
    let holder = || {
        let (_, family) = *FAMILIES.iter().find(|(number, _)| message.first() == Some(number))?;
        let name = attributes.text(if command <= DELETED_CHAIN { chain::NAME } else { rule::CHAIN })?;
        Some(Holder { backend: Backend::Nftables, family, table: attributes.text(rule::TABLE)?, name })
    };
    let Some(holder) = holder() else { return Vec::new() };
    let items = match command {
        NEW_CHAIN => Vec::from_iter(base_chain(message).map(Item::Chain)),
        DELETED_CHAIN => Vec::from_iter(known(&holder).map(Item::Chain)),
        _ if RULE.contains(&command) => vec![Item::Rule(rule(message))],
        _ if ELEMENTS.contains(&command) => elements(message).into_iter().map(Item::Element).collect(),
        _ => Vec::new(),
    };
    let is_addition = [NEW_CHAIN, RULE[0], ELEMENTS[0]].contains(&command);
    items.into_iter().map(|item| Edit { holder: holder.clone(), item, is_addition }).collect()
}

pub fn rule(message: &[u8]) -> Rule {
    let attributes = Attributes::after(message, HEADER_BYTES);
    let mut rule = Rule {
        handle: attributes.big(rule::HANDLE),
        comment: attributes.get(rule::USERDATA).and_then(comment),
        ..Rule::default()
    };
    for expression in attributes.nested(rule::EXPRESSIONS).items() {
        let (name, data) = (expression.text(expr::NAME).unwrap_or_default(), expression.nested(expr::DATA));
        let extension = || Some((data.text(xt::NAME)?, data.big(xt::REV)? as u8, data.get(xt::INFO)?));
        match (name.as_str(), extension()) {
            ("counter", _) => rule.packets = data.big(counter::PACKETS),
            ("log" | "flow_offload" | "dup", _) => {}
            ("notrack", _) => rule.steps.push(Step::Act(Act::Notrack, name)),
            ("synproxy", _) => rule.steps.push(Step::Act(Act::Synproxy, "synproxy ...".to_owned())),
            ("fwd", _) => rule.steps.push(Step::Act(Act::Forward, name)),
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
    let value = |kind| data.nested(kind).get(data::VALUE).map(<[u8]>::to_vec);
    let load = |kind, field| Some(Step::Load { field, register: register(data, kind)? });
    let store = |kind, field| Some(Step::Store { field, register: register(data, kind)? });
    let opaque = || Field::Opaque(name.to_owned());
    let is_dnat = || data.big(nat::TYPE) == Some(nft::NAT_DNAT);
    let spans = |min, max| register(data, max).is_some_and(|max| Some(max) != register(data, min));
    match name {
        "payload" => {
            let (offset, length) = (data.big(payload::OFFSET)? as usize, data.big(payload::LEN)? as usize);
            let field = match data.big(payload::BASE)? {
                nft::PAYLOAD_NETWORK_HEADER => Field::Network { offset, length },
                nft::PAYLOAD_TRANSPORT_HEADER => Field::Transport { offset, length },
                _ if (offset, length) == ETHER_TYPE_AT => Field::EtherType,
                _ => Field::Opaque(format!("@ll,{},{}", offset.saturating_mul(8), length.saturating_mul(8))),
            };
            load(payload::DREG, field.clone()).or_else(|| store(payload::SREG, field))
        }
        "meta" if data.get(meta::DREG).is_some() => {
            load(meta::DREG, meta_field(data.big(meta::KEY)?).unwrap_or_else(opaque))
        }
        "meta" if data.big(meta::KEY) == Some(meta_key::MARK) => {
            Some(Step::SetMarkFrom(register(data, meta::SREG)?))
        }
        "ct" if data.get(ct::DREG).is_some() => load(
            ct::DREG,
            conntrack_field(data.big(ct::KEY)?, data.big(ct::DIRECTION)).unwrap_or_else(opaque),
        ),
        "ct" if data.big(ct::KEY) == Some(ct_key::ZONE) => store(ct::SREG, Field::Zone),
        "meta" if data.big(meta::KEY) == Some(meta_key::PKTTYPE) => {
            Some(Step::Act(Act::Field, "pkttype set ...".to_owned()))
        }
        "meta" | "ct" => Some(Step::Nothing),
        "exthdr" if data.get(opaque::DREG_FIRST).is_none() => {
            Some(Step::Act(Act::Other, "option set ...".to_owned()))
        }
        "fib"
            if data.big(fib::RESULT) == Some(nft::FIB_RESULT_ADDRTYPE)
                && matches!(data.big(fib::FLAGS), Some(nft::FIB_F_SADDR | nft::FIB_F_DADDR)) =>
        {
            load(fib::DREG, Field::AddressType { source: data.big(fib::FLAGS) == Some(nft::FIB_F_SADDR) })
        }
        "fib" => load(fib::DREG, Field::Opaque(fib_words(data.big(fib::FLAGS)?, data.big(fib::RESULT)?))),
        "numgen" | "rt" | "exthdr" | "osf" | "xfrm" => load(opaque::DREG_FIRST, opaque()),
        "hash" | "socket" | "tunnel" => load(opaque::DREG_SECOND, opaque()),
        "byteorder" => Some(Step::Swap {
            from: register(data, byteorder::SREG)?,
            to: register(data, byteorder::DREG)?,
            length: data.big(byteorder::LEN)? as usize,
            width: data.big(byteorder::SIZE).filter(|width| *width > 0)? as usize,
        }),
        "cmp" => {
            use Comparison::*;
            let comparison =
                *[Equal, NotEqual, Less, AtMost, Greater, AtLeast].get(data.big(cmp::OP)? as usize)?;
            Some(Step::Compare { register: register(data, cmp::SREG)?, comparison, value: value(cmp::DATA)? })
        }
        "range" => Some(Step::Range {
            register: register(data, range::SREG)?,
            low: value(range::FROM_DATA)?,
            high: value(range::TO_DATA)?,
            inverted: data.big(range::OP)? == nft::RANGE_NEQ,
        }),
        "bitwise" if data.big(bitwise::OP).is_none_or(|op| op == nft::BITWISE_MASK_XOR) => Some(Step::Mask {
            from: register(data, bitwise::SREG)?,
            to: register(data, bitwise::DREG)?,
            mask: value(bitwise::MASK)?,
            xor: value(bitwise::XOR)?,
        }),
        "bitwise" => load(bitwise::DREG, opaque()),
        "immediate" => match verdict(data.nested(immediate::DATA)) {
            Some(verdict) => Some(Step::Verdict(verdict)),
            None => load(immediate::DREG, Field::Constant(value(immediate::DATA)?)),
        },
        "lookup" => Some(Step::Lookup {
            set: data.text(lookup::SET)?,
            register: register(data, lookup::SREG)?,
            into: register(data, lookup::DREG),
            inverted: data.big(lookup::FLAGS).unwrap_or(0) & nft::LOOKUP_F_INV != 0,
        }),
        "reject" => Some(Step::Verdict(Verdict::End(Action::Reject))),
        "nat"
            if is_dnat()
                && (spans(nat::REG_ADDR_MIN, nat::REG_ADDR_MAX)
                    || spans(nat::REG_PROTO_MIN, nat::REG_PROTO_MAX)) =>
        {
            Some(Step::NatToRange("dnat to ...".to_owned()))
        }
        "nat" if spans(nat::REG_ADDR_MIN, nat::REG_ADDR_MAX) => {
            Some(Step::NatToRange("snat to ...".to_owned()))
        }
        "nat" if is_dnat() => Some(Step::Dnat {
            address: register(data, nat::REG_ADDR_MIN),
            port: register(data, nat::REG_PROTO_MIN),
            ipv6: data.big(nat::FAMILY) == Some(family::IPV6.into()),
        }),
        "nat" => Some(Step::Snat {
            address: register(data, nat::REG_ADDR_MIN),
            ipv6: data.big(nat::FAMILY) == Some(family::IPV6.into()),
        }),
        "masq" => Some(Step::Snat { address: None, ipv6: false }),
        "redir" => Some(Step::Verdict(Verdict::End(Action::Dnat(None)))),
        "queue" => {
            Some(Step::Verdict(Verdict::End(Action::Queue(data.big(queue::NUM).map(|number| number as u16)))))
        }
        _ => None,
    }
}

fn fib_words(flags: u64, result: u64) -> String {
    let keys = ["saddr", "daddr", "mark", "iif", "oif"].into_iter().enumerate();
    let keys: Vec<_> = keys.filter(|(bit, _)| flags >> bit & 1 == 1).map(|(_, key)| key).collect();
    let result = ["", "oif", "oifname", "type"].get(result as usize).unwrap_or(&"...");
    format!("fib {} {result}", keys.join(" . "))
}

fn meta_field(key: u64) -> Option<Field> {
    Some(match key {
        meta_key::LEN => Field::Length,
        meta_key::PROTOCOL => Field::EtherType,
        meta_key::MARK => Field::Mark,
        meta_key::IIF | meta_key::OIF => Field::InterfaceIndex { output: key == meta_key::OIF },
        meta_key::IIFNAME | meta_key::OIFNAME => Field::InterfaceName { output: key == meta_key::OIFNAME },
        meta_key::IIFTYPE => Field::InputType,
        meta_key::NFPROTO => Field::Family,
        meta_key::L4PROTO => Field::Protocol,
        meta_key::SKUID => Field::Opaque("meta skuid".to_owned()),
        meta_key::SKGID => Field::Opaque("meta skgid".to_owned()),
        _ => return None,
    })
}

fn conntrack_field(key: u64, direction: Option<u64>) -> Option<Field> {
    let reply = direction == Some(nft::CT_DIR_REPLY);
    Some(match key {
        ct_key::STATE => Field::State,
        ct_key::DIRECTION => Field::Direction,
        ct_key::STATUS => Field::Status,
        ct_key::MARK => Field::Opaque("ct mark".to_owned()),
        ct_key::PROTOCOL => Field::Protocol,
        ct_key::SRC | ct_key::SRC_IP | ct_key::SRC_IP6 => Field::EntryAddress { reply, source: true },
        ct_key::DST | ct_key::DST_IP | ct_key::DST_IP6 => Field::EntryAddress { reply, source: false },
        ct_key::PROTO_SRC | ct_key::PROTO_DST => Field::EntryPort { reply, source: key == ct_key::PROTO_SRC },
        _ => return None,
    })
}

fn verdict(data: Attributes) -> Option<Verdict> {
    let verdict = Attributes(data.get(data::VERDICT)?);
    Some(match verdict.big(verdict::CODE)? as i32 {
        code::DROP => Verdict::End(Action::Drop),
        code::ACCEPT => Verdict::End(Action::Accept),
        code::CONTINUE | code::BREAK => Verdict::Continue,
        code::JUMP => Verdict::Jump(verdict.text(verdict::CHAIN)?),
        code::GOTO => Verdict::Goto(verdict.text(verdict::CHAIN)?),
        code::RETURN => Verdict::Return,
        code => Verdict::End(Action::Queue(Some((code >> 16) as u16))),
    })
}

pub fn elements(message: &[u8]) -> Vec<Element> {
    Attributes::after(message, HEADER_BYTES).nested(set_elem_list::ELEMENTS).items().map(element).collect()
}

pub(crate) fn element(attributes: Attributes) -> Element {
    let value = |kind| attributes.nested(kind).get(data::VALUE).map(<[u8]>::to_vec);
    Element {
        key: value(set_elem::KEY),
        last_key: value(set_elem::KEY_END),
        ends_interval: attributes.big(set_elem::FLAGS).unwrap_or(0) & nft::SET_ELEM_INTERVAL_END != 0,
        value: value(set_elem::DATA),
        verdict: verdict(attributes.nested(set_elem::DATA)),
        comment: attributes.get(set_elem::USERDATA).and_then(comment),
    }
}
