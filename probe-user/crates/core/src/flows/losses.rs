//! Whose events were lost, and until when. One client's flood must not blind probe to the others.

use std::{net::IpAddr, time::Duration};

use probe_model::{event::Namespace, time::Time};

use crate::{history::History, recent::Recent};

#[derive(Default)]
pub struct Losses {
    anyones_until: Option<Time>,
    by_client: Recent<IpAddr>,
}

impl Losses {
    pub fn note(&mut self, until: Time, clients: Option<&[IpAddr]>) {
        match clients {
            Some(clients) => clients.iter().for_each(|client| self.by_client.insert(*client, until, ())),
            None => self.anyones_until = Some(until),
        }
    }

    /// Also true of a flow whose first event is read only after the loss is known.
    pub fn touch(&self, history: &History, node: Namespace) -> bool {
        let mut addresses = vec![history.tuple.source.ip(), history.source_on_entering(node)];
        addresses.extend(history.place().addresses.iter().filter(|_| !history.place().is_node()));
        let own = addresses.iter().filter_map(|address| Some(self.by_client.get(address)?.0));
        own.chain(self.anyones_until).any(|until| history.started <= until)
    }

    pub fn expire(&mut self, now: Time) {
        self.by_client.expire(now, Duration::from_secs(600));
    }
}
