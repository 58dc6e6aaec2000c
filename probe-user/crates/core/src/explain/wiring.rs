//! Faults in the veth between a pod and its parent, and in the node's tunnel devices.

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    network::{Link, MAIN_TABLE, Mac, NeighbourState, Network},
    node::Attachment,
    target::is_link_local,
    text::shell_word,
    words::{fault, say},
};

use super::{Inquiry, Ruling, first_of};
use crate::{facts::Pending, story::Sighting};

impl Inquiry<'_> {
    pub(super) fn is_unplugged(&self, attachment: &Attachment) -> Result<bool, Pending> {
        let inside = self.network(attachment.namespace)?;
        Ok(inside.is_none_or(|inside| inside.link(attachment.device).is_none()))
    }

    /// Checks each veth on the way out, as far as the one that leads into `last`.
    pub(super) fn wiring(&self, last: Namespace) -> Ruling {
        for attachment in &self.story.place.attachments {
            if let (Some(inside), Some(outside)) =
                (self.network(attachment.namespace)?, self.network(attachment.parent)?)
                && let Some(host_end) = outside.link(attachment.parent_device)
                && !attachment.shared
            {
                first_of!(
                    Ok(self.veth_down(attachment, host_end, inside)),
                    self.off_its_bridge(attachment),
                    Ok(self.stale_mac(attachment, host_end, inside, outside))
                );
            }
            if attachment.parent == last {
                break;
            }
        }
        Ok(None)
    }

    /// A pod that shares its subnet with a bridge which its veth is no port of, as after a network manager took it.
    pub(super) fn off_its_bridge(&self, veth: &Attachment) -> Ruling {
        let (Some(inside), Some(outside)) = (self.network(veth.namespace)?, self.network(veth.parent)?)
        else {
            return Ok(None);
        };
        let host_end = outside.link(veth.parent_device).filter(|link| link.master.is_none());
        let addresses = inside.link(veth.device).map_or(&[][..], |link| &link.addresses);
        let bridge = addresses.iter().filter(|subnet| !is_link_local(subnet.addr())).find_map(|subnet| {
            let route = outside
                .route_in(MAIN_TABLE, subnet.addr())
                .filter(|route| route.destination == subnet.trunc())?;
            outside.link(route.device?).filter(|link| link.kind == "bridge")
        });
        Ok(host_end.zip(bridge).map(|(host_end, bridge)| {
            let set = |words: &str| format!("ip link set {} {words}", shell_word(&host_end.name));
            Diagnosis::observed(fault::VethDown::new(&host_end.name))
                .proof(say::off_bridge(host_end, bridge))
                .advise(say::put_back_on_bridge())
                .step(self.change(
                    veth.parent,
                    &set(&format!("master {}", shell_word(&bridge.name))),
                    &set("nomaster"),
                ))
        }))
    }

    pub(super) fn stale_tunnel_mac(&self, at: &Sighting, addressee: Mac) -> Ruling {
        let link = self.network(at.namespace)?.and_then(|network| network.link(at.packet.device));
        let tunnel = link.filter(|link| link.kind == "vxlan" && link.master.is_none());
        Ok(tunnel.and_then(|link| Some((link, link.mac.filter(|mac| *mac != addressee)?))).map(
            |(link, actual)| {
                Diagnosis::observed(fault::TunnelMacStale::new(&link.name))
                    .proof(say::peer_has_old_mac(addressee, link, actual))
                    .step(self.list_node_pods())
            },
        ))
    }

    fn veth_down(&self, attachment: &Attachment, host_end: &Link, inside: &Network) -> Option<Diagnosis> {
        if host_end.up {
            return None;
        }
        let name = shell_word(&host_end.name);
        let pod_end = inside.link(attachment.device)?;
        let addresses =
            pod_end.addresses.iter().map(|address| address.addr()).filter(|address| !is_link_local(*address));
        let routes = addresses.filter(|_| host_end.master.is_none()).map(|address| {
            self.change(
                attachment.parent,
                &format!("ip route replace {address} dev {name}"),
                &format!("ip route del {address} dev {name}"),
            )
        });
        let raise = self.change(
            attachment.parent,
            &format!("ip link set {name} up"),
            &format!("ip link set {name} down"),
        );
        Some(
            Diagnosis::observed(fault::VethDown::new(&host_end.name))
                .proof(say::veth_down(host_end, self.zone(attachment.parent), pod_end))
                .step(raise)
                .steps(routes),
        )
    }

    fn stale_mac(
        &self,
        attachment: &Attachment,
        host_end: &Link,
        inside: &Network,
        outside: &Network,
    ) -> Option<Diagnosis> {
        let ipv4 = self.story.target.address.is_ipv4();
        let routes = inside.routes.iter().filter(|route| route.device == Some(attachment.device));
        let route = routes
            .filter(|route| route.destination.contains(&self.story.far_end()))
            .max_by_key(|route| route.destination.prefix_len());
        let gateway = route?.gateway.filter(|gateway| gateway.is_ipv4() == ipv4)?;
        let entry = inside
            .neighbours
            .iter()
            .find(|entry| entry.address == gateway && entry.state == NeighbourState::Permanent)?;
        let (pinned, receiver) = (entry.mac?, outside.routing_link(host_end.index)?);
        let actual = receiver.mac?;
        // A bridge takes frames for its ports' addresses too, and its gateway may be another host.
        let mut accepted = outside
            .links
            .iter()
            .filter(|link| link.index == receiver.index || link.master == Some(receiver.index));
        let is_foreign_gateway = host_end.master.is_some() && outside.owner_of(gateway).is_none();
        if accepted.any(|link| link.mac == Some(pinned)) || is_foreign_gateway {
            return None;
        }
        let device = inside.name_of(attachment.device);
        let pin = |mac| {
            format!("ip neigh replace {gateway} lladdr {mac} dev {} nud permanent", shell_word(&device))
        };
        Some(
            Diagnosis::observed(fault::VethMacStale::new(&host_end.name))
                .proof(say::pod_has_old_mac(pinned, receiver, actual))
                .proof(say::neighbour_pinned(gateway, &device))
                .step(self.change(attachment.namespace, &pin(actual), &pin(pinned))),
        )
    }
}
