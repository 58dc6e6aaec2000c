//! The metadata service. Its fixes are AWS commands, so the scenarios do to the mock what those say.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{EVERYWHERE, PODS, ROUTED, Scenario, daemon::shows, scenario};
use crate::lab::{Lab, Target::Imds, Wiring, processes::eventually, rules::Rule};

pub const ALL: &[Scenario] = &[
    scenario!(the_token_reply_runs_out_of_hops, PODS).on_every_kernel(),
    scenario!(hops_are_counted_whatever_ttl_the_client_sends, &[Wiring::Nested]).once(),
    scenario!(a_fallback_to_v1_is_blamed_on_the_hop_limit, ROUTED).once(),
    scenario!(those_who_ask_without_a_token_are_named_and_counted, EVERYWHERE),
    scenario!(a_v1_client_meets_required_tokens, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(a_stale_token_is_not_taken_for_none, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(the_hop_limits_remedy_fits_the_instance, ROUTED).once(),
    scenario!(under_eks_auto_mode_the_hop_limit_has_no_step, ROUTED).once(),
    scenario!(a_second_veth_leads_to_imds, ROUTED).once(),
    scenario!(imds_is_turned_off, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(a_redirect_outlives_its_agent, EVERYWHERE).recorded_on_oldest_kernel(),
];

fn the_token_reply_runs_out_of_hops(lab: &mut Lab) -> Result<()> {
    let needed = if lab.variant.wiring == Wiring::Nested { 3 } else { 2 };
    lab.servers.behaviour().hop_limit = needed - 1;
    let finding = lab.explains(Imds, "imds-hop-limit")?;
    finding.detail("arrived_ttl", needed - 1)?.detail("needed_hop_limit", needed)?.mentions("--expect")?;
    lab.servers.behaviour().hop_limit =
        finding.script("/commands")?.rsplit(' ').next().context("no limit")?.parse()?;
    lab.cured(Imds)
}

fn hops_are_counted_whatever_ttl_the_client_sends(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    lab.sh(&lab.client.namespace, "sysctl -qw net.ipv4.ip_default_ttl=200")?;
    lab.explains(Imds, "imds-hop-limit")?.detail("arrived_ttl", 1)?.detail("needed_hop_limit", 3).map(drop)
}

fn a_fallback_to_v1_is_blamed_on_the_hop_limit(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    lab.habit(&["--habit=fallback"]);
    lab.explains(Imds, "imds-hop-limit")?.detail("fell_back_to_v1", false)?;
    lab.stop_trace()?.expect(1, &["imds-hop-limit"])?;
    lab.servers.behaviour().tokens_required = false;
    lab.trace()?;
    lab.works(Imds)?;
    lab.finds(Imds, "imds-hop-limit")?
        .detail("fell_back_to_v1", true)?
        .mentions("can hold the node's role")
        .map(drop)
}

fn those_who_ask_without_a_token_are_named_and_counted(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().tokens_required = false;
    let _daemon = lab.start_probe(&["daemon"])?;
    lab.trace()?;
    for habit in
        [&["--name=new"][..], &["--name=stale", "--habit=stale-token"], &["--name=old", "--habit=v1"]]
    {
        lab.habit(habit);
        (0..2).try_for_each(|_| lab.works(Imds))?;
    }
    eventually(|| {
        shows(
            "/metrics",
            &[r#"probe_imds_v1_requests_total{client_namespace="",client_pod="",process="old"} 2"#],
        )
    })?;
    let named = lab.stays_silent(8)?.summary()?["imds_v1"].take();
    let client = serde_json::json!({ "ip": lab.client.ip, "pod": null, "process": "old" });
    anyhow::ensure!(named == serde_json::json!([{ "client": client, "count": 2 }]), "{named}");
    Ok(())
}

fn a_v1_client_meets_required_tokens(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--habit=v1"]);
    lab.passive_only = true;
    lab.explains(Imds, "imds-token-required")?.has("/steps", Value::Array(vec![]))?;
    lab.habit(&[]);
    lab.cured(Imds)
}

fn a_stale_token_is_not_taken_for_none(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--habit=stale-token"]);
    lab.passive_only = true;
    lab.explains(Imds, "imds-token-rejected")?;
    lab.habit(&[]);
    lab.cured(Imds)
}

fn the_hop_limits_remedy_fits_the_instance(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    lab.explains(Imds, "imds-hop-limit")?.mentions("--region '<region>'")?.mentions("Karpenter")?;
    lab.host_file("var/lib/kubelet/kubelet.conf", "providerID: aws:///eu-west-1b/i-0123456789abcdef0\n")?;
    lab.host_file("opt/kops/conf", "")?;
    let finding = lab.explains(Imds, "imds-hop-limit")?;
    finding
        .mentions("--region eu-west-1 --instance-id i-0123456789abcdef0")?
        .mentions("kops")?
        .never_says("Karpenter")?;
    finding.has("/steps/0/lasts", true)?.mentions("hop-limit 1").map(drop)
}

fn imds_is_turned_off(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().refusal = Some("403 Forbidden");
    lab.explains(Imds, "imds-refused")?
        .detail("status", 403)?
        .mentions("describe-instances")?
        .never_says("modify")?;
    lab.servers.behaviour().refusal = None;
    lab.cured(Imds)
}

fn a_redirect_outlives_its_agent(lab: &mut Lab) -> Result<()> {
    lab.rule(
        "node",
        &Rule::new("nat", lab.entrance()).to(lab.address(Imds)).dnat(SocketAddr::new(lab.at.node, 8181)),
    )?;
    let finding = lab.explains(Imds, "imds-redirect-dead")?;
    lab.stays_blocked(&finding, Imds)?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.cured(Imds)
}

fn under_eks_auto_mode_the_hop_limit_has_no_step(lab: &mut Lab) -> Result<()> {
    lab.host_file("etc/os-release", "ID=bottlerocket\nPRETTY_NAME=\"Bottlerocket (EKS Auto, Standard)\"\n")?;
    lab.servers.behaviour().hop_limit = 1;
    lab.explains(Imds, "imds-hop-limit")?.mentions("EKS Auto Mode")?.never_says("aws ec2").map(drop)
}

/// As the VPC CNI gives an IPv6 pod for IPv4.
fn a_second_veth_leads_to_imds(lab: &mut Lab) -> Result<()> {
    let (own, gateway) = (lab.at.pod(202), lab.at.pod(201));
    lab.node(&format!(
        "ip link add veth4 type veth peer name v4if0 netns pod; ip address add {gateway}/30 dev veth4; ip link set veth4 up
        ip -n pod address add {own}/30 dev v4if0; ip -n pod link set v4if0 up; ip -n pod route add $IMDS via {gateway}"
    ))?;
    lab.await_carrier("node", "veth4")?;
    lab.check(&[])?.expect(0, &[])?;
    (lab.client.ip, lab.servers.behaviour().hop_limit) = (own, 1);
    lab.trace()?;
    lab.fails(Imds)?;
    lab.finds(Imds, "imds-hop-limit")?.detail("needed_hop_limit", 2).map(drop)
}
