//! Rust has no CO-RE, so userspace finds these numbers in the running kernel's BTF and writes them to
//! the read-only global `LAYOUT`. The verifier then treats them as constants.

/// Stands for a field that this kernel does not have.
pub const ABSENT: u32 = u32::MAX;

/// Where the number of a [`Field`] comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The offset of a dotted path within a struct, which the programs cannot do without.
    Required(&'static str, &'static str),
    /// The same, for a field that only adds detail.
    Optional(&'static str, &'static str),
    /// The offset in bits of a struct's one-bit member, which only adds detail.
    Bit(&'static str, &'static str),
    /// The size of a struct.
    Size(&'static str),
    /// The value of an enumerator.
    Enumerator(&'static str, &'static str),
    /// Not in BTF as such: the loader works it out.
    Loader,
}

macro_rules! fields {
    ($($name:ident = $source:expr,)*) => {
        /// An index into `LAYOUT`.
        #[derive(Clone, Copy, Debug)]
        pub enum Field {
            $(#[doc = concat!("`", stringify!($source), "`")] $name,)*
        }

        /// The source of each [`Field`], in order.
        pub const SOURCES: &[Source] = {
            use Source::*;
            &[$($source,)*]
        };
    };
}

fields! {
    SkbHead = Required("sk_buff", "head"),
    SkbData = Required("sk_buff", "data"),
    SkbLength = Required("sk_buff", "len"),
    SkbTail = Required("sk_buff", "tail"),
    SkbNetworkHeader = Required("sk_buff", "network_header"),
    SkbMacHeader = Required("sk_buff", "mac_header"),
    SkbProtocol = Required("sk_buff", "protocol"),
    SkbDevice = Required("sk_buff", "dev"),
    SkbSocket = Required("sk_buff", "sk"),
    SkbIngress = Required("sk_buff", "skb_iif"),
    SkbMark = Required("sk_buff", "mark"),
    SkbRoute = Required("sk_buff", "_skb_refdst"),
    SkbControl = Optional("sk_buff", "cb"),
    SkbConntrack = Optional("sk_buff", "_nfct"),
    RouteDevice = Required("dst_entry", "dev"),
    DeviceIndex = Required("net_device", "ifindex"),
    DeviceName = Required("net_device", "name"),
    DeviceNet = Required("net_device", "nd_net.net"),
    DeviceSize = Size("net_device"),
    NetInode = Required("net", "ns.inum"),
    NetSalt = Optional("net", "hash_mix"),
    SocketSock = Required("socket", "sk"),
    SockNet = Required("sock_common", "skc_net.net"),
    SockFamily = Required("sock_common", "skc_family"),
    SockState = Required("sock_common", "skc_state"),
    SockRemotePort = Required("sock_common", "skc_dport"),
    SockPortNumber = Required("sock_common", "skc_num"),
    SockRemote4 = Required("sock_common", "skc_daddr"),
    SockRemote6 = Optional("sock_common", "skc_v6_daddr"),
    SockLocal6 = Optional("sock_common", "skc_v6_rcv_saddr"),
    SockLocal4 = Required("inet_sock", "inet_saddr"),
    SockLocalPort = Required("inet_sock", "inet_sport"),
    SockProtocol = Required("sock", "sk_protocol"),
    SockError = Required("sock", "sk_err"),
    SockShutdown = Required("sock", "sk_shutdown"),
    SockCgroup = Optional("sock", "sk_cgrp_data"),
    SockFlow4 = Optional("inet_sock", "cork.fl.u.ip4.daddr"),
    SockFlow4Port = Optional("inet_sock", "cork.fl.u.ip4.uli.ports.dport"),
    SockFlow6Port = Optional("inet_sock", "cork.fl.u.ip6.uli.ports.dport"),
    TcpWriteSeq = Required("tcp_sock", "write_seq"),
    TcpUnacked = Required("tcp_sock", "snd_una"),
    TcpSendNext = Required("tcp_sock", "snd_nxt"),
    TcpReceiveNext = Required("tcp_sock", "rcv_nxt"),
    TcpBytesSent = Required("tcp_sock", "bytes_sent"),
    TcpBytesReceived = Required("tcp_sock", "bytes_received"),
    TcpBytesAcked = Required("tcp_sock", "bytes_acked"),
    TcpFlightStart = Required("tcp_sock", "first_tx_mstamp"),
    TcpSendWindow = Required("tcp_sock", "snd_wnd"),
    TcpSegmentSize = Required("tcp_sock", "mss_cache"),
    TcpLeastRoundTrips = Required("tcp_sock", "rtt_min"),
    TcpOutOfOrder = Required("tcp_sock", "out_of_order_queue.rb_node"),
    TcpFastOpenConnect = Bit("tcp_sock", "fastopen_connect"),
    TcpTimeouts = Required("inet_connection_sock", "icsk_retransmits"),
    TcpLastAck = Required("tcp_sock", "rcv_tstamp"),
    TcpLastData = Required("inet_connection_sock", "icsk_ack.lrcvtime"),
    EntryTuples = Optional("nf_conn", "tuplehash"),
    EntryStatus = Optional("nf_conn", "status"),
    TupleSize = Size("nf_conntrack_tuple_hash"),
    TupleFamily = Optional("nf_conntrack_tuple_hash", "tuple.src.l3num"),
    TupleSource = Optional("nf_conntrack_tuple_hash", "tuple.src.u3"),
    TupleSourcePort = Optional("nf_conntrack_tuple_hash", "tuple.src.u"),
    TupleDestination = Optional("nf_conntrack_tuple_hash", "tuple.dst.u3"),
    TupleDestinationPort = Optional("nf_conntrack_tuple_hash", "tuple.dst.u"),
    TupleProtocol = Optional("nf_conntrack_tuple_hash", "tuple.dst.protonum"),
    TaskLeader = Required("task_struct", "group_leader"),
    TaskName = Required("task_struct", "comm"),
    TaskParent = Required("task_struct", "real_parent"),
    TaskProcessId = Required("task_struct", "tgid"),
    TaskMemory = Required("task_struct", "mm"),
    TaskNamespaces = Required("task_struct", "nsproxy"),
    NamespacesNet = Required("nsproxy", "net_ns"),
    TaskFiles = Required("task_struct", "files"),
    FilesTable = Required("files_struct", "fdt"),
    TableFiles = Required("fdtable", "fd"),
    FileSocket = Required("file", "private_data"),
    TaskGroup = Optional("task_struct", "sched_task_group"),
    GroupThrottled = Optional("task_group", "cfs_bandwidth.throttled_time"),
    TaskCgroups = Optional("task_struct", "cgroups"),
    CgroupsUnified = Optional("css_set", "dfl_cgrp"),
    CgroupsControllers = Optional("css_set", "subsys"),
    ControllerCgroup = Optional("cgroup_subsys_state", "cgroup"),
    CgroupParent = Optional("cgroup", "self.parent"),
    CgroupNode = Optional("cgroup", "kn"),
    NodeName = Optional("kernfs_node", "name"),
    MemoryController = Enumerator("cgroup_subsys_id", "memory_cgrp_id"),
    PidsController = Enumerator("cgroup_subsys_id", "pids_cgrp_id"),
    DirectReads = Enumerator("bpf_features", "BPF_FEAT_RDONLY_CAST_TO_VOID"),
    TypedTask = Enumerator("bpf_func_id", "BPF_FUNC_get_current_task_btf"),
    HasRanges = Loader,
    HasInbound = Loader,
    SlowMicros = Loader,
    StallJiffies = Loader,
    HasDropReason = Loader,
    RegisterArg0 = Loader,
    RegisterArg1 = Loader,
    RegisterArg4 = Loader,
    RegisterReturn = Loader,
    RegisterSyscall = Loader,
    ConnectSyscall = Loader,
    AcceptSyscall = Loader,
    Accept4Syscall = Loader,
    SendtoSyscall = Loader,
    SendmsgSyscall = Loader,
    SendmmsgSyscall = Loader,
    PidNamespaceDevice = Loader,
    PidNamespaceInode = Loader,
}

/// The value of `LAYOUT`.
pub type Layout = [u32; SOURCES.len()];
