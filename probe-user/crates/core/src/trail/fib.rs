//! The kernel's choice of a route: the policy rules in order, and the longest prefix in each one's table.

use std::{borrow::Cow, cmp::Reverse, net::IpAddr};

use probe_model::{
    network::{LOCAL_TABLE, MAIN_TABLE, Network, PolicyRule, Route, RouteKind, Selector},
    trail::{PassedOver, Routing},
};

const MAX_POSSIBILITIES: usize = 16;

/// Every routing that the packet may have got, the likeliest first. There is at least one.
pub fn possibilities(network: &Network, packet: &Selector) -> Vec<Routing> {
    let destination = packet.destination;
    let is_owned = destination.is_loopback() || network.owner_of(destination).is_some();
    let routing = |rule: &PolicyRule, route: Option<Route>| Routing {
        destination,
        rule: Some(rule.clone()),
        device: route.as_ref().and_then(|route| route.device).map(|device| network.name_of(device)),
        is_to_loopback: route
            .as_ref()
            .filter(|route| route.kind == RouteKind::Unicast)
            .and_then(|route| network.link(route.device?))
            .is_some_and(|link| link.loopback),
        borrows_source: route.as_ref().and_then(|route| route.options.source.zip(route.device)).is_some_and(
            |(source, device)| network.owner_of(source).is_none_or(|owner| owner.index != device),
        ),
        route,
        is_owned,
        passed_over: None,
        unused_tables: Vec::new(),
    };
    let (mut doubtful, mut passed_over, mut resume_at) = (Vec::new(), None, 0);
    for rule in rules(network, destination).iter() {
        let matches = rule.matches(packet);
        if matches == Some(false) || rule.priority < resume_at {
            continue;
        }
        let mut routes = best_routes(network, rule.table, packet);
        // The packet's TOS is not known.
        let by_tos = network.routes.iter().filter(|route| {
            route.options.tos.is_some()
                && route.table == rule.table
                && route.destination.contains(&destination)
        });
        doubtful.extend(by_tos.map(|route| routing(rule, Some(route.clone()))));
        let is_suppressed = |route: &Route| {
            let group = route.device.and_then(|device| network.link(device)).map(|link| link.flags.group);
            route.kind == RouteKind::Unicast
                && (rule.suppresses.is_some_and(|length| u32::from(route.destination.prefix_len()) <= length)
                    || (group.is_some() && rule.suppresses_group == group))
        };
        let found = match routes.first() {
            _ if rule.discards.is_some() => vec![routing(rule, None)],
            _ if let Some(priority) = rule.goto.filter(|_| matches == Some(true)) => {
                (resume_at, passed_over) = (priority, Some(PassedOver::Rule(rule.clone())));
                continue;
            }
            Some(route) if is_suppressed(route) => {
                passed_over = Some(PassedOver::Rule(rule.clone()));
                continue;
            }
            Some(route) if route.kind == RouteKind::Throw => {
                passed_over = Some(PassedOver::Throw(routes.swap_remove(0)));
                continue;
            }
            _ => routes.into_iter().map(|route| routing(rule, Some(route))).collect(),
        };
        if matches == Some(true) && !found.is_empty() {
            return found.into_iter().chain(doubtful).take(MAX_POSSIBILITIES).collect();
        }
        doubtful.extend(found);
    }
    let covering = network
        .routes
        .iter()
        .filter(|route| route.kind == RouteKind::Unicast && route.destination.contains(&destination));
    let mut unused_tables: Vec<u32> = covering.map(|route| route.table).collect();
    unused_tables.dedup();
    let none = Routing {
        destination,
        rule: None,
        route: None,
        device: None,
        is_owned,
        is_to_loopback: false,
        borrows_source: false,
        passed_over,
        unused_tables,
    };
    [none].into_iter().chain(doubtful).take(MAX_POSSIBILITIES).collect()
}

pub fn likeliest(network: &Network, packet: &Selector) -> Routing {
    possibilities(network, packet).swap_remove(0)
}

/// A kernel without policy routing lists no rules, and behaves as with these.
fn rules(network: &Network, like: IpAddr) -> Cow<'_, [PolicyRule]> {
    let ipv6 = like.is_ipv6();
    if network.rules.iter().any(|rule| rule.ipv6 == ipv6) {
        return network.rules.as_slice().into();
    }
    [(0, LOCAL_TABLE), (32766, MAIN_TABLE)]
        .map(|(priority, table)| PolicyRule { ipv6, priority, table, ..PolicyRule::default() })
        .to_vec()
        .into()
}

/// More than one only for a multipath route.
fn best_routes(
    network: &Network,
    table: u32,
    &Selector { source, destination, .. }: &Selector,
) -> Vec<Route> {
    let owner = network
        .owner_of(destination)
        .or_else(|| network.links.iter().find(|link| link.loopback && link.up && destination.is_loopback()));
    if let Some(link) = owner.filter(|_| table == LOCAL_TABLE) {
        return vec![Route {
            kind: RouteKind::Local,
            ..Route::new(destination.into(), table, link.index, None)
        }];
    }
    let covering = || {
        network.routes.iter().filter(|route| {
            let is_for_it =
                route.options.tos.is_none() && route.options.from.is_none_or(|from| from.contains(&source));
            route.table == table && route.destination.contains(&destination) && is_for_it
        })
    };
    let rank = |route: &Route| {
        let from = route.options.from.map(|from| from.prefix_len());
        (
            Reverse((route.destination.prefix_len(), from)),
            route.options.metric,
            Reverse(route.options.preference),
        )
    };
    match covering().min_by_key(|route| rank(route)) {
        Some(best) if best.options.is_multipath => {
            covering().filter(|route| rank(route) == rank(best)).cloned().collect()
        }
        best => best.into_iter().cloned().collect(),
    }
}

#[cfg(test)]
mod tests {
    use probe_model::{event::Protocol, network::RouteOptions};

    use super::*;
    use crate::fixtures::*;

    fn outcomes(change: impl FnOnce(&mut Network)) -> Vec<(Option<RouteKind>, Option<u32>)> {
        let mut network = node();
        network.rules = rules(&network, NODE_IP).into_owned();
        change(&mut network);
        network.rules.sort_by_key(|rule| rule.priority);
        let packet = Selector {
            source: POD_IP,
            destination: ENDPOINT.ip(),
            transport: Some((Protocol::Tcp, 40000, 6443)),
            mark: None,
            input: "eni1",
        };
        possibilities(&network, &packet).iter().map(|routing| (routing.kind(), routing.output())).collect()
    }

    #[test]
    fn rules_are_taken_in_order_and_a_doubtful_one_adds_a_possibility() {
        let by_uplink = (Some(RouteKind::Unicast), Some(UPLINK));
        let rule =
            |rule: PolicyRule| outcomes(|network| network.rules.push(PolicyRule { priority: 5, ..rule }));
        let prohibit = PolicyRule { discards: Some(RouteKind::Prohibit), ..PolicyRule::default() };
        assert_eq!(
            rule(PolicyRule { destination_ports: Some((6443, 6443)), ..prohibit.clone() }),
            [(Some(RouteKind::Prohibit), None)]
        );
        assert_eq!(rule(PolicyRule { destination_ports: Some((53, 53)), ..prohibit.clone() }), [by_uplink]);
        assert_eq!(
            rule(PolicyRule { mark: Some((1, 1)), ..prohibit }),
            [by_uplink, (Some(RouteKind::Prohibit), None)]
        );
        assert_eq!(rule(PolicyRule { table: 7, ..PolicyRule::default() }), [by_uplink]);
        assert_eq!(rule(PolicyRule { goto: Some(40_000), ..PolicyRule::default() }), [(None, None)]);
    }

    #[test]
    fn a_route_counts_only_for_its_source_and_the_preferred_router_wins() {
        let by_uplink = (Some(RouteKind::Unicast), Some(UPLINK));
        let with = |options: RouteOptions| Route {
            kind: RouteKind::Prohibit,
            options,
            ..route("192.0.2.20/32", 0, None)
        };
        let from = |range: &str| with(RouteOptions { from: range.parse().ok(), ..RouteOptions::default() });
        assert_eq!(outcomes(|network| network.routes.push(from("203.0.113.0/24"))), [by_uplink]);
        assert_eq!(
            outcomes(|network| network.routes.push(from("198.51.100.0/24"))),
            [(Some(RouteKind::Prohibit), None)]
        );
        let low = with(RouteOptions { preference: -1, ..RouteOptions::default() });
        assert_eq!(
            outcomes(|network| network.routes.extend([low, route("192.0.2.20/32", UPLINK, None)])),
            [by_uplink]
        );
    }

    #[test]
    fn a_throw_route_ends_its_table_and_an_own_address_comes_first() {
        let throw = Route { kind: RouteKind::Throw, ..route("192.0.2.20/32", 0, None) };
        assert_eq!(outcomes(|network| network.routes.push(throw)), [(None, None)]);
        assert_eq!(
            outcomes(|network| network.links[1].addresses.push(ENDPOINT.ip().into())),
            [(Some(RouteKind::Local), None)]
        );
    }
}
