//! From the bytes that the kernel gives to rules.

pub mod bytes;
pub mod legacy;
mod nf_tables;
pub mod nftables;
mod xtables;
