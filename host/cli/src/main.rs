//! The `millrace` command. The one place that lists connectors, and the only one that prints.

mod activity;
mod allocator;
mod backfill;
mod catalog;
mod commands;
mod comparison;
mod connectors;
mod cutover;
mod deploy;
mod errors;
mod grid;
mod guest;
mod init;
mod logger;
mod presence;
mod preview;
mod progress;
mod reload;
mod remote;
mod report;
mod retention;
mod running;
mod serve;
mod split;
mod status;
mod verification;
mod watchdog;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: allocator::BySize = allocator::BySize;

/// Copies MySQL and PostgreSQL tables and their changes through WebAssembly transforms and routers into databases and files.
#[derive(Clone, Parser)]
#[command(name = "millrace", version, after_help = EXIT_STATUSES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document on standard output
    #[arg(long, global = true)]
    json: bool,
    /// The job's own folder [default: .millrace/ beside the pipeline file]
    #[arg(long, global = true, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Also log what components write at the debug level
    #[arg(long, short, global = true)]
    verbose: bool,
    /// How log lines are written [default: text, and json for `serve`]
    #[arg(long, global = true, value_name = "FORMAT")]
    log_format: Option<logger::Format>,
}

#[derive(Clone, Subcommand)]
enum Command {
    /// Ask for a source and sinks, look at them, and write a pipeline file
    Init {
        /// The file to write
        #[arg(default_value = "job.yaml")]
        file: PathBuf,
        /// The source's type [default: asked for on a terminal, and otherwise mysql]
        #[arg(long, value_name = "TYPE", value_parser = ["mysql", "postgres"])]
        source: Option<String>,
    },
    #[command(flatten)]
    Job(JobCommand),
    #[command(flatten)]
    Split(split::SplitCommand),
    /// Print what runs a pipeline on a cluster
    #[command(subcommand)]
    Deploy(deploy::Platform),
    /// Start, build, inspect and test components
    #[command(subcommand)]
    Guest(guest::GuestCommand),
    /// Run the multi-tenant server
    Serve(serve::Options),
    #[command(flatten)]
    Remote(remote::RemoteCommand),
    /// Refresh a table through a Flink SQL Gateway or a Millrace server, and wait for the job
    Refresh(remote::refresh::Options),
    /// Print the JSON Schema of the pipeline file, for editors
    Schema,
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = millrace_server::WORKER_COMMAND, hide = true)]
    Worker,
}

#[derive(Clone, Subcommand)]
enum JobCommand {
    /// Check a pipeline and print every target table, without writing anything
    Plan {
        /// The pipeline file
        file: PathBuf,
    },
    /// Show the first rows of every target table, without writing anything
    Preview {
        /// The pipeline file
        file: PathBuf,
        /// Show at most this many rows of each table
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
        rows: u16,
        /// Show instead which columns and rows differ from those of this earlier pipeline file
        #[arg(long, value_name = "OLD")]
        against: Option<PathBuf>,
    },
    /// Create the target tables, copy the rows and apply the log
    Run {
        /// The pipeline file
        file: PathBuf,
        #[command(flatten)]
        options: running::RunOptions,
    },
    /// Have the running job switch to the file and its components as they are now
    Reload {
        /// The pipeline file
        file: PathBuf,
        #[command(flatten)]
        choices: running::Choices,
    },
    /// Have the running job copy tables again beside the log; if none runs, do it now
    Backfill {
        /// The pipeline file
        file: PathBuf,
        /// Source tables [default: all]
        #[arg(value_name = "DB.TABLE")]
        tables: Vec<String>,
        /// Return only once the running job is done with them
        #[arg(long)]
        wait: bool,
    },
    /// Print each table's position and lag, and what the archive holds
    Status {
        /// The pipeline file
        file: PathBuf,
    },
    /// Compare each target with what its sources give
    Verify {
        /// The pipeline file
        file: PathBuf,
        /// Mend the rows that differ
        #[arg(long)]
        repair: bool,
        /// Exit with 3 also if rows were kept or not compared
        #[arg(long)]
        strict: bool,
        /// List at most this many rows of each table
        #[arg(long, value_name = "ROWS", default_value_t = LISTED_ROWS)]
        limit: usize,
    },
    /// Try the rows of the dead-letter file again, as the source has them now
    Retry {
        /// The pipeline file
        file: PathBuf,
    },
    /// Wait for a quiet source, verify, stop the job, and make its MySQL or PostgreSQL tables ready for an application
    Cutover {
        /// The pipeline file
        file: PathBuf,
        #[command(flatten)]
        options: cutover::Options,
    },
    /// Drop the job's replication slots and its publication, so that a PostgreSQL source keeps no more WAL for it
    DropSlot {
        /// The pipeline file
        file: PathBuf,
    },
    /// Merge the small files of each table, also beside a running job
    Compact {
        /// The pipeline file
        file: PathBuf,
        /// Target tables [default: all]
        #[arg(value_name = "DB.TABLE")]
        tables: Vec<String>,
    },
    /// List the databases and tables of the source and of each sink, with views of the tables in files
    Catalog {
        /// The pipeline file
        file: PathBuf,
        /// Only this database; or one table, with its columns
        #[arg(value_name = "DB[.TABLE]")]
        name: Option<String>,
        /// Only `source`, or the sink of this name
        #[arg(long, value_name = "END")]
        only: Option<String>,
        /// Print only the views, as a script for this engine
        #[arg(long, value_name = "ENGINE")]
        views: Option<catalog::Engine>,
    },
    /// Print a SeaTunnel job as a pipeline file, and list what could not be carried over
    Import {
        /// The job, in HOCON or JSON
        file: PathBuf,
    },
}

const LISTED_ROWS: usize = 100;
const EXIT_STATUSES: &str = "Exit status: 0 done, 1 failed while running, 2 refused before anything was written, 3 rows differ.";

fn main() -> ExitCode {
    allocator::share_one_heap();
    millrace_sandbox::compile_if_asked();
    errors::note_panics();
    connectors::install_specs();
    let arguments = Arguments::parse();
    let is_server = matches!(arguments.command, Command::Serve(_));
    let usual_format = if is_server { logger::Format::Json } else { logger::Format::Text };
    logger::install(arguments.verbose, arguments.log_format.unwrap_or(usual_format));
    // Before the runtime has threads, since those inherit what the worker gives up.
    let mut worker_request = matches!(arguments.command, Command::Worker).then(worker::enter);
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but is what the MySQL driver has too"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (mut invocation, json) = (commands::Invocation::new(&arguments), arguments.json);
    let result = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = match &arguments.command {
            Command::Init { file, source } => {
                runtime.block_on(init::execute(file, source.as_deref(), json))
            }
            Command::Schema => {
                report::print(&connectors::json_schema(), true).map(|()| ExitCode::SUCCESS)
            }
            Command::Completions { shell } => print_completions(*shell, json),
            Command::Job(command) => runtime.block_on(invocation.execute(command)),
            Command::Split(command) => runtime.block_on(split::execute(command, &mut invocation)),
            Command::Deploy(platform) => deploy::execute(platform, &mut invocation),
            Command::Guest(command) => runtime.block_on(guest::execute(command, &mut invocation)),
            Command::Serve(options) => runtime.block_on(serve::execute(options.clone(), json)),
            Command::Remote(command) => runtime.block_on(remote::execute(command, &mut invocation)),
            Command::Refresh(options) => {
                runtime.block_on(remote::refresh::execute(options, &mut invocation))
            }
            Command::Worker => {
                runtime.block_on(worker::execute(worker_request.take().context("no request")??))
            }
        };
        // The driver drains a dropped connection's rows in the background, however many are left.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| invocation.fail(&error))
}

fn print_completions(shell: clap_complete::Shell, json: bool) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "millrace", &mut script);
    report::print(&String::from_utf8(script)?, json).map(|()| ExitCode::SUCCESS)
}
