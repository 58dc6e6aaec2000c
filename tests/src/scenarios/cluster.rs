//! What probe reads from a real API server and writes to it, under the chart's own RBAC.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    ROUTED, Scenario,
    command_line::{refuses, unprivileged},
    daemon::{daemon_finds, shows},
    scenario,
};
use crate::lab::{
    Finding, Lab,
    Target::{Api, Imds},
    kubernetes::{CHARTS_KUBECONFIG, NODE_NAME, node},
    probe::{Probe, Transcript},
    processes::{contains_all, eventually},
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(real_api_server_shows_what_only_looks_like_the_network, ROUTED).alone(),
    scenario!(real_api_server_gets_findings_as_events, ROUTED).alone(),
];

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

type Change<'a> = &'a dyn Fn(&mut Value);

fn check_cluster() -> Result<std::process::Command> {
    let mut command = unprivileged()?;
    command.args(["check", "--cluster", "--output=json"]).env("KUBECONFIG", CHARTS_KUBECONFIG);
    Ok(command)
}

/// From beyond the node, and without root.
fn examine_cluster() -> Result<Transcript> {
    within("vpc", || Probe::start(&mut check_cluster()?)?.wait())
}

fn only_finding(transcript: &Transcript, cause: &str) -> Result<Finding> {
    transcript.expect(1, &[cause])?;
    let finding = Finding(transcript.of_type("finding").remove(0));
    finding.has("/target", "cluster")?.has("/client", Value::Null)?;
    Ok(finding)
}

fn claim(name: &str, node: &str) -> Value {
    let status = json!({ "providerID": format!("aws:///lab-1a/i-{node}"), "nodeName": node });
    json!({ "apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": { "name": name }, "status": status })
}

fn pod(namespace: &str, name: &str) -> [Value; 2] {
    let metadata = |name| json!({ "namespace": namespace, "name": name });
    let spec = json!({ "containers": [{ "name": "app", "image": "localhost/none" }] });
    [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata("default") }),
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata(name), "spec": spec }),
    ]
}

fn install_karpenter_and_a_broken_cloud_controller(lab: &Lab) -> Result<()> {
    let schema =
        json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": "nodeclaims.karpenter.sh" },
        "spec": {
            "group": "karpenter.sh",
            "scope": "Cluster",
            "names": { "plural": "nodeclaims", "kind": "NodeClaim" },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        },
    });
    let [account, controller] = pod("kube-system", "aws-cloud-controller-manager-x7");
    lab.submit("create", &[definition, account, controller])?;
    let waiting = json!({ "name": "app", "state": { "waiting": { "reason": "ImagePullBackOff" } } });
    let status = json!({ "status": { "containerStatuses": [waiting] } });
    lab.kube(&format!(
        "kubectl -n kube-system patch pod aws-cloud-controller-manager-x7 --subresource status -p '{status}'"
    ))?;
    eventually(|| lab.kube("kubectl get nodeclaims").map(drop))
}

fn real_api_server_shows_what_only_looks_like_the_network(lab: &mut Lab) -> Result<()> {
    let _control_plane = lab.control_plane()?;
    lab.adopt_the_charts_account()?;
    only_finding(&examine_cluster()?, "node-not-registered")?.detail("nodes", 0)?;

    let changed = |name: &str, change: Change| {
        let mut node = node(name, if name == NODE_NAME { lab.at.node } else { lab.at.vpc(99) });
        change(&mut node);
        node
    };
    let taint = |key: &str, since: Value| json!([{ "key": key, "effect": "NoSchedule", "timeAdded": since }]);
    let karpenters = |node: &mut Value| node["metadata"]["labels"]["karpenter.sh/nodepool"] = "main".into();
    install_karpenter_and_a_broken_cloud_controller(lab)?;
    let look_alikes = [
        changed("just-joined", &|node| node["spec"] = json!({ "taints": taint(UNINITIALIZED, Value::Null) })),
        changed("bare-metal", &|node| (node["spec"], node["metadata"]["labels"]) = (json!({}), json!({}))),
        changed("paired", &karpenters),
        claim("main-paired", "paired"),
        claim("main-launching", ""),
    ];
    lab.submit("create", &look_alikes)?;
    examine_cluster()?.expect(0, &[])?;
    let unregistered = lab.check(&["--node-name", NODE_NAME])?;
    only_finding(&unregistered, "node-not-registered")?.detail("nodes", 3)?;
    contains_all(&unregistered.text, &["3 targets answered 1 pod and the host."])?;

    let faults: [(&str, &str, Change); 5] = [
        ("node-uninitialized", "is ImagePullBackOff", &|node| {
            node["spec"]["taints"] = taint(UNINITIALIZED, LONG_AGO.into())
        }),
        ("node-uninitialized", "no instance-type", &|node| node["metadata"]["labels"] = json!({})),
        ("provider-id-invalid", "`aws`", &|node| {
            node["spec"] = json!({ "providerID": "aws", "taints": taint(UNINITIALIZED, LONG_AGO.into()) })
        }),
        ("nodeclaim-mismatch", "no NodeClaim", &karpenters),
        ("nodeclaim-mismatch", "karpenter.sh/unregistered", &|node| {
            node["spec"]["taints"] = taint("karpenter.sh/unregistered", LONG_AGO.into())
        }),
    ];
    for (cause, proof, fault) in faults {
        lab.submit("create", &[changed(NODE_NAME, fault)])?;
        let mut daemon = lab.start_probe(&["daemon"])?;
        // No flag names the Node, and the host's name is another.
        let found = [examine_cluster()?, lab.check(&[])?].map(|said| only_finding(&said, cause));
        for finding in found.into_iter().chain([daemon.next_finding().map(Finding)]) {
            finding?.has("/cause", cause)?.detail("node", NODE_NAME)?.mentions(proof)?;
        }
        shows("/metrics", &[&format!(r#"probe_findings_total{{cause="{cause}",target="cluster"}} 1"#)])?;
        daemon.stop(Signal::SIGTERM)?.expect(0, &[cause])?;
        lab.kube(&format!("kubectl delete node {NODE_NAME} --wait=false"))?;
    }
    lab.submit("create", &[changed(NODE_NAME, &karpenters), claim("main-own", NODE_NAME)])?;
    let healthy = lab.check(&[])?;
    ensure!(healthy.status == Some(0) && !healthy.text.contains("not checked"), "{healthy:#?}");

    lab.submit("create", &[claim("main-left", "gone")])?;
    only_finding(&examine_cluster()?, "nodeclaim-mismatch")?.detail("nodeclaim", "main-left")?;
    lab.kube("kubectl delete nodeclaim main-left")?;
    let mut stuck = claim("main-stuck", "");
    stuck["status"]["conditions"] =
        json!([{ "type": "Launched", "status": "True", "lastTransitionTime": LONG_AGO }]);
    lab.submit("create", &[stuck])?;
    only_finding(&examine_cluster()?, "nodeclaim-mismatch")?.detail("nodeclaim", "main-stuck")?;
    lab.kube("kubectl delete nodeclaim main-stuck")?;
    examine_cluster()?.expect(0, &[])?;

    lab.kube("kubectl delete clusterrolebinding probe-kube-system")?;
    eventually(|| within("vpc", || refuses(&mut check_cluster()?, "forbidden")))?;
    let forbidden = lab.check(&[])?;
    ensure!(
        forbidden.status == Some(0) && forbidden.text.matches("not checked").count() == 1,
        "{forbidden:#?}"
    );
    Ok(())
}

fn real_api_server_gets_findings_as_events(lab: &mut Lab) -> Result<()> {
    let _control_plane = lab.control_plane()?;
    lab.adopt_the_charts_account()?;
    let [account, web] = pod("default", "web-0");
    lab.submit("create", &[node(NODE_NAME, lab.at.node), account, web])?;
    let uid = lab.kube("kubectl get pod web-0 -o jsonpath={.metadata.uid}")?;
    lab.kubelet_knows_as("default_web-0", &uid, lab.client.ip)?;
    lab.probe_flags.push(format!("--node-name={NODE_NAME}"));
    lab.servers.behaviour().hop_limit = 1;

    for quiet in ["--no-events", "--expect=imds-hop-limit"] {
        let mut daemon = lab.start_probe(&["daemon", quiet])?;
        daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit")?;
        lab.fails(Imds)?;
        ensure!(lab.kube("kubectl get events --field-selector source=probe -o name")?.is_empty(), "{quiet}");
        daemon.stop(Signal::SIGTERM)?;
    }

    // Cut off, it carries on, says so once, and does not report its own connection.
    lab.services(None, Some(lab.at.resolver()))?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    eventually(|| contains_all(&daemon.log()?, &["not checked", "--api-server"]))?;
    daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit")?;
    shows("/metrics", &[r#"probe_target_known{target="cluster"} 0"#])?;
    let said = daemon.stop(Signal::SIGTERM)?;
    said.expect(0, &["imds-hop-limit"])?;
    ensure!(said.log.matches("not checked").count() == 1, "{}", said.log);

    let mut daemon = lab.start_probe(&["daemon", &format!("--api-server={}", lab.real_api_server())])?;
    daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit")?;
    (0..3).try_for_each(|_| lab.fails(Imds).map(drop))?;
    daemon_finds(lab, &mut daemon, Api, "service-not-translated")?;
    for object in ["pod web-0", "node node-1"] {
        let wanted = ["ImdsHopLimit", "It needs hop limit 2", "ServiceNotTranslated", "default/web-0"];
        let described = eventually(|| {
            let described = lab.kube(&format!("kubectl describe {object}"))?;
            contains_all(&described, &wanted).map(|()| described)
        })?;
        ensure!(described.matches("ImdsHopLimit").count() == 1, "repeats are held back:\n{described}");
    }
    shows("/metrics", &[r#"probe_target_known{target="cluster"} 1"#])
}
