//! Likenesses of what real clusters run. Each is silent while healthy, through pod churn, and gets the
//! right cause when broken.

use std::net::SocketAddr;

use anyhow::Result;

use super::{PODS, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{self, Api, Dns, Imds},
    cgroups::Cgroups,
    rules::Rule,
    servers::{PROXY_MARK, Resolver},
};

pub const ALL: &[Scenario] = &[
    scenario!(
        a_vxlan_overlay,
        &[crate::lab::Wiring::Routed, crate::lab::Wiring::Bridged, crate::lab::Wiring::Host]
    )
    .ipv4_only(),
    scenario!(a_socket_load_balancer, ROUTED).recorded_on_oldest_kernel().once(),
    scenario!(node_local_dns, PODS),
    scenario!(a_sidecar_proxy, PODS).recorded_on_oldest_kernel(),
];

/// Pods come and go, on the same address, and each makes one request.
fn silent_through_churn(lab: &mut Lab, target: Target) -> Result<()> {
    const PODS: u64 = 4;
    lab.trace_verbosely()?;
    lab.works(target)?;
    for _ in 0..PODS {
        let pod = lab.routed_pod("brief", lab.at.pod(30))?;
        lab.works_for(&pod, target)?;
        lab.trace()?
            .next_where(|line| line["client"]["ip"] == pod.ip.to_string() && line["target"] == target.id())?;
        lab.node(&format!("ip link del {}; ip netns del brief", pod.link))?;
    }
    lab.stays_silent(PODS + 1).map(drop)
}

/// The resolver is a pod on another node, behind a VXLAN tunnel.
pub fn overlay(lab: &Lab) -> Result<()> {
    let (near, far) = (lab.at.vpc(225), SocketAddr::new(lab.at.vpc(226), 53));
    let ends =
        [("node", near, "$NODE", "02:00:00:00:0f:01"), ("vpc", far.ip(), "$SPARE", "02:00:00:00:0f:02")];
    for ((namespace, own, local, mac), (_, peer, remote, peer_mac)) in
        [(ends[0], ends[1]), (ends[1], ends[0])]
    {
        lab.sh(
            namespace,
            &format!(
            "ip link add flannel.1 address {mac} type vxlan id 1 local {local} remote {remote} dstport 8472
            ip address add {own}/$SMALL_BITS dev flannel.1; ip link set flannel.1 up
            ip neigh add {peer} lladdr {peer_mac} dev flannel.1"
        ),
        )?;
    }
    lab.vpc(&format!("ip route add $POD_RANGE/$POD_BITS via {near}"))?;
    lab.rule(
        "node",
        &Rule::new("nat", "postrouting")
            .with("-s $NODE -o flannel.1 -j MASQUERADE", "ip saddr $NODE oifname flannel.1 masquerade"),
    )?;
    lab.servers.dns("vpc", far, Resolver::Answers)?;
    lab.dns_endpoint(far)
}

fn a_vxlan_overlay(lab: &mut Lab) -> Result<()> {
    overlay(lab)?;
    silent_through_churn(lab, Dns)?;
    let peer = lab.at.spare_server().ip();
    lab.security_group(peer, true)?;
    lab.explains(Dns, "no-reply")?.detail("tunnel_peer", peer.to_string())?.detail("tunnel_port", 8472)?;
    lab.security_group(peer, false)?;
    lab.rule(
        "node",
        &Rule::new("filter", "input")
            .with("-m conntrack --ctstate ESTABLISHED -j ACCEPT", "ct state established accept"),
    )?;
    lab.drop_by_default("input")?;
    let finding = lab.explains(Dns, "firewall-drop")?;
    lab.cure(finding.detail("hook", "input")?.mentions("UDP port 8472 of this node")?, Dns)
}

fn a_socket_load_balancer(lab: &mut Lab) -> Result<()> {
    let cgroups = Cgroups::new(None)?;
    lab.habit(&[&cgroups.make("pods")?]);
    lab.services(None, None)?;
    lab.passive_only = true;
    let balancer = cgroups.socket_balancer("pods", Some(lab.at.api_server()))?;
    silent_through_churn(lab, Api)?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    lab.explains(Api, "no-reply")?.detail("endpoint", lab.at.api_server().to_string())?;
    lab.security_group(lab.at.api_server().ip(), false)?;
    drop(balancer);
    let balancer = cgroups.socket_balancer("pods", None)?;
    lab.explains(Api, "service-no-endpoints")?;
    drop(balancer);
    let _balancer = cgroups.socket_balancer("pods", Some(lab.at.api_server()))?;
    lab.cured(Api)
}

fn node_local_dns(lab: &mut Lab) -> Result<()> {
    // The cache takes the Service's own address, and its traffic is exempt from conntrack and so from DNAT.
    let cache = lab.address(Dns);
    lab.node("ip link add nodelocaldns type bridge; ip address add $DNS dev nodelocaldns; ip link set nodelocaldns up")?;
    for hook in ["prerouting", "output"] {
        lab.rule("node", &Rule::new("raw", hook).to(cache).with("-j NOTRACK", "notrack"))?;
    }
    lab.rule("node", &Rule::new("raw", "output").sent_by(cache).with("-j NOTRACK", "notrack"))?;
    lab.rule(
        "node",
        &Rule::new("filter", "input")
            .to(cache)
            .with("-m conntrack --ctstate INVALID", "ct state invalid")
            .drop(),
    )?;
    lab.explains(Dns, "connection-refused")?.mentions("nothing listens")?;
    lab.servers.dns("node", cache, Resolver::Answers)?;
    lab.cured(Dns)?;
    silent_through_churn(lab, Dns)?;
    lab.rule("node", &Rule::new("filter", "input").to(cache).drop())?;
    lab.explains(Dns, "firewall-drop").map(drop)
}

fn a_sidecar_proxy(lab: &mut Lab) -> Result<()> {
    let namespace = lab.client.namespace.clone();
    let proxy = SocketAddr::new(if lab.variant.ipv6 { "::1" } else { "127.0.0.1" }.parse()?, 15001);
    let redirect = Rule::new("nat", "output")
        .to(lab.address(Imds))
        .with(format!("-m mark ! --mark {PROXY_MARK}"), format!("meta mark != {PROXY_MARK}"));
    lab.rule(&namespace, &redirect.with("-j REDIRECT --to-ports 15001", "redirect to :15001"))?;
    lab.explains(Imds, "sidecar-blocked")?.mentions("nothing listens")?;
    lab.servers.proxy(&namespace, proxy, lab.address(Imds))?;
    lab.cured(Imds)?;
    silent_through_churn(lab, Imds)?;

    // The proxy answers 503 when its own leg fails, and that is not IMDS refusing.
    lab.security_group(lab.at.imds, true)?;
    lab.explains(Imds, "no-reply")?;
    lab.stop_trace()?.expect(1, &["no-reply"])?;
    lab.security_group(lab.at.imds, false)?;

    // No hook can read a local proxy's status, but `check` gets it first hand.
    lab.servers.behaviour().proxy_refusal = Some("HTTP/1.1 502 Bad Gateway\r\n\r\n");
    lab.check(&[])?.expect(1, &["sidecar-blocked"])?;

    lab.servers.behaviour().proxy_refusal = Some("");
    let finding = lab.explains(Imds, "sidecar-blocked")?;
    lab.only_looks(&finding, Imds)
}
