//! Remembers which namespaces are the node's, and what their pods are called.

use std::{cell::RefCell, net::IpAddr, sync::Arc, time::Duration};

use probe_model::{
    event::Namespace,
    lookup::{Answer, Lookup, OwnerOf, PlaceOf, PodNamed},
    node::Place,
    time::Time,
};

use crate::{facts::Pending, recent::Recent, retention::Fact};

/// A namespace may be wired, or a pod's folder made, just after we looked.
const UNKNOWN_FOR: Duration = Duration::from_secs(2);
const KNOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Scope {
    places: Recent<Namespace, Option<Arc<Place>>>,
    owners: Recent<IpAddr, Option<Arc<Place>>>,
    pods: Recent<String, Option<String>>,
    /// While recording: what was asked of it since `take_facts`.
    used: Option<RefCell<Vec<Fact>>>,
}

fn recall<T: Clone>(
    known: Option<(Time, &Option<T>)>,
    now: Time,
    span: Duration,
    question: impl Into<Lookup>,
) -> Result<Option<T>, Pending> {
    match known {
        Some((at, value)) if now.since(at) < if value.is_some() { span } else { UNKNOWN_FOR } => {
            Ok(value.clone())
        }
        _ => Err(Pending::on(question)),
    }
}

impl Scope {
    pub fn place(&self, namespace: Namespace, now: Time) -> Result<Option<Arc<Place>>, Pending> {
        recall(self.places.get(&namespace), now, KNOWN_FOR, PlaceOf { namespace })
            .inspect(|place| self.note(|| Fact::Place(namespace, place.clone())))
    }

    /// Addresses pass from pod to pod, so their owners are forgotten when the node's links change.
    pub fn owner(&self, address: IpAddr, now: Time) -> Result<Option<Arc<Place>>, Pending> {
        recall(self.owners.get(&address), now, KNOWN_FOR, OwnerOf { address })
            .inspect(|place| self.note(|| Fact::Owner(address, place.clone())))
    }

    pub fn pod(&self, uid: &String, now: Time) -> Result<Option<String>, Pending> {
        recall(self.pods.get(uid), now, KNOWN_FOR, PodNamed { uid: uid.clone() })
            .inspect(|name| self.note(|| Fact::Pod(uid.clone(), name.clone())))
    }

    /// As far as they are known.
    pub fn addresses_in(&self, namespace: Namespace) -> &[IpAddr] {
        self.places
            .get(&namespace)
            .and_then(|(_, place)| place.as_ref())
            .map_or(&[], |place| &place.addresses)
    }

    pub fn keep_facts(&mut self) {
        self.used = Some(RefCell::default());
    }

    pub fn take_facts(&mut self) -> Vec<Fact> {
        self.used.as_ref().map(RefCell::take).unwrap_or_default()
    }

    fn note(&self, fact: impl FnOnce() -> Fact) {
        if let Some(used) = &self.used {
            used.borrow_mut().push(fact());
        }
    }

    pub fn learn(&mut self, lookup: &Lookup, answer: Answer, now: Time) {
        let (place, name) = match answer {
            Answer::PlaceOf(place) | Answer::OwnerOf(place) => (Some(Arc::new(place)), None),
            Answer::PodNamed(name) => (None, Some(name)),
            _ => (None, None),
        };
        match lookup {
            Lookup::PlaceOf(question) => self.places.insert(question.namespace, now, place),
            Lookup::OwnerOf(question) => self.owners.insert(question.address, now, place),
            Lookup::PodNamed(question) => self.pods.insert(question.uid.clone(), now, name),
            _ => {}
        }
    }

    pub fn forget_owners(&mut self) {
        self.owners = Recent::default();
    }

    pub fn forget(&mut self, namespace: Namespace) {
        self.forget_owners();
        self.places.forget(|place| *place == namespace);
    }

    pub fn expire(&mut self, now: Time) {
        self.places.expire(now, KNOWN_FOR);
        self.owners.expire(now, KNOWN_FOR);
        self.pods.expire(now, KNOWN_FOR);
    }
}
