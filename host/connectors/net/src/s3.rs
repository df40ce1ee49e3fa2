//! The settings of an S3 client.

use std::time::Duration;

use async_trait::async_trait;
use millrace_model::{Confinement, Diagnostic, Key, OptionKind, Options, Spec};
use object_store::aws::AmazonS3Builder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, RetryConfig};
use reqwest::Url;

use crate::{Http, plain_url};

/// Adds the `keys` of [`s3`] to a connector's spec.
pub fn with_s3_keys(spec: Spec, keys: &[&'static str; 5]) -> Spec {
    let [endpoint, region, access_key, secret_key, path_style] = *keys;
    spec.with(OptionKind::Address, &[endpoint])
        .with(OptionKind::Plain, &[region])
        .with(OptionKind::Secret, &[access_key, secret_key])
        .with_typed(&[&Key::flag(path_style)])
}

/// `keys` name the endpoint, the region, the access key, the secret key, and whether the bucket is in the path.
pub fn s3(options: &Options, keys: &[&str; 5]) -> Result<AmazonS3Builder, Diagnostic> {
    let [endpoint, region, access_key, secret_key, path_style] = *keys;
    let retry = RetryConfig {
        max_retries: 5,
        retry_timeout: Duration::from_secs(60),
        ..RetryConfig::default()
    };
    let mut builder = AmazonS3Builder::from_env().with_retry(retry);
    if let Some(url) =
        options.parse(endpoint, "a URL such as `https://s3.example.com`", |text| {
            plain_url(text).map(|_| text.to_owned())
        })?
    {
        builder = builder.with_allow_http(url.starts_with("http://")).with_endpoint(url);
    }
    let is_region = |text: &str| text.chars().all(|c| c.is_ascii_graphic());
    if let Some(region) = options.parse(region, "a region such as `eu-west-1`", |text| {
        is_region(text).then(|| text.to_owned())
    })? {
        builder = builder.with_region(region);
    }
    if Confinement::current().is_some() {
        builder = builder.with_http_connector(Confined);
    }
    // Without keys, a tenant would act in the machine's own role.
    if options.get(access_key).or(options.get(secret_key)).is_some()
        || Confinement::current().is_some()
    {
        let (key, secret) = (options.required(access_key)?, options.required(secret_key)?);
        builder = builder
            .with_access_key_id(key.value.trim())
            .with_secret_access_key(secret.value.trim());
    }
    if let Some(in_path) = options.flag(path_style)? {
        builder = builder.with_virtual_hosted_style_request(!in_path);
    }
    Ok(builder)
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
