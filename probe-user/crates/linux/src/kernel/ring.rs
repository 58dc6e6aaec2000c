//! Reads the programs' output: the ring, the count of lost records, and the stored requests.

use std::{
    os::fd::{AsRawFd, RawFd},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{HashMap, MapData, PerCpuArray, RingBuf},
};
use aya_log::EbpfLogger;
use probe_model::{event::Namespace, exchange::Input, time::Time};

use super::{decode::Decoder, ends, now, requests::Requests, shared::SharedMemory, timings::Histograms};

pub struct Events {
    ring: RingBuf<MapData>,
    shared: Arc<SharedMemory>,
    requests: Requests,
    histograms: Histograms,
    /// All that were lost, and those whose client is not among the `lost_by`.
    lost: PerCpuArray<MapData, [u64; 2]>,
    lost_so_far: [u64; 2],
    lost_by: HashMap<MapData, [u32; 4], u8>,
    log: EbpfLogger<&'static dyn log::Log>,
    decoder: Decoder,
}

impl Events {
    pub(super) fn new(
        ebpf: &mut Ebpf,
        shared: Arc<SharedMemory>,
        node: Namespace,
        decoder: Decoder,
    ) -> Result<Self> {
        let mut take = |name| ebpf.take_map(name).with_context(|| format!("no {name} map"));
        Ok(Self {
            ring: take("EVENTS")?.try_into()?,
            lost: take("LOST")?.try_into()?,
            lost_so_far: [0; 2],
            lost_by: take("LOST_BY")?.try_into()?,
            requests: Requests::new(ebpf, shared.clone(), node)?,
            histograms: Histograms::new(ebpf)?,
            log: EbpfLogger::init(ebpf)?,
            shared,
            decoder,
        })
    }

    /// Reads up to `most` records, and says whether that emptied the ring. A loss comes first, so that nothing
    /// is judged before it is known.
    pub fn drain(&mut self, most: usize, inputs: &mut Vec<Input>) -> bool {
        self.log.flush();
        let start = inputs.len();
        let is_empty =
            (0..most).any(|_| self.ring.next().map(|record| self.decoder.decode(&record, inputs)).is_none());
        if let Some(loss) = self.loss() {
            inputs.insert(start, loss);
        }
        is_empty
    }

    /// Adds the counts, and the queries that failed or have waited for `hold`.
    pub fn sweep(&mut self, now: Time, timeout: Duration, hold: Duration, inputs: &mut Vec<Input>) {
        self.requests.sweep(now, timeout, hold, inputs);
        self.histograms.read(&self.shared, now, false, inputs);
    }

    /// The last one, which holds nothing back.
    pub fn sweep_all(&mut self, now: Time, timeout: Duration, inputs: &mut Vec<Input>) {
        self.requests.sweep(now, timeout, timeout, inputs);
        self.histograms.read(&self.shared, now, true, inputs);
    }

    fn loss(&mut self) -> Option<Input> {
        if self.shared.has_lost.swap(0, Relaxed) == 0 {
            return None;
        }
        let lost_by: Vec<[u32; 4]> = self.lost_by.keys().flatten().collect();
        lost_by.iter().for_each(|client| _ = self.lost_by.remove(client));
        let per_cpu = self.lost.get(&0, 0).ok()?;
        let totals = [0, 1].map(|index| per_cpu.iter().map(|counts| counts[index]).sum::<u64>());
        let [all, unnamed] = std::mem::replace(&mut self.lost_so_far, totals);
        let clients = (totals[1] == unnamed).then(|| lost_by.into_iter().map(ends::ip).collect());
        Some(Input::LostOf { at: now(), count: totals[0].saturating_sub(all), clients })
    }
}

impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}
