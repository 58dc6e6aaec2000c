//! Servers, proxies and the metadata service.

use std::net::{IpAddr, SocketAddr};

use crate::{
    event::{Fate, IcmpError, Method, Protocol},
    node::Provisioner,
    path::Zone,
    text::listed,
    trail::{Listener, RuleAct},
    words::Sentence,
};

sentences! {
    arrived_with_ttl(arrived: u8, needed: u8) =>
        "the reply reached the node with TTL {arrived}; this client needs a hop limit of {needed}";
    no_token_fetched() => "no token reply to this client was lost, and it did not go on to fetch one";
    open_only_at(endpoint: SocketAddr, same_port: &[SocketAddr]) =>
        "port {} is open there only at {}", endpoint.port(), listed(same_port);
    what_listens(protocol: Protocol, listeners: &[SocketAddr]) =>
        "what listens there for {} is {}", protocol.name().to_uppercase(), listed(listeners);
    nothing_listens(protocol: Protocol) =>
        "nothing listens there for {} on any port", protocol.name().to_uppercase();
    reset_untranslated(place: Zone) =>
        "it was not translated back, so it found no socket {place} and was reset";
    nat_sends(target: SocketAddr, to: SocketAddr) => "a NAT rule sends {target} to {to}";
    check_routers_routes(from: IpAddr) =>
        "{from} has no way to the destination, or the destination is down. Check its routes.";
    pods_nat_sends(target: SocketAddr, proxy: Option<SocketAddr>) =>
        "a NAT rule in the pod sends {target} to {}",
        proxy.map_or("a proxy".to_owned(), |proxy| proxy.to_string());
    reset_after_accepting(endpoint: SocketAddr) =>
        "{endpoint} accepted the connection, then reset it without an answer";
    reset_after_handshake() => "the handshake ended, and a reset came before any answer";
    held_back_by_window(bytes: u16) =>
        "the client wrote {bytes} bytes and could send none, since the window that it was offered was 0";
    window_never_opens() => "The handshake ends, and the receive window stays closed, so the request is never sent.";
    see_who_shook_hands(endpoint: SocketAddr) =>
        "A SYN proxy or a load balancer does that while the server behind it does not answer. See what is in front of {endpoint}.";
    closed_without_answer(endpoint: SocketAddr) =>
        "{endpoint} took the request, and closed without sending a byte";
    bytes_missing(bytes: u32, endpoint: SocketAddr) =>
        "{bytes} bytes from {endpoint} never reached the node, and later ones did";
    first_bytes_unacknowledged(endpoint: SocketAddr, bytes: u32) =>
        "{endpoint} shook hands, but never acknowledged the first {bytes} bytes";
    acknowledged_only(endpoint: SocketAddr) => "{endpoint} acknowledged the request, and sent no byte";
    was_idle(idle_seconds: u64) => "the connection had been idle for {idle_seconds} s before that";
    rcode_answered(endpoint: SocketAddr, rcode: u8) => "{endpoint} answered {}", rcode_name(rcode);
    reset_answered() => "a reset answered the SYN";
    status_answered(target: SocketAddr, method: Option<Method>, status: u16) =>
        "{target} answered {} with {status}",
        method.map_or("the request", |method| if method == Method::Put { "the token request" } else { "a GET" });
    despite_token(answer: &Sentence) => "{answer}, although it had the token's header";
    answered_late(endpoint: SocketAddr, rcode: Option<u8>, seconds: f64) =>
        "{endpoint} answered{} after {seconds} s, and by then the client had closed its socket",
        rcode.map(|rcode| format!(" {}", rcode_name(rcode))).unwrap_or_default();
    icmp_answered(from: IpAddr, error: IcmpError) => "{from} answered with ICMP {}", icmp_meaning(error);
    unacknowledged(bytes: u32, endpoint: SocketAddr) =>
        "{} went to {endpoint} more than once, and got no acknowledgement",
        if bytes == 0 { "keepalives or data".to_owned() } else { format!("{bytes} bytes") };

    fell_back_to_v1() =>
        "the client has also asked without a token and been answered, so it can hold the node's role all the same";
    upstream_failed(upstream: SocketAddr, fate: Fate) =>
        "meanwhile the resolver's own query to {upstream} {}", fate_words(fate);
    name_unknown(name: &str, resolver: SocketAddr) =>
        "{resolver} answered, and has no address for {name} under any of the client's search domains";
    agent_address_left(address: IpAddr) =>
        "{address} is the Pod Identity agent's, which belongs on this node, but the request was sent out of it";

    reset_after_idling(endpoint: SocketAddr, seconds: f64) =>
        "the connection to {endpoint} had been idle for {seconds:.1} s; the client then sent data, and got a reset";

    // Advice
    ask_why_it_resets(endpoint: SocketAddr) =>
        "Something does listen at {endpoint}. Read its log, and that of any proxy or load balancer in front of it.";
    correct_target_port(rule: &RuleAct) =>
        "If one of those is the server, correct the Service's targetPort, which {} holds. If not, start the server.",
        rule.rule.chain;
    correct_translated_port() =>
        "If one of those is the server, correct the port that the request is translated to. If not, start the server.";
    unbind_from_device(listener: &Listener) =>
        "Make the server at {} listen without SO_BINDTODEVICE, or on the device that clients come in by.",
        listener.tuple.destination;
    api_advertises_own_address(endpoint: SocketAddr) =>
        "If an API server belongs on this node, start it. If not, it advertises {}, which this node has too: give it \
         an --advertise-address that is its own.", endpoint.ip();
    follow_upstream(upstream: SocketAddr) =>
        "Repair that upstream server or the way to it, or give the resolver another. `probe trace --target \
         dns://{upstream}` shows where those queries die.";
    start_agent() =>
        "The EKS Pod Identity agent does not serve on this node. See that its add-on is installed, that its \
         DaemonSet tolerates this node's taints, and what its log says: it needs port 80 on its own addresses, \
         and IPv6 unless that is turned off in its settings.";
    start_server() => "Start the server at that address, or correct the address that the client uses.";
    correct_port() => "If one of those is the server, correct the port that the client uses. If not, start the server.";
    see_if_metadata_is_off() => "See whether the instance's metadata endpoint was turned off on purpose.";
    mend_token_request() => "The request is malformed. Correct how the client asks for its token.";
    ask_metadata_less() => "IMDS is throttling. Make the client cache its token and credentials, and back off.";
    listen_there_too(endpoint: SocketAddr) =>
        "Make the server listen on {} too, or on all addresses.", endpoint.ip();
    hop_limit_is_fixed() =>
        "EKS Auto Mode does not let the hop limit be changed. Give the pod its own role with EKS Pod Identity or \
         IRSA, and pass the region and the VPC as flags; or run it on the host's network.";
    raise_hop_limit(provisioner: Provisioner, needed: u8) =>
        "A low limit is often deliberate: raising it exposes the node's role to every pod. Either give the \
         pod its own role with IRSA or EKS Pod Identity, or raise the limit. New nodes take it from {}.",
        hop_limit_setting(provisioner, needed);
}

fn fate_words(fate: Fate) -> String {
    match fate {
        Fate::Silent => "got no answer within the time-out".to_owned(),
        Fate::Answered(rcode) => format!("was answered {}", rcode_name(rcode)),
        Fate::Dropped => "was dropped on this node".to_owned(),
        Fate::Partial => "got only a fragment of its answer".to_owned(),
    }
}

fn rcode_name(rcode: u8) -> String {
    const NAMES: [&str; 6] = ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
    NAMES.get(usize::from(rcode)).map_or(format!("rcode {rcode}"), |name| (*name).to_owned())
}

fn icmp_meaning(error: IcmpError) -> &'static str {
    match error {
        IcmpError::Refused => "port unreachable or prohibited",
        IcmpError::TimeExceeded => "time exceeded",
        IcmpError::Unreachable | IcmpError::TooBig => "unreachable",
    }
}

fn hop_limit_setting(provisioner: Provisioner, needed: u8) -> &'static str {
    match provisioner {
        Provisioner::Kops => "instanceMetadata.httpPutResponseHopLimit in their kops instance group",
        Provisioner::Karpenter => "metadataOptions.httpPutResponseHopLimit in Karpenter's EC2NodeClass",
        Provisioner::Eksctl if needed == 2 => "disablePodIMDS: false in their eksctl node group",
        _ => "MetadataOptions.HttpPutResponseHopLimit in their node group's launch template",
    }
}
