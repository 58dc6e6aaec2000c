//! The numbers of the kernel's `nf_tables.h`. Each module drops a prefix: `chain::NAME` is `NFTA_CHAIN_NAME`.

pub mod table {
    pub const NAME: u16 = 1;
    pub const FLAGS: u16 = 2;
    pub const F_DORMANT: u64 = 1;
}

pub mod chain {
    pub const TABLE: u16 = 1;
    pub const NAME: u16 = 3;
    pub const HOOK: u16 = 4;
    pub const POLICY: u16 = 5;
    pub const TYPE: u16 = 7;
}

pub mod hook {
    pub const HOOKNUM: u16 = 1;
    pub const PRIORITY: u16 = 2;
    pub const DEV: u16 = 3;
    pub const DEVS: u16 = 4;
}

pub mod rule {
    pub const TABLE: u16 = 1;
    pub const CHAIN: u16 = 2;
    pub const HANDLE: u16 = 3;
    pub const EXPRESSIONS: u16 = 4;
    pub const USERDATA: u16 = 7;
}

pub mod expr {
    pub const NAME: u16 = 1;
    pub const DATA: u16 = 2;
}

pub mod data {
    pub const VALUE: u16 = 1;
    pub const VERDICT: u16 = 2;
}

pub mod verdict {
    pub const CODE: u16 = 1;
    pub const CHAIN: u16 = 2;
}

pub mod set_elem_list {
    pub const ELEMENTS: u16 = 3;
}

pub mod set_elem {
    pub const KEY: u16 = 1;
    pub const DATA: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const USERDATA: u16 = 6;
    pub const KEY_END: u16 = 10;
}

/// `NFTA_MATCH_*` and `NFTA_TARGET_*`.
pub mod xt {
    pub const NAME: u16 = 1;
    pub const REV: u16 = 2;
    pub const INFO: u16 = 3;
}

pub mod counter {
    pub const PACKETS: u16 = 2;
}

pub mod payload {
    pub const DREG: u16 = 1;
    pub const BASE: u16 = 2;
    pub const OFFSET: u16 = 3;
    pub const LEN: u16 = 4;
    pub const SREG: u16 = 5;
}

pub mod meta {
    pub const DREG: u16 = 1;
    pub const KEY: u16 = 2;
    pub const SREG: u16 = 3;
}

pub mod ct {
    pub const DREG: u16 = 1;
    pub const KEY: u16 = 2;
    pub const DIRECTION: u16 = 3;
    pub const SREG: u16 = 4;
}

pub mod fib {
    pub const DREG: u16 = 1;
    pub const RESULT: u16 = 2;
    pub const FLAGS: u16 = 3;
}

pub mod cmp {
    pub const SREG: u16 = 1;
    pub const OP: u16 = 2;
    pub const DATA: u16 = 3;
}

pub mod range {
    pub const SREG: u16 = 1;
    pub const OP: u16 = 2;
    pub const FROM_DATA: u16 = 3;
    pub const TO_DATA: u16 = 4;
}

pub mod bitwise {
    pub const SREG: u16 = 1;
    pub const DREG: u16 = 2;
    pub const MASK: u16 = 4;
    pub const XOR: u16 = 5;
    pub const OP: u16 = 6;
}

pub mod byteorder {
    pub const SREG: u16 = 1;
    pub const DREG: u16 = 2;
    pub const LEN: u16 = 4;
    pub const SIZE: u16 = 5;
}

pub mod immediate {
    pub const DREG: u16 = 1;
    pub const DATA: u16 = 2;
}

pub mod lookup {
    pub const SET: u16 = 1;
    pub const SREG: u16 = 2;
    pub const DREG: u16 = 3;
    pub const FLAGS: u16 = 5;
}

pub mod nat {
    pub const TYPE: u16 = 1;
    pub const FAMILY: u16 = 2;
    pub const REG_ADDR_MIN: u16 = 3;
    pub const REG_ADDR_MAX: u16 = 4;
    pub const REG_PROTO_MIN: u16 = 5;
    pub const REG_PROTO_MAX: u16 = 6;
}

pub mod queue {
    pub const NUM: u16 = 1;
}

/// Where the expressions that are not evaluated have their destination register.
pub mod opaque {
    pub const DREG_FIRST: u16 = 1;
    pub const DREG_SECOND: u16 = 2;
}

/// `NFT_META_*`.
pub mod meta_key {
    pub const LEN: u64 = 0;
    pub const PROTOCOL: u64 = 1;
    pub const MARK: u64 = 3;
    pub const IIF: u64 = 4;
    pub const OIF: u64 = 5;
    pub const IIFNAME: u64 = 6;
    pub const OIFNAME: u64 = 7;
    pub const IIFTYPE: u64 = 8;
    pub const SKUID: u64 = 10;
    pub const SKGID: u64 = 11;
    pub const NFPROTO: u64 = 15;
    pub const L4PROTO: u64 = 16;
    pub const PKTTYPE: u64 = 19;
}

/// `NFT_CT_*`.
pub mod ct_key {
    pub const STATE: u64 = 0;
    pub const DIRECTION: u64 = 1;
    pub const STATUS: u64 = 2;
    pub const MARK: u64 = 3;
    pub const SRC: u64 = 8;
    pub const DST: u64 = 9;
    pub const PROTOCOL: u64 = 10;
    pub const PROTO_SRC: u64 = 11;
    pub const PROTO_DST: u64 = 12;
    pub const ZONE: u64 = 17;
    pub const SRC_IP: u64 = 19;
    pub const DST_IP: u64 = 20;
    pub const SRC_IP6: u64 = 21;
    pub const DST_IP6: u64 = 22;
}

/// Verdicts: `NF_*` and `NFT_*`.
pub mod code {
    pub const DROP: i32 = 0;
    pub const ACCEPT: i32 = 1;
    pub const CONTINUE: i32 = -1;
    pub const BREAK: i32 = -2;
    pub const JUMP: i32 = -3;
    pub const GOTO: i32 = -4;
    pub const RETURN: i32 = -5;
}

/// `NFPROTO_*`.
pub mod family {
    pub const INET: u8 = 1;
    pub const IPV4: u8 = 2;
    pub const ARP: u8 = 3;
    pub const NETDEV: u8 = 5;
    pub const BRIDGE: u8 = 7;
    pub const IPV6: u8 = 10;
}

/// The other values and flags.
pub mod nft {
    pub const PAYLOAD_NETWORK_HEADER: u64 = 1;
    pub const PAYLOAD_TRANSPORT_HEADER: u64 = 2;
    pub const FIB_RESULT_ADDRTYPE: u64 = 3;
    pub const FIB_F_SADDR: u64 = 1;
    pub const FIB_F_DADDR: u64 = 2;
    pub const RANGE_NEQ: u64 = 1;
    pub const BITWISE_MASK_XOR: u64 = 0;
    pub const LOOKUP_F_INV: u64 = 1;
    pub const NAT_DNAT: u64 = 1;
    pub const SET_ELEM_INTERVAL_END: u64 = 1;
    pub const CT_DIR_REPLY: u64 = 1;
    pub const NETDEV_INGRESS: u64 = 0;
    pub const ARP_IN: u64 = 0;
    pub const INET_INGRESS: u64 = 5;
}
