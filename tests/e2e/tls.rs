//! Encrypted connections, with certificates made for the test.

use std::process::Command;

use crate::harness::*;

const CERTIFICATES: &str = "
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    for ca in ca other; do openssl req -x509 $key -subj /CN=$ca -keyout $ca.key -out $ca.pem; done
    for name in server client local; do
      test $name = local && host=IP:127.0.0.1 || host=DNS:db.example
      openssl req -x509 $key -subj /CN=$name -CA ca.pem -CAkey ca.key -keyout $name.key -out $name.pem \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=$host
    done
    chown -R --reference=.. .";

/// Makes them in `folder`, and gives its path.
pub fn certificates(folder: &std::path::Path) -> String {
    std::fs::create_dir_all(folder).unwrap();
    assert!(
        Command::new("sh")
            .args(["-ec", CERTIFICATES])
            .current_dir(folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    folder.display().to_string()
}

#[test]
fn each_mode_encrypts_and_verifies_as_it_says() {
    let folder = certificates(
        &std::path::Path::new(&MYSQL80.variable("DATA")).with_file_name("certificates"),
    );
    MYSQL80.create("secure", "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    for user in ["encrypted", "certified"] {
        MYSQL80.user(user, &["SELECT ON secure.*"]);
    }
    MYSQL80.sql(&format!(
        "ALTER USER encrypted REQUIRE SSL; ALTER USER certified REQUIRE X509;
         SET GLOBAL ssl_ca = '{folder}/ca.pem', GLOBAL ssl_cert = '{folder}/server.pem', GLOBAL ssl_key = '{folder}/server.key';
         ALTER INSTANCE RELOAD TLS"
    ));
    let verified = "ssl-ca: CERTS/ca.pem, ssl-server-name: db.example";
    for (user, keys, status, words) in [
        ("encrypted", "", 0, ""),
        ("encrypted", "ssl-mode: required", 0, ""),
        ("encrypted", "ssl-mode: disabled", 2, "Access denied"),
        ("encrypted", verified, 0, ""),
        ("encrypted", "ssl-mode: verify-identity", 2, "UnknownIssuer"),
        ("encrypted", "ssl-ca: CERTS/other.pem, ssl-server-name: db.example", 2, "UnknownIssuer"),
        ("encrypted", "ssl-ca: CERTS/ca.pem", 2, "not valid for name"),
        ("encrypted", "ssl-ca: CERTS/ca.pem, ssl-mode: verify-ca", 0, ""),
        ("encrypted", "ssl-ca: CERTS/other.pem, ssl-mode: verify-ca", 2, "UnknownIssuer"),
        ("encrypted", "ssl-mode: verify-ca", 2, "ssl-ca"),
        ("encrypted", "ssl-ca: CERTS/ca.pem, ssl-mode: required", 2, "has no effect"),
        ("certified", verified, 2, "Access denied"),
        ("certified", "ssl-cert: CERTS/client.pem, ssl-key: CERTS/client.key", 0, ""),
    ] {
        let source = format!("{}, {}", MYSQL80.keys_for(user), keys.replace("CERTS", &folder));
        Job::between(source.trim_end_matches(", "), "secure.t", "type: sqlite, path: out.db", "")
            .run()
            .ends_with(status, &[words]);
    }

    // The binlog has a connection of its own kind.
    let source = format!("{}, ssl-mode: verify-ca, ssl-ca: {folder}/ca.pem", MYSQL80.keys());
    let job = Job::following(&source, "secure.t", &Sink::Sqlite.keys(), "");
    job.run().succeeds();
    MYSQL80.sql("INSERT INTO secure.t VALUES (2)");
    job.run().succeeds();
    job.assert_output_equals("sqlite", MYSQL80, "secure");
}
