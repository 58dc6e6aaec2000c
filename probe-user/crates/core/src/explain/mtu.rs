//! Packets that are too large for some link.

use probe_model::{
    diagnosis::Diagnosis,
    event::{DropSite, Protocol},
    step::Step,
    words::{fault, say},
};
use probe_netfilter::chains::Hook;

use super::{Inquiry, Ruling, drops::FORWARDING, remedy::NewRule};
use crate::{facts::Pending, story::Sighting};

/// No IPv6 link is narrower, and few IPv4 paths are.
const SAFE_MTU: u32 = 1280;
const SMALLEST_MTU: u32 = 576;
const BY_SIZE: &[&str] = &[
    "veth_xmit",
    "__dev_forward_skb",
    "__dev_forward_skb2",
    "br_dev_queue_push_xmit",
    "br_forward",
    "ip_fragment",
    "ip6_fragment",
];

impl Inquiry<'_> {
    pub(super) fn too_big(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let packet = &at.packet;
        let Some(network) = self.network(at.namespace)?.filter(|_| packet.length > SMALLEST_MTU) else {
            return Ok(None);
        };
        let mut links: Vec<_> =
            [packet.routed_to, packet.device].into_iter().filter_map(|index| network.link(index)).collect();
        // A veth discards what is too large for its other end.
        for veth in &self.story.place.attachments {
            let ends = [(veth.namespace, veth.device), (veth.parent, veth.parent_device)];
            if let Some(index) = ends.iter().position(|end| *end == (at.namespace, packet.device)) {
                let (namespace, device) = ends[1 - index];
                links.extend(self.network(namespace)?.and_then(|other| other.link(device)));
            }
        }
        let narrowest = links.into_iter().min_by_key(|link| link.mtu).filter(|link| link.mtu < packet.length);
        let is_likely = narrowest.is_some() && (site.location_is(BY_SIZE) || site.location_is(FORWARDING));
        if !site.reason_is(&["PKT_TOO_BIG"]) && !is_likely {
            return Ok(None);
        }
        let limit = narrowest.map(|link| say::exceeds_mtu(packet, link));
        let steps = self.clamp(narrowest.map(|link| link.mtu))?;
        Ok(Some(
            Diagnosis::observed(fault::MtuBlackhole::new())
                .proof(self.fate(at, site))
                .proofs(limit)
                .steps(steps),
        ))
    }

    pub(super) fn unfilled(&self) -> Result<Diagnosis, Pending> {
        let proof = say::hole_in_reply();
        // Untraced, the endpoint that the clamp needs may be unknown.
        let steps = if self.story.departure.is_some() { self.clamp(None)? } else { Vec::new() };
        Ok(Diagnosis::inferred(fault::MtuBlackhole::new()).proof(proof).steps(steps))
    }

    /// Makes both ends of new connections to this endpoint use segments that fit `mtu`.
    pub(super) fn clamp(&self, mtu: Option<u32>) -> Result<Vec<Step>, Pending> {
        if self.story.protocol != Protocol::Tcp || self.skips_the_node() {
            return Ok(Vec::new());
        }
        let (address, family) = (self.story.endpoint().ip(), self.family());
        let size = mtu.unwrap_or(SAFE_MTU).saturating_sub(if address.is_ipv4() { 40 } else { 60 });
        let step = |(hook, side)| {
            let rule = NewRule {
                iptables: format!("-{side} {address} -p tcp --tcp-flags SYN SYN -j TCPMSS --set-mss {size}"),
                nft: format!("{family} {side}addr {address} tcp flags syn tcp option maxseg size set {size}"),
            };
            self.add_first(self.node(), "mangle", hook, &rule)
        };
        [(Hook::Postrouting, 'd'), (Hook::Prerouting, 's')].into_iter().map(step).collect()
    }
}
