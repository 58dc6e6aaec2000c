//! From the bytes that the kernel gives to rules.

pub mod bytes;
pub mod legacy;
pub mod nftables;
mod xtables;
