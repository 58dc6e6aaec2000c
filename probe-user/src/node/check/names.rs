//! Host names, looked up as each client would.

use std::{net::IpAddr, sync::Arc};

use probe_linux::kernel;
use probe_model::{
    event::Tuple,
    exchange::Input,
    expectation::Expectation,
    finding::{CheckResult, Outcome},
    target::{BuiltIn, Source, Target},
    text::listed,
    words::Cause,
};

use super::{
    clients::{Asker, Clients},
    round::Round,
    task::{Request, Task},
};
use crate::{
    node::survey::MAX_ADDRESSES,
    plan::spec::{Spec, Where},
};

const MAX_ASKED_EACH: usize = 8;

/// One client's look-up of one name.
struct Lookup {
    asker: Arc<Asker>,
    name: String,
    /// `None` for a name of `--resolve`.
    spec: Option<(Spec, u16)>,
    /// What its hosts file gives, or else its place in the round.
    source: Result<Vec<IpAddr>, usize>,
}

#[derive(Default)]
pub struct Lookups {
    all: Vec<Lookup>,
    /// The results of the look-ups that failed.
    pub results: Vec<CheckResult>,
    pub notes: Vec<String>,
}

impl Lookups {
    /// Also gives the tasks of a first round.
    pub fn plan(
        clients: &Clients,
        targets: &[Target],
        specs: &[Spec],
        resolve: &[String],
    ) -> (Self, Vec<Task>) {
        let hosts = specs.iter().filter_map(|spec| match &spec.place {
            Where::Host { name, port } => Some((name, Some((spec.clone(), *port)))),
            _ => None,
        });
        let names: Vec<_> = hosts.chain(resolve.iter().map(|name| (name, None))).collect();
        let (mut lookups, mut tasks) = (Self::default(), Vec::new());
        for asker in clients.askers.iter().filter(|_| !names.is_empty()) {
            let setup = Arc::new(clients.setup_of(asker));
            let clusters =
                targets.iter().find(|target| target.name == BuiltIn::DNS.name && asker.asks(target)).cloned();
            let own =
                setup.resolv_conf.nameserver().map(|address| BuiltIn::DNS.at(address, Source::PodsResolver));
            let own = own.filter(|own| asker.address_for(own.address).is_some());
            for (name, spec) in &names {
                let prefers_own = asker.place.is_node() && spec.is_some();
                let resolver = if prefers_own {
                    own.as_ref().or(clusters.as_ref())
                } else {
                    clusters.as_ref().or(own.as_ref())
                };
                let source = match (if spec.is_some() { setup.in_hosts(name) } else { Vec::new() }, resolver)
                {
                    (known, Some(resolver)) if known.is_empty() => {
                        tasks.push(Task::new(
                            asker,
                            resolver,
                            vec![Request::LookUp((*name).clone(), setup.clone())],
                        ));
                        Err(tasks.len() - 1)
                    }
                    (known, _) => Ok(known),
                };
                lookups.all.push(Lookup {
                    asker: asker.clone(),
                    name: (*name).clone(),
                    spec: spec.clone(),
                    source,
                });
            }
        }
        (lookups, tasks)
    }

    /// Adds the addresses that `round` found to `targets`. Gives the tasks to them, and what the engine should know.
    pub fn conclude(
        &mut self,
        round: &Round,
        targets: &mut Vec<Target>,
        expectations: &[Expectation],
    ) -> (Vec<Task>, Vec<Input>) {
        let addresses = |lookup: &Lookup| match &lookup.source {
            Ok(known) => known.clone(),
            Err(index) => {
                round.tasks[*index].ending.as_ref().map(|ending| ending.addresses.clone()).unwrap_or_default()
            }
        };
        let (mut tasks, mut inputs, mut unasked) = (Vec::new(), Vec::new(), Vec::new());
        for lookup @ Lookup { asker, name, spec, source } in &self.all {
            let found = addresses(lookup);
            for (ip, (spec, port)) in found.iter().take(MAX_ASKED_EACH).zip(spec.iter().cycle()) {
                let target = Target::new(
                    spec.name.clone(),
                    (*ip, *port).into(),
                    Source::Found("its name".to_owned()),
                    spec.dialect,
                );
                match targets.iter().find(|known| known.address == target.address && known.range.is_none()) {
                    Some(known) if known.name != target.name => {
                        unasked.push(format!("{name} (asked as {})", known.name.id()))
                    }
                    None if targets.len() >= MAX_ADDRESSES => unasked.push(target.to_string()),
                    known => {
                        tasks.push(Task::new(asker, &target, vec![Request::Plain(name.clone(), false)]));
                        targets.extend(known.is_none().then_some(target));
                    }
                }
            }
            let Err(index) = source else {
                unasked.extend(found.is_empty().then(|| format!("{name} (a client has no resolver)")));
                continue;
            };
            let Some(mut result) = round.result(&round.tasks[*index]).filter(|_| found.is_empty()) else {
                continue;
            };
            // The cluster's own names mean nothing to the host.
            if asker.place.is_node()
                && self.all.iter().any(|other| other.name == *name && !addresses(other).is_empty())
            {
                self.notes.push(format!("The host cannot resolve {name}, although pods can."));
                continue;
            }
            let resolver = round.tasks[*index].target.address;
            if let Some((spec, _)) = spec {
                (result.target, result.address) = (spec.name.clone(), None);
            }
            if result.error.is_none() {
                let (cause, pod) = (Cause::NameNotFound, result.client.pod.as_deref());
                let is_expected =
                    expectations.iter().any(|expectation| expectation.covers(cause, &result.target, pod));
                (result.outcome, result.cause) =
                    (if is_expected { Outcome::Expected } else { Outcome::Failed }, Some(cause));
                let tuple = Tuple { source: (result.client.ip, 0).into(), destination: resolver };
                let (target, name) = (result.target.clone(), name.clone());
                inputs.push(Input::NameUnknown {
                    at: kernel::now(),
                    namespace: asker.place.namespace,
                    tuple,
                    target,
                    name,
                });
            }
            result.error = Some(format!("{name}: {}", result.error.as_deref().unwrap_or("no such name")));
            self.results.push(result);
        }
        unasked.sort_unstable();
        unasked.dedup();
        self.notes.extend(
            (!unasked.is_empty())
                .then(|| format!("These got no request of their own: {}.", listed(&unasked))),
        );
        (tasks, inputs)
    }
}
