//! `MySQL-CDC`, `Postgres-CDC` and `Jdbc` sources.

use millrace_model::Diagnostic;

use crate::hocon::Block;
use crate::jdbc::Url;
use crate::tables::Tables;
use crate::transform::Step;
use crate::{Imported, Keys, sql};

/// `None` unless it reads PostgreSQL.
pub(crate) fn postgres_database(block: &Block) -> Option<String> {
    let url = Url::of(block).filter(Url::is_postgres)?;
    Some(block.list(&["database-names"]).first().map_or(url.database, |name| name).into())
}

pub(crate) fn connection(
    block: &Block,
    pipeline: &mut Keys,
    out: &mut Imported,
) -> Result<Keys, Diagnostic> {
    let url = Url::of(block).filter(|url| url.is_mysql() || url.is_postgres()).ok_or_else(|| {
        Diagnostic::new(format!(
            "{} has no `url` of the form `jdbc:mysql://host:port` or `jdbc:postgresql://host:port/database`",
            block.label
        ))
        .help("Millrace reads MySQL, MariaDB and PostgreSQL")
    })?;
    let mut keys = url.keys(if url.is_postgres() { "postgres" } else { "mysql" }, block, out);
    keys.extend(postgres_database(block).map(|database| ("database".into(), database.into())));
    keys.insert("tables".into(), "".into());
    block.carry(
        &mut keys,
        "scan.incremental.snapshot.chunk.size",
        &["snapshot.split.size", "split.size"],
    );
    block.carry(pipeline, "parallelism", &["parallelism"]);
    if block.plugin == "jdbc" {
        keys.insert("scan.startup.mode".into(), "snapshot".into());
        pipeline.shift_remove("execution.runtime-mode");
        return Ok(keys);
    }
    let mode = match block.text(&["startup.mode"]).unwrap_or("initial").to_lowercase().as_str() {
        "earliest" if url.is_postgres() => "committed-offset".into(),
        "snapshot-only" => "snapshot".into(),
        mode @ ("earliest" | "latest" | "specific") => format!("{mode}-offset"),
        mode => mode.into(),
    };
    keys.insert("scan.startup.mode".into(), mode.into());
    for key in ["startup.specific-offset.file", "startup.specific-offset.pos"] {
        block.carry(&mut keys, &format!("scan.{key}"), &[key]);
    }
    block.carry(&mut keys, "scan.startup.timestamp-millis", &["startup.timestamp"]);
    block.carry(&mut keys, "server-id", &["server-id"]);
    if url.is_postgres() {
        keys.insert("slot.name".into(), block.text(&["slot.name"]).unwrap_or("seatunnel").into());
    }
    block.carry(&mut keys, "connect.max-retries", &["connect.max-retries"]);
    keys.extend(
        block
            .text(&["connect.timeout.ms"])
            .map(|millis| ("connect.timeout".into(), format!("{millis}ms").into())),
    );
    match block.text(&["stop.mode"]).map(str::to_lowercase).as_deref() {
        None | Some("never") => {}
        Some(mode) => {
            pipeline.insert("execution.runtime-mode".into(), "BATCH".into());
            if mode != "latest" {
                out.cannot(
                    block,
                    "a job's end is no part of its file; run it with `--to POSITION`",
                );
            }
        }
    }
    if let Some(follows) = block.flag("schema-changes.enabled") {
        pipeline.insert(
            "schema.change.behavior".into(),
            if follows { "evolve" } else { "ignore" }.into(),
        );
    }
    for (key, value) in block.pairs("debezium") {
        if ["publication.name", "slot.name"].contains(&key) {
            keys.insert(key.into(), value.into());
            continue;
        }
        match ["column.", "skipped.", "snapshot.select"].iter().any(|start| key.starts_with(start))
        {
            true => out.cannot(
                block,
                format!("`debezium.{key}` needs a `projection` or a `filter` in its place"),
            ),
            false => out.note(block, format!("left out `debezium.{key}`")),
        }
    }
    Ok(keys)
}

pub(crate) fn is_same_server(first: &Block, other: &Block) -> bool {
    let account = |block| {
        (
            Url::of(block).map(|url| url.address),
            block.text(&["username", "user"]),
            block.text(&["password"]),
            block.text(&["startup.mode"]),
            postgres_database(block),
        )
    };
    other.has("driver");
    account(first) == account(other)
}

/// One source block.
pub(crate) struct Reader<'a> {
    pub(crate) block: &'a Block,
    pub(crate) tables: Vec<Tables>,
    /// What its queries do.
    pub(crate) steps: Vec<Step>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(block: &'a Block, out: &mut Imported) -> Self {
        let mut reader = Reader { block, tables: Vec::new(), steps: Vec::new() };
        if block.plugin == "jdbc" {
            reader.read_queries(out);
        } else {
            reader.read_names(out);
        }
        let is_foreign =
            |tables: &Tables| matches!(tables, Tables::One(name) if name.matches('.').count() > 1);
        if postgres_database(block).is_some()
            && (reader.tables.iter().any(is_foreign) || block.list(&["database-names"]).len() > 1)
        {
            out.cannot(
                block,
                "a pipeline reads one PostgreSQL database; give each other one a job of its own",
            );
        }
        if reader.tables.is_empty() {
            out.cannot(block, "it names no table that could be carried over; fill in `tables`");
        }
        reader
    }

    pub(crate) fn patterns(&self) -> Vec<String> {
        self.tables.iter().map(Tables::pattern).collect()
    }

    fn read_names(&mut self, out: &mut Imported) {
        let block = self.block;
        let is_postgres = postgres_database(block).is_some();
        let (names, listed) = (
            block.list(&["table-names"]),
            block.list(&[if is_postgres { "schema-names" } else { "database-names" }]),
        );
        let databases = block
            .text(&["database-pattern"])
            .filter(|_| !is_postgres)
            .map(String::from)
            .or_else(|| {
                (!listed.is_empty())
                    .then(|| Vec::from_iter(listed.iter().map(|name| sql::escaped(name))).join("|"))
            });
        let databases = databases
            .filter(|pattern| pattern != ".*")
            .map(|pattern| if pattern.contains('|') { format!("(?:{pattern})") } else { pattern });
        self.tables.extend(names.iter().map(|name| Tables::One((*name).into())));
        let regex = match (block.text(&["table-pattern"]), databases) {
            (None, _) if !names.is_empty() => None,
            (None | Some(".*"), Some(databases)) => Some(format!(r"{databases}\..*")),
            (Some(tables), Some(databases)) => Some(match tables.strip_prefix(r".*\.") {
                Some(rest) => format!(r"{databases}\.{rest}"),
                None if !tables.starts_with(&databases) => {
                    out.note(block, "`table-pattern` alone chooses the databases; check the tables that `plan` lists");
                    tables.into()
                }
                None => tables.into(),
            }),
            (tables, None) => tables.map(Into::into),
        };
        self.tables.extend(regex.map(Tables::Matching));
        for config in block.blocks("table-names-config") {
            self.steps.extend(config.text(&["table"]).and_then(|table| {
                Step::keyed(Some(Tables::One(table.into())), &config.list(&["primaryKeys"]))
            }));
        }
    }

    fn read_queries(&mut self, out: &mut Imported) {
        let (block, listed) = (self.block, self.block.blocks("table_list"));
        let database = Url::of(block)
            .map_or("", |url| if url.is_postgres() { "public" } else { url.database });
        let mut read = |text: &str| {
            let query = sql::query(text);
            match &query {
                None => out.cannot(block, "a query or condition is more than `SELECT ... FROM table WHERE ...` with plain comparisons; write it as a transform rule"),
                Some(parsed) if !parsed.step.is_empty() => out.note(block, "Millrace now evaluates the query: it compares text exactly, whatever its collation, and `plan` checks the functions"),
                Some(_) => {}
            }
            query
        };
        for entry in if listed.is_empty() { vec![block] } else { listed } {
            let query = entry.text(&["query"]).and_then(&mut read);
            let Some(path) =
                query.as_ref().map(|parsed| parsed.table.as_str()).or(entry.text(&["table_path"]))
            else {
                continue;
            };
            entry.has("table_path");
            let tables = match entry.flag("use_regex").or(block.flag("use_regex")) {
                Some(true) if query.is_none() => Tables::Matching(path.into()),
                _ if path.contains('.') || database.is_empty() => Tables::One(path.into()),
                _ => Tables::One(format!("{database}.{path}")),
            };
            self.steps.extend(query.map(|parsed| Step::Rows(Some(tables.clone()), parsed.step)));
            self.tables.push(tables);
        }
        let condition = block
            .text(&["where_condition"])
            .and_then(|clause| read(&format!("SELECT * FROM t {clause}")));
        self.steps.extend(condition.map(|parsed| Step::Rows(None, parsed.step)));
    }
}
