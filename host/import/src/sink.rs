//! Sink blocks, with the rules that lead to each.

use serde_json::{Value, json};

use crate::hocon::Block;
use crate::jdbc::Url;
use crate::source::Reader;
use crate::tables::Tables;
use crate::transform::{Path, Step};
use crate::yaml::one_or_list;
use crate::{Imported, Keys};

const DATABASE: &str = "${database_name}";
const TABLE: &str = "${table_name}";

pub(crate) struct Sinks {
    all: Vec<Sink>,
    /// A PostgreSQL source's. The first name of its tables is their schema.
    database: Option<String>,
}

/// Blocks with one destination and different tables share a sink, and so its connections.
struct Sink {
    keys: Keys,
    /// Each block's tables, and its keys that may differ by table.
    shares: Vec<(Vec<Tables>, Keys)>,
    takes_all: bool,
    transforms: Vec<Value>,
    routes: Vec<Value>,
}

impl Sinks {
    pub(crate) fn new(database: Option<String>) -> Self {
        Sinks { all: Vec::new(), database }
    }

    pub(crate) fn add(
        &mut self,
        block: &Block,
        paths: &[Path],
        readers: &[Reader],
        out: &mut Imported,
    ) {
        let mut by_table = save_mode(block, out);
        let Some((keys, target)) = destination(block, self.database.as_deref(), &mut by_table, out)
        else {
            out.cannot(block, "there is no such sink here; add one that there is");
            return block.skip();
        };
        let tables = Vec::from_iter(paths.iter().flat_map(|path| path.tables.clone()));
        let is_apart =
            |a: &Tables, b: &Tables| matches!((a, b), (Tables::One(a), Tables::One(b)) if a != b);
        let fits = |other: &Sink| {
            other.keys == keys
                && other
                    .shares
                    .iter()
                    .flat_map(|share| &share.0)
                    .all(|a| tables.iter().all(|b| is_apart(a, b)))
        };
        let index = self.all.iter().position(fits).unwrap_or_else(|| {
            self.all.push(Sink {
                keys,
                shares: Vec::new(),
                takes_all: false,
                transforms: Vec::new(),
                routes: Vec::new(),
            });
            self.all.len() - 1
        });
        let sink = &mut self.all[index];
        sink.shares.push((tables, by_table));
        sink.takes_all = readers
            .iter()
            .flat_map(|reader| &reader.tables)
            .all(|table| sink.shares.iter().any(|share| share.0.contains(table)));
        let key = Vec::from_iter(
            block
                .list(&["primary_keys"])
                .into_iter()
                .filter(|column| !["${primary_key}", "${unique_key}"].contains(column)),
        );
        for path in paths {
            let keyed = Path {
                tables: path.tables.clone(),
                steps: path.steps.iter().cloned().chain(Step::keyed(None, &key)).collect(),
            };
            let mut rules = keyed.rules(block, out);
            // An empty rule serves only to keep a later one from its tables.
            rules.truncate(
                rules.iter().rposition(|(_, steps)| !steps.is_empty()).map_or(0, |last| last + 1),
            );
            for (patterns, steps) in rules {
                let mut rule = Keys::from_iter([("source-table".into(), one_or_list(patterns))]);
                match &steps[..] {
                    [] => _ = rule.insert("projection".into(), "*".into()),
                    [Value::Object(only)] => rule.extend(only.clone()),
                    _ => _ = rule.insert("steps".into(), steps.into()),
                }
                sink.transforms.push(rule.into());
            }
            sink.routes.extend(routes(path, &target));
        }
    }

    /// The transform rules, the routes and the sinks.
    pub(crate) fn finish(self) -> (Vec<Value>, Vec<Value>, Value) {
        let (mut transforms, mut routes, mut sinks, is_alone) =
            (Vec::new(), Vec::new(), Vec::new(), self.all.len() == 1);
        let patterns =
            |tables: &[Tables]| one_or_list(tables.iter().map(Tables::pattern).collect());
        for (
            index,
            Sink { mut keys, shares, takes_all, transforms: own_transforms, routes: own_routes },
        ) in self.all.into_iter().enumerate()
        {
            let name = (!is_alone)
                .then(|| format!("{}-{}", keys["type"].as_str().unwrap_or_default(), index + 1));
            keys.extend(name.clone().map(|name| ("name".into(), name.into())));
            if !takes_all {
                keys.insert(
                    "tables".into(),
                    patterns(&Vec::from_iter(shares.iter().flat_map(|share| share.0.clone()))),
                );
            }
            if shares.iter().all(|share| share.1 == shares[0].1) {
                keys.extend(shares[0].1.clone());
            } else {
                let overrides =
                    shares.iter().filter(|share| !share.1.is_empty()).map(|(tables, settings)| {
                        Value::from_iter(
                            [("tables".to_owned(), patterns(tables))]
                                .into_iter()
                                .chain(settings.clone()),
                        )
                    });
                keys.insert("overrides".into(), overrides.collect());
            }
            let scoped = |mut rule: Value| {
                name.iter().for_each(|name| rule["sinks"] = name.as_str().into());
                rule
            };
            transforms.extend(own_transforms.into_iter().map(scoped));
            routes.extend(own_routes.into_iter().map(scoped));
            sinks.push(Value::Object(keys));
        }
        (transforms, routes, if is_alone { sinks.remove(0) } else { sinks.into() })
    }
}

fn routes(path: &Path, target: &str) -> Vec<Value> {
    let table = path.steps.iter().fold(TABLE.to_owned(), |name, step| {
        if let Step::Rename(prefix, suffix) = step {
            format!("{prefix}{name}{suffix}")
        } else {
            name
        }
    });
    let target = target.replace("${schema_name}", DATABASE).replace(TABLE, &table);
    if target == format!("{DATABASE}.{TABLE}") {
        return Vec::new();
    }
    let route = |pattern: String, database: &str, table: &str| json!({ "source-table": pattern, "sink-table": target.replace(DATABASE, database).replace(TABLE, table) });
    let names = path.tables.iter().map(|selected| {
        if let Tables::One(name) = selected {
            Some((selected, name.split_once('.')?))
        } else {
            None
        }
    });
    match names.collect::<Option<Vec<_>>>() {
        Some(names) => names
            .into_iter()
            .map(|(selected, (database, table))| {
                route(selected.pattern(), &database.replace('$', r"\$"), &table.replace('$', r"\$"))
            })
            .collect(),
        None => vec![route(r"(\.*).(\.*)".into(), "$1", "$2")],
    }
}

/// The sink's keys, and the template of its tables' names.
fn destination(
    block: &Block,
    source_database: Option<&str>,
    by_table: &mut Keys,
    out: &mut Imported,
) -> Option<(Keys, String)> {
    let (mut keys, same) = (Keys::new(), format!("{DATABASE}.{TABLE}"));
    match block.plugin.as_str() {
        "jdbc" => return database(block, source_database, by_table, out),
        "console" => _ = keys.insert("type".into(), "values".into()),
        "localfile" | "s3file" => {
            let format = block.text(&["file_format_type"]).unwrap_or("csv").to_lowercase();
            let (_, format) = [("parquet", "parquet"), ("csv", "csv"), ("json", "jsonl")]
                .into_iter()
                .find(|(known, _)| *known == format)?;
            keys.insert("type".into(), format.into());
            let bucket = block.text(&["bucket"]).map(|url| {
                format!("s3://{}/", url.rsplit("://").next().unwrap_or(url).trim_end_matches('/'))
            });
            let folders = block.text(&["path"])?.split('/').take_while(|folder| {
                ![DATABASE, TABLE, "${schema_name}"].iter().any(|name| folder.contains(name))
            });
            let path = Vec::from_iter(folders).join("/");
            keys.insert(
                "path".into(),
                bucket.map_or(path.clone(), |bucket| bucket + path.trim_start_matches('/')).into(),
            );
            block.carry(&mut keys, "s3.access-key", &["access_key"]);
            block.carry(&mut keys, "s3.secret-key", &["secret_key"]);
            keys.extend(block.text(&["fs.s3a.endpoint"]).map(|endpoint| {
                (
                    "s3.endpoint".into(),
                    if endpoint.contains("://") {
                        endpoint.into()
                    } else {
                        format!("https://{endpoint}").into()
                    },
                )
            }));
            match format {
                "csv" => block.carry(&mut keys, "delimiter", &["field_delimiter"]),
                "parquet" => block.carry(&mut keys, "compression", &["compress_codec"]),
                _ => {}
            }
            let partitions = block.list(&["partition_by"]);
            if block.flag("have_partition") != Some(false) && !partitions.is_empty() {
                by_table.insert("partition-keys".into(), partitions.join(", ").into());
            }
            if block.has("sink_columns") {
                out.cannot(block, "`sink_columns` needs a `projection` in its place");
            }
            out.note(block, "each table's files go into `database/table/` below the path");
        }
        _ => return None,
    }
    Some((keys, same))
}

fn database(
    block: &Block,
    source_database: Option<&str>,
    by_table: &mut Keys,
    out: &mut Imported,
) -> Option<(Keys, String)> {
    let url = Url::of(block)?;
    let database = block
        .text(&["database"])
        .or(Some(url.database).filter(|name| !name.is_empty()))
        .unwrap_or(DATABASE);
    let database = &*database.replace(DATABASE, source_database.unwrap_or(DATABASE));
    let table = block.text(&["table"]).unwrap_or(TABLE);
    let (schema, table) =
        table.split_once('.').map_or((None, table), |(schema, table)| (Some(schema), table));
    let [prefix, suffix] =
        ["tablePrefix", "tableSuffix"].map(|key| block.text(&[key]).unwrap_or_default());
    let (keys, schema) = match url.driver {
        _ if url.is_mysql() => (url.keys("mysql", block, out), database),
        "postgresql" => {
            let mut keys = url.keys("postgres", block, out);
            keys.insert(
                "database".into(),
                if database == DATABASE { url.database } else { database }.into(),
            );
            (keys, schema.unwrap_or(source_database.map_or("public", |_| DATABASE)))
        }
        "sqlite" => {
            out.note(block, "a table in SQLite is named `database_table`");
            (
                Keys::from_iter([
                    ("type".into(), "sqlite".into()),
                    ("path".into(), url.address.into()),
                ]),
                database,
            )
        }
        _ => return None,
    };
    block.carry(by_table, "batch-rows", &["batch_size"]);
    if block.has("query") && block.flag("generate_sink_sql") != Some(true) {
        out.cannot(block, "its `query` is not run; name the target table in a `route`");
    }
    if block.text(&["field_ide"]).is_some_and(|casing| !casing.eq_ignore_ascii_case("ORIGINAL")) {
        out.cannot(block, "`field_ide` needs a `projection` with aliases in its place");
    }
    block.has("generate_sink_sql");
    Some((keys, format!("{schema}.{prefix}{table}{suffix}")))
}

fn save_mode(block: &Block, out: &mut Imported) -> Keys {
    let [schema, data] = ["schema_save_mode", "data_save_mode"]
        .map(|key| block.text(&[key]).unwrap_or_default().to_uppercase());
    let mut keys = Keys::new();
    block.carry(&mut keys, "save-mode", &["save_mode"]);
    let mode = match (schema.as_str(), data.as_str()) {
        ("RECREATE_SCHEMA", _) => Some("drop-schema"),
        (_, "DROP_DATA") => Some("keep-schema-drop-data"),
        (_, "CUSTOM_PROCESSING") => Some("custom-processing"),
        (_, "ERROR_WHEN_DATA_EXISTS") => {
            out.note(block, "`error-when-exists` refuses an empty table too");
            Some("error-when-exists")
        }
        (_, "" | "APPEND_DATA") => None,
        (_, other) => Some(other),
    };
    keys.extend(mode.map(|mode| ("save-mode".into(), mode.into())));
    if keys
        .get("save-mode")
        .and_then(Value::as_str)
        .is_some_and(|mode| mode.to_lowercase().starts_with("custom"))
    {
        block.carry(&mut keys, "custom-sql", &["custom_sql"]);
    }
    if !["", "RECREATE_SCHEMA", "CREATE_SCHEMA_WHEN_NOT_EXIST"].contains(&schema.as_str()) {
        out.note(block, "a table that is missing is created, whatever `schema_save_mode` says");
    }
    keys
}
