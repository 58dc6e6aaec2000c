//! Reads the current task: its name, its id and its pod's cgroup.

use aya_ebpf::{
    bindings::bpf_pidns_info,
    helpers::generated::{bpf_get_current_task, bpf_get_current_task_btf, bpf_get_ns_current_pid_tgid},
};
use probe_ebpf::{
    layout::{ABSENT, Field},
    records::Caller,
};

use super::kernel::{Object, Pointer, Typed, layout};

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
    let (device, inode) = (layout(Field::PidNamespaceDevice).into(), layout(Field::PidNamespaceInode).into());
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes only `ids`, whose size it is given: zeros, for a task of another namespace.
    unsafe { bpf_get_ns_current_pid_tgid(device, inode, &raw mut ids, size_of_val(&ids) as u32) };
    caller.process_id = ids.tgid;
    if layout(Field::TypedTask) == ABSENT {
        name_task(current_task(), caller);
    } else {
        // SAFETY: the helper takes no arguments. From Linux 5.11, it spares the walk a helper call for each step.
        name_task(Typed(unsafe { bpf_get_current_task_btf() }.cast()), caller);
    }
}

#[inline(always)]
fn name_task(task: impl Object, caller: &mut Caller) {
    task.address().at(Field::TaskName).read_text(&mut caller.thread);
    if let Some(leader) = task.child(Field::TaskLeader, 0) {
        leader.address().at(Field::TaskName).read_text(&mut caller.process);
    }
    pod_cgroup(task).read_text(&mut caller.cgroup);
}

/// The name of the task's pod's cgroup in any hierarchy, or null.
#[inline(always)]
pub fn pod_cgroup(task: impl Object) -> Pointer {
    let Some(cgroups) = task.child(Field::TaskCgroups, 0) else { return Pointer(0) };
    let name_in = |cgroup: Option<_>| cgroup.map_or(Pointer(0), pod_cgroup_name);
    let mut name = name_in(cgroups.child(Field::CgroupsUnified, 0));
    for controller in [layout(Field::MemoryController), layout(Field::PidsController)] {
        if name.is_null() && controller != ABSENT {
            let state = cgroups.child(Field::CgroupsControllers, 8 * controller);
            name = name_in(state.and_then(|state| state.child(Field::ControllerCgroup, 0)));
        }
    }
    name
}

/// The kubelet calls a pod's cgroup `podUID` or `kube...-podUID.slice`, depending on its driver.
#[inline(never)]
fn pod_cgroup_name(mut cgroup: impl Object) -> Pointer {
    for _ in 0..MAX_CGROUP_DEPTH {
        // The root is no pod's.
        let parent =
            cgroup.child(Field::CgroupParent, 0).and_then(|state| state.child(Field::ControllerCgroup, 0));
        let Some((parent, node)) = parent.zip(cgroup.child(Field::CgroupNode, 0)) else { break };
        let name = node.address().follow(Field::NodeName);
        let start = u32::from_be(name.read());
        if start == u32::from_be_bytes(*b"kube") || start >> 8 == u32::from_be_bytes(*b"\0pod") {
            return name;
        }
        cgroup = parent;
    }
    Pointer(0)
}
