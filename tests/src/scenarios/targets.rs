//! Destinations of the user's choosing, and the Pod Identity agent.

use std::{
    io::Write,
    net::{SocketAddr, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{
    EVERYWHERE, PODS, ROUTED, Scenario,
    check::with_resolv_conf,
    command_line::refuses,
    daemon::{daemon_finds, shows},
    scenario,
};
use crate::lab::{
    Finding, Lab,
    Target::{Api, Db},
    processes::{contains_all, eventually, resident},
    rules::Rule,
    scaled,
    servers::Resolver,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_database_gets_every_cause_under_its_own_name, EVERYWHERE),
    scenario!(a_plain_server_may_take_its_time, ROUTED).once(),
    scenario!(a_server_on_the_node_listens_elsewhere, ROUTED),
    scenario!(any_is_quiet_until_a_connection_fails, EVERYWHERE).on_every_kernel(),
    scenario!(the_daemon_watches_a_range_under_one_label, PODS),
    scenario!(check_meets_every_endpoint_from_every_pod, ROUTED).once(),
    scenario!(a_host_name_is_followed_as_it_changes, ROUTED).not_in_guests(),
    scenario!(the_pod_identity_agent_is_found_and_missed, ROUTED).once(),
    scenario!(a_target_that_cannot_be_meant_is_refused, ROUTED).once(),
];

fn database(lab: &mut Lab, target: &str) -> Result<()> {
    lab.probe_flags.push(format!("--target={target}"));
    lab.servers.database("vpc", lab.database)
}

fn a_database_gets_every_cause_under_its_own_name(lab: &mut Lab) -> Result<()> {
    database(lab, &format!("db={}", lab.database))?;
    lab.security_group(lab.database.ip(), true)?;
    lab.explains(Db, "no-reply")?.never_says("kube-proxy")?.never_says("Kubernetes")?;
    lab.security_group(lab.database.ip(), false)?;
    lab.cured(Db)?;
    lab.rule("node", &Rule::new("filter", lab.passage()).to(lab.database).drop())?;
    let finding = lab.explains(Db, "firewall-drop")?;
    lab.stays_blocked(finding.mentions("--expect firewall-drop:db")?, Db)
}

fn a_plain_server_may_take_its_time(lab: &mut Lab) -> Result<()> {
    database(lab, &format!("db={}", lab.database))?;
    lab.servers.behaviour().delay = Duration::from_secs(30);
    lab.trace()?;
    let mut stream = within("pod", || Ok(TcpStream::connect(lab.database)?))?;
    stream.write_all(b"a line for the log")?;
    sleep(scaled(Duration::from_millis(2500)));
    drop(stream);
    ensure!(lab.stays_silent(0)?.summary()?["targets"]["db"]["ok"] == 1, "it should count as working");
    Ok(())
}

fn a_server_on_the_node_listens_elsewhere(lab: &mut Lab) -> Result<()> {
    let server = lab.routed_pod("server", lab.at.pod(9))?;
    lab.database = SocketAddr::new(server.ip, 5432);
    lab.probe_flags.push(format!("--target=db={}", lab.database));
    lab.servers.database("server", SocketAddr::new(server.ip, 5433))?;
    lab.explains(Db, "connection-refused")?.mentions(":5433")?.never_says("targetPort")?;
    lab.servers
        .database("server", if lab.variant.ipv6 { "[::1]:5432" } else { "127.0.0.1:5432" }.parse()?)?;
    lab.explains(Db, "connection-refused")?.mentions("is open there only at")?;
    lab.servers.database("server", lab.database)?;
    lab.cured(Db)
}

fn any_is_quiet_until_a_connection_fails(lab: &mut Lab) -> Result<()> {
    database(lab, "db=any")?;
    lab.trace()?;
    (0..5).try_for_each(|_| lab.works(Db))?;
    lab.works(Api)?;
    // A readiness check that comes too early.
    ensure!(within("node", || Ok(TcpStream::connect("127.0.0.1:9").is_err()))?, "something listens there");
    ensure!(lab.stays_silent(1)?.summary()?["targets"]["db"]["ok"] == 5, "each should be counted once");

    lab.passive_only = true;
    lab.habit(&["--name=billing"]);
    lab.security_group(lab.database.ip(), true)?;
    lab.explains(Db, "no-reply")?
        .has("/address", lab.database.to_string())?
        .has("/client/process", "billing")?;
    lab.security_group(lab.database.ip(), false)?;
    lab.rule("node", &Rule::new("filter", lab.passage()).to(lab.database).drop())?;
    lab.explains(Db, "firewall-drop")?.has("/client/process", "billing")?;
    lab.database.set_port(5433);
    lab.explains(Db, "connection-refused").map(drop)
}

fn the_daemon_watches_a_range_under_one_label(lab: &mut Lab) -> Result<()> {
    database(lab, &format!("db={}/{}:5432", lab.at.vpc(0), if lab.variant.ipv6 { 64 } else { 25 }))?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    (0..3).try_for_each(|_| lab.works(Db))?;
    eventually(|| shows("/metrics", &[r#"probe_connections_total{outcome="ok",target="db"} 3"#]))?;
    lab.security_group(lab.database.ip(), true)?;
    daemon_finds(lab, &mut daemon, Db, "no-reply")?.has("/target", "db")?;
    lab.database.set_port(5433);
    lab.fails(Db)?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &["no-reply"])
}

fn check_meets_every_endpoint_from_every_pod(lab: &mut Lab) -> Result<()> {
    for number in 0..5 {
        lab.routed_pod(&format!("p{number}"), lab.at.pod(100 + number))?;
    }
    let endpoints = [61, 62, 63].map(|host| SocketAddr::new(lab.at.vpc(host), 53));
    for (others, endpoint) in (2..).zip(endpoints) {
        lab.vpc(&format!("ip address add {}/25 dev up0", endpoint.ip()))?;
        lab.servers.dns("vpc", endpoint, Resolver::Answers)?;
        let chance = format!("-m statistic --mode random --probability {:.4}", 1.0 / f64::from(others));
        for hook in ["prerouting", "output"] {
            lab.rule(
                "node",
                &Rule::new("nat", hook)
                    .to(lab.address(crate::lab::Target::Dns))
                    .with(&chance, "")
                    .dnat(endpoint),
            )?;
        }
    }
    lab.check(&[])?.expect(0, &[])?;
    lab.security_group(endpoints[1].ip(), true)?;
    let check = lab.check(&[])?;
    check.expect(1, &["endpoint-dead"; 7])?;
    check
        .of_type("finding")
        .into_iter()
        .try_for_each(|finding| Finding(finding).detail("endpoint", endpoints[1].to_string()).map(drop))
}

fn a_host_name_is_followed_as_it_changes(lab: &mut Lab) -> Result<()> {
    let hosts = |ip| std::fs::write("/run/hosts", format!("{ip} db.example.com\n"));
    hosts(lab.at.vpc(20))?;
    lab.node("mount --bind /run/hosts /etc/hosts")?;
    database(lab, "db=db.example.com:5432")?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    hosts(lab.database.ip())?;
    eventually(|| contains_all(&daemon.log()?, &[&format!("now watching db {}", lab.database)]))?;
    lab.security_group(lab.database.ip(), true)?;
    daemon_finds(lab, &mut daemon, Db, "no-reply")?.has("/target", "db").map(drop)
}

/// The lab is sealed, and its own node has the agent's real address.
fn the_pod_identity_agent_is_found_and_missed(lab: &mut Lab) -> Result<()> {
    let agent: SocketAddr = "169.254.170.23:80".parse()?;
    let found = |lab: &Lab, cause: &str| -> Result<Finding> {
        let check = lab.check(&[])?;
        check.expect(1, &[cause; 2])?;
        let finding = Finding(check.of_type("finding").remove(0));
        finding.has("/target", "pod-identity")?.mentions("eks-pod-identity-agent")?;
        Ok(finding)
    };
    ensure!(!lab.check(&[])?.text.contains("pod-identity"), "nothing shows an agent yet");
    let variables = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://169.254.170.23/v1/credentials"),
        ("http_proxy", "http://192.0.2.9"),
    ];
    let _app = resident("pod", &variables)?;
    found(lab, "no-reply")?.mentions("belongs on this node")?.never_says("security group")?;
    lab.node(&format!(
        "ip link add pod-id-link0 up type bridge; ip address add {} dev pod-id-link0",
        agent.ip()
    ))?;
    found(lab, "connection-refused")?;
    lab.servers.database("node", agent)?;
    let check = lab.check(&[])?;
    check.expect(0, &[])?;
    contains_all(&check.text, &["Pod Identity 169.254.170.23:80 (http_proxy)"])
}

fn a_target_that_cannot_be_meant_is_refused(lab: &mut Lab) -> Result<()> {
    let many = Vec::from_iter((1..=65).map(|port| format!("192.0.2.1:{port}"))).join(",");
    let _app = with_resolv_conf("")?;
    for (flag, words) in [
        ("--target=svc/shop/cart".to_owned(), "do not name the Service shop/cart"),
        ("--target=192.0.2.30".to_owned(), "needs a port"),
        (format!("--target={many}"), "the limit is 64"),
        (format!("--target=db={}", lab.address(Api)), "two different targets"),
        ("--expect=no-reply:db".to_owned(), "`db` is no target"),
    ] {
        refuses(&mut lab.probe_command(&["trace", &flag])?, words)?;
    }
    Ok(())
}
