//! Requests that work, and take too long.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, UdpSocket},
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    EVERYWHERE, HOST, PODS, ROUTED, Scenario, cni_plugins::wire, command_line::refuses, daemon::shows,
    scenario,
};
use crate::lab::{
    Finding, Lab,
    Target::{Api, Db, Dns},
    Wiring,
    cgroups::Cgroups,
    far_node::RECORDINGS,
    probe::{Probe, binary},
    processes::eventually,
    rules::Rule,
    scaled,
    servers::Resolver,
    tardy::{Delays, Tardy, ask, connect},
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_local_server_is_slow_in_each_of_its_stages, PODS).on_every_kernel(),
    scenario!(a_far_server_is_slow_on_a_pooled_connection, EVERYWHERE),
    scenario!(a_slow_handshake_is_blamed_on_the_rule_that_dropped_its_syn, &[Wiring::Routed, Wiring::Host]),
    scenario!(a_slow_upload_sits_in_the_uplinks_qdisc, ROUTED),
    scenario!(the_real_bandwidth_plugin_makes_an_upload_slow, HOST).not_in_guests(),
    scenario!(glibc_is_slow_through_its_search_list, ROUTED).not_in_guests(),
    scenario!(glibc_is_slow_by_five_seconds_when_one_of_two_queries_is_lost, ROUTED).not_in_guests(),
    scenario!(a_slow_resolver_has_lost_nothing, PODS),
    scenario!(pauses_in_which_nothing_is_asked_are_not_slow, ROUTED).once(),
    scenario!(the_daemon_and_check_time_slow_requests_too, ROUTED).once(),
    scenario!(any_destination_can_be_slow, ROUTED).once(),
    scenario!(a_join_gives_a_slow_far_server_its_share, ROUTED).once(),
];
/// Only a guest may turn a controller on.
pub const THROTTLED: Scenario = scenario!(a_slow_server_is_throttled, ROUTED).once();

fn watch(lab: &mut Lab) {
    lab.probe_flags.push(format!("--slow={}ms", scaled(Duration::from_millis(400)).as_millis()));
}

/// The target `db`, at `address`.
fn serve(lab: &mut Lab, namespace: &str, address: SocketAddr) -> Result<Tardy> {
    watch(lab);
    lab.database = address;
    lab.probe_flags.push(format!("--target=db={address}"));
    Tardy::start(namespace, address)
}

fn local_server(lab: &Lab) -> Result<SocketAddr> {
    let pod = if lab.variant.wiring == Wiring::Bridged {
        lab.bridged_pod("db", lab.at.pod(9))
    } else {
        lab.routed_pod("db", lab.at.pod(9))
    }?;
    lab.kubelet_knows("shop_db-0", pod.ip)?;
    Ok(SocketAddr::new(pod.ip, 5432))
}

fn request(lab: &Lab, bytes: usize) -> Result<()> {
    ask(&connect(&lab.client.namespace, lab.database)?, bytes)
}

/// A busy machine only ever adds time.
fn spent(finding: Value, stage: &str, least_ms: u64) -> Result<Finding> {
    let (details, least) =
        (&finding["details"], scaled(Duration::from_millis(least_ms)).as_secs_f64() * 900.0);
    let shares = details["budget"].as_array().with_context(|| format!("no budget in {finding:#}"))?;
    let ms = |share: &Value| share["ms"].as_f64().unwrap_or_default();
    let own: f64 = shares.iter().filter(|share| share["stage"] == stage).map(ms).sum();
    let rest = details["total_ms"].as_f64().unwrap_or_default() - shares.iter().map(ms).sum::<f64>();
    ensure!(
        details["stage"] == stage && own >= least && rest.abs() < 0.01,
        "wanted {least} ms of {stage} in {finding:#}"
    );
    Ok(Finding(finding))
}

fn next_spent(lab: &mut Lab, stage: &str, least_ms: u64) -> Result<Finding> {
    spent(lab.trace()?.next_finding()?, stage, least_ms)
}

fn a_local_server_is_slow_in_each_of_its_stages(lab: &mut Lab) -> Result<()> {
    let server = serve(lab, "db", local_server(lab)?)?;
    lab.trace()?;
    request(lab, 100)?;
    let none = Delays::default();
    for (stage, delays, bytes) in [
        ("accept", Delays { accept: 600, ..none }, 100),
        ("unread", Delays { read: 600, ..none }, 100),
        ("server", Delays { answer: 600, ..none }, 100),
    ] {
        server.set(delays);
        request(lab, bytes)?;
        next_spent(lab, stage, 600)?.mentions("lab in shop/db-0")?.has("/server/process", "lab")?;
    }
    request(lab, 100)?;
    let transcript = lab.stop_trace()?;
    transcript.expect(1, &["slow"; 3])?;
    let timed = &transcript.summary()?["timed"]["db"];
    ensure!(timed["requests"] == 5 && timed["slow"] == 4, "{timed}");
    Ok(())
}

/// One that shares this kernel, but not this node, must not be named.
fn a_far_server_is_slow_on_a_pooled_connection(lab: &mut Lab) -> Result<()> {
    let server = serve(lab, "vpc", lab.database)?;
    let pooled = connect(&lab.client.namespace, lab.database)?;
    ask(&pooled, 100)?;
    lab.trace()?;
    ask(&pooled, 100)?;
    server.set(Delays { answer: 600, ..Delays::default() });
    ask(&pooled, 100)?;
    next_spent(lab, "server", 600)?
        .has("/server", Value::Null)?
        .has("/client/process", Value::Null)?
        .detail("requests", 2)?;
    server.set(Delays { read: 600, ..Delays::default() });
    request(lab, 8 << 20)?;

    next_spent(lab, "unread", 400)?.mentions("window closed").map(drop)
}

fn a_slow_handshake_is_blamed_on_the_rule_that_dropped_its_syn(lab: &mut Lab) -> Result<()> {
    let _server = serve(lab, "vpc", lab.database)?;
    let every_second =
        ("--syn -m statistic --mode nth --every 2 --packet 0", "tcp flags syn numgen inc mod 2 0");
    let rule = Rule::new("filter", lab.passage()).to(lab.database).with(every_second.0, every_second.1);
    lab.rule("node", &rule.drop().comment("flood guard"))?;
    lab.trace()?;
    drop(connect(&lab.client.namespace, lab.database)?);
    next_spent(lab, "resend", 1000)?.mentions("flood guard")?.mentions("handshake alone")?;
    (0..3).try_for_each(|_| request(lab, 100))?;
    lab.stop_trace()?.expect(1, &["slow"])
}

fn a_slow_upload_sits_in_the_uplinks_qdisc(lab: &mut Lab) -> Result<()> {
    let _server = serve(lab, "vpc", lab.database)?;
    lab.node("tc qdisc add dev ens5 root tbf rate 1mbit burst 2k limit 1m")?;
    lab.trace()?;
    request(lab, 100)?;
    request(lab, 100_000)?;
    let finding = next_spent(lab, "queue", 700)?;
    lab.node(&finding.mentions("the tbf qdisc on ens5")?.detail("slow_requests", 1)?.node_script()).map(drop)
}

fn the_real_bandwidth_plugin_makes_an_upload_slow(lab: &mut Lab) -> Result<()> {
    let _server = serve(lab, "vpc", lab.database)?;
    let limits = json!({ "bandwidth": { "egressRate": 1_000_000, "egressBurst": 400_000 } });
    wire(lab, "ptp", &[json!({ "type": "bandwidth", "runtimeConfig": limits })])?;
    lab.trace()?;
    let stream = connect("pod", lab.database)?;
    // So little is on its way that the plugin's short queue drops none of it.
    socket2::SockRef::from(&stream).set_send_buffer_size(8192)?;
    ask(&stream, 150_000)?;
    next_spent(lab, "queue", 500)?.mentions("kubernetes.io/egress-bandwidth").map(drop)
}

/// Runs `line` in a process of the pod that has a resolv.conf of its own, and stays a moment.
fn with_resolv_conf(lab: &Lab, settings: &str, line: &str) -> Result<()> {
    fs::write("/run/resolv.conf", format!("nameserver {}\n{settings}\n", lab.at.dns))?;
    lab.sh(
        "pod",
        &format!("unshare -m sh -ec 'mount --bind /run/resolv.conf /etc/resolv.conf; {line}; sleep 1'"),
    )
    .map(drop)
}

/// It has no address for any name, and takes `delay` to say that one with over 40 bytes does not exist.
fn resolver_of_short_names(lab: &Lab, delay: Duration) -> Result<()> {
    let address = SocketAddr::new(lab.at.spare_server().ip(), 53);
    let socket = within("vpc", || Ok(UdpSocket::bind(address)?))?;
    thread::spawn(move || {
        let mut message = [0; 512];
        while let (Ok((length, peer)), Ok(socket)) = (socket.recv_from(&mut message), socket.try_clone()) {
            let is_unknown = length > 40;
            (message[2], message[3]) = (0x81, if is_unknown { 0x83 } else { 0x80 });
            thread::spawn(move || {
                thread::sleep(delay * u32::from(is_unknown));
                socket.send_to(&message[..length], peer)
            });
        }
    });
    lab.dns_endpoint(address)
}

fn glibc_is_slow_through_its_search_list(lab: &mut Lab) -> Result<()> {
    watch(lab);
    resolver_of_short_names(lab, Duration::from_millis(150))?;
    lab.trace()?;
    let search =
        "search shop.svc.cluster.local svc.cluster.local cluster.local ec2.internal\noptions ndots:5";
    with_resolv_conf(lab, search, "getent ahosts secret-name.example || true")?;
    next_spent(lab, "lookups", 600)?
        .mentions("8 of its 10 DNS queries")?
        .mentions("ndots:5 and 4 search domains")?;
    lab.stop_trace()?.expect(1, &["slow"])
}

/// As conntrack does when the A and the AAAA query race.
fn glibc_is_slow_by_five_seconds_when_one_of_two_queries_is_lost(lab: &mut Lab) -> Result<()> {
    watch(lab);
    resolver_of_short_names(lab, Duration::ZERO)?;
    lab.node(
        "$IPTABLES -A FORWARD -p udp --dport 53 -m statistic --mode nth --every 100 --packet 1 -j DROP",
    )?;
    lab.trace()?;
    with_resolv_conf(lab, "", "getent ahosts secret-name.example. || true")?;
    next_spent(lab, "resend", 5000)?.mentions("takes 5.")?.mentions("FORWARD")?;
    lab.stop_trace()?.expect(1, &["slow"])
}

fn a_slow_resolver_has_lost_nothing(lab: &mut Lab) -> Result<()> {
    watch(lab);
    lab.trace()?;
    lab.servers.behaviour().delay = Duration::from_millis(600);
    lab.habit(&["--patience=2000"]);
    lab.works(Dns)?;
    next_spent(lab, "network", 600)?.has("/client/ip", lab.client.ip.to_string())?;
    let local = SocketAddr::new(lab.routed_pod("dns", lab.at.vpc(230))?.ip, 53);
    lab.servers.dns("dns", local, Resolver::Answers)?;
    lab.dns_endpoint(local)?;
    lab.works(Dns)?;
    next_spent(lab, "server", 600)?.mentions("the resolver is on this node").map(drop)
}

fn pauses_in_which_nothing_is_asked_are_not_slow(lab: &mut Lab) -> Result<()> {
    let _server = serve(lab, "vpc", lab.database)?;
    let greeter = SocketAddr::new(lab.database.ip(), 25);
    lab.servers.database("vpc", greeter)?;
    lab.probe_flags.push(format!("--target=mail={greeter}"));
    lab.trace()?;
    let (pause, mut pooled) = (Duration::from_millis(600), connect("pod", lab.database)?);
    // Before a request, after one, and between its two halves.
    for _ in 0..2 {
        thread::sleep(pause);
        pooled.write_all(&[b'x'; 100])?;
        thread::sleep(pause);
        ask(&pooled, 100)?;
    }
    lab.servers.behaviour().delay = pause;
    connect("pod", greeter)?.read_exact(&mut [0])?;
    let timed = lab.stays_silent(0)?.summary()?["timed"].take();
    ensure!(timed["db"]["requests"] == 2 && timed["mail"]["requests"] == 1, "{timed}");
    for bad in ["--slow=500us", "--slow=soon"] {
        refuses(Command::new(binary()?).args(["trace", bad]), "--slow")?;
    }
    Ok(())
}

fn the_daemon_and_check_time_slow_requests_too(lab: &mut Lab) -> Result<()> {
    watch(lab);
    lab.habit(&["--patience=2000"]);
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.works(Dns)?;
    lab.servers.behaviour().delay = scaled(Duration::from_millis(500));
    for (target, stage) in [(Api, "server"), (Dns, "network")] {
        lab.works(target)?;
        spent(daemon.next_finding()?, stage, 500)?
            .has("/target", target.id())?
            .has("/client/process", "app")?;
    }
    eventually(|| {
        shows(
            "/metrics",
            &[
                r#"probe_request_duration_seconds_count{stage="total",target="dns"} 2"#,
                r#"probe_request_duration_seconds_bucket{stage="server",target="api",le="0.25"}"#,
                r#"probe_pods_cut_off{target="api"} 0"#,
            ],
        )
    })?;
    let check = lab.check(&[])?;
    ensure!(check.status == Some(1) && check.causes().iter().all(|cause| cause == "slow"), "{check:#?}");
    daemon.stop(Signal::SIGTERM)?.expect(0, &["slow"; 2])
}

fn any_destination_can_be_slow(lab: &mut Lab) -> Result<()> {
    watch(lab);
    lab.probe_flags.push("--target=any".into());
    lab.database = local_server(lab)?;
    Tardy::start("db", lab.database)?.set(Delays { accept: 600, ..Delays::default() });
    lab.trace()?;
    request(lab, 100)?;
    next_spent(lab, "accept", 600)?.has("/target", "any")?.has("/server/pod", "shop/db-0").map(drop)
}

/// Both nodes share this kernel, so the near one has already split the time. Only the far one knows whose it is.
fn a_join_gives_a_slow_far_server_its_share(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.probe_flags.pop();
    let server = serve(lab, "server", SocketAddr::new(lab.address(Db).ip(), 5433))?;
    server.set(Delays { accept: 600, ..Delays::default() });
    lab.record_both(true, || request(lab, 100))?;
    let joined =
        Probe::start(Command::new(binary()?).args(["replay", "--output=json"]).args(RECORDINGS))?.wait()?;
    joined.expect(1, &["slow"])?;
    spent(joined.of_type("finding").remove(0), "accept", 600)?
        .mentions("the recording of node-b")?
        .has("/server/process", "lab")
        .map(drop)
}

fn a_slow_server_is_throttled(lab: &mut Lab) -> Result<()> {
    watch(lab);
    lab.database = local_server(lab)?;
    lab.probe_flags.push(format!("--target=db={}", lab.database));
    let cgroups = Cgroups::new(Some("cpu"))?;
    let procs = cgroups.make("db")?.replace("--cgroup=", "");
    fs::write(procs.replace("cgroup.procs", "cpu.cfs_quota_us"), "10000")?;
    let line = format!("{} spin {} {procs}", std::env::current_exe()?.display(), lab.database);
    let _server = lab.background("db", "spin", &line)?;
    eventually(|| connect("pod", lab.database))?;
    lab.trace()?;
    request(lab, 100)?;
    let finding = Finding(lab.trace()?.next_finding()?);
    finding.mentions("was throttled")?.mentions("CPU limit").map(drop)
}
