//! Takes the packet through one netfilter hook, and notes each rule that acts on it.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    event::{Packet, Tracking},
    lookup::{RulesFor, VirtualServer},
    network::{IpsecDirection, Link},
    step::Change,
    trail::{Decided, Leg, RuleAct, RuleEffect, TtlSource, Verdict},
};
use probe_netfilter::chains::{
    Act, Acted, Action, BaseChain, Ending, Hook, Interface, RuleRef, Subject, Walk,
};

use super::{Halt, Sign, Step, USUAL_TTL, Walker, conntrack::Template, stage::Stage, verdict};

const AT_NETFILTER: &[Stage] = &[Stage::Netfilter];
/// Each rewrite makes the later chains of the hook see another packet.
const MAX_REWRITES: usize = 6;

/// One passage through a hook.
struct Passage<'a> {
    hook: Hook,
    is_bridged: bool,
    input: Option<&'a Link>,
    output: Option<&'a Link>,
    /// The packet's ends before NAT.
    arrived: probe_model::event::Tuple,
    template: Template,
    /// The index of the decision by which a NAT rule has translated it.
    translated: Option<usize>,
    nat_chains: Vec<&'a Walk>,
}

impl<'a> Walker<'a> {
    pub(super) fn hook(&mut self, hook: Hook, input: Option<&'a Link>, output: Option<&'a Link>) -> Step {
        self.pass(hook, false, input, output)
    }

    pub(super) fn bridge_hook(
        &mut self,
        hook: Hook,
        input: Option<&'a Link>,
        output: Option<&'a Link>,
    ) -> Step {
        self.pass(hook, true, input, output)
    }

    fn pass(
        &mut self,
        hook: Hook,
        is_bridged: bool,
        input: Option<&'a Link>,
        output: Option<&'a Link>,
    ) -> Step {
        let mut passage = Passage {
            hook,
            is_bridged,
            input,
            output,
            arrived: self.cargo.tuple,
            template: Template::None,
            translated: None,
            nat_chains: Vec::new(),
        };
        let is_ip = !is_bridged && self.cargo.discovery.is_none();
        let tracks = is_ip && hook.is_entrance() && !input.is_some_and(|link| link.loopback);
        let verdict = self.verdict().filter(|(subject, _)| self.is_where_dropped(subject, &passage));
        let dropper =
            verdict.as_ref().and_then(|(_, verdict)| verdict.suspects.first()).map(|(base, _)| base);
        if tracks {
            self.track(passage.arrived, passage.template);
        }
        if is_ip {
            self.translate(hook);
        }
        self.masquerade_first(&mut passage);
        let mut done: Vec<&BaseChain> = Vec::new();
        'asking: for _ in 0..MAX_REWRITES {
            let subject = self.subject(&passage)?;
            let before = (subject.tuple, subject.tracking);
            let ask =
                |subject| self.state.get(RulesFor { namespace: self.namespace, subject: Box::new(subject) });
            // Older recordings have the output hook's chains without the device.
            let walks = ask(subject.clone()).or_else(|| {
                (hook == Hook::Output && self.state.has_gaps.get())
                    .then(|| ask(Subject { output: None, ..subject }))?
            });
            passage.nat_chains = walks.into_iter().flatten().filter(|walk| walk.base.nat).collect();
            for walk in walks.into_iter().flatten() {
                if done.contains(&&walk.base) {
                    continue;
                }
                done.push(&walk.base);
                self.chain(walk, &mut passage, tracks)?;
                if dropper == Some(&walk.base) {
                    break 'asking;
                }
                if (self.cargo.tuple, self.cargo.tracking) != before {
                    continue 'asking;
                }
            }
            self.cargo.mark =
                walks.map_or(self.cargo.mark, |walks| walks.last().map_or(self.cargo.mark, |last| last.mark));
            break;
        }
        if tracks {
            self.balance(&passage)?;
            self.note_tracking();
        }
        let Some((_, verdict)) = verdict else { return Ok(()) };
        // After DNAT a local sender's packet is routed again, and a failure then counts as netfilter's drop.
        if hook == Hook::Output && verdict.suspects.is_empty() {
            self.route_output()?;
        }
        if verdict.suspects.is_empty() && !is_bridged && matches!(hook, Hook::Output | Hook::Postrouting) {
            self.blocked_after_nat()?;
        }
        Err(self.stop(Decided::Verdict(verdict), Sign::Drop(AT_NETFILTER)))
    }

    /// A packet may pass one hook more than once in a namespace, as it does those of a bridge's ports.
    fn is_where_dropped(&self, subject: &Subject, passage: &Passage) -> bool {
        let Some(packet) = self.dropped_at(AT_NETFILTER) else { return false };
        let device =
            passage.input.or(passage.output).filter(|_| matches!(passage.hook, Hook::Ingress | Hook::Egress));
        (subject.hook, subject.bridged) == (passage.hook, passage.is_bridged)
            && packet.wrapper.is_none()
            && device.is_none_or(|link| packet.device == link.index)
    }

    fn blocked_after_nat(&mut self) -> Step {
        let before = self.decisions.len();
        self.ipsec(IpsecDirection::Out)?;
        let policy = self.decisions.drain(before..).next().map(|decision| decision.what);
        match policy {
            Some(policy @ Decided::Ipsec(_)) if matches!(&policy, Decided::Ipsec(policy) if policy.blocks) => {
                Err(self.stop(policy, Sign::Drop(AT_NETFILTER)))
            }
            _ => Ok(()),
        }
    }

    /// The drop that netfilter made in this namespace, and the packet as its hook saw it.
    fn verdict(&self) -> Option<(Subject, Verdict)> {
        let packet = self.dropped_at(AT_NETFILTER)?;
        let (site, unknown) = (packet.drop_site()?, Default::default());
        let ask = |subject: &Subject| {
            let walks =
                self.state.get(RulesFor { namespace: self.namespace, subject: Box::new(subject.clone()) });
            Ok::<_, std::convert::Infallible>(walks.map_or(&[][..], Vec::as_slice))
        };
        let Ok((subject, walks)) = verdict::locate(packet, site, self.network().unwrap_or(&unknown), ask);
        let suspects = verdict::suspects(walks, site)
            .iter()
            .map(|suspect| (suspect.walk.base.clone(), suspect.ending.clone()))
            .collect();
        let hook = subject.hook;
        Some((subject, Verdict { hook, suspects }))
    }

    /// For a drop that the walk did not come to.
    pub(super) fn dropped_by_netfilter(&mut self) -> Step {
        self.verdict().map_or(Ok(()), |(_, verdict)| {
            Err(self.stop(Decided::Verdict(verdict), Sign::Drop(AT_NETFILTER)))
        })
    }

    fn subject(&self, passage: &Passage) -> Step<Subject> {
        let (network, cargo) = (self.network()?, &self.cargo);
        let interface = |link: Option<&Link>| {
            link.map(|link| Interface { index: link.index, name: link.name.clone() }).unwrap_or_default()
        };
        let is_reply = cargo.leg == Leg::Reply;
        let tcp_flags = match () {
            () if !self.is_tcp() || cargo.discovery.is_some() => 0,
            () if !self.seen.is_first_exchange() => Packet::ACK,
            () => Packet::SYN | if is_reply { Packet::ACK } else { 0 },
        };
        Ok(Subject {
            hook: passage.hook,
            bridged: passage.is_bridged,
            protocol: self.story.protocol,
            tuple: cargo.tuple,
            reply: is_reply,
            tcp_flags,
            // Left out where it is usual, so that more walks are alike.
            ttl: Some(cargo.ttl).filter(|ttl| *ttl < USUAL_TTL / 2),
            length: None,
            mark: cargo.mark,
            input: Some(interface(passage.input)).filter(|_| passage.hook != Hook::Postrouting),
            output: Some(interface(passage.output)),
            tracking: cargo.tracking,
            source_is_local: network.owner_of(cargo.source()).is_some(),
            destination_is_local: network.owner_of(cargo.destination()).is_some()
                || network
                    .owner_of(passage.arrived.destination.ip())
                    .is_some_and(|_| passage.hook.is_entrance()),
            discovery: cargo.discovery,
        })
    }

    fn note_rule(
        &mut self,
        base: &BaseChain,
        rule: &RuleRef,
        effect: RuleEffect,
        is_certain: bool,
        hides: Option<&Ending>,
    ) {
        let hides = hides.map(|ending| (base.clone(), ending.clone()));
        self.note(Decided::Rule(Box::new(RuleAct {
            base: base.clone(),
            rule: rule.clone(),
            effect,
            is_certain,
            hides,
        })));
    }

    fn chain(&mut self, walk: &Walk, passage: &mut Passage, tracks: bool) -> Step {
        for acted in walk.acts.iter().filter(|acted| acted.act != Act::Return) {
            self.act(walk, acted, passage, tracks);
        }
        if walk.acts.iter().any(|acted| acted.act == Act::Forward && acted.is_certain) {
            return Err(Halt::Lost);
        }
        if walk.base.nat {
            self.nat_chain(walk, passage);
        }
        let is_opened = |ending: &Ending| {
            self.state.changes(self.namespace).any(|change| matches!(change, Change::Accept(opened) if is_same_ending(&walk.base, ending, opened)))
        };
        let sign = Sign::Drop(&[]);
        if walk.complete
            && walk.endings.iter().all(|ending| ending.action.discards() && !is_opened(ending))
            && self.believes(sign)
        {
            let suspects = walk.endings.iter().map(|ending| (walk.base.clone(), ending.clone())).collect();
            return Err(self.stop(Decided::Verdict(Verdict { hook: passage.hook, suspects }), sign));
        }
        Ok(())
    }

    fn act(&mut self, walk: &Walk, acted: &Acted, passage: &mut Passage, tracks: bool) {
        let is_overruled = self.state.changes(self.namespace).any(|change| matches!(change, Change::Track));
        let may_pick =
            tracks && walk.base.precedes_conntrack() && passage.template == Template::None && !is_overruled;
        if matches!(acted.act, Act::Notrack | Act::Zone(_)) && !may_pick {
            return;
        }
        self.note_rule(&walk.base, &acted.rule, RuleEffect::Act(acted.act), acted.is_certain, None);
        let mut tuple =
            if tracks && walk.base.precedes_conntrack() { passage.arrived } else { self.cargo.tuple };
        let end = |tuple: &mut probe_model::event::Tuple, source, change: &dyn Fn(&mut SocketAddr)| {
            change(if source { &mut tuple.source } else { &mut tuple.destination })
        };
        match acted.act {
            Act::Ttl(ttl) => {
                self.cargo.ttl = ttl.filter(|_| acted.is_certain).unwrap_or(self.cargo.ttl);
                // The TTL that was seen is this rule's, so the socket's own is not known.
                for decision in self
                    .decisions
                    .iter_mut()
                    .filter(|decision| (decision.namespace, decision.leg) == (self.namespace, self.cargo.leg))
                {
                    if let Decided::Sent(sent) = &mut decision.what
                        && sent.ttl_from == TtlSource::Socket
                    {
                        sent.ttl_from = TtlSource::Unknown;
                    }
                }
            }
            _ if !acted.is_certain => return,
            Act::Notrack => passage.template = Template::Notrack,
            Act::Zone(zone) => passage.template = Template::Zone(zone.unwrap_or(0)),
            Act::Address { source, to: Some(to) } => end(&mut tuple, source, &|end| end.set_ip(to)),
            Act::Port { source, to: Some(to) } => end(&mut tuple, source, &|end| end.set_port(to)),
            _ => {}
        }
        if tracks && walk.base.precedes_conntrack() {
            passage.arrived = tuple;
            self.track(tuple, passage.template);
            self.translate(passage.hook);
        } else {
            self.cargo.tuple = tuple;
        }
    }

    fn nat_chain(&mut self, walk: &Walk, passage: &mut Passage) {
        let Some(tracker) = self.trackers.get(&self.namespace).copied() else { return };
        let mut offers = walk.endings.iter().filter(|ending| ending.action.translates());
        if let Some(index) = passage.translated {
            // Only the first translation in a hook counts.
            if let (Some(Decided::Rule(first)), Some(hidden)) =
                (self.decisions.get_mut(index).map(|decision| &mut decision.what), offers.next())
                && !matches!(first.effect, RuleEffect::Dnat { to, .. } if self::destination(hidden, passage.arrived.destination) == Some(to))
            {
                first.hides.get_or_insert((walk.base.clone(), hidden.clone()));
            }
            return;
        }
        let (asked, hidden) =
            (passage.arrived.destination, walk.shadow.as_ref().map(|shadow| &shadow.hidden));
        let chosen = match passage.hook.is_entrance() {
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
                    |ending: &Ending| destination(ending, asked).or_else(|| self.redirected(ending, passage));
                // Of two chains with one priority, the kernel runs first the one that came later, which no dump tells.
                let rivals =
                    passage.nat_chains.iter().filter(|rival| rival.base.priority == walk.base.priority);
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
                        ending.snat_to.or_else(|| self.own_address(passage.output?))?,
                        self.cargo.tuple.source.port(),
                    ),
                ))
            }),
        };
        match (chosen, &walk.shadow) {
            (Some((Ending { rule: Some(rule), .. }, to)), _) => {
                let effect = match passage.hook.is_entrance() {
                    true => RuleEffect::Dnat { from: asked, to },
                    false => RuleEffect::Snat {
                        to: to.ip(),
                        is_own: self.network().is_ok_and(|network| network.owner_of(to.ip()).is_some()),
                    },
                };
                let is_certain = walk.endings.len() == 1
                    || if passage.hook.is_entrance() {
                        tracker.knows_destination
                    } else {
                        tracker.knows_source
                    };
                self.note_rule(
                    &walk.base,
                    rule,
                    effect,
                    is_certain,
                    hidden.filter(|_| walk.shadow.as_ref().is_some_and(|shadow| shadow.by == *rule)),
                );
                passage.translated = Some(self.decisions.len() - 1);
                self.set_translation(passage.hook, to);
            }
            (_, Some(shadow)) if !walk.endings.iter().any(|ending| ending.action.translates()) => {
                self.note_rule(&walk.base, &shadow.by, RuleEffect::Accept, true, hidden)
            }
            _ => {}
        }
    }

    /// A redirect's port is not worked out, so only the packet can tell it.
    fn redirected(&self, ending: &Ending, passage: &Passage) -> Option<SocketAddr> {
        let to = self.seen.next_in(self.namespace)?.tuple.destination;
        (ending.action == Action::Dnat(None) && to != passage.arrived.destination).then_some(to)
    }

    /// Of several that chance picks from: the one that it was seen to go to, or else one whose next hop is silent.
    fn likeliest_endpoint(&self, endpoints: impl Iterator<Item = SocketAddr> + Clone) -> Option<usize> {
        let seen =
            self.seen.next_in(self.namespace).map_or(self.story.endpoint(), |next| next.tuple.destination);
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

    /// The address that masquerading gives on `link`.
    fn own_address(&self, link: &Link) -> Option<IpAddr> {
        let fits = |own: &IpAddr| {
            own.is_ipv4() == self.cargo.is_ipv4()
                && !own.is_loopback()
                && !probe_model::target::is_link_local(*own)
        };
        let links = [link].into_iter().chain(&self.network().ok()?.links);
        links.flat_map(|link| &link.addresses).map(|subnet| subnet.addr()).find(fits)
    }

    /// A step's own rule comes before all that are there.
    fn masquerade_first(&mut self, passage: &mut Passage) {
        let is_wanted = self
            .state
            .changes(self.namespace)
            .any(|change| matches!(change, Change::Masquerade(to) if *to == self.cargo.destination()));
        if is_wanted
            && (passage.hook, passage.is_bridged, self.cargo.leg) == (Hook::Postrouting, false, Leg::Request)
            && self.cargo.tracking != Tracking::Untracked
            && let Some(own) = passage.output.and_then(|link| self.own_address(link))
        {
            self.set_translation(passage.hook, SocketAddr::new(own, self.cargo.tuple.source.port()));
            passage.translated = Some(usize::MAX);
        }
    }

    /// IPVS takes a Service's packets after the NAT chains have left them alone.
    fn balance(&mut self, passage: &Passage) -> Step {
        let address = self.story.target.address;
        if (self.namespace, self.cargo.leg, passage.arrived.destination) != (self.node, Leg::Request, address)
            || passage.translated.is_some()
        {
            return Ok(());
        }
        let Some(endpoints) = self.state.get(VirtualServer { protocol: self.story.protocol, address }) else {
            return Ok(());
        };
        let known = Some(self.cargo.tuple.destination).filter(|to| *to != address);
        let Some(endpoint) =
            known.or_else(|| Some(endpoints[self.likeliest_endpoint(endpoints.iter().copied())?]))
        else {
            return Err(self.stop(Decided::Balanced(address, None), Sign::DropOrNothing(&[Stage::Netfilter])));
        };
        self.note(Decided::Balanced(address, Some(endpoint)));
        self.cargo.is_balanced = true;
        self.set_translation(passage.hook, endpoint);
        Ok(())
    }
}

/// Where a DNAT sends what was addressed to `asked`, if that can be worked out. Port 0 stands for "unchanged".
fn destination(ending: &Ending, asked: SocketAddr) -> Option<SocketAddr> {
    let Action::Dnat(Some(to)) = ending.action else { return None };
    Some(if to.port() == 0 { SocketAddr::new(to.ip(), asked.port()) } else { to })
}

/// Several base chains may lead to one rule.
fn is_same_ending(base: &BaseChain, ending: &Ending, (other_base, other): &(BaseChain, Ending)) -> bool {
    let place = |base: &BaseChain, ending: &Ending| {
        ending.rule.as_ref().map_or((base.name.clone(), 0), |rule| (rule.chain.clone(), rule.position))
    };
    (base.backend, &base.table) == (other_base.backend, &other_base.table)
        && place(base, ending) == place(other_base, other)
}
