//! Failures that are on purpose, and the globs that name pods.

use std::{fmt, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{target::TargetName, words::Cause};

/// `CAUSE[:TARGET[:POD]]`: a failure that is on purpose.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expectation {
    cause: String,
    target: Option<TargetName>,
    pod: Option<String>,
}

impl Expectation {
    pub fn target(&self) -> Option<&TargetName> {
        self.target.as_ref()
    }

    pub fn covers(&self, cause: Cause, target: &TargetName, pod: Option<&str>) -> bool {
        self.cause == cause.id()
            && self.target.as_ref().is_none_or(|name| name == target)
            && self.pod.as_deref().is_none_or(|glob| pod_matches(glob, pod))
    }
}

impl fmt::Display for Expectation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = self.target.as_ref().map(TargetName::id).or(self.pod.as_ref().map(|_| "*"));
        f.write_str(
            &Vec::from_iter([Some(self.cause.as_str()), target, self.pod.as_deref()].into_iter().flatten())
                .join(":"),
        )
    }
}

impl FromStr for Expectation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (cause, rest) = text.split_once(':').unwrap_or((text, ""));
        Cause::from_id(cause).ok_or_else(|| format!("`{cause}` is no cause; `probe explain` lists them"))?;
        // A target's own name may have colons and slashes, as an address with a port or a range has.
        let is_pod = |(target, pod): &(&str, &str)| {
            let is_plain = ["", "*"].contains(target) || TargetName::new(target).built_in().is_some();
            is_plain || (pod.contains(['/', '*']) && rest.parse::<IpNet>().is_err())
        };
        let (target, pod) =
            rest.rsplit_once(':').filter(is_pod).map_or((rest, None), |(target, pod)| (target, Some(pod)));
        let target = (!["", "*"].contains(&target)).then(|| TargetName::new(target));
        Ok(Self { cause: cause.to_owned(), target, pod: pod.map(pod_glob).transpose()? })
    }
}

pub fn pod_glob(text: &str) -> Result<String, String> {
    glob::Pattern::new(text).map_err(|error| error.msg)?;
    if text.contains(['/', '*']) {
        Ok(text.to_owned())
    } else {
        Err(format!("give NAMESPACE/NAME, or '*/{text}'"))
    }
}

pub fn pod_matches(glob: &str, pod: Option<&str>) -> bool {
    pod.is_some_and(|pod| glob::Pattern::new(glob).is_ok_and(|glob| glob.matches(pod)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::BuiltIn;

    #[test]
    fn an_expectation_narrows_by_target_and_pod() {
        let expectation: Expectation = "firewall-drop:api:shop/*".parse().unwrap();
        assert!(expectation.covers(Cause::FirewallDrop, &BuiltIn::API.name, Some("shop/cart")));
        assert!(!expectation.covers(Cause::FirewallDrop, &BuiltIn::DNS.name, Some("shop/cart")));
        assert!(!expectation.covers(Cause::FirewallDrop, &BuiltIn::API.name, Some("bank/cart")));
        assert!(!expectation.covers(Cause::FirewallDrop, &BuiltIn::API.name, None));
        assert!(!expectation.covers(Cause::NoReply, &BuiltIn::API.name, Some("shop/cart")));
    }

    #[test]
    fn a_misspelt_expectation_is_refused_by_name() {
        assert!("firewall".parse::<Expectation>().unwrap_err().contains("`firewall` is no cause"));
    }

    #[test]
    fn a_targets_name_may_be_an_address_a_range_or_a_service() {
        for name in
            ["192.0.2.30:5432", "[2001:db8::1]:443", "2001:db8::/32", "192.0.2.0/24:80", "svc/shop/cart:80"]
        {
            for (pod, covers_others) in [("", true), (":shop/*", false)] {
                let expectation: Expectation = format!("no-reply:{name}{pod}").parse().unwrap();
                let covers = |pod| expectation.covers(Cause::NoReply, &TargetName::new(name), Some(pod));
                assert_eq!((covers("shop/web"), covers("bank/web")), (true, covers_others), "{name}{pod}");
            }
        }
    }
}
