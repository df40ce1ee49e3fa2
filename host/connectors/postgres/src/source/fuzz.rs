//! Feeds the decoders of the log and of COPY bytes that are nearly right.

use std::sync::Arc;

use millrace_model::{
    Column, Identity, LogicalType, NativeType, Operation, Position, Schema, Size, Subscription,
    Table, TableId,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::copy::push_row;
use super::pgoutput::{Message, RowChange};
use super::position::WalPosition;
use super::rows::Subscribed;
use super::values::ColumnBuilder;
use super::version::{ColumnVersion, Version};

/// Each with a value as the server prints it, and as its `send` function gives it.
fn samples() -> Vec<(Column, &'static str, Vec<u8>)> {
    use LogicalType::*;
    let numeric = [0, 2, 0, 0, 0x40, 0, 0, 2, 0, 12, 0x13, 0x88].to_vec();
    let samples = [
        (Boolean, "boolean", "t", vec![1]),
        (Int { bits: 16, signed: true }, "smallint", "-2", vec![0xFF, 0xFE]),
        (Int { bits: 32, signed: true }, "integer", "7", vec![0, 0, 0, 7]),
        (Int { bits: 64, signed: true }, "bigint", "1", 1_i64.to_be_bytes().into()),
        (Float, "real", "-Infinity", vec![0xFF, 0x80, 0, 0]),
        (Double, "double precision", "0.5", 0.5_f64.to_be_bytes().into()),
        (Decimal { precision: 10, scale: 2 }, "numeric", "-12.50", numeric.clone()),
        (Decimal { precision: 60, scale: 2 }, "numeric", "-12.50", numeric),
        (Date, "date", "0044-03-15 BC", (-746_117_i32).to_be_bytes().into()),
        (
            DateTime { precision: 6 },
            "timestamp without time zone",
            "2000-01-01 00:00:00.25",
            250_000_i64.to_be_bytes().into(),
        ),
        (
            Timestamp { precision: 6 },
            "timestamp with time zone",
            "1999-12-31 23:59:59+00",
            (-1_000_000_i64).to_be_bytes().into(),
        ),
        (
            Time { precision: 6 },
            "time without time zone",
            "24:00:00",
            86_400_000_000_i64.to_be_bytes().into(),
        ),
        (Json, "jsonb", "[1]", b"\x01[1]".into()),
        (LogicalType::long_text(), "uuid", "abababab-abab-abab-abab-abababababab", vec![0xAB; 16]),
        (LogicalType::long_text(), "text", "é", "é".into()),
        (Binary { size: Size::Large(u32::MAX) }, "bytea", r"\x00ff", vec![0, 0xFF]),
    ];
    let samples = samples.into_iter().enumerate().map(|(index, (logical, base, text, binary))| {
        let native = NativeType {
            name: base.into(),
            unbounded: base.into(),
            base: base.into(),
            definitions: Vec::new(),
        };
        (
            Column {
                native: Some(native.into()),
                ..Column::new(format!("c{index}"), logical, true)
            },
            text,
            binary,
        )
    });
    samples.collect()
}

fn subscribed(columns: &[Column]) -> Subscribed {
    let column = ColumnVersion {
        type_oid: 1,
        modifier: -1,
        altered_by: 1,
        meaning: Vec::new(),
        expression: None,
        collation: None,
    };
    let version = Version {
        columns: vec![column; columns.len()],
        last_number: 99,
        key: 0,
        is_partitioned: false,
        parts: Vec::new(),
    };
    let identity = Some(Identity {
        table: 5,
        columns: (1..=columns.len() as u16).collect(),
        may_be_from_query: false,
        version: version.text().unwrap(),
    });
    let table = Table {
        id: TableId::new("public", "t"),
        schema: Schema { columns: columns.into(), identity, ..Schema::default() },
    };
    Subscribed::new(Subscription::new(&table, &Position::from(WalPosition::new(1, 0)))).unwrap()
}

fn garble(dice: &mut SmallRng, message: &[u8]) -> Vec<u8> {
    let mut garbled = message.to_vec();
    for _ in 0..dice.random_range(0..4) {
        let place = dice.random_range(0..garbled.len());
        match dice.random_range(0..8) {
            0 => garbled.truncate(place + 1),
            1..4 => garbled[place] = b"09-.: nut\0\x7F\x80\xFF"[dice.random_range(0..13)],
            _ => garbled[place] = dice.random(),
        }
    }
    garbled
}

#[test]
fn both_formats_give_the_same_values() {
    for (column, text, binary) in samples() {
        let [mut from_text, mut from_binary] = [(); 2].map(|()| ColumnBuilder::new(&column, 1));
        from_text.push_text(text.as_bytes()).unwrap();
        from_binary.push_binary(&binary).unwrap();
        assert_eq!(&from_text.finish().unwrap(), &from_binary.finish().unwrap(), "{text}");
    }
}

#[test]
fn fuzz() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(30_000, |rounds| rounds.parse().unwrap());
    let (mut dice, samples) = (SmallRng::seed_from_u64(22), samples());
    let (columns, count) = (
        Vec::from_iter(samples.iter().map(|sample| sample.0.clone())),
        (samples.len() as u16).to_be_bytes(),
    );
    let (mut relation, mut tuple, mut copied) =
        ([&b"R\0\0\0\x05public\0t\0f"[..], &count].concat(), count.to_vec(), count.to_vec());
    for (column, text, binary) in &samples {
        relation
            .extend([b"\x01", column.name.as_bytes(), b"\0\0\0\0\x01\xFF\xFF\xFF\xFF"].concat());
        tuple.extend([b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat());
        copied.extend([&(binary.len() as u32).to_be_bytes()[..], binary].concat());
    }
    let update = [&b"U\0\0\0\x05O"[..], &tuple, b"N", &tuple].concat();
    let others = [
        &relation[..],
        b"B\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\x01\0\0\0\x07",
        b"T\0\0\0\x01\0\0\0\0\x05",
    ];
    let Some(Message::Relation(described)) = Message::parse(&relation) else {
        panic!("the sample is no relation")
    };
    let (described, mut change, mut decoded) = (Arc::new(described), RowChange::default(), 0);
    for round in 0..rounds {
        Message::parse(&garble(&mut dice, others[round % others.len()]));
        let mut builders =
            Vec::from_iter(columns.iter().map(|column| ColumnBuilder::new(column, 1)));
        if push_row(&mut builders, &garble(&mut dice, &copied)).is_some() {
            builders
                .into_iter()
                .filter_map(|builder| builder.finish().ok())
                .for_each(|array| assert_eq!(array.len(), 1));
        }
        let message = garble(&mut dice, &update);
        if change.read(&message, columns.len()).is_none() || !change.new.is_present {
            continue;
        }
        let mut table = subscribed(&columns);
        table.lay_out(&described, || true);
        let pushed = [Operation::UpdateBefore, Operation::UpdateAfter]
            .into_iter()
            .try_for_each(|operation| table.push(5, (&change, &message), operation, 0).map(drop));
        if let Ok(Some(images)) = pushed.and_then(|()| table.finish(0)) {
            assert_eq!(images.rows.num_rows(), 2);
            decoded += 1;
        }
    }
    assert!(decoded > rounds / 5, "only {decoded} changes were decoded");
}
