//! Blames the first block on the way through the VPC, or says that there is none.

use std::{net::SocketAddr, sync::Arc};

use probe_model::{
    diagnosis::Diagnosis,
    ec2::{Lead, VpcTrail},
    words::{Fault, Sentence, fault, say},
};
use probe_vpc::{
    AclVerdict, Answers, CheckVerdict, DEFAULT_RULE, Decided, Departure, End, GroupVerdict, Hop, Leg,
    RouteVerdict, Unread, Walk,
};

use super::{Wanted, steps};

pub fn revise(
    alone: &Diagnosis,
    lead: &Lead,
    instance: &str,
    answers: &Answers,
) -> Result<Diagnosis, Wanted> {
    let walk = match &lead.departure {
        Some(departure) => probe_vpc::walk(answers, instance, departure)?,
        None => Walk { unread: vec![Unread::Tunnel], ..Walk::default() },
    };
    // The other node may have shown that one half got through, whatever the VPC says today.
    let culprit = walk.hops.iter().position(|hop| hop.blocks() && lead.lost.is_none_or(|leg| leg == hop.leg));

    let diagnosis = match (lead.departure.as_ref().filter(|_| !walk.hops.is_empty()), culprit) {
        (None, _) => alone.clone(),
        (Some(departure), Some(culprit)) => {
            let named = name(&walk.hops[culprit], lead.endpoint, departure)
                .steps(steps::cure(&walk, lead, departure));
            let Diagnosis { trail, server, evidence, ec2, .. } = alone.clone();
            Diagnosis { trail, server, evidence, ec2, ..named }.closing_proofs(blocked(&walk, culprit))
        }
        (Some(departure), None) => cleared(alone.clone(), &walk, departure),
    };
    Ok(Diagnosis { vpc: Some(Arc::new(VpcTrail { walk, culprit })), ..diagnosis })
}

fn name(hop: &Hop, endpoint: SocketAddr, departure: &Departure) -> Diagnosis {
    let inferred = |fault: Fault| Diagnosis::inferred(fault);
    match &hop.what {
        Decided::Groups { groups, direction, .. } => {
            inferred(fault::SecurityGroup::new(endpoint, groups.clone(), direction.id()).into())
                .summed_up(say::groups_lack(hop.leg, departure.is_tunnel))
                .deliberate()
        }
        Decided::Acl { acl, direction, verdict, .. } => {
            let (rule, advice) = match verdict {
                AclVerdict::Denies(entry) => (entry.number, Some(say::rule_is_meant())),
                _ => (DEFAULT_RULE, steps::is_to_client_port(hop, departure).then(say::acl_keeps_no_state)),
            };
            inferred(fault::NetworkAcl::new(endpoint, acl, rule, direction.id()).into())
                .summed_up(say::acl_denies(hop.leg))
                .advise(advice)
                .deliberate()
        }
        Decided::Route { table, verdict, .. } => inferred(fault::VpcRoute::new(endpoint, table).into())
            .advise(match verdict {
                RouteVerdict::Blackhole => Some(say::mend_blackhole()),
                RouteVerdict::NoPublicAddress => Some(say::get_a_public_address()),
                RouteVerdict::Loop => Some(say::move_the_gateway()),
                _ => (hop.leg == Leg::Reply).then(|| say::route_the_reply(hop.packet.destination)),
            }),
        Decided::Check { interface, direction, verdict } => {
            inferred(fault::SourceDestCheck::new(endpoint, interface).into()).advise(match verdict {
                CheckVerdict::Discards { is_routed: true, .. } => None,
                CheckVerdict::Discards { holder: Some(holder), .. } => Some(say::leave_by_the_holder(holder)),
                _ => Some(say::masquerade_or_assign(direction.own(hop.packet), interface)),
            })
        }
        Decided::Translated { .. } | Decided::Detached(_) => inferred(fault::NoReply::new(endpoint).into()),
    }
}

/// The gateways that the packet took on its way to the culprit, the culprit, and any other block.
fn blocked(walk: &Walk, culprit: usize) -> Vec<Sentence> {
    let quote = |(index, hop): (usize, &Hop)| match hop.what {
        _ if index == culprit => Some(say::hop(hop)),
        _ if hop.blocks() => Some(say::also_blocked(&say::hop(hop))),
        Decided::Translated { .. } if index < culprit => Some(say::hop(hop)),
        _ => None,
    };
    walk.hops.iter().enumerate().filter_map(quote).chain(unread(walk)).collect()
}

fn unread(walk: &Walk) -> Option<Sentence> {
    (!walk.unread.is_empty()).then(|| say::not_read(&walk.unread))
}

/// The cause stays, and the advice no longer sends the reader to what was read.
fn cleared(mut diagnosis: Diagnosis, walk: &Walk, departure: &Departure) -> Diagnosis {
    let mut passed = Vec::new();
    for id in walk.hops.iter().filter_map(allowed_by) {
        passed.extend((!passed.contains(&id)).then_some(id));
    }
    let quote = |hop: &Hop| match &hop.what {
        _ if hop.blocks() => Some(say::blocked_on_the_other_half(&say::hop(hop))),
        Decided::Route { route: Some(route), .. } if route.target != "local" => Some(say::hop(hop)),
        Decided::Translated { .. }
        | Decided::Detached(_)
        | Decided::Acl { verdict: AclVerdict::DeniesSome(_), .. } => Some(say::hop(hop)),
        _ => None,
    };
    let lines =
        walk.hops.iter().filter_map(quote).chain((!passed.is_empty()).then(|| say::passes_today(&passed)));
    let exempt = (walk.end == End::Amazon).then(|| say::never_filtered(departure.packet.destination));
    diagnosis = diagnosis.closing_proofs(lines.chain(exempt).chain(unread(walk)));
    if walk.hops.iter().any(Hop::blocks) {
        return diagnosis;
    }
    if !walk.unread.is_empty() {
        return diagnosis.advise(say::look_at_the_unread(&walk.unread, departure.packet));
    }
    // Reachability Analyzer would only read the same again.
    diagnosis.steps.clear();
    diagnosis.advise(match walk.end {
        End::Amazon => say::see_amazons_service(),
        _ => say::look_at_the_server(&walk.end, departure.packet),
    })
}

fn allowed_by(hop: &Hop) -> Option<&str> {
    match &hop.what {
        Decided::Groups { verdict: GroupVerdict::Allows { group: id, .. }, .. }
        | Decided::Acl { acl: id, verdict: AclVerdict::Allows(_), .. }
        | Decided::Route { table: id, verdict: RouteVerdict::Forwards, .. } => Some(id),
        _ => None,
    }
}
