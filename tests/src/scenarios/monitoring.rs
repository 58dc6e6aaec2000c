//! A real Prometheus scrapes two nodes' daemons, and answers every query of the dashboard and the alerts.

use std::{fs, net::SocketAddr, process::Command};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{ROUTED, Scenario, daemon::daemon_finds, scenario};
use crate::lab::{
    Client, Lab,
    Target::{Api, Dns, Imds},
    probe::Probe,
    processes::{contains_all, eventually, http_get, tools},
    tardy::connect,
    within,
};

pub const ALL: &[Scenario] =
    &[scenario!(real_prometheus_answers_the_dashboard_and_the_alerts, ROUTED).alone()];

const PROMETHEUS: &str = "127.0.0.1:9090";

/// For a query's panel or alert: a pattern for each of the series that it gives, as `LABELS => VALUE`.
type Answers<'a> = &'a [(&'a str, &'a [&'a str])];

const FAILING: Answers = &[
    ("Clients failing A", &["=> 2"]),
    ("Failures without a cause A", &["=> *"]),
    ("Nodes watched A", &["=> 2"]),
    ("Nodes blind A", &["=> 0"]),
    (
        "Which pods, and why A",
        &[
            "cause=connection-refused client_namespace=shop client_pod=web-0 instance=node-1 target=api => 1",
            "cause=connection-refused instance=node-1 target=inbound => 1",
            "cause=imds-hop-limit client_namespace=shop client_pod=web-0 instance=node-1 target=imds => 1",
            "cause=no-reply client_namespace=shop client_pod=web-0 instance=node-1 target=dns => 1",
        ],
    ),
    (
        "Failures by cause A",
        &[
            "cause=connection-refused target=api => *",
            "cause=connection-refused target=inbound => *",
            "cause=imds-hop-limit target=imds => *",
            "cause=no-reply target=dns => *",
        ],
    ),
    (
        "Failure rate by distro and kernel A",
        &[
            "distro=debian distro_version=11 kernel=* => 0.*",
            "distro=ubuntu distro_version=20.04 kernel=* => 0",
        ],
    ),
    ("Distros and kernels A", &["* distro=debian * => 1", "* distro=ubuntu * => 1"]),
    ("Hop limit against hops needed A", &["=> 1"]),
    ("Hop limit against hops needed B", &["=> 2"]),
    ("Hop limit against hops needed C", &["=> 1"]),
    ("Handshake latency A", &["target=api => 0.*", "target=imds => 0.*"]),
    ("Handshake latency B", &["target=api => 0.*", "target=imds => 0.*"]),
    ("Conntrack headroom A", &["* instance=node-1 * => 0.9*", "* instance=node-2 * => *"]),
    ("Events lost A", &["instance=node-1 => 0", "instance=node-2 => 0"]),
    (
        "ProbeRequestsFail",
        &[
            "cause=connection-refused client_namespace=shop client_pod=web-0 instance=node-1 target=api => 1",
            "cause=no-reply client_namespace=shop client_pod=web-0 instance=node-1 target=dns => 1",
        ],
    ),
    (
        "ProbeRequestsBlocked",
        &["cause=imds-hop-limit client_namespace=shop client_pod=web-0 instance=node-1 target=imds => 1"],
    ),
    ("ProbeNodeCutOff", &[]),
    ("ProbeDnsFails", &["instance=node-1 resolver=192.0.2.53:53 target=dns => 0.*"]),
    ("DNS queries by outcome A", &["outcome=noerror => *", "outcome=silent => *"]),
    ("DNS failures by endpoint A", &["resolver=192.0.2.53:53 target=dns => 0.*"]),
    ("DNS latency A", &["resolver=192.0.2.53:53 => *"]),
    ("Who still uses IMDSv1 A", &["client_namespace=shop client_pod=web-0 instance=node-1 process=app => 1"]),
    ("Inbound failures A", &["cause=connection-refused instance=node-1 => *"]),
    ("ProbeNodeMisregistered", &[]),
    ("ProbeConntrackNearlyFull", &[]),
    ("ProbeBlind", &[]),
    ("ProbeLosesEvents", &[]),
];
const TIMED: Answers = &[("Time by stage A", &["stage=network => *", "stage=server => *"])];
const HEALTHY: Answers = &[("Clients failing A", &["=> 0"]), ("Failures without a cause A", &["=> 0"])];
const HALF_BLIND: Answers = &[
    ("Clients failing A", &[]),
    ("Failures without a cause A", &[]),
    ("Nodes watched A", &["=> 1"]),
    ("Nodes blind A", &["=> 1"]),
    ("What probe cannot see A", &["instance=node-1 target=cluster => 0", "instance=node-2 => 0"]),
    ("ProbeBlind", &["instance=node-2 => 0"]),
];

fn real_prometheus_answers_the_dashboard_and_the_alerts(lab: &mut Lab) -> Result<()> {
    let other = second_node(lab)?;
    let addresses = [lab.at.node, other.ip].map(|ip| SocketAddr::new(ip, 9654));
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let mut first =
        lab.start_probe(&["daemon", "--inbound", "--slow=5s", &format!("--listen={}", addresses[0])])?;
    let second = second_daemon(lab, addresses[1])?;
    fs::write("/run/prometheus.yaml", operators_config(lab, addresses)?.to_string())?;
    let line = format!(
        "prometheus --config.file /run/prometheus.yaml --storage.tsdb.path /run/tsdb --web.listen-address {PROMETHEUS}"
    );
    let _prometheus = lab.background("vpc", "prometheus", &line)?;
    let queries = eventually(queries)?;
    for (name, _) in &queries {
        ensure!(
            [FAILING, HALF_BLIND, TIMED].concat().iter().any(|(own, _)| own == name),
            "{name} is not tested"
        );
    }
    eventually(|| expect(&queries, &[HEALTHY, &[("Nodes watched A", &["=> 2"])]].concat()))?;
    second.stop(Signal::SIGTERM)?;
    eventually(|| expect(&queries, HALF_BLIND))?;

    let _second = second_daemon(lab, addresses[1])?;
    eventually(|| expect(&queries, HEALTHY))?;
    lab.works(Api)?;
    lab.works_for(&other, Imds)?;
    eventually(|| lab.works(Api).and_then(|()| expect(&queries, TIMED)))?;
    dns_stops_answering(lab, &mut first, &queries)?;
    lab.servers.behaviour().tokens_required = false;
    lab.habit(&["--habit=v1"]);
    lab.works(Imds)?;
    lab.habit(&[]);
    lab.servers.behaviour().hop_limit = 1;
    daemon_finds(lab, &mut first, Imds, "imds-hop-limit")?;
    lab.api_endpoint(lab.at.spare_server())?;
    daemon_finds(lab, &mut first, Api, "connection-refused")?;
    ensure!(connect("node", SocketAddr::new(lab.client.ip, 80)).is_err(), "nothing listens there");
    eventually(|| expect(&queries, FAILING))?;

    let page = http_get("vpc", addresses[0], "/metrics")?;
    fs::write("/run/metrics", page.split_once("\r\n\r\n").context("no body")?.1)?;
    lab.vpc("promtool check metrics </run/metrics").map(drop)
}

fn dns_stops_answering(lab: &Lab, daemon: &mut Probe, queries: &[(String, String)]) -> Result<()> {
    lab.works(Dns)?;
    eventually(|| {
        expect(queries, &[("DNS failures by endpoint A", &[])]).and_then(|()| {
            contains_all(&http_get("vpc", PROMETHEUS.parse()?, "/api/v1/label/outcome/values")?, &["noerror"])
        })
    })?;
    lab.works(Dns)?;
    lab.security_group(lab.at.resolver().ip(), true)?;
    daemon_finds(lab, daemon, Dns, "no-reply").map(drop)
}

fn second_node(lab: &Lab) -> Result<Client> {
    lab.far_node()?;
    let ip = lab.at.vpc(140);
    Ok(Client { namespace: "far".into(), ip, link: String::new(), outer_ip: ip })
}

fn second_daemon(lab: &Lab, address: SocketAddr) -> Result<Probe> {
    Probe::start(&mut lab.far_command(&["daemon", &format!("--listen={address}")])?)
}

/// The operator adds `namespace`, `pod` and the like to every series, and then the PodMonitor's own rules.
fn operators_config(lab: &Lab, addresses: [SocketAddr; 2]) -> Result<Value> {
    let rendered = |kind: &str| -> Result<Value> {
        Ok(serde_json::from_str(&lab.vpc(&format!(
            "helm template probe $TOOLS/deploy/chart --set podMonitor.enabled=true,prometheusRule.enabled=true \
                -s templates/{kind}.yaml | kubectl patch --local -f - --type merge -p {{}} -o json"
        ))?)?)
    };
    fs::write("/run/alerts.yaml", rendered("prometheusrule")?["spec"].to_string())?;
    let copied = [
        ("namespace", "namespace"),
        ("pod_name", "pod"),
        ("pod_container_name", "container"),
        ("pod_container_port_name", "endpoint"),
    ];
    let copied = copied.map(
        |(from, to)| json!({ "source_labels": [format!("__meta_kubernetes_{from}")], "target_label": to }),
    );
    let monitor = rendered("podmonitor")?;
    let own =
        monitor["spec"]["podMetricsEndpoints"][0]["relabelings"].as_array().context("no relabelings")?;
    let own = own
        .iter()
        .map(|own| json!({ "source_labels": own["sourceLabels"], "target_label": own["targetLabel"] }));
    let targets = [1, 2].map(|number| {
        let labels = json!({
            "__meta_kubernetes_namespace": "kube-system",
            "__meta_kubernetes_pod_name": format!("probe-{number}"),
            "__meta_kubernetes_pod_container_name": "probe",
            "__meta_kubernetes_pod_container_port_name": "metrics",
            "__meta_kubernetes_pod_node_name": format!("node-{number}"),
        });
        json!({ "targets": [addresses[number - 1]], "labels": labels })
    });
    let relabelings: Vec<Value> = copied.into_iter().chain(own).collect();
    Ok(json!({
        "global": { "scrape_interval": "500ms" },
        "rule_files": ["/run/alerts.yaml"],
        "scrape_configs": [{ "job_name": "kube-system/probe", "static_configs": targets, "relabel_configs": relabelings }],
    }))
}

/// By name, with Grafana's variables filled in.
fn queries() -> Result<Vec<(String, String)>> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let rules = http_get("vpc", PROMETHEUS.parse()?, "/api/v1/rules")?;
    let rules: Value = serde_json::from_str(rules.split_once("\r\n\r\n").context("no body")?.1)?;
    let alerts = list(&rules["data"]["groups"][0]["rules"]);
    ensure!(!alerts.is_empty(), "no alert is loaded");
    let mut queries: Vec<_> = alerts.iter().map(|rule| (text(&rule["name"]), text(&rule["query"]))).collect();
    let dashboard: Value =
        serde_json::from_slice(&fs::read(tools()?.join("deploy/chart/files/dashboard.json"))?)?;
    for panel in list(&dashboard["panels"]) {
        queries.extend(list(&panel["targets"]).iter().map(|target| {
            let query = text(&target["expr"])
                .replace("$node", ".*")
                .replace("$target", ".*")
                .replace("$__rate_interval", "2m");
            (format!("{} {}", text(&panel["title"]), text(&target["refId"])), query)
        }));
    }
    Ok(queries)
}

fn expect(queries: &[(String, String)], answers: Answers) -> Result<()> {
    for (name, patterns) in answers {
        let (_, query) = queries.iter().find(|(own, _)| own == name).with_context(|| format!("no {name}"))?;
        let mut promtool = Command::new("promtool");
        promtool.args(["query", "instant", "-o", "json", &format!("http://{PROMETHEUS}"), query]);
        let output = within("vpc", || Ok(promtool.output()?))?;
        let series: Vec<Value> = serde_json::from_slice(&output.stdout)
            .with_context(|| format!("{name}: {}", String::from_utf8_lossy(&output.stderr)))?;
        let mut lines: Vec<String> = series.iter().map(line).collect();
        // Which hooks are missing depends on the kernel that runs the test.
        lines.retain(|line| !line.starts_with("hook="));
        // So does whether these take a whole microsecond.
        lines.retain(|line| {
            !["stage=accept", "stage=unread", "stage=resend"].iter().any(|start| line.starts_with(start))
        });
        lines.sort();
        let fits = |(line, pattern): (&String, &&str)| {
            glob::Pattern::new(pattern).is_ok_and(|own| own.matches(line))
        };
        ensure!(
            lines.len() == patterns.len() && lines.iter().zip(*patterns).all(fits),
            "{name} should give {patterns:#?}, and gives {lines:#?}"
        );
    }
    Ok(())
}

fn line(series: &Value) -> String {
    let labels = series["metric"].as_object().into_iter().flatten();
    let labels: String = labels.map(|(name, value)| format!("{name}={value} ")).collect();
    format!("{labels}=> {}", series["value"][1]).replace('"', "")
}
