//! A pod whose proxy settings catch a target never sends it a packet, so no trace can show the fault.

use std::{collections::BTreeMap, net::SocketAddr};

use ipnet::IpNet;
use probe_model::target::{Dialect, Target};

/// Says which variables catch which targets. It never quotes a value: a proxy's URL can hold a password.
pub fn caught(environment: &BTreeMap<String, String>, targets: &[Target]) -> Option<String> {
    let set = |name: &str| {
        [name.to_owned(), name.to_lowercase()]
            .into_iter()
            .find(|name| environment.get(name).is_some_and(|value| !value.is_empty()))
    };
    let exemptions = set("NO_PROXY").map(|name| environment[&name].as_str()).unwrap_or_default();
    let caught = targets.iter().filter(|target| !target.is_default() || target.address.is_ipv4()).filter_map(
        |target| {
            let variable = match target.dialect {
                Dialect::Metadata => set("HTTP_PROXY"),
                // Only the pods that are given its address use the agent.
                _ if target.is_agent() && environment.contains_key("AWS_CONTAINER_CREDENTIALS_FULL_URI") => {
                    set("HTTP_PROXY")
                }
                // NO_PROXY may have a name for any other, and its clients may not speak HTTP at all.
                Dialect::Tls if target.name.built_in().is_some() => set("HTTPS_PROXY"),
                _ => None,
            }?;
            (!exemptions.split([',', ' ']).any(|entry| covers(entry, target.address)))
                .then(|| format!("{target} ({variable})"))
        },
    );
    let caught: Vec<String> = caught.collect();
    (!caught.is_empty()).then(|| {
        format!(
            "sends its requests for {} to a proxy, because NO_PROXY lacks the address.",
            caught.join(" and ")
        )
    })
}

fn covers(entry: &str, target: SocketAddr) -> bool {
    entry == "*"
        || entry.parse() == Ok(target)
        || entry.trim_matches(['[', ']']).parse() == Ok(target.ip())
        || entry.parse::<IpNet>().is_ok_and(|range| range.contains(&target.ip()))
}

#[cfg(test)]
mod tests {
    use probe_model::target::{BuiltIn, Source};

    use super::*;

    fn note(exemptions: &str) -> Option<String> {
        let api = BuiltIn::API.at("203.0.113.1:443".parse().unwrap(), Source::Default);
        let pairs = [("https_proxy", "http://user:hunter2@192.0.2.9"), ("NO_PROXY", exemptions)];
        caught(&pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into(), &[api])
    }

    #[test]
    fn the_variable_is_named_and_its_value_is_not() {
        let note = note("localhost,.svc,203.0.113.10").unwrap();
        assert!(
            note.contains("https_proxy") && !note.contains("hunter2") && !note.contains("localhost"),
            "{note}"
        );
    }

    #[test]
    fn an_exempt_target_gets_no_note() {
        for exemptions in ["*", "a, 203.0.113.1", "203.0.113.0/24", "203.0.113.1:443"] {
            assert_eq!(note(exemptions), None, "{exemptions}");
        }
    }
}
