//! The matches and targets of iptables, which both backends store as C structs.

use std::net::SocketAddr;

use crate::{
    chains::{Act, Action},
    decode::bytes::{from_c, native},
    packet::{ip_from, octets},
    rule::{Field, Rule, Step, Test, Verdict},
};

/// `XT_CT_NOTRACK` and its alias.
const CT_NOTRACK: u16 = 3;
const FIRST_REGISTER: usize = 16;
const PORT_REGISTER: usize = 32;

fn short(info: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*info.get(at..)?.first_chunk()?))
}

pub fn add_match(rule: &mut Rule, name: &str, revision: u8, info: &[u8]) {
    if name == "comment" {
        let earlier = rule.comment.take().map(|earlier| earlier + "; ").unwrap_or_default();
        rule.comment = Some(earlier + &from_c(info));
        return;
    }
    if let ("set", 1..=4, &[low, high, dimensions @ 1..=3, flags, ..]) = (name, revision, info) {
        return rule.steps.push(Step::Ipset {
            index: u16::from_ne_bytes([low, high]),
            name: None,
            sides: (1..=dimensions).map(|dimension| flags >> dimension & 1 == 1).collect(),
            inverted: flags & 1 == 1,
        });
    }
    match tests(name, revision, info) {
        Some(tests) => {
            rule.steps.extend(tests.into_iter().map(|(test, inverted)| Step::Test { test, inverted }))
        }
        None => rule.steps.push(Step::Undecidable(format!("-m {name}"))),
    }
}

/// `None` for a match, or a use of one, that the packet alone does not decide.
fn tests(name: &str, revision: u8, info: &[u8]) -> Option<Vec<(Test, bool)>> {
    // The offsets and flags are those of the struct that each arm names.
    let byte = |at: usize| info.get(at).copied();
    let mut tests = Vec::new();
    match (name, revision) {
        // xt_tcp, xt_udp
        ("tcp" | "udp", _) => {
            let inverted = byte(if name == "tcp" { 11 } else { 8 })?;
            for (at, source, flag) in [(0, true, 1), (4, false, 2)] {
                let range = (short(info, at)?, short(info, at + 2)?);
                if range != (0, u16::MAX) {
                    tests.push((
                        Test::Ports { source, destination: !source, ranges: vec![range] },
                        inverted & flag != 0,
                    ));
                }
            }
            if name == "tcp" && byte(9)? != 0 {
                tests.push((Test::TcpFlags { mask: byte(9)?, value: byte(10)? }, inverted & 4 != 0));
            }
        }
        // xt_multiport_v1
        ("multiport", 1) => {
            let (mut ranges, mut index) = (Vec::new(), 0);
            while index < usize::from(byte(1)?.min(15)) {
                let last = index + usize::from(byte(32 + index)? != 0);
                ranges.push((short(info, 2 + 2 * index)?, short(info, 2 + 2 * last)?));
                index = last + 1;
            }
            tests.push((
                Test::Ports { source: byte(0)? != 1, destination: byte(0)? != 0, ranges },
                byte(47)? != 0,
            ));
        }
        // xt_mark_mtinfo1
        ("mark", 1) => {
            tests.push((Test::Mark { value: native(info, 0)?, mask: native(info, 4)? }, byte(8)? != 0))
        }
        // xt_state_info
        ("state", _) => tests.push((Test::State(native(info, 0)? as u16), false)),
        // xt_conntrack_mtinfo2 and 3
        ("conntrack", 2 | 3) => {
            const STATE: u16 = 1;
            const STATE_ALIAS: u16 = 1 << 13;
            if short(info, 146)? & !STATE_ALIAS != STATE {
                return None;
            }
            tests.push((Test::State(short(info, 150)?), short(info, 148)? & STATE != 0));
        }
        // xt_addrtype_info_v1
        ("addrtype", 1) => {
            for (at, source, flag) in [(0, true, 1), (2, false, 2)] {
                if short(info, at)? != 0 {
                    tests.push((
                        Test::AddressType { source, mask: short(info, at)? },
                        native(info, 4)? & flag != 0,
                    ));
                }
            }
        }
        // xt_length_info
        ("length", _) => tests.push((Test::Length(short(info, 0)?, short(info, 2)?), byte(4)? != 0)),
        // ipt_ttl_info, ip6t_hl_info
        ("ttl" | "hl", _) => {
            let ttl = byte(1)?;
            let (low, high) = match byte(0)? {
                0 | 1 => (ttl, ttl),
                2 => (0, ttl.checked_sub(1)?),
                _ => (ttl.checked_add(1)?, u8::MAX),
            };
            tests.push((Test::Ttl(low, high), byte(0)? == 1));
        }
        _ => return None,
    }
    Some(tests)
}

pub fn add_target(rule: &mut Rule, name: &str, revision: u8, info: &[u8]) {
    let end = |action| Step::Verdict(Verdict::End(action));
    let snat_to = (name == "SNAT").then(|| nat_address(revision, info)).flatten().map(|to| to.ip());
    // It is given the form that nftables has: the address in a register, then the translation.
    rule.steps.extend(
        snat_to.map(|to| Step::Load { field: Field::Constant(octets(to)), register: FIRST_REGISTER }),
    );
    if matches!(name, "REDIRECT" | "SNAT" | "MASQUERADE") {
        let ports = nat_ports(info).filter(|[first, _]| *first != 0);
        rule.steps.extend(ports.into_iter().flatten().map(|port| Step::Load {
            field: Field::Constant(port.to_ne_bytes().into()),
            register: PORT_REGISTER,
        }));
    }
    rule.steps.push(match name {
        "REJECT" => end(Action::Reject),
        "DNAT" if let Some(to) = nat_address(revision, info) => end(Action::Dnat(Some(to))),
        "DNAT" | "NETMAP" => Step::NatToRange(format!("-j {name} ...")),
        "REDIRECT" => end(Action::Dnat(None)),
        "SNAT" | "MASQUERADE" => Step::Snat {
            address: (name == "SNAT").then_some(FIRST_REGISTER),
            ipv6: snat_to.is_some_and(|to| to.is_ipv6()),
        },
        "NOTRACK" => Step::Act(Act::Notrack, "notrack".to_owned()),
        // xt_ct_target_info
        "CT" => match (short(info, 0).unwrap_or(0) & CT_NOTRACK, short(info, 2)) {
            (0, zone) => Step::Act(Act::Zone(zone), format!("ct zone set {}", zone.unwrap_or(0))),
            _ => Step::Act(Act::Notrack, "notrack".to_owned()),
        },
        // ipt_TTL_info
        "TTL" | "HL" => match *info {
            [0, ttl, ..] => Step::Act(Act::Ttl(Some(ttl)), format!("ttl set {ttl}")),
            [1, by, ..] => Step::Act(Act::Other, format!("ttl inc {by}")),
            [_, by, ..] => Step::Act(Act::Ttl(None), format!("ttl dec {by}")),
            _ => Step::Nothing,
        },
        // Those of ebtables and arptables.
        "dnat" | "snat" | "mangle" => Step::Act(Act::Field, format!("-j {name} ...")),
        "SYNPROXY" => Step::Act(Act::Synproxy, "-j SYNPROXY ...".to_owned()),
        "DSCP" | "TOS" | "ECN" | "TCPMSS" | "TCPOPTSTRIP" | "CLASSIFY" => {
            Step::Act(Act::Other, format!("-j {name} ..."))
        }
        "TPROXY" => end(Action::Tproxy),
        "NFQUEUE" => end(Action::Queue(short(info, 0))),
        "MARK" => match native(info, 0).zip(native(info, 4)).filter(|_| revision == 2) {
            Some((value, mask)) => Step::SetMark(value, mask),
            None => Step::ForgetMark(u32::MAX),
        },
        "CONNMARK" => Step::ForgetMark(restored_bits(revision, info).unwrap_or(u32::MAX)),
        _ => Step::Nothing,
    });
}

/// The bits of the packet's mark that a CONNMARK target overwrites.
fn restored_bits(revision: u8, info: &[u8]) -> Option<u32> {
    const RESTORE: u8 = 2;
    let (shift, mode) = if revision == 1 { (0, *info.get(12)?) } else { (*info.get(13)?, *info.get(14)?) };
    if mode != RESTORE {
        return Some(0);
    }
    (shift == 0).then_some(native(info, 4)? | native(info, 8)?)
}

/// The first and the last port, in the network's byte order.
fn nat_ports(info: &[u8]) -> Option<[u16; 2]> {
    // Revision 0 has another struct in each family, so only the size tells them apart.
    let at = if info.len() < 40 { 16 } else { 36 };
    Some([short(info, at)?, short(info, at + 2)?])
}

fn nat_address(revision: u8, info: &[u8]) -> Option<SocketAddr> {
    let info = info.get(..if revision == 0 { 20 } else { 40 })?;
    let (address, last) = if revision == 0 {
        (info.get(8..12)?, info.get(12..16)?)
    } else {
        // The struct has room for either family, and an IPv4 address leaves the rest zero.
        let width = if info.get(8..20)? == [0; 12] { 4 } else { 16 };
        (info.get(4..4 + width)?, info.get(20..20 + width)?)
    };
    // Port 0 stands for "unchanged".
    let [port, _] = nat_ports(info)?;
    (address == last).then_some(SocketAddr::new(ip_from(address)?, u16::from_be(port)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_revisions_of_a_nat_target_give_its_address_and_port() {
        let (address, ports) = ([192, 0, 2, 9], [0x9c, 0x40, 0x9c, 0x41]);
        let old = [&[1, 0, 0, 0, 3, 0, 0, 0][..], &address, &address, &ports].concat();
        let new = [&[3, 0, 0, 0][..], &address, &[0; 12], &address, &[0; 12], &ports].concat();
        for (revision, info) in [(0, old), (1, new)] {
            assert_eq!(nat_address(revision, &info), Some((address, 40_000).into()));
            assert_eq!(nat_ports(&info).map(|ports| ports.map(u16::from_be)), Some([40_000, 40_001]));
            assert!((0..info.len()).all(|cut| nat_address(revision, &info[..cut]).is_none()));
        }
    }
}
