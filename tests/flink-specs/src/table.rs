//! The table that every case reads. MySQL has no columns of some of its types, so it is built here.

use std::sync::Arc;

use arrow_array::types::Decimal256Type;
use arrow_array::*;
use arrow_buffer::{NullBuffer, OffsetBuffer, i256};
use arrow_schema::DataType;
use millrace_expr::{Clock, Field, Fraction, Moment, Type, Variance};
use millrace_model::Size;
use millrace_model::temporal::{SECOND, timestamp_to_datetime};

pub(crate) struct Column {
    pub(crate) field: Field,
    /// Its type, comment and default, as Flink CDC prints them.
    pub(crate) declared: String,
    /// Three rows.
    pub(crate) values: ArrayRef,
}

fn column(name: &str, data_type: Type, declared: &str, values: ArrayRef) -> Column {
    let declared = if declared.is_empty() { data_type.to_string() } else { declared.into() };
    Column {
        field: Field {
            name: name.into(),
            data_type,
            nullable: name != "id_",
            variance: Variance::None,
        },
        declared,
        values,
    }
}

fn rows<T>([first, second]: [T; 2]) -> Vec<Option<T>> {
    vec![Some(first), Some(second), None]
}

fn integers(values: &[i64]) -> ArrayRef {
    Arc::new(Int64Array::from(values.to_vec()))
}

/// One for each word.
fn texts(words: &str) -> ArrayRef {
    Arc::new(StringArray::from(Vec::from_iter(words.split(' '))))
}

/// A length of 0 is NULL.
fn lists(data_type: &Type, lengths: &[usize], items: ArrayRef) -> ArrayRef {
    let DataType::List(field) = data_type.arrow() else {
        unreachable!("arrays and maps are lists")
    };
    let nulls = NullBuffer::from_iter(lengths.iter().map(|length| *length > 0));
    Arc::new(ListArray::new(
        field,
        OffsetBuffer::from_lengths(lengths.iter().copied()),
        items,
        Some(nulls),
    ))
}

fn records(types: [Type; 2], columns: [ArrayRef; 2]) -> ArrayRef {
    let DataType::Struct(fields) =
        Type::Row(types.map(|data_type| (String::new(), data_type)).into()).arrow()
    else {
        unreachable!("rows are structs")
    };
    let nulls = columns[0].nulls().cloned();
    Arc::new(StructArray::new(fields, columns.into(), nulls))
}

pub(crate) fn columns() -> Vec<Column> {
    let whole = |name, bits, value: i64| {
        column(name, Type::Int(bits), "", Arc::new(Int64Array::from(rows([value, -value]))))
    };
    let float = |name, data_type, value: f64| {
        column(name, data_type, "", Arc::new(Float64Array::from(rows([value, -value]))))
    };
    let decimal = |name, precision, scale, values: [i128; 2]| {
        column(
            name,
            Type::Decimal { precision, scale },
            "",
            Arc::new(PrimitiveArray::<Decimal256Type>::from(rows(values.map(i256::from_i128)))),
        )
    };
    let text = |name, declared, values| {
        column(name, Type::Text, declared, Arc::new(StringArray::from(rows::<&str>(values))))
    };
    let bytes = |name, size, declared, values: [&str; 2]| {
        column(
            name,
            Type::Bytes(size),
            declared,
            Arc::new(BinaryArray::from(rows(values.map(str::as_bytes)))),
        )
    };
    let time = |digits: u8, values: [(i64, i64, i64); 2]| {
        let values =
            values.map(|(hour, minute, second)| (hour * 3600 + minute * 60 + second) * SECOND);
        column(
            &format!("time_{digits}_"),
            Type::Time(Fraction::of(digits)),
            &format!("TIME({digits})"),
            Arc::new(Int64Array::from(rows(values))),
        )
    };
    let mut columns = vec![
        column("id_", Type::Int(64), "BIGINT 'Identifier'", integers(&[1, -1, 0])),
        column(
            "bool_",
            Type::Boolean,
            "BOOLEAN 'George' 'false'",
            Arc::new(BooleanArray::from(rows([true, false]))),
        ),
        whole("tinyint_", 8, 2),
        whole("smallint_", 16, 3),
        whole("int_", 32, 4),
        whole("bigint_", 64, 5),
        float("float_", Type::Float, 7.7_f32.into()),
        float("double_", Type::Double, 88.88),
        decimal("decimal_10_0_", 10, 0, [1234567890, -9876543210]),
        decimal("decimal_20_2_", 20, 2, [12345678901234567890, -98765432109876543210]),
        text("char_", "CHAR(140) 'Let''s Tweet' '...'", ["Alice", "爱丽丝"]),
        text("varchar_", "VARCHAR(140)", ["Zorro", "疯帽子"]),
        text("string_", "", ["From A to Z is Lie", "天地玄黄宇宙洪荒"]),
        bytes("binary_", Size::Fixed(640), "BINARY(640)", ["Lorem ipsum", "一二三四五"]),
        bytes("varbinary_", Size::Varying(640), "VARBINARY(640)", ["dolor sit amet", "六七八九十"]),
        bytes("bytes_", Size::Large(u32::MAX), "BYTES", ["amet consectetuer", "吾輩は猫である"]),
    ];
    columns.extend(timestamps());
    columns.extend([
        column("date_", Type::Date, "", Arc::new(Int64Array::from(rows([20001231, 20010101])))),
        time(0, [(19, 43, 17), (12, 34, 45)]),
        time(6, [(21, 45, 3), (23, 45, 7)]),
        time(9, [(3, 59, 59), (2, 30, 5)]),
    ]);
    columns.extend(nested());
    columns
}

fn timestamps() -> Vec<Column> {
    // With the offsets of Shanghai, Berlin and Puerto Rico in January 1970.
    type MillisAndNanos = (i64, i64);
    const VALUES: [(u8, i32, [MillisAndNanos; 2]); 3] = [
        (0, 8, [(123456789, 123456), (723456789, 723456)]),
        (6, 1, [(234567891, 234561), (834567891, 834561)]),
        (9, -4, [(345678912, 345612), (945678912, 945612)]),
    ];
    let clocks = [
        (Clock::Plain, "", "TIMESTAMP(#)"),
        (Clock::Zoned, "tz_", "TIMESTAMP(#) WITH TIME ZONE"),
        (Clock::Instant, "ltz_", "TIMESTAMP_LTZ(#)"),
    ];
    let of_clock = |(clock, infix, declared): (Clock, &str, &str)| {
        VALUES.map(|(digits, hours, values)| {
            let moments = values.map(|(millis, nanos)| {
                let micros = millis * 1000 + nanos / 1000;
                let micros =
                    if clock == Clock::Instant { micros } else { timestamp_to_datetime(micros) };
                i128::from(Moment {
                    micros,
                    nanos: (nanos % 1000) as u16,
                    offset: if clock == Clock::Zoned { hours * 3600 } else { 0 },
                })
            });
            column(
                &format!("timestamp_{infix}{digits}_"),
                Type::Timestamp(clock, Fraction::of(digits)),
                &declared.replace('#', &digits.to_string()),
                Arc::new(Decimal128Array::from(rows(moments))),
            )
        })
    };
    clocks.into_iter().flat_map(of_clock).collect()
}

fn nested() -> [Column; 6] {
    let (int, words) = (Type::Int(32), Type::Array(Box::new(Type::Text)));
    let list = |name, data_type: Type, lengths: [usize; 2], items| {
        column(name, data_type.clone(), "", lists(&data_type, &[lengths[0], lengths[1], 0], items))
    };
    let map = |name, key: &Type, value: &Type, columns| {
        list(
            name,
            Type::Map(key.clone().into(), value.clone().into()),
            [3, 3],
            records([key.clone(), value.clone()], columns),
        )
    };
    let letters = lists(&words, &[3, 3, 5, 2, 2, 3], texts("O N E T W O T H R E E Y I E R S A N"));
    let person = records(
        [Type::Text, int.clone()],
        [
            Arc::new(StringArray::from(rows(["Alice", "Derrida"]))),
            Arc::new(Int64Array::from(rows([5, 7]))),
        ],
    );
    let documents = [
        r#"{"array":[1,2,{"kk":1.123}],"k":1,"object":{"k":"hello"}}"#,
        r#"[{"k":1},"hello",{"k":2}]"#,
    ];
    [
        list(
            "array_int_",
            Type::Array(int.clone().into()),
            [7, 8],
            integers(&[1, 1, 2, 3, 5, 8, 13, 2, 3, 5, 7, 11, 13, 17, 19]),
        ),
        list(
            "array_string_",
            words.clone(),
            [5, 5],
            texts("one one two three five 二 san 五 qi 十一"),
        ),
        map(
            "map_int_string_",
            &int,
            &Type::Text,
            [integers(&[1, 2, 3, 1, 2, 3]), texts("one two three yi er san")],
        ),
        map(
            "map_string_array_string_",
            &Type::Text,
            &words,
            [texts("one two three 一 二 三"), letters],
        ),
        column(
            "complex_row_",
            Type::Row(vec![("name".into(), Type::Text), ("length".into(), int.clone())]),
            "",
            person,
        ),
        column("variant_", Type::Variant, "", Arc::new(StringArray::from(rows(documents)))),
    ]
}
