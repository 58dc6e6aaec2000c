//! The host's files, for the fuzzer.

use std::fs;

use probe_model::host::Topic;

use crate::node::{kubelet::value_of, pods, root::HostRoot};

const FILES: [&str; 16] = [
    "etc/cni/net.d/10-a.conflist",
    "run/cloud-init/instance-data.json",
    "run/flannel/subnet.env",
    "var/lib/cni/results/aws-cni-a",
    "etc/os-release",
    "etc/sysctl.conf",
    "etc/sysctl.d/10-a.conf",
    "etc/systemd/network/10-a.link",
    "etc/systemd/network/10-a.link.d/b.conf",
    "etc/systemd/networkd.conf",
    "etc/udev/rules.d/75-cloud-ifupdown.rules",
    "etc/ufw/ufw.conf",
    "lib/modules/6.1/modules.builtin",
    "lib/modules/6.1/modules.dep",
    "run/systemd/netif/state",
    "var/lib/kubelet/pods/a/etc-hosts",
];

/// The text of every configuration file at once.
pub fn host_files(bytes: &[u8]) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for path in FILES.map(|name| folder.path().join(name)) {
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, bytes))
            .expect("a file");
    }
    let (host, text) = (HostRoot::new(folder.path()), String::from_utf8_lossy(bytes));
    let keys = vec!["net/ipv4/conf/eth0.1/rp_filter".to_owned()];
    for topic in [
        Topic::MacPolicy { name: "eni0".to_owned(), mac: None },
        Topic::Sysctl(keys.clone()),
        Topic::SysctlConf(keys),
        Topic::Ifupdown("eni0".to_owned()),
        Topic::ForeignRules,
        Topic::Ufw,
        Topic::PodRange([192, 0, 2, 1].into()),
        Topic::EniTable("eni0".to_owned()),
    ] {
        if let Some(quote) = host.setting(&topic) {
            assert!(
                FILES.contains(&&quote.path[1..]),
                "{topic:?} quotes {}, which does not exist",
                quote.path
            );
        }
    }
    _ = (
        host.identify(&mut Default::default()),
        host.instance(),
        host.module_state("6.1", "none"),
        value_of(&text, "clusterDNS"),
        pods::uid_in_cgroup(&text),
    );
    pods::PodFiles::default().name_of_namespace(&host, &[], &[[192, 0, 2, 1].into()]);
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(proptest::test_runner::Config::with_cases(300))]

    #[test]
    fn any_text_is_read_and_only_real_files_are_quoted(
        text in r#"((\[Match\]\n|\[Link\]\n|\[Network\]\n|Driver|OriginalName|MACAddressPolicy|ID|KERNEL=|clusterDNS:|pod|net.ipv4.conf.\*.rp_filter|veth|eni)[-=!*?\[\]\\/#;"|, \r\n\x00é]{0,5}){0,20}"#
    ) {
        host_files(text.as_bytes());
    }
}
