//! What a resolv.conf tells a client's C library to do.

use std::net::SocketAddr;

#[derive(Clone, Default)]
pub struct ResolvConf(resolv_conf::Config);

impl ResolvConf {
    /// Skips the lines that it does not understand, as glibc does.
    pub fn parse(text: &str) -> Self {
        Self(resolv_conf::Config::parse_with_errors(text.as_bytes()).0)
    }

    /// The resolver that is asked first.
    pub fn nameserver(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.0.nameservers.first()?.into(), 53))
    }

    /// The cluster's domain, if the search list has the Services' part of it.
    pub fn cluster_domain(&self) -> Option<String> {
        self.0.get_last_search_or_domain().find_map(|domain| {
            Some(domain.strip_prefix("svc.").or(domain.split_once(".svc.").map(|(_, rest)| rest))?.to_owned())
        })
    }

    /// `ndots`, and the number of search domains.
    pub fn search_list(&self) -> (u32, u32) {
        (self.0.ndots, self.0.get_last_search_or_domain().count() as u32)
    }

    /// The names that are tried for `name`, in order.
    pub fn candidates(&self, name: &str) -> Vec<String> {
        if let Some(absolute) = name.strip_suffix('.') {
            return vec![absolute.to_owned()];
        }
        let mut names: Vec<String> =
            self.0.get_last_search_or_domain().map(|domain| format!("{name}.{domain}")).collect();
        let comes_first = name.matches('.').count() >= self.0.ndots as usize;
        names.insert(if comes_first { 0 } else { names.len() }, name.to_owned());
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_domains_come_first_for_a_name_with_few_dots() {
        let text = "nameserver 203.0.113.10\r\nsearch shop.svc.k8s svc.k8s\r\noptions ndots:2\r\n";
        let config = ResolvConf::parse(text);
        assert_eq!(config.candidates("cart"), ["cart.shop.svc.k8s", "cart.svc.k8s", "cart"]);
        assert_eq!(config.candidates("db.example.com")[0], "db.example.com");
        assert_eq!(config.candidates("cart."), ["cart"]);
    }
}
