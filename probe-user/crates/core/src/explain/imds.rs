//! What is peculiar to the metadata service.

use std::time::Duration;

use probe_model::{
    diagnosis::Diagnosis,
    finding::Outcome,
    node::{Cloud, Provisioner},
    step::{Step, placeholder},
    text::shell_word,
    words::{fault, say},
};

use super::{Diagnoser, Verdict};
use crate::{facts::Pending, history::Sighting, memory::client_key};

/// SDKs that got no token fall back to IMDSv1, and stay with it.
const FALLBACK_LASTS: Duration = Duration::from_secs(3600);

impl Diagnoser<'_> {
    /// The flags that make `aws ec2` mean this instance, wherever it is run.
    fn instance_flags(&self, id_flag: &str) -> String {
        let instance = &self.settings.instance;
        let word = |value: &Option<String>, name| {
            value.as_deref().map_or(placeholder(name), |value| shell_word(value).into_owned())
        };
        format!(
            "--region {} {id_flag} {}",
            word(&instance.region, "region"),
            word(&instance.id, "instance-id")
        )
    }

    pub(super) fn hop_limit_diagnosis(&self, arrived: u8, needed: u8) -> Diagnosis {
        let set = |limit| {
            let flags = self.instance_flags("--instance-id");
            format!("aws ec2 modify-instance-metadata-options {flags} --http-put-response-hop-limit {limit}")
        };
        let advice =
            self.settings.instance.provisioner.map(|provisioner| say::raise_hop_limit(provisioner, needed));
        let diagnosis = Diagnosis::observed(fault::ImdsHopLimit::new(arrived, needed))
            .proof(say::arrived_with_ttl(arrived, needed))
            .deliberate();
        if self.settings.instance.provisioner == Some(Provisioner::AutoMode) {
            return diagnosis.advise(say::hop_limit_is_fixed());
        }
        diagnosis.step(Step::on_workstation(set(needed)).undone_by(set(arrived)).lasting()).advise(advice)
    }

    pub(super) fn hop_limit(&self, at: &Sighting) -> Result<Verdict, Pending> {
        let history = self.history;
        let remembered = self.memory.hops.get(&client_key(history)).map(|(_, hops)| *hops);
        let arrived = history.arrived_ttl.or((at.namespace == self.node()).then_some(at.packet.ttl));
        let (Some(arrived), Some(hops)) = (arrived, history.hops().or(remembered)) else {
            return Ok(Verdict::Undecided);
        };
        Ok(self.hop_limit_diagnosis(arrived, hops.max(arrived).saturating_add(1)).into())
    }

    /// Other clouds' metadata services have no tokens, refuse AWS's requests, and hold long polls.
    pub(super) fn is_foreign_metadata(&self) -> bool {
        self.memory.foreign_metadata || matches!(self.settings.node.cloud, Some(Cloud::Gcp | Cloud::Azure))
    }

    pub(super) fn http_status(&self, status: u16) -> Verdict {
        let history = self.history;
        if self.is_foreign_metadata() {
            return Verdict::Harmless(Outcome::Ok);
        }
        let proof = say::status_answered(history.target.address, history.method, status);
        if status != 401 {
            let diagnosis =
                Diagnosis::observed(fault::ImdsRefused { status }).proof(proof).advise(match status {
                    403 => say::see_if_metadata_is_off(),
                    400 => say::mend_token_request(),
                    _ => say::ask_metadata_less(),
                });
            let flags = self.instance_flags("--instance-ids");
            let query = "--query 'Reservations[].Instances[].MetadataOptions'";
            let look = Step::on_workstation(format!("aws ec2 describe-instances {flags} {query}"));
            return if status == 403 { diagnosis.step(look).deliberate() } else { diagnosis }.into();
        }
        let client = client_key(history);
        let success = self.memory.imds_success.get(&(client, history.process.name.clone())).map(|(at, _)| at);
        if success.is_some_and(|at| at > history.started) {
            return Verdict::Harmless(Outcome::Ok);
        }
        if history.token == Some(true) {
            let proof = say::despite_token(&proof);
            return Diagnosis::observed(fault::ImdsTokenRejected::new()).proof(proof).into();
        }
        if self.memory.lost_imds_reply.within(&client, self.since, FALLBACK_LASTS).is_some() {
            return Verdict::Harmless(Outcome::Failed);
        }
        if history.token.is_none() && self.settings.sees_tokens {
            return Verdict::Undecided;
        }
        Diagnosis::observed(fault::ImdsTokenRequired::new())
            .proof(proof)
            .proof(say::no_token_fetched())
            .deliberate()
            .into()
    }
}
