//! What looks odd and is fine. A false alarm counts as heavily as a miss.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::{libc, sys::signal::Signal};
use socket2::Socket;

use super::{BRIDGED, EVERYWHERE, ROUTED, Scenario, scenario, services::resolver_on_the_bridge};
use crate::lab::{
    Lab,
    Target::{self, Api, Dns, Imds},
    Wiring,
    processes::eventually,
    rules::Rule,
    scaled,
    servers::Resolver,
    set_option,
    tardy::dial_from_shared_port,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_healthy_node_is_reported_healthy, EVERYWHERE).on_oldest_kernel(),
    scenario!(odd_sockets_are_followed, ROUTED),
    scenario!(the_host_does_not_mind_hop_limit_1, &[Wiring::Host]).once(),
    scenario!(slow_answers_are_no_failures, ROUTED).once(),
    scenario!(an_idle_watch_is_no_failure, ROUTED).once(),
    scenario!(a_bulk_transfer_is_no_failure, &[Wiring::Nested]).recorded_on_oldest_kernel().once(),
    scenario!(a_reset_after_the_answer_is_no_failure, ROUTED).recorded_on_oldest_kernel().once(),
    scenario!(cancelled_and_pipelined_requests_are_no_failures, ROUTED).once(),
    scenario!(one_lost_keepalive_is_no_failure, ROUTED).once(),
    scenario!(a_handshake_that_ends_late_is_no_failure, ROUTED).once(),
    scenario!(a_connection_that_shares_the_source_port_is_not_mistaken, ROUTED).once(),
    scenario!(ordinary_refusals_are_no_failures, ROUTED).once(),
    scenario!(a_working_metadata_proxy_is_no_failure, ROUTED).once(),
    scenario!(a_resolver_on_the_same_bridge_works, BRIDGED).recorded_on_oldest_kernel(),
    scenario!(a_connection_that_was_closed_earlier_is_no_failure, ROUTED).once(),
    scenario!(another_nodes_failures_are_ignored, ROUTED).once(),
];

fn a_healthy_node_is_reported_healthy(lab: &mut Lab) -> Result<()> {
    lab.rule("node", &Rule::new("filter", lab.passage()).to(lab.at.spare_server()).drop())?;
    lab.trace_verbosely()?;
    Target::ALL.into_iter().try_for_each(|target| lab.works(target))?;
    let text = lab.stays_silent(4)?.text;
    for words in ["PUT 200", "GET 200", "ens5", &format!("DNAT {}", lab.at.api_server()), "(ttl 64)"] {
        ensure!(text.contains(words), "-v should show `{words}`:\n{text}");
    }
    lab.check(&[])?.expect(0, &[])
}

fn odd_sockets_are_followed(lab: &mut Lab) -> Result<()> {
    lab.trace_verbosely()?;
    for (habit, target) in [("options", Imds), ("options", Api), ("dual-stack", Api), ("unconnected", Dns)] {
        lab.habit(&["--habit", habit]);
        lab.works(target)?;
    }
    let transcript = lab.stays_silent(5)?;
    let followed = |line: &serde_json::Value| {
        line["request_path"].to_string().contains("ens5") && line["client"]["ip"] == lab.client.ip.to_string()
    };
    let connections = transcript.of_type("connection");
    ensure!(connections.len() >= 5 && connections.iter().all(followed), "{}", transcript.text);
    Ok(())
}

fn a_handshake_that_ends_late_is_no_failure(lab: &mut Lab) -> Result<()> {
    let idles = |lab: &Lab, milliseconds| {
        let api = lab.address(Api);
        let _client = within(&lab.client.namespace, || Ok(TcpStream::connect(api)?))?;
        sleep(Duration::from_millis(milliseconds));
        anyhow::Ok(())
    };
    lab.trace()?;
    // The server sends its SYN-ACK again, and the second ACK gets through.
    lab.node(
        "nft 'add table ip once; add chain ip once own { type filter hook forward priority 0; }
            add rule ip once own tcp dport 6443 tcp flags == ack numgen inc mod 1000 0 drop'",
    )?;
    idles(lab, 1800)?;
    // This server discards every bare ACK.
    let endpoint = SocketAddr::new(lab.at.node, 6443);
    let server = within("node", || Ok(Socket::from(TcpListener::bind(endpoint)?)))?;
    set_option(&server, libc::SOL_TCP, libc::TCP_DEFER_ACCEPT, &30_i32.to_ne_bytes())?;
    lab.api_endpoint(endpoint)?;
    idles(lab, 500)?;
    lab.stays_silent(2).map(drop)
}

fn the_host_does_not_mind_hop_limit_1(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    lab.trace()?;
    lab.works(Imds)?;
    lab.stays_silent(2).map(drop)
}

fn slow_answers_are_no_failures(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--patience=8000"]);
    lab.trace()?;
    for (target, delay) in [(Imds, 300), (Dns, 1300), (Api, 4000)] {
        lab.servers.behaviour().delay = Duration::from_millis(delay);
        lab.works(target)?;
    }
    lab.stays_silent(4).map(drop)
}

fn an_idle_watch_is_no_failure(lab: &mut Lab) -> Result<()> {
    let mut older = lab.watch_api(&lab.client)?;
    lab.trace()?;
    let mut newer = lab.watch_api(&lab.client)?;
    // Time itself is the subject here: two keepalives, and longer than any finding is held.
    sleep(Duration::from_secs(5));
    for watch in [&mut older, &mut newer] {
        writeln!(watch.stdin.take().context("no stdin")?)?;
        ensure!(watch.wait()?.success(), "the watch broke");
    }
    lab.stays_silent(1).map(drop)
}

fn a_bulk_transfer_is_no_failure(lab: &mut Lab) -> Result<()> {
    lab.vpc("ip link set up0 gso_max_segs 1")?;
    lab.habit(&["--habit=bulk", "--patience=5000"]);
    lab.trace()?;
    lab.works(Api)?;
    let summary = lab.stays_silent(1)?.summary()?;
    ensure!(summary["lost_events"] == 0, "the kernel side must ration a busy connection: {summary}");
    Ok(())
}

fn a_reset_after_the_answer_is_no_failure(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().reset_after_answer = true;
    lab.trace()?;
    lab.works(Imds)?;
    let mut watch = lab.watch_api(&lab.client)?;
    lab.sh("pod", "while ss -tH | grep -q ESTAB; do sleep 0.02; done")?;
    watch.kill()?;
    lab.stays_silent(3).map(drop)
}

fn cancelled_and_pipelined_requests_are_no_failures(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().delay = Duration::from_millis(2);
    let daemon = (!crate::guest::is_guest()).then(|| lab.start_probe(&["daemon"])).transpose()?;
    lab.trace()?;
    for (habit, target, times) in [("cancel", Dns, 10), ("cancel", Api, 3), ("pipeline", Dns, 1)] {
        lab.habit(&["--habit", habit]);
        (0..times).try_for_each(|_| lab.works(target))?;
    }
    sleep(scaled(Duration::from_secs(1)));
    lab.stays_silent(200)?;
    daemon.map_or(Ok(()), |daemon| daemon.stop(Signal::SIGTERM)?.expect(0, &[]))
}

fn one_lost_keepalive_is_no_failure(lab: &mut Lab) -> Result<()> {
    lab.trace()?;
    let mut watch = lab.watch_api(&lab.client)?;
    sleep(Duration::from_millis(500));
    lab.vpc("$IPTABLES -A INPUT -p tcp -m statistic --mode nth --every 99 --packet 0 -j DROP")?;
    sleep(Duration::from_secs(5));
    lab.vpc("$IPTABLES -vL INPUT | grep -Eq '^ +1 '")?;
    writeln!(watch.stdin.take().context("no stdin")?)?;
    ensure!(watch.wait()?.success(), "the watch broke");
    lab.stays_silent(1).map(drop)
}

fn a_connection_that_shares_the_source_port_is_not_mistaken(lab: &mut Lab) -> Result<()> {
    let (api, other) = (lab.address(Api), lab.at.spare_server());
    lab.servers.api("vpc", other)?;
    let daemon = lab.start_probe(&["daemon"])?;
    let dial = |to| {
        let socket = dial_from_shared_port("pod", to)?;
        eventually(|| Ok(socket.peer_addr()?)).map(|_| socket)
    };
    let (_watch, unrelated) = (dial(api)?, dial(other)?);
    lab.rule("node", &Rule::new("filter", "forward").to(other).drop())?;
    unrelated.send(b"unrelated")?;
    sleep(Duration::from_secs(3));
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])
}

fn ordinary_refusals_are_no_failures(lab: &mut Lab) -> Result<()> {
    let nxdomain = SocketAddr::new(lab.at.spare_server().ip(), 53);
    lab.servers.dns("vpc", nxdomain, Resolver::Rcode(3))?;
    lab.dns_endpoint(nxdomain)?;
    lab.trace()?;
    lab.works(Dns)?;
    lab.habit(&["--habit=v1-first"]);
    lab.works(Imds)?;
    lab.servers.behaviour().refusal = Some("404 Not Found");
    lab.fails(Imds)?;
    lab.stays_silent(5).map(drop)
}

fn a_working_metadata_proxy_is_no_failure(lab: &mut Lab) -> Result<()> {
    let agent = SocketAddr::new(lab.at.node, 8181);
    lab.servers.behaviour().hop_limit = 1;
    lab.servers.proxy("node", agent, lab.address(Imds))?;
    lab.rule("node", &Rule::new("nat", "prerouting").to(lab.address(Imds)).dnat(agent))?;
    lab.trace()?;
    lab.works(Imds)?;
    lab.stays_silent(4)?;
    lab.check(&[])?.expect(0, &[])
}

fn a_resolver_on_the_same_bridge_works(lab: &mut Lab) -> Result<()> {
    resolver_on_the_bridge(lab, true)?;
    // The bridge forgets at once, so it floods every frame to a third pod too.
    lab.bridged_pod("bystander", lab.at.pod(9))?;
    lab.node("ip link set cni0 type bridge ageing_time 0")?;
    lab.trace()?;
    Target::ALL.into_iter().try_for_each(|target| lab.works(target))?;
    lab.stays_silent(4).map(drop)
}

fn a_connection_that_was_closed_earlier_is_no_failure(lab: &mut Lab) -> Result<()> {
    // Both ends go on retransmitting into the fault.
    lab.servers.behaviour().hop_limit = 1;
    lab.fails(Imds)?;
    let transcript = lab.start_probe(&["trace", "--duration=3s"])?.wait()?;
    ensure!(transcript.summary()?["connections"] == 0, "{}", transcript.text);
    transcript.expect(0, &[])
}

fn another_nodes_failures_are_ignored(lab: &mut Lab) -> Result<()> {
    lab.namespace("neighbour")?;
    lab.vpc("ip link add up2 type veth peer name eth0 netns neighbour; ip link set up2 up")?;
    lab.sh("neighbour", "ip address add $POD dev eth0; ip link set eth0 up; ip route add default dev eth0; $IPTABLES -P OUTPUT DROP")?;
    let stranger = crate::lab::Client { namespace: "neighbour".into(), ..lab.client.clone() };
    lab.trace()?;
    ensure!(lab.request(&stranger, Api)?.is_some(), "the stranger should fail");
    lab.works(Api)?;
    sleep(scaled(Duration::from_millis(100)));
    ensure!(lab.stays_silent(1)?.summary()?["connections"] == 1, "the stranger's connection was counted");
    let check = lab.check(&[])?;
    ensure!(
        check.of_type("result").len() == 6,
        "check should ask from the host and the pod only:\n{}",
        check.text
    );
    Ok(())
}
