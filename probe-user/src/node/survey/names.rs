//! The addresses of host names, as this machine's resolver gives them over time.

use std::{
    collections::BTreeMap,
    net::{IpAddr, ToSocketAddrs},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use crate::cluster::resolve_without_plugins;

/// A load balancer's name gives a few of its addresses at a time, and clients cache them.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MAX_EACH: usize = 16;

#[derive(Clone, Default)]
pub struct Names(BTreeMap<String, BTreeMap<IpAddr, Instant>>);

impl Names {
    fn look_up(&mut self, name: &str) -> std::io::Result<()> {
        resolve_without_plugins();
        let (known, now) = (self.0.entry(name.to_owned()).or_default(), Instant::now());
        known.extend(
            (name, 0).to_socket_addrs()?.take(MAX_EACH).map(|address| (address.ip().to_canonical(), now)),
        );
        let mut latest: Vec<_> = known
            .iter()
            .map(|(ip, at)| (at.elapsed(), *ip, *at))
            .filter(|(age, ..)| *age < KEPT_FOR)
            .collect();
        latest.sort_unstable();
        *known = latest.into_iter().take(MAX_EACH).map(|(_, ip, at)| (ip, at)).collect();
        Ok(())
    }

    /// While the resolver fails, they are the last that it gave.
    pub fn addresses(&mut self, name: &str) -> Result<Vec<IpAddr>> {
        match (self.look_up(name), Vec::from_iter(self.0[name].keys().copied())) {
            (Err(error), known) if known.is_empty() => bail!(
                "the node cannot resolve {name} ({error}). Give a Service as svc/NAMESPACE/NAME, or an address. \
                 `probe check` resolves a name as each pod would"
            ),
            (_, known) => Ok(known),
        }
    }

    /// Says whether any has other addresses now.
    pub fn refresh(&mut self) -> bool {
        let before = self.0.clone();
        before.keys().for_each(|name| _ = self.look_up(name));
        !before.values().flat_map(BTreeMap::keys).eq(self.0.values().flat_map(BTreeMap::keys))
    }
}
