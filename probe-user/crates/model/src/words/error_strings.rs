//! What people find in their logs, and the likeliest causes of each.

use super::Cause::{self, *};

/// `...` stands for any text.
pub const ERROR_STRINGS: &[(&str, &[Cause])] = &[
    (
        "dial tcp ...:443: i/o timeout",
        &[
            VethMacStale,
            ServiceNotTranslated,
            FirewallDrop,
            ForwardingDisabled,
            SnatMissing,
            NoReply,
            EndpointDead,
        ],
    ),
    ("ec2imds ... context deadline exceeded", &[ImdsHopLimit, VethMacStale, FirewallDrop, AllowanceExceeded]),
    ("EC2MetadataError ... status code: 401", &[ImdsHopLimit, ImdsTokenRequired, ImdsTokenRejected]),
    ("EC2MetadataError ... status code: 403", &[ImdsRefused]),
    ("Unable to locate credentials", &[ImdsHopLimit, FirewallDrop, ImdsRedirectDead, ImdsRefused]),
    ("no EC2 IMDS role found", &[ImdsHopLimit, FirewallDrop, ImdsRedirectDead, ImdsRefused]),
    ("NoCredentialProviders", &[ImdsHopLimit, ImdsTokenRequired, FirewallDrop]),
    ("TLS handshake timeout", &[MtuBlackhole, ServerSilent]),
    ("connection refused", &[ServiceNoEndpoints, ConnectionRefused, SidecarBlocked, ImdsRedirectDead]),
    ("no route to host", &[NeighbourUnresolved, FirewallDrop, VethDown]),
    ("network is unreachable", &[NoRoute]),
    ("operation not permitted", &[ServiceNoEndpoints, FirewallDrop, XfrmDrop]),
    ("connection reset by peer", &[ConntrackInvalid, SidecarBlocked, ConnectionRefused]),
    ("http2: client connection lost", &[ConnectionStalled]),
    (
        "read udp ...:53: i/o timeout",
        &[
            FirewallDrop,
            ConntrackStale,
            ReplyNotTranslated,
            TunnelMacStale,
            DnsAddressWrong,
            AnswerLate,
            NoReply,
        ],
    ),
    ("lookup ... i/o timeout", &[FirewallDrop, ConntrackInsertFailed, DnsAddressWrong, AnswerLate, NoReply]),
    ("Temporary failure in name resolution", &[FirewallDrop, DnsAddressWrong, DnsServerError, NoReply]),
    ("no servers could be reached", &[FirewallDrop, DnsAddressWrong, TunnelMacStale, NoReply]),
    ("reply from unexpected source", &[ReplyNotTranslated]),
    ("server misbehaving", &[DnsServerError]),
    ("nf_conntrack: table full, dropping packet", &[ConntrackFull]),
    ("neighbor table overflow", &[NeighbourUnresolved]),
    ("could not retrieve instance type from topology label", &[ImdsHopLimit, NodeUninitialized]),
    ("Invalid format for AWS instance", &[ProviderIdInvalid]),
    ("no nodes available to schedule pods", &[NodeNotRegistered]),
    ("state node doesn't contain both a node and a nodeclaim", &[NodeclaimMismatch]),
    ("deadline exceeded", &[FirewallDrop, VethMacStale, Misrouted, NoReply, ServerSilent]),
    ("i/o timeout", &[FirewallDrop, VethMacStale, Misrouted, ServiceRulesStale, NoReply]),
    ("timed out", &[FirewallDrop, VethMacStale, Misrouted, ServiceRulesStale, NoReply]),
];
