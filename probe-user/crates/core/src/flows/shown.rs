//! Which findings have been shown, so that a repeat is only counted.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use probe_model::{diagnosis::KeyDetails, event::Namespace, finding::Finding, time::Time, words::Cause};

use crate::recent::Recent;

/// How many ways of failing are told apart for one client, cause and address.
const MAX_VARIANTS: usize = 32;

/// Pods on the host's network share its address, so their name is part of the key.
type Key = (Cause, Option<SocketAddr>, Option<(Namespace, IpAddr, Option<String>)>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Announced,
    Withdrawn,
    Counted,
}

#[derive(Default)]
pub struct Shown(Recent<Key, Vec<(KeyDetails, Status)>>);

fn key(cause: Cause, finding: &Finding) -> Key {
    let who = finding
        .distinct_client()
        .map(|client| (client.namespace, client.ip, client.pod.clone().filter(|_| client.host_network)));
    (cause, finding.address, who)
}

impl Shown {
    /// That of an earlier one like `finding`, with this cause.
    pub fn status(&self, cause: Cause, finding: &Finding) -> Option<Status> {
        let (key_details, (_, known)) = (finding.diagnosis.key_details(), self.0.get(&key(cause, finding))?);
        let alike = known.iter().find(|(earlier, _)| earlier.agree_with(&key_details));
        alike.map(|(_, status)| *status).or((known.len() >= MAX_VARIANTS).then_some(Status::Counted))
    }

    pub fn note(&mut self, finding: &Finding, status: Status, now: Time) {
        let (key, key_details) = (key(finding.diagnosis.cause(), finding), finding.diagnosis.key_details());
        let mut known = self.0.remove(&key).unwrap_or_default();
        match known.iter().position(|(earlier, _)| earlier.agree_with(&key_details)) {
            Some(index) => known[index].1 = status,
            None if known.len() < MAX_VARIANTS => known.push((key_details, status)),
            None => {}
        }
        self.0.insert(key, now, known);
    }

    pub fn forget(&mut self, namespace: Namespace) {
        self.0.forget(|(.., client)| client.as_ref().is_some_and(|(place, ..)| *place == namespace));
    }

    pub fn expire(&mut self, now: Time, span: Duration) {
        self.0.expire(now, span);
    }
}
