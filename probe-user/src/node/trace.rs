//! `probe trace`.

use std::time::Duration;

use anyhow::Result;
use probe_linux::node::{pods, topology::Topology};
use probe_model::{
    exchange::{Effect, Mode},
    expectation::pod_matches,
    finding::Outcome,
    text::{counted, printable},
};
use tokio::{
    task::spawn_blocking,
    time::{interval, sleep},
};

use super::session::{self, Recipient, Session, until_interrupted};
use crate::{
    cluster::Access,
    plan::Plan,
    report::{Tally, ending::Found},
};

pub async fn run(
    plan: Plan,
    duration: Option<Duration>,
    access: Access,
    recipient: Recipient,
) -> Result<Found> {
    let inventory = session::survey(&plan, Mode::Trace, &access)?;
    let mut session = Session::start(&plan, &inventory, Mode::Trace, recipient, access).await?;
    let (node, host, pod) = (inventory.node, inventory.host.clone(), plan.pod);
    let mut scenes = inventory.follow(session.driver.rewired.clone())?;
    // Looking at every pod takes a moment, which the first connections need not wait for.
    let mut survey = spawn_blocking(move || {
        let mut topology = Topology::new(node, host.clone());
        let matches = |glob: &String| {
            let names = topology
                .places()
                .into_iter()
                .filter_map(|place| place.pod)
                .chain(pods::on_host_network(&host));
            names.into_iter().any(|name| pod_matches(glob, Some(&name)))
        };
        if let Some(glob) = pod.as_ref().filter(|glob| !{ matches }(glob)) {
            tracing::warn!(
                "no pod on this node matches --pod {} yet; `probe check` lists them",
                printable(glob)
            );
        }
        topology.blind_spot()
    });
    let mut is_surveyed = false;
    session.wait_for_go().await;
    let mut end = Box::pin(sleep(duration.unwrap_or(Duration::MAX)));
    let mut redraw = interval(Duration::from_millis(500));
    while session.is_heard() {
        tokio::select! {
                    effects = session.driver.next() => session.take(&effects),
                    () = session.report.show_revised() => {}
        _ = redraw.tick() => session.report.status(&status(&session.report.tally, session.started.elapsed())),
                    unseen = &mut survey, if !is_surveyed => {
                        is_surveyed = true;
                        unseen?.into_iter().for_each(|why| session.report.take(&Effect::Blind(why)));
                    }
                    Some(inventory) = scenes.recv() => session.adopt(inventory),
                    () = until_interrupted(&mut session.signals, session.link.as_ref()) => break,
                    () = &mut end => break,
                }
    }
    session.wait_for_the_others().await;
    if let Some(why) = if is_surveyed { None } else { survey.await? } {
        session.report.take(&Effect::Blind(why));
    }
    session.end().await
}

fn status(tally: &Tally, watched: Duration) -> String {
    let targets = tally.outcomes.iter().map(|(target, counts)| {
        format!(
            ", {} {}/{} ok",
            target.id(),
            counts.get(&Outcome::Ok).unwrap_or(&0),
            counts.values().sum::<u64>()
        )
    });
    format!(
        "watching for {} s{}; {}. Ctrl-C ends.",
        watched.as_secs(),
        targets.collect::<String>(),
        counted(tally.findings, "finding")
    )
}
