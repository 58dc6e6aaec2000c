//! NetworkPolicies in a real API server, read under the chart's own RBAC.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    ROUTED, Scenario,
    command_line::unprivileged,
    daemon::daemon_finds,
    dataplanes::{local_resolver, spares_netfilter},
    scenario,
};
use crate::lab::{
    Lab,
    Target::{Api, Dns},
    dataplane::{Hook, Likeness, Verdict},
    kubernetes::{CHARTS_KUBECONFIG, NODE_NAME, node},
    probe::Probe,
    servers::Resolver,
    within,
};

pub const ALL: &[Scenario] = &[scenario!(real_api_server_has_the_policy_that_is_to_blame, ROUTED).alone()];

fn run_pod(lab: &Lab, namespace: &str, name: &str, app: &str, host: u8) -> Result<()> {
    let ports = json!([{ "name": "dns", "containerPort": 53, "protocol": "UDP" }]);
    lab.submit(
        "create",
        &[
            json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": { "namespace": namespace, "name": "default" } }),
            json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": { "namespace": namespace, "name": name, "labels": { "app": app } },
                "spec": { "containers": [{ "name": "app", "image": "localhost/none", "ports": ports }] },
            }),
        ],
    )?;
    let status = json!({ "status": { "phase": "Running", "podIP": lab.at.pod(host), "podIPs": [{ "ip": lab.at.pod(host) }] } });
    lab.kube(&format!("kubectl -n {namespace} patch pod {name} --subresource status -p '{status}'")).map(drop)
}

fn set_policy(lab: &Lab, namespace: &str, name: &str, spec: Value) -> Result<()> {
    let metadata = json!({ "namespace": namespace, "name": name });
    lab.submit("apply", &[json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec })])
}

/// From beyond the node, and without root.
fn policy_allows(to: &str) -> Result<bool> {
    let mut command = unprivileged()?;
    command
        .args(["policy", "--from=shop/web-0", "--to", to, "--port=53/udp"])
        .env("KUBECONFIG", CHARTS_KUBECONFIG);
    let said = within("vpc", || Probe::start(&mut command)?.wait())?;
    ensure!(matches!(said.status, Some(0 | 1)), "{said:#?}");
    Ok(said.status == Some(0))
}

fn real_api_server_has_the_policy_that_is_to_blame(lab: &mut Lab) -> Result<()> {
    let _control_plane = lab.control_plane()?;
    lab.adopt_the_charts_account()?;
    lab.kube("kubectl create namespace shop")?;
    lab.submit("create", &[node(NODE_NAME, lab.at.node)])?;
    run_pod(lab, "shop", "web-0", "web", 7)?;
    run_pod(lab, "kube-system", "coredns-0", "dns", 53)?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    lab.probe_environment = vec![("PROBE_KUBECONFIG", CHARTS_KUBECONFIG.into())];
    let mut cilium = lab.dataplane(Likeness::Cilium, Hook::Newest)?;
    let resolver = local_resolver(lab, &mut cilium, Hook::Newest)?;
    lab.servers.dns("dns", resolver, Resolver::Answers)?;

    // With no policy that isolates either pod, it is none of theirs.
    cilium.block(resolver, Verdict::Ingress(133))?;
    lab.explains(Dns, "tc-drop")?.mentions("ciliumnetworkpolicies")?.never_says("network_policy")?;

    let clients = |peer: Value| json!({ "podSelector": {}, "ingress": [{ "from": [peer], "ports": [{ "port": "dns", "protocol": "UDP" }] }] });
    set_policy(
        lab,
        "kube-system",
        "clients",
        clients(json!({ "podSelector": { "matchLabels": { "app": "web" } } })),
    )?;
    let finding = lab.explains(Dns, "tc-drop")?;
    spares_netfilter(&finding)?
        .detail("network_policy", "kube-system/clients")?
        .detail("direction", "ingress")?;
    lab.stays_blocked(finding.mentions("has no namespaceSelector")?, Dns)?;
    lab.stop_trace()?;
    ensure!(
        !policy_allows("kube-system/coredns-0")? && !policy_allows(&resolver.ip().to_string())?,
        "it is denied"
    );
    daemon_finds(lab, &mut lab.start_probe(&["daemon"])?, Dns, "tc-drop")?
        .detail("network_policy", "kube-system/clients")?;

    set_policy(lab, "kube-system", "clients", clients(json!({ "namespaceSelector": {} })))?;
    ensure!(policy_allows("kube-system/coredns-0")?, "it is allowed");
    lab.explains(Dns, "policy-out-of-sync")?
        .detail("allowed_by", "kube-system/clients")?
        .has("/confidence", "inferred")?;
    cilium.block(resolver, Verdict::Ingress(181))?;
    lab.explains(Dns, "tc-drop")?.mentions("admin policies")?.never_says("network_policy")?;

    let cluster_ip = json!({ "ipBlock": { "cidr": format!("{}/32", lab.at.api) } });
    set_policy(lab, "shop", "api", json!({ "podSelector": {}, "egress": [{ "to": [cluster_ip] }] }))?;
    cilium.block(lab.at.api_server(), Verdict::Egress(133))?;
    lab.explains(Api, "tc-drop")?
        .detail("network_policy", "shop/api")?
        .mentions("after the Service's translation")
        .map(drop)
}
