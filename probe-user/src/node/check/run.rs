//! `probe check`.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures_util::FutureExt;
use probe_model::{
    exchange::Mode,
    finding::{CheckResult, Outcome},
    recording::Conclusion,
    target::{BuiltIn, Source, Target},
    text::counted,
};

use super::{Clients, Lookups, Round};
use crate::{
    cluster::{Access, not_checked},
    node::{
        machine,
        session::{self, Recipient, Session, until_interrupted},
        survey::{MAX_ADDRESSES, is_cluster_ip},
    },
    plan::{Plan, spec::Where},
    report::ending::{Found, require_pods},
};

pub async fn run(plan: Plan, resolve: &[String], access: Access, recipient: Recipient) -> Result<Found> {
    let min_pods = if let Recipient::User(results) = &recipient { results.min_pods } else { 0 };
    let request = machine::request(access, &plan);
    let mut inventory = session::survey(&plan, Mode::Check, &request.access)?;
    let clients = Clients::survey(
        inventory.node,
        &inventory.host,
        plan.pod.as_deref(),
        plan.targets.given(BuiltIn::DNS).is_none(),
    )?;
    for address in clients.resolvers() {
        if inventory.targets.len() < MAX_ADDRESSES
            && !inventory.targets.iter().any(|target| target.address == address)
        {
            let resolver = BuiltIn::DNS.at(address, Source::PodsResolver);
            inventory
                .targets
                .push(Target { cluster_ip: is_cluster_ip(&resolver, &inventory.targets), ..resolver });
        }
    }
    let (mut lookups, queries) = Lookups::plan(&clients, &inventory.targets, &plan.targets.others, resolve);
    let has_names = plan.targets.others.iter().any(|spec| matches!(spec.place, Where::Host { .. }));
    ensure!(
        inventory.targets.is_empty()
            || has_names
            || inventory.targets.iter().any(|target| clients.asks(target)),
        "nothing can be asked: a range is only watched, and no client here has an IP address of another target's \
         family. In a container, use the host's network"
    );
    let mut session =
        Session::start(&plan, &inventory, Mode::Check, recipient, request.access.clone()).await?;
    let examining = request.once();

    session.wait_for_go().await;
    let mut tasks = clients.tasks(&inventory.targets);
    let mut first = Round::start(queries, plan.timeout(), session.traced, inventory.info.cloud);
    go_round(&mut session, &mut first).await;
    let (named, unknown) = lookups.conclude(&first, &mut inventory.targets, &plan.expect);
    unknown.into_iter().for_each(|input| session.driver.feed(input));
    if !named.is_empty() {
        session.driver.watch_now(&inventory.targets).await;
        tasks.extend(named);
    }
    let mut round = Round::start(tasks, plan.timeout(), session.traced, inventory.info.cloud);
    go_round(&mut session, &mut round).await;

    let examination = session.signals.unless_received(examining).await;
    session.wait_for_the_others().await;

    let Session { driver, report, signals, traced, link, .. } = &mut session;
    for effect in driver.finish().await {
        round.observe(&effect);
        report.take(&effect);
    }
    let mut results = round.results();
    results.append(&mut lookups.results);
    results.sort_by_key(|result| {
        clients.askers.iter().position(|asker| asker.place.namespace == result.client.namespace)
    });
    let blind_spots: Vec<String> =
        clients.blind_spot.iter().cloned().chain(first.unasked()).chain(round.unasked()).collect();
    let is_blind = !blind_spots.is_empty() || !report.tally.blind_spots.is_empty() || report.tally.lost > 0;
    let mut notes =
        [first.notes(), lookups.notes, round.notes(), clients.notes(&inventory.targets, *traced)].concat();
    let mut cluster_causes = Vec::new();
    match examination {
        Some(Ok(examination)) => {
            report.take_findings(&examination.findings);
            let unexpected = examination.findings.iter().filter(|finding| !finding.expected);
            cluster_causes.extend(unexpected.map(|finding| finding.diagnosis.cause().id().to_owned()));
            notes.extend(examination.notes);
        }
        // A workstation has credentials of its own for that.
        Some(Err(error)) if link.is_none() => notes.push(not_checked(&error)),
        _ => {}
    }
    let conclusion = Conclusion {
        verdict: Some(verdict(&results, is_blind)),
        results,
        notes,
        blind_spots,
        cluster_causes,
        broke_off: false,
    };
    // The recording keeps what the node alone gave.
    let mut shown = conclusion.clone();
    report.await_revisions(signals, &mut shown.results).await;
    report.show(&shown);
    // A workstation judges for itself whether enough was seen.
    let is_blind = is_blind && link.is_none();
    let found = session.conclude(&conclusion).await? || shown.results.iter().any(CheckResult::is_failure);
    require_pods(conclusion.pods_asked(), min_pods)?;
    ensure!(found || !is_blind, "not everything could be seen, so this does not show that the node is well");
    Ok(found)
}

/// No request goes out before the events of the earlier ones have been read, so that none is lost. At the end
/// no verdict is still to come, which the next round would take for its own.
async fn go_round(Session { driver, report, signals, link, .. }: &mut Session, round: &mut Round) {
    const REDRAW: Duration = Duration::from_millis(100);
    let (mut drawn, mut ended) = (Instant::now() - REDRAW, None);
    while !(round.is_over()
        && (!round.has_look_ups() || ended.get_or_insert_with(Instant::now).elapsed() > REDRAW))
    {
        if until_interrupted(signals, link.as_ref()).now_or_never().is_some() {
            break;
        }
        if drawn.elapsed() >= REDRAW {
            drawn = Instant::now();
            report.status(&round.progress());
        }
        round.launch(|| driver.has_caught_up());
        tokio::select! {
            effects = driver.next() => effects.iter().for_each(|effect| {
                round.observe(effect);
                report.take(effect);
            }),
            news = round.wait() => news.into_iter().for_each(|input| driver.feed(input)),
            () = signals.next() => {}
        }
    }
}

/// Says what was asked, and claims no more than that.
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
