//! A folder's names, page by page.
//!
//! The library's own reading takes a cut listing or an error page for a whole listing, and fails
//! for one odd key. So it only signs and sends.

use std::collections::{BTreeSet, HashSet};

use object_store::list::PaginatedListOptions;
use object_store::path::Path;
use serde::Deserialize;

use super::clients::Client;
use super::connections::Unparsed;
use super::failure::Failure;

/// By the name of the document's root.
#[derive(Deserialize)]
enum Document {
    ListBucketResult(Page),
    EnumerationResults(AzurePage),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Page {
    contents: Vec<Entry>,
    common_prefixes: Vec<Entry>,
    is_truncated: bool,
    next_continuation_token: String,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "Key", alias = "Prefix", alias = "Name")]
    key: String,
    #[serde(default, rename = "Properties")]
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Properties {
    resource_type: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzurePage {
    blobs: Blobs,
    #[serde(default)]
    next_marker: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Blobs {
    blob: Vec<Entry>,
    blob_prefix: Vec<Entry>,
}

impl Page {
    fn parse(text: &[u8]) -> Result<Self, Failure> {
        match quick_xml::de::from_str(&String::from_utf8_lossy(text)) {
            Ok(Document::ListBucketResult(page)) => Ok(page),
            Ok(Document::EnumerationResults(AzurePage { mut blobs, next_marker })) => {
                blobs.blob.retain(|entry| entry.properties.resource_type != "directory");
                Ok(Self {
                    contents: blobs.blob,
                    common_prefixes: blobs.blob_prefix,
                    is_truncated: false,
                    next_continuation_token: next_marker,
                })
            }
            Err(_) => Err(Failure::NoListing),
        }
    }
}

#[derive(Default)]
pub(super) struct Listing {
    prefix: String,
    /// A folder's ends with a slash.
    keys: BTreeSet<String>,
    tokens: HashSet<String>,
    next: PaginatedListOptions,
}

impl Listing {
    pub fn new(folder: &Path) -> Self {
        let prefix = if folder.as_ref().is_empty() { String::new() } else { format!("{folder}/") };
        Self { prefix, ..Self::default() }
    }

    pub async fn next_page(&self, client: Client) -> Result<Page, Failure> {
        let lists = client.lists.ok_or(Failure::Other("plain HTTP has no listing".into()))?;
        let mut options = PaginatedListOptions { delimiter: Some("/".into()), ..self.next.clone() };
        options.extensions.insert(Unparsed::default());
        let prefix = Some(&*self.prefix).filter(|prefix| !prefix.is_empty());
        let mut answer = lists.list_paginated(prefix, options).await?.result.extensions;
        Page::parse(&answer.remove::<Unparsed>().unwrap_or_default().0)
    }

    /// Returns whether that page was the last.
    pub fn add(&mut self, page: Page) -> Result<bool, Failure> {
        let (known, token) = (self.keys.len(), page.next_continuation_token);
        self.keys.extend(page.contents.into_iter().chain(page.common_prefixes).map(|e| e.key));
        if token.is_empty() && !page.is_truncated {
            return Ok(true);
        }
        self.next = PaginatedListOptions::default();
        if !token.is_empty() && self.tokens.insert(token.clone()) {
            self.next.page_token = Some(token);
        } else if self.keys.len() > known {
            self.next.offset = self.keys.last().cloned();
        } else {
            let cause = "the store cuts its listing short, and gives no way to go on";
            return Err(Failure::Other(format!("{cause}: name the files, or open a manifest")));
        }
        Ok(false)
    }

    /// Those of files, and those of folders. A name that no URL can have is passed over, and so is
    /// the empty object by which a console marks the folder itself.
    pub fn names(&self) -> (Vec<String>, Vec<String>) {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for rest in self.keys.iter().filter_map(|key| key.strip_prefix(&self.prefix)) {
            let (name, names) = match rest.split_once('/') {
                Some((folder, _)) => (folder, &mut folders),
                None => (rest, &mut files),
            };
            let is_usable = !name.is_empty() && Path::parse(name).is_ok();
            names.extend(is_usable.then(|| name.to_owned()));
        }
        folders.dedup();
        (files, folders)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(keys: &[&str], more: &str) -> Page {
        let entry = |key: &&str| match key.ends_with('/') {
            true => format!("<CommonPrefixes><Prefix>web/{key}</Prefix></CommonPrefixes>"),
            false => format!("<Contents><Key>web/{key}</Key><Owner><ID>1</ID></Owner></Contents>"),
        };
        let entries: String = keys.iter().map(entry).collect();
        let text =
            format!("<ListBucketResult><Prefix>web/</Prefix>{entries}{more}</ListBucketResult>");
        Page::parse(text.as_bytes()).ok().unwrap()
    }

    fn listing() -> Listing {
        Listing::new(&"web".into())
    }

    #[test]
    fn odd_keys_are_passed_over_and_others_are_kept_as_they_are() {
        let keys = ["", "/", "./", "..", "Icon&#13;", "x&#1;", "a &amp; b ", "in/", "z"];
        let mut listing = listing();
        assert_eq!(listing.add(page(&keys, "")).ok(), Some(true));
        assert_eq!(listing.names(), (vec!["a & b ".into(), "z".into()], vec!["in".into()]));
    }

    #[test]
    fn a_cut_listing_goes_on_until_it_makes_no_progress() {
        let (mut listing, cut) = (listing(), "<IsTruncated>true</IsTruncated>");
        assert_eq!(listing.add(page(&["a", "b"], cut)).ok(), Some(false));
        assert_eq!(listing.next.offset.as_deref(), Some("web/b"));
        let token = "<NextContinuationToken>t</NextContinuationToken>";
        assert_eq!(listing.add(page(&[], token)).ok(), Some(false));
        assert_eq!(listing.next.page_token.as_deref(), Some("t"));
        assert!(
            listing.add(page(&["a"], token)).is_err() && listing.add(page(&["b"], cut)).is_err()
        );
    }

    #[test]
    fn an_error_page_is_no_listing() {
        let cut = "<ListBucketResult><Contents><Key>a</Key></Contents>";
        for text in ["", "<html><body>Busy</body></html>", "<Error><Code>A</Code></Error>", cut] {
            assert!(Page::parse(text.as_bytes()).is_err(), "{text}");
        }
    }

    #[test]
    fn azure_has_its_own_words() {
        let text = "\u{feff}<?xml version=\"1.0\"?><EnumerationResults ContainerName=\"c\"><Blobs>\
            <Blob><Name>web/a</Name><Properties><Etag>1</Etag></Properties></Blob>\
            <BlobPrefix><Name>web/in/</Name></BlobPrefix>\
            <Blob><Name>web/in</Name><Properties><ResourceType>directory</ResourceType>\
            </Properties></Blob></Blobs><NextMarker/></EnumerationResults>";
        let mut listing = listing();
        assert_eq!(listing.add(Page::parse(text.as_bytes()).ok().unwrap()).ok(), Some(true));
        assert_eq!(listing.names(), (vec!["a".into()], vec!["in".into()]));
    }
}
