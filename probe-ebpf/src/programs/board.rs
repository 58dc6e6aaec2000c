//! The programs' side of the memory that userspace maps.

use aya_ebpf::{bindings::BPF_F_MMAPABLE, macros::map, maps::Array};
use probe_ebpf::board::Board;

#[map]
static BOARD: Array<Board> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
pub fn board() -> Option<&'static Board> {
    BOARD.get(0)
}

#[inline(always)]
pub fn is_on(switch: u32) -> bool {
    board().is_some_and(|board| board.switches.get() & switch != 0)
}
