//! Where a job without progress starts: `scan.startup.*`.

use millrace_model::{Diagnostic, Options, StartPosition};

pub(crate) const FILE: &str = "scan.startup.specific-offset.file";
pub(crate) const OFFSET: &str = "scan.startup.specific-offset.pos";
pub(crate) const GTIDS: &str = "scan.startup.specific-offset.gtid-set";
pub(crate) const TIME: &str = "scan.startup.timestamp-millis";

#[derive(Clone, Debug, PartialEq)]
pub enum Startup {
    /// Copies the tables, and reads no log.
    Snapshot,
    /// Copies the tables, then reads the log.
    Initial,
    /// Reads the log only.
    At(StartPosition),
}

impl Startup {
    pub(crate) const MODES: [&str; 7] = [
        "initial",
        "snapshot",
        "earliest-offset",
        "latest-offset",
        "specific-offset",
        "timestamp",
        "committed-offset",
    ];

    pub(crate) fn read(source: &Options) -> Result<Self, Diagnostic> {
        let mode = source
            .choice("scan.startup.mode", &Self::MODES.map(|mode| (mode, mode)))?
            .unwrap_or("initial");
        let offset = "specific-offset";
        for (key, needs) in [(FILE, offset), (OFFSET, offset), (GTIDS, offset), (TIME, "timestamp")]
        {
            if let Some(idle) = source.get(key).filter(|_| mode != needs) {
                return Err(Diagnostic::new(format!("`{key}` has no effect in the mode `{mode}`"))
                    .help(format!("set `scan.startup.mode: {needs}`"))
                    .at(idle.key_location));
            }
        }
        let number = |key, most| {
            source.required(key).and_then(|_| Ok(source.number(key, 0..=most)?.unwrap_or(0)))
        };
        Ok(match mode {
            "initial" => Startup::Initial,
            "snapshot" => Startup::Snapshot,
            "earliest-offset" => Startup::At(StartPosition::Earliest),
            "latest-offset" => Startup::At(StartPosition::Latest),
            "committed-offset" => Startup::At(StartPosition::Acknowledged),
            "timestamp" => {
                Startup::At(StartPosition::Time(number(TIME, u64::MAX >> 11)? as i64 * 1000))
            }
            // As in Flink CDC, a GTID set wins over a file and offset.
            _ => {
                let named = |text: &str| {
                    text.parse().ok().filter(|position| matches!(position, StartPosition::Named(_)))
                };
                Startup::At(match source.parse(GTIDS, "a GTID set", named)? {
                    Some(position) => position,
                    None => {
                        let (file, offset) =
                            (&source.required(FILE)?.value, number(OFFSET, u64::MAX)?);
                        StartPosition::Named(format!("{file}:{offset}"))
                    }
                })
            }
        })
    }
}
