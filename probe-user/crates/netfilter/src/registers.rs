//! The registers of one nftables rule, of which any byte may be unknown.

use std::{
    cmp::Ordering,
    net::{IpAddr, SocketAddr},
};

use crate::{mark::Mark, rule::Comparison};

const REGISTER_BYTES: usize = 80;

pub struct Registers {
    bytes: [Option<u8>; REGISTER_BYTES],
    /// The register that holds the mark, whose known bits need not fill a byte.
    pub mark: Option<(usize, Mark)>,
}

impl Default for Registers {
    fn default() -> Self {
        Self { bytes: [None; REGISTER_BYTES], mark: None }
    }
}

impl Registers {
    pub fn mark_in(&self, register: usize) -> Option<Mark> {
        self.mark.filter(|(holder, _)| *holder == register).map(|(_, mark)| mark)
    }

    pub fn from(&self, register: usize) -> &[Option<u8>] {
        self.bytes.get(register..).unwrap_or_default()
    }

    /// As in the kernel, a value is padded with zeros to a multiple of four bytes.
    pub fn store(&mut self, register: usize, mut bytes: Vec<Option<u8>>) {
        bytes.resize(bytes.len().next_multiple_of(4), Some(0));
        self.mark.take_if(|(holder, _)| *holder == register);
        self.bytes.iter_mut().skip(register).zip(bytes).for_each(|(slot, byte)| *slot = byte);
    }

    pub fn known<const N: usize>(&self, register: usize) -> Option<[u8; N]> {
        self.from(register).get(..N)?.iter().copied().collect::<Option<Vec<u8>>>()?.try_into().ok()
    }

    pub fn compare(&self, register: usize, comparison: Comparison, value: &[u8]) -> Option<bool> {
        let mut orders =
            self.from(register).iter().zip(value).map(|(byte, wanted)| byte.map(|byte| byte.cmp(wanted)));
        let differs = orders.clone().flatten().any(Ordering::is_ne);
        let order = orders.find(|order| *order != Some(Ordering::Equal)).unwrap_or(Some(Ordering::Equal));
        Some(match comparison {
            Comparison::Equal => !differs && order?.is_eq(),
            Comparison::NotEqual => differs || order?.is_ne(),
            Comparison::Less => order?.is_lt(),
            Comparison::AtMost => order?.is_le(),
            Comparison::Greater => order?.is_gt(),
            Comparison::AtLeast => order?.is_ge(),
        })
    }

    /// Port 0 stands for "unchanged".
    pub fn destination(&self, address: Option<usize>, port: Option<usize>, ipv6: bool) -> Option<SocketAddr> {
        let ip = if ipv6 {
            IpAddr::from(self.known::<16>(address?)?)
        } else {
            IpAddr::from(self.known::<4>(address?)?)
        };
        Some(SocketAddr::new(ip, port.map_or(Some(0), |port| self.known(port).map(u16::from_be_bytes))?))
    }
}
