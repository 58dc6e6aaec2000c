//! Names kernel addresses.
//!
//! Of the 150,000 symbols in kallsyms only the network's are kept. An address outside them causes one
//! more pass, which also finds modules that were loaded since.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader},
};

const PREFIXES: &[&str] = &[
    "arp_",
    "br_",
    "dev_",
    "dst_",
    "geneve_",
    "icmp",
    "inet",
    "ip",
    "kfree_skb",
    "ndisc_",
    "neigh",
    "net",
    "nf_",
    "nfqnl_",
    "nft_",
    "packet_",
    "sch_",
    "sk_",
    "skb_",
    "sock_",
    "tc_",
    "tcf_",
    "tcp",
    "tpacket_",
    "udp",
    "veth_",
    "vxlan_",
];
const MAX_STRANGERS: usize = 32;
/// The last symbol of a module is followed by a gap, not by another symbol.
const MAX_FUNCTION_SIZE: u64 = 64 << 10;

struct Function {
    start: u64,
    end: u64,
    name: Box<str>,
}

#[derive(Default)]
pub struct Symbols {
    functions: Vec<Function>,
    /// Drop locations that lay outside the network's functions.
    strangers: HashSet<u64>,
}

impl Symbols {
    /// Empty where the kernel hides its addresses.
    pub fn read() -> Self {
        let mut symbols = Self::default();
        symbols.reread();
        symbols
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub fn name(&self, address: u64) -> Option<&str> {
        // A return address can be the first byte after its function.
        let index = self.functions.partition_point(|function| function.start < address).checked_sub(1)?;
        let function = &self.functions[index];
        (address <= function.end).then_some(&*function.name)
    }

    /// Makes sure that `address` has a name, if it can have one.
    pub fn learn(&mut self, address: u64) {
        let is_new = !self.is_empty() && self.name(address).is_none() && self.strangers.len() < MAX_STRANGERS;
        if is_new && self.strangers.insert(address) {
            self.reread();
        }
    }

    fn reread(&mut self) {
        let parsed = File::open("/proc/kallsyms")
            .and_then(|file| parse(BufReader::with_capacity(64 << 10, file), &self.strangers));
        match parsed {
            Ok(functions) => self.functions = functions,
            Err(error) => tracing::debug!("cannot read /proc/kallsyms: {error}"),
        }
    }
}

fn parse(mut reader: impl BufRead, strangers: &HashSet<u64>) -> io::Result<Vec<Function>> {
    let (mut starts, mut functions) = (Vec::new(), Vec::new());
    let mut nearest: Vec<(u64, Option<Function>)> =
        strangers.iter().map(|address| (*address, None)).collect();
    let mut line = String::new();
    while reader.read_line(&mut line)? > 0 {
        if let Some((start, name)) = text_symbol(&line) {
            starts.push(start);
            let function = || Function { start, end: start, name: name.into() };
            let stem = name.trim_start_matches('_');
            if PREFIXES.iter().any(|prefix| stem.starts_with(prefix)) {
                functions.push(function());
            }
            for (address, best) in &mut nearest {
                if start < *address && best.as_ref().is_none_or(|best| best.start < start) {
                    *best = Some(function());
                }
            }
        }
        line.clear();
    }
    functions.extend(nearest.into_iter().filter_map(|(_, best)| best));
    starts.sort_unstable();
    functions.sort_unstable_by_key(|function| function.start);
    for function in &mut functions {
        let next = starts.get(starts.partition_point(|start| *start <= function.start));
        function.end =
            next.copied().unwrap_or(u64::MAX).min(function.start.saturating_add(MAX_FUNCTION_SIZE));
    }
    Ok(functions)
}

fn text_symbol(line: &str) -> Option<(u64, &str)> {
    let mut words = line.split_ascii_whitespace();
    let (address, kind, name) = (words.next()?, words.next()?, words.next()?);
    let address = u64::from_str_radix(address, 16).ok().filter(|address| *address != 0)?;
    // The compiler adds suffixes such as `.isra.0` and `.cold`.
    matches!(kind, "t" | "T" | "w" | "W").then_some((address, name.split('.').next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KALLSYMS: &str = "1000 T ip_forward\n1100 t ip_rcv_core.isra.0\n1200 T vfs_read\n1300 D ip_table\n\
                            9100 t other\t[veth]\n9000 t veth_xmit\t[veth]\n";

    fn symbols(text: &str, strangers: &[u64]) -> Symbols {
        let strangers = strangers.iter().copied().collect();
        Symbols { functions: parse(text.as_bytes(), &strangers).unwrap(), strangers }
    }

    #[test]
    fn network_functions_are_named_without_their_suffixes() {
        let symbols = symbols(KALLSYMS, &[]);
        assert_eq!(symbols.name(0x1100), Some("ip_forward"));
        assert_eq!(symbols.name(0x1150), Some("ip_rcv_core"));
        assert_eq!(symbols.name(0x9050), Some("veth_xmit"));
    }

    #[test]
    fn another_function_is_named_only_once_it_is_asked_for() {
        assert_eq!(symbols(KALLSYMS, &[]).name(0x1250), None);
        assert_eq!(symbols(KALLSYMS, &[0x1250]).name(0x1250), Some("vfs_read"));
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert!(symbols("0000000000000000 T ip_forward\n", &[]).is_empty());
    }
}
