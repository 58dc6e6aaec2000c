//! The precedents that the recording lacks. Each is written only when a failure could rest on it.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use probe_model::{
    digest::{Precedent, Success},
    event::Namespace,
    exchange::Input,
    time::Time,
};

use crate::{history::History, recent::Recent};

/// As long as [`crate::memory::Memory`] keeps them.
const KEPT_FOR: Duration = Duration::from_secs(3600);
const MAX_ENDPOINTS: usize = 64;

/// Whom a precedent is about.
#[derive(PartialEq, Eq, Hash)]
enum Subject {
    Node,
    Server(SocketAddr),
    Resolver(IpAddr),
    Client(Namespace),
}

fn subject(precedent: &Precedent) -> Subject {
    match *precedent {
        Precedent::PodsAreRouted { .. } => Subject::Node,
        Precedent::EndpointAnswered { target: server, .. } | Precedent::HostAnswered { endpoint: server } => {
            Subject::Server(server)
        }
        Precedent::OnwardFailure { source, .. } => Subject::Resolver(source),
        Precedent::Hops { namespace, .. }
        | Precedent::ImdsAnswered { namespace, .. }
        | Precedent::ServedWithoutToken { namespace, .. }
        | Precedent::SentDirectly { namespace, .. }
        | Precedent::Worked(Success { namespace, .. }) => Subject::Client(namespace),
    }
}

#[derive(Default)]
pub struct Precedents {
    /// The oldest first.
    unwritten: Recent<Subject, Vec<(Time, Precedent)>>,
    /// By client and target: when it last failed, and the endpoints that are recorded as having answered since.
    failed: Recent<(Namespace, SocketAddr), Vec<SocketAddr>>,
}

impl Precedents {
    /// Gives it back if it is to be written now, since it shows that a fault is over.
    pub fn note(&mut self, precedent: Precedent, at: Time) -> Option<Input> {
        const MAX_EACH: usize = 256;
        if let Precedent::Worked(Success { namespace, target, endpoint, .. }) = precedent
            && let Some((failed, answered)) = self.failed.get_mut(&(namespace, target))
            && failed < at
            && answered.len() < MAX_ENDPOINTS
            && !answered.contains(&endpoint)
        {
            answered.push(endpoint);
            return Some(Input::Precedent(at, precedent));
        }
        let subject = subject(&precedent);
        let mut all = self.unwritten.remove(&subject).unwrap_or_default();
        let same = all.iter().rposition(|(_, known)| *known == precedent);
        let before = same.or((all.len() >= MAX_EACH).then_some(0)).map(|index| all.remove(index).0);
        all.push((at.max(before.filter(|_| same.is_some()).unwrap_or(at)), precedent));
        self.unwritten.insert(subject, at, all);
        None
    }

    pub fn note_failure(&mut self, history: &History, at: Time) {
        self.failed.insert((history.place().namespace, history.target.address), at, Vec::new());
    }

    /// Takes those that bear on this request. `own` are the node's addresses, from which a resolver may ask.
    pub fn take_for(&mut self, history: &History, own: &[IpAddr]) -> Vec<Input> {
        let (place, endpoint) = (history.place(), history.endpoint());
        let namespaces = place.attachments.iter().map(|veth| veth.parent).chain([place.namespace]);
        let resolvers = own.iter().copied().chain([endpoint.ip()]).filter(|_| history.target.is_resolver());
        let subjects = [Subject::Node, Subject::Server(history.target.address), Subject::Server(endpoint)]
            .into_iter()
            .chain(namespaces.map(Subject::Client))
            .chain(resolvers.map(Subject::Resolver));
        let mut found: Vec<_> =
            subjects.filter_map(|subject| self.unwritten.remove(&subject)).flatten().collect();
        found.sort_unstable();
        found.into_iter().map(|(at, precedent)| Input::Precedent(at, precedent)).collect()
    }

    pub fn forget(&mut self, namespace: Namespace) {
        self.unwritten.remove(&Subject::Client(namespace));
    }

    pub fn expire(&mut self, now: Time) {
        self.unwritten.expire(now, KEPT_FOR);
        self.failed.expire(now, KEPT_FOR);
    }
}
