//! DNS in depth: the daemon's counts, and the real CoreDNS with glibc's and busybox's resolvers.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{EVERYWHERE, ROUTED, Scenario, check::with_resolv_conf, daemon::shows, scenario};
use crate::lab::{
    Finding, Lab,
    Target::Dns,
    cgroups::Cgroups,
    processes::{Background, contains_all, eventually},
    rules::Rule,
    servers::Resolver,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(the_daemon_counts_queries_and_explains_the_first_silent_one, EVERYWHERE).on_every_kernel(),
    scenario!(queries_are_counted_when_the_resolver_is_on_the_node, EVERYWHERE),
    scenario!(the_daemon_tells_one_dead_resolver_from_the_others, ROUTED).once(),
    scenario!(a_datagram_without_connect_is_followed_under_a_socket_balancer, ROUTED)
        .once()
        .on_every_kernel(),
    scenario!(each_endpoint_has_exact_counts, ROUTED).alone(),
    scenario!(a_query_is_counted_and_retraced_when_snat_changes_its_port, ROUTED).once(),
    scenario!(a_trace_counts_what_it_does_not_follow, ROUTED).alone(),
    scenario!(what_a_socket_sends_elsewhere_is_not_blamed_on_dns, ROUTED).once(),
    scenario!(real_coredns_is_followed_to_its_upstream, ROUTED).not_in_guests(),
    scenario!(real_coredns_resolves_a_target_for_each_client, ROUTED).not_in_guests(),
];

fn counted(endpoint: SocketAddr, outcome: &str, count: u32) -> Result<()> {
    let line = format!(
        "probe_dns_queries_total{{outcome=\"{outcome}\",resolver=\"{endpoint}\",target=\"dns\"}} {count}\n"
    );
    eventually(|| shows("/metrics", &[&line]))
}

fn the_daemon_counts_queries_and_explains_the_first_silent_one(lab: &mut Lab) -> Result<()> {
    let (resolver, failing) = (lab.at.resolver(), SocketAddr::new(lab.at.spare_server().ip(), 53));
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.works(Dns)?;
    lab.habit(&["--habit=unconnected"]);
    lab.works(Dns)?;
    counted(resolver, "noerror", 2)?;
    shows(
        "/metrics",
        &[&format!("probe_dns_duration_seconds_count{{resolver=\"{resolver}\",target=\"dns\"}} 2")],
    )?;

    lab.security_group(resolver.ip(), true)?;
    lab.fails(Dns)?;
    Finding(daemon.next_finding()?).has("/cause", "no-reply")?.detail("endpoint", resolver.to_string())?;
    counted(resolver, "silent", 1)?;

    lab.servers.dns("vpc", failing, Resolver::Rcode(2))?;
    lab.dns_endpoint(failing)?;
    lab.fails(Dns)?;
    Finding(daemon.next_finding()?).has("/cause", "dns-server-error")?.detail("rcode", 2)?;
    counted(failing, "servfail", 1)?;

    lab.rule("node", &Rule::new("filter", lab.passage()).to(failing).drop())?;
    lab.fails(Dns)?;
    counted(failing, "dropped", 1)?;
    counted(resolver, "noerror", 2)
}

fn queries_are_counted_when_the_resolver_is_on_the_node(lab: &mut Lab) -> Result<()> {
    let pod = match lab.variant.wiring {
        crate::lab::Wiring::Bridged => lab.bridged_pod("coredns", lab.at.pod(53))?,
        _ => lab.routed_pod("coredns", lab.at.pod(53))?,
    };
    for (namespace, ip) in [("coredns", pod.ip), ("node", lab.at.node)] {
        let resolver = SocketAddr::new(ip, 53);
        lab.servers.dns(namespace, resolver, Resolver::Rcode(3))?;
        lab.dns_endpoint(resolver)?;
        let daemon = lab.start_probe(&["daemon"])?;
        (0..3).try_for_each(|_| lab.works(Dns))?;
        counted(resolver, "nxdomain", 3)?;
        daemon.stop(Signal::SIGTERM)?.expect(0, &[])?;

        let failing = SocketAddr::new(ip, 54);
        lab.servers.dns(namespace, failing, Resolver::Rcode(2))?;
        lab.dns_endpoint(failing)?;
        let mut daemon = lab.start_probe(&["daemon"])?;
        lab.fails(Dns)?;
        counted(failing, "servfail", 1)?;
        Finding(daemon.next_finding()?)
            .has("/cause", "dns-server-error")?
            .has("/client/ip", lab.client.ip.to_string())?;
        daemon.stop(Signal::SIGTERM)?;
    }
    Ok(())
}

fn the_daemon_tells_one_dead_resolver_from_the_others(lab: &mut Lab) -> Result<()> {
    let dead = SocketAddr::new(lab.at.spare_server().ip(), 53);
    lab.security_group(dead.ip(), true)?;
    let every_other = "-m statistic --mode nth --every 2 --packet 0";
    lab.rule("node", &Rule::new("nat", "prerouting").to(lab.address(Dns)).with(every_other, "").dnat(dead))?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.fails(Dns)?;
    lab.works(Dns)?;
    Finding(daemon.next_finding()?).has("/cause", "endpoint-dead")?.detail("endpoint", dead.to_string())?;
    counted(dead, "silent", 1)?;
    counted(lab.at.resolver(), "noerror", 1)
}

fn a_datagram_without_connect_is_followed_under_a_socket_balancer(lab: &mut Lab) -> Result<()> {
    let cgroups = Cgroups::new(None)?;
    lab.habit(&[&cgroups.make("app")?, "--habit=unconnected"]);
    let _balancer = cgroups.datagram_balancer("app", lab.address(Dns), lab.at.resolver())?;
    lab.services(Some(lab.at.api_server()), None)?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.works(Dns)?;
    counted(lab.at.resolver(), "noerror", 1)?;
    lab.security_group(lab.at.resolver().ip(), true)?;
    lab.passive_only = true;
    lab.explains(Dns, "no-reply")?.has("/address", lab.address(Dns).to_string())?;
    Finding(daemon.next_finding()?).has("/cause", "no-reply")?.has("/target", "dns").map(drop)
}

/// Gives the unconnected socket that asked, and got each answer.
fn ask(lab: &Lab, queries: u16) -> Result<UdpSocket> {
    let socket = within("pod", || Ok(UdpSocket::bind("0.0.0.0:0")?))?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    for id in 0..queries {
        socket.send_to(
            &[&id.to_be_bytes()[..], b"\x01\0\0\x01\0\0\0\0\0\0\0\0\x01\0\x01"].concat(),
            lab.address(Dns),
        )?;
        socket.recv(&mut [0; 64])?;
    }
    Ok(socket)
}

fn each_endpoint_has_exact_counts(lab: &mut Lab) -> Result<()> {
    let first = lab.at.resolver();
    let second = SocketAddr::new(lab.at.vpc(128), 53);
    lab.vpc(&format!("ip address add {} dev lo", second.ip()))?;
    lab.servers.dns("vpc", second, Resolver::Rcode(3))?;
    let _daemon = lab.start_probe(&["daemon"])?;
    let mut sockets = Vec::new();
    for total in [40, 80] {
        for (endpoint, outcome) in [(first, "noerror"), (second, "nxdomain")] {
            lab.dns_endpoint(endpoint)?;
            // A port that was used again would keep its endpoint.
            sockets.push(ask(lab, 40)?);
            counted(endpoint, outcome, total)?;
        }
    }
    lab.dns_endpoint(first)?;
    lab.servers.behaviour().delay = Duration::from_millis(110);
    ask(lab, 2)?;
    counted(first, "noerror", 82)?;
    let bucket = |seconds, count| {
        format!(
            "probe_dns_duration_seconds_bucket{{resolver=\"{first}\",target=\"dns\",le=\"{seconds}\"}} {count}\n"
        )
    };
    shows("/metrics", &[&bucket("0.1", 80), &bucket("2", 82)])
}

fn a_query_is_counted_and_retraced_when_snat_changes_its_port(lab: &mut Lab) -> Result<()> {
    let resolver = lab.at.resolver();
    lab.node("$IPTABLES -t nat -I POSTROUTING -p udp -o ens5 -j MASQUERADE --to-ports 1100-1199")?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    ask(lab, 3)?;
    counted(resolver, "noerror", 3)?;
    lab.security_group(resolver.ip(), true)?;
    lab.fails(Dns)?;
    Finding(daemon.next_finding()?)
        .has("/cause", "no-reply")?
        .has("/client/ip", lab.client.ip.to_string())?
        .has("/address", lab.address(Dns).to_string())?;
    counted(resolver, "silent", 1)
}

fn a_trace_counts_what_it_does_not_follow(lab: &mut Lab) -> Result<()> {
    const QUERIES: u16 = 3000;
    lab.trace()?;
    ask(lab, QUERIES)?;
    let summary = lab.stays_silent(1)?.summary()?;
    ensure!(summary["targets"]["dns"]["ok"] == QUERIES && summary["lost_events"] == 0, "{summary}");
    Ok(())
}

fn what_a_socket_sends_elsewhere_is_not_blamed_on_dns(lab: &mut Lab) -> Result<()> {
    let blocked = lab.at.vpc(99);
    let rule = Rule::new("filter", "forward").with(format!("-d {blocked}"), format!("ip daddr {blocked}"));
    lab.rule("node", &rule.drop())?;
    lab.trace()?;
    let socket = ask(lab, 1)?;
    for port in [9, 53] {
        socket.send_to(&[0; 18], (blocked, port))?;
    }
    lab.stays_silent(1).map(drop)
}

/// It serves the cluster's domain itself, in a pod of this node, and forwards the rest to the VPC's resolver.
fn coredns(lab: &Lab) -> Result<Background> {
    let pod = lab.routed_pod("coredns", lab.at.pod(53))?;
    let records = format!(
        "{} kubernetes.default.svc.cluster.local\n{} db.shop.svc.cluster.local\n",
        lab.at.api,
        lab.database.ip()
    );
    let zone = "cluster.local. 5 IN SOA ns. admin. 1 5 5 5 5\n".to_owned()
        + &String::from_iter(
            records
                .lines()
                .filter_map(|line| line.split_once(' '))
                .map(|(ip, name)| format!("{name}. 5 IN A {ip}\n")),
        );
    fs::write("/run/zone", zone)?;
    fs::write(
        "/run/Corefile",
        format!("cluster.local {{\nfile /run/zone\n}}\n. {{\nforward . {}\n}}\n", lab.at.resolver()),
    )?;
    let server = lab.background("coredns", "coredns", "coredns -conf /run/Corefile")?;
    lab.dns_endpoint(SocketAddr::new(pod.ip, 53))?;
    lab.node("$IPTABLES -t nat -A POSTROUTING -s 198.51.100.53 -d 198.51.100.53 -j MASQUERADE")?;
    eventually(|| look_up(lab, "getent hosts db"))?;
    Ok(server)
}

fn look_up(lab: &Lab, command: &str) -> Result<String> {
    let conf = "nameserver $DNS\nsearch shop.svc.cluster.local\noptions timeout:1 attempts:1";
    lab.sh(
        "pod",
        &format!(
            "unshare --mount sh -ec \"mount -t tmpfs none /etc; echo '{conf}' >/etc/resolv.conf; {command}\""
        ),
    )
}

fn real_coredns_is_followed_to_its_upstream(lab: &mut Lab) -> Result<()> {
    let _coredns = coredns(lab)?;
    let (endpoint, upstream) = (SocketAddr::new(lab.at.pod(53), 53), lab.at.resolver());
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.trace()?;
    look_up(
        lab,
        "getent ahostsv4 db; ! getent ahostsv4 none.cluster.local.; busybox nslookup -type=a db.shop.svc.cluster.local",
    )?;
    counted(endpoint, "noerror", 2)?;
    counted(endpoint, "nxdomain", 1)?;
    lab.stays_silent(3)?;

    lab.servers.dns("vpc", SocketAddr::new(upstream.ip(), 54), Resolver::Rcode(2))?;
    lab.vpc("$IPTABLES -t nat -I PREROUTING -d $RESOLVER -p udp -j DNAT --to $RESOLVER:54")?;
    lab.trace()?;
    look_up(lab, "! getent ahostsv4 secret-name.example.com.")?;
    lab.finds(Dns, "dns-server-error")?.detail("upstream", upstream.to_string())?;
    Finding(daemon.next_finding()?)
        .has("/cause", "dns-server-error")?
        .detail("upstream", upstream.to_string())?;
    lab.stop_trace()?;

    // It waits for a silent upstream longer than its clients do.
    lab.security_group(upstream.ip(), true)?;
    lab.trace()?;
    look_up(lab, "! timeout 1 busybox nslookup -type=a secret-name.example.com")?;
    lab.finds(Dns, "server-silent")?.detail("upstream", upstream.to_string())?;
    Finding(daemon.next_finding()?)
        .has("/cause", "server-silent")?
        .detail("upstream", upstream.to_string())?;
    lab.stop_trace()?;
    lab.check(&[])?.expect(0, &[])?;
    let check = lab.check(&["--resolve=example.com."])?;
    ensure!(check.status == Some(1) && check.text.contains("\"upstream\""), "{}", check.text);
    daemon.stop(Signal::SIGTERM).map(drop)
}

fn real_coredns_resolves_a_target_for_each_client(lab: &mut Lab) -> Result<()> {
    let _coredns = coredns(lab)?;
    lab.servers.database("vpc", lab.database)?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let _app = with_resolv_conf(&format!(
        "nameserver {}\\nsearch shop.svc.cluster.local svc.cluster.local\\noptions ndots:5",
        lab.at.dns
    ))?;
    let check = |lab: &Lab, name: &str| lab.check(&["--pod=shop/*", &format!("--target=db={name}:5432")]);
    let healthy = check(lab, "db.shop")?;
    healthy.expect(0, &[])?;
    contains_all(
        &healthy.text,
        &[&format!(r#""address":"{}""#, lab.database), "answers over UDP but not over TCP"],
    )?;
    check(lab, "db.bank")?.expect(1, &["name-not-found"])?;
    lab.node("$IPTABLES -t nat -A PREROUTING -d $DNS -p tcp -j DNAT --to 198.51.100.53")?;
    ensure!(!check(lab, "db")?.text.contains("over TCP"), "TCP works now");
    lab.rule("node", &Rule::new("filter", "forward").to(SocketAddr::new(lab.at.pod(53), 53)).drop())?;
    let blocked = check(lab, "db")?;
    blocked.expect(1, &["firewall-drop"])?;
    let result = blocked.of_type("result").into_iter().find(|result| result["target"] == "db");
    ensure!(result.is_some_and(|result| result["cause"] == "firewall-drop"), "{}", blocked.text);
    Ok(())
}
