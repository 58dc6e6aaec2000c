//! What the node's state alone proves about a failed request of `check`: without eBPF, or where a local
//! proxy answered, whose status no hook can read.

use probe_model::{
    diagnosis::Diagnosis,
    finding::Outcome,
    host::{ProxyMode, Reply},
    lookup::DataplaneNow,
    target::Dialect,
    words::{fault, say},
};

use super::{Diagnoser, MaybeDiagnosis, Verdict, first_of};
use crate::facts::Pending;

impl Diagnoser<'_> {
    pub(super) fn untraced(&self, reply: &Reply) -> Result<Verdict, Pending> {
        let history = self.history;
        match (history.target.dialect, reply.refusal) {
            (Dialect::Dns, Some(rcode)) => return Ok(self.dns_error(rcode as u8)?.into()),
            (_, Some(status)) => return self.refused_with(status),
            _ => {}
        }
        if reply.connected {
            return Ok(self.ttl_too_low(reply).map_or(Verdict::Undecided, Verdict::Found));
        }
        first_of!(self.no_service_rule());
        Ok(if history.target.is_default() && history.place().is_node() {
            Verdict::Harmless(Outcome::NotOffered)
        } else {
            Verdict::Undecided
        })
    }

    /// The status may be a local proxy's, and must then not be blamed on IMDS.
    fn refused_with(&self, status: u16) -> Result<Verdict, Pending> {
        let history = self.history;
        for namespace in history.place().attachments.iter().map(|veth| veth.namespace).chain([self.node()]) {
            if !self.always_translates(namespace)? {
                continue;
            }
            let onward = self.memory.direct_request.within(
                &(namespace, history.target.address),
                self.since,
                self.settings.timeout.saturating_mul(2),
            );
            return Ok(match onward {
                Some(()) => Verdict::Harmless(Outcome::Proxied),
                None if !history.is_traced() || namespace == self.node() => Verdict::Undecided,
                None => self.sidecar_blocked(namespace, None, say::proxy_refused(status))?.into(),
            });
        }
        Ok(if matches!(status, 400 | 403 | 429 | 503) {
            self.http_status(status)
        } else {
            Verdict::Undecided
        })
    }

    /// Each namespace on the way routes the reply, and takes one off.
    fn ttl_too_low(&self, reply: &Reply) -> Option<Diagnosis> {
        let hops =
            self.history.place().attachments.iter().filter(|attachment| !attachment.shared).count() as u8;
        let arrived = reply.host_token_ttl.filter(|ttl| *ttl <= hops && self.history.target.is_metadata())?;
        let diagnosis =
            self.hop_limit_diagnosis(arrived, hops.saturating_add(1)).proof(say::ttl_seen_by_host());
        Some(diagnosis.only_inferred())
    }

    fn no_service_rule(&self) -> MaybeDiagnosis {
        let (target, network) = (&self.history.target, self.network(self.node())?);
        let is_direct = network.is_none_or(|network| {
            network.links.iter().any(|link| network.is_on_link(link, target.address.ip()))
        });
        // Where kube-proxy has written other rules, this Service may merely lack endpoints.
        if !target.cluster_ip
            || is_direct
            || self.ask(DataplaneNow {})?.is_none_or(|dataplane| dataplane.proxy_mode != ProxyMode::None)
        {
            return Ok(None);
        }
        let proof = say::untranslated_and_unanswered(target.address);
        Ok(self.todays_endpoints()?.filter(Vec::is_empty).map(|_| {
            Diagnosis::inferred(fault::ServiceNotTranslated::new()).proof(proof).step(self.list_node_pods())
        }))
    }
}
