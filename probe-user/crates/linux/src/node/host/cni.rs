//! What the CNI's configuration and the runtime's cache of its results say.

use std::net::IpAddr;

use ipnet::IpNet;
use probe_model::host::Quote;
use serde_json::Value;

use crate::node::root::HostRoot;

impl HostRoot {
    /// Runtimes use the first file.
    pub fn cni_config(&self) -> Option<(String, Value)> {
        let is_config =
            |name: &String| [".conf", ".conflist", ".json"].iter().any(|suffix| name.ends_with(suffix));
        let path = format!("/etc/cni/net.d/{}", self.list("etc/cni/net.d").into_iter().find(is_config)?);
        let config = serde_json::from_str(&self.read(&path)?).ok()?;
        Some((path, config))
    }

    pub(super) fn pod_range(&self, address: IpAddr) -> Option<Quote> {
        let holds = |text: &str| text.parse::<IpNet>().is_ok_and(|range| range.contains(&address));
        let in_flannel =
            self.config_file("run/flannel/subnet.env").assignments().into_iter().find_map(
                |(_, key, quote)| (key.ends_with("_NETWORK") && holds(&quote.value)).then_some(quote),
            );
        in_flannel.or_else(|| {
            let (path, config) = self.cni_config()?;
            let ipam = config["plugins"][0].get("ipam").unwrap_or(&config["ipam"]);
            let ranges =
                ipam["ranges"].as_array().into_iter().flatten().filter_map(Value::as_array).flatten();
            let value =
                ranges.chain([ipam]).filter_map(|range| range["subnet"].as_str()).find(|text| holds(text))?;
            Some(Quote { path, line: 0, text: format!("subnet {value}"), value: value.to_owned() })
        })
    }

    /// The VPC CNI keeps its state in odd fields of its result: the table in the pod interface's `mac`, and the
    /// ENI's device number in the `sandbox` of an interface that does not exist.
    pub(super) fn eni_table(&self, veth: &str) -> Option<Quote> {
        const RESULTS: &str = "/var/lib/cni/results";
        let names = self.list(RESULTS).into_iter().filter(|name| name.starts_with("aws-cni-"));
        let tables = names.map(|name| format!("{RESULTS}/{name}")).filter_map(|path| {
            let cached: Value = serde_json::from_str(&self.read(&path)?).ok()?;
            let interfaces = cached["result"]["interfaces"].as_array()?;
            let position = interfaces.iter().position(|interface| interface["name"] == veth)?;
            let number = |value: &Value| value.as_str()?.parse::<u32>().ok();
            let by_device = || {
                let is_dummy = |interface: &&Value| {
                    interface["name"].as_str().is_some_and(|name| name.starts_with("dummy"))
                };
                let device = number(&interfaces.iter().find(is_dummy)?["sandbox"])?;
                Some(if device == 0 { probe_model::network::MAIN_TABLE } else { device.saturating_add(1) })
            };
            let table =
                interfaces.get(position + 1).and_then(|pod| number(&pod["mac"])).or_else(by_device)?;
            Some(Quote {
                path,
                line: 0,
                text: format!("{veth} uses table {table}"),
                value: table.to_string(),
            })
        });
        // A pod that was made again under its name has the same veth.
        tables.max_by_key(|quote| self.modified(&quote.path))
    }
}

#[cfg(test)]
mod tests {
    use crate::node::root::tests::host_with;

    #[test]
    fn the_range_is_the_one_that_holds_the_address() {
        let config = r#"{"plugins": [{"ipam": {"ranges": [[{"subnet": "2001:db8::/64"}], [{"subnet": "198.51.100.0/25"}]]}}]}"#;
        let (_folder, host) = host_with(&[("etc/cni/net.d/10-a.conflist", config)]);
        let range = |address: &str| host.pod_range(address.parse().unwrap()).map(|quote| quote.value);
        assert_eq!(range("198.51.100.7").unwrap(), "198.51.100.0/25");
        assert_eq!(range("198.51.100.200"), None);
    }

    #[test]
    fn an_older_result_gives_the_table_by_the_device_number() {
        let result = r#"{"result": {"interfaces": [{"name": "eni1"}, {"name": "eth0"}, {"name": "dummy1", "sandbox": "2"}]}}"#;
        let (_folder, host) = host_with(&[("var/lib/cni/results/aws-cni-9f-eth0", result)]);
        assert_eq!(host.eni_table("eni1").unwrap().value, "3");
        assert_eq!(host.eni_table("eni2"), None);
    }
}
