//! A driver's own statistics, as `ethtool -S` shows them.

use std::{io, os::fd::AsRawFd};

use nix::{
    errno::Errno,
    libc,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};
use probe_netfilter::decode::bytes::from_c;

const GET_TX_CHECKSUM: u32 = 0x16;
const GET_STRINGS: u32 = 0x1b;
const GET_STATS: u32 = 0x1d;
const GET_SET_INFO: u32 = 0x37;
const STATS_SET: u32 = 1;
const NAME_BYTES: usize = 32;
const MAX_STATISTICS: usize = 16_384;

pub fn statistics(device: &str) -> io::Result<Vec<(String, u64)>> {
    let mut info = [GET_SET_INFO, 0, 1 << STATS_SET, 0, 0];
    ask(device, &mut info)?;
    let count = info[4] as usize;
    if count > MAX_STATISTICS / 2 {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    // Older kernels ignore the length that we give, and the count grows when queues are added.
    let mut names = vec![0; 3 + MAX_STATISTICS * NAME_BYTES / 4];
    names[..3].copy_from_slice(&[GET_STRINGS, STATS_SET, count as u32]);
    ask(device, &mut names)?;
    let mut values = vec![0; 2 + MAX_STATISTICS * 2];
    values[..2].copy_from_slice(&[GET_STATS, count as u32]);
    ask(device, &mut values)?;
    let names = bytemuck::cast_slice::<_, u8>(&names[3..]).chunks_exact(NAME_BYTES).map(from_c);
    let numbers =
        bytemuck::cast_slice::<_, u8>(&values[2..]).chunks_exact(8).map(bytemuck::pod_read_unaligned);
    Ok(names.zip(numbers).take(count.min(values[1] as usize)).collect())
}

pub fn offloads_checksums(device: &str) -> io::Result<bool> {
    let mut value = [GET_TX_CHECKSUM, 0];
    ask(device, &mut value)?;
    Ok(value[1] != 0)
}

fn ask(device: &str, command: &mut [u32]) -> io::Result<()> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut name = [0; libc::IFNAMSIZ];
    for (slot, byte) in name.iter_mut().zip(device.bytes().take(libc::IFNAMSIZ - 1)) {
        *slot = byte as libc::c_char;
    }
    let mut request = libc::ifreq {
        ifr_name: name,
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: command.as_mut_ptr().cast() },
    };
    // SAFETY: `request` and `command` outlive the call, and each caller's buffer has room for the
    // answer: for a list, twice what the kernel has just said that it would write.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })?;
    Ok(())
}
