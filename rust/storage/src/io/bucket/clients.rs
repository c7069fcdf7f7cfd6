//! A process's clients: one for each bucket and settings, which share their connections.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use object_store::azure::{AzureConfigKey as AzureKey, MicrosoftAzureBuilder};
use object_store::client::{HttpClient, HttpConnector, ReqwestConnector};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};

use super::failure::{NO_KEYS, innermost};
use super::settings::Settings;
use super::url::{Service, Url};
use crate::error::{Error, Fault, Result};
use crate::io::process::{PerProcess, lock};

type Store = Arc<dyn ObjectStore>;

pub(super) static CLIENTS: PerProcess<Clients> = PerProcess::new(Clients::default);

#[derive(Default)]
pub(super) struct Clients {
    stores: Mutex<HashMap<(u128, String, usize), Store>>,
    connections: Mutex<HashMap<String, HttpClient>>,
}

impl Clients {
    pub fn store(&self, url: &Url, settings: &Settings, max_retries: usize) -> Result<Store> {
        let (mut stores, key) =
            (lock(&self.stores), (settings.digest, url.root.to_owned(), max_retries));
        if let Some(store) = stores.get(&key) {
            return Ok(store.clone());
        }
        // It fails only if a provider is installed already.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let store = build(url, settings, max_retries)?.map_err(|error| {
            let cause = settings.without_secrets(&innermost(&error).to_string());
            Error::invalid(format!("the settings for {} cannot be used: {cause}", url.root))
        })?;
        Ok(stores.entry(key).or_insert(store).clone())
    }
}

/// Otherwise each bucket would keep hundreds of idle connections of its own.
#[derive(Debug)]
struct SharedConnections;

impl HttpConnector for SharedConnections {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let (mut known, key) = (lock(&CLIENTS.get().connections), format!("{options:?}"));
        if let Some(client) = known.get(&key) {
            return Ok(client.clone());
        }
        let client = ReqwestConnector::default().connect(options)?;
        Ok(known.entry(key).or_insert(client).clone())
    }
}

fn build(
    url: &Url,
    settings: &Settings,
    max_retries: usize,
) -> Result<object_store::Result<Store>> {
    macro_rules! built {
        ($builder:expr, $pairs:expr) => {{
            let builder =
                $pairs.into_iter().fold($builder, |b, (key, value)| b.with_config(key, value));
            let retry = RetryConfig { max_retries, ..RetryConfig::default() };
            let builder = builder.with_url(url.root).with_retry(retry);
            builder.with_http_connector(SharedConnections).build().map(|s| Arc::new(s) as Store)
        }};
    }
    let allow_http = |endpoint: &str| endpoint.starts_with("http://");
    Ok(match url.service {
        Service::S3 => {
            let known = "endpoint, region, access_key_id, secret_access_key, skip_signature";
            let (mut pairs, options) =
                (settings.environment("aws_")?, settings.options(url.root, known)?);
            if !settings.has_s3_credentials() && settings.forbids_metadata() {
                let (cause, location) = (NO_KEYS.into(), url.location.clone());
                return Err(Error::Read { fault: Fault::Refused, cause, location });
            }
            // Either of these in the environment would win over its kin among the options.
            for (given, kin) in
                [(S3Key::Endpoint, S3Key::S3Endpoint), (S3Key::AccessKeyId, S3Key::Token)]
            {
                pairs
                    .retain(|(key, _)| *key != kin || options.iter().all(|(key, _)| *key != given));
            }
            pairs.extend(options);
            let is_plain = pairs.iter().any(|&(key, value)| {
                matches!(key, S3Key::Endpoint | S3Key::S3Endpoint) && allow_http(value)
            });
            built!(AmazonS3Builder::new().with_allow_http(is_plain), pairs)
        }
        Service::Google => {
            let known = "service_account_path, service_account_key, base_url, skip_signature";
            let pairs =
                [settings.environment("google_")?, settings.options(url.root, known)?].concat();
            built!(GoogleCloudStorageBuilder::new(), pairs)
        }
        Service::Azure => {
            let known = "account_name, account_key, sas_token, endpoint, skip_signature";
            let mut pairs = settings.environment("identity_endpoint")?;
            pairs.extend(settings.environment("azure_")?);
            pairs.extend(settings.options(url.root, known)?);
            let is_plain =
                pairs.iter().any(|&(key, value)| key == AzureKey::Endpoint && allow_http(value));
            built!(MicrosoftAzureBuilder::new().with_allow_http(is_plain), pairs)
        }
        Service::Http => {
            let options = settings.options(url.root, "proxy_url, timeout, user_agent")?;
            let plain = HttpBuilder::new()
                .with_config(ClientConfigKey::AllowHttp, allow_http(url.root).to_string());
            built!(plain, options)
        }
    })
}
