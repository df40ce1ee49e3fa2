//! Who runs the server. That decides how long it keeps its binlog, and how its users can change a setting.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use mysql_async::Conn;

use crate::connect::select;

const DAY_SECONDS: u64 = 86_400;

/// The server's global variables, by name.
#[derive(Default)]
pub(crate) struct Variables(HashMap<String, String>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hosting {
    /// Its users can run `SET GLOBAL`, and edit its option file.
    Own,
    Rds,
    Aurora,
    CloudSql,
    Azure,
}

impl Variables {
    pub(crate) async fn load(conn: &mut Conn) -> Result<Self> {
        let query = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('aad_auth_only', 'aurora_version', 'basedir', \
            'binlog_expire_logs_seconds', 'binlog_format', 'binlog_row_image', 'expire_logs_days', 'gtid_mode', \
            'innodb_native_foreign_keys', 'log_bin', 'log_replica_updates', 'log_slave_updates', 'server_id', \
            'server_uuid', 'version')";
        let rows = select::<(String, Vec<u8>)>(conn, query).await?.into_iter();
        Ok(Variables(
            rows.map(|(name, value)| (name, String::from_utf8_lossy(&value).into())).collect(),
        ))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.get(name)?.parse().ok()
    }
}

impl Hosting {
    pub(crate) async fn find(conn: &mut Conn, variables: &Variables) -> Self {
        match Hosting::by_variables(variables) {
            Hosting::Own if retention_hours(conn).await.is_some() => Hosting::Rds,
            hosting => hosting,
        }
    }

    fn by_variables(variables: &Variables) -> Self {
        let text = |name: &str| variables.get(name).unwrap_or_default();
        if variables.get("aurora_version").is_some() {
            Hosting::Aurora
        } else if text("basedir").starts_with("/rdsdbbin/") {
            Hosting::Rds
        } else if text("version").contains("-google") {
            Hosting::CloudSql
        } else if text("version").contains("-azure") || variables.get("aad_auth_only").is_some() {
            Hosting::Azure
        } else {
            Hosting::Own
        }
    }

    /// How to change a global variable for good.
    pub(crate) fn advise_setting(self, name: &str, value: &str) -> String {
        let place = match self {
            Hosting::Own => {
                let quote = if value.parse::<u64>().is_ok() { "" } else { "'" };
                return format!(
                    "run `SET GLOBAL {name} = {quote}{value}{quote}` and put that into the server's option file"
                );
            }
            Hosting::Rds => "the instance's DB parameter group",
            Hosting::Aurora => "the DB cluster parameter group",
            Hosting::CloudSql => "the instance's database flags",
            Hosting::Azure => "the server parameters",
        };
        format!("set `{name}` to `{value}` in {place}")
    }

    pub(crate) fn advise_logging(self) -> String {
        match self {
            Hosting::Rds => "turn its automated backups on".into(),
            Hosting::Aurora => {
                format!(
                    "{}, reboot the writer and connect to it",
                    self.advise_setting("binlog_format", "ROW")
                )
            }
            Hosting::CloudSql => "turn its point-in-time recovery on".into(),
            Hosting::Own | Hosting::Azure => "start it with `--log-bin`".into(),
        }
    }

    /// How to keep the binlog for a week.
    pub(crate) fn advise_retention(self, variables: &Variables) -> String {
        match (self, variables.get("binlog_expire_logs_seconds")) {
            (Hosting::Rds | Hosting::Aurora, _) => {
                "run `CALL mysql.rds_set_configuration('binlog retention hours', 168)`".into()
            }
            (_, Some(_)) => self.advise_setting("binlog_expire_logs_seconds", "604800"),
            (_, None) => self.advise_setting("expire_logs_days", "7"),
        }
    }

    async fn own_retention_hours(self, conn: &mut Conn) -> Option<Option<u64>> {
        match self {
            Hosting::Rds | Hosting::Aurora => retention_hours(conn).await,
            _ => None,
        }
    }

    /// The age at which the server purges a binlog file. `None` if it never does, or does not tell.
    pub(crate) async fn retention_period(self, conn: &mut Conn) -> Result<Option<Duration>> {
        let variables = Variables::load(conn).await?;
        let days = variables.get("expire_logs_days").and_then(|text| text.parse::<f64>().ok());
        let seconds = match (self, self.own_retention_hours(conn).await) {
            (Hosting::Rds | Hosting::Aurora, hours) => hours.flatten().map(|hours| hours * 3600),
            _ => variables
                .number("binlog_expire_logs_seconds")
                .filter(|seconds| *seconds > 0)
                .or(days.map(|days| (days * DAY_SECONDS as f64) as u64)),
        };
        Ok(seconds.filter(|seconds| *seconds > 0).map(Duration::from_secs))
    }

    /// A warning, unless the binlog is sure to be kept for a day.
    pub(crate) async fn check_retention(
        self,
        conn: &mut Conn,
        variables: &Variables,
    ) -> Option<String> {
        let problem = self.short_retention(variables, self.own_retention_hours(conn).await)?;
        Some(format!(
            "the source {problem}, and a job that pauses for longer must copy every table again; {} to keep it for a week",
            self.advise_retention(variables)
        ))
    }

    fn short_retention(self, variables: &Variables, hours: Option<Option<u64>>) -> Option<String> {
        const AT_ONCE: &str = "purges its binlog within minutes";
        match (self, hours, variables.number("binlog_expire_logs_seconds").unwrap_or(0)) {
            (Hosting::Rds | Hosting::Aurora, None, _) => Some(format!(
                "{AT_ONCE} unless `binlog retention hours` is set, which its user cannot see"
            )),
            (_, Some(None), _) | (Hosting::Azure, _, 0) => Some(AT_ONCE.into()),
            (_, Some(Some(hours)), _) => {
                (hours < 24).then(|| format!("keeps its binlog for {hours} h"))
            }
            (_, None, seconds) => (1..DAY_SECONDS)
                .contains(&seconds)
                .then(|| format!("keeps its binlog for {seconds} s")),
        }
    }
}

/// AWS's own setting, which may be unset. `None` on other servers, and without the right to read it.
async fn retention_hours(conn: &mut Conn) -> Option<Option<u64>> {
    const NAME: &str = "binlog retention hours";
    // A user may have the right to either of them.
    for query in
        ["SELECT name, value FROM mysql.rds_configuration", "CALL mysql.rds_show_configuration"]
    {
        let Ok(rows) = select::<mysql_async::Row>(conn, query).await else { continue };
        let is_named =
            |row: &&mysql_async::Row| row.get_opt::<String, _>(0) == Some(Ok(NAME.into()));
        return rows.iter().find(is_named)?.get_opt(1)?.ok();
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(pairs: &[(&str, &str)]) -> Variables {
        Variables(pairs.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect())
    }

    #[test]
    fn each_provider_gets_advice_that_its_users_can_follow() {
        for (pairs, advice) in [
            (&[("basedir", "/rdsdbbin/mysql-8.0.28.R4/")][..], "rds_set_configuration"),
            (
                &[("aurora_version", "3.05.2"), ("basedir", "/rdsdbbin/oscar/")],
                "rds_set_configuration",
            ),
            (
                &[("version", "5.7.44-google-log")],
                "`expire_logs_days` to `7` in the instance's database flags",
            ),
            (
                &[("aad_auth_only", "OFF"), ("binlog_expire_logs_seconds", "0")],
                "in the server parameters",
            ),
        ] {
            let variables = variables(pairs);
            let hosting = Hosting::by_variables(&variables);
            assert!(hosting.advise_retention(&variables).contains(advice), "{hosting:?}");
            assert!(!hosting.advise_setting("binlog_format", "ROW").contains("SET GLOBAL"));
        }
    }

    #[test]
    fn no_expiry_keeps_the_binlog_except_on_azure_and_aws() {
        let unset = variables(&[("binlog_expire_logs_seconds", "0")]);
        assert_eq!(Hosting::Own.short_retention(&unset, None), None);
        assert!(Hosting::Azure.short_retention(&unset, None).is_some());
        assert!(Hosting::Aurora.short_retention(&unset, Some(None)).is_some());
        assert_eq!(Hosting::Rds.short_retention(&unset, Some(Some(24))), None);
    }
}
