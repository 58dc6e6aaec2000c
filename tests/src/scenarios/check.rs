//! What is peculiar to `probe check`.

use std::{net::SocketAddr, process::Stdio};

use anyhow::{Result, ensure};

use super::{ROUTED, Scenario, command_line::refuses, scenario};
use crate::lab::{
    Lab, command_in,
    probe::Probe,
    processes::{Background, resident},
    servers::Resolver,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_full_node_is_checked_and_alike_pods_are_grouped, ROUTED).once(),
    scenario!(a_pod_that_vanishes_is_skipped, ROUTED).once(),
    scenario!(each_pod_asks_its_own_resolver, ROUTED).once(),
    scenario!(other_clouds_metadata_services_are_healthy, ROUTED).once(),
    scenario!(a_default_address_may_not_be_offered, ROUTED).once(),
    scenario!(what_cannot_be_asked_is_not_called_fine, ROUTED).once(),
    scenario!(one_fault_is_explained_once_also_in_a_replay, crate::scenarios::BRIDGED).once(),
    scenario!(a_resolver_is_asked_for_a_name_that_it_can_know, ROUTED).once(),
    scenario!(expected_failures_are_quiet, ROUTED).once(),
    scenario!(a_proxy_that_catches_a_target_is_noted, ROUTED).once(),
];

fn many_pods(lab: &Lab, count: u8) -> Result<()> {
    (0..count)
        .try_for_each(|number| lab.routed_pod(&format!("p{number}"), lab.at.pod(100 + number)).map(drop))
}

fn what_cannot_be_asked_is_not_called_fine(lab: &mut Lab) -> Result<()> {
    let other_family = "--api=[2001:db8::1]:443";
    let check = lab.check(&[other_family])?;
    ensure!(check.text.contains("[2001:db8::1]:443 was not asked"), "{}", check.text);
    lab.probe_flags = ["--imds=none", "--dns=none", other_family].map(String::from).into();
    refuses(&mut lab.probe_command(&["check"])?, "nothing can be asked")
}

fn a_full_node_is_checked_and_alike_pods_are_grouped(lab: &mut Lab) -> Result<()> {
    many_pods(lab, 109)?;
    lab.servers.behaviour().hop_limit = 1;
    let text = Probe::start(&mut lab.probe_command(&["check"])?)?.wait()?.text;
    println!("{}", text.lines().find(|line| line.starts_with("Summary")).unwrap_or_default());
    let rows = text
        .lines()
        .filter(|line| line.split_whitespace().skip(1).eq(["imds-hop-limit", "ok", "ok"]))
        .count();
    ensure!(
        rows == 110 && text.matches("runs out of TTL").count() == 1 && text.contains("and 101 more"),
        "{text}"
    );
    ensure!(text.lines().all(|line| line.chars().count() <= 100) && text.contains("cgroup"), "{text}");
    Ok(())
}

fn a_pod_that_vanishes_is_skipped(lab: &mut Lab) -> Result<()> {
    // Its requests hang until it goes.
    lab.node("$IPTABLES -t nat -I PREROUTING -s $POD -j DNAT --to $SPARE")?;
    lab.security_group(lab.at.spare_server().ip(), true)?;
    let check = lab.start_probe(&["check"])?;
    lab.node("ip link del $LINK; ip netns del pod")?;
    let transcript = check.wait()?;
    transcript.expect(0, &[])?;
    ensure!(
        transcript.of_type("note").iter().any(|note| note.to_string().contains("skipped")),
        "{}",
        transcript.text
    );
    Ok(())
}

fn each_pod_asks_its_own_resolver(lab: &mut Lab) -> Result<()> {
    let own = SocketAddr::new(lab.at.spare_server().ip(), 53);
    lab.servers.dns("vpc", own, Resolver::Rcode(5))?;
    lab.host_file("var/lib/kubelet/config.yaml", &format!("clusterDNS: [{}]", lab.at.dns))?;
    lab.probe_flags.truncate(2);
    let _app = with_resolv_conf(&format!("nameserver {}", own.ip()))?;
    let transcript = lab.check(&[])?;
    transcript.expect(1, &["dns-server-error"])?;
    let asked: Vec<_> = transcript
        .of_type("result")
        .into_iter()
        .filter(|result| result["target"] == "dns")
        .map(|result| result["address"].clone())
        .collect();
    ensure!(
        asked == [lab.address(crate::lab::Target::Dns).to_string(), own.to_string()],
        "{}",
        transcript.text
    );
    Ok(())
}

fn other_clouds_metadata_services_are_healthy(lab: &mut Lab) -> Result<()> {
    for answer in [
        "403 Forbidden\r\nMetadata-Flavor: Google",
        "405 Method Not Allowed",
        "400 Bad Request\r\nServer: IMDS/150.870.65.1",
    ] {
        lab.servers.behaviour().refusal = Some(answer);
        lab.check(&[])?.expect(0, &[])?;
    }
    Ok(())
}

fn a_default_address_may_not_be_offered(lab: &mut Lab) -> Result<()> {
    // The lab is sealed, and its own VPC owns the real address: first as a silent host, then as the mock.
    let real: SocketAddr = "169.254.169.254:80".parse()?;
    lab.vpc(&format!("ip address add {} dev lo", real.ip()))?;
    lab.security_group(real.ip(), true)?;
    lab.probe_flags.remove(0);
    let outcomes = |lab: &Lab| -> Result<Vec<String>> {
        let transcript = lab.check(&[])?;
        transcript.expect(0, &[])?;
        let imds = transcript.of_type("result").into_iter().filter(|result| result["target"] == "imds");
        Ok(imds.map(|result| result["outcome"].as_str().unwrap_or_default().to_owned()).collect())
    };
    ensure!(outcomes(lab)? == ["not_offered"], "only the host should try it, and only over IPv4");
    lab.security_group(real.ip(), false)?;
    lab.servers.imds("vpc", real)?;
    ensure!(outcomes(lab)? == ["ok", "ok"], "the pod should try it too");
    Ok(())
}

fn one_fault_is_explained_once_also_in_a_replay(lab: &mut Lab) -> Result<()> {
    lab.bridged_pod("other", lab.at.pod(8))?;
    lab.node("sysctl -qw $FORWARDING=0")?;
    let mut replay = std::process::Command::new(crate::lab::probe::binary()?);
    replay.args(["replay", "/run/kept"]);
    for command in
        [&mut lab.probe_command(&["check", "--record=/run/kept", "--node-name=node-7"])?, &mut replay]
    {
        let text = Probe::start(command)?.wait()?.text;
        let is_once = text.matches(" fix ").count() == 1 && text.contains("Z on node-7");
        let last = text.lines().rev().take(2).find(|line| line.starts_with("Summary"));
        ensure!(
            is_once && last.is_some_and(|line| line.contains("6 findings (forwarding-disabled)")),
            "{text}"
        );
    }
    Ok(())
}

fn a_resolver_is_asked_for_a_name_that_it_can_know(lab: &mut Lab) -> Result<()> {
    let address = SocketAddr::new(lab.at.spare_server().ip(), 53);
    let resolver = crate::lab::within("vpc", || Ok(std::net::UdpSocket::bind(address)?))?;
    lab.probe_flags =
        vec!["--imds=none".into(), "--api=none".into(), format!("--dns={address}"), "--pod=shop/*".into()];
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    for (search, wanted) in [
        ("corp.example", &b"\0\0\x02\0\x01"[..]),
        ("shop.svc.k8s.example", b"\x0akubernetes\x07default\x03svc\x03k8s\x07example\0\0\x01\0\x01"),
    ] {
        let _app = with_resolv_conf(&format!("nameserver {}\\nsearch {search}", address.ip()))?;
        let (check, mut query) = (lab.start_probe(&["check"])?, [0; 512]);
        let (length, client) = resolver.recv_from(&mut query)?;
        ensure!(query[12..length] == *wanted, "asked for {}", query[12..length].escape_ascii());
        query[2] = 0x81;
        resolver.send_to(&query[..length], client)?;
        check.wait()?.expect(0, &[])?;
    }
    Ok(())
}

/// A process in the pod that has a resolv.conf of its own.
pub fn with_resolv_conf(text: &str) -> Result<Background> {
    let script =
        format!("mount -t tmpfs none /etc; printf '{text}\\n' >/etc/resolv.conf; echo mounted; exec cat");
    let mut app = command_in("pod", "unshare")
        .args(["--mount", "sh", "-ec", &script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    std::io::Read::read_exact(app.stdout.as_mut().ok_or(anyhow::anyhow!("no stdout"))?, &mut [0; 7])?;
    Ok(Background(app))
}

fn expected_failures_are_quiet(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    lab.check(&["--expect=imds-hop-limit:api"])?.expect(1, &["imds-hop-limit"])?;
    let transcript = lab.check(&["--expect=imds-hop-limit:imds"])?;
    transcript.expect(0, &["imds-hop-limit"])?;
    ensure!(
        transcript.of_type("finding")[0]["expected"] == true && transcript.summary()?["findings"] == 0,
        "{}",
        transcript.text
    );
    Ok(())
}

fn a_proxy_that_catches_a_target_is_noted(lab: &mut Lab) -> Result<()> {
    let _app = resident("pod", &[("HTTPS_PROXY", "http://me:hunter2@192.0.2.9:3128")])?;
    let text = lab.check(&[])?.text;
    ensure!(text.contains("(HTTPS_PROXY)") && !text.contains("hunter2"), "{text}");
    Ok(())
}
