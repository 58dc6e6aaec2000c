//! What tells this machine from others: for its Node, and for its clock.

use std::{fs, net::IpAddr, time::Duration};

use nix::{
    ifaddrs::getifaddrs,
    libc,
    time::{ClockId, clock_gettime},
    unistd::gethostname,
};
use probe_linux::node::kubelet;
use probe_model::recording::Clock;

use crate::{
    cluster::{Access, Machine, Request},
    plan::Plan,
};

/// The name that a kubelet here would register under, unless its cloud says otherwise.
pub fn name(plan: &Plan) -> String {
    let named = plan.node_name.clone().or_else(|| kubelet::flag("--hostname-override"));
    named.or_else(|| gethostname().ok()?.into_string().ok()).unwrap_or_default().to_lowercase()
}

fn boot_id() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

fn addresses() -> Vec<IpAddr> {
    let addresses = getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let four = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        four.or(address.as_sockaddr_in6().map(|address| address.ip().into()))
    };
    addresses.filter_map(ip).collect()
}

/// The request that examines this machine's Node.
pub fn request(access: Access, plan: &Plan) -> Request {
    let (first_name, given_name) = (name(plan), plan.node_name.clone());
    let identify = move || Machine {
        name: given_name
            .clone()
            .or_else(|| Some(kubelet::flag("--hostname-override")?.to_lowercase()))
            .unwrap_or(first_name.clone()),
        is_named: given_name.is_some(),
        uptime: clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::MAX, Duration::from),
        boot_id: boot_id(),
        addresses: addresses(),
    };
    Request { access, machine: Some(Box::new(identify)), expectations: plan.expect.clone() }
}

pub fn clock() -> Clock {
    // SAFETY: zeros are a valid `timex`, and with no mode set the call only fills it in.
    let (state, error) = unsafe {
        let mut about: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut about), about.maxerror)
    };
    let is_synchronised = (libc::TIME_OK..libc::TIME_ERROR).contains(&state);
    Clock { boot_id: boot_id(), error: is_synchronised.then(|| Duration::from_micros(error.unsigned_abs())) }
}
