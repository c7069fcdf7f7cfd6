//! Why a request failed, in our own words. A store's may hold keys, tokens and signatures.

use std::error::Error as StdError;

use object_store::client::HttpError;

use super::settings::Settings;
use super::url::Url;
use crate::error::{Error, Fault};
use crate::io::retries::Outlook;

const BUSY: [&str; 3] = ["RequestTimeout", "SlowDown", "Throttling"];
const UNKNOWN_KEYS: [&str; 3] = ["InvalidAccessKeyId", "InvalidToken", "InvalidTokenId"];
const EXPIRED: [&str; 2] = ["ExpiredToken", "TokenRefreshRequired"];

#[derive(Clone)]
pub(super) enum Failure {
    /// An HTTP status, and the store's name for the error if it gave one.
    Status(u16, Option<String>),
    /// The connection failed, or broke.
    Broken(String),
    Silent,
    /// The answer was not the range that was asked for.
    NoRange,
    NoListing,
    /// There are no keys that work.
    Keys(String, Outlook),
    /// The request was refused, and there are newer keys to try.
    OldKeys,
    Settings(Error),
    Other(String),
}

/// What a connection gives for a whole answer to a request for a range.
#[derive(Debug, thiserror::Error)]
#[error("not a range")]
pub(super) struct NotARange;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Settings(error)
    }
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
        if innermost(&error).is::<NotARange>() {
            return Self::NoRange;
        }
        if causes(&error).any(|error| error.is::<HttpError>()) {
            return Self::Broken(cause.split(" for url").next().unwrap_or_default().into());
        }
        // The library's type for a status is private, so only its text tells.
        let after = |mark| cause.split_once(mark).map(|(_, rest)| rest);
        let status = after("status code: ").and_then(|rest| rest.get(..3)?.parse().ok());
        let code = after("<Code>").map(|rest| rest.chars().take_while(char::is_ascii_alphabetic));
        let is_another_range = cause.starts_with("Requested ") || cause.contains("Content-Range");
        match status {
            Some(status) => Self::Status(status, code.map(|code| code.take(60).collect())),
            None if cause.contains("redirect without LOCATION") => Self::Status(301, None),
            None if is_another_range => Self::NoRange,
            None => Self::Other(cause),
        }
    }
}

impl Failure {
    pub fn outlook(&self) -> Outlook {
        match self {
            Self::Status(400, Some(code)) if BUSY.contains(&&**code) => Outlook::Passing,
            Self::Status(408 | 429 | 500 | 502.., _) => Outlook::Passing,
            Self::Broken(_) | Self::Silent | Self::NoRange | Self::NoListing => Outlook::Doubtful,
            Self::Keys(_, outlook) => *outlook,
            _ => Outlook::Lasting,
        }
    }

    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Status(..)) && self.described().0 == Fault::Refused
    }

    pub fn is_expiry(&self) -> bool {
        matches!(self, Self::Status(400 | 403, Some(code)) if EXPIRED.contains(&&**code))
    }

    /// It is also how some stores answer for temporary keys that have expired.
    pub fn is_of_unknown_keys(&self) -> bool {
        matches!(self, Self::Status(_, Some(code)) if UNKNOWN_KEYS.contains(&&**code))
    }

    /// A refusal, with where the keys came from.
    pub fn of_keys(&self, origin: &str, outlook: Outlook) -> Self {
        Self::Keys(format!("{}. The keys came from {origin}", self.described().1), outlook)
    }

    fn described(&self) -> (Fault, String) {
        match self {
            Self::Status(status, code) => {
                let (fault, meaning) = match (status, code.as_deref()) {
                    (404, Some("NoSuchBucket" | "ContainerNotFound")) => {
                        (Fault::Missing, "the bucket does not exist")
                    }
                    (404, _) => (Fault::Missing, "the file is missing"),
                    _ if self.is_expiry() => (Fault::Refused, "the credentials have expired"),
                    (403, Some("RequestTimeTooSkewed")) => {
                        (Fault::Other(None), "this machine's clock is too far from the store's")
                    }
                    (401 | 403, _) | (400, Some("InvalidToken" | "InvalidTokenId")) => {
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
                let cause = "the server ignores the Range header, or sent an error page";
                (Fault::Other(None), cause.into())
            }
            Self::NoListing => (Fault::Other(None), "the server's answer is not a listing".into()),
            Self::Keys(cause, _) => (Fault::Refused, cause.clone()),
            Self::OldKeys => (Fault::Refused, "the keys have been replaced".into()),
            Self::Settings(error) => (Fault::Other(None), error.to_string()),
            Self::Other(cause) => (Fault::Other(None), format!("the request failed ({cause})")),
        }
    }

    pub fn explained(self, url: &Url, settings: &Settings) -> Error {
        if let Self::Settings(error) = self {
            return error;
        }
        let (fault, cause) = self.described();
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
    use crate::testing::settings;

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
            (400, "ExpiredToken", false, Fault::Refused, "have expired"),
            (301, "PermanentRedirect", false, other, "in another region"),
            (403, "RequestTimeTooSkewed", false, other, "clock"),
            (501, "NotImplemented", false, other, "(HTTP 501 NotImplemented)"),
            (400, "RequestTimeout", true, other, "(HTTP 400 RequestTimeout)"),
            (429, "TooMany", true, other, "(HTTP 429 TooMany)"),
            (503, "SlowDown", true, other, "(HTTP 503 SlowDown)"),
        ] {
            let failure =
                failure(format!("status code: {status}: <Code>{code}</Code><Key>hush</Key>"));
            let (found, cause) = failure.described();
            assert_eq!(
                (failure.outlook() == Outlook::Passing, found),
                (may_pass, fault),
                "{cause}"
            );
            assert!(cause.contains(words) && !cause.contains("hush"), "{cause}");
        }
    }

    #[test]
    fn a_broken_connection_may_pass_and_its_url_is_not_shown() {
        let cause = std::io::Error::other("reset for url (http://b/a?signature=hush)");
        let failure = failure(HttpError::new(HttpErrorKind::Request, cause));
        assert_eq!(failure.outlook(), Outlook::Doubtful);
        assert_eq!(
            failure.described(),
            (Fault::Unreachable, "the connection failed (reset)".into())
        );
    }

    #[test]
    fn an_explanation_hides_secrets() {
        let location = std::path::Path::new("s3://b/a").into();
        let settings = settings(&[("access_key_id", "hush")], &[]).unwrap();
        let error = failure("hush is wrong").explained(&Url::parse(&location).unwrap(), &settings);
        assert_eq!(error.to_string(), "the request failed (*** is wrong)");
    }
}
