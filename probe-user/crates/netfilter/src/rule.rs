//! The one form that the rules of both backends are read into.

use std::rc::Rc;

use crate::{
    chains::{Act, Action, BaseChain},
    packet::{Protocol, Tuple},
};

/// Fetches chains and sets as the walk comes to them: a large cluster has tens of thousands.
pub trait RuleSource {
    fn base_chains(&mut self) -> Rc<[BaseChain]>;
    /// The chain `name` in the table of `base`.
    fn chain(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Rule]>>;
    fn set(&mut self, base: &BaseChain, name: &str) -> Option<Rc<[Element]>>;
    /// Whether the ipset holds this packet. `sides` says for each of its dimensions whether it is the source.
    fn ipset_holds(&mut self, name: &str, sides: &[bool], protocol: Protocol, tuple: Tuple) -> Option<bool>;
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub steps: Vec<Step>,
    pub handle: Option<u64>,
    /// All of them, joined.
    pub comment: Option<String>,
    pub packets: Option<u64>,
}

impl Rule {
    /// The chains that it jumps or goes to by name.
    pub fn jumps(&self) -> impl Iterator<Item = &String> {
        self.steps.iter().filter_map(|step| match step {
            Step::Verdict(Verdict::Jump(chain) | Verdict::Goto(chain)) => Some(chain),
            _ => None,
        })
    }
}

/// An nftables expression or an iptables match. Registers are given as byte offsets.
#[derive(Clone, Debug)]
pub enum Step {
    Load {
        field: Field,
        register: usize,
    },
    Mask {
        from: usize,
        to: usize,
        mask: Vec<u8>,
        xor: Vec<u8>,
    },
    /// Between the machine's byte order and the network's, in numbers of `width` bytes.
    Swap {
        from: usize,
        to: usize,
        length: usize,
        width: usize,
    },
    Compare {
        register: usize,
        comparison: Comparison,
        value: Vec<u8>,
    },
    Range {
        register: usize,
        low: Vec<u8>,
        high: Vec<u8>,
        inverted: bool,
    },
    /// `into` is set for a map: 0 for a map of verdicts.
    Lookup {
        set: String,
        register: usize,
        into: Option<usize>,
        inverted: bool,
    },
    Test {
        test: Test,
        inverted: bool,
    },
    /// A rule knows its ipset by number. Whoever reads the rule adds the name.
    Ipset {
        index: u16,
        name: Option<String>,
        sides: Vec<bool>,
        inverted: bool,
    },
    /// A match that the packet alone does not decide, such as a rate limit.
    Undecidable(String),
    SetMarkFrom(usize),
    /// The value and the mask of iptables' MARK.
    SetMark(u32, u32),
    /// These bits of the mark get values that are not known.
    ForgetMark(u32),
    Dnat {
        address: Option<usize>,
        port: Option<usize>,
        ipv6: bool,
    },
    /// Without an address it is a masquerade.
    Snat {
        address: Option<usize>,
        ipv6: bool,
    },
    /// A translation into a range, of which the kernel picks. The hook says which end it is of.
    NatToRange(String),
    /// Writes a register into a header, or into the conntrack zone.
    Store {
        field: Field,
        register: usize,
    },
    /// With the words that describe it.
    Act(Act, String),
    Verdict(Verdict),
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Field {
    Network {
        offset: usize,
        length: usize,
    },
    Transport {
        offset: usize,
        length: usize,
    },
    Length,
    EtherType,
    /// The `ARPHRD_` type of the device that it came in by.
    InputType,
    Family,
    Protocol,
    Mark,
    InterfaceIndex {
        output: bool,
    },
    InterfaceName {
        output: bool,
    },
    AddressType {
        source: bool,
    },
    State,
    Status,
    Direction,
    EntryAddress {
        reply: bool,
        source: bool,
    },
    EntryPort {
        reply: bool,
        source: bool,
    },
    Zone,
    Constant(Vec<u8>),
    Opaque(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
}

#[derive(Clone, Debug)]
pub enum Test {
    Address {
        source: bool,
        address: Vec<u8>,
        mask: Vec<u8>,
    },
    /// The prefix ends with a NUL unless the name ends with `+`.
    Interface {
        output: bool,
        prefix: Vec<u8>,
    },
    Protocol(u8),
    Fragment,
    Ports {
        source: bool,
        destination: bool,
        ranges: Vec<(u16, u16)>,
    },
    TcpFlags {
        mask: u8,
        value: u8,
    },
    Mark {
        value: u32,
        mask: u32,
    },
    /// The bits of `--ctstate`.
    State(u16),
    AddressType {
        source: bool,
        mask: u16,
    },
    Length(u16, u16),
    Ttl(u8, u8),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    End(Action),

    Continue,
    Return,
    Jump(String),
    Goto(String),
}

#[derive(Clone, Debug, Default)]
pub struct Element {
    /// `None` for the catch-all element.
    pub key: Option<Vec<u8>>,
    /// The upper end of a range of concatenated keys.
    pub last_key: Option<Vec<u8>>,
    pub ends_interval: bool,
    pub value: Option<Vec<u8>>,
    pub verdict: Option<Verdict>,
    pub comment: Option<String>,
}
