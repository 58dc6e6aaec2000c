//! What the kernel's drop reasons mean, by family, for the drops that have no cause of their own.

pub struct DropReason {
    pub meaning: &'static str,
    /// Where to look.
    pub advice: &'static str,
}

/// The names of a family, its meaning and its advice. A name that ends in `*` is a prefix. The first fit counts.
const FAMILIES: &[(&str, &str, &str)] = &[
    (
        "NETFILTER_DROP",
        "a netfilter hook discarded it",
        "List the rules with `nft list ruleset` and `iptables-legacy-save`, and conntrack's counters with \
         `conntrack -S`. A rule that has gone since would look like this too.",
    ),
    (
        "NO_SOCKET SOCKET_CLOSE",
        "no open socket took it",
        "See with `ss -anp` what has that address and port.",
    ),
    (
        "TCP_LISTEN_OVERFLOW",
        "the server's queue of connections to accept is full",
        "The server hangs or is overloaded. `ss -lnt` in its namespace shows the queue and its limit.",
    ),
    (
        "SOCKET_RCVBUFF SOCKET_BACKLOG TCP_ZEROWINDOW TCP_OFO_DROP TCP_OFO_QUEUE_PRUNE",
        "the receiving socket's buffer is full",
        "The receiver reads too slowly. Look for CPU throttling of its pod, and at its buffers with `ss -amn`.",
    ),
    (
        "PROTO_MEM NOMEM PFMEMALLOC SKB_RX_HEADROOM",
        "the kernel had no memory for it",
        "Compare /proc/net/sockstat with net.ipv4.tcp_mem and udp_mem, and look for memory pressure on the \
         node and in the pod's cgroup.",
    ),
    (
        "IP_CSUM TCP_CSUM UDP_CSUM ICMP_CSUM SKB_CSUM",
        "its checksum is wrong",
        "Something on the way changes packets and not their checksums. Suspect checksum offload on a tunnel or \
         NIC of the sender (`ethtool -k`), and tc programs that rewrite addresses.",
    ),
    (
        "SOCKET_FILTER BPF_CGROUP_EGRESS",
        "a BPF program on the socket or on its cgroup refused it",
        "`ss -a --bpf` shows a socket's own filter, and `bpftool cgroup tree` those of cgroups. systemd's \
         IPAddressDeny= and some policy agents attach the latter.",
    ),
    ("XDP", "an XDP program on the device dropped it", "`ip link show` names the program, and so its owner."),
    (
        "SECURITY_HOOK",
        "a security module refused it",
        "Look for SELinux, AppArmor or Smack denials in the audit log.",
    ),
    (
        "XFRM_POLICY PSP_*",
        "IPsec's or PSP's check of its policies refused it",
        "List the policies with `ip xfrm policy`, and the errors in /proc/net/xfrm_stat.",
    ),
    (
        "TCP_MD5* TCP_AO* TCP_AUTH_HDR",
        "its TCP signature is missing, unexpected or wrong",
        "Give both ends the same TCP-MD5 or TCP-AO key, or none. NAT breaks both.",
    ),
    (
        "TCP_MINTTL",
        "its TTL is below the least that the socket takes",
        "The server sets IP_MINTTL, so that only its direct neighbours reach it. Change that in the server.",
    ),
    (
        "TCP_*",
        "it does not fit the state of its connection",
        "If that goes on, two clients share an address and port behind a NAT, or something on the way rewrites \
         sequence numbers or timestamps. `nstat` counts each kind.",
    ),
    (
        "OTHERHOST UNICAST_IN_L2_MULTICAST IPV6_NDISC_NS_OTHERHOST",
        "its frame is not addressed to the device that received it",
        "The sender has a wrong MAC for this device. Compare its `ip neigh` with `ip link` here.",
    ),
    (
        "IP_RPFILTER",
        "routing did not accept its source address",
        "Compare `ip route get` for its source with the interface that it came in by, and with the receiver's \
         own addresses.",
    ),
    (
        "IP_LOCAL_SOURCE IP_INVALID_SOURCE",
        "its source is an address that cannot come from outside, such as one of the receiver's own",
        "Find the NAT rule or the duplicate address that gave it that source. `ip route show table local` \
         lists the receiver's own.",
    ),
    (
        "IP_INVALID_DEST",
        "its destination is zero, or its route is of a type that is not forwarded",
        "Find the NAT rule that sends it there, or that route.",
    ),
    (
        "IP_LOCALNET",
        "it has a loopback address, which is not routed",
        "Find the NAT rule that sends it there. Have the server listen on a real address instead.",
    ),
    (
        "IP_INADDRERRORS IP_INNOROUTES IP_OUTNOROUTES",
        "routing found no way for it",
        "Ask `ip route get` with its addresses and its interface, and read `ip rule`.",
    ),
    (
        "IP_INHDR IP_TTL_EXCEEDED",
        "its TTL ran out, or its IP header is not valid",
        "With a TTL of 1, look for a routing loop or a rule that sets the TTL. The path shows each step's TTL.",
    ),
    (
        "NEIGH_* ARP_PVLAN_DISABLE IPV6_NDISC_*",
        "the next hop's MAC address was not resolved",
        "`ip neigh` shows the state of the entry, and `dmesg` a table that is full.",
    ),
    (
        "IPV6DISABLED",
        "IPv6 is turned off on the device",
        "Read net.ipv6.conf.DEVICE.disable_ipv6, and find the file in /etc/sysctl.d that sets it.",
    ),
    (
        "PKT_TOO_BIG FRAG_* DUP_FRAG",
        "it is too large for a link, or its fragments could not be put together",
        "Compare the MTUs along the path, and look for a firewall that drops fragments.",
    ),
    (
        "TC_*",
        "a tc filter dropped it, or sent it to a chain that does not exist or loops",
        "`tc filter show` and `bpftool net` list the device's filters and programs.",
    ),
    (
        "QDISC_* CAKE_* FQ_* DUALPI2_*",
        "the device's queueing discipline had no room for it",
        "`tc -s qdisc` shows its limits and its drops.",
    ),
    (
        "CPU_BACKLOG FULL_RING MACVLAN_BROADCAST_BACKLOG IPVLAN_MULTICAST_BACKLOG",
        "packets come faster than a CPU or a device's reader takes them",
        "The second column of /proc/net/softnet_stat and `ip -s link` count such drops. Look for a CPU that is \
         busy with interrupts, or a VPN's process that hangs.",
    ),
    (
        "DEV_READY QUEUE_PURGE NO_TX_TARGET",
        "the device is down or being reset, or has nowhere to send it",
        "See with `ip link` that it has a carrier, and with `bridge fdb` that a tunnel or bridge knows the peer.",
    ),
    (
        "VXLAN_* TUNNEL_TXINFO IP_TUNNEL_ECN LOCAL_MAC",
        "the tunnel cannot carry it: its id, its header or its MAC does not fit",
        "Compare `ip -d link` and `bridge fdb` for the tunnel on both nodes. Nodes from one image may share a MAC.",
    ),
    (
        "BRIDGE_INGRESS_STP_STATE MAC_*",
        "the bridge does not forward it: the port is blocked, or the frame's MAC is not valid",
        "`bridge link` shows the port's state. With STP on, a new port waits for half a minute.",
    ),
    (
        "RECURSION_LIMIT",
        "it went through devices or redirects in a loop",
        "Look for a tunnel whose own packets are routed into it, and for tc redirects that point at each other.",
    ),
    (
        "TAP_*",
        "a filter on the tun or tap device refused it",
        "The VPN or virtual machine that owns the device set that filter.",
    ),
    (
        "SKB_GSO_SEG SKB_BAD_GSO",
        "a large packet could not be cut into segments",
        "Compare the segmentation offloads of the devices on its path with `ethtool -k`.",
    ),
    (
        "PKT_TOO_SMALL HDR_TRUNC DEV_HDR SKB_UCOPY_FAULT IPV6_BAD_EXTHDR IPV6_TOO_MANY_EXTHDRS",
        "it is cut short, or its headers are malformed",
        "Suspect whatever wraps or rewrites packets before this point: a tunnel, a tc program or a driver.",
    ),
    (
        "IP_NOPROTO UNHANDLED_PROTO INVALID_PROTO",
        "nothing here handles its protocol",
        "If it came through a tunnel or a VLAN, see that this end has the module and the device for it.",
    ),
    (
        "PACKET_SOCK_ERROR UNIX_* CAN_* CANFD_* CANXL_*",
        "a socket of another family discarded it",
        "That is a copy, such as a sniffer's. If the request failed, the loss is elsewhere.",
    ),
];

/// `name` is an `skb_drop_reason` without its prefix.
pub fn drop_reason(name: &str) -> Option<DropReason> {
    let fits =
        |pattern: &str| pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix));
    let (_, meaning, advice) = FAMILIES.iter().find(|(names, ..)| names.split(' ').any(fits))?;
    Some(DropReason { meaning, advice })
}
