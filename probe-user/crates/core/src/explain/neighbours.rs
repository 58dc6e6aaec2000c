//! A next hop that does not answer ARP or neighbour discovery.

use std::net::IpAddr;

use probe_model::{
    event::{DropSite, Namespace},
    finding::Diagnosis,
    host::sysctl_name,
    lookup::PodsAt,
    network::{Link, MAIN_TABLE, NeighbourState},
    node::Attachment,
    text::shell_word,
    words::Cause,
};

use super::{Inquiry, Ruling, firewall::describe, first_of};
use crate::{facts::Pending, story::Sighting};

impl Inquiry<'_> {
    pub(super) fn neighbour_drop(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let is_full = site.reason_is(&["NEIGH_CREATEFAIL"])
            || (site.reason.is_none() && site.location_is(&["ip_finish_output2", "ip6_finish_output2"]));
        let diagnosis = Diagnosis::observed(Cause::NeighbourUnresolved).proof(self.fate(at, site));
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
        let known = limit.map(|limit| format!(" ({} is {limit})", sysctl_name(&key))).unwrap_or_default();
        let diagnosis = diagnosis
            .proof(format!("no neighbour entry could be made: the table is full{known}"))
            .advise("Raise gc_thresh3, which all pods of the node share, and keep it so in /etc/sysctl.d.");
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
        let mut silent = network
            .neighbours
            .iter()
            .filter(|own| matches!(own.state, NeighbourState::Incomplete | NeighbourState::Failed));
        let Some((hop, link)) = silent
            .find(|own| hops.contains(&own.address))
            .and_then(|own| Some((own.address, network.link(own.device)?)))
        else {
            return Ok(None);
        };
        if namespace == self.node() && hop == destination {
            first_of!(self.pod_sought_on(hop, link, 0), self.taken_by_local_range(hop, link.index));
        }
        let protocol = if destination.is_ipv4() { "ARP" } else { "neighbour discovery" };
        let diagnosis = Diagnosis::observed(Cause::NeighbourUnresolved)
            .detail("neighbour", hop.to_string())
            .detail("interface", link.name.as_str())
            .proof(format!(
                "{hop} does not answer {protocol} on {} {}",
                link.name,
                self.whereabouts(namespace)
            ));
        let own =
            self.story.place.attachment_of(namespace).filter(|own| own.device == link.index && !own.shared);
        if let Some(own) = own.filter(|_| hop != destination) {
            return self.silent_gateway(diagnosis, own, link, hop).map(Some);
        }
        let mut diagnosis = diagnosis
            .step(self.look(namespace, &format!("ip neigh show {hop} dev {}", shell_word(&link.name))));
        let is_pods_bridge = link.kind == "bridge" && !network.uplinks().any(|own| own.index == link.index);
        if let Some(route) =
            network.route_in(MAIN_TABLE, hop).filter(|_| is_pods_bridge && namespace == self.node())
            && self.try_ask(PodsAt { address: hop })?.is_some_and(Vec::is_empty)
        {
            diagnosis = diagnosis
        .proof(format!("{} is routed to that bridge, and no pod of this node has the address", route.destination))
        .advise(
            "If that pod is gone, correct the endpoint. If it runs on another node, the bridge's prefix is too wide: \
             each node needs a range of its own, and a route to the others'.",
        );
        }
        for walk in self.unless_unknown(self.nat_walks(namespace))?.into_iter().flatten() {
            for ending in &walk.endings {
                if let Some(endpoint) = self.translation(ending.action).flatten().filter(|to| to.ip() == hop)
                {
                    let proof = format!(
                        "a NAT rule sends {} there: {}",
                        self.story.target.address,
                        describe(&walk.base, ending)
                    );
                    return Ok(Some(diagnosis.detail("endpoint", endpoint.to_string()).proof(proof)));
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
        own: &Attachment,
        inner: &Link,
        gateway: IpAddr,
    ) -> Result<Diagnosis, Pending> {
        let (parent, place) = (own.parent, self.whereabouts(own.parent));
        let Some((outside, link)) = self
            .network(parent)?
            .and_then(|outside| Some((outside, outside.routing_link(own.parent_device)?)))
        else {
            return Ok(diagnosis);
        };
        let client = self.story.source_on_entering(parent);
        let owner = link.addresses.iter().find(|own| own.addr() == gateway);
        let is_owned = outside.owner_of(gateway).is_some();
        if gateway.is_ipv4() && is_owned {
            let values = self.arp_setting(parent, link, "arp_ignore")?;
            let (value, key) = &values[0];
            let needed = i64::from(owner.is_some());
            let why = match value {
                1 | 2 if owner.is_none() => {
                    Some(format!("answers only for the addresses of {} itself", link.name))
                }
                2 if owner.is_some_and(|own| !own.contains(&client)) => {
                    Some("answers only askers in the gateway's own subnet".to_owned())
                }
                8 => Some("never answers".to_owned()),
                _ => None,
            };
            if let Some(why) = why {
                let diagnosis = diagnosis
                    .proof(format!("{} is {value} {place}, so it {why}", sysctl_name(key)))
                    .advise(format!(
                        "Lower arp_ignore to {needed}. The larger of `all` and the interface's own counts."
                    ));
                let diagnosis = self.needing_sysctl(diagnosis, parent, key, needed)?;
                let (other_value, other) = &values[1];
                return Ok(diagnosis.steps(
                    (*other_value > needed).then(|| self.set_sysctl(parent, other, needed)).transpose()?,
                ));
            }
        }
        if link.index != own.parent_device || is_owned {
            let proof = (!is_owned).then(|| format!("no device {place} has that address"));
            return Ok(diagnosis.proofs(proof).advise(format!(
                "That is the pod's own gateway. See that {} has the address, that the pod's address is routed to it, \
                 and that no bridge or ARP rule drops the question.",
                link.name
            )));
        }
        let mut diagnosis =
            diagnosis.proof(format!("that is the pod's gateway, and no device {place} has the address"));
        if gateway.is_ipv4() {
            first_of!(self.forwarding_off_on(parent, &link.name));
            let is_proxy = self.arp_setting(parent, link, "proxy_arp")?[0].0 != 0;
            let route = self.route_to(parent, gateway)?.and_then(|route| route.as_ref().ok()?.device);
            let is_routed = route.is_some_and(|device| device != link.index);
            let key = format!("net/ipv4/conf/{}/proxy_arp", link.name);
            if !is_proxy {
                diagnosis =
                    diagnosis.proof(format!("{} is 0, so nothing answers in its place", sysctl_name(&key)));
            }
            if !is_proxy && is_routed {
                return self.needing_sysctl(
                    diagnosis.advise("Turn proxy ARP on for the pod's veth."),
                    parent,
                    &key,
                    1,
                );
            }
            if !is_routed {
                let proof =
                    format!("proxy ARP needs a route to {gateway} by another device, and there is none");
                diagnosis = diagnosis.proof(proof);
            }
        }
        let entry = format!("{gateway} dev {}", shell_word(&inner.name));
        let pin = link.mac.map(|mac| {
            self.change(
                own.namespace,
                &format!("ip neigh replace {entry} lladdr {mac} nud permanent"),
                &format!("ip neigh del {entry}"),
            )
        });
        let advice = "The CNI relies on the node to answer for that address, which any default route allows. The step \
                      gives this one pod the answer.";
        Ok(diagnosis.advise(advice).steps(pin))
    }
}
