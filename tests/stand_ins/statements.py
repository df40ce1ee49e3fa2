"""The statements that the sinks use, and no others."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import sqlglot
from sqlglot import exp
from storage import Column, Row, Table

NAME = r"`((?:[^`]|``)+)`"
TABLE = rf"{NAME}\.{NAME}"
TEXT = r"'(?:[^'\\]|\\.)*'"
DEFINITION = rf"{NAME} (\w+)(?:\(([\d,]+)\))? (NOT )?NULL"
DEFINITION += rf"( AUTO_INCREMENT)?(?: DEFAULT ({TEXT}))?(?: COMMENT {TEXT})?"
Result = tuple[list[tuple[object, ...]], list[str]] | None
JOB_IDS = count(1)
UNICODE = "enable_unicode_name_support"
# The variable that makes a follower read what the leader has, its default, and the value for that.
CONSISTENCY = {
    "doris": ("enable_strong_consistency_read", "false", "true"),
    "starrocks": ("follower_query_forward_mode", "default", "leader"),
}


def names(text: str) -> list[str]:
    return [name.replace("``", "`") for name in re.findall(NAME, text)]


def column(match: re.Match[str]) -> Column:
    numbers = tuple(map(int, match[3].split(","))) if match[3] else ()
    default = match[6] and sqlglot.parse_one(match[6], "mysql").this
    name = match[1].replace("``", "`")
    return Column(name, match[2].upper(), numbers, not match[4], default, bool(match[5]))


def evaluate(node: Any, table: Table, row: Row) -> Any:
    def value(node: Any) -> Any:
        return evaluate(node, table, row)

    match node:
        case exp.Column():
            return row[table.column(node.name).name]
        case exp.Literal() | exp.Null():
            return node.this
        case exp.Neg():
            return f"-{value(node.this)}"
        case exp.Paren() | exp.Where():
            return value(node.this)
        case exp.EQ() if isinstance(node.this, exp.Column):
            return value(node.this) == table.column(node.this.name).take(
                value(node.expression), table.dialect
            )
        case exp.EQ():
            return value(node.this) == value(node.expression)
        case exp.And() | exp.Or():
            return (all if isinstance(node, exp.And) else any)(map(value, node.flatten()))
        case exp.If():
            return value(node.args["true" if value(node.this) else "false"])
        case exp.Length():
            return str(len(value(node.this) or ""))
        case exp.Concat():
            return "".join(map(value, node.expressions))
    raise ValueError(f"cannot evaluate {node}")


class Cluster:
    def __init__(self, dialect: str, folds_names: bool) -> None:
        self.dialect, self.folds_names = dialect, folds_names
        # Those of the session whose statement is running.
        self.variables = self.default_variables()
        self.databases: dict[str, dict[str, Table]] = {}
        # Each ends a schema change, once its time has come.
        self.pending: list[tuple[float, Callable[[], None]]] = []

    def default_variables(self) -> dict[str, str]:
        name, default, _ = CONSISTENCY[self.dialect]
        variables = {"query_timeout": "300", name: default}
        variables["lower_case_table_names"] = str(int(self.folds_names))
        return variables | ({UNICODE: "false"} if self.dialect == "doris" else {})

    def stored_name(self, table: str) -> str:
        return table.lower() if self.folds_names else table

    def check_names(self, statement: str) -> None:
        if self.variables.get(UNICODE) == "false" and not "".join(names(statement)).isascii():
            raise ValueError("incorrect name; its format is ^[.a-zA-Z0-9_+-/?@#$%^&*,: ]{1,256}$")

    def advance(self) -> None:
        while self.pending and self.pending[0][0] < time.monotonic():
            self.pending.pop(0)[1]()

    def table(self, node: Any) -> Table:
        return self.databases[node.db][self.stored_name(node.name)]

    def select(self, query: Any) -> list[tuple[object, ...]]:
        table, where = self.table(query.find(exp.Table)), query.args.get("where")
        variable, _, consistent = CONSISTENCY[self.dialect]
        is_progress = query.find(exp.Table).db == "millrace"
        lags = is_progress and self.variables[variable] != consistent
        visible = table.lagging_rows if lags else table.rows
        rows = (row for row in visible.values() if not where or evaluate(where, table, row))
        return [tuple(evaluate(node, table, row) for node in query.expressions) for row in rows]

    def execute(self, sql: str) -> Result:
        self.advance()
        if sql.startswith("SELECT DATA_LENGTH FROM information_schema.tables"):
            database, table = (sqlglot.parse_one(text).this for text in re.findall(TEXT, sql))
            return [(len(str(self.databases[database][table].rows)),)], ["DATA_LENGTH"]
        if re.match("SELECT|INSERT|UPDATE|DELETE", sql):
            results = [self.run(parsed) for parsed in sqlglot.parse(sql, self.dialect)]
            return results[-1]
        if re.fullmatch(r"SET NAMES \w+", sql):
            return None
        if setting := re.fullmatch(r"SET (\w+) = '?(\w+)'?", sql):
            if setting[1] not in self.variables:
                raise ValueError(f"unknown system variable {setting[1]}")
            self.variables[setting[1]] = setting[2]
            return None
        if sql == "SHOW VARIABLES":
            return list(self.variables.items()), ["Variable_name", "Value"]
        if sql == "SHOW DATABASES":
            return [(name,) for name in self.databases], ["Database"]
        if re.match("CREATE|ALTER", sql):
            self.check_names(sql)
        database, *rest = names(sql)
        rest = list(map(self.stored_name, rest))
        match re.sub(NAME, "N", sql).split()[:6]:
            case ["CREATE", "DATABASE", "IF", "NOT", "EXISTS", "N"]:
                self.databases.setdefault(database, {})
            case ["DROP", "DATABASE", "IF", "EXISTS", "N"]:
                self.databases.pop(database, None)
            case ["SHOW", "TABLES", "FROM", "N"]:
                return [(name,) for name in self.databases[database]], ["Tables"]
            case ["SHOW", "ALTER", "TABLE", "COLUMN", "FROM", "N"]:
                jobs = self.databases[database][
                    sqlglot.parse_one(sql.split(" = ", 1)[1], self.dialect).this
                ].jobs
                return [tuple(job.values()) for job in jobs], ["JobId", "State", "Msg"]
            case ["SHOW", "CREATE", "TABLE", "N.N"]:
                return [(self.databases[database][rest[0]].properties,)], ["Properties"]
            case ["DESC", "N.N", "ALL"]:
                return self.describe(self.databases[database][rest[0]])
            case ["CREATE", "TABLE", "IF", "NOT", "EXISTS", "N.N"]:
                self.databases[database].setdefault(rest[0], self.create(sql))
            case ["DROP", "TABLE", "IF", "EXISTS", "N.N"]:
                self.databases[database].pop(rest[0], None)
            case ["TRUNCATE", "TABLE", "N.N"]:
                self.databases[database][rest[0]].rows = {}
            case ["ALTER", "TABLE", "N.N", *_]:
                self.alter(
                    self.databases[database], rest[0], re.sub(f"^ALTER TABLE {TABLE} ", "", sql)
                )
            case _:
                raise ValueError(f"unknown statement {sql:.80}")
        return None

    def run(self, statement: Any) -> Result:
        if isinstance(statement, exp.Select):
            return self.select(statement), [node.name for node in statement.expressions]
        table = self.table(statement.find(exp.Table, bfs=False))
        if isinstance(statement, exp.Insert):
            columns = [table.column(node.name).name for node in statement.this.expressions]
            rows = [
                table.take(dict(zip(columns, selected, strict=True)))
                for selected in self.select(statement.expression)
            ]
            table.rows = {} if statement.args.get("overwrite") else table.rows
            table.put(rows)
            return None
        changes = {
            table.column(assignment.this.name).name: assignment.expression
            for assignment in statement.expressions
        }
        if changes and (not table.key or set(changes) & set(table.key)):
            raise ValueError("only value columns of a table with a key can be updated")
        for key, row in list(table.rows.items()):
            if evaluate(statement.args["where"], table, row):
                del table.rows[key]
                if changes:
                    table.rows[key] = table.take(
                        row | {name: evaluate(node, table, row) for name, node in changes.items()}
                    )
        return None

    def describe(self, table: Table) -> Result:
        model = (
            "DUP_KEYS"
            if not table.key
            else "UNIQUE_KEYS"
            if self.dialect == "doris"
            else "PRIMARY_KEYS"
        )
        records = [
            {
                "IndexKeysType": "" if index else model,
                "Field": stored.name,
                **stored.shown(self.dialect),
                "Null": "YES" if stored.nullable else "NO",
                # A table without a key has one for sorting.
                "Key": "true" if stored.name in table.key or not index else "false",
                "Default": stored.default,
            }
            for index, stored in enumerate(table.columns)
        ]
        return [tuple(record.values()) for record in records], list(records[0])

    def create(self, sql: str) -> Table:
        word = "UNIQUE" if self.dialect == "doris" else "PRIMARY"
        layout = rf"\n{word} KEY\((.*)\)\nDISTRIBUTED BY HASH\(\1\)|\nDISTRIBUTED BY RANDOM"
        clauses = rf"\n\)(?:{layout})(?: BUCKETS \w+)?(?:\nPROPERTIES \((.*)\))?$"
        found = re.search(clauses, sql)
        if not found or "'replication_num' = '1'" not in (found[2] or ""):
            raise ValueError("replication num should be less than the number of available backends")
        return Table(
            self.dialect,
            list(map(column, re.finditer(f"\n  {DEFINITION}", sql))),
            names(found[1] or ""),
            found[2],
        )

    def alter(self, database: dict[str, Table], name: str, clause: str) -> None:
        table, named = database[name], names(clause)
        if any(job["State"] == "RUNNING" for job in table.jobs):
            raise ValueError("the table's state is SCHEMA_CHANGE, and not NORMAL")
        if "COLUMN" not in clause:
            named = list(map(self.stored_name, named))
        changed = re.match(f"MODIFY COLUMN {DEFINITION}", clause)
        if changed and column(changed).default != table.column(named[0]).default:
            raise ValueError("Can not change default value")
        match self.dialect, re.sub(NAME, "N", clause).split():
            case _, ["RENAME", "N"] if named[0] not in database:
                database[named[0]] = database.pop(name)
            case "doris", [
                "REPLACE",
                "WITH",
                "TABLE",
                "N",
                "PROPERTIES",
                "('swap'",
                "=",
                "'false')",
            ]:
                database[name] = database.pop(named[0])
            case "starrocks", ["SWAP", "WITH", "N"]:
                database[name], database[named[0]] = database[named[0]], table
            case ("doris", ["RENAME", "COLUMN", "N", "N"]) | (
                "starrocks",
                ["RENAME", "COLUMN", "N", "TO", "N"],
            ):
                old = table.column(named[0])
                table.key = [
                    named[1] if key_column == old.name else key_column for key_column in table.key
                ]
                columns = [
                    replace(stored, name=named[1]) if stored == old else stored
                    for stored in table.columns
                ]
                table.reshape(
                    columns, [row | {named[1]: row[old.name]} for row in table.rows.values()]
                )
            case _, ["ADD" | "MODIFY" | "DROP", "COLUMN", "N", *_] if named[0] not in table.key:
                job = {"JobId": str(next(JOB_IDS)), "State": "RUNNING", "Msg": ""}
                table.jobs.append(job)
                self.pending.append(
                    (time.monotonic() + 0.05, lambda: self.change_column(table, clause, job))
                )
            case _:
                raise ValueError(f"cannot alter it: {clause:.80}")

    def change_column(self, table: Table, clause: str, job: dict[str, str]) -> None:
        [name, *_], found, rows = (
            names(clause),
            re.search(DEFINITION, clause),
            list(table.rows.values()),
        )
        try:
            if name == "cancelled":
                raise ValueError("a tablet is short of replicas")
            if not found:
                table.reshape(
                    [stored for stored in table.columns if stored != table.column(name)], rows
                )
            elif clause.startswith("ADD"):
                added = column(found)
                table.reshape(
                    [*table.columns, added], [row | {name: added.default} for row in rows]
                )
            else:
                table.reshape(
                    [
                        column(found) if stored == table.column(name) else stored
                        for stored in table.columns
                    ],
                    rows,
                )
            job["State"] = "FINISHED"
        except ValueError as error:
            job.update(State="CANCELLED", Msg=str(error))
