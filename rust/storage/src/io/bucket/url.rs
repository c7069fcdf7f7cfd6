//! A location that names an object in a bucket, or on a web server.

use object_store::path::Path;

use crate::error::{Error, Location, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Service {
    S3,
    Google,
    Azure,
    Http,
}

const SCHEMES: [(&str, Service); 5] = [
    ("s3://", Service::S3),
    ("gs://", Service::Google),
    ("az://", Service::Azure),
    ("http://", Service::Http),
    ("https://", Service::Http),
];

pub(crate) struct Url<'a> {
    pub(super) location: &'a Location,
    pub(super) service: Service,
    /// The scheme, and the bucket or the host.
    pub(super) root: &'a str,
    pub(super) key: Path,
}

fn scheme_of(location: &Location) -> Option<(&str, usize, Service)> {
    let text = location.to_str()?;
    let found = SCHEMES.iter().find(|(scheme, _)| text.starts_with(scheme));
    found.map(|&(scheme, service)| (text, scheme.len(), service))
}

impl<'a> Url<'a> {
    pub fn is_one(location: &Location) -> bool {
        scheme_of(location).is_some()
    }

    pub fn parse(location: &'a Location) -> Result<Self> {
        let refusal =
            |cause| Error::invalid(format!("{} is not a usable URL: {cause}", location.display()));
        let (text, start, service) =
            scheme_of(location).ok_or_else(|| refusal("its scheme is unknown"))?;
        let (root, key) =
            text.split_at(text[start..].find('/').map_or(text.len(), |at| start + at));
        let (name, is_port) =
            (&root[start..], |letter| service == Service::Http && ":[]".contains(letter));
        if name.is_empty() || !name.chars().all(|letter| is_for_a_host(letter) || is_port(letter)) {
            return Err(refusal("it does not start with the name of one bucket or host"));
        }
        // A bucket's key is taken as it is written. HTTP's is percent-encoded.
        let key =
            if service == Service::Http { Path::from_url_path(key) } else { Path::parse(key) };
        let key =
            key.map_err(|_| refusal("it has //, a folder . or .., or a control character"))?;
        Ok(Self { location, service, root, key })
    }
}

pub(super) fn is_for_a_host(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "._-".contains(letter)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_fails;

    fn location(text: &str) -> Location {
        std::path::Path::new(text).into()
    }

    #[test]
    fn a_url_has_a_service_a_root_and_a_key() {
        for (text, service, root, key) in [
            ("s3://my.bucket/a/b%20c", Service::S3, "s3://my.bucket", "a/b%20c"),
            ("gs://b", Service::Google, "gs://b", ""),
            ("az://b/folder/", Service::Azure, "az://b", "folder"),
            ("http://127.0.0.1:80/a/b%20c", Service::Http, "http://127.0.0.1:80", "a/b c"),
            ("https://[::1]/a", Service::Http, "https://[::1]", "a"),
        ] {
            let location = location(text);
            let url = Url::parse(&location).unwrap();
            assert!(Url::is_one(&location) && url.service == service, "{text}");
            assert_eq!((url.root, url.key.as_ref()), (root, key));
        }
    }

    #[test]
    fn a_malformed_url_is_refused() {
        for text in ["/data/a", "ftp://b/a", "s3:/b/a"] {
            assert!(!Url::is_one(&location(text)));
            assert_fails(Url::parse(&location(text)), "its scheme is unknown");
        }
        for text in ["s3:///a", "s3://b:1/a", "http://user@b/a"] {
            assert_fails(Url::parse(&location(text)), "the name of one bucket or host");
        }
        for text in ["s3://b/a//c", "s3://b/../c", "gs://b/a\n"] {
            assert_fails(Url::parse(&location(text)), "it has //, a folder . or ..");
        }
    }
}
