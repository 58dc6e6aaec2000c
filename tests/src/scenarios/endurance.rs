//! Floods, churn and rough treatment. probe must never make a sick node worse.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::{
    ROUTED, Scenario,
    daemon::{daemon_finds, shows},
    scenario,
};
use crate::lab::{
    Client, Finding, HOST_ROOT, Lab,
    Target::{Api, Imds},
    cgroups::bpf,
    command_in,
    probe::Probe,
    processes::{Background, eventually},
    rules::Rule,
    usage::Usage,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_flood_hides_no_other_fault_from_trace, ROUTED).alone(),
    scenario!(a_flood_hides_no_other_fault_from_the_daemon, ROUTED).alone(),
    scenario!(a_thousand_pods_come_and_go, ROUTED).alone(),
    scenario!(kill_9_leaves_nothing_behind, ROUTED).once(),
    scenario!(its_pid_namespace_may_die_around_it, ROUTED).once().on_kernel_that_deadlocks(),
    scenario!(two_instances_find_the_same, ROUTED).once(),
    scenario!(a_closed_stdout_ends_a_trace_but_not_the_daemon, ROUTED).once(),
    scenario!(a_stalled_stdout_stalls_nothing_else, ROUTED).alone(),
    scenario!(hostile_comments_and_pod_names_stay_text, ROUTED).once(),
];

fn a_flood_hides_no_other_fault_from_trace(lab: &mut Lab) -> Result<()> {
    flood(lab, "trace")
}

fn a_flood_hides_no_other_fault_from_the_daemon(lab: &mut Lab) -> Result<()> {
    flood(lab, "daemon")
}

fn flood(lab: &mut Lab, command: &str) -> Result<()> {
    const HALF: u64 = 50_000;
    let flooder = lab.routed_pod("flooder", lab.at.pod(8))?;
    lab.api_endpoint(lab.at.spare_server())?;
    lab.rule("node", &Rule::new("filter", "forward").to(lab.address(Imds)).drop())?;
    let mut probe = lab.start_probe(&[command])?;
    lab.refusals(&flooder, HALF)()?;
    Finding(probe.next_finding()?)
        .has("/cause", "connection-refused")?
        .has("/client/ip", flooder.ip.to_string())?;
    let before = probe.usage().resident_mib()?;

    let second_half = thread::spawn(lab.refusals(&flooder, HALF));
    thread::sleep(std::time::Duration::from_millis(200));
    ensure!(!second_half.is_finished(), "the flood ended before the other pod's request");
    lab.fails(Imds)?;
    second_half.join().ok().context("the flood panicked")??;
    Finding(probe.next_finding()?)
        .has("/cause", "firewall-drop")?
        .has("/client/ip", lab.client.ip.to_string())?;
    let after = probe.usage().resident_mib()?;
    ensure!(after < before * 1.25 + 4.0, "memory grew from {before:.0} to {after:.0} MiB");

    let transcript = probe.stop(Signal::SIGTERM)?;
    ensure!(transcript.causes().len() == 2, "{}", transcript.text);
    let summary = transcript.summary()?;
    let [handled, lost] = ["connections", "lost_events"].map(|name| summary[name].as_u64().unwrap_or(0));
    ensure!(handled + lost > 2 * HALF && handled <= 2 * HALF + 1, "some went uncounted: {summary}");
    Ok(())
}

/// Each pod has one of two addresses and interface indexes, and every third is healthy.
fn a_thousand_pods_come_and_go(lab: &mut Lab) -> Result<()> {
    const PODS: usize = 1000;
    lab.api_endpoint(lab.at.spare_server())?;
    let probe = lab.start_probe(&["trace"])?;
    let descriptors =
        || Ok::<_, anyhow::Error>(fs::read_dir(format!("/proc/{}/fd", probe.usage().0))?.count());
    let (at_first, mut uids) = (descriptors()?, [String::new(), String::new()]);
    for number in 0..PODS {
        let (slot, name) = (number % 2, format!("job-{number}"));
        let ip = lab.at.pod(20 + slot as u8);
        let farewell = if number < 2 {
            String::new()
        } else {
            format!("link del eni{slot}\nnetns del job-{}\n", number - 2)
        };
        lab.node(&format!(
            "printf '{farewell}netns add {name}
            link add eni{slot} index 7{slot} address 02:00:00:00:00:01 up type veth peer name eth0 netns {name}
            route add {ip} dev eni{slot}\n' | ip -batch -
            printf 'address add {ip} dev eth0\nlink set eth0 up\nroute add default via %s dev eth0 onlink
            neigh add %s lladdr 02:00:00:00:00:01 dev eth0\n' $POD_GATEWAY $POD_GATEWAY | ip -n {name} -batch -"
        ))?;
        if number >= 2 {
            fs::remove_dir_all(format!("{HOST_ROOT}/var/lib/kubelet/pods/{}", uids[slot]))?;
        }
        uids[slot] = lab.kubelet_knows(&format!("jobs_{name}"), ip)?;
        let pod = Client { namespace: name.clone(), ip, link: String::new(), outer_ip: ip };
        lab.habit(&["--name", &name, "--patience=3000"]);
        lab.request(&pod, if number % 3 == 0 { Imds } else { Api })?;
    }
    eventually(|| (descriptors()? <= at_first).then_some(()).context("descriptors were left open"))?;
    let findings = probe.stop(Signal::SIGTERM)?.of_type("finding");
    let mut named = 0;
    for finding in &findings {
        let (pod, process) =
            (&finding["client"]["pod"], finding["client"]["process"].as_str().unwrap_or_default());
        let is_failing = process
            .strip_prefix("job-")
            .and_then(|number| number.parse().ok())
            .is_some_and(|own: usize| !own.is_multiple_of(3));
        let is_right = pod.is_null() || *pod == format!("jobs/{process}");
        ensure!(is_failing && is_right && finding["cause"] == "connection-refused", "{finding:#}");
        named += usize::from(!pod.is_null());
    }
    ensure!(named > PODS * 6 / 10, "of {} failing pods, only {named} were named", PODS * 2 / 3);
    Ok(())
}

fn kill_9_leaves_nothing_behind(lab: &mut Lab) -> Result<()> {
    const STATE: &str = "nft -s list ruleset; ip rule; ip route; tc qdisc; cat /proc/net/packet
        ls /sys/fs/bpf; sysctl -a -r 'forwarding|rp_filter'";
    const GET_BY_ID: [(&str, i32); 3] = [("prog", 13), ("map", 14), ("link", 30)];
    lab.servers.behaviour().hop_limit = 1;
    let before = lab.node(STATE)?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit")?;
    let mut objects = Vec::new();
    for (kind, command) in GET_BY_ID {
        objects.extend(daemon.usage().ebpf_ids(kind)?.into_iter().map(|id| (command, id)));
    }
    let alive = || objects.iter().filter(|(command, id)| bpf(*command, &[*id, 0, 0]).is_ok()).count();
    ensure!(alive() > 0, "the daemon's programs cannot be seen");
    daemon.stop(Signal::SIGKILL)?;
    eventually(|| (alive() == 0).then_some(()).context("eBPF objects were left"))?;
    ensure!(lab.node(STATE)? == before, "the node has changed");
    Ok(())
}

/// As when a kind node stops. With fentry, Debian's 6.1 would never let it end.
fn its_pid_namespace_may_die_around_it(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    let (trace, mut container) =
        (lab.probe_command(&["trace", "--output=json"])?, command_in("node", "unshare"));
    container.args(["--pid", "--kill-child", "sh", "-c", r#""$@" & wait"#, "sh"]);
    let mut probe = Probe::start(container.arg(trace.get_program()).args(trace.get_args()))?;
    probe.next_where(|line| line["type"] == "ready")?;
    lab.habit(&["--name=checkout"]);
    lab.fails(Imds)?;
    Finding(probe.next_finding()?).has("/cause", "imds-hop-limit")?.has("/client/process", "checkout")?;
    probe.stop(Signal::SIGKILL)?;
    lab.explains(Imds, "imds-hop-limit").map(drop)
}

fn two_instances_find_the_same(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    let (mut first, mut second) = (lab.start_probe(&["trace"])?, lab.start_probe(&["daemon"])?);
    daemon_finds(lab, &mut second, Imds, "imds-hop-limit")?;
    second.stop(Signal::SIGKILL)?;
    lab.drop_by_default("forward")?;
    lab.fails(Api)?;
    first.next_where(|line| line["cause"] == "firewall-drop")?;
    first.stop(Signal::SIGINT)?.expect(1, &["imds-hop-limit", "firewall-drop"])
}

/// Reads up to `ready`, and gives the pipe too.
fn unheard(lab: &Lab, arguments: &[&str]) -> Result<(Background, impl BufRead + use<>)> {
    let mut child = lab.probe_command(arguments)?.arg("--output=json").stdout(Stdio::piped()).spawn()?;
    let mut pipe = BufReader::new(child.stdout.take().context("no stdout")?);
    pipe.skip_until(b'\n')?;
    Ok((Background(child), pipe))
}

fn ends_with(child: &mut Background, wanted: i32) -> Result<()> {
    let status = eventually(|| child.0.try_wait()?.context("it still runs"))?;
    ensure!(status.code() == Some(wanted), "wanted status {wanted}, got {status}");
    Ok(())
}

const REFUSED: &str = r#"probe_finding_active{cause="connection-refused""#;

fn a_closed_stdout_ends_a_trace_but_not_the_daemon(lab: &mut Lab) -> Result<()> {
    lab.api_endpoint(lab.at.spare_server())?;
    let (mut trace, _) = unheard(lab, &["trace"])?;
    let (mut daemon, _) = unheard(lab, &["daemon"])?;
    eventually(|| lab.fails(Api).and_then(|_| shows("/metrics", &[REFUSED])))?;
    ends_with(&mut trace, 1)?;
    shows("/healthz", &["200 OK"])?;
    daemon.signal(Signal::SIGTERM)?;
    ends_with(&mut daemon, 0)
}

fn a_stalled_stdout_stalls_nothing_else(lab: &mut Lab) -> Result<()> {
    lab.api_endpoint(lab.at.spare_server())?;
    let (mut daemon, _never_read) = unheard(lab, &["daemon", "-v"])?;
    // Their lines fill the pipe many times over.
    lab.refusals(&lab.client, 2000)()?;
    lab.servers.behaviour().refusal = Some("403 Forbidden");
    let later = r#"probe_finding_active{cause="imds-refused""#;
    eventually(|| lab.fails(Imds).and_then(|_| shows("/metrics", &[REFUSED, later])))?;
    ensure!(Usage(daemon.0.id()).resident_mib()? < 64.0, "unread output piles up");
    daemon.signal(Signal::SIGTERM)?;
    ends_with(&mut daemon, 0)
}

fn hostile_comments_and_pod_names_stay_text(lab: &mut Lab) -> Result<()> {
    lab.kubelet_knows("shop_a\"} 1\\\x1b[2J", lab.client.ip)?;
    let comment = r#""$(printf 'x\033[2J\nFAIL \047"$(>y)')""#;
    lab.node(&format!("$IPTABLES -A FORWARD -m comment --comment {comment} -j DROP"))?;
    let mut text = Probe::start(&mut lab.probe_command(&["trace"])?)?;
    text.next_line()?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    let finding = daemon_finds(lab, &mut daemon, Api, "firewall-drop")?;
    finding.detail("comment", "x\x1b[2J\nFAIL '\"$(>y)")?;
    shows("/metrics", &[r#"client_pod="a\"} 1\\\\u{1b}[2J",origin"#])?;
    let shown = text.stop(Signal::SIGINT)?.text;
    let verdicts = shown.lines().filter(|line| line.starts_with("FAIL")).count();
    ensure!(!(shown.clone() + &daemon.text).contains('\x1b') && verdicts == 2, "{shown}");
    lab.node(&format!("cd /run\n{}\ntest ! -e y", finding.script("/commands")?))?;
    lab.works(Api)
}
