//! eBPF dataplanes, as likenesses, and the kernel's own netkit and Open vSwitch.

use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{
    ROUTED, Scenario,
    daemon::{daemon_finds, shows},
    scenario,
};
use crate::lab::{
    Finding, Lab,
    Target::{self, Api, Dns, Imds},
    dataplane::{
        Dataplane,
        Hook::{self, Classic, Netkit, Newest},
        Likeness::{self, AwsAgent, Calico, Cilium, Unknown},
        Verdict,
    },
    processes::eventually,
    servers::Resolver,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(cilium_is_silent_while_healthy, ROUTED).once(),
    scenario!(an_unknown_dataplane_is_silent_while_healthy, ROUTED).once(),
    scenario!(cilium_gives_its_reason_for_a_drop, ROUTED).once(),
    scenario!(cilium_drops_under_classic_tc, ROUTED).on_oldest_kernel().once(),
    scenario!(cilium_has_no_backend_or_a_dead_one, ROUTED).once(),
    scenario!(cilium_does_not_masquerade, ROUTED).once(),
    scenario!(cilium_drops_the_token_at_its_hop_limit, ROUTED).once(),
    scenario!(cilium_leads_to_a_hung_resolver, ROUTED).once(),
    scenario!(cilium_swallows_a_request, ROUTED).once(),
    scenario!(calico_drops_or_has_no_backend_in_its_maps, ROUTED).once(),
    scenario!(an_unknown_dataplane_drops_or_leads_to_a_dead_endpoint, ROUTED).once(),
    scenario!(the_aws_policy_agent_drops, ROUTED).once(),
];

/// Only the newest guest runs these.
pub const NEWEST_KERNEL: &[Scenario] = &[
    scenario!(cilium_runs_on_netkit, ROUTED).once(),
    scenario!(open_vswitch_has_no_flow, ROUTED).once(),
    super::guests::HARDENED,
    super::slow::THROTTLED,
];

/// No sentence may send the reader to what these packets never pass.
pub fn spares_netfilter(finding: &Finding) -> Result<&Finding> {
    ["kube-proxy", "iptables", "nft ", "tc filter del"].into_iter().try_fold(finding, Finding::never_says)
}

/// The DNS Service's backend becomes a pod on this node, where nothing listens yet.
pub fn local_resolver(lab: &Lab, dataplane: &mut Dataplane, hook: Hook) -> Result<SocketAddr> {
    let ip = lab.at.pod(53);
    dataplane.adopt(&if hook == Netkit { lab.netkit_pod("dns", ip) } else { lab.routed_pod("dns", ip) }?)?;
    lab.kubelet_knows("kube-system_coredns-0", ip)?;
    dataplane.serve(lab, Dns, Some(SocketAddr::new(ip, 53)))?;
    Ok(SocketAddr::new(ip, 53))
}

fn is_silent(lab: &mut Lab, likeness: Likeness, hook: Hook) -> Result<Dataplane> {
    let mut dataplane = lab.dataplane(likeness, hook)?;
    lab.trace()?;
    Target::ALL.into_iter().try_for_each(|target| lab.works(target))?;
    lab.stays_silent(3)?;
    lab.check(&[])?.expect(0, &[])?;
    lab.servers.dns("dns", local_resolver(lab, &mut dataplane, hook)?, Resolver::Answers)?;
    let daemon = lab.start_probe(&["daemon"])?;
    (0..5).try_for_each(|_| lab.works(Dns))?;
    eventually(|| shows("/metrics", &[r#"{outcome="noerror",resolver="198.51.100.53:53",target="dns"} 5"#]))?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])?;
    Ok(dataplane)
}

fn cilium_is_silent_while_healthy(lab: &mut Lab) -> Result<()> {
    is_silent(lab, Cilium, Newest).map(drop)
}

fn an_unknown_dataplane_is_silent_while_healthy(lab: &mut Lab) -> Result<()> {
    is_silent(lab, Unknown, Classic).map(drop)
}

fn cilium_gives_its_reason_for_a_drop(lab: &mut Lab) -> Result<()> {
    let (mut cilium, server) = (lab.dataplane(Cilium, Newest)?, lab.at.api_server());
    for (reason, words) in [(133, "no policy allows it"), (181, "ciliumnetworkpolicies")] {
        cilium.block(server, Verdict::Egress(reason))?;
        let finding = lab.explains(Api, "tc-drop")?;
        spares_netfilter(&finding)?.detail("dataplane_reason", reason)?.detail("direction", "egress")?;
        lab.stays_blocked(finding.detail("dataplane", "cilium")?.mentions(words)?, Api)?;
    }
    for (reason, words) in [(132, "source address is not the pod's own"), (250, "cilium-dbg monitor")] {
        cilium.block(server, Verdict::Egress(reason))?;
        lab.explains(Api, "tc-drop")?
            .detail("dataplane_reason", reason)?
            .mentions(words)?
            .never_says("a network policy")?;
    }
    cilium.block(server, Verdict::Drop)?;
    lab.explains(Api, "tc-drop")?.mentions("Cilium gave no reason")?.never_says("dataplane_reason")?;
    cilium.allow(server)?;
    lab.cured(Api)
}

/// The program on the client's device enforces the server's policy too.
fn ingress_policy_drops(lab: &mut Lab, cilium: &mut Dataplane, resolver: SocketAddr) -> Result<()> {
    cilium.block(resolver, Verdict::Ingress(133))?;
    let finding = lab.explains(Dns, "tc-drop")?;
    spares_netfilter(&finding)?.detail("direction", "ingress")?.mentions("kube-system/coredns-0")?;
    lab.stop_trace()?;
    daemon_finds(lab, &mut lab.start_probe(&["daemon"])?, Dns, "tc-drop")?.detail("direction", "ingress")?;
    cilium.allow(resolver)?;
    lab.cured(Dns)
}

fn cilium_drops_under_classic_tc(lab: &mut Lab) -> Result<()> {
    let mut cilium = lab.dataplane(Cilium, Classic)?;
    let resolver = local_resolver(lab, &mut cilium, Classic)?;
    lab.servers.dns("dns", resolver, Resolver::Answers)?;
    ingress_policy_drops(lab, &mut cilium, resolver)
}

fn backend_is_dead(lab: &mut Lab, target: Target, backend: SocketAddr) -> Result<()> {
    lab.security_group(backend.ip(), true)?;
    spares_netfilter(&lab.explains(target, "no-reply")?)?.detail("endpoint", backend.to_string())?;
    lab.security_group(backend.ip(), false)?;
    lab.cured(target)
}

fn cilium_has_no_backend_or_a_dead_one(lab: &mut Lab) -> Result<()> {
    let mut cilium = lab.dataplane(Cilium, Newest)?;
    backend_is_dead(lab, Api, lab.at.api_server())?;
    backend_is_dead(lab, Dns, lab.at.resolver())?;
    cilium.serve(lab, Api, None)?;
    let finding = lab.explains(Api, "service-no-endpoints")?;
    spares_netfilter(&finding)?
        .detail("dataplane_reason", 158)?
        .mentions("the maps of Cilium have no backend")?;
    cilium.serve(lab, Api, Some(lab.at.api_server()))?;
    lab.cured(Api)
}

fn cilium_does_not_masquerade(lab: &mut Lab) -> Result<()> {
    let mut cilium = lab.dataplane(Cilium, Newest)?;
    cilium.masquerade(None)?;
    let finding = lab.explains(Imds, "snat-missing")?;
    lab.only_looks(spares_netfilter(&finding)?.mentions("enable-ipv4-masquerade")?, Imds)?;
    cilium.masquerade(Some(lab.at.node))?;
    lab.cured(Imds)
}

fn cilium_drops_the_token_at_its_hop_limit(lab: &mut Lab) -> Result<()> {
    let _cilium = lab.dataplane(Cilium, Newest)?;
    lab.servers.behaviour().hop_limit = 1;
    lab.explains(Imds, "imds-hop-limit")?.detail("needed_hop_limit", 2)?;
    lab.servers.behaviour().hop_limit = 2;
    lab.cured(Imds)
}

fn cilium_leads_to_a_hung_resolver(lab: &mut Lab) -> Result<()> {
    let mut cilium = lab.dataplane(Cilium, Newest)?;
    let resolver = local_resolver(lab, &mut cilium, Newest)?;
    spares_netfilter(&lab.explains(Dns, "connection-refused")?)?;
    let _hung = within("dns", || Ok(UdpSocket::bind(resolver)?))?;
    spares_netfilter(&lab.explains(Dns, "server-silent")?)?.mentions("coredns-0")?;
    lab.stop_trace()?;
    daemon_finds(lab, &mut lab.start_probe(&["daemon"])?, Dns, "server-silent").map(drop)
}

fn cilium_swallows_a_request(lab: &mut Lab) -> Result<()> {
    let mut cilium = lab.dataplane(Cilium, Classic)?;
    cilium.block(lab.at.api_server(), Verdict::Swallow)?;
    spares_netfilter(&lab.explains(Api, "path-broken")?)?
        .mentions("last seen entering Cilium")?
        .has("/confidence", "inferred")
        .map(drop)
}

fn calico_drops_or_has_no_backend_in_its_maps(lab: &mut Lab) -> Result<()> {
    let mut calico = lab.dataplane(Calico, Classic)?;
    calico.block(lab.at.resolver(), Verdict::Drop)?;
    spares_netfilter(&lab.explains(Dns, "tc-drop")?)?
        .detail("dataplane", "calico")?
        .mentions("calico-node -bpf")?;
    calico.serve(lab, Api, None)?;
    spares_netfilter(&lab.explains(Api, "service-no-endpoints")?)?
        .mentions("the maps of Calico have no backend")
        .map(drop)
}

fn an_unknown_dataplane_drops_or_leads_to_a_dead_endpoint(lab: &mut Lab) -> Result<()> {
    let mut unknown = lab.dataplane(Unknown, Newest)?;
    backend_is_dead(lab, Api, lab.at.api_server())?;
    // What it leaves in the packet only looks like Cilium's note.
    unknown.block(lab.at.api_server(), Verdict::Egress(133))?;
    spares_netfilter(&lab.explains(Api, "tc-drop")?)?.mentions("own_from_pod")?.never_says("Cilium").map(drop)
}

fn the_aws_policy_agent_drops(lab: &mut Lab) -> Result<()> {
    let mut agent = lab.dataplane(AwsAgent, Classic)?;
    agent.block(lab.address(Api), Verdict::Drop)?;
    let finding = lab.explains(Api, "tc-drop")?;
    finding
        .detail("dataplane", "aws-network-policy-agent")?
        .mentions("aws-eks-na-cli")?
        .never_says("tc filter del")?;
    agent.allow(lab.address(Api))?;
    // What it lets through still passes netfilter.
    lab.drop_by_default("forward")?;
    lab.explains(Api, "firewall-drop").map(drop)
}

fn cilium_runs_on_netkit(lab: &mut Lab) -> Result<()> {
    lab.node("ip link del $LINK; ip netns del pod")?;
    lab.client = lab.netkit_pod("web", lab.at.pod(8))?;
    let mut cilium = is_silent(lab, Cilium, Netkit)?;
    backend_is_dead(lab, Api, lab.at.api_server())?;
    ingress_policy_drops(lab, &mut cilium, SocketAddr::new(lab.at.pod(53), 53))
}

fn open_vswitch_has_no_flow(lab: &mut Lab) -> Result<()> {
    lab.plug_into_open_vswitch("ovs-system", &lab.client.link)?;
    let finding = lab.explains(Api, "path-broken")?;
    spares_netfilter(&finding)?.detail("dataplane", "open-vswitch")?.mentions("ovs-dpctl").map(drop)
}
