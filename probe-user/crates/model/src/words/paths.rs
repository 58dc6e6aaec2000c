//! Places and hops.

use std::fmt;

use crate::path::{End, Hop, Zone};

impl Zone {
    pub fn noun(self) -> &'static str {
        ["node", "pod", "container", "other pod", "server's pod"][self as usize]
    }

    /// `zone` in JSON.
    pub fn id(self) -> &'static str {
        ["node", "pod", "container", "other-pod", "server"][self as usize]
    }
}

/// "on the node" or "in the pod".
impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} the {}", if *self == Self::Node { "on" } else { "in" }, self.noun())
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = |undone: &bool| if *undone { "un-" } else { "" };
        match self {
            Self::Device { zone, pod, name, ttl } => {
                let ttl = ttl.map(|ttl| format!("(ttl {ttl})")).unwrap_or_default();
                let words = [pod.as_deref().unwrap_or(zone.map_or("", Zone::noun)), name, &ttl];
                f.write_str(&words.into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "))
            }
            Self::Dnat { to, undone } => write!(f, "{}DNAT {to}", prefix(undone)),
            Self::Snat { to, undone } => write!(f, "{}SNAT {to}", prefix(undone)),
            Self::End(End::Dropped(site)) => write!(f, "X {site}"),
            Self::End(End::LeftTheNode) => f.write_str("X leaves the node"),
            Self::End(End::StillFrom(source)) => write!(f, "X still from {source}"),
            Self::Node(name) => write!(f, "[{name}]"),
            Self::End(End::NeverReached(node)) => write!(f, "X never reaches {node}"),
            Self::End(End::Unanswered) => f.write_str("X no answer"),
        }
    }
}

impl serde::Serialize for Hop {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}
