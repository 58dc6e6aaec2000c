//! `probe check`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use probe_model::{
    exchange::{Effect, Mode},
    finding::{CheckResult, Outcome},
    target::{BuiltIn, Source, Target},
    text::counted,
};

use super::{
    Found,
    cluster::{self, ClusterFlags},
    session::{Flags, RecordFlag, Scene, Session, summarise},
    targets::{MAX_TARGETS, is_cluster_ip},
};
use crate::{
    check::{Plan, Round},
    cluster::not_checked,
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
    let plan =
        Plan::survey(scene.node, &scene.host, flags.pod.as_deref(), !flags.targets.is_given(BuiltIn::DNS))?;
    for address in plan.resolvers() {
        if scene.targets.len() < MAX_TARGETS && !scene.targets.iter().any(|target| target.address == address)
        {
            let resolver = BuiltIn::DNS.at(address, Source::PodsResolver);
            scene.targets.push(Target { cluster_ip: is_cluster_ip(&resolver, &scene.targets), ..resolver });
        }
    }
    ensure!(
        scene.targets.is_empty() || scene.targets.iter().any(|target| plan.asks(target)),
        "nothing can be asked: no client here has an IP address of a target's family. In a container, use the \
         host's network"
    );
    let request = kubernetes.for_this_node(&flags);
    let Session { mut driver, mut report, mut signals, started, traced, .. } =
        Session::start(&flags, &scene, Mode::Check, record.record.as_deref(), Some(request.access.clone()))
            .await?;
    let examining = request.once();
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
    for why in plan.blind_spot.iter().cloned().chain(round.unasked()) {
        report.take(&Effect::Blind(why));
    }
    let is_blind = !report.tally.blind_spots.is_empty() || report.tally.lost > 0;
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
    report.results(&results);
    notes.iter().for_each(|note| report.note(note));
    report.conclude(verdict(&results, is_blind));
    let found =
        summarise(report, started.elapsed(), signals).await? || results.iter().any(CheckResult::is_failure);
    ensure!(found || !is_blind, "not everything could be seen, so this does not show that the node is well");
    Ok(found)
}

/// What was asked, and no more than that.
fn verdict(results: &[CheckResult], is_blind: bool) -> String {
    let asked: Vec<_> = results.iter().filter(|result| result.outcome != Outcome::NotOffered).collect();
    let answered = asked.iter().filter(|result| result.outcome == Outcome::Ok).count();
    let caveat = if is_blind { " Not everything could be seen." } else { "" };
    if answered < asked.len() || asked.is_empty() {
        return format!("{answered} of {} got an answer.{caveat}", counted(asked.len(), "request"));
    }
    let targets: BTreeSet<_> = asked.iter().map(|result| &result.target).collect();
    let (host, pods): (Vec<_>, Vec<_>) =
        asked.iter().map(|result| &result.client).partition(|client| client.host_network);
    let pods: BTreeSet<_> = pods.iter().map(|client| client.namespace).collect();
    let host = if host.is_empty() { "" } else { " and the host" };
    format!("{} answered {}{host}.{caveat}", counted(targets.len(), "target"), counted(pods.len(), "pod"))
}
