//! `kubectl probe findings`.

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use probe_model::{expectation::pod_matches, text::counted};
use serde_json::Value;
use tokio::time::{Duration, timeout};

use super::{Found, cluster::ClusterFlags, print, remote::NodeFlags};
use crate::{
    cluster::{Api, Pod},
    report::{Format, json, layout::paragraph, recent},
};

const AT_ONCE: usize = 16;
const DEADLINE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    nodes: NodeFlags,
    /// Only this pod's; globs are allowed
    #[arg(long, env = "PROBE_POD", value_name = "NAMESPACE/NAME")]
    pod: Option<String>,
    /// Results go to stdout, and logs to stderr
    #[arg(short, long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    kubernetes: ClusterFlags,
}

async fn findings_of(api: &Api, daemon: &Pod) -> Result<Vec<Value>> {
    let page =
        timeout(DEADLINE, api.page(daemon, "/findings")).await.context("it did not answer in time")??;
    Ok(page.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

pub async fn run(Arguments { nodes, pod, output, kubernetes }: Arguments) -> Result<Found> {
    let api = Api::connect(&kubernetes.access_as_kubectl()).await?;
    let pod = pod.map(|pod| api.whole_pod_name(&pod, kubernetes.namespace.as_deref()));
    let namespace = kubernetes.probe_namespace(pod.is_some());
    let mut daemons = api.daemons(namespace.as_deref()).await.context("cannot list probe's pods")?;
    if daemons.is_empty()
        && let Some(choice) = api.daemons_elsewhere().await
    {
        anyhow::bail!("{choice}");
    }
    let mut wanted = nodes.node;
    if let Some(labels) = &nodes.selector {
        wanted.extend(
            api.nodes(Some(labels))
                .await?
                .into_iter()
                .filter(|(_, unfit)| unfit.is_none())
                .map(|(name, _)| name),
        );
    }
    daemons.retain(|daemon| {
        (wanted.is_empty() && nodes.selector.is_none()) || wanted.contains(&daemon.spec.node_name)
    });
    ensure!(
        !daemons.is_empty(),
        "no daemon of probe runs there. Install the chart, or ask now with `kubectl probe check --all-nodes`"
    );
    let has_none = |node: &&String| !daemons.iter().any(|daemon| daemon.spec.node_name == **node);
    let mut problems: Vec<String> =
        wanted.iter().filter(has_none).map(|node| format!("{node}: no daemon runs there")).collect();
    let pages: Vec<_> =
        stream::iter(&daemons).map(|daemon| findings_of(&api, daemon)).buffered(AT_ONCE).collect().await;
    let (mut findings, mut answered) = (Vec::new(), 0_usize);
    for (daemon, page) in daemons.iter().zip(pages) {
        match page {
            Ok(page) => (answered, ()) = (answered + 1, findings.extend(page)),
            Err(error) => problems.push(format!("{}: {error:#}", daemon.spec.node_name)),
        }
    }
    findings.retain(|finding| {
        pod.as_deref().is_none_or(|glob| pod_matches(glob, finding["client"]["pod"].as_str()))
    });
    findings.sort_by_key(|finding| std::cmp::Reverse(finding["seconds_ago"].as_u64()));
    let found = findings.iter().any(|finding| finding["expected"] != true);
    let verdict =
        format!("{} from {}.", counted(findings.len(), "recent finding"), counted(answered, "daemon"));
    print(&match output {
        Format::Json => findings
            .into_iter()
            .map(json::relayed)
            .chain(problems.iter().map(|problem| json::note(problem)))
            .collect(),
        Format::Text => {
            recent::render(&findings)
                + &String::from_iter(problems.iter().map(|problem| paragraph("note  ", problem)))
                + &paragraph("", &verdict)
        }
    })?;
    ensure!(found || problems.is_empty(), "not every daemon could be asked");
    Ok(found)
}
