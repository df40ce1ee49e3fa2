//! For a cut-over: the tables' sequences, defaults and constraints.

use anyhow::Result;
use millrace_model::definitions::{
    DefaultValue, Definitions, Expression, Omission, Reference, Rule, Sequence,
};
use millrace_model::{Column, Diagnostic, Index, IndexKind, IndexPart, LogicalType, TableId};
use serde::Deserialize;

use super::server::Server;
use super::session::Parameter;
use crate::sql::{QUOTE, SEQUENCE_OF_ATTRIBUTE};

/// The names of the columns `numbers` of the table `table`.
fn names(table: &str, numbers: &str) -> String {
    format!(
        "ARRAY(SELECT attname FROM unnest({numbers}) WITH ORDINALITY listed(number, place) JOIN pg_attribute ON (attrelid, attnum) = ({table}, number) ORDER BY place)"
    )
}

/// What only PostgreSQL's own tools can carry over.
const OMITTED: &str = "SELECT format('the trigger `%s` of %s', tgname, tgrelid::regclass) AS what FROM pg_trigger WHERE tgrelid = ANY ($1) AND NOT tgisinternal \
    UNION SELECT format('the index %s', indexrelid::regclass) FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = ANY ($1) \
      AND (indpred IS NOT NULL OR indexprs IS NOT NULL OR NOT indimmediate OR relam <> (SELECT oid FROM pg_am WHERE amname = 'btree')) \
    UNION SELECT format('the policy `%s` of %s', polname, polrelid::regclass) FROM pg_policy WHERE polrelid = ANY ($1) \
    UNION SELECT format('the %s %s', CASE rulename WHEN '_RETURN' THEN 'view' ELSE format('rule `%s` of', rulename) END, ev_class::regclass) \
      FROM pg_rewrite r JOIN pg_depend ON (classid, objid, refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass) WHERE refobjid = ANY ($1) \
    UNION SELECT format('the check `%s` of the domain %s', conname, contypid::regtype) FROM pg_constraint JOIN pg_attribute ON atttypid = contypid WHERE attrelid = ANY ($1) \
    UNION SELECT format('the routine %s', p.oid::regprocedure) FROM pg_proc p WHERE pronamespace IN (SELECT relnamespace FROM pg_class WHERE oid = ANY ($1)) \
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid) = ('pg_proc'::regclass, p.oid) AND deptype IN ('e', 'i')) ORDER BY 1";

#[derive(Deserialize)]
struct ColumnRules {
    table: u32,
    name: String,
    expression: Option<String>,
    /// `s`tored, `v`irtual or empty.
    generated: String,
    /// `a`lways, by `d`efault or empty.
    identity: String,
    sequence: Option<(TableId, String, i64, bool)>,
}

#[derive(Deserialize)]
struct Constraint {
    table: u32,
    name: String,
    /// `c`heck, `f`oreign key, or `u`nique index.
    kind: char,
    columns: Vec<String>,
    parent: Option<u32>,
    parent_columns: Vec<String>,
    definition: String,
}

#[derive(Deserialize)]
struct Omitted {
    what: String,
}

pub(super) async fn read(server: &Server, tables: &[TableId]) -> Result<Definitions> {
    let (view, mut definitions) = (server.watch.look_at(tables).await?, Definitions::default());
    let oids = Vec::from_iter(tables.iter().filter_map(|id| Some(view.catalog.named(id)?.oid)));
    let columns = format!(
        "SELECT a.attrelid::int8 AS table, a.attname AS name, pg_get_expr(d.adbin, d.adrelid) AS expression, a.attgenerated AS generated, a.attidentity AS identity, \
         (SELECT json_build_array(json_build_object('database', nspname, 'table', relname), \
            format('INCREMENT BY %s MINVALUE %s MAXVALUE %s CACHE %s %s', seqincrement, seqmin, seqmax, seqcache, CASE WHEN seqcycle THEN 'CYCLE' ELSE 'NO CYCLE' END), \
            seqincrement, has_sequence_privilege(c.oid, 'SELECT')) \
          FROM (SELECT) one {SEQUENCE_OF_ATTRIBUTE} JOIN pg_class c ON c.oid = s.seqrelid JOIN pg_namespace n ON n.oid = c.relnamespace) AS sequence \
         FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum) \
         WHERE a.attrelid = ANY ($1) AND NOT a.attisdropped AND (a.atthasdef OR a.attidentity <> '') ORDER BY a.attnum"
    );
    for rules in server.session.rows::<ColumnRules>(&columns, Parameter::Oids(&oids)).await? {
        let (id, schema) =
            (&view.catalog.relations[&rules.table].id, &view.described[&rules.table].schema);
        if let Some(column) = schema.column(&rules.name) {
            definitions
                .rules
                .entry(id.clone())
                .or_default()
                .push(column_rule(server, column, rules).await?);
        }
    }
    let constraints = format!(
        "SELECT conrelid::int8 AS table, conname AS name, contype AS kind, {} AS columns, nullif(confrelid, 0)::int8 AS parent, {} AS parent_columns, pg_get_constraintdef(oid) AS definition \
         FROM pg_constraint WHERE conrelid = ANY ($1) AND contype IN ('c', 'f') AND conparentid = 0 \
         UNION ALL SELECT indrelid::int8, relname, 'u', {}, NULL, '{{}}', '' FROM pg_index JOIN pg_class ON oid = indexrelid \
         WHERE indrelid = ANY ($1) AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL ORDER BY 2",
        names("conrelid", "conkey"),
        names("confrelid", "confkey"),
        names("indrelid", "(indkey::int2[])[0:indnkeyatts - 1]"),
    );
    for Constraint { table, name, kind, columns, parent, parent_columns, definition } in
        server.session.rows(&constraints, Parameter::Oids(&oids)).await?
    {
        let rule = match (kind, parent.and_then(|oid| view.catalog.relations.get(&oid))) {
            ('c', _) => Rule::Check {
                name,
                expression: Expression { sql: definition, is_native: true, columns },
                is_enforced: true,
            },
            ('f', Some(parent)) => Rule::ForeignKey(Reference {
                name,
                columns,
                parent: parent.id.clone(),
                parent_columns,
                actions: actions_in(&definition),
            }),
            _ if view.described[&table].schema.key_names() == columns => continue,
            _ => Rule::Index(Index {
                name,
                kind: IndexKind::Unique,
                ..Index::primary(columns.iter().map(IndexPart::whole).collect())
            }),
        };
        definitions.rules.entry(view.catalog.relations[&table].id.clone()).or_default().push(rule);
    }
    let omitted =
        server.session.rows::<Omitted>(OMITTED, Parameter::Oids(&oids)).await?.into_iter();
    definitions.omitted = omitted
        .map(|Omitted { what }| Omission {
            what,
            reason: "`pg_dump --schema-only` has its statement".into(),
        })
        .collect();
    Ok(definitions)
}

async fn column_rule(server: &Server, column: &Column, rules: ColumnRules) -> Result<Rule> {
    let (name, sql) = (rules.name, rules.expression.unwrap_or_default());
    if let Some((id, options, step, may_read)) = rules.sequence {
        let quoted = QUOTE.table(&id);
        anyhow::ensure!(
            may_read,
            Diagnostic::new(format!("the source's user may not read the sequence {id}"))
                .help(format!("run `GRANT SELECT ON SEQUENCE {quoted} TO ...`"))
        );
        let next: i64 = server
            .session
            .value(
                &format!("(SELECT last_value + is_called::int * ({step})::int8 FROM {quoted})"),
                Parameter::None,
            )
            .await?;
        let generation = [("a", "ALWAYS"), ("d", "BY DEFAULT")]
            .into_iter()
            .find_map(|(letter, words)| (rules.identity == letter).then_some(words));
        return Ok(Rule::Increment {
            column: name,
            next: next.max(1) as u64,
            sequence: Some(Sequence { id, options, next, generation }),
        });
    }
    let expression =
        |sql| Expression { sql, is_native: true, columns: column.derived_from.clone() };
    if !rules.generated.is_empty() {
        return Ok(Rule::Generated {
            column: name,
            expression: expression(sql),
            is_stored: rules.generated == "s",
        });
    }
    let value = portable_default(&sql, &column.data_type)
        .unwrap_or_else(|| DefaultValue::Expression(expression(sql)));
    Ok(Rule::Default { column: name, value: Some(value), on_update: None })
}

/// One that MySQL reads too.
fn portable_default(sql: &str, data_type: &LogicalType) -> Option<DefaultValue> {
    use LogicalType::*;
    if let (DateTime { precision } | Timestamp { precision }, "now()" | "CURRENT_TIMESTAMP") =
        (data_type, sql)
    {
        return Some(DefaultValue::CurrentTime { sql: format!("CURRENT_TIMESTAMP({precision})") });
    }
    let is_bare = ["true", "false"].contains(&sql)
        || sql.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    if is_bare && matches!(data_type, Boolean | Int { .. } | Decimal { .. } | Float | Double) {
        return Some(DefaultValue::Literal { sql: sql.into(), text: Some(sql.into()) });
    }
    let (text, cast) = sql.strip_prefix('\'')?.split_once("'::")?;
    let is_plain =
        !text.contains(['\'', '\\']) && !cast.contains(['\'', '(', ':']) && !data_type.has_date();
    is_plain.then(|| DefaultValue::Literal { sql: format!("'{text}'"), text: Some(text.into()) })
}

/// The clauses of a foreign key's definition from its first action on, if it has any.
fn actions_in(definition: &str) -> String {
    let clauses = [") MATCH ", ") ON UPDATE ", ") ON DELETE ", ") DEFERRABLE", ") NOT VALID"];
    let start = clauses.iter().filter_map(|clause| definition.find(clause)).min();
    start.map(|start| definition[start + 1..].into()).unwrap_or_default()
}
