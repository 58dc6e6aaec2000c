//! A next hop that does not answer ARP or neighbour discovery.

use std::net::IpAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::{DropSite, Namespace},
    lookup::PodsAt,
    network::{Link, MAIN_TABLE, NeighbourState},
    node::Attachment,
    text::shell_word,
    words::{fault, say},
};

use super::{Inquiry, Ruling, first_of};
use crate::{facts::Pending, story::Sighting};

impl Inquiry<'_> {
    pub(super) fn neighbour_drop(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let is_full = site.reason_is(&["NEIGH_CREATEFAIL"])
            || (site.reason.is_none() && site.location_is(&["ip_finish_output2", "ip6_finish_output2"]));
        let diagnosis = Diagnosis::observed(fault::NeighbourUnresolved::new()).proof(self.fate(at, site));
        if !is_full {
            let destination = at.packet.tunnel().unwrap_or(at.packet.tuple).destination.ip();
            let known = self.unresolved(at.namespace, destination)?;
            return Ok(Some(known.map_or(diagnosis, |known| known.proof(self.fate(at, site)))));
        }
        let key = format!(
            "net/ipv{}/neigh/default/gc_thresh3",
            if at.packet.tuple.source.is_ipv4() { 4 } else { 6 }
        );
        let limit = self.sysctl(self.node(), &key)?;

        let diagnosis =
            diagnosis.proof(say::neighbour_table_full(&key, limit)).advise(say::raise_neighbour_limit());
        self.needing_sysctl(diagnosis, self.node(), &key, limit.unwrap_or(0).saturating_mul(4).max(16_384))
            .map(Some)
    }

    /// Whether the next hop from `namespace` to `destination` has failed to answer.
    pub(super) fn unresolved(&self, namespace: Namespace, destination: IpAddr) -> Ruling {
        let Some(network) = self.network(namespace)? else { return Ok(None) };
        let routes = network.routes.iter().filter(|route| route.destination.contains(&destination));
        let route = self.route_to(namespace, destination)?.and_then(|route| route.as_ref().ok());
        let hops: Vec<IpAddr> = match route {
            Some(route) if route.gateway.is_none() => vec![destination],
            _ => routes.filter_map(|route| route.gateway).collect(),
        };
        let mut silent = network.neighbours.iter().filter(|neighbour| {
            matches!(neighbour.state, NeighbourState::Incomplete | NeighbourState::Failed)
        });
        let Some((hop, link)) = silent
            .find(|neighbour| hops.contains(&neighbour.address))
            .and_then(|neighbour| Some((neighbour.address, network.link(neighbour.device)?)))
        else {
            return Ok(None);
        };
        if namespace == self.node() && hop == destination {
            first_of!(self.pod_sought_on(hop, link, 0), self.taken_by_local_range(hop, link.index));
        }
        let fault = fault::NeighbourUnresolved::new().neighbour(hop).interface(&link.name);
        let diagnosis =
            Diagnosis::observed(fault.clone()).proof(say::neighbour_silent(hop, link, self.zone(namespace)));
        let veth = self
            .story
            .place
            .attachment_of(namespace)
            .filter(|veth| veth.device == link.index && !veth.shared);
        if let Some(veth) = veth.filter(|_| hop != destination) {
            return self.silent_gateway(diagnosis, veth, link, hop).map(Some);
        }
        let mut diagnosis = diagnosis
            .step(self.look(namespace, &format!("ip neigh show {hop} dev {}", shell_word(&link.name))));
        let is_pods_bridge =
            link.kind == "bridge" && !network.uplinks().any(|uplink| uplink.index == link.index);
        if let Some(route) =
            network.route_in(MAIN_TABLE, hop).filter(|_| is_pods_bridge && namespace == self.node())
            && self.try_ask(PodsAt { address: hop })?.is_some_and(Vec::is_empty)
        {
            diagnosis =
                diagnosis.proof(say::no_pod_on_bridge(route)).advise(say::correct_endpoint_or_prefix());
        }
        for walk in self.unless_unknown(self.nat_walks(namespace))?.into_iter().flatten() {
            for ending in &walk.endings {
                if let Some(endpoint) = self.translation(ending.action).flatten().filter(|to| to.ip() == hop)
                {
                    let rule = say::rule(&walk.base, ending);
                    let proof = say::nat_sends_there(self.story.target.address, &rule);
                    return Ok(Some(diagnosis.of(fault.endpoint(endpoint)).proof(proof)));
                }
            }
        }
        Ok(Some(diagnosis))
    }

    /// The setting in force for `link`, which is the larger of its own and that of `all`, and both keys with theirs.
    fn arp_setting(
        &self,
        namespace: Namespace,
        link: &Link,
        name: &str,
    ) -> Result<Vec<(i64, String)>, Pending> {
        let mut values = Vec::new();
        for scope in [link.name.as_str(), "all"] {
            let key = format!("net/ipv4/conf/{scope}/{name}");
            values.push((self.sysctl(namespace, &key)?.unwrap_or(0), key));
        }
        values.sort_by_key(|(value, _)| -value);
        Ok(values)
    }

    /// Why the pod's parent does not answer for the pod's own gateway.
    fn silent_gateway(
        &self,
        diagnosis: Diagnosis,
        veth: &Attachment,
        inner: &Link,
        gateway: IpAddr,
    ) -> Result<Diagnosis, Pending> {
        let (parent, place) = (veth.parent, self.zone(veth.parent));
        let Some((outside, link)) = self
            .network(parent)?
            .and_then(|outside| Some((outside, outside.routing_link(veth.parent_device)?)))
        else {
            return Ok(diagnosis);
        };
        let client = self.story.source_on_entering(parent);
        let owner = link.addresses.iter().find(|subnet| subnet.addr() == gateway);
        let is_owned = outside.owner_of(gateway).is_some();
        if gateway.is_ipv4() && is_owned {
            let values = self.arp_setting(parent, link, "arp_ignore")?;
            let (value, key) = &values[0];
            let needed = i64::from(owner.is_some());
            let why = match value {
                1 | 2 if owner.is_none() => Some(say::arp_only_for_own_addresses(key, *value, place, link)),
                2 if owner.is_some_and(|subnet| !subnet.contains(&client)) => {
                    Some(say::arp_only_in_subnet(key, *value, place))
                }
                8 => Some(say::arp_never(key, *value, place)),
                _ => None,
            };
            if let Some(why) = why {
                let diagnosis = diagnosis.proof(why).advise(say::lower_arp_ignore(needed));
                let diagnosis = self.needing_sysctl(diagnosis, parent, key, needed)?;
                let (other_value, other) = &values[1];
                return Ok(diagnosis.steps(
                    (*other_value > needed).then(|| self.set_sysctl(parent, other, needed)).transpose()?,
                ));
            }
        }
        if link.index != veth.parent_device || is_owned {
            let proof = (!is_owned).then(|| say::nobody_has_address(place));
            return Ok(diagnosis.proofs(proof).advise(say::check_pods_gateway(link)));
        }
        let mut diagnosis = diagnosis.proof(say::nobody_has_gateway(place));
        if gateway.is_ipv4() {
            first_of!(self.forwarding_off_on(parent, &link.name));
            let is_proxy = self.arp_setting(parent, link, "proxy_arp")?[0].0 != 0;
            let route = self.route_to(parent, gateway)?.and_then(|route| route.as_ref().ok()?.device);
            let is_routed = route.is_some_and(|device| device != link.index);
            let key = format!("net/ipv4/conf/{}/proxy_arp", link.name);
            if !is_proxy {
                diagnosis = diagnosis.proof(say::proxy_arp_off(&key));
            }
            if !is_proxy && is_routed {
                return self.needing_sysctl(diagnosis.advise(say::turn_proxy_arp_on()), parent, &key, 1);
            }
            if !is_routed {
                let proof = say::proxy_arp_lacks_route(gateway);
                diagnosis = diagnosis.proof(proof);
            }
        }
        let entry = format!("{gateway} dev {}", shell_word(&inner.name));
        let pin = link.mac.map(|mac| {
            self.change(
                veth.namespace,
                &format!("ip neigh replace {entry} lladdr {mac} nud permanent"),
                &format!("ip neigh del {entry}"),
            )
        });
        let advice = say::pin_gateway();
        Ok(diagnosis.advise(advice).steps(pin))
    }
}
