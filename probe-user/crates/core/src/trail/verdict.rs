//! In which netfilter hook a packet was dropped, and by which rules it may have been.

use probe_model::{
    event::{DropSite, Entry, Packet, Protocol},
    network::Network,
};
use probe_netfilter::chains::{Action, Backend, Ending, Hook, Interface, Subject, Walk};

use super::stage::QUEUEING;

/// The functions that run each of IP's hooks.
const CALLERS: [(Hook, &[&str]); 5] = [
    (
        Hook::Prerouting,
        &[
            "ip_rcv",
            "ipv6_rcv",
            "ip_sublist_rcv",
            "ip6_sublist_rcv",
            "br_nf_pre_routing",
            "br_nf_pre_routing_ipv6",
        ],
    ),
    (Hook::Input, &["ip_local_deliver", "ip6_input"]),
    (Hook::Forward, &["ip_forward", "ip6_forward", "br_nf_forward_ip", "br_nf_forward"]),
    (Hook::Output, &["__ip_local_out", "ip_local_out", "__ip6_local_out", "ip6_local_out", "ip6_xmit"]),
    (Hook::Postrouting, &["ip_output", "ip6_output", "br_nf_post_routing"]),
];

/// The hooks in which the drop may have been, the likeliest first, and whether they are the bridge's own.
///
/// The stack tells that at no cost to other packets. Where a tail call hides the caller, or there are no
/// symbols, the packet's state does.
fn hooks_of(site: &DropSite, packet: &Packet, network: &Network) -> (Vec<Hook>, bool) {
    let mut callers = site
        .callers
        .iter()
        .map(String::as_str)
        .skip_while(|name| !name.starts_with("nft_do_chain") && *name != "nf_hook_slow");
    let is_within_hook =
        |name: &&str| name.starts_with("nf_hook") || name.starts_with("nft_") || name.starts_with("nf_nat");
    let inner: Vec<&str> = callers.clone().take_while(is_within_hook).collect();
    let caller = callers.find(|name| !is_within_hook(name)).unwrap_or_default();
    let by_caller = CALLERS.iter().find(|(_, names)| names.contains(&caller)).map(|(hook, _)| *hook);
    let is_loopback = |device| network.link(device).is_some_and(|link| link.loopback);
    if inner.contains(&"nft_do_chain_bridge")
        || (by_caller.is_none() && caller.trim_start_matches('_').starts_with("br_"))
    {
        return (Hook::IP.into(), true);
    }
    let hooks = match (caller, by_caller, packet.routed_to) {
        ("__netif_receive_skb_core", ..) => vec![Hook::Ingress],
        ("__dev_queue_xmit", ..) => vec![Hook::Egress],
        (_, Some(hook), _) => vec![hook],
        (.., 0) => vec![Hook::Prerouting, Hook::Ingress],
        _ if packet.device == 0 => vec![Hook::Output],
        (.., device) if is_loopback(device) && packet.ingress != 0 => vec![Hook::Input],
        (.., device) if device == packet.device && device != packet.ingress => {
            vec![Hook::Postrouting, Hook::Egress]
        }
        _ => vec![Hook::Forward, Hook::Postrouting],
    };
    (hooks, false)
}

pub fn subject(packet: &Packet, hook: Hook, bridged: bool, network: &Network) -> Subject {
    let interface = |index| {
        let link = if bridged || matches!(hook, Hook::Ingress | Hook::Egress) {
            network.link(index)
        } else {
            network.routing_link(index)
        };
        link.map(|link| Interface { index: link.index, name: link.name.clone() })
    };
    let (input, output) = match hook {
        Hook::Prerouting | Hook::Input | Hook::Ingress => {
            (interface(packet.device), Some(Interface::default()))
        }
        Hook::Forward if bridged => (interface(packet.ingress), interface(packet.device)),
        Hook::Forward => (interface(packet.ingress), interface(packet.routed_to)),
        Hook::Output => (Some(Interface::default()), interface(packet.routed_to)),
        Hook::Postrouting | Hook::Egress => (None, interface(packet.device)),
    };
    // A tunnel's outer packet is what the rules saw.
    let outer = packet.tunnel();
    let tuple = outer.unwrap_or(packet.tuple);
    // A reply that conntrack could not match to its request is a new flow to the rules.
    let starts_its_entry = packet.tracking.entry().is_some_and(|entry| !entry.has(Entry::CONFIRMED));
    Subject {
        hook,
        bridged,
        protocol: if outer.is_some() { Protocol::Udp } else { packet.protocol },
        tuple,
        reply: packet.reply && outer.is_none() && !starts_its_entry,
        tcp_flags: if outer.is_some() { 0 } else { packet.tcp_flags },
        ttl: outer.is_none().then_some(packet.ttl),
        length: outer.is_none().then_some(packet.length),
        mark: Some(packet.mark),
        input,
        output,
        tracking: packet.tracking,
        source_is_local: network.owner_of(tuple.source.ip()).is_some(),
        destination_is_local: network.owner_of(tuple.destination.ip()).is_some(),
        discovery: None,
        from_priority: None,
    }
}

/// An ending that could have been the drop.
#[derive(Clone, Copy)]
pub struct Suspect<'a> {
    pub walk: &'a Walk,
    pub ending: &'a Ending,
}

/// The drop did happen, so if only one remains, that is it.
pub fn suspects<'a>(walks: &'a [Walk], site: &DropSite) -> Vec<Suspect<'a>> {
    let in_nftables = site.location_is(&["nft_do_chain"]);
    let fits = |action: Action| match action {
        Action::Queue(_) => !in_nftables && !site.location_is(&["nf_hook_slow"]),
        _ => action.may_discard() && !site.location_is(QUEUEING),
    };
    let mut found = Vec::new();
    for walk in walks.iter().filter(|walk| !in_nftables || walk.base.backend == Backend::Nftables) {
        found.extend(
            walk.endings.iter().filter(|ending| fits(ending.action)).map(|ending| Suspect { walk, ending }),
        );
        if walk.complete && walk.endings.iter().all(|ending| ending.action.discards()) {
            break;
        }
    }
    let has_counted =
        |suspect: &Suspect| suspect.ending.rule.as_ref().is_none_or(|rule| rule.packets != Some(0));
    if found.iter().any(has_counted) {
        found.retain(has_counted);
    }
    found
}

/// The first of the possible hooks that has a rule or policy that could have done it; else the likeliest.
pub fn locate<'a, E>(
    packet: &Packet,
    site: &DropSite,
    network: &Network,
    ask: impl Fn(&Subject) -> Result<&'a [Walk], E>,
) -> Result<(Subject, &'a [Walk]), E> {
    let (hooks, bridged) = hooks_of(site, packet, network);
    let mut likeliest = None;
    for hook in &hooks {
        // Rules in this hook may have changed the mark after testing it.
        for mark in [Some(packet.mark), None] {
            let subject = Subject { mark, ..subject(packet, *hook, bridged, network) };
            let walks = ask(&subject)?;
            if !suspects(walks, site).is_empty() {
                return Ok((subject, walks));
            }
            likeliest.get_or_insert(walks);
        }
    }
    Ok((subject(packet, hooks[0], bridged, network), likeliest.unwrap_or_default()))
}
