//! In a guest with a kubelet and containerd, the chart installs the real image.

use std::{fs, net::SocketAddr};

use anyhow::{Context, Result};
use serde_json::json;

use super::{Scenario, scenario};
use crate::lab::{
    Lab,
    Target::Imds,
    Wiring,
    kubernetes::{ADMIN, AUTHORITY, NODE_NAME},
    probe::binary,
    processes::{Background, contains_all, eventually, http_get},
};

pub const ONLY: Scenario =
    scenario!(the_chart_installs_the_image_and_it_names_a_real_pod, &[Wiring::Host]).without_rules().once();

/// The lab's own program, which is the pods' client and their pause process.
const APP_IMAGE: &str = "localhost/lab:latest";

fn start_kubelet(lab: &Lab) -> Result<[Background; 2]> {
    lab.node(
        "mount -t tmpfs none /var; ln -s /run /var/run; mkdir -p /dev/shm /var/log /etc/cni/net.d
        mount -t cgroup2 none /sys/fs/cgroup; mount --make-rshared /; ln -s /proc/self/fd /dev/fd
        echo nameserver $RESOLVER >/etc/resolv.conf
        echo root:x:0:0::/:/bin/sh >/etc/passwd; cp /run/host/etc/os-release /etc",
    )?;
    fs::write("/etc/cni/net.d/10-lab.conf", lab.cni_config("ptp").to_string())?;
    let runtime = format!(
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = '{APP_IMAGE}'\n\
         containerd.snapshotter = 'native'\ncni.bin_dir = '/usr/lib/cni'\n"
    );
    fs::write("/run/containerd.toml", runtime)?;
    let containerd = lab.background("node", "containerd", "containerd --config /run/containerd.toml")?;
    let import =
        "for image in $TOOLS/*.oci.tar; do ctr -n k8s.io images import --snapshotter native $image; done";
    eventually(|| lab.node(import))?;
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "cgroupDriver": "cgroupfs",
        "clusterDNS": [lab.at.dns],
        "clusterDomain": "cluster.local",
        "localStorageCapacityIsolation": false,
    });
    fs::write("/run/kubelet.json", config.to_string())?;
    let line = format!(
        "kubelet --config /run/kubelet.json --kubeconfig {ADMIN} --hostname-override {NODE_NAME} --node-ip $NODE"
    );
    Ok([lab.background("node", "kubelet", &line)?, containerd])
}

fn the_chart_installs_the_image_and_it_names_a_real_pod(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    fs::write("/etc/hosts", "127.0.0.1 localhost\n")?;
    fs::write("/proc/sys/kernel/hostname", NODE_NAME)?;
    let _control_plane = lab.control_plane()?;
    let flags = format!("--kubeconfig {ADMIN} --leader-elect=false --secure-port 0");
    let controllers = "daemonset,serviceaccount,root-ca-cert-publisher,nodelifecycle";
    let manager =
        format!("kube-controller-manager {flags} --controllers {controllers} --root-ca-file {AUTHORITY}");
    let _others = (
        start_kubelet(lab)?,
        lab.background("vpc", "kube-controller-manager", &manager)?,
        lab.background("vpc", "kube-scheduler", &format!("kube-scheduler {flags}"))?,
        lab.kube_proxy("iptables")?,
    );
    lab.kube(
        "helm install probe $TOOLS/deploy/chart -n kube-system --disable-openapi-validation \
            --set env.PROBE_IMDS=$IMDS,env.PROBE_TIMEOUT=5s,inbound=true,dashboard.enabled=true",
    )?;
    let page = |path| http_get("node", "127.0.0.1:9654".parse()?, path);
    eventually(|| contains_all(&page("/readyz")?, &["200 OK"]))?;
    let hooks = ["kfree_skb", "connect", "symbols", "uplink_filter"];
    let available = hooks.map(|hook| format!(r#"probe_hook_available{{hook="{hook}"}} 1"#));
    contains_all(&page("/metrics")?, &available.each_ref().map(String::as_str))?;

    let container = json!({
        "name": "app",
        "image": APP_IMAGE,
        "imagePullPolicy": "Never",
        "args": ["client", "imds", lab.address(Imds), "--patience=1000"],
    });
    let spec = json!({ "containers": [container], "securityContext": { "runAsUser": 1000 } });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "web-0" }, "spec": spec });
    lab.submit("create", &[pod])?;
    let active =
        r#"probe_finding_active{cause="imds-hop-limit",client_namespace="default",client_pod="web-0""#;
    eventually(|| contains_all(&page("/metrics")?, &[active, r#"distro="debian""#]))?;
    eventually(|| contains_all(&lab.kube("kubectl describe pod web-0")?, &["ImdsHopLimit", "hop limit 2"]))?;
    contains_all(&page("/findings")?, &["default/web-0"])?;
    let from_outside = http_get("vpc", SocketAddr::new(lab.at.node, 9654), "/metrics");
    anyhow::ensure!(from_outside.is_err(), "nothing scrapes the metrics, so they should be on loopback only");

    let explained = ["FAIL  default/web-0 -> IMDS", "imds-hop-limit", "Summary after"];
    let checked = lab.kube("kubectl -n kube-system exec daemonset/probe -- probe check 2>&1 || true")?;
    contains_all(&checked, &explained)?;
    anyhow::ensure!(checked.contains(": 1 finding") && !checked.contains("not checked"), "{checked}");

    a_liveness_probe_is_refused(lab)?;
    the_plugin_reaches_the_node(lab, &explained)
}

fn a_liveness_probe_is_refused(lab: &Lab) -> Result<()> {
    let liveness = json!({ "tcpSocket": { "port": 8081 }, "periodSeconds": 3, "failureThreshold": 100 });
    let container = json!({ "name": "app", "image": APP_IMAGE, "imagePullPolicy": "Never", "args": ["pause"], "livenessProbe": liveness });
    let spec = json!({ "containers": [container], "terminationGracePeriodSeconds": 0 });
    lab.submit(
        "create",
        &[json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "deaf-0" }, "spec": spec })],
    )?;
    let wanted = [
        r#""target":"inbound""#,
        r#""process":"kubelet""#,
        r#""pod":"default/deaf-0""#,
        "connection-refused",
    ];
    eventually(|| contains_all(&http_get("node", "127.0.0.1:9654".parse()?, "/findings")?, &wanted))?;
    lab.kube("kubectl delete pod deaf-0 --force").map(drop)
}

/// First through the DaemonSet's pod. Then without it, and with the ClusterIP broken.
fn the_plugin_reaches_the_node(lab: &Lab, explained: &[&str]) -> Result<()> {
    lab.node(&format!("mkdir -p /run/bin; ln -s {} /run/bin/kubectl-probe", binary()?.display()))?;
    let plugin = |words: &str| {
        let started = std::time::Instant::now();
        let line = format!("env KUBECONFIG={ADMIN} kubectl probe {words}");
        let mut running = lab.background("vpc", "plugin", &line)?;
        // Under emulation, sending the binary through the API server can take minutes.
        let mut wait = || eventually(|| running.0.try_wait()?.context("it still runs"));
        let status = wait().or_else(|_| wait())?;
        let said = fs::read_to_string("/run/plugin.log")?;
        anyhow::ensure!(status.code() == Some(1), "{words}: {status}: {said}");
        fs::write("/dev/console", format!("\nkubectl probe {words}: {:.1?}\n", started.elapsed()))?;
        anyhow::Ok(said)
    };
    contains_all(&plugin("findings")?, &["default/web-0 on node-1", "imds-hop-limit"])?;
    let through_daemon = plugin("check --pod web-0")?;
    contains_all(&through_daemon, &[explained, &["using the pod kube-system/probe-"]].concat())?;

    lab.kube("helm uninstall probe -n kube-system; kubectl -n kube-system delete pods --all --force")?;
    lab.node("$IPTABLES -t raw -I PREROUTING -d $API -j DROP; $IPTABLES -t raw -I OUTPUT -d $API -j DROP")?;
    let visit = format!("--node {NODE_NAME} --image localhost/busybox --imds $IMDS --timeout 5s");
    let wanted =
        ["created the privileged pod kube-system/probe-visit-", "deleted", "imds-hop-limit", "firewall-drop"];
    contains_all(&plugin(&format!("check -n default --pod web-0 {visit}"))?, &wanted)?;

    let line = format!("env KUBECONFIG={ADMIN} kubectl-probe trace {visit}");
    let mut trace = lab.background("vpc", "plugin", &line)?;
    eventually(|| {
        contains_all(&fs::read_to_string("/run/plugin.log")?, &["created the privileged pod default/"])
    })?;
    trace.signal(nix::sys::signal::Signal::SIGINT)?;
    trace.0.wait()?;
    let left = lab.kube("kubectl get pods -o name")?;
    anyhow::ensure!(
        !left.contains("probe-visit"),
        "Ctrl-C left a pod: {left}\n{}",
        fs::read_to_string("/run/plugin.log")?
    );
    Ok(())
}
