//! When a moment of one node was on another. No match depends on this, only the claim that a node was recording.

use std::{collections::HashMap, time::Duration};

use probe_model::{passage::RequestId, time::Time};

use super::side::{Arrival, Side};

/// For a packet's journey, and for drift.
const TRAVEL: Duration = Duration::from_millis(500);
/// How far apart the clocks of two nodes are taken to be at most, where nothing tells.
const UNSYNCHRONISED: Duration = Duration::from_secs(900);

pub struct Clocks<'a> {
    sides: &'a [Side],
    /// By two sides that saw the same request: the second's nanoseconds less the first's.
    offsets: HashMap<(usize, usize), i128>,
}

impl<'a> Clocks<'a> {
    pub fn compare(sides: &'a [Side], arrivals: &HashMap<RequestId, Vec<(usize, &Arrival)>>) -> Self {
        let mut offsets = HashMap::new();
        for (near, side) in sides.iter().enumerate() {
            for (id, left) in &side.departures {
                if let Some([(far, arrival)]) = arrivals.get(id).map(Vec::as_slice) {
                    let offset = i128::from(arrival.at.0) - i128::from(left.0);
                    // A request that was sent again arrives late, so the least is the best.
                    let least = offsets.get(&(near, *far)).map_or(offset, |known| offset.min(*known));
                    offsets.extend([((near, *far), least), ((*far, near), -least)]);
                }
            }
        }
        Self { sides, offsets }
    }

    /// What to add to a time of `near`, and how far off that may be.
    fn offset(&self, near: usize, far: usize) -> Option<(i128, Duration)> {
        let (ours, theirs) = (&self.sides[near], &self.sides[far]);
        if ours.clock.boot_id.is_some() && ours.clock.boot_id == theirs.clock.boot_id {
            return Some((0, Duration::ZERO));
        }
        let by_time_of_day = || {
            let error = ours
                .clock
                .error
                .zip(theirs.clock.error)
                .map_or(UNSYNCHRONISED, |(one, other)| one.saturating_add(other).saturating_add(TRAVEL));
            Some((ours.booted?.as_nanos() as i128 - theirs.booted?.as_nanos() as i128, error))
        };
        self.offsets.get(&(near, far)).map(|offset| (*offset, TRAVEL)).or_else(by_time_of_day)
    }

    /// Spans on `far`, in each of which lies the arrival of what left `near` at `at`.
    pub fn spans(&self, near: usize, at: Time, far: usize) -> impl Iterator<Item = (Time, Time)> {
        let by_clock = self.offset(near, far).and_then(|(offset, error)| {
            let earliest = Time(u64::try_from(i128::from(at.0) + offset - error.as_nanos() as i128).ok()?);
            Some((earliest, earliest + error.saturating_mul(2).saturating_add(TRAVEL)))
        });
        by_clock.into_iter().chain(self.sides[near].coverage.span_by_run(
            at,
            TRAVEL,
            &self.sides[far].coverage,
        ))
    }

    /// Tells apart requests that look the same.
    pub fn distance(&self, (near, left): (usize, Time), (far, arrived): (usize, Time)) -> u128 {
        self.offset(near, far)
            .map_or(u128::MAX, |(offset, _)| (i128::from(left.0) + offset).abs_diff(arrived.0.into()))
    }
}
