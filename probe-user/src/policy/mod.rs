//! `probe policy`: finds the two ends of a request among a cluster's objects, and puts it to their policies.

pub mod manifests;

use std::{net::IpAddr, str::FromStr};

use anyhow::{Result, anyhow, bail};
use probe_model::text::listed;
use probe_policy::{Cluster, Judgement, Party, Protocol, Request, Service, judge};

use crate::cluster::{Access, Api, PolicyReader};

/// An end as the user names it. Each name is `NAMESPACE/NAME`.
#[derive(Clone)]
pub enum End {
    Pod(String),
    Address(IpAddr),
    Service(String),
}

impl FromStr for End {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |part: &&str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        let parts: Vec<&str> = text.split('/').collect();
        match parts[..] {
            [address] if let Ok(address) = address.trim_matches(['[', ']']).parse() => {
                Ok(Self::Address(address))
            }
            [first, _] if parts.iter().all(is_name) && first.parse::<IpAddr>().is_err() => {
                Ok(Self::Pod(text.to_owned()))
            }
            ["svc" | "service", namespace, name] if parts.iter().all(is_name) => {
                Ok(Self::Service(format!("{namespace}/{name}")))
            }
            _ => Err("write it like shop/web-0, 192.0.2.30 or svc/shop/cart"),
        }
    }
}

pub struct Question {
    pub from: End,
    pub to: End,
    pub port: u16,
    pub protocol: Protocol,
}

/// The error names those of the same namespace, or else of any.
fn missing<'a>(kind: &str, id: &str, known: impl Iterator<Item = &'a String>) -> anyhow::Error {
    let namespace = id.split('/').next();
    let (near, others): (Vec<&String>, Vec<&String>) =
        known.partition(|other| other.split('/').next() == namespace);
    match if near.is_empty() { others } else { near } {
        similar if similar.is_empty() => anyhow!("there is no {kind} {id}"),
        similar => anyhow!("there is no {kind} {id}; there is {}", listed(&similar)),
    }
}

fn party<'a>(cluster: &'a Cluster, end: &End) -> Result<Party<'a>> {
    match end {
        End::Pod(id) => {
            Ok(Party::Pod(cluster.pods.get(id).ok_or_else(|| missing("pod", id, cluster.pods.keys()))?, None))
        }
        End::Address(address) => Ok(cluster.party_at(*address)),
        End::Service(id) => bail!("--from: svc/{id} is a Service, and only pods and addresses make requests"),
    }
}

impl Question {
    /// Reads from the API only what this question needs.
    pub async fn read(&self, access: &Access) -> Result<Cluster> {
        let (api, mut reader) = (Api::connect(access).await?, PolicyReader::default());
        for end in [&self.from, &self.to] {
            match end {
                End::Pod(id) => _ = reader.pod(&api, id).await?,
                End::Address(address) => reader.pod_at(&api, *address).await?,
                End::Service(id) => reader.service(&api, id).await?,
            }
        }
        if let End::Address(address) = self.to
            && matches!(reader.cluster.party_at(address), Party::Address(_))
        {
            reader.service_at(&api, address).await?;
        }
        Ok(reader.cluster)
    }

    fn service<'a>(&self, cluster: &'a Cluster) -> Result<Option<&'a Service>> {
        match &self.to {
            End::Service(id) => cluster
                .services
                .get(id)
                .map(Some)
                .ok_or_else(|| missing("Service", id, cluster.services.keys())),
            End::Address(address) => {
                Ok(cluster.services.values().find(|service| service.has_address(*address)))
            }
            End::Pod(_) => Ok(None),
        }
    }

    /// One for each backend of a Service, with those that deny it first. There is at least one.
    pub fn judge(&self, cluster: &Cluster) -> Result<Vec<Judgement>> {
        let (from, protocol) = (party(cluster, &self.from)?, self.protocol);
        let servers = match self.service(cluster)? {
            Some(service) => cluster.backends(service, self.port, protocol).map_err(|why| anyhow!(why))?,
            None => vec![(party(cluster, &self.to)?, self.port)],
        };
        let mut judgements: Vec<Judgement> = servers
            .into_iter()
            .map(|(to, port)| judge(cluster, Request { from, to, port, protocol }))
            .collect();
        judgements.sort_by_key(Judgement::allows);
        Ok(judgements)
    }
}
