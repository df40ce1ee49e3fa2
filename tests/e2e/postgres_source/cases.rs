//! Each file in `tests/postgres-cases`: after each of its parts, the target has the source's tables.

use crate::harness::{Case, Cluster};

fn cases() -> impl Iterator<Item = Case> {
    let only = std::env::var("CASE").unwrap_or_default();
    Case::all_in("tests/postgres-cases").filter(move |case| case.name.contains(&only))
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
            eprintln!("{}: {}", case.name, job.run().succeeds().stderr);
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
        let job = source.following(&target.keys(), "pipeline: { parallelism: 2 }");
        let mut stream = job.stream();
        for part in [""].into_iter().chain(parts) {
            source.sql(part);
            let expected = source.try_contents();
            stream.wait_until(&format!("{} is equal", case.name), || {
                target.try_contents() == expected
            });
        }
        stream.stop().succeeds();
    }
}
