//! Tells which Node is this machine.

use std::{net::IpAddr, time::Duration};

use probe_model::cluster::Node;

/// A kubelet needs this long to register.
const BOOTING_FOR: Duration = Duration::from_secs(120);

pub struct Machine {
    pub name: String,
    /// The user gave its name, so there is nothing to guess.
    pub is_named: bool,
    pub uptime: Duration,
    pub boot_id: Option<String>,
    pub addresses: Vec<IpAddr>,
}

impl Machine {
    pub fn is_booting(&self) -> bool {
        !self.is_named && self.uptime < BOOTING_FOR
    }

    /// Rates how surely a Node of another name is this machine, as on EKS. 0 means that it is not.
    pub fn likeness(&self, Node { status, .. }: &Node) -> u8 {
        let mut known = status.addresses.iter().filter_map(|listed| listed.address.parse().ok());
        // Nodes in containers share a boot, and a Node that is not initialised has no address yet.
        let by_address = known.any(|address| self.addresses.contains(&address));
        let by_boot = self.boot_id.as_ref() == Some(&status.node_info.boot_id);
        u8::from(!self.is_named) * (2 * u8::from(by_address) + u8::from(by_boot))
    }
}
