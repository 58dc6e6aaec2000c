//! A device's queueing disciplines, filters and programs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Into or out of a device or a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub fn id(self) -> &'static str {
        if self == Self::Ingress { "ingress" } else { "egress" }
    }
}

/// A filter, or a tcx or netkit program, on a device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct TcFilter {
    pub direction: Direction,
    /// `pref N KIND [NAME] [action ...]` or `tcx NAME`, or `netkit NAME`.
    pub description: String,
    /// The EtherType that it is for, if not all.
    pub protocol: Option<u16>,
    /// It has an action that sends what it matches to another device.
    pub redirects: bool,
}

impl TcFilter {
    pub fn is_program(&self) -> bool {
        self.description.split(' ').any(|word| matches!(word, "tcx" | "netkit" | "bpf"))
    }

    /// `tc filter show` lists neither tcx nor netkit programs.
    pub fn is_classic(&self) -> bool {
        self.description.starts_with("pref")
    }

    pub fn program_name(&self) -> Option<&str> {
        self.description.split(' ').skip_while(|word| !matches!(*word, "tcx" | "netkit" | "bpf")).nth(1)
    }
}

impl fmt::Display for TcFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.direction.id(), self.description)
    }
}

impl From<String> for TcFilter {
    fn from(text: String) -> Self {
        let (word, description) = text.split_once(' ').unwrap_or_default();
        let direction = if word == Direction::Egress.id() { Direction::Egress } else { Direction::Ingress };
        Self { direction, description: description.to_owned(), protocol: None, redirects: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Qdisc {
    pub kind: String,
    /// In packets or in bytes, by its kind.
    pub limit: Option<u32>,
    pub drops: u32,
    /// The packets that wait in it now.
    pub backlog: u32,
}

impl From<String> for Qdisc {
    fn from(kind: String) -> Self {
        Self { kind, ..Self::default() }
    }
}

/// Recordings before format 4 hold each of these as one string.
macro_rules! whole_or_text {
    ($($name:ident $path:literal),*) => {$(
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                Self::serialize(self, output)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                #[derive(Deserialize)]
                #[serde(untagged)]
                enum Either {
                    Text(String),
                    Whole(#[serde(with = $path)] $name),
                }
                Ok(match Either::deserialize(input)? {
                    Either::Text(text) => text.into(),
                    Either::Whole(whole) => whole,
                })
            }
        }
    )*};
}

whole_or_text!(TcFilter "TcFilter", Qdisc "Qdisc");
