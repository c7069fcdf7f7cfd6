//! A process's clients: one for each bucket and settings.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use object_store::azure::{AzureConfigKey as AzureKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as GoogleKey};
use object_store::http::HttpBuilder;
use object_store::list::PaginatedListStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

use super::connections::Connector;
use super::failure::{Failure, innermost};
use super::login::{Login, Signer};
use super::s3;
use super::settings::{CA_BUNDLE, Settings, is_plain, is_true, layered};
use super::traffic::Traffic;
use super::url::{Service, Url};
use crate::error::{Error, Result};
use crate::io::process::{PerProcess, lock};

pub(super) static CLIENTS: PerProcess<Clients> = PerProcess::new(|| Clients {
    built: Mutex::default(),
    logins: Mutex::default(),
    traffic: Traffic::new(),
});

#[derive(Clone)]
pub(super) struct Client {
    pub objects: Arc<dyn ObjectStore>,
    pub lists: Option<Arc<dyn PaginatedListStore>>,
}

impl Client {
    fn of(store: impl ObjectStore + PaginatedListStore) -> Self {
        let store = Arc::new(store);
        Self { objects: store.clone(), lists: Some(store) }
    }
}

/// Both maps go by the settings' digest.
pub(super) struct Clients {
    built: Mutex<HashMap<(u128, String), Client>>,
    logins: Mutex<HashMap<u128, Arc<Login>>>,
    pub traffic: Traffic,
}

impl Clients {
    /// For S3, it waits until there are keys that have not expired.
    pub async fn get(
        &self,
        url: &Url<'_>,
        settings: &Settings,
    ) -> std::result::Result<(Client, Option<Signer>), Failure> {
        let signer = match url.service {
            Service::S3 => Some(self.login(url, settings)?.signer().await?),
            _ => None,
        };
        let (mut built, key) = (lock(&self.built), (settings.digest, url.root.to_owned()));
        if let Some(client) = built.get(&key) {
            return Ok((client.clone(), signer));
        }
        let client = build(url, settings, signer.as_ref())?.map_err(|error| {
            let cause = in_our_words(settings.without_secrets(&innermost(&error).to_string()));
            Error::invalid(format!("the settings for {} cannot be used: {cause}", url.root))
        })?;
        Ok((built.entry(key).or_insert(client).clone(), signer))
    }

    fn login(&self, url: &Url, settings: &Settings) -> Result<Arc<Login>> {
        let mut logins = lock(&self.logins);
        if let Some(login) = logins.get(&settings.digest) {
            return Ok(login.clone());
        }
        let login = Arc::new(s3::login(url, settings)?);
        Ok(logins.entry(settings.digest).or_insert(login).clone())
    }
}

fn in_our_words(cause: String) -> String {
    let ours = if cause.contains("unknown variant") {
        "Google's credentials are of a kind that is not read, such as external_account. Use a \
         service account's key, a user's from gcloud auth application-default login, the \
         machine's own account, or bearer_token"
    } else if cause.contains("Account must be specified") {
        "set account_name or AZURE_STORAGE_ACCOUNT. A connection string is not read"
    } else {
        return cause;
    };
    ours.into()
}

fn build(
    url: &Url,
    settings: &Settings,
    signer: Option<&Signer>,
) -> Result<object_store::Result<Client>> {
    let of_aws = signer
        .and_then(|s| settings.variable("aws_ca_bundle").or(s.profile().ca_bundle.as_deref()));
    let connector = Connector::new(settings.option(CA_BUNDLE).or(of_aws))?;
    macro_rules! built {
        ($builder:expr, $pairs:expr) => {{
            let builder =
                $pairs.into_iter().fold($builder, |b, (key, value)| b.with_config(key, value));
            let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
            builder.with_url(url.root).with_retry(retry).with_http_connector(connector).build()
        }};
    }
    let own = &[CA_BUNDLE];
    Ok(match (url.service, signer) {
        (_, Some(signer)) => {
            let (builder, pairs) = s3::builder(url, settings, signer)?;
            built!(builder, pairs).map(Client::of)
        }
        (Service::Google, _) => {
            use GoogleKey::{
                ApplicationCredentials, BearerToken, ServiceAccount, ServiceAccountKey,
                SkipSignature,
            };
            let known = "service_account_path, service_account_key, base_url, skip_signature";
            let ways = [ServiceAccount, ServiceAccountKey, ApplicationCredentials, BearerToken];
            let options = settings.options(url.root, known, own)?;
            let mut pairs = layered(settings.environment("google_")?, options, &[&ways]);
            if pairs.iter().rfind(|(key, _)| *key == SkipSignature).is_some_and(|(_, v)| is_true(v))
            {
                // Otherwise the library reads the machine's credentials, and may refuse them.
                pairs.retain(|(key, _)| !ways.contains(key));
                pairs.push((BearerToken, "unused"));
            }
            built!(GoogleCloudStorageBuilder::new(), pairs).map(Client::of)
        }
        (Service::Azure, _) => {
            use AzureKey::{
                AccessKey, ClientSecret, Endpoint, FederatedTokenFile, SasKey, Token, UseAzureCli,
            };
            let known = "account_name, account_key, sas_token, endpoint, skip_signature";
            let ways = [AccessKey, SasKey, Token, ClientSecret, FederatedTokenFile, UseAzureCli];
            let mut environment = settings.environment("identity_endpoint")?;
            environment.extend(settings.environment("azure_")?);
            let pairs = layered(environment, settings.options(url.root, known, own)?, &[&ways]);
            let is_plain = pairs.iter().any(|&(key, value)| key == Endpoint && is_plain(value));
            built!(MicrosoftAzureBuilder::new().with_allow_http(is_plain), pairs).map(Client::of)
        }
        _ => {
            let options = settings.options(url.root, "proxy_url, timeout, user_agent", own)?;
            let plain = HttpBuilder::new()
                .with_config(ClientConfigKey::AllowHttp, is_plain(url.root).to_string());
            built!(plain, options).map(|store| Client { objects: Arc::new(store), lists: None })
        }
    })
}
