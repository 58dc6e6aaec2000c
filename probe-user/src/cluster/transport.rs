//! Connects to the API server as kubectl would.
//!
//! kube's own client runs a credential plugin three times, and refuses the X.509 v1 certificates that `openssl x509`
//! makes. So its layers are put together here.

use std::{fs, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::{AuthInfo, Kubeconfig},
};
use rustls::{
    ClientConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::{BoxError, Service, ServiceBuilder};

/// kubectl skips the empty items of `NO_PROXY`, and kube refuses them.
pub fn without_empty_items(list: &str) -> String {
    Vec::from_iter(list.split(',').map(str::trim).filter(|item| !item.is_empty())).join(",")
}

/// The context's own proxy, which no `NO_PROXY` overrules.
pub fn proxy_in(kubeconfig: &Kubeconfig, context: Option<&String>) -> Option<Uri> {
    let name = context.or(kubeconfig.current_context.as_ref())?;
    let context = kubeconfig.contexts.iter().find(|known| known.name == *name)?.context.as_ref()?;
    let cluster = kubeconfig.clusters.iter().find(|known| known.name == context.cluster)?.cluster.as_ref()?;
    cluster.proxy_url.as_ref()?.parse().ok()
}

/// The environment's proxy is never used for such a server.
pub fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

pub fn client(config: &Config) -> Result<Client> {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    let Some(url) = &config.proxy_url else { return through(direct, config) };
    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy.context("a proxy's scheme must be http, https or socks5")?;
    if proxy.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let socks = SocksV5::new(proxy.uri().clone(), direct);
        return match proxy.raw_auth() {
            Some((user, password)) => through(socks.with_auth(user.to_owned(), password.to_owned()), config),
            None => through(socks, config),
        };
    }
    let tunnel = Tunnel::new(proxy.uri().clone(), secured(direct, anonymous(config)?, None)?);
    match proxy.basic_auth() {
        Some(header) => through(tunnel.with_auth(header.clone()), config),
        None => through(tunnel, config),
    }
}

fn through<C>(connector: C, config: &Config) -> Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: Into<BoxError>,
{
    let tokens = config.auth_layer()?;
    // A plugin that gave no token gave a certificate, which kube hands out only by running it again.
    let tls = match tokens.is_none() && config.auth_info.exec.is_some() {
        true => config.rustls_client_config()?,
        false => with_certificate(anonymous(config)?, &config.auth_info)?,
    };
    let mut connector = TimeoutConnector::new(secured(connector, tls, config.tls_server_name.clone())?);
    connector.set_connect_timeout(config.connect_timeout);
    let http =
        legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build::<_, Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(tokens)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace.clone()))
}

fn secured<C>(connector: C, tls: ClientConfig, server_name: Option<String>) -> Result<HttpsConnector<C>> {
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = server_name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }
    Ok(builder.enable_http1().wrap_connector(connector))
}

/// Verifies the server, and shows it nothing.
fn anonymous(config: &Config) -> Result<ClientConfig> {
    let mut bare = config.clone();
    bare.auth_info = AuthInfo::default();
    Ok(bare.rustls_client_config()?)
}

/// The certificate is the server's to judge, so it is not parsed here.
fn with_certificate(mut tls: ClientConfig, user: &AuthInfo) -> Result<ClientConfig> {
    let Some(chain) = pem(user.client_certificate_data.as_deref(), &user.client_certificate)? else {
        return Ok(tls);
    };
    let key = pem(user.client_key_data.as_ref().map(ExposeSecret::expose_secret), &user.client_key)?;
    let key = PrivateKeyDer::from_pem_slice(&key.context("the client certificate has no key")?).ok();
    let key =
        tls.crypto_provider().key_provider.load_private_key(key.context("the client's key is not PEM")?)?;
    let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
    tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
    Ok(tls)
}

fn pem(data: Option<&str>, file: &Option<impl Into<PathBuf> + Clone>) -> Result<Option<Vec<u8>>> {
    Ok(match (data.filter(|data| !data.is_empty()), file.clone().map(Into::into)) {
        (Some(data), _) => Some(BASE64_STANDARD.decode(String::from_iter(data.split_whitespace()))?),
        (None, Some(path)) => Some(
            fs::read(&path).map_err(|error| anyhow::anyhow!("cannot read {}: {error}", path.display()))?,
        ),
        (None, None) => None,
    })
}
