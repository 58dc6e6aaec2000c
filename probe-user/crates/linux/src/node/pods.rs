//! Names pods from cgroups and the kubelet's own files, since the API server may be what is broken.

use std::{cell::OnceCell, collections::BTreeSet, fs, net::IpAddr};

use super::{namespaces, root::HostRoot};

/// The pod UID in a cgroup's name or path: `podUID` under the cgroupfs driver, and
/// `kubepods-QOS-podUID.slice`, with underscores for dashes, under systemd's.
pub fn uid_in_cgroup(path: &str) -> Option<String> {
    path.match_indices("pod").find_map(|(start, _)| {
        let rest = &path[start + 3..];
        let uid = rest.split(|c: char| !c.is_ascii_hexdigit() && c != '-' && c != '_').next()?;
        // A static pod has a hash for its UID.
        matches!(uid.len(), 32 | 36).then(|| uid.replace('_', "-"))
    })
}

pub fn uid_of_process(process: u32) -> Option<String> {
    uid_in_cgroup(&fs::read_to_string(format!("/proc/{process}/cgroup")).ok()?)
}

pub fn name_of_uid(host: &HostRoot, uid: &str) -> Option<String> {
    PodFiles::default().name_of_uid(host, uid)
}

/// A pod that was made again under its name may still have its former folder too.
pub fn uid_of_name(host: &HostRoot, pod: &str) -> Option<String> {
    let prefix = format!("{}_", pod.replace('/', "_"));
    let folders = host.list("var/log/pods").into_iter().filter(|folder| folder.starts_with(&prefix));
    let newest = folders.max_by_key(|folder| host.modified(&format!("var/log/pods/{folder}")))?;
    Some(newest[prefix.len()..].to_owned())
}

/// The pods that have a process in this thread's own network namespace.
pub fn on_host_network(host: &HostRoot) -> Vec<String> {
    let own = fs::read_link("/proc/thread-self/ns/net").ok();
    let sharing = namespaces::all_processes()
        .filter(|process| fs::read_link(format!("/proc/{process}/ns/net")).ok() == own);
    let uids: BTreeSet<String> = sharing.filter_map(uid_of_process).collect();
    let pod_files = PodFiles::default();
    uids.iter().filter_map(|uid| pod_files.name_of_uid(host, uid)).collect()
}

/// The kubelet's files about all pods, read once however many are to be named.
#[derive(Default)]
pub struct PodFiles {
    log_folders: OnceCell<Vec<String>>,
    /// The pods' addresses, by UID.
    addresses: OnceCell<Vec<(String, Vec<IpAddr>)>>,
}

impl PodFiles {
    pub fn name_of_namespace(
        &self,
        host: &HostRoot,
        processes: &[u32],
        addresses: &[IpAddr],
    ) -> Option<String> {
        let uid = processes.iter().find_map(|process| uid_of_process(*process));
        self.name_of_uid(host, uid.as_deref().or_else(|| self.uid_by_address(host, addresses))?)
    }

    /// `NAMESPACE/NAME`. The kubelet makes a log folder `NAMESPACE_NAME_UID` under every runtime.
    fn name_of_uid(&self, host: &HostRoot, uid: &str) -> Option<String> {
        self.log_folders.get_or_init(|| host.list("var/log/pods")).iter().find_map(|folder| {
            let (namespace, name) = folder.strip_suffix(uid)?.strip_suffix('_')?.split_once('_')?;
            Some(format!("{namespace}/{name}"))
        })
    }

    /// A finished pod's file can still hold an address that is in use again, so only a single match counts.
    fn uid_by_address(&self, host: &HostRoot, addresses: &[IpAddr]) -> Option<&str> {
        let all = self.addresses.get_or_init(|| addresses_by_uid(host));
        let mut matches = all.iter().filter(|(_, own)| own.iter().any(|ip| addresses.contains(ip)));
        matches.next().filter(|_| matches.next().is_none()).map(|(uid, _)| uid.as_str())
    }
}

/// The kubelet writes each pod's address into its `/etc/hosts`.
fn addresses_by_uid(host: &HostRoot) -> Vec<(String, Vec<IpAddr>)> {
    const PODS: &str = "var/lib/kubelet/pods";
    const MAX_LINES: usize = 32;
    let read = |uid: String| {
        let hosts = host.read(&format!("{PODS}/{uid}/etc-hosts")).unwrap_or_default();
        let own_lines =
            hosts.lines().take_while(|line| !line.contains("HostAliases") && !line.contains("host network"));
        let addresses = own_lines.filter_map(|line| line.split_whitespace().next()?.parse().ok());
        (uid, addresses.take(MAX_LINES).collect())
    };
    host.list(PODS).into_iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::root::tests::host_with;

    const UID: &str = "0f6b2c1e-8d3a-4b57-9c10-2e7f5a9d4c33";

    #[test]
    fn the_uid_is_found_under_both_drivers_and_runtimes() {
        let systemd = UID.replace('-', "_");
        for path in [
            format!("0::/kubepods/burstable/pod{UID}/9f2c"),
            format!("4:memory:/kubepods/pod{UID}/crio-9f2c\n0::/"),
            format!(
                "0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{systemd}.slice/cri-containerd-9f.scope"
            ),
            format!("0::/../../kubelet-kubepods-pod{systemd}.slice/crio-9f.scope/container"),
        ] {
            assert_eq!(uid_in_cgroup(&path).as_deref(), Some(UID), "{path}");
        }
        assert_eq!(uid_in_cgroup("0::/podruntime/kubelet"), None);
        assert_eq!(uid_in_cgroup(&format!("0::/machine.slice/libpod-{}.scope", "ab".repeat(32))), None);
    }

    #[test]
    fn an_address_names_a_pod_only_if_one_pod_claims_it() {
        let hosts = "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n198.51.100.7\tweb-0\n";
        let (own, log) =
            (format!("var/lib/kubelet/pods/{UID}/etc-hosts"), format!("var/log/pods/shop_web-0_{UID}/0.log"));
        let address = ["198.51.100.7".parse().unwrap()];
        let (_folder, host) = host_with(&[(&own, hosts), (&log, "")]);
        assert_eq!(
            PodFiles::default().name_of_namespace(&host, &[], &address).as_deref(),
            Some("shop/web-0")
        );
        let (_folder, host) =
            host_with(&[(&own, hosts), (&log, ""), ("var/lib/kubelet/pods/old/etc-hosts", hosts)]);
        assert_eq!(PodFiles::default().name_of_namespace(&host, &[], &address), None);
    }
}
