//! IPsec policies, which discard what they cannot protect.

use std::net::IpAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    lookup::IpsecPolicies,
    network::IpsecDirection,
    words::{fault, say},
};

use super::{Inquiry, Ruling};

impl Inquiry<'_> {
    /// The first policy in each direction decides, and one that demands nothing lets the packet pass.
    pub(super) fn ipsec(&self, namespace: Namespace, source: IpAddr, destination: IpAddr) -> Ruling {
        let policies = self.try_ask(IpsecPolicies { namespace })?.map_or(&[][..], Vec::as_slice);
        let deciding = [IpsecDirection::Out, IpsecDirection::Fwd, IpsecDirection::In].into_iter().filter_map(
            |direction| {
                let covering = policies.iter().filter(|policy| {
                    policy.source.contains(&source) && policy.destination.contains(&destination)
                });
                covering.filter(|policy| policy.direction == direction).min_by_key(|policy| policy.priority)
            },
        );
        Ok(deciding.into_iter().find(|policy| policy.blocks || policy.demands.is_some()).map(|policy| {
            Diagnosis::observed(fault::XfrmDrop::new(policy.to_string()))
                .proof(say::ipsec_policy(policy, self.zone(namespace)))
                .step(self.look(namespace, "ip xfrm policy"))
                .deliberate()
        }))
    }
}
