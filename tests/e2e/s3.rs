//! Where S3 is, who writes to it, and what it cannot copy.

use crate::harness::*;

const KEYS: &str = "s3.access-key: millrace, s3.secret-key: '${S3_SECRET}'";

fn copy_of(database: &str) -> Job {
    SOURCE.create(database, "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    Sink::S3.snapshot(&format!("{database}.t"), "name: lake", "")
}

#[test]
fn without_path_style_the_bucket_is_in_the_hosts_name() {
    // No name server knows `lake.s3.test`, so the server is reached as a proxy.
    let server = format!("http://127.0.0.1:{}", variable("S3_PORT"));
    let job = copy_of("virtual_host").with_variable("AWS_PROXY_URL", &server);
    job.edit("name: lake", "s3.path.style.access: false");
    job.run().refuses(&["the bucket `lake` cannot stand before the endpoint's host"]);
    job.edit(&server, "http://s3.test");
    job.run().succeeds();
    Sink::S3.assert_equals(&job, SOURCE, &["virtual_host".into()]);
}

#[test]
fn a_profile_gives_the_keys_and_an_unknown_one_is_refused() {
    let job = copy_of("profiled")
        .with_variable("AWS_SHARED_CREDENTIALS_FILE", "credentials")
        .with_variable("AWS_CONFIG_FILE", "config");
    job.edit(&format!("{KEYS}, "), "");
    let profile = |name: &str, secret: &str| {
        format!("[{name}]\naws_access_key_id = millrace\naws_secret_access_key = {secret}\n")
    };
    job.write("credentials", profile("default", "wrong") + &profile("loader", "millrace-secret"));
    job.write("config", "[profile loader]\nregion = eu-west-1\n");
    job.run().refuses(&["SignatureDoesNotMatch"]);
    let job = job.with_variable("AWS_PROFILE", "laoder");
    job.run().refuses(&["cannot use the AWS profile `laoder`"]);
    let job = job.with_variable("AWS_PROFILE", "loader");
    job.run().succeeds();
    Sink::S3.assert_equals(&job, SOURCE, &["profiled".into()]);
    job.edit_file("credentials", "aws_access_key_id", "AWS_ACCESS_KEY_ID");
    job.run().refuses(&["must be spelt in lower case"]);
}

#[test]
fn a_file_too_large_to_copy_is_published() {
    let (job, proxy) = (copy_of("uncopied"), Proxy::to(&variable("S3_PORT")));
    job.edit(&format!(":{}'", variable("S3_PORT")), &format!(":{}'", proxy.port));
    // S3's answer for an object of more than 5 GB.
    let refusal = "<Error><Code>InvalidRequest</Code><Message>The specified copy source is larger than the \
        maximum allowable size for a copy source: 5368709120</Message></Error>";
    proxy.arm(Harm::Refuse("x-amz-copy-source", refusal));
    job.run().succeeds();
    assert!(proxy.has_struck() && !job.read("objects", Sink::S3, &[]).contains("staging"));
    Sink::S3.assert_equals(&job, SOURCE, &["uncopied".into()]);
}
