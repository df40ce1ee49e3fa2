//! Makes librdkafka's clients, and keeps their blocking calls off the runtime's threads.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use millrace_model::{Diagnostic, Options};
use rdkafka::admin::AdminClient;
use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::DeliveryResult;
use rdkafka::producer::{BaseProducer, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};

use crate::sasl::Bearer;
use crate::{native, properties};

/// The least time between two requests for a token.
const TOKEN_PAUSE: Duration = Duration::from_secs(1);

/// Keeps what a client reports when it is polled.
#[derive(Default)]
pub(crate) struct Events(Mutex<Reported>);

#[derive(Default)]
pub(crate) struct Reported {
    /// Why the latest connection to a broker has failed.
    pub(crate) broken_connection: Option<String>,
    /// Each broker that the client knows has failed since it was made.
    pub(crate) is_cut_off: bool,
    /// The topic of the first message that could not be delivered, and why.
    pub(crate) undelivered: Option<(String, KafkaError)>,
}

impl Events {
    pub(crate) fn reported(&self) -> MutexGuard<'_, Reported> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientContext for Events {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility} {message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::AllBrokersDown) => self.reported().is_cut_off = true,
            _ => self.reported().broken_connection = Some(reason.into()),
        }
    }
}

impl ConsumerContext for Events {}

impl ProducerContext for Events {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        if let Err((error, message)) = result {
            self.reported()
                .undelivered
                .get_or_insert_with(|| (message.topic().into(), error.clone()));
        }
    }
}

/// A producer, a consumer or an admin client.
pub(crate) trait Kind: FromClientConfigAndContext<Events> + Send + Sync + 'static {
    fn core(&self) -> &Client<Events>;
}

impl Kind for BaseProducer<Events> {
    fn core(&self) -> &Client<Events> {
        self.client()
    }
}

impl Kind for BaseConsumer<Events> {
    fn core(&self) -> &Client<Events> {
        self.client()
    }
}

impl Kind for AdminClient<Events> {
    fn core(&self) -> &Client<Events> {
        self.inner()
    }
}

/// A client that ends on a thread of its own, since that waits for all of the client's threads.
pub(crate) struct Handle<C: Kind>(Option<C>);

impl<C: Kind> Deref for Handle<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0.as_ref().expect("only `drop` takes the client")
    }
}

impl<C: Kind> Drop for Handle<C> {
    fn drop(&mut self) {
        let client = self.0.take();
        // If there is no thread to be had, the client ends here.
        let _ = std::thread::Builder::new().spawn(move || drop(client));
    }
}

impl<C: Kind> Handle<C> {
    /// Makes a call that blocks. Whoever waits for it may give up, as when the job is stopped.
    pub(crate) async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&C) -> T + Send + 'static,
    ) -> Result<T> {
        let handle = self.clone();
        Ok(tokio::task::spawn_blocking(move || call(&handle)).await?)
    }
}

/// How to reach one cluster. Has no `Debug`, because it holds secrets.
pub(crate) struct Clients {
    config: ClientConfig,
    servers: String,
    bearer: Option<Arc<Bearer>>,
}

impl Clients {
    pub(crate) fn new(options: &Options, servers: String) -> Result<Self, Diagnostic> {
        // Started in this way, OpenSSL does not free itself at exit, under clients that are still ending.
        openssl::init();
        let (config, bearer) = properties::connection(options)?;
        Ok(Clients { config, servers, bearer: bearer.map(Arc::new) })
    }

    pub(crate) async fn open<C: Kind>(
        &self,
        settings: impl IntoIterator<Item = (&'static str, impl Into<String>)>,
    ) -> Result<Arc<Handle<C>>> {
        let mut config = self.config.clone();
        settings.into_iter().for_each(|(key, value)| _ = config.set(key, value));
        // Nothing reads the log of an admin client, so it must not pile up.
        config.set_log_level(RDKafkaLogLevel::Emerg);
        let client = config.create_with_context(Events::default()).map_err(unfit)?;
        let client = Arc::new(Handle::<C>(Some(client)));
        if let Some(bearer) = &self.bearer {
            let renews_at = log_in(&client, bearer).await?;
            tokio::spawn(renew_tokens(Arc::downgrade(&client), bearer.clone(), renews_at));
        }
        native::add_brokers(client.core(), &self.servers)?;
        Ok(client)
    }
}

/// The error's own text would repeat a setting's value, which may be a secret.
fn unfit(error: KafkaError) -> Diagnostic {
    let why = match error {
        KafkaError::ClientConfig(_, _, key, _) => format!("its `{key}` is not valid"),
        KafkaError::ClientCreation(why) => why,
        _ => "a setting holds a NUL".into(),
    };
    Diagnostic::new(format!("cannot make a client for Kafka: {why}")).help("check `properties.*`")
}

/// Says when the client needs its next token.
async fn log_in<C: Kind>(client: &Handle<C>, bearer: &Bearer) -> Result<SystemTime> {
    let token = bearer.tokens.token().await?;
    native::set_token(client.core(), &token, &bearer.extensions)?;
    Ok(token.renews_at)
}

async fn renew_tokens<C: Kind>(
    client: Weak<Handle<C>>,
    bearer: Arc<Bearer>,
    mut renews_at: SystemTime,
) {
    loop {
        let wait = renews_at.duration_since(SystemTime::now()).unwrap_or_default();
        tokio::time::sleep(wait.max(TOKEN_PAUSE)).await;
        let Some(client) = client.upgrade() else { return };
        match log_in(&client, &bearer).await {
            Ok(next) => renews_at = next,
            Err(error) => tracing::warn!("cannot renew the token for Kafka: {error:#}"),
        }
    }
}
