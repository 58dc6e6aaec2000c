//! Connections to the node's pods and node ports, under `--inbound`.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{ROUTED, Scenario, daemon::shows, scenario};
use crate::lab::{
    Finding, Lab, Wiring,
    probe::Probe,
    processes::eventually,
    rules::Rule,
    tardy::{Tardy, ask, connect, dial_from_shared_port},
    within,
};

const WIRINGS: &[Wiring] = &[Wiring::Routed, Wiring::Bridged];

pub const ALL: &[Scenario] = &[
    scenario!(inbound_requests_work_and_are_counted, WIRINGS),
    scenario!(inbound_probes_of_the_host_fail, WIRINGS),
    scenario!(inbound_requests_meet_a_firewall, WIRINGS).on_every_kernel(),
    scenario!(inbound_requests_find_a_node_port_without_endpoints, ROUTED).once(),
    scenario!(inbound_requests_find_the_wrong_target_port, WIRINGS),
    scenario!(inbound_replies_leave_by_another_uplink, ROUTED),
    scenario!(inbound_requests_go_to_a_dead_endpoint_elsewhere, ROUTED).once(),
    scenario!(inbound_scans_raise_nothing_and_hide_nothing, ROUTED).alone(),
    scenario!(inbound_requests_of_other_pods_are_left_out, ROUTED).once(),
];

/// The lab's pod serves, at its own address and at a node port.
struct Web {
    pod: SocketAddr,
    node_port: SocketAddr,
}

fn web(lab: &mut Lab) -> Result<Web> {
    let web = without_server(lab)?;
    Tardy::start("pod", web.pod)?;
    Ok(web)
}

fn without_server(lab: &mut Lab) -> Result<Web> {
    let web =
        Web { pod: SocketAddr::new(lab.client.ip, 8080), node_port: SocketAddr::new(lab.at.node, 30080) };
    lab.kubelet_knows("shop_web-0", web.pod.ip())?;
    lab.vpc("ip route add $POD_RANGE/$POD_BITS via $NODE")?;
    publish(lab, web.node_port, web.pod)?;
    lab.probe_flags.push("--inbound".into());
    Ok(web)
}

fn publish(lab: &Lab, node_port: SocketAddr, endpoint: SocketAddr) -> Result<()> {
    lab.rule("node", &Rule::new("nat", "prerouting").to(node_port).dnat(endpoint))
}

fn works(from: &str, to: SocketAddr) -> Result<()> {
    ask(&connect(from, to)?, 100)
}

fn fails(probe: &mut Probe, from: &str, to: SocketAddr, cause: &str) -> Result<Finding> {
    ensure!(works(from, to).is_err(), "the fault did not break {to}");
    let finding = Finding(probe.next_finding()?);
    finding.has("/cause", cause)?.has("/target", "inbound")?.has("/address", to.to_string())?;
    Ok(finding)
}

fn inbound_requests_work_and_are_counted(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    let own = SocketAddr::new(lab.at.node, 22);
    Tardy::start("node", own)?;
    let daemon = lab.start_probe(&["daemon"])?;
    lab.trace()?;
    [("vpc", web.pod), ("vpc", web.node_port), ("node", web.pod), ("vpc", own)]
        .into_iter()
        .try_for_each(|(from, to)| works(from, to))?;
    let counts = lab.stays_silent(0)?.summary()?["targets"]["inbound"].take();
    ensure!(counts == serde_json::json!({ "ok": 3 }), "{counts}");
    // Without the per-packet hook, the host's own is not counted.
    eventually(|| shows("/metrics", &[r#"probe_connections_total{outcome="ok",target="inbound"} "#]))?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])
}

/// Its pod starts after probe.
fn inbound_probes_of_the_host_fail(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    lab.trace()?;
    let new = SocketAddr::new(lab.pod("new", lab.at.pod(8))?.ip, 8081);
    Tardy::start(
        "new",
        SocketAddr::new(if lab.variant.ipv6 { "::1" } else { "127.0.0.1" }.parse()?, new.port()),
    )?;
    std::thread::sleep(Duration::from_secs(1));
    fails(lab.trace()?, "node", new, "connection-refused")?.mentions(if lab.variant.ipv6 {
        "[::1]"
    } else {
        "127.0.0.1"
    })?;
    lab.rule("node", &Rule::new("filter", "output").to(web.pod).drop().comment("lockdown"))?;
    fails(lab.trace()?, "node", web.pod, "firewall-drop")?
        .mentions("lockdown")?
        .has("/server/pod", "shop/web-0")
        .map(drop)
}

fn inbound_requests_meet_a_firewall(lab: &mut Lab) -> Result<()> {
    let web = without_server(lab)?;
    // Only a process that runs in the pod is named.
    let _server = lab.background(
        "pod",
        "spin",
        &format!("{} spin {} /dev/null", std::env::current_exe()?.display(), web.pod),
    )?;
    eventually(|| connect("vpc", web.pod))?;
    lab.rule("node", &Rule::new("filter", "forward").to(web.pod).drop().comment("nothing new"))?;
    for (mode, asked) in [("trace", web.node_port), ("daemon", web.pod)] {
        let finding = fails(&mut lab.start_probe(&[mode])?, "vpc", asked, "firewall-drop")?;
        finding.mentions("nothing new")?.has("/server/pod", "shop/web-0")?.has("/server/process", "lab")?;
    }
    Ok(())
}

fn inbound_requests_find_a_node_port_without_endpoints(lab: &mut Lab) -> Result<()> {
    web(lab)?;
    lab.node(
        "$IPTABLES -N KUBE-EXTERNAL-SERVICES; $IPTABLES -A INPUT -j KUBE-EXTERNAL-SERVICES
        refuse() { $IPTABLES -A KUBE-EXTERNAL-SERVICES -p tcp --dport $1 -m comment --comment \"$2\" -j $3; }
        refuse 30081 'shop/cart:http has no local endpoints' DROP; refuse 30082 'shop/pay has no endpoints' REJECT",
    )?;
    for (port, words) in [(30081, "service-name=cart"), (30082, "service-name=pay")] {
        let asked = SocketAddr::new(lab.at.node, port);
        fails(lab.trace()?, "vpc", asked, "service-no-endpoints")?.mentions(words)?;
    }
    Ok(())
}

fn inbound_requests_find_the_wrong_target_port(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    let asked = SocketAddr::new(lab.at.node, 30081);
    publish(lab, asked, SocketAddr::new(web.pod.ip(), 80))?;
    fails(lab.trace()?, "vpc", asked, "connection-refused")?
        .mentions(":8080")?
        .has("/server/pod", "shop/web-0")
        .map(drop)
}

fn inbound_replies_leave_by_another_uplink(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    lab.second_uplink()?;
    lab.node("$IP rule add from $POD lookup 2 priority 1536")?;
    // Such a reply arrives, until the network checks its source.
    lab.trace()?;
    works("vpc", web.node_port)?;
    ensure!(lab.stays_silent(0)?.summary()?["targets"]["inbound"]["ok"] == 1, "it was not counted");
    lab.vpc("$IPTABLES -t raw -A PREROUTING -i up1 -s $NODE -j DROP")?;
    for mode in ["trace", "daemon"] {
        let finding = fails(&mut lab.start_probe(&[mode])?, "vpc", web.node_port, "misrouted")?;
        finding.detail("interface", "ens6")?.mentions("came in by ens5")?.mentions("1536")?;
    }
    Ok(())
}

/// As under externalTrafficPolicy Cluster.
fn inbound_requests_go_to_a_dead_endpoint_elsewhere(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    let (asked, endpoint) = (SocketAddr::new(lab.at.node, 30081), lab.at.spare_server());
    Tardy::start("vpc", endpoint)?;
    publish(lab, asked, endpoint)?;
    lab.rule("node", &Rule::new("nat", "postrouting").to(endpoint).with("-j MASQUERADE", "masquerade"))?;
    lab.trace()?;
    works("vpc", asked)?;
    lab.security_group(endpoint.ip(), true)?;
    fails(lab.trace()?, "vpc", asked, "no-reply")?
        .detail("endpoint", endpoint.to_string())?
        .has("/server", Value::Null)?;

    // The client uses the same port for another server while it waits.
    lab.stop_trace()?;
    lab.trace()?;
    let _waiting = dial_from_shared_port("vpc", asked)?;
    std::thread::sleep(Duration::from_millis(300));
    let _unrelated = dial_from_shared_port("vpc", web.pod)?;
    Finding(lab.trace()?.next_finding()?)
        .has("/cause", "no-reply")?
        .has("/address", asked.to_string())
        .map(drop)
}

fn inbound_scans_raise_nothing_and_hide_nothing(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    lab.rule("node", &Rule::new("filter", "forward").to(web.pod).drop())?;
    lab.trace()?;
    let knock = |address| _ = TcpStream::connect_timeout(&address, Duration::from_millis(20));
    within("vpc", || {
        (1..2000).for_each(|port| {
            [lab.at.node, web.pod.ip()].into_iter().for_each(|ip| knock(SocketAddr::new(ip, port)))
        });
        Ok(())
    })?;
    lab.vpc("ip route replace $POD_RANGE/$POD_BITS via $NODE src $SERVER")?;
    fails(lab.trace()?, "vpc", web.pod, "firewall-drop")?
        .has("/client/ip", lab.at.api_server().ip().to_string())?;
    let transcript = lab.stop_trace()?;
    ensure!(transcript.summary()?["lost_events"] == 0, "{}", transcript.text);
    transcript.expect(1, &["firewall-drop"])
}

fn inbound_requests_of_other_pods_are_left_out(lab: &mut Lab) -> Result<()> {
    let web = web(lab)?;
    let other = lab.routed_pod("other", lab.at.pod(8))?.ip;
    lab.probe_flags.push("--pod=shop/web-0".into());
    lab.trace()?;
    for from in ["vpc", "node"] {
        ensure!(works(from, SocketAddr::new(other, 80)).is_err(), "nothing listens there");
        fails(lab.trace()?, from, SocketAddr::new(web.pod.ip(), 80), "connection-refused")?;
    }
    lab.stop_trace()?.expect(1, &["connection-refused"; 2])
}
