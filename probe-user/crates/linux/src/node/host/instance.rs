//! Which EC2 instance this is, and who launched it.

use std::fs;

use probe_model::node::{Instance, Provisioner};
use serde_json::Value;

use crate::node::{kubelet::Kubelet, root::HostRoot};

const LABELS: [(&str, Provisioner); 4] = [
    ("karpenter.sh/", Provisioner::Karpenter),
    ("kops.k8s.io/", Provisioner::Kops),
    ("alpha.eksctl.io/", Provisioner::Eksctl),
    ("eks.amazonaws.com/nodegroup", Provisioner::ManagedNodeGroup),
];
const FOLDERS: [(&str, Provisioner); 2] =
    [("opt/kops", Provisioner::Kops), ("etc/eksctl", Provisioner::Eksctl)];

impl HostRoot {
    pub fn instance(&self) -> Instance {
        let kubelet = Kubelet::find(self);
        let provider_id =
            kubelet.setting("--provider-id", "providerID").map(|quote| quote.value).unwrap_or_default();
        let (zone, registered) =
            provider_id.strip_prefix("aws:///").and_then(|rest| rest.split_once('/')).unzip();
        // What an image remembers in /var may be its builder's, so only this boot's copy counts.
        let booted: Value = self
            .read("run/cloud-init/instance-data.json")
            .and_then(|text| serde_json::from_str(&text).ok())
            .unwrap_or_default();
        let asset_tag = fs::read_to_string("/sys/class/dmi/id/board_asset_tag").unwrap_or_default();
        let is_id = |id: &&str| {
            id.strip_prefix("i-").is_some_and(|rest| {
                matches!(rest.len(), 8 | 17) && rest.bytes().all(|c| c.is_ascii_hexdigit())
            })
        };
        let labels = kubelet.flag("--node-labels").unwrap_or_default();
        let by_label = LABELS.into_iter().find(|(label, _)| labels.contains(label));
        let by_folder = || FOLDERS.into_iter().find(|(folder, _)| !self.list(folder).is_empty());
        let is_auto_mode = labels.contains("eks.amazonaws.com/compute-type=auto")
            || self.read("etc/os-release").is_some_and(|release| release.contains("EKS Auto"));
        let auto_mode = is_auto_mode.then_some(Provisioner::AutoMode);
        Instance {
            id: [registered, booted["v1"]["instance_id"].as_str(), Some(asset_tag.trim())]
                .into_iter()
                .flatten()
                .find(is_id)
                .map(str::to_owned),
            region: [booted["v1"]["region"].as_str(), zone].into_iter().flatten().find_map(region_of),
            provisioner: auto_mode.or_else(|| Some(by_label.or_else(by_folder)?.1)),
        }
    }
}

/// A zone's name, a Local Zone's too, starts with its region's, which ends at the first number.
fn region_of(zone: &str) -> Option<String> {
    let number = zone.find(|c: char| !c.is_ascii_lowercase() && c != '-')?;
    let digits = zone[number..].bytes().take_while(u8::is_ascii_digit).count();
    (digits > 0 && zone[..number].matches('-').count() >= 2).then(|| zone[..number + digits].to_owned())
}

#[cfg(test)]
mod tests {
    use super::region_of;

    #[test]
    fn a_zone_gives_its_region_and_a_zone_id_gives_none() {
        for (zone, region) in [
            ("us-east-1a", Some("us-east-1")),
            ("us-gov-west-1b", Some("us-gov-west-1")),
            ("us-west-2-lax-1a", Some("us-west-2")),
            ("use1-az4", None),
            ("a-b-$(id)", None),
        ] {
            assert_eq!(region_of(zone).as_deref(), region);
        }
    }
}
