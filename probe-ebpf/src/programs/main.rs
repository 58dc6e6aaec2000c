//! The entry points. Every program only observes: none changes or drops a packet.
#![no_std]
#![no_main]

mod caller;
mod filter;
mod headers;
mod kernel;
mod packet;
mod ring;
mod socket;
mod uplink;

use aya_ebpf::{
    EbpfContext,
    macros::{btf_tracepoint, classifier, fentry, fexit, kprobe, kretprobe, socket_filter},
    programs::{
        BtfTracePointContext, FEntryContext, FExitContext, ProbeContext, RetProbeContext, SkBuffContext,
        TcContext,
    },
};
use probe_ebpf::{layout::Field, records::kind};

use crate::kernel::{Pointer, Typed, layout};

#[btf_tracepoint(function = "net_dev_queue")]
fn probe_transmit(context: BtfTracePointContext) -> i32 {
    packet::crossed(&context, kind::TRANSMIT);
    0
}

#[btf_tracepoint(function = "netif_receive_skb")]
fn probe_receive(context: BtfTracePointContext) -> i32 {
    packet::crossed(&context, kind::RECEIVE);
    0
}

#[btf_tracepoint(function = "kfree_skb")]
fn probe_drop(context: BtfTracePointContext) -> i32 {
    // Before 5.17 there is no third argument. The constant makes the read dead code there.
    let reason = if layout(Field::HasDropReason) == 1 { context.arg::<u32>(2) } else { 0 };
    packet::dropped(&context, context.arg(1), reason);
    0
}

#[btf_tracepoint(function = "inet_sock_set_state")]
fn probe_state(context: BtfTracePointContext) -> i32 {
    socket::state_changed(Typed(context.arg(0)), context.arg(1), context.arg(2));
    0
}

#[btf_tracepoint(function = "tcp_retransmit_skb")]
fn probe_resend(context: BtfTracePointContext) -> i32 {
    socket::retransmitted(Typed(context.arg(0)));
    0
}

#[socket_filter]
fn probe_uplink(context: SkBuffContext) -> i64 {
    uplink::crossed::<{ uplink::EITHER_WAY }>(context.as_ptr().cast(), 0);
    // Zero bytes go to the socket, so that no token is ever copied.
    0
}

/// No verdict: whatever else is attached runs as it would without us.
const TCX_NEXT: i32 = -1;

#[classifier]
fn probe_egress(context: TcContext) -> i32 {
    uplink::crossed::<{ uplink::IMDS_REQUESTS }>(context.as_ptr().cast(), headers::ETHERNET_HEADER);
    TCX_NEXT
}

#[classifier]
fn probe_ingress(context: TcContext) -> i32 {
    uplink::crossed::<{ uplink::INWARD }>(context.as_ptr().cast(), headers::ETHERNET_HEADER);
    TCX_NEXT
}

/// `connect` is hooked for TCP and for UDP, and aya attaches a tracing program only once.
macro_rules! connect_hooks {
    ($entry:ident, $exit:ident) => {
        #[fentry]
        fn $entry(context: FEntryContext) -> i32 {
            caller::dialling(Pointer::opaque(context.arg(0)), &Pointer::opaque(context.arg(1)).read());
            0
        }

        #[fexit]
        fn $exit(context: FExitContext) -> i32 {
            caller::returned(context.arg(4));
            0
        }
    };
}

connect_hooks!(probe_tcp_dial, probe_tcp_done);
connect_hooks!(probe_udp_dial, probe_udp_done);

#[fentry]
fn probe_syn(context: FEntryContext) -> i32 {
    caller::sending_syn(Pointer::opaque(context.arg(0)));
    0
}

// The same three steps as kprobes, for kernels without fentry (arm64 before 6.0). The offsets of the
// registers come from the loader, so that one object serves every architecture.

fn registers(context: &impl EbpfContext) -> Pointer {
    Pointer::opaque(context.as_ptr() as u64)
}

#[kprobe]
fn probe_k_dial(context: ProbeContext) -> u32 {
    let registers = registers(&context);
    caller::dialling(registers.follow(Field::RegisterArg0), &registers.follow(Field::RegisterArg1).read());
    0
}

#[kprobe]
fn probe_k_syn(context: ProbeContext) -> u32 {
    caller::sending_syn(registers(&context).follow(Field::RegisterArg0));
    0
}

#[kretprobe]
fn probe_k_done(context: RetProbeContext) -> u32 {
    caller::returned(registers(&context).get(Field::RegisterReturn));
    0
}

// And as tracepoints, for kernels that allow neither. Two of them run for every system call, so they are
// attached only where they are worth that.

#[btf_tracepoint(function = "sys_enter")]
fn probe_t_dial(context: BtfTracePointContext) -> i32 {
    if context.arg::<u64>(1) == u64::from(layout(Field::ConnectSyscall)) {
        caller::entering_syscall(Pointer::opaque(context.arg(0)));
    }
    0
}

/// Stands in for `probe_state`, since a second program on one tracepoint costs more than both do.
#[btf_tracepoint(function = "inet_sock_set_state")]
fn probe_t_state(context: BtfTracePointContext) -> i32 {
    if context.arg::<u32>(2) == u32::from(socket::SYN_SENT) {
        caller::about_to_send_syn(Typed(context.arg(0)));
    } else {
        socket::state_changed(Typed(context.arg(0)), context.arg(1), context.arg(2));
    }
    0
}

#[btf_tracepoint(function = "tcp_destroy_sock")]
fn probe_t_close(context: BtfTracePointContext) -> i32 {
    let sock = Typed(context.arg(0));
    if sock.load::<u16>(Field::SockRemotePort) == 0 && sock.get::<u32>(Field::TcpWriteSeq) == 0 {
        caller::closing_unconnected(sock.opaque());
    }
    0
}

#[btf_tracepoint(function = "sys_exit")]
fn probe_t_done(context: BtfTracePointContext) -> i32 {
    if Typed(context.arg(0)).load::<u32>(Field::RegisterSyscall) == layout(Field::ConnectSyscall) {
        caller::returned(context.arg::<i64>(1) as i32);
    }
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses an endless loop, so a program that could panic never loads.
    loop {}
}
