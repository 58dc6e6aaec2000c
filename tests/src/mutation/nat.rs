//! Mutations of NAT and conntrack that use ranges, maps and exemptions.

use super::{
    Change, Edit, Stage, mutations,
    netfilter::{by_iptables, for_the_protocol, on_entering, tagged},
};
use crate::lab::rules::{Backend, Rule, family};

mutations!(
    the_nat_table_is_dormant,
    a_rule_maps_the_range_elsewhere,
    a_rule_translates_it_to_a_range_of_dead_hosts,
    a_rule_maps_its_source_elsewhere,
    the_servers_own_rule_gives_it_a_source_that_it_discards,
    a_rule_gives_it_a_source_that_only_the_node_knows,
    a_rule_translates_it_to_a_multicast_group,
    the_pod_exempts_its_container_from_conntrack,
    conntrack_forgets_an_established_connection,
    a_round_robin_has_only_dead_hosts,
    a_hash_picks_among_dead_hosts,
    a_map_gives_it_a_foreign_source,
    a_rule_translates_its_prefix,
    a_range_of_addresses_skips_the_services,
    an_ipset_exempts_it_from_masquerading,
    a_list_of_ipsets_holds_the_server,
    a_pods_own_rule_redirects_it_to_a_dead_sidecar,
);

fn the_nat_table_is_dormant(stage: &mut Stage) -> Option<Change> {
    let table = match stage.variant.backend {
        Backend::Nftables => "inet lab".to_owned(),
        Backend::IptablesNft => format!("{} nat", family(stage.at.node)),
        Backend::IptablesLegacy => return None,
    };
    Change::script("node", format!("nft 'add table {table} {{ flags dormant; }}'"), &["dormant"])
        .filter(|_| stage.is_service() || (stage.has_pod() && !stage.is_local))
}

fn a_rule_maps_the_range_elsewhere(stage: &mut Stage) -> Option<Change> {
    let (chain, range) = (if stage.has_pod() { "PREROUTING" } else { "OUTPUT" }, stage.at.vpc(96));
    let bits = if stage.variant.ipv6 { 127 } else { 31 };
    by_iptables(
        stage,
        "",
        &format!("-t nat -I {chain} -d {} -j NETMAP --to {range}/{bits}", stage.asked.ip()),
    )
    .filter(|_| stage.variant.backend == Backend::IptablesNft)
}

fn a_rule_translates_it_to_a_range_of_dead_hosts(stage: &mut Stage) -> Option<Change> {
    let (family, hook) = (family(stage.at.node), if stage.has_pod() { "prerouting" } else { "output" });
    let script = format!(
        "nft 'add table {family} extra; add chain {family} extra own {{ type nat hook {hook} priority -150; }}
            add rule {family} extra own {family} daddr {} dnat to {}-{} comment \"{}\"'",
        stage.asked.ip(), stage.at.vpc(90), stage.at.vpc(95), stage.tag
    );
    Change::script("node", script, &[&stage.tag])
}

fn a_rule_maps_its_source_elsewhere(stage: &mut Stage) -> Option<Change> {
    let bits = if stage.variant.ipv6 { 127 } else { 31 };
    let rule =
        format!("-t nat -I POSTROUTING -p {} -j NETMAP --to {}/{bits}", stage.protocol(), stage.at.vpc(96));
    by_iptables(stage, "", &rule).filter(|_| stage.variant.backend == Backend::IptablesNft && !stage.is_local)
}

fn the_servers_own_rule_gives_it_a_source_that_it_discards(stage: &mut Stage) -> Option<Change> {
    let source = stage.nobody();
    let script = format!(
        "ip route add blackhole {source}; $IPTABLES -t nat -I INPUT -j SNAT --to {source} -m comment --comment {}",
        stage.tag
    );
    Change::script("server", script, &[&stage.tag, "blackhole"]).filter(|_| stage.is_local)
}

fn a_rule_gives_it_a_source_that_only_the_node_knows(stage: &mut Stage) -> Option<Change> {
    let source = stage.at.vpc(230);
    let rule = for_the_protocol(stage, "nat", "postrouting")
        .with(format!("-j SNAT --to {source}"), format!("snat {} to {source}", family(source)));
    let mut change = tagged(stage, "node", rule).filter(|_| !stage.is_local)?;
    change.edits.insert(0, Edit::Script("node", format!("ip address add {source} dev lo")));
    Some(change)
}

fn a_rule_translates_it_to_a_multicast_group(stage: &mut Stage) -> Option<Change> {
    let group = if stage.variant.ipv6 { "[ff05::99]:4711" } else { "233.252.0.9:4711" };
    tagged(stage, "node", on_entering(stage, "nat").dnat(group.parse().ok()?))
}

fn the_pod_exempts_its_container_from_conntrack(stage: &mut Stage) -> Option<Change> {
    tagged(stage, "pod", on_entering(stage, "raw").with("-j NOTRACK", "notrack"))
        .filter(|_| stage.client() == "pod-inner")
}

fn conntrack_forgets_an_established_connection(stage: &mut Stage) -> Option<Change> {
    const KEY: &str = "net.netfilter.nf_conntrack_tcp_timeout_established";
    Change::script("node", format!("sysctl -qw {KEY}=0"), &[KEY]).filter(|_| !stage.is_udp())
}

/// A NAT chain of its own, which comes before the node's.
fn nat(stage: &Stage, hook: &str, rule: &str) -> Option<Change> {
    let (family, priority) = (family(stage.at.node), if hook == "postrouting" { 50 } else { -150 });
    let script = format!(
        "nft 'add table {family} extra; add chain {family} extra own {{ type nat hook {hook} priority {priority}; }}
            add rule {family} extra own {rule} comment \"{}\"'", stage.tag);
    Change::script("node", script, &[&stage.tag])
}

fn on_its_way_in(stage: &Stage, statement: &str) -> Option<Change> {
    let rule = format!("{} daddr {} {statement}", family(stage.at.node), stage.asked.ip());
    nat(stage, if stage.has_pod() { "prerouting" } else { "output" }, &rule)
}

fn a_round_robin_has_only_dead_hosts(stage: &mut Stage) -> Option<Change> {
    on_its_way_in(
        stage,
        &format!("dnat to numgen inc mod 2 map {{ 0 : {}, 1 : {} }}", stage.nobody(), stage.at.vpc(97)),
    )
}

fn a_hash_picks_among_dead_hosts(stage: &mut Stage) -> Option<Change> {
    on_its_way_in(
        stage,
        &format!("dnat to symhash mod 2 map {{ 0 : {}, 1 : {} }}", stage.nobody(), stage.at.vpc(97)),
    )
}

fn a_map_gives_it_a_foreign_source(stage: &mut Stage) -> Option<Change> {
    let rule = format!(
        "snat to {} daddr map {{ {} : {} }}",
        family(stage.at.node),
        stage.server.ip(),
        stage.nobody()
    );
    nat(stage, "postrouting", &rule).filter(|_| stage.is_routed())
}

fn a_rule_translates_its_prefix(stage: &mut Stage) -> Option<Change> {
    let bits = if stage.variant.ipv6 { 127 } else { 31 };
    on_its_way_in(stage, &format!("dnat prefix to {}/{bits}", stage.at.vpc(96)))
}

fn a_range_of_addresses_skips_the_services(stage: &mut Stage) -> Option<Change> {
    let chain = if stage.has_pod() { "PREROUTING" } else { "OUTPUT" };
    let rule = format!(
        "-t nat -I {chain} -m iprange --dst-range {}-{} -j RETURN",
        stage.at.service(1),
        stage.at.service(50)
    );
    by_iptables(stage, "", &rule)
        .filter(|_| stage.is_service() && stage.variant.backend == Backend::IptablesNft)
}

fn ipset_family(stage: &Stage) -> &'static str {
    if stage.variant.ipv6 { "inet6" } else { "inet" }
}

fn an_ipset_exempts_it_from_masquerading(stage: &mut Stage) -> Option<Change> {
    let before = format!(
        "ipset create direct hash:ip,port family {}; ipset add direct {},{}:{}",
        ipset_family(stage),
        stage.server.ip(),
        stage.protocol(),
        stage.server.port()
    );
    by_iptables(stage, &before, "-t nat -I POSTROUTING -m set --match-set direct dst,dst -j RETURN")
        .filter(|_| stage.has_pod() && !stage.is_local && stage.variant.backend == Backend::IptablesNft)
}

fn a_list_of_ipsets_holds_the_server(stage: &mut Stage) -> Option<Change> {
    let before = format!(
        "ipset create inner hash:ip family {}; ipset add inner {}; ipset create outer list:set; ipset add outer inner",
        ipset_family(stage),
        stage.server.ip()
    );
    by_iptables(stage, &before, "-t mangle -I POSTROUTING -m set --match-set outer dst -j DROP")
}

fn a_pods_own_rule_redirects_it_to_a_dead_sidecar(stage: &mut Stage) -> Option<Change> {
    let rule =
        Rule::new("nat", "output").to(stage.asked).with("-j REDIRECT --to-ports 15001", "redirect to :15001");
    tagged(stage, "pod", rule).filter(|_| stage.client() == "pod")
}
