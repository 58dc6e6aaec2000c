//! What waits for packets in the namespace that this thread is in: servers, and netfilter queues.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::SocketAddr,
};

use probe_model::event::Protocol;
use probe_netfilter::packet::ip_from;

const MAX_LISTENERS: usize = 256;

pub fn sockets(protocol: Protocol) -> io::Result<Vec<SocketAddr>> {
    let waiting = if protocol == Protocol::Tcp { "0A" } else { "07" };
    let mut found = Vec::new();
    for suffix in ["", "6"] {
        let file = match File::open(format!("/proc/thread-self/net/{}{suffix}", protocol.name())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            let line = line?;
            match line.split_whitespace().take(4).collect::<Vec<_>>()[..] {
                [_, local, _, state] if state == waiting => found.extend(address(local)),
                // TCP's listeners come first, and the rest may be very many.
                _ if protocol == Protocol::Tcp => break,
                _ => {}
            }
        }
    }
    found.sort_unstable();
    found.dedup();
    if found.len() > MAX_LISTENERS { Err(io::Error::other("there are too many")) } else { Ok(found) }
}

/// The address is printed as words in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |start| Some(u32::from_str_radix(host.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..host.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    Some(SocketAddr::new(ip_from(&bytes)?.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// Each queue's number, and how many packets wait in it.
pub fn queues() -> io::Result<Vec<(u16, u32)>> {
    let row = |line: &str| {
        let mut columns = line.split_whitespace();
        Some((columns.next()?.parse().ok()?, columns.nth(1)?.parse().ok()?))
    };
    Ok(fs::read_to_string("/proc/thread-self/net/netfilter/nfnetlink_queue")?
        .lines()
        .filter_map(row)
        .collect())
}
