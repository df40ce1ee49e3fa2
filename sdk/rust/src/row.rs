//! Plain structs as rows.

use crate::{Any, Batch, Column, DataType, Field, Input, Output, Result, Rows};

/// A struct made with [`row!`](crate::row).
pub trait Row: Sized {
    #[doc(hidden)]
    fn fields() -> Vec<Declared>;
    #[doc(hidden)]
    fn read(batch: &Batch, columns: &[Input<Any>], row: usize) -> Option<Self>;
    #[doc(hidden)]
    fn write(&self, rows: &mut Rows, columns: &[Output<Any>]);
}

/// Declares structs whose fields are columns. Each field's type is a [`Field`]. After it may come
/// `= TYPE`, the [`DataType`] of the column that it writes.
///
/// ```
/// use millrace_guest::{DataType, Decimal};
///
/// millrace_guest::row! {
///     pub struct Priced {
///         pub net: Decimal = DataType::decimal(10, 2),
///         pub note: Option<String>,
///     }
/// }
/// ```
#[macro_export]
macro_rules! row {
    ($($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty $(= $data_type:expr)?),+ $(,)?
    })+) => {$(
        $(#[$meta])*
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $type),+
        }

        impl $crate::Row for $name {
            fn fields() -> Vec<$crate::Declared> {
                vec![$($crate::Declared::new::<$type>(stringify!($field), stringify!($type))$(.written_as($data_type))?),+]
            }

            #[inline]
            fn read(batch: &$crate::Batch, columns: &[$crate::Input<$crate::Any>], row: usize) -> Option<Self> {
                let mut values = columns.iter().map(|column| batch.get(*column, row));
                Some($name { $($field: $crate::Field::from_value(values.next()?)?),+ })
            }

            #[inline]
            fn write(&self, rows: &mut $crate::Rows, columns: &[$crate::Output<$crate::Any>]) {
                for (column, value) in columns.iter().zip([$($crate::Field::to_value(&self.$field)),+]) {
                    rows.push(*column, value);
                }
            }
        }
    )+};
}

/// One field of a [`Row`].
#[doc(hidden)]
pub struct Declared {
    pub(crate) name: &'static str,
    rust_type: &'static str,
    data_type: DataType,
    nullable: bool,
    holds: fn(&DataType) -> bool,
    suits: fn(&DataType) -> bool,
}

impl Declared {
    pub fn new<F: Field>(name: &'static str, rust_type: &'static str) -> Self {
        let name = name.trim_start_matches("r#");
        Declared {
            name,
            rust_type,
            data_type: F::data_type(),
            nullable: F::NULLABLE,
            holds: F::holds,
            suits: F::suits,
        }
    }

    pub fn written_as(self, data_type: DataType) -> Self {
        Declared { data_type, ..self }
    }

    pub(crate) fn check_holds(&self, column: &Column) -> Result<()> {
        let Declared { name, rust_type, .. } = self;
        if !(self.holds)(&column.data_type) {
            return Err(format!(
                "`{name}: {rust_type}` cannot hold every value of {}",
                column.data_type
            )
            .into());
        }
        if column.nullable && !self.nullable {
            return Err(format!(
                "`{name}` may be NULL, so its field must be `Option<{rust_type}>`"
            )
            .into());
        }
        Ok(())
    }

    pub(crate) fn column(&self) -> Result<Column> {
        let Declared { name, rust_type, data_type, nullable, .. } = self;
        match (self.suits)(data_type) {
            true => Ok(Column { nullable: *nullable, ..Column::new(*name, data_type.clone()) }),
            false => Err(format!("`{name}: {rust_type}` cannot be written as {data_type}").into()),
        }
    }
}
