//! A request that came in for a server on this node, and to which no answer left, although no drop was seen.

use probe_model::{event::Point, words::say};

use super::{Inquiry, Verdict, first_of};
use crate::facts::Pending;

impl Inquiry<'_> {
    pub(super) fn unanswered_here(&self) -> Result<Verdict, Pending> {
        let (story, node, server) = (self.story, self.node(), self.story.endpoint());
        first_of!(self.wiring(node));
        if !story.is_traced() {
            return Ok(Verdict::Undecided);
        }
        first_of!(self.unresolved(node, server.ip()), self.held_in_queue(node));
        let has_arrived = story.place.is_node() || self.went_to_its_pod(server)?;
        if has_arrived || story.replies().next().is_some() {
            // The answer may wait for its next hop.
            first_of!(
                self.unresolved(story.place.namespace, story.far_end()),
                self.unresolved(node, story.far_end())
            );
        }
        if story.replies().next().is_some() {
            return Ok(Verdict::Undecided);
        }
        if has_arrived {
            return Ok(self
                .silent_server(say::reached_in_vain(server, self.zone(story.place.namespace)))?
                .into());
        }
        let sent =
            story.requests().rfind(|stop| stop.namespace == node && stop.packet.point == Point::Transmit);
        if let Some((sent, used)) = sent
            .zip(self.network(node)?)
            .and_then(|(sent, network)| Some((sent, network.link(sent.packet.device)?)))
        {
            first_of!(self.pod_sought_on(server.ip(), used, sent.packet.mark));
        }
        Ok(Verdict::Undecided)
    }
}
