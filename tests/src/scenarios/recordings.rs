//! `--record`, `probe replay` and `probe diff`, on live runs. probe-user/tests has the damaged files.

use std::{fs, io::Write};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::{
    ROUTED, Scenario, command_line::unprivileged, origins::DEFAULT_LINK, scenario, wiring::change_mac,
};
use crate::lab::{
    Lab,
    Target::{Api, Dns, Imds},
    probe::{Probe, Transcript, refuse_secrets},
    processes::{contains_all, eventually, resident},
    rules::Rule,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_replay_gives_the_same_findings_without_root, ROUTED),
    scenario!(a_killed_run_can_be_replayed, ROUTED).once(),
    scenario!(a_full_disk_ends_the_recording_but_not_the_trace, ROUTED).once(),
    scenario!(a_diff_leads_with_what_explains_the_failure, ROUTED).once(),
    scenario!(the_daemon_keeps_a_recording_of_each_new_finding, ROUTED).once(),
    scenario!(a_recording_goes_through_a_pipe, ROUTED).once(),
    scenario!(connections_that_work_are_only_counted, ROUTED).alone(),
    scenario!(an_old_connection_that_fails_is_recorded_from_its_start, ROUTED).once(),
    scenario!(a_recording_names_nobody_whom_it_was_not_asked_to_watch, ROUTED).once(),
    scenario!(recordings_of_one_node_are_one_node, ROUTED).once(),
];

pub fn offline(arguments: &[&str]) -> Result<Transcript> {
    Probe::start(unprivileged()?.args(arguments))?.wait()
}

fn a_replay_gives_the_same_findings_without_root(lab: &mut Lab) -> Result<()> {
    let _app = resident("pod", &[("AWS_SECRET_ACCESS_KEY", crate::lab::servers::CREDENTIAL)])?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let mut probe = lab.start_probe(&["trace", "--record=/run/recording"])?;
    lab.works(Imds)?;
    lab.works(Dns)?;
    lab.servers.behaviour().hop_limit = 1;
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.api_server()).drop())?;
    for target in [Imds, Api] {
        lab.fails(target)?;
        probe.next_finding()?;
    }
    let live = probe.stop(Signal::SIGINT)?;
    let replayed = offline(&["replay", "/run/recording", "--output=json"])?;
    ensure!(
        replayed.text == live.text && replayed.status == Some(1),
        "live:\n{}replayed:\n{}{}",
        live.text,
        replayed.text,
        replayed.log
    );
    refuse_secrets(&fs::read_to_string("/run/recording")?)?;
    Ok(())
}

fn a_killed_run_can_be_replayed(lab: &mut Lab) -> Result<()> {
    change_mac(lab)?;
    let mut probe = lab.start_probe(&["trace", "--record=/run/recording"])?;
    lab.fails(Api)?;
    probe.next_finding()?;
    probe.stop(Signal::SIGKILL)?;
    let replayed = offline(&["replay", "/run/recording", "--output=json"])?;
    ensure!(replayed.log.contains("ends early"), "{replayed:#?}");
    replayed.expect(1, &["veth-mac-stale"])
}

fn a_full_disk_ends_the_recording_but_not_the_trace(lab: &mut Lab) -> Result<()> {
    lab.node("mkdir /run/small; mount -t tmpfs -o size=8k none /run/small")?;
    let mut probe = lab.start_probe(&["trace", "--record=/run/small/recording"])?;
    (0..5).try_for_each(|_| lab.works(Imds))?;
    change_mac(lab)?;
    lab.fails(Api)?;
    probe.next_finding()?;
    let live = probe.stop(Signal::SIGINT)?;
    ensure!(live.log.matches("the recording stops here").count() == 1, "{}", live.log);
    live.expect(2, &["veth-mac-stale"])?;
    let replayed = offline(&["replay", "/run/small/recording", "--output=json"])?;
    ensure!(replayed.log.contains("ends early") && replayed.status != Some(2), "{replayed:#?}");
    Ok(())
}

fn a_diff_leads_with_what_explains_the_failure(lab: &mut Lab) -> Result<()> {
    lab.host_file("etc/os-release", "ID=ubuntu\nVERSION_ID=\"20.04\"\n")?;
    lab.check(&["--record=/run/good"])?.expect(0, &[])?;
    lab.host_file("etc/os-release", "ID=debian\nVERSION_ID=\"11\"\n")?;
    lab.host_file(DEFAULT_LINK.0, DEFAULT_LINK.1)?;
    lab.node("ip link del $LINK; ip link set ens5 mtu 1400")?;
    lab.client = lab.routed_pod("other", lab.at.pod(99))?;
    change_mac(lab)?;
    lab.check(&["--record=/run/bad"])?;
    let diff = offline(&["diff", "/run/good", "/run/bad"])?;
    let places = [
        "ubuntu 20.04",
        "1/2 ok, veth-mac-stale",
        "MACAddressPolicy for veths",
        "Other differences",
        "MTU: 1500 on GOOD, 1400 on BAD",
    ]
    .map(|words| diff.text.find(words));
    ensure!(
        diff.status == Some(1)
            && places[0].is_some()
            && places.is_sorted()
            && !diff.text.contains("198.51.100"),
        "{}",
        diff.text
    );
    ensure!(
        offline(&["diff", "/run/good", "/run/good"])?.status == Some(0),
        "a node does not differ from itself"
    );
    Ok(())
}

fn the_daemon_keeps_a_recording_of_each_new_finding(lab: &mut Lab) -> Result<()> {
    let (oldest, foreign) = ("/run/kept/probe-2020-01-01T000000.000Z-no-reply.jsonl.gz", "/run/kept/notes");
    lab.node(&format!("mkdir /run/kept; truncate -s 64M {oldest} {foreign}"))?;
    let mut daemon = lab.start_probe(&["daemon", "--record=/run/kept"])?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    let live = super::daemon::daemon_finds(lab, &mut daemon, Api, "no-reply")?;
    lab.fails(Api)?;
    daemon.stop(Signal::SIGTERM)?;
    let files = lab.node("ls /run/kept/*")?;
    let [first, kept] = Vec::from_iter(files.lines())[..] else { anyhow::bail!("wanted two files: {files}") };
    ensure!(first == foreign && kept != oldest, "only its own oldest file may go: {files}");
    let replayed = offline(&["replay", kept, "--output=json"])?;
    ensure!(replayed.of_type("finding") == [live.0.clone()], "live: {:#}\n{replayed:#?}", live.0);
    Ok(())
}

fn a_recording_goes_through_a_pipe(lab: &mut Lab) -> Result<()> {
    change_mac(lab)?;
    let (probe, flags) = (crate::lab::probe::binary()?, lab.probe_flags.join(" "));
    let replayed = lab.node(&format!(
        "{0} check --host-root /run/host {flags} --record - 2>/run/live | {0} replay - || test $? = 1",
        probe.display()
    ))?;
    [replayed, fs::read_to_string("/run/live")?]
        .iter()
        .try_for_each(|report| contains_all(report, &["FAIL", "veth-mac-stale"]))
}

fn block_the_api(lab: &Lab) -> Result<()> {
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.api_server()).drop())
}

fn replays_as(live: &Transcript) -> Result<()> {
    let replayed = offline(&["replay", "/run/recording", "--output=json"])?;
    ensure!(replayed.text == live.text, "live:\n{}replayed:\n{}{}", live.text, replayed.text, replayed.log);
    Ok(())
}

fn connections_that_work_are_only_counted(lab: &mut Lab) -> Result<()> {
    let probe = lab.start_probe(&["trace", "--record=/run/recording"])?;
    lab.connections("pod", lab.address(Api), 1000)?;
    let live = probe.stop(Signal::SIGHUP)?;
    live.expect(0, &[])?;
    let (bytes, summary) = (fs::metadata("/run/recording")?.len(), live.summary()?);
    ensure!(summary["targets"]["api"]["ok"] == 1000 && bytes < 100_000, "{bytes} bytes for {summary}");
    replays_as(&live)
}

fn an_old_connection_that_fails_is_recorded_from_its_start(lab: &mut Lab) -> Result<()> {
    let mut probe = lab.start_probe(&["trace", "--record=/run/recording"])?;
    let mut watch = lab.watch_api(&lab.client)?;
    let mut ask = || Ok::<_, anyhow::Error>(writeln!(watch.stdin.as_mut().context("no stdin")?)?);
    for _ in 0..30 {
        ask()?;
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    lab.node("$IPTABLES -I FORWARD -p tcp --dport 6443 -j DROP")?;
    ask()?;
    crate::lab::Finding(probe.next_finding()?)
        .has("/cause", "firewall-drop")?
        .has("/client/process", "app")?;
    watch.wait()?;
    replays_as(&probe.stop(Signal::SIGINT)?)
}

fn a_recording_names_nobody_whom_it_was_not_asked_to_watch(lab: &mut Lab) -> Result<()> {
    let other = lab.routed_pod("other", lab.at.pod(8))?;
    lab.kubelet_knows_as("legal_merger-0", "0b5c1f0e-0000-4000-8000-000000000008", other.ip)?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    lab.namespace("stranger")?;
    let stranger = crate::lab::Client { namespace: "stranger".to_owned(), ..other.clone() };
    lab.sh("stranger", "ip address add $API dev lo; ip link set lo up")?;
    block_the_api(lab)?;
    for (flags, private) in [
        (
            &["trace", "--pod=shop/web-0", "--record=/run/kept/one"][..],
            &["home-banking", "merger", "due-diligence"][..],
        ),
        (&["daemon", "--pod=shop/web-0", "--record=/run/kept"], &["home-banking", "merger", "due-diligence"]),
        (&["trace", "-v", "--record=/run/kept/one"], &["home-banking"]),
    ] {
        lab.node("rm -rf /run/kept; mkdir /run/kept")?;
        let mut probe = lab.start_probe(flags)?;
        for (client, name) in
            [(&stranger, "home-banking"), (&other, "due-diligence"), (&lab.client.clone(), "app")]
        {
            lab.habit(&[&format!("--name={name}")]);
            ensure!(lab.request(client, Api)?.is_some(), "{name} should fail");
        }
        probe.next_where(|line| line["type"] == "finding" && line["client"]["pod"] == "shop/web-0")?;
        probe.stop(Signal::SIGTERM)?;
        let text = lab.node("gzip -cdf /run/kept/*")?;
        ensure!(
            text.contains("shop/web-0") && !private.iter().any(|word| text.contains(word)),
            "{flags:?}: {text}"
        );
    }
    Ok(())
}

fn recordings_of_one_node_are_one_node(lab: &mut Lab) -> Result<()> {
    let (other, daemon) =
        (lab.routed_pod("other", lab.at.pod(8))?, lab.start_probe(&["daemon", "--record=/run/kept"])?);
    let trace = lab.start_probe(&["trace", "--record=/run/kept/trace"])?;
    block_the_api(lab)?;
    for (client, files) in [(&lab.client, "2"), (&other, "3")] {
        ensure!(lab.request(client, Api)?.is_some(), "it should fail");
        eventually(|| contains_all(&lab.node("ls /run/kept | wc -l")?, &[files]))?;
    }
    [daemon, trace].into_iter().try_for_each(|probe| probe.stop(Signal::SIGTERM).map(drop))?;
    let files = lab.node("gzip -cdf /run/kept/* >/run/all; ls /run/kept/*")?;
    for files in [Vec::from_iter(files.lines()), vec!["/run/all"]] {
        let replayed = offline(&[&["replay", "--output=json"], &files[..]].concat())?;
        replayed.expect(1, &["firewall-drop"; 2])?;
        let summary = replayed.summary()?;
        ensure!(
            replayed.of_type("ready").len() == 1 && summary["targets"]["api"]["failed"] == 2,
            "{}",
            replayed.text
        );
    }
    Ok(())
}
