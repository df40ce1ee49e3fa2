//! Whose keys sign a request to AWS.
//!
//! The order is that of AWS's own tools: keys in the pipeline file, keys in the environment, the
//! profile, and then the role of the pod, the container or the machine.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use millrace_model::{Confinement, Diagnostic, Options};
use object_store::aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider};
use object_store::{CredentialProvider, StaticCredentialProvider};
use reqsign_aws_core::{DefaultCredentialProvider, SharedConfig};
use reqsign_core::{Context, OsEnv, ProvideCredential};
use tokio::sync::Mutex;

/// Keys are renewed this long before they expire, so that a request in progress still has them.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// A profile with none of these only gives settings, such as a region.
const IDENTIFYING_KEYS: [&str; 5] =
    ["aws_access_key_id", "role_arn", "sso_session", "sso_start_url", "credential_process"];

#[derive(Clone)]
pub struct AwsIdentity {
    /// `None` leaves it to the S3 client, which knows the environment's keys and the roles.
    provider: Option<AwsCredentialProvider>,
    /// The one that the environment or the profile names.
    pub region: Option<String>,
}

impl AwsIdentity {
    /// They go into headers, which take only printable ASCII.
    pub fn keys(
        key_id: &str,
        secret_key: &str,
        token: Option<&str>,
    ) -> Result<AwsCredential, Diagnostic> {
        let (key_id, secret_key, token) = (key_id.trim(), secret_key.trim(), token.map(str::trim));
        if ![key_id, token.unwrap_or_default()]
            .iter()
            .all(|text| text.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            let refusal = Diagnostic::new(
                "an access key or a session token has a character that none can have",
            );
            return Err(refusal.help("copy it again"));
        }
        Ok(AwsCredential {
            key_id: key_id.into(),
            secret_key: secret_key.into(),
            token: token.map(String::from),
        })
    }

    pub fn of_keys(
        key_id: &str,
        secret_key: &str,
        token: Option<&str>,
    ) -> Result<Self, Diagnostic> {
        let provider = StaticCredentialProvider::new(Self::keys(key_id, secret_key, token)?);
        let region = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(variable);
        Ok(AwsIdentity { provider: Some(Arc::new(provider)), region })
    }

    pub fn renew_by(&mut self, provider: AwsCredentialProvider) {
        self.provider = Some(provider);
    }

    /// `keys` name the options that hold the access key and the secret key.
    pub async fn read(options: &Options, keys: [&str; 2]) -> Result<Self, Diagnostic> {
        // Without keys, a tenant would act in the machine's own role.
        if keys.iter().any(|key| options.get(key).is_some()) || Confinement::current().is_some() {
            let [key_id, secret_key] = keys.map(|key| options.required(key));
            return Self::of_keys(&key_id?.value, &secret_key?.value, None);
        }
        let (context, chosen) = (context(), variable("AWS_PROFILE"));
        let name = chosen.as_deref().unwrap_or("default");
        let profile = SharedConfig::new().with_profile(name).load(&context).await;
        let profile = profile.map_err(|error| unusable(name, &error.to_string()))?;
        let identifies = IDENTIFYING_KEYS.iter().any(|key| profile.get(key).is_some());
        let region = profile.region().map(String::from);
        let is_overruled = variable("AWS_ACCESS_KEY_ID").is_some()
            || chosen.is_none() && variable("AWS_WEB_IDENTITY_TOKEN_FILE").is_some();
        // A mistyped name must not end in the machine's role.
        let is_unknown = name != "default" && !identifies && profile.get("region").is_none();
        let has_capitals =
            IDENTIFYING_KEYS.iter().any(|key| profile.get(&key.to_uppercase()).is_some());
        match () {
            _ if is_overruled => Ok(AwsIdentity { provider: None, region }),
            _ if has_capitals => Err(unusable(name, "its keys must be spelt in lower case")),
            _ if is_unknown => Err(unusable(name, "AWS's files do not have it")),
            _ if !identifies => Ok(AwsIdentity { provider: None, region }),
            _ => {
                let sources = DefaultCredentialProvider::builder().with_profile(name);
                let sources = sources.no_env().no_web_identity().no_ecs().no_imds().build();
                let keys =
                    ProfileKeys { name: name.into(), context, sources, current: None.into() };
                keys.current().await?;
                Ok(AwsIdentity { provider: Some(Arc::new(keys)), region })
            }
        }
    }

    pub(crate) fn give_to(&self, builder: AmazonS3Builder) -> AmazonS3Builder {
        self.provider.iter().cloned().fold(builder, AmazonS3Builder::with_credentials)
    }

    /// For signing requests to another service than S3.
    pub fn provider(&self) -> object_store::Result<AwsCredentialProvider> {
        let client =
            self.give_to(AmazonS3Builder::from_env()).with_bucket_name("unused").build()?;
        Ok(client.credentials().clone())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn context() -> Context {
    Context::new()
        .with_env(OsEnv)
        .with_crypto(reqsign_crypto_rustcrypto::RustCryptoProvider::new())
        .with_file_read(reqsign_file_read_tokio::TokioFileRead)
        .with_command_execute(reqsign_command_execute_tokio::TokioCommandExecute)
        .with_http_send(reqsign_http_send_reqwest::ReqwestHttpSend::default())
}

fn unusable(profile: &str, why: &str) -> Diagnostic {
    Diagnostic::new(format!("cannot use the AWS profile `{profile}`: {why}")).help(
        "check `AWS_PROFILE`, ~/.aws/config and ~/.aws/credentials; after single sign-on has expired, run `aws sso login`",
    )
}

/// A profile's keys, from its file, its role, its single sign-on or its program.
#[derive(Debug)]
struct ProfileKeys {
    name: String,
    context: Context,
    sources: DefaultCredentialProvider,
    /// With when they expire, if they do.
    current: Mutex<Option<(Arc<AwsCredential>, Option<SystemTime>)>>,
}

impl ProfileKeys {
    async fn current(&self) -> Result<Arc<AwsCredential>, Diagnostic> {
        let mut current = self.current.lock().await;
        if let Some((keys, expiry)) = &*current
            && expiry.is_none_or(|expiry| SystemTime::now() + RENEWAL_MARGIN < expiry)
        {
            return Ok(keys.clone());
        }
        let found = self.sources.provide_credential(&self.context).await;
        let found = found.map_err(|error| unusable(&self.name, &error.to_string()))?;
        let found = found.ok_or_else(|| unusable(&self.name, "it gives no keys"))?;
        let token = found.session_token.as_deref();
        let keys =
            Arc::new(AwsIdentity::keys(&found.access_key_id, &found.secret_access_key, token)?);
        *current = Some((keys.clone(), found.expires_in.map(|time| time.as_system_time())));
        Ok(keys)
    }
}

#[async_trait]
impl CredentialProvider for ProfileKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let failure = |error| object_store::Error::Generic { store: "S3", source: Box::new(error) };
        self.current().await.map_err(failure)
    }
}
