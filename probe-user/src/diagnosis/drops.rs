//! Sorts the kernel's drops. Kernels before 5.17 give no reason, so the location must do as well.

use super::{Inquiry, Ruling, Verdict, first_of};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::{DropSite, Packet},
        finding::Diagnosis,
        lookup::TcFilters,
        node::Place,
        story::Sighting,
        target::TargetKind,
        text::shell_word,
    },
};

const SOCKET_LOOKUP: &[&str] =
    &["tcp_v4_rcv", "tcp_v6_rcv", "__udp4_lib_rcv", "__udp6_lib_rcv", "udp_rcv", "udpv6_rcv"];
const IP_RECEIVE: &[&str] = &["ip_rcv_core", "ip6_rcv_core"];
const FORWARDING: &[&str] = &["ip_forward", "ip6_forward"];
const ROUTING: &[&str] = &[
    "ip_error",
    "ip_rcv_finish_core",
    "ip6_pkt_drop",
    "ip6_pkt_discard",
    "ip6_pkt_prohibit",
    "dst_discard",
    "dst_discard_out",
    "br_nf_pre_routing_finish",
    "br_nf_pre_routing_finish_ipv6",
];
const NEIGHBOUR: &[&str] = &[
    "arp_error_report",
    "ndisc_error_report",
    "neigh_invalidate",
    "__neigh_event_send",
    "ip_finish_output2",
    "ip6_finish_output2",
];

fn is(site: &DropSite, reasons: &[&str], locations: &[&str]) -> bool {
    if site.reason.is_some() { site.reason_is(reasons) } else { site.location_is(locations) }
}

/// Healthy connections free packets as drops too: duplicates, unread data, a sniffer's copies.
pub fn is_routine_drop(site: &DropSite, packet: &Packet, place: &Place) -> bool {
    const PREFIXES: &[&str] = &[
        "tcp_",
        "sk_stream_",
        "skb_queue_purge",
        "inet_sock_destruct",
        "packet_",
        "tpacket_",
        "udp_destruct",
        "skb_release",
    ];
    const HARMFUL: &[&str] =
        &["NO_SOCKET", "TCP_CSUM", "TCP_LISTEN_OVERFLOW", "TCP_MINTTL", "SOCKET_FILTER", "XFRM_POLICY"];
    let in_sockets = site
        .location
        .as_deref()
        .is_some_and(|location| PREFIXES.iter().any(|prefix| location.starts_with(prefix)));
    let by_reason = site
        .reason
        .as_deref()
        .is_some_and(|reason| reason.starts_with("TCP_") || matches!(reason, "QUEUE_PURGE" | "SOCKET_CLOSE"));
    // A bridge floods what it has not learnt, and every other pod discards its copy.
    let flooded = is(site, &["OTHERHOST"], IP_RECEIVE)
        && place.attachments.first().is_some_and(|own| own.device == packet.device)
        && !place.addresses.contains(&packet.tuple.destination.ip());
    flooded || ((in_sockets || by_reason) && !is(site, HARMFUL, SOCKET_LOOKUP))
}

impl Inquiry<'_> {
    pub(super) fn dropped(&self, at: &Sighting, site: &DropSite) -> Result<Verdict, Pending> {
        let packet = &at.packet;
        let is_netfilter =
            site.reason_is(&["NETFILTER_DROP"]) || site.location_is(&["nf_hook_slow", "nft_do_chain"]);
        let is_tc = is(
            site,
            &["TC_INGRESS", "TC_EGRESS"],
            &["__netif_receive_skb_core", "__dev_queue_xmit", "sch_handle_ingress", "sch_handle_egress"],
        );
        let is_forwarding =
            is(site, &["IP_INHDR", "IP_TTL_EXCEEDED", "PKT_TOO_BIG"], &[]) || site.location_is(FORWARDING);
        if is_netfilter {
            return Ok(self.netfilter(at, site)?.into());
        }
        // A drop on the way out of a namespace may be due to the veth that it was about to cross.
        let leaving = self
            .story
            .place
            .attachment_of(at.namespace)
            .filter(|own| [packet.device, packet.routed_to].contains(&own.device));
        let reached = leaving.map_or(at.namespace, |own| own.parent);
        if !packet.reply && !is_tc {
            first_of!(self.wiring(reached), self.stale_entry());
        }
        if is_forwarding && packet.tuple.source.is_ipv6() {
            first_of!(self.forwarding_off(at));
        }
        if (is_forwarding || is_tc)
            && packet.ttl <= 1
            && packet.reply
            && self.story.target.kind == TargetKind::Imds
        {
            return self.hop_limit(at, site);
        }
        if is_tc {
            first_of!(self.tc(at, site), self.wiring(reached));
        }
        if is(site, &["NO_SOCKET"], SOCKET_LOOKUP) {
            first_of!(self.no_socket(at));
        }
        if site.location_is(ROUTING)
            || site.reason_is(&[
                "IP_RPFILTER",
                "IP_INADDRERRORS",
                "IP_INNOROUTES",
                "IP_OUTNOROUTES",
                "IP_LOCAL_SOURCE",
            ])
        {
            first_of!(self.unroutable(at, site));
        }
        if site.location_is(NEIGHBOUR)
            || site.reason.as_deref().is_some_and(|reason| reason.starts_with("NEIGH_"))
        {
            first_of!(self.neighbour_drop(at, site));
        }
        first_of!(self.too_big(at, site));
        let addressee = site.frame_destination.filter(|_| is(site, &["OTHERHOST"], IP_RECEIVE));
        Ok(self
            .unexplained(at, site)
            .proofs(addressee.map(|mac| format!("its frame was addressed to {mac}")))
            .into())
    }

    pub(super) fn unexplained(&self, at: &Sighting, site: &DropSite) -> Diagnosis {
        Diagnosis::observed(Cause::UnexplainedDrop)
            .detail("reason", site.reason.clone())
            .detail("location", site.location.clone())
            .proof(self.fate(at, site))
    }

    /// One line that says which packet was dropped where.
    pub(super) fn fate(&self, at: &Sighting, site: &DropSite) -> String {
        let wrapped = at.packet.tunnel().map(|outer| format!(", inside {outer},")).unwrap_or_default();
        format!(
            "the {} {}{wrapped} was {site} {}",
            at.packet.noun(),
            at.packet.tuple,
            self.whereabouts(at.namespace)
        )
    }

    fn tc(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let filters = self
            .ask(TcFilters { namespace: at.namespace, device: at.packet.device })?
            .cloned()
            .unwrap_or_default();
        let egress =
            site.reason_is(&["TC_EGRESS"]) || site.location_is(&["__dev_queue_xmit", "sch_handle_egress"]);
        let direction = if egress { "egress" } else { "ingress" };
        let filters: Vec<String> =
            filters.into_iter().filter(|filter| filter.starts_with(direction)).collect();
        if filters.is_empty() && site.reason.is_none() {
            return Ok(None);
        }
        let name = &at.packet.device_name;
        Ok(Some(
            Diagnosis::observed(Cause::TcDrop)
                .detail("interface", name.as_str())
                .detail("programs", filters.clone())
                .proof(self.fate(at, site))
                .proofs(filters.iter().map(|filter| format!("on {name}: {filter}")))
                .command(
                    self.run_in(
                        at.namespace,
                        &format!("tc filter show dev {} {direction}", shell_word(name)),
                    ),
                ),
        ))
    }

    fn too_big(&self, at: &Sighting, site: &DropSite) -> Ruling {
        const SMALLEST_MTU: u32 = 576;
        let packet = &at.packet;
        let Some(network) = self.network(at.namespace)?.filter(|_| packet.length > SMALLEST_MTU) else {
            return Ok(None);
        };
        let mut links: Vec<_> =
            [packet.routed_to, packet.device].into_iter().filter_map(|index| network.link(index)).collect();
        // A veth discards what is too large for its other end.
        for own in &self.story.place.attachments {
            let ends = [(own.namespace, own.device), (own.parent, own.parent_device)];
            if let Some(index) = ends.iter().position(|end| *end == (at.namespace, packet.device)) {
                let (namespace, device) = ends[1 - index];
                links.extend(self.network(namespace)?.and_then(|other| other.link(device)));
            }
        }
        let narrowest = links.into_iter().min_by_key(|link| link.mtu).filter(|link| link.mtu < packet.length);
        let by_size = [
            "veth_xmit",
            "__dev_forward_skb",
            "__dev_forward_skb2",
            "br_dev_queue_push_xmit",
            "br_forward",
            "ip_fragment",
            "ip6_fragment",
        ];
        let certain = site.reason_is(&["PKT_TOO_BIG"]);
        if !certain && (narrowest.is_none() || !(site.location_is(&by_size) || site.location_is(FORWARDING)))
        {
            return Ok(None);
        }
        let limit = narrowest.map(|link| {
            format!("it has {} bytes, and {} has an MTU of {}", packet.length, link.name, link.mtu)
        });
        Ok(Some(
            Diagnosis::observed(Cause::MtuBlackhole)
                .proof(self.fate(at, site))
                .proofs(limit)
                .commands(self.clamp(narrowest.map(|link| link.mtu))),
        ))
    }
}
