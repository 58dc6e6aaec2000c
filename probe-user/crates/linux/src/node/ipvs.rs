//! IPVS services, in the namespace that this thread is in.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use probe_model::event::Protocol;

pub fn table() -> io::Result<String> {
    fs::read_to_string("/proc/thread-self/net/ip_vs")
}

/// The destinations that take new connections; `None` if there is no such service.
pub fn destinations(table: &str, protocol: Protocol, service: SocketAddr) -> Option<Vec<SocketAddr>> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| matches!(row[..], [kind, own, ..] if kind.eq_ignore_ascii_case(protocol.name()) && address(own) == Some(service)))?;
    let destinations = rows.take_while(|row| row.first() == Some(&"->"));
    Some(destinations.filter(|row| row.get(3) != Some(&"0")).filter_map(|row| address(row.get(1)?)).collect())
}

pub fn tcp_ports(table: &str) -> Vec<u16> {
    let services =
        table.lines().filter_map(|line| address(line.strip_prefix("TCP")?.split_whitespace().next()?));
    services.map(|service| service.port()).collect()
}

fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.rsplit_once(':')?;
    let ip: IpAddr = match host.strip_prefix('[') {
        Some(ipv6) => ipv6.strip_suffix(']')?.parse().ok()?,
        None => Ipv4Addr::from(u32::from_str_radix(host, 16).ok()?).into(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_service_differs_from_none() {
        let table = "TCP  CB007101:01BB rr\n  -> C0000214:192B Masq 1 0 0\n  -> C0000215:192B Masq 0 1 0\n\
                     UDP  [2001:0db8:0000:0000:0000:0000:0000:000a]:0035 rr\n";
        let find = |protocol, service: &str| destinations(table, protocol, service.parse().unwrap());
        assert_eq!(find(Protocol::Tcp, "203.0.113.1:443"), Some(vec!["192.0.2.20:6443".parse().unwrap()]));
        assert_eq!(find(Protocol::Udp, "[2001:db8::a]:53"), Some(vec![]));
        assert_eq!(find(Protocol::Udp, "203.0.113.1:443"), None);
    }
}
