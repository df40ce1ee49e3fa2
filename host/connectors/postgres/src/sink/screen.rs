//! Finds the rows that a table's CHECK and NOT NULL constraints would refuse, in one query. A write
//! only tells that there is one.

use anyhow::Result;
use arrow_array::RecordBatch;
use millrace_model::{Placement, Unstorable};
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::encode::{Encoder, parameters, unnest};
use super::layout::Layout;
use crate::connect::Plainly;

/// Each constraint's complaint, the condition for it, and its columns. A trigger could change a row
/// before it is checked, so a table with one that may fire has none.
const CONSTRAINTS: &str = "WITH tested(complaint, condition, numbers) AS ( \
    SELECT format('new row violates check constraint \"%s\" (PostgreSQL error 23514)', conname), \
    '(' || pg_get_expr(conbin, conrelid) || ') IS FALSE', conkey FROM pg_constraint WHERE conrelid = $1::regclass AND contype = 'c' \
    UNION ALL SELECT format('null value in column \"%s\" violates not-null constraint (PostgreSQL error 23502)', attname), \
    format('%I IS NULL', attname), ARRAY[attnum] FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND attnotnull) \
    SELECT complaint, condition, array_agg(attname::text ORDER BY attnum), array_agg(format_type(atttypid, atttypmod) \
    || CASE WHEN attcollation = 0 THEN '' ELSE ' COLLATE ' || attcollation::regcollation::text END ORDER BY attnum) \
    FROM tested JOIN pg_attribute ON attrelid = $1::regclass AND attnum = ANY (numbers) \
    WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE NOT tgisinternal \
    AND tgrelid IN (SELECT $1::regclass UNION SELECT relid FROM pg_partition_tree($1::regclass)) \
    AND tgenabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\")) \
    GROUP BY 1, 2 ORDER BY 1";

/// Comes inside a transaction. `rows` have no value that cannot be encoded.
pub(super) async fn violations(
    client: &Client,
    layout: Layout,
    to: &Placement,
    rows: &RecordBatch,
) -> Result<Vec<Unstorable>> {
    let schema = &to.table.schema;
    let (mut complaints, mut cases, mut columns, mut selected) =
        (Vec::new(), String::new(), Vec::new(), Vec::new());
    for constraint in client.query_typed(CONSTRAINTS, &[(&to.name, Type::TEXT)]).await.plainly()? {
        let (names, types): (Vec<String>, Vec<String>) =
            (constraint.try_get(2)?, constraint.try_get(3)?);
        let index_of = |name: &String| {
            schema.columns.iter().position(|column| layout.stored_name(&column.name) == *name)
        };
        // One that depends on a column of the target's own is left to the write.
        let Some(used) = names.iter().map(index_of).collect::<Option<Vec<_>>>() else { continue };
        let condition: &str = constraint.try_get(1)?;
        if condition.ends_with("IS NULL")
            && used.iter().all(|&column| rows.column(column).null_count() == 0)
        {
            continue;
        }
        for (column, declared) in used.into_iter().zip(types) {
            if !columns.contains(&column) {
                columns.push(column);
                selected.push(format!(
                    "c{column}::{declared} AS {}",
                    layout.quoted(&schema.columns[column].name)
                ));
            }
        }
        cases += &format!(" WHEN {condition} THEN {}", complaints.len());
        complaints.push(constraint.try_get::<_, String>(0)?);
    }
    if complaints.is_empty() {
        return Ok(Vec::new());
    }
    let query = format!(
        "SELECT array_agg(_millrace_row), array_agg(complaint) FROM (SELECT _millrace_row, CASE{cases} END AS complaint FROM \
         (SELECT row_number() OVER () AS _millrace_row, {} FROM {}) typed) tested WHERE complaint IS NOT NULL HAVING count(*) > 0",
        selected.join(", "),
        unnest(schema, &columns)
    );
    let arrays = Encoder::new(layout, schema, rows).arrays(&columns)?;
    client.batch_execute("SAVEPOINT screen").await.plainly()?;
    let found = client.query_typed(&query, &parameters(&arrays)).await;
    // A condition may fail for some row, as by dividing by zero. The write then finds that row.
    client.batch_execute("ROLLBACK TO screen; RELEASE screen").await.plainly()?;
    let Some(found) = found.unwrap_or_default().pop() else { return Ok(Vec::new()) };
    let (numbers, indices): (Vec<i64>, Vec<i32>) = (found.try_get(0)?, found.try_get(1)?);
    let refusal = |(number, index): (i64, i32)| Unstorable {
        column: None,
        row: Some(number as usize - 1),
        reason: format!("the target refuses: {}", complaints[index as usize]),
        help: millrace_sql::MAKE_ROOM.into(),
    };
    Ok(numbers.into_iter().zip(indices).map(refusal).collect())
}
