# Run these through ./dev, which provides the tools.

set shell := ["bash", "-euo", "pipefail", "-c"]
set positional-arguments

examples := "passthrough mask explode_json route_by_column pseudonym redact flatten_json route_by_hash route_by_month lookup"
test_guests := "faulty_transform faulty_router"
scripts := "examples/scripts/*.ts sdk/js sdk/templates/js/*.ts tests/guests/*.ts tests/browser/*.js scripts/*.js host/server/web/*.{js,ts,css,html}"
python := ".tools/python/bin"

# Source and target differ in time zone and character set, and have defaults that could alter values.
# Small binlogs rotate often.
test_servers := "SOURCE,--max-binlog-size=1M,--default-time-zone=+08:00,--character-set-server=latin1,--sql-mode=PAD_CHAR_TO_FULL_LENGTH" + \
    " TARGET,--default-time-zone=-05:00,--character-set-server=gbk,--local-infile=ON,--sql-mode=NO_BACKSLASH_ESCAPES" + \
    " MYSQL80@8.0,--max-binlog-size=1M,--default-time-zone=+03:00 MYSQL9@9,--max-binlog-size=1M,--local-infile=ON" + \
    " MYSQL57@5.7,--max-binlog-size=1M,--performance-schema=OFF,--max-allowed-packet=64M" + \
    " PRIMARY,--performance-schema=OFF REPLICA,--performance-schema=OFF,--server-id=2" + \
    " RESTORED,--performance-schema=OFF NO_GTIDS,--performance-schema=OFF,--gtid-mode=OFF"

test_postgres := "timezone=Asia/Kolkata datestyle=German extra_float_digits=-3 standard_conforming_strings=off fsync=off"

# The oldest and the newest version that a source may be. Their defaults too could alter values.
logical := "wal_level=logical max_replication_slots=200 max_wal_senders=50 wal_writer_delay=10ms timezone=America/St_Johns" + \
    " datestyle=SQL intervalstyle=sql_standard bytea_output=escape extra_float_digits=-3 fsync=off"
test_sources := "scripts/with-postgres OLDEST@14 " + logical + " -- scripts/with-postgres NEWEST@18 " + logical + " --"

service_tests := "pgbouncer:: postgres::loads_atomically kafka::a_truncate kafka::a_row_too_large kafka::a_save_mode_runs_once" + \
    " iceberg::a_rest_catalog_is_asked iceberg::jobs_that_commit rest::what_ddl"

pool :=  "--innodb-buffer-pool-size=2G"
snapshot_servers := "scripts/with-mysql SOURCE," + pool + ",--skip-log-bin TARGET," + pool + ",--skip-log-bin,--local-infile=ON"
bench_postgres := "shared_buffers=2GB max_wal_size=8GB synchronous_commit=off"
postgres_source := "scripts/with-postgres SOURCE@18 wal_level=logical max_replication_slots=50 " + bench_postgres
binlog_servers := "scripts/with-mysql SOURCE," + pool + " TARGET," + pool + ",--local-infile=ON,--server-id=2"

[private]
default:
    @just --list --unsorted

# Copy a sample shop through components into SQLite and Parquet, and show the result
demo: demo-build (guests "demo" "mask route_by_column") (python-packages "examples/demo")
    @MILLRACE=target/demo/millrace scripts/with-mysql SOURCE -- examples/demo/run

# Run the demo with the tests' build
check-demo: debug-build (guests "debug" examples) (python-packages "tests")
    MILLRACE=target/debug/millrace scripts/with-mysql SOURCE -- examples/demo/run > /dev/null

# Lint, then run every test against real servers; arguments go to `cargo test`
test *arguments: lint (check arguments)

# Run the engine through seeded workloads and faults, with no server; arguments go to `cargo test`
simulate seeds="0..1500" *arguments:
    SIMULATION_SEEDS=$1 cargo test --workspace --locked --test seeds {{ arguments }}

# The tests without the lints. One more runs at a time than there are cores, since many wait
check *arguments: (debug-build "--all-targets") (guests "debug" examples + " " + test_guests) (python-packages "tests") node-packages
    scripts/with-mysql {{ test_servers }} -- {{ test_sources }} scripts/with-postgres {{ test_postgres }} -- scripts/with-s3 -- \
        scripts/with-kafka -- scripts/with-stand-ins -- env RUST_TEST_THREADS="${RUST_TEST_THREADS:-$(($(nproc) + 1))}" \
        cargo test --workspace --locked {{ arguments }}

# Leave target/release/millrace and target/guests/NAME.wasm
build: && (guests "release" examples)
    cargo build --workspace --locked --release

# Measure speed and memory: `bench snapshot`, `shapes`, `binlog`, `postgres`, `backfill`, `scale`, `tables`, `verify`, `guest` or `tenants`
bench name *arguments: build (guests "release" test_guests) (python-packages "bench") node-packages
    {{ if name == "postgres" { postgres_source } else if name == "snapshot" { snapshot_servers } else { binlog_servers } }} -- \
        scripts/with-postgres {{ bench_postgres }} -- {{ if name == "binlog" { "scripts/with-kafka --" } else { "" } }} \
        {{ python }}/python bench/{{ name }}.py {{ arguments }}

# Follow MariaDB's binlog; needs mariadbd and mariadb-install-db
mariadb: debug-build (python-packages "tests")
    scripts/with-mysql MARIADB@mariadb MARIADB_REPLICA@mariadb,--server-id=2,--log-slave-updates TARGET -- \
        scripts/with-postgres -- cargo test --workspace --locked --test e2e mariadb -- --ignored

# Run pt-table-checksum and pt-online-schema-change against a job; needs Percona Toolkit
percona: debug-build
    scripts/with-mysql SOURCE TARGET,--local-infile=ON -- cargo test --workspace --locked --test e2e percona:: -- --ignored

# Write through PgBouncer, to Kafka 0.11 and to Iceberg's own REST catalog; needs pgbouncer
services *tests=service_tests: debug-build (python-packages "tests")
    scripts/with-mysql SOURCE TARGET -- scripts/with-postgres {{ test_postgres }} -- scripts/with-pgbouncer -- \
        scripts/with-old-kafka -- scripts/with-java-catalog -- \
        cargo test --workspace --locked --test e2e -- --include-ignored {{ tests }}

# Follow the Sakila sample database through its cascades, and cut over; the folder has jOOQ's files of it
sakila folder: debug-build (guests "debug" "mask") (python-packages "tests")
    SAKILA="$(realpath "$1")" scripts/with-mysql SOURCE,--secure-file-priv= TARGET,--local-infile=ON -- {{ test_sources }} scripts/with-postgres -- \
        cargo test --workspace --locked --test e2e sakila -- --ignored

# Drive the web page; needs Chromium. Leaves target/screenshots
browser: debug-build (guests "debug" examples) (python-packages "tests") node-packages
    scripts/with-mysql SOURCE TARGET -- cargo test --workspace --locked --test e2e outsiders::browser -- --ignored

# Check the alert rules and the dashboard's queries; needs Prometheus's promtool
monitoring:
    scripts/check-monitoring

# Check Millrace against Flink's gateway client, Spark, Kubernetes and Debezium
interop: debug-build (guests "debug" examples) (python-packages "tests") (python-packages "tests/spark")
    for peer in tests/flink-client tests/spark bench/debezium; do scripts/java-packages $peer; done
    scripts/with-mysql SOURCE -- cargo test --workspace --locked --test e2e -- --ignored outsiders::flinks iceberg::spark folders::spark encodings::spark
    scripts/with-mysql SOURCE TARGET -- scripts/with-postgres -- scripts/with-kubernetes -- \
        cargo test --workspace --locked --test e2e clusters:: -- --ignored
    scripts/with-mysql SOURCE -- scripts/with-kafka -- {{ python }}/python tests/debezium.py
    scripts/with-postgres SOURCE@18 wal_level=logical max_replication_slots=50 -- scripts/with-kafka -- {{ python }}/python tests/debezium_postgres.py
    @echo "Flink's client, Spark, Kubernetes and Debezium agree, but for tests/debezium-*differences.txt"

# Run the conformance suite on a real `doris` or `starrocks`, as `root` with no password. It leaves its databases there
cluster kind query_address http_address:
    {{ uppercase(kind) }}_QUERY="$2" {{ uppercase(kind) }}_HTTP="$3" just check -- --include-ignored "conformance::$1"

# Run a folder of Flink CDC's expression cases, and print the count that pass
flink-specs folder: debug-build
    @target/debug/flink-specs "$1"

# Check that each of Flink CDC's pipeline files in a folder is refused with advice
flink-definitions folder: debug-build
    FLINK_DEFINITIONS="$(realpath "$1")" cargo test --workspace --locked --test e2e flink_cdcs_definitions -- --ignored --nocapture

# Harm jobs under live writes and DDL: kills, rescaling, bad connections, full disks. Fails on a differing row
soak kills="200":
    just simulate 0..100000 --release
    just check -- --ignored conformance:: cases:: --skip survives_kills --skip mariadb --skip sakila
    SOAK_KILLS=$1 just check -- --include-ignored survives_kills survive_kills rescaling faults:: --skip mysql::survives_kills
    SOAK_KILLS=$1 SOAK_CRASH_SERVERS=1 just check mysql::survives_kills
    just services conformance::postgres:: conformance::kafka:: conformance::rest::
    @echo "$1 kills for each sink, with rescaling, server crashes and faults: no differing row"

# Check licences and advisories, package every crate, and run the demo with the packaged CLI
package *arguments: debug-build (guests "debug" examples) (python-packages "tests")
    scripts/package "$@"

# Pack what a release's binary stores into tests/released/NAME.tar.gz, which later code must open
capture-release binary name: (python-packages "tests")
    scripts/with-mysql RESTORED TARGET -- scripts/with-postgres -- scripts/with-s3 -- scripts/with-kafka -- \
        scripts/with-stand-ins -- {{ python }}/python tests/released/capture.py "$1" "tests/released/$2.tar.gz"

# Feed our decoders and parsers random input, with overflow checks on
fuzz rounds="20000000":
    FUZZ_ROUNDS={{ rounds }} cargo test --workspace --locked --lib fuzz

lint: (python-packages "tests") node-packages
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --locked -- -D warnings
    {{ python }}/ruff check .
    {{ python }}/ruff format --check .
    {{ python }}/mypy
    npx prettier --check {{ scripts }}
    npx eslint .
    npx tsc
    npx tsc -p host/server

format: (python-packages "tests") node-packages
    cargo fmt --all
    {{ python }}/ruff format .
    npx prettier --write {{ scripts }}

# Bundle the web page's libraries anew, with their licences, after a change to package.json or web/vendor.ts
web-vendor: node-packages
    node scripts/web-vendor.js

# Always the whole workspace: a part of it would get other features, and build everything again.
[private]
debug-build *arguments:
    cargo build --workspace --locked {{ arguments }}

# Without the connectors that the demo has no use for, which take longest to build.
[private]
demo-build:
    cargo build --locked --profile demo --package millrace --no-default-features

[private]
guests profile names:
    #!/usr/bin/env bash
    set -euo pipefail
    cargo build --locked --profile guest --target wasm32-unknown-unknown $(printf -- '-p %s ' {{ names }})
    mkdir -p target/guests
    for name in {{ names }}; do
        target/{{ profile }}/millrace guest build "target/wasm32-unknown-unknown/guest/$name.wasm" -o "target/guests/$name.wasm" > /dev/null
    done

[private]
python-packages folder:
    @test -x {{ python }}/python || python3 -m venv .tools/python
    @{{ python }}/python -m pip install --quiet --disable-pip-version-check -r {{ folder }}/requirements.txt

[private]
node-packages:
    @test node_modules/.package-lock.json -nt package.json || npm install --no-audit --no-fund --no-package-lock --silent
