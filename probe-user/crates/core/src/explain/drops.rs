//! Sorts the kernel's drops. Kernels before 5.17 give no reason, so the location must do as well.

use probe_model::{
    diagnosis::Diagnosis,
    event::{DropSite, Packet, Protocol},
    finding::Outcome,
    lookup::{QdiscsOf, TcFilters},
    network::Direction,
    node::Place,
    text::shell_word,
    words::{Sentence, drop_reason, fault, say},
};

use super::{Inquiry, Ruling, Verdict, firewall::is_netfilters, first_of};
use crate::{
    facts::Pending,
    story::{Sighting, Story},
};

const SOCKET_LOOKUP: &[&str] =
    &["tcp_v4_rcv", "tcp_v6_rcv", "__udp4_lib_rcv", "__udp6_lib_rcv", "udp_rcv", "udpv6_rcv"];
const IP_RECEIVE: &[&str] = &["ip_rcv_core", "ip6_rcv_core"];
pub const FORWARDING: &[&str] = &["ip_forward", "ip6_forward"];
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
        && place.attachments.first().is_some_and(|veth| veth.device == packet.device)
        && !place.addresses.contains(&packet.tuple.destination.ip());
    flooded || ((in_sockets || by_reason) && !is(site, HARMFUL, SOCKET_LOOKUP))
}

/// A server discards a SYN that it has answered before in the same place as one that it refuses.
pub fn may_be_repeated_syn(packet: &Packet) -> bool {
    let is_unexplained = |site: &DropSite| site.reason.is_none() && site.location_is(SOCKET_LOOKUP);
    packet.has(Packet::SYN) && !packet.reply && packet.drop_site().is_some_and(is_unexplained)
}

/// Whether a reply came all the way, addressed as it should be, and found the client's socket gone.
pub fn is_unawaited(at: &Sighting, story: &Story) -> bool {
    at.namespace == story.place.namespace
        && at.packet.tuple == story.tuple.reversed()
        && at.packet.drop_site().is_some_and(|site| is(site, &["NO_SOCKET"], SOCKET_LOOKUP))
}

impl Inquiry<'_> {
    pub(super) fn dropped(&self, at: &Sighting, site: &DropSite) -> Result<Verdict, Pending> {
        let packet = &at.packet;

        let is_tc = is(
            site,
            &["TC_INGRESS", "TC_EGRESS"],
            &["__netif_receive_skb_core", "__dev_queue_xmit", "sch_handle_ingress", "sch_handle_egress"],
        );
        let is_forwarding =
            is(site, &["IP_INHDR", "IP_TTL_EXCEEDED", "PKT_TOO_BIG"], &[]) || site.location_is(FORWARDING);
        if is_netfilters(site) {
            return Ok(self.netfilter(at, site)?.into());
        }
        let found_no_socket = is(site, &["NO_SOCKET"], SOCKET_LOOKUP);
        if packet.protocol == Protocol::Udp && is_unawaited(at, self.story) {
            return Ok(self.late_answer(at).map_or(Verdict::Harmless(Outcome::Abandoned), Verdict::Found));
        }
        if packet.reply && !self.is_on_the_way(at.namespace) {
            first_of!(self.duplicate_address(at));
        }
        // A drop on the way out of a namespace may be due to the veth that it was about to cross.
        let leaving = self
            .story
            .place
            .attachment_of(at.namespace)
            .filter(|veth| [packet.device, packet.routed_to].contains(&veth.device));
        let reached = leaving.map_or(at.namespace, |veth| veth.parent);
        if packet.reply == self.story.is_inbound && !is_tc {
            first_of!(self.wiring(reached), self.stale_entry());
        }
        if !packet.reply && !is_tc && packet.tuple.source.ip() == packet.tuple.destination.ip() {
            first_of!(
                self.hairpin(at.namespace, packet.tuple.destination)
                    .map(|found| found.map(|hairpin| hairpin.proof(self.fate(at, site))))
            );
        }
        if !packet.reply && at.namespace == self.node() {
            first_of!(self.sent_inwards());
        }
        if is_forwarding && packet.tuple.source.is_ipv6() {
            first_of!(self.forwarding_off(at));
        }
        if (is_forwarding || is_tc) && packet.ttl <= 1 && packet.reply && self.story.target.is_metadata() {
            return self.hop_limit(at, site);
        }
        if is_tc {
            first_of!(self.tc(at, site), self.wiring(reached));
        }
        first_of!(self.qdisc(at, site));
        // A policy that waits for keys gives its packets a route that discards them.
        if is(site, &["XFRM_POLICY"], &["ip_forward", "ip6_forward", "dst_discard_out"]) {
            let tuple = packet.tunnel().unwrap_or(packet.tuple);
            if let Some(diagnosis) = self.ipsec(at.namespace, tuple.source.ip(), tuple.destination.ip())? {
                return Ok(diagnosis.proof(self.fate(at, site)).into());
            }
        }
        if found_no_socket {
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
        if let Some(diagnosis) = addressee.map(|mac| self.stale_tunnel_mac(at, mac)).transpose()?.flatten() {
            return Ok(diagnosis.proof(self.fate(at, site)).into());
        }
        Ok(self.by_reason(at, site).proofs(addressee.map(say::frame_addressed_to)).into())
    }

    /// All that the kernel's own reason says.
    pub(super) fn by_reason(&self, at: &Sighting, site: &DropSite) -> Diagnosis {
        let reason = site.reason.as_deref().or(is_netfilters(site).then_some("NETFILTER_DROP"));
        let known = reason.and_then(drop_reason);
        let (reason, location) = (site.reason.clone(), site.location.clone());
        match known {
            Some(known) => Diagnosis::observed(fault::KernelDrop { reason, location })
                .proof(self.fate(at, site))
                .proof(say::reason_means(&known))
                .advise(say::advice_for(&known)),
            None => {
                Diagnosis::observed(fault::UnexplainedDrop { reason, location }).proof(self.fate(at, site))
            }
        }
    }

    /// One line that says which packet was dropped where.
    pub(super) fn fate(&self, at: &Sighting, site: &DropSite) -> Sentence {
        say::dropped(&at.packet, site, self.zone(at.namespace))
    }

    fn tc(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let filters = self
            .ask(TcFilters { namespace: at.namespace, device: at.packet.device })?
            .cloned()
            .unwrap_or_default();
        let egress =
            site.reason_is(&["TC_EGRESS"]) || site.location_is(&["__dev_queue_xmit", "sch_handle_egress"]);
        let direction = if egress { Direction::Egress } else { Direction::Ingress };
        let filters: Vec<_> = filters.into_iter().filter(|filter| filter.direction == direction).collect();
        if filters.is_empty() && site.reason.is_none() {
            return Ok(None);
        }
        let name = &at.packet.device_name;
        Ok(Some(
            Diagnosis::observed(fault::TcDrop::new(name).programs(filters.clone()))
                .proof(self.fate(at, site))
                .proofs(filters.iter().map(|filter| say::tc_filter(name, filter)))
                .step(self.look(
                    at.namespace,
                    &format!("tc filter show dev {} {}", shell_word(name), direction.id()),
                ))
                .deliberate(),
        ))
    }

    fn qdisc(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let is_qdiscs = |reason: &str| {
            ["QDISC_", "CAKE_", "FQ_", "DUALPI2_"].iter().any(|prefix| reason.starts_with(prefix))
        };
        if !site
            .reason
            .as_deref()
            .map_or(site.location_is(&["__dev_xmit_skb", "__dev_queue_xmit"]), is_qdiscs)
        {
            return Ok(None);
        }
        let (namespace, name) = (at.namespace, &at.packet.device_name);
        let kinds = self.try_ask(QdiscsOf { namespace, device: at.packet.device })?;
        Ok(kinds.filter(|kinds| kinds.iter().any(|kind| !kind.starts_with("no"))).map(|kinds| {
            let advice = if kinds.iter().any(|kind| kind == "tbf") {
                say::tbf_limits_rate()
            } else {
                say::device_queue_full()
            };
            Diagnosis::observed(fault::TcDrop::new(name).qdisc(&kinds[0]))
                .proof(self.fate(at, site))
                .proof(say::qdisc_is(name, kinds))
                .advise(advice)
                .step(self.look(namespace, &format!("tc -s qdisc show dev {}", shell_word(name))))
                .deliberate()
        }))
    }
}
