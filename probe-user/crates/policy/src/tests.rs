//! Examples from the API's reference, and laws that hold for any policies.

use proptest::{collection::vec, option, prelude::*, sample::select};
use serde_json::{Value, from_value, json};

use super::*;

const PODS: [(&str, &str, &str); 4] = [
    ("shop", "web", "198.51.100.7"),
    ("shop", "cart", "198.51.100.8"),
    ("ops", "web", "198.51.100.9"),
    ("ops", "db", "198.51.100.10"),
];
const OUTSIDE: &str = "192.0.2.30";

fn policy(namespace: &str, name: &str, spec: &Value) -> Result<Policy, serde_json::Error> {
    from_value(json!({ "metadata": { "namespace": namespace, "name": name }, "spec": spec }))
}

fn cluster(policies: &[(&str, Value)]) -> Cluster {
    let mut cluster = Cluster::default();
    for (index, (namespace, app, ip)) in PODS.into_iter().enumerate() {
        let pod: Pod = from_value(json!({
            "metadata": { "namespace": namespace, "name": app, "labels": { "app": app, "pod-template-hash": "1" } },
            "spec": { "containers": [{ "ports": [{ "name": "http", "containerPort": 80 + index % 2 }] }] },
            "status": { "podIP": ip, "hostIP": "192.0.2.10" },
        }))
        .unwrap();
        cluster.pods.insert(pod.metadata.id(), pod);
    }
    for (index, (namespace, spec)) in policies.iter().enumerate() {
        let policy = policy(namespace, &format!("p{index}"), spec).unwrap();
        cluster.policies.insert(policy.metadata.id(), policy);
    }
    cluster
}

fn ask(cluster: &Cluster, from: &str, to: &str, port: u16) -> Judgement {
    let party = |end: &str| {
        cluster
            .pods
            .get(end)
            .map_or_else(|| cluster.party_at(end.parse().unwrap()), |pod| Party::Pod(pod, None))
    };
    judge(cluster, Request { from: party(from), to: party(to), port, protocol: Protocol::Tcp })
}

#[test]
fn the_nearest_rule_says_where_and_why_it_does_not_match() {
    let (ops, web) =
        (json!({ "matchLabels": { "team": "ops" } }), json!({ "matchLabels": { "app": "web" } }));
    let rules = json!([
        { "from": [{ "ipBlock": { "cidr": "203.0.113.0/24" } }], "ports": [{ "port": 443 }] },
        { "from": [{ "namespaceSelector": ops, "podSelector": web }], "ports": [{ "port": "http" }] },
    ]);
    let side = ask(&cluster(&[("shop", json!({ "ingress": rules }))]), "shop/web", "shop/cart", 81).ingress;
    let miss = Miss::NamespaceLabel { wants: "team=ops".to_owned(), has: None, beside_pods: true };
    assert_eq!(side.nearest.unwrap().misses, [("spec.ingress[1].from[0]".to_owned(), miss)]);
}

#[test]
fn a_pod_itself_and_its_node_are_always_let_in() {
    let cluster = cluster(&[("shop", json!({ "policyTypes": ["Ingress", "Egress"] }))]);
    assert!(
        ask(&cluster, "shop/web", "shop/web", 80).allows()
            && ask(&cluster, "192.0.2.10", "shop/web", 80).allows()
    );
    assert!(
        !ask(&cluster, OUTSIDE, "shop/web", 80).allows()
            && !ask(&cluster, "shop/web", "192.0.2.10", 80).allows()
    );
}

#[test]
fn policy_types_have_the_api_servers_defaults() {
    for (spec, isolates) in [
        (json!(null), [false, true]),
        (json!({ "egress": [] }), [false, true]),
        (json!({ "egress": [{ "ports": [{ "port": 1 }] }], "policyTypes": [] }), [true, true]),
        (json!({ "policyTypes": ["Egress"], "ingress": [{ "ports": [{ "port": 1 }] }] }), [true, false]),
    ] {
        let judged = ask(&cluster(&[("shop", spec.clone())]), "shop/web", "shop/cart", 80);
        assert_eq!([!judged.egress.allows(), !judged.ingress.allows()], isolates, "{spec}");
    }
}

#[test]
fn what_the_api_server_refuses_is_refused_by_name() {
    for (spec, words) in [
        (json!({ "podselector": {} }), "unknown field `podselector`"),
        (json!({ "ingress": [{ "to": [] }] }), "unknown field `to`"),
        (json!({ "ingress": [{ "from": [{ "podSelector": null }] }] }), "a peer needs"),
        (json!({ "ingress": [{ "ports": [{ "port": "80" }] }] }), "without quotes"),
        (json!({ "ingress": [{ "ports": [{ "port": 80, "endPort": 79 }] }] }), "endPort"),
        (json!({ "egress": [{ "to": [{ "ipBlock": { "cidr": "192.0.2.1" } }] }] }), "is no CIDR"),
        (
            json!({ "podSelector": { "matchExpressions": [{ "key": "a", "operator": "In" }] } }),
            "needs values",
        ),
    ] {
        let error = policy("shop", "bad", &spec).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

fn any_selector(key: &'static str, values: &'static [&'static str]) -> impl Strategy<Value = Value> {
    let term = (select(&["In", "NotIn", "Exists", "DoesNotExist"][..]), select(values)).prop_map(move |(operator, value)| {
        json!({ "key": key, "operator": operator, "values": operator.ends_with("In").then_some([value]) })
    });
    vec(term, 0..2).prop_map(|terms| json!({ "matchExpressions": terms }))
}

fn any_rule(key: &'static str) -> impl Strategy<Value = Value> {
    let pods = || any_selector("app", &["web", "cart", "db"]);
    let selectors = (option::of(any_selector(cluster::NAME_LABEL, &["shop", "ops"])), pods())
        .prop_map(|(namespaces, pods)| json!({ "namespaceSelector": namespaces, "podSelector": pods }));
    let block = vec(select(&["198.51.100.8/31", "192.0.2.0/24"][..]), 0..2)
        .prop_map(|except| json!({ "ipBlock": { "cidr": "192.0.0.0/4", "except": except } }));
    let ports = [
        json!({ "port": 80 }),
        json!({ "port": "http" }),
        json!({ "port": 81, "endPort": 90 }),
        json!({ "protocol": "UDP" }),
    ];
    (vec(prop_oneof![selectors, block], 0..3), vec(select(ports.to_vec()), 0..2))
        .prop_map(move |(peers, ports)| json!({ key: peers, "ports": ports }))
}

fn any_policies() -> impl Strategy<Value = Vec<(&'static str, Value)>> {
    let spec = (
        any_selector("app", &["web", "cart"]),
        vec(any_rule("from"), 0..2),
        vec(any_rule("to"), 0..2),
    )
        .prop_map(
            |(pods, ingress, egress)| json!({ "podSelector": pods, "ingress": ingress, "egress": egress }),
        );
    vec((select(&["shop", "ops"][..]), spec), 0..5)
}

fn any_end() -> impl Strategy<Value = &'static str> {
    select(&["shop/web", "shop/cart", "ops/web", "ops/db", OUTSIDE][..])
}

proptest! {
    #[test]
    fn policies_add_up(policies in any_policies(), from in any_end(), to in any_end(), port in 80..83_u16) {
        let alone: Vec<_> = policies.chunks(1).map(|one| ask(&cluster(one), from, to, port)).collect();
        let together = ask(&cluster(&policies), from, to, port);
        for side in [|judged: &Judgement| judged.egress.clone(), |judged: &Judgement| judged.ingress.clone()] {
            let isolating: Vec<Side> = alone.iter().map(side).filter(|own| !own.isolated_by.is_empty()).collect();
            prop_assert_eq!(side(&together).isolated_by.len(), isolating.len());
            prop_assert_eq!(side(&together).allows(), isolating.is_empty() || isolating.iter().any(Side::allows));
        }
    }

    #[test]
    fn a_pods_address_gets_the_pods_answer(policies in any_policies(), from in any_end(), server in 0..4_usize) {
        let ((namespace, name, ip), cluster) = (PODS[server], cluster(&policies));
        let [by_name, by_address] = [&format!("{namespace}/{name}"), ip].map(|to| json!(ask(&cluster, from, to, 80)));
        prop_assert_eq!(by_name, by_address);
    }

    #[test]
    fn the_admitting_rule_admits_the_request_and_no_other_port(
        mut policies in any_policies(), from in any_end(), to in any_end(), port in 80..83_u16
    ) {
        let (before, other_port) = (ask(&cluster(&policies), from, to, port), ask(&cluster(&policies), from, to, 99));
        for (side, end, key, kind) in [(&before.egress, from, "egress", "Egress"), (&before.ingress, to, "ingress", "Ingress")] {
            prop_assert_eq!(side.admitting_rule.is_some(), !side.allows());
            if let (Some(rule), Some((namespace, app))) = (&side.admitting_rule, end.split_once('/')) {
                prop_assert!(!rule.contains("pod-template-hash"));
                let rule: Value = serde_json::from_str(rule).unwrap();
                let spec = json!({ "podSelector": { "matchLabels": { "app": app } }, "policyTypes": [kind], key: [rule] });
                policies.push((namespace, spec));
            }
        }
        prop_assert!(ask(&cluster(&policies), from, to, port).allows());
        prop_assert_eq!(ask(&cluster(&policies), from, to, 99).allows(), other_port.allows());
    }
}
