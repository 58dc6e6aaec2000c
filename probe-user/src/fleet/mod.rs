//! From recordings to a report: of one node as it gave it, or of several, joined and side by side.

mod node;

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use probe_core::join::{self, Joined};
use probe_model::{
    exchange::{Effect, Input, Mode},
    finding::{CheckResult, Finding},
    recording::Conclusion,
    text::counted,
};

pub use self::node::{Node, State};
use crate::{
    aws::Aws,
    cluster::Policies,
    recording::{Detail, ReplayItem, Source},
    report::{
        Format, Listed, Report,
        ending::{Found, require_pods, summarise},
        fleet, json, pcap,
    },
    signals::Signals,
};

const MAX_RECORDINGS: usize = 5000;

pub struct Member {
    /// How the user named its node.
    pub label: Option<String>,
    /// The recording, or why there is none.
    pub recording: Result<Source, String>,
}

#[derive(Default)]
pub struct Options {
    pub format: Format,
    pub verbose: bool,
    pub pcap: Option<PathBuf>,
    /// They were made for this report, so one that could not see everything makes it fail.
    pub are_live: bool,
    pub min_pods: usize,
    /// Notes about the run as a whole.
    pub notes: Vec<String>,
    pub policies: Option<Policies>,
    pub asks_aws: bool,
}

impl Options {
    fn aws(&self) -> Option<Aws> {
        self.asks_aws.then(|| Aws::new(!self.are_live))
    }
}

pub async fn show(members: Vec<Member>, options: &Options) -> Result<Found> {
    ensure!(
        members.len() <= MAX_RECORDINGS,
        "there are {} recordings, and the limit is {MAX_RECORDINGS}",
        members.len()
    );
    match &members[..] {
        [only] if !only.recording.as_ref().map_or(Ok(false), Source::has_several)? => {
            show_one(only, options).await
        }
        several => show_several(several, options).await,
    }
}

fn seen_everything(found: Found, is_blind: bool) -> Result<Found> {
    ensure!(found || !is_blind, "not everything could be seen, so this does not show that all is well");
    Ok(found)
}

async fn show_one(Member { label, recording }: &Member, options: &Options) -> Result<Found> {
    let source =
        recording.as_ref().map_err(|why| anyhow!("{}: {why}", label.as_deref().unwrap_or_default()))?;
    let recording = source.open()?;
    let mut report = Report::new(options.format, Mode::Check, options.verbose)?;
    report.never_skip();
    options.aws().into_iter().for_each(|aws| report.ask(aws));
    report.tally.take_settings(&recording.header.settings, &recording.header.ready.targets);
    report.ready(&recording.header.ready);
    let (mut side, mut conclusion) = (join::Side::new(&recording.header, ""), Conclusion::default());
    let replayed = recording.replay(
        Detail {
            paths: options.verbose,
            passages: options.pcap.is_some(),
            policies: options.policies.as_ref(),
        },
        |heard| match heard {
            ReplayItem::Input(Input::Concluded(last)) => conclusion = (**last).clone(),
            ReplayItem::Input(input) => side.hear(input),
            ReplayItem::Effect(effect) => {
                report.take(effect);
                _ = options.pcap.as_ref().map(|_| side.take(effect));
            }
        },
    );
    let sides = [side];
    options.pcap.as_ref().map(|path| pcap::write(path, &sides, &join::join(&sides))).transpose()?;
    conclusion.notes.extend(conclusion.cluster_causes.iter().map(|cause| {
        format!("The cluster's records show {cause} for this Node; `probe check --cluster` explains it.")
    }));
    conclusion.notes.extend(options.notes.iter().cloned());
    let mut signals = Signals::new()?;
    report.await_revisions(&mut signals, &mut conclusion.results).await;
    // What was found before any damage is still shown.
    report.show(&conclusion);
    let is_blind = options.are_live
        && (conclusion.broke_off
            || (conclusion.verdict.is_some()
                && (!report.tally.blind_spots.is_empty() || report.tally.lost > 0)));
    let has_failed =
        conclusion.results.iter().any(CheckResult::is_failure) || !conclusion.cluster_causes.is_empty();
    let found =
        summarise(report, replayed.as_ref().map(|replayed| replayed.watched).unwrap_or_default(), signals)
            .await?;
    replayed?;
    require_pods(conclusion.pods_asked(), options.min_pods)?;
    seen_everything(found || has_failed, is_blind)
}

/// The recordings are read on every core, and each is reduced to what the join needs.
fn read_all(members: &[Member], options: &Options) -> Result<(Vec<Node>, Vec<join::Side>)> {
    let share = members.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| {
        let read = |some: &[Member]| Vec::from_iter(some.iter().map(|member| Node::read(member, options)));
        let threads: Vec<_> = members.chunks(share).map(|some| scope.spawn(move || read(some))).collect();
        let read = threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        Ok(read.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

async fn show_several(members: &[Member], options: &Options) -> Result<Found> {
    let (each, sides) = read_all(members, options)?;
    let (mut nodes, node_of) = Node::merge(each, &sides);
    let mut joined = join::join(&sides);
    options.pcap.as_ref().map(|path| pcap::write(path, &sides, &joined)).transpose()?;
    for Listed { finding, .. } in nodes.iter_mut().flat_map(|node| &mut node.side.tally.listed) {
        if let Some(whole) = join::with_far_server(&finding.diagnosis, &sides) {
            finding.diagnosis = whole;
        }
    }
    drop(sides);
    let (mut signals, mut notes) = (Signals::new()?, options.notes.clone());
    if let Some(mut aws) = options.aws() {
        let findings = joined.iter_mut().filter_map(|joined| joined.failure.finding.as_mut()).collect();
        tokio::select! {
            () = aws.revise_all(findings) => {}
            () = signals.next() => aws.note_interruption(),
        }
        notes.extend(aws.take_notes());
    }
    for Joined { side, failure, .. } in joined {
        let tally = &mut nodes[node_of[side]].side.tally;
        let finding = failure.finding.map(|finding| {
            let repeat = tally.listed.iter().any(|known| Finding::is_repeated_by(&known.finding, &finding));
            Effect::finding(finding, repeat)
        });
        for mut effect in finding.into_iter().chain([Effect::Connection(Box::new(failure.connection))]) {
            if options.asks_aws {
                tally.fit(&mut effect);
            }
            tally.count(&effect);
        }
    }
    nodes.iter_mut().for_each(|node| node.side.tally.revise_results(&mut node.conclusion.results));
    let mut report = Report::new(options.format, Mode::Check, false)?;
    report.never_skip();
    let found = match &nodes[..] {
        [only] if only.ready.is_some() => only.show_alone(&mut report),
        several => show_table(several, &mut report, options.verbose),
    };
    notes.iter().for_each(|note| report.note(note));
    let watched = nodes.iter().map(|node| node.watched).max().unwrap_or(Duration::ZERO);
    let found = summarise(report, watched, signals).await? || found;
    require_pods(nodes.iter().map(|node| node.conclusion.pods_asked()).sum(), options.min_pods)?;
    seen_everything(
        found,
        options.are_live && nodes.iter().any(|node| matches!(node.state(), State::Unseen(_))),
    )
}

fn show_table(nodes: &[Node], report: &mut Report, verbose: bool) -> Found {
    nodes
        .iter()
        .filter_map(|node| node.ready.as_ref())
        .for_each(|ready| report.print(|| json::ready(ready), |_| String::new()));
    let groups = fleet::group(nodes);
    report.print(|| fleet::json(&groups), |style| fleet::text(&groups, style, verbose));
    report.skip_list();
    // The table gives a reason only for a node that has no fault.
    for node in nodes.iter().filter(|node| matches!(node.state(), State::Fails(_))) {
        node.side.tally.blind_spots.iter().for_each(|why| report.note(&format!("{}: {why}", node.name)));
    }
    nodes.iter().for_each(|node| report.tally.absorb(&node.side.tally));
    let count = |wanted: fn(&State) -> bool| nodes.iter().filter(|node| wanted(&node.state())).count();
    let (failing, unseen) =
        (count(|state| matches!(state, State::Fails(_))), count(|state| matches!(state, State::Unseen(_))));
    let rest = if unseen > 0 { format!(", and {unseen} could not be seen in full") } else { String::new() };
    report.conclude(format!(
        "Of {}, {failing} {}{rest}.",
        counted(nodes.len(), "node"),
        if failing == 1 { "has a fault" } else { "have a fault" }
    ));
    failing > 0
}
