//! What is peculiar to the metadata service.

use std::time::Duration;

use super::{Inquiry, Verdict};
use crate::{
    catalog::Cause,
    engine::{facts::Pending, memory::client_key},
    model::{
        event::DropSite,
        finding::{Diagnosis, Outcome},
        node::Cloud,
        story::Sighting,
    },
};

/// SDKs that got no token fall back to IMDSv1, and stay with it.
const FALLBACK_LASTS: Duration = Duration::from_secs(3600);

/// Nitro instances keep their id in DMI, so the command needs no IMDS.
fn modify_options(options: &str) -> String {
    format!(
        "aws ec2 modify-instance-metadata-options --instance-id \"$(cat /sys/class/dmi/id/board_asset_tag)\" {options}"
    )
}

pub fn hop_limit_diagnosis(arrived: u8, needed: u8) -> Diagnosis {
    Diagnosis::observed(Cause::ImdsHopLimit)
        .detail("arrived_ttl", arrived)
        .detail("needed_hop_limit", needed)
        .proof(format!(
            "the reply reached the node with TTL {arrived}; this client needs a hop limit of {needed}"
        ))
        .command(modify_options(&format!("--http-put-response-hop-limit {needed}")))
}

impl Inquiry<'_> {
    pub(super) fn hop_limit(&self, at: &Sighting, site: &DropSite) -> Result<Verdict, Pending> {
        let story = self.story;
        let remembered = self.memory.hops.get(&client_key(story)).map(|(_, hops)| *hops);
        let arrived = story.arrived_ttl.or((at.namespace == self.node()).then_some(at.packet.ttl));
        let (Some(arrived), Some(hops)) = (arrived, story.hops().or(remembered)) else {
            return Ok(Verdict::Undecided);
        };
        Ok(hop_limit_diagnosis(arrived, hops.max(arrived).saturating_add(1))
            .proof(self.fate(at, site))
            .into())
    }

    /// Other clouds' metadata services have no tokens, refuse AWS's requests, and hold long polls.
    pub(super) fn is_foreign_metadata(&self) -> bool {
        self.memory.foreign_metadata || matches!(self.settings.node.cloud, Some(Cloud::Gcp | Cloud::Azure))
    }

    pub(super) fn http_status(&self, status: u16) -> Verdict {
        let story = self.story;
        if self.is_foreign_metadata() {
            return Verdict::Harmless(Outcome::Ok);
        }
        let request = match story.put {
            Some(true) => "the token request",
            Some(false) => "a GET",
            None => "the request",
        };
        let proof = format!("{} answered {request} with {status}", story.target.address);
        if status != 401 {
            let command = (status == 403).then(|| modify_options("--http-endpoint enabled"));
            return Diagnosis::observed(Cause::ImdsRefused)
                .detail("status", status)
                .proof(proof)
                .commands(command)
                .into();
        }
        let client = client_key(story);
        let success = self.memory.imds_success.get(&(client, story.process.name.clone())).map(|(at, _)| at);
        if success.is_some_and(|at| at > story.started) {
            return Verdict::Harmless(Outcome::Ok);
        }
        if self.memory.lost_imds_reply.within(&client, self.since, FALLBACK_LASTS).is_some() {
            return Verdict::Harmless(Outcome::Failed);
        }
        Diagnosis::observed(Cause::ImdsTokenRequired)
            .proof(proof)
            .proof("no token reply to this client was lost, and it did not go on to fetch one")
            .command(modify_options("--http-tokens optional"))
            .into()
    }
}
