//! The flags that name targets.

use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use probe_model::{
    expectation::Expectation,
    target::{BuiltIn, TargetName},
};

use crate::plan::{Targets, spec::Spec};

/// The most targets. Each is a label value of the metrics.
const MAX_TARGETS: usize = 64;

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
    /// The EKS Pod Identity agent, or `none` [default: where the node or a pod shows it]
    #[arg(long, env = "PROBE_POD_IDENTITY", value_name = "ADDR[:PORT]", value_delimiter = ',', value_parser = choice::<80>)]
    pod_identity: Vec<Choice>,
    /// Another destination: ADDR:PORT, HOST:PORT, svc/NAMESPACE/NAME[:PORT], RANGE[:PORT] or `any`. The scheme is
    /// tcp, tls or dns. Repeatable
    #[arg(
        long = "target",
        env = "PROBE_TARGET",
        value_name = "[NAME=][SCHEME://]WHERE",
        value_delimiter = ','
    )]
    pub others: Vec<Spec>,
}

impl TargetFlags {
    pub fn targets(&self) -> Targets {
        let given = self.choices().filter(|(_, choices)| !choices.is_empty());
        let built_in = given.map(|(target, choices)| {
            (target.name.clone(), choices.iter().filter_map(|choice| choice.0).collect())
        });
        Targets { built_in: built_in.collect(), others: self.others.clone(), ..Targets::default() }
    }

    fn choices(&self) -> impl Iterator<Item = (&'static BuiltIn, &Vec<Choice>)> {
        BuiltIn::ALL.into_iter().zip([&self.imds, &self.api, &self.dns, &self.pod_identity])
    }

    /// Refuses what no node could make sense of.
    pub fn validate(&self, expectations: &[Expectation], inbound: bool) -> Result<()> {
        for (BuiltIn { name, .. }, choices) in self.choices() {
            let is_mixed = choices.contains(&Choice(None)) && choices.iter().any(|choice| choice.0.is_some());
            ensure!(!is_mixed, "--{} has both `none` and an address; give one or the other", name.id());
        }
        ensure!(
            self.others.len() <= MAX_TARGETS,
            "there are {} targets, and the limit is {MAX_TARGETS}; a range such as 192.0.2.0/24 counts as one",
            self.others.len()
        );
        let is_taken = inbound && self.others.iter().any(|spec| spec.name == TargetName::INBOUND);
        ensure!(!is_taken, "--inbound needs the name `inbound`; give that --target another");
        let own =
            self.others.iter().map(|spec| spec.name.clone()).chain(inbound.then_some(TargetName::INBOUND));
        let names: Vec<TargetName> = BuiltIn::ALL
            .iter()
            .map(|known| known.name.clone())
            .chain([TargetName::CLUSTER])
            .chain(own)
            .collect();
        if let Some(unknown) =
            expectations.iter().filter_map(Expectation::target).find(|name| !names.contains(name))
        {
            let known: Vec<&str> = names.iter().map(TargetName::id).collect();
            bail!(
                "--expect: `{}` is no target; use {} or *, and give a pod as NAMESPACE/NAME",
                unknown.id(),
                known.join(", ")
            );
        }
        Ok(())
    }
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
