//! The walk, on rules held in memory. The lab's `oracle` compares it with the kernel.

use proptest::prelude::*;

use crate::{
    chains::{Action, Interface, Subject, Walk},
    edits::{Edit, Fate, Holder, Item, decisive},
    fixed::{Fixed, syn},
    kube_proxy::{Service, services},
    packet::Tuple,
    rule::{Rule, Step, Test, Verdict},
    walk::walk_hook,
};

const ACCEPT: Verdict = Verdict::End(Action::Accept);
const REJECT: Verdict = Verdict::End(Action::Reject);

fn request() -> Subject {
    syn(Tuple { source: ([198, 51, 100, 7], 40000).into(), destination: ([203, 0, 113, 1], 443).into() })
}

fn when(test: Test) -> Step {
    Step::Test { test, inverted: false }
}

fn port(port: u16) -> Step {
    when(Test::Ports { source: false, destination: true, ranges: vec![(port, port)] })
}

fn by_chance() -> Step {
    Step::Undecidable("limit".to_owned())
}

fn rule(steps: impl IntoIterator<Item = Step>, verdict: Verdict) -> Rule {
    Rule { steps: steps.into_iter().chain([Step::Verdict(verdict)]).collect(), ..Rule::default() }
}

fn walk(chains: &[(&str, &[Rule])], subject: &Subject) -> Walk {
    let chains = chains.iter().map(|(name, rules)| ((*name).to_owned(), (*rules).into())).collect();
    walk_hook(&mut Fixed { chains, ..Fixed::forwarding("filter") }, subject).remove(0)
}

/// Each as `CHAIN:POSITION`, or `policy`.
fn endings(walk: &Walk) -> Vec<String> {
    let places = walk.endings.iter().map(|ending| ending.rule.as_ref());
    places
        .map(|rule| rule.map_or("policy".to_owned(), |rule| format!("{}:{}", rule.chain, rule.position)))
        .collect()
}

#[test]
fn the_edit_that_counts_is_the_one_whose_undoing_spares_the_packet() {
    let chains = [("FORWARD".to_owned(), [rule([port(22)], ACCEPT)].into())].into();
    let mut today = Fixed { chains, ..Fixed::forwarding("filter") };
    let holder = Holder::of(&today.bases[0], "FORWARD");
    let edit = |item, is_addition| Edit { holder: holder.clone(), item, is_addition };
    let accept = |number| Item::Rule(rule([port(number)], ACCEPT));
    let edits =
        [edit(accept(22), true), edit(accept(80), false), edit(accept(443), false), edit(Item::Policy, true)];
    let fate = Fate::Meets { table: "filter".into(), chain: "FORWARD".into(), rule: None };
    for (among, found) in
        [(vec![0, 1, 2, 3], Some(2)), (vec![0, 1, 3], Some(2)), (vec![3, 2], Some(0)), (vec![0, 1], None)]
    {
        let edits: Vec<&Edit> = among.iter().map(|index| &edits[*index]).collect();
        assert_eq!(decisive(&mut today, &edits, &request(), &fate), Ok(found), "{among:?}");
    }
}

#[test]
fn the_first_rule_that_fits_decides() {
    let rules = [rule([port(80)], REJECT), rule([port(443)], ACCEPT), rule([], REJECT)];
    assert_eq!(endings(&walk(&[("FORWARD", &rules)], &request())), ["FORWARD:2"]);
}

#[test]
fn an_unknown_test_is_followed_both_ways_unless_another_fails() {
    let rules = [rule([by_chance(), port(80)], REJECT), rule([by_chance()], ACCEPT)];
    assert_eq!(endings(&walk(&[("FORWARD", &rules)], &request())), ["FORWARD:2", "policy"]);
}

#[test]
fn a_jump_comes_back_and_a_goto_does_not() {
    for (enter, ending) in [(Verdict::Jump as fn(_) -> _, "FORWARD:2"), (Verdict::Goto, "policy")] {
        let (outer, inner) =
            ([rule([], enter("inner".into())), rule([], ACCEPT)], [rule([], Verdict::Return)]);
        assert_eq!(endings(&walk(&[("FORWARD", &outer), ("inner", &inner)], &request())), [ending]);
    }
}

#[test]
fn a_rule_stands_in_for_the_policy_only_if_nothing_on_its_way_tests_anything() {
    for (tests, is_default) in [(vec![], true), (vec![port(443)], false)] {
        let (outer, inner) = ([rule(tests, Verdict::Jump("inner".into()))], [rule([], REJECT)]);
        let walked = walk(&[("FORWARD", &outer), ("inner", &inner)], &request());
        assert_eq!(walked.endings[0].is_default(), is_default);
    }
}

#[test]
fn a_mark_that_may_be_set_leaves_its_other_bits_known() {
    let marked = |bit| when(Test::Mark { value: bit, mask: bit });
    let rules = [
        rule([by_chance(), Step::SetMark(1, 1)], Verdict::Continue),
        rule([marked(2)], REJECT),
        rule([marked(1)], ACCEPT),
    ];
    assert_eq!(endings(&walk(&[("FORWARD", &rules)], &request())), ["FORWARD:3", "policy"]);
}

#[test]
fn a_loop_or_an_unread_chain_makes_the_walk_incomplete() {
    for next in ["FORWARD", "unread"] {
        assert!(
            !walk(&[("FORWARD", &[rule([], Verdict::Jump(next.into()))])], &request()).complete,
            "{next}"
        );
    }
}

#[test]
fn a_service_is_found_by_its_whole_name() {
    let served = |last: u8, comment: &str| {
        let address =
            when(Test::Address { source: false, address: vec![203, 0, 113, last], mask: vec![255; 4] });
        Rule { comment: Some(comment.to_owned()), ..rule([address, port(80)], ACCEPT) }
    };
    let rules = [
        served(1, "workshop/cart cluster IP"),
        served(2, "shop/cart:http cluster IP"),
        served(3, "shop/carts"),
    ];
    let mut table =
        Fixed { chains: [("KUBE-SERVICES".to_owned(), rules.into())].into(), ..Fixed::forwarding("nat") };
    assert_eq!(services(&mut table, &Service::new("shop", "cart")), [([203, 0, 113, 2], 80).into()]);
}

fn any_rule(next: &'static str) -> impl Strategy<Value = Rule> {
    let test = prop_oneof![
        (0..4_u32, 0..4_u32).prop_map(|(value, mask)| Test::Mark { value: value & mask, mask }),
        (50..70_u16).prop_map(|most| Test::Length(0, most)),
        prop::sample::select(&["eni", "ens"][..])
            .prop_map(|name| Test::Interface { output: false, prefix: name.into() }),
    ];
    let step = prop_oneof![
        3 => (test, any::<bool>()).prop_map(|(test, inverted)| Step::Test { test, inverted }),
        1 => (0..4_u32, 0..4_u32).prop_map(|(value, mask)| Step::SetMark(value, mask)),
    ];
    let verdicts = vec![
        ACCEPT,
        REJECT,
        Verdict::Continue,
        Verdict::Return,
        Verdict::Jump(next.into()),
        Verdict::Goto(next.into()),
    ];
    (prop::collection::vec(step, 1..4), prop::sample::select(verdicts))
        .prop_map(|(steps, verdict)| rule(steps, verdict))
}

proptest! {
    #[test]
    fn knowing_less_never_loses_the_real_ending(
        outer in prop::collection::vec(any_rule("inner"), 0..8),
        inner in prop::collection::vec(any_rule("empty"), 0..8),
        mark in 0..4_u32,
        [knows_mark, knows_length, knows_input] in any::<[bool; 3]>(),
    ) {
        let chains = [("FORWARD", &outer[..]), ("inner", &inner), ("empty", &[])];
        let all = Subject { mark: Some(mark), input: Some(Interface { index: 3, name: "eni1".into() }), ..request() };
        let less = Subject {
            mark: all.mark.filter(|_| knows_mark),
            length: all.length.filter(|_| knows_length),
            input: all.input.clone().filter(|_| knows_input),
            ..request()
        };
        let real = endings(&walk(&chains, &all));
        prop_assert_eq!(real.len(), 1);
        prop_assert!(endings(&walk(&chains, &less)).contains(&real[0]));
    }
}
