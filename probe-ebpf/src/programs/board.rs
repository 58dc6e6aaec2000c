//! The programs' side of the memory that userspace maps.

use aya_ebpf::{bindings::BPF_F_MMAPABLE, macros::map, maps::Array};
use probe_ebpf::board::Board;

#[map]
static BOARD: Array<Board> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
pub fn board() -> Option<&'static mut Board> {
    // SAFETY: map values stay valid while we run. Each field is read and written in whole words.
    BOARD.get_ptr_mut(0).map(|board| unsafe { &mut *board })
}

#[inline(always)]
pub fn is_on(switch: u32) -> bool {
    board().is_some_and(|board| board.switches & switch != 0)
}
