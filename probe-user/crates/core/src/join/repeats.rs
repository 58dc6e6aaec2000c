//! Tells which recordings are of one node, and which of their failures are the same.

use std::{collections::HashMap, time::Duration};

use super::side::Side;

/// Two probes note one request at slightly different times.
const SAME_MOMENT: Duration = Duration::from_millis(500);

/// A failure: the index of its side, and its index there.
pub type Index = (usize, usize);

/// For each side, the index of the first that is of its node.
pub fn nodes(sides: &[Side]) -> Vec<usize> {
    let mut by_name: HashMap<Option<&str>, Vec<usize>> = HashMap::new();
    let first_of = |(index, side): (usize, &'_ Side)| {
        let firsts = by_name.entry(sides[index].own_name()).or_default();
        let known = firsts.iter().copied().find(|first| sides[*first].is_of_the_node_of(side));
        known.unwrap_or_else(|| *firsts.push_mut(index))
    };
    sides.iter().enumerate().map(first_of).collect()
}

/// For each failure that another recording of its node has too: the one that stands for it.
pub fn originals(sides: &[Side], nodes: &[usize]) -> HashMap<Index, Index> {
    let mut all: Vec<Index> = sides
        .iter()
        .enumerate()
        .flat_map(|(side, own)| (0..own.failures.len()).map(move |index| (side, index)))
        .collect();
    // A recording that was cut off beside a failure may not explain it.
    all.sort_by_key(|(side, index)| sides[*side].failures[*index].finding.is_none());
    let (mut seen, mut originals) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
    for (side, index) in all {
        let connection = &sides[side].failures[index].connection;
        let Some(passage) = &connection.passage else { continue };
        let request = passage.id.ok_or(passage.started.0 / 1_000_000);
        let alike = seen.entry((
            nodes[side],
            &sides[side].clock.boot_id,
            connection.client.ip,
            connection.address,
            request,
        ));
        let alike = alike.or_default();
        let is_it = |((other, _), started): &&(Index, probe_model::time::Time)| {
            *other != side
                && started.since(passage.started).max(passage.started.since(*started)) < SAME_MOMENT
        };
        match alike.iter().find(is_it) {
            Some((original, _)) => _ = originals.insert((side, index), *original),
            None => alike.push(((side, index), passage.started)),
        }
    }
    originals
}
