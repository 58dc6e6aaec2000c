//! Debian's own ufw, firewalld, systemd-networkd and boto3. The steps that probe prints are run against them.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{
    HOST, ROUTED, Scenario, cni_plugins::wire, likenesses::overlay, reports::api_server_on_the_node,
    scenario, vpc_cni::two_enis,
};
use crate::lab::{
    Finding, HOST_ROOT, Lab,
    Target::{self, Api, Dns, Imds},
    processes::eventually,
    servers::CREDENTIAL,
};

pub const ALL: &[Scenario] = &[
    scenario!(real_ufw_is_opened_through_its_own_tool, HOST).not_in_guests(),
    scenario!(real_ufw_closes_the_overlays_port, ROUTED).not_in_guests(),
    scenario!(real_firewalld_1_is_opened_without_a_reload, HOST).alone(),
    scenario!(real_firewalld_2_is_opened_without_a_reload, HOST).alone(),
    scenario!(real_networkd_removes_the_vpc_cnis_rules_until_it_is_told, HOST).not_in_guests(),
    scenario!(real_boto3_waits_for_a_token_that_never_comes, ROUTED).not_in_guests(),
];

fn opens(lab: &mut Lab, target: Target, origin: &str, step: &str) -> Result<()> {
    let finding = lab.explains(target, "firewall-drop")?;
    finding.has("/origin/id", origin)?.has("/steps", Value::Array(vec![]))?.mentions(step)?;
    lab.cure(&finding, target)
}

fn real_ufw_is_opened_through_its_own_tool(lab: &mut Lab) -> Result<()> {
    wire(lab, "bridge", &[])?;
    lab.ufw()?;
    lab.node("ufw route deny to $IMDS")?;
    opens(lab, Api, "ufw", "ufw route allow from 198.51.100.0/24")?;
    let finding = lab.explains(Imds, "firewall-drop")?;
    lab.stays_blocked(finding.has("/origin/id", "ufw")?.detail("rule_chain", "ufw-user-forward")?, Imds)?;
    api_server_on_the_node(lab)?;
    opens(lab, Api, "ufw", "ufw allow from 198.51.100.0/24 to any port 6443 proto tcp")?;
    // Neither a rule beside ufw's, nor a policy after it has been turned off, is its doing.
    for script in [
        "$IPTABLES -I FORWARD -d $RESOLVER -j DROP",
        "$IPTABLES -D FORWARD 1; ufw disable; $IPTABLES -P FORWARD DROP",
    ] {
        lab.node(script)?;
        lab.explains(Dns, "firewall-drop")?.has("/origin", Value::Null)?;
    }
    Ok(())
}

fn real_ufw_closes_the_overlays_port(lab: &mut Lab) -> Result<()> {
    overlay(lab)?;
    lab.ufw()?;
    lab.node("ufw default allow routed")?;
    opens(lab, Dns, "ufw", "ufw allow from 192.0.2.0/25 to any port 8472 proto udp")
}

fn real_firewalld_1_is_opened_without_a_reload(lab: &mut Lab) -> Result<()> {
    through_firewalld(lab, "bookworm")
}

fn real_firewalld_2_is_opened_without_a_reload(lab: &mut Lab) -> Result<()> {
    through_firewalld(lab, "trixie")
}

fn through_firewalld(lab: &mut Lab, suite: &str) -> Result<()> {
    let _firewalld = lab.firewalld(suite)?;
    lab.masquerade()?;
    wire(lab, "bridge", &[])?;
    // It lets through whatever has been translated, so only these two meet its defaults.
    lab.at.api = lab.at.node;
    lab.probe_flags[1] = format!("--api={}", lab.at.api);
    lab.servers.api("node", lab.address(Api))?;
    opens(lab, Api, "firewalld", "source address=198.51.100.0/24 port port=443 protocol=tcp")?;
    // The trusted zone would let the pods past this rule. It keeps that zone's chains once it has made them.
    let deny = "rich-rule='rule family=ipv4 port port=22 protocol=tcp drop'";
    lab.node(&format!(
        "firewall-cmd --add-{deny}
         for verb in add remove; do firewall-cmd --zone=trusted --$verb-source=$SPARE; done"
    ))?;
    let finding = lab.explains(Imds, "firewall-drop")?;
    lab.only_looks(finding.never_says("trusted")?, Imds)?;
    lab.node(&format!("firewall-cmd --remove-{deny}"))?;
    opens(lab, Imds, "firewalld", "firewall-cmd --permanent --zone=trusted --add-source=198.51.100.0/24")?;
    lab.trace()?;
    lab.node(
        "policy() { firewall-cmd --permanent --policy no-imds \"$@\"; }
        firewall-cmd --permanent --new-policy no-imds; policy --add-ingress-zone trusted; policy --add-egress-zone ANY
        policy --add-rich-rule \"rule family=ipv4 destination address=$IMDS drop\"; firewall-cmd --reload",
    )?;

    lab.fails(Imds)?;
    lab.finds(Imds, "firewall-drop")?
        .has("/changed/process", "firewalld")?
        .has("/origin/confidence", "observed")?;
    let finding = lab.explains(Imds, "firewall-drop")?;
    lab.stays_blocked(finding.has("/origin/id", "firewalld")?.mentions("no-imds")?, Imds)
}

fn real_networkd_removes_the_vpc_cnis_rules_until_it_is_told(lab: &mut Lab) -> Result<()> {
    lab.boot("trixie", &["/usr/lib/systemd/systemd-networkd"])?;
    two_enis(lab)?;
    let network =
        format!("[Match]\nName=ens5\n[Network]\nAddress={}/25\nGateway={}\n", lab.at.node, lab.at.vpc(1));
    lab.host_file("etc/systemd/network/10-ens5.network", &network)?;
    let restart = |lab: &Lab| {
        lab.node(&format!("rm -rf {HOST_ROOT}/run/systemd/netif"))?;
        let _daemon = lab.background("node", "networkd", "systemd-networkd")?;
        eventually(|| {
            lab.node(&format!("grep -rq ADMIN_STATE=configured {HOST_ROOT}/run/systemd/netif/links"))
        })
    };
    lab.trace()?;
    restart(lab)?;
    lab.fails(Api)?;
    lab.finds(Api, "misrouted")?
        .has("/changed/process", "systemd-network")?
        .has("/origin/confidence", "observed")?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(finding.has("/origin/id", "networkd-foreign-rules")?.mentions("recreate")?, Api)?;
    lab.host_file("run/fix", &finding.script("/origin/commands")?)?;
    lab.node(&format!("chroot {HOST_ROOT} sh -e /run/fix"))?;
    restart(lab)?;
    Target::ALL.into_iter().try_for_each(|target| lab.works(target))
}

fn real_boto3_waits_for_a_token_that_never_comes(lab: &mut Lab) -> Result<()> {
    lab.boot("bookworm", &["python3"])?;
    let ask = |lab: &Lab| {
        let code = "import boto3; own = boto3.Session().get_credentials(); print(own and own.secret_key)";
        lab.sh("pod", &format!("AWS_EC2_METADATA_SERVICE_ENDPOINT=http://$IMDS python3 -c '{code}'"))
    };
    lab.trace()?;
    ensure!(ask(lab)? == CREDENTIAL, "boto3 got no credentials");
    lab.stays_silent(3)?;
    lab.servers.behaviour().hop_limit = 1;
    lab.trace()?;
    ensure!(ask(lab)? == "None", "boto3 got credentials without a token");
    lab.finds(Imds, "imds-hop-limit")?.has("/client/process", "python3")?;
    lab.stop_trace()?.expect(1, &["imds-hop-limit"])?;

    lab.servers.behaviour().tokens_required = false;
    lab.trace()?;
    ensure!(ask(lab)? == CREDENTIAL, "boto3 did not fall back");
    lab.finds(Imds, "imds-hop-limit")?.detail("fell_back_to_v1", true)?;
    Finding(lab.stop_trace()?.summary()?)
        .has("/imds_v1/0/client/process", "python3")?
        .has("/imds_v1/0/count", 2)
        .map(drop)
}
