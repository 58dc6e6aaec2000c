//! The real kube-proxy and the CNI project's plugins, fed by a real API server.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Scenario, command_line::refuses, scenario};
use crate::lab::{
    Lab,
    Target::{self, Api, Dns},
    Wiring,
    kubernetes::{ADMIN, NODE_NAME, api_endpoints, endpoints, node},
    processes::{contains_all, eventually},
};

pub const ALL: &[Scenario] = &[
    scenario!(real_kube_proxy_in_iptables_mode, &[Wiring::Host]).without_rules().alone(),
    scenario!(real_kube_proxy_in_nftables_mode, &[Wiring::Host]).without_rules().alone(),
];

fn real_kube_proxy_in_iptables_mode(lab: &mut Lab) -> Result<()> {
    through_its_faults(lab, "iptables", "bridge")
}

fn real_kube_proxy_in_nftables_mode(lab: &mut Lab) -> Result<()> {
    through_its_faults(lab, "nftables", "ptp")
}

fn through_its_faults(lab: &mut Lab, mode: &str, plugin: &str) -> Result<()> {
    let _control_plane = lab.control_plane()?;
    lab.submit("create", &[node(NODE_NAME, lab.at.node)])?;
    lab.client = lab.cni_pod("pod", plugin)?;
    lab.habit(&["--patience=900"]);
    lab.explains(Api, "service-not-translated")?.has("/origin/id", "kube-proxy-absent")?;
    lab.stop_trace()?;
    let by_api =
        lab.check(&["--target=tls://svc/default/kubernetes", &format!("--kubeconfig={ADMIN}"), "--pod=*"]);
    contains_all(&by_api?.log, &["two different targets"])?;

    let proxy = lab.kube_proxy(mode)?;
    eventually(|| lab.works(Api).and_then(|()| lab.works(Dns)))?;
    lab.trace()?;
    Target::ALL.iter().try_for_each(|target| lab.works(*target))?;
    lab.stays_silent(3)?;
    needs_no_flags(lab, mode)?;
    serves_another_service(lab)?;

    let (alive, dead) = (lab.real_api_server(), lab.at.api_server());
    lab.submit("replace", &[api_endpoints(&[])])?;
    eventually(|| lab.fails(Api))?;
    lab.explains(Api, "service-no-endpoints")?;
    // kube-proxy removes the REJECT before it adds the DNAT, and a SYN in between is a real failure.
    lab.stop_trace()?;
    lab.submit("replace", &[api_endpoints(&[alive.ip()])])?;
    eventually(|| lab.works(Api))?;
    lab.trace()?;
    lab.works(Api)?;
    lab.stays_silent(1)?;

    lab.trace()?;
    lab.works(Api)?;
    lab.security_group(dead.ip(), true)?;
    lab.submit("replace", &[api_endpoints(&[alive.ip(), dead.ip()])])?;
    eventually(|| lab.fails(Api))?;
    // The endpoint is picked at random, and the other one must answer while the failure is held.
    lab.habit(&["--patience=60"]);
    ensure!((0..40).any(|_| lab.works(Api).is_ok()), "the other endpoint was never picked");
    lab.finds(Api, "endpoint-dead")?.detail("endpoint", dead.to_string())?;
    lab.stop_trace()?;
    lab.habit(&["--patience=900"]);
    if mode == "nftables" {
        has_no_such_port(lab)?;
    }

    lab.submit("replace", &[api_endpoints(&[dead.ip()])])?;
    eventually(|| (0..4).try_for_each(|_| lab.fails(Api).map(drop)))?;
    drop(proxy);
    lab.submit("replace", &[api_endpoints(&[alive.ip()])])?;
    let check = lab.check(&[&format!("--kubeconfig={ADMIN}"), &format!("--node-name={NODE_NAME}")])?;
    check.expect(1, &["service-rules-stale"; 2])?;
    contains_all(&check.text, &[&format!("EndpointSlices have {}, and not {}", alive.ip(), dead.ip())])
}

fn serves_another_service(lab: &mut Lab) -> Result<()> {
    let (ports, servers) = (json!([{ "name": "sql", "port": 5432 }]), [lab.at.vpc(20), lab.at.vpc(21)]);
    let metadata = json!({ "namespace": "default", "name": "db" });
    let spec = json!({ "clusterIP": lab.at.service(40), "ports": ports });
    lab.submit(
        "create",
        &[
            json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec }),
            endpoints("default", "db", &ports, &[]),
        ],
    )?;
    let check = |lab: &Lab, target: &str| lab.check(&[&format!("--target={target}")]);
    let empty = eventually(|| {
        check(lab, "svc/default/db")
            .and_then(|check| check.expect(1, &["service-no-endpoints"; 2]).map(|()| check))
    })?;
    contains_all(&empty.text, &["service-name=db", r#""target":"svc/default/db""#])?;

    lab.servers.database("vpc", SocketAddr::new(servers[0], 5432))?;
    lab.submit("replace", &[endpoints("default", "db", &ports, &servers)])?;
    eventually(|| check(lab, "svc/default/db:sql")?.expect(1, &["connection-refused"; 2]))?;
    // Its address alone is enough to know it by.
    contains_all(
        &check(lab, &format!("{}:5432", lab.at.service(40)))?.text,
        &["service-name=db", r#""endpoint":"192.0.2.21:5432""#],
    )?;
    refuses(&mut lab.probe_command(&["check", "--target=svc/default/db:80"])?, "it has svc/default/db:5432")?;
    let credentials = format!("--kubeconfig={ADMIN}");
    refuses(
        &mut lab.probe_command(&["check", "--target=svc/default/bd", &credentials])?,
        "the API has no such Service",
    )
}

/// In this mode kube-proxy itself rejects what goes to a ClusterIP that has no such port.
fn has_no_such_port(lab: &mut Lab) -> Result<()> {
    let flags = vec!["--imds=none".to_owned(), "--dns=none".to_owned(), format!("--api={}:444", lab.at.api)];
    let flags = std::mem::replace(&mut lab.probe_flags, flags);
    let check = lab.check(&[])?;
    lab.probe_flags = flags;
    check.expect(1, &["service-not-translated"; 2])?;
    contains_all(&check.text, &["has no tcp port 444"])
}

fn needs_no_flags(lab: &mut Lab, mode: &str) -> Result<()> {
    let imds: SocketAddr = "169.254.169.254:80".parse()?;
    lab.vpc(&format!("ip address add {} dev lo", imds.ip()))?;
    lab.servers.imds("vpc", imds)?;
    let flags = std::mem::take(&mut lab.probe_flags);
    let check = lab.check(&[])?;
    lab.probe_flags = flags;
    check.expect(0, &[])?;
    let ready = check.of_type("ready").remove(0);
    for (index, target) in [(2, Api), (3, Dns)] {
        let found = &ready["targets"][index];
        let is_right = found["address"] == lab.address(target).to_string();
        ensure!(is_right && found["source"] == "from kube-proxy's rules", "{target:?} in {ready:#}");
    }
    ensure!(ready["node"]["proxy_mode"] == mode, "{ready:#}");
    Ok(())
}
