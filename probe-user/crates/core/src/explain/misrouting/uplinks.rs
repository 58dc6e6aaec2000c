//! A request that left by one uplink with an address of another's.

use std::net::IpAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::Packet,
    host::Topic,
    lookup::HostSetting,
    network::{Link, MAIN_TABLE, Network, PolicyRule, Route},
    words::{Sentence, fault, say},
};

use super::{Choice, TO_POD_PRIORITY, default_route};
use crate::{
    explain::{Diagnoser, MaybeDiagnosis, remedy::rule_words},
    facts::Pending,
};

/// The VPC CNI's rules for what it has marked to leave the VPC, and for the rest of a pod's traffic.
const MARK_PRIORITY: u32 = 1024;
const FROM_POD_PRIORITY: u32 = 1536;
const LEAVES_THE_VPC: u32 = 0x80;

impl<'a> Diagnoser<'a> {
    /// The route of the uplink that owns the source address, and how that is known.
    fn owners_route(
        &self,
        source: IpAddr,
        used: &Link,
        network: &'a Network,
    ) -> Result<Option<(&'a Route, Option<Sentence>)>, Pending> {
        let veth = self.inward_link(self.node(), network).filter(|_| source == self.client_address());
        if let Some(veth) = veth
            && let Some(quote) = self.try_ask(HostSetting { topic: Topic::EniTable(veth.name.clone()) })?
        {
            let of_table = |route: &&Route| {
                route.is_default()
                    && route.destination.contains(&source)
                    && quote.value == route.table.to_string()
            };
            return Ok(network.routes.iter().find(of_table).map(|route| (route, Some(say::quoted(quote)))));
        }
        let owner = match network.owner_of(source) {
            Some(owner) => network.uplinks().find(|link| link.index == owner.index),
            None => network
                .uplinks()
                .find(|link| network.is_on_link(link, source))
                .filter(|_| !network.is_on_link(used, source)),
        };
        Ok(owner.and_then(|owner| default_route(network, owner, source)).map(|route| (route, None)))
    }

    pub(super) fn source_of_another(
        &self,
        left: &Packet,
        used: &Link,
        network: &'a Network,
        choice: Choice,
    ) -> MaybeDiagnosis {
        let (node, source, client) = (self.node(), left.tuple.source.ip(), self.client_address());
        let Some((route, known_by)) =
            self.owners_route(source, used, network)?.filter(|(route, _)| route.device != Some(used.index))
        else {
            return Ok(None);
        };
        let destination = left.tuple.destination.ip();
        let fault = fault::Misrouted::new().interface(&used.name).table(route.table);
        let owner = network.name_of(route.device.unwrap_or_default());
        let diagnosis = Diagnosis::inferred(fault.clone())
            .proof(say::left_by_another_uplink(source, &owner, used))
            .proofs(known_by);
        if choice.table == route.table {
            let advice = say::give_each_a_table();
            return Ok(Some(diagnosis.advise(advice)));
        }
        let is_marked = |rule: &PolicyRule| rule.mark.is_some_and(|(value, _)| value == LEAVES_THE_VPC);
        let lacks_mark_rule =
            self.settings.node.networking.cni == "aws-cni" && !network.rules.iter().any(is_marked);
        let in_main = PolicyRule { table: MAIN_TABLE, ..PolicyRule::default() };
        let by_mark = PolicyRule { mark: Some((LEAVES_THE_VPC, LEAVES_THE_VPC)), ..in_main.clone() };
        if source != client && left.mark & LEAVES_THE_VPC != 0 && lacks_mark_rule {
            let step = self.add_policy_rule(node, by_mark.clone(), choice.ahead(MARK_PRIORITY));
            return Ok(Some(diagnosis.of(fault.missing_rule(rule_words(&by_mark))).step(step)));
        }
        let (whole, priority) = (
            PolicyRule { from: Some(client.into()), table: route.table, ..PolicyRule::default() },
            choice.ahead(FROM_POD_PRIORITY),
        );
        let is_missing = source == client
            && network.rule_to(route.table, &self.selector(node, network, destination, 0)).is_none();
        let diagnosis =
            if is_missing { diagnosis.of(fault.missing_rule(rule_words(&whole))) } else { diagnosis };
        // Elsewhere, or ahead of the VPC CNI's other rules, the whole rule would take traffic that works today.
        if !(is_missing && self.settings.node.networking.cni == "aws-cni" && priority == FROM_POD_PRIORITY) {
            let narrow = PolicyRule { to: Some(destination.into()), ..whole };
            return Ok(Some(diagnosis.step(self.add_policy_rule(node, narrow, priority))));
        }
        let is_local_pod = |route: &&Route| {
            let is_host_route = route.table == MAIN_TABLE
                && route.destination.prefix_len() == route.destination.max_prefix_len();
            let device = route.device.and_then(|device| network.link(device));
            is_host_route && route.gateway.is_none() && device.is_some_and(|link| link.kind == "veth")
        };
        let mut pods = network.routes.iter().filter(is_local_pod);
        let lacks_pod_rules =
            pods.any(|pod| !network.rules.iter().any(|rule| rule.to == Some(pod.destination)));
        let to_pods = PolicyRule { suppresses: Some(if source.is_ipv4() { 31 } else { 127 }), ..in_main };
        Ok(Some(
            diagnosis
                .steps(lacks_pod_rules.then(|| self.add_policy_rule(node, to_pods, TO_POD_PRIORITY)))
                .steps(
                    (lacks_mark_rule && source.is_ipv4())
                        .then(|| self.add_policy_rule(node, by_mark.clone(), MARK_PRIORITY)),
                )
                .step(self.add_policy_rule(node, whole, priority)),
        ))
    }
}
