//! Writes a netfilter rule in whichever backend the variant uses.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;

use super::{Lab, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

#[derive(Clone, Debug)]
pub struct Rule {
    table: &'static str,
    hook: &'static str,
    /// The same words for iptables and for nft.
    words: Vec<(String, String)>,
}

impl Rule {
    pub fn new(table: &'static str, hook: &'static str) -> Self {
        Self { table, hook, words: Vec::new() }
    }

    pub fn with(mut self, iptables: impl Into<String>, nft: impl Into<String>) -> Self {
        self.words.push((iptables.into(), nft.into()));
        self
    }

    fn end(self, side: char, end: SocketAddr) -> Self {
        let (protocol, port) = (if end.port() == 53 { "udp" } else { "tcp" }, end.port());
        let iptables = format!("-{side} {} -p {protocol} --{side}port {port}", end.ip());
        self.with(
            iptables,
            format!("{} {side}addr {} {protocol} {side}port {port}", family(end.ip()), end.ip()),
        )
    }

    pub fn to(self, end: SocketAddr) -> Self {
        self.end('d', end)
    }

    pub fn sent_by(self, end: SocketAddr) -> Self {
        self.end('s', end)
    }

    pub fn drop(self) -> Self {
        self.with("-j DROP", "drop")
    }

    pub fn reject(self) -> Self {
        self.with("-j REJECT", "reject")
    }

    pub fn dnat(self, to: SocketAddr) -> Self {
        self.with(format!("-j DNAT --to-destination {to}"), format!("dnat {} to {to}", family(to.ip())))
    }

    pub fn comment(self, text: &str) -> Self {
        self.with(format!("-m comment --comment '{text}'"), format!("comment '\"{text}\"'"))
    }
}

pub fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "ip" } else { "ip6" }
}

impl Lab {
    pub(super) fn iptables(&self) -> Option<String> {
        let suffix = match self.variant.backend {
            Backend::Nftables => return None,
            Backend::IptablesNft => "nft",
            Backend::IptablesLegacy => "legacy",
        };
        Some(format!("{}tables-{suffix}", family(self.at.node)))
    }

    /// The table and the base chain that a rule lands in.
    pub fn chain_of(&self, table: &str, hook: &str) -> (String, String) {
        if self.iptables().is_some() {
            (table.to_owned(), hook.to_uppercase())
        } else {
            ("lab".to_owned(), format!("{table}-{hook}"))
        }
    }

    fn nft_chain(table: &str, hook: &str, policy: &str) -> String {
        let (kind, priority) = match (table, hook) {
            ("nat", "postrouting") => ("nat", 100),
            ("nat", _) => ("nat", -100),
            ("raw", _) => ("filter", -300),
            ("mangle", _) => ("filter", -150),
            _ => ("filter", 0),
        };
        format!(
            "nft 'add table inet lab; add chain inet lab {table}-{hook} {{ type {kind} hook {hook} priority {priority}; {policy} }}'"
        )
    }

    /// Puts `rule` first in its chain.
    pub fn rule(&self, namespace: &str, Rule { table, hook, words }: &Rule) -> Result<()> {
        let (iptables, nft): (Vec<&str>, Vec<&str>) =
            words.iter().map(|(a, b)| (a.as_str(), b.as_str())).unzip();
        let script = match self.iptables() {
            Some(tool) => format!("{tool} -t {table} -I {} {}", hook.to_uppercase(), iptables.join(" ")),
            None => format!(
                "{}; nft insert rule inet lab {table}-{hook} {}",
                Self::nft_chain(table, hook, ""),
                nft.join(" ")
            ),
        };
        self.sh(namespace, &format!("set -f; {script}")).map(drop)
    }

    pub fn flush(&self, namespace: &str, table: &str, hook: &str) -> Result<()> {
        let script = match self.iptables() {
            Some(tool) => format!("{tool} -t {table} -F {}", hook.to_uppercase()),
            None => format!("{}; nft flush chain inet lab {table}-{hook}", Self::nft_chain(table, hook, "")),
        };
        self.sh(namespace, &script).map(drop)
    }

    pub fn drop_by_default(&self, hook: &str) -> Result<()> {
        let script = self.iptables().map_or_else(
            || Self::nft_chain("filter", hook, "policy drop;"),
            |tool| format!("{tool} -P {} DROP", hook.to_uppercase()),
        );
        self.node(&script).map(drop)
    }

    /// The node's hook by which the client's requests come in.
    pub fn entrance(&self) -> &'static str {
        if self.is_host() { "output" } else { "prerouting" }
    }

    /// The node's filter hook that the client's requests pass.
    pub fn passage(&self) -> &'static str {
        if self.is_host() { "output" } else { "forward" }
    }

    /// Replaces the node's DNAT rules, as kube-proxy would.
    pub fn services(&self, api: Option<SocketAddr>, dns: Option<SocketAddr>) -> Result<()> {
        for hook in ["prerouting", "output"] {
            self.flush("node", "nat", hook)?;
            for (target, endpoint) in [(Target::Api, api), (Target::Dns, dns)] {
                if let Some(endpoint) = endpoint {
                    self.rule("node", &Rule::new("nat", hook).to(self.address(target)).dnat(endpoint))?;
                }
            }
        }
        Ok(())
    }

    pub fn api_endpoint(&self, endpoint: SocketAddr) -> Result<()> {
        self.services(Some(endpoint), Some(self.at.resolver()))
    }

    pub fn dns_endpoint(&self, endpoint: SocketAddr) -> Result<()> {
        self.services(Some(self.at.api_server()), Some(endpoint))
    }

    /// Chains with kube-proxy's names and comments, which send the DNS Service to `resolver`.
    pub fn kube_proxy_likeness(&self, tool: &str, resolver: SocketAddr) -> Result<()> {
        self.node(&format!(
        "nat() {{ {tool} -t nat \"$@\"; }}; nat -N KUBE-SERVICES; nat -N KUBE-SEP-DNS
        nat -A KUBE-SERVICES -d $DNS -p udp --dport 53 -j KUBE-SEP-DNS -m comment --comment 'kube-system/kube-dns:dns cluster IP'
        nat -A KUBE-SEP-DNS -p udp -j DNAT --to {resolver}
        nat -I PREROUTING -j KUBE-SERVICES; nat -I OUTPUT -j KUBE-SERVICES"
    ))
    .map(drop)
    }

    pub fn masquerade(&self) -> Result<()> {
        let nft = format!("{} saddr $POD_RANGE/$POD_BITS oifname ens5 masquerade", family(self.at.node));
        self.rule(
            "node",
            &Rule::new("nat", "postrouting").with("-s $POD_RANGE/$POD_BITS -o ens5 -j MASQUERADE", nft),
        )
    }
}
