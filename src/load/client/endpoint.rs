//! The one server that a run talks to, and how to prove who we are to it.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use http::header::HOST;
use http::{Request, Response, Uri};
use kube::client::ConfigExt;
use kube::client::middleware::{AuthLayer, BaseUriLayer, ExtraHeadersLayer};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use crate::identity::PROVIDER;
use crate::kubeconfig::unquoted;
use crate::load::stream::CHUNK;
use crate::load::stream::http::{HttpReply, exchange};
use crate::pem;

/// What to trust and to show when dialling a kubelet. Certificates and keys are PEM.
#[derive(Default)]
pub struct Credentials {
    /// `None` trusts any server.
    pub ca: Option<Vec<u8>>,
    pub certificate_and_key: Option<(Vec<u8>, Vec<u8>)>,
    pub token: Option<String>,
    pub server_name: Option<String>,
}

pub struct Dialer {
    pub authority: String,
    server_name: ServerName<'static>,
    tls: TlsConnector,
    base: BaseUriLayer,
    auth: Option<AuthLayer>,
    extra: ExtraHeadersLayer,
}

impl Dialer {
    pub fn apiserver(config: &kube::Config) -> Result<Self> {
        ensure!(
            config.proxy_url.is_none(),
            "the kubeconfig's proxy-url or HTTPS_PROXY names a proxy, which would hide the clients' faults; \
             unset it, or list the apiserver in NO_PROXY"
        );
        ensure!(
            config.cluster_url.scheme_str() == Some("https"),
            "the kubeconfig's server is not an https URL"
        );
        Self::new(config, config.rustls_client_config().context("the kubeconfig's certificates")?)
    }

    /// `address` is `HOST:PORT`.
    pub fn kubelet(address: &str, credentials: Credentials) -> Result<Self> {
        let mut config = kube::Config::new(format!("https://{address}").parse()?);
        config.tls_server_name = credentials.server_name;
        config.auth_info.token = credentials.token.map(Into::into);
        let mut tls = match credentials.ca {
            Some(bundle) => {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(
                    pem::certificates(&bundle).context("--certificate-authority")?,
                );
                ClientConfig::builder_with_provider(PROVIDER.clone())
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth()
            }
            None => {
                config.accept_invalid_certs = true;
                config.root_cert = Some(Vec::new());
                config.rustls_client_config()?
            }
        };
        if let Some((chain, key)) = credentials.certificate_and_key {
            let chain = pem::certificates(&chain).context("--client-certificate")?;
            let key = pem::private_key(&key).ok().context("--client-key holds no PEM private key")?;
            let pair = CertifiedKey::from_der(chain, key, &PROVIDER)
                .context("--client-key does not fit --client-certificate")?;
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(pair));
        }
        Self::new(&config, tls)
    }

    fn new(config: &kube::Config, mut tls: ClientConfig) -> Result<Self> {
        // The apiserver makes a full handshake for every stream.
        tls.resumption = Resumption::disabled();
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        let url = &config.cluster_url;
        let Some(name) = url.host() else { bail!("{url} names no host") };
        let (host, port) = (name.trim_matches(['[', ']']).to_owned(), url.port_u16().unwrap_or(443));
        Ok(Self {
            authority: format!("{name}:{port}"),
            server_name: config.tls_server_name.clone().unwrap_or(host).try_into()?,
            tls: Arc::new(tls).into(),
            base: config.base_uri_layer(),
            auth: config.auth_layer().map_err(unquoted).context("the credentials")?,
            extra: config.extra_headers_layer()?,
        })
    }

    /// Sends `request` on a new connection. Redirects are not followed.
    pub async fn send(&self, request: Request<()>) -> Result<HttpReply> {
        let request = self.sign(request).await?;
        let dial = async {
            let tcp = TcpStream::connect(&self.authority).await?;
            tcp.set_nodelay(true)?;
            // By itself rustls reads 4 KiB at a time.
            self.tls.connect(self.server_name.clone(), BufReader::with_capacity(2 * CHUNK, tcp)).await
        };
        exchange(dial.await.with_context(|| format!("connecting to {}", self.authority))?, request).await
    }

    /// Adds what kubectl would: the server's path prefix, a fresh token, impersonation.
    async fn sign(&self, request: Request<()>) -> Result<Request<()>> {
        let hand_back =
            |request: Request<String>| std::future::ready(Ok::<_, BoxError>(Response::new(request)));
        let layers =
            ServiceBuilder::new().layer(&self.base).option_layer(self.auth.as_ref()).layer(&self.extra);
        let signed =
            layers.service(tower::service_fn(hand_back)).oneshot(request.map(|()| String::new())).await;
        let mut request = signed.map_err(unquoted)?.into_body().map(drop);
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        request.headers_mut().insert(HOST, self.authority.parse()?);
        Ok(request)
    }
}
