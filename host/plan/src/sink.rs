//! A sink's section, as far as it is the same for every connector.

use std::time::Duration;

use millrace_model::{
    Capabilities, Confinement, Delivery, Diagnostic, Location, MOST_SIBLINGS, Options, SaveMode,
    TableId,
};

use crate::policy::{self, Behavior, Policy};
use crate::section::Section;
use millrace_model::Patterns;

pub(crate) const ON_ERROR: &str = "on-error";
pub(crate) const ARCHIVE_RETENTION: &str = "archive-retention";
pub(crate) const APPLY_PARALLELISM: &str = "apply-parallelism";
/// The keys that `overrides` may set.
pub(crate) const TABLE_KEYS: [&str; 9] = [
    "write-mode",
    "save-mode",
    "atomic",
    Capabilities::CUSTOM_SQL,
    Capabilities::CUSTOM_COMMAND,
    "batch-rows",
    "flush-interval",
    "partition-keys",
    APPLY_PARALLELISM,
];

pub struct SinkRule {
    /// Its type, unless the file gives one.
    pub name: String,
    /// Its connector must allow [`crate::Pipeline::SINK_KEYS`] too.
    pub options: Options,
    pub policy: Policy,
    /// A row that is refused goes to the dead-letter file, and does not stop the job.
    pub dead_letters: bool,
    /// How long the archive keeps a table; `None` for ever.
    pub archive_retention: Option<Duration>,
    /// Without patterns, it gets every table.
    pub(crate) tables: Option<Patterns>,
    template: TableSettings,
    pub(crate) overrides: Vec<(Patterns, TableSettings)>,
}

/// How one target is written.
#[derive(Clone, Default)]
pub struct TableSettings {
    /// Without one, a target's rows stay, except those that the job has written and the source has lost.
    pub save_mode: Option<SaveMode>,
    pub is_atomic: bool,
    /// `write-mode` is `history`.
    pub keeps_history: bool,
    pub custom: Option<Custom>,
    pub batch_rows: Option<usize>,
    pub flush_interval: Option<Duration>,
    pub partition_keys: Vec<String>,
    /// How many connections apply its changes; `None` for the one that commits the checkpoint.
    pub apply_parallelism: Option<usize>,
    pub location: Location,
}

/// The user's own SQL or command. Has no `Debug`, because it may hold a secret.
#[derive(Clone)]
pub struct Custom {
    pub key: &'static str,
    pub text: String,
    /// With `${ENV}` unexpanded.
    pub raw: String,
}

/// Whether `on-error` is set, and to `dead-letter`.
pub(crate) fn read_on_error(options: &Options) -> Result<Option<bool>, Diagnostic> {
    options.choice(ON_ERROR, &[("fail", false), ("dead-letter", true)])
}

impl SinkRule {
    pub(crate) fn override_keys() -> Vec<&'static str> {
        [&["tables", "description"][..], &TABLE_KEYS].concat()
    }

    pub(crate) fn read(
        mut section: Section,
        behavior: Option<Behavior>,
        dead_letters: bool,
    ) -> Result<Self, Diagnostic> {
        let tables = section.take_patterns("tables")?;
        let policy = Policy::new(
            behavior,
            section.take_list(policy::INCLUDE)?,
            section.take_list(policy::EXCLUDE)?,
        )?;
        let listed = Section::list("an override", section.take("overrides"), section.file)?;
        let (template, options) = TableSettings::default().overridden(section)?;
        let overrides = listed.into_iter().map(|mut section| {
            section.allow(&Self::override_keys())?;
            let tables =
                section.take_patterns("tables")?.ok_or_else(|| section.missing("tables"))?;
            Ok((tables, template.overridden(section)?.0))
        });
        let overrides = overrides.collect::<Result<Vec<_>, Diagnostic>>()?;
        let kind = options.required("type")?.value.trim().to_lowercase();
        // SQLite's ATTACH and VACUUM INTO reach any file.
        for settings in overrides.iter().map(|(_, settings)| settings).chain([&template]) {
            if settings.custom.is_some() && kind == "sqlite" {
                Confinement::forbid("`custom-sql` in SQLite", settings.location)?;
            }
        }
        let (name, dead_letters) = (
            options.text("name").map_or(kind, String::from),
            read_on_error(&options)?.unwrap_or(dead_letters),
        );
        let archive_retention = options.duration(ARCHIVE_RETENTION)?;
        Ok(SinkRule {
            name,
            options,
            policy,
            dead_letters,
            archive_retention,
            tables,
            template,
            overrides,
        })
    }

    /// Those of the first override that names the target or one of its sources, or else the sink's.
    pub fn settings(&self, target: &TableId, sources: &[TableId]) -> &TableSettings {
        let names = |tables: &Patterns| {
            tables.matches(target) || sources.iter().any(|source| tables.matches(source))
        };
        self.overrides
            .iter()
            .find(|(tables, _)| names(tables))
            .map_or(&self.template, |(_, settings)| settings)
    }

    /// Whether any of its tables may have `write-mode: history`.
    pub fn keeps_history(&self) -> bool {
        self.all_settings().any(|settings| settings.keeps_history)
    }

    /// The most that any of its tables has.
    pub fn apply_parallelism(&self) -> Option<usize> {
        self.all_settings().filter_map(|settings| settings.apply_parallelism).max()
    }

    fn all_settings(&self) -> impl Iterator<Item = &TableSettings> {
        self.overrides.iter().map(|(_, settings)| settings).chain([&self.template])
    }

    /// Refuses what the sink cannot do.
    pub fn check(&self, capabilities: Capabilities, has_catalog: bool) -> Result<(), Diagnostic> {
        let save_modes = SaveMode::ALL.into_iter().filter(|mode| match mode {
            SaveMode::KeepSchemaAndData => true,
            SaveMode::CustomProcessing => capabilities.custom_key.is_some(),
            _ => has_catalog,
        });
        let save_modes = Vec::from_iter(save_modes);
        let retention = self.options.get(ARCHIVE_RETENTION);
        if let Some(idle) = retention.filter(|_| capabilities.delivery == Delivery::Append) {
            return Err(
                idle.invalid("left out for a sink that only appends, and so has no archive")
            );
        }
        let custom_key = capabilities.custom_key.unwrap_or_default();
        for settings in self.all_settings() {
            let modes = Vec::from_iter(save_modes.iter().map(|mode| format!("`{}`", mode.name())));
            let save_mode = settings.save_mode.unwrap_or(SaveMode::KeepSchemaAndData);
            let (what, help) = match &settings.custom {
                _ if !save_modes.contains(&save_mode) => (
                    format!("`save-mode: {}`", save_mode.name()),
                    format!("it has {}", modes.join(", ")),
                ),
                Some(custom) if custom.key != custom_key => {
                    (format!("`{}`", custom.key), format!("it takes `{custom_key}`"))
                }
                _ if settings.keeps_history && capabilities.delivery == Delivery::Append => (
                    "`write-mode: history`".into(),
                    "it is for databases and Iceberg; a change log has every version already"
                        .into(),
                ),
                _ if settings.keeps_history && settings.is_atomic => {
                    ("`atomic` with `write-mode: history`".into(), "remove one of them".into())
                }
                _ if settings.is_atomic && !capabilities.swaps => {
                    ("`atomic`".into(), "it cannot replace a table in one step".into())
                }
                _ if !settings.partition_keys.is_empty() && !capabilities.partitions => {
                    ("`partition-keys`".into(), "they are for files".into())
                }
                _ if settings.apply_parallelism.is_some()
                    && capabilities.parallel_rows.is_none() =>
                {
                    (format!("`{APPLY_PARALLELISM}`"), "it is for MySQL and PostgreSQL".into())
                }
                _ => continue,
            };
            return Err(Diagnostic::new(format!(
                "the sink `{}` does not support {what}",
                self.name
            ))
            .help(help)
            .at(settings.location));
        }
        Ok(())
    }
}

impl TableSettings {
    /// These settings with those that `section` gives, and the section's options.
    fn overridden(&self, mut section: Section) -> Result<(Self, Options), Diagnostic> {
        let partition_keys = section
            .take_list("partition-keys")?
            .map(|keys| keys.into_iter().map(|key| key.value).collect());
        if let Some(location) = section.find(&[Capabilities::CUSTOM_COMMAND]) {
            Confinement::forbid("`custom-command`", location)?;
        }
        // The shell expands a command's variables itself, and takes their values for text.
        let command = section
            .raw(Capabilities::CUSTOM_COMMAND)
            .map(String::from)
            .inspect(|_| drop(section.take(Capabilities::CUSTOM_COMMAND)));
        let raw_sql = section.raw(Capabilities::CUSTOM_SQL).map(String::from);
        let options = section.into_options()?;
        let sql = raw_sql.zip(options.text(Capabilities::CUSTOM_SQL)).map(|(raw, text)| Custom {
            key: Capabilities::CUSTOM_SQL,
            text: text.into(),
            raw,
        });
        let command =
            command.map(|raw| Custom { key: Capabilities::CUSTOM_COMMAND, text: raw.clone(), raw });

        let given_mode = options
            .choice("save-mode", &SaveMode::ALL.map(|mode| (mode.name(), mode)))?
            .or(self.save_mode);
        let save_mode = given_mode.unwrap_or(SaveMode::KeepSchemaAndData);
        let (is_custom, atomic) = (
            save_mode == SaveMode::CustomProcessing,
            options.choice("atomic", &[("true", true), ("false", false)])?,
        );
        let location =
            options.get("save-mode").map_or(options.location(), |setting| setting.location);
        let refuse =
            |message: String, help: &str| Err(Diagnostic::new(message).help(help).at(location));
        if atomic == Some(true) && !save_mode.replaces() {
            return refuse(
                format!("`atomic` has no effect under `save-mode: {}`", save_mode.name()),
                "it is for `drop-schema` and `keep-schema-drop-data`",
            );
        }
        let custom = match (sql, command) {
            (Some(_), Some(_)) => {
                return refuse(
                    "`custom-sql` and `custom-command` are both given".into(),
                    "a database takes the first, and files the second",
                );
            }
            (Some(custom), None) | (None, Some(custom)) if !is_custom => {
                return refuse(
                    format!(
                        "`{}` has no effect under `save-mode: {}`",
                        custom.key,
                        save_mode.name()
                    ),
                    "set `save-mode: custom-processing`",
                );
            }
            (sql, command) => sql.or(command).or(self.custom.clone().filter(|_| is_custom)),
        };
        if is_custom && custom.as_ref().is_none_or(|custom| custom.text.trim().is_empty()) {
            return refuse(
                "`save-mode: custom-processing` has nothing to run".into(),
                "add `custom-sql` for a database, or `custom-command` for files",
            );
        }
        let settings = TableSettings {
            save_mode: given_mode,
            keeps_history: options
                .choice("write-mode", &[("current", false), ("history", true)])?
                .unwrap_or(self.keeps_history),
            is_atomic: atomic.unwrap_or(self.is_atomic) && save_mode.replaces(),
            custom,
            batch_rows: options.number("batch-rows", 1..=u32::MAX as usize)?.or(self.batch_rows),
            flush_interval: options.duration("flush-interval")?.or(self.flush_interval),
            partition_keys: partition_keys.unwrap_or_else(|| self.partition_keys.clone()),
            apply_parallelism: options
                .number(APPLY_PARALLELISM, 1..=MOST_SIBLINGS)?
                .or(self.apply_parallelism)
                .filter(|connections| *connections > 1),
            location,
        };
        Ok((settings, options))
    }
}
