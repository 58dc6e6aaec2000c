//! What changed, and who changed it.

use std::fmt::Display;

use crate::{
    host::sysctl_name,
    journal::{Actor, Aspect, Entry, RuleEntry, State},
    network::{Link, Network},
    path::Zone,
    words::{decisions::qdisc_words, route_listing},
};

sentences! {
    change(entry: &Entry, network: &Network, place: Zone) => "{} {place}", change_words(entry, network);
    rule_change(entry: &RuleEntry, place: Zone) =>
        "{} was {} {} {place}", entry.item, if entry.is_addition { "added to" } else { "deleted from" }, entry.holder;
    change_after(what: &crate::words::Sentence, after: impl Display) => "{what}, at some time after {after}";
    unchanged_since(start: impl Display) => "probe has seen no change to this since it started, at {start}";
    journal_has_gap(end: impl Display) =>
        "probe's journal of changes has a gap until {end}, and has no change to this since";
    seen_at_work(actor: &Actor) => "{} was seen to make this change", culprit(actor);

    // Advice
    stop_actor(actor: &Actor) => "Unless that change was meant, keep {} from making it again.", culprit(actor);
}

/// Whoever runs a mere tool is the one to look at.
fn culprit(Actor { process, parent, owner, .. }: &Actor) -> String {
    const TOOLS: [&str; 6] = ["ip", "tc", "nft", "bridge", "sysctl", "ethtool"];
    let is_tool = TOOLS.contains(&process.as_str())
        || process.starts_with("iptables")
        || process.starts_with("ip6tables");
    let owner = owner.as_ref().map(|owner| format!(" in {owner}")).unwrap_or_default();
    format!("{}{owner}", if is_tool { parent } else { process })
}

fn change_words(Entry { old, new, .. }: &Entry, network: &Network) -> String {
    match (old.as_ref().map(|old| words(old, network)), new.as_ref().map(|new| words(new, network))) {
        (Some((name, old)), Some((_, new))) => format!("{name} was changed from {old} to {new}"),
        (Some((name, old)), None) => format!("{name}, {old}, was deleted"),
        (None, Some((name, new))) => format!("{name} was set to {new}"),
        (None, None) => String::new(),
    }
}

/// Its name, and its value.
fn words(state: &State, network: &Network) -> (String, String) {
    match state {
        State::Link(aspect, link) => {
            let (name, value) = link_words(*aspect, link, network);
            (format!("the {name} of {}", link.name), value)
        }
        State::Address(device, address) => {
            (format!("an address of {}", network.name_of(*device)), address.to_string())
        }
        State::Route(route) => {
            let device = route.device.map(|device| network.name_of(device));
            (
                format!("the route to {}", route.destination),
                format!("`{}`", route_listing(route, device.as_deref())),
            )
        }
        State::PolicyRule(rule) => ("a policy rule".to_owned(), format!("`{rule}`")),
        State::Neighbour(entry) => (
            format!("the neighbour {} on {}", entry.address, network.name_of(entry.device)),
            entry.mac.unwrap_or_default().to_string(),
        ),
        State::Qdisc(device, qdisc) => {
            (format!("a qdisc of {}", network.name_of(*device)), qdisc_words(qdisc))
        }
        State::Filter(device, filter) => {
            (format!("a filter of {}", network.name_of(*device)), format!("`{filter}`"))
        }
        State::Ipsec(policy) => ("an IPsec policy".to_owned(), format!("`{policy}`")),
        State::Sysctl(key, value) => (sysctl_name(key), value.to_string()),
    }
}

fn link_words(aspect: Aspect, link: &Link, network: &Network) -> (&'static str, String) {
    let flags = &link.flags;
    match aspect {
        Aspect::Mac => ("MAC", link.mac.unwrap_or_default().to_string()),
        Aspect::Up => ("state", if link.up { "up" } else { "down" }.to_owned()),
        Aspect::Mtu => ("MTU", link.mtu.to_string()),
        Aspect::Master => ("master", link.master.map_or("none".to_owned(), |master| network.name_of(master))),
        Aspect::Flags => {
            let port_state = format!("state {}", flags.port_state.unwrap_or_default());
            let group = format!("group {}", flags.group);
            let set = [
                (flags.group != 0, group.as_str()),
                (flags.no_arp, "arp off"),
                (flags.xdp.is_some(), "xdp"),
                (link.hairpin == Some(true), "hairpin on"),
                (flags.port_state.is_some(), &port_state),
                (flags.isolated, "isolated on"),
                (flags.no_flood, "flood off"),
                (flags.no_multicast_flood, "mcast_flood off"),
                (flags.no_broadcast_flood, "bcast_flood off"),
                (flags.locked, "locked on"),
                (flags.proxy_arp, "proxy_arp on"),
                (flags.filters_vlans, "vlan_filtering 1"),
                (flags.calls_netfilter, "nf_call_iptables 1"),
            ];
            let names: Vec<&str> =
                set.into_iter().filter(|(is_set, _)| *is_set).map(|(_, name)| name).collect();
            (
                "set of flags",
                if names.is_empty() { "the default".to_owned() } else { format!("`{}`", names.join(", ")) },
            )
        }
    }
}
