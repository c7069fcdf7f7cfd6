//! Reads of real files, from a disk and from a web server.

use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bytes::Bytes;

use super::counts::Counts;
use super::file::File;
use super::maps::Content;
use super::opened::Opened;
use super::pages::{PAGE, PAGES};
use super::storage::{Access, Storage};
use crate::error::{Fault, Result};
use crate::testing::*;

const NAME: &str = "file";

fn site_with(len: u64) -> (Site, Vec<u8>) {
    let (site, bytes) = (Site::new(), seeded_bytes(0, len));
    site.write(NAME, &bytes);
    (site, bytes)
}

fn opened(site: &Site, way: Way, storage: &Arc<Storage>, content: Content) -> Result<Opened> {
    Opened::new(storage, site.location(way, NAME), content, 0, &mut || Ok(()))
}

/// As if from a manifest that was saved when the file had these bytes.
fn expected(site: &Site, way: Way, bytes: &[u8]) -> Arc<File> {
    let location = site.location(way, NAME);
    Arc::new(File::expected(&site.storage(way), location, Content::Data, facts_of(bytes)))
}

fn read(file: &Arc<File>, range: Range<u64>) -> Result<Bytes> {
    match file.storage.access {
        Access::Ranges => wait(file.read(range, &Counts::default())),
        _ => file.read_here(range),
    }
}

#[test]
fn every_way_gives_the_same_bytes() {
    // More than one request may ask for.
    let len = (4 << 20) + 1001;
    let ((site, bytes), mut random) = (site_with(len), fastrand::Rng::with_seed(1));
    for way in EVERY_WAY {
        let file = expected(&site, way, &bytes);
        let starts = std::iter::repeat_with(|| random.u64(..len - 5000)).take(3);
        for range in starts.map(|start| start..start + 5000).chain([7..7, len - 1..len, 0..len]) {
            let wanted = &bytes[range.start as usize..range.end as usize];
            assert!(read(&file, range).unwrap() == wanted);
        }
        assert_eq!(file.held().is_some(), !BY_RANGES.contains(&way));
    }
}

#[test]
fn opening_gives_the_facts_and_clips_reads() {
    for len in [0, 100, 10_000] {
        let (site, bytes) = site_with(len);
        for way in EVERY_WAY {
            let opened = opened(&site, way, &site.storage(way), Content::Data).unwrap();
            assert_eq!((opened.file.size, opened.file.checksum), facts_of(&bytes));
            assert_eq!(opened.head(), &bytes[..bytes.len().min(4096)]);
            let rest = opened.read(len / 2..len + 50, &mut || Ok(())).unwrap();
            assert_eq!(rest, bytes[bytes.len() / 2..]);
        }
    }
}

#[test]
fn a_missing_file_is_read_once_it_is_back() {
    for way in EVERY_WAY {
        let (site, bytes) = (Site::new(), seeded_bytes(0, 100));
        let file = expected(&site, way, &bytes);
        assert_eq!(fault_of(read(&file, 0..100)), Some(Fault::Missing));
        site.write(NAME, &bytes);
        assert_eq!(read(&file, 0..100).unwrap(), bytes);
    }
}

#[test]
fn a_file_that_differs_from_its_manifest_is_refused() {
    let (site, bytes) = site_with(10_000);
    for way in EVERY_WAY {
        site.write(NAME, &bytes[..9000]);
        let outcome = read(&expected(&site, way, &bytes), 0..10);
        assert_fails(outcome, "it has 9000 bytes, where 10000 are expected");
        site.write(NAME, &seeded_bytes(1, 10_000));
        assert_fails(read(&expected(&site, way, &bytes), 0..10), "it starts with other bytes");
    }
}

#[test]
fn a_file_that_was_edited_past_its_head_is_refused() {
    for way in EVERY_WAY {
        let (site, mut bytes) = site_with(10_000);
        let first = expected(&site, way, &bytes);
        read(&first, 0..10).unwrap();
        // As a worker does, which opens the file again.
        let second = expected(&site, way, &bytes);
        second.set_version(first.version().unwrap());
        drop(first);
        bytes[9999] ^= 1;
        site.write(NAME, &bytes);
        // Two writes may fall in one tick of the file system's clock.
        let edited = fs::File::options().write(true).open(site.path(NAME)).unwrap();
        edited.set_modified(UNIX_EPOCH).unwrap();
        assert_fails(read(&second, 0..10), "it has been written or replaced");
    }
}

#[test]
fn a_file_that_is_truncated_while_open_is_refused() {
    for (way, words) in BY_RANGES.into_iter().zip(["it is truncated", "it has 5000 bytes"]) {
        let (site, bytes) = site_with(10_000);
        let file = expected(&site, way, &bytes);
        read(&file, 0..10).unwrap();
        site.write(NAME, &bytes[..5000]);
        assert_fails(read(&file, 9000..9010), words);
    }
}

#[test]
fn a_storage_without_the_environment_opens_no_url() {
    let (site, _) = site_with(10);
    let storage = site.storage(Way::Disk(Access::MapsWithinBudget));
    assert_fails(opened(&site, Way::Http, &storage, Content::Data), "pass mmap=False");
}

#[test]
fn a_folder_is_not_a_file() {
    let site = Site::new();
    fs::create_dir(site.path(NAME)).unwrap();
    assert_fails(opened(&site, MAPS, &site.storage(MAPS), Content::Data), "not a regular file");
}

#[test]
fn the_cache_folder_serves_sound_pages_only() {
    for way in BY_RANGES {
        let (site, bytes) = site_with(2 * PAGE + 100);
        let storage = site.storage_with(way, &[], Some(site.path("cache")));
        // A file that is opened anew has no page in memory.
        let is_hit = |page: u64| {
            let (file, counts) =
                (opened(&site, way, &storage, Content::Index).unwrap().file, Counts::default());
            let fetched = wait(PAGES.get().fetch(&file, page.into(), &counts)).unwrap();
            assert!(fetched == bytes.chunks(PAGE as usize).nth(page as usize).unwrap());
            assert_eq!(PAGES.get().at_hand(&file, page.into()), Some(fetched));
            counts.totals().0 == 0
        };
        assert_eq!([2, 2, 0, 0].map(is_hit), [false, true, false, true]);

        let kept = fs::read_dir(site.path("cache")).unwrap().next().unwrap().unwrap().path();
        assert_eq!(kept.extension().unwrap(), "blocks");
        let mut damaged = fs::read(&kept).unwrap();
        damaged[100] ^= 1;
        fs::write(&kept, damaged).unwrap();
        // Page 1 is a hole.
        assert_eq!([0, 0, 1, 2].map(is_hit), [false, true, false, true]);
    }
}

#[test]
fn the_cache_folder_keeps_only_indexes() {
    let ((site, _), way) = (site_with(PAGE), BY_RANGES[0]);
    let storage = site.storage_with(way, &[], Some(site.path("cache")));
    let file = opened(&site, way, &storage, Content::Data).unwrap().file;
    wait(PAGES.get().fetch(&file, 0.into(), &Counts::default())).unwrap();
    assert!(!site.path("cache").exists());
}

#[test]
fn a_busy_store_is_asked_again() {
    let (site, bytes) = site_with(100);
    let file = opened(&site, Way::Http, &site.storage(Way::Http), Content::Data).unwrap().file;
    let counts = Counts::default();
    site.refuse([503, 503]);
    assert_eq!(wait(file.read(10..30, &counts)).unwrap(), bytes[10..30]);
    let (requests, received, retries) = counts.totals();
    // On a slow machine, rival requests add to these.
    assert!(retries >= 2 && received >= 20);
    assert_eq!(requests, retries + 1);
}

#[test]
fn retries_end_and_a_refusal_has_none() {
    let cases = [
        (503, "0", Fault::Unreachable, "(HTTP 503), and retries for"),
        (403, "60", Fault::Refused, "access is denied"),
    ];
    for (status, seconds, fault, words) in cases {
        let (site, _) = site_with(100);
        let storage = site.storage_with(Way::Http, &[("retry_seconds", seconds)], None);
        // Enough for a request and its rivals. Retries would get past them, to the file.
        site.refuse([status; 3]);
        let outcome = opened(&site, Way::Http, &storage, Content::Data).map(drop);
        assert_eq!(fault_of(outcome.clone()), Some(fault));
        assert_fails(outcome, words);
    }
}
