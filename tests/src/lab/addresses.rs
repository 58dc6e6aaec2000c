//! The lab's addresses, all from the documentation ranges.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

#[derive(Clone, Copy)]
pub struct Addresses {
    ipv6: bool,
    pub node: IpAddr,
    pub imds: IpAddr,
    pub api: IpAddr,
    pub dns: IpAddr,
}

impl Addresses {
    pub fn new(ipv6: bool) -> Self {
        let any = Ipv6Addr::UNSPECIFIED.into();
        let at = Self { ipv6, node: any, imds: any, api: any, dns: any };
        Self { node: at.vpc(10), imds: at.service(254), api: at.service(1), dns: at.service(10), ..at }
    }

    fn pick(self, [a, b, c]: [u8; 3], subnet: u8, host: u8) -> IpAddr {
        if self.ipv6 {
            Ipv6Addr::new(0x2001, 0xdb8, subnet.into(), 0, 0, 0, 0, host.into()).into()
        } else {
            [a, b, c, host].into()
        }
    }

    /// Hosts 0 to 127 are in the node's subnet; then come three small ones.
    pub fn vpc(self, host: u8) -> IpAddr {
        self.pick([192, 0, 2], [128, 224, 240].iter().filter(|start| host >= **start).count() as u8, host)
    }

    pub fn pod(self, host: u8) -> IpAddr {
        self.pick([198, 51, 100], 0x64, host)
    }

    pub fn service(self, host: u8) -> IpAddr {
        self.pick([203, 0, 113], 0x96, host)
    }

    pub fn api_server(self) -> SocketAddr {
        SocketAddr::new(self.vpc(20), 6443)
    }

    /// The host exists, and nothing listens there.
    pub fn spare_server(self) -> SocketAddr {
        SocketAddr::new(self.vpc(21), 6443)
    }

    pub fn resolver(self) -> SocketAddr {
        SocketAddr::new(self.vpc(53), 53)
    }

    pub fn variables(self) -> Vec<(&'static str, String)> {
        let addresses = [
            ("NODE", self.node),
            ("IMDS", self.imds),
            ("API", self.api),
            ("DNS", self.dns),
            ("GATEWAY", self.vpc(1)),
            ("SERVER", self.api_server().ip()),
            ("SPARE", self.spare_server().ip()),
            ("RESOLVER", self.resolver().ip()),
            ("GATEWAY2", self.vpc(129)),
            ("NODE2", self.vpc(140)),
            ("SERVICE_RANGE", self.service(0)),
            ("POD_RANGE", self.pod(0)),
            ("POD_GATEWAY", self.pod(1)),
        ];
        let words = [
            ("IP", "ip -4", "ip -6"),
            ("IPTABLES", "iptables-nft", "ip6tables-nft"),
            ("FORWARDING", "net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"),
            ("ONE", "32", "128"),
            ("POD_BITS", "24", "64"),
            ("VPC_BITS", "25", "64"),
            ("VPC2_BITS", "26", "64"),
            ("SMALL_BITS", "28", "64"),
        ];
        let words = words.map(|(name, four, six)| (name, if self.ipv6 { six } else { four }.to_owned()));
        addresses.map(|(name, ip)| (name, ip.to_string())).into_iter().chain(words).collect()
    }
}
