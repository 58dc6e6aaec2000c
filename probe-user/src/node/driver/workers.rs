//! The threads for what blocks: entering namespaces, reading rulesets, attaching and detaching hooks.
//!
//! Their queues are bounded by the engine, which has at most one look-up under way for each case.

use std::{
    io,
    sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel},
    thread,
    time::{Duration, Instant},
};

use probe_linux::{
    heap,
    kernel::{Depth, Hooks},
    node::{
        Node,
        exits::{self, Exits},
        inbound::{Published, routed_to_pods},
        journal::Journal,
        root::HostRoot,
    },
};
use probe_model::{
    event::{CLUSTER_THREAD, Namespace},
    exchange::Input,
    lookup::Lookup,
    target::Target,
};
use tokio::sync::mpsc::UnboundedSender;

use crate::cluster::{Access, Endpoints, Policies};

/// The daemon forgets a blind spot after a minute.
const REMINDER: Duration = Duration::from_secs(30);

pub enum HookCommand {
    Trace(Depth),
    RefreshExits,
    Watch(Vec<Target>),
    WatchInbound(Published),
}

pub struct Workers {
    urgent: Sender<Lookup>,
    patient: Sender<Lookup>,
    hooks: Sender<HookCommand>,
    /// This worker exists only where there are credentials.
    cluster: Option<Sender<Lookup>>,
}

fn spawn<T: Send + 'static>(
    name: &str,
    serve: impl FnOnce(Receiver<T>) + Send + 'static,
) -> io::Result<Sender<T>> {
    let (sender, receiver) = channel();
    thread::Builder::new().name(name.to_owned()).spawn(move || serve(receiver))?;
    Ok(sender)
}

// A send fails only when the other side has ended, and then nobody needs the message.
impl Workers {
    pub fn start(
        node: Namespace,
        host: &HostRoot,
        hooks: Option<Hooks>,
        journal: Option<Journal>,
        access: Access,
        outbox: UnboundedSender<Input>,
    ) -> io::Result<Self> {
        let looker = |name| {
            let (host, journal, outbox) = (host.clone(), journal.clone(), outbox.clone());
            spawn(name, move |lookups| serve_lookups(Node::new(node, host, journal), &lookups, &outbox))
        };
        let (urgent, patient) = (looker("probe-places")?, looker("probe-lookups")?);
        let ask_cluster = |access: Access| {
            let (policies, endpoints, outbox) =
                (Policies::new(access.clone()), Endpoints::new(access)?, outbox.clone());
            spawn(CLUSTER_THREAD, move |lookups| {
                for lookup in lookups {
                    let answer = match &lookup {
                        Lookup::EndpointsOf(question) => endpoints.of(question),
                        Lookup::PoliciesFor(question) => policies.judge(question),
                        _ => continue,
                    };
                    _ = outbox.send(Input::Answer(Box::new(lookup), answer));
                }
            })
        };
        Ok(Self {
            cluster: Some(access).filter(Access::has_credentials).map(ask_cluster).transpose()?,
            urgent,
            patient,
            hooks: spawn("probe-hooks", move |commands| serve_hooks(hooks, commands, &outbox))?,
        })
    }

    pub fn look_up(&self, lookup: Lookup) {
        let worker = match (&lookup, &self.cluster) {
            (Lookup::EndpointsOf(_) | Lookup::PoliciesFor(_), Some(cluster)) => cluster,
            _ if lookup.is_urgent() => &self.urgent,
            _ => &self.patient,
        };
        _ = worker.send(lookup);
    }

    pub fn command(&self, command: HookCommand) {
        _ = self.hooks.send(command);
    }
}

fn serve_lookups(mut node: Node, lookups: &Receiver<Lookup>, outbox: &UnboundedSender<Input>) {
    while let Ok(first) = lookups.recv() {
        let batch: Vec<Lookup> = [first].into_iter().chain(lookups.try_iter()).collect();
        let reads_rules = batch.iter().any(|lookup| {
            matches!(
                lookup,
                Lookup::RulesFor(_)
                    | Lookup::RuleChangeFor(_)
                    | Lookup::ClusterIpsOf(_)
                    | Lookup::DataplaneNow(_)
            )
        });
        node.answer_all(batch, |lookup, answer| _ = outbox.send(Input::Answer(Box::new(lookup), answer)));
        if reads_rules {
            heap::release();
        }
    }
}

fn serve_hooks(mut hooks: Option<Hooks>, commands: Receiver<HookCommand>, outbox: &UnboundedSender<Input>) {
    let mut known = Exits::default();
    let complain = |result: Option<anyhow::Result<()>>| {
        if let Some(Err(error)) = result {
            tracing::warn!("{error:#}");
        }
    };
    let mut published = None;
    let mut last_told: Option<Instant> = None;
    loop {
        let unwatched = hooks.iter().flat_map(Hooks::unwatched).collect::<Vec<_>>();
        if !unwatched.is_empty() && last_told.is_none_or(|at| at.elapsed() > REMINDER) {
            last_told = Some(Instant::now());
            unwatched
                .into_iter()
                .for_each(|(exit, reason)| _ = outbox.send(Input::Unwatched { exit, reason }));
        }
        let command = match commands.recv_timeout(Duration::from_secs(1)) {
            Ok(command) => command,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                hooks.iter_mut().for_each(Hooks::keep_watching);
                continue;
            }
        };
        if let HookCommand::WatchInbound(latest) = &command {
            published = Some(latest.clone());
        }
        if let (HookCommand::WatchInbound(_) | HookCommand::RefreshExits, Some(Published { pods, ports })) =
            (&command, &published)
        {
            let watch = |hooks: &mut Hooks| hooks.watch_inbound(pods | &routed_to_pods()?, ports);
            complain(hooks.as_mut().map(watch));
        }
        match command {
            HookCommand::WatchInbound(_) => {}
            HookCommand::Trace(depth) => {
                // The engine must never believe that it sees more than it does.
                if depth == Depth::Nothing {
                    _ = outbox.send(Input::Tracing(false));
                }
                if hooks.as_mut().is_some_and(|hooks| hooks.trace_packets(depth)) {
                    _ = outbox.send(Input::Tracing(true));
                }
            }
            HookCommand::RefreshExits => match exits::read() {
                Ok(exits) if exits == known => {}
                Ok(exits) => {
                    complain(hooks.as_mut().map(|hooks| hooks.watch_exits(&exits)));
                    if exits.dataplane != known.dataplane {
                        _ = outbox.send(Input::Dataplane(exits.dataplane));
                    }
                    _ = outbox.send(Input::Exits(exits.devices.clone()));
                    known = exits;
                }
                Err(error) => tracing::warn!("cannot read the node's uplinks: {error}"),
            },
            HookCommand::Watch(targets) => {
                complain(hooks.as_mut().map(|hooks| hooks.watch_targets(&targets)));
                _ = outbox.send(Input::Targets(targets));
            }
        }
    }
}
