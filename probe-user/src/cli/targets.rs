//! The flags that name targets, and what stands in for those that are not given.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use probe_linux::node::{discovery, root::HostRoot};
use probe_model::{
    event::Namespace,
    target::{BuiltIn, Source, Target, is_link_local},
};

/// The kernel's table has room for this many, over two protocols.
pub const MAX_TARGETS: usize = 64;
const DEFAULT_IMDS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
];

/// `None` stands for `none`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Choice(Option<SocketAddr>);

fn choice<const DEFAULT_PORT: u16>(text: &str) -> Result<Choice, String> {
    let text = text.trim();
    if text == "none" {
        return Ok(Choice(None));
    }
    let bare = || {
        text.trim_start_matches('[').trim_end_matches(']').parse().map(|ip| SocketAddr::new(ip, DEFAULT_PORT))
    };
    let address: Option<SocketAddr> = text.parse().or_else(|_| bare()).ok();
    let address = address.filter(|address| address.port() != 0 && !address.ip().is_unspecified());
    let address = address
        .ok_or("give an IP address, such as 192.0.2.1, 192.0.2.1:443 or [2001:db8::1]:443, or `none`")?;
    Ok(Choice(Some(SocketAddr::new(address.ip().to_canonical(), address.port()))))
}

#[derive(Clone, clap::Args)]
pub struct TargetFlags {
    /// The metadata service, or `none` [default: 169.254.169.254 and fd00:ec2::254]
    #[arg(long, env = "PROBE_IMDS", value_name = "ADDR[:PORT]", value_delimiter = ',', value_parser = choice::<80>)]
    imds: Vec<Choice>,
    /// The Kubernetes API's ClusterIP, or `none` [default: discovered]
    #[arg(long, env = "PROBE_API", value_name = "ADDR[:PORT]", value_delimiter = ',', value_parser = choice::<443>)]
    api: Vec<Choice>,
    /// The cluster's resolver, or `none` [default: discovered]
    #[arg(long, env = "PROBE_DNS", value_name = "ADDR[:PORT]", value_delimiter = ',', value_parser = choice::<53>)]
    dns: Vec<Choice>,
}

impl TargetFlags {
    fn of(&self, target: &BuiltIn) -> &[Choice] {
        let flags = [&self.imds, &self.api, &self.dns];
        BuiltIn::ALL
            .into_iter()
            .zip(flags)
            .find(|(known, _)| *known == target)
            .map_or(&[], |(_, choices)| choices)
    }

    pub fn is_given(&self, target: &BuiltIn) -> bool {
        !self.of(target).is_empty()
    }

    /// Those that are wanted, but whose address is not known.
    pub fn missing(&self, targets: &[Target]) -> Vec<&'static BuiltIn> {
        let is_found = |wanted: &BuiltIn| targets.iter().any(|target| target.name == wanted.name);
        BuiltIn::ALL.into_iter().filter(|wanted| !self.is_given(wanted) && !is_found(wanted)).collect()
    }

    pub fn resolve(&self, host: &HostRoot, node: Namespace) -> Result<Vec<Target>> {
        let mut targets: Vec<Target> = Vec::new();
        for built_in in BuiltIn::ALL {
            let (choices, flag) = (self.of(built_in), built_in.name.id());
            let given: Vec<SocketAddr> = choices.iter().filter_map(|choice| choice.0).collect();
            ensure!(
                given.is_empty() || given.len() == choices.len(),
                "--{flag} has both `none` and an address; give one or the other"
            );
            let found: Vec<(SocketAddr, Source)> = if !choices.is_empty() {
                given.into_iter().map(|address| (address, Source::Flag(flag.to_owned()))).collect()
            } else if built_in == BuiltIn::IMDS {
                DEFAULT_IMDS.map(|ip| (SocketAddr::new(ip, 80), Source::Default)).into()
            } else {
                let discovered = discovery::discover(built_in, host, node).into_iter();
                discovered.map(|found| (found.address, Source::Found(found.source.to_owned()))).collect()
            };
            for (address, source) in found {
                let same = targets.iter().find(|target| target.address == address);
                ensure!(
                    same.is_none_or(|target| target.name == built_in.name),
                    "{address} is given for two different targets"
                );
                if same.is_none() {
                    let target = built_in.at(address, source);
                    targets.push(Target { cluster_ip: is_cluster_ip(&target, &targets), ..target });
                }
            }
        }
        ensure!(
            targets.len() <= MAX_TARGETS,
            "there are {} targets, and the limit is {MAX_TARGETS}",
            targets.len()
        );
        Ok(targets)
    }
}

/// A resolver that was given by hand may be a real host. It is taken for a Service if it is near the API's.
pub fn is_cluster_ip(target: &Target, known: &[Target]) -> bool {
    let (address, is_api) = (target.address.ip(), |target: &Target| target.name == BuiltIn::API.name);
    let range = IpNet::new(address, if address.is_ipv4() { 16 } else { 108 }).ok();
    let near_api =
        known.iter().any(|api| is_api(api) && range.is_some_and(|range| range.contains(&api.address.ip())));
    target.service.is_some()
        && !is_link_local(address)
        && !address.is_loopback()
        && (is_api(target) || matches!(target.source, Source::Found(_)) || near_api)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_leave_out_its_port() {
        for (text, meant) in [
            ("192.0.2.1", "192.0.2.1:443"),
            ("192.0.2.1:6443", "192.0.2.1:6443"),
            ("2001:db8::1", "[2001:db8::1]:443"),
            ("[2001:db8::1]", "[2001:db8::1]:443"),
            ("[::ffff:192.0.2.1]:1", "192.0.2.1:1"),
        ] {
            assert_eq!(choice::<443>(text), Ok(Choice(meant.parse().ok())));
        }
    }

    #[test]
    fn names_and_impossible_addresses_are_refused() {
        for text in ["kubernetes.default", "192.0.2.1:0", "0.0.0.0", "192.0.2.1:65536", ""] {
            assert!(choice::<443>(text).is_err(), "{text}");
        }
    }
}
