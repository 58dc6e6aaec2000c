//! Looks a key up in an nftables set or map.

use crate::rule::Element;

/// The elements that the key may select, and whether it may also select none.
pub fn select<'a>(elements: &'a [Element], register: &[Option<u8>]) -> (Vec<&'a Element>, bool) {
    let width = elements.iter().find_map(|element| element.key.as_ref()).map_or(0, Vec::len);
    let key: Option<Vec<u8>> = register.get(..width).and_then(|bytes| bytes.iter().copied().collect());
    let catch_all = elements.iter().find(|element| element.key.is_none());
    let Some(key) = key else {
        let possible = |element: &&Element| {
            let agrees = |element_key: &Vec<u8>| {
                element_key
                    .iter()
                    .zip(register)
                    .all(|(byte, wanted)| wanted.is_none_or(|wanted| wanted == *byte))
            };
            !element.ends_interval
                && (is_interval(elements, element) || element.key.as_ref().is_none_or(agrees))
        };
        return (elements.iter().filter(possible).collect(), catch_all.is_none());
    };
    let found = if elements.iter().any(|element| element.ends_interval) {
        // An interval is stored as its start and its end. Where two touch, the start wins.
        let below = elements.iter().filter(|element| element.key.as_ref().is_some_and(|start| *start <= key));
        below
            .max_by_key(|element| (&element.key, !element.ends_interval))
            .filter(|element| !element.ends_interval)
    } else {
        elements.iter().find(|element| match (&element.key, &element.last_key) {
            (Some(first), Some(last)) => within_each_field(&key, first, last),
            (own, _) => own.as_ref() == Some(&key),
        })
    };
    let found = found.or(catch_all);
    (found.into_iter().collect(), found.is_none())
}

fn is_interval(elements: &[Element], element: &Element) -> bool {
    element.last_key.is_some() || elements.iter().take(2).any(|element| element.ends_interval)
}

/// Concatenated fields are padded to four bytes, and a prefix of a wider one is a range in each four.
fn within_each_field(key: &[u8], first: &[u8], last: &[u8]) -> bool {
    key.chunks(4)
        .zip(first.chunks(4).zip(last.chunks(4)))
        .all(|(key, (first, last))| first <= key && key <= last)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn element(key: u8, ends_interval: bool) -> Element {
        Element { key: Some(vec![key]), ends_interval, ..Element::default() }
    }

    #[test]
    fn an_interval_holds_its_start_but_not_its_end() {
        let set =
            [element(30, true), element(20, false), element(20, true), element(10, false), element(0, true)];
        let held: Vec<u8> =
            [9, 10, 19, 20, 29, 30].into_iter().filter(|key| !select(&set, &[Some(*key)]).1).collect();
        assert_eq!(held, [10, 19, 20, 29]);
    }

    #[test]
    fn an_unknown_key_may_select_any_element_or_none() {
        let set = [element(0, false), element(1, false)];
        let (possible, may_miss) = select(&set, &[None]);
        assert_eq!((possible.len(), may_miss), (2, true));
    }
}
