//! The kubelet's settings, from its command line and its files.

use std::{fs, os::unix::fs::MetadataExt};

use probe_model::host::Quote;

use super::{namespaces, pods, processes::nul_separated, root::HostRoot};

/// Where distributions keep its configuration, for when its process cannot be seen.
const USUAL_CONFIGS: [&str; 5] = [
    "/var/lib/kubelet/config.yaml",
    "/etc/kubernetes/kubelet/kubelet-config.json",
    "/etc/kubernetes/kubelet/config.json",
    "/home/kubernetes/kubelet-config.yaml",
    "/var/lib/kubelet/kubelet.conf",
];
const MAX_FOLDER_DEPTH: usize = 3;

/// Any process can take any name. One that is not root, or is not on the node's network, is not the node's own.
fn processes_named(name: &str) -> impl Iterator<Item = u32> {
    let network = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).ok();
    let own = network("thread-self");
    namespaces::all_processes().filter(move |process| {
        fs::read_to_string(format!("/proc/{process}/comm")).is_ok_and(|comm| comm.trim_end() == name)
            && fs::metadata(format!("/proc/{process}")).is_ok_and(|folder| folder.uid() == 0)
            && network(&process.to_string()) == own
    })
}

/// Unlike kube-proxy it is in no pod, not even one on the host's network, unless the whole node is in that pod.
fn kubelet() -> Option<u32> {
    processes_named("kubelet")
        .find(|process| pods::uid_of_process(*process).is_none_or(|pod| Some(pod) == pods::uid_of_process(1)))
}

/// `None` where the kubelet is not to be seen either, as in k3s, which holds both in one process.
pub fn has_kube_proxy_beside() -> Option<bool> {
    kubelet()
        .map(|_| ["kube-proxy", "kube-router"].into_iter().any(|name| processes_named(name).next().is_some()))
}

pub fn flag(name: &str) -> Option<String> {
    flag_in(&arguments(), name)
}

fn arguments() -> Vec<String> {
    kubelet().map(|process| nul_separated(process, "cmdline")).unwrap_or_default()
}

/// The last of several wins.
fn flag_in(arguments: &[String], name: &str) -> Option<String> {
    let value = |(index, argument): (usize, &String)| match argument.strip_prefix(name)? {
        "" => arguments.get(index + 1).cloned(),
        rest => rest.strip_prefix('=').map(str::to_owned),
    };
    arguments.iter().enumerate().rev().find_map(value)
}

pub struct Kubelet<'a> {
    host: &'a HostRoot,
    arguments: Vec<String>,
}

impl<'a> Kubelet<'a> {
    pub fn find(host: &'a HostRoot) -> Self {
        Self { host, arguments: arguments() }
    }

    pub fn flag(&self, name: &str) -> Option<String> {
        flag_in(&self.arguments, name)
    }

    /// The value in force, a list's items joined by commas: the flag, else the last drop-in, else the main file.
    pub fn setting(&self, flag: &str, key: &str) -> Option<Quote> {
        if let Some(value) = self.flag(flag) {
            let path = "the kubelet's command line".to_owned();
            return Some(Quote { path, line: 0, text: format!("{flag}={value}"), value });
        }
        let mains =
            self.flag("--config").map_or_else(|| USUAL_CONFIGS.map(str::to_owned).into(), |path| vec![path]);
        let folders = match self.flag("--config-dir") {
            None if self.arguments.is_empty() => mains.iter().map(|main| format!("{main}.d")).collect(),
            given => Vec::from_iter(given),
        };
        let drop_ins = folders.iter().flat_map(|folder| self.drop_ins(folder, MAX_FOLDER_DEPTH)).rev();
        drop_ins.chain(mains).find_map(|path| {
            let (line, value) = value_of(&self.host.read(&path)?, key)?;
            Some(Quote { path, line, text: format!("{key}: {value}"), value })
        })
    }

    fn drop_ins(&self, folder: &str, depth: usize) -> Vec<String> {
        let paths =
            self.host.list(folder).into_iter().map(|name| format!("{}/{name}", folder.trim_end_matches('/')));
        let expand = |path: String| match depth {
            _ if path.ends_with(".conf") => vec![path],
            0 => Vec::new(),
            _ => self.drop_ins(&path, depth - 1),
        };
        paths.flat_map(expand).collect()
    }
}

/// The line of `key` in YAML or JSON, and its value.
pub(super) fn value_of(config: &str, key: &str) -> Option<(usize, String)> {
    let mut parsed: serde_json::Value = serde_saphyr::from_str(config).ok()?;
    let value = match parsed.get_mut(key)?.take() {
        serde_json::Value::Array(items) => {
            items.iter().filter_map(|item| item.as_str()).collect::<Vec<_>>().join(",")
        }
        other => other.as_str()?.to_owned(),
    };
    let line = config.lines().position(|line| line.split('#').next().is_some_and(|code| code.contains(key)));
    Some((line.map_or(0, |index| index + 1), value))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::root::tests::host_with;

    #[test]
    fn a_list_is_read_from_yaml_and_json() {
        for config in [
            "# clusterDNS: [192.0.2.1]\r\nclusterDNS:\r\n- 203.0.113.10 # v4\r\n- \"2001:db8::a\"\r\nclusterDomain: x\r\n",
            "clusterDNS: [203.0.113.10, '2001:db8::a']\naddress: 0.0.0.0",
            "{\n\t\"address\":\"0.0.0.0\",\n\t\"clusterDNS\":[\"203.0.113.10\",\"2001:db8::a\"],\"port\":1}",
        ] {
            assert_eq!(value_of(config, "clusterDNS").unwrap().1, "203.0.113.10,2001:db8::a", "{config}");
        }
    }

    #[test]
    fn a_flag_beats_the_last_drop_in_which_beats_the_main_file() {
        let (_folder, host) = host_with(&[
            ("k/config.yaml", "clusterDNS: [192.0.2.1]\nclusterDomain: main.example"),
            ("k/d/10-a.conf", "clusterDNS: [192.0.2.2]"),
            ("k/d/20-b.conf", "kind: KubeletConfiguration\nclusterDNS: [192.0.2.3]"),
            ("k/d/30-c.conf.bak", "clusterDNS: [192.0.2.4]"),
        ]);
        let setting = |more: &[&str], flag, key| {
            let arguments = [&["kubelet", "--config=/k/config.yaml"], more].concat();
            let kubelet =
                Kubelet { host: &host, arguments: arguments.into_iter().map(str::to_owned).collect() };
            kubelet.setting(flag, key).unwrap()
        };
        let dns = |more| setting(more, "--cluster-dns", "clusterDNS");
        assert_eq!(dns(&[]).value, "192.0.2.1");
        assert_eq!(dns(&["--config-dir", "/k/d"]).to_string(), "/k/d/20-b.conf:2: clusterDNS: 192.0.2.3");
        assert_eq!(dns(&["--config-dir=/k/d", "--cluster-dns", "192.0.2.5"]).value, "192.0.2.5");
        assert_eq!(
            setting(&["--config-dir=/k/d"], "--cluster-domain", "clusterDomain").value,
            "main.example"
        );
    }
}
