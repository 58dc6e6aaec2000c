//! What the packets of IMDS tell beyond their flows' fate: the hop limit, and who asks without a token.

use std::time::Duration;

use probe_model::{
    diagnosis::Diagnosis,
    digest::{FlowNote, Precedent},
    event::{Message, Method, Packet},
    exchange::Effect,
    node::Cloud,
    time::Time,
    words::{Fault, say},
};

use super::{Engine, flow::Flow, review::HOLD, table::FlowId};
use crate::memory::client_key;

/// An SDK that got no token asks without one at once.
const TIME_TO_FALL_BACK: Duration = Duration::from_millis(600);

impl Engine {
    /// `packet` arrived at an exit.
    pub(super) fn take_status(&mut self, id: FlowId, at: Time, packet: &Packet) {
        let (Some(Message::Status(status)), Some(flow)) = (packet.message, self.flows.get(id)) else {
            return;
        };
        let history = &flow.history;
        let has_odd_ttl = self.imds_handshake_ttl.is_some_and(|ttl| ttl != packet.ttl);
        if status == 200 && history.method.map_or(has_odd_ttl, |method| method == Method::Put) {
            self.effects.push(Effect::TokenTtl(packet.ttl));
            self.retention.iter_mut().for_each(|retention| retention.note_token_ttl(packet.ttl));
        }
        let has_tokens =
            !self.memory.foreign_metadata && self.settings.node.cloud.is_none_or(|cloud| cloud == Cloud::Aws);
        // An answer may be seen twice, and acknowledges the end of its request.
        let is_new = flow.audited.replace(packet.ack) != Some(packet.ack);
        if has_tokens && is_new && history.token == Some(false) && history.method != Some(Method::Put) {
            let (client, (namespace, ip)) = (history.client(), client_key(history));
            if let Some(retention) = self.retention.as_mut().filter(|_| flow.record_state.is_held()) {
                flow.record_state.note(FlowNote::Audited(packet.ack));
                retention.count_imds_v1(client.clone());
            }
            self.effects.push(Effect::Tokenless(client, 1));
            if status == 200 {
                self.learn(Precedent::ServedWithoutToken { namespace, ip }, at);
            }
        }
    }

    /// Adds whether a client that got no token did without. `None` while it still may.
    pub(super) fn with_fallback(&self, flow: &Flow, mut diagnosis: Diagnosis) -> Option<Diagnosis> {
        let Fault::ImdsHopLimit(fault) = &mut diagnosis.fault else { return Some(diagnosis) };
        let history = &flow.history;
        if history.process.is_check || !self.settings.sees_tokens {
            return Some(diagnosis);
        }
        let fell_back = self.memory.served_without_token.get(&client_key(history)).is_some();
        let has_had_time =
            flow.closed.as_ref().is_some_and(|(at, _)| self.now.since(*at) >= TIME_TO_FALL_BACK)
                || flow.loss.as_ref().is_none_or(|loss| self.now.since(loss.sighting.at) >= HOLD);
        fault.fell_back_to_v1 = Some(fell_back);
        (fell_back || has_had_time || self.finishing)
            .then(|| diagnosis.proofs(fell_back.then(say::fell_back_to_v1)))
    }
}
