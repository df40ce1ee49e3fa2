//! The row form, through the native test helper.

use millrace_guest::testing::Sample;
use millrace_guest::{
    ByRow, DataType, Date, DateTime, Decimal, NoConfig, Result, RowTransform, Time, Timestamp,
    TransformPlan,
};

millrace_guest::row! {
    struct Every {
        flag: bool, small: i16, big: u64, single: f32, double: Option<f64>, price: Decimal = DataType::decimal(50, 3),
        day: Date, moment: DateTime, instant: Timestamp, span: Time, r#type: Option<String>, bytes: Vec<u8>,
    }
    struct Sentence { text: String }
    struct Word { word: String }
}

struct Same;

impl RowTransform for Same {
    type Config = NoConfig;
    type Input = Every;
    type Output = Every;

    fn new(_: NoConfig) -> Result<Self> {
        Ok(Same)
    }

    fn apply(&self, row: Every) -> Result<Every> {
        Ok(row)
    }
}

struct Words;

impl RowTransform for Words {
    type Config = NoConfig;
    type Input = Sentence;
    type Output = Vec<Word>;

    fn new(_: NoConfig) -> Result<Self> {
        Ok(Words)
    }

    fn arrange(&self, plan: &mut TransformPlan) -> Result<()> {
        plan.remove("text")
    }

    fn apply(&self, row: Sentence) -> Result<Vec<Word>> {
        Ok(row.text.split_whitespace().map(|word| Word { word: word.into() }).collect())
    }
}

#[test]
fn every_type_of_field_keeps_its_value() {
    let columns = [
        "flag BOOLEAN",
        "small TINYINT UNSIGNED",
        "big BIT(64)",
        "single FLOAT",
        "double DOUBLE",
        "price DECIMAL(5,3)",
        "day DATE",
        "moment DATETIME(6)",
        "instant TIMESTAMP",
        "span TIME",
        "type JSON",
        "bytes BLOB",
    ];
    let mut row = [
        "true",
        "255",
        "18446744073709551615",
        "0.1",
        "NULL",
        "-12.345",
        "0000-00-00",
        "9999-12-31 23:59:59.999999",
        "2038-01-19 03:14:07",
        "-838:59:59",
        "[\"é\"]",
        "AB",
    ];
    let output = Sample::new(columns, &[row]).unwrap().transform::<ByRow<Same>>("{}").unwrap();
    row[11] = "4142";
    assert_eq!(output, [row]);
}

#[test]
fn a_row_may_give_none_or_several() {
    let sample =
        Sample::new(["id INT", "text TEXT"], &[["1", "a b"], ["2", ""], ["3", "c"]]).unwrap();
    assert_eq!(
        sample.transform::<ByRow<Words>>("{}").unwrap(),
        [["1", "a"], ["1", "b"], ["3", "c"]]
    );
}

#[test]
fn a_field_that_cannot_hold_its_column_is_refused_while_planning() {
    let refusal = |column, value| {
        Sample::new([column], &[[value]])
            .unwrap()
            .transform::<ByRow<Words>>("{}")
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        refusal("text TEXT", "NULL"),
        "`text` may be NULL, so its field must be `Option<String>`"
    );
    assert_eq!(refusal("text INT", "1"), "`text: String` cannot hold every value of INT");
}
