//! A dataset's `storage_options`, and the environment as it was when the dataset was opened.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_128;

use super::url::is_for_a_host;
use crate::error::{Error, Result};

const RETRY_SECONDS: &str = "retry_seconds";
const DEFAULT_RETRY: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_secs(7 * 24 * 3600);
const PREFIXES: [&str; 3] = ["aws_", "google_", "azure_"];
/// A setting with one of these in its name may hold a secret.
const SECRET_WORDS: [&str; 7] = ["key", "secret", "token", "sas", "account", "proxy", "password"];

/// It has no `Debug`, so that it cannot be printed.
pub(crate) struct Settings {
    /// Both have their names in lower case.
    options: BTreeMap<String, String>,
    environment: BTreeMap<String, String>,
    /// Equal settings share their clients.
    pub(super) digest: u128,
    pub(super) retry: Duration,
}

impl Settings {
    pub fn new(options: BTreeMap<String, String>, may_have_urls: bool) -> Result<Self> {
        let mut options: BTreeMap<_, _> = options.into_iter().map(lower_name).collect();
        let retry = options.remove(RETRY_SECONDS).map_or(Ok(DEFAULT_RETRY), |value| {
            let time = value.parse().ok().and_then(|n| Duration::try_from_secs_f64(n).ok());
            time.filter(|&time| time <= LONGEST_RETRY).ok_or_else(|| {
                let most = LONGEST_RETRY.as_secs();
                Error::invalid(format!("{RETRY_SECONDS} must be from 0 to {most}, got {value}"))
            })
        })?;
        let environment: BTreeMap<_, _> = may_have_urls
            .then(std::env::vars_os)
            .into_iter()
            .flatten()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .map(lower_name)
            .filter(|(name, value)| !value.is_empty() && is_for_a_store(name))
            .collect();
        let digest = xxh3_128(format!("{options:?}{environment:?}").as_bytes());
        Ok(Self { options, environment, digest, retry })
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
    ) -> Result<Vec<(Key, &str)>> {
        let refusal = |name| {
            Error::invalid(format!(
                "storage_options has {name:?}, which {root} does not take. Some that it takes \
                 are {known} and {RETRY_SECONDS}"
            ))
        };
        let pairs = self.options.iter().map(|(name, value)| {
            let key = name.parse().map_err(|_| refusal(name))?;
            Ok((key, checked(&format!("storage_options[{name:?}]"), value)?))
        });
        pairs.collect()
    }

    fn all(&self) -> impl Iterator<Item = (&String, &String)> {
        self.options.iter().chain(&self.environment)
    }

    /// Without these, an S3 client asks the machine's metadata service for keys.
    pub(super) fn has_s3_credentials(&self) -> bool {
        let find = |end| self.all().find(|(name, _)| name.ends_with(end));
        let is_true =
            |value: &str| ["1", "true", "on", "yes", "y"].contains(&&*value.to_lowercase());
        let ways: [&[&str]; 4] = [
            &["access_key_id"],
            &["web_identity_token_file", "role_arn"],
            &["container_credentials_relative_uri"],
            &["container_credentials_full_uri", "container_authorization_token_file"],
        ];
        ways.iter().any(|names| names.iter().all(|&name| find(name).is_some()))
            || find("skip_signature").is_some_and(|(_, value)| is_true(value))
    }

    /// AWS's own clients heed this variable, but `object_store` does not.
    pub(super) fn forbids_metadata(&self) -> bool {
        let value = self.environment.get("aws_ec2_metadata_disabled");
        value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn without_secrets(&self, text: &str) -> String {
        let is_secret = |name: &str| SECRET_WORDS.iter().any(|word| name.contains(word));
        let secrets = self.all().filter(|(name, value)| is_secret(name) && value.len() > 3);
        secrets.fold(text.into(), |text, (_, secret)| text.replace(secret, "***"))
    }
}

/// `object_store` panics on what cannot be put in a request. The error does not show the value.
fn checked<'a>(name: &str, value: &'a str) -> Result<&'a str> {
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
    use crate::testing::{assert_fails, options};

    /// Without the environment.
    fn settings(pairs: &[(&str, &str)]) -> Result<Settings> {
        Settings::new(options(pairs), false)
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
            let message = settings.options::<S3Key>("s3://b", "").unwrap_err().to_string();
            assert!(message.contains(words) && !message.contains("hush"), "{message}");
        }
    }

    #[test]
    fn only_a_whole_way_to_sign_counts_as_credentials() {
        let has = |pairs: &[_]| settings(pairs).unwrap().has_s3_credentials();
        assert!(has(&[("aws_access_key_id", "a")]) && has(&[("skip_signature", "True")]));
        assert!(has(&[("role_arn", "a"), ("web_identity_token_file", "b")]));
        assert!(!has(&[]) && !has(&[("role_arn", "a")]) && !has(&[("skip_signature", "false")]));
    }

    #[test]
    fn settings_share_a_client_only_if_their_options_are_equal() {
        let digest = |pairs: &[_]| settings(pairs).unwrap().digest;
        assert_eq!(digest(&[("region", "a")]), digest(&[("REGION", "a"), (RETRY_SECONDS, "1")]));
        assert_ne!(digest(&[("region", "a")]), digest(&[("region", "b")]));
    }
}
