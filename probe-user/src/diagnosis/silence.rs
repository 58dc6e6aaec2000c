//! A request that got no answer, although no drop was seen.

use std::time::Duration;

use super::{Inquiry, Ruling, Verdict, first_of};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::Point,
        finding::{Diagnosis, Outcome},
        lookup::{CountersOf, PrecedentsFor},
        network::Network,
        story::Departure,
        target::is_link_local,
        text::shell_word,
    },
};

/// An endpoint that answered longer ago than this may have died since.
const STILL_ALIVE: Duration = Duration::from_secs(60);

impl Inquiry<'_> {
    pub(super) fn silence(&self) -> Result<Verdict, Pending> {
        let story = self.story;
        if let Some(last) = story.replies().next_back() {
            let client = story.source_on_entering(last.namespace);
            first_of!(self.unresolved(last.namespace, client));
            // A datagram that a program redirected straight into the pod shows no delivery.
            return Ok(if last.packet.dns_id().is_some() {
                Verdict::Harmless(Outcome::Ok)
            } else {
                Verdict::Undecided
            });
        }
        if story.departure.is_none() {
            first_of!(self.wiring(self.node()));
        }
        if !story.traced {
            return Ok(Verdict::Undecided);
        }
        first_of!(self.stale_entry());
        match (&story.departure, self.network(self.node())?) {
            (Some(departure), Some(network)) => self.left_in_vain(departure, network),
            _ => self.never_left(),
        }
    }

    fn never_left(&self) -> Result<Verdict, Pending> {
        let story = self.story;
        let last = story.requests().next_back();
        // After a transmission on a veth the packet is at its other end, whether or not that was seen.
        let namespace =
            last.map_or(story.place.namespace, |last| match story.place.attachment_of(last.namespace) {
                Some(own) if last.packet.point == Point::Transmit && last.packet.device == own.device => {
                    own.parent
                }
                _ => last.namespace,
            });
        let heading = last.map_or(story.tuple.destination, |last| last.packet.tuple.destination);
        first_of!(self.unresolved(namespace, heading.ip()));
        // It waits for its next hop after DNAT, which no hook has shown yet.
        for endpoint in self.todays_endpoints()?.unwrap_or_default() {
            first_of!(self.unresolved(namespace, endpoint.ip()));
        }
        let reached =
            self.network(namespace)?.is_some_and(|network| network.owner_of(heading.ip()).is_some());
        if let Some(verdict) = self.behind_proxy("nothing answered there")? {
            return Ok(verdict);
        }
        if !reached {
            return Ok(Verdict::Undecided);
        }
        first_of!(self.dead_endpoint());
        Ok(Diagnosis::inferred(Cause::ServerSilent)
            .proof(format!(
                "the request reached {heading} {}, and nothing came back",
                self.whereabouts(namespace)
            ))
            .into())
    }

    fn left_in_vain(&self, departure: &Departure, network: &Network) -> Result<Verdict, Pending> {
        let left = &departure.sighting.packet;
        first_of!(self.not_translated(departure, network));
        if !departure.tunnel {
            first_of!(
                Ok(self.wrong_uplink(&departure.sighting, network)),
                self.snat_missing(departure, network)
            );
        }
        first_of!(self.allowance(departure), self.dead_endpoint());
        let mut diagnosis = Diagnosis::inferred(Cause::NoReply)
            .detail("endpoint", left.tuple.destination.to_string())
            .detail("interface", left.device_name.as_str())
            .proof(format!("the {} left by {} as {}", left.noun(), left.device_name, left.tuple));
        if let Some(outer) = departure.outer {
            let carrier = if outer.destination.port() == 0 {
                "IP-in-IP".to_owned()
            } else {
                format!("UDP port {}", outer.destination.port())
            };
            diagnosis = diagnosis
                .detail("tunnel_peer", outer.destination.ip().to_string())
                .detail("tunnel_port", outer.destination.port())
                .proof(format!(
                    "it went through a tunnel to {} over {carrier}, which must be open both ways",
                    outer.destination.ip()
                ));
        }
        Ok(diagnosis.proof("no reply and no drop followed, and no event was lost").into())
    }

    fn snat_missing(&self, departure: &Departure, network: &Network) -> Ruling {
        let left = &departure.sighting.packet;
        let source = left.tuple.source.ip();
        let is_routable = network.owner_of(source).is_some()
            || network.uplinks().any(|link| network.is_on_link(link, source));
        if is_routable || self.memory.pods_are_routed[usize::from(source.is_ipv4())] {
            return Ok(None);
        }
        if self
            .ask(PrecedentsFor { target: self.story.target.address, source })?
            .is_some_and(|known| known.source_answered)
        {
            return Ok(None);
        }
        let rule = format!("POSTROUTING -s {source} -o {} -j MASQUERADE", shell_word(&left.device_name));
        Ok(Some(
            Diagnosis::inferred(Cause::SnatMissing)
                .detail("interface", left.device_name.as_str())
                .proof(format!(
                    "the {} left by {} as {}, and nothing came back",
                    left.noun(),
                    left.device_name,
                    left.tuple
                ))
                .proof(format!(
                    "{source} is in no uplink's subnet, and no pod's own address has been answered"
                ))
                .command(format!("{} -t nat -I {rule}", self.iptables())),
        ))
    }

    fn allowance(&self, departure: &Departure) -> Ruling {
        let now = self.ask(CountersOf { namespace: self.node() })?;
        let (Some(now), Some(before)) = (now, self.memory.counters_before(self.story.started)) else {
            return Ok(None);
        };
        // The VPC resolver counts as link-local too, at whichever address.
        let to = departure.sighting.packet.tuple.destination;
        let link_local =
            is_link_local(to.ip()) || (to == self.story.target.address && !self.story.target.cluster_ip);
        let name = if link_local { "linklocal_allowance_exceeded" } else { "conntrack_allowance_exceeded" };
        let rise = now
            .allowances
            .get(name)
            .zip(before.allowances.get(name))
            .map_or(0, |(now, before)| now.saturating_sub(*before));
        let left = &departure.sighting.packet;
        Ok((rise > 0).then(|| {
            Diagnosis::inferred(Cause::AllowanceExceeded)
                .detail("counter", name)
                .proof(format!("the {} left by {}, and nothing came back", left.noun(), left.device_name))
                .proof(format!("{name} rose by {rise} meanwhile"))
                .command(format!("ethtool -S {} | grep allowance", shell_word(&left.device_name)))
        }))
    }

    fn dead_endpoint(&self) -> Ruling {
        let (story, endpoint) = (self.story, self.story.endpoint());
        if endpoint == story.target.address {
            return Ok(None);
        }
        let watched = self.memory.answered.iter().filter(|((target, _), at, ())| {
            *target == story.target.address && self.since.since(*at) < STILL_ALIVE
        });
        let tracked =
            self.ask(PrecedentsFor { target: story.target.address, source: story.tuple.source.ip() })?;
        let mut alive: Vec<_> = watched
            .map(|((_, own), ..)| *own)
            .chain(tracked.into_iter().flat_map(|known| known.endpoints.clone()))
            .collect();
        // One that has left the Service since says nothing about today's.
        let today = self.todays_endpoints()?.filter(|today| !today.is_empty());
        alive.retain(|other| {
            *other != endpoint
                && *other != story.target.address
                && today.as_ref().is_none_or(|today| today.contains(other))
        });
        Ok(alive.iter().min().map(|other| {
            self.list_endpoints(
                Diagnosis::inferred(Cause::EndpointDead)
                    .detail("endpoint", endpoint.to_string())
                    .proof(format!(
                        "{} was translated to {endpoint}, which did not answer",
                        story.target.address
                    ))
                    .proof(format!("{other}, behind the same Service, does answer")),
            )
        }))
    }
}
