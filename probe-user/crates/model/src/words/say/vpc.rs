//! What a walk through a VPC comes to.

use std::net::IpAddr;

use probe_vpc::{Call, End, Leg, Packet, Unread};

use super::vpc_hops::leg_noun;
use crate::{text::listed, words::Sentence};

sentences! {
    passes_today(ids: &[&str]) => "as the VPC is now, these let it through: {}", ids.join(", ");
    also_blocked(block: &Sentence) => "a further block: {block}";
    blocked_on_the_other_half(block: &Sentence) => "this did not lose it, but is in the way now: {block}";
    not_read(unread: &[Unread]) => "probe could not read {}", all_unread(unread);
    never_filtered(address: IpAddr) => "{address} is a service of Amazon's own, which no group or ACL filters";

    // Summaries
    acl_denies(leg: Leg) => "A subnet's network ACL denies the {}.", leg_noun(leg);
    groups_lack(leg: Leg, is_tunnel: bool) =>
        "No security group of an interface on the way has a rule for {}the {}.",
        if is_tunnel { "the tunnel that carries " } else { "" }, leg_noun(leg);

    // Advice
    rule_is_meant() =>
        "Somebody wrote that rule to deny this, so ask why. If it should be allowed, narrow the rule wherever the \
         ACL is managed.";
    acl_keeps_no_state() =>
        "An ACL keeps no state, so the reply needs a rule of its own, for the ports 1024 to 65535. Add it wherever \
         the ACL is managed, or the next apply may remove it.";
    leave_by_the_holder(holder: &str) =>
        "The packet must use {holder}, which has its address. Restore the node's route or `ip rule` that chooses that \
         interface, and leave the check on.";
    masquerade_or_assign(address: IpAddr, interface: &str) =>
        "Nothing routes {address} back to {interface}, so turning the check off would not be enough. If the CNI \
         assigns pods' addresses to interfaces, this one has been taken away: recreate the pod. Otherwise masquerade \
         it, or route the pod range to the node and turn the check off.";
    mend_blackhole() => "Point that route at a target that exists, or delete it so that a wider one applies.";
    get_a_public_address() =>
        "Route the subnet through a public NAT gateway, or give that source a public address. A node's public address \
         serves its pods only where the node masquerades them.";
    move_the_gateway() =>
        "A NAT gateway must be in a subnet whose table leads on, to an internet gateway as a rule. Give that subnet such \
         a table, or make the gateway anew in one that has it.";
    route_the_reply(address: IpAddr) =>
        "Give that table a route that takes {address} back the way that the request came, or have the node masquerade \
         the request.";
    see_amazons_service() =>
        "Nothing in the VPC stands in its way. For the resolver, see that the VPC has enableDnsSupport on. All such \
         services together take only 1,024 packets a second from an interface.";
    look_at_the_unread(unread: &[Unread], packet: Packet) =>
        "Nothing that probe read of the VPC stands in its way, but it could not read {}. Look there, and see that {} is \
         up.", all_unread(unread), packet.destination;
}

/// For a walk with no block and nothing unread.
pub fn look_at_the_server(end: &End, packet: Packet) -> Sentence {
    let (whither, source) = match end {
        End::Interface(interface, source) => (format!("through to {interface}"), *source),
        End::Internet(source) => ("out to the internet".to_owned(), *source),
        End::Amazon | End::Short => ("through".to_owned(), packet.source),
    };
    Sentence(format!(
        "The VPC lets the request {whither}, and the reply back. See that {} is up, and that its own firewall admits \
         {source}.",
        packet.destination
    ))
}

fn all_unread(unread: &[Unread]) -> String {
    listed(&Vec::from_iter(unread.iter().map(unread_in_vpc)))
}

pub fn unread_in_vpc(unread: &Unread) -> Sentence {
    Sentence(match unread {
        Unread::Call(Call::Instance(id)) => format!("the instance {id}"),
        Unread::Instance(id) => format!("the instance {id} (it is terminated, or another account's)"),
        Unread::Call(Call::Vpc(vpc)) => format!("the address range of {vpc}"),
        Unread::Call(Call::Subnets(vpc)) => format!("the subnets of {vpc}"),
        Unread::Call(Call::Interfaces(vpc)) => format!("the network interfaces of {vpc}"),
        Unread::Call(Call::Groups(vpc)) => format!("the security groups of {vpc}"),
        Unread::Call(Call::Acls(vpc)) => format!("the network ACLs of {vpc}"),
        Unread::Call(Call::RouteTables(vpc)) => format!("the route tables of {vpc}"),
        Unread::Call(Call::NatGateways(vpc)) => format!("the NAT gateways of {vpc}"),
        Unread::Call(Call::PrefixList(list)) => format!("the prefix list {list}"),
        Unread::Call(Call::Template(template, _)) => format!("the launch template {template}"),
        Unread::Sender => "the network interface that the request left by".to_owned(),
        Unread::Holder(address) => {
            format!("the interface that has {address} (none does, or it is another account's)")
        }
        Unread::Beyond(id) => format!("what lies beyond {id}"),
        Unread::Group(group) => format!("the rules of {group}"),
        Unread::Members(group) => format!("whether the other end is in {group}"),
        Unread::Port(acl) => format!("the client's port as {acl} sees it"),
        Unread::Tunnel => "the tunnel's outer header, which is all that the VPC sees".to_owned(),
    })
}
