//! Where the route tables send a request, and whether they bring its reply back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};

use super::{Stop, Stretch, Walker};
use crate::{
    calls::Call,
    hops::{Decided, End, RouteVerdict, Unread},
    interfaces::Interface,
    packet::{Departure, Packet},
    routes::{Chosen, NatGateway, RouteTable},
};

const NAT64: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);
const AMAZONS_IPV6: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0), 32);
const DNS_PORT: u16 = 53;

/// A subnet's table, and its route for one address.
struct Lookup<'a> {
    table: &'a RouteTable,
    subnet: &'a str,
    is_main: bool,
    route: Option<Chosen>,
}

impl Lookup<'_> {
    fn decided(&self, verdict: RouteVerdict) -> Option<Decided> {
        let (table, subnet) = (self.table.route_table_id.clone(), self.subnet.to_owned());
        Some(Decided::Route { table, subnet, is_main: self.is_main, route: self.route.clone(), verdict })
    }

    /// The route, or why it leads nowhere.
    fn usable(&self) -> Result<&Chosen, RouteVerdict> {
        let route = self.route.as_ref().ok_or(RouteVerdict::NoRoute)?;
        if route.is_blackhole { Err(RouteVerdict::Blackhole) } else { Ok(route) }
    }
}

impl<'a> Stretch<'a> {
    fn new(from: Stop<'a>, to: Stop<'a>, packet: Packet) -> Self {
        Self { from, to, packet, route: None, translation: None, is_direct: false }
    }

    pub(super) fn is_dead_end(&self) -> bool {
        matches!(&self.route, Some(Decided::Route { verdict, .. }) if *verdict != RouteVerdict::Forwards)
    }
}

impl<'a> Walker<'a> {
    /// Empty for one of Amazon's own services, which the instance's host serves.
    pub(super) fn way(&mut self, sender: &'a Interface, departure: &Departure) -> Vec<Stretch<'a>> {
        let (from, packet) = (Stop::Interface(sender), departure.packet);
        if self.is_amazons(packet) {
            self.walk.end = End::Amazon;
            return Vec::new();
        }
        // Within a subnet, a frame for another machine's pods goes to the MAC that it bears.
        let neighbour = departure.next_hop.and_then(|hop| self.interfaces.with(hop));
        if let Some(neighbour) = neighbour.filter(|neighbour| neighbour.subnet_id == sender.subnet_id) {
            return vec![Stretch {
                is_direct: true,
                ..Stretch::new(from, self.arrive(neighbour, packet), packet)
            }];
        }
        let (mut way, mut next) = (Vec::new(), Some((from, packet)));
        while let Some((from, packet)) = next {
            let mut stretch = self.stretch(from, packet, &way);
            next = self.translate(&mut stretch);
            way.push(stretch);
        }
        way
    }

    fn is_amazons(&mut self, Packet { destination, destination_port, .. }: Packet) -> bool {
        match destination {
            IpAddr::V6(address) => AMAZONS_IPV6.contains(&address),
            IpAddr::V4(address) if address.is_link_local() => true,
            // No range is smaller than 16 addresses, so this spares nearly all queries the call.
            IpAddr::V4(address) if destination_port == Some(DNS_PORT) && address.to_bits() % 16 == 2 => {
                self.interfaces.with(destination).is_none()
                    && self.read(Call::Vpc, |output| Some(output.vpcs.as_ref()?.first()?.resolver()))
                        == Some(address)
            }
            IpAddr::V4(_) => false,
        }
    }

    /// `None` if the table is unread, or a prefix list that might win.
    fn look_up(&mut self, subnet: &'a str, address: IpAddr) -> Option<Lookup<'a>> {
        let (table, is_main) =
            self.read(Call::RouteTables, |output| RouteTable::of(output.route_tables.as_ref()?, subnet))?;
        let mut unread = Vec::new();
        let route = table.choose(address, |list| {
            self.in_prefix_list(list, address).unwrap_or_else(|why| {
                unread.push(why);
                None
            })
        });
        let is_certain = unread.is_empty();
        unread.into_iter().for_each(|why| self.miss(why));
        is_certain.then_some(Lookup { table, subnet, is_main, route })
    }

    /// The range that a route in the subnet's table gives to the interface, if that holds `address`.
    pub(super) fn range_routed_to(&mut self, interface: &'a Interface, address: IpAddr) -> Option<IpNet> {
        let route = self.look_up(&interface.subnet_id, address)?.route?;
        (route.target == interface.network_interface_id).then_some(route.range)
    }

    fn stretch(&mut self, from: Stop<'a>, packet: Packet, so_far: &[Stretch<'a>]) -> Stretch<'a> {
        let inside = self.subnet_with(packet.destination).map(|subnet| subnet.subnet_id.as_str());
        let lookup = from.subnet().filter(|subnet| inside != Some(subnet));
        let lookup = lookup.and_then(|subnet| self.look_up(subnet, packet.destination));
        // The local route cannot be deleted, so a default route never takes an address of a subnet.
        let lookup = lookup.filter(|lookup| {
            inside.is_none() || lookup.route.as_ref().is_some_and(|route| route.range.prefix_len() > 0)
        });
        let Some(lookup) = lookup else {
            let to = if inside.is_some() {
                self.deliver(packet)
            } else {
                from.subnet().map_or(Stop::Elsewhere, Stop::Hidden)
            };
            return Stretch::new(from, to, packet);
        };
        let (to, verdict) = match lookup.usable().and_then(|route| self.follow(route, from, packet, so_far)) {
            Ok(to) => (to, RouteVerdict::Forwards),
            Err(verdict) => (Stop::Elsewhere, verdict),
        };
        Stretch { route: lookup.decided(verdict), ..Stretch::new(from, to, packet) }
    }

    fn follow(
        &mut self,
        route: &Chosen,
        from: Stop<'a>,
        packet: Packet,
        so_far: &[Stretch<'a>],
    ) -> Result<Stop<'a>, RouteVerdict> {
        let stop = match route.kind() {
            "local" => Some(self.deliver(packet)),
            "eni" => self.interfaces.named(&route.target).map(|interface| self.arrive(interface, packet)),
            "igw" | "eigw" => Some(
                public_source(from, packet).map(|_| Stop::Internet).ok_or(RouteVerdict::NoPublicAddress)?,
            ),
            "nat" => {
                let is_it = |gateway: &&NatGateway| gateway.nat_gateway_id == route.target;
                if so_far.iter().any(|stretch| matches!(stretch.to, Stop::Nat(passed) if is_it(&passed))) {
                    return Err(RouteVerdict::Loop);
                }
                let gateway =
                    self.read(Call::NatGateways, |output| output.nat_gateways.as_ref()?.iter().find(is_it));
                if gateway.is_some_and(NatGateway::is_gone) {
                    return Err(RouteVerdict::Blackhole);
                }
                gateway
                    .filter(|gateway| gateway.subnet_id.is_some() && gateway.addresses().is_some())
                    .map(Stop::Nat)
            }
            _ => None,
        };
        Ok(stop.unwrap_or_else(|| {
            self.miss(Unread::Beyond(route.target.clone()));
            Stop::Elsewhere
        }))
    }

    /// For a destination in the VPC's own range.
    fn deliver(&mut self, packet: Packet) -> Stop<'a> {
        if let Some(holder) = self.interfaces.with(packet.destination) {
            return self.arrive(holder, packet);
        }
        self.miss(Unread::Holder(packet.destination));
        self.subnet_with(packet.destination).map_or(Stop::Elsewhere, |subnet| Stop::Hidden(&subnet.subnet_id))
    }

    fn arrive(&mut self, interface: &'a Interface, packet: Packet) -> Stop<'a> {
        let id = &interface.network_interface_id;
        if interface.is_a_front() || !interface.has(packet.destination) {
            self.miss(Unread::Beyond(id.clone()));
        }
        self.walk.end = End::Interface(id.clone(), packet.source);
        Stop::Interface(interface)
    }

    /// Applies the gateway at the end of `stretch`, and gives what goes on from there into the VPC's router.
    fn translate(&mut self, stretch: &mut Stretch<'a>) -> Option<(Stop<'a>, Packet)> {
        let packet = stretch.packet;
        match (stretch.to, &stretch.route) {
            (Stop::Nat(gateway), _) => {
                let (source, _) = gateway.addresses()?;
                let destination = match packet.destination {
                    IpAddr::V6(address) if NAT64.contains(&address) => {
                        Ipv4Addr::from_bits(address.to_bits() as u32).into()
                    }
                    IpAddr::V6(_) => {
                        self.miss(Unread::Beyond(gateway.nat_gateway_id.clone()));
                        return None;
                    }
                    address => address,
                };
                stretch.translation =
                    Some(Decided::Translated { gateway: gateway.nat_gateway_id.clone(), source });
                Some((stretch.to, Packet { source, destination, source_port: None, ..packet }))
            }
            (Stop::Internet, Some(Decided::Route { route: Some(route), .. })) => {
                let source = public_source(stretch.from, packet)?;
                stretch.translation = (source != packet.source)
                    .then(|| Decided::Translated { gateway: route.target.clone(), source });
                self.walk.end = End::Internet(source);
                // A public address of this same VPC is reached from outside, and so its groups see a public source.
                let (_, destination) = self.interfaces.behind(packet.destination)?;
                Some((Stop::Internet, Packet { source, destination, ..packet }))
            }
            _ => None,
        }
    }

    /// The stretch of the reply to one of the request. Also says whether it ends where that began.
    pub(super) fn way_back(&mut self, there: &Stretch<'a>, packet: Packet) -> (Stretch<'a>, bool) {
        let back = Stretch { is_direct: there.is_direct, ..Stretch::new(there.to, there.from, packet) };
        let inside = self.subnet_with(packet.destination).map(|subnet| subnet.subnet_id.as_str());
        let is_forwarded =
            matches!(back.to, Stop::Interface(interface) if !interface.has(packet.destination));
        if let Some(holder) = self.interfaces.with(packet.destination).filter(|_| is_forwarded) {
            self.miss(Unread::Beyond(holder.network_interface_id.clone()));
            return (Stretch { to: Stop::Elsewhere, ..back }, false);
        }
        let subnet =
            back.from.subnet().filter(|subnet| !there.is_direct && (is_forwarded || inside != Some(subnet)));
        let Some(lookup) = subnet.and_then(|subnet| self.look_up(subnet, packet.destination)) else {
            return (back, true);
        };
        let leads_back = |route: &Chosen| match back.to {
            Stop::Internet => route.kind() == "igw",
            Stop::Interface(interface) if is_forwarded => route.target == interface.network_interface_id,
            _ => route.is_local(),
        };
        let verdict = match lookup.usable() {
            Ok(route) if leads_back(route) => {
                return (Stretch { route: lookup.decided(RouteVerdict::Forwards), ..back }, true);
            }
            _ if inside.is_some()
                && lookup.route.as_ref().is_none_or(|route| route.range.prefix_len() == 0) =>
            {
                return (back, true);
            }
            Ok(route) if matches!(route.kind(), "local" | "igw" | "eigw" | "nat") => RouteVerdict::Astray,
            // An appliance or a transit gateway may well bring it back.
            Ok(route) => {
                self.miss(Unread::Beyond(route.target.clone()));
                RouteVerdict::Forwards
            }
            Err(verdict) => verdict,
        };
        (Stretch { to: Stop::Elsewhere, route: lookup.decided(verdict), ..back }, false)
    }
}

/// The source that an internet gateway gives it. A pod's secondary address has no share in its node's public one.
fn public_source(from: Stop, Packet { source, .. }: Packet) -> Option<IpAddr> {
    match (source, from) {
        (IpAddr::V6(address), _) => (!address.is_unique_local()).then_some(source),
        (_, Stop::Interface(interface)) => interface.public_address(source),
        (_, Stop::Nat(gateway)) => gateway.addresses()?.1,
        _ => None,
    }
}
