//! Reads the kernel's counts of the requests that it did not report one by one.

use std::{collections::HashMap, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, PerCpuHashMap},
};
use probe_ebpf::requests::{self, Destination};
use probe_model::{
    counts::{Counted, Counts},
    event::Protocol,
    exchange::Input,
    time::Time,
};

use super::{
    ends::{address, protocol},
    shared::SharedMemory,
};

/// The counts of an endpoint that has been idle for this long are removed from the kernel.
const KEPT_FOR: Duration = Duration::from_secs(60);

type DestinationKey = [u8; size_of::<Destination>()];
type Words = [u64; size_of::<requests::Counts>() / 8];

/// One counter's totals at the last reading, and when they last changed.
struct Reading {
    total: Words,
    changed: Time,
}

impl Reading {
    /// What was counted since, if anything was.
    fn rise(&mut self, per_cpu: &[Words], now: Time) -> Option<Counts> {
        let total = sum(per_cpu);
        if total == self.total {
            return None;
        }
        let rise: Words = std::array::from_fn(|index| total[index].wrapping_sub(self.total[index]));
        *self = Self { total, changed: now };
        let requests::Counts {
            answers, latencies, nanoseconds, unfollowed, of_pods, dropped, untracked, ..
        } = bytemuck::cast(rise);
        let times = per_cpu.iter().map(|words| bytemuck::cast::<_, requests::Counts>(*words).last_answer);
        let last_answer = Time(times.max().unwrap_or_default());
        Some(Counts {
            answers,
            latencies,
            nanoseconds,
            unfollowed,
            of_pods,
            silent: 0,
            dropped,
            untracked,
            last_answer,
        })
    }

    fn is_stale(&self, now: Time) -> bool {
        now.since(self.changed) > KEPT_FOR
    }
}

fn sum(per_cpu: &[Words]) -> Words {
    std::array::from_fn(|index| per_cpu.iter().map(|words| words[index]).fold(0, u64::wrapping_add))
}

fn counted(destination @ Destination { dialled, endpoint }: &Destination, counts: Counts) -> Input {
    Input::Counted(match protocol(dialled) {
        _ if destination.is_inbound() => Counted::Inbound(counts),
        Protocol::Udp => Counted::Queries { dialled: address(dialled), endpoint: address(endpoint), counts },
        Protocol::Tcp => {
            Counted::Connections { address: address(dialled), prefix_length: endpoint.port as u8, counts }
        }
    })
}

pub struct Counters {
    by_destination: PerCpuHashMap<MapData, DestinationKey, Words>,
    readings: HashMap<DestinationKey, Reading>,
}

impl Counters {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let by_destination = ebpf.take_map("COUNTS").context("no COUNTS map")?.try_into()?;
        Ok(Self { by_destination, readings: HashMap::new() })
    }

    pub fn read(&mut self, shared: &SharedMemory, now: Time, inputs: &mut Vec<Input>) {
        if shared.has_counted.swap(0, Relaxed) == 0 {
            return;
        }
        // The iteration would start again after a removal.
        let all: Vec<_> = self.by_destination.iter().flatten().collect();
        for (key, per_cpu) in all {
            let reading =
                self.readings.entry(key).or_insert(Reading { total: Words::default(), changed: now });
            if let Some(counts) = reading.rise(&per_cpu, now) {
                let destination = bytemuck::pod_read_unaligned(&key);
                inputs.push(counted(&destination, counts));
            } else if reading.is_stale(now) {
                _ = self.by_destination.remove(&key);
                self.readings.remove(&key);
            }
        }
    }
}
