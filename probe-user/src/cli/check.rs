//! `probe check`.

use anyhow::Result;

use super::{
    Found,
    session::{Flags, RecordFlag, Scene, Session, summarise},
    targets::{MAX_TARGETS, is_cluster_ip},
};
use crate::{
    check::{Plan, Round},
    engine::Mode,
    model::target::{Target, TargetKind},
    report::table::CheckResult,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    record: RecordFlag,
}

pub async fn run(Arguments { flags, record }: Arguments) -> Result<Found> {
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
    let Session { mut driver, mut report, mut signals, started, traced, .. } =
        Session::start(&flags, &scene, Mode::Check, record.record.as_deref()).await?;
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
    report.results(&results);
    round.notes().into_iter().chain(plan.notes(&scene.targets, traced)).for_each(|note| report.note(&note));
    Ok(summarise(report, started.elapsed(), signals).await || results.iter().any(CheckResult::is_failure))
}
