//! The stage of the path at which the kernel dropped a packet. Kernels before 5.17 give no reason, so the
//! location must do as well, and may fit several.

use probe_model::{
    event::{DropSite, Packet},
    network::Direction,
    node::Place,
};

use crate::history::{History, Sighting};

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
const BY_SIZE: &[&str] = &[
    "veth_xmit",
    "__dev_forward_skb",
    "__dev_forward_skb2",
    "br_dev_queue_push_xmit",
    "br_forward",
    "ip_fragment",
    "ip6_fragment",
];
/// Where a packet dies for want of a queue's listener.
pub const QUEUEING: &[&str] = &["nf_queue"];
/// Where it dies by that listener's verdict, or by a later chain's.
pub const REINJECTING: &[&str] =
    &["nf_reinject", "nfqnl_reinject", "nfqnl_recv_verdict", "nfqnl_enqueue_packet"];
/// The reasons for which a socket refuses a packet that it should have taken. A name may be a prefix.
const REFUSALS: &[&str] = &[
    "NO_SOCKET",
    "TCP_CSUM",
    "TCP_LISTEN_OVERFLOW",
    "TCP_MINTTL",
    "TCP_MD5",
    "TCP_AO",
    "TCP_AUTH_HDR",
    "SOCKET_FILTER",
    "SOCKET_RCVBUFF",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Netfilter,
    Program(Direction),
    OpenVswitch,
    Queue,
    Route,
    Forward,
    Ipsec,
    Size,
    Neighbour,
    Bridge,
    /// The check of the frame's MAC.
    Frame,
    Socket,
    /// Any of them: a device that is down makes packets die in many places.
    Any,
}

fn is(site: &DropSite, reasons: &[&str], locations: &[&str]) -> bool {
    if site.reason.is_some() { has_reason(site, reasons) } else { site.location_is(locations) }
}

fn has_reason(site: &DropSite, prefixes: &[&str]) -> bool {
    starts_with_any(site.reason.as_deref(), prefixes)
}

fn starts_with_any(name: Option<&str>, prefixes: &[&str]) -> bool {
    name.is_some_and(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
}

impl Stage {
    pub fn fits(self, site: &DropSite) -> bool {
        match self {
            Self::Netfilter => {
                site.reason_is(&["NETFILTER_DROP"])
                    || [&["nf_hook_slow", "nft_do_chain"], QUEUEING, REINJECTING]
                        .iter()
                        .any(|names| site.location_is(names))
            }
            // A netkit has made its packet the receiver's before its programs run.
            Self::Program(Direction::Ingress) => {
                is(
                    site,
                    &["TC_INGRESS", "XDP"],
                    &["__netif_receive_skb_core", "sch_handle_ingress", "do_xdp_generic"],
                ) || site.location_is(&["netkit_xmit"])
            }
            Self::OpenVswitch => starts_with_any(site.location.as_deref(), &["ovs_", "do_execute_actions"]),
            Self::Program(Direction::Egress) => {
                is(site, &["TC_EGRESS"], &["__dev_queue_xmit", "sch_handle_egress"])
            }
            Self::Queue => {
                is(site, &["QDISC_", "CAKE_", "FQ_", "DUALPI2_"], &["__dev_xmit_skb", "__dev_queue_xmit"])
            }
            Self::Route => {
                site.location_is(ROUTING)
                    || has_reason(
                        site,
                        &[
                            "IP_RPFILTER",
                            "IP_INADDRERRORS",
                            "IP_INNOROUTES",
                            "IP_OUTNOROUTES",
                            "IP_LOCAL",
                            "IP_INVALID_",
                        ],
                    )
            }
            Self::Forward => site.location_is(FORWARDING) || site.reason_is(&["IP_INHDR", "IP_TTL_EXCEEDED"]),
            // A policy that waits for keys gives its packets a route that discards them.
            Self::Ipsec => is(site, &["XFRM_POLICY"], &["ip_forward", "ip6_forward", "dst_discard_out"]),
            Self::Size => {
                site.reason_is(&["PKT_TOO_BIG"]) || site.location_is(BY_SIZE) || site.location_is(FORWARDING)
            }
            Self::Neighbour => site.location_is(NEIGHBOUR) || has_reason(site, &["NEIGH_"]),
            Self::Bridge => {
                has_reason(site, &["BRIDGE_", "NO_TX_TARGET"])
                    || (!Self::Netfilter.fits(site)
                        && starts_with_any(site.location.as_deref(), &["br_", "__br_"]))
            }
            Self::Frame => is(site, &["OTHERHOST"], IP_RECEIVE),
            Self::Socket => is(site, REFUSALS, SOCKET_LOOKUP),
            Self::Any => true,
        }
    }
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
    let in_sockets = starts_with_any(site.location.as_deref(), PREFIXES);
    let by_reason = has_reason(site, &["TCP_", "QUEUE_PURGE", "SOCKET_CLOSE"]);
    // TCP asks again for what finds its buffer full.
    let is_harmful = (Stage::Socket.fits(site) && !site.reason_is(&["SOCKET_RCVBUFF"]))
        || site.reason_is(&["XFRM_POLICY"]);
    // A bridge floods what it has not learnt, and every other pod discards its copy.
    let flooded = Stage::Frame.fits(site)
        && place.attachments.first().is_some_and(|veth| veth.device == packet.device)
        && !place.addresses.contains(&packet.tuple.destination.ip());
    // The kernel gives up on the rest of a datagram half a minute or more after its client has.
    let is_stale_fragment = site.reason_is(&["FRAG_REASM_TIMEOUT"])
        || site.location_is(&[
            "ip_expire",
            "ip6_frag_expire",
            "nf_ct_frag6_expire",
            "ip6frag_expire_frag_queue",
        ]);
    flooded || is_stale_fragment || ((in_sockets || by_reason) && !is_harmful)
}

/// A server discards a SYN that it has answered before in the same place as one that it refuses.
pub fn may_be_repeated_syn(packet: &Packet) -> bool {
    let is_unexplained = |site: &DropSite| site.reason.is_none() && site.location_is(SOCKET_LOOKUP);
    packet.has(Packet::SYN) && !packet.reply && packet.drop_site().is_some_and(is_unexplained)
}

pub fn found_no_socket(site: &DropSite) -> bool {
    is(site, &["NO_SOCKET"], SOCKET_LOOKUP)
}

/// Whether a reply came all the way, addressed as it should be, and found the client's socket gone.
pub fn is_unawaited(at: &Sighting, history: &History) -> bool {
    at.namespace == history.place().namespace
        && at.packet.tuple == history.tuple.reversed()
        && at.packet.drop_site().is_some_and(found_no_socket)
}
