//! Each origin is named on its evidence, and its absence is not guessed at.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    BRIDGED, ROUTED, Scenario,
    likenesses::overlay,
    routing::{lose_the_policy_rule, reply_by_second_uplink},
    scenario,
    services::resolver_on_the_bridge,
    wiring::change_mac,
};
use crate::lab::{
    Finding, HOST_ROOT, Lab,
    Target::{self, Api, Dns, Imds},
    Wiring,
};

pub const ALL: &[Scenario] = &[
    scenario!(risky_settings_on_a_working_node_are_no_findings, ROUTED).once(),
    scenario!(udevs_mac_policy_is_the_origin_until_it_is_overridden, ROUTED).once(),
    scenario!(cloud_ifupdown_is_the_origin_until_it_skips_veths, ROUTED).once(),
    scenario!(networkd_is_the_origin_until_it_is_told, ROUTED).once(),
    scenario!(nm_cloud_setups_rules_are_the_origin, ROUTED).once(),
    scenario!(ec2_net_utils_is_the_origin, ROUTED).once(),
    scenario!(a_hardening_file_is_the_origin_until_it_is_overridden, ROUTED).once(),
    scenario!(a_sysctl_glob_is_the_origin, ROUTED).once(),
    scenario!(a_sysctl_file_turns_bridge_filtering_off, BRIDGED).once(),
    scenario!(each_firewall_is_known_by_its_chains, ROUTED).once(),
    scenario!(the_origin_of_missing_service_rules, ROUTED).once(),
    scenario!(a_kernel_with_a_broken_mark_target_is_the_origin, ROUTED),
    scenario!(checksum_offload_is_suspected_until_it_is_off, ROUTED).once(),
    scenario!(a_nested_container_is_an_extra_hop, &[Wiring::Nested]).once(),
];

pub const DEFAULT_LINK: (&str, &str) = (
    "lib/systemd/network/99-default.link",
    "[Match]\nOriginalName=*\n\n[Link]\nMACAddressPolicy=persistent\n",
);
const IFUPDOWN: (&str, &str) = (
    "etc/udev/rules.d/75-cloud-ifupdown.rules",
    "ACTION==\"add\", SUBSYSTEM==\"net\", ENV{INTERFACE}==\"eth*|en*\", RUN+=\"/etc/network/helper\"\n",
);
const NETWORKD: (&str, &str) = ("run/systemd/netif/state", "");
const HARDENING: (&str, &str) = ("etc/sysctl.d/99-cis.conf", "# 3.2.1\r\nnet.ipv4.ip_forward=0\r\n");

fn files(lab: &Lab, files: &[(&str, &str)]) -> Result<()> {
    files.iter().try_for_each(|(name, text)| lab.host_file(name, text))
}

/// The finding of `check` for this client and target. It asks the node afresh each time.
fn checked(lab: &Lab, target: Target, cause: &str) -> Result<Finding> {
    let transcript = lab.check(&[])?;
    let is_own = |line: &Value| {
        line["target"] == target.id()
            && line["client"]["ip"] == lab.client.ip.to_string()
            && line["cause"] == cause
    };
    transcript
        .of_type("finding")
        .into_iter()
        .find(is_own)
        .map(Finding)
        .ok_or_else(|| anyhow::anyhow!("wanted {cause}:\n{}", transcript.text))
}

fn origin(lab: &Lab, target: Target, cause: &str, id: &str, evidence: &str) -> Result<Finding> {
    let finding = checked(lab, target, cause)?;
    finding.has("/origin/id", id)?;
    ensure!(
        finding.0["origin"]["evidence"].to_string().contains(evidence),
        "wanted `{evidence}` in {:#}",
        finding.0["origin"]
    );
    Ok(finding)
}

/// Runs the origin's commands on the lab's host root. The fault stays, and the origin must go.
fn mend_files(lab: &Lab, finding: &Finding, target: Target, cause: &str) -> Result<()> {
    let run = |script: &str| {
        let script = script.replace(" /etc/", &format!(" {HOST_ROOT}/etc/"));
        lab.node(&format!("udevadm() {{ :; }}\n{{ :\n{script}\n}} >&2; cd {HOST_ROOT}; grep -r '' . | sort"))
    };
    let (before, script) = (run("")?, finding.script("/origin/commands")?);
    ensure!(run(&script)? == run(&script)?, "running this again did more:\n{script}");
    checked(lab, target, cause)?.has("/origin", Value::Null)?;
    let steps = finding.0["origin"]["steps"].as_array().into_iter().flatten().rev();
    let undo = steps.filter_map(|step| step["undo"].as_str()).collect::<Vec<_>>().join("\n");
    ensure!(run(&undo)? == before, "this did not undo it:\n{undo}");
    Ok(())
}

fn risky_settings_on_a_working_node_are_no_findings(lab: &mut Lab) -> Result<()> {
    files(lab, &[DEFAULT_LINK, IFUPDOWN, NETWORKD, HARDENING])?;
    lab.check(&[])?.expect(0, &[])
}

fn udevs_mac_policy_is_the_origin_until_it_is_overridden(lab: &mut Lab) -> Result<()> {
    files(lab, &[DEFAULT_LINK])?;
    change_mac(lab)?;
    let finding =
        origin(lab, Api, "veth-mac-stale", "udev-mac-policy", "/lib/systemd/network/99-default.link:5")?;
    mend_files(lab, &finding, Api, "veth-mac-stale")
}

fn cloud_ifupdown_is_the_origin_until_it_skips_veths(lab: &mut Lab) -> Result<()> {
    files(lab, &[IFUPDOWN])?;
    lab.node("ip link set $LINK down")?;
    let finding = origin(lab, Api, "veth-down", "cloud-ifupdown", "75-cloud-ifupdown.rules:1")?;
    mend_files(lab, &finding, Api, "veth-down")
}

fn networkd_is_the_origin_until_it_is_told(lab: &mut Lab) -> Result<()> {
    files(lab, &[NETWORKD])?;
    lose_the_policy_rule(lab)?;
    let finding = origin(lab, Api, "misrouted", "networkd-foreign-rules", "lookup 2")?;
    mend_files(lab, &finding, Api, "misrouted")
}

fn nm_cloud_setups_rules_are_the_origin(lab: &mut Lab) -> Result<()> {
    lab.node(
        "ip route add default via $GATEWAY table 30400; ip rule add iif ens5 lookup 30400 priority 30400",
    )?;
    origin(lab, Api, "misrouted", "nm-cloud-setup", "ip rule 30400").map(drop)
}

fn ec2_net_utils_is_the_origin(lab: &mut Lab) -> Result<()> {
    files(lab, &[("usr/bin/setup-policy-routes", "")])?;
    lab.node("ip address add $POD dev ens5")?;
    origin(lab, Api, "misrouted", "ec2-net-utils", "setup-policy-routes").map(drop)
}

fn a_hardening_file_is_the_origin_until_it_is_overridden(lab: &mut Lab) -> Result<()> {
    files(lab, &[("etc/sysctl.d/90-kubernetes.conf", "net.ipv4.ip_forward = 1\n"), HARDENING])?;
    lab.node("sysctl -qw $FORWARDING=0")?;
    let finding = origin(lab, Api, "forwarding-disabled", "sysctl-override", "/etc/sysctl.d/99-cis.conf:2")?;
    mend_files(lab, &finding, Api, "forwarding-disabled")
}

fn a_sysctl_glob_is_the_origin(lab: &mut Lab) -> Result<()> {
    files(
        lab,
        &[(
            "usr/lib/sysctl.d/50-redhat.conf",
            "net.ipv4.conf.*.rp_filter = 1\n-net.ipv4.conf.all.rp_filter\n",
        )],
    )?;
    reply_by_second_uplink(lab)?;
    let finding = origin(lab, Api, "rp-filter", "sysctl-override", "50-redhat.conf:1")?;
    mend_files(lab, &finding, Api, "rp-filter")
}

fn a_sysctl_file_turns_bridge_filtering_off(lab: &mut Lab) -> Result<()> {
    files(lab, &[("etc/sysctl.conf", "net.bridge.bridge-nf-call-iptables = 0\n")])?;
    resolver_on_the_bridge(lab, false)?;
    let finding = origin(lab, Dns, "reply-not-translated", "sysctl-override", "/etc/sysctl.conf:1")?;
    mend_files(lab, &finding, Dns, "reply-not-translated")
}

fn each_firewall_is_known_by_its_chains(lab: &mut Lab) -> Result<()> {
    let chain = |name: &str| format!("$IPTABLES -N {name}; $IPTABLES -A FORWARD -j {name}");
    let firewalls = [
        ("docker-forward-policy", format!("{}; $IPTABLES -P FORWARD DROP", chain("DOCKER-USER"))),
        (
            "iptables-backend-split",
            "$IPTABLES -A FORWARD -j ACCEPT; iptables-legacy -P FORWARD DROP".to_owned(),
        ),
        (
            "iptables-version-skew",
            format!(
                "{}; $IPTABLES -A KUBE-FIREWALL -m comment --comment 'kubernetes firewall for dropping marked packets' -j DROP",
                chain("KUBE-FIREWALL")
            ),
        ),
    ];
    for (id, rules) in firewalls {
        lab.node(&format!(
            "$IPTABLES -F; $IPTABLES -P FORWARD ACCEPT; iptables-legacy -F; iptables-legacy -P FORWARD ACCEPT; {rules}"
        ))?;
        lab.passive_only = true;
        let finding = lab.explains(Api, "firewall-drop")?;
        lab.cure(finding.has("/origin/id", id)?, Api)?;
    }
    lab.node("$IPTABLES -P FORWARD DROP")?;
    checked(lab, Api, "firewall-drop")?.has("/origin", Value::Null).map(drop)
}

fn the_origin_of_missing_service_rules(lab: &mut Lab) -> Result<()> {
    lab.services(None, None)?;
    origin(lab, Api, "service-not-translated", "kube-proxy-absent", "KUBE-SERVICES")?;
    lab.node("$IPTABLES -t nat -N KUBE-SERVICES; $IPTABLES -t nat -A PREROUTING -j KUBE-SERVICES")?;
    checked(lab, Api, "service-not-translated")?.has("/origin", Value::Null)?;

    // The lab's rules have loaded the real modules, so only this lab's view of /proc forgets them.
    let modules = format!("lib/modules/{}", fs::read_to_string("/proc/sys/kernel/osrelease")?.trim());
    lab.node("if test -e /proc/modules; then grep -v ^xt_ /proc/modules >/run/modules || true; mount --bind /run/modules /proc/modules; fi")?;
    lab.host_file(&format!("{modules}/modules.builtin"), "kernel/net/netfilter/nf_nat.ko\n")?;
    lab.host_file(
        &format!("{modules}/modules.dep"),
        "kernel/net/netfilter/nf_conntrack.ko.xz: kernel/net/netfilter/xt_nat.ko.xz\n",
    )?;
    origin(lab, Api, "service-not-translated", "kernel-module-missing", "needs xt_nat").map(drop)
}

fn a_kernel_with_a_broken_mark_target_is_the_origin(lab: &mut Lab) -> Result<()> {
    lab.services(None, None)?;
    lab.node(
        "echo 6.11.4-201.fc40.x86_64 >/run/osrelease; mount --bind /run/osrelease /proc/sys/kernel/osrelease",
    )?;
    origin(
        lab,
        Api,
        "service-not-translated",
        if lab.variant.ipv6 { "xt-mark-regression" } else { "kube-proxy-absent" },
        "",
    )
    .map(drop)
}

fn checksum_offload_is_suspected_until_it_is_off(lab: &mut Lab) -> Result<()> {
    overlay(lab)?;
    lab.security_group(lab.at.spare_server().ip(), true)?;
    let finding = origin(lab, Dns, "no-reply", "vxlan-checksum-offload", "flannel.1")?;
    mend_files(lab, &finding, Dns, "no-reply")
}

fn a_nested_container_is_an_extra_hop(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 2;
    origin(lab, Imds, "imds-hop-limit", "extra-hop", "2 network namespaces").map(drop)
}
