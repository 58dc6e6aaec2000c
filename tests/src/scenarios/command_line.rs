//! Exit statuses, messages and output, as a user meets them.

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Imds},
    probe::{Probe, binary},
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(without_root_it_says_what_to_do, ROUTED).once(),
    scenario!(without_btf_it_says_what_to_do, ROUTED).once(),
    scenario!(bad_flags_are_refused_by_name, ROUTED).once(),
    scenario!(an_empty_trace_says_that_it_saw_nothing, ROUTED).once(),
    scenario!(repeats_are_counted_and_a_signal_judges_what_is_pending, ROUTED).once(),
    scenario!(output_that_cannot_be_written_is_an_error, ROUTED).once(),
    scenario!(empty_variables_are_unset_and_an_unknown_pod_is_warned_of, ROUTED).once(),
    scenario!(hostile_names_stay_text, ROUTED).once(),
];

pub fn refuses(command: &mut Command, words: &str) -> Result<()> {
    let transcript = Probe::start(command)?.wait()?;
    let said = transcript.log.split_whitespace().collect::<Vec<_>>().join(" ");
    ensure!(
        transcript.status == Some(2) && said.contains(words),
        "wanted status 2 and `{words}`: {transcript:#?}"
    );
    Ok(())
}

/// A command for an ordinary user, who may not be able to reach the checkout.
pub fn unprivileged() -> Result<Command> {
    const NOBODY: u32 = 65534;
    std::fs::copy(binary()?, "/run/probe")?;
    let mut command = Command::new("/run/probe");
    command.uid(NOBODY).gid(NOBODY);
    Ok(command)
}

fn without_root_it_says_what_to_do(lab: &mut Lab) -> Result<()> {
    let flags = &lab.probe_flags;
    within("node", || refuses(unprivileged()?.arg("trace").args(flags), "sudo"))
}

fn without_btf_it_says_what_to_do(lab: &mut Lab) -> Result<()> {
    lab.node("mount -t tmpfs none /sys/kernel/btf")?;
    refuses(&mut lab.probe_command(&["trace"])?, "CONFIG_DEBUG_INFO_BTF")
}

fn bad_flags_are_refused_by_name(lab: &mut Lab) -> Result<()> {
    for (flag, words) in [
        ("--api=kubernetes.default", "give an IP address"),
        ("--api=none", "both `none` and an address"),
        ("--expect=hop", "no cause"),
        ("--duration=soon", "500ms"),
    ] {
        refuses(&mut lab.probe_command(&["trace", flag])?, words)?;
    }
    refuses(&mut lab.probe_command(&["check", "--pod=no/such"])?, "no pod on this node matches")?;
    refuses(&mut lab.probe_command(&["check", "--cluster", "--record=/run/x"])?, "nothing for --record")?;
    refuses(Command::new(binary()?).args(["explain", "hop"]), "did you mean imds-hop-limit")
}

fn an_empty_trace_says_that_it_saw_nothing(lab: &mut Lab) -> Result<()> {
    let transcript = Probe::start(lab.probe_command(&["trace"])?.env("PROBE_DURATION", "200ms"))?.wait()?;
    ensure!(
        transcript.status == Some(0) && transcript.text.matches("no connections seen").count() == 3,
        "{transcript:#?}"
    );
    Ok(())
}

fn repeats_are_counted_and_a_signal_judges_what_is_pending(lab: &mut Lab) -> Result<()> {
    lab.security_group(lab.at.api_server().ip(), true)?;
    let probe = lab.start_probe(&["trace"])?;
    (0..3).try_for_each(|_| lab.fails(Api).map(drop))?;
    let transcript = probe.stop(Signal::SIGTERM)?;
    transcript.expect(1, &["no-reply"])?;
    ensure!(transcript.summary()?["counts"][0]["count"] == 3, "{}", transcript.text);
    Ok(())
}

fn output_that_cannot_be_written_is_an_error(lab: &mut Lab) -> Result<()> {
    let offline = |arguments: &[&str]| {
        let mut command = Command::new(binary()?);
        command.args(arguments);
        anyhow::Ok(command)
    };
    for mut command in [
        lab.probe_command(&["check", "--record=/run/kept"])?,
        lab.probe_command(&["trace"])?,
        offline(&["replay", "/run/kept"])?,
        offline(&["diff", "/run/kept", "/run/kept"])?,
        offline(&["explain"])?,
        offline(&["--help"])?,
    ] {
        let output = command.stdout(std::fs::File::create("/dev/full")?).output()?;
        ensure!(output.status.code() == Some(2), "{command:?}: {output:?}");
    }
    Ok(())
}

fn empty_variables_are_unset_and_an_unknown_pod_is_warned_of(lab: &mut Lab) -> Result<()> {
    lab.probe_environment = ["PROBE_POD", "PROBE_EXPECT", "PROBE_RECORD", "PROBE_API_SERVER"]
        .map(|name| (name, String::new()))
        .into();
    lab.check(&[])?.expect(0, &[])?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    for (flag, warns) in [("--pod=shop/web-0", false), ("--pod=shop/wbe-0", true)] {
        let log = lab.start_probe(&["trace", "--duration=100ms", flag])?.wait()?.log;
        ensure!(log.contains("no pod on this node matches") == warns, "{flag}: {log}");
    }
    Ok(())
}

fn hostile_names_stay_text(lab: &mut Lab) -> Result<()> {
    lab.node(r#"ip link set $LINK down; ip link set $LINK name "$(printf 'a\033[2J$(>x);\047b')""#)?;
    lab.habit(&["--name=\x1b[31m\nFAIL \""]);
    let mut text = Probe::start(&mut lab.probe_command(&["trace"])?)?;
    text.next_line()?;
    lab.passive_only = true;
    let finding = lab.explains(Imds, "veth-down")?;
    let shown = text.stop(Signal::SIGINT)?.text;
    ensure!(
        !shown.contains('\x1b') && shown.lines().filter(|line| line.starts_with("FAIL")).count() == 2,
        "{shown}"
    );
    std::fs::write("/run/fix", finding.script("/commands")?)?;
    lab.node("cd /run; bash -e fix; test ! -e x; ip link show up | grep -q 2J").map(drop)
}
