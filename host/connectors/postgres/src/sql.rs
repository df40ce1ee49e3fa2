//! Pieces of SQL that the source and the sink both write.

pub(crate) const QUOTE: millrace_sql::Quote = millrace_sql::Quote('"');
/// Equal in two sessions exactly when they are in the same database. A copy of a cluster has the
/// system identifier of its original, so that would not do.
pub(crate) const DATABASE_IDENTITY: &str =
    "concat(extract(epoch FROM pg_postmaster_start_time()), ' ', current_database())";

/// Joins to the attribute `a` the sequence `s` that is its identity, or that is all of its default.
pub(crate) const SEQUENCE_OF_ATTRIBUTE: &str = "JOIN pg_sequence s ON s.seqrelid IN ( \
    SELECT objid FROM pg_depend WHERE (classid, refclassid, refobjid, refobjsubid, deptype) = ('pg_class'::regclass, 'pg_class'::regclass, a.attrelid, a.attnum, 'i') \
    UNION ALL SELECT refobjid FROM pg_attrdef JOIN pg_depend ON (classid, objid, refclassid) = ('pg_attrdef'::regclass, pg_attrdef.oid, 'pg_class'::regclass) \
    WHERE (adrelid, adnum) = (a.attrelid, a.attnum) AND pg_get_expr(adbin, adrelid) = format('nextval(%L::regclass)', refobjid::regclass))";

/// For a session with `standard_conforming_strings`.
pub(crate) fn string(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// A value as its type prints it. A cast to text gives something else for some types, and a row of
/// NULLs would pass for NULL.
pub(crate) fn printed(value: &str) -> String {
    format!("CASE pg_catalog.num_nulls({value}) WHEN 0 THEN pg_catalog.concat({value}) END")
}
