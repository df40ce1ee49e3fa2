//! A file that is open only while it is written to, so that thousands of tables need no more
//! descriptors than one.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

/// The kernel takes a few large writes for much less than many small ones.
const WRITE_BYTES: usize = 256 << 10;
/// How much may wait in the kernel's cache for the file's last sync.
const UNSYNCED_BYTES: usize = 8 << 20;

pub(crate) struct Appender {
    path: PathBuf,
    open: Option<BufWriter<File>>,
    unsynced_bytes: usize,
}

impl Appender {
    pub(super) fn create(path: PathBuf) -> io::Result<Self> {
        File::create_new(&path)?;
        Ok(Appender { path, open: None, unsynced_bytes: 0 })
    }
}

/// Linux takes this hint to write dirty pages out, without waiting for them.
#[cfg(target_os = "linux")]
fn start_writeback(file: &File) {
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &File) {}

impl Write for Appender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let open = match &mut self.open {
            Some(open) => open,
            closed => {
                let file = OpenOptions::new().append(true).open(&self.path)?;
                closed.insert(BufWriter::with_capacity(WRITE_BYTES, file))
            }
        };
        open.write(bytes).inspect(|count| self.unsynced_bytes += count)
    }

    /// Closes the file, and must follow the last write. Another write opens it again.
    fn flush(&mut self) -> io::Result<()> {
        let Some(open) = self.open.take() else { return Ok(()) };
        let file = open.into_inner()?;
        if self.unsynced_bytes >= UNSYNCED_BYTES {
            self.unsynced_bytes = 0;
            start_writeback(&file);
        }
        Ok(())
    }
}
