//! Finds credentials and makes requests, each with a deadline.

use std::{
    ffi::OsString,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use hyper::Uri;
use kube::{
    Client, Config,
    api::{GetParams, ListParams, Patch, PatchParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::transport;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
/// The deadline is short, since `check` waits for it, and a broken ClusterIP never answers.
const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const DEADLINE: Duration = Duration::from_secs(20);
const PAGE: u32 = 100;

/// How to reach the API server.
#[derive(Clone)]
pub struct Access {
    /// One or more paths, as in `KUBECONFIG`. Without it, the pod's service account is used.
    pub kubeconfig: Option<OsString>,
    pub context: Option<String>,
    pub server: Option<Uri>,
}

impl Access {
    pub fn has_credentials(&self) -> bool {
        self.kubeconfig.is_some() || Path::new(TOKEN).exists()
    }

    async fn config(&self) -> Result<Config> {
        if let Some(paths) = &self.kubeconfig {
            let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
            let kubeconfig = read_kubeconfigs(paths)?;
            let own_proxy = transport::proxy_in(&kubeconfig, self.context.as_ref());
            let mut config = Config::from_custom_kubeconfig(kubeconfig, &options)
                .await
                .map_err(|error| anyhow!("cannot use the kubeconfig {}: {error}", paths.display()))?;
            let is_local = transport::is_loopback(self.server.as_ref().unwrap_or(&config.cluster_url));
            config.proxy_url = own_proxy.or(config.proxy_url.filter(|_| !is_local));
            return Ok(config);
        }
        if !self.has_credentials() {
            bail!("there are no credentials; give --kubeconfig");
        }
        let config = if self.server.is_some() { Config::incluster_dns() } else { Config::incluster() };
        let mut config = config.map_err(|error| anyhow!("cannot use the service account: {error}"))?;
        // The server's certificate has the Service's name for certain, but not each of its own addresses.
        let host = self.server.as_ref().and_then(Uri::host).unwrap_or_default();
        if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
            config.tls_server_name = Some("kubernetes.default.svc".to_owned());
        }
        Ok(config)
    }
}

/// As kubectl does, this skips those of several files that do not exist.
fn read_kubeconfigs(paths: &OsString) -> Result<Kubeconfig> {
    let paths: Vec<PathBuf> = std::env::split_paths(paths).collect();
    let mut merged = Kubeconfig::default();
    for path in paths.iter().filter(|path| paths.len() == 1 || path.exists()) {
        let next = match Kubeconfig::read_from(path) {
            Ok(next) => next,
            Err(kube::config::KubeconfigError::ReadConfig(error, _)) => {
                bail!("cannot read the kubeconfig {}: {error}", path.display())
            }
            // The parser's own words quote the file, which holds keys.
            Err(_) => bail!("{} is not a kubeconfig; `kubectl config view` says why", path.display()),
        };
        merged = merged.merge(next)?;
    }
    Ok(merged)
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the API server has no such resource")]
    NotFound,
    #[error("the API server refused: {0}")]
    Refused(String),
    #[error(
        "cannot reach {server} ({why}). If that is the ClusterIP, give the real address with --api-server"
    )]
    Unreachable { server: String, why: String },
    #[error("{0}")]
    Other(String),
}

#[derive(Deserialize)]
struct Page<T> {
    items: Vec<T>,
    metadata: Position,
}

#[derive(Deserialize)]
struct Position {
    #[serde(rename = "continue")]
    next: Option<String>,
}

pub struct Api {
    pub(super) client: Client,
    pub server: String,
}

impl Api {
    /// Makes the client. It sends nothing yet.
    pub async fn connect(access: &Access) -> Result<Self> {
        resolve_without_plugins();
        let mut config = access.config().await?;
        if let Some(server) = &access.server {
            config.cluster_url = server.clone();
        }
        config.connect_timeout = Some(CONNECT_DEADLINE);
        let authority = config.cluster_url.authority().map_or("", |authority| authority.as_str());
        let server = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let client = transport::client(&config).map_err(|error| anyhow!(innermost(&*error)));
        Ok(Self { client: client.context("cannot use the credentials")?, server })
    }

    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        request: Result<hyper::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<T, Failure> {
        let request = request.map_err(|error| Failure::Other(error.to_string()))?;
        let unreachable = |why| Failure::Unreachable { server: self.server.clone(), why };
        match timeout(DEADLINE, self.send_until_admitted(request)).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(match status.code {
                404 => Failure::NotFound,
                429 | 500.. => Failure::Other(format!("the API server is unwell: {}", status.message)),
                _ => Failure::Refused(status.message),
            }),
            Ok(Err(error @ (kube::Error::Service(_) | kube::Error::HyperError(_)))) => {
                Err(unreachable(innermost(&error)))
            }
            Ok(Err(error)) => Err(Failure::Other(innermost(&error))),
            Err(_) => Err(unreachable(format!("no answer in {} s", DEADLINE.as_secs()))),
        }
    }

    /// A server that says 429 has not acted on the request, so even one that creates something is sent again.
    async fn send_until_admitted<T: DeserializeOwned>(
        &self,
        request: hyper::Request<Vec<u8>>,
    ) -> kube::Result<T> {
        const MOST_RETRIES: usize = 10;
        for _ in 0..MOST_RETRIES {
            match self.client.request(request.clone()).await {
                Err(kube::Error::Api(status)) if status.code == 429 => {
                    let seconds = status.details.map_or(1, |details| details.retry_after_seconds.max(1));
                    sleep(Duration::from_secs(seconds.into())).await;
                }
                other => return other,
            }
        }
        self.client.request(request).await
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str, name: &str) -> Result<Option<T>, Failure> {
        match self.send(Request::new(path).get(name, &GetParams::default())).await {
            Err(Failure::NotFound) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// Gives `each` the objects page by page, and says whether `most` was enough for all of them.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        most: u32,
        each: impl FnMut(T),
    ) -> Result<bool, Failure> {
        self.list_where(path, None, most, each).await
    }

    pub async fn list_where<T: DeserializeOwned>(
        &self,
        path: &str,
        labels: Option<&str>,
        most: u32,
        mut each: impl FnMut(T),
    ) -> Result<bool, Failure> {
        let mut params =
            ListParams { label_selector: labels.map(str::to_owned), ..ListParams::default().limit(PAGE) };
        for _ in 0..most.div_ceil(PAGE) {
            let page: Page<T> = self.send(Request::new(path).list(&params)).await?;
            page.items.into_iter().for_each(&mut each);
            params.continue_token = page.metadata.next.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The few objects that have this value in a field. The API server's cache answers, which spares etcd a search.
    pub async fn with_field<T: DeserializeOwned>(&self, path: &str, field: &str) -> Result<Vec<T>, Failure> {
        let page: Page<T> =
            self.send(Request::new(path).list(&ListParams::default().fields(field).match_any())).await?;
        Ok(page.items)
    }

    /// Fails if the objects do not fit one page.
    pub async fn labelled<T: DeserializeOwned>(&self, path: &str, labels: &str) -> Result<Vec<T>, Failure> {
        let page: Page<T> =
            self.send(Request::new(path).list(&ListParams::default().labels(labels).limit(PAGE))).await?;
        let is_whole = page.metadata.next.is_none_or(|token| token.is_empty());
        is_whole
            .then_some(page.items)
            .ok_or_else(|| Failure::Other(format!("{path} has over {PAGE} objects")))
    }

    pub async fn patch_status(&self, path: &str, name: &str, change: &Value) -> Result<(), Failure> {
        let request = Request::new(path).patch_subresource(
            "status",
            name,
            &PatchParams::default(),
            &Patch::Strategic(change),
        );
        self.send::<serde::de::IgnoredAny>(request).await.map(drop)
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<(), Failure> {
        let request = Request::new(path).create(&PostParams::default(), object.to_string().into_bytes());
        self.send::<serde::de::IgnoredAny>(request).await.map(drop)
    }
}

fn innermost(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// A static glibc would load the node's own NSS plugins, which were built for another glibc.
pub fn resolve_without_plugins() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: both strings end in NUL and live for good, and every thread comes here before it resolves a name.
        ONCE.call_once(|| _ = unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) });
    }
}
