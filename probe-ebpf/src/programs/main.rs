//! The entry points. Every program only observes: none changes or drops a packet.
//!
//! The modules depend one way, in the order in which a packet meets them: `read`, `filter`, `report`.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod filter;
mod read;
mod report;

use aya_ebpf::{
    EbpfContext,
    macros::{btf_tracepoint, classifier, fentry, fexit, kprobe, kretprobe, map, socket_filter},
    maps::ProgramArray,
    programs::{
        BtfTracePointContext, FEntryContext, FExitContext, ProbeContext, RetProbeContext, SkBuffContext,
        TcContext,
    },
};
use probe_ebpf::{TCP, layout::Field, records::kind};

use crate::{
    filter::datagrams,
    read::{
        kernel::{Pointer, Tcp, Typed, layout},
        socket::SYN_SENT,
        task::socket_of,
    },
    report::{authors, connect, exits, servers, tcp, tracepoints, turns},
};

#[btf_tracepoint(function = "net_dev_queue")]
fn probe_transmit(context: BtfTracePointContext) -> i32 {
    tracepoints::crossed::<{ kind::TRANSMIT }>(&context);
    0
}

#[btf_tracepoint(function = "netif_receive_skb")]
fn probe_receive(context: BtfTracePointContext) -> i32 {
    tracepoints::crossed::<{ kind::RECEIVE }>(&context);
    0
}

#[btf_tracepoint(function = "kfree_skb")]
fn probe_drop(context: BtfTracePointContext) -> i32 {
    tracepoints::dropped(&context);
    0
}

#[btf_tracepoint(function = "inet_sock_set_state")]
fn probe_state(context: BtfTracePointContext) -> i32 {
    tcp::state_changed(Typed(context.arg(0)), context.arg(1), context.arg(2));
    0
}

#[btf_tracepoint(function = "tcp_retransmit_skb")]
fn probe_resend(context: BtfTracePointContext) -> i32 {
    tcp::retransmitted(Typed(context.arg(0)));
    0
}

// These five are loaded only under `--slow`.

#[btf_tracepoint(function = "tcp_probe")]
fn probe_segment(context: BtfTracePointContext) -> i32 {
    turns::receiving(Typed(context.arg(0)), Typed(context.arg(1)));
    0
}

#[btf_tracepoint(function = "qdisc_enqueue")]
fn probe_enqueue(context: BtfTracePointContext) -> i32 {
    tracepoints::queued::<false>(Typed(context.arg(2)));
    0
}

#[btf_tracepoint(function = "qdisc_dequeue")]
fn probe_dequeue(context: BtfTracePointContext) -> i32 {
    tracepoints::queued::<true>(Typed(context.arg(3)));
    0
}

#[btf_tracepoint(function = "tcp_rcv_space_adjust")]
fn probe_read(context: BtfTracePointContext) -> i32 {
    let sock = Typed(context.arg(0));
    if servers::may_serve(sock.load(Field::SockPortNumber))
        && let Some(sock) = Tcp::of(sock)
    {
        servers::read(sock);
    }
    0
}

/// `accept` has no tracepoint of its own.
#[btf_tracepoint(function = "sys_exit")]
fn probe_accept(context: BtfTracePointContext) -> i32 {
    let (syscall, descriptor) =
        (Typed(context.arg(0)).load::<u32>(Field::RegisterSyscall), context.arg::<i64>(1));
    if (syscall == layout(Field::AcceptSyscall) || syscall == layout(Field::Accept4Syscall))
        && descriptor >= 0
    {
        let sock = socket_of(descriptor as u32).follow(Field::SocketSock);
        if sock.get::<u16>(Field::SockProtocol) == u16::from(TCP)
            && servers::may_serve(sock.get(Field::SockPortNumber))
        {
            servers::accepted(sock);
        }
    }
    0
}

/// Holds `probe_examine`. A socket's own filter counts against `optmem_max`, which before 6.8 is 20 KiB.
#[map]
static EXAMINER: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// Zero bytes go to the socket, so that no token is ever copied.
const NO_BYTES: i64 = 0;

#[socket_filter]
fn probe_uplink(context: SkBuffContext) -> i64 {
    if exits::may_matter::<{ exits::EITHER_WAY }>(context.as_ptr().cast()) {
        // SAFETY: nothing is held that the other program would have to give back.
        unsafe { EXAMINER.tail_call(&context, 0) };
    }
    NO_BYTES
}

#[socket_filter]
fn probe_examine(context: SkBuffContext) -> i64 {
    exits::look_closer::<{ exits::EITHER_WAY }>(context.as_ptr().cast());
    NO_BYTES
}

#[socket_filter]
fn probe_notice(context: SkBuffContext) -> i64 {
    authors::note(&context)
}

/// No verdict: whatever else is attached runs as it would without us.
const TCX_NEXT: i32 = -1;

#[classifier]
fn probe_egress(context: TcContext) -> i32 {
    exits::crossed::<{ exits::OUTWARD }>(context.as_ptr().cast());
    TCX_NEXT
}

#[classifier]
fn probe_ingress(context: TcContext) -> i32 {
    exits::crossed::<{ exits::INWARD }>(context.as_ptr().cast());
    TCX_NEXT
}

/// `connect` is hooked for TCP and for UDP, and aya attaches a tracing program only once.
macro_rules! connect_hooks {
    ($entry:ident, $exit:ident) => {
        #[fentry]
        fn $entry(context: FEntryContext) -> i32 {
            connect::dialling(Pointer::opaque(context.arg(0)), &Pointer::opaque(context.arg(1)).read());
            0
        }

        #[fexit]
        fn $exit(context: FExitContext) -> i32 {
            connect::returned(context.arg(4));
            0
        }
    };
}

connect_hooks!(probe_tcp_dial, probe_tcp_done);
connect_hooks!(probe_udp_dial, probe_udp_done);

#[fentry]
fn probe_syn(context: FEntryContext) -> i32 {
    connect::sending_syn(Pointer::opaque(context.arg(0)));
    0
}

#[fentry]
fn probe_send4(context: FEntryContext) -> i32 {
    datagrams::entering_function(Pointer::opaque(context.arg(1)));
    0
}

#[fentry]
fn probe_send6(context: FEntryContext) -> i32 {
    datagrams::entering_function(Pointer::opaque(context.arg(1)));
    0
}

// The same steps as kprobes, for kernels without fentry (arm64 before 6.0). The offsets of the
// registers come from the loader, so that one object serves every architecture.

fn registers(context: &impl EbpfContext) -> Pointer {
    Pointer::opaque(context.as_ptr() as u64)
}

#[kprobe]
fn probe_k_dial(context: ProbeContext) -> u32 {
    let registers = registers(&context);
    connect::dialling(registers.follow(Field::RegisterArg0), &registers.follow(Field::RegisterArg1).read());
    0
}

#[kprobe]
fn probe_k_syn(context: ProbeContext) -> u32 {
    connect::sending_syn(registers(&context).follow(Field::RegisterArg0));
    0
}

#[kretprobe]
fn probe_k_done(context: RetProbeContext) -> u32 {
    connect::returned(registers(&context).get(Field::RegisterReturn));
    0
}

#[kprobe]
fn probe_k_send(context: ProbeContext) -> u32 {
    datagrams::entering_function(registers(&context).follow(Field::RegisterArg1));
    0
}

// And as tracepoints, for kernels that allow neither. Two of them run for every system call, so they are
// attached only where they are worth that.

#[btf_tracepoint(function = "sys_enter")]
fn probe_t_dial(context: BtfTracePointContext) -> i32 {
    let syscall: u64 = context.arg(1);
    if syscall == u64::from(layout(Field::ConnectSyscall)) {
        connect::entering_syscall(Pointer::opaque(context.arg(0)));
    } else if datagrams::is_sending(syscall) {
        datagrams::entering_syscall(syscall, Pointer::opaque(context.arg(0)));
    }
    0
}

/// Stands in for `probe_state`, since a second program on one tracepoint costs more than both do.
#[btf_tracepoint(function = "inet_sock_set_state")]
fn probe_t_state(context: BtfTracePointContext) -> i32 {
    if context.arg::<u32>(2) == u32::from(SYN_SENT) {
        connect::about_to_send_syn(Typed(context.arg(0)));
    }
    tcp::state_changed(Typed(context.arg(0)), context.arg(1), context.arg(2));
    0
}

#[btf_tracepoint(function = "tcp_destroy_sock")]
fn probe_t_close(context: BtfTracePointContext) -> i32 {
    let sock = Typed(context.arg(0));
    if sock.load::<u16>(Field::SockRemotePort) == 0 && sock.get::<u32>(Field::TcpWriteSeq) == 0 {
        connect::closing_unconnected(sock.opaque());
    }
    0
}

#[btf_tracepoint(function = "sys_exit")]
fn probe_t_done(context: BtfTracePointContext) -> i32 {
    if Typed(context.arg(0)).load::<u32>(Field::RegisterSyscall) == layout(Field::ConnectSyscall) {
        connect::returned(context.arg::<i64>(1) as i32);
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
