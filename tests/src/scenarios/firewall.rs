//! Rules and policies, in each hook and backend.

use std::process::Command;

use anyhow::{Result, ensure};
use probe_linux::node::ruleset::Ruleset;
use probe_netfilter::rule::RuleSource;

use super::{BRIDGED, EVERYWHERE, PODS, ROUTED, Scenario, scenario};
use crate::lab::{
    Finding, Lab,
    Target::{self, Api, Dns, Imds},
    rules::{Backend, Rule},
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(the_forward_policy_is_drop, PODS),
    scenario!(a_rule_drops_requests, EVERYWHERE).on_every_kernel(),
    scenario!(a_rule_drops_replies, EVERYWHERE),
    scenario!(a_rule_drops_before_conntrack, EVERYWHERE),
    scenario!(a_rule_drops_after_routing, EVERYWHERE),
    scenario!(a_rule_inside_the_pod_rejects, PODS),
    scenario!(chains_below_ip_are_read_too, BRIDGED).once(),
    scenario!(undecidable_rules_are_given_as_candidates, ROUTED).once(),
    scenario!(sets_marks_and_jumps_are_followed, ROUTED).once(),
    scenario!(drops_that_are_overcome_are_a_finding_once_they_recur, ROUTED).once(),
    scenario!(opening_the_default_leaves_a_deny_in_force, PODS),
    scenario!(the_default_drops_the_hosts_requests_and_then_its_replies, &[crate::lab::Wiring::Host])
        .ipv4_only(),
    scenario!(another_rule_is_no_repeat, ROUTED).once(),
    scenario!(base_chains_are_followed_as_they_come_and_go, ROUTED).once().on_oldest_kernel(),
    scenario!(the_rule_is_found_among_ten_thousand_services, ROUTED),
];

fn blocked(
    lab: &mut Lab,
    namespace: &str,
    (table, hook): (&'static str, &'static str),
    rule: impl Fn(Rule) -> Rule,
    target: Target,
) -> Result<()> {
    lab.rule(namespace, &rule(Rule::new(table, hook)).comment("no way out"))?;
    // It comes first, and matches other traffic.
    lab.rule(namespace, &Rule::new(table, hook).to(lab.at.spare_server()).drop())?;
    let finding = lab.explains(target, "firewall-drop")?;
    names_chain(lab, &finding, table, hook)?.detail("comment", "no way out")?.mentions("rule 2 of")?;
    lab.stays_blocked(&finding, target)?;
    lab.flush(namespace, table, hook)?;
    lab.cured(target)
}

fn names_chain<'a>(lab: &Lab, finding: &'a Finding, table: &str, hook: &str) -> Result<&'a Finding> {
    let backend = if lab.variant.backend == Backend::IptablesLegacy { "iptables-legacy" } else { "nftables" };
    let (table, chain) = lab.chain_of(table, hook);
    finding.detail("backend", backend)?.detail("table", table)?.detail("hook", hook)?.detail("chain", chain)
}

fn the_forward_policy_is_drop(lab: &mut Lab) -> Result<()> {
    lab.drop_by_default("forward")?;
    let finding = lab.explains(Api, "firewall-drop")?;
    names_chain(lab, &finding, "filter", "forward")?.detail("policy", "drop")?;
    lab.cure(&finding, Api)
}

fn opening_the_default_leaves_a_deny_in_force(lab: &mut Lab) -> Result<()> {
    lab.rule("node", &Rule::new("filter", "forward").to(lab.address(Imds)).drop())?;
    the_forward_policy_is_drop(lab)?;
    lab.fails(Imds).map(drop)
}

fn the_default_drops_the_hosts_requests_and_then_its_replies(lab: &mut Lab) -> Result<()> {
    for (hook, extent) in [("output", "TCP port 6443 from this node"), ("input", "the replies")] {
        lab.drop_by_default(hook)?;
        let finding = lab.explains(Api, "firewall-drop")?;
        lab.cure(finding.mentions(extent)?, Api)?;
    }
    lab.fails(Dns).map(drop)
}

fn another_rule_is_no_repeat(lab: &mut Lab) -> Result<()> {
    lab.passive_only = true;
    for table in ["filter", "mangle"] {
        lab.rule("node", &Rule::new(table, "forward").to(lab.at.api_server()).drop())?;
        lab.explains(Api, "firewall-drop")?.detail("table", table)?;
        lab.fails(Api)?;
        // Failures that are alike share one diagnosis for a second.
        std::thread::sleep(std::time::Duration::from_millis(1100));
    }
    lab.stop_trace()?.expect(1, &["firewall-drop"; 2])
}

fn base_chains_are_followed_as_they_come_and_go(_: &mut Lab) -> Result<()> {
    let changes = [
        "ip link add spare type veth peer name spare2; nft add table netdev edge",
        "nft 'add chain netdev edge guard { type filter hook ingress device spare priority 0; }'",
        "true",
        "nft 'add chain netdev edge guard { policy drop; }'",
        // This is no commit.
        "ip link del spare",
    ];
    within("node", || {
        let mut kept = Ruleset::default();
        changes.iter().try_for_each(|change| {
            ensure!(Command::new("sh").args(["-ec", change]).status()?.success(), "`{change}` failed");
            kept.forget();
            let (ours, fresh) = (kept.read_whole()?.base_chains(), Ruleset::default().base_chains());
            ensure!(ours == fresh, "after `{change}`: {ours:?}, and not {fresh:?}");
            Ok(())
        })
    })
}

fn a_rule_drops_requests(lab: &mut Lab) -> Result<()> {
    let resolver = lab.at.resolver();
    blocked(lab, "node", ("filter", lab.passage()), |rule| rule.to(resolver).drop(), Dns)
}

fn a_rule_drops_replies(lab: &mut Lab) -> Result<()> {
    let (imds, hook) = (lab.address(Imds), if lab.is_host() { "input" } else { "forward" });
    blocked(lab, "node", ("filter", hook), |rule| rule.sent_by(imds).drop(), Imds)
}

fn a_rule_drops_before_conntrack(lab: &mut Lab) -> Result<()> {
    let api = lab.address(Api);
    blocked(lab, "node", ("raw", lab.entrance()), |rule| rule.to(api).drop(), Api)
}

fn a_rule_drops_after_routing(lab: &mut Lab) -> Result<()> {
    let server = lab.at.api_server();
    blocked(lab, "node", ("mangle", "postrouting"), |rule| rule.to(server).drop(), Api)
}

fn a_rule_inside_the_pod_rejects(lab: &mut Lab) -> Result<()> {
    let api = lab.address(Api);
    blocked(lab, &lab.client.namespace.clone(), ("filter", "output"), |rule| rule.to(api).reject(), Api)
}

fn chains_below_ip_are_read_too(lab: &mut Lab) -> Result<()> {
    for (family, hook, device) in
        [("bridge", "prerouting", ""), ("bridge", "input", ""), ("netdev", "ingress", "device $LINK")]
    {
        lab.node(&format!("nft \"add table {family} low {{ chain guard {{ type filter hook {hook} {device} priority 0; tcp dport 80 drop; }}; }}\""))?;
        let finding = lab.explains(Imds, "firewall-drop")?;
        lab.stays_blocked(finding.detail("table", "low")?.detail("hook", hook)?, Imds)?;
        lab.node(&format!("nft delete table {family} low"))?;
    }
    Ok(())
}

fn undecidable_rules_are_given_as_candidates(lab: &mut Lab) -> Result<()> {
    lab.node("nft 'add table ip t; add chain ip t c { type filter hook forward priority 0; }; add rule ip t c limit rate over 9000/second drop; add rule ip t c quota 1 mbytes drop'")?;
    let finding = lab.explains(Api, "firewall-drop")?;
    finding
        .detail("chain", "c")?
        .mentions("candidate: nft ip t: rule 1")?
        .mentions("candidate: nft ip t: rule 2")?;
    ensure!(finding.0["details"]["rule"].is_null(), "a candidate must not pass for the rule");
    lab.stays_blocked(&finding, Api)
}

fn sets_marks_and_jumps_are_followed(lab: &mut Lab) -> Result<()> {
    lab.node(
        r#"nft -f - <<END
        table inet netpol {
            set trusted { type ipv4_addr; flags interval; elements = { 198.51.100.8-198.51.100.20, 192.0.2.0/25 } }
            set watched { type ipv4_addr . inet_service; flags interval; elements = { 192.0.2.16/28 . 6000-7000 } }
            chain pod { ip saddr @trusted accept; ip daddr . tcp dport @watched meta mark set 4; return; drop; }
            chain main {
                type filter hook forward priority -5
                ct state established accept
                tcp dport { 22, 25 } drop
                iifname vmap { "lo" : drop, "$LINK" : jump pod }
                meta mark and 4 == 0 drop
                meta mark and 4 == 4 ct original ip daddr $API drop comment "denied by policy"
            }
        }
END"#,
    )?;
    let finding = lab.explains(Api, "firewall-drop")?;
    lab.stays_blocked(finding.detail("comment", "denied by policy")?, Api)
}

fn drops_that_are_overcome_are_a_finding_once_they_recur(lab: &mut Lab) -> Result<()> {
    lab.node("$IPTABLES -A FORWARD -p tcp --syn -m statistic --mode nth --every 2 --packet 0 -j DROP")?;
    lab.habit(&["--patience=3000"]);
    lab.trace()?;
    lab.works(Api)?;
    lab.stays_silent(1)?;
    lab.trace()?;
    (0..3).try_for_each(|_| lab.works(Api))?;
    lab.finds(Api, "firewall-drop")?.detail("recovered", true).map(drop)
}

fn the_rule_is_found_among_ten_thousand_services(lab: &mut Lab) -> Result<()> {
    lab.drop_the_api_behind_services(10_000)?;
    lab.explains(Api, "firewall-drop")?.mentions("rule 10001 of").map(drop)
}
