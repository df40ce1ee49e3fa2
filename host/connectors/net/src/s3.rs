//! S3 clients, and uploads.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use async_trait::async_trait;
use millrace_model::{Confinement, Diagnostic, Key, OptionKind, Options, Spec};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig, WriteMultipart};
use reqwest::Url;
use tokio::task::block_in_place;

use crate::{AwsIdentity, Http, plain_url};

const LEAST_PART_BYTES: u64 = 8 << 20;
/// S3 takes no more for one object.
const MOST_PARTS: u64 = 10_000;

/// Adds the `keys` of [`S3Settings::read`] to a connector's spec.
pub fn with_s3_keys(spec: Spec, keys: &[&'static str; 5]) -> Spec {
    let [endpoint, region, access_key, secret_key, path_style] = *keys;
    spec.with(OptionKind::Address, &[endpoint])
        .with(OptionKind::Plain, &[region])
        .with(OptionKind::Secret, &[access_key, secret_key])
        .with_typed(&[&Key::flag(path_style)])
        .explained(include_str!("s3_keys.txt"))
}

/// How to reach S3. What is `None` is left to the `AWS_` variables.
#[derive(Clone)]
pub struct S3Settings {
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    /// Whether the bucket's name goes into the path, or else into the host's name.
    pub is_path_style: Option<bool>,
    /// Its error matters only once a bucket is opened.
    pub identity: Result<AwsIdentity, Diagnostic>,
}

impl S3Settings {
    /// `keys` name the endpoint, the region, the access key, the secret key, and whether the bucket is in the path.
    pub async fn read(options: &Options, keys: &[&str; 5]) -> Result<Self, Diagnostic> {
        let [endpoint, region, access_key, secret_key, path_style] = *keys;
        let as_region = |text: &str| Self::is_name(text).then(|| text.to_owned());
        Ok(S3Settings {
            endpoint: options.parse(
                endpoint,
                "a URL such as `https://s3.example.com`",
                plain_url,
            )?,
            region: options.parse(region, "a region such as `eu-west-1`", as_region)?,
            is_path_style: options.flag(path_style)?,
            identity: AwsIdentity::read(options, [access_key, secret_key]).await,
        })
    }

    /// Whether `text` can be a bucket or a region, which both become parts of a host's name.
    pub fn is_name(text: &str) -> bool {
        !text.is_empty()
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    }

    pub fn open(&self, bucket: &str) -> Result<AmazonS3, Diagnostic> {
        let identity = self.identity.as_ref().map_err(Clone::clone)?;
        let retry = RetryConfig {
            max_retries: 5,
            retry_timeout: Duration::from_secs(60),
            ..RetryConfig::default()
        };
        let mut builder = identity
            .give_to(AmazonS3Builder::from_env())
            .with_retry(retry)
            .with_bucket_name(bucket);
        if let Some(region) = self.region.as_ref().or(identity.region.as_ref()) {
            builder = builder.with_region(region);
        }
        if let Some(is_path_style) = self.is_path_style {
            builder = builder.with_virtual_hosted_style_request(!is_path_style);
        }
        let of_environment = || {
            let keys = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
            plain_url(&keys.iter().find_map(|key| builder.get_config_value(key))?)
        };
        let is_in_host = self.is_path_style == Some(false);
        if let Some(endpoint) =
            self.endpoint.clone().or_else(|| of_environment().filter(|_| is_in_host))
        {
            // The client takes an endpoint for the bucket's own, unless it puts the bucket in the path.
            let endpoint = if is_in_host { with_bucket(endpoint, bucket)? } else { endpoint };
            builder = builder.with_allow_http(endpoint.scheme() == "http").with_config(
                AmazonS3ConfigKey::S3Endpoint,
                endpoint.as_str().trim_end_matches('/'),
            );
        }
        if Confinement::current().is_some() {
            builder = builder.with_http_connector(Confined);
        }
        builder.build().map_err(|error| Diagnostic::new(format!("cannot use S3: {error}")))
    }
}

/// An endpoint that starts with the bucket's name is the bucket's own already.
fn with_bucket(mut endpoint: Url, bucket: &str) -> Result<Url, Diagnostic> {
    let refusal = || {
        Diagnostic::new(format!("the bucket `{bucket}` cannot stand before the endpoint's host"))
            .help("give the endpoint a name in place of an address, or set path-style access to `true`")
    };
    let (host, start) = (endpoint.domain().ok_or_else(refusal)?, format!("{bucket}."));
    let host = format!("{start}{}", host.strip_prefix(&start).unwrap_or(host));
    endpoint.set_host(Some(&host)).map_err(|_| refusal())?;
    Ok(endpoint)
}

/// Sends a local file, in parts if it is large.
pub async fn upload(bucket: &dyn ObjectStore, path: &Path, file: File) -> anyhow::Result<()> {
    let size = file.metadata()?.len();
    let part_bytes = LEAST_PART_BYTES.max(size.div_ceil(MOST_PARTS));
    let next_part = || {
        let mut bytes = Vec::new();
        block_in_place(|| (&file).take(part_bytes).read_to_end(&mut bytes)).map(|_| bytes)
    };
    if size <= part_bytes {
        return Ok(bucket.put(path, next_part()?.into()).await.map(drop)?);
    }
    let mut upload =
        WriteMultipart::new_with_chunk_size(bucket.put_multipart(path).await?, part_bytes as usize);
    while let Some(bytes) = Some(next_part()?).filter(|bytes| !bytes.is_empty()) {
        upload.wait_for_capacity(2).await?;
        upload.put(bytes.into());
    }
    Ok(upload.finish().await.map(drop)?)
}

#[derive(Debug)]
struct Confined;

impl HttpConnector for Confined {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Http::new(Duration::from_secs(5), Duration::from_secs(60))))
    }
}

#[async_trait]
impl HttpService for Http {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // Read as the client will read it.
        let url = Url::parse(&request.uri().to_string())
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        let client = self
            .client(&url)
            .await
            .map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        client.call(request).await
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_virtual_host_has_the_bucket_once() {
        let host = |endpoint: &str| {
            super::with_bucket(endpoint.parse().unwrap(), "lake").map(String::from).ok()
        };
        let expected = Some("https://lake.s3.example.com:9000/".to_owned());
        assert_eq!(host("https://s3.example.com:9000"), expected);
        assert_eq!(host("https://lake.s3.example.com:9000"), expected);
        assert_eq!(host("http://10.0.0.1"), None);
    }
}
