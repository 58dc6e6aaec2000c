//! Which `.link` file udev applies to a virtual device, as systemd.link(5) defines it.

use std::collections::BTreeMap;

use probe_model::{host::Quote, network::Mac};

use super::layers::glob_matches;
use crate::node::root::HostRoot;

impl HostRoot {
    /// `None` too where it depends on a condition that cannot be judged from here.
    pub(super) fn mac_policy(&self, driver: &str, name: &str, mac: Option<Mac>) -> Option<Quote> {
        for file in self.layered("systemd/network", ".link") {
            if file.lines().next().is_none() {
                continue;
            }
            let drop_ins = self.layered(&format!("systemd/network/{}.d", file.name), ".conf");
            let (mut conditions, mut policy) = (BTreeMap::<String, Vec<String>>::new(), None);
            for (section, key, quote) in [file].iter().chain(&drop_ins).flat_map(|file| file.assignments()) {
                match (section.as_str(), key.as_str()) {
                    ("Match", _) if quote.value.is_empty() => _ = conditions.remove(&key),
                    ("Match", _) => conditions.entry(key).or_default().push(quote.value),
                    ("Link", "MACAddressPolicy") => policy = Some(quote),
                    _ => {}
                }
            }
            let answers: Vec<Option<bool>> =
                conditions.iter().map(|(key, values)| holds(key, values, driver, name, mac)).collect();
            // udev ignores a file that has no conditions.
            if answers.is_empty() || answers.contains(&Some(false)) {
                continue;
            }
            return policy.filter(|_| !answers.contains(&None));
        }
        None
    }
}

fn holds(key: &str, values: &[String], driver: &str, name: &str, mac: Option<Mac>) -> Option<bool> {
    let actual = match key {
        "OriginalName" => Some(name.to_owned()),
        "Driver" | "Kind" => Some(driver.to_owned()),
        "Type" => Some(if driver == "veth" { "ether" } else { driver }.to_owned()),
        "MACAddress" => {
            return Some(mac.is_some_and(|mac| {
                values.iter().any(|list| list.to_lowercase().replace('-', ":").contains(&mac.to_string()))
            }));
        }
        // It has no hardware, and so neither of these.
        "Path" | "PermanentMACAddress" => None,
        _ => return None,
    };
    let matches = |list: &str| {
        list.split_whitespace().any(|pattern| {
            actual.as_ref().is_some_and(|actual| glob_matches(pattern.trim_matches(['"', '\'']), actual))
        })
    };
    let (excluded, included): (Vec<&String>, Vec<&String>) =
        values.iter().partition(|list| list.starts_with('!'));
    Some(
        !excluded.iter().any(|list| matches(&list[1..]))
            && (included.is_empty() || included.iter().any(|list| matches(list))),
    )
}

#[cfg(test)]
mod tests {
    use crate::node::root::tests::host_with;

    const VENDOR: (&str, &str) = (
        "usr/lib/systemd/network/99-default.link",
        "[Match]\nOriginalName=*\n\n[Link]\nMACAddressPolicy=persistent\n",
    );
    const PERSISTENT: &str = "/usr/lib/systemd/network/99-default.link:5: MACAddressPolicy=persistent";

    fn policy(files: &[(&str, &str)]) -> Option<String> {
        let (_folder, host) = host_with(&[&[VENDOR], files].concat());
        host.mac_policy("veth", "eni3f9a1c", None).map(|quote| quote.to_string())
    }

    #[test]
    fn the_first_matching_file_wins() {
        let veth = (
            "etc/systemd/network/50-veth.link",
            "\u{feff}; ours\r\n[Match]\r\nDriver = tun \\\r\n# why\r\n veth\r\n[Link]\r\nMACAddressPolicy=none\r\n",
        );
        assert_eq!(policy(&[veth]).unwrap(), "/etc/systemd/network/50-veth.link:7: MACAddressPolicy=none");
        assert_eq!(policy(&[("etc/systemd/network/zz-veth.link", veth.1)]).unwrap(), PERSISTENT);
    }

    #[test]
    fn files_for_other_devices_are_passed_over() {
        for conditions in [
            "Path=*-usb-*",
            "Driver=!veth",
            "OriginalName=en[!i]*",
            "Virtualization=container\nOriginalName=host0",
            "",
        ] {
            let text = format!("[Match]\n{conditions}\n[Link]\nMACAddressPolicy=none\n");
            assert_eq!(
                policy(&[("lib/systemd/network/73-other.link", &text)]).unwrap(),
                PERSISTENT,
                "{conditions}"
            );
        }
    }

    #[test]
    fn a_drop_in_overrides_and_a_mask_removes() {
        let drop_in = ("run/systemd/network/99-default.link.d/a.conf", "[Link]\nMACAddressPolicy=none\n");
        assert!(policy(&[drop_in]).unwrap().ends_with("a.conf:2: MACAddressPolicy=none"));
        assert_eq!(
            policy(&[drop_in, ("etc/systemd/network/99-default.link.d/a.conf", "")]).unwrap(),
            PERSISTENT
        );
        assert_eq!(policy(&[("etc/systemd/network/99-default.link", "-> /dev/null")]), None);
    }

    #[test]
    fn a_condition_that_cannot_be_judged_claims_nothing() {
        assert_eq!(
            policy(&[(
                "etc/systemd/network/10-maybe.link",
                "[Match]\nHost=web-*\n[Link]\nMACAddressPolicy=none\n"
            )]),
            None
        );
    }
}
