//! The network works, and the far end does not.

use std::{
    io::Write,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::libc;
use socket2::{SockFilter, SockRef};

use super::{EVERYWHERE, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Dns, Imds},
    servers::Resolver,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(nothing_listens_at_the_endpoint, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(nothing_listens_at_the_resolver, ROUTED),
    scenario!(the_resolver_fails, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(the_resolver_answers_after_its_client_has_gone, ROUTED).once().not_in_guests(),
    scenario!(a_drop_without_a_cause_of_its_own_gets_its_reasons_meaning, ROUTED).not_in_guests(),
    scenario!(the_server_accepts_and_hangs, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(data_on_an_old_connection_goes_unacknowledged, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(keepalives_older_than_probe_go_unanswered, ROUTED).once(),
];

fn nothing_listens_at_the_endpoint(lab: &mut Lab) -> Result<()> {
    let endpoint = lab.at.spare_server();
    lab.api_endpoint(endpoint)?;
    lab.explains(Api, "connection-refused")?.detail("endpoint", endpoint.to_string())?;
    lab.servers.api("vpc", endpoint)?;
    lab.cured(Api)
}

fn nothing_listens_at_the_resolver(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.at.spare_server().ip(), 53);
    lab.dns_endpoint(endpoint)?;
    lab.explains(Dns, "connection-refused")?;
    lab.servers.dns("vpc", endpoint, Resolver::Answers)?;
    lab.cured(Dns)
}

fn the_resolver_fails(lab: &mut Lab) -> Result<()> {
    let (endpoint, rcode) =
        (SocketAddr::new(lab.at.spare_server().ip(), 53), if lab.variant.ipv6 { 5 } else { 2 });
    lab.servers.dns("vpc", endpoint, Resolver::Rcode(rcode))?;
    lab.dns_endpoint(endpoint)?;
    lab.explains(Dns, "dns-server-error")?.detail("rcode", rcode)?;
    lab.dns_endpoint(lab.at.resolver())?;
    lab.cured(Dns)
}

fn the_resolver_answers_after_its_client_has_gone(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.at.spare_server().ip(), 53);
    lab.servers.dns("vpc", endpoint, Resolver::Rcode(2))?;
    lab.dns_endpoint(endpoint)?;
    lab.servers.behaviour().delay = crate::lab::scaled(Duration::from_millis(1400));
    lab.passive_only = true;
    lab.explains(Dns, "answer-late")?.mentions("answered SERVFAIL after").map(drop)
}

fn a_drop_without_a_cause_of_its_own_gets_its_reasons_meaning(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.routed_pod("resolver", lab.at.pod(53))?.ip, 53);
    let socket = within("resolver", || Ok(UdpSocket::bind(endpoint)?))?;
    let take_nothing = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    SockRef::from(&socket).attach_filter(&[take_nothing])?;
    lab.dns_endpoint(endpoint)?;
    lab.explains(Dns, "kernel-drop")?
        .detail("reason", "SOCKET_FILTER")?
        .mentions("a BPF program on the socket")
        .map(drop)
}

fn the_server_accepts_and_hangs(lab: &mut Lab) -> Result<()> {
    lab.probe_flags.splice(1..3, ["--api=none".to_owned(), "--dns=none".to_owned()]);
    lab.servers.behaviour().delay = Duration::from_secs(600);
    lab.explains(Imds, "server-silent")?;
    lab.servers.behaviour().delay = Duration::ZERO;
    lab.cured(Imds)
}

fn data_on_an_old_connection_goes_unacknowledged(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--patience=20000"]);
    lab.trace()?;
    let mut watch = lab.watch_api(&lab.client)?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    writeln!(watch.stdin.as_ref().context("no stdin")?)?;
    lab.finds(Api, "connection-stalled")?.mentions("idle_seconds")?;
    lab.security_group(lab.at.api_server().ip(), false)?;
    watch.kill()?;
    lab.cured(Api)
}

fn keepalives_older_than_probe_go_unanswered(lab: &mut Lab) -> Result<()> {
    let mut watch = lab.watch_api(&lab.client)?;
    lab.trace()?;
    lab.security_group(lab.at.api_server().ip(), true)?;
    let finding = lab.finds(Api, "connection-stalled")?;
    ensure!(
        finding.mentions("keepalive")?.0["details"]["idle_seconds"].as_u64() >= Some(1),
        "it was idle for 2 s: {}",
        finding.0
    );
    Ok(watch.kill()?)
}
