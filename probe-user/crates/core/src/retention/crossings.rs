//! Lists the requests that crossed the node's edge and worked, so that another node's recording can be joined.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use probe_model::{exchange::Input, passage::Crossing, time::Time};

/// A few suffice to compare two clocks.
const MAX_DEPARTURES: usize = 256;
const MAX_SAMPLES: usize = 64;
/// Arrivals get these, and one more at each `ARRIVAL_EVERY`: about 35 MiB in the first hour.
const FIRST_ARRIVALS: u64 = 100_000;
const ARRIVAL_EVERY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Crossings {
    departures: usize,
    arrivals: u64,
    first_arrival: Option<Time>,
    /// The first and the last arrival that there was no room for.
    unlisted: Option<(Time, Time)>,
    sampled: HashSet<(IpAddr, SocketAddr)>,
}

impl Crossings {
    /// Whether to record an inbound flow whole. Its path then stands for those like it.
    pub fn takes_as_sample(&mut self, client: IpAddr, server: SocketAddr) -> bool {
        self.sampled.len() < MAX_SAMPLES && self.sampled.insert((client, server))
    }

    pub fn list(
        &mut self,
        at: Time,
        is_inbound: bool,
        crossing: impl FnOnce() -> Option<Crossing>,
    ) -> Option<Input> {
        if is_inbound {
            let earned =
                at.since(*self.first_arrival.get_or_insert(at)).div_duration_f64(ARRIVAL_EVERY) as u64;
            if self.arrivals >= FIRST_ARRIVALS + earned {
                self.unlisted =
                    Some(self.unlisted.map_or((at, at), |(since, until)| (since.min(at), until.max(at))));
                return None;
            }
            self.arrivals += 1;
        } else if self.departures >= MAX_DEPARTURES {
            return None;
        }
        let crossing = crossing()?;
        self.departures += usize::from(!is_inbound);
        Some(Input::Crossed { at, is_inbound, crossing })
    }

    pub fn take_unlisted(&mut self) -> Option<Input> {
        self.unlisted.take().map(|(since, until)| Input::Unlisted { since, until })
    }
}
