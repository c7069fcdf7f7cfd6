//! A dataset's `storage_options`, and the environment as it was when the dataset was opened.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_128;

use super::url::is_for_a_host;
use crate::error::{Error, Result};

const RETRY_SECONDS: &str = "retry_seconds";
pub(super) const PROFILE: &str = "profile";
pub(super) const CA_BUNDLE: &str = "ca_bundle";
/// Azure's own tools have the first of each pair, and `object_store` the second.
const SYNONYMS: [(&str, &str); 2] = [
    ("azure_storage_account", "azure_storage_account_name"),
    ("azure_storage_key", "azure_storage_account_key"),
];
const AWS_FILES: [(&str, &str); 2] =
    [("aws_config_file", "~/.aws/config"), ("aws_shared_credentials_file", "~/.aws/credentials")];
/// Half of the time after which NCCL gives up on a rank.
const DEFAULT_RETRY: Duration = Duration::from_secs(300);
const LONGEST_RETRY: Duration = Duration::from_secs(7 * 24 * 3600);
const PREFIXES: [&str; 3] = ["aws_", "google_", "azure_"];
/// A setting with one of these in its name may hold a secret.
const SECRET_WORDS: [&str; 7] = ["key", "secret", "token", "sas", "account", "proxy", "password"];

/// It has no `Debug`, so that it cannot be printed.
pub(crate) struct Settings {
    /// Both have their names in lower case.
    options: BTreeMap<String, String>,
    environment: BTreeMap<String, String>,
    /// The whole environment, for `login_command`.
    pub(super) variables: Vec<(OsString, OsString)>,
    pub(super) login_command: Vec<OsString>,
    pub(super) has_aws_files: bool,
    /// Equal settings share their clients.
    pub(super) digest: u128,
    pub retry: Duration,
}

impl Settings {
    pub fn new(
        options: BTreeMap<String, String>,
        variables: Vec<(OsString, OsString)>,
        login_command: Vec<OsString>,
    ) -> Result<Self> {
        let mut options: BTreeMap<_, _> = options.into_iter().map(lower_name).collect();
        let retry = options.remove(RETRY_SECONDS).map_or(Ok(DEFAULT_RETRY), |value| {
            let time = value.parse().ok().and_then(|n| Duration::try_from_secs_f64(n).ok());
            time.filter(|&time| time <= LONGEST_RETRY).ok_or_else(|| {
                let most = LONGEST_RETRY.as_secs();
                Error::invalid(format!("{RETRY_SECONDS} must be from 0 to {most}, got {value}"))
            })
        })?;
        let environment = for_stores(&variables);
        // So that a file which has been edited is read again, for datasets that are opened later.
        let stamp = |(name, usual)| {
            let status =
                expanded(environment.get(name).map_or(usual, |path| path)).metadata().ok()?;
            (status.len() > 0).then(|| (status.len(), status.modified().ok()))
        };
        let stamps = if variables.is_empty() { [None; 2] } else { AWS_FILES.map(stamp) };
        let digest = xxh3_128(format!("{options:?}{environment:?}{stamps:?}").as_bytes());
        let has_aws_files = stamps.iter().any(Option::is_some);
        Ok(Self { options, environment, variables, login_command, has_aws_files, digest, retry })
    }

    /// One of shardeck's own, which may also have AWS's prefix.
    pub(super) fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).or_else(|| self.options.get(&format!("aws_{name}"))).map(|v| &**v)
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(|value| &**value)
    }

    /// The variables with this prefix that a store knows.
    pub(super) fn environment<Key: FromStr>(&self, prefix: &str) -> Result<Vec<(Key, &str)>> {
        let own = self.environment.iter().filter(|(name, _)| name.starts_with(prefix));
        let known = own.filter_map(|(name, value)| Some((name.parse().ok()?, name, value)));
        known.map(|(key, name, value)| Ok((key, checked(&name.to_uppercase(), value)?))).collect()
    }

    /// `object_store` would pass over an unknown one, and a misspelt endpoint would mean a cloud's.
    pub(super) fn options<Key: FromStr>(
        &self,
        root: &str,
        known: &str,
        own: &[&str],
    ) -> Result<Vec<(Key, &str)>> {
        let refusal = |name| {
            Error::invalid(format!(
                "storage_options has {name:?}, which {root} does not take. Some that it takes \
                 are {known} and {RETRY_SECONDS}"
            ))
        };
        let is_own = |name: &str| own.contains(&name.strip_prefix("aws_").unwrap_or(name));
        let pairs = self.options.iter().filter(|(name, _)| !is_own(name)).map(|(name, value)| {
            let key = name.parse().map_err(|_| refusal(name))?;
            Ok((key, checked(&format!("storage_options[{name:?}]"), value)?))
        });
        pairs.collect()
    }

    pub(super) fn without_secrets(&self, text: &str) -> String {
        let is_secret = |name: &str| SECRET_WORDS.iter().any(|word| name.contains(word));
        let secrets = self
            .options
            .iter()
            .chain(&self.environment)
            .filter(|(name, value)| is_secret(name) && value.len() > 3);
        secrets.fold(text.into(), |text, (_, secret)| text.replace(secret, "***"))
    }
}

/// `object_store` panics on what cannot be put in a request. The error does not show the value.
pub(super) fn checked<'a>(name: &str, value: &'a str) -> Result<&'a str> {
    let is_named = |words: &[&str]| words.iter().any(|word| name.to_lowercase().contains(word));
    let is_text = is_named(&["service_account", "certificate"]);
    let is_url = value
        .parse::<http::Uri>()
        .is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let fault = if !is_text && (value.trim() != value || value.contains(char::is_control)) {
        "has a line break in it, or a space at one end"
    } else if is_named(&["endpoint", "base_url"]) && !is_named(&["use_"]) && !is_url {
        "must be a URL that starts with http:// or https://"
    } else if is_named(&["region", "account_name"]) && !value.chars().all(is_for_a_host) {
        "may have only letters, digits, dots, hyphens and underscores"
    } else {
        return Ok(value);
    };
    Err(Error::invalid(format!("{name} {fault}")))
}

/// The environment's settings and then the options, which win. Where the options have one of a
/// group, the environment's whole group is left out, or the library might prefer another of it.
pub(super) fn layered<'a, Key: PartialEq>(
    mut environment: Vec<(Key, &'a str)>,
    options: Vec<(Key, &'a str)>,
    groups: &[&[Key]],
) -> Vec<(Key, &'a str)> {
    for group in groups.iter().filter(|group| options.iter().any(|(key, _)| group.contains(key))) {
        environment.retain(|(key, _)| !group.contains(key));
    }
    environment.extend(options);
    environment
}

pub(super) fn is_plain(endpoint: &str) -> bool {
    endpoint.starts_with("http://")
}

pub(super) fn is_true(value: &str) -> bool {
    ["1", "true", "on", "yes", "y"].contains(&&*value.to_lowercase())
}

pub(super) fn expanded(path: &str) -> PathBuf {
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| path.into())
}

/// The variables that a store may heed, with their names in lower case.
pub(super) fn for_stores(variables: &[(OsString, OsString)]) -> BTreeMap<String, String> {
    let texts = variables.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
    let mut found: BTreeMap<_, _> = texts
        .map(|(name, value)| (name.to_ascii_lowercase(), value))
        .filter(|(name, value)| !value.is_empty() && is_for_a_store(name))
        .map(|(name, value)| (name, value.to_owned()))
        .collect();
    for (theirs, known) in SYNONYMS {
        if let Some(value) = found.remove(theirs) {
            found.entry(known.into()).or_insert(value);
        }
    }
    found
}

fn is_for_a_store(name: &str) -> bool {
    name == "identity_endpoint" || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn lower_name((name, value): (String, String)) -> (String, String) {
    (name.to_ascii_lowercase(), value)
}

#[cfg(test)]
mod tests {
    use object_store::aws::AmazonS3ConfigKey as S3Key;

    use super::*;
    use crate::testing::assert_fails;

    /// Without the environment.
    fn settings(pairs: &[(&str, &str)]) -> Result<Settings> {
        crate::testing::settings(pairs, &[])
    }

    #[test]
    fn secrets_are_hidden() {
        let pairs = [("Secret_Access_Key", "hush"), ("sas_token", "quiet"), ("region", "north")];
        let shown = settings(&pairs).unwrap().without_secrets("hush, quiet, north, hush");
        assert_eq!(shown, "***, ***, north, ***");
    }

    #[test]
    fn the_time_for_retries_is_checked() {
        assert_eq!(settings(&[]).unwrap().retry, DEFAULT_RETRY);
        assert_eq!(settings(&[("RETRY_SECONDS", "1.5")]).unwrap().retry.as_millis(), 1500);
        for value in ["-1", "nan", "inf", "604801", "soon"] {
            assert_fails(settings(&[(RETRY_SECONDS, value)]), "must be from 0 to 604800");
        }
    }

    #[test]
    fn a_bad_option_is_refused_and_its_value_is_not_shown() {
        for (name, value, words) in [
            ("endpont", "hush", "which s3://b does not take"),
            ("secret_access_key", "hush\n", "has a line break in it"),
            ("endpoint", "hush:9000", "must be a URL"),
            ("region", "hush/1", "may have only letters"),
        ] {
            let settings = settings(&[(name, value)]).unwrap();
            let message = settings.options::<S3Key>("s3://b", "", &[]).unwrap_err().to_string();
            assert!(message.contains(words) && !message.contains("hush"), "{message}");
        }
    }

    #[test]
    fn settings_share_a_client_only_if_their_options_are_equal() {
        let digest = |pairs: &[_]| settings(pairs).unwrap().digest;
        assert_eq!(digest(&[("region", "a")]), digest(&[("REGION", "a"), (RETRY_SECONDS, "1")]));
        assert_ne!(digest(&[("region", "a")]), digest(&[("region", "b")]));
    }
}
