//! Notes where a datagram without `connect` was meant to go, before a socket load balancer rewrites that.

use aya_ebpf::{macros::map, maps::PerCpuArray};
use probe_ebpf::{Endpoint, UDP, layout::Field, watched};

use super::targets;
use crate::read::{
    kernel::{Pointer, layout, read_user},
    socket::{self, SocketAddress},
    task::current_task,
};

#[repr(C)]
struct Sending {
    /// 0 if there is none.
    thread: u64,
    target: Endpoint,
}

/// A thread that moves to another CPU meanwhile teaches nothing, and the next one does.
#[map]
static SENDING: PerCpuArray<Sending> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn sending() -> Option<&'static mut Sending> {
    // SAFETY: the pointer is to this CPU's own value.
    SENDING.get_ptr_mut(0).map(|sending| unsafe { &mut *sending })
}

#[inline(always)]
fn addressing(address: &SocketAddress) {
    let Some(sending) = sending() else { return };
    sending.thread = 0;
    if let Some(target) = socket::endpoint(address, UDP.into())
        && targets::target(&target) & watched::DIALLED != 0
    {
        *sending = Sending { thread: current_thread(), target };
    }
}

/// A `msghdr` starts with the address of its destination, in the kernel and outside it.
#[inline(always)]
pub fn entering_function(message: Pointer) {
    addressing(&Pointer(message.read()).read());
}

#[inline(always)]
pub fn is_sending(syscall: u64) -> bool {
    let is = |field| syscall == u64::from(layout(field));
    is(Field::SendtoSyscall) || is(Field::SendmsgSyscall) || is(Field::SendmmsgSyscall)
}

#[inline(always)]
pub fn entering_syscall(syscall: u64, registers: Pointer) {
    let address = match syscall == u64::from(layout(Field::SendtoSyscall)) {
        true => registers.get(Field::RegisterArg4),
        false => read_user(registers.get(Field::RegisterArg1)),
    };
    addressing(&read_user(address));
}

/// This thread's datagram is on its way to `endpoint`.
#[inline(always)]
pub fn sent_to(endpoint: &Endpoint) {
    if let Some(sending) =
        sending().filter(|sending| sending.thread != 0 && sending.thread == current_thread())
    {
        sending.thread = 0;
        targets::note_balanced(endpoint, &sending.target);
    }
}

/// Programs on devices may not ask for the id on older kernels, but may ask for the task.
#[inline(always)]
fn current_thread() -> u64 {
    current_task().0
}
