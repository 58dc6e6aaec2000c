//! `probe check`.

use anyhow::{Result, ensure};

use super::{
    Found,
    cluster::{self, ClusterFlags},
    session::{Flags, RecordFlag, Scene, Session, summarise},
    targets::{MAX_TARGETS, is_cluster_ip},
};
use crate::{
    check::{Plan, Round},
    cluster::not_checked,
    engine::Mode,
    model::{
        finding::Outcome,
        target::{Target, TargetKind},
    },
    report::table::CheckResult,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    record: RecordFlag,
    /// Instead, examine every Node and NodeClaim. This needs only a kubeconfig, and no root or node
    #[arg(long, env = "PROBE_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    #[command(flatten)]
    kubernetes: ClusterFlags,
}

pub async fn run(Arguments { flags, record, cluster, kubernetes }: Arguments) -> Result<Found> {
    if cluster {
        ensure!(
            record.record.is_none(),
            "--cluster traces nothing, so there is nothing for --record to keep"
        );
        return cluster::check(&flags, kubernetes).await;
    }
    let mut scene = Scene::survey(&flags)?;
    let plan = Plan::survey(
        scene.node,
        &scene.host,
        flags.pod.as_deref(),
        !flags.targets.is_given(TargetKind::Dns),
    )?;
    for address in plan.resolvers() {
        if scene.targets.len() < MAX_TARGETS && !scene.targets.iter().any(|target| target.address == address)
        {
            let (kind, source) = (TargetKind::Dns, Plan::RESOLVER_SOURCE.to_owned());
            scene.targets.push(Target {
                kind,
                address,
                source,
                default: false,
                cluster_ip: is_cluster_ip(kind, address.ip(), false, &scene.targets),
            });
        }
    }
    ensure!(
        scene.targets.is_empty() || scene.targets.iter().any(|target| plan.asks(target)),
        "nothing can be asked: no client here has an IP address of a target's family. In a container, use the \
         host's network"
    );
    let Session { mut driver, mut report, mut signals, started, traced, .. } =
        Session::start(&flags, &scene, Mode::Check, record.record.as_deref()).await?;
    let examining = kubernetes.for_this_node(&flags).once();
    let mut round = Round::start(&plan, &scene.targets, flags.timeout, traced);
    while !round.is_over() {
        report.status(&round.progress());
        tokio::select! {
            effects = driver.next() => effects.iter().for_each(|effect| {
                round.observe(effect);
                report.take(effect);
            }),
            news = round.advance() => news.into_iter().for_each(|input| driver.feed(input)),
            () = signals.next() => break,
        }
    }
    for effect in driver.finish().await {
        round.observe(&effect);
        report.take(&effect);
    }
    let results = round.results();
    let is_fine = report.tally.listed.is_empty()
        && results.iter().any(|result| result.outcome == Outcome::Ok)
        && results.iter().all(|result| matches!(result.outcome, Outcome::Ok | Outcome::NotOffered));
    let mut notes = round.notes();
    notes.extend(plan.notes(&scene.targets, traced));
    match signals.unless_received(examining).await {
        Some(Ok(examination)) => {
            cluster::take_findings(&mut report, &examination);
            notes.extend(examination.notes);
        }
        Some(Err(error)) => notes.push(not_checked(&error)),
        None => {}
    }
    notes.extend(is_fine.then(|| "The network is fine: every request was answered.".to_owned()));
    report.results(&results);
    notes.iter().for_each(|note| report.note(note));
    Ok(summarise(report, started.elapsed(), signals).await || results.iter().any(CheckResult::is_failure))
}
