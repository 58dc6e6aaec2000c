//! The metadata service. Its fixes are AWS commands, so the scenarios do to the mock what those say.

use std::net::SocketAddr;

use anyhow::{Context, Result};

use super::{EVERYWHERE, PODS, ROUTED, Scenario, scenario};
use crate::lab::{Lab, Target::Imds, Wiring, rules::Rule};

pub const ALL: &[Scenario] = &[
    scenario!(the_token_reply_runs_out_of_hops, PODS).on_every_kernel(),
    scenario!(hops_are_counted_whatever_ttl_the_client_sends, &[Wiring::Nested]).once(),
    scenario!(a_fallback_to_v1_is_blamed_on_the_hop_limit, ROUTED).once(),
    scenario!(a_v1_client_meets_required_tokens, EVERYWHERE).on_oldest_kernel(),
    scenario!(imds_is_turned_off, EVERYWHERE).on_oldest_kernel(),
    scenario!(a_redirect_outlives_its_agent, EVERYWHERE).on_oldest_kernel(),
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
    lab.explains(Imds, "imds-hop-limit")?;
    lab.stop_trace()?.expect(1, &["imds-hop-limit"])
}

fn a_v1_client_meets_required_tokens(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--habit=v1"]);
    lab.passive_only = true;
    lab.explains(Imds, "imds-token-required")?.mentions("--http-tokens optional")?;
    lab.servers.behaviour().tokens_required = false;
    lab.cured(Imds)
}

fn imds_is_turned_off(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().refusal = Some("403 Forbidden");
    lab.explains(Imds, "imds-refused")?.detail("status", 403)?.mentions("--http-endpoint enabled")?;
    lab.servers.behaviour().refusal = None;
    lab.cured(Imds)
}

fn a_redirect_outlives_its_agent(lab: &mut Lab) -> Result<()> {
    lab.rule(
        "node",
        &Rule::new("nat", lab.entrance()).to(lab.address(Imds)).dnat(SocketAddr::new(lab.at.node, 8181)),
    )?;
    let finding = lab.explains(Imds, "imds-redirect-dead")?;
    lab.cure(&finding, Imds)
}
