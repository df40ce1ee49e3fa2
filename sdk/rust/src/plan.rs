//! What transforms and routers have in common when they plan.

use std::marker::PhantomData;

use crate::{Column, DataType, Input, IntegerType, Kind, Result, Schema, Size, TableId, TextType};

/// The table that a component is asked about, and the columns that it reads of it.
pub struct TablePlan {
    table: TableId,
    input: Schema,
    pub(crate) reads: Vec<u32>,
}

impl TablePlan {
    pub(crate) fn new(table: TableId, input: Schema) -> Self {
        TablePlan { table, input, reads: Vec::new() }
    }

    pub fn table(&self) -> &TableId {
        &self.table
    }

    pub fn input(&self) -> &Schema {
        &self.input
    }

    /// An input column. Names compare without case, as in MySQL.
    pub fn column(&self, name: &str) -> Result<&Column> {
        Ok(&self.input.columns[self.position(name)?])
    }

    /// Asks for an input column's values.
    pub fn read<K: Kind>(&mut self, name: &str) -> Result<Input<K>> {
        let position = self.position(name)?;
        check_kind::<K>(&self.input.columns[position])?;
        let slot =
            self.reads.iter().position(|&read| read as usize == position).unwrap_or_else(|| {
                self.reads.push(position as u32);
                self.reads.len() - 1
            });
        Ok(Input(slot, PhantomData))
    }

    pub(crate) fn read_types(&self) -> Vec<DataType> {
        self.reads
            .iter()
            .map(|&index| self.input.columns[index as usize].data_type.clone())
            .collect()
    }

    fn position(&self, name: &str) -> Result<usize> {
        find(self.input.columns.iter().map(|column| column.name.as_str()), name)
    }
}

pub(crate) fn find<'a>(names: impl Iterator<Item = &'a str> + Clone, name: &str) -> Result<usize> {
    let wanted = name.to_lowercase();
    names.clone().position(|name| name.to_lowercase() == wanted).ok_or_else(|| {
        format!(
            "there is no column `{name}`; the columns are {}",
            names.collect::<Vec<_>>().join(", ")
        )
        .into()
    })
}

pub(crate) fn check_kind<K: Kind>(column: &Column) -> Result<()> {
    if K::suits(&column.data_type) {
        return Ok(());
    }
    let kind = std::any::type_name::<K>().rsplit("::").next().unwrap_or_default();
    let Column { name, data_type, .. } = column;
    Err(format!("column `{name}` cannot be used as {kind}: it is {data_type}").into())
}

impl Column {
    /// A column that is never NULL.
    pub fn new(name: impl Into<String>, data_type: DataType) -> Self {
        Column { name: name.into(), data_type, nullable: false, comment: String::new() }
    }

    pub fn nullable(self) -> Self {
        Column { nullable: true, ..self }
    }
}

impl DataType {
    pub const INT: DataType = DataType::Integer(IntegerType { bits: 32, signed: true });
    pub const BIGINT: DataType = DataType::Integer(IntegerType { bits: 64, signed: true });
    pub const LONGTEXT: DataType =
        DataType::Text(TextType { size: Size::Large(u32::MAX), encoding: None });

    pub fn decimal(precision: u8, scale: u8) -> Self {
        DataType::Decimal(crate::DecimalType { precision, scale })
    }

    pub fn varchar(characters: u32) -> Self {
        DataType::Text(TextType { size: Size::Varying(characters), encoding: None })
    }

    /// The values of a whole-number type.
    pub(crate) fn integers(&self) -> Option<std::ops::RangeInclusive<i128>> {
        match *self {
            DataType::Integer(IntegerType { bits, signed: true }) => {
                Some(-(1 << (bits - 1))..=(1 << (bits - 1)) - 1)
            }
            DataType::Integer(IntegerType { bits, .. }) | DataType::Bit(bits) => {
                Some(0..=(1 << bits) - 1)
            }
            DataType::Year => Some(0..=2155),
            _ => None,
        }
    }
}
