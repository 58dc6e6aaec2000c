//! `--target [NAME=][SCHEME://]WHERE`.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use probe_model::target::{Dialect, Service, TargetName};
use serde::{Deserialize, Serialize};

const EXAMPLES: &str =
    "192.0.2.30:5432, db=db.example.com:5432, tls://svc/shop/cart:443, 192.0.2.0/24 or any";
const MAX_NAME: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub name: TargetName,
    pub dialect: Dialect,
    pub place: Where,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Where {
    Address(SocketAddr),
    Host {
        name: String,
        port: u16,
    },
    /// The port is a number or a name. Without one, each counts.
    Service {
        service: Service,
        port: Option<String>,
    },
    /// Port 0 stands for every port.
    Ranges {
        ranges: Vec<IpNet>,
        port: u16,
    },
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (name, rest) =
            text.split_once('=').map_or((None, text), |(name, rest)| (Some(name.trim()), rest.trim()));
        let (scheme, written) = rest.split_once("://").unwrap_or(("tcp", rest));
        let (dialect, usual_port) = match scheme.to_lowercase().as_str() {
            "tcp" => (Dialect::Tcp, None),
            "tls" => (Dialect::Tls, Some(443)),
            "dns" => (Dialect::Dns, Some(53)),
            _ => {
                return Err(format!(
                    "`{scheme}` is no scheme; use tcp, tls or dns, as in tls://sts.example.com:443"
                ));
            }
        };
        let place = place(written, usual_port)?;
        if matches!(place, Where::Ranges { .. }) && dialect != Dialect::Tcp {
            return Err(format!("a range is watched only for TCP connections; write it as {written}"));
        }
        if name.is_some_and(|name| !is_name(name, "-_.")) {
            return Err(format!("a name has only letters, digits and `-_.`, as in orders-db={rest}"));
        }
        let name = TargetName::new(name.unwrap_or(written));
        if name.built_in().is_some() || name == TargetName::CLUSTER {
            return Err(format!("the name `{0}` is taken; choose another, as in my-{0}={rest}", name.id()));
        }
        Ok(Self { name, dialect, place })
    }
}

fn is_name(text: &str, marks: &str) -> bool {
    (1..MAX_NAME).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

/// Checks a host name, for `--resolve` too.
pub fn host_name(text: &str) -> Result<String, String> {
    let bare = text.strip_suffix('.').unwrap_or(text);
    let is_sound = bare.len() <= 253 && bare.split('.').all(|label| label.len() < 64 && is_name(label, "-_"));
    // The last label of a mistyped address is a number.
    match is_sound && bare.rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_err()) {
        true => Ok(text.to_lowercase()),
        false => Err(format!("`{text}` is no host name; write it like db.example.com")),
    }
}

fn port(text: &str) -> Result<u16, String> {
    text.parse()
        .ok()
        .filter(|port| *port != 0)
        .ok_or_else(|| format!("`{text}` is no port; give one from 1 to 65535, as in 192.0.2.30:5432"))
}

fn place(text: &str, usual_port: Option<u16>) -> Result<Where, String> {
    if let Some(rest) = ["svc/", "service/"].iter().find_map(|prefix| text.strip_prefix(prefix)) {
        let (path, port) = rest.split_once(':').map_or((rest, None), |(path, port)| (path, Some(port)));
        let parts = path.split_once('/').filter(|(namespace, name)| {
            [*namespace, *name].into_iter().chain(port).all(|part| is_name(part, "-"))
        });
        let (namespace, name) =
            parts.ok_or("a Service is svc/NAMESPACE/NAME[:PORT], as in svc/shop/cart:80")?;
        return Ok(Where::Service { service: Service::new(namespace, name), port: port.map(str::to_owned) });
    }
    let unbracketed = |text: &str| text.replace(['[', ']'], "");
    let is_bare = |text: &str| {
        unbracketed(text).parse::<IpNet>().is_ok() || text.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let (host, given) = match text.rsplit_once(':').filter(|_| !is_bare(text)) {
        Some((host, number)) => (unbracketed(host), Some(port(number)?)),
        None => (unbracketed(text), None),
    };
    let ranges = if host == "any" { vec!["0.0.0.0/0", "::/0"] } else { vec![host.as_str()] };
    if let Ok(ranges) = ranges.iter().map(|range| range.parse().map(|range: IpNet| range.trunc())).collect() {
        return Ok(Where::Ranges { ranges, port: given.unwrap_or(0) });
    }
    let port = given.or(usual_port);
    match (host.parse::<IpAddr>(), host_name(&host), port) {
        (Ok(ip), ..) if ip.is_unspecified() => {
            Err(format!("{ip} is no destination; `any` stands for every one"))
        }
        (Ok(ip), _, Some(port)) => Ok(Where::Address((ip.to_canonical(), port).into())),
        (Ok(ip), ..) => Err(format!("it needs a port, as in {}", SocketAddr::new(ip, 5432))),
        (_, Ok(name), Some(port)) => Ok(Where::Host { name, port }),
        (_, Ok(name), None) => Err(format!("it needs a port, as in {name}:5432")),
        _ => Err(format!("`{host}` is no address, host name, Service or range; write it like {EXAMPLES}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_place_is_read_and_names_itself() {
        let address = |text: &str| Where::Address(text.parse().unwrap());
        let ranges = |all: &[&str], port| Where::Ranges {
            ranges: all.iter().map(|one| one.parse().unwrap()).collect(),
            port,
        };
        for (text, name, place) in [
            (" db = 192.0.2.30:5432\r", "db", address("192.0.2.30:5432")),
            ("TLS://[2001:db8::1]", "[2001:db8::1]", address("[2001:db8::1]:443")),
            ("[2001:db8::1]:80", "[2001:db8::1]:80", address("[2001:db8::1]:80")),
            ("dns://2001:db8::53", "2001:db8::53", address("[2001:db8::53]:53")),
            ("DB.example.com:1", "DB.example.com:1", Where::Host { name: "db.example.com".into(), port: 1 }),
            (
                "svc/shop/cart:http",
                "svc/shop/cart:http",
                Where::Service { service: Service::new("shop", "cart"), port: Some("http".into()) },
            ),
            ("192.0.2.7/24:80", "192.0.2.7/24:80", ranges(&["192.0.2.0/24"], 80)),
            ("2001:db8::/32", "2001:db8::/32", ranges(&["2001:db8::/32"], 0)),
            ("2001:db8::/32:443", "2001:db8::/32:443", ranges(&["2001:db8::/32"], 443)),
            ("any", "any", ranges(&["0.0.0.0/0", "::/0"], 0)),
        ] {
            let spec: Spec = text.parse().unwrap();
            assert_eq!((spec.name.id(), spec.place), (name, place));
        }
    }

    #[test]
    fn a_bad_spelling_is_named_beside_a_right_one() {
        for (text, words) in [
            ("192.0.2.30", "as in 192.0.2.30:5432"),
            ("db.example.com", "as in db.example.com:5432"),
            ("https://sts.example.com", "`https` is no scheme"),
            ("192.0.2.300:80", "is no address"),
            ("192.0.2.30:70000", "is no port"),
            ("192.0.2.0/33", "is no address"),
            ("svc/cart", "svc/shop/cart"),
            ("api=192.0.2.1:1", "is taken"),
            ("a b=192.0.2.1:1", "only letters"),
            ("dns://any", "only for TCP"),
            ("0.0.0.0:80", "`any`"),
            ("", "write it like"),
        ] {
            let error = text.parse::<Spec>().unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
