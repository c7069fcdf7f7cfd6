//! What S3's settings mean: where the keys come from, and where a bucket is.

use std::ffi::OsString;
use std::net::IpAddr;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};

use super::botocore::Helper;
use super::login::{Given, Login, Signer};
use super::settings::{CA_BUNDLE, PROFILE, Settings, checked, is_plain, is_true, layered};
use super::url::Url;
use crate::error::{Error, Result};

type Pairs<'a> = Vec<(Key, &'a str)>;

const KEYS: [Key; 3] = [Key::AccessKeyId, Key::SecretAccessKey, Key::Token];
/// The later of each wins.
const ENDPOINTS: [Key; 2] = [Key::Endpoint, Key::S3Endpoint];
const REGIONS: [Key; 2] = [Key::DefaultRegion, Key::Region];
/// These name a source of keys, and botocore knows them as variables.
const SOURCES: [Key; 4] = [
    Key::WebIdentityTokenFile,
    Key::RoleArn,
    Key::ContainerCredentialsRelativeUri,
    Key::ContainerCredentialsFullUri,
];
const OF_SOURCES: [Key; 3] =
    [Key::RoleSessionName, Key::StsEndpoint, Key::ContainerAuthorizationTokenFile];

fn find<'a>(pairs: &Pairs<'a>, keys: &[Key]) -> Option<&'a str> {
    keys.iter().rev().find_map(|key| Some(pairs.iter().rfind(|(known, _)| known == key)?.1))
}

/// The options alone, and all settings.
fn pairs<'a>(url: &Url, settings: &'a Settings) -> Result<(Pairs<'a>, Pairs<'a>)> {
    let known = "endpoint, region, profile, access_key_id, secret_access_key, skip_signature";
    let options = settings.options(url.root, known, &[PROFILE, CA_BUNDLE])?;
    let mut environment: Pairs = settings.environment("aws_")?;
    if settings.option(PROFILE).or(find(&options, &SOURCES)).is_some() {
        environment.retain(|(key, _)| !KEYS.contains(key));
    }
    // A secret key alone may complete the environment's, but a key's id starts anew.
    if find(&options, &[Key::AccessKeyId]).is_some() {
        environment.retain(|(key, _)| *key != Key::Token);
    }
    Ok((options.clone(), layered(environment, options, &[&ENDPOINTS, &REGIONS])))
}

pub(super) fn login(url: &Url, settings: &Settings) -> Result<Login> {
    let (options, all) = pairs(url, settings)?;
    let is_unsigned = find(&all, &[Key::SkipSignature]).is_some_and(is_true);
    let has_own_keys = find(&options, &KEYS).is_some();
    let given = match KEYS.map(|key| find(&all, &[key]).map(str::to_owned)) {
        _ if is_unsigned => Given::Unsigned,
        [Some(key_id), Some(secret_key), token] => {
            let keys = AwsCredential { key_id, secret_key, token };
            if has_own_keys { Given::Options(keys) } else { Given::Environment(keys) }
        }
        [None, None, _] => Given::Nothing,
        _ => {
            let cause = "has only one of access_key_id and secret_access_key";
            return Err(Error::invalid(format!("{} {cause}: give both", url.root)));
        }
    };
    let profile = settings.option(PROFILE);
    let has_profile =
        settings.has_aws_files || profile.or(settings.variable("aws_profile")).is_some();
    let is_complete =
        (has_own_keys || is_unsigned) && find(&options, &ENDPOINTS).is_some() && profile.is_none();
    let wants_keys = matches!(given, Given::Nothing);

    let mut variables = settings.variables.clone();
    let mut set = |name: &str, value: Option<&str>| {
        if let Some(value) = value {
            variables.push((name.to_uppercase().into(), value.into()));
        }
    };
    for key in SOURCES.into_iter().chain(OF_SOURCES) {
        set(key.as_ref(), find(&options, &[key]));
    }
    set(
        "aws_ec2_metadata_service_endpoint",
        find(&options, &[Key::MetadataEndpoint]).or_else(|| {
            settings
                .variable("aws_ec2_metadata_service_endpoint")
                .or(find(&all, &[Key::MetadataEndpoint]))
        }),
    );
    set("aws_default_region", find(&all, &REGIONS));
    set("aws_ca_bundle", settings.option(CA_BUNDLE));
    if find(&options, &SOURCES).is_some() {
        variables
            .retain(|(name, _)| !KEYS.iter().any(|key| name.eq_ignore_ascii_case(key.as_ref())));
    }
    let arguments = [if wants_keys { "keys" } else { "settings" }, profile.unwrap_or_default()];
    let command = settings.login_command.iter().cloned().chain(arguments.map(OsString::from));
    let helper = Helper { command: command.collect(), variables };
    Ok(Login::new(settings, given, (wants_keys || has_profile && !is_complete).then_some(helper)))
}

pub(super) fn builder(
    url: &Url,
    settings: &Settings,
    signer: &Signer,
) -> Result<(AmazonS3Builder, Vec<(Key, String)>)> {
    let (all, profile) = (pairs(url, settings)?.1, signer.profile());
    let of_profile = |name, value: &Option<String>| {
        value.as_deref().map(|value| checked(name, value).map(str::to_owned)).transpose()
    };
    let region = find(&all, &REGIONS)
        .map(str::to_owned)
        .or(of_profile("the profile's region", &profile.region)?);
    let endpoint = find(&all, &ENDPOINTS).map(str::to_owned);
    let mut endpoint = endpoint.or(of_profile("the profile's endpoint_url", &profile.endpoint)?);
    let style = find(&all, &[Key::VirtualHostedStyleRequest]).map(is_true);
    let mut is_in_host = style.unwrap_or(profile.is_virtual_hosted);
    if let Some(endpoint) = endpoint.as_mut().filter(|_| is_in_host) {
        *endpoint = with_bucket(endpoint, &url.root["s3://".len()..], style.is_some())?;
    }
    // A name with a dot fits no certificate of AWS's.
    is_in_host &= endpoint.is_some() || !url.root.contains('.');

    let builder = AmazonS3Builder::new()
        .with_allow_http(endpoint.as_deref().is_some_and(is_plain))
        .with_credentials(signer.provider());
    let settled = [
        (Key::Region, region),
        (Key::S3Endpoint, endpoint),
        (Key::VirtualHostedStyleRequest, Some(is_in_host.to_string())),
    ];
    let settled = settled.into_iter().filter_map(|(key, value)| Some((key, value?)));
    Ok((
        builder,
        all.into_iter().map(|(key, value)| (key, value.to_owned())).chain(settled).collect(),
    ))
}

/// Under virtual-hosted addressing the library takes an endpoint as the bucket's own, and never
/// looks at the URL's bucket. Its users write such endpoints, so one `may_have_it` already.
fn with_bucket(endpoint: &str, bucket: &str, may_have_it: bool) -> Result<String> {
    let endpoint = endpoint.trim_end_matches('/');
    let (scheme, rest) = endpoint.split_once("://").unwrap_or_default();
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host = authority.split(':').next().unwrap_or_default();
    let has_it = match path {
        "" => host.strip_prefix(bucket).is_some_and(|rest| rest.starts_with('.')),
        _ => path == bucket,
    };
    if has_it && may_have_it {
        Ok(endpoint.into())
    } else if !path.is_empty() {
        Err(Error::invalid(format!(
            "the endpoint has a path, so virtual-hosted addressing would not reach s3://{bucket}: \
             leave out the path, or virtual_hosted_style_request"
        )))
    } else if host.starts_with('[') || host.parse::<IpAddr>().is_ok() {
        Ok(format!("{endpoint}/{bucket}"))
    } else {
        Ok(format!("{scheme}://{bucket}.{authority}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_fails;

    #[test]
    fn a_virtual_hosted_endpoint_leads_to_the_urls_bucket() {
        for (endpoint, may_have_it, expected) in [
            ("https://store.test/", true, "https://web.store.test"),
            ("https://web.store.test:8", true, "https://web.store.test:8"),
            ("https://web.store.test", false, "https://web.web.store.test"),
            ("https://books.store.test", true, "https://web.books.store.test"),
            ("https://web2.store.test", true, "https://web.web2.store.test"),
            ("http://127.0.0.1:9", true, "http://127.0.0.1:9/web"),
            ("http://[::1]:9", true, "http://[::1]:9/web"),
            ("http://127.0.0.1:9/web", true, "http://127.0.0.1:9/web"),
        ] {
            assert_eq!(with_bucket(endpoint, "web", may_have_it).unwrap(), expected);
        }
        assert_fails(with_bucket("http://127.0.0.1:9/books", "web", true), "has a path");
    }
}
