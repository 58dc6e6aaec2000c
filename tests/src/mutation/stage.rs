//! A healthy node that a seed picks, and what a mutation must know of it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use fastrand::Rng;

use super::sockets::Server;
use crate::{
    lab::{
        Lab, Target, Variant, Wiring,
        addresses::Addresses,
        rules::{Backend, Rule, family},
    },
    seal::Sealed,
};

/// The comment of rules that look guilty, and that no request meets.
pub const DECOY: &str = "decoy";

pub struct Stage {
    random: Rng,
    pub variant: Variant,
    pub at: Addresses,
    pub target: Target,
    /// What the client dials.
    pub asked: SocketAddr,
    pub server: SocketAddr,
    /// The server is a pod of this node.
    pub is_local: bool,
    /// No neighbour is known yet.
    pub is_cold: bool,
    has_strict_rp_filter: bool,
    /// For the comment of a rule.
    pub tag: String,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Variant { wiring, ipv6, backend } = self.variant;
        let place = if self.is_local { "local" } else { "far" };
        let name =
            format!("{wiring:?}_ipv{}_{backend:?}_{place}_{}", if ipv6 { 6 } else { 4 }, self.target.id());
        f.write_str(&name.to_lowercase())
    }
}

impl Stage {
    pub fn draw(mut random: Rng) -> Self {
        let wirings =
            [Wiring::Routed, Wiring::Routed, Wiring::Bridged, Wiring::Bridged, Wiring::Nested, Wiring::Host];
        let backends = [Backend::Nftables, Backend::IptablesNft, Backend::IptablesLegacy];
        let variant = Variant {
            wiring: wirings[random.usize(..6)],
            ipv6: random.bool(),
            backend: backends[random.usize(..3)],
        };
        let at = Addresses::new(variant.ipv6);
        let (pod, spare) = (at.pod(9), at.spare_server().ip());
        let ways = [
            (Target::Api, (at.api, 443), (at.api_server().ip(), 6443)),
            (Target::Imds, (at.imds, 80), (at.imds, 80)),
            (Target::Dns, (at.dns, 53), (at.resolver().ip(), 53)),
            (Target::Dns, (at.dns, 53), (pod, 53)),
            (Target::Db, (spare, 5432), (spare, 5432)),
            (Target::Db, (pod, 5432), (pod, 5432)),
            (Target::Db, (at.service(40), 5432), (pod, 15432)),
        ];
        let (target, asked, server) = ways[random.usize(..ways.len())];
        Self {
            variant,
            at,
            target,
            asked: asked.into(),
            server: server.into(),
            is_local: server.0 == pod,
            is_cold: random.bool(),
            has_strict_rp_filter: random.u8(..3) == 0,
            tag: format!("change-{}", random.u16(1000..)),
            random,
        }
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    pub fn build(&self, sealed: Sealed) -> Result<(Lab, Option<Server>)> {
        let mut lab = Lab::healthy(sealed, self.variant)?;
        let mut server = None;
        if self.is_local {
            let add_pod = if self.is_bridged() { Lab::bridged_pod } else { Lab::routed_pod };
            add_pod(&lab, "server", self.server.ip())?;
            server = Some(Server::start(self.server)?);
        }
        match self.target {
            Target::Dns => lab.dns_endpoint(self.server)?,
            Target::Db => {
                lab.database = self.asked;
                lab.probe_flags.push(format!("--target=db={}", self.asked));
                if !self.is_local {
                    lab.servers.database("vpc", self.server)?;
                } else if self.is_service() {
                    lab.rule("node", &Rule::new("nat", lab.entrance()).to(self.asked).dnat(self.server))?;
                }
            }
            _ => {}
        }
        let (decoy, nobody) = (SocketAddr::new(self.decoy_address(), 9), self.decoy_address());
        let snat = format!("snat {} to {nobody}", family(nobody));
        for rule in [
            Rule::new("raw", lab.entrance()).to(decoy).with("-j NOTRACK", "notrack"),
            Rule::new("nat", lab.entrance()).to(decoy).dnat(decoy),
            Rule::new("filter", lab.passage()).to(decoy).drop(),
            Rule::new("nat", "postrouting").to(decoy).with(format!("-j SNAT --to {nobody}"), snat),
        ] {
            lab.rule("node", &rule.comment(DECOY))?;
        }
        lab.node(&format!(
            "ip route add prohibit {nobody}; $IP rule add pref 99 to {nobody} blackhole
            ip neigh add {nobody} lladdr 02:00:00:00:de:c0 dev ens5 nud permanent
            nft 'add table inet {DECOY} {{ flags dormant; chain asleep {{ type filter hook postrouting priority -500; policy drop; }}; }}'
            sysctl -qw net.ipv4.conf.all.rp_filter={}",
            u8::from(self.has_strict_rp_filter)
        ))?;
        Ok((lab, server))
    }

    /// Makes the next request the first that the node sees.
    pub fn forget(&self, lab: &Lab, neighbours: bool) -> Result<()> {
        let flush = if neighbours { "ip neigh flush all" } else { "" };
        let mut namespaces = ["node", self.client()].into_iter().chain(self.is_local.then_some("server"));
        namespaces.try_for_each(|namespace| {
            lab.sh(namespace, &format!("conntrack -F 2>/dev/null; {flush}")).map(drop)
        })
    }

    pub fn decoy_address(&self) -> IpAddr {
        self.at.vpc(98)
    }

    /// In the node's subnet.
    pub fn nobody(&self) -> IpAddr {
        self.at.vpc(99)
    }

    pub fn is_udp(&self) -> bool {
        self.target == Target::Dns
    }

    pub fn protocol(&self) -> &'static str {
        if self.is_udp() { "udp" } else { "tcp" }
    }

    pub fn is_service(&self) -> bool {
        self.asked != self.server
    }

    pub fn is_bridged(&self) -> bool {
        self.variant.wiring == Wiring::Bridged
    }

    pub fn has_pod(&self) -> bool {
        self.variant.wiring != Wiring::Host
    }

    /// The request or its reply passes the node's routes, and not only its bridge.
    pub fn is_routed(&self) -> bool {
        !(self.is_bridged() && self.is_local)
    }

    /// The namespace of the client's socket.
    pub fn client(&self) -> &'static str {
        match self.variant.wiring {
            Wiring::Host => "node",
            Wiring::Nested => "pod-inner",
            _ => "pod",
        }
    }

    /// The node's end of the veth of the pod with this name.
    pub fn link(&self, pod: &str) -> String {
        format!("{}-{pod}", if self.is_bridged() { "veth" } else { "eni" })
    }

    /// The device by which the node routes to that pod.
    pub fn device(&self, pod: &str) -> String {
        if self.is_bridged() { "cni0".to_owned() } else { self.link(pod) }
    }

    /// The node's next hop towards a far server.
    pub fn next_hop(&self) -> IpAddr {
        if self.target == Target::Imds { self.at.vpc(1) } else { self.server.ip() }
    }

    /// The client's pod or the server's, where there is one.
    pub fn some_pod(&mut self) -> Option<&'static str> {
        let pods: Vec<_> =
            self.has_pod().then_some("pod").into_iter().chain(self.is_local.then_some("server")).collect();
        (!pods.is_empty()).then(|| self.pick(&pods))
    }

    /// A namespace and one of its devices on the way.
    pub fn some_device(&mut self) -> (&'static str, String) {
        let mut devices = Vec::from_iter((!self.is_local).then(|| ("node", "ens5".to_owned())));
        devices.extend(
            self.some_pod().into_iter().flat_map(|pod| [(pod, "eth0".to_owned()), ("node", self.link(pod))]),
        );
        self.pick(&devices)
    }

    /// The address of that pod.
    pub fn address(&self, pod: &str) -> IpAddr {
        self.at.pod(if pod == "server" { 9 } else { 7 })
    }
}
