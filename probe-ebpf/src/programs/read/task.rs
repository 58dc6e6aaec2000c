//! Reads the current task: its name, its id and its pod's cgroup.

use aya_ebpf::{
    bindings::bpf_pidns_info,
    helpers::generated::{bpf_get_current_task, bpf_get_ns_current_pid_tgid},
};
use probe_ebpf::{
    layout::{ABSENT, Field},
    records::Caller,
};

use super::kernel::{Pointer, layout};

/// How far below its pod's cgroup a process may be, as under systemd or Docker in a container.
const MAX_CGROUP_DEPTH: usize = 8;

#[inline(always)]
pub fn current_task() -> Pointer {
    // SAFETY: the helper takes no arguments.
    Pointer(unsafe { bpf_get_current_task() })
}

/// The socket behind one of the current task's descriptors.
#[inline(always)]
pub fn socket_of(descriptor: u32) -> Pointer {
    let files = current_task().follow(Field::TaskFiles).follow(Field::FilesTable).follow(Field::TableFiles);
    Pointer(files.plus(descriptor.wrapping_mul(8)).read()).follow(Field::FileSocket)
}

#[inline(never)]
pub fn describe_process(caller: &mut Caller) {
    let task = current_task();
    let (device, inode) = (layout(Field::PidNamespaceDevice).into(), layout(Field::PidNamespaceInode).into());
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes only `ids`, whose size it is given: zeros, for a task of another namespace.
    unsafe { bpf_get_ns_current_pid_tgid(device, inode, &raw mut ids, size_of_val(&ids) as u32) };
    caller.process_id = ids.tgid;
    task.at(Field::TaskName).read_text(&mut caller.thread);
    task.follow(Field::TaskLeader).at(Field::TaskName).read_text(&mut caller.process);
    pod_cgroup(task.follow(Field::TaskCgroups)).read_text(&mut caller.cgroup);
}

/// The name of the pod's cgroup in any hierarchy, or null.
#[inline(always)]
pub fn pod_cgroup(cgroups: Pointer) -> Pointer {
    let mut name = pod_cgroup_name(cgroups.follow(Field::CgroupsUnified));
    for controller in [layout(Field::MemoryController), layout(Field::PidsController)] {
        if name.is_null() && controller != ABSENT {
            let state = Pointer(cgroups.at(Field::CgroupsControllers).plus(8 * controller).read());
            name = pod_cgroup_name(state.follow(Field::ControllerCgroup));
        }
    }
    name
}

/// The kubelet calls a pod's cgroup `podUID` or `kube...-podUID.slice`, depending on its driver.
#[inline(never)]
fn pod_cgroup_name(mut cgroup: Pointer) -> Pointer {
    for _ in 0..MAX_CGROUP_DEPTH {
        if cgroup.is_null() {
            break;
        }
        let name = cgroup.follow(Field::CgroupNode).follow(Field::NodeName);
        let start = u32::from_be(name.read());
        if start == u32::from_be_bytes(*b"kube") || start >> 8 == u32::from_be_bytes(*b"\0pod") {
            return name;
        }
        cgroup = cgroup.follow(Field::CgroupParent);
    }
    Pointer(0)
}
