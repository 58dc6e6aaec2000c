//! Packets that a rule hands to a program in userspace.

use probe_model::{
    diagnosis::Diagnosis,
    event::{DropSite, Namespace},
    lookup::QueuesIn,
    words::say,
};
use probe_netfilter::chains::{Action, Hook};

use super::{QUEUEING, Suspect, blame, culprit};
use crate::{
    explain::{Diagnoser, MaybeDiagnosis},
    facts::Pending,
    history::Sighting,
};

impl Diagnoser<'_> {
    pub(super) fn queue_dropped(
        &self,
        diagnosis: Diagnosis,
        at: &Sighting,
        site: &DropSite,
        suspect: Suspect,
        number: Option<u16>,
    ) -> Result<Diagnosis, Pending> {
        let diagnosis = diagnosis.of(culprit(&[suspect]).queue(number));
        if site.location_is(QUEUEING) {
            let proof = say::queue_has_no_listener();
            return Ok(diagnosis
                .proof(proof)
                .advise(say::restart_queue_listener())
                .step(self.list_node_pods()));
        }
        if site.location_is(&["nfqnl_enqueue_packet"]) {
            return Ok(diagnosis
                .proof(say::queue_full())
                .advise(say::restart_queue_listener())
                .step(self.list_node_pods()));
        }
        let diagnosis = diagnosis.proof(say::queue_verdict()).deliberate();
        let policy = self.policy_of(suspect)?.filter(|_| at.namespace == self.node());
        match policy {
            Some(policy) => self.blame_policy(diagnosis, &policy, suspect, &at.packet),
            None => Ok(diagnosis.advise(say::allow_in_queue_listener())),
        }
    }

    /// A request that vanished in `namespace` may be waiting for a verdict that never comes.
    pub(in crate::explain) fn held_in_queue(&self, namespace: Namespace) -> MaybeDiagnosis {
        let Some(queues) = self.try_ask(QueuesIn { namespace })? else { return Ok(None) };
        if queues.iter().all(|(_, waiting)| *waiting == 0) {
            return Ok(None);
        }
        let endpoint =
            self.todays_endpoints()?.and_then(|all| all.first().copied()).unwrap_or(self.history.endpoint());
        let is_local =
            self.network(namespace)?.is_some_and(|network| network.owner_of(endpoint.ip()).is_some());
        let onward: &[Hook] = match self.entrance(namespace) {
            _ if is_local => &[Hook::Input],
            Hook::Output => &[Hook::Postrouting],
            _ => &[Hook::Forward, Hook::Postrouting],
        };
        for hook in [self.entrance(namespace)].iter().chain(onward) {
            for walk in self.walks_today(namespace, *hook, endpoint)? {
                for ending in &walk.endings {
                    let holds = |(number, waiting): &&(u16, u32)| {
                        *waiting > 0 && ending.action == Action::Queue(Some(*number))
                    };
                    let Some((number, waiting)) = queues.iter().find(holds) else { continue };
                    let found = [Suspect { walk, ending }];
                    let diagnosis = blame(&found)
                        .of(culprit(&found).queue(Some(*number)))
                        .proof(say::queue_holds(*number, *waiting))
                        .advise(say::restart_queue_listener())
                        .step(self.list_node_pods());
                    return Ok(Some(diagnosis.only_inferred()));
                }
            }
        }
        Ok(None)
    }
}
