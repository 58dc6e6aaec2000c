//! Proxies that take a pod's connection and make one of their own, and Service rules that name no endpoint.

use std::net::SocketAddr;

use anyhow::Result;

use super::{ROUTED, Scenario, scenario};
use crate::lab::{Finding, Lab, Target::Api, rules::Rule, servers::PROXY_MARK};

pub const ALL: &[Scenario] = &[
    scenario!(a_sidecars_own_connection_to_the_endpoint_is_dropped, ROUTED).once(),
    scenario!(ztunnels_connection_to_its_peer_is_dropped, ROUTED).once(),
    scenario!(kube_proxy_keeps_its_endpoints_in_a_data_map, ROUTED).once(),
];

/// The proxy listens on `port`, and connects to `upstream`.
fn onward_connection_is_dropped(lab: &mut Lab, port: u16, upstream: SocketAddr) -> Result<()> {
    let redirect = Rule::new("nat", "output")
        .to(lab.address(Api))
        .with(format!("-m mark ! --mark {PROXY_MARK} -j REDIRECT --to-ports {port}"), "");
    lab.rule("pod", &redirect)?;
    lab.servers.proxy("pod", SocketAddr::from(([127, 0, 0, 1], port)), upstream)?;
    lab.check(&[])?.expect(0, &[])?;
    lab.rule("node", &Rule::new("filter", "forward").to(upstream).comment("audit").drop())?;
    lab.explains(Api, "firewall-drop")?.mentions("audit")?;
    lab.flush("node", "filter", "forward")?;
    lab.cured(Api)
}

fn a_sidecars_own_connection_to_the_endpoint_is_dropped(lab: &mut Lab) -> Result<()> {
    onward_connection_is_dropped(lab, 15001, lab.at.api_server())
}

/// It goes to the endpoint's address, at the port of its tunnel.
fn ztunnels_connection_to_its_peer_is_dropped(lab: &mut Lab) -> Result<()> {
    let tunnel = SocketAddr::new(lab.at.api_server().ip(), 15008);
    lab.servers.api("vpc", tunnel)?;
    onward_connection_is_dropped(lab, 15001, tunnel)
}

fn kube_proxy_keeps_its_endpoints_in_a_data_map(lab: &mut Lab) -> Result<()> {
    let servers = [30, 31, 32, 33].map(|host| SocketAddr::new(lab.at.vpc(host), 6443));
    for server in servers {
        lab.vpc(&format!("ip address add {}/$VPC_BITS dev up0", server.ip()))?;
        lab.servers.api("vpc", server)?;
    }
    let elements: Vec<String> = servers
        .iter()
        .enumerate()
        .map(|(index, server)| format!("{index} : {} . 6443", server.ip()))
        .collect();
    lab.services(None, Some(lab.at.resolver()))?;
    lab.node(&format!(
        "nft -f - <<END
        table ip kube-proxy {{
            chain services {{ ip daddr $API tcp dport 443 dnat ip addr . port to numgen random mod 4 map {{ {} }}; }}
            chain nat-prerouting {{ type nat hook prerouting priority -100; jump services; }}
            chain nat-output {{ type nat hook output priority -100; jump services; }}
        }}\nEND",
        elements.join(", ")
    ))?;
    lab.check(&[])?.expect(0, &[])?;
    lab.security_group(servers[2].ip(), true)?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let check = lab.check(&["--pod=shop/web-0"])?;
    check.expect(1, &["endpoint-dead"])?;
    Finding(check.of_type("finding").remove(0)).detail("endpoint", servers[2].to_string()).map(drop)
}
