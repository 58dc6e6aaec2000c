//! Which assignment wins for a sysctl, as sysctl.d(5) defines it.

use probe_model::host::{Quote, sysctl_name};

use super::layers::{ConfigFile, glob_matches};
use crate::node::root::HostRoot;

impl HostRoot {
    pub(super) fn sysctl_winner(&self, keys: &[String]) -> Option<Quote> {
        winner(&self.layered("sysctl.d", ".conf"), keys)
    }

    pub(super) fn sysctl_conf(&self, keys: &[String]) -> Option<Quote> {
        winner(&[self.config_file("etc/sysctl.conf")], keys)
    }
}

/// A name whose first separator is a dot has its dots and slashes swapped.
fn as_path(name: &str) -> String {
    let name = name.trim().trim_start_matches('-').trim_start();
    let path = if name.matches(['.', '/']).next() == Some(".") { sysctl_name(name) } else { name.to_owned() };
    path.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/")
}

fn winner(files: &[ConfigFile], keys: &[String]) -> Option<Quote> {
    // A name with no value only exempts its key from globs.
    let parse = |quote: Quote| match quote.value.split_once('=') {
        Some((name, value)) => {
            Some((as_path(name), Some(Quote { value: value.trim().to_owned(), ..quote.clone() })))
        }
        None => quote.value.starts_with('-').then(|| (as_path(&quote.value), None)),
    };
    let lines: Vec<(String, Option<Quote>)> =
        files.iter().flat_map(ConfigFile::lines).filter_map(parse).collect();
    // A key that is named anywhere is left out of every glob, whatever their order.
    let last_for = |key: &String| {
        lines
            .iter()
            .rposition(|(assigned, _)| assigned == key)
            .or_else(|| lines.iter().rposition(|(pattern, _)| glob_matches(pattern, key)))
    };
    keys.iter()
        .filter_map(last_for)
        .filter(|index| lines[*index].1.is_some())
        .max()
        .and_then(|index| lines[index].1.clone())
}

#[cfg(test)]
mod tests {
    use crate::node::root::tests::host_with;

    fn winner(key: &str, files: &[(&str, &str)]) -> Option<String> {
        let (_folder, host) = host_with(files);
        host.sysctl_winner(&[key.to_owned()])
            .map(|quote| format!("{}:{}={}", quote.path, quote.line, quote.value))
    }

    #[test]
    fn names_order_the_files_and_folders_only_mask() {
        let (key, on, off) = (
            "net/ipv4/ip_forward",
            "net.ipv4.ip_forward = 1\n",
            "# off\r\n;net.ipv4.ip_forward=1\r\n-net/ipv4/ip_forward=0\r\n",
        );
        let files = [
            ("etc/sysctl.d/90-k8s.conf", on),
            ("usr/lib/sysctl.d/99-cis.conf", off),
            ("etc/sysctl.d/zz.conf.bak", on),
        ];
        assert_eq!(winner(key, &files).unwrap(), "/usr/lib/sysctl.d/99-cis.conf:3=0");
        let masked = [&files[..], &[("etc/sysctl.d/99-cis.conf", "-> /dev/null")]].concat();
        assert_eq!(winner(key, &masked).unwrap(), "/etc/sysctl.d/90-k8s.conf:1=1");
        let linked = [("etc/sysctl.conf", off), ("etc/sysctl.d/99-sysctl.conf", "-> ../sysctl.conf")];
        assert_eq!(winner(key, &linked).unwrap(), "/etc/sysctl.d/99-sysctl.conf:3=0");
    }

    #[test]
    fn a_glob_spares_keys_that_are_named() {
        let files = [
            ("etc/sysctl.d/10-own.conf", "net.ipv4.conf.eth0/100.rp_filter=2\n"),
            ("lib/sysctl.d/50-default.conf", "net.ipv4.conf.*.rp_filter = 1\n-net.ipv4.conf.all.rp_filter\n"),
        ];
        assert_eq!(
            winner("net/ipv4/conf/ens6/rp_filter", &files).unwrap(),
            "/lib/sysctl.d/50-default.conf:1=1"
        );
        assert_eq!(
            winner("net/ipv4/conf/eth0.100/rp_filter", &files).unwrap(),
            "/etc/sysctl.d/10-own.conf:1=2"
        );
        assert_eq!(winner("net/ipv4/conf/all/rp_filter", &files), None);
    }
}
