//! A resolver that answers with an error, or not at all.

use std::net::SocketAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::Fate,
    step::Step,
    target::BuiltIn,
    words::{Sentence, fault, say},
};

use super::Diagnoser;
use crate::facts::Pending;

impl Diagnoser<'_> {
    /// Where the resolver is on this node: a query of its own that has failed since the client asked.
    fn failed_upstream(&self) -> Result<Option<(SocketAddr, Fate)>, Pending> {
        let (history, resolver) = (self.history, self.history.endpoint().ip());
        if !history.target.is_resolver() || !history.is_served_here() {
            return Ok(None);
        }
        // A resolver on the host's network asks from whichever address its route gives.
        let node = self.unless_unknown(self.network(self.node()))?.flatten();
        let is_nodes = |address| node.is_some_and(|node| node.owner_of(address).is_some());
        let failures = self.memory.onward_failures.iter().filter(|(source, at, _)| {
            *at >= history.started && (**source == resolver || (is_nodes(resolver) && is_nodes(**source)))
        });
        Ok(failures
            .map(|(_, at, (upstream, fate))| (at, *upstream, *fate))
            .min_by_key(|(at, to, _)| (*at, *to))
            .map(|(_, to, fate)| (to, fate)))
    }

    fn with_upstream(&self, diagnosis: Diagnosis, failure: Option<(SocketAddr, Fate)>) -> Diagnosis {
        let diagnosis = diagnosis.steps(self.resolver_log());
        let Some((upstream, fate)) = failure else { return diagnosis };
        diagnosis.proof(say::upstream_failed(upstream, fate)).advise(say::follow_upstream(upstream))
    }

    pub(super) fn resolver_log(&self) -> Option<Step> {
        let target = &self.history.target;
        (target.cluster_ip && target.service == BuiltIn::DNS.service())
            .then(|| Step::on_workstation("kubectl -n kube-system logs -l k8s-app=kube-dns"))
    }

    pub(super) fn dns_error(&self, rcode: u8) -> Result<Diagnosis, Pending> {
        let failure = self.failed_upstream()?;
        let fault = fault::DnsServerError { rcode, upstream: failure.map(|(upstream, _)| upstream) };
        let proof = say::rcode_answered(self.history.endpoint(), rcode);
        Ok(self.with_upstream(Diagnosis::observed(fault).proof(proof), failure))
    }

    /// The request reached its server on this node.
    pub(super) fn silent_server(&self, proof: Sentence) -> Result<Diagnosis, Pending> {
        let failure = self.failed_upstream()?;
        let fault = fault::ServerSilent { upstream: failure.map(|(upstream, _)| upstream) };
        Ok(self.with_upstream(Diagnosis::inferred(fault).proof(proof), failure))
    }
}
