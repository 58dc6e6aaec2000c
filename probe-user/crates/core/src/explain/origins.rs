//! Who set the node up that way. These rules run only once a cause is known, so a setting that merely
//! looks risky is never a finding.

use std::ops::RangeInclusive;

use probe_model::{
    diagnosis::{Attribution, Confidence, Diagnosis},
    event::Entry,
    host::{MODULES, ModuleState, ProxyMode, Quote, Topic},
    lookup::{ChecksumOffload, DataplaneNow, HostSetting, ModuleNamed},
    network::PolicyRule,
    step::{Change, Step},
    text::shell_word,
    words::{Fault, Origin, Sentence, fault, say},
};

use super::{Diagnoser, first_of, remedy::write_file};
use crate::facts::Pending;

pub(super) type Claim = Result<Option<Attribution>, Pending>;

const RELOAD_UDEV: &str = "udevadm control --reload";
const NM_CLOUD_SETUP: RangeInclusive<u32> = 30200..=30401;
const BROKEN_MARK: [&str; 8] =
    ["6.6.57", "6.6.58", "6.11.4", "6.11.5", "5.15.0-127", "5.15.0-128", "6.8.0-56", "6.8.0-57"];

fn has_broken_mark(kernel: &str) -> bool {
    BROKEN_MARK.iter().any(|version| {
        kernel.strip_prefix(version).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    })
}

impl<'a> Diagnoser<'a> {
    pub(super) fn setting(&self, topic: Topic) -> Result<Option<&'a Quote>, Pending> {
        self.ask(HostSetting { topic })
    }

    pub(super) fn claim(&self, origin: Origin, evidence: Sentence) -> Attribution {
        Attribution {
            origin,
            confidence: Confidence::Inferred,
            distro: self.settings.node.title(),
            evidence: vec![evidence],
            advice: None,
            steps: Vec::new(),
        }
    }

    pub(super) fn origin_of(&self, diagnosis: &Diagnosis) -> Claim {
        match &diagnosis.fault {
            Fault::VethMacStale(fault::VethMacStale { interface })
            | Fault::TunnelMacStale(fault::TunnelMacStale { interface }) => self.udev_mac_policy(interface),
            Fault::VethDown(fault) => self.cloud_ifupdown(&fault.interface),
            Fault::Misrouted(fault) => self.routing_origin(fault),
            Fault::ReplyNotTranslated(_) if diagnosis.sysctl.is_some() => {
                first_of!(self.missing_module(&MODULES[7..], say::bridged_nat_lacks));
                self.sysctl_override(diagnosis)
            }
            Fault::SnatMissing(_) => {
                self.missing_module(&[MODULES[0], MODULES[1], MODULES[6]], say::masquerading_lacks)
            }
            Fault::ServiceNotTranslated(_) if !self.skips_the_node() && !diagnosis.deliberate => {
                self.service_origin()
            }
            Fault::NoReply(_) => self.checksum_offload(),
            Fault::ImdsHopLimit(fault) if fault.needed_hop_limit > 2 => Ok(self.extra_hop()),
            _ => self.sysctl_override(diagnosis),
        }
    }

    fn udev_mac_policy(&self, interface: &str) -> Claim {
        let link = self
            .network(self.node())?
            .and_then(|network| network.links.iter().find(|link| link.name == interface));
        // On a bridge it is the bridge's address that went stale.
        let Some(link) = link.filter(|link| link.master.is_none()) else { return Ok(None) };
        let (name, mac, is_tunnel) = (link.name.clone(), link.mac, link.is_tunnel());
        let topic =
            if is_tunnel { Topic::TunnelMacPolicy { name, mac } } else { Topic::MacPolicy { name, mac } };
        Ok(self.setting(topic)?.filter(|policy| policy.value == "persistent").map(|policy| {
            let in_force = policy.path.split('/').find(|part| part.contains(".link")).unwrap_or_default();
            let driver = if is_tunnel { "vxlan" } else { "veth" };
            let name = format!("{}-kubernetes-{driver}.link", if in_force > "51" { "50" } else { "00" });
            let lines = ["[Match]", &format!("Driver={driver}"), "[Link]", "MACAddressPolicy=none"];
            let steps =
                [write_file(&format!("/etc/systemd/network/{name}"), &lines), Step::on_node(RELOAD_UDEV)];
            let advice = say::add_vxlan_link_file();
            let claim = self.claim(Origin::UdevMacPolicy, say::quoted(policy)).steps(steps);
            if is_tunnel { claim.advise(advice) } else { claim }
        }))
    }

    fn cloud_ifupdown(&self, interface: &str) -> Claim {
        const OWN: &str = "/etc/udev/rules.d/75-cloud-ifupdown.rules";
        const NARROW: &str = "'s/en\\*/en[!i]*/'";
        Ok(self.setting(Topic::Ifupdown(interface.to_owned()))?.map(|rule| {
            let edit = if rule.path == OWN {
                Step::on_node(format!("sed -i {NARROW} {OWN}"))
                    .undone_by(format!("sed -i 's/en\\[!i\\]\\*/en*/' {OWN}"))
            } else {
                Step::on_node(format!("sed {NARROW} {} > {OWN}", shell_word(&rule.path)))
                    .undone_by(format!("rm -f {OWN}"))
            };
            self.claim(Origin::CloudIfupdown, say::quoted(rule))
                .steps([edit.lasting(), Step::on_node(RELOAD_UDEV)])
        }))
    }

    fn routing_origin(&self, fault: &fault::Misrouted) -> Claim {
        if fault.local_on.is_some() {
            return Ok(self
                .setting(Topic::Ec2NetUtils)?
                .map(|sign| self.claim(Origin::Ec2NetUtils, say::quoted(sign))));
        }
        let (Some(network), Some(table)) = (self.network(self.node())?, fault.table) else {
            return Ok(None);
        };
        let source = self.client_address();
        let is_nm_cloud_setups = |rule: &&PolicyRule| {
            (rule.table == table || rule.from.is_none_or(|from| from.contains(&source)))
                && NM_CLOUD_SETUP.contains(&rule.priority)
                && NM_CLOUD_SETUP.contains(&rule.table)
        };
        if let Some(rule) = network.rules.iter().find(is_nm_cloud_setups) {
            let units = |verb| format!("systemctl {verb} nm-cloud-setup.service nm-cloud-setup.timer");
            let step = Step::on_node(units("disable")).undone_by(units("enable")).lasting();
            return Ok(Some(self.claim(Origin::NmCloudSetup, say::ip_rule(rule)).steps([step])));
        }
        let Some(missing) = &fault.missing_rule else { return Ok(None) };
        Ok(self.setting(Topic::ForeignRules)?.map(|sign| {
            let mut claim = self.claim(Origin::NetworkdForeignRules, say::quoted(sign));
            claim.evidence.push(say::policy_rule_missing(missing));
            let lines = ["[Network]", "ManageForeignRoutingPolicyRules=no", "ManageForeignRoutes=no"];
            claim.steps([write_file("/etc/systemd/networkd.conf.d/zz-kubernetes.conf", &lines)])
        }))
    }

    fn missing_module(&self, names: &[&str], lacks: fn(&str, &str) -> Sentence) -> Claim {
        let node = &self.settings.node;
        for name in names {
            if self.ask(ModuleNamed { name: (*name).to_owned() })? == Some(&ModuleState::Missing) {
                let evidence = lacks(name, &node.kernel);
                let install = match node.distro.as_str() {
                    "rhel" | "centos" | "rocky" | "almalinux" | "fedora" | "ol" => {
                        Some("dnf install kernel-modules-extra-")
                    }
                    "ubuntu" => Some("apt-get install linux-modules-extra-"),
                    _ => None,
                };
                let install = install
                    .map(|command| Step::on_node(format!("{command}{}", shell_word(&node.kernel))).lasting());
                return Ok(Some(self.claim(Origin::KernelModuleMissing, evidence).steps(install)));
            }
        }
        Ok(None)
    }

    fn service_origin(&self) -> Claim {
        let Some(dataplane) = self.ask(DataplaneNow {})? else { return Ok(None) };
        let (mode, kernel) = (dataplane.proxy_mode, &self.settings.node.kernel);
        if matches!(mode, ProxyMode::Iptables | ProxyMode::None) {
            first_of!(self.missing_module(&MODULES[..6], say::iptables_mode_lacks));
            if self.history.target.address.is_ipv6() && has_broken_mark(kernel) {
                return Ok(Some(self.claim(Origin::XtMarkRegression, say::kernel_is(kernel))));
            }
        }
        let evidence = say::no_service_proxy();
        Ok((mode == ProxyMode::None).then(|| {
            self.claim(Origin::KubeProxyAbsent, evidence)
                .steps([Step::on_workstation("kubectl -n kube-system describe daemonset kube-proxy")])
        }))
    }

    fn checksum_offload(&self) -> Claim {
        let was_translated = self
            .history
            .entry_in(self.node())
            .is_some_and(|entry: &Entry| entry.dnat().or(entry.snat()).is_some());
        let left = self
            .history
            .departure
            .as_ref()
            // A wrong checksum matters only in a packet that has left.
            .filter(|departure| was_translated && departure.outer.is_some())
            .map(|departure| departure.sighting.packet.device);
        let link = self.network(self.node())?.zip(left).and_then(|(network, device)| network.link(device));
        let Some(link) = link.filter(|link| link.kind == "vxlan") else { return Ok(None) };
        let offload = |state| format!("ethtool -K {} tx {state}", shell_word(&link.name));
        Ok((self.ask(ChecksumOffload { device: link.name.clone() })? == Some(&true)).then(|| {
            self.claim(Origin::VxlanChecksumOffload, say::checksum_offloaded(link)).steps([self.change(
                self.node(),
                &offload("off"),
                &offload("on"),
                Change::Limit,
            )])
        }))
    }

    fn extra_hop(&self) -> Option<Attribution> {
        let depth = self.history.place().attachments.len();
        if depth > 1 {
            return Some(self.claim(Origin::ExtraHop, say::nested(depth)));
        }
        (self.settings.node.networking.cni == "cilium")
            .then(|| self.claim(Origin::ExtraHop, say::cilium_routes_again()))
    }
}

#[cfg(test)]
mod tests {
    use super::has_broken_mark;

    #[test]
    fn only_the_affected_kernels_are_blamed() {
        assert!(has_broken_mark("6.11.4-201.fc40.x86_64") && has_broken_mark("6.8.0-57-generic"));
        assert!(!has_broken_mark("6.11.40") && !has_broken_mark("6.8.0-570") && !has_broken_mark("6.6.59"));
    }
}
