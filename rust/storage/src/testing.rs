//! What the tests share: seeded bytes, and a folder that a local web server also serves.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use tempfile::TempDir;

use crate::error::{Error, Fault, Location, Result};
use crate::io::bucket::settings::Settings;
use crate::io::storage::{Access, Storage};
use crate::io::threads::THREADS;

pub fn seeded_bytes(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn options(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

pub fn settings(pairs: &[(&str, &str)], variables: &[(&str, &str)]) -> Result<Settings> {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    Settings::new(options(pairs), variables.collect(), Vec::new())
}

pub fn wait<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    THREADS.get().wait(&mut || Ok(()), work)
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("it should fail").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}

pub fn fault_of<T>(outcome: Result<T>) -> Option<Fault> {
    if let Err(Error::Read { fault, .. }) = outcome { Some(fault) } else { None }
}

/// How a file is reached.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Disk(Access),
    Http,
}

pub const MAPS: Way = Way::Disk(Access::Maps);
pub const BY_RANGES: [Way; 2] = [Way::Disk(Access::Ranges), Way::Http];
pub const EVERY_WAY: [Way; 4] =
    [MAPS, Way::Disk(Access::MapsWithinBudget), BY_RANGES[0], BY_RANGES[1]];

/// A temporary folder, whose files are also at `http://127.0.0.1`.
pub struct Site {
    folder: TempDir,
    address: SocketAddr,
    refusals: Arc<Mutex<VecDeque<u16>>>,
}

impl Site {
    pub fn new() -> Self {
        let (folder, listener) =
            (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let site =
            Self { folder, address: listener.local_addr().unwrap(), refusals: Arc::default() };
        let (folder, refusals) = (site.folder.path().to_owned(), site.refusals.clone());
        // It ends with the process.
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let refusal = refusals.lock().unwrap().pop_front();
                // A client may hang up, when a rival request has won.
                let _ = answer(&stream, &folder, refusal);
            }
        });
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// The next requests get these statuses.
    pub fn refuse(&self, statuses: impl IntoIterator<Item = u16>) {
        self.refusals.lock().unwrap().extend(statuses);
    }

    pub fn location(&self, way: Way, name: &str) -> Location {
        match way {
            Way::Disk(_) => self.path(name).into(),
            Way::Http => Path::new(&format!("http://{}/{name}", self.address)).into(),
        }
    }

    pub fn storage(&self, way: Way) -> Arc<Storage> {
        self.storage_with(way, &[], None)
    }

    pub fn storage_with(
        &self,
        way: Way,
        more: &[(&str, &str)],
        cache: Option<PathBuf>,
    ) -> Arc<Storage> {
        let access = if let Way::Disk(access) = way { access } else { Access::Ranges };
        // To name a proxy, though it is never used, turns off one that the environment names.
        let proxy = format!("http://{}", self.address);
        let direct = [("proxy_url", &*proxy), ("proxy_excludes", "127.0.0.1")];
        Storage::new(access, options(&[&direct, more].concat()), cache, Vec::new()).unwrap()
    }
}

/// The size and the checksum that a manifest would hold.
pub fn facts_of(bytes: &[u8]) -> (u64, u32) {
    (bytes.len() as u64, crc32fast::hash(&bytes[..bytes.len().min(4096)]))
}

fn answer(mut stream: &TcpStream, folder: &Path, refusal: Option<u16>) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(io::Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(name) = request.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let range = request.iter().find_map(|line| {
        let (first, last) = line.strip_prefix("range: bytes=")?.split_once('-')?;
        Some((first.parse::<usize>().ok()?, last.parse::<usize>().ok()?))
    });
    let file = fs::read(folder.join(&name[1..]));
    let bytes = file.as_deref().unwrap_or_default();
    let mut headers = format!("Connection: close\r\nETag: \"{}\"\r\n", crc32fast::hash(bytes));
    let (status, body) = match (refusal, range) {
        (Some(status), _) => (status, &[][..]),
        _ if file.is_err() => (404, &[][..]),
        (_, None) => (200, bytes),
        (_, Some((first, _))) if first >= bytes.len() => (416, &[][..]),
        (_, Some((first, last))) => {
            let last = last.min(bytes.len() - 1);
            headers += &format!("Content-Range: bytes {first}-{last}/{}\r\n", bytes.len());
            (206, &bytes[first..=last])
        }
    };
    let head = format!("HTTP/1.1 {status} \r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    stream.write_all(head.as_bytes())?;
    if request[0].starts_with("HEAD") { Ok(()) } else { stream.write_all(body) }
}
