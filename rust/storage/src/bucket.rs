//! Objects behind URLs, through `object_store`.

mod clients;
mod failure;
mod retry;
mod settings;

use std::ops::Range;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

pub(crate) use clients::Clients;
pub(crate) use retry::Patience;
pub(crate) use settings::Settings;

use self::failure::Failure;
use self::settings::is_for_a_host;
use crate::error::Location;
use crate::process::process;
use crate::storage::{Answer, UNKNOWN_VERSION, version_from};
use crate::{Counts, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Service {
    S3,
    Google,
    Azure,
    Http,
}

/// The library's own, in a listing. One of ours would start again from the first page.
const PAGE_RETRIES: usize = 3;

const SCHEMES: [(&str, Service); 5] = [
    ("s3://", Service::S3),
    ("gs://", Service::Google),
    ("az://", Service::Azure),
    ("http://", Service::Http),
    ("https://", Service::Http),
];

pub(crate) struct Url<'a> {
    location: &'a Location,
    service: Service,
    /// The scheme, and the bucket or the host.
    root: &'a str,
    key: Path,
}

fn scheme_of(location: &Location) -> Option<(&str, usize, Service)> {
    let text = location.to_str()?;
    let found = SCHEMES.iter().find(|(scheme, _)| text.starts_with(scheme));
    found.map(|&(scheme, service)| (text, scheme.len(), service))
}

impl<'a> Url<'a> {
    pub fn is_one(location: &Location) -> bool {
        scheme_of(location).is_some()
    }

    pub fn parse(location: &'a Location) -> Result<Self> {
        let refusal =
            |cause| Error::invalid(format!("{} is not a usable URL: {cause}", location.display()));
        let (text, start, service) =
            scheme_of(location).ok_or_else(|| refusal("its scheme is unknown"))?;
        let (root, key) =
            text.split_at(text[start..].find('/').map_or(text.len(), |at| start + at));
        let (name, is_port) =
            (&root[start..], |letter| service == Service::Http && ":[]".contains(letter));
        if name.is_empty() || !name.chars().all(|letter| is_for_a_host(letter) || is_port(letter)) {
            return Err(refusal("it does not start with the name of one bucket or host"));
        }
        // A bucket's key is taken as it is written. HTTP's is percent-encoded.
        let key =
            if service == Service::Http { Path::from_url_path(key) } else { Path::parse(key) };
        let key =
            key.map_err(|_| refusal("it has //, a folder . or .., or a control character"))?;
        Ok(Self { location, service, root, key })
    }

    /// What the object has of a range.
    pub async fn read(
        &self,
        settings: &Settings,
        range: Range<u64>,
        patience: Patience,
        counts: &Counts,
    ) -> Result<Answer> {
        // The retries are ours, since they are counted, and race a slow read.
        let store = process().clients.store(self, settings, 0)?;
        let attempt = || self.read_once(&*store, range.clone(), counts);
        let outcome =
            retry::persist(settings, patience, Some(range.end - range.start), counts, attempt);
        outcome.await.map_err(|failure| failure.explained(self, settings))
    }

    async fn read_once(
        &self,
        store: &dyn ObjectStore,
        range: Range<u64>,
        counts: &Counts,
    ) -> std::result::Result<Answer, Failure> {
        let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
        let (meta, bytes) = match store.get_opts(&self.key, options).await.map_err(Failure::from) {
            // A copy, since the original may keep all of a connection's buffer alive.
            Ok(got) => {
                (got.meta.clone(), (got.range.clone(), Bytes::copy_from_slice(&got.bytes().await?)))
            }
            // This is also how servers answer for a range that starts past the end.
            Err(Failure::NoRange) => match store.head(&self.key).await? {
                meta if meta.size <= range.start => (meta, (0..0, Bytes::new())),
                _ => return Err(Failure::NoRange),
            },
            Err(failure) => return Err(failure),
        };
        let (promised, bytes) = bytes;
        counts.add_bytes(&bytes);
        if bytes.len() as u64 != promised.end - promised.start {
            return Err(Failure::Broken("the answer has the wrong length".into()));
        }
        Ok(Answer { bytes, size: meta.size, version: version_of(&meta) })
    }

    /// The names of a folder's files, and those of its folders.
    pub async fn list(&self, settings: &Settings) -> Result<(Vec<String>, Vec<String>)> {
        let (store, counts) =
            (process().clients.store(self, settings, PAGE_RETRIES)?, Counts::default());
        let attempt = || async { Ok(store.list_with_delimiter(Some(&self.key)).await?) };
        let listed = retry::persist(settings, Patience::OnOpening, None, &counts, attempt).await;
        let listed = listed.map_err(|failure| failure.explained(self, settings))?;
        // Consoles mark a folder by an empty object, which is listed under the folder's own name.
        let name = |path: &Path| path.filename().filter(|_| *path != self.key).map(str::to_owned);
        let files = listed.objects.iter().filter_map(|object| name(&object.location));
        Ok((files.collect(), listed.common_prefixes.iter().filter_map(name).collect()))
    }
}

fn version_of(meta: &ObjectMeta) -> u64 {
    match &meta.e_tag {
        Some(tag) => version_from(tag.as_bytes()),
        None if meta.last_modified.timestamp() == 0 => UNKNOWN_VERSION,
        None => version_from(&meta.last_modified.timestamp().to_le_bytes()),
    }
}
