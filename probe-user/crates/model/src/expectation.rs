//! Failures that are on purpose, and the globs that name pods.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{target::TargetName, words::Cause};

/// `CAUSE[:TARGET[:POD]]`: a failure that is on purpose.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Expectation {
    cause: String,
    target: Option<TargetName>,
    pod: Option<String>,
}

impl Expectation {
    pub fn covers(&self, cause: Cause, target: &TargetName, pod: Option<&str>) -> bool {
        self.cause == cause.id()
            && self.target.as_ref().is_none_or(|name| name == target)
            && self.pod.as_deref().is_none_or(|glob| pod_matches(glob, pod))
    }
}

impl FromStr for Expectation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.splitn(3, ':');
        let cause = parts.next().unwrap_or_default();
        Cause::from_id(cause).ok_or_else(|| format!("`{cause}` is no cause; `probe explain` lists them"))?;
        let target = match parts.next().unwrap_or_default() {
            "" | "*" => None,
            id => {
                let name = TargetName::new(id);
                if name.built_in().is_none() && name != TargetName::CLUSTER {
                    return Err(format!("`{id}` is no target; use imds, api, dns, cluster or *"));
                }
                Some(name)
            }
        };
        Ok(Self { cause: cause.to_owned(), target, pod: parts.next().map(pod_glob).transpose()? })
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
        assert!("no-reply:apis".parse::<Expectation>().unwrap_err().contains("`apis` is no target"));
    }
}
