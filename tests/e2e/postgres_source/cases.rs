//! Each file in `tests/postgres-cases`: after each of its parts, the target has the source's tables.

use super::*;

fn cases() -> impl Iterator<Item = Case> {
    Case::all_in("tests/postgres-cases")
}

/// Each run is behind all of a part, so the catalog is ahead of the log.
fn in_batches(cluster: Cluster) {
    for case in cases() {
        let source = cluster.create(&format!("batches_{}", case.name), "");
        let target = source.new_target();
        let job = source.following(&target.keys(), "");
        job.edit("slot.name", "scan.incremental.snapshot.chunk.size: 2, slot.name");
        for part in case.parts() {
            source.sql(part);
            job.run().succeeds();
            target.assert_equals(&source);
        }
        job.verify(&["--strict"]).found(0);
        job.command(&["drop-slot"]).succeeds();
    }
}

#[test]
fn into_postgresql_from_the_newest_version() {
    in_batches(Cluster::newest());
}

#[test]
fn into_postgresql_from_the_oldest_version() {
    in_batches(Cluster::oldest());
}

#[test]
fn beside_a_stream() {
    for case in cases() {
        let mut parts = case.parts();
        let source =
            Cluster::newest().create(&format!("stream_{}", case.name), parts.next().unwrap());
        let target = source.new_target();
        let job = source.following(&target.keys(), STREAMING);
        let mut stream = job.stream();
        for part in [""].into_iter().chain(parts) {
            source.sql(part);
            await_equal(&mut stream, &target, &source);
        }
        stream.stop().succeeds();
    }
}

/// The names of the cases that have values beyond the logical types.
const EXTREME: [&str; 2] = ["01_types", "05_every_type"];
const AS_TEXT: &str =
    "types.as-text: 'date, timestamp, timestamptz, time, numeric, real, float8, jsonb', slot.name";

/// Such a case is refused with the option that settles it, and then arrives as the source prints it.
fn into(sink: Sink) {
    for case in cases().filter(|case| !sink.needs_keys() || case.name != "07_keyless") {
        let source = Cluster::newest().create(&format!("into_{sink:?}_{}", case.name), "");
        let job = source.following_into(sink, "");
        for (index, part) in case.parts().enumerate() {
            source.sql(part);
            if index == 0 && EXTREME.contains(&&*case.name) {
                job.run().fails(&["`types.as-text", "holds"]);
                job.edit("slot.name", AS_TEXT);
            }
            job.run().succeeds();
        }
        assert_holds(sink, &job, &source);
        if sink != Sink::Kafka {
            job.verify(&["--strict"]).found(0);
        }
        job.command(&["drop-slot"]).succeeds();
    }
}

#[test]
fn into_kafka() {
    into(Sink::Kafka);
}

#[test]
#[ignore = "for the soak"]
fn into_csv() {
    into(Sink::Csv);
}

#[test]
#[ignore = "for the soak"]
fn into_jsonl() {
    into(Sink::Jsonl);
}

#[test]
fn into_mysql() {
    into(Sink::MySql);
}

#[test]
fn into_sqlite() {
    into(Sink::Sqlite);
}

#[test]
fn into_parquet() {
    into(Sink::Parquet);
}

#[test]
fn into_iceberg() {
    into(Sink::Iceberg);
}

#[test]
#[ignore = "needs Sakila's files"]
fn sakila() {
    let read =
        |name: &str| std::fs::read_to_string(Path::new(&variable("SAKILA")).join(name)).unwrap();
    let changes = "UPDATE film SET rating = 'PG', special_features = special_features || '{More}' WHERE film_id % 9 = 0; \
        DELETE FROM payment WHERE payment_id % 50 = 0; UPDATE actor SET actor_id = actor_id + 500 WHERE actor_id <= 20";
    for sink in [Sink::Postgres, Sink::MySql, Sink::Sqlite, Sink::Parquet, Sink::Iceberg] {
        let source = Cluster::oldest()
            .create(&format!("sakila_{sink:?}"), &read("postgres-sakila-schema.sql"));
        source.sql(&read("postgres-sakila-insert-data-using-copy.sql"));
        let target = source.new_target();
        let job = if sink == Sink::Postgres {
            source.following(&target.keys(), "")
        } else {
            source.following_into(sink, "")
        };
        let children = Vec::from_iter((1..=6).map(|month| format!("payment_p2007_0{month}")));
        let job = job.with_variable("EXCLUDED", &children.join(" "));
        // The tables that inherit from `payment` have no key.
        let refusal =
            job.plan().refuses(&["payment_p2007_01 and 5 more have no replica identity"]).stderr;
        match sink.needs_keys() {
            true => job.edit("slot.name", r"tables.exclude: 'public.payment_p\.*', slot.name"),
            false => drop(source.sql(refusal.split_once("or run: ").unwrap().1)),
        }
        job.run().succeeds();
        source.sql(changes);
        job.run().succeeds();
        if sink == Sink::Postgres {
            target.assert_equals(&source);
            job.step("cutover job.yaml --quiet-for 200ms").succeeds();
            let application = "INSERT INTO country (country) VALUES ('New') RETURNING country_id, last_update IS NULL";
            assert_eq!(target.sql(application), source.sql(application));
        } else {
            assert_holds(sink, &job, &source);
        }
    }
}
