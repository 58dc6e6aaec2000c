//! Findings that rest on a sysctl: the step that sets it, and the file that would set it back.

use probe_model::{
    diagnosis::{Diagnosis, Setting},
    event::Namespace,
    host::{Topic, sysctl_name},
    lookup::Sysctl,
    step::{Change, Step},
    text::shell_word,
    words::{Origin, say},
};

use super::{Diagnoser, origins::Claim, remedy::write_file};
use crate::facts::Pending;

const IPV6_FORWARDING: &str = "net/ipv6/conf/all/forwarding";
const LATE_PREFIX: &str = "zz-kubernetes";

impl Diagnoser<'_> {
    pub(super) fn set_sysctl(&self, namespace: Namespace, key: &str, value: i64) -> Result<Step, Pending> {
        let set = |value| {
            self.run_in(
                namespace,
                &format!("sysctl -w {}", shell_word(&format!("{}={value}", sysctl_name(key)))),
            )
        };
        let before = self.try_ask(Sysctl { namespace, key: key.to_owned() })?;
        Ok(Step { undo: before.map(|before| set(*before)), ..Step::on_node(set(value)) }
            .making(namespace, Change::Sysctl(key.to_owned(), value)))
    }

    /// Says that `key` must be `needed`, and adds the steps for that.
    pub(super) fn needing_sysctl(
        &self,
        mut diagnosis: Diagnosis,
        namespace: Namespace,
        key: &str,
        needed: i64,
    ) -> Result<Diagnosis, Pending> {
        for first in self.prerequisites(namespace, key)? {
            diagnosis = diagnosis.step(self.set_sysctl(namespace, &first, 2)?);
        }
        // A pod's own namespace does not get its settings from the host's files.
        diagnosis.sysctl =
            Some(Setting { key: key.to_owned(), needed: (namespace == self.node()).then_some(needed) });
        Ok(diagnosis.step(self.set_sysctl(namespace, key, needed)?))
    }

    /// A router ignores router advertisements, and drops the routes that it has from them, unless these are 2.
    fn prerequisites(&self, namespace: Namespace, key: &str) -> Result<Vec<String>, Pending> {
        let mut keys = Vec::new();
        if let (IPV6_FORWARDING, Some(network)) = (key, self.network(namespace)?) {
            for link in network.uplinks() {
                let key = format!("net/ipv6/conf/{}/accept_ra", link.name);
                if self.try_ask(Sysctl { namespace, key: key.clone() })?.is_none_or(|value| *value == 1) {
                    keys.push(key);
                }
            }
        }
        Ok(keys)
    }

    pub(super) fn sysctl_override(&self, diagnosis: &Diagnosis) -> Claim {
        let Some(Setting { key, needed: Some(needed) }) = diagnosis.sysctl.clone() else { return Ok(None) };
        let Some(live) = self.sysctl(self.node(), &key)? else { return Ok(None) };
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
            let is_live = |value: &str| {
                value.split_whitespace().next().and_then(|value| value.parse().ok()) == Some(live)
            };
            let Some(line) = self.setting(topic)?.filter(|line| is_live(&line.value)) else { continue };
            let sorts_last = line.file_name() >= LATE_PREFIX || line.file_name().ends_with("sysctl.conf");
            let edit = |script: &str| {
                format!("sed -i --follow-symlinks '{}{script}' {}", line.line, shell_word(&line.path))
            };
            let silence =
                sorts_last.then(|| Step::on_node(edit("s/^[^#]/#&/")).undone_by(edit("s/^#//")).lasting());
            let lasting = self.lasting_name(&key)?;
            let first = self.prerequisites(self.node(), &key)?;
            let mut lines: Vec<String> =
                first.iter().map(|key| format!("{} = 2", sysctl_name(key))).collect();
            lines.push(format!("{lasting} = {needed}"));
            let stem: String =
                lasting.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
            let lines: Vec<&str> = lines.iter().map(String::as_str).collect();
            let file = write_file(&format!("/etc/sysctl.d/{LATE_PREFIX}-{stem}.conf"), &lines);
            return Ok(Some(
                self.claim(Origin::SysctlOverride, say::quoted(line)).steps(silence).steps([file]),
            ));
        }
        Ok(None)
    }

    /// A pod's veth goes with its pod, so a file names all that are called like it.
    fn lasting_name(&self, key: &str) -> Result<String, Pending> {
        let wiring = self.history.place().attachments.last().zip(self.network(self.node())?);
        let veth = wiring.and_then(|(veth, network)| network.link(veth.parent_device));
        Ok(sysctl_name(&veth.map_or(key.to_owned(), |veth| {
            let stem: String = veth.name.chars().take(3).collect();
            key.replace(&format!("/conf/{}/", veth.name), &format!("/conf/{stem}*/"))
        })))
    }
}
