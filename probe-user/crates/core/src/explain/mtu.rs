//! Packets that are too large for some link.

use probe_model::{
    diagnosis::Diagnosis,
    event::Protocol,
    step::{Change, Step},
    words::{fault, say},
};
use probe_netfilter::chains::Hook;

use super::{Diagnoser, remedy::NewRule};
use crate::facts::Pending;

/// No IPv6 link is narrower, and few IPv4 paths are.
const SAFE_MTU: u32 = 1280;
const SMALLEST_MTU: u32 = 576;

impl Diagnoser<'_> {
    /// `mtu` is that of the link that refused it.
    pub(super) fn too_big(&self, mtu: Option<u32>) -> Result<Diagnosis, Pending> {
        let has_shaken_hands = self.history.established.is_some();
        let diagnosis = Diagnosis::observed(fault::MtuBlackhole::new()).steps(self.clamp(mtu)?);
        Ok(if has_shaken_hands {
            diagnosis
        } else {
            diagnosis.summed_up(say::too_big_for_a_link()).advise(say::raise_the_mtu())
        })
    }

    pub(super) fn fragment_lost(&self) -> Diagnosis {
        let endpoint = self.history.endpoint();
        Diagnosis::inferred(fault::FragmentLost::new(endpoint)).proof(say::first_fragment_only(endpoint))
    }

    pub(super) fn unfilled(&self) -> Result<Diagnosis, Pending> {
        let proof = say::hole_in_reply();
        // Untraced, the endpoint that the clamp needs may be unknown.
        let steps = if self.history.departure.is_some() { self.clamp(None)? } else { Vec::new() };
        Ok(Diagnosis::inferred(fault::MtuBlackhole::new()).proof(proof).steps(steps))
    }

    /// Makes both ends of new connections to this endpoint use segments that fit `mtu`.
    pub(super) fn clamp(&self, mtu: Option<u32>) -> Result<Vec<Step>, Pending> {
        if self.history.protocol != Protocol::Tcp
            || self.skips_the_node()
            || self.bypass().is_some()
            || mtu.is_some_and(|mtu| mtu < SMALLEST_MTU)
        {
            return Ok(Vec::new());
        }
        let (address, family) = (self.history.endpoint().ip(), self.family());
        let size = mtu.unwrap_or(SAFE_MTU).saturating_sub(if address.is_ipv4() { 40 } else { 60 });
        let step = |(hook, side)| {
            let rule = NewRule {
                iptables: format!("-{side} {address} -p tcp --tcp-flags SYN SYN -j TCPMSS --set-mss {size}"),
                nft: format!("{family} {side}addr {address} tcp flags syn tcp option maxseg size set {size}"),
            };
            self.add_first(self.node(), "mangle", hook, &rule, Change::Limit)
        };
        [(Hook::Postrouting, 'd'), (Hook::Prerouting, 's')].into_iter().map(step).collect()
    }
}
