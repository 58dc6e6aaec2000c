//! A busy node that has trouble. None of it may hide another fault, or raise a false one.

use std::{
    fmt::Write,
    net::{TcpStream, UdpSocket},
    thread::{self, JoinHandle, sleep},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{ROUTED, Scenario, daemon::daemon_finds, scenario};
use crate::lab::{
    Client, Lab,
    Target::{Api, Db, Dns, Imds},
    probe::Probe,
    rules::Rule,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_hundred_pods_without_dns_hide_no_hop_limit, ROUTED).alone(),
    scenario!(loss_that_tcp_makes_up_for_takes_no_lease, ROUTED).not_in_guests(),
    scenario!(overlapping_handshakes_are_told_apart, ROUTED).once(),
    scenario!(a_patient_client_is_traced_at_its_third_syn, ROUTED).once(),
    scenario!(a_flood_of_drops_hides_no_silence, ROUTED).alone(),
    scenario!(idle_connections_blind_no_pod, ROUTED).alone(),
    scenario!(a_paused_trace_raises_nothing, ROUTED).alone(),
    scenario!(a_large_legacy_table_fits_in_memory, ROUTED).alone(),
    scenario!(the_daemon_takes_the_cheapest_hooks_of_its_kernel, ROUTED).once().on_every_kernel(),
];

/// If the verifier refused the tcx programs, a packet socket would take over, and every other test would pass.
fn the_daemon_takes_the_cheapest_hooks_of_its_kernel(lab: &mut Lab) -> Result<()> {
    let release = lab.node("uname -r")?;
    let version: Vec<u32> = release.split(['.', '-', '+']).take(2).flat_map(str::parse).collect();
    let daemon = lab.start_probe(&["daemon"])?;
    let links = daemon.usage().tcx_links()?;
    ensure!(links == if version[..] >= [6, 6][..] { 2 } else { 0 }, "{links} tcx links on {release}");
    Ok(())
}

/// Each of `pods` asks once a second for `span`, and the node drops that.
pub fn blocked_queries(lab: &Lab, pods: &[Client], span: Duration) -> Result<JoinHandle<()>> {
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.resolver()).drop())?;
    let bind = |pod: &Client| within(&pod.namespace, || Ok(UdpSocket::bind("0.0.0.0:0")?));
    let (sockets, dns) = (pods.iter().map(bind).collect::<Result<Vec<_>>>()?, lab.address(Dns));
    Ok(thread::spawn(move || {
        for second in 0..span.as_secs() {
            for socket in &sockets {
                _ = socket.send_to(&[0, second as u8, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1], dns);
                sleep(Duration::from_secs(1) / sockets.len() as u32);
            }
        }
    }))
}

fn names(probe: &mut Probe, client: &Client, cause: &str) -> Result<()> {
    probe.next_where(|line| line["cause"] == cause && line["client"]["ip"] == client.ip.to_string()).map(drop)
}

fn a_hundred_pods_without_dns_hide_no_hop_limit(lab: &mut Lab) -> Result<()> {
    let pods = lab.crowd(100)?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    let _queries = blocked_queries(lab, &pods, Duration::from_secs(30))?;
    (0..100).try_for_each(|_| daemon.next_where(|line| line["cause"] == "firewall-drop").map(drop))?;
    lab.servers.behaviour().hop_limit = 1;
    daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit").map(drop)
}

fn loss_that_tcp_makes_up_for_takes_no_lease(lab: &mut Lab) -> Result<()> {
    lab.vpc("$IPTABLES -A INPUT -p tcp --syn -m statistic --mode nth --every 2 --packet 0 -j DROP")?;
    lab.habit(&["--patience=5000"]);
    let daemon = lab.start_probe(&["daemon"])?;
    for _ in 0..3 {
        lab.works(Api)?;
        ensure!(!daemon.usage().traces_packets()?, "one lost SYN took a lease");
    }
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])
}

/// Each loses its first SYN, so the next has always begun before one ends.
fn overlapping_handshakes_are_told_apart(lab: &mut Lab) -> Result<()> {
    const CONNECTIONS: usize = 12;
    lab.vpc(
        "nft 'add table ip lossy; add set ip lossy seen { type inet_service; flags dynamic; }
          add chain ip lossy in { type filter hook input priority 0; }
          add rule ip lossy in tcp flags syn tcp sport != @seen add @seen { tcp sport } drop'",
    )?;
    let (daemon, api) = (lab.start_probe(&["daemon"])?, lab.address(Api));
    let mut clients = Vec::new();
    for _ in 0..CONNECTIONS {
        clients.push(thread::spawn(move || within("pod", || Ok(TcpStream::connect(api).map(drop)?))));
        sleep(Duration::from_millis(400));
        ensure!(!daemon.usage().traces_packets()?, "one lost SYN took a lease");
    }
    clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])
}

fn a_patient_client_is_traced_at_its_third_syn(lab: &mut Lab) -> Result<()> {
    lab.security_group(lab.at.api_server().ip(), true)?;
    lab.habit(&["--patience=5000"]);
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.fails(Api)?;
    names(&mut daemon, &lab.client, "no-reply")
}

fn a_flood_of_drops_hides_no_silence(lab: &mut Lab) -> Result<()> {
    let (flooder, dns) = (lab.routed_pod("flooder", lab.at.pod(8))?, lab.address(Dns));
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.resolver()).drop())?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    let socket = within(&flooder.namespace, || Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    let flood = thread::spawn(move || {
        (0..2_000_000_u32)
            .for_each(|id| _ = socket.send_to(&[&id.to_le_bytes()[..2], &[1; 15]].concat(), dns));
    });
    (0..3).try_for_each(|_| lab.fails(Api).map(drop))?;
    ensure!(!flood.is_finished(), "the flood ended before the other pod's requests");
    names(&mut daemon, &lab.client, "no-reply")
}

fn idle_connections_blind_no_pod(lab: &mut Lab) -> Result<()> {
    const IDLE: u64 = 3000;
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE, 3 * IDLE, 3 * IDLE)?;
    lab.probe_flags.push(format!("--target=db={}", lab.database));
    let (server, mut trace) = (lab.address(Db), lab.start_probe(&["trace"])?);
    let listener = within("vpc", || Ok(std::net::TcpListener::bind(server)?))?;
    let open = |_| Ok((TcpStream::connect(server)?, listener.accept()?));
    let _idle = within("pod", || (0..IDLE).map(open).collect::<Result<Vec<_>>>())?;
    sleep(Duration::from_secs(1));
    lab.servers.behaviour().hop_limit = 1;
    lab.fails(Imds)?;
    names(&mut trace, &lab.client, "imds-hop-limit")
}

/// As when the node is starved, or the terminal is suspended. The ring overflows meanwhile.
fn a_paused_trace_raises_nothing(lab: &mut Lab) -> Result<()> {
    let trace = lab.start_probe(&["trace"])?;
    for signal in [Signal::SIGSTOP, Signal::SIGCONT] {
        kill(Pid::from_raw(trace.usage().0 as i32), signal)?;
        (0..if signal == Signal::SIGSTOP { 600 } else { 50 }).try_for_each(|_| lab.works(Imds))?;
        sleep(Duration::from_secs(3));
    }
    let said = trace.stop(Signal::SIGINT)?;
    ensure!(said.causes().is_empty() && said.summary()?["lost_events"] != 0, "{}", said.text);
    Ok(())
}

/// 10,000 Services of five endpoints, as kube-proxy writes them.
fn a_large_legacy_table_fits_in_memory(lab: &mut Lab) -> Result<()> {
    let (mut chains, mut rules) = (String::new(), String::new());
    for port in 10_000..20_000 {
        let (note, service) = (format!("-m comment --comment big/svc-{port}"), lab.at.service(77));
        writeln!(chains, ":KUBE-SVC-{port} -")?;
        writeln!(rules, "-A KUBE-SERVICES -d {service} -p tcp {note} --dport {port} -j KUBE-SVC-{port}")?;
        for pod in (100..105).map(|host| lab.at.pod(host)) {
            let chain = format!("SEP-{port}-{pod}");
            writeln!(chains, ":{chain} -")?;
            writeln!(
                rules,
                "-A KUBE-SVC-{port} {note} -m statistic --mode random --probability 0.2 -j {chain}"
            )?;
            writeln!(
                rules,
                "-A {chain} -s {pod} {note} -j MARK --set-mark 1\n-A {chain} -p tcp {note} -j DNAT --to {pod}"
            )?;
        }
    }
    std::fs::write("/run/rules", format!("*nat\n:KUBE-SERVICES -\n{chains}{rules}COMMIT\n"))?;
    lab.node("iptables-legacy-restore /run/rules; iptables-legacy -A FORWARD -p tcp --dport 6443 -j DROP")?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    daemon_finds(lab, &mut daemon, Api, "firewall-drop")?.detail("backend", "iptables-legacy")?;
    let peak = daemon.usage().peak_mib()?;
    ensure!(peak < 160.0, "it took {peak:.0} MiB");
    Ok(())
}
