//! Saves a table's rows in the archive. One that stays is copied, so that it keeps its identity.

use anyhow::{Result, ensure};
use arrow_array::cast::AsArray;
use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use iceberg::spec::{Schema, UnboundPartitionSpec};
use millrace_model::{Archival, Fate, Shard, record_batch};

use crate::catalog::Loaded;
use crate::contents::{Contents, Member};
use crate::rows::{DataWriter, Reader};
use crate::{Lake, layout};

pub(crate) async fn archive(lake: &Lake, archival: &Archival, table: Loaded) -> Result<()> {
    let Archival { to, shard, .. } = archival;
    match lake.catalog.load(to).await? {
        // A copy is the table's first commit.
        Some(copy) if copy.metadata.current_snapshot().is_some() => return Ok(()),
        None if archival.may_move() && archival.fate == Fate::Dropped => {
            return lake.catalog.rename(&table.id, to).await;
        }
        _ => {}
    }
    let original = Contents::read(lake, table).await?;
    let mut fields = original.schema.as_struct().fields().to_vec();
    fields.retain(|field| archival.has_column(&field.name));
    let (schema, saved) = (Schema::builder().with_fields(fields.clone()).build()?, fields.len());
    let unpartitioned = UnboundPartitionSpec::builder().build();
    lake.catalog.create(to, schema, unpartitioned, layout::usual_properties()).await?;
    if let Some(Shard { column, .. }) = shard {
        fields.push(layout::field(&original.schema, column)?.clone());
    }
    let mut copy = Contents::read(lake, lake.table(to).await?).await?;
    let mut writer = DataWriter::new(&copy.table.storage, &copy.table.metadata, &copy.schema)?;
    for file in &original.files {
        let mut reader = Reader::open(&original.table.storage, file.data(), &fields).await?;
        while let Some(rows) = reader.next_alive(&file.deleted).await? {
            let rows = of_shard(rows, shard.as_ref())?;
            let columns = rows.columns()[..saved].into();
            writer.write(record_batch(&writer.arrow, columns, rows.num_rows())?).await?;
        }
    }
    let spec = copy.table.metadata.default_partition_spec_id();
    copy.files.extend(writer.finish().await?.into_iter().map(|file| Member::added(file, spec)));
    ensure!(copy.commit(&[]).await?, "another writer has changed {to}");
    Ok(())
}

/// With a shard, the last column is the shard column.
fn of_shard(rows: RecordBatch, shard: Option<&Shard>) -> Result<RecordBatch> {
    let Some((shard, names)) = shard.zip(rows.columns().last()) else { return Ok(rows) };
    let names = names.as_string::<i32>().iter();
    let is_meant = BooleanArray::from_iter(names.map(|name| Some(name == Some(&shard.source))));
    Ok(filter_record_batch(&rows, &is_meant)?)
}
