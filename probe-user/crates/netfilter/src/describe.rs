//! Puts a rule into words, close to those of `nft list`, so that its owner recognises it.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{
    chains::Action,
    decode::bytes::from_c,
    fields::{ESTABLISHED, INVALID, NEW, NFT_UNTRACKED, XT_DNAT, XT_SNAT, XT_UNTRACKED},
    packet::{Protocol, ip_from},
    rule::{Comparison, Field, Rule, Step, Test, Verdict},
};

const TCP_FLAGS_AT: usize = 13;
const MAX_WORDS: usize = 24;

pub fn is_random_choice(rule: &Rule) -> bool {
    rule.steps.windows(2).any(|pair| {
        matches!(pair, [Step::Load { field: Field::Opaque(name), .. }, Step::Lookup { into: Some(_), .. }] if name == "numgen")
    })
}

pub fn rule(rule: &Rule, ipv4: bool) -> String {
    phrases(rule, ipv4).join(" ")
}

/// One for each test, such as `dport != 443`, and for each thing that the rule does.
pub fn phrases(rule: &Rule, ipv4: bool) -> Vec<String> {
    let (mut words, mut loaded, mut mask) = (Vec::new(), Vec::<&Field>::new(), None);
    let (mut is_swapped, mut xor) = (false, None::<&[u8]>);
    let not = |inverted: bool| if inverted { "!= " } else { "" };
    for step in &rule.steps {
        let subject = loaded.iter().map(|field| name(field, ipv4)).collect::<Vec<_>>().join(" . ");
        let show = |bytes: &[u8], mask: Option<&Vec<u8>>| {
            let mut bytes = bytes.to_vec();
            if is_swapped && cfg!(target_endian = "little") {
                bytes.reverse();
            }
            loaded.last().map(|field| value(field, ipv4, &bytes, mask)).unwrap_or_default()
        };
        words.push(match step {
            Step::Load { field, .. } => {
                loaded.push(field);
                continue;
            }
            Step::Mask { mask: bits, xor: flipped, .. } => {
                (mask, xor) = (Some(bits), Some(flipped.as_slice()));
                continue;
            }
            Step::Swap { .. } => {
                is_swapped = true;
                continue;
            }
            Step::Compare { comparison, value, .. } => {
                // `ct state new` is compiled to `state & new != 0`.
                let flipped = mask.is_some() && loaded.last() == Some(&&Field::State);
                let sign = ["", "!= ", "< ", "<= ", "> ", ">= "][*comparison as usize];
                format!(
                    "{subject} {}{}",
                    if flipped { not(*comparison == Comparison::Equal) } else { sign },
                    show(value, mask)
                )
            }
            Step::Range { low, high, inverted, .. } => {
                format!("{subject} {}{}-{}", not(*inverted), show(low, None), show(high, None))
            }
            Step::Lookup { set, inverted, .. } => format!("{subject} {}@{set}", not(*inverted)),
            Step::Test { test: tested, inverted } => {
                let (name, value) = test(tested);
                format!("{name} {}{value}", not(*inverted))
            }
            Step::Ipset { index, name, sides, inverted } => {
                let sides: Vec<&str> =
                    sides.iter().map(|source| if *source { "src" } else { "dst" }).collect();
                let name = name.clone().unwrap_or_else(|| format!("number {index}"));
                format!("{} {}ipset {name}", sides.join(","), not(*inverted))
            }
            Step::Undecidable(name) => format!("{name} ..."),
            Step::Dnat { .. } => format!("dnat{}", nat_target(&loaded)),
            Step::Verdict(Verdict::End(Action::Dnat(Some(to)))) if to.port() == 0 => {
                format!("dnat to {}", to.ip())
            }
            Step::Verdict(Verdict::End(Action::Dnat(Some(to)))) => format!("dnat to {to}"),
            Step::Verdict(Verdict::End(Action::Dnat(None))) => format!("redirect{}", nat_target(&loaded)),
            Step::Snat { address: None, .. } => format!("masquerade{}", nat_target(&loaded)),
            Step::Snat { .. } => format!("snat{}", nat_target(&loaded)),
            Step::Store { field, .. } => match (field, loaded.last(), xor) {
                (Field::Network { offset: 8, length: 2 }, _, Some([ttl, _])) if ipv4 => {
                    format!("ttl set {ttl}")
                }
                (Field::Network { offset: 7, length: 1 }, Some(Field::Constant(ttl)), _) if !ipv4 => {
                    format!("ttl set {}", value(field, ipv4, ttl, None))
                }
                (_, Some(Field::Constant(bytes)), _) => {
                    format!("{} set {}", name(field, ipv4), value(field, ipv4, bytes, None))
                }
                _ => format!("{} set ...", name(field, ipv4)),
            },
            Step::SetMark(value, mask) => format!("mark set {value:#x}/{mask:#x}"),
            Step::SetMarkFrom(_) => match (loaded.last(), mask.zip(xor)) {
                (Some(Field::Constant(bytes)), _) => {
                    format!("mark set {}", value(&Field::Mark, ipv4, bytes, None))
                }
                (Some(Field::Mark), Some((and, xor))) => {
                    format!("mark set {:#x}/{:#x}", native(xor), !native(and))
                }
                _ => format!("mark set {subject}"),
            },
            Step::ForgetMark(u32::MAX) => "mark set ...".to_owned(),
            Step::ForgetMark(1..) => "mark set .../...".to_owned(),
            Step::Act(_, words) | Step::NatToRange(words) => words.clone(),
            Step::Verdict(Verdict::Return) => "return".to_owned(),
            Step::Verdict(Verdict::End(Action::Queue(number))) => {
                number.map_or("queue".to_owned(), |number| format!("queue to {number}"))
            }
            Step::Verdict(Verdict::End(action)) => format!("{action:?}").to_lowercase(),
            Step::Verdict(Verdict::Jump(chain)) => format!("jump {chain}"),
            Step::Verdict(Verdict::Goto(chain)) => format!("goto {chain}"),
            _ => continue,
        });
        (loaded, mask, xor, is_swapped) = (Vec::new(), None, None, false);
    }
    words.truncate(MAX_WORDS);
    words
}

/// From the constants that a NAT statement has loaded: an address, a port or a range of ports, or both.
fn nat_target(loaded: &[&Field]) -> String {
    let (mut address, mut ports) = (None, Vec::new());
    for field in loaded {
        let Field::Constant(bytes) = field else { return String::new() };
        match bytes[..] {
            [high, low] => ports.push(u16::from_be_bytes([high, low]).to_string()),
            _ => address = address.or(ip_from(bytes)),
        }
    }
    ports.dedup();
    match (address, ports.join("-").as_str()) {
        (None, "") => String::new(),
        (None, ports) => format!(" to :{ports}"),
        (Some(ip), "") => format!(" to {ip}"),
        (Some(IpAddr::V4(ip)), ports) => format!(" to {ip}:{ports}"),
        (Some(IpAddr::V6(ip)), ports) => format!(" to [{ip}]:{ports}"),
    }
}

fn native(bytes: &[u8]) -> u32 {
    bytes.first_chunk().map_or(0, |word| u32::from_ne_bytes(*word))
}

/// The range that the rule demands the source to be in.
pub fn source_range(rule: &Rule, ipv4: bool) -> Option<IpNet> {
    let (mut is_source, mut mask) = (false, None);
    rule.steps.iter().find_map(|step| {
        match step {
            Step::Load { field, .. } => (is_source, mask) = (address_side(field, ipv4) == Some(true), None),
            Step::Mask { mask: bits, .. } => mask = Some(bits.clone()),
            Step::Compare { comparison: Comparison::Equal, value, .. } if is_source => {
                return Some(range(value, &mask.take().unwrap_or(vec![0xff; value.len()]), ipv4));
            }
            Step::Test { test: Test::Address { source: true, address, mask }, inverted: false } => {
                return Some(range(address, mask, ipv4));
            }
            _ => {}
        }
        None
    })
}

fn side(source: bool, ending: &str) -> String {
    format!("{}{ending}", if source { "s" } else { "d" })
}

/// Whether a load from the IP header is the source address, the destination address or neither.
pub fn address_side(field: &Field, ipv4: bool) -> Option<bool> {
    match (field, ipv4) {
        (Field::Network { offset: 12, .. }, true) | (Field::Network { offset: 8, .. }, false) => Some(true),
        (Field::Network { offset: 16, .. }, true) | (Field::Network { offset: 24, .. }, false) => Some(false),
        _ => None,
    }
}

fn name(field: &Field, ipv4: bool) -> String {
    if let Some(source) = address_side(field, ipv4) {
        return side(source, "addr");
    }
    match *field {
        Field::Network { offset: 9, length: 1 } | Field::Protocol => "protocol".to_owned(),
        Field::Network { offset, length } => {
            format!("@nh,{},{}", offset.saturating_mul(8), length.saturating_mul(8))
        }
        Field::Transport { offset: offset @ (0 | 2), length: 2 } => side(offset == 0, "port"),
        Field::Transport { offset: TCP_FLAGS_AT, length: 1 } => "flags".to_owned(),
        Field::Transport { offset, length } => {
            format!("@th,{},{}", offset.saturating_mul(8), length.saturating_mul(8))
        }
        Field::InterfaceIndex { output } | Field::InterfaceName { output } => {
            if output { "oif" } else { "iif" }.to_owned()
        }
        Field::State | Field::Status | Field::Direction | Field::Zone => {
            format!("ct {field:?}").to_lowercase()
        }
        Field::EntryAddress { source, .. } => format!("ct {}", side(source, "addr")),
        Field::EntryPort { source, .. } => format!("ct {}", side(source, "port")),
        Field::AddressType { source } => format!("{} type", side(source, "addr")),
        Field::InputType => "meta iiftype".to_owned(),
        Field::Opaque(ref name) => name.clone(),
        Field::Constant(_) => String::new(),
        _ => format!("{field:?}").to_lowercase(),
    }
}

fn value(field: &Field, ipv4: bool, bytes: &[u8], mask: Option<&Vec<u8>>) -> String {
    match (field, bytes) {
        _ if address_side(field, ipv4).is_some() => {
            prefix(bytes, mask.map_or(&vec![0xff; bytes.len()], |mask| mask), ipv4)
        }
        (Field::Network { offset: 9, .. } | Field::Protocol, &[number]) => protocol(number),
        (Field::EntryAddress { .. }, _) => {
            prefix(bytes, mask.map_or(&[0xff; 16][..bytes.len().min(16)], Vec::as_slice), ipv4)
        }
        (Field::Zone | Field::InputType, &[low, high, ..]) => u16::from_ne_bytes([low, high]).to_string(),
        (Field::EtherType, [0x08, 0x00]) => "ip".to_owned(),
        (Field::EtherType, [0x08, 0x06]) => "arp".to_owned(),
        (Field::EtherType, [0x86, 0xdd]) => "ip6".to_owned(),
        (Field::Family, &[number]) => if number == 2 { "ipv4" } else { "ipv6" }.to_owned(),
        (Field::InterfaceName { .. }, _) => interface(bytes),
        (Field::Transport { offset: TCP_FLAGS_AT, length: 1 }, &[flags]) => {
            format!("{flags:#x}/{:#x}", mask.and_then(|mask| mask.first()).unwrap_or(&u8::MAX))
        }
        (Field::State, _) => {
            states(native(mask.map_or(bytes, Vec::as_slice)) as u16, &[(NFT_UNTRACKED, "untracked")])
        }
        (Field::Mark | Field::Status, _) => {
            format!(
                "{:#x}{}",
                native(bytes),
                mask.map(|mask| format!("/{:#x}", native(mask))).unwrap_or_default()
            )
        }
        (Field::InterfaceIndex { .. } | Field::Length | Field::AddressType { .. }, _) => {
            native(bytes).to_string()
        }
        (Field::Opaque(name), _) if name.starts_with('@') => {
            bytes.iter().fold("0x".to_owned(), |text, byte| format!("{text}{byte:02x}"))
        }
        (Field::Opaque(name), _)
            if name.starts_with("fib ") && name.ends_with(" oif") && bytes.iter().all(|byte| *byte == 0) =>
        {
            "missing".to_owned()
        }
        (Field::Opaque(name), _) if name.starts_with("fib ") && name.ends_with(" oifname") => {
            interface(bytes)
        }
        (Field::Opaque(name), _) if name.contains(' ') => native(bytes).to_string(),
        // Its byte order is not known.
        (Field::Opaque(_), _) if bytes.iter().any(|byte| *byte != 0) => "...".to_owned(),
        _ => bytes.iter().fold(0_u128, |number, byte| number << 8 | u128::from(*byte)).to_string(),
    }
}

fn prefix(address: &[u8], mask: &[u8], ipv4: bool) -> String {
    let range = range(address, mask, ipv4);
    if range.prefix_len() == range.max_prefix_len() { range.addr().to_string() } else { range.to_string() }
}

fn range(address: &[u8], mask: &[u8], ipv4: bool) -> IpNet {
    let byte = |index| address.get(index).copied().unwrap_or(0);
    let ip = if ipv4 {
        IpAddr::from(std::array::from_fn::<u8, 4, _>(byte))
    } else {
        IpAddr::from(std::array::from_fn::<u8, 16, _>(byte))
    };
    let bits: u32 = mask.iter().map(|byte| byte.count_ones()).sum();
    bits.try_into().ok().and_then(|bits| IpNet::new(ip, bits).ok()).unwrap_or(ip.into())
}

fn protocol(number: u8) -> String {
    let known = [Protocol::Tcp, Protocol::Udp].into_iter().find(|protocol| protocol.number() == number);
    known.map_or(number.to_string(), |protocol| protocol.name().to_owned())
}

fn interface(prefix: &[u8]) -> String {
    format!("{}{}", from_c(prefix), if prefix.contains(&0) { "" } else { "*" })
}

/// The two backends share only the first four bits.
fn states(bits: u16, others: &[(u16, &str)]) -> String {
    let shared = [(INVALID, "invalid"), (ESTABLISHED, "established"), (1 << 2, "related"), (NEW, "new")];
    let names = shared.iter().chain(others).filter(|(bit, _)| bits & bit != 0);
    names.map(|(_, name)| *name).collect::<Vec<_>>().join(",")
}

fn test(test: &Test) -> (String, String) {
    match *test {
        Test::Address { source, ref address, ref mask } => {
            (side(source, "addr"), prefix(address, mask, address.len() == 4))
        }
        Test::Interface { output, ref prefix } => {
            (name(&Field::InterfaceName { output }, true), interface(prefix))
        }
        Test::Protocol(number) => ("protocol".into(), protocol(number)),
        Test::Fragment => ("fragment".into(), "yes".into()),
        Test::Ports { source, destination, ref ranges } => {
            let range = |(low, high): &(u16, u16)| {
                if low == high { low.to_string() } else { format!("{low}-{high}") }
            };
            let name = if source && destination { "port".into() } else { side(source, "port") };
            (name, ranges.iter().map(range).collect::<Vec<_>>().join(","))
        }
        Test::TcpFlags { mask, value } => ("flags".into(), format!("{value:#x}/{mask:#x}")),
        Test::Mark { value, mask } => ("mark".into(), format!("{value:#x}/{mask:#x}")),
        Test::State(bits) => (
            "ct state".into(),
            states(bits, &[(XT_SNAT, "snat"), (XT_DNAT, "dnat"), (XT_UNTRACKED, "untracked")]),
        ),
        Test::AddressType { source, mask } => {
            (name(&Field::AddressType { source }, true), format!("{mask:#x}"))
        }
        Test::Length(low, high) => ("length".into(), format!("{low}-{high}")),
        Test::Ttl(low, high) => ("ttl".into(), format!("{low}-{high}")),
    }
}
