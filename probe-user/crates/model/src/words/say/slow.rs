//! Where the time of a slow request went.

use std::time::Duration;

use crate::{
    network::{Link, Qdisc},
    text::counted,
    timing::{Budget, Served, Stage, Timed, span},
    words::Sentence,
};

fn server(served: &Served) -> String {
    let process = served.process.as_deref().unwrap_or("the server");
    served
        .pod
        .as_ref()
        .map_or(format!("{process} at {}", served.address), |pod| format!("{process} in {pod}"))
}

fn micros(micros: u32) -> String {
    span(Duration::from_micros(micros.into()))
}

sentences! {
    only_the_handshake() => "the client sent nothing, so this is the time of the handshake alone";
    joined_to_its_lookup() => "its process connected as soon as the look-up had ended, so that is taken for part of it";
    went_through_search_list(timed: &Timed) =>
        "{} of its {} DNS queries got NXDOMAIN, which took {}", timed.misses, timed.queries, span(timed.budget.of(Stage::Lookups));
    search_list(ndots: u32, domains: u32) =>
        "the pod's resolv.conf has ndots:{ndots} and {}, which a name with fewer dots tries first", counted(domains, "search domain");
    search_list_unread() => "that is what a search list does to a name with fewer dots than ndots; the client's resolv.conf was not found";
    waited_to_resend(budget: &Budget) => "it waited {} for what was lost to be sent again", span(budget.of(Stage::Resend));
    loss_unseen() => "no drop of it was seen on this node";
    sat_in_qdisc(budget: &Budget, qdisc: Option<&Qdisc>, link: Option<&Link>) =>
        "its packets sat for {} in {} on {}", span(budget.of(Stage::Queue)),
        qdisc.map_or("a qdisc".to_owned(), |qdisc| format!("the {} qdisc", qdisc.kind)), link.map_or("a device of this node", |link| &link.name);
    accepted_late(budget: &Budget, served: &Served) =>
        "it lay for {} in the accept queue of {}", span(budget.of(Stage::Accept)), server(served);
    left_unread(budget: &Budget, served: &Served) =>
        "{} left it unread for {}", server(served), span(budget.of(Stage::Unread));
    window_was_closed(budget: &Budget) => "the server kept its window closed for {}", span(budget.of(Stage::Unread));
    read_and_silent(budget: &Budget, served: &Served) =>
        "{} had {} it all, and answered {} later",
        server(served), if served.process.is_some() { "read" } else { "received" }, span(budget.of(Stage::Server));
    acknowledged_and_silent(budget: &Budget) =>
        "the server's kernel had it all, and the answer came {} later; its process was not seen", span(budget.of(Stage::Server));
    resolver_here_took(budget: &Budget) => "the resolver is on this node, and took {} to answer", span(budget.of(Stage::Server));
    was_throttled(served: &Served) =>
        "its cgroup was throttled for {} meanwhile, summed over CPUs", micros(served.throttled_micros);
    on_its_way(timed: &Timed) =>
        "it spent {} on its way; the connection's least round trip is {}", span(timed.budget.of(Stage::Network)), micros(timed.round_trip_micros);
    resolver_beyond_took(budget: &Budget) =>
        "the answer came {} after the query had left the node, which includes the resolver's own time", span(budget.of(Stage::Network));
    told_by_far_node(node: &str) => "the server's share is from the recording of {node}";

    // Summaries
    was_slow(budget: &Budget) =>
        "The request works, but takes {}, the largest part of it {}.", span(budget.total()),
        match budget.largest() {
            Stage::Lookups => "in going through the search list",
            Stage::Resend => "in waiting for a lost packet to be sent again",
            Stage::Queue => "in a queue on this node",
            Stage::Accept => "in waiting to be accepted",
            Stage::Unread => "in waiting for the server to read",
            Stage::Server => "in waiting for the server's answer",
            Stage::Network => "in the network",
        };

    // Advice
    shorten_the_search() =>
        "End the name with a dot, or lower ndots in the pod's dnsConfig. With a lower ndots, short names of other \
         namespaces' Services are tried outside first.";
    find_the_loss() =>
        "Look for loss beyond this node, or for a full accept queue at the server. A recording from the server's node \
         shows whether the packet got there.";
    stop_the_loss(advice: &str) => "Stop that loss. {advice}";
    raise_pods_bandwidth(annotation: &str) =>
        "The bandwidth plugin makes such a qdisc from a pod's annotation kubernetes.io/{annotation}-bandwidth. Raise or remove \
         that, or send less.";
    look_at_the_qdisc() => "See the qdisc's rate and backlog, and what else fills it. If it shapes on purpose, raise its rate or send less.";
    raise_cpu_limit() => "Raise or remove the CPU limit of the server's container.";
    accept_sooner() => "The server is too busy to accept. Give it more workers or replicas, or find what blocks its accept loop.";
    read_sooner() => "The server does not read what it is sent. Find what blocks it, or give it more workers or replicas.";
    profile_the_server() => "The network is not at fault. Profile the server, or trace what it waits for in turn.";
    trace_the_servers_node() => "The time is spent on the server's machine. If that is a node, trace there too, with the same flags.";
    look_at_the_path() => "Look at the path beyond this node: its distance, its queues, and a server that is too loaded to acknowledge.";
    look_at_the_resolver() => "Look at the resolver's load, and at the servers that it asks in turn.";
}

/// What a server's stages show, where they matter.
pub fn servers_part(budget: &Budget, served: &Served) -> Vec<Sentence> {
    let lines = [
        (Stage::Accept, accepted_late(budget, served)),
        (Stage::Unread, left_unread(budget, served)),
        (Stage::Server, read_and_silent(budget, served)),
    ];
    lines.into_iter().filter(|(stage, _)| budget.matters(*stage)).map(|(_, line)| line).collect()
}
