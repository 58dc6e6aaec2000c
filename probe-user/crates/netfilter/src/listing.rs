//! Spells a rule as the tool that manages its chain lists it.

use crate::{chains::BaseChain, describe, rule::Rule};

pub fn listing(rule: &Rule, base: &BaseChain, ipv4: bool) -> String {
    spelled(rule, base.iptables_tool().is_some(), ipv4)
}

pub fn spelled(rule: &Rule, is_iptables: bool, ipv4: bool) -> String {
    let spell = if is_iptables { for_iptables } else { for_nft };
    describe::phrases(rule, ipv4).iter().map(|phrase| spell(phrase, ipv4)).collect::<Vec<_>>().join(" ")
}

/// The phrases that have an option of their own in iptables, by how they begin. The first fit counts.
const OPTIONS: [(&str, &str, &str); 25] = [
    ("mark set .../...", "-j CONNMARK", "--restore-mark ..."),
    ("mark set ...", "-j CONNMARK", "--restore-mark"),
    ("mark set", "-j MARK", "--set-xmark"),
    ("ct zone set", "-j CT", "--zone"),
    ("dnat to", "-j DNAT", "--to-destination"),
    ("snat to", "-j SNAT", "--to-source"),
    ("redirect to :", "-j REDIRECT", "--to-ports"),
    ("masquerade to :", "-j MASQUERADE", "--to-ports"),
    ("queue to", "-j NFQUEUE", "--queue-num"),
    ("jump", "", "-j"),
    ("goto", "", "-g"),
    ("saddr type", "-m addrtype", "--src-type"),
    ("daddr type", "-m addrtype", "--dst-type"),
    ("saddr", "", "-s"),
    ("daddr", "", "-d"),
    ("protocol", "", "-p"),
    ("iif", "", "-i"),
    ("oif", "", "-o"),
    ("sport", "", "--sport"),
    ("dport", "", "--dport"),
    ("port", "-m multiport", "--ports"),
    ("flags", "", "--tcp-flags"),
    ("mark", "-m mark", "--mark"),
    ("ct state", "-m conntrack", "--ctstate"),
    ("length", "-m length", "--length"),
];

fn for_iptables(phrase: &str, ipv4: bool) -> String {
    if let Some((how @ ("set" | "inc" | "dec"), value)) =
        phrase.strip_prefix("ttl ").and_then(|rest| rest.split_once(' '))
    {
        return if ipv4 {
            format!("-j TTL --ttl-{how} {value}")
        } else {
            format!("-j HL --hl-{how} {value}")
        };
    }
    if let Some((sides, set)) = phrase.split_once(" ipset ") {
        let (sides, not) = sides.strip_suffix(" !=").map_or((sides, ""), |sides| (sides, "! "));
        return format!("-m set {not}--match-set {set} {sides}");
    }
    let Some((value, module, option)) = OPTIONS
        .iter()
        .find_map(|(start, module, option)| Some((phrase.strip_prefix(start)?, *module, *option)))
    else {
        return if phrase.contains(' ') {
            phrase.to_owned()
        } else {
            format!("-j {}", phrase.to_uppercase())
        };
    };
    let (not, value) = value.strip_prefix(" != ").map_or(("", value.trim_start()), |value| ("!", value));
    let value = match option {
        "-i" | "-o" => value.replace('*', "+"),
        "--sport" | "--dport" | "--ports" | "--length" => value.replace('-', ":"),
        "--ctstate" => value.to_uppercase(),
        "--src-type" | "--dst-type" if matches!(value, "2" | "0x4") => "LOCAL".to_owned(),
        "--tcp-flags" => value.rsplit('/').collect::<Vec<_>>().join(" "),
        _ => value.to_owned(),
    };
    [module, not, option, &value].into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

fn for_nft(phrase: &str, ipv4: bool) -> String {
    let (first, rest) = phrase.split_once(' ').unwrap_or((phrase, ""));
    match first {
        "saddr" | "daddr" if rest.starts_with("type") => format!("fib {phrase}"),
        "saddr" | "daddr" | "ttl" if ipv4 => format!("ip {phrase}"),
        "saddr" | "daddr" => format!("ip6 {phrase}"),
        "ttl" => format!("ip6 hoplimit {rest}"),
        "protocol" => format!("meta l4proto {rest}"),
        "family" => format!("meta nfproto {rest}"),
        "ethertype" => format!("ether type {rest}"),
        "sport" | "dport" => format!("th {phrase}"),
        "flags" => format!("tcp {phrase}"),
        "mark" | "length" | "pkttype" => format!("meta {phrase}"),
        "iif" | "oif"
            if !rest.ends_with(|c: char| c.is_ascii_digit()) || rest.contains(char::is_alphabetic) =>
        {
            format!("{first}name {rest}")
        }
        _ => phrase.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tool_gets_its_own_syntax() {
        for (phrase, iptables, nft) in [
            ("saddr != 192.0.2.0/24", "! -s 192.0.2.0/24", "ip saddr != 192.0.2.0/24"),
            ("dport 80-90", "--dport 80:90", "th dport 80-90"),
            ("oif eni*", "-o eni+", "oifname eni*"),
            ("ct state invalid", "-m conntrack --ctstate INVALID", "ct state invalid"),
            ("ttl set 1", "-j TTL --ttl-set 1", "ip ttl set 1"),
            ("dnat to 192.0.2.9:80", "-j DNAT --to-destination 192.0.2.9:80", "dnat to 192.0.2.9:80"),
            ("redirect to :15001", "-j REDIRECT --to-ports 15001", "redirect to :15001"),
            ("snat to 192.0.2.9:40000", "-j SNAT --to-source 192.0.2.9:40000", "snat to 192.0.2.9:40000"),
            ("masquerade to :1100", "-j MASQUERADE --to-ports 1100", "masquerade to :1100"),
            ("drop", "-j DROP", "drop"),
        ] {
            assert_eq!((for_iptables(phrase, true), for_nft(phrase, true)), (iptables.into(), nft.into()));
        }
    }
}
