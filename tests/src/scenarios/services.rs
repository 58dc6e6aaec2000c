//! From the ClusterIP to an endpoint, and out of the node.

use std::net::SocketAddr;

use anyhow::Result;

use super::{BRIDGED, EVERYWHERE, PODS, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Dns, Imds},
    rules::{Backend, Rule, family},
    servers::Resolver,
};

pub const ALL: &[Scenario] = &[
    scenario!(kube_proxy_wrote_no_rules, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(a_silent_resolver_that_is_a_real_host_needs_no_dnat, ROUTED).once(),
    scenario!(the_service_has_no_endpoints, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(one_of_two_endpoints_is_dead, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(answers_from_before_an_outage_prove_nothing, ROUTED).once(),
    scenario!(nothing_masquerades_the_pods, PODS).recorded_on_oldest_kernel(),
    scenario!(a_routed_pod_range_needs_no_masquerading, ROUTED).once(),
    scenario!(a_bridged_reply_skips_reverse_nat, BRIDGED).recorded_on_oldest_kernel(),
    scenario!(a_security_group_blocks_the_endpoint, EVERYWHERE).recorded_on_oldest_kernel(),
];

fn kube_proxy_wrote_no_rules(lab: &mut Lab) -> Result<()> {
    lab.services(None, None)?;
    lab.explains(Api, "service-not-translated")?;
    lab.passive_only = true;
    lab.explains(Dns, "service-not-translated")?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.cured(Api)
}

fn a_silent_resolver_that_is_a_real_host_needs_no_dnat(lab: &mut Lab) -> Result<()> {
    lab.at.dns = lab.at.resolver().ip();
    lab.probe_flags[2] = format!("--dns={}", lab.at.dns);
    lab.security_group(lab.at.dns, true)?;
    lab.explains(Dns, "no-reply").map(drop)
}

fn the_service_has_no_endpoints(lab: &mut Lab) -> Result<()> {
    lab.services(None, Some(lab.at.resolver()))?;
    if lab.variant.backend == Backend::Nftables {
        let (family, kind, hook) =
            (family(lab.at.api), if lab.variant.ipv6 { "ipv6_addr" } else { "ipv4_addr" }, lab.passage());
        lab.node(&format!(
            r#"nft -f - <<END
            table {family} kube-proxy {{
                chain reject-chain {{ reject; }}
                map no-endpoint-services {{
                    type {kind} . inet_proto . inet_service : verdict
                    elements = {{ $API . tcp . 443 comment "default/kubernetes:https" : goto reject-chain }}
                }}
                chain filter {{
                    type filter hook {hook} priority -110
                    ct state new {family} daddr . meta l4proto . th dport vmap @no-endpoint-services
                }}
            }}
END"#
        ))?;
    } else {
        lab.rule(
            "node",
            &Rule::new("filter", lab.passage())
                .to(lab.address(Api))
                .reject()
                .comment("default/kubernetes:https has no endpoints"),
        )?;
    }
    lab.explains(Api, "service-no-endpoints")?;
    lab.node("nft flush ruleset")?;
    lab.flush("node", "filter", lab.passage())?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.masquerade()?;
    lab.cured(Api)
}

fn one_of_two_endpoints_is_dead(lab: &mut Lab) -> Result<()> {
    let dead = lab.at.spare_server();
    lab.security_group(dead.ip(), true)?;
    let every_other = Rule::new("nat", lab.entrance())
        .to(lab.address(Api))
        .with("-m statistic --mode nth --every 2 --packet 1", "numgen inc mod 2 == 1");
    lab.rule("node", &every_other.dnat(dead))?;
    lab.passive_only = true;
    lab.trace()?;
    lab.works(Api)?;
    lab.fails(Api)?;
    lab.works(Api)?;
    lab.finds(Api, "endpoint-dead")?.detail("endpoint", dead.to_string())?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.cured(Api)
}

fn answers_from_before_an_outage_prove_nothing(lab: &mut Lab) -> Result<()> {
    let endpoints = [lab.at.api_server(), lab.at.spare_server()];
    lab.servers.api("vpc", endpoints[1])?;
    lab.node("$IPTABLES -t nat -I PREROUTING -d $API -p tcp -m statistic --mode nth --every 2 --packet 1 -j DNAT --to $SPARE:6443")?;
    lab.trace()?;
    endpoints.iter().try_for_each(|_| lab.works(Api))?;
    endpoints.iter().try_for_each(|endpoint| lab.security_group(endpoint.ip(), true))?;
    (0..4).try_for_each(|_| lab.fails(Api).map(drop))?;
    lab.stop_trace()?.expect(1, &["no-reply"; 2])
}

fn nothing_masquerades_the_pods(lab: &mut Lab) -> Result<()> {
    lab.flush("node", "nat", "postrouting")?;
    let finding = lab.explains(Api, "snat-missing")?;
    lab.cure(finding.has("/confidence", "inferred")?, Api)
}

fn a_routed_pod_range_needs_no_masquerading(lab: &mut Lab) -> Result<()> {
    lab.flush("node", "nat", "postrouting")?;
    lab.vpc("ip route add $POD_RANGE/$POD_BITS via $NODE")?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    lab.works_for(&lab.routed_pod("other", lab.at.pod(8))?, Imds)?;
    lab.explains(Api, "no-reply").map(drop)
}

pub fn resolver_on_the_bridge(lab: &Lab, br_netfilter: bool) -> Result<()> {
    let endpoint = SocketAddr::new(lab.bridged_pod("coredns", lab.at.pod(53))?.ip, 53);
    lab.servers.dns("coredns", endpoint, Resolver::Answers)?;
    lab.dns_endpoint(endpoint)?;
    if lab.node("test -d /proc/sys/net/bridge").is_err() {
        // Loading it changes how every bridge on the machine is filtered.
        anyhow::ensure!(
            crate::guest::is_guest(),
            "this scenario needs the br_netfilter module: modprobe br_netfilter"
        );
        return if br_netfilter { lab.node("modprobe br_netfilter").map(drop) } else { Ok(()) };
    }
    let value = u8::from(br_netfilter);
    lab.node(&format!(
        "sysctl -qw net.bridge.bridge-nf-call-iptables={value} net.bridge.bridge-nf-call-ip6tables={value}"
    ))
    .map(drop)
}

fn a_bridged_reply_skips_reverse_nat(lab: &mut Lab) -> Result<()> {
    resolver_on_the_bridge(lab, false)?;
    if lab.variant.backend == Backend::Nftables {
        lab.habit(&["--habit=unconnected"]);
    }
    let finding = lab.explains(Dns, "reply-not-translated")?;
    lab.cure(&finding, Dns)
}

fn a_security_group_blocks_the_endpoint(lab: &mut Lab) -> Result<()> {
    let endpoint = lab.at.api_server();
    lab.security_group(endpoint.ip(), true)?;
    lab.explains(Api, "no-reply")?.detail("endpoint", endpoint.to_string())?.mentions("cannot see where")?;
    lab.security_group(endpoint.ip(), false)?;
    lab.cured(Api)
}
