//! A node wired as the AWS VPC CNI wires it, with two ENIs in one subnet.

use anyhow::Result;
use serde_json::{Value, json};

use super::{HOST, Scenario, scenario};
use crate::lab::{
    Client, Lab,
    Target::{self, Api, Imds},
};

pub const ALL: &[Scenario] = &[
    scenario!(all_policy_rules_of_the_vpc_cni_are_lost, HOST).once(),
    scenario!(the_rule_for_marked_packets_is_lost, HOST).once(),
    scenario!(a_security_group_is_not_blamed_on_the_eni, HOST).once(),
];

/// A pod of ENI number `device`. The VPC takes its address only from that one.
fn eni_pod(lab: &Lab, name: &str, host: u8, device: u8) -> Result<Client> {
    let pod = lab.routed_pod(name, lab.at.vpc(host))?;
    let (ip, table) = (pod.ip, [254, 2][usize::from(device)]);
    lab.vpc(&format!(
        "ip route add {ip} via {} dev up{device} onlink; $IPTABLES -t raw -A PREROUTING -s {ip} ! -i up{device} -j DROP",
        lab.at.vpc(10 + device)
    ))?;
    lab.node(&format!(
        "ip rule add to {ip} priority 512; test {device} = 0 || ip rule add from {ip} lookup 2 priority 1536"
    ))?;
    let interfaces = json!([{ "name": pod.link }, { "name": "eth0", "mac": table.to_string() }]);
    let cached = json!({ "result": { "interfaces": interfaces } });
    lab.host_file(&format!("var/lib/cni/results/aws-cni-{name}-eth0"), &cached.to_string())?;
    Ok(pod)
}

/// The client is on the second ENI. What leaves the VPC is marked, and goes by the first with the node's address.
pub fn two_enis(lab: &mut Lab) -> Result<()> {
    lab.node(
        "ip link add ens6 type veth peer name up1 netns vpc; ip -n vpc link set up1 up
        ip address add 192.0.2.11/25 dev ens6 noprefixroute; ip link set ens6 up
        ip route add $GATEWAY dev ens6 table 2; ip route add default via $GATEWAY table 2
        sysctl -qw net.ipv4.conf.all.arp_ignore=1; ip rule add fwmark 0x80/0x80 priority 1024
        $IPTABLES -t nat -A PREROUTING -i eni+ -d $IMDS -j CONNMARK --set-xmark 0x80/0x80
        for table in nat mangle; do $IPTABLES -t $table -A PREROUTING -j CONNMARK --restore-mark --mask 0x80; done
        $IPTABLES -t nat -A POSTROUTING ! -d 192.0.2.0/24 -j SNAT --to $NODE",
    )?;
    lab.vpc("$IPTABLES -t raw -A PREROUTING -s $NODE ! -i up0 -j DROP")?;
    lab.await_carrier("node", "ens6")?;
    lab.variant.wiring = crate::lab::Wiring::Routed;
    lab.bystanders.push(eni_pod(lab, "first", 78, 0)?);
    lab.client = eni_pod(lab, "pod", 77, 1)?;
    Target::ALL.into_iter().try_for_each(|target| lab.works(target))
}

fn all_policy_rules_of_the_vpc_cni_are_lost(lab: &mut Lab) -> Result<()> {
    two_enis(lab)?;
    let resolver = std::net::SocketAddr::new(lab.bystanders[0].ip, 53);
    lab.servers.dns("first", resolver, crate::lab::servers::Resolver::Answers)?;
    lab.dns_endpoint(resolver)?;
    lab.node(
        "$IPTABLES -t nat -A PREROUTING -i eni+ -d $IMDS -j CONNMARK --set-xmark 0x80/0x80
        $IPTABLES -t nat -A PREROUTING -j CONNMARK --restore-mark --mask 0x80
        for priority in 512 512 1024 1536; do ip rule del priority $priority; done",
    )?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(finding.detail("table", 2)?.mentions("aws-cni-pod-eth0")?, Api)
}

fn the_rule_for_marked_packets_is_lost(lab: &mut Lab) -> Result<()> {
    two_enis(lab)?;
    lab.node("ip rule del priority 1024")?;
    let finding = lab.explains(Imds, "misrouted")?;
    lab.cure(finding.detail("missing_rule", "fwmark 0x80/0x80 lookup main")?, Imds)
}

fn a_security_group_is_not_blamed_on_the_eni(lab: &mut Lab) -> Result<()> {
    two_enis(lab)?;
    lab.host_file("run/systemd/netif/state", "")?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    lab.explains(Api, "no-reply")?.detail("interface", "ens6")?;
    lab.client = lab.bystanders.remove(0);
    lab.explains(Api, "no-reply")?.detail("interface", "ens5")?.has("/origin", Value::Null).map(drop)
}
