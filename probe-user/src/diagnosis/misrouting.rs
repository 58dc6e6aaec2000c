//! The routing decision, where it sends the packet the wrong way.

use std::net::IpAddr;

use super::{Inquiry, Ruling, Verdict, first_of};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::{Namespace, Packet},
        finding::{Diagnosis, Outcome},
        host::Topic,
        lookup::{HostSetting, PodsAt, RouteFor},
        network::{Link, MAIN_TABLE, Network, PolicyRule, Route, Selector, table_name},
        step::Step,
        story::Sighting,
        target::TargetKind,
        text::shell_word,
    },
};

/// The VPC CNI's rules: to a pod, for what it has marked to leave the VPC, and from a pod.
const TO_POD_PRIORITY: u32 = 512;
const MARK_PRIORITY: u32 = 1024;
const FROM_POD_PRIORITY: u32 = 1536;
const LEAVES_THE_VPC: u32 = 0x80;

/// The table that routed a packet, and the rule that picked it.
#[derive(Clone, Copy)]
struct Choice<'a> {
    table: u32,
    rule: Option<&'a PolicyRule>,
}

impl Choice<'_> {
    /// `usual`, or else the last priority that comes before the rule.
    fn ahead(self, usual: u32) -> u32 {
        self.rule.map_or(usual, |rule| rule.priority.saturating_sub(1).min(usual))
    }

    fn proof(self) -> Option<String> {
        self.rule.map(|rule| format!("the rule `{rule}` picked its route"))
    }
}

fn default_route<'a>(network: &'a Network, link: &Link, like: IpAddr) -> Option<&'a Route> {
    let defaults = network.routes.iter().filter(|route| {
        route.is_default() && route.device == Some(link.index) && route.destination.contains(&like)
    });
    defaults.min_by_key(|route| route.table != MAIN_TABLE)
}

impl<'a> Inquiry<'a> {
    fn inward_link<'n>(&self, namespace: Namespace, network: &'n Network) -> Option<&'n Link> {
        network.routing_link(
            self.story.place.attachments.iter().find(|own| own.parent == namespace)?.parent_device,
        )
    }

    /// The client's request, as the policy rules of `namespace` see it.
    pub(super) fn selector<'n>(
        &self,
        namespace: Namespace,
        network: &'n Network,
        destination: IpAddr,
        mark: u32,
    ) -> Selector<'n> {
        let input = self.inward_link(namespace, network).map_or("lo", |link| &link.name);
        Selector { source: self.story.source_on_entering(namespace), destination, mark, input }
    }

    fn choice(
        &self,
        namespace: Namespace,
        network: &'a Network,
        packet: &Selector,
        ingress: u32,
    ) -> Result<Option<Choice<'a>>, Pending> {
        // The kernel refuses to route from a source that NAT has put in place of a local one.
        for (source, ingress) in [(Some(packet.source), ingress), (None, 0)] {
            let question =
                RouteFor { namespace, source, destination: packet.destination, ingress, mark: packet.mark };
            if let Some(Ok(route)) = self.try_ask(question)? {
                return Ok(Some(Choice { table: route.table, rule: network.rule_to(route.table, packet) }));
            }
        }
        Ok(None)
    }

    fn request_choice(
        &self,
        namespace: Namespace,
        network: &'a Network,
        packet: &Packet,
    ) -> Result<Option<Choice<'a>>, Pending> {
        let selector = self.selector(namespace, network, packet.tuple.destination.ip(), packet.mark);
        self.choice(
            namespace,
            network,
            &selector,
            self.inward_link(namespace, network).map_or(0, |link| link.index),
        )
    }

    /// The node takes a pod's address for its own, so the pod's packets are martians and its replies stay.
    pub(super) fn address_is_hosts(&self, at: &Sighting) -> Ruling {
        if at.namespace != self.node() || self.story.place.is_node() {
            return Ok(None);
        }
        let address = self.client_address();
        let Some(owner) = self.network(at.namespace)?.and_then(|network| network.owner_of(address)) else {
            return Ok(None);
        };
        // The first address is the node's own, and others may hang on it.
        let further = owner.addresses.iter().filter(|own| own.addr().is_ipv4() == address.is_ipv4()).skip(1);
        let step = further.into_iter().find(|own| own.addr() == address).map(|prefix| {
            let command = |verb| format!("ip address {verb} {prefix} dev {}", shell_word(&owner.name));
            self.change(at.namespace, &command("del"), &command("add"))
        });
        Ok(Some(
            Diagnosis::observed(Cause::Misrouted)
                .detail("local_on", owner.name.as_str())
                .proof(format!("the pod's address {address} is also an address of the node's {}", owner.name))
                .advise("Only one of the two may have the address. If the node needs it, recreate the pod instead.")
                .steps(step),
        ))
    }

    /// Brings packets for the pod at `address` to `link`, where `choice` has sent them elsewhere.
    fn to_pod(
        &self,
        diagnosis: Diagnosis,
        network: &Network,
        address: IpAddr,
        link: &Link,
        choice: Option<Choice>,
    ) -> Diagnosis {
        let node = self.node();
        let has_route =
            network.route_in(MAIN_TABLE, address).is_some_and(|route| route.device == Some(link.index));
        let mut diagnosis = diagnosis.detail("table", choice.map_or(MAIN_TABLE, |choice| choice.table));
        if !has_route {
            diagnosis = diagnosis
                .proof(format!("the main table does not route {address} to {}", link.name))
                .step(self.add_route(node, &format!("{address} dev {}", shell_word(&link.name))));
        }
        let Some(choice) = choice.filter(|choice| choice.table != MAIN_TABLE) else { return diagnosis };
        diagnosis
            .proofs(choice.proof())
            .proof(format!("table {} is consulted before the main table", choice.table))
            .advise(
                "The step sends this one pod's packets through the main table. For all pods, keep the pod and \
                 Service ranges out of that table, in whatever owns it; a VPN has a setting for local networks.",
            )
            .step(self.add_policy_rule(node, &format!("to {address} lookup main"), choice.ahead(TO_POD_PRIORITY)))
    }

    pub(super) fn reply_left(&self, at: &Sighting) -> Result<Verdict, Pending> {
        let (node, packet, address) = (self.node(), &at.packet, at.packet.tuple.destination.ip());
        if self.story.stops.iter().any(|stop| self.story.is_delivery(stop) && stop.at >= at.at) {
            return Ok(Verdict::Harmless(Outcome::Ok));
        }
        let Some(network) = self.network(node)? else { return Ok(Verdict::Undecided) };
        let diagnosis = Diagnosis::observed(Cause::Misrouted)
            .detail("interface", packet.device_name.as_str())
            .proof(format!(
                "the {} for {address} went out of {} instead of to the client",
                packet.noun(),
                packet.device_name
            ));
        let input = network.link(packet.ingress).map_or("lo", |link| &link.name);
        let selector =
            Selector { source: packet.tuple.source.ip(), destination: address, mark: packet.mark, input };
        let choice = self.choice(node, network, &selector, packet.ingress)?;
        Ok(match self.inward_link(node, network).filter(|_| address == self.client_address()) {
            Some(link) => self.to_pod(diagnosis, network, address, link, choice),
            None => diagnosis.proofs(choice.and_then(Choice::proof)),
        }
        .into())
    }

    /// A packet for a pod of this node that the node sent to `used`, where that pod is not.
    pub(super) fn pod_sought_on(&self, address: IpAddr, used: &Link, mark: u32) -> Ruling {
        let node = self.node();
        let (Some(network), Some([pod])) =
            (self.network(node)?, self.try_ask(PodsAt { address })?.map(Vec::as_slice))
        else {
            return Ok(None);
        };
        let own = pod.attachments.first().filter(|own| !own.shared);
        let Some(link) = own
            .and_then(|own| network.routing_link(own.parent_device))
            .filter(|link| link.index != used.index)
        else {
            return Ok(None);
        };
        let ingress = self.inward_link(node, network).map_or(0, |link| link.index);
        let choice = self.choice(node, network, &self.selector(node, network, address, mark), ingress)?;
        let who = pod.pod.as_deref().unwrap_or("a pod");
        let diagnosis =
            Diagnosis::observed(Cause::Misrouted).detail("interface", used.name.as_str()).proof(format!(
                "{address} is {who} on this node, behind {}, but it was sought on {}",
                link.name, used.name
            ));
        Ok(Some(self.to_pod(diagnosis, network, address, link, choice)))
    }

    /// A request that left the node, but not by the way that its destination needs.
    pub(super) fn wrong_way_out(&self, left: &Packet, network: &'a Network) -> Ruling {
        let (node, Some(used)) = (self.node(), network.link(left.device).filter(|_| !self.skips_the_node()))
        else {
            return Ok(None);
        };
        first_of!(self.pod_sought_on(left.tuple.destination.ip(), used, left.mark));
        let answered = self.memory.answered.get(&(self.story.target.address, left.tuple.destination));
        let has_served = answered.is_some_and(|(_, device)| *device == Some(used.index));
        if used.is_tunnel() {
            return if has_served { Ok(None) } else { self.into_vpn(node, left) };
        }
        if network.uplinks().count() < 2 {
            return Ok(None);
        }
        let choice = self.request_choice(node, network, left)?;
        let client = self.client_address();
        let veth = self.inward_link(node, network).map(|link| &link.name);
        // As for a pod with a security group of its own.
        let is_personal = |rule: &PolicyRule| {
            rule.from == Some(client.into()) || (veth.is_some() && rule.input.as_ref() == veth)
        };
        if left.tuple.source.ip() == client && choice.and_then(|choice| choice.rule).is_some_and(is_personal)
        {
            return Ok(None);
        }
        let choice = choice.unwrap_or(Choice { table: MAIN_TABLE, rule: None });
        first_of!(self.source_of_another(left, used, network, choice));
        Ok(self.imds_by_a_later_nic(left, used, network, choice).filter(|_| !has_served))
    }

    /// The route of the uplink that owns the source address, and how that is known.
    fn owners_route(
        &self,
        source: IpAddr,
        used: &Link,
        network: &'a Network,
    ) -> Result<Option<(&'a Route, Option<String>)>, Pending> {
        let veth = self.inward_link(self.node(), network).filter(|_| source == self.client_address());
        if let Some(veth) = veth
            && let Some(quote) = self.try_ask(HostSetting { topic: Topic::EniTable(veth.name.clone()) })?
        {
            let of_table = |route: &&Route| {
                route.is_default()
                    && route.destination.contains(&source)
                    && quote.value == route.table.to_string()
            };
            return Ok(network.routes.iter().find(of_table).map(|route| (route, Some(quote.to_string()))));
        }
        let owner = match network.owner_of(source) {
            Some(owner) => network.uplinks().find(|link| link.index == owner.index),
            None => network
                .uplinks()
                .find(|link| network.is_on_link(link, source))
                .filter(|_| !network.is_on_link(used, source)),
        };
        Ok(owner.and_then(|owner| default_route(network, owner, source)).map(|route| (route, None)))
    }

    fn source_of_another(&self, left: &Packet, used: &Link, network: &'a Network, choice: Choice) -> Ruling {
        let (node, source, client) = (self.node(), left.tuple.source.ip(), self.client_address());
        let Some((route, known_by)) =
            self.owners_route(source, used, network)?.filter(|(route, _)| route.device != Some(used.index))
        else {
            return Ok(None);
        };
        let (table, destination) = (table_name(route.table), left.tuple.destination.ip());
        let diagnosis = Diagnosis::observed(Cause::Misrouted)
            .detail("interface", used.name.as_str())
            .detail("table", route.table)
            .proof(format!(
                "{source} belongs to {}, but the request left by {} and nothing came back",
                network.name_of(route.device.unwrap_or_default()),
                used.name
            ))
            .proofs(known_by)
            .proofs(choice.proof());
        if choice.table == route.table {
            let advice = "Both devices have their routes in one table. Give each a table, and a rule for its addresses.";
            return Ok(Some(diagnosis.advise(advice)));
        }
        let is_marked = |rule: &PolicyRule| rule.mark.is_some_and(|(value, _)| value == LEAVES_THE_VPC);
        let lacks_mark_rule =
            self.settings.node.dataplane.cni == "aws-cni" && !network.rules.iter().any(is_marked);
        let by_mark = format!("fwmark {LEAVES_THE_VPC:#x}/{LEAVES_THE_VPC:#x} lookup main");
        if source != client && left.mark & LEAVES_THE_VPC != 0 && lacks_mark_rule {
            let step = self.add_policy_rule(node, &by_mark, choice.ahead(MARK_PRIORITY));
            return Ok(Some(diagnosis.detail("missing_rule", by_mark).step(step)));
        }
        let (whole, priority) = (format!("from {client} lookup {table}"), choice.ahead(FROM_POD_PRIORITY));
        let is_missing = source == client
            && network.rule_to(route.table, &self.selector(node, network, destination, 0)).is_none();
        let diagnosis = if is_missing { diagnosis.detail("missing_rule", whole.as_str()) } else { diagnosis };
        // Elsewhere, or ahead of the VPC CNI's other rules, the whole rule would take traffic that works today.
        if !(is_missing && self.settings.node.dataplane.cni == "aws-cni" && priority == FROM_POD_PRIORITY) {
            let narrow = format!("from {client} to {destination} lookup {table}");
            return Ok(Some(diagnosis.step(self.add_policy_rule(node, &narrow, priority))));
        }
        let is_local_pod = |route: &&Route| {
            let is_host_route = route.table == MAIN_TABLE
                && route.destination.prefix_len() == route.destination.max_prefix_len();
            let device = route.device.and_then(|device| network.link(device));
            is_host_route && route.gateway.is_none() && device.is_some_and(|link| link.kind == "veth")
        };
        let mut pods = network.routes.iter().filter(is_local_pod);
        let lacks_pod_rules =
            pods.any(|pod| !network.rules.iter().any(|rule| rule.to == Some(pod.destination)));
        let to_pods =
            format!("lookup main suppress_prefixlength {}", if source.is_ipv4() { 31 } else { 127 });
        Ok(Some(
            diagnosis
                .steps(lacks_pod_rules.then(|| self.add_policy_rule(node, &to_pods, TO_POD_PRIORITY)))
                .steps(
                    (lacks_mark_rule && source.is_ipv4())
                        .then(|| self.add_policy_rule(node, &by_mark, MARK_PRIORITY)),
                )
                .step(self.add_policy_rule(node, &whole, priority)),
        ))
    }

    /// Sends `destination` by the default route of `link`, where `choice` has sent it elsewhere.
    fn detour(
        &self,
        namespace: Namespace,
        network: &Network,
        link: &Link,
        destination: IpAddr,
        choice: Choice,
    ) -> Option<Step> {
        let route = default_route(network, link, destination)?;
        if choice.table != route.table {
            let rule = format!("to {destination} lookup {}", table_name(route.table));
            return Some(self.add_policy_rule(namespace, &rule, choice.ahead(u32::MAX)));
        }
        // A route to this very address was put there by somebody, and replacing it could not be undone.
        let present = network.route_in(route.table, destination)?.destination;
        let via = route.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
        let words =
            format!("{destination}{via} dev {} table {}", shell_word(&link.name), table_name(route.table));
        (present.prefix_len() < present.max_prefix_len()).then(|| self.add_route(namespace, &words))
    }

    fn imds_by_a_later_nic(
        &self,
        left: &Packet,
        used: &Link,
        network: &Network,
        choice: Choice,
    ) -> Option<Diagnosis> {
        let destination = left.tuple.destination.ip();
        let has_way = |link: &&Link| !link.is_tunnel() && default_route(network, link, destination).is_some();
        let first = network.uplinks().filter(has_way).min_by_key(|link| link.index)?;
        (self.story.target.kind == TargetKind::Imds && first.index != used.index).then(|| {
            Diagnosis::inferred(Cause::Misrouted)
                .detail("interface", used.name.as_str())
                .detail("table", choice.table)
                .proof(format!("the {} left by {} as {}, and nothing came back", left.noun(), used.name, left.tuple))
                .proof(format!("{} is the node's first uplink, and so probably its primary interface", first.name))
                .proofs(choice.proof())
                .advise("Some clouds serve metadata only on the primary interface, to its own address. Route it there.")
                .steps(self.detour(self.node(), network, first, destination, choice))
        })
    }

    /// A request that a tunnel in `namespace` took although nobody had routed its destination there in particular.
    pub(super) fn into_vpn(&self, namespace: Namespace, packet: &Packet) -> Ruling {
        let Some(network) = self.network(namespace)? else { return Ok(None) };
        let Some(tunnel) = network.link(packet.device).filter(|link| link.is_tunnel()) else {
            return Ok(None);
        };
        let (destination, Some(choice)) =
            (packet.tuple.destination.ip(), self.request_choice(namespace, network, packet)?)
        else {
            return Ok(None);
        };
        let route =
            network.route_in(choice.table, destination).filter(|route| route.device == Some(tunnel.index));
        // Two halves of the address space are the usual way to outdo a default route.
        let takes_all = route.is_some_and(|route| route.destination.prefix_len() <= 1);
        let plain = network
            .uplinks()
            .find(|link| !link.is_tunnel() && default_route(network, link, destination).is_some());
        let on_node = namespace == self.node();
        if on_node && self.story.target.kind != TargetKind::Imds && !(takes_all && plain.is_some()) {
            return Ok(None);
        }
        Ok(Some(
            Diagnosis::inferred(Cause::Misrouted)
                .detail("interface", tunnel.name.as_str())
                .detail("table", choice.table)
                .proof(format!(
                    "the {} for {destination} went into the tunnel {} {}, and nothing came back",
                    packet.noun(),
                    tunnel.name,
                    self.whereabouts(namespace)
                ))
                .proofs(route.map(|route| format!("table {} routes {} there", table_name(route.table), route.destination)))
                .proofs(choice.proof())
                .advise(
                    "Keep the cluster's ranges and the metadata address out of the tunnel, in the settings of the \
                     VPN that owns it. A step, if there is one, sends this one address around it.",
                )
                .steps(plain.and_then(|link| self.detour(namespace, network, link, destination, choice))),
        ))
    }
}
