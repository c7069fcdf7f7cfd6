//! Objects behind URLs, through `object_store`.

mod botocore;
mod clients;
mod connections;
mod failure;
mod listing;
mod login;
mod s3;
pub(crate) mod settings;
mod traffic;
pub(crate) mod url;

use std::ops::Range;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use self::clients::{CLIENTS, Client};
use self::failure::Failure;
use self::listing::Listing;
use self::settings::Settings;
use self::url::Url;
use super::answer::{Answer, UNKNOWN_VERSION, version_from};
use super::counts::Counts;
use super::retries::{Patience, Retries};
use crate::error::Result;

/// On a server's word, before it has sent the bytes.
const MOST_RESERVED: u64 = 32 << 20;

/// What the object has of a range.
pub(super) async fn read(
    url: &Url<'_>,
    settings: &Settings,
    range: Range<u64>,
    patience: Patience,
    counts: &Counts,
) -> Result<Answer> {
    let bytes = Some(range.end - range.start);
    let request = |client: Client| {
        let range = range.clone();
        async move { read_once(url, &*client.objects, range, patience, counts).await }
    };
    persist(url, settings, patience, bytes, counts, request).await
}

/// The names of a folder's files, and those of its folders.
pub(super) async fn list(url: &Url<'_>, settings: &Settings) -> Result<(Vec<String>, Vec<String>)> {
    let (mut listing, counts) = (Listing::new(&url.key), Counts::default());
    loop {
        let request = |client: Client| listing.next_page(client);
        let page = persist(url, settings, Patience::OnOpening, None, &counts, request).await?;
        if listing.add(page).map_err(|failure| failure.explained(url, settings))? {
            return Ok(listing.names());
        }
    }
}

/// The retries are ours and not the library's, since they are counted, race a slow read, and
/// renew keys. `bytes` is how many are asked for. A listing has no such number.
async fn persist<T, Request: Future<Output = std::result::Result<T, Failure>>>(
    url: &Url<'_>,
    settings: &Settings,
    patience: Patience,
    bytes: Option<u64>,
    counts: &Counts,
    request: impl Fn(Client) -> Request,
) -> Result<T> {
    let (clients, mut retries) =
        (CLIENTS.get(), Retries::new(url.location, settings.retry, patience));
    let (mut is_retry, mut has_renewed) = (false, false);
    loop {
        let attempt = async {
            let client = retries.watching(
                "AWS's keys have not come from their profile or token service",
                clients.get(url, settings),
            );
            let (client, signer) = client.await?;
            let counted = || {
                counts.add_request(std::mem::replace(&mut is_retry, true));
                request(client.clone())
            };
            let failure = match (clients.traffic.send(&mut retries, bytes, counted).await, signer) {
                (Err(failure), Some(signer)) if failure.is_refusal() => {
                    let may_renew = !std::mem::replace(&mut has_renewed, true);
                    signer.after_refusal(failure, may_renew, patience).await
                }
                (outcome, _) => return outcome,
            };
            Err(failure)
        };
        match attempt.await {
            Ok(value) => return Ok(value),
            Err(Failure::OldKeys) => {}
            Err(failure) => {
                let (outlook, error) = (failure.outlook(), failure.explained(url, settings));
                tokio::time::sleep(retries.pause_after(error, outlook)?).await;
            }
        }
    }
}

async fn read_once(
    url: &Url<'_>,
    store: &dyn ObjectStore,
    range: Range<u64>,
    patience: Patience,
    counts: &Counts,
) -> std::result::Result<Answer, Failure> {
    let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
    let failure = match store.get_opts(&url.key, options).await {
        Ok(got) => {
            let (size, version, promised) =
                (got.meta.size, version_of(&got.meta), got.range.clone());
            // A copy, since a piece may keep all of a connection's buffer alive.
            let len = promised.end - promised.start;
            let (mut bytes, mut pieces) =
                (Vec::with_capacity(len.min(MOST_RESERVED) as usize), got.into_stream());
            while let Some(piece) = pieces.try_next().await? {
                bytes.extend_from_slice(&piece);
            }
            let bytes = Bytes::from(bytes);
            counts.add_bytes(&bytes);
            let is_whole = bytes.len() as u64 == len;
            return is_whole.then_some(Answer { bytes, size, version }).ok_or(Failure::NoRange);
        }
        Err(error) => Failure::from(error),
    };
    // A range past the end gets 416. Web servers answer 200 for an empty file.
    let is_past_end = matches!(failure, Failure::Status(416, _));
    if !(is_past_end || matches!(failure, Failure::NoRange) && patience == Patience::OnOpening) {
        return Err(failure);
    }
    let meta = store.head(&url.key).await.map_err(|_| Failure::NoRange)?;
    let (size, version) = (meta.size, version_of(&meta));
    // An error page has no version.
    let is_file = size <= range.start && (is_past_end || version != UNKNOWN_VERSION);
    is_file.then_some(Answer { bytes: Bytes::new(), size, version }).ok_or(Failure::NoRange)
}

fn version_of(meta: &ObjectMeta) -> u64 {
    match &meta.e_tag {
        // A cache on the way may mark the same tag as weak.
        Some(tag) => version_from(tag.strip_prefix("W/").unwrap_or(tag).as_bytes()),
        None if meta.last_modified.timestamp() == 0 => UNKNOWN_VERSION,
        None => version_from(&meta.last_modified.timestamp().to_le_bytes()),
    }
}
