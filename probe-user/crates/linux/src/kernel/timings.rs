//! Reads what the kernel has timed: the slow requests' records, and the histograms of all.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result};
use aya::{Ebpf, maps::MapData};
use probe_ebpf::timing::{self, HistogramKey};
use probe_model::{
    event::{Connect, Namespace},
    exchange::Input,
    time::Time,
    timing::{Aim, Budget, Histogram, Row, Served, Timed, Timings, Whose},
};
use probe_netfilter::decode::bytes::from_c;

use super::{
    ends::{address, ip},
    shared::SharedMemory,
};

const READ_EVERY: Duration = Duration::from_secs(1);
/// The histogram of a client that has been idle for this long is removed from the kernel.
const KEPT_FOR: Duration = Duration::from_secs(600);

type Key = [u8; size_of::<HistogramKey>()];

pub fn served(record: &timing::Served) -> Served {
    let [accept, unread, server] = record.spent;
    Served {
        namespace: Namespace(record.head.namespace),
        address: address(&record.local),
        process: Some(from_c(&record.process)).filter(|name| !name.is_empty()),
        pod: None,
        first_seq: record.first_seq,
        answer_seq: record.answer_seq,
        budget: Budget([0, 0, 0, accept, unread, server, 0]),
        throttled_micros: record.throttled,
    }
}

pub fn timed(record: &timing::Timed, connect: Connect) -> Timed {
    let [spent @ .., _] = record.spent;
    Timed {
        started: Time(record.started),
        ended: Time(record.caller.head.nanoseconds),
        namespace: Namespace(record.caller.head.namespace),
        connect,
        budget: Budget(spent),
        is_handshake: record.flags == timing::HANDSHAKE,
        answer_seq: record.answer_seq,
        round_trip_micros: record.round_trip,
        resends: record.resends,
        queries: record.queries,
        misses: record.misses,
        queue: (record.queue.micros != 0).then_some((Namespace(record.queue.namespace), record.queue.device)),
        served: (record.served.head.namespace != 0).then(|| served(&record.served)),
        requests: record.requests,
    }
}

fn rise(key: &Key, before: &timing::Histogram, now: &timing::Histogram) -> Timings {
    let HistogramKey { namespace, destination } = bytemuck::pod_read_unaligned(key);
    let row = |index: usize| {
        let [buckets @ .., micros]: timing::Row =
            std::array::from_fn(|column| now[index][column].wrapping_sub(before[index][column]));
        Row { buckets, micros }
    };
    let dialled = address(&destination.dialled);
    Timings {
        client: if namespace == 0 {
            Whose::Address(ip(destination.endpoint.address))
        } else {
            Whose::Namespace(Namespace(namespace))
        },
        target: match destination.endpoint.port {
            _ if destination.is_inbound() => Aim::Inbound,
            0 if !dialled.ip().is_unspecified() => Aim::Address(dialled),
            prefix_length => Aim::Range(dialled, prefix_length as u8),
        },
        histogram: Histogram(std::array::from_fn(row)),
    }
}

pub struct Histograms {
    map: aya::maps::HashMap<MapData, Key, timing::Histogram>,
    /// Each at the last reading, and when it last changed.
    readings: HashMap<Key, (timing::Histogram, Time)>,
    last_read: Time,
}

impl Histograms {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let map = ebpf.take_map("HISTOGRAMS").context("no HISTOGRAMS map")?.try_into()?;
        Ok(Self { map, readings: HashMap::new(), last_read: Time(0) })
    }

    pub fn read(&mut self, shared: &SharedMemory, now: Time, is_last: bool, inputs: &mut Vec<Input>) {
        if now.since(self.last_read) < READ_EVERY && !is_last {
            return;
        }
        self.last_read = now;
        let untimed = shared.untimed.swap(0, Relaxed);
        inputs.extend((untimed > 0).then_some(Input::Untimed(untimed.into())));
        if shared.has_timed.swap(0, Relaxed) == 0 && untimed == 0 {
            return;
        }
        // The iteration would start again after a removal.
        for (key, histogram) in self.map.iter().flatten().collect::<Vec<_>>() {
            let (before, changed) = self.readings.entry(key).or_insert((Default::default(), now));
            if *before != histogram {
                inputs.push(Input::Timings(Box::new(rise(&key, before, &histogram))));
                (*before, *changed) = (histogram, now);
            } else if now.since(*changed) > KEPT_FOR || untimed > 0 {
                _ = self.map.remove(&key);
                self.readings.remove(&key);
            }
        }
    }
}
