//! The filter that notes who caused each netlink notice, and its records.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
    programs::SocketFilter,
};
use probe_ebpf::notice::{Author, KEY_BYTES};

use super::programs::program;

/// More than the ring holds.
const MAX_WAITING: usize = 4096;

pub struct Authors {
    pub filter: OwnedFd,
    ring: RingBuf<MapData>,
    /// Those whose notice has not been read yet.
    waiting: VecDeque<Author>,
}

impl Authors {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let filter: &mut SocketFilter = program(ebpf, "probe_notice")?;
        filter.load()?;
        let filter = filter.fd()?.as_fd().try_clone_to_owned()?;
        Ok(Self {
            filter,
            ring: ebpf.take_map("AUTHORS").context("no AUTHORS map")?.try_into()?,
            waiting: VecDeque::new(),
        })
    }

    /// Records and notices come in the same order, so of two that look alike the first is taken.
    pub fn take(&mut self, notice: &[u8]) -> Option<Author> {
        while let Some(record) = self.ring.next() {
            if self.waiting.len() == MAX_WAITING {
                self.waiting.pop_front();
            }
            self.waiting.extend(bytemuck::try_pod_read_unaligned::<Author>(&record));
        }
        let is_its = |author: &Author| {
            author.length as usize == notice.len() && notice.get(..KEY_BYTES) == Some(&author.key)
        };
        self.waiting.remove(self.waiting.iter().position(is_its)?)
    }

    /// After a loss, a record may have no notice, and must not be taken for a later one's.
    pub fn forget(&mut self) {
        while self.ring.next().is_some() {}
        self.waiting = VecDeque::new();
    }
}
