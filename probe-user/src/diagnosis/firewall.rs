//! A drop in a netfilter hook: which rule was it, or was it conntrack's own doing?

use super::{Inquiry, first_of};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::{DropSite, Packet, Protocol, Tracking, Tuple},
        finding::Diagnosis,
        firewall::{Backend, BaseChain, Ending, Hook, Interface, Subject, Walk, plain},
        lookup::RulesFor,
        network::Network,
        story::Sighting,
    },
};

const MAX_CANDIDATES_SHOWN: usize = 5;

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

fn subject(packet: &Packet, hook: Hook, bridged: bool, network: &Network) -> Subject {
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
    Subject {
        hook,
        bridged,
        protocol: if outer.is_some() { Protocol::Udp } else { packet.protocol },
        tuple,
        reply: packet.reply && outer.is_none(),
        tcp_flags: if outer.is_some() { 0 } else { packet.tcp_flags },
        ttl: outer.is_none().then_some(packet.ttl),
        length: outer.is_none().then_some(packet.length),
        mark: Some(packet.mark),
        input,
        output,
        tracking: packet.tracking,
        source_is_local: network.owner_of(tuple.source.ip()).is_some(),
        destination_is_local: network.owner_of(tuple.destination.ip()).is_some(),
    }
}

/// The endings that could have been this drop. It did happen, so if only one remains, that is it.
fn suspects<'a>(walks: &'a [Walk], site: &DropSite) -> Vec<(&'a Walk, &'a Ending)> {
    let in_nftables = site.location_is(&["nft_do_chain"]);
    let mut found = Vec::new();
    for walk in walks.iter().filter(|walk| !in_nftables || walk.base.backend == Backend::Nftables) {
        found.extend(
            walk.endings.iter().filter(|ending| ending.action.discards()).map(|ending| (walk, ending)),
        );
        if walk.complete && walk.endings.iter().all(|ending| ending.action.discards()) {
            break;
        }
    }
    let has_counted =
        |(_, ending): &(&Walk, &Ending)| ending.rule.as_ref().is_none_or(|rule| rule.packets != Some(0));
    if found.iter().any(has_counted) {
        found.retain(has_counted);
    }
    found
}

fn describe(base: &BaseChain, ending: &Ending) -> String {
    let table = base.iptables_tool().map_or(format!("nft {} {}", base.family.id(), base.table), |tool| {
        format!("{tool} -t {}", base.table)
    });
    let Some(rule) = &ending.rule else {
        return format!("{table}: the policy of {} is drop, and no rule accepts it", base.name);
    };
    let comment = rule.comment.as_ref().map(|comment| format!(" \"{comment}\"")).unwrap_or_default();
    let route = if ending.via.is_empty() { String::new() } else { format!(" (from {})", base.name) };
    format!("{table}: rule {} of {}{route}: {}{comment}", rule.position, rule.chain, rule.text)
}

fn is_missing_endpoints(ending: &Ending) -> bool {
    ending.via.iter().any(|step| step == "@no-endpoint-services")
        || ending
            .rule
            .as_ref()
            .and_then(|rule| rule.comment.as_ref())
            .is_some_and(|comment| comment.ends_with("has no endpoints"))
}

impl<'a> Inquiry<'a> {
    pub(super) fn iptables(&self) -> &'static str {
        if self.story.target.address.is_ipv4() { "iptables" } else { "ip6tables" }
    }

    /// The first of the possible hooks that has a rule or policy that could have done it; else the likeliest.
    fn locate(
        &self,
        at: &Sighting,
        site: &DropSite,
        network: &Network,
    ) -> Result<(Subject, &'a [Walk]), Pending> {
        let (hooks, bridged) = hooks_of(site, &at.packet, network);
        for hook in &hooks {
            // Rules in this hook may have changed the mark after testing it.
            for mark in [Some(at.packet.mark), None] {
                let subject = Subject { mark, ..subject(&at.packet, *hook, bridged, network) };
                let walks =
                    self.ask(RulesFor { namespace: at.namespace, subject: Box::new(subject.clone()) })?;
                if let Some(walks) = walks.filter(|walks| !suspects(walks, site).is_empty()) {
                    return Ok((subject, walks));
                }
            }
        }
        Ok((subject(&at.packet, hooks[0], bridged, network), &[]))
    }

    pub(super) fn netfilter(&self, at: &Sighting, site: &DropSite) -> Result<Diagnosis, Pending> {
        let unknown = Network::default();
        let network = self.network(at.namespace)?.unwrap_or(&unknown);
        let (subject, walks) = self.locate(at, site, network)?;
        let found = suspects(walks, site);
        let with_fate = |ruling: super::Ruling| {
            ruling.map(|found| found.map(|diagnosis| diagnosis.proof(self.fate(at, site))))
        };
        let is_certain =
            |(walk, _): &(&Walk, &Ending)| walk.endings.iter().all(|ending| ending.action.discards());
        if !site.location_is(&["nft_do_chain"]) && !subject.bridged {
            if subject.hook.is_entrance()
                && !found.iter().any(|suspect| is_certain(suspect) && suspect.0.base.precedes_conntrack())
            {
                first_of!(with_fate(self.table_full(at)));
            }
            if matches!(subject.hook, Hook::Postrouting | Hook::Input) && !found.iter().any(is_certain) {
                first_of!(with_fate(self.insert_failed(at)));
            }
            if matches!(subject.hook, Hook::Input | Hook::Output)
                && !at.packet.reply
                && !found.iter().any(is_certain)
            {
                first_of!(with_fate(self.empty_virtual_server()));
            }
        }
        if subject.hook == Hook::Output && !found.iter().any(is_certain) {
            first_of!(self.unroutable_after_nat(at, site));
        }
        let Some(&(walk, ending)) = found.first() else {
            return Ok(self.unexplained(at, site).proof(format!(
                "that was in netfilter's {} hook, but no rule that is there now drops it",
                subject.hook.id()
            )));
        };
        let rule = describe(&walk.base, ending);
        if found.iter().all(|(_, ending)| is_missing_endpoints(ending)) {
            return Ok(self.list_endpoints(
                Diagnosis::observed(Cause::ServiceNoEndpoints).proof(rule).proof(self.fate(at, site)),
            ));
        }
        if at.packet.tracking == Tracking::Absent && !walk.base.precedes_conntrack() {
            first_of!(with_fate(self.invalid(at).map(|found| found.map(|invalid| invalid.proof(&rule)))));
        }
        let is_known = found.len() == 1 && at.namespace == self.node();
        let origin =
            is_known.then(|| self.firewall_origin(walk, ending, walks, &rule)).transpose()?.flatten();
        Ok(Diagnosis { origin, ..self.blame(at, &subject, &found).proof(self.fate(at, site)) })
    }

    fn blame(&self, at: &Sighting, subject: &Subject, found: &[(&Walk, &Ending)]) -> Diagnosis {
        let (Walk { base, .. }, ending) = found[0];
        let one_chain = found.iter().all(|(walk, _)| walk.base == *base);
        let mut diagnosis = if one_chain {
            Diagnosis::observed(Cause::FirewallDrop)
        } else {
            Diagnosis::inferred(Cause::FirewallDrop)
        }
        .detail("backend", base.backend.id())
        .detail("table", base.table.as_str())
        .detail("hook", base.hook.id())
        .detail("chain", base.name.as_str());
        let texts: Vec<String> = found
            .iter()
            .take(MAX_CANDIDATES_SHOWN)
            .map(|(walk, ending)| describe(&walk.base, ending))
            .collect();
        diagnosis = match (found.len(), &ending.rule) {
            (1, Some(rule)) => diagnosis
                .detail("rule", rule.text.as_str())
                .detail("rule_chain", rule.chain.as_str())
                .detail("comment", rule.comment.clone())
                .proofs(texts),
            (1, None) => diagnosis.detail("policy", "drop").proofs(texts),
            _ => diagnosis
                .detail("candidates", texts.clone())
                .proofs(texts.iter().map(|text| format!("candidate: {text}"))),
        };
        let mut bases: Vec<&BaseChain> = found.iter().map(|(walk, _)| &walk.base).collect();
        bases.dedup();
        let commands = bases.into_iter().take(MAX_CANDIDATES_SHOWN).flat_map(|base| allow(base, subject));
        diagnosis.commands(commands.map(|command| self.run_in(at.namespace, &command)))
    }
}

/// Rules that let this one conversation through `base`, and nothing else.
pub(super) fn allow(base: &BaseChain, subject: &Subject) -> Vec<String> {
    let (Some(table), Some(chain)) = (plain(&base.table), plain(&base.name)) else { return Vec::new() };
    let seen = subject.tuple_at(base);
    // The server's port is the fixed one. A tunnel's is its destination in both directions.
    let server_is_source = subject.reply;
    let mut ways = vec![(seen, server_is_source)];
    if base.hook == Hook::Forward {
        ways.push((seen.reversed(), !server_is_source));
    }
    let rule = |(Tuple { source, destination }, from_server): (Tuple, bool)| {
        let (side, port) = if from_server { ("sport", source.port()) } else { ("dport", destination.port()) };
        let (protocol, from, to) = (subject.protocol.name(), source.ip(), destination.ip());
        let ip = if from.is_ipv4() { "ip" } else { "ip6" };
        match base.iptables_tool() {
            Some(tool) => format!(
                "{tool} -t {table} -I {chain} -s {from} -d {to} -p {protocol} --{side} {port} -j ACCEPT"
            ),
            None => format!(
                "nft insert rule {} {table} {chain} {ip} saddr {from} {ip} daddr {to} {protocol} {side} {port} accept",
                base.family.id()
            ),
        }
    };
    ways.into_iter().map(rule).collect()
}
