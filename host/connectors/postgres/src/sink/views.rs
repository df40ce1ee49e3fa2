//! Keeps views across a change of their columns' types, which the server refuses while they exist.
//!
//! They are dropped and made again in the transaction that changes the type, so readers never miss them.

use anyhow::Result;
use millrace_model::Diagnostic;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use crate::connect::{Plainly, is_refusal, reason_naming_dependants};

/// The views on some columns of a table and on those views, each after all that it reads.
const DEPENDENT: &str = r"
WITH RECURSIVE reader(view, relation, attnum) AS NOT MATERIALIZED (
  SELECT r.ev_class, d.refobjid, d.refobjsubid FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid
  WHERE d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass AND r.rulename = '_RETURN' AND r.ev_class <> d.refobjid),
dependent(view, depth) AS (
  SELECT view, 1 FROM reader JOIN pg_attribute a ON (a.attrelid, a.attnum) = (relation, reader.attnum)
  WHERE relation = $1::regclass AND a.attname = ANY ($2)
  UNION SELECT reader.view, depth + 1 FROM dependent JOIN reader ON relation = dependent.view WHERE depth < 100),
ordered AS (SELECT view, max(depth) AS depth FROM dependent GROUP BY 1)
SELECT name, kind, c.relowner::regrole::text, pg_has_role(c.relowner, 'USAGE'),
  format('CREATE %s %s%s%s AS %s%s', kind, name, ' WITH (' || array_to_string(c.reloptions, ', ') || ')',
    (SELECT format(' TABLESPACE %I', spcname) FROM pg_tablespace WHERE oid = c.reltablespace),
    rtrim(pg_get_viewdef(c.oid), ';'), CASE c.relkind WHEN 'm' THEN ' WITH NO DATA' END),
  ARRAY[format('ALTER %s %s OWNER TO %s', kind, name, c.relowner::regrole)]
  || ARRAY(SELECT format('GRANT %s%s ON %s TO %s%s', privilege_type, columns, name,
      CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
    FROM (SELECT c.relacl, '' UNION ALL SELECT attacl, format(' (%I)', attname) FROM pg_attribute WHERE attrelid = c.oid) lists(list, columns),
    aclexplode(list) WHERE grantee <> c.relowner)
  || ARRAY(SELECT format('COMMENT ON %s IS %L', CASE objsubid WHEN 0 THEN kind || ' ' || name ELSE format('COLUMN %s.%I', name, attname) END, description)
    FROM pg_description LEFT JOIN pg_attribute ON (attrelid, attnum) = (objoid, objsubid) WHERE objoid = c.oid AND classoid = 'pg_class'::regclass)
  || ARRAY(SELECT format('ALTER VIEW %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, adrelid))
    FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE adrelid = c.oid)
  || ARRAY(SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = c.oid)
  || ARRAY(SELECT pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = c.oid AND rulename <> '_RETURN')
  || ARRAY(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid)
  || ARRAY(SELECT 'REFRESH MATERIALIZED VIEW ' || name WHERE c.relkind = 'm' AND c.relispopulated)
FROM ordered JOIN pg_class c ON c.oid = view,
  format('%s.%I', c.relnamespace::regnamespace, c.relname) name,
  concat(CASE c.relkind WHEN 'm' THEN 'MATERIALIZED ' END, 'VIEW') kind
ORDER BY depth, c.oid";

/// Takes back what the default privileges of the job's user have granted on a new view.
const REVOCATIONS: &str = "SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', $1, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) \
    FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass AND grantee <> relowner";

pub(super) struct View {
    name: String,
    creation: String,
    /// They give it its owner, grants, comments, defaults, triggers, rules, indexes and rows.
    fittings: Vec<String>,
}

pub(super) fn advise_membership(owner: &str) -> String {
    format!("run `GRANT {owner} TO ...` for the job's user, so that it can make that view again")
}

/// Drops the views that depend on these columns of `table`, which is quoted.
pub(super) async fn set_aside(
    client: &Client,
    table: &str,
    columns: &[String],
) -> Result<Vec<View>> {
    if columns.is_empty() {
        return Ok(Vec::new());
    }
    let rows = client
        .query_typed(DEPENDENT, &[(&table, Type::TEXT), (&columns, Type::TEXT_ARRAY)])
        .await
        .plainly()?;
    let mut views = Vec::new();
    for row in rows.iter().rev() {
        let (name, kind, owner): (String, &str, &str) =
            (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
        if !row.try_get::<_, bool>(3)? {
            let message = format!(
                "cannot change a type in {table}: the view {name} depends on it, and belongs to {owner}"
            );
            return Err(Diagnostic::new(message).help(advise_membership(owner)).into());
        }
        run(client, &name, &format!("DROP {kind} {name}")).await?;
        views.insert(0, View { name, creation: row.try_get(4)?, fittings: row.try_get(5)? });
    }
    Ok(views)
}

pub(super) async fn restore(client: &Client, views: Vec<View>) -> Result<()> {
    for View { name, creation, fittings } in views {
        run(client, &name, &creation).await?;
        let revocations =
            client.query_typed(REVOCATIONS, &[(&name, Type::TEXT)]).await.plainly()?;
        let revocations =
            revocations.iter().map(|row| row.try_get(0)).collect::<Result<Vec<String>, _>>()?;
        run(client, &name, &[revocations, fittings].concat().join("; ")).await?;
    }
    Ok(())
}

async fn run(client: &Client, view: &str, sql: &str) -> Result<()> {
    match client.batch_execute(sql).await {
        Err(error) if is_refusal(&error) => {
            let message = format!(
                "cannot keep the view {view} across a change of type: {}",
                reason_naming_dependants(&error)
            );
            Err(Diagnostic::new(message)
                .help("change or drop that view, and run the job again")
                .into())
        }
        result => result.plainly(),
    }
}
