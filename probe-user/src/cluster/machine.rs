//! Tells which Node is this machine.

use std::{fs, net::IpAddr, time::Duration};

use nix::{
    ifaddrs::getifaddrs,
    time::{ClockId, clock_gettime},
    unistd::gethostname,
};
use probe_linux::node::kubelet;
use probe_model::cluster::Node;

/// A kubelet needs this long to register.
const BOOTING_FOR: Duration = Duration::from_secs(120);

pub struct Machine {
    pub given_name: Option<String>,
}

impl Machine {
    /// The name that a kubelet here would register under, unless its cloud says otherwise.
    pub fn name(&self) -> String {
        let named = self.given_name.clone().or_else(|| kubelet::flag("--hostname-override"));
        named.or_else(|| gethostname().ok()?.into_string().ok()).unwrap_or_default().to_lowercase()
    }

    pub fn is_booting(&self) -> bool {
        self.given_name.is_none()
            && clock_gettime(ClockId::CLOCK_BOOTTIME).is_ok_and(|uptime| Duration::from(uptime) < BOOTING_FOR)
    }

    /// Rates how surely a Node of another name is this machine, as on EKS. 0 means that it is not.
    pub fn likeness(&self) -> impl Fn(&Node) -> u8 {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let addresses: Vec<IpAddr> = getifaddrs()
            .into_iter()
            .flatten()
            .filter_map(|interface| {
                let address = interface.address?;
                let four = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
                four.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
            })
            .collect();
        let is_guessing = self.given_name.is_none();
        move |node| {
            let status = &node.status;
            let mut known = status.addresses.iter().filter_map(|listed| listed.address.parse().ok());
            // Nodes in containers share a boot, and a Node that is not initialised has no address yet.
            let by_address = known.any(|address| addresses.contains(&address));
            let by_boot = !boot.is_empty() && status.node_info.boot_id == boot.trim();
            u8::from(is_guessing) * (2 * u8::from(by_address) + u8::from(by_boot))
        }
    }
}
