//! Random DDL on real servers. After each statement the tracked schema must equal
//! `information_schema`, and the old rows must hold what the statement's reading says they do.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_model::definitions::ProgramKind;
use millrace_model::{
    Cells, Connector, Edited, Encoding, Event, JobFacts, KeyCursor, Options, Origin, Schema,
    Setting, SnapshotRequest, Source, SourceTable, Subscription, Table, TableId, Timing,
};
use mysql_async::prelude::Queryable;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::program::{Objects, read_program};
use super::rules::rules_of;
use super::session::{Session, Settings};
use super::statement;
use crate::connect::Endpoint;
use crate::{MySqlSourceConnector, QUOTE};

/// Each type with defaults that it may take.
const TYPES: &[(&str, &[&str])] = &[
    (
        "INT|INTEGER(5)|INT4 UNSIGNED|MIDDLEINT|SMALLINT(3) ZEROFILL|INT ZEROFILL|BIGINT|INT8 UNSIGNED|TINYINT SIGNED",
        &["7", "'12'", "- 3", "+4", "1.6", "(1 + 1)", "TRUE", "0x41", "007"],
    ),
    ("BOOL|TINYINT(1)|TINYINT(1) UNSIGNED|TINYINT(2)", &["FALSE", "1"]),
    (
        "DECIMAL|DEC(7)|NUMERIC(8,2)|FIXED(40, 10) UNSIGNED|DECIMAL(6,1) ZEROFILL",
        &["1.5", "'2.25'", ".5", "1e2", "3"],
    ),
    (
        "FLOAT|FLOAT(30)|FLOAT(10)|FLOAT(7,1)|REAL|DOUBLE PRECISION|FLOAT8|DOUBLE(9,2) UNSIGNED",
        &["0.1", "1e-3", "2.55"],
    ),
    ("BIT|BIT(9)", &["b'1'", "1", "0b0"]),
    ("YEAR|YEAR(4)", &["2024", "'1999'", "24", "0"]),
    (
        "DATE|DATETIME|DATETIME(3)|DATETIME(0)|TIMESTAMP|TIMESTAMP(6)",
        &[
            "'2024-02-29'",
            "'2024-01-02 03:04:05.5'",
            "CURRENT_TIMESTAMP",
            "NOW(3) ON UPDATE NOW(3)",
            "DATE '2020-01-01'",
            "'24-1-2'",
        ],
    ),
    ("TIME|TIME(2)", &["'-100:02:03'", "'01:02:03.456'", "'1:2'"]),
    (
        "CHAR|CHARACTER(9)|VARCHAR(20)|CHAR VARYING(300)|NCHAR(9)|NATIONAL VARCHAR(12)|VARCHAR(9) CHARSET latin1|VARCHAR(9) BINARY|CHAR(9) ASCII|\
         VARCHAR(30) CHARACTER SET 'utf8' COLLATE utf8_bin|VARCHAR(9) COLLATE `gbk_bin`|CHAR(9) UNICODE|VARCHAR(9) CHARSET utf8mb4|VARCHAR(20000)",
        &[
            "''",
            "'a'",
            "'it''s '",
            r"'a\nb'",
            "'é😀'",
            "_latin1 'x'",
            "N'y'",
            "'a' 'b'",
            "\"q\"",
            "5",
            "(UUID())",
        ],
    ),
    (
        "TINYTEXT|TEXT|TEXT(70)|TEXT(20000)|LONG VARCHAR|LONGTEXT CHARSET latin1|TEXT CHARSET binary",
        &["('t')", "(CONCAT('a', ','))"],
    ),
    (
        "BINARY|BINARY(3)|VARBINARY(9)|CHAR(4) BYTE|VARCHAR(9) CHARSET binary|BLOB|BLOB(70000)|LONG VARBINARY",
        &["'b'", "x'00ff'", "('z')"],
    ),
    (
        r"ENUM('a','b ')|ENUM('b', 'a', 'c,''\\d')|ENUM('1','a') CHARSET latin1|SET('a','b')|SET('b','a','c')",
        &["'a'", "'A'", "'a,b'", "1", "''"],
    ),
    ("JSON|POINT|GEOMETRY SRID 0|GEOMETRYCOLLECTION", &["NULL", "('[]')"]),
    (
        "INT AS (id + 1)|CHAR(9) GENERATED ALWAYS AS (CONCAT(id, ')')) STORED|SERIAL|INT AUTO_INCREMENT UNIQUE",
        &["NULL"],
    ),
];
const NAMES: &[&str] =
    &["a", "B", "`c d`", "`e``f`", "größe", "1st", "comment", "`key`", "first", "\"q\""];
const ENCODINGS: &[&str] = &[
    "CHARSET latin1",
    "CHARACTER SET utf8mb4",
    "CHARSET utf8mb4 COLLATE utf8mb4_bin",
    "CHAR SET utf8",
    "CHARSET gbk",
    "CHARSET DEFAULT",
];
const SESSIONS: &[&str] = &[
    "sql_mode = 'STRICT_ALL_TABLES'",
    "sql_mode = ''",
    "sql_mode = 'ANSI_QUOTES,REAL_AS_FLOAT,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH,STRICT_TRANS_TABLES'",
    "explicit_defaults_for_timestamp = 0",
    "default_collation_for_utf8mb4 = utf8mb4_general_ci",
];

struct Dice(SmallRng);

impl Dice {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.0).unwrap()
    }

    fn one_of(&mut self, choices: &str) -> String {
        self.pick(&Vec::from_iter(choices.split('|'))).into()
    }

    fn existing_column(&mut self, schema: &Schema) -> String {
        schema.columns.choose(&mut self.0).map_or("id".into(), |column| {
            QUOTE.name(&column.name.to_uppercase().replace("SS", "ß"))
        })
    }

    fn definition(&mut self) -> String {
        let (types, defaults) = TYPES.choose(&mut self.0).unwrap();
        let default = if self.0.random() {
            format!("DEFAULT {}", self.pick(defaults))
        } else {
            String::new()
        };
        let rest = self.one_of("||||||COMMENT 'a, b) 😀'|/*!80023 INVISIBLE */|/*!99999 INVISIBLE */|UNIQUE KEY|CHECK (1 > 0)|COLUMN_FORMAT DEFAULT");
        format!(
            "{} {} {default} {rest}",
            self.one_of(types),
            self.one_of("|||NULL|NOT NULL|not null")
        )
    }

    fn index(&mut self, schema: &Schema) -> String {
        let kind = self.one_of("INDEX|KEY i|UNIQUE|UNIQUE INDEX j USING BTREE|CONSTRAINT u UNIQUE|CONSTRAINT PRIMARY KEY|PRIMARY KEY");
        let second = match self.0.random_range(0..8) {
            0..3 => format!(", {} DESC", self.existing_column(schema)),
            3 => ", (id*2 >= 4)".into(),
            _ => String::new(),
        };
        format!(
            "{kind} ({}{}{second}) {}",
            self.existing_column(schema),
            self.one_of("|||(4)|(9)"),
            self.one_of("||COMMENT 'x'|KEY_BLOCK_SIZE = 8")
        )
    }

    fn clause(&mut self, schema: &Schema) -> String {
        let (existing, new, column) =
            (self.existing_column(schema), self.pick(NAMES), self.one_of("|COLUMN"));
        let place = [
            String::new(),
            String::new(),
            "FIRST".into(),
            format!("AFTER {}", self.existing_column(schema)),
        ];
        let place = place.choose(&mut self.0).unwrap();
        let index =
            schema.indexes.choose(&mut self.0).map_or("i".into(), |index| QUOTE.name(&index.name));
        match self.0.random_range(0..24) {
            0..6 => format!("ADD {column} {new} {} {place}", self.definition()),
            6 => format!("ADD {column} ({new} {}, {} INT)", self.definition(), self.pick(NAMES)),
            7..11 => format!("MODIFY {column} {existing} {} {place}", self.definition()),
            11..13 => format!("CHANGE {column} {existing} {new} {} {place}", self.definition()),
            13..16 => format!("DROP {column} {existing}"),
            16 => format!("RENAME COLUMN {existing} TO {new}"),
            17..19 => format!("ADD {}", self.index(schema)),
            19 => self.one_of(&format!("DROP PRIMARY KEY|DROP INDEX {index}|DROP CONSTRAINT {index}|RENAME KEY {index} TO k|ALTER INDEX {index} VISIBLE")),
            20 => format!("{} {}", self.one_of("CONVERT TO|CONVERT TO|DEFAULT"), self.pick(ENCODINGS)),
            21 => format!("ALTER {column} {existing} {}", self.one_of("SET DEFAULT 1|DROP DEFAULT|SET INVISIBLE|SET VISIBLE")),
            _ => self.one_of("COMMENT = 'note' ENGINE InnoDB|ALGORITHM=COPY|FORCE|ROW_FORMAT=DYNAMIC -- a, b\n|AUTO_INCREMENT 9 # c\n|COLLATE = latin1_bin"),
        }
    }

    fn statement(&mut self, schema: Option<&Schema>) -> String {
        let Some(schema) = schema else {
            let columns: String = (0..self.0.random_range(0..4))
                .map(|_| format!(", {} {}", self.pick(NAMES), self.definition()))
                .collect();
            let key = self.one_of("|, PRIMARY KEY (id)|, UNIQUE (ID)|, CONSTRAINT f FOREIGN KEY (id) REFERENCES parent (id)|, KEY (id), FOREIGN KEY (id) REFERENCES parent (id)");
            let options = if self.0.random() { self.pick(ENCODINGS) } else { "" };
            let partitions = self.one_of("|||/*!50100 PARTITION BY HASH (id) PARTITIONS 2 */");
            return format!(
                "create /* x */ table {} t (id INT NOT NULL{columns}{key}) {options} {partitions}",
                self.one_of("|IF NOT EXISTS")
            );
        };
        match self.0.random_range(0..40) {
            0..2 => "DROP TABLE IF EXISTS t, missing".into(),
            2 => format!(
                "CREATE {} INDEX n USING BTREE ON t ({}) ALGORITHM = COPY LOCK SHARED",
                self.one_of("|UNIQUE"),
                self.existing_column(schema)
            ),
            3 => "DROP INDEX n ON t".into(),
            4 => format!("ALTER DATABASE {}", self.pick(&ENCODINGS[..5])),
            _ => {
                let clauses: Vec<_> = (0..*[1, 1, 2, 3].choose(&mut self.0).unwrap())
                    .map(|_| self.clause(schema))
                    .collect();
                format!(
                    "ALTER TABLE {} {}",
                    self.one_of("t|`t`|random_ddl.t|`random_ddl` . `t`"),
                    clauses.join(" , ")
                )
            }
        }
    }
}

fn options(server: &str) -> Options {
    let port = std::env::var(format!("{server}_PORT")).expect("run the tests with ./dev test");
    let settings =
        [("hostname", "127.0.0.1"), ("port", &port), ("username", "root")].map(|(key, value)| {
            Setting {
                key: key.into(),
                value: value.into(),
                key_location: Default::default(),
                location: Default::default(),
            }
        });
    Options::new("the source", Default::default(), Default::default(), settings.into())
}

/// The one row of a table, with numbers and times free of the zeros that their types print.
async fn only_row(source: &mut dyn Source, table: &SourceTable) -> Option<Vec<Option<String>>> {
    let request = SnapshotRequest {
        tables: std::slice::from_ref(table),
        readings: &[Default::default()],
        cursors: &[KeyCursor::Start],
        parallelism: 1,
        timing: Timing::OneMoment,
        skips_altered: false,
        budget: None,
    };
    let mut snapshot = source.snapshot(request).await.unwrap();
    let rows = snapshot.readers[0].next().await.ok()??.rows;
    let mut values = Vec::new();
    for (array, column) in rows.columns().iter().zip(&table.table.schema.columns) {
        let mut bytes = Cells::new(array, &column.data_type).texts(1).remove(0);
        if let Some((name, raw)) = column.data_type.raw_charset().zip(bytes.as_mut()) {
            let mut text = String::new();
            let charset = if raw.is_ascii() && !name.starts_with('u') { "ascii" } else { name };
            source.charset(charset).await.unwrap().decode(raw, &mut text);
            *raw = text.into();
        }
        values.push(bytes.map(|bytes| plain(&bytes)));
    }
    Some(values)
}

fn plain(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let trimmed = if text.contains('.') && text.contains(':') {
        text.trim_end_matches('0').trim_end_matches('.')
    } else {
        &text
    };
    text.parse::<f64>()
        .map_or(trimmed.trim_end_matches(" 00:00:00").into(), |number| number.to_string())
}

/// The server rewrites an index's expression, and does not say which indexes are implied.
fn comparable(mut schema: Schema) -> Schema {
    schema.indexes.iter_mut().for_each(|index| index.implied = false);
    schema
        .indexes
        .iter_mut()
        .flat_map(|index| &mut index.parts)
        .filter(|part| part.expression)
        .for_each(|part| part.column.clear());
    schema
}

async fn tracks_random_ddl(server: &str, seed: u64) {
    let rounds = std::env::var("DDL_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap());
    let (mut dice, id) = (Dice(SmallRng::seed_from_u64(seed)), TableId::new("random_ddl", "t"));
    let job = JobFacts {
        reads_log: false,
        name: String::new(),
        database: None,
        worker: Default::default(),
        folder: std::env::temp_dir(),
        print: |_| Ok(()),
        pause: std::sync::Arc::new(|_| unreachable!()),
    };
    let mut source = MySqlSourceConnector.connect(&options(server), &job).await.unwrap();
    let mut conn = Endpoint::new(&options(server)).unwrap().connect().await.unwrap();
    conn.query_drop("DROP DATABASE IF EXISTS random_ddl").await.unwrap();
    let mut reader = {
        let start = source.log_end().await.unwrap();
        source.changes(&start).await.unwrap()
    };
    let setup = "CREATE DATABASE random_ddl; USE random_ddl; CREATE TABLE parent (id INT PRIMARY KEY); SET foreign_key_checks = 0";
    conn.query_drop(setup).await.unwrap();

    let (mut tracked, mut database, mut row) = (None::<Schema>, None::<Encoding>, None::<Vec<_>>);
    let (mut counts, mut faults) = (BTreeMap::<&str, usize>::new(), Vec::new());
    for _ in 0..rounds {
        let (session, sql) = (dice.pick(SESSIONS), dice.statement(tracked.as_ref()));
        let reset = "SET explicit_defaults_for_timestamp = 1, default_collation_for_utf8mb4 = utf8mb4_0900_ai_ci";
        if conn
            .query_drop(format!("{reset}, {session}"))
            .await
            .and(conn.query_drop(&sql).await)
            .is_err()
        {
            continue;
        }
        let (end, mut origins) = (source.log_end().await.unwrap(), Vec::new());
        reader.subscribe(Vec::new());
        while let Some(changes) = reader.next(Some(&end)).await.unwrap() {
            for event in changes.ddl.into_iter().flat_map(|ddl| ddl.events) {
                match event {
                    Event::Create { table, edit, .. } | Event::Alter { table, edit }
                        if table == id =>
                    {
                        let edited = edit.apply(&tracked.unwrap_or_default(), database.as_ref());
                        let Edited { schema, origins: edited_origins, .. } =
                            edited.unwrap_or_else(|error| panic!("{sql}: {error}")).unwrap();
                        (tracked, origins) = (Some(schema), edited_origins);
                    }
                    Event::Drop(table) if table == id => (tracked, row) = (None, None),
                    Event::Database { name, encoding, .. } if name == id.database => {
                        database = encoding
                    }
                    _ => {}
                }
            }
        }
        let Some(schema) = tracked.clone() else { continue };
        let actual = source.describe(std::slice::from_ref(&id)).await.unwrap().tables.remove(0);
        let (ours, theirs) = (comparable(schema.clone()), comparable(actual.table.schema.clone()));
        if ours != theirs {
            let lines = |schema: &Schema| {
                let (columns, indexes) =
                    (schema.columns.iter(), schema.key.iter().chain(&schema.indexes));
                let rest =
                    format!("{:?} {} {:?}", schema.encoding, schema.comment, schema.key_names());
                columns
                    .map(|column| format!("{column:?}"))
                    .chain(indexes.map(|index| format!("{index:?}")))
                    .chain([rest])
                    .collect::<Vec<_>>()
            };
            faults.push(format!(
                "{session}; {sql}: {:?}",
                lines(&ours).into_iter().zip(lines(&theirs)).find(|(a, b)| a != b)
            ));
            (tracked, row) = (Some(actual.table.schema), None);
            continue;
        }
        *counts.entry("statements").or_default() += 1;

        let old_row = std::mem::replace(&mut row, only_row(source.as_mut(), &actual).await);
        for (old, (index, origin)) in old_row
            .iter()
            .filter(|_| row.is_some())
            .flat_map(|old| origins.iter().enumerate().map(move |origin| (old, origin)))
        {
            let (kind, expected) = match origin {
                Origin::Kept(old_index) => ("kept", old[*old_index].clone()),
                Origin::Constant(value) => {
                    let cells = Cells::new(value, &schema.columns[index].data_type);
                    ("constant", cells.texts(1).remove(0).map(|bytes| plain(&bytes)))
                }
                _ => continue,
            };
            let found = &row.as_ref().unwrap()[index];
            faults.extend((expected != *found).then(|| {
                format!("{session}; {sql}: column {index} is {kind} {expected:?}, not {found:?}")
            }));
            *counts.entry(kind).or_default() += 1;
        }

        // A new row, whose table map must agree with the tracked schema.
        reader.subscribe(vec![Subscription::new(&Table { id: id.clone(), schema }, &end)]);
        if dice.0.random_ratio(1, 3) || row.is_none() {
            let _ = conn.query_drop("DELETE FROM t; INSERT IGNORE INTO t VALUES ()").await;
            let end = source.log_end().await.unwrap();
            while reader
                .next(Some(&end))
                .await
                .unwrap_or_else(|error| panic!("{sql}: {error:#}"))
                .is_some()
            {}
            row = only_row(source.as_mut(), &actual).await;
        }
    }
    assert!(faults.is_empty(), "{server}:\n{}", faults.join("\n"));
    assert!(
        counts["statements"] > rounds / 5
            && counts["kept"] > rounds / 5
            && counts["constant"] > rounds / 50,
        "{counts:?}"
    );
}

#[tokio::test]
async fn the_tracked_schema_equals_information_schema() {
    let seed = std::env::var("DDL_SEED").map_or(0, |seed| seed.parse().unwrap());
    tokio::join!(
        tracks_random_ddl("SOURCE", seed + 1),
        tracks_random_ddl("MYSQL80", seed + 2),
        tracks_random_ddl("MYSQL9", seed + 3)
    );
}

/// Statements cut apart and spliced must never panic the parser. `just fuzz` runs this for longer.
#[test]
fn fuzz() {
    let rounds =
        std::env::var("FUZZ_ROUNDS").map_or(10_000, |rounds| rounds.parse::<u64>().unwrap() / 10);
    let (mut dice, mut schema, mut read) = (Dice(SmallRng::seed_from_u64(4)), None, 0);
    for round in 0..rounds {
        let mut text: Vec<char> =
            dice.statement(schema.as_ref().filter(|_| round % 20 > 0)).chars().collect();
        for _ in 0..dice.0.random_range(0..3) {
            let (start, other) = (dice.0.random_range(0..=text.len()), dice.statement(None));
            let patch = other
                .chars()
                .skip(dice.0.random_range(0..other.len()))
                .take(dice.0.random_range(0..9));
            text.splice(start..text.len().min(start + dice.0.random_range(0..9)), patch);
        }
        let settings = Settings { sql_mode: dice.0.random(), ..Settings::default() };
        let session = Session { dialect: Arc::default(), settings, database: "d".into() };
        for event in statement::events(&String::from_iter(text), &session) {
            let (old, edit) = match event {
                Event::Create { edit, .. } => (Schema::default(), edit),
                Event::Alter { edit, .. } => (schema.clone().unwrap_or_default(), edit),
                _ => continue,
            };
            if let Ok(Some(edited)) = edit.apply(&old, Some(&Encoding::utf8())) {
                assert_eq!(edited.origins.len(), edited.schema.columns.len());
                (schema, read) = (Some(edited.schema), read + 1);
            }
        }
    }
    assert!(read > rounds / 20, "the noise hardly gets through the parser");
}

/// A cut-over reads what SHOW CREATE gives, in which a user may have written anything.
#[test]
fn fuzz_definitions() {
    struct Everything;
    impl Objects for Everything {
        fn relation(&self, id: &TableId) -> Option<TableId> {
            Some(id.clone())
        }

        fn routine(&self, _: ProgramKind, id: &TableId) -> Option<TableId> {
            Some(id.clone())
        }
    }
    let shown = [
        "CREATE TABLE `t` ( `a` int NOT NULL AUTO_INCREMENT , `b` text DEFAULT ( _utf8mb4'é' ) , `c` int GENERATED ALWAYS AS ( `a` + 1 ) STORED , \
         `d` timestamp DEFAULT CURRENT_TIMESTAMP ( 3 ) ON UPDATE CURRENT_TIMESTAMP , `e` bit DEFAULT b'1' CHECK ( `e` ) , `f` int DEFAULT - 1 , \
         CONSTRAINT `k` FOREIGN KEY ( `a` ) REFERENCES `d` . `p` ( `a` ) ON DELETE SET NULL , \
         CONSTRAINT `c` CHECK ( `a` > 0 ) /*!80016 NOT ENFORCED */ ) AUTO_INCREMENT = 7",
        "CREATE DEFINER = `u` @ `h` TRIGGER `d` . `g` BEFORE INSERT ON d . t FOR EACH ROW BEGIN SET NEW . a = d . f ( 'é' ) , @x = 1 ; \
         CALL p ( ) ; PREPARE s FROM 'x' ; SELECT a INTO NEW . b FROM t , ( u JOIN d . v ) ; END",
        "CREATE DEFINER = `u` @ `h` SQL SECURITY INVOKER VIEW `v` AS SELECT `d` . `t` . `a` FROM `d` . `t`",
        "CREATE DEFINER = `u` @ `h` EVENT `e` ON SCHEDULE EVERY 1 DAY ON COMPLETION PRESERVE ENABLE COMMENT 'x' DO DELETE FROM t",
    ];
    let kinds =
        [ProgramKind::Procedure, ProgramKind::Trigger, ProgramKind::View, ProgramKind::Event];
    let rounds =
        std::env::var("FUZZ_ROUNDS").map_or(4000, |rounds| rounds.parse::<usize>().unwrap() / 10);
    let all_words = Vec::from_iter(shown.iter().flat_map(|text| text.split(' ')));
    let (mut dice, id, mut rules, mut relations) =
        (SmallRng::seed_from_u64(5), TableId::new("d", "t"), 0, 0);
    for round in 0..rounds {
        let mut words = Vec::from_iter(shown[round % 4].split(' '));
        for _ in 0..dice.random_range(0..4) {
            let start = dice.random_range(0..=words.len());
            let (removed, added) = (1usize << dice.random_range(0..7), dice.random_range(0..3));
            let patch = Vec::from_iter(
                (0..added).map(|_| all_words[dice.random_range(0..all_words.len())]),
            );
            words.splice(start..words.len().min(start + removed - 1), patch);
        }
        let (text, is_mariadb) = (words.join(" "), dice.random());
        rules += rules_of(&id, &text, is_mariadb).map_or(0, |rules| rules.len());
        relations += read_program(
            (kinds[round % 4], id.clone()),
            &text,
            Vec::new(),
            &Everything,
            is_mariadb,
        )
        .relations
        .len();
    }
    assert!(
        rules > rounds / 4 && relations > rounds / 4,
        "the noise hardly gets through the parsers"
    );
}
