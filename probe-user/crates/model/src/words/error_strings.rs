//! What people find in their logs, and the likeliest causes of each.

use super::Cause::{self, *};

/// One failure, as different programs word it.
pub struct KnownError {
    /// `...` stands for any text. Case does not matter.
    pub texts: &'static [&'static str],
    pub causes: &'static [Cause],
}

const fn error(texts: &'static [&'static str], causes: &'static [Cause]) -> KnownError {
    KnownError { texts, causes }
}

/// The first that fits a message is taken, so the specific ones come first.
pub const KNOWN_ERRORS: &[KnownError] = &[
    // The kernel's log
    error(&["nf_conntrack: table full"], &[ConntrackFull]),
    error(&["neighbor table overflow", "neighbour table overflow"], &[NeighbourUnresolved]),
    error(&["martian source", "martian destination"], &[RpFilter, PathBroken]),
    error(&["Possible SYN flooding", "drop open request from"], &[AcceptQueueFull]),
    error(&["IPVS: ... no destination available"], &[ServiceNoEndpoints]),
    error(&["duplicate address ... detected", "advertised our address"], &[AddressDuplicate]),
    error(&["[UFW BLOCK]", "FINAL_REJECT:", "_REJECT: IN="], &[FirewallDrop]),
    error(&["dropped over-mtu packet", "Message too long", "EMSGSIZE"], &[MtuBlackhole]),
    // The cluster's controllers
    error(&["could not retrieve instance type from topology label"], &[ImdsHopLimit, NodeUninitialized]),
    error(&["Invalid format for AWS instance"], &[ProviderIdInvalid]),
    error(&["no nodes available to schedule pods"], &[NodeNotRegistered]),
    error(&["state node doesn't contain both a node and a nodeclaim"], &[NodeclaimMismatch]),
    // The AWS SDKs
    error(&["EC2MetadataError ... status code: 401"], &[ImdsHopLimit, ImdsTokenRequired, ImdsTokenRejected]),
    error(&["EC2MetadataError ... status code: 403"], &[ImdsRefused]),
    error(
        &["ec2imds ... context deadline exceeded"],
        &[ImdsHopLimit, VethMacStale, FirewallDrop, AllowanceExceeded],
    ),
    error(&["NoCredentialProviders"], &[ImdsHopLimit, ImdsTokenRequired, FirewallDrop]),
    error(
        &[
            "Unable to locate credentials",
            "no EC2 IMDS role found",
            "Unable to load ... credentials from",
            "Could not load credentials from any providers",
            "Failed to connect to service endpoint",
        ],
        &[ImdsHopLimit, FirewallDrop, ImdsRedirectDead, ImdsRefused],
    ),
    // Names
    error(&["reply from unexpected source"], &[ReplyNotTranslated, PathBroken]),
    error(&["server misbehaving", "SERVFAIL"], &[DnsServerError]),
    error(&["read udp ... connection refused"], &[ServiceNoEndpoints, ConnectionRefused, ConntrackStale]),
    error(
        &["read udp ... i/o timeout", "no servers could be reached", "query ... timed out after"],
        &[
            FirewallDrop,
            ConntrackStale,
            ReplyNotTranslated,
            TunnelMacStale,
            DnsAddressWrong,
            AnswerLate,
            FragmentLost,
            NoReply,
        ],
    ),
    error(
        &["lookup ... i/o timeout", "Resolving timed out", "Timeout while contacting DNS servers"],
        &[FirewallDrop, ConntrackInsertFailed, DnsAddressWrong, AnswerLate, NoReply],
    ),
    error(
        &[
            "Temporary failure in name resolution",
            "EAI_AGAIN",
            "[Errno -3]",
            "UnknownHostException ... Try again",
        ],
        &[FirewallDrop, DnsAddressWrong, DnsServerError, NoReply],
    ),
    error(
        &["no such host", "Name or service not known", "Name does not resolve", "ENOTFOUND", "NXDOMAIN"],
        &[NameNotFound, DnsAddressWrong],
    ),
    // These do not tell a name that is unknown from a resolver that is silent.
    error(
        &["UnknownHostException", "Could not resolve host", "bad address '"],
        &[NameNotFound, FirewallDrop, DnsAddressWrong, DnsServerError, NoReply],
    ),
    // The kubelet's probes
    error(&["probe failed ... connection refused"], &[ConnectionRefused]),
    error(
        &["probe failed ... deadline exceeded", "probe failed ... timeout"],
        &[ServerSilent, AcceptQueueFull, FirewallDrop, PathBroken, RpFilter],
    ),
    // An errno
    error(
        &["cannot assign requested address", "EADDRNOTAVAIL", "Address not available"],
        &[PortsExhausted, NoRoute],
    ),
    error(&["network is unreachable", "ENETUNREACH", "Network unreachable"], &[NoRoute]),
    error(
        &["no route to host", "EHOSTUNREACH", "Host is unreachable", "delayed connect error: 113"],
        &[NeighbourUnresolved, FirewallDrop, VethDown, ServiceRulesStale],
    ),
    error(
        &[
            "connection refused",
            "ECONNREFUSED",
            "delayed connect error: 111",
            "Couldn't connect to server",
            "Could not connect to server",
        ],
        &[ServiceNoEndpoints, ConnectionRefused, SidecarBlocked, ImdsRedirectDead],
    ),
    error(&["operation not permitted", "connect EPERM"], &[ServiceNoEndpoints, FirewallDrop, XfrmDrop]),
    error(&["no healthy upstream"], &[ServiceNoEndpoints]),
    error(
        &[
            "TLS handshake timeout",
            "SSL connection timeout",
            "handshake operation timed out",
            "handshake timed out",
        ],
        &[MtuBlackhole, ServerSilent],
    ),
    error(
        &[
            "dial tcp ... i/o timeout",
            "connect timed out",
            "connect ETIMEDOUT",
            "ConnectTimeout",
            "connect: connection timed out",
            "ConnectException: Connection timed out",
            "Failed to connect to ... time",
            "Connection timed out after",
            "while waiting for connection",
            "reset reason: connection timeout",
            "reset reason: ... connection failure",
        ],
        &[
            VethMacStale,
            ServiceNotTranslated,
            FirewallDrop,
            ForwardingDisabled,
            SnatMissing,
            NoReply,
            EndpointDead,
            AcceptQueueFull,
        ],
    ),
    error(
        &["Empty reply from server", "socket hang up", "RemoteDisconnected", "NoHttpResponseException"],
        &[ServerSilent, ConnectionReset, SidecarBlocked],
    ),
    error(
        &["connection reset", "ECONNRESET", "broken pipe", "EPIPE", "reset reason: connection termination"],
        &[ConnectionReset, ConntrackInvalid, SidecarBlocked, ConnectionRefused],
    ),
    error(
        &["http2: client connection lost", "read: connection timed out", "read ETIMEDOUT"],
        &[ConnectionStalled],
    ),
    error(
        &[
            "read tcp ... i/o timeout",
            "Read timed out",
            "ReadTimeout",
            "awaiting ... headers",
            "upstream request timeout",
            "with 0 bytes received",
        ],
        &[ServerSilent, ConnectionStalled, MtuBlackhole, FirewallDrop],
    ),
    error(
        &["deadline exceeded", "DEADLINE_EXCEEDED"],
        &[FirewallDrop, VethMacStale, Misrouted, NoReply, ServerSilent],
    ),
    error(
        &["i/o timeout", "timed out", "ETIMEDOUT", "TimeoutError"],
        &[FirewallDrop, VethMacStale, Misrouted, ServiceRulesStale, NoReply],
    ),
];
