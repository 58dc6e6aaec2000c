//! What a packet meets on one stretch: the address check, the groups and the ACL, and the same in reverse at its end.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Stop, Stretch, Walker};
use crate::{
    calls::Call,
    groups::Peer,
    hops::{AclVerdict, CheckVerdict, Decided, Direction, GroupVerdict, Leg, Unread},
    interfaces::Interface,
    packet::Packet,
};

impl<'a> Stretch<'a> {
    /// The end that is not the one which `direction` is seen from.
    fn other_end(&self, direction: Direction) -> Stop<'a> {
        if direction == Direction::Ingress { self.from } else { self.to }
    }
}

impl<'a> Walker<'a> {
    /// Groups keep state, so they judge only a new flow.
    pub(super) fn pass(&mut self, stretch: &Stretch<'a>, leg: Leg, is_new_flow: bool) {
        let Stretch { from, to, packet, .. } = *stretch;
        let crosses = |subnet: &&str| from.subnet() != Some(subnet) || to.subnet() != Some(subnet);
        if let Stop::Interface(interface) = from {
            self.check(interface, Direction::Egress, stretch, leg);
            if is_new_flow {
                self.groups(interface, Direction::Egress, stretch, leg);
            }
        }
        if let Some(subnet) = from.subnet().filter(crosses) {
            self.acl(subnet, Direction::Egress, stretch, leg);
        }
        stretch.route.iter().for_each(|route| self.note(leg, packet, route.clone()));
        if let Some(subnet) = to.subnet().filter(crosses) {
            self.acl(subnet, Direction::Ingress, stretch, leg);
        }
        if let Stop::Interface(interface) = to {
            self.check(interface, Direction::Ingress, stretch, leg);
            if is_new_flow {
                self.groups(interface, Direction::Ingress, stretch, leg);
            }
            if interface.is_detached() && leg == Leg::Request {
                self.note(leg, packet, Decided::Detached(interface.network_interface_id.clone()));
            }
        }
        stretch.translation.iter().for_each(|translation| self.note(leg, packet, translation.clone()));
    }

    /// For a request that meets nothing else.
    pub(super) fn check_source(&mut self, sender: &'a Interface, packet: Packet) {
        let verdict = self.check_verdict(sender, packet.source, false);
        let interface = sender.network_interface_id.clone();
        self.note(Leg::Request, packet, Decided::Check { interface, direction: Direction::Egress, verdict });
    }

    /// An interface is judged once for an address, whichever way the packet goes.
    fn check(&mut self, interface: &'a Interface, direction: Direction, stretch: &Stretch<'a>, leg: Leg) {
        if leg == Leg::Request {
            let is_routed = stretch.is_direct || direction == Direction::Ingress;
            let verdict = self.check_verdict(interface, direction.own(stretch.packet), is_routed);
            let interface = interface.network_interface_id.clone();
            self.note(leg, stretch.packet, Decided::Check { interface, direction, verdict });
        }
    }

    fn check_verdict(&mut self, interface: &'a Interface, address: IpAddr, is_routed: bool) -> CheckVerdict {
        if interface.has(address) {
            CheckVerdict::Own
        } else if !interface.checks_addresses() {
            CheckVerdict::Off
        } else {
            CheckVerdict::Discards {
                holder: self.interfaces.with(address).map(|holder| holder.network_interface_id.clone()),
                is_routed: is_routed || self.range_routed_to(interface, address).is_some(),
            }
        }
    }

    fn groups(&mut self, interface: &'a Interface, direction: Direction, stretch: &Stretch<'a>, leg: Leg) {
        // A network load balancer may have no group, and then nothing is filtered.
        let Some(narrowest) = self.interfaces.narrowest_group(interface) else { return };
        let Some(all) = self.read(Call::Groups, |output| output.security_groups.as_ref()) else { return };
        let (mut rules, mut doubts) = (Vec::new(), Vec::new());
        for id in interface.groups() {
            match all.iter().find(|group| group.group_id == id) {
                Some(group) => {
                    rules.extend(group.peers_for(stretch.packet, direction).map(|peer| (peer, id)))
                }
                None => doubts.push(Unread::Group(id.to_owned())),
            }
        }
        rules.sort();
        let (other, address) = (stretch.other_end(direction), direction.peer(stretch.packet));
        let allowing = rules.iter().find(|(peer, _)| {
            let is_foreign = |id: &str| all.iter().all(|group| group.group_id != id);
            self.admits(peer, other, address, is_foreign).unwrap_or_else(|doubt| {
                doubts.push(doubt);
                false
            })
        });
        let verdict = match allowing {
            Some((peer, group)) => GroupVerdict::Allows { group: (*group).to_owned(), peer: peer.clone() },
            None if !doubts.is_empty() => return doubts.into_iter().for_each(|doubt| self.miss(doubt)),
            None => {
                let mut others = Vec::from_iter(rules.into_iter().map(|(peer, _)| peer));
                others.dedup();
                GroupVerdict::Lacks {
                    others,
                    group: narrowest.to_owned(),
                    peer: self.peer_for(other, address),
                }
            }
        };
        let (interface, groups) =
            (interface.network_interface_id.clone(), interface.groups().map(str::to_owned).collect());
        self.note(leg, stretch.packet, Decided::Groups { interface, direction, groups, verdict });
    }

    /// A group stands for the private addresses of its interfaces, and for nothing that these only forward.
    fn admits(
        &mut self,
        peer: &Peer,
        other: Stop,
        address: IpAddr,
        is_foreign: impl Fn(&str) -> bool,
    ) -> Result<bool, Unread> {
        match (peer, other) {
            (Peer::Range(range), _) => Ok(range.contains(&address)),
            (Peer::PrefixList(list), _) => Ok(self.in_prefix_list(list, address)?.is_some()),
            (Peer::Group(id), Stop::Interface(other)) => {
                Ok(other.has(address) && other.groups().any(|own| own == id))
            }
            (Peer::Group(id), Stop::Hidden(_)) => Err(Unread::Members(id.clone())),
            (Peer::Group(id), Stop::Elsewhere)
                if is_foreign(id) || self.interfaces.with(address).is_some() =>
            {
                Err(Unread::Members(id.clone()))
            }
            (Peer::Group(_), _) => Ok(false),
        }
    }

    fn peer_for(&mut self, other: Stop<'a>, address: IpAddr) -> Peer {
        let group = match other {
            Stop::Interface(other) if other.has(address) => self.interfaces.narrowest_group(other),
            _ => None,
        };
        group.map_or_else(
            || Peer::Range(self.range_for(other, address)),
            |group| Peer::Group(group.to_owned()),
        )
    }

    /// The address itself, unless it may be a pod's, which a lasting rule must not hold.
    fn range_for(&mut self, other: Stop<'a>, address: IpAddr) -> IpNet {
        let subnet = self.subnet_with(address).and_then(|subnet| subnet.range_with(address));
        let wider = match other {
            Stop::Interface(other) if other.is_named_by(address) => None,
            Stop::Interface(other) if subnet.is_none() => {
                self.range_routed_to(other, address).filter(|range| range.prefix_len() > 0)
            }
            Stop::Interface(_) | Stop::Hidden(_) => subnet,
            _ => None,
        };
        wider.unwrap_or(address.into())
    }

    fn acl(&mut self, subnet: &str, direction: Direction, stretch: &Stretch<'a>, leg: Leg) {
        let Some(acl) = self
            .read(Call::Acls, |output| output.network_acls.as_ref()?.iter().find(|acl| acl.is_of(subnet)))
        else {
            return;
        };
        let mut shares = acl.decide(stretch.packet, direction);
        let denied = shares.iter().filter(|(_, entry)| !entry.as_ref().is_some_and(|entry| entry.allows));
        let (denied, all): (u32, u32) =
            (denied.map(|(ports, _)| ports).sum(), shares.iter().map(|(ports, _)| ports).sum());
        shares.sort_by_key(|(ports, _)| *ports);
        let verdict = match shares.pop().and_then(|(_, entry)| entry) {
            _ if denied > 0 && denied < all => {
                self.miss(Unread::Port(acl.network_acl_id.clone()));
                AclVerdict::DeniesSome(denied)
            }
            Some(entry) if entry.allows => AclVerdict::Allows(entry),
            Some(entry) => AclVerdict::Denies(entry),
            None => AclVerdict::FallsThrough {
                peer: self.range_for(stretch.other_end(direction), direction.peer(stretch.packet)),
                last_number: acl.last_number(direction),
            },
        };
        let (acl, subnet) = (acl.network_acl_id.clone(), subnet.to_owned());
        self.note(leg, stretch.packet, Decided::Acl { acl, subnet, direction, verdict });
    }
}
