//! Packets that a rule hands to a program in userspace.

use probe_model::{
    event::{DropSite, Namespace},
    finding::{Confidence, Diagnosis},
    lookup::QueuesIn,
};
use probe_netfilter::chains::{Action, Hook};

use super::{QUEUEING, Suspect, blame};
use crate::{
    explain::{Inquiry, Ruling},
    facts::Pending,
    story::Sighting,
};

const RESTART: &str = "Restart the program that serves this queue; for a table of network policies, that is the \
    policy agent's pod on this node. Removing the rule would go around what it enforces.";

impl Inquiry<'_> {
    pub(super) fn queue_dropped(
        &self,
        diagnosis: Diagnosis,
        at: &Sighting,
        site: &DropSite,
        suspect: Suspect,
        number: Option<u16>,
    ) -> Result<Diagnosis, Pending> {
        let diagnosis = diagnosis.detail("queue", number);
        if site.location_is(QUEUEING) {
            let proof = "nothing listens on that queue, and the rule does not let packets pass then";
            return Ok(diagnosis.proof(proof).advise(RESTART).step(self.list_node_pods()));
        }
        if site.location_is(&["nfqnl_enqueue_packet"]) {
            return Ok(diagnosis.proof("that queue is full").advise(RESTART).step(self.list_node_pods()));
        }
        let diagnosis =
            diagnosis.proof("it was dropped once the queue's listener had given its verdict").deliberate();
        let policy = self.policy_of(suspect)?.filter(|_| at.namespace == self.node());
        Ok(match policy {
            Some(policy) => self.blame_policy(diagnosis, &policy, suspect),
            None => diagnosis.advise("The program that serves this queue decides. Allow the traffic there."),
        })
    }

    /// A request that vanished in `namespace` may be waiting for a verdict that never comes.
    pub(in crate::explain) fn held_in_queue(&self, namespace: Namespace) -> Ruling {
        let Some(queues) = self.try_ask(QueuesIn { namespace })? else { return Ok(None) };
        if queues.iter().all(|(_, waiting)| *waiting == 0) {
            return Ok(None);
        }
        let endpoint =
            self.todays_endpoints()?.and_then(|all| all.first().copied()).unwrap_or(self.story.endpoint());
        let is_local =
            self.network(namespace)?.is_some_and(|network| network.owner_of(endpoint.ip()).is_some());
        let onward: &[Hook] = match self.entrance(namespace) {
            _ if is_local => &[Hook::Input],
            Hook::Output => &[Hook::Postrouting],
            _ => &[Hook::Forward, Hook::Postrouting],
        };
        for hook in [self.entrance(namespace)].iter().chain(onward) {
            for walk in self.rehearse(namespace, *hook, endpoint)? {
                for ending in &walk.endings {
                    let holds = |(number, waiting): &&(u16, u32)| {
                        *waiting > 0 && ending.action == Action::Queue(Some(*number))
                    };
                    let Some((number, waiting)) = queues.iter().find(holds) else { continue };
                    let diagnosis = blame(&[Suspect { walk, ending }])
                        .detail("queue", *number)
                        .proof(format!("the request went no further, and queue {number} holds {waiting} without a verdict"))
                        .advise(RESTART)
                        .step(self.list_node_pods());
                    return Ok(Some(Diagnosis { confidence: Confidence::Inferred, ..diagnosis }));
                }
            }
        }
        Ok(None)
    }
}
