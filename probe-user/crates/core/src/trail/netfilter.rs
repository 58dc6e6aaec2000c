//! Takes the packet through one netfilter hook, and notes each rule that acts on it.

use std::net::SocketAddr;

use probe_model::{
    event::{Packet, Tuple},
    lookup::RulesFor,
    network::{IpsecDirection, Link},
    step::Change,
    trail::{Decided, Leg, RuleAct, RuleEffect, TtlSource, Verdict},
};
use probe_netfilter::chains::{Act, Acted, BaseChain, Ending, Hook, Interface, RuleRef, Subject, Walk};

use super::{Halt, Signature, Step, USUAL_TTL, Walker, conntrack::Template, stage::Stage, verdict};

const AT_NETFILTER: &[Stage] = &[Stage::Netfilter];
/// Each rewrite makes the later chains of the hook see another packet.
const MAX_REWRITES: usize = 6;

/// One passage through a hook.
pub struct HookRun<'a> {
    pub hook: Hook,
    pub is_bridged: bool,
    pub input: Option<&'a Link>,
    pub output: Option<&'a Link>,
    /// The packet's ends before NAT.
    pub arrived: Tuple,
    pub template: Template,
    /// The index of the decision by which a NAT rule has translated it.
    pub translated: Option<usize>,
    pub nat_chains: Vec<&'a Walk>,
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
        let mut run = HookRun {
            hook,
            is_bridged,
            input,
            output,
            arrived: self.packet.tuple,
            template: Template::None,
            translated: None,
            nat_chains: Vec::new(),
        };
        let is_ip = !is_bridged && self.packet.discovery.is_none();
        let tracks = is_ip && hook.is_entrance() && !input.is_some_and(|link| link.loopback);
        let verdict = self.verdict().filter(|(subject, _)| self.is_where_dropped(subject, &run));
        let dropper =
            verdict.as_ref().and_then(|(_, verdict)| verdict.suspects.first()).map(|(base, _)| base);
        if tracks {
            self.track(run.arrived, run.template);
        }
        if is_ip {
            self.translate(hook);
        }
        self.masquerade_first(&mut run);
        let (mut done, mut mark): (Vec<&BaseChain>, _) = (Vec::new(), self.packet.mark);
        'asking: for _ in 0..MAX_REWRITES {
            let subject = self.subject(&run)?;
            let before = (subject.tuple, subject.tracking);
            let ask = |subject| {
                self.state.walks(RulesFor { namespace: self.namespace, subject: Box::new(subject) })
            };
            // Older recordings have the output hook's chains without the device.
            let walks = ask(subject.clone()).or_else(|| {
                (hook == Hook::Output && self.state.has_gaps.get())
                    .then(|| ask(Subject { output: None, ..subject.clone() }))?
            });
            run.nat_chains = walks.into_iter().flatten().filter(|walk| walk.base.nat).collect();
            self.packet.met.iter_mut().for_each(|met| met.has_passed_nat |= !run.nat_chains.is_empty());
            for walk in walks.into_iter().flatten() {
                // What a namespace sends to itself was translated on its way out.
                if done.contains(&&walk.base) || (walk.base.nat && hook == Hook::Prerouting && !tracks) {
                    continue;
                }
                done.push(&walk.base);
                let known = self.decisions.len();
                self.chain(walk, &mut run, tracks)?;
                let is_dropper = dropper == Some(&walk.base);
                let skips_snat = walk.base.nat
                    && hook == Hook::Postrouting
                    && run.translated.is_none()
                    && !walk.endings.iter().any(|ending| ending.action.translates());
                if is_dropper || skips_snat {
                    self.without_marks(&subject, &walk.base, is_dropper);
                }
                self.note_mark(known, mark);
                mark = walk.mark;
                if is_dropper {
                    break 'asking;
                }
                if (self.packet.tuple, self.packet.tracking) != before {
                    continue 'asking;
                }
            }
            self.packet.mark = walks
                .map_or(self.packet.mark, |walks| walks.last().map_or(self.packet.mark, |last| last.mark));
            break;
        }
        if tracks {
            self.balance(&run)?;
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
        Err(self.stop(Decided::Verdict(verdict), Signature::Drop(AT_NETFILTER)))
    }

    /// A packet may pass one hook more than once in a namespace, as it does those of a bridge's ports.
    fn is_where_dropped(&self, subject: &Subject, run: &HookRun) -> bool {
        let Some(packet) = self.dropped_at(AT_NETFILTER) else { return false };
        let device = run.input.or(run.output).filter(|_| matches!(run.hook, Hook::Ingress | Hook::Egress));
        (subject.hook, subject.bridged) == (run.hook, run.is_bridged)
            && packet.wrapper.is_none()
            && device.is_none_or(|link| packet.device == link.index)
    }

    fn blocked_after_nat(&mut self) -> Step {
        let before = self.decisions.len();
        self.ipsec(IpsecDirection::Out)?;
        let policy = self.decisions.drain(before..).next().map(|decision| decision.what);
        match policy {
            Some(policy @ Decided::Ipsec(_)) if matches!(&policy, Decided::Ipsec(policy) if policy.blocks) => {
                Err(self.stop(policy, Signature::Drop(AT_NETFILTER)))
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
                self.state.walks(RulesFor { namespace: self.namespace, subject: Box::new(subject.clone()) });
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
            Err(self.stop(Decided::Verdict(verdict), Signature::Drop(AT_NETFILTER)))
        })
    }

    fn subject(&self, run: &HookRun) -> Step<Subject> {
        let (network, packet) = (self.network()?, &self.packet);
        let interface = |link: Option<&Link>| {
            link.map(|link| Interface { index: link.index, name: link.name.clone() }).unwrap_or_default()
        };
        let is_reply = packet.leg == Leg::Reply;
        let tcp_flags = match () {
            () if !self.is_tcp() || packet.discovery.is_some() => 0,
            () if !self.seen.is_first_exchange() => Packet::ACK,
            () => Packet::SYN | if is_reply { Packet::ACK } else { 0 },
        };
        Ok(Subject {
            hook: run.hook,
            bridged: run.is_bridged,
            protocol: self.history.protocol,
            tuple: packet.tuple,
            reply: is_reply,
            tcp_flags,
            // Left out where it is usual, so that more walks are alike.
            ttl: Some(packet.ttl).filter(|ttl| *ttl < USUAL_TTL / 2),
            length: None,
            mark: packet.mark,
            input: Some(interface(run.input)).filter(|_| run.hook != Hook::Postrouting),
            output: Some(interface(run.output)),
            tracking: packet.tracking,
            source_is_local: network.owner_of(packet.source()).is_some(),
            destination_is_local: network.owner_of(packet.destination()).is_some()
                || network.owner_of(run.arrived.destination.ip()).is_some_and(|_| run.hook.is_entrance()),
            discovery: packet.discovery,
            from_priority: None,
        })
    }

    pub(super) fn note_rule(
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

    fn chain(&mut self, walk: &Walk, run: &mut HookRun, tracks: bool) -> Step {
        for acted in walk.acts.iter().filter(|acted| acted.act != Act::Return) {
            self.act(walk, acted, run, tracks);
        }
        if walk.acts.iter().any(|acted| acted.act == Act::Forward && acted.is_certain) {
            return Err(Halt::Lost);
        }
        if walk.base.nat {
            self.nat_chain(walk, run);
        }
        let is_opened = |ending: &Ending| {
            self.state.changes(self.namespace).any(|change| matches!(change, Change::Accept { ending: opened, with_replies } if (*with_replies || self.packet.leg != Leg::Reply) && is_same_ending(&walk.base, ending, opened)))
        };
        let signature = Signature::Drop(&[]);
        if walk.complete
            && walk.endings.iter().all(|ending| ending.action.discards() && !is_opened(ending))
            && self.believes(signature)
        {
            let suspects = walk.endings.iter().map(|ending| (walk.base.clone(), ending.clone())).collect();
            return Err(self.stop(Decided::Verdict(Verdict { hook: run.hook, suspects }), signature));
        }
        Ok(())
    }

    fn act(&mut self, walk: &Walk, acted: &Acted, run: &mut HookRun, tracks: bool) {
        let is_overruled = self.state.changes(self.namespace).any(|change| matches!(change, Change::Track));
        let may_pick =
            tracks && walk.base.precedes_conntrack() && run.template == Template::None && !is_overruled;
        if matches!(acted.act, Act::Notrack | Act::Zone(_)) && !may_pick {
            return;
        }
        self.note_rule(&walk.base, &acted.rule, RuleEffect::Act(acted.act), acted.is_certain, None);
        let mut tuple =
            if tracks && walk.base.precedes_conntrack() { run.arrived } else { self.packet.tuple };
        let end = |tuple: &mut Tuple, source, change: &dyn Fn(&mut SocketAddr)| {
            change(if source { &mut tuple.source } else { &mut tuple.destination })
        };
        match acted.act {
            Act::Ttl(ttl) => {
                self.packet.ttl = ttl.filter(|_| acted.is_certain).unwrap_or(self.packet.ttl);
                // The TTL that was seen is this rule's, so the socket's own is not known.
                for decision in self.decisions.iter_mut().filter(|decision| {
                    (decision.namespace, decision.leg) == (self.namespace, self.packet.leg)
                }) {
                    if let Decided::Sent(sent) = &mut decision.what
                        && sent.ttl_from == TtlSource::Socket
                    {
                        sent.ttl_from = TtlSource::Unknown;
                    }
                }
            }
            _ if !acted.is_certain => return,
            Act::Notrack => run.template = Template::Notrack,
            Act::Zone(zone) => run.template = Template::Zone(zone.unwrap_or(0)),
            Act::Address { source, to: Some(to) } => end(&mut tuple, source, &|end| end.set_ip(to)),
            Act::Port { source, to: Some(to) } => end(&mut tuple, source, &|end| end.set_port(to)),
            _ => {}
        }
        if tracks && walk.base.precedes_conntrack() {
            run.arrived = tuple;
            self.track(tuple, run.template);
            self.translate(run.hook);
        } else {
            self.packet.tuple = tuple;
        }
    }
}

/// Several base chains may lead to one rule.
fn is_same_ending(base: &BaseChain, ending: &Ending, (other_base, other): &(BaseChain, Ending)) -> bool {
    let place = |base: &BaseChain, ending: &Ending| {
        ending.rule.as_ref().map_or((base.name.clone(), 0), |rule| (rule.chain.clone(), rule.position))
    };
    (base.backend, &base.table) == (other_base.backend, &other_base.table)
        && place(base, ending) == place(other_base, other)
}
