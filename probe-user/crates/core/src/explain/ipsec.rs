//! IPsec policies, which discard what they cannot protect.

use std::net::IpAddr;

use probe_model::{event::Namespace, finding::Diagnosis, lookup::IpsecPolicies, words::Cause};

use super::{Inquiry, Ruling};

impl Inquiry<'_> {
    /// The first policy in each direction decides, and one that demands nothing lets the packet pass.
    pub(super) fn ipsec(&self, namespace: Namespace, source: IpAddr, destination: IpAddr) -> Ruling {
        let policies = self.try_ask(IpsecPolicies { namespace })?.map_or(&[][..], Vec::as_slice);
        let deciding = ["out", "fwd", "in"].into_iter().filter_map(|direction| {
            let covering = policies
                .iter()
                .filter(|own| own.source.contains(&source) && own.destination.contains(&destination));
            covering.filter(|own| own.direction == direction).min_by_key(|own| own.priority)
        });
        Ok(deciding.into_iter().find(|own| own.blocks || own.demands.is_some()).map(|own| {
            let policy = format!("src {} dst {} dir {}", own.source, own.destination, own.direction);
            let effect = match own.demands {
                Some((peer, id)) if !own.blocks => format!("demands an association with {peer} (reqid {id})"),
                _ => "blocks it".to_owned(),
            };
            Diagnosis::observed(Cause::XfrmDrop)
                .proof(format!("the policy `{policy}` {} {effect}", self.whereabouts(namespace)))
                .detail("policy", policy)
                .step(self.look(namespace, "ip xfrm policy"))
                .deliberate()
        }))
    }
}
