//! Both backends' rules, and the walk through them, for the fuzzer.
//!
//! Random bytes seldom nest well, so they steer a builder of messages that do.

use std::net::SocketAddr;

use arbitrary::{Result, Unstructured};

use crate::{
    chains::{Family, Hook},
    decode::{
        bytes::{Attributes, attribute, text_attribute},
        legacy, nftables,
    },
    fixed::Fixed,
    kube_proxy::{Service, services},
    packet::Tuple,
    walk::walk_hook,
};

const NAMES: [&str; 3] = ["FORWARD", "KUBE-SERVICES", "service-ips"];
const EXPRESSIONS: &str =
    "payload meta ct fib numgen cmp range bitwise byteorder immediate lookup reject nat counter match target";
const EXTENSIONS: &str =
    "tcp udp multiport mark conntrack state addrtype length comment DNAT MARK REJECT ERROR  ";

fn one_of<'a>(input: &mut Unstructured, words: &'a str) -> Result<&'a str> {
    input.choose(&words.split(' ').collect::<Vec<_>>()).copied()
}

fn some_bytes(input: &mut Unstructured, most: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; input.int_in_range(0..=most)?];
    input.fill_buffer(&mut bytes).map(|()| bytes)
}

fn attributes(input: &mut Unstructured, depth: u8) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    for kind in 1..=input.int_in_range(0..=6)? {
        let value = match input.int_in_range(0..=7)? {
            0..=2 => i32::from(input.arbitrary::<i8>()?).to_be_bytes().to_vec(),
            3 | 4 if depth > 0 => attributes(input, depth - 1)?,
            5 => input.choose(&NAMES)?.as_bytes().to_vec(),
            6 => one_of(input, EXTENSIONS)?.as_bytes().to_vec(),
            _ => some_bytes(input, 96)?,
        };
        all.extend(attribute(kind, &value));
    }
    Ok(all)
}

fn nftables_rule(input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut list = Vec::new();
    for _ in 0..input.int_in_range(1..=4)? {
        let expression =
            [text_attribute(1, one_of(input, EXPRESSIONS)?), attribute(2, &attributes(input, 2)?)];
        list.extend(attribute(1, &expression.concat()));
    }
    Ok([vec![0; nftables::HEADER_BYTES], attribute(4, &list), some_bytes(input, 16)?].concat())
}

/// An IPv4 entry, with a match and a target.
fn legacy_entry(input: &mut Unstructured) -> Result<Vec<u8>> {
    let mut entry = some_bytes(input, 88)?;
    entry.resize(112, 0);
    for end_is_at in [88, 90] {
        let (mut extension, info) = (vec![0, 0], some_bytes(input, 200)?);
        extension.extend(one_of(input, EXTENSIONS)?.bytes());
        extension.resize(31, 0);
        extension.push(input.int_in_range(0..=3)?);
        extension.extend(info);
        let size = extension.len() as u16;
        extension[..2].copy_from_slice(&size.to_ne_bytes());
        entry.extend(extension);
        let end = entry.len() as u16;
        entry[end_is_at..][..2].copy_from_slice(&end.to_ne_bytes());
    }
    Ok(entry)
}

fn build(input: &mut Unstructured, info: &[u8]) -> Result<Fixed> {
    let mut ruleset = Fixed::forwarding("kube-proxy");
    for name in NAMES {
        let mut rules = Vec::new();
        for _ in 0..input.int_in_range(0..=4)? {
            rules.push(nftables::rule(&nftables_rule(input)?));
        }
        let blob = [legacy_entry(input)?, legacy_entry(input)?, legacy_entry(input)?].concat();
        let table = legacy::parse(Family::Ip, "filter", info, blob).unwrap_or_default();
        rules.extend(table.rules(NAMES[0]).unwrap_or_default());
        ruleset.chains.insert(name.to_owned(), rules.into());
        let elements =
            [attributes(input, 2)?, attributes(input, 2)?].map(|bytes| nftables::element(Attributes(&bytes)));
        ruleset.sets.insert(name.to_owned(), elements.into());
    }
    Ok(ruleset)
}

/// Rules as netlink and `getsockopt` give them.
pub fn ruleset(bytes: &[u8]) {
    let mut info = [0; 84];
    info[32] = 1 << Hook::Forward as u8;
    _ = [Family::Ip, Family::Ip6].map(|family| legacy::parse(family, "filter", &info, bytes.to_vec()));
    _ = (nftables::rule(bytes), nftables::base_chain(bytes), nftables::generation(bytes));
    let Ok(mut ruleset) = build(&mut Unstructured::new(bytes), &info) else { return };
    let ends: [SocketAddr; 2] =
        [([192, 0, 2, 1], 443).into(), ([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1], 53).into()];
    for end in ends {
        let walks = walk_hook(&mut ruleset, &crate::fixed::syn(Tuple { source: end, destination: end }));
        assert!(!walks[0].endings.is_empty() || !walks[0].complete, "a packet ends somehow");
    }
    services(&mut ruleset, &Service::new("default", "kubernetes"));
}
