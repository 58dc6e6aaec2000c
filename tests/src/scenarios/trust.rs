//! What a pod or a stranger does must not change what probe says of the node.

use std::net::UdpSocket;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{ROUTED, Scenario, daemon::shows, scenario};
use crate::lab::{
    Finding, Lab,
    Target::Dns,
    processes::{contains_all, eventually, resident},
    rules::Rule,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_pod_names_no_target_that_the_node_knows, ROUTED).once(),
    scenario!(a_pods_query_cannot_pass_for_checks, ROUTED).once(),
    scenario!(only_a_pods_answer_ends_a_cut_off, ROUTED),
];

fn a_pod_names_no_target_that_the_node_knows(lab: &mut Lab) -> Result<()> {
    lab.probe_flags.retain(|flag| flag.starts_with("--imds"));
    lab.kube_proxy_likeness("iptables-nft", lab.at.resolver())?;
    lab.node("iptables-nft -t nat -A KUBE-SERVICES -d $API -p tcp --dport 443 -j KUBE-SEP-DNS -m comment --comment 'default/kubernetes:https cluster IP'")?;
    lab.node("cp /bin/sh /run/kubelet; mkfifo /run/never")?;
    let _kubelet = lab.background(
        "pod",
        "kubelet",
        "/run/kubelet -c 'echo up; read x </run/never' --cluster-dns=203.0.113.99",
    )?;
    let _app = resident("pod", &[("KUBERNETES_SERVICE_HOST", "203.0.113.98")])?;
    eventually(|| contains_all(&lab.node("cat /run/kubelet.log")?, &["up"]))?;
    let ready = lab.trace()?.text.clone();
    ensure!(!ready.contains("203.0.113.9"), "{ready}");
    contains_all(&ready, &[&lab.at.api.to_string(), &lab.at.dns.to_string()])
}

fn drop_the_pods_queries(lab: &Lab) -> Result<()> {
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.resolver()).drop())
}

fn a_pods_query_cannot_pass_for_checks(lab: &mut Lab) -> Result<()> {
    drop_the_pods_queries(lab)?;
    let (mut daemon, resolver) = (lab.start_probe(&["daemon"])?, lab.address(Dns));
    within("pod", || {
        let socket = UdpSocket::bind("0.0.0.0:0")?;
        // The obvious way to make an id of a port.
        let id = (!socket.local_addr()?.port()).to_be_bytes();
        Ok(socket.send_to(&[&id[..], &[1, 0, 0, 1], &[0; 11]].concat(), resolver)?)
    })?;
    Finding(daemon.next_finding()?).has("/cause", "firewall-drop").map(drop)
}

fn only_a_pods_answer_ends_a_cut_off(lab: &mut Lab) -> Result<()> {
    let (other, daemon) = (lab.routed_pod("other", lab.at.pod(8))?, lab.start_probe(&["daemon"])?);
    let is = |value| format!(r#"probe_pods_cut_off{{target="dns"}} {value}"#);
    drop_the_pods_queries(lab)?;
    for client in [&lab.client, &other] {
        ensure!(lab.request(client, Dns)?.is_some(), "it should fail");
    }
    eventually(|| shows("/metrics", &[&is(1)]))?;
    lab.works_for(&lab.host(), Dns)?;
    let answered = format!(r#"outcome="noerror",resolver="{}",target="dns"}} 1"#, lab.at.resolver());
    eventually(|| shows("/metrics", &[&answered]))?;
    shows("/metrics", &[&is(1)])?;
    lab.flush("node", "filter", "forward")?;
    // The first may be followed packet by packet, and the later ones only counted.
    eventually(|| lab.works(Dns).and_then(|()| shows("/metrics", &[&is(0)])))?;
    daemon.stop(Signal::SIGTERM).map(drop)
}
