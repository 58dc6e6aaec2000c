//! Label selectors.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;

use crate::objects::or_default;

pub type Labels = BTreeMap<String, String>;

/// It selects what meets all of its terms, so an empty one selects everything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "RawSelector")]
pub struct Selector(Vec<Term>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RawSelector {
    #[serde(default, deserialize_with = "crate::objects::labels")]
    match_labels: Labels,
    #[serde(default, deserialize_with = "or_default")]
    match_expressions: Vec<Term>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Term {
    pub key: String,
    operator: Operator,
    #[serde(default, deserialize_with = "or_default")]
    values: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl TryFrom<RawSelector> for Selector {
    type Error = String;

    fn try_from(raw: RawSelector) -> Result<Self, String> {
        for Term { key, operator, values } in &raw.match_expressions {
            let takes_values = matches!(operator, Operator::In | Operator::NotIn);
            if takes_values == values.is_empty() {
                let rule = if takes_values { "needs" } else { "may not have" };
                return Err(format!("the operator {operator:?} on `{key}` {rule} values"));
            }
        }
        let equal = |(key, value)| Term { key, operator: Operator::In, values: vec![value] };
        Ok(Self(raw.match_labels.into_iter().map(equal).chain(raw.match_expressions).collect()))
    }
}

impl Selector {
    /// The terms that `labels` do not meet.
    pub fn unmet<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a Term> {
        self.0.iter().filter(|term| {
            let value = labels.get(&term.key);
            let is_listed = value.is_some_and(|value| term.values.contains(value));
            match term.operator {
                Operator::In => !is_listed,
                Operator::NotIn => is_listed,
                Operator::Exists => value.is_none(),
                Operator::DoesNotExist => value.is_some(),
            }
        })
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.unmet(labels).next().is_none()
    }
}

/// As `kubectl --selector` takes it.
impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, operator, values } = self;
        match (operator, &values[..]) {
            (Operator::In, [only]) => write!(f, "{key}={only}"),
            (Operator::In, _) => write!(f, "{key} in ({})", values.join(",")),
            (Operator::NotIn, _) => write!(f, "{key} notin ({})", values.join(",")),
            (Operator::Exists, _) => write!(f, "{key}"),
            (Operator::DoesNotExist, _) => write!(f, "!{key}"),
        }
    }
}
