//! Which distro, kernel and cloud this is.

use std::fs;

use probe_model::node::{Cloud, NodeInfo};

use crate::node::{dataplane, root::HostRoot, ruleset::Ruleset};

impl HostRoot {
    pub fn identify(&self, ruleset: &mut Ruleset) -> NodeInfo {
        let release =
            self.read("etc/os-release").or_else(|| self.read("usr/lib/os-release")).unwrap_or_default();
        NodeInfo {
            name: None,
            distro: release_field(&release, "ID").unwrap_or_else(|| NodeInfo::UNKNOWN_DISTRO.to_owned()),
            distro_version: release_field(&release, "VERSION_ID").unwrap_or_default(),
            kernel: kernel_release(),
            arch: std::env::consts::ARCH.to_owned(),
            cloud: cloud(),
            networking: dataplane::detect(self, ruleset),
        }
    }
}

pub fn kernel_release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned()
}

/// As in a shell, the last assignment wins.
fn release_field(release: &str, name: &str) -> Option<String> {
    let value = release.lines().rev().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix('='))?;
    Some(shlex::Shlex::new(value).next()?.chars().take(64).collect())
}

fn cloud() -> Option<Cloud> {
    const AZURE_ASSET_TAG: &str = "7783-7084-3265-9085-8269-3286-77";
    let dmi = |name| fs::read_to_string(format!("/sys/class/dmi/id/{name}")).unwrap_or_default();
    match dmi("sys_vendor").trim() {
        "Amazon EC2" => Some(Cloud::Aws),
        "Google" => Some(Cloud::Gcp),
        _ if dmi("chassis_asset_tag").trim() == AZURE_ASSET_TAG => Some(Cloud::Azure),
        _ => dmi("bios_version").contains("amazon").then_some(Cloud::Aws),
    }
}

#[cfg(test)]
mod tests {
    use crate::node::root::tests::host_with;

    #[test]
    fn the_distro_is_read_whatever_the_quotes_and_line_ends() {
        let (_folder, host) = host_with(&[(
            "usr/lib/os-release",
            "\u{feff}ID='amzn' # ours\r\nID_LIKE=fedora\r\nVERSION_ID=\"2023\"\t# it's pinned\r\n",
        )]);
        assert_eq!(host.identify(&mut Default::default()).title(), "amzn 2023");
    }
}
