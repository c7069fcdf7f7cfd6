//! Why a request failed, in our own words. A store's may hold keys, tokens and signatures.

use std::error::Error as StdError;
use std::time::Duration;

use object_store::client::HttpError;

use super::settings::Settings;
use super::url::{Service, Url};
use crate::error::{Error, Fault};

pub(super) const NO_KEYS: &str = "No keys were given, and no AWS profile is read: set \
    AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or skip_signature for a public bucket";

pub(super) enum Failure {
    /// An HTTP status, and the store's name for the error if it gave one.
    Status(u16, Option<String>),
    /// The connection failed, or broke.
    Broken(String),
    Silent,
    /// The answer was not the range that was asked for.
    NoRange,
    Other(String),
    /// The latest failure, when the retries had gone on for so long.
    GivenUp(Box<Failure>, Duration),
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The outer ones quote the URL, with its signature.
pub(super) fn innermost<'a>(error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    causes(error).last().unwrap_or(error)
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        let cause = innermost(&error).to_string();
        if causes(&error).any(|error| error.is::<HttpError>()) {
            return Self::Broken(cause.split(" for url").next().unwrap_or_default().into());
        }
        // The library's type for a status is private, so only its text tells.
        let after = |mark| cause.split_once(mark).map(|(_, rest)| rest);
        let status = after("status code: ").and_then(|rest| rest.get(..3)?.parse().ok());
        let code = after("<Code>").map(|rest| rest.chars().take_while(char::is_ascii_alphabetic));
        let is_whole = matches!(error, object_store::Error::NotSupported { .. })
            || cause.contains("non-partial response");
        match status {
            Some(416) => Self::NoRange,
            Some(status) => Self::Status(status, code.map(|code| code.take(60).collect())),
            None if cause.contains("redirect without LOCATION") => Self::Status(301, None),
            None if is_whole => Self::NoRange,
            None => Self::Other(cause),
        }
    }
}

impl Failure {
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Status(400, Some(code)) => code == "RequestTimeout",
            Self::Status(status, _) => matches!(status, 408 | 429 | 500 | 502..),
            _ => matches!(self, Self::Broken(_) | Self::Silent),
        }
    }

    fn described(&self) -> (Fault, String) {
        match self {
            Self::Status(status, code) => {
                let (fault, meaning) = match (status, code.as_deref()) {
                    (404, Some("NoSuchBucket" | "ContainerNotFound")) => {
                        (Fault::Missing, "the bucket does not exist")
                    }
                    (404, _) => (Fault::Missing, "the file is missing"),
                    (401 | 403, _) | (400, Some("ExpiredToken" | "InvalidToken")) => {
                        (Fault::Refused, "access is denied: check the credentials")
                    }
                    (301, _) | (400, Some("AuthorizationHeaderMalformed")) => (
                        Fault::Other(None),
                        "the bucket is in another region: set region or AWS_REGION",
                    ),
                    _ => (Fault::Other(None), "the store refused the request"),
                };
                let code = code.as_ref().map_or(String::new(), |code| format!(" {code}"));
                (fault, format!("{meaning} (HTTP {status}{code})"))
            }
            Self::Broken(cause) => (Fault::Unreachable, format!("the connection failed ({cause})")),
            Self::Silent => (Fault::Unreachable, "the store did not answer".into()),
            Self::NoRange => {
                let cause = "the server ignores the Range header: download the files, or use another server";
                (Fault::Other(None), cause.into())
            }
            Self::Other(cause) => (Fault::Other(None), format!("the request failed ({cause})")),
            Self::GivenUp(latest, time) => {
                let (cause, seconds) = (latest.described().1, time.as_secs_f64());
                (
                    Fault::Unreachable,
                    format!("{cause}, and retries for {seconds:.1} s did not help"),
                )
            }
        }
    }

    pub fn explained(&self, url: &Url, settings: &Settings) -> Error {
        let (fault, mut cause) = self.described();
        if url.service == Service::S3 && !settings.has_s3_credentials() {
            cause = format!("{cause}. {NO_KEYS}");
        }
        Error::Read {
            fault,
            cause: settings.without_secrets(&cause),
            location: url.location.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::client::HttpErrorKind;

    use super::*;
    use crate::testing::options;

    fn failure(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Failure {
        object_store::Error::Generic { store: "test", source: cause.into() }.into()
    }

    #[test]
    fn a_status_decides_the_fault_and_whether_to_ask_again() {
        let other = Fault::Other(None);
        for (status, code, may_pass, fault, words) in [
            (404, "NoSuchKey", false, Fault::Missing, "the file is missing"),
            (404, "NoSuchBucket", false, Fault::Missing, "the bucket does not exist"),
            (403, "AccessDenied", false, Fault::Refused, "access is denied"),
            (400, "ExpiredToken", false, Fault::Refused, "access is denied"),
            (301, "PermanentRedirect", false, other, "in another region"),
            (416, "InvalidRange", false, other, "ignores the Range header"),
            (501, "NotImplemented", false, other, "(HTTP 501 NotImplemented)"),
            (400, "RequestTimeout", true, other, "(HTTP 400 RequestTimeout)"),
            (429, "TooMany", true, other, "(HTTP 429 TooMany)"),
            (503, "SlowDown", true, other, "(HTTP 503 SlowDown)"),
        ] {
            let failure =
                failure(format!("status code: {status}: <Code>{code}</Code><Key>hush</Key>"));
            let (found, cause) = failure.described();
            assert_eq!((failure.may_pass(), found), (may_pass, fault), "{cause}");
            assert!(cause.contains(words) && !cause.contains("hush"), "{cause}");
        }
    }

    #[test]
    fn a_broken_connection_may_pass_and_its_url_is_not_shown() {
        let cause = std::io::Error::other("reset for url (http://b/a?signature=hush)");
        let failure = failure(HttpError::new(HttpErrorKind::Request, cause));
        assert!(failure.may_pass());
        assert_eq!(
            failure.described(),
            (Fault::Unreachable, "the connection failed (reset)".into())
        );
    }

    #[test]
    fn an_explanation_hides_secrets_and_says_if_keys_are_missing() {
        let location = std::path::Path::new("s3://b/a").into();
        let explained = |pairs| {
            let settings = Settings::new(options(pairs), false).unwrap();
            failure("hush is wrong")
                .explained(&Url::parse(&location).unwrap(), &settings)
                .to_string()
        };
        assert_eq!(explained(&[("access_key_id", "hush")]), "the request failed (*** is wrong)");
        assert!(explained(&[]).ends_with(NO_KEYS));
    }
}
