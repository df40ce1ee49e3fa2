//! A run, and what is kept of it.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use millrace_model::{RunOverrides, StartPosition};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::Activity;
use crate::error::{ApiError, Problem, Result};
use crate::records::{Mode, record};

const MOST_LINES: usize = 1000;
const MOST_SAMPLES: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Queued,
    Running,
    /// It has committed and stopped, and goes on when it is resumed.
    Paused,
    Finished,
    Failed,
    Canceled,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    #[default]
    Run,
    Verify,
    /// `verify --repair`.
    Repair,
    /// Tries the rejected rows again.
    Retry,
    /// `backfill --wait`.
    Backfill,
    /// `drop-slot`.
    #[serde(rename = "drop-slot")]
    DropSlot,
}

impl Action {
    /// Whether it can take place while its pipeline has a streaming run in this state.
    pub(crate) fn goes_beside(self, stream: State) -> bool {
        match self {
            Action::Verify | Action::Repair => true,
            // With no job to ask, these would apply the log themselves.
            Action::Backfill | Action::Retry => stream != State::Paused,
            Action::Run | Action::DropSlot => false,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum HiddenValues {
    Purge,
    Keep,
}

/// All but `pipeline`, `action`, `tables` and `limit` are the flags of `millrace run`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RunRequest {
    #[schema(required)]
    pub(crate) pipeline: String,
    pub(crate) action: Action,
    pub(crate) from: Option<String>,
    pub(crate) to: Option<String>,
    pub(crate) force: bool,
    pub(crate) restart: bool,
    pub(crate) resnapshot: Vec<String>,
    pub(crate) accept_changes: bool,
    pub(crate) hidden_values: Option<HiddenValues>,
    /// For the action `backfill`: source tables as `database.table`; without any, all.
    pub(crate) tables: Vec<String>,
    /// For the actions `verify` and `repair`: how many rows of each table are listed; 100 by default.
    pub(crate) limit: Option<u16>,
}

impl RunRequest {
    pub(crate) fn check(&self) -> Result<()> {
        for place in self.from.iter().chain(&self.to) {
            place
                .parse::<StartPosition>()
                .map_err(|error| ApiError::invalid(format!("`{place:.100}`: {error}")))?;
        }
        if self.action != Action::Backfill && !self.tables.is_empty() {
            return Err(ApiError::invalid("only the action `backfill` takes `tables`"));
        }
        if self.limit.is_some() && !matches!(self.action, Action::Verify | Action::Repair) {
            return Err(ApiError::invalid("only the actions `verify` and `repair` take `limit`"));
        }
        match self.action != Action::Run && !self.flags().is_empty() {
            true => Err(ApiError::invalid("only the action `run` takes flags")),
            false => Ok(()),
        }
    }

    pub(crate) fn flags(&self) -> Vec<String> {
        let switches = [
            (self.force, "--force"),
            (self.restart, "--restart"),
            (self.accept_changes, "--accept-changes"),
            (matches!(self.hidden_values, Some(HiddenValues::Purge)), "--hidden-values=purge"),
            (matches!(self.hidden_values, Some(HiddenValues::Keep)), "--hidden-values=keep"),
        ];
        let switches =
            switches.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.into());
        switches
            .chain(self.from.iter().map(|place| format!("--from={place}")))
            .chain(self.to.iter().map(|place| format!("--to={place}")))
            .chain(self.resnapshot.iter().map(|table| format!("--resnapshot={table}")))
            .collect()
    }

    pub(crate) fn arguments(&self) -> Vec<String> {
        let command: &[&str] = match self.action {
            Action::Run => &["run"],
            Action::Verify => &["verify"],
            Action::Repair => &["verify", "--repair"],
            Action::Retry => &["retry"],
            Action::DropSlot => &["drop-slot"],
            Action::Backfill => &["backfill", "--wait", "--"],
        };
        let words = command.iter().map(|word| (*word).into());
        words
            .chain(self.limit.map(|rows| format!("--limit={rows}")))
            .chain(self.flags())
            .chain(self.tables.iter().cloned())
            .collect()
    }
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Run {
    pub(crate) id: String,
    pub(crate) pipeline: String,
    pub(crate) action: Action,
    pub(crate) state: State,
    /// A token's name and id, or `schedule`.
    pub(crate) started_by: String,
    #[schema(value_type = String)]
    pub(crate) created_at: Timestamp,
    #[schema(value_type = Option<String>)]
    pub(crate) started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>)]
    pub(crate) ended_at: Option<Timestamp>,
    /// How often its process has started.
    pub(crate) attempts: u32,
    /// These two by all its processes. A copy that starts from its beginning counts from there.
    pub(crate) rows_read: u64,
    pub(crate) rows_written: u64,
    pub(crate) error: Option<Problem>,
    /// The version of its pipeline that it runs. None for a run of an earlier release.
    pub(crate) version: Option<u32>,
    /// It has been told to stop, and is committing.
    #[serde(default)]
    pub(crate) is_stopping: bool,
    /// What holds it up.
    pub(crate) waiting: Option<String>,
    /// What a `verify`, `repair` or `retry` has compared and found.
    pub(crate) summary: Option<String>,
    /// Those of `millrace run` that it was asked for with.
    #[serde(default)]
    pub(crate) flags: Vec<String>,
}
record!(Run, "run", id);

/// What a run that has not ended needs to go on.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) id: String,
    pub(crate) request: RunRequest,
    /// These three as they were when the run was asked for, or reloaded.
    #[serde(default)]
    pub(crate) version: Option<u32>,
    pub(crate) text: String,
    pub(crate) components: BTreeMap<String, Vec<String>>,
    #[serde(rename = "amendments")]
    pub(crate) run_overrides: RunOverrides,
    pub(crate) mode: Mode,
    pub(crate) is_canceled: bool,
    #[serde(default)]
    pub(crate) is_paused: bool,
}
record!(Assignment, "assignment", id);

impl Assignment {
    pub(crate) fn is_stream(&self) -> bool {
        (self.request.action, self.mode) == (Action::Run, Mode::Streaming)
    }

    /// Whether a later process goes on from the last commit.
    pub(crate) fn has_checkpoint(&self) -> bool {
        self.request.action == Action::Run && self.mode != Mode::Snapshot
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Trace {
    pub(crate) id: String,
    pub(crate) lines: VecDeque<LogLine>,
    pub(crate) course: Course,
}
record!(Trace, "trace", id);

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Course {
    pub(crate) activity: Activity,
    /// The last 300, about one a second.
    #[schema(value_type = Vec<Sample>)]
    pub(crate) samples: VecDeque<Sample>,
    /// What the command prints with `--json`.
    pub(crate) result: Option<Value>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct Sample {
    #[schema(value_type = String)]
    time: Timestamp,
    rows_read: u64,
    lag_seconds: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(crate) struct LogLine {
    /// From 1.
    pub(crate) number: u64,
    #[schema(value_type = String)]
    time: Timestamp,
    level: String,
    pub(crate) message: String,
    /// It quotes no row and no secret, so the role `read` gets it too.
    #[serde(default)]
    pub(crate) is_public: bool,
}

impl Trace {
    pub(crate) fn log(&mut self, level: &str, message: String, is_public: bool) {
        let number = self.lines.back().map_or(1, |last| last.number + 1);
        self.lines.push_back(LogLine {
            number,
            time: Timestamp::now(),
            level: level.into(),
            message,
            is_public,
        });
        self.lines.drain(..self.lines.len().saturating_sub(MOST_LINES));
    }

    pub(crate) fn note(&mut self, latest: Activity) {
        let Course { activity, samples, .. } = &mut self.course;
        samples.push_back(Sample {
            time: Timestamp::now(),
            rows_read: latest.rows_read,
            lag_seconds: latest.lag_seconds,
        });
        samples.drain(..samples.len().saturating_sub(MOST_SAMPLES));
        *activity = latest;
    }
}

/// The run that a scheduler's request has started. Its name is the request's hash.
#[derive(Serialize, Deserialize)]
pub(crate) struct Refresh {
    pub(crate) request: String,
    pub(crate) run: String,
}
record!(Refresh, "refresh", request);
