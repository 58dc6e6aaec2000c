//! DNS queries, and the look-up of a host name as a client's C library does it.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    os::unix::fs::MetadataExt,
    sync::LazyLock,
    time::Duration,
};

use probe_model::host::Reply;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE, rdata::RData};

use super::{GRACE, ended};
use crate::node::resolv_conf::ResolvConf;

/// The id of the query that `check` sends from `port`. It marks the query where no hook names its sender. The key is
/// made of this program's own inode, so a daemon that runs the same file knows it, and a pod does not.
pub fn check_query_id(port: u16) -> u16 {
    static KEY: LazyLock<Option<(u64, u64, i64, i64)>> = LazyLock::new(|| {
        let file = std::fs::metadata("/proc/self/exe").ok()?;
        Some((file.dev(), file.ino(), file.ctime(), file.ctime_nsec()))
    });
    BuildHasherDefault::<DefaultHasher>::new().hash_one((*KEY, port)) as u16
}

/// Gives the addresses in the answer. There are none for a name that does not exist.
fn query(
    resolver: SocketAddr,
    name: &str,
    kind: TYPE,
    patience: Duration,
    reply: &mut Reply,
) -> io::Result<Vec<IpAddr>> {
    let any: IpAddr =
        if resolver.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.set_read_timeout(Some(patience))?;
    socket.connect(resolver)?;
    let mut packet = Packet::new_query(check_query_id(socket.local_addr()?.port()));
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    packet.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
    socket.send(&packet.build_bytes_vec().map_err(io::Error::other)?)?;
    let mut message = [0; 1500];
    let length = socket.recv(&mut message)?;
    reply.connected = true;
    reply.refusal = Some(u16::from(message[3] & 0xf)).filter(|rcode| matches!(rcode, 2 | 5));
    if let Some(rcode) = reply.refusal {
        return Err(io::Error::other(if rcode == 2 { "answered SERVFAIL" } else { "answered REFUSED" }));
    }
    let answers = Packet::parse(&message[..length]).map(|packet| packet.answers).unwrap_or_default();
    let address = |data: &RData| match data {
        RData::A(record) => Some(Ipv4Addr::from(record.address).into()),
        RData::AAAA(record) => Some(Ipv6Addr::from(record.address).into()),
        _ => None,
    };
    Ok(answers.iter().filter_map(|answer| address(&answer.rdata)).collect())
}

/// For a name its address, and for the root its name servers.
pub(super) fn ask(resolver: SocketAddr, name: &str, patience: Duration, reply: &mut Reply) -> io::Result<()> {
    query(resolver, name, if name.is_empty() { TYPE::NS } else { TYPE::A }, patience, reply).map(drop)
}

/// What a client has to look names up with.
#[derive(Clone, Default)]
pub struct Setup {
    pub resolv_conf: ResolvConf,
    pub hosts: String,
    /// Whether it has IPv4, and whether IPv6.
    pub families: [bool; 2],
}

impl Setup {
    pub fn in_hosts(&self, name: &str) -> Vec<IpAddr> {
        let entry = |line: &str| {
            let mut words = line.split('#').next()?.split_whitespace();
            let address: IpAddr = words.next()?.parse().ok()?;
            let is_named = words.any(|word| word.eq_ignore_ascii_case(name.trim_end_matches('.')));
            (is_named && self.families[usize::from(address.is_ipv6())]).then_some(address)
        };
        self.hosts.lines().filter_map(entry).collect()
    }

    /// No address and no error mean that the name is unknown.
    pub fn resolve(&self, resolver: SocketAddr, name: &str, timeout: Duration) -> (Reply, Vec<IpAddr>) {
        let (mut reply, mut found) = (Reply::default(), Vec::new());
        let mut search = || {
            for candidate in self.resolv_conf.candidates(name) {
                for (kind, _) in [TYPE::A, TYPE::AAAA].into_iter().zip(self.families).filter(|(_, has)| *has)
                {
                    found.extend(query(resolver, &candidate, kind, timeout + GRACE, &mut reply)?);
                }
                if !found.is_empty() {
                    break;
                }
            }
            Ok(())
        };
        (ended(search(), reply), found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_gives_only_addresses_that_the_client_can_use() {
        let hosts = "192.0.2.30 other DB # x\n2001:db8::30 db\n#192.0.2.31 db".to_owned();
        let setup = Setup { hosts, families: [true, false], ..Setup::default() };
        assert_eq!(setup.in_hosts("db"), [IpAddr::from([192, 0, 2, 30])]);
    }
}
