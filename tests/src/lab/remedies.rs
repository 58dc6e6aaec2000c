//! Holds a finding's steps to their rules: they cure, twice is once, nothing else breaks, and they can be undone.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::{Client, Finding, Lab, Target};

/// All that a step may change in a namespace. Tables and chains that hold nothing are left out.
const STATE: &str = r#"
    { nft -s list ruleset; iptables-legacy-save; ip6tables-legacy-save; } 2>/dev/null |
        grep -Ev '^\s*(#|\*|COMMIT|table |chain |}|$)|policy accept;|^:\S+ (ACCEPT|-) ' | sed 's/\[[0-9:]*\]//'
    for family in -4 -6; do
        ip $family rule; ip $family route show table all | grep -Ev 'fe80|ff00|^anycast' | sed 's/ expires.*//'
    done
    ip neigh show nud permanent | sort; ip -o address | awk '{ print $2, $4 }' | grep -v fe80
    bridge -d link | grep -o 'hairpin o.' || true
    cd /proc/sys/net; grep . ipv[46]/conf/*/forwarding ipv4/conf/*/rp_filter ipv4/conf/*/*arp* ipv6/conf/*/accept_ra
    grep -s . bridge/bridge-nf-call-ip* || true"#;

impl Finding {
    /// Its own steps and then its origin's, of those that are run on the node and leave the host's files alone.
    fn node_steps(&self) -> Vec<&Value> {
        let steps =
            [&self.0["steps"], &self.0["origin"]["steps"]].into_iter().filter_map(Value::as_array).flatten();
        let is_local =
            |run: &str| !["mkdir", "sed", "udevadm", "systemctl"].iter().any(|tool| run.starts_with(tool));
        steps.filter(|step| step["on"] == "node" && step["run"].as_str().is_some_and(is_local)).collect()
    }

    fn lines(&self, field: &str) -> Vec<&str> {
        self.node_steps().into_iter().filter_map(|step| step[field].as_str()).collect()
    }

    pub fn node_script(&self) -> String {
        self.lines("run").join("\n")
    }

    pub fn changes_the_node(&self) -> bool {
        !self.lines("undo").is_empty()
    }

    /// What holds for every step of every finding.
    pub(super) fn has_sound_steps(&self, client: &Client) -> Result<()> {
        for part in [&self.0, &self.0["origin"]].into_iter().filter(|part| !part.is_null()) {
            let steps = part["steps"].as_array().map_or(&[][..], Vec::as_slice);
            let runs: Value = steps.iter().map(|step| step["run"].clone()).collect();
            ensure!(runs == part["commands"], "`commands` is not the steps' `run`: {part:#}");
            for step in steps {
                let run = step["run"].as_str().unwrap_or_default();
                let holds_the_pod =
                    run.split([' ', '=', '\'']).any(|word| word == client.outer_ip.to_string());
                let lasts_for_one_pod = holds_the_pod && step["lasts"] == true;
                ensure!(!(run.contains("$(") || run.contains("--reload ") || lasts_for_one_pod), "{step:#}");
                ensure!(
                    (step["on"] == "workstation") == (run.starts_with("aws ") || run.starts_with("kubectl ")),
                    "{step:#}"
                );
            }
        }
        Ok(())
    }
}

impl Lab {
    fn state(&self) -> Result<String> {
        let mut namespaces =
            vec!["node", self.client.namespace.trim_end_matches("-inner"), &self.client.namespace];
        namespaces.dedup();
        namespaces.into_iter().map(|namespace| self.sh(namespace, STATE)).collect()
    }

    fn is_unchanged(&self, before: &str, by: &str) -> Result<()> {
        let after = self.state()?;
        let only_in = |a: &str, b: &str| {
            a.lines().filter(|line| !b.lines().any(|own| own == *line)).collect::<Vec<_>>().join("\n")
        };
        let sorted = |text: &str| {
            let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
            lines.sort_unstable();
            lines
        };
        ensure!(
            sorted(&after) == sorted(before),
            "{by}\ngone:\n{}\nnew:\n{}",
            only_in(before, &after),
            only_in(&after, before)
        );
        Ok(())
    }

    /// The second time a step may refuse, as `ip rule add` does.
    fn run_twice(&self, finding: &Finding) -> Result<()> {
        let script = finding.node_script();
        self.node(&script)?;
        let once = self.state()?;
        self.node(&format!("set +e\n{script}\ntrue"))?;
        self.is_unchanged(&once, &format!("running this again did more:\n{script}"))
    }

    /// An exchange that began before the fix asks again only after a second, and the client does not wait so long.
    fn end_pending_arp(&self) -> Result<()> {
        let flush = |namespace| self.sh(namespace, "ip neigh flush nud incomplete").map(drop);
        ["node", &self.client.namespace].into_iter().try_for_each(flush)
    }

    /// Gives the requests that work, of the client, the host and the bystanders.
    fn working(&self, except: Target) -> Result<Vec<(Client, Target)>> {
        let host = (!self.is_host()).then(|| self.host());
        let mut working = Vec::new();
        for client in [&self.client].into_iter().chain(&host).chain(&self.bystanders) {
            for target in Target::ALL {
                let is_the_fault = target == except && client.namespace == self.client.namespace;
                if !is_the_fault && self.request(client, target)?.is_none() {
                    working.push((client.clone(), target));
                }
            }
        }
        Ok(working)
    }

    /// The finding's steps make the request work. Guests are too slow to try all the rest each time.
    pub fn cure(&mut self, finding: &Finding, target: Target) -> Result<()> {
        let script = finding.node_script();
        ensure!(!script.is_empty(), "no steps in {:#}", finding.0);
        if crate::guest::is_guest() {
            self.node(&script)?;
            self.end_pending_arp()?;
            return self.cured(target);
        }
        ensure!(self.stop_trace()?.status == Some(1), "a finding must make the exit status 1");
        let (working, before) = (self.working(target)?, self.state()?);
        self.run_twice(finding)?;
        self.end_pending_arp()?;
        self.trace()?;
        self.works(target)?;
        working.iter().try_for_each(|(client, target)| self.works_for(client, *target))?;
        self.stays_silent(1)?;
        let undo = finding.lines("undo").into_iter().rev().collect::<Vec<_>>().join("\n");
        if undo.is_empty() {
            return self.is_unchanged(&before, "the steps have no undo, but changed the node");
        }
        self.node(&undo)?;
        self.is_unchanged(&before, &format!("this did not undo the steps:\n{undo}"))?;
        self.node(&script).map(drop)
    }

    /// The finding's steps only look: the node stays as it is, and so does the failure.
    pub fn only_looks(&mut self, finding: &Finding, target: Target) -> Result<()> {
        if !crate::guest::is_guest() {
            let before = self.state()?;
            self.node(&finding.node_script())?;
            self.is_unchanged(&before, "a step went around it")?;
            // Unwatched, or its diagnosis would race with whatever the scenario changes next.
            let watched = self.probe.is_some().then(|| self.stop_trace()).transpose()?;
            self.fails(target)?;
            if let Some(transcript) = watched {
                ensure!(transcript.status == Some(1), "a finding must make the exit status 1");
                self.trace()?;
            }
        }
        Ok(())
    }

    /// The block is meant: no step goes around it, and `--expect` is offered.
    pub fn stays_blocked(&mut self, finding: &Finding, target: Target) -> Result<()> {
        self.only_looks(finding.mentions("--expect")?, target)
    }
}
