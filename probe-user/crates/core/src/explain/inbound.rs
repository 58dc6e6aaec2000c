//! What differs for a connection that came in from outside under `--inbound`.

use probe_model::{
    diagnosis::Diagnosis,
    event::Packet,
    lookup::VirtualServer,
    trail::{Decided, Leg},
    words::{Cause, fault, say},
};
use probe_netfilter::chains::{Action, Hook, Walk};

use super::Diagnoser;
use crate::facts::Pending;

/// A Service's chain is reached only for one of its own addresses and ports.
fn publishes(walk: &Walk) -> bool {
    let is_services = |chain: &String| {
        ["KUBE-EXT-", "KUBE-SVC-", "KUBE-FW-", "external-"].iter().any(|start| chain.starts_with(start))
    };
    walk.base.nat
        && (walk.jumps.iter().any(is_services)
            || walk.endings.iter().any(|ending| matches!(ending.action, Action::Dnat(_))))
}

impl Diagnoser<'_> {
    /// Whether it asked for a port of the node that leads to no pod.
    pub(super) fn is_unpublished(&self, diagnosis: &Diagnosis) -> Result<bool, Pending> {
        let (history, asked) = (self.history, self.history.target.address);
        if !history.is_from_outside()
            || !history.place().is_node()
            || self.heading() != Some(asked)
            || diagnosis.cause() == Cause::ServiceNoEndpoints
        {
            return Ok(false);
        }
        Ok(!self.walks_today(self.node(), Hook::Prerouting, asked)?.iter().any(publishes)
            && self.try_ask(VirtualServer { protocol: history.protocol, address: asked })?.is_none()
            && self.mapped_backends()?.flatten().is_none())
    }

    /// Such a reply often arrives, so this is said only once the client has asked again.
    pub(super) fn reply_by_another_exit(&self, reply: &Packet) -> Diagnosis {
        let arrived_by = self.history.requests().next().map(|first| first.packet.device_name.as_str());
        let routed = self.last(|decision| {
            (decision.leg == Leg::Reply && matches!(decision.what, Decided::Route(_))).then_some(decision)
        });
        Diagnosis::inferred(fault::Misrouted::new().interface(&reply.device_name))
            .summed_up(say::reply_takes_another_exit())
            .proofs([say::came_by_another(arrived_by.unwrap_or_default(), reply)])
            .proofs(routed.map(say::decision))
            .proofs([say::client_asked_again()])
            .advise(say::send_replies_back())
            .step(self.look(
                self.node(),
                if reply.tuple.source.is_ipv4() { "ip rule show" } else { "ip -6 rule show" },
            ))
    }
}
