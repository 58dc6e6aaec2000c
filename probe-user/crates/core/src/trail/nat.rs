//! Which NAT rule or IPVS service translates the packet, and to what.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    event::Tracking,
    lookup::{EntryOf, VirtualServer},
    network::Link,
    step::Change,
    target::is_link_local,
    trail::{Decided, Leg, RuleEffect},
};
use probe_netfilter::chains::{Act, Action, Ending, Hook, Walk};

use super::{Signature, Step, Walker, netfilter::HookRun, stage::Stage};

impl Walker<'_> {
    pub(super) fn nat_chain(&mut self, walk: &Walk, run: &mut HookRun) {
        let Some(tracker) = self.trackers.get(&self.namespace).copied() else { return };
        let mut offers = walk.endings.iter().filter(|ending| ending.action.translates());
        if let Some(index) = run.translated {
            // Only the first translation in a hook counts.
            if let (Some(Decided::Rule(first)), Some(hidden)) =
                (self.decisions.get_mut(index).map(|decision| &mut decision.what), offers.next())
                && !matches!(first.effect, RuleEffect::Dnat { to, .. } if self::destination(hidden, run.arrived.destination) == Some(to))
            {
                first.hides.get_or_insert((walk.base.clone(), hidden.clone()));
            }
            return;
        }
        let (asked, hidden) = (run.arrived.destination, walk.shadow.as_ref().map(|shadow| &shadow.hidden));
        let chosen = match run.hook.is_entrance() {
            true if tracker.knows_destination => tracker.entry.dnat().and_then(|to| {
                Some((
                    offers
                        .clone()
                        .find(|ending| destination(ending, asked) == Some(to))
                        .or_else(|| offers.find(|ending| ending.action == Action::Dnat(None)))?,
                    to,
                ))
            }),
            true => {
                let endpoint =
                    |ending: &Ending| destination(ending, asked).or_else(|| self.redirected(ending, run));
                // Of two chains with one priority, the kernel runs first the one that came later, which no dump tells.
                let rivals = run.nat_chains.iter().filter(|rival| rival.base.priority == walk.base.priority);
                let endpoints: Vec<_> = walk
                    .endings
                    .iter()
                    .chain(rivals.flat_map(|rival| &rival.endings))
                    .filter_map(endpoint)
                    .collect();
                let to = self.likeliest_endpoint(endpoints.iter().copied()).map(|index| endpoints[index]);
                offers.find(|ending| to.is_some() && endpoint(ending) == to).zip(to)
            }
            false if tracker.knows_source => tracker.entry.snat().and_then(|to| {
                Some((offers.find(|ending| ending.snat_to.is_none_or(|own| own == to.ip()))?, to))
            }),
            false => offers.next().and_then(|ending| {
                Some((
                    ending,
                    SocketAddr::new(
                        ending.snat_to.or_else(|| self.own_address(run.output?))?,
                        self.packet.tuple.source.port(),
                    ),
                ))
            }),
        };
        match (chosen, &walk.shadow) {
            (Some((Ending { rule: Some(rule), .. }, to)), _) => {
                let effect = match run.hook.is_entrance() {
                    true => RuleEffect::Dnat { from: asked, to },
                    false => RuleEffect::Snat {
                        to: to.ip(),
                        is_own: self.network().is_ok_and(|network| network.owner_of(to.ip()).is_some()),
                    },
                };
                let is_certain = walk.endings.len() == 1
                    || if run.hook.is_entrance() { tracker.knows_destination } else { tracker.knows_source };
                self.note_rule(
                    &walk.base,
                    rule,
                    effect,
                    is_certain,
                    hidden.filter(|_| walk.shadow.as_ref().is_some_and(|shadow| shadow.by == *rule)),
                );
                run.translated = Some(self.decisions.len() - 1);
                self.set_translation(run.hook, to);
            }
            (_, Some(shadow)) if !walk.endings.iter().any(|ending| ending.action.translates()) => {
                self.note_rule(&walk.base, &shadow.by, RuleEffect::Accept, true, hidden)
            }
            _ if tracker.knows_source && self.packet.tuple == run.arrived && !self.seen.is_rehearsal() => {
                self.note_skipper(walk)
            }
            _ => {}
        }
    }

    /// Its entry shows that the packet missed a translation. Only one rule could have kept it from that.
    fn note_skipper(&mut self, walk: &Walk) {
        let returns = walk.acts.iter().filter(|acted| acted.act == Act::Return && !acted.is_certain);
        let accepts = walk.endings.iter().filter(|ending| ending.action == Action::Accept);
        let mut rules = returns.map(|acted| &acted.rule).chain(accepts.flat_map(|ending| &ending.rule));
        let only = rules.next().filter(|rule| rules.next().is_none() && !rule.tests_the_mark());
        if let Some((rule, hidden)) = only.zip(walk.endings.iter().find(|ending| ending.action.translates()))
        {
            self.note_rule(&walk.base, rule, RuleEffect::Accept, false, Some(hidden));
        }
    }

    /// Where a redirect, a range or a NETMAP leads is not worked out, so only the packet or its entry can tell it.
    fn redirected(&self, ending: &Ending, run: &HookRun) -> Option<SocketAddr> {
        let by_entry = || {
            let (namespace, protocol) = (self.namespace, self.history.protocol);
            self.state.get_if_readable(EntryOf { namespace, protocol, tuple: run.arrived })?.dnat()
        };
        let seen = self.seen.next_in(self.namespace).map(|next| next.tuple.destination);
        (ending.action == Action::Dnat(None))
            .then(|| seen.filter(|to| *to != run.arrived.destination).or_else(by_entry))?
    }

    /// Picks among endpoints that the node chooses at random: the one that was seen, or else one whose next hop is
    /// silent.
    fn likeliest_endpoint(&self, endpoints: impl Iterator<Item = SocketAddr> + Clone) -> Option<usize> {
        let seen =
            self.seen.next_in(self.namespace).map_or(self.history.endpoint(), |next| next.tuple.destination);
        let is_silent = |to: SocketAddr| {
            let (network, routing) = (self.network().ok()?, self.route_to(to.ip()).ok()?);
            Some(
                network
                    .neighbours
                    .iter()
                    .any(|entry| entry.address == routing.next_hop() && entry.is_unresolved()),
            )
        };
        let by_neighbour =
            || endpoints.clone().position(|to| !self.seen.is_rehearsal() && is_silent(to) == Some(true));
        endpoints
            .clone()
            .position(|to| to == seen)
            .or_else(by_neighbour)
            .or(endpoints.clone().next().map(|_| 0))
    }

    /// The address that the kernel picks as a source on `link`: if it can, one in the destination's subnet.
    pub(super) fn own_address(&self, link: &Link) -> Option<IpAddr> {
        let destination = self.packet.destination();
        let fits = |own: &IpAddr| {
            own.is_ipv4() == destination.is_ipv4() && !own.is_loopback() && !is_link_local(*own)
        };
        let near = link.addresses.iter().filter(|subnet| subnet.contains(&destination));
        let any = [link].into_iter().chain(&self.network().ok()?.links).flat_map(|link| &link.addresses);
        near.chain(any).map(|subnet| subnet.addr()).find(fits)
    }

    /// A step's own rule comes before all that are there.
    pub(super) fn masquerade_first(&mut self, run: &mut HookRun) {
        let is_wanted = self
            .state
            .changes(self.namespace)
            .any(|change| matches!(change, Change::Masquerade(to) if *to == self.packet.destination()));
        if is_wanted
            && (run.hook, run.is_bridged, self.packet.leg) == (Hook::Postrouting, false, Leg::Request)
            && self.packet.tracking != Tracking::Untracked
            && let Some(own) = run.output.and_then(|link| self.own_address(link))
        {
            self.set_translation(run.hook, SocketAddr::new(own, self.packet.tuple.source.port()));
            run.translated = Some(usize::MAX);
        }
    }

    /// IPVS takes a Service's packets after the NAT chains have left them alone.
    pub(super) fn balance(&mut self, run: &HookRun) -> Step {
        let address = self.history.target.address;
        if (self.namespace, self.packet.leg, run.arrived.destination) != (self.node, Leg::Request, address)
            || run.translated.is_some()
        {
            return Ok(());
        }
        let Some(endpoints) = self.state.get(VirtualServer { protocol: self.history.protocol, address })
        else {
            return Ok(());
        };
        let known = Some(self.packet.tuple.destination).filter(|to| *to != address);
        let Some(endpoint) =
            known.or_else(|| Some(endpoints[self.likeliest_endpoint(endpoints.iter().copied())?]))
        else {
            return Err(
                self.stop(Decided::Balanced(address, None), Signature::DropOrNothing(&[Stage::Netfilter]))
            );
        };
        self.note(Decided::Balanced(address, Some(endpoint)));
        self.packet.is_balanced = true;
        self.set_translation(run.hook, endpoint);
        Ok(())
    }
}

/// Where a DNAT sends what was addressed to `asked`, if that can be worked out. Port 0 stands for "unchanged".
fn destination(ending: &Ending, asked: SocketAddr) -> Option<SocketAddr> {
    let Action::Dnat(Some(to)) = ending.action else { return None };
    Some(if to.port() == 0 { SocketAddr::new(to.ip(), asked.port()) } else { to })
}
