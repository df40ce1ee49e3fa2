//! Drives the real engine against a source and sinks in memory, from one seed.
//!
//! The seed picks a pipeline, the application's transactions and DDL, the numbers of workers, and at
//! which calls to a connector a request is lost, a reply is lost or the process dies. The runtime has
//! one thread and a simulated clock, so a seed always runs the same way. At the end every target
//! must equal what a model derives from the source's tables.

mod chunks;
mod database;
mod foreign_keys;
mod history;
mod network;
mod rows;
mod scenario;
mod sink;
mod source;
mod store;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use database::Database;
use millrace_engine::{BackfillRequest, Connections, Job, Metrics, Purpose, Request, Restarts};
use millrace_model::{Delivery, ErrorKind, Sink, Spec, Worker};
use millrace_plan::Pipeline;
use network::{Dice, Network};
use scenario::Scenario;
use sink::MemorySink;
use source::{MemorySource, Offset};
use store::Store;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// What outlasts the job's processes.
struct World {
    dice: Dice,
    scenario: Scenario,
    database: Mutex<Database>,
    stores: Vec<Arc<Mutex<Store>>>,
}

/// Fails if the job stops although nothing is wrong with its input, or if a target ends up wrong.
pub fn simulate(seed: u64) -> Result<()> {
    Spec::install(vec![Spec::new("memory").with_positions::<Offset>()]);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    let dice = Dice::new(seed);
    let scenario = Scenario::new(&dice, seed);
    let stores =
        scenario.sinks.iter().map(|&delivery| Arc::new(Mutex::new(Store::new(delivery)))).collect();
    let world = Arc::new(World {
        database: Database::new(&scenario, &dice).into(),
        dice,
        scenario,
        stores,
    });
    let run = async {
        timeout(Duration::from_secs(3600), run_and_check(&world))
            .await
            .context("the job does not end")?
    };
    LocalSet::new().block_on(&runtime, run).with_context(|| {
        let history = world.database.lock().unwrap().history();
        format!("seed {seed}, with {:?} and the log\n{history}", world.scenario)
    })
}

async fn run_and_check(world: &Arc<World>) -> Result<()> {
    let dice = &world.dice;
    let worker_count = || if world.scenario.has_workers { 1 + dice.below(3) as u32 } else { 1 };
    for phases_left in (0..=dice.below(3)).rev() {
        let pipeline = world.scenario.pipeline("STREAMING", phases_left)?;
        let (stop, mut workers) = (CancellationToken::new(), JoinSet::new());
        for worker in (Worker { index: 0, count: worker_count() }).group() {
            workers.spawn_local(keep_running(
                world.clone(),
                pipeline.clone(),
                worker,
                stop.clone(),
            ));
        }
        for _ in 0..dice.below(20) {
            sleep(Duration::from_millis(dice.below(300) as u64)).await;
            world.database.lock().unwrap().change(dice);
            if world.scenario.has_requests && dice.one_in(6) {
                ask_for_backfill(world, &pipeline).await;
            }
        }
        // The workers are told to stop, or are killed wherever they stand.
        if dice.one_in(2) {
            stop.cancel();
        } else {
            workers.abort_all();
        }
        while let Some(ended) = workers.join_next().await {
            match ended {
                Err(error) => ensure!(error.is_cancelled(), error),
                Ok(result) => result?,
            }
        }
        (0..dice.below(4)).for_each(|_| world.database.lock().unwrap().change(dice));
    }
    let (pipeline, stop) = (world.scenario.pipeline("BATCH", 0)?, CancellationToken::new());
    for worker in (Worker { index: 0, count: worker_count() }).group() {
        let request = Request { worker, ..Request::default() };
        run_process(world, &pipeline, request, &Network::new(world.clone(), 0), &stop).await?;
    }
    let expected = world.scenario.expected_targets(&world.database.lock().unwrap());
    for (index, store) in world.stores.iter().enumerate() {
        let (delivery, mut actual) =
            (world.scenario.sinks[index], store.lock().unwrap().contents());
        if world.scenario.keeps_history && delivery != Delivery::Append {
            let database = world.database.lock().unwrap();
            history::check(&actual, &database, &world.scenario, delivery)
                .with_context(|| format!("in sink {index}"))?;
            actual = history::open_versions(actual, &database);
        }
        ensure!(actual == expected, "sink {index} has\n{actual:?}\nand should have\n{expected:?}");
        if let Some(repeat) =
            store.lock().unwrap().first_repeat().filter(|_| world.scenario.copies_once)
        {
            bail!("sink {index} has {repeat}");
        }
    }
    Ok(())
}

/// Starts a new process for the worker whenever one has died, as a supervisor would.
async fn keep_running(
    world: Arc<World>,
    pipeline: Arc<Pipeline>,
    worker: Worker,
    stop: CancellationToken,
) -> Result<()> {
    while !stop.is_cancelled() {
        let network = Network::new(world.clone(), world.scenario.calls_per_fault);
        let mut request = Request { worker, ..Request::default() };
        if world.scenario.has_resnapshots && world.dice.one_in(3) {
            request
                .resnapshot
                .push(world.dice.pick(&["app.a", "app.b", "shard_0.t", "all"]).into());
        }
        let process = run_process(&world, &pipeline, request, &network, &stop);
        if let Some(Err(error)) = network.has_crashed.run_until_cancelled(process).await {
            let is_expected =
                matches!(ErrorKind::of(&error), ErrorKind::Retryable | ErrorKind::Interrupted);
            ensure!(is_expected, error.context(format!("worker {worker} has stopped")));
        }
    }
    Ok(())
}

/// What `millrace backfill` does first. It may fail, as when DDL comes in its way.
async fn ask_for_backfill(world: &Arc<World>, pipeline: &Arc<Pipeline>) {
    let request = Request { purpose: Purpose::Inspect, ..Request::default() };
    let tables = world.dice.pick(&[&["app.a"][..], &["app.b"], &["shard_1.t"], &[]]);
    let ask = async {
        let job = plan(world, pipeline, &request, &Network::new(world.clone(), 0), Arc::default())
            .await?;
        BackfillRequest::new(job, &Vec::from_iter(tables.iter().map(ToString::to_string)))?
            .post()
            .await
    };
    let _ = ask.await;
}

/// What `millrace run` does.
async fn run_process(
    world: &Arc<World>,
    pipeline: &Arc<Pipeline>,
    request: Request,
    network: &Network,
    stop: &CancellationToken,
) -> Result<()> {
    let metrics = Arc::<Metrics>::default();
    let plan =
        async |request: &Request| plan(world, pipeline, request, network, metrics.clone()).await;
    let restarts = Restarts::new(pipeline, request.role, stop);
    restarts.run(request, &metrics, plan, async |job| job.run(stop).await.map(drop)).await
}

async fn plan(
    world: &World,
    pipeline: &Arc<Pipeline>,
    request: &Request,
    network: &Network,
    metrics: Arc<Metrics>,
) -> Result<Job> {
    let connect = |(index, store): (usize, &Arc<Mutex<Store>>)| {
        Box::new(MemorySink::new(index, store.clone(), network.clone())) as Box<dyn Sink>
    };
    let connections = Connections {
        source: Box::new(MemorySource::new(network.clone())),
        sinks: world.stores.iter().enumerate().map(connect).collect(),
        components: Arc::default(),
        folder: std::env::temp_dir(),
    };
    Job::plan(pipeline.clone(), "simulated", request, connections, metrics).await
}
