//! Conntrack's own failures.

use std::net::SocketAddr;

use anyhow::Result;

use super::{EVERYWHERE, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Dns, Imds},
    rules::{Rule, family},
};

pub const ALL: &[Scenario] = &[
    scenario!(snat_has_no_port_left, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(a_reply_is_invalid_and_dropped, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(an_invalid_reply_is_reset, ROUTED).once(),
    scenario!(an_entry_outlives_its_endpoint, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(an_entry_predates_kube_proxys_rules, ROUTED).once(),
];

fn snat_has_no_port_left(lab: &mut Lab) -> Result<()> {
    let only = SocketAddr::new(lab.at.node, 40000);
    let snat = Rule::new("nat", "postrouting").to(lab.at.api_server());
    lab.rule(
        "node",
        &snat.with(format!("-j SNAT --to-source {only}"), format!("snat {} to {only}", family(only.ip()))),
    )?;
    let other = lab.routed_pod("other", lab.at.pod(8))?;
    let mut holder = lab.watch_api(&other)?;
    let finding = lab.explains(Api, "conntrack-insert-failed")?;
    lab.cure(finding.mentions(&other.ip.to_string())?, Api)?;
    Ok(holder.kill()?)
}

fn a_reply_is_invalid_and_dropped(lab: &mut Lab) -> Result<()> {
    lab.vpc("ip route add $POD_RANGE/$POD_BITS via $NODE")?;
    lab.rule("node", &Rule::new("raw", lab.entrance()).to(lab.address(Imds)).with("-j NOTRACK", "notrack"))?;
    let hook = if lab.is_host() { "input" } else { "forward" };
    lab.rule(
        "node",
        &Rule::new("filter", hook).with("-m conntrack --ctstate INVALID", "ct state invalid").drop(),
    )?;
    let finding = lab.explains(Imds, "conntrack-invalid")?;
    lab.cure(finding.mentions("NOTRACK")?, Imds)
}

fn an_invalid_reply_is_reset(lab: &mut Lab) -> Result<()> {
    // With the entry gone and no picking up of connections, the late answer is INVALID.
    lab.node("sysctl -qw net.netfilter.nf_conntrack_tcp_loose=0")?;
    lab.servers.behaviour().delay = crate::lab::scaled(std::time::Duration::from_millis(700));
    lab.habit(&["--patience=1500"]);
    lab.trace()?;
    let mut client = lab.client_command(&lab.client, Imds)?.spawn()?;
    lab.node("until conntrack -L | grep -q ESTABLISHED; do sleep 0.02; done; sleep 0.1; conntrack -F")?;
    lab.finds(Imds, "conntrack-invalid")?.mentions("was reset")?;
    Ok(client.kill()?)
}

fn pinned_by_an_old_entry(lab: &mut Lab, former: Option<SocketAddr>) -> Result<()> {
    lab.services(Some(lab.at.api_server()), former)?;
    lab.security_group(lab.at.spare_server().ip(), true)?;
    lab.habit(&["--source-port=33053"]);
    lab.fails(Dns)?;
    lab.dns_endpoint(lab.at.resolver())?;
    lab.passive_only = true;
    let finding = lab.explains(Dns, "conntrack-stale")?;
    lab.cure(&finding, Dns)
}

fn an_entry_outlives_its_endpoint(lab: &mut Lab) -> Result<()> {
    pinned_by_an_old_entry(lab, Some(SocketAddr::new(lab.at.spare_server().ip(), 53)))
}

fn an_entry_predates_kube_proxys_rules(lab: &mut Lab) -> Result<()> {
    pinned_by_an_old_entry(lab, None)
}
