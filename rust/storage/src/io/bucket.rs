//! Objects behind URLs, through `object_store`.

mod clients;
mod failure;
pub(super) mod retry;
pub(super) mod settings;
pub(crate) mod url;

use std::ops::Range;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use self::clients::CLIENTS;
use self::failure::Failure;
use self::retry::Patience;
use self::settings::Settings;
use self::url::Url;
use super::answer::{Answer, UNKNOWN_VERSION, version_from};
use super::counts::Counts;
use crate::error::Result;

/// The library's own, in a listing. One of ours would start again from the first name.
const LISTING_RETRIES: usize = 3;

/// What the object has of a range.
pub(super) async fn read(
    url: &Url<'_>,
    settings: &Settings,
    range: Range<u64>,
    patience: Patience,
    counts: &Counts,
) -> Result<Answer> {
    // The retries are ours, since they are counted, and race a slow read.
    let store = CLIENTS.get().store(url, settings, 0)?;
    let attempt = || read_once(url, &*store, range.clone(), counts);
    let outcome =
        retry::persist(settings, patience, Some(range.end - range.start), counts, attempt);
    outcome.await.map_err(|failure| failure.explained(url, settings))
}

async fn read_once(
    url: &Url<'_>,
    store: &dyn ObjectStore,
    range: Range<u64>,
    counts: &Counts,
) -> std::result::Result<Answer, Failure> {
    let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
    let (meta, bytes) = match store.get_opts(&url.key, options).await.map_err(Failure::from) {
        // A copy, since the original may keep all of a connection's buffer alive.
        Ok(got) => {
            (got.meta.clone(), (got.range.clone(), Bytes::copy_from_slice(&got.bytes().await?)))
        }
        // This is also how servers answer for a range that starts past the end.
        Err(Failure::NoRange) => match store.head(&url.key).await? {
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
pub(super) async fn list(url: &Url<'_>, settings: &Settings) -> Result<(Vec<String>, Vec<String>)> {
    let (store, counts) = (CLIENTS.get().store(url, settings, LISTING_RETRIES)?, Counts::default());
    let attempt = || async { Ok(store.list_with_delimiter(Some(&url.key)).await?) };
    let listed = retry::persist(settings, Patience::OnOpening, None, &counts, attempt).await;
    let listed = listed.map_err(|failure| failure.explained(url, settings))?;
    // Consoles mark a folder by an empty object, which is listed under the folder's own name.
    let name = |path: &Path| path.filename().filter(|_| *path != url.key).map(str::to_owned);
    let files = listed.objects.iter().filter_map(|object| name(&object.location));
    Ok((files.collect(), listed.common_prefixes.iter().filter_map(name).collect()))
}

fn version_of(meta: &ObjectMeta) -> u64 {
    match &meta.e_tag {
        Some(tag) => version_from(tag.as_bytes()),
        None if meta.last_modified.timestamp() == 0 => UNKNOWN_VERSION,
        None => version_from(&meta.last_modified.timestamp().to_le_bytes()),
    }
}
