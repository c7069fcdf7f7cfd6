//! Connections, which all buckets share, and what is made of an answer before the library sees it.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Mutex;

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use http::uri::Authority;
use http::{Method, StatusCode};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{Certificate, ClientOptions};

use super::failure::{NotARange, innermost};
use super::settings::expanded;
use crate::error::{Error, Result};
use crate::io::descriptors::DESCRIPTORS;
use crate::io::disk::DISKS;
use crate::io::process::{PerProcess, lock};

/// A request with this mark gets its answer's body in it. The library is given an empty listing.
#[derive(Clone, Default)]
pub(super) struct Unparsed(pub Bytes);

/// The options, as text, and the authorities to trust.
type Kind = (String, Option<Vec<u8>>);

static POOLS: PerProcess<Mutex<Pools>> = PerProcess::new(Mutex::default);

#[derive(Default)]
struct Pools {
    numbers: HashMap<Kind, usize>,
    /// By their kinds' numbers.
    clients: HashMap<usize, HttpClient>,
    hosts: HashSet<(usize, Option<Authority>)>,
    idle_a_host: usize,
}

/// Otherwise each bucket would keep hundreds of idle connections of its own.
#[derive(Debug)]
pub(super) struct Connector {
    authorities: Option<Vec<u8>>,
}

impl Connector {
    /// `ca_bundle` takes the place of the system's authorities, as it does for AWS's own tools.
    pub fn new(ca_bundle: Option<&str>) -> Result<Self> {
        // It fails only if a provider is installed already.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let read = |path| {
            let refusal = |cause| Error::invalid(format!("the CA bundle {path} {cause}"));
            let text = std::fs::read(expanded(path));
            let text = text.map_err(|error| refusal(format!("cannot be read: {error}")))?;
            let has_any = Certificate::from_pem_bundle(&text).is_ok_and(|all| !all.is_empty());
            has_any.then_some(text).ok_or_else(|| refusal("has no PEM certificates".into()))
        };
        Ok(Self { authorities: ca_bundle.map(read).transpose()? })
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let (pools, kind) = (POOLS.get(), (format!("{options:?}"), self.authorities.clone()));
        let options = match &self.authorities {
            Some(text) => trusting(options, Certificate::from_pem_bundle(text)?),
            None => options.clone(),
        };
        let mut known = lock(pools);
        let next = known.numbers.len();
        let number = *known.numbers.entry(kind).or_insert(next);
        // Now, so that a bad setting is refused and not tried again.
        known.client(number, &options)?;
        Ok(HttpClient::new(Connections { pools, number, options }))
    }
}

fn trusting(
    options: &ClientOptions,
    authorities: impl IntoIterator<Item = Certificate>,
) -> ClientOptions {
    let none = options.clone().with_no_system_certificates(true);
    authorities.into_iter().fold(none, ClientOptions::with_root_certificate)
}

impl Pools {
    fn client(
        &mut self,
        number: usize,
        options: &ClientOptions,
    ) -> object_store::Result<HttpClient> {
        if let Some(client) = self.clients.get(&number) {
            return Ok(client.clone());
        }
        self.idle_a_host = DESCRIPTORS.get().idle_connections_a_host();
        let options = options.clone().with_pool_max_idle_per_host(self.idle_a_host);
        // A slim container has no authorities. AWS's tools bring Mozilla's along, and so do we.
        let bundled = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
        let bundled = bundled.filter_map(|root| Certificate::from_der(root).ok());
        let client = match ReqwestConnector::default().connect(&options) {
            Err(error) if innermost(&error).to_string().contains("No CA certificates") => {
                ReqwestConnector::default().connect(&trusting(&options, bundled))?
            }
            outcome => outcome?,
        };
        Ok(self.clients.entry(number).or_insert(client).clone())
    }

    fn add_host(&mut self, number: usize, host: Option<Authority>) {
        if self.hosts.insert((number, host)) {
            DISKS.get().add_host();
            // The library limits idle connections only by host, and only in a new pool.
            if self.idle_a_host != DESCRIPTORS.get().idle_connections_a_host() {
                self.clients.clear();
            }
        }
    }
}

struct Connections {
    pools: &'static Mutex<Pools>,
    number: usize,
    options: ClientOptions,
}

#[async_trait]
impl HttpService for Connections {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let client = {
            let mut pools = lock(self.pools);
            pools.add_host(self.number, request.uri().authority().cloned());
            pools.client(self.number, &self.options)
        };
        let client = client.map_err(|error| HttpError::new(HttpErrorKind::Connect, error))?;
        let (is_range, is_head) =
            (request.headers().contains_key(RANGE), request.method() == Method::HEAD);
        let is_listing = request.extensions().get::<Unparsed>().is_some();
        let (mut head, mut body) = client.execute(request).await?.into_parts();
        if head.status.is_success() {
            if is_range && head.status != StatusCode::PARTIAL_CONTENT {
                return Err(HttpError::new(HttpErrorKind::Decode, NotARange));
            }
            if is_range || is_head {
                // The library refuses a file whose own metadata is not ASCII, and a chunked range.
                let needed = [CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED].into_iter();
                head.headers = needed
                    .filter_map(|name| head.headers.remove(&name).map(|v| (name, v)))
                    .collect();
                if is_range {
                    head.headers.entry(CONTENT_LENGTH).or_insert(0.into());
                }
            }
            if is_listing {
                head.extensions.insert(Unparsed(body.bytes().await?));
                body = Bytes::from_static(b"<Nothing><Blobs/></Nothing>").into();
            }
        }
        Ok(HttpResponse::from_parts(head, body))
    }
}

// The trait asks for it. The options may hold a proxy's password.
impl fmt::Debug for Connections {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Connections")
    }
}
