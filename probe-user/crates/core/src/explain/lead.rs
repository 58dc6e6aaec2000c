//! What `--aws` needs of a failure: the instance, and the very packet that left it.

use probe_model::{
    diagnosis::Diagnosis,
    ec2::Lead,
    event::{Protocol, Tuple},
    trail::{Decided, Leg},
    words::Fault,
};
use probe_vpc::{Departure, Packet};

use super::Diagnoser;

impl Diagnoser<'_> {
    pub(super) fn lead(&self, diagnosis: &Diagnosis) -> Option<Lead> {
        let departure = match diagnosis.fault {
            Fault::ImdsHopLimit(_) => None,
            // A join may find any of these lost between two nodes. Nothing in a VPC filters IMDS.
            Fault::NoReply(_) | Fault::EndpointDead(_) | Fault::SnatMissing(_)
                if !self.history.target.is_metadata() && !self.history.target.is_agent() =>
            {
                self.as_it_left()
            }
            _ => return None,
        };
        Some(Lead {
            instance: self.settings.instance.clone(),
            endpoint: self.history.endpoint(),
            departure,
            lost: None,
        })
    }

    /// `None` if it was wrapped in a header that no hook showed.
    fn as_it_left(&self) -> Option<Departure> {
        let seen = self.history.departure.as_ref();
        if let Some(outer) = seen.and_then(|seen| seen.outer) {
            let protocol = match outer.destination.port() {
                0 if self.history.tuple.source.is_ipv4() => probe_vpc::Protocol::IPV4_IN_IP,
                0 => probe_vpc::Protocol::IPV6_IN_IP,
                _ => probe_vpc::Protocol::UDP,
            };
            return Some(Departure {
                packet: packet(protocol, outer),
                mac: None,
                next_hop: None,
                is_tunnel: true,
            });
        }
        let left = self.last(|decision| match &decision.what {
            Decided::Left(left) if decision.leg == Leg::Request => Some(left),
            _ => None,
        });
        let is_wrapped = seen.is_some_and(|seen| seen.tunnel)
            || left.is_some_and(|left| left.link.is_tunnel())
            || self.trail.decisions.iter().any(|decision| matches!(decision.what, Decided::Ipsec(_)));
        let tuple = seen
            .map(|seen| seen.sighting.packet.tuple)
            .or(left.map(|left| left.tuple))
            .filter(|_| !is_wrapped)?;
        let protocol = match self.history.protocol {
            Protocol::Tcp => probe_vpc::Protocol::TCP,
            Protocol::Udp => probe_vpc::Protocol::UDP,
        };
        Some(Departure {
            packet: packet(protocol, tuple),
            mac: left.and_then(|left| left.link.mac).map(|mac| mac.to_string()),
            next_hop: left.and_then(|left| left.next_hop),
            is_tunnel: false,
        })
    }
}

fn packet(protocol: probe_vpc::Protocol, Tuple { source, destination }: Tuple) -> Packet {
    let known = |port| (port != 0).then_some(port);
    Packet {
        protocol,
        source: source.ip(),
        destination: destination.ip(),
        source_port: known(source.port()),
        destination_port: known(destination.port()),
    }
}
