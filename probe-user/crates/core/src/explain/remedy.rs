//! Builds the steps of remedies. Each may be run twice, and says how it is undone.

use ipnet::IpNet;
use probe_model::{
    event::Namespace,
    host::Topic,
    lookup::HostSetting,
    network::{Link, MAIN_TABLE, PolicyRule, Route, RouteKind, table_name},
    step::{Change, Step, placeholder},
    text::{shell_word, stable_hash},
};
use probe_netfilter::chains::{Action, Backend, BaseChain, Hook, RuleRef, plain};

use super::Diagnoser;
use crate::facts::Pending;

/// A netfilter rule, as each tool spells it.
pub struct NewRule {
    pub iptables: String,
    pub nft: String,
}

impl NewRule {
    /// Tells this rule from every other in nftables, which cannot look a rule up by its text.
    fn tag(&self) -> String {
        format!("probe_{:08x}", stable_hash(&self.nft) as u32)
    }
}

/// As `ip rule add` takes it. Its ranges are single addresses.
pub fn rule_words(rule: &PolicyRule) -> String {
    let words = [
        rule.from.map(|from| format!("from {}", from.addr())),
        rule.to.map(|to| format!("to {}", to.addr())),
        rule.mark.map(|(value, mask)| format!("fwmark {value:#x}/{mask:#x}")),
        Some(format!("lookup {}", table_name(rule.table))),
        rule.suppresses.map(|length| format!("suppress_prefixlength {length}")),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// Each purpose has a file of its own, so that writing it again changes nothing.
pub fn write_file(path: &str, lines: &[&str]) -> Step {
    let lines: Vec<_> = lines.iter().map(|line| shell_word(line)).collect();
    let (folder, path) = (path.rsplit_once('/').map_or("/", |(folder, _)| folder), shell_word(path));
    Step::on_node(format!("mkdir -p {folder} && printf '%s\\n' {} > {path}", lines.join(" ")))
        .undone_by(format!("rm -f {path}"))
        .lasting()
}

impl Diagnoser<'_> {
    /// Makes one simple command run in `namespace`.
    pub(super) fn run_in(&self, namespace: Namespace, command: &str) -> String {
        match self.veths().find(|veth| veth.namespace == namespace) {
            Some(attachment) => format!("nsenter --net={} {command}", shell_word(&attachment.handle)),
            None if namespace == self.node() => command.to_owned(),
            None => {
                format!("nsenter --net={} {command}", placeholder(&format!("path of netns {}", namespace.0)))
            }
        }
    }

    /// A step that changes nothing.
    pub(super) fn look(&self, namespace: Namespace, command: &str) -> Step {
        Step::on_node(self.run_in(namespace, command))
    }

    pub(super) fn change(&self, namespace: Namespace, command: &str, undo: &str, change: Change) -> Step {
        Step::on_node(self.run_in(namespace, command))
            .undone_by(self.run_in(namespace, undo))
            .making(namespace, change)
    }

    /// `ip` or `ip -6`.
    pub(super) fn ip(&self) -> &'static str {
        if self.history.target.address.is_ipv4() { "ip" } else { "ip -6" }
    }

    /// nft's name for the address family.
    pub(super) fn family(&self) -> &'static str {
        if self.history.target.address.is_ipv4() { "ip" } else { "ip6" }
    }

    /// `link` is the route's device.
    pub(super) fn add_route(&self, namespace: Namespace, route: Route, link: &Link) -> Step {
        let via = route.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
        let table = if route.table == MAIN_TABLE { String::new() } else { format!(" table {}", route.table) };
        let command = |verb| {
            format!(
                "ip{} route {verb} {}{via} dev {}{table}",
                if route.destination.addr().is_ipv4() { "" } else { " -6" },
                route.destination.addr(),
                shell_word(&link.name)
            )
        };
        self.change(namespace, &command("replace"), &command("del"), Change::Route(route.clone()))
    }

    /// The kernel refuses a second rule that is the same, priority and all.
    pub(super) fn add_policy_rule(&self, namespace: Namespace, rule: PolicyRule, priority: u32) -> Step {
        let command = |verb| format!("{} rule {verb} {} priority {priority}", self.ip(), rule_words(&rule));
        let (add, delete) = (command("add"), command("del"));
        self.change(
            namespace,
            &add,
            &delete,
            Change::PolicyRule(PolicyRule { priority, ipv6: self.history.target.address.is_ipv6(), ..rule }),
        )
    }

    pub(super) fn node_name(&self) -> String {
        self.settings.node.name.as_deref().map_or(placeholder("node"), |name| shell_word(name).into_owned())
    }

    fn add_with_iptables(
        &self,
        namespace: Namespace,
        tool: &str,
        chain: &str,
        how: &str,
        rule: &NewRule,
    ) -> Step {
        let command = |verb: &str| self.run_in(namespace, &format!("{tool} {verb} {}", rule.iptables));
        Step::on_node(format!("{} 2>/dev/null || {}", command(&format!("-C {chain}")), command(how)))
            .undone_by(command(&format!("-D {chain}")))
    }

    /// Adds `rule` at the end of `base`, or else just before `last`, so that every other rule still comes first.
    pub(super) fn add_last(
        &self,
        namespace: Namespace,
        base: &BaseChain,
        last: Option<&RuleRef>,
        rule: &NewRule,
    ) -> Option<Step> {
        let (table, chain) = (plain(&base.table)?, plain(last.map_or(&base.name, |last| &last.chain))?);
        if let Some(tool) = base.iptables_tool() {
            let how = last.map_or(format!("-A {chain}"), |last| format!("-I {chain} {}", last.position));
            return Some(self.add_with_iptables(namespace, &format!("{tool} -t {table}"), chain, &how, rule));
        }
        let (chain, tag) = (format!("{} {table} {chain}", base.family.id()), rule.tag());
        let how = match last {
            Some(last) => format!("insert rule {chain} handle {}", last.handle?),
            None => format!("add rule {chain}"),
        };
        let nft = |arguments: &str| self.run_in(namespace, &format!("nft {arguments}"));
        let (list, add) =
            (nft(&format!("-a list chain {chain}")), nft(&format!("{how} {} comment {tag}", rule.nft)));
        let to_deletion = format!("sed -n 's|.*\"{tag}\" # handle|delete rule {chain} handle|p'");
        Some(
            Step::on_node(format!("{list} | grep -q {tag} || {add}"))
                .undone_by(format!("{list} | {to_deletion} | {}", nft("-f -"))),
        )
    }

    /// Adds `rule` at the start of a hook in `table`: nat, mangle or raw. Without iptables, it gets a table of its own.
    pub(super) fn add_first(
        &self,
        namespace: Namespace,
        table: &str,
        hook: Hook,
        rule: &NewRule,
        change: Change,
    ) -> Result<Step, Pending> {
        let mut walks = self.unless_unknown(self.nat_walks(namespace))?.unwrap_or_default();
        walks.sort_by_key(|walk| !walk.endings.iter().any(|ending| matches!(ending.action, Action::Dnat(_))));
        let in_use = self.settings.node.networking.iptables_backends.first().map(|backend| {
            let stem = if self.family() == "ip" { "iptables" } else { "ip6tables" };
            format!("{stem}-{}", if *backend == Backend::Nftables { "nft" } else { "legacy" })
        });
        if let Some(tool) = walks.iter().find_map(|walk| walk.base.iptables_tool()).or(in_use) {
            let chain = hook.id().to_uppercase();
            return Ok(self
                .add_with_iptables(
                    namespace,
                    &format!("{tool} -t {table}"),
                    &chain,
                    &format!("-I {chain}"),
                    rule,
                )
                .making(namespace, change));
        }
        let (kind, priority) = match table {
            "nat" => ("nat", 99),
            "raw" => ("filter", -301),
            _ => ("filter", -151),
        };
        let table = format!("{} {}", self.family(), rule.tag());
        let script = format!(
            "add table {table}; add chain {table} fix {{ type {kind} hook {} priority {priority}; }}; \
             flush chain {table} fix; add rule {table} fix {}",
            hook.id(),
            rule.nft
        );
        let words: Vec<_> = script.split(' ').map(shell_word).collect();
        Ok(self.change(
            namespace,
            &format!("nft -- {}", words.join(" ")),
            &format!("nft delete table {table}"),
            change,
        ))
    }

    /// The narrowest range of pod addresses that the node shows to hold the client's.
    pub(super) fn pod_range(&self) -> Result<Option<IpNet>, Pending> {
        let (address, Some(veth)) = (self.client_address(), self.history.place().attachments.last()) else {
            return Ok(None);
        };
        let fits = |range: &IpNet| {
            range.contains(&address) && (8..range.max_prefix_len()).contains(&range.prefix_len())
        };
        let (inside, node) = (self.network(veth.namespace)?, self.network(self.node())?);
        let links = [
            node.and_then(|node| node.routing_link(veth.parent_device)),
            inside.and_then(|inside| inside.link(veth.device)),
        ];
        let mut ranges: Vec<IpNet> =
            links.into_iter().flatten().flat_map(|link| link.addresses.clone()).collect();
        let configured = self.try_ask(HostSetting { topic: Topic::PodRange(address) })?;
        ranges.extend(configured.and_then(|quote| quote.value.parse::<IpNet>().ok()));
        if !ranges.iter().any(fits) {
            let leaving = self.unless_unknown(self.walks_today(
                self.node(),
                Hook::Postrouting,
                self.history.endpoint(),
            ))?;
            let masquerades = leaving
                .into_iter()
                .flatten()
                .flat_map(|walk| &walk.endings)
                .filter(|ending| ending.action == Action::Snat);
            ranges.extend(
                masquerades
                    .flat_map(|ending| ending.rule.iter().chain(ending.entry.as_deref()))
                    .filter_map(|rule| rule.source),
            );
            let blocks =
                node.iter().flat_map(|node| &node.routes).filter(|route| route.kind == RouteKind::Blackhole);
            ranges.extend(blocks.map(|route| route.destination));
            ranges
                .extend(node.iter().flat_map(|node| node.uplinks()).flat_map(|link| link.addresses.clone()));
        }
        Ok(ranges.into_iter().filter(fits).max_by_key(IpNet::prefix_len).map(|range| range.trunc()))
    }
}
