//! The kernel sends a netlink notice in the context of the process that made the change. So a filter on probe's own
//! socket can name that process, however soon it exits.

use aya_ebpf::{macros::map, maps::RingBuf, programs::SkBuffContext};
use probe_ebpf::{
    layout::Field,
    notice::{Author, COMMIT, CUT_TO, KEY_BYTES, PROXY},
};

use crate::read::{
    kernel::{Pointer, now},
    task::{current_task, pod_cgroup},
};

const NEW_NEIGHBOUR: u16 = 28;
const DELETED_NEIGHBOUR: u16 = 29;
/// `NUD_NOARP` and `NUD_PERMANENT`.
const PINNED: u16 = 0xc0;
const NO_WAKEUP: u64 = 1;
const WHOLE: i64 = i32::MAX as i64;

/// The loader sets the size.
#[map]
static AUTHORS: RingBuf = RingBuf::with_byte_size(4096, 0);

#[inline(always)]
fn name(task: Pointer) -> Pointer {
    task.follow(Field::TaskLeader).at(Field::TaskName)
}

#[inline(always)]
fn is_proxy(task: Pointer) -> bool {
    let ([start, end], [own_start, own_end]) =
        (name(task).read::<[u64; 2]>(), bytemuck::cast::<_, [u64; 2]>(PROXY));
    // Older kernels leave the rest of a former name behind the NUL.
    start == own_start && end & 0xff_ffff == own_end
}

/// Gives how many bytes of the notice go to the socket.
#[inline(always)]
pub fn note(context: &SkBuffContext) -> i64 {
    let field = |at| context.load::<u16>(at).unwrap_or(0);
    let (kind, task) = (field(4), current_task());
    // The kernel's own resolving of neighbours has no sender's port.
    let is_resolving =
        matches!(kind, NEW_NEIGHBOUR | DELETED_NEIGHBOUR) && field(12) | field(14) | field(24) & PINNED == 0;
    let parent = task.follow(Field::TaskParent);
    if is_resolving || (kind != COMMIT && (is_proxy(task) || is_proxy(parent))) {
        return 0;
    }
    let Ok(key) = context.load::<[u64; KEY_BYTES / 8]>(0) else { return 0 };
    let Some(mut entry) = AUTHORS.reserve::<Author>(0) else { return CUT_TO.into() };
    // SAFETY: the room is ours until it is submitted, and any bytes make a valid `Author`.
    let author = unsafe { &mut *entry.as_mut_ptr() };
    Pointer::to(&key).read_into(&mut author.key);
    (author.nanoseconds, author.length) = (now(), context.len());
    author.process_id =
        if task.follow(Field::TaskMemory).is_null() { 0 } else { task.get(Field::TaskProcessId) };
    name(task).read_text(&mut author.process);
    name(parent).read_text(&mut author.parent);
    let cgroups = task.follow(Field::TaskCgroups);
    let (pod, own) = (pod_cgroup(task), cgroups.follow(Field::CgroupsUnified));
    let name_of = |cgroup: Pointer| cgroup.follow(Field::CgroupNode).follow(Field::NodeName);
    if pod.is_null() { name_of(own) } else { pod }.read_text(&mut author.cgroup);
    name_of(own.follow(Field::CgroupParent)).read_text(&mut author.outer_cgroup);
    entry.submit(NO_WAKEUP);
    WHOLE
}
