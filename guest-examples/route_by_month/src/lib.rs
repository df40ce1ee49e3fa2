//! Sends each row to the table of the month in `column`: `dw.orders` becomes `dw.orders_202401`.
//! A `TIMESTAMP` counts in UTC.

use millrace_guest::{Any, Batch, DataType, Destination, Input, Result, Router, RouterPlan, Value};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// A DATE, DATETIME or TIMESTAMP.
    column: String,
    /// As `database.table`, without the month.
    table: String,
    /// The first month, as `2024-01`.
    from: String,
    /// The last month.
    to: String,
    /// The table for NULL and for other months, which are rejected without it.
    default: Option<String>,
}

pub struct RouteByMonth {
    column: Input<Any>,
    first: usize,
    tables: Vec<Destination>,
    default: Option<Destination>,
}

impl Router for RouteByMonth {
    type Config = Config;

    fn plan(config: Config, plan: &mut RouterPlan) -> Result<Self> {
        let data_type = &plan.column(&config.column)?.data_type;
        if !matches!(data_type, DataType::Date | DataType::Datetime(_) | DataType::Timestamp(_)) {
            return Err(format!("`{}` is {data_type}, which has no month", config.column).into());
        }
        let (first, last) = (parse_month(&config.from)?, parse_month(&config.to)?);
        if !(first..first + 1200).contains(&last) {
            return Err("`to` must be in the hundred years that begin with `from`".into());
        }
        let tables = (first..=last).map(|month| {
            plan.destination(&format!("{}_{:04}{:02}", config.table, month / 12, month % 12 + 1))
        });
        Ok(RouteByMonth {
            tables: tables.collect::<Result<_>>()?,
            default: config.default.map(|table| plan.destination(&table)).transpose()?,
            column: plan.read(&config.column)?,
            first,
        })
    }

    fn route(&self, batch: &Batch, row: usize) -> Result<Destination> {
        let date = match batch.get(self.column, row) {
            Some(Value::Date(date)) => Some(date),
            Some(Value::DateTime(moment)) => Some(moment.date),
            Some(Value::Timestamp(instant)) => Some(instant.to_utc().date),
            _ => None,
        };
        let table = date.and_then(|date| {
            self.tables.get(month(date.year, date.month)?.checked_sub(self.first)?)
        });
        table.copied().or(self.default).ok_or_else(|| {
            let date = date.map_or("NULL".into(), |date| date.to_string());
            format!("{date} is not between `from` and `to`, and there is no `default`").into()
        })
    }
}

/// Counted from the year 0.
fn month(year: u16, month: u8) -> Option<usize> {
    (1..=12).contains(&month).then(|| usize::from(year) * 12 + usize::from(month) - 1)
}

fn parse_month(text: &str) -> Result<usize> {
    let parsed = text
        .split_once('-')
        .and_then(|(year, digits)| month(year.parse().ok()?, digits.parse().ok()?));
    parsed.ok_or_else(|| format!("`{text}` is no month like `2024-01`").into())
}

millrace_guest::export_router!(RouteByMonth);

#[cfg(test)]
mod tests {
    use millrace_guest::testing::Sample;

    #[test]
    fn months_outside_the_range_go_to_the_default() {
        let config = r#"{"column": "at", "table": "d.t", "from": "2023-12", "to": "2024-01", "default": "d.rest"}"#;
        let dates = [
            ["2023-11-30"],
            ["2023-12-01"],
            ["2024-01-31"],
            ["2024-02-01"],
            ["2024-00-00"],
            ["NULL"],
        ];
        let tables =
            Sample::new(["at DATE"], &dates).unwrap().route::<super::RouteByMonth>(config).unwrap();
        assert_eq!(tables, ["d.rest", "d.t_202312", "d.t_202401", "d.rest", "d.rest", "d.rest"]);
    }
}
