//! Expected values follow the documentation of Flink CDC, of Flink SQL and of Java's classes.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, StringArray};
use millrace_model::{Column, Diagnostic};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::*;

impl Functions for () {
    fn names(&self) -> Vec<String> {
        Vec::new()
    }

    fn result(&self, _: usize, _: &[Column]) -> Result<Column, Diagnostic> {
        unreachable!("there are no names")
    }
}

/// The value for one row, in which `n` is 7, `s` is `héllo` and `none` is NULL.
fn value(expression: &str) -> Result<String, String> {
    let field = |(name, data_type): (&str, _)| Field {
        name: name.into(),
        data_type,
        nullable: true,
        variance: Variance::None,
    };
    let fields = &[("n", Type::INT), ("s", Type::Text), ("none", Type::INT)].map(field);
    let inputs: [ArrayRef; 3] = [
        Arc::new(Int64Array::from(vec![7])),
        Arc::new(StringArray::from(vec!["héllo"])),
        Arc::new(Int64Array::from(vec![None])),
    ];
    let settings = &Settings {
        zone: Zone::parse("Europe/Berlin").unwrap(),
        namespace: String::new(),
        decimal_digits: 65,
        is_lossy: false,
        text_operators: crate::TextOperators::Sql,
        metadata: Vec::new(),
    };
    let projection = Projection::parse(&format!("{expression} AS x"), &|text| Ok(text.into()));
    let program = projection
        .and_then(|parsed| {
            Program::compile(
                Some(&parsed),
                None,
                Scope { table: ["", "d", "t"], fields, settings, functions: &() },
            )
        })
        .map_err(|failure| failure.error.message)?;
    let events = Events { types: inputs[1].clone(), times: inputs[0].clone() };
    let evaluated = program
        .run(&inputs.clone().map(Some), &events, 1, &mut |_, _, _| unreachable!())
        .map_err(|fault| format!("{fault:?}"))?;
    let output = program.outputs.last().unwrap();
    let array =
        output.passes.map_or_else(|| evaluated.computed.last().unwrap(), |input| &inputs[input]);
    assert_eq!(
        to_stored(array, &output.field.data_type).data_type(),
        &output.field.data_type.stored().arrow(),
        "{expression}"
    );
    Ok(text(array, &output.field.data_type, 0))
}

/// Each line is `expression => value`, where `!` stands for an error.
#[track_caller]
fn check(cases: &str) {
    let cases = cases.lines().filter_map(|line| line.trim().split_once(" => "));
    let wrong = cases
        .filter(|(expression, expected)| value(expression).as_deref().unwrap_or("!") != *expected);
    let wrong = Vec::from_iter(wrong.map(|(expression, expected)| {
        format!("{expression}: {:?}, not {expected}", value(expression))
    }));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn comparisons_are_never_null() {
    check(
        "n = 7.0 => true
        none = none => false
        none <> 1 => true
        none < 1 => false
        n BETWEEN 7 AND 8 => true
        none NOT BETWEEN 1 AND 2 => true
        n NOT IN (1, 2) => true
        s IN ('a', 'héllo') => true
        none IS NOT DISTINCT FROM none => true
        n IS DISTINCT FROM none => true
        s LIKE 'l+o' => true
        s NOT LIKE '^l' => true
        s LIKE 'h_l%' => true
        s LIKE 'l%' => false
        s LIKE 'h.l%' => false
        s LIKE 'llo' => !
        s LIKE s => !
        s LIKE s || '%' => true
        s LIKE 'h_llo' ESCAPE '#' => true
        s SIMILAR TO 'h_l%' => true
        (n > 1) IS NOT FALSE => true",
    );
}

#[test]
fn numbers_are_exact_or_refused() {
    check(
        "-n % 4 => -3
        0.1 + 0.2 => 0.3
        ROUND(2.5, 0) => 3
        CEIL(-1.5) => -1
        n + 2147483647 => !
        n / 0 => !
        none / 0 => null
        CAST(300 AS TINYINT) => 44
        CAST('x' AS INT) => null
        CAST(1e10 AS VARCHAR) => 1.0E10
        CAST(12.345 AS DECIMAL(4, 2)) => 12.35",
    );
}

#[test]
fn text_is_counted_in_characters() {
    check(
        r"SUBSTR(s, 2, 2) => él
        SUBSTR(s, -2) => lo
        LEFT(s, 2) || RIGHT(s, 1) => héo
        s || none => null
        CONCAT(none, s, 'x') => null
        POSITION('l' IN s) => 3
        LOCATE('l', s, 4) => 4
        OVERLAY(s PLACING 'X' FROM 2 FOR 3) => hXo
        RPAD(s, 7, 'ab') => hélloab
        CONCAT_WS('-', 'a', CAST(NULL AS VARCHAR), s) => a-héllo
        TRIM(BOTH 'ho' FROM s) => éll
        REGEXP_REPLACE(s, '(l+)', '[$1]') => hé[$1]o
        REGEXP_EXTRACT('foothebar', 'foo(.*?)(bar)', 2) => bar
        REGEXP_COUNT(s, 'l') => 2
        FROM_BASE64(TO_BASE64(s)) => héllo
        REPEAT(s, 2000000000) => !",
    );
}

#[test]
fn times_follow_the_zone_and_the_calendar() {
    check(
        "FROM_UNIXTIME(44) => 1970-01-01 01:00:44
        FROM_UNIXTIME(1720000000, 'dd.MM.yy h:mm a') => 03.07.24 11:46 AM
        UNIX_TIMESTAMP('1970-01-01 08:00:01 +0800', 'yyyy-MM-dd HH:mm:ss X') => 1
        UNIX_TIMESTAMP('1970-01-01 01:00:01') => 1
        TO_DATE('31/01/2024', 'dd/MM/yyyy') => 2024-01-31
        TO_DATE('2024-13-45') => !
        TIMESTAMPADD(MONTH, 1, TO_TIMESTAMP('2024-01-31 10:00:01')) => 2024-02-29T10:00:01
        TIMESTAMPDIFF(HOUR, TO_TIMESTAMP('2024-01-01 10:30:00'), TO_TIMESTAMP('2024-01-02 10:00:00')) => 23
        TIMESTAMP '2024-01-01 00:00:01' - INTERVAL '1' DAY => 2023-12-31T00:00:01
        EXTRACT(WEEK FROM DATE '1994-09-27') => 39
        DAYOFWEEK(DATE '1994-09-27') => 3
        DAYOFYEAR(DATE '1994-09-27') => 270
        DATE_FORMAT(TO_TIMESTAMP_LTZ(0, 3), 'EEE MMM d HH') => Thu Jan 1 01
        NOW() = CURRENT_TIMESTAMP => true",
    );
}

#[test]
fn a_branch_that_is_not_taken_cannot_fail() {
    check(
        "IF(n = 7, 1, 1 % 0) => 1
        CASE n WHEN 1 THEN 1 % 0 WHEN 7 THEN 2 END => 2
        COALESCE(none, n, 1 % 0) => 7
        n = 7 OR 1 % 0 = 1 => true",
    );
}

#[test]
fn fuzz_expressions_never_panic() {
    const LEAVES: &str = "n s none NULL TRUE 0 -1 2 9223372036854775807 -2147483648 1.5 1e308 99999999999999999999999999999999999999.9 '' 'é' '(' 'yyyy-MM-dd' '[1]' \
        '9999-12-31' DATE'0001-01-01' TIME'23:59:59' NOW() LOCALTIMESTAMP ARRAY[n] MAP[s,n] ROW(n,s) YEAR SECOND";
    const FORMS: [&str; 22] = [
        "# + #",
        "# - #",
        "# * #",
        "# / #",
        "# % #",
        "-#",
        "# || #",
        "# < #",
        "# AND #",
        "# LIKE #",
        "# IN (#, #)",
        "#[#]",
        "IF(#, #, #)",
        "COALESCE(#, #)",
        "CASE # WHEN # THEN # END",
        "# + INTERVAL '9' MONTH",
        "CAST(# AS DECIMAL(65, 30))",
        "CAST(# AS TIMESTAMP)",
        "CAST(# AS VARCHAR)",
        "CAST(# AS TINYINT)",
        "CAST(# AS DATE)",
        "# #",
    ];
    fn random(rng: &mut SmallRng, depth: u32, names: &[&str]) -> String {
        let form = match rng.random_range(0..3) {
            _ if depth == 0 || rng.random_bool(0.2) => {
                return Vec::from_iter(LEAVES.split_whitespace()).choose(rng).unwrap().to_string();
            }
            0 => format!("({})", FORMS.choose(rng).unwrap()),
            _ => format!(
                "{}({})",
                names.choose(rng).unwrap(),
                vec!["#"; rng.random_range(1..=3)].join(", ")
            ),
        };
        String::from_iter(form.chars().map(|character| {
            if character == '#' { random(rng, depth - 1, names) } else { character.into() }
        }))
    }
    let rounds =
        std::env::var("FUZZ_ROUNDS").map_or(20_000, |text| text.parse::<usize>().unwrap() / 10);
    let (rng, names) = (&mut SmallRng::seed_from_u64(1), Vec::from_iter(functions::names()));
    let evaluated = (0..rounds).filter(|round| {
        let expression = random(rng, 1 + *round as u32 % 2, &names);
        std::panic::catch_unwind(|| value(&expression).is_ok())
            .unwrap_or_else(|_| panic!("on {expression}"))
    });
    assert!(evaluated.count() > rounds / 10);
}
