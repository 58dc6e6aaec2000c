//! What is known of one connection or DNS query.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

pub use probe_model::digest::Sight;
use probe_model::{
    event::{DropSite, Entry, IcmpError, Method, Namespace, Packet, Point, Process, Protocol, Tuple},
    finding::Client,
    host::Reply,
    node::Place,
    path::Zone,
    target::Target,
    time::Time,
};

pub use probe_model::event::Sighting;

/// How the request left the node.
#[derive(Clone, Debug)]
pub struct Departure {
    pub sighting: Sighting,
    pub tunnel: bool,
    /// The tunnel's own header.
    pub outer: Option<Tuple>,
}

/// What went wrong, before anyone asks why.
#[derive(Clone, Debug)]
pub enum Symptom {
    /// `connect` failed with this errno, and sent nothing.
    ConnectFailed(i32),
    Dropped(Arc<Sighting>, Arc<DropSite>),
    /// A reply left the node again.
    ReplyLeft(Arc<Sighting>),
    /// A reply reached the client from an address that it had not asked.
    WrongSource(Arc<Sighting>),
    /// A reset answered the SYN.
    Refused,
    Icmp(IpAddr, IcmpError),
    /// Nothing answered the SYN or the query.
    Silence,
    /// The peer closed or reset before it had sent a byte.
    HungUp {
        reset: bool,
    },
    /// The request was acknowledged, and no byte followed.
    Mute,
    /// The client gave up with this many bytes to send, for which the window had never opened.
    WindowClosed(u16),
    /// This many bytes of the reply are missing, and later ones came.
    Gap(u32),
    /// The socket was closed with data that had long waited behind a hole, which no hook had shown.
    Unfilled,
    /// What the client sent is not acknowledged.
    Unacknowledged {
        bytes: u32,
        idle: Duration,
    },
    /// A reset answered a request on a connection that had worked, and then idled for this long.
    Reset {
        idle: Duration,
    },
    /// A part of a fragmented answer came, and the rest did not.
    Fragmentary,
    /// Data of the reply was seen, and the client gave up without it.
    Undelivered,
    HttpStatus(u16),
    DnsError(u8),
    /// A request of `check` failed, and no hook could show how.
    Untraced(Reply),
}

/// Which end of a flow is on this node for certain. The history's `pod` is that end's.
#[derive(Clone, Debug)]
pub enum Ends {
    /// Its trail tells whether the server is local too.
    Outbound { client: Arc<Place> },
    /// The client is far, and the destination of the history's `tuple` is the server's own address.
    Inbound { server: Arc<Place> },
}

#[derive(Clone, Debug)]
pub struct History {
    pub target: Arc<Target>,
    pub protocol: Protocol,
    /// The socket's own view.
    pub tuple: Tuple,
    pub ends: Ends,
    pub process: Process,
    pub pod: Option<String>,
    pub started: Time,
    pub established: Option<Time>,
    /// When the client first sent data.
    pub asked: Option<Time>,
    pub answered: Option<Time>,
    /// The first packet at each device, in each direction, in the order seen.
    pub stops: Vec<Sighting>,
    /// Its conntrack entry in each namespace.
    pub entries: Vec<(Namespace, Entry)>,
    pub departure: Option<Departure>,
    /// The TTL that the latest IMDS reply with data had at the uplink.
    pub arrived_ttl: Option<u8>,
    /// The method of the latest IMDS request.
    pub method: Option<Method>,
    pub status: Option<u16>,
    /// The latest IMDS request bore a token.
    pub token: Option<bool>,
    pub sight: Sight,
    /// It is a mesh proxy's own connection, which goes straight to an endpoint of the target.
    pub by_proxy: bool,
}

impl History {
    /// Nothing of it has been seen on the wire yet.
    pub fn new(
        target: Arc<Target>,
        protocol: Protocol,
        tuple: Tuple,
        place: Arc<Place>,
        started: Time,
    ) -> Self {
        Self {
            target,
            protocol,
            tuple,
            ends: Ends::Outbound { client: place },
            process: Process::default(),
            pod: None,
            started,
            established: None,
            asked: None,
            answered: None,
            stops: Vec::new(),
            entries: Vec::new(),
            departure: None,
            arrived_ttl: None,
            method: None,
            status: None,
            token: None,
            sight: Sight::Traced,
            by_proxy: false,
        }
    }

    /// The place of the flow's local end.
    pub fn place(&self) -> &Arc<Place> {
        let (Ends::Outbound { client: place } | Ends::Inbound { server: place }) = &self.ends;
        place
    }

    pub fn has_far_client(&self) -> bool {
        matches!(self.ends, Ends::Inbound { .. })
    }

    /// Whether only `--inbound` watches it, and its client is beyond the node.
    pub fn is_from_outside(&self) -> bool {
        self.has_far_client() && self.target.is_inbound()
    }

    /// What `namespace` is to this flow.
    pub fn zone(&self, namespace: Namespace, node: Namespace) -> Zone {
        match self.place().attachment_of(namespace) {
            _ if namespace == node => Zone::Node,
            Some(_) if self.has_far_client() => Zone::Server,
            Some(attachment) if attachment.parent == node => Zone::Pod,
            Some(_) => Zone::Container,
            None => Zone::OtherPod,
        }
    }

    /// Whether its server is on this node.
    pub fn is_served_here(&self) -> bool {
        self.departure.is_none() && self.target.served.contains(&self.endpoint())
    }

    pub fn is_traced(&self) -> bool {
        self.sight == Sight::Traced
    }

    pub fn is_lossless(&self) -> bool {
        self.sight != Sight::Lossy
    }

    pub fn client(&self) -> Client {
        let bound = self.tuple.source.ip();
        if self.has_far_client() {
            return Client {
                pod: None,
                host_network: false,
                is_remote: true,
                ..Client::at(self.place(), bound)
            };
        }
        // A socket that found no route has no address yet.
        let fallback =
            self.place().addresses.iter().copied().find(|ip| ip.is_ipv4() == self.target.address.is_ipv4());
        Client {
            ip: if bound.is_unspecified() { fallback.unwrap_or(bound) } else { bound },
            pod: self.pod.clone(),
            process: self.process.name.clone(),
            ..Client::at(self.place(), bound)
        }
    }

    pub fn requests(&self) -> impl DoubleEndedIterator<Item = &Sighting> {
        self.stops.iter().filter(|stop| !stop.packet.reply)
    }

    pub fn replies(&self) -> impl DoubleEndedIterator<Item = &Sighting> {
        self.stops.iter().filter(|stop| stop.packet.reply)
    }

    pub fn entry_in(&self, namespace: Namespace) -> Option<&Entry> {
        self.entries.iter().find(|(place, _)| *place == namespace).map(|(_, entry)| entry)
    }

    /// The first DNAT on its way: where, and to what.
    pub fn redirect(&self) -> Option<(Namespace, SocketAddr)> {
        self.entries.iter().find_map(|(namespace, entry)| Some((*namespace, entry.dnat()?)))
    }

    /// Whether a rule in the client's own pod has handed it to a proxy there.
    pub fn is_taken_by_proxy(&self) -> bool {
        let place = self.place();
        let dnat = self
            .entry_in(place.namespace)
            .and_then(Entry::dnat)
            .filter(|_| !place.is_node() && !self.has_far_client());
        dnat.is_some_and(|to| to.ip().is_loopback() || place.addresses.contains(&to.ip()))
    }

    /// The request's source address as it came into `namespace`, after any NAT in the namespaces inside. For one
    /// that came in it is the server's, which is then the end that the node has to serve.
    pub fn source_on_entering(&self, namespace: Namespace) -> IpAddr {
        if self.has_far_client() {
            return self.tuple.destination.ip();
        }
        let inner = self.place().attachments.iter().find(|attachment| attachment.parent == namespace);
        let leaving = inner.and_then(|inner| self.requests().rfind(|stop| stop.namespace == inner.namespace));
        let tracked = self.entry_in(namespace).map(|entry| entry.original.source);
        tracked.or(leaving.map(|stop| stop.packet.tuple.source)).unwrap_or(self.tuple.source).ip()
    }

    /// Whether its SYN could have `source` in `namespace`. Only a nested container's is translated before.
    pub fn could_appear_as(&self, namespace: Namespace, source: SocketAddr) -> bool {
        let inner = self.place().attachments.iter().position(|veth| veth.parent == namespace);
        let is_own =
            self.tuple.source.ip() == source.ip() && [0, source.port()].contains(&self.tuple.source.port());
        inner.is_some_and(|depth| depth > 0)
            || (is_own && (inner.is_some() || self.place().namespace == namespace))
    }

    /// Where the request was last seen heading.
    pub fn endpoint(&self) -> SocketAddr {
        let translated = self.entries.iter().rev().find_map(|(_, entry)| entry.dnat());
        let on_wire =
            self.requests().map(|stop| stop.packet.tuple.destination).rfind(|to| *to != self.target.address);
        on_wire.or(translated).unwrap_or(self.tuple.destination)
    }

    /// Whether `sighting` is the last step before the client's socket.
    pub fn is_delivery(&self, sighting: &Sighting) -> bool {
        let packet = &sighting.packet;
        match self.place().attachments.first() {
            _ if !packet.reply || packet.wrapper.is_some() => false,
            _ if sighting.namespace == self.place().namespace => packet.drop_site().is_none(),
            // The parent device hands it straight to the pod.
            Some(link) if link.shared => {
                (sighting.namespace, packet.device) == (link.parent, link.parent_device)
            }
            Some(link) => {
                (sighting.namespace, packet.device) == (link.parent, link.parent_device)
                    && packet.point == Point::Transmit
            }
            // The node's own socket, answered by a pod.
            None => packet.point == Point::Transmit,
        }
    }

    /// How often the TTL falls between the uplink and the client, measured on a packet that made it.
    pub fn hops(&self) -> Option<u8> {
        let same =
            |a: &Packet, b: &Packet| (a.seq, a.payload, a.tcp_flags) == (b.seq, b.payload, b.tcp_flags);
        let inbound = || {
            let (first, last) =
                (self.replies().next()?, self.replies().rfind(|stop| self.is_delivery(stop))?);
            (first.packet.point == Point::Receive && same(&first.packet, &last.packet))
                .then(|| first.packet.ttl.saturating_sub(last.packet.ttl))
        };
        let outbound = || {
            let first = self.requests().find(|stop| stop.namespace == self.place().namespace)?;
            Some(first.packet.ttl.saturating_sub(self.departure.as_ref()?.sighting.packet.ttl))
        };
        inbound().or_else(outbound)
    }
}
