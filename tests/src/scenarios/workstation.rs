//! probe from a workstation: through OpenSSH's real server, and against a real API server.

use std::fs;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{ROUTED, Scenario, command_line::refuses, recordings::offline, scenario, wiring::change_mac};
use crate::lab::{
    Finding, HOST_ROOT, Lab,
    Target::{Api, Db},
    command_in,
    kubernetes::{ADMIN, CHARTS_KUBECONFIG, NODE_NAME, node},
    probe::{Probe, Transcript, binary},
    processes::{Background, contains_all, eventually, resident},
    rules::Rule,
};

pub const ALL: &[Scenario] = &[
    scenario!(real_sshd_runs_probe_on_two_nodes_and_keeps_nothing, ROUTED).not_in_guests(),
    scenario!(real_api_server_refuses_a_visit_and_takes_a_condition, ROUTED).alone(),
];

/// `admin` may use sudo, and `guest` may not.
const ACCOUNTS: &str = r#"
    cd /run/host; mkdir -p run/sshd root/.ssh home; chmod 1777 tmp
    printf 'sshd:x:103:65534::/run/sshd:/bin/false\n' >>etc/passwd
    printf 'admin:*:1000:100::/home:/bin/sh\nguest:*:1001:100::/home:/bin/sh\n' >>etc/passwd
    echo 'admin ALL=(ALL) NOPASSWD: ALL' >etc/sudoers
    for use in auth account session; do echo "$use required pam_permit.so"; done | tee etc/pam.d/other >etc/pam.d/sudo
    echo 127.0.0.1 node-a node-b >etc/hosts; echo hosts: files >etc/nsswitch.conf
    ssh-keygen -qt ed25519 -N '' -f /root/.ssh/id_ed25519; ssh-keygen -qt ed25519 -N '' -f /etc/ssh/key
    cp root/.ssh/id_ed25519.pub etc/ssh/allowed
    printf 'HostKey /etc/ssh/key\nAuthorizedKeysFile /etc/ssh/allowed\nStrictModes no\nPidFile none\n' >etc/ssh/sshd_config
    printf "BatchMode yes\nStrictHostKeyChecking no\nLogLevel error\nHost node-a\nHostName $NODE\nHost node-b\nHostName $NODE2\n" >root/.ssh/config
    printf "Host closed\nHostName $SPARE\n" >>root/.ssh/config"#;

fn start_sshd(lab: &Lab, namespace: &str, name: &str) -> Result<Background> {
    let line = format!("unshare --uts sh -c 'echo {name} >/proc/sys/kernel/hostname; exec sshd -De'");
    let server = lab.background(namespace, name, &line)?;
    eventually(|| lab.vpc(&format!("ssh admin@{name} true"))).map(|_| server)
}

/// Runs in the VPC, where there is no node.
fn from_workstation(lab: &Lab, arguments: &[&str]) -> Result<Probe> {
    Probe::start(command_in("vpc", binary()?).args(arguments).args(&lab.probe_flags))
}

fn nothing_is_left(lab: &Lab) -> Result<()> {
    let left = lab.node(&format!(
        "find {HOST_ROOT}/tmp {HOST_ROOT}/home -mindepth 1; pgrep -f 'probe agen[t]' || true"
    ))?;
    ensure!(left.is_empty(), "left on the nodes: {left}");
    Ok(())
}

fn real_sshd_runs_probe_on_two_nodes_and_keeps_nothing(lab: &mut Lab) -> Result<()> {
    lab.boot("bookworm", &["ssh", "ssh-keygen", "/usr/sbin/sshd"])?;
    lab.node(ACCOUNTS)?;
    lab.serve_from_far_node()?;
    lab.probe_flags.retain(|flag| flag.starts_with("--target"));
    lab.probe_flags.extend(["--imds=none", "--api=none", "--dns=none"].map(str::to_owned));
    lab.probe_flags.push(format!("--target=vpc={}", lab.at.api_server()));
    let _running = (
        [resident("pod", &[])?, resident("server", &[])?],
        [start_sshd(lab, "node", "node-a")?, start_sshd(lab, "far", "node-b")?],
    );
    let check = |lab: &Lab, more: &[&str]| -> Result<Transcript> {
        from_workstation(lab, &[&["check", "--ssh=admin@node-a", "--ssh", "admin@node-b"], more].concat())?
            .wait()
    };
    check(lab, &["-o", "json"])?.expect(0, &[])?;

    // What a shell would run stays text.
    let partial = check(lab, &["--ssh=closed,guest@node-b", "--expect=no-reply:db:a/$(touch /tmp/x);'`b`"])?;
    ensure!(partial.status == Some(2), "{partial:#?}");
    contains_all(&partial.text, &["2  works", "Connection refused", "guest@node-b", "sudo"])?;

    lab.rule("far", &Rule::new("filter", "forward").to(lab.database).drop())?;
    let failing = check(lab, &["-o", "json"])?;
    failing.expect(1, &["firewall-drop"; 2])?;
    Finding(failing.of_type("finding").remove(0)).has("/node", "node-b")?;
    contains_all(
        &check(lab, &[])?.text,
        &["firewall-drop: fails on 1 node", "; works on 1", "GOOD is admin@node-a"],
    )?;

    let trace = from_workstation(lab, &["trace", "--ssh=admin@node-a,admin@node-b", "-o", "json"])?;
    eventually(|| lab.fails(Db).and_then(|_| contains_all(&trace.log()?, &["db: firewall-drop"])))?;
    ensure!(
        trace.stop(Signal::SIGINT)?.causes().contains(&"firewall-drop".to_owned()),
        "Ctrl-C lost the result"
    );
    nothing_is_left(lab)?;

    let trace = from_workstation(lab, &["trace", "--ssh=admin@node-b"])?;
    eventually(|| lab.fails(Db).and_then(|_| contains_all(&trace.log()?, &["db: firewall-drop"])))?;
    trace.stop(Signal::SIGKILL)?;
    eventually(|| nothing_is_left(lab))?;
    a_dropped_link_loses_nothing(lab)
}

/// As on Container-Optimized OS, only a runtime's folder lets a program run.
fn a_dropped_link_loses_nothing(lab: &Lab) -> Result<()> {
    lab.node(&format!(
        "cd {HOST_ROOT}; mkdir -p var/lib/containerd var/tmp
        for folder in tmp var/tmp root dev/shm; do
            if [ -d $folder ]; then mount --bind $folder $folder; mount -o remount,bind,noexec $folder; fi
        done"
    ))?;
    let trace = from_workstation(lab, &["trace", "--ssh=admin@node-b", "--record=/run/kept", "-o", "json"])?;
    eventually(|| lab.fails(Db).and_then(|_| contains_all(&trace.log()?, &["db: firewall-drop"])))?;
    lab.sh("far", "$IPTABLES -I INPUT -p tcp --dport 22 -j REJECT --reject-with tcp-reset")?;
    for report in [trace.wait()?, offline(&["replay", "/run/kept", "--output=json"])?] {
        ensure!(
            report.status == Some(1) && report.causes().contains(&"firewall-drop".to_owned()),
            "{report:#?}"
        );
        contains_all(&report.text, &["The recording broke off at", "the connection was lost"])?;
    }
    Ok(())
}

fn real_api_server_refuses_a_visit_and_takes_a_condition(lab: &mut Lab) -> Result<()> {
    let _control_plane = lab.control_plane()?;
    lab.adopt_the_charts_account()?;
    let mut windows = node("node-2", lab.at.vpc(140));
    windows["metadata"]["labels"]["kubernetes.io/os"] = json!("windows");
    lab.submit("create", &[node(NODE_NAME, lab.at.node), windows])?;
    let refused =
        from_workstation(lab, &["check", "--all-nodes", "--kubeconfig", CHARTS_KUBECONFIG])?.wait()?;
    ensure!(refused.status == Some(2), "{refused:#?}");
    contains_all(&refused.log, &["cannot create a pod", "forbidden"])?;
    ensure!(!refused.log.contains("node-2"), "Windows should be left out: {refused:#?}");
    takes_no_tenants_pod_for_the_daemon(lab)?;
    ctrl_c_deletes_the_pod_though_the_api_server_is_away(lab)?;
    tells_a_node_of_a_service_that_its_rules_do_not_name(lab)?;
    for (arguments, words) in [
        (&["check", "--node=node-9"][..], "there is no such Node"),
        (&["check", "--node=node-2"], "it does not run Linux"),
        (&["check", "--selector=kubernetes.io/os=windows"], "node-2 was left out"),
        (&["check", "--selector=a=b"], "no Node matches"),
        (&["check", "--context=lab", "-n", "shop", "--pod=web-0"], "no pod shop/web-0 runs"),
        (&["findings"], "no daemon of probe runs there"),
    ] {
        refuses(command_in("vpc", binary()?).args(arguments).env("KUBECONFIG", ADMIN), words)?;
    }
    sets_and_clears_the_condition(lab)
}

fn ctrl_c_deletes_the_pod_though_the_api_server_is_away(lab: &Lab) -> Result<()> {
    let line = format!("env KUBECONFIG={ADMIN} {} trace --node {NODE_NAME}", binary()?.display());
    let (mut trace, log) =
        (lab.background("vpc", "plugin", &line)?, || std::fs::read_to_string("/run/plugin.log"));
    eventually(|| contains_all(&log()?, &["created the privileged pod default/"]))?;
    let refusal = format!(
        "INPUT -p tcp -d {} --dport 6443 -j REJECT --reject-with tcp-reset",
        lab.real_api_server().ip()
    );
    lab.vpc(&format!("$IPTABLES -I {refusal}"))?;
    trace.signal(Signal::SIGINT)?;
    lab.vpc(&format!("sleep 1.5; $IPTABLES -D {refusal}"))?;
    trace.0.wait()?;
    ensure!(!lab.kube("kubectl get pods -o name")?.contains("probe-visit"), "{}", log()?);
    Ok(())
}

fn takes_no_tenants_pod_for_the_daemon(lab: &Lab) -> Result<()> {
    let owner = json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "name": "probe", "uid": "1" });
    let metadata = json!({ "name": "probe", "labels": { "app.kubernetes.io/name": "probe" }, "ownerReferences": [owner] });
    let spec = json!({ "nodeName": NODE_NAME, "hostNetwork": true, "containers": [{ "name": "probe", "image": "x" }] });
    lab.kube("kubectl create serviceaccount default")?;
    lab.submit(
        "create",
        &[json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec })],
    )?;
    let status =
        json!({ "status": { "containerStatuses": [{ "name": "probe", "state": { "running": {} } }] } });
    lab.kube(&format!("kubectl patch pod probe --subresource status --type merge -p '{status}'"))?;
    for (arguments, words) in [
        (&["findings"][..], "pods in default have the label"),
        (&["findings", "-n", "default", "--pod=web-0"], "name it with --probe-namespace"),
        (&["findings", "--probe-namespace=default"], "not every daemon could be asked"),
        (&["check", "--context=lab", "-n", "default", "--pod=probe"], "cannot create a pod in kube-system"),
    ] {
        refuses(command_in("vpc", binary()?).args(arguments).env("KUBECONFIG", ADMIN), words)?;
    }
    lab.kube("kubectl delete pod probe --force").map(drop)
}

/// The node has no kube-proxy and, with its service account hidden, no credentials.
fn tells_a_node_of_a_service_that_its_rules_do_not_name(lab: &Lab) -> Result<()> {
    fs::write(
        "/run/ssh",
        "#!/bin/sh\nexec ip netns exec node sh -c \"mount -t tmpfs none /run/secrets; $4\"\n",
    )?;
    lab.node("chmod +x /run/ssh")?;
    let mut command = command_in("vpc", binary()?);
    command.args([
        "check",
        "--ssh=node",
        "--kubeconfig",
        ADMIN,
        "--imds=none",
        "--api=none",
        "--dns=none",
        "-o",
        "json",
    ]);
    command
        .arg("--target=names=dns://svc/kube-system/kube-dns")
        .env("PATH", format!("/run:{}", std::env::var("PATH")?));
    let check = Probe::start(&mut command)?.wait()?;
    check.expect(0, &[])?;
    Finding(check.of_type("ready").remove(0))
        .has("/targets/0/source", "from the API")?
        .has("/targets/0/endpoints/0", lab.at.resolver().to_string())
        .map(drop)
}

fn sets_and_clears_the_condition(lab: &mut Lab) -> Result<()> {
    let other = lab.routed_pod("other", lab.at.pod(8))?;
    let flags = ["daemon", "--node-condition", "--node-name", NODE_NAME, "--no-events"];
    let daemon = lab.start_probe(&flags)?;
    eventually(|| contains_all(&daemon.log()?, &["cannot set the Node's condition", "forbidden"]))?;
    daemon.stop(Signal::SIGTERM)?;
    lab.kube("helm template probe $TOOLS/deploy/chart -n kube-system --set kubernetes.nodeCondition=true | kubectl apply -f -")?;
    let mut daemon = lab.start_probe(&flags)?;
    let is = |lab: &Lab, wanted: &str| {
        let query = r#"jsonpath='{range .status.conditions[?(@.type=="ProbeNetworkFault")]}{.status} {.reason}{end}'"#;
        eventually(|| {
            contains_all(&lab.kube(&format!("kubectl get node {NODE_NAME} -o {query}"))?, &[wanted])
        })
    };
    change_mac(lab)?;
    lab.fails(Api)?;
    daemon.next_finding()?;
    is(lab, "False")?;
    lab.node(&format!("ip link set {} address 02:5e:11:22:33:45", other.link))?;
    ensure!(lab.request(&other, Api)?.is_some(), "the second pod still works");
    is(lab, "True VethMacStale")?;
    super::daemon::shows("/metrics", &[r#"probe_pods_cut_off{target="api"} 1"#])?;
    fs::write("/run/mend", Finding(daemon.next_finding()?).script("/commands")?)?;
    lab.node("sh /run/mend")?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.works_for(&other, Api)?;
    is(lab, "False")
}
