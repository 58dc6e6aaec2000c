//! Reads an error message as a program logged it: which failure it is, and what the client was asking.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    text::shell_word,
    words::{KNOWN_ERRORS, KnownError},
};
use regex::Regex;

/// How programs write a destination, the surest first. `HOST` is a name or an address, and `IP` only the latter.
const DESTINATIONS: [&str; 11] = [
    r"->\s?(?<host>IP):(?<port>\d+)",
    r"(?:dial (?:tcp|udp)[46]?|connect E[A-Z]+|remote address:) (?<host>HOST):(?<port>\d+)",
    r"/(?<host>IP):(?<port>\d+)",
    r"host='(?<host>HOST)', port=(?<port>\d+)",
    r"\('(?<host>HOST)', (?<port>\d+)",
    r#"(?<host>HOST)["')]*,? \(?port (?<port>\d+)"#,
    r"(?<scheme>https?)://(?<host>HOST)(?::(?<port>\d+))?",
    r"DST=(?<host>IP) .*PROTO=TCP .*DPT=(?<port>\d+)",
    r"(?<host>IP):(?<port>\d+)",
    r"(?:to|host|reach|with|at) (?<host>HOST):(?<port>\d+)(?:[^\d:)]|: |$)",
    r"(?<host>[[:alpha:]][\w-]*(?:\.[\w-]+){2,}):(?<port>\d+)",
];
const NAMES: [&str; 2] = [
    r"(?:lookup|EAI_AGAIN|ENOTFOUND|UnknownHostException:|resolve host:?|Failed to resolve|bad address) '?(?<host>[[:alpha:]][\w.-]*)",
    r"host='(?<host>[[:alpha:]][\w.-]*)'.*\[Errno -[23]\]",
];

fn pattern(shape: &str) -> Option<Regex> {
    let ip = r"\d{1,3}(?:\.\d{1,3}){3}|\[[[:xdigit:]:.]+\]|[[:xdigit:]]*:[[:xdigit:]:]*:[[:xdigit:]]+";
    Regex::new(&shape.replace("HOST", r"IP|[[:alpha:]][\w.-]*").replace("IP", ip)).ok()
}

/// The failure, and the text by which it was recognised.
pub fn recognise(message: &str) -> Option<(&'static KnownError, &'static str)> {
    let message = message.to_lowercase();
    let fits = |text: &&str| {
        let text = text.to_lowercase();
        text.split("...")
            .try_fold(message.as_str(), |rest, part| Some(rest.split_once(part.trim())?.1))
            .is_some()
    };
    KNOWN_ERRORS.iter().find_map(|error| Some((error, error.texts.iter().copied().find(fits)?)))
}

/// The argument of `--target`.
fn target(message: &str) -> Option<(Option<IpAddr>, String)> {
    let patterns: Vec<Regex> = DESTINATIONS.into_iter().filter_map(pattern).collect();
    patterns.iter().flat_map(|pattern| pattern.captures_iter(message)).find_map(|found| {
        let by_scheme = found.name("scheme").map(|scheme| if scheme.as_str() == "https" { 443 } else { 80 });
        let port = found.name("port").map_or(by_scheme, |port| port.as_str().parse::<u16>().ok())?;
        let host = found["host"].trim_matches(['[', ']']);
        let ip = host.parse().ok();
        let place = ip.map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, port).to_string());
        let is_tls =
            message.contains("https://") || message.contains("HTTPSConn") || message.contains("handshake");
        let scheme = match port {
            53 => "dns://",
            _ if is_tls => "tls://",
            _ => "",
        };
        // The kernel says "flooding on port 80".
        let is_name = host.starts_with(char::is_alphabetic)
            && !host.contains(':')
            && !["on", "to", "at"].contains(&host);
        (port != 0 && (ip.is_some() || is_name)).then(|| (ip, format!("{scheme}{place}")))
    })
}

/// The command that asks again what the message's client asked.
pub fn check_command(message: &str) -> Option<String> {
    let name = NAMES
        .into_iter()
        .filter_map(pattern)
        .find_map(|pattern| Some(pattern.captures(message)?["host"].to_owned()));
    let target = target(message).filter(|(_, target)| name.is_none() || target.starts_with("dns://"));
    let target = target.map(|(ip, target)| match ip {
        // Only as IMDS is it asked for a token, which is what a hop limit stops.
        Some(ip) if ["169.254.169.254", "fd00:ec2::254"].contains(&ip.to_string().as_str()) => {
            format!("--imds {}", shell_word(target.trim_start_matches("tls://")))
        }
        _ => format!("--target {}", shell_word(&target)),
    });
    let flags: Vec<String> =
        target.into_iter().chain(name.map(|name| format!("--resolve {}", shell_word(&name)))).collect();
    (!flags.is_empty()).then(|| format!("probe check {}", flags.join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        DESTINATIONS.into_iter().chain(NAMES).for_each(|shape| assert!(pattern(shape).is_some(), "{shape}"));
    }

    #[test]
    fn each_runtimes_error_gives_its_likeliest_cause_and_its_command() {
        for (message, cause, flags) in [
            (
                r#"E1230 03:14:07.1 reflector.go:147] Get "https://203.0.113.1:443/api": dial tcp 203.0.113.1:443: i/o timeout"#,
                "veth-mac-stale",
                "--target tls://203.0.113.1:443",
            ),
            (
                "dial tcp: lookup db on 203.0.113.10:53: read udp 192.0.2.7:4444->203.0.113.10:53: i/o timeout",
                "firewall-drop",
                "--target dns://203.0.113.10:53 --resolve db",
            ),
            (
                "read tcp 192.0.2.7:4444->192.0.2.30:5432: read: connection reset by peer",
                "connection-reset",
                "--target 192.0.2.30:5432",
            ),
            (
                "dial tcp [2001:db8::1]:80: connect: cannot assign requested address",
                "ports-exhausted",
                "--target '[2001:db8::1]:80'",
            ),
            (
                r#"Get "http://169.254.169.254/latest/api/token": context deadline exceeded"#,
                "firewall-drop",
                "--imds 169.254.169.254:80",
            ),
            (
                "AnnotatedConnectException: Connection refused: db.shop/192.0.2.30:5432",
                "service-no-endpoints",
                "--target 192.0.2.30:5432",
            ),
            (
                "java.net.SocketTimeoutException: Read timed out at java.net.Socket.read(Socket.java:115)",
                "server-silent",
                "",
            ),
            (
                "java.net.UnknownHostException: db.example.com: Temporary failure in name resolution",
                "firewall-drop",
                "--resolve db.example.com",
            ),
            (
                "Connection to db:5432 refused. java.net.ConnectException: Connection refused",
                "service-no-endpoints",
                "--target db:5432",
            ),
            (
                "Error: connect ETIMEDOUT 192.0.2.30:6379 at afterConnect (node:net:1555:16)",
                "veth-mac-stale",
                "--target 192.0.2.30:6379",
            ),
            (
                "Error: connect ECONNREFUSED 2001:db8::1:6379",
                "service-no-endpoints",
                "--target '[2001:db8::1]:6379'",
            ),
            ("Error: getaddrinfo ENOTFOUND cart.shop", "name-not-found", "--resolve cart.shop"),
            (
                "HTTPSConnectionPool(host='api.example.com', port=443): Max retries exceeded (Caused by ConnectTimeoutError(",
                "veth-mac-stale",
                "--target tls://api.example.com:443",
            ),
            (
                "HTTPConnectionPool(host='cart', port=80): [Errno -2] Name or service not known",
                "name-not-found",
                "--resolve cart",
            ),
            (
                "OSError: [Errno 113] Connect call failed ('192.0.2.30', 5432): No route to host",
                "neighbour-unresolved",
                "--target 192.0.2.30:5432",
            ),
            (
                r#"connection to server at "db" (192.0.2.30), port 5432 failed: Connection timed out"#,
                "firewall-drop",
                "--target 192.0.2.30:5432",
            ),
            (
                "curl: (28) Failed to connect to cart.shop port 8080 after 3001 ms: Timeout was reached",
                "veth-mac-stale",
                "--target cart.shop:8080",
            ),
            ("curl: (6) Could not resolve host: cart.shop", "name-not-found", "--resolve cart.shop"),
            (
                "upstream connect error or disconnect/reset before headers. reset reason: remote connection failure, transport failure reason: delayed connect error: 111",
                "service-no-endpoints",
                "",
            ),
            (
                r#"Readiness probe failed: Get "http://198.51.100.7:8080/ready": context deadline exceeded (Client.Timeout exceeded while awaiting headers)"#,
                "server-silent",
                "--target 198.51.100.7:8080",
            ),
            (
                "[812.4] TCP: request_sock_TCP: Possible SYN flooding on port 8080. Sending cookies.",
                "accept-queue-full",
                "",
            ),
            ("IPv4: martian source 192.0.2.10 from 198.51.100.7, on dev eth0", "rp-filter", ""),
        ] {
            assert_eq!(recognise(message).map(|(error, _)| error.causes[0].id()), Some(cause), "{message}");
            let command = (!flags.is_empty()).then(|| format!("probe check {flags}"));
            assert_eq!(check_command(message), command, "{message}");
        }
    }

    #[test]
    fn no_text_is_hidden_by_an_earlier_one() {
        for error in KNOWN_ERRORS {
            for text in error.texts {
                assert_eq!(recognise(text).map(|(found, _)| found.causes), Some(error.causes), "{text}");
            }
        }
    }
}
