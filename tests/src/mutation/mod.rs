//! Breaks a healthy node in one place that a seed picks, and judges what `probe trace` says of it.
//!
//! It knows no causes. A finding is right if it quotes what was changed, and if its steps cure the request.

mod addresses;
mod defaults;
mod frames;
mod headers;
mod ipsec;
mod links;
mod lookups;
mod matches;
mod nat;
mod netfilter;
mod reported;
mod routes;
mod sockets;
mod stage;

use std::{collections::BTreeMap, ops::Range, process::Stdio, sync::Mutex, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::Value;

use self::{
    sockets::Flaw,
    stage::{DECOY, Stage},
};
use crate::{
    lab::{Finding, Lab, Wiring, actors::BYSTANDER, rules::Rule, scaled},
    seal::{self, Sealed},
};

pub const PREFIX: &str = "mutant-";
const MAX_PROOF_LINES: usize = 12;
const CULPRIT: &str = "culprit";
/// Of each kind of state that the journal follows. The others may go without an actor, but never have a wrong one.
const ATTRIBUTED: [&str; 12] = [
    "the_node_has_no_route_to_a_pod",
    "a_route_sets_a_hop_limit",
    "a_policy_rule_refuses_the_port",
    "the_uplink_has_lost_its_address",
    "forwarding_is_off",
    "an_ipsec_policy_refuses_what_comes_in",
    "a_pod_pins_a_wrong_mac",
    "both_ports_are_isolated",
    "the_uplink_is_down",
    "a_shapers_bucket_is_smaller_than_any_packet",
    "a_rule_rejects_it",
    "masquerading_is_gone",
];
const NO_CURE: &str = "would still not get through";
/// Advice that sends the reader off the node.
const ELSEWHERE: [&str; 3] = ["security group", "network acl", "source/destination"];

/// A way to break a node. It gives `None` for a stage that it does not suit.
type Mutation = (&'static str, fn(&mut Stage) -> Option<Change>);

macro_rules! mutations {
    ($($name:ident),* $(,)?) => {
        pub const ALL: &[super::Mutation] = &[$((stringify!($name), $name)),*];
    };
}
use mutations;

enum Edit {
    Script(&'static str, String),
    Rule(&'static str, Rule),
    Server(Flaw),
}

struct Change {
    edits: Vec<Edit>,
    /// A finding must hold each of these. `|` separates wordings, of which one will do.
    marks: Vec<String>,
}

impl Change {
    fn new(edit: Edit, marks: &[&str]) -> Option<Self> {
        Some(Self { edits: vec![edit], marks: marks.iter().map(|mark| mark.to_lowercase()).collect() })
    }

    fn script(namespace: &'static str, script: impl Into<String>, marks: &[&str]) -> Option<Self> {
        Self::new(Edit::Script(namespace, script.into()), marks)
    }
}

fn all() -> Vec<Mutation> {
    [
        routes::ALL,
        links::ALL,
        netfilter::ALL,
        sockets::ALL,
        defaults::ALL,
        headers::ALL,
        ipsec::ALL,
        nat::ALL,
        frames::ALL,
        addresses::ALL,
        lookups::ALL,
        matches::ALL,
        reported::ALL,
    ]
    .concat()
}

/// One seed for each mutation.
pub fn first_round() -> Range<u64> {
    0..all().len() as u64
}

/// Whether it runs by default: every second kind does, and each whose actor must be named.
pub fn is_usual(seed: u64) -> bool {
    seed.is_multiple_of(2) || ATTRIBUTED.contains(&draw(seed).0)
}

fn draw(seed: u64) -> (&'static str, Stage, Change) {
    let (all, mut random) = (all(), Rng::with_seed(seed));
    let (name, mutate) = all[(seed % all.len() as u64) as usize];
    loop {
        let mut stage = Stage::draw(random.fork());
        if let Some(change) = mutate(&mut stage) {
            return (name, stage, change);
        }
    }
}

pub fn name(seed: u64) -> String {
    let (mutation, stage, _) = draw(seed);
    format!("{PREFIX}{seed}::{mutation}::{stage}")
}

/// In a sealed lab. Prints the verdict, and fails unless that is `right` or `harmless`.
pub fn run(name: &str, sealed: Sealed) -> Result<()> {
    let seed: u64 = name.trim_start_matches(PREFIX).split(':').next().context("no seed")?.parse()?;
    let (mutation, stage, change) = draw(seed);
    let (mut lab, mut server) = stage.build(sealed)?;
    lab.works(stage.target)?;
    let mut witness = lab.start_probe(&["trace", "-v"])?;
    for edit in &change.edits {
        match edit {
            Edit::Script(namespace, script) => _ = lab.sh_as(CULPRIT, namespace, script)?,
            Edit::Rule(namespace, rule) => lab.rule(namespace, rule)?,
            Edit::Server(flaw) => server = Some(server.context("no server on the node")?.with(*flaw, &lab)?),
        }
    }
    lab.bystander_changes_things()?;
    stage.forget(&lab, stage.is_cold)?;
    // Without function hooks, only `-v` shows a UDP `connect` that fails.
    if stage.is_udp() || seed / first_round().end % 2 == 1 {
        lab.trace_verbosely()
    } else {
        lab.trace().map(drop)
    }?;
    let error = lab.request(&lab.client, stage.target)?;
    if error.is_some() {
        // A datagram that waits for ARP is seen only when it is dropped.
        lab.trace()?.await_finding(scaled(Duration::from_secs(4)));
    }
    let transcript = lab.stop_trace()?;
    if !transcript.causes().is_empty() {
        witness.await_finding(scaled(Duration::from_secs(2)));
    }
    let witnessed = witness.stop(Signal::SIGINT)?.of_type("finding");
    let findings = transcript.of_type("finding");
    findings.iter().for_each(|finding| eprintln!("{finding}"));
    let (verdict, why) = match (&error, findings.is_empty()) {
        (None, true) => ("harmless", String::new()),
        (None, false) => ("wrong", "the request worked".to_owned()),
        (Some(error), true) => {
            ("missed", format!("{error}, counted as {}", transcript.summary()?["targets"][stage.target.id()]))
        }
        (Some(_), false) => match judge(&lab, &stage, &change, &findings)? {
            // The journal does not hear a namespace inside a pod.
            ("right", _) => judge_actor(
                ATTRIBUTED.contains(&mutation) && lab.variant.wiring != Wiring::Nested,
                &change,
                &witnessed,
                &findings,
            ),
            other => other,
        },
    };
    let causes: Vec<&str> = findings.iter().filter_map(|finding| finding["cause"].as_str()).collect();
    println!("{verdict} {} {why}", causes.join(", "));
    ensure!(matches!(verdict, "right" | "harmless"), "{verdict}: {why}");
    Ok(())
}

fn judge(lab: &Lab, stage: &Stage, change: &Change, findings: &[Value]) -> Result<(&'static str, String)> {
    // The trail and the path list the innocent too.
    let claims = |finding: &Value| {
        ["summary", "evidence", "fix", "details", "origin"].map(|field| finding[field].to_string())
    };
    let said = findings.iter().flat_map(claims).collect::<String>().to_lowercase();
    let lacking: Vec<&String> =
        change.marks.iter().filter(|mark| !mark.split('|').any(|wording| said.contains(wording))).collect();
    if said.contains(DECOY) || said.contains(&stage.decoy_address().to_string()) {
        return Ok(("wrong", "it names what the request never met".to_owned()));
    }
    for finding in findings.iter().cloned().map(Finding).filter(Finding::changes_the_node) {
        let script = finding.node_script();
        lab.node(&script)?;
        stage.forget(lab, true)?;
        // A link that comes up takes a moment to pass packets.
        if (0..5).all(|_| lab.works(stage.target).is_err()) {
            return Ok(("wrong", format!("this does not cure it: {script}")));
        }
    }
    let is_long =
        |finding: &Value| finding["evidence"].as_array().is_some_and(|lines| lines.len() > MAX_PROOF_LINES);
    Ok(match &lacking[..] {
        [] if findings.iter().any(is_long) => ("vague", "its proof is too long".to_owned()),
        [] if said.contains(NO_CURE) => ("vague", "it takes one fault for two".to_owned()),
        [] => ("right", String::new()),
        _ if ELSEWHERE.iter().any(|words| said.contains(words)) => {
            ("wrong", "it sends the reader off the node".to_owned())
        }
        _ => ("vague", format!("it lacks {lacking:?}")),
    })
}

/// `witnessed` are the findings of a trace that ran when the change was made, and `later` those of one that did not.
fn judge_actor(
    must_name: bool,
    change: &Change,
    witnessed: &[Value],
    later: &[Value],
) -> (&'static str, String) {
    let changes: Vec<&Value> =
        witnessed.iter().map(|finding| &finding["changed"]).filter(|changed| !changed.is_null()).collect();
    // The lab's own shell writes the rules.
    let is_culprit = |changed: &&Value| {
        let names = [&changed["process"], &changed["parent"]];
        changed["process"].is_null()
            || names.contains(&&Value::from(CULPRIT))
            || (change.edits.iter().any(|edit| matches!(edit, Edit::Rule(..)))
                && !names.contains(&&Value::from(BYSTANDER)))
    };
    match changes.first() {
        _ if later.iter().any(|finding| !finding["changed"].is_null()) => {
            ("wrong", "a latecomer blames somebody".to_owned())
        }
        Some(first) if !changes.iter().all(is_culprit) => {
            ("wrong", format!("it blames a bystander: {first}"))
        }
        Some(first) => ("right", format!("by {}: {}", first["parent"], first["what"])),
        None if must_name => ("vague", "it does not say what changed".to_owned()),
        None => ("right", "by nobody".to_owned()),
    }
}

/// Runs each seed whose name contains `filter` in a lab of its own, and says whether all were right or harmless.
pub fn survey(seeds: Range<u64>, filter: &str, is_verbose: bool, threads: usize) -> Result<bool> {
    let (names, tally) =
        (Mutex::new(seeds.map(name).filter(|name| name.contains(filter))), Mutex::new(BTreeMap::new()));
    let work = || -> Result<()> {
        while let Some(name) = names.lock().ok().and_then(|mut names| names.next()) {
            let output = seal::command(&name)?.stdin(Stdio::null()).output()?;
            let (said, log) =
                (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
            let verdict = said.split_whitespace().next().unwrap_or("broken").to_owned();
            println!(
                "{name:90} {}{}",
                said.trim(),
                if is_verbose || verdict == "broken" { format!("\n{log}") } else { String::new() }
            );
            *tally.lock().ok().context("a thread panicked")?.entry(verdict).or_insert(0) += 1;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().ok().context("a thread panicked")?)
    })?;
    let tally = tally.into_inner()?;
    println!(
        "{}",
        tally.iter().map(|(verdict, count)| format!("{count} {verdict}")).collect::<Vec<_>>().join(", ")
    );
    ensure!(!tally.is_empty(), "no seed's name contains {filter}");
    Ok(tally.keys().all(|verdict| matches!(verdict.as_str(), "right" | "harmless")))
}
