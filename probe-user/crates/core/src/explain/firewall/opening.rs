//! The least that a firewall must let through, where a packet fell through to its default.

use std::net::IpAddr;

use ipnet::IpNet;
use probe_model::{
    event::Tracking,
    opening::{Opening, Range},
};
use probe_netfilter::chains::{BaseChain, Family, Hook, Subject};

use crate::{
    explain::{Diagnoser, remedy::NewRule},
    facts::Pending,
};

pub fn accepting_rules(opening: Opening, family: &str) -> Vec<NewRule> {
    let accept = |iptables: String, nft: String| NewRule {
        iptables: format!("{iptables} -j ACCEPT"),
        nft: format!("{nft} accept"),
    };
    let state = || ("-m conntrack --ctstate RELATED,ESTABLISHED", "ct state established,related");
    let to_port = |side: char, range: String, protocol: &str, port| {
        let (iptables, nft) = match port {
            0 => ("-p 4".to_owned(), "meta l4proto 4".to_owned()),
            _ => (format!("-p {protocol} --dport {port}"), format!("{protocol} dport {port}")),
        };
        vec![accept(format!("-{side} {range} {iptables}"), format!("{family} {side}addr {range} {nft}"))]
    };
    match opening {
        Opening::Replies => vec![accept(state().0.to_owned(), state().1.to_owned())],
        Opening::Forwarding(pods) => {
            let pods = pods.for_now();
            vec![
                accept(format!("-s {pods}"), format!("{family} saddr {pods}")),
                accept(format!("-d {pods} {}", state().0), format!("{family} daddr {pods} {}", state().1)),
            ]
        }
        Opening::ToPods { pods, protocol, port } => {
            let pods = pods.for_now();
            let replies =
                accept(format!("-s {pods} {}", state().0), format!("{family} saddr {pods} {}", state().1));
            to_port('d', pods, protocol, port).into_iter().chain([replies]).collect()
        }
        Opening::Inbound { from, protocol, port } => to_port('s', from.for_now(), protocol, port),
        Opening::Outbound { to, protocol, port } => to_port('d', to.to_string(), protocol, port),
    }
}

impl Diagnoser<'_> {
    /// `None` where no rule can be sure to open it and nothing more.
    pub(super) fn opening(&self, base: &BaseChain, subject: &Subject) -> Result<Option<Opening>, Pending> {
        let is_tracked = matches!(subject.tracking, Tracking::Entry(_));
        if base.precedes_conntrack()
            || base.nat
            || base.family == Family::Netdev
            || (subject.reply && !is_tracked)
        {
            return Ok(None);
        }
        if subject.reply {
            return Ok(Some(Opening::Replies));
        }
        let tuple = subject.tuple_at(base);
        let (protocol, port) = (subject.protocol.name(), tuple.destination.port());
        let node = self.network(self.node())?;
        // Other nodes come and go, and most share this one's subnet.
        let subnet_of = |address: IpAddr| {
            let subnets = node.into_iter().flat_map(|node| node.uplinks()).flat_map(|link| &link.addresses);
            subnets.map(IpNet::trunc).find(|subnet| subnet.contains(&address)).unwrap_or(address.into())
        };
        let is_pods = !self.history.place().is_node() && tuple.source.ip() == self.client_address();
        let is_tunnels = node
            .is_some_and(|node| port == 0 || node.links.iter().any(|link| link.tunnel_port == Some(port)));
        let from = if is_pods {
            self.pod_range()?.map_or(Range::Only(tuple.source.ip()), Range::Known)
        } else if is_tunnels {
            Range::Known(subnet_of(tuple.source.ip()))
        } else if self.history.has_far_client() {
            // It may be another node's pod.
            Range::Only(tuple.source.ip())
        } else {
            Range::Known(tuple.source.ip().into())
        };
        Ok(Some(match base.hook {
            _ if subject.destination_is_local && base.hook != Hook::Output => {
                Opening::Inbound { from, protocol, port }
            }
            _ if is_pods => Opening::Forwarding(from),
            _ if self.history.has_far_client() && !is_tunnels => Opening::ToPods {
                pods: self.pod_range()?.map_or(Range::Only(tuple.destination.ip()), Range::Known),
                protocol,
                port,
            },
            _ if is_tunnels => Opening::Outbound { to: subnet_of(tuple.destination.ip()), protocol, port },
            _ => Opening::Outbound { to: tuple.destination.ip().into(), protocol, port },
        }))
    }
}
