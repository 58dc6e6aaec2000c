//! Bounded loads: connections by the thousand, and Services by the thousand.

use std::{
    fmt::Write,
    fs,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Result, ensure};

use super::{
    Client, Lab, Target,
    rules::{Backend, family},
    within,
};

impl Lab {
    /// Gives work that makes `count` connections to the API, as fast as it can. Each must be refused.
    pub fn refusals(&self, client: &Client, count: u64) -> impl FnOnce() -> Result<()> + Send + use<> {
        let (namespace, address) = (client.namespace.clone(), self.address(Target::Api));
        move || {
            within(&namespace, || {
                for _ in 0..count {
                    let result = TcpStream::connect_timeout(&address, Duration::from_secs(5));
                    ensure!(result.is_err(), "a connection of the flood worked");
                }
                Ok(())
            })
        }
    }

    /// Makes `count` connections that work, a millisecond apart.
    pub fn connections(&self, namespace: &str, address: SocketAddr, count: u64) -> Result<()> {
        within(namespace, || {
            for _ in 0..count {
                TcpStream::connect_timeout(&address, Duration::from_secs(5))?;
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        })
    }

    /// Up to 249 more routed pods.
    pub fn crowd(&self, count: usize) -> Result<Vec<Client>> {
        let hosts = (2..=254).filter(|host| *host != 7).take(count);
        hosts.map(|host| self.routed_pod(&format!("p{host}"), self.at.pod(host))).collect()
    }

    /// A rule that drops the API's packets, after a rule and a chain for each of `count` Services.
    pub fn drop_the_api_behind_services(&self, count: u16) -> Result<()> {
        let (mut chains, mut rules, family) = (String::new(), String::new(), family(self.at.node));
        let (nft, other) = (self.variant.backend == Backend::Nftables, self.at.service(77));
        for port in 10_000..10_000 + count {
            if nft {
                writeln!(chains, "add chain inet big service-{port} {{ reject; }}")?;
                writeln!(
                    rules,
                    "add rule inet big services {family} daddr {other} tcp dport {port} jump service-{port}"
                )?;
            } else {
                writeln!(chains, ":KUBE-SVC-{port} -")?;
                writeln!(
                    rules,
                    "-A KUBE-SERVICES -d {other} -p tcp --dport {port} -m comment --comment big/svc-{port} -j KUBE-SVC-{port}\n-A KUBE-SVC-{port} -j REJECT"
                )?;
            }
        }
        if nft {
            let base = "add chain inet big main { type filter hook forward priority 0; jump services; }";
            fs::write(
                "/run/rules",
                format!(
                    "add table inet big\nadd chain inet big services\n{base}\n{chains}{rules}add rule inet big services tcp dport 6443 drop\n"
                ),
            )?;
            self.node("nft -f /run/rules")?;
        } else {
            let end = "-A KUBE-SERVICES -p tcp --dport 6443 -j DROP\n-A FORWARD -j KUBE-SERVICES\nCOMMIT\n";
            fs::write("/run/rules", format!("*filter\n:KUBE-SERVICES -\n{chains}{rules}{end}"))?;
            self.node(&format!(
                "{family}tables-{}-restore /run/rules",
                if self.variant.backend == Backend::IptablesNft { "nft" } else { "legacy" }
            ))?;
        }
        Ok(())
    }
}
