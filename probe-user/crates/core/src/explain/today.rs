//! What netfilter would do now with a new connection from the client.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    event::{Entry, Namespace, Packet, Protocol, Tracking, Tuple},
    lookup::{RulesFor, VirtualServer},
    network::Link,
    trail::{Decided, Leg},
};
use probe_netfilter::chains::{Action, Hook, Interface, Subject, Walk};

use super::Diagnoser;
use crate::facts::Pending;

impl<'a> Diagnoser<'a> {
    /// The hook by which the client's packets enter the stack of `namespace`.
    pub(super) fn entrance(&self, namespace: Namespace) -> Hook {
        let is_parent = self.history.place().attachments.iter().any(|veth| veth.parent == namespace);
        if is_parent { Hook::Prerouting } else { Hook::Output }
    }

    /// The chains at `hook` for a first packet that DNAT has sent to `destination` by then.
    pub(super) fn walks_today(
        &self,
        namespace: Namespace,
        hook: Hook,
        destination: SocketAddr,
    ) -> Result<&'a [Walk], Pending> {
        self.walks_for(namespace, hook, self.history.target.address, destination)
    }

    /// The same for a client that had `asked` another address.
    pub(super) fn walks_for(
        &self,
        namespace: Namespace,
        hook: Hook,
        asked: SocketAddr,
        destination: SocketAddr,
    ) -> Result<&'a [Walk], Pending> {
        let history = self.history;
        let source = SocketAddr::new(history.source_on_entering(namespace), history.tuple.source.port());
        let tuple = Tuple { source, destination };
        let network = self.network(namespace)?;
        let inward = history.place().attachments.iter().find(|veth| veth.parent == namespace);
        let ingress =
            network.zip(inward).and_then(|(network, veth)| network.routing_link(veth.parent_device));
        let interface = |link: &Link| Interface { index: link.index, name: link.name.clone() };
        let output = match hook {
            Hook::Output => None,
            Hook::Prerouting | Hook::Input => Some(Interface::default()),
            _ => {
                let device =
                    self.route_to(namespace, destination.ip())?.and_then(|routing| routing.route?.device);
                network.zip(device).and_then(|(network, device)| network.link(device)).map(interface)
            }
        };
        let original = Tuple { destination: asked, ..tuple };
        let subject = Subject {
            hook,
            bridged: false,
            protocol: history.protocol,
            tuple,
            reply: false,
            tcp_flags: if history.protocol == Protocol::Tcp { Packet::SYN } else { 0 },
            ttl: None,
            length: None,
            mark: hook.is_entrance().then_some(0),
            input: Some(ingress.map(interface).unwrap_or_default()),
            output,
            tracking: Tracking::Entry(Entry { original, reply: tuple.reversed(), status: 0 }),
            source_is_local: inward.is_none(),
            destination_is_local: network.is_some_and(|network| network.owner_of(destination.ip()).is_some()),
            discovery: None,
            from_priority: None,
        };
        Ok(self.ask(RulesFor { namespace, subject: Box::new(subject) })?.map_or(&[], Vec::as_slice))
    }

    /// The NAT chains that it would meet on entering `namespace`.
    pub(super) fn nat_walks(&self, namespace: Namespace) -> Result<Vec<&'a Walk>, Pending> {
        let walks = self.walks_today(namespace, self.entrance(namespace), self.history.target.address)?;
        Ok(walks.iter().filter(|walk| walk.base.nat).collect())
    }

    pub(super) fn always_translates(&self, namespace: Namespace) -> Result<bool, Pending> {
        let translates =
            |walk: &&Walk| walk.endings.iter().all(|ending| matches!(ending.action, Action::Dnat(_)));
        Ok(self.nat_walks(namespace)?.iter().any(translates))
    }

    /// Where a DNAT sends it. The inner `None` is an address that cannot be worked out.
    pub(super) fn translation(&self, action: Action) -> Option<Option<SocketAddr>> {
        let Action::Dnat(to) = action else { return None };
        let port = self.history.target.address.port();
        Some(to.map(|to| if to.port() == 0 { SocketAddr::new(to.ip(), port) } else { to }))
    }

    /// Where the trail has the request heading, after any DNAT.
    pub(super) fn heading(&self) -> Option<SocketAddr> {
        let translated = self.last(|decision| match &decision.what {
            Decided::Conntrack(tracked) => tracked.entry.dnat(),
            other => other.new_destination().filter(|_| decision.leg == Leg::Request),
        });
        translated.or(Some(self.history.endpoint()))
    }

    /// The endpoint at `address` that the node would send a new connection to, as far as that can be told.
    pub(super) fn endpoint_today(&self, address: IpAddr) -> Result<Option<SocketAddr>, Pending> {
        Ok(self
            .unless_unknown(self.todays_endpoints())?
            .flatten()
            .into_iter()
            .flatten()
            .find(|endpoint| endpoint.ip() == address))
    }

    /// Where the node would send a new connection now; `None` if that cannot be told.
    pub(super) fn todays_endpoints(&self) -> Result<Option<Vec<SocketAddr>>, Pending> {
        // Its own node has chosen the endpoint of a request that came in.
        if self.history.has_far_client() {
            return Ok(None);
        }
        let address = self.history.target.address;
        if !self.netfilter_serves_it() {
            return Ok(self.mapped_backends()?.map(|backends| backends.cloned().unwrap_or_default()));
        }
        if let Some(destinations) = self.ask(VirtualServer { protocol: self.history.protocol, address })? {
            return Ok(Some(destinations.clone()));
        }
        let walks = self.nat_walks(self.node())?;
        let endings = walks.iter().flat_map(|walk| &walk.endings);
        let translations: Option<Vec<_>> =
            endings.filter_map(|ending| self.translation(ending.action)).collect();
        Ok(translations.filter(|_| walks.iter().all(|walk| walk.complete)))
    }
}
