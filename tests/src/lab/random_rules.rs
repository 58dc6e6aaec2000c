//! A random filter for the forward hook, in the variant's backend. Each rule has a counter, and its name as a comment.

use std::{collections::BTreeMap, net::IpAddr, ops::Range};

use anyhow::{Context, Result};
use fastrand::Rng;
use ipnet::IpNet;

use super::{Lab, rules::family};

pub const PORTS: [u16; 4] = [53, 80, 443, 6443];
pub const SOURCE_PORTS: Range<u16> = 20_000..20_300;
/// The first rule, which counts every packet.
pub const SEEN: &str = "r_seen";
const CHAINS: [&str; 5] = ["FORWARD", "one", "two", "three", "four"];

/// The same for iptables and for nft.
type Words = (String, String);

pub struct RandomRules {
    /// Replaces the node's filter.
    pub script: String,
    /// The rules that accept, drop or reject.
    pub deciding: Vec<String>,
    /// Some rules match by chance, so a walk may have several endings.
    pub has_chance: bool,
}

impl RandomRules {
    pub fn new(lab: &Lab, random: &mut Rng, addresses: &[IpAddr], has_chance: bool) -> Self {
        let (mut rules, mut deciding) =
            (vec![(CHAINS[0], SEEN.to_owned(), vec![], Words::default())], Vec::new());
        for (depth, chain) in CHAINS.into_iter().enumerate() {
            for position in 0..random.usize(3..8) {
                let mut kinds = Vec::from_iter(0..9 + u8::from(has_chance));
                random.shuffle(&mut kinds);
                kinds.truncate(random.usize(1..4));
                let tests = kinds.into_iter().map(|kind| test(kind, random, addresses)).collect();
                let (name, (action, decides)) =
                    (format!("r_{chain}_{position}"), action(random, &CHAINS[depth + 1..]));
                deciding.extend(decides.then(|| name.clone()));
                rules.push((chain, name, tests, action));
            }
        }
        let (policy, tool) = (if random.bool() { "accept" } else { "drop" }, lab.iptables());
        let line = |(chain, name, tests, action): (_, _, Vec<Words>, Words)| {
            let (iptables, nft): (Vec<_>, Vec<_>) = tests.into_iter().unzip();
            match tool {
                Some(_) => {
                    format!("-A {chain} {} -m comment --comment {name} {}\n", iptables.join(" "), action.0)
                }
                None => format!(
                    "add rule inet lab {chain} {} counter {} comment {name}\n",
                    nft.join(" "),
                    action.1
                ),
            }
        };
        let rules: String = rules.into_iter().map(line).collect();
        let declare = |form: fn(&str) -> String| CHAINS[1..].iter().copied().map(form).collect::<String>();
        let script = match &tool {
            Some(tool) => {
                let (chains, policy) = (declare(|chain| format!(":{chain} -\n")), policy.to_uppercase());
                format!("{tool}-restore <<'END'\n*filter\n:FORWARD {policy}\n{chains}{rules}COMMIT\nEND")
            }
            None => format!(
                "nft -f - <<'END'\nflush ruleset\nadd table inet lab
                 add chain inet lab FORWARD {{ type filter hook forward priority 0; policy {policy}; }}\n{}{rules}END",
                declare(|chain| format!("add chain inet lab {chain}\n"))
            ),
        };
        Self { script, deciding, has_chance }
    }

    /// By rule, as the backend's own tool shows them.
    pub fn counters(&self, lab: &Lab) -> Result<BTreeMap<String, u64>> {
        let listing = lab
            .node(&lab.iptables().map_or("nft list ruleset".to_owned(), |tool| format!("{tool}-save -c")))?;
        let counter = |line: &str| {
            let name = line.split([' ', '"']).find(|word| word.starts_with("r_"))?;
            let count = line.split_once("counter packets ").map_or(&line[1..], |(_, rest)| rest);
            Some((name.to_owned(), count.split([' ', ':']).next()?.parse().ok()?))
        };
        listing
            .lines()
            .filter(|line| line.contains("r_"))
            .map(counter)
            .collect::<Option<_>>()
            .context(listing.clone())
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// iptables takes each kind of test only once in a rule.
fn test(kind: u8, random: &mut Rng, addresses: &[IpAddr]) -> Words {
    let (not, unequal) = pick(random, &[("", ""), ("", ""), ("!", "!=")]);
    let (address, (mark, mask)) = (pick(random, addresses), mark(random));
    match kind {
        0 | 1 => {
            let bits = IpNet::from(address).prefix_len() - pick(random, &[0, 1, 3, 8]);
            let (side, range) = (["s", "d"][usize::from(kind)], IpNet::new_assert(address, bits).trunc());
            (format!("{not} -{side} {range}"), format!("{} {side}addr {unequal} {range}", family(address)))
        }
        2 => transport(random, not, unequal, address),
        3 | 4 => {
            let (side, (name, wild)) = (["i", "o"][usize::from(kind - 3)], pick(random, &INTERFACES));
            let (plus, star) = if wild { ("+", "*") } else { ("", "") };
            (format!("{not} -{side} {name}{plus}"), format!("{side}ifname {unequal} \"{name}{star}\""))
        }
        5 => (
            format!("-m mark {not} --mark {mark}/{mask}"),
            format!("meta mark & {mask} {} {mark}", equality(not)),
        ),
        6 => {
            let states = pick(random, &["new", "established,related", "invalid", "new,untracked"]);
            (
                format!("-m conntrack {not} --ctstate {states}"),
                format!(
                    "ct state & ({}) {} 0",
                    states.replace(',', "|"),
                    if not.is_empty() { "!=" } else { "==" }
                ),
            )
        }
        7 => {
            let kind = pick(random, &["local", "unicast"]);
            (format!("-m addrtype {not} --dst-type {kind}"), format!("fib daddr type {unequal} {kind}"))
        }
        8 => {
            let (low, high) = (random.u32(30..80), random.u32(80..130));
            (format!("-m length {not} --length {low}:{high}"), format!("meta length {unequal} {low}-{high}"))
        }
        _ => {
            ("-m statistic --mode random --probability 0.5".to_owned(), "numgen random mod 2 == 0".to_owned())
        }
    }
}

const INTERFACES: [(&str, bool); 5] =
    [("eni-pod", false), ("ens5", false), ("ens", false), ("eni", true), ("en", true)];

fn equality(not: &str) -> &'static str {
    if not.is_empty() { "==" } else { "!=" }
}

/// A value and a mask that holds it.
fn mark(random: &mut Rng) -> (u32, u32) {
    let mask = pick(random, &[0x1, 0x6, 0x4000, 0x4007]);
    (random.u32(..) & mask, mask)
}

fn transport(random: &mut Rng, not: &str, unequal: &str, address: IpAddr) -> Words {
    let (protocol, port) = (pick(random, &["tcp", "udp"]), pick(random, &PORTS));
    let (low, high) = (random.u16(SOURCE_PORTS), SOURCE_PORTS.end);
    let (iptables, nft) = match random.u8(..6) {
        0 => return (format!("{not} -p {protocol}"), format!("meta l4proto {unequal} {protocol}")),
        1 => {
            let flag = pick(random, &["syn", "ack"]);
            let nft = format!("tcp flags & (syn|ack) {} {flag}", equality(not));
            return (format!("-p tcp {not} --tcp-flags syn,ack {flag}"), nft);
        }
        2 => (format!("{not} --dport {port}"), format!("{protocol} dport {unequal} {port}")),
        3 => (format!("{not} --sport {low}:{high}"), format!("{protocol} sport {unequal} {low}-{high}")),
        4 => (
            format!("-m multiport {not} --dports {port},81:443"),
            format!("{protocol} dport {unequal} {{ {port}, 81-442 }}"),
        ),
        _ => (
            format!("-m multiport {not} --ports {port}"),
            format!(
                "{} daddr . {protocol} dport {unequal} {{ {address} . {port}, {address} . 7 }}",
                family(address)
            ),
        ),
    };
    (format!("-p {protocol} {iptables}"), nft)
}

/// What a rule does, and whether that ends the walk. It may enter only `later` chains, so there is no loop.
fn action(random: &mut Rng, later: &[&str]) -> (Words, bool) {
    let (kind, (mark, mask)) = (random.u8(..if later.is_empty() { 6 } else { 11 }), mark(random));
    let plain = |verdict: &str| (format!("-j {}", verdict.to_uppercase()), verdict.to_owned());
    let words = match kind {
        0..=3 => plain(["accept", "drop", "reject", "return"][usize::from(kind)]),
        4 | 5 => (
            format!("-j MARK --set-xmark {mark}/{mask}"),
            format!("meta mark set meta mark & {} ^ {mark}", !mask),
        ),
        _ => {
            let (chain, port) = (pick(random, later), pick(random, &PORTS));
            match kind {
                6 => (format!("-g {chain}"), format!("goto {chain}")),
                7 => {
                    (format!("-j {chain}"), format!("th dport vmap {{ {port} : jump {chain}, 7 : return }}"))
                }
                _ => (format!("-j {chain}"), format!("jump {chain}")),
            }
        }
    };
    (words, kind < 3)
}
