//! Reads the kernel's counts of requests, and gives each way of DNS queries a lane, where counting is cheaper.

use std::{
    collections::{BTreeMap, HashMap},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, PerCpuArray, PerCpuHashMap},
    util::nr_cpus,
};
use probe_ebpf::requests::{self, Way};
use probe_model::{
    counts::{Counted, Counts},
    event::Protocol,
    exchange::Input,
    time::Time,
};

use super::{
    board::Board,
    ends::{address, protocol},
};

/// An endpoint that has gone makes room in the kernel after this.
const KEPT_FOR: Duration = Duration::from_secs(60);

type WayKey = [u8; size_of::<Way>()];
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

fn counted(Way { dialled, endpoint }: &Way, counts: Counts) -> Input {
    Input::Counted(match protocol(dialled) {
        Protocol::Udp => Counted::Queries { dialled: address(dialled), endpoint: address(endpoint), counts },
        Protocol::Tcp => {
            Counted::Connections { address: address(dialled), prefix_length: endpoint.port as u8, counts }
        }
    })
}

pub struct Counters {
    by_way: PerCpuHashMap<MapData, WayKey, Words>,
    ways: HashMap<WayKey, Reading>,
    by_lane: PerCpuArray<MapData, Words>,
    open_lanes: BTreeMap<usize, (Way, Reading)>,
}

impl Counters {
    pub fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let mut take = |name| ebpf.take_map(name).with_context(|| format!("no {name} map"));
        let (by_way, by_lane) = (take("COUNTS")?.try_into()?, take("LANE_COUNTS")?.try_into()?);
        Ok(Self { by_way, ways: HashMap::new(), by_lane, open_lanes: BTreeMap::new() })
    }

    pub fn read(&mut self, board: &Board, now: Time, inputs: &mut Vec<Input>) {
        if board.has_counted.swap(0, Relaxed) == 0 {
            return;
        }
        // The iteration would start again after a removal.
        let all: Vec<_> = self.by_way.iter().flatten().collect();
        for (key, per_cpu) in all {
            let reading = self.ways.entry(key).or_insert(Reading { total: Words::default(), changed: now });
            if let Some(counts) = reading.rise(&per_cpu, now) {
                let way = bytemuck::pod_read_unaligned(&key);
                inputs.push(counted(&way, counts));
                self.open_lane(board, way, now);
            } else if reading.is_stale(now) {
                _ = self.by_way.remove(&key);
                self.ways.remove(&key);
            }
        }
        self.open_lanes.retain(|lane, (way, reading)| {
            let per_cpu = self.by_lane.get(&(*lane as u32), 0).ok();
            inputs.extend(per_cpu.and_then(|all| reading.rise(&all, now)).map(|counts| counted(way, counts)));
            if reading.is_stale(now) {
                board.set_lane(*lane, [0; 2]);
            }
            !reading.is_stale(now)
        });
    }

    /// A way whose lane is taken goes on being counted by its key.
    fn open_lane(&mut self, board: &Board, way: Way, now: Time) {
        let (lane, packed) = probe_ebpf::board::Board::lane_of(&way);
        let fits = protocol(&way.dialled) == Protocol::Udp && address(&way.endpoint).is_ipv4();
        if !fits || self.open_lanes.contains_key(&lane) {
            return;
        }
        let zeros = nr_cpus().ok().and_then(|cpus| vec![Words::default(); cpus].try_into().ok());
        if zeros.is_some_and(|zeros| self.by_lane.set(lane as u32, zeros, 0).is_ok()) {
            self.open_lanes.insert(lane, (way, Reading { total: Words::default(), changed: now }));
            board.set_lane(lane, packed);
        }
    }
}
