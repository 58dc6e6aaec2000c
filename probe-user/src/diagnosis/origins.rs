//! Who set the node up that way. These rules run only once a cause is known, so a setting that merely
//! looks risky is never a finding.

use std::ops::RangeInclusive;

use super::{Inquiry, first_of, sysctl_name};
use crate::{
    catalog::{Cause, Origin},
    engine::facts::Pending,
    model::{
        event::Entry,
        finding::{Attribution, Diagnosis},
        firewall::{Action, Ending, Hook, RuleRef, Walk},
        host::{ModuleState, Quote, Topic},
        lookup::{ChecksumOffload, DataplaneNow, HostSetting, ModuleNamed},
        network::PolicyRule,
        text::shell_word,
    },
};

type Claim = Result<Option<Attribution>, Pending>;

/// In the order: for any NAT, for iptables' DNAT, for masquerading, for bridged traffic.
pub const MODULES: [&str; 8] = [
    "nf_conntrack",
    "nf_nat",
    "xt_nat",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_MASQUERADE",
    "br_netfilter",
];
const NM_CLOUD_SETUP: RangeInclusive<u32> = 30200..=30401;
const BROKEN_MARK: [&str; 8] =
    ["6.6.57", "6.6.58", "6.11.4", "6.11.5", "5.15.0-127", "5.15.0-128", "6.8.0-56", "6.8.0-57"];
const POLICY_CHAINS: [&str; 8] = [
    "cali-",
    "KUBE-POD-FW-",
    "KUBE-NWPLCY-",
    "WEAVE-NPC",
    "AZURE-NPM",
    "ANTREA-POL",
    "calico",
    "kube-network-policies",
];

fn write_file(path: &str, lines: &[&str]) -> [String; 2] {
    let lines: Vec<_> = lines.iter().map(|line| shell_word(line)).collect();
    let folder = path.rsplit_once('/').map_or("/", |(folder, _)| folder);
    [format!("mkdir -p {folder}"), format!("printf '%s\\n' {} >> {path}", lines.join(" "))]
}

fn has_broken_mark(kernel: &str) -> bool {
    BROKEN_MARK.iter().any(|version| {
        kernel.strip_prefix(version).is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
    })
}

impl<'a> Inquiry<'a> {
    fn setting(&self, topic: Topic) -> Result<Option<&'a Quote>, Pending> {
        self.ask(HostSetting { topic })
    }

    fn claim(&self, origin: Origin, evidence: impl ToString) -> Attribution {
        Attribution {
            origin,
            distro: self.settings.node.title(),
            evidence: vec![evidence.to_string()],
            commands: Vec::new(),
        }
    }

    pub(super) fn origin_of(&self, diagnosis: &Diagnosis) -> Claim {
        let text = |name| diagnosis.details.get(name).and_then(|value| value.as_str()).unwrap_or_default();
        match diagnosis.cause {
            Cause::VethMacStale => self.udev_mac_policy(text("interface")),
            Cause::VethDown => self.cloud_ifupdown(text("interface")),
            Cause::Misrouted => self.routing_origin(diagnosis),
            Cause::ForwardingDisabled | Cause::RpFilter | Cause::ConntrackFull => {
                self.sysctl_override(diagnosis.cause, text("sysctl"))
            }
            Cause::ReplyNotTranslated => {
                first_of!(self.missing_module(&MODULES[7..], "NAT on a bridge"));
                self.sysctl_override(diagnosis.cause, text("sysctl"))
            }
            Cause::SnatMissing => {
                self.missing_module(&[MODULES[0], MODULES[1], MODULES[6]], "masquerading with iptables")
            }
            Cause::ServiceNotTranslated => self.service_origin(),
            Cause::NoReply => self.checksum_offload(),
            Cause::ImdsHopLimit => Ok(self.extra_hop(diagnosis)),
            _ => Ok(None),
        }
    }

    fn udev_mac_policy(&self, interface: &str) -> Claim {
        let link = self
            .network(self.node())?
            .and_then(|network| network.links.iter().find(|link| link.name == interface));
        // On a bridge it is the bridge's address that went stale.
        let Some(link) = link.filter(|link| link.master.is_none()) else { return Ok(None) };
        let policy = self.setting(Topic::MacPolicy { name: link.name.clone(), mac: link.mac })?;
        Ok(policy.filter(|policy| policy.value == "persistent").map(|policy| {
            let in_force = policy.path.split('/').find(|part| part.contains(".link")).unwrap_or_default();
            let path = format!(
                "/etc/systemd/network/{}-veth.link",
                if in_force > "50-veth.link" { "50" } else { "00" }
            );
            let file = write_file(&path, &["[Match]", "Driver=veth", "[Link]", "MACAddressPolicy=none"]);
            self.claim(Origin::UdevMacPolicy, policy)
                .commands(file)
                .commands(["udevadm control --reload".to_owned()])
        }))
    }

    fn cloud_ifupdown(&self, interface: &str) -> Claim {
        Ok(self.setting(Topic::Ifupdown(interface.to_owned()))?.map(|rule| {
            let own = "/etc/udev/rules.d/75-cloud-ifupdown.rules";
            let copy = (rule.path != own).then(|| format!("cp {} {own}", shell_word(&rule.path)));
            let edit = [format!("sed -i 's/en\\*/en[!i]*/' {own}"), "udevadm control --reload".to_owned()];
            self.claim(Origin::CloudIfupdown, rule).commands(copy).commands(edit)
        }))
    }

    fn routing_origin(&self, diagnosis: &Diagnosis) -> Claim {
        if diagnosis.details.contains_key("local_on") {
            return Ok(self.setting(Topic::Ec2NetUtils)?.map(|sign| {
                self.claim(Origin::Ec2NetUtils, sign).commands(["dnf remove amazon-ec2-net-utils".to_owned()])
            }));
        }
        let (Some(network), Some(table)) =
            (self.network(self.node())?, diagnosis.details.get("table").and_then(|table| table.as_u64()))
        else {
            return Ok(None);
        };
        let source = self.story.source_on_entering(self.node());
        let ours = |rule: &&PolicyRule| {
            u64::from(rule.table) == table || rule.from.is_none_or(|from| from.contains(&source))
        };
        if let Some(rule) = network
            .rules
            .iter()
            .filter(ours)
            .find(|rule| NM_CLOUD_SETUP.contains(&rule.priority) && NM_CLOUD_SETUP.contains(&rule.table))
        {
            let claim =
                self.claim(Origin::NmCloudSetup, format!("ip rule {}: lookup {}", rule.priority, rule.table));
            return Ok(Some(claim.commands([
                "systemctl disable --now nm-cloud-setup.service nm-cloud-setup.timer".to_owned(),
            ])));
        }
        if network
            .rules
            .iter()
            .any(|rule| u64::from(rule.table) == table && rule.from.is_none_or(|from| from.contains(&source)))
        {
            return Ok(None);
        }
        Ok(self.setting(Topic::ForeignRules)?.map(|sign| {
            let mut claim = self.claim(Origin::NetworkdForeignRules, sign);
            claim.evidence.push(format!("table {table} is there, but no rule sends {source} to it"));
            claim.commands(write_file(
                "/etc/systemd/networkd.conf.d/zz-kubernetes.conf",
                &["[Network]", "ManageForeignRoutingPolicyRules=no"],
            ))
        }))
    }

    fn sysctl_override(&self, cause: Cause, name: &str) -> Claim {
        const LATE_FILE: &str = "zz-kubernetes.conf";
        let key = sysctl_name(name);
        // A pod's own namespace does not get its settings from the host's files.
        let is_harmful = |value: &i64| {
            if matches!(cause, Cause::RpFilter | Cause::ConntrackFull) { *value != 0 } else { *value == 0 }
        };
        let Some(live) = self.sysctl(self.node(), &key)?.filter(is_harmful) else { return Ok(None) };
        let mut synonyms = vec![vec![key.clone()]];
        match key.split('/').collect::<Vec<_>>()[..] {
            ["net", "ipv4", "ip_forward"] => synonyms[0].push("net/ipv4/conf/all/forwarding".to_owned()),
            ["net", "netfilter", "nf_conntrack_max"] => synonyms[0].push("net/nf_conntrack_max".to_owned()),
            // An interface that no file names starts with the default.
            ["net", family, "conf", interface, setting]
                if interface != "all" && self.setting(Topic::Sysctl(vec![key.clone()]))?.is_none() =>
            {
                synonyms.push(vec![format!("net/{family}/conf/default/{setting}")])
            }
            _ => {}
        }
        for topic in
            synonyms.into_iter().flat_map(|keys| [Topic::Sysctl(keys.clone()), Topic::SysctlConf(keys)])
        {
            let Some(line) = self.setting(topic)?.filter(|line| {
                line.value.split_whitespace().next().and_then(|value| value.parse().ok()) == Some(live)
            }) else {
                continue;
            };
            let wanted = match cause {
                Cause::RpFilter => 2,
                Cause::ConntrackFull => live.saturating_mul(2).max(262_144),
                _ => 1,
            };
            let sorts_last = line.file_name() >= LATE_FILE || line.file_name().ends_with("sysctl.conf");
            let silence = sorts_last.then(|| {
                format!("sed -i --follow-symlinks '{}s/^/# /' {}", line.line, shell_word(&line.path))
            });
            let file = write_file(&format!("/etc/sysctl.d/{LATE_FILE}"), &[&format!("{name} = {wanted}")]);
            return Ok(Some(self.claim(Origin::SysctlOverride, line).commands(silence).commands(file)));
        }
        Ok(None)
    }

    fn missing_module(&self, names: &[&str], purpose: &str) -> Claim {
        let node = &self.settings.node;
        for name in names {
            if self.ask(ModuleNamed { name: (*name).to_owned() })? == Some(&ModuleState::Missing) {
                let evidence = format!(
                    "{purpose} needs {name}, which is neither loaded nor in /lib/modules/{}/modules.dep or modules.builtin",
                    node.kernel
                );
                let install = match node.distro.as_str() {
                    "rhel" | "centos" | "rocky" | "almalinux" | "fedora" | "ol" => {
                        Some("dnf install \"kernel-modules-extra-$(uname -r)\"")
                    }
                    "ubuntu" => Some("apt-get install \"linux-modules-extra-$(uname -r)\""),
                    _ => None,
                };
                return Ok(Some(
                    self.claim(Origin::KernelModuleMissing, evidence).commands(install.map(str::to_owned)),
                ));
            }
        }
        Ok(None)
    }

    fn service_origin(&self) -> Claim {
        let Some(dataplane) = self.ask(DataplaneNow {})? else { return Ok(None) };
        let (mode, kernel) = (dataplane.proxy_mode.as_str(), &self.settings.node.kernel);
        if matches!(mode, "iptables" | "none") {
            first_of!(self.missing_module(&MODULES[..6], "kube-proxy's iptables mode"));
            if self.story.target.address.is_ipv6() && has_broken_mark(kernel) {
                return Ok(Some(self.claim(Origin::XtMarkRegression, format!("the kernel is {kernel}"))));
            }
        }
        let evidence = "there is no KUBE-SERVICES chain in either backend, no kube-proxy table, no IPVS service and no eBPF replacement";
        Ok((mode == "none").then(|| {
            self.claim(Origin::KubeProxyAbsent, evidence)
                .commands(["kubectl -n kube-system describe daemonset kube-proxy".to_owned()])
        }))
    }

    fn checksum_offload(&self) -> Claim {
        let was_translated = self
            .story
            .entry_in(self.node())
            .is_some_and(|entry: &Entry| entry.dnat().or(entry.snat()).is_some());
        let left = self
            .story
            .departure
            .as_ref()
            .filter(|_| was_translated)
            .map(|departure| departure.sighting.packet.device);
        let link = self.network(self.node())?.zip(left).and_then(|(network, device)| network.link(device));
        let Some(link) = link.filter(|link| link.kind == "vxlan") else { return Ok(None) };
        Ok((self.ask(ChecksumOffload { device: link.name.clone() })? == Some(&true)).then(|| {
            self.claim(
                Origin::VxlanChecksumOffload,
                format!("the packet was NATed, and {} has tx-checksumming on", link.name),
            )
            .commands([format!("ethtool -K {} tx off", shell_word(&link.name))])
        }))
    }

    fn extra_hop(&self, diagnosis: &Diagnosis) -> Option<Attribution> {
        diagnosis.details.get("needed_hop_limit")?.as_u64().filter(|needed| *needed > 2)?;
        let depth = self.story.place.attachments.len();
        if depth > 1 {
            return Some(
                self.claim(Origin::ExtraHop, format!("the client is {depth} network namespaces deep")),
            );
        }
        (self.settings.node.dataplane.cni == "cilium")
            .then(|| self.claim(Origin::ExtraHop, "the CNI is Cilium, which routes the reply once more"))
    }

    /// Each firewall is known by the chains that it writes. `rule` describes the ending.
    pub(super) fn firewall_origin(&self, walk: &Walk, ending: &Ending, walks: &[Walk], rule: &str) -> Claim {
        let (base, client) = (&walk.base, self.story.source_on_entering(self.node()));
        let passed = |prefixes: &[&str]| {
            ending
                .via
                .iter()
                .chain([&base.table])
                .any(|chain| prefixes.iter().any(|prefix| chain.starts_with(prefix)))
        };
        let jump_to =
            |prefix: &str| walk.jumps.iter().find(|chain| chain.starts_with(prefix) && ending.rule.is_none());
        let with_jump = |origin, chain| {
            self.claim(origin, format!("{} drops by default, and jumps to {chain}", base.name))
        };
        let allow_in_ufw = match base.hook {
            Hook::Forward => format!("ufw route allow from {client}"),
            Hook::Input => format!(
                "ufw allow from {}",
                if self.story.place.is_node() { self.story.endpoint().ip() } else { client }
            ),
            _ => format!("ufw allow out to {}", self.story.endpoint().ip()),
        };
        let lost_its_mark = |own: &&RuleRef| {
            own.chain == "KUBE-FIREWALL"
                && own.comment.as_ref().is_some_and(|comment| comment.contains("marked packets"))
                && !own.text.contains("mark")
        };
        if let Some(own) = ending.rule.as_ref().filter(lost_its_mark) {
            return Ok(Some(self.claim(Origin::IptablesVersionSkew, rule).commands(base.deletion(own))));
        }
        if passed(&POLICY_CHAINS) {
            let namespace = self
                .story
                .pod
                .as_deref()
                .and_then(|pod| pod.split_once('/'))
                .map_or("-A".to_owned(), |(own, _)| format!("-n {}", shell_word(own)));
            return Ok(Some(
                self.claim(Origin::NetworkPolicy, rule)
                    .commands([format!("kubectl get networkpolicy {namespace}")]),
            ));
        }
        if base.table == "firewalld" || walk.jumps.iter().any(|chain| chain.ends_with("_ZONES")) {
            let commands = [
                format!("firewall-cmd --permanent --zone=trusted --add-source={client}"),
                "firewall-cmd --reload".to_owned(),
            ];
            return Ok(Some(self.claim(Origin::Firewalld, rule).commands(commands)));
        }
        if passed(&["ufw-", "ufw6-"]) {
            return Ok(Some(self.claim(Origin::Ufw, rule).commands([allow_in_ufw])));
        }
        let accepts = |other: &&Walk| {
            let in_other_backend = other.base.backend != base.backend
                && other.base.table == base.table
                && other.base.iptables_tool().is_some();
            in_other_backend
                && other.endings.iter().all(|ending| ending.action == Action::Accept && ending.rule.is_some())
        };
        if let (Some(other), Some(tool)) = (walks.iter().find(accepts), base.iptables_tool()) {
            let evidence = format!(
                "{} accepts it in {}, but {tool} drops it",
                other.base.iptables_tool().unwrap_or_default(),
                base.name
            );
            return Ok(Some(
                self.claim(Origin::IptablesBackendSplit, evidence)
                    .commands([format!("{tool} -t {} -S", base.table)]),
            ));
        }
        let docker = jump_to("DOCKER");
        match jump_to("ufw") {
            // A disabled ufw leaves its empty chains behind.
            Some(chain) if docker.is_none() || self.setting(Topic::Ufw)?.is_some() => {
                Ok(Some(with_jump(Origin::Ufw, chain).commands([allow_in_ufw])))
            }
            _ => Ok(docker.map(|chain| {
                with_jump(Origin::DockerForwardPolicy, chain)
                    .commands(base.iptables_tool().map(|tool| format!("{tool} -P FORWARD ACCEPT")))
            })),
        }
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
