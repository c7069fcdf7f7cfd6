//! botocore, which finds AWS's keys and profile in a process of its own.
//!
//! So no thread of ours runs Python, a fork finds nothing half done, and what botocore logs of a
//! key stays out of the program's log.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde::Deserialize;

use crate::io::retries::Outlook;

/// It runs `shardeck/_files/aws_login.py`.
pub(super) struct Helper {
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Profile {
    pub name: String,
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub ca_bundle: Option<String>,
    pub is_virtual_hosted: bool,
}

/// The line that the helper prints.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    pub profile: Profile,
    pub keys: Option<(String, String, Option<String>)>,
    /// In seconds since 1970.
    pub expiry: Option<f64>,
    pub error: Option<(String, Outlook)>,
}

impl Helper {
    pub fn report(&self) -> Option<Report> {
        let (program, arguments) = self.command.split_first()?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(self.variables.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().ok()?;
        // Not to the end: a worker that is forked meanwhile may hold the pipe open.
        let mut lines = BufReader::new(child.stdout.take()?).lines().map_while(Result::ok);
        // A site's start-up hook may print first.
        let report =
            lines.find_map(|line| serde_json::from_str(line.strip_prefix("shardeck ")?).ok());
        let _ = child.wait();
        report
    }
}
