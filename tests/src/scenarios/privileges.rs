//! The chart's capabilities are enough, and none is to spare.

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::{Result, ensure};

use super::{ROUTED, Scenario, scenario};
use crate::lab::{
    Finding, HOST_ROOT, Lab, command_in,
    probe::{Probe, binary},
    processes::Background,
    within,
};

pub const ALL: &[Scenario] = &[scenario!(the_charts_capabilities_are_the_least_that_work, ROUTED).once()];

/// Whether the first two are needed depends on the kernel's version and settings. `check` keeps no journal.
const SOMETIMES: [&str; 3] = ["SYSLOG", "SYS_RESOURCE", "NET_BROADCAST"];

fn the_charts_capabilities_are_the_least_that_work(lab: &mut Lab) -> Result<()> {
    let manifest =
        include_str!("../../../deploy/probe.yaml").lines().skip_while(|line| line.trim() != "add:");
    let all: Vec<&str> =
        manifest.skip(1).map_while(|line| line.trim().strip_prefix("- ")?.split(' ').next()).collect();
    let mut app = Command::new("cat");
    app.uid(1000).env("KUBERNETES_SERVICE_HOST", lab.at.api.to_string()).stdin(std::process::Stdio::piped());
    let _app = within("pod", || Ok(Background(app.spawn()?)))?;
    lab.drop_by_default("forward")?;
    explains_with(&all)?;
    for spared in all.iter().filter(|name| !SOMETIMES.contains(name)) {
        let others: Vec<&str> = all.iter().copied().filter(|name| name != spared).collect();
        ensure!(explains_with(&others).is_err(), "{spared} is not needed");
    }
    Ok(())
}

/// The API's address can be found only in the pod's environment.
fn explains_with(capabilities: &[&str]) -> Result<()> {
    let mut command = command_in("node", "setpriv");
    command.arg(format!("--bounding-set=-all,+{}", capabilities.join(",+").to_lowercase())).arg(binary()?);
    command.args(["check", "--output=json", "--imds=none", "--dns=none", "--host-root", HOST_ROOT]);
    let check = Probe::start(&mut command)?.wait()?;
    check.expect(1, &["firewall-drop"])?;
    Finding(check.of_type("finding").remove(0)).detail("chain", "FORWARD")?;
    ensure!(check.log.is_empty(), "{}", check.log);
    Ok(())
}
