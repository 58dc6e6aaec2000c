//! Finds the line in the host's files that settles a topic.

use std::fs;

use probe_model::host::{ModuleState, Quote, Topic};

use super::layers::glob_matches;
use crate::node::{kubelet::Kubelet, root::HostRoot};

impl HostRoot {
    pub fn setting(&self, topic: &Topic) -> Option<Quote> {
        match topic {
            Topic::MacPolicy { name, mac } => self.mac_policy("veth", name, *mac),
            Topic::TunnelMacPolicy { name, mac } => self.mac_policy("vxlan", name, *mac),
            Topic::ClusterDns => Kubelet::find(self).setting("--cluster-dns", "clusterDNS"),
            Topic::PodRange(address) => self.pod_range(*address),
            Topic::EniTable(veth) => self.eni_table(veth),
            Topic::Sysctl(keys) => self.sysctl_winner(keys),
            Topic::SysctlConf(keys) => self.sysctl_conf(keys),
            Topic::Ifupdown(interface) => self.ifupdown_rule(interface),
            Topic::ForeignRules => self.foreign_rules(),
            Topic::Ec2NetUtils => self.first_present(
                &["usr/lib/systemd/system/policy-routes@.service", "usr/bin/setup-policy-routes"],
                "amazon-ec2-net-utils is installed",
            ),
            Topic::Ufw => self.config_file("etc/ufw/ufw.conf").lines().find(|line| {
                shlex::Shlex::new(&line.value)
                    .next()
                    .is_some_and(|word| word.eq_ignore_ascii_case("ENABLED=yes"))
            }),
        }
    }

    fn first_present(&self, paths: &[&str], meaning: &str) -> Option<Quote> {
        let is_present = |path: &&&str| {
            path.rsplit_once('/')
                .is_some_and(|(folder, name)| self.list(folder).iter().any(|file| file == name))
        };
        paths.iter().find(is_present).map(|path| Quote {
            path: format!("/{path}"),
            text: meaning.to_owned(),
            ..Quote::default()
        })
    }

    fn ifupdown_rule(&self, interface: &str) -> Option<Quote> {
        let file = self.layered("udev/rules.d", "75-cloud-ifupdown.rules").pop()?;
        let tests = |line: &Quote, operator: &str| {
            let by_name = line
                .value
                .split(',')
                .filter_map(|part| part.split_once(operator))
                .filter(|(key, _)| ["ENV{INTERFACE}", "KERNEL", "NAME"].contains(&key.trim()));
            by_name
                .flat_map(|(_, patterns)| patterns.trim().trim_matches('"').split('|'))
                .any(|pattern| glob_matches(pattern, interface))
        };
        // An earlier line may jump past the rule for this interface.
        let first = file.lines().find(|line| tests(line, "==") && !tests(line, "!="))?;
        (!first.value.contains("GOTO")).then_some(first)
    }

    fn foreign_rules(&self) -> Option<Quote> {
        let signs = [
            "run/systemd/netif/state",
            "etc/systemd/system/multi-user.target.wants/systemd-networkd.service",
        ];
        let running = self.first_present(
            &signs,
            "systemd-networkd is in use, and nothing sets ManageForeignRoutingPolicyRules=no",
        )?;
        let files = self
            .layered("systemd", "networkd.conf")
            .into_iter()
            .chain(self.layered("systemd/networkd.conf.d", ".conf"));
        let mut assignments = files.flat_map(|file| file.assignments());
        match assignments
            .rfind(|(section, key, _)| section == "Network" && key == "ManageForeignRoutingPolicyRules")
        {
            Some((.., quote)) => (!["no", "n", "false", "f", "off", "0"]
                .contains(&quote.value.to_lowercase().as_str()))
            .then_some(quote),
            None => Some(running),
        }
    }

    /// `None` where the host has no list of the running kernel's modules.
    pub fn module_state(&self, kernel: &str, name: &str) -> Option<ModuleState> {
        if fs::read_to_string("/proc/modules")
            .is_ok_and(|modules| modules.lines().any(|line| line.split(' ').next() == Some(name)))
        {
            return Some(ModuleState::Loaded);
        }
        let lists = |file: &str| {
            let text = ["lib", "usr/lib"]
                .iter()
                .find_map(|root| self.read(&format!("{root}/modules/{kernel}/{file}")))?;
            let stem = |line: &str| {
                Some(line.split(':').next()?.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"))
            };
            Some(text.lines().filter_map(stem).any(|module| module == name))
        };
        Some(match (lists("modules.builtin")?, lists("modules.dep")?) {
            (true, _) => ModuleState::BuiltIn,
            (_, true) => ModuleState::Installed,
            _ => ModuleState::Missing,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::root::tests::host_with;

    #[test]
    fn networkd_counts_only_while_it_manages_foreign_rules() {
        let running = ("run/systemd/netif/state", "");
        let told =
            ("etc/systemd/networkd.conf.d/k8s.conf", "[Network]\nManageForeignRoutingPolicyRules=no\n");
        assert!(claims(&[running], &Topic::ForeignRules));
        assert!(!claims(&[running, told], &Topic::ForeignRules));
        assert!(!claims(&[], &Topic::ForeignRules));
    }

    #[test]
    fn a_hotplug_rule_counts_only_if_it_matches_the_veth() {
        let rule = |patterns| {
            format!(
                "ACTION==\"add\", SUBSYSTEM==\"net\", ENV{{INTERFACE}}==\"{patterns}\", RUN+=\"/etc/network/helper\""
            )
        };
        let (path, topic) =
            ("etc/udev/rules.d/75-cloud-ifupdown.rules", Topic::Ifupdown("eni77aa01".to_owned()));
        assert!(claims(&[(path, &rule("eth*|en*"))], &topic));
        assert!(!claims(&[(path, &rule("eth*|en[!i]*"))], &topic));
    }

    fn claims(files: &[(&str, &str)], topic: &Topic) -> bool {
        let (_folder, host) = host_with(files);
        host.setting(topic).is_some()
    }
}
