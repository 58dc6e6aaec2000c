//! A cause is how a request died, on any distro.
//!
//! Each has its id, its details (those after `;` may be left out), its verdict, its background and its fix.

use std::net::{IpAddr, SocketAddr};

use probe_netfilter::chains::{Action, Backend, Hook};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Sentence, catalog::causes};
use crate::timing::{Share, Stage};

causes! {
    ImdsHopLimit "imds-hop-limit" (arrived_ttl: u8, needed_hop_limit: u8; fell_back_to_v1: bool) {
        "The IMDSv2 token reply runs out of TTL before it reaches the client.",
        "EC2 sends the token reply, and only that, with the instance's hop limit as its TTL. Each \
         routed namespace between the uplink and the client takes one off. The handshake arrives, so a \
         connect-only test passes. Where tokens are optional, SDKs wait and then fall back to IMDSv1: \
         slow rather than broken. probe sees the reply expire, and counts the hops on packets that \
         got through.",
        "A low limit is often deliberate: raising it exposes the node's role to every pod. Either give the \
         pod its own role with IRSA or EKS Pod Identity (they replace only credentials: pass the region \
         and the VPC as flags), or raise the limit. New nodes take it from \
         instanceMetadata.httpPutResponseHopLimit (kops), metadataOptions.httpPutResponseHopLimit \
         (Karpenter), disablePodIMDS: false (eksctl, which gives 2) or \
         MetadataOptions.HttpPutResponseHopLimit (launch template)."
    }
    ImdsTokenRequired "imds-token-required" () {
        "The client asks without a token (IMDSv1), and IMDS demands one.",
        "IMDS answered 401 to a request without a token, no token reply had been lost before, and \
        the client did not go on to fetch a token.",
        "Upgrade the client's AWS SDK, or make the script fetch a token with PUT /latest/api/token \
        first. Keep tokens required: they protect the node's role against request forgery."
    }
    ImdsTokenRejected "imds-token-rejected" () {
        "The client sent an IMDSv2 token, and IMDS did not accept it.",
        "IMDS answered 401 to a request that had the token's header, and the client did not go on to \
        fetch a new one. probe sees that the header is there, never its value.",
        "The token may have expired, or be another instance's. Make the client fetch a new one when it \
        gets 401; restarting it does that once."
    }
    ImdsRefused "imds-refused" (status: u16) {
        "IMDS answers, but refuses the request.",
        "403 means that the endpoint is turned off, 400 that the request is malformed, and 429 or 503 \
         that IMDS is throttling. A 404 is an ordinary answer. Only replies that arrive at an uplink \
         count, so a local proxy's errors are never blamed on IMDS.",
        "For 403, see whether the instance's metadata endpoint was turned off on purpose. For 429 or \
        503, make the client cache its token and credentials, and back off. For 400, mend the \
        client's token request."
    }
    ImdsRedirectDead "imds-redirect-dead" (endpoint: SocketAddr) {
        "A NAT rule sends IMDS traffic to a port of this node that refuses it.",
        "Agents such as kube2iam and kiam redirect IMDS to their own port, and the rule stays when \
         the agent goes. probe sees the translated SYN find no socket.",
        "Start the agent that the rule belongs to. Deleting its rule gives every pod the node's own role, so do that only \
        if the agent was removed on purpose."
    }
    VethMacStale "veth-mac-stale" (interface: String) {
        "The pod sends to a MAC address that the other end of its link does not have, so every packet is discarded.",
        "Some CNIs pin the MAC of the veth's host end in the pod, as a permanent neighbour entry. If \
         that MAC changes afterwards, the node takes the pod's frames for another host's. tcpdump \
         shows the SYN; conntrack and iptables never see it.",
        "Correct the pod's neighbour entry. If it was right once, stop whatever changes the MACs of new veths."
    }
    TunnelMacStale "tunnel-mac-stale" (interface: String) {
        "Other nodes send to a MAC address that the tunnel device does not have.",
        "An overlay's agent publishes the MAC of its VXLAN device once. If that changes afterwards, \
        the node unwraps its peers' packets and takes them for another host's.",
        "Restart the CNI's agent on this node, so that it publishes the present MAC. Setting the old \
        one by hand would wipe the device's neighbour entries."
    }
    AddressDuplicate "address-duplicate" (other_pod: Option<String>, other_interface: String) {
        "Two pods on this node have the same address, and the other one gets the replies.",
        "The CNI's address management forgot a pod, usually across a restart of its agent, and gave \
        the address out again.",
        "Recreate both pods, one after the other: removing either also removes the address's route. \
        Then read the log of the CNI's agent for why it reused the address."
    }
    VethDown "veth-down" (interface: String) {
        "The host end of the pod's veth is down, or off its bridge.",
        "The pod's interface has no carrier, so its packets die before they leave it. A device that \
         goes down also loses its routes.",
        "Bring the veth up again or recreate the pod, and stop whatever takes it down."
    }
    ForwardingDisabled "forwarding-disabled" (interface: String) {
        "IP forwarding is off, so the packet is not passed on.",
        "For IPv4, the setting of the interface that the packet came in by decides, so requests may \
         pass while replies die. For IPv6, net.ipv6.conf.all.forwarding decides.",
        "Turn forwarding on, and keep it on with a file in /etc/sysctl.d that sorts last."
    }
    RpFilter "rp-filter" (interface: String) {
        "The reverse-path filter drops the packet: no route leads back to its sender by the interface that it came in by.",
        "Strict filtering breaks asymmetric routing, which is usual with several ENIs. The value in \
         force is the larger of `all` and the interface's own. IPv6 has no such setting.",
        "Make the filter loose on that interface, and keep it so in /etc/sysctl.d; or restore the \
         route or `ip rule` that made the paths symmetric."
    }
    NoRoute "no-route" (; endpoint: SocketAddr) {
        "There is no usable route to the packet's destination.",
        "The route is missing, or it is a blackhole, unreachable or prohibit route. In the client's \
         own namespace this shows only as a failed `connect`.",
        "Restore the missing route, and stop whatever removed it."
    }
    Misrouted "misrouted" (; interface: String, table: u32, missing_rule: String, local_on: String) {
        "A packet takes the wrong interface.",
        "Policy routing sends each pod's traffic through the ENI that owns its address. When a rule is lost \
         or shadowed, requests leave by another ENI and the VPC discards them, or replies go back out \
         instead of to the pod. A VPN's default route, on the node or in the pod, does the same, and so \
         does a local range that overlaps the network outside. probe names the rule and the table that won.",
        "Correct the route or the `ip rule` that decides its way, and stop whatever changes it."
    }
    NeighbourUnresolved "neighbour-unresolved" (; neighbour: IpAddr, interface: String, endpoint: SocketAddr) {
        "The next hop's MAC address cannot be resolved.",
        "ARP or NDP got no answer, or the neighbour table is full. The kernel takes 3 s to give up, so \
         probe also accepts an entry that is still incomplete at the time-out.",
        "Nothing on that link answers for the address: bring the host back, or correct the endpoint or \
        the route."
    }
    MtuBlackhole "mtu-blackhole" (; missing_bytes: u32) {
        "The handshake passes, but full-size packets never arrive.",
        "Some link has a smaller MTU than both ends assume, and the ICMP error that would tell them \
         is lost or never sent. TLS then hangs at the certificate. probe sees a hole of whole segments \
         that is never filled, or the oversized packet's drop.",
        "Set the CNI's MTU to the path's, or let ICMP \"fragmentation needed\" and \"packet too big\" \
         through. Clamping the segment size works around it."
    }
    ServiceNotTranslated "service-not-translated" () {
        "The node does not translate the ClusterIP to an endpoint's address.",
        "kube-proxy or its replacement must turn a ClusterIP into an endpoint's address. probe saw the \
         ClusterIP itself on an uplink, and no answer.",
        "Read the log of whatever implements Services on this node, and see that it runs. It must reach the API server by its real address, not by the ClusterIP."
    }
    ServiceNoEndpoints "service-no-endpoints" () {
        "The node knows no ready endpoint of the Service, so it rejects the connection.",
        "kube-proxy writes a reject rule or leaves the IPVS service empty; a socket load balancer \
         fails the `connect` itself.",
        "Find out why the Service's pods, or the API servers, are not ready. If they are, whatever implements \
         Services on this node has lost its watch: restart it."
    }
    ServiceRulesStale "service-rules-stale" (endpoint: SocketAddr; backend: Backend) {
        "The node sends the Service's traffic to an endpoint from rules that are out of date.",
        "The endpoint does not work, and the node's two netfilter backends disagree about it, or the \
        EndpointSlice lacks it, or kube-proxy has left its rules and does not run. In a rolling \
         update, the endpoint's pod may go before its rule does.",
        "Get kube-proxy running and in touch with the API server. After a change of its backend or \
        mode, drain and reboot the node: it does not clear the rules that it wrote before."
    }
    DnsAddressWrong "dns-address-wrong" (cluster_dns: IpAddr) {
        "Pods ask for DNS at an address that is no Service.",
        "The kubelet writes its clusterDNS into each pod's resolv.conf. Bootstrap scripts guess that \
        value, and guess wrong for an unusual Service range. kube-proxy serves kube-dns elsewhere.",
        "Set the kubelet's clusterDNS to the ClusterIP of kube-dns, restart the kubelet and recreate \
        the pods. Correct whatever bootstraps new nodes too."
    }
    HairpinBroken "hairpin-broken" (endpoint: SocketAddr; interface: String) {
        "NAT sends the pod's request back to that same pod, and it cannot get there.",
        "That needs SNAT, since a pod drops what comes from its own address. On a bridge, the pod's \
        port also needs hairpin mode.",
        "Turn hairpin on where Services are implemented: hairpinMode in the bridge plugin, or \
        --hairpin-mode for kube-router."
    }
    EndpointDead "endpoint-dead" (endpoint: SocketAddr) {
        "One endpoint of the Service is silent, while another answers.",
        "Connections are spread over the endpoints, so only some of them time out. Only an answer \
        from after the failure began counts.",
        "Repair that endpoint or the path to it, or remove it from the Service's EndpointSlice."
    }
    SnatMissing "snat-missing" (interface: String) {
        "The request leaves with the pod's own address, and nothing shows that the network knows it.",
        "Inferred: it left untranslated, its source is in no uplink's subnet, and no pod's own \
        address has been answered or called. Never claimed for a tunnel, towards another node's pods, \
        or where the host fails too.",
        "Turn on the CNI's masquerading (ipMasq, ip-masq-agent), or route the pod range in the network \
         outside. A firewall there that does not admit the pod range would look the same."
    }
    ReplyNotTranslated "reply-not-translated" () {
        "The reply skips reverse NAT, so the client gets it from an address that it never asked.",
        "When the client and the endpoint share a bridge, the reply is switched and not routed. Only \
         br_netfilter shows it to conntrack.",
        "Let the reply pass conntrack in the namespace that translated its request."
    }
    ConntrackFull "conntrack-full" (entries: u64, limit: u64) {
        "The conntrack table is full, so new connections are dropped.",
        "The drop looks like a firewall's. probe tells them apart: the packet has no entry, and the \
         table is at its limit or conntrack's own drop counter rose.",
        "Raise the limit (where kube-proxy runs, in its conntrack.maxPerCore too), and find what opens so many \
         connections."
    }
    ConntrackInsertFailed "conntrack-insert-failed" () {
        "Conntrack cannot insert the connection, since another one has the same tuple.",
        "Two connections were given the same source port by SNAT, in a race or because the range is \
         used up; or two DNS queries raced from one socket. The packet dies after every rule has \
         accepted it.",
        "Where SNAT gives the port, give it the whole range and --random-fully. Where DNS queries race, \
         use NodeLocal DNSCache or the resolver option single-request-reopen."
    }
    ConntrackInvalid "conntrack-invalid" () {
        "Conntrack calls the packet INVALID, and so it is dropped or reset.",
        "Conntrack saw only one direction (a NOTRACK rule, an asymmetric route), lost the entry, or \
         found the segment outside the window. Untracked packets are not INVALID.",
        "Let conntrack see both directions or neither. For segments outside the window, set \
         net.netfilter.nf_conntrack_tcp_be_liberal=1."
    }
    ConntrackStale "conntrack-stale" (endpoint: SocketAddr) {
        "An old conntrack entry pins this flow to a destination that today's rules no longer give.",
        "NAT rules are consulted only for a flow's first packet. A client that keeps sending from one \
         port keeps the old entry alive, while a fresh socket works.",
        "Delete the entry, or restart the client."
    }
    FirewallDrop "firewall-drop" (
        backend: Backend, table: String, hook: Hook, chain: String;
        rule: String, rule_chain: String, comment: Option<String>, policy: Action, candidates: Vec<Sentence>,
        queue: Option<u16>
    ) {
        "A firewall rule or policy drops the packet.",
        "The kernel shows the drop and its hook. probe then reads that hook's chains from both \
         netfilter backends and walks them with the packet. Where a match cannot be decided (a rate \
        limit, an owner) and more than one rule remains, they are listed as candidates. A queue's \
        listener and a missing transparent proxy count too.",
        "Allow the traffic in whatever manages that chain. probe opens only what fell through to a \
        default; it never goes around a rule that singles the packet out."
    }
    TcDrop "tc-drop" (interface: String; programs: Vec<String>, qdisc: String) {
        "A tc program or queueing discipline on the interface drops the packet.",
        "Cilium, Calico's eBPF mode and the AWS network policy agent enforce NetworkPolicy there. probe \
        names those, gives Cilium's own reason, and with credentials says which policy denies the request. \
        The CNI's bandwidth plugin limits a pod with a tbf qdisc.",
        "If the program enforces NetworkPolicy, allow the traffic there. If its owner is gone, remove \
        the filter."
    }
    PolicyOutOfSync "policy-out-of-sync" (allowed_by: String) {
        "The dataplane drops the packet by policy, although the NetworkPolicies allow it.",
        "The dataplane puts the drop down to policy, a NetworkPolicy isolates the pod, and one of its rules \
        allows the request. Inferred, since probe does not read admin policies or the dataplane's own kinds.",
        "If a policy or a label has just changed, wait some seconds. Otherwise the agent on this node is \
        behind the API server: read its log, and restart it. A policy of another kind may also come first."
    }
    XfrmDrop "xfrm-drop" (policy: String) {
        "An IPsec policy covers the packet, and has no keys for it or refuses it.",
        "Policies stay in the kernel when the program that made them goes, as after a change of the \
        CNI's backend. probe quotes the policy, and never reads keys.",
        "If this traffic is meant to be encrypted, get the IPsec daemon to negotiate keys. If the policy \
        is a leftover, drain and reboot the node. Removing it sends the traffic in the clear."
    }
    NoReply "no-reply" (endpoint: SocketAddr; interface: String, tunnel_peer: IpAddr, tunnel_port: u16) {
        "The request leaves the node, and nothing comes back.",
        "Inferred from seeing it leave, with nothing odd in its trail and no events lost. A security group, a network ACL, a VPC route and a dead peer all look the \
        same from here. On EC2, --aws tells them apart.",
        "The node cannot see where it was lost. Check the firewalls and routes between these \
         addresses, and that the peer is up."
    }
    LostBetweenNodes "lost-between-nodes" (from_node: String, to_node: String, endpoint: SocketAddr; tunnel_port: u16) {
        "The packet leaves one node, and never reaches the other.",
        "From the joined recordings of both. It is claimed only where the other node is known to have been \
         recording then, with no event lost. What lies between them dropped it, or else an XDP program did.",
        "Check the security groups, network ACLs and routes between the two nodes, in that direction. Neither \
         node's own firewall is at fault."
    }
    SecurityGroup "security-group" (endpoint: SocketAddr, groups: Vec<String>, direction: &'static str) {
        "No security group of an interface on the way has a rule for the packet.",
        "Only with --aws. Groups see the packet as it left the node: after SNAT, and of a tunnel only \
         the outer header. A rule that names a group admits the private addresses of that group's \
         interfaces, and not what those forward.",
        "If it should be allowed, add the rule wherever that group is managed, or the next apply may \
         remove it."
    }
    NetworkAcl "network-acl" (endpoint: SocketAddr, acl: String, rule: u16, direction: &'static str) {
        "A subnet's network ACL denies the packet.",
        "Only with --aws. The lowest rule that matches decides, and the last one, * or 32767, denies the \
         rest. An ACL keeps no state, so a reply needs a rule of its own for the client's ports.",
        "If it should be allowed, change the ACL wherever that is managed."
    }
    VpcRoute "vpc-route" (endpoint: SocketAddr, route_table: String) {
        "A route table of the VPC does not take the packet where it must go.",
        "Only with --aws. The table has no route, or the route's target is gone, or it leads to an \
         internet gateway without a public address, or a reply cannot come back. A subnet with no table \
         of its own uses the main one.",
        "Give that table a route that leads there, or associate the subnet with the table that was meant."
    }
    SourceDestCheck "source-dest-check" (endpoint: SocketAddr, eni: String) {
        "EC2 discards the packet, since its address is not one of the interface's own.",
        "Only with --aws. With the source/destination check on, an interface sends and receives only \
         for its own addresses and prefixes. A CNI that routes pod ranges to nodes needs it off.",
        "Turn the check off on every node, and have new nodes do so as they start: a launch template \
         has no setting for it."
    }
    AllowanceExceeded "allowance-exceeded" (counter: String) {
        "The instance is over an EC2 network allowance, so the hypervisor drops its packets.",
        "Nothing came back, and meanwhile one of ENA's allowance counters rose. IMDS, the VPC resolver \
         and NTP share 1,024 packets a second.",
        "For the link-local allowance, cache DNS on the node and find what polls IMDS. For the \
         conntrack allowance, use fewer connections or a larger instance."
    }
    ConnectionRefused "connection-refused" (; endpoint: SocketAddr) {
        "The packet arrives, and the other end refuses it.",
        "The endpoint answered with a reset or an ICMP error, or nothing listens at a node-local \
         address.",
        "Start the server at that address, or correct whatever sends the client there."
    }
    ConnectionStalled "connection-stalled" (idle_seconds: u64) {
        "An established connection has gone dead: what the client sends is not acknowledged.",
        "The server was replaced without a reset, or a load balancer or NAT gateway forgot an idle \
         flow. The client may wait for 15 minutes.",
        "Restart the client for now. If its connections idle, keep its keepalive interval below the \
         path's idle time-out; for HTTP/2, turn on health checks."
    }
    SidecarBlocked "sidecar-blocked" (proxy: Option<SocketAddr>) {
        "A rule inside the pod redirects the connection to a port of its own, where no proxy serves it.",
        "Init containers and early starters meet the redirect before the proxy listens. Where the \
         proxy does connect onward, only that leg is judged.",
        "Start the proxy first (a native sidecar, or holdApplicationUntilProxyStarts), or exempt the \
         address (traffic.sidecar.istio.io/excludeOutboundIPRanges, \
         config.linkerd.io/skip-outbound-ports)."
    }
    DnsServerError "dns-server-error" (rcode: u8; upstream: SocketAddr) {
        "The resolver is reachable, but answers with an error.",
        "It answered SERVFAIL or REFUSED. NXDOMAIN is an ordinary answer. Where the resolver is on this \
         node, probe names the upstream server that failed it meanwhile.",
        "Read the resolver's log. Often it cannot reach its upstream servers or the API server."
    }
    NameNotFound "name-not-found" (name: String, resolver: SocketAddr) {
        "The client's resolver works, and knows no address for the target's name.",
        "`check` looks a host name up as each client would: in its hosts file, then at its resolver with \
         each of its search domains. Every answer was NXDOMAIN, or had no address of the client's families.",
        "Correct the name. A Service of another namespace needs that in its name; a private zone must be \
         attached to this network, or forwarded by the cluster's resolver."
    }
    AnswerLate "answer-late" (endpoint: SocketAddr, delay_seconds: f64; rcode: u8) {
        "The answer came after the client had given up.",
        "The path works both ways. A resolver often waits for a dead upstream for longer than its \
        client waits. A client that leaves sooner than --timeout has cancelled, which is no finding.",
        "Find out what the server waits for: for a resolver, usually its upstream servers. A longer \
        time-out in the client only hides that."
    }
    ServerSilent "server-silent" (; upstream: SocketAddr) {
        "The request reaches the server, and no answer comes from it.",
        "The server acknowledged the request, or its socket on this node took it. An API server gets 10 s unless the client gives up \
         first, and an idle watch does not count. A plain TCP target may speak only when it likes, so there \
         only a SYN counts that reached it on this node.",
        "Look at the server: it may hang, or wait for something else."
    }
    PortsExhausted "ports-exhausted" (first_port: u16, last_port: u16, in_use: u32) {
        "The client's namespace has no source port left for this destination.",
        "`connect` takes a port from net.ipv4.ip_local_port_range that is not reserved, and that no \
         socket uses for the same destination. It fails with EADDRNOTAVAIL, and no packet is sent.",
        "Make the client reuse or close its connections, or give its namespace more ports."
    }
    AcceptQueueFull "accept-queue-full" (endpoint: SocketAddr; queued: u32, limit: u32) {
        "The server's queue of connections to accept is full, so its kernel ignores the SYN.",
        "The server calls `accept` too slowly for its backlog, which is the smaller of what it gave \
         `listen` and net.core.somaxconn. Seen only for a server on this node.",
        "Find out why the server accepts so slowly: it may hang, or be short of CPU. A larger backlog \
         only helps with bursts."
    }
    ConnectionReset "connection-reset" (endpoint: SocketAddr, idle_seconds: u64) {
        "A reset answers the next request on an established connection.",
        "A NAT gateway, a load balancer or a firewall forgot a connection that had idled, or the \
         server was replaced. A reset that follows an answer is only a rude goodbye, and no finding.",
        "If this follows pauses, keep the client's keepalive interval, or the time for which its pool \
         keeps an idle connection, below the path's idle time-out. Otherwise see whether the server restarted."
    }
    FragmentLost "fragment-lost" (endpoint: SocketAddr) {
        "The answer comes in fragments, and not all of them reach the client.",
        "A DNS answer that exceeds the MTU is fragmented. Only its first fragment has ports, so \
         firewalls and programs often drop the others. Where this node drops one, that drop is the cause instead.",
        "Let fragments through on the way, or keep answers below the MTU with an EDNS buffer size of 1232."
    }
    PathBroken "path-broken" (kind: String, zone: String, culprit: String) {
        "A rule or a setting on the packet's way turns it aside or stops it.",
        "For a culprit that fits no other cause. probe rebuilds each decision that the kernel made for \
         the request and its reply, and quotes the one that turned the packet from a working way.",
        "Find out who made that rule or setting, and undo it there if it is not meant."
    }
    KernelDrop "kernel-drop" (reason: Option<String>, location: Option<String>) {
        "The kernel discards the packet, and says why.",
        "For a drop reason that no other cause covers, such as a wrong checksum or a full socket \
        buffer, and for a drop whose details could not be read. The finding gives the reason's meaning.",
        "Each finding says where to look for its reason."
    }
    UnexplainedDrop "unexplained-drop" (reason: Option<String>, location: Option<String>) {
        "The kernel drops the packet, and gives no reason that this release knows.",
        "The reason, the location and the path are given as the kernel reported them.",
        "Look at the last device of the path, with `ip -s -d link` and `nstat`. A newer probe may know \
        the reason; if not, please report the case with a recording from --record."
    }
    Slow "slow" (stage: Stage, budget: Vec<Share>, total_ms: f64, slow_requests: u64, requests: u64) {
        "The request works, but takes longer than --slow allows.",
        "It is reported only under --slow. The kernel times each request from its first look-up, its \
        connect or its first byte to the first byte of the answer. The budget divides that time among \
        the stages lookups, resend, queue, accept, unread, server and network.",
        "Start with the largest stage of the budget. The finding's proof names what caused it."
    }
    NodeUninitialized "node-uninitialized" (node: String) {
        "The cloud controller has not initialised this Node. That is no network fault.",
        "A kubelet with --cloud-provider=external registers with a taint, and the cloud controller then \
         adds the instance-type and topology labels and lifts it. Until then most pods are not \
         scheduled, and drivers that fall back from IMDS to those labels fail. probe reports a taint \
         that is five minutes old, or an AWS, Azure or GCE node with none of those labels.",
        "Get the cloud controller manager running, and read its log. If the Node never had the taint, \
         give its kubelet --cloud-provider=external, delete the Node and restart the kubelet."
    }
    ProviderIdInvalid "provider-id-invalid" (node: String, provider_id: String) {
        "The Node's provider id names no instance. That is no network fault.",
        "The cloud controller finds a Node's instance by spec.providerID, and cannot initialise a Node \
         whose id it cannot parse. The usual slip is --provider-id=aws for --cloud-provider=external.",
        "Correct or remove the kubelet's --provider-id or providerID. The field cannot be changed, so \
         then drain and delete the Node, and restart the kubelet to register it again."
    }
    NodeNotRegistered "node-not-registered" (nodes: usize; node: String) {
        "The API server answers, but no kubelet has registered this Node. That is no network fault.",
        "Without a Node nothing is scheduled on the machine. With no Nodes at all, CoreDNS stays \
         Pending. probe looks for this machine by name, address and boot id.",
        "Read the kubelet's log with `journalctl -u kubelet`. Unauthorized means that the node's role \
         is not mapped: on EKS, add an access entry or an aws-auth entry for it. Check too that the \
         kubelet was given this cluster's address."
    }
    NodeclaimMismatch "nodeclaim-mismatch" (; node: String, nodeclaim: String) {
        "Karpenter's NodeClaim and its Node are not paired. That is no network fault.",
        "Karpenter pairs each NodeClaim with a Node by provider id, and neither consolidates nor \
         replaces a machine that lacks one of the two. probe reports a Karpenter Node without a \
         NodeClaim, a NodeClaim whose Node is gone, one that launched five minutes ago and never \
        registered, and a karpenter.sh/unregistered taint that is as old.",
        "Read Karpenter's log for why. Then delete the NodeClaim, or drain and delete the Node and \
         terminate its instance; Karpenter launches another if pods need it."
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(self.id())
    }
}

impl<'de> Deserialize<'de> for Cause {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let id = String::deserialize(input)?;
        Self::from_id(&id).ok_or_else(|| serde::de::Error::custom("a cause that is newer than this probe"))
    }
}

impl Cause {
    pub fn from_id(id: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|cause| cause.id() == id)
    }

    pub fn is_of_cluster(self) -> bool {
        use Cause::*;
        matches!(self, NodeUninitialized | ProviderIdInvalid | NodeNotRegistered | NodeclaimMismatch)
    }

    /// Only `--aws` finds these.
    pub fn is_of_vpc(self) -> bool {
        use Cause::*;
        matches!(self, SecurityGroup | NetworkAcl | VpcRoute | SourceDestCheck)
    }

    /// Whether one fault of this kind can break several targets.
    pub fn spans_targets(self) -> bool {
        use Cause::*;
        matches!(
            self,
            VethMacStale
                | VethDown
                | TunnelMacStale
                | AddressDuplicate
                | ForwardingDisabled
                | RpFilter
                | Misrouted
                | NeighbourUnresolved
                | ServiceNotTranslated
                | SnatMissing
                | ConntrackFull
                | FirewallDrop
                | TcDrop
                | XfrmDrop
                | KernelDrop
        )
    }
}
