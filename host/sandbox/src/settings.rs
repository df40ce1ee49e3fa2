//! How one rule uses a component.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use millrace_model::{Diagnostic, Limits};

use crate::Usage;
use crate::guest_log::Allowance;

/// Has no `Debug`, because the config may hold secrets.
pub struct Settings {
    /// The component's name in messages.
    pub name: String,
    pub config_json: String,
    /// Names and values of variables; a guest's messages show the name in place of the value.
    pub secrets: Vec<(String, String)>,
    /// What the guest may read, by name.
    pub files: BTreeMap<String, Vec<u8>>,
    pub limits: Limits,
    pub usage: Arc<Usage>,
    pub(crate) log: Mutex<Allowance>,
}

impl Settings {
    /// Reads the files at once, so that every instance sees the same content.
    pub fn new(
        name: &str,
        config_json: String,
        secrets: Vec<(String, String)>,
        files: &[(String, PathBuf)],
        limits: Limits,
    ) -> Result<Arc<Self>, Diagnostic> {
        let (mut room, mut contents) = (limits.memory_bytes, BTreeMap::new());
        for (key, path) in files {
            let content = read_limited(path, room).map_err(|error| {
                Diagnostic::new(format!(
                    "cannot read the file {} for {name}: {error}",
                    path.display()
                ))
            })?;
            let content = content.ok_or_else(|| {
                Diagnostic::new(format!(
                    "the files of {name} are larger than its memory limit of {}",
                    Limits::megabytes(limits.memory_bytes)
                ))
                .help(Limits::advice("memory"))
            })?;
            room -= content.len() as u64;
            contents.insert(key.clone(), content);
        }
        Ok(Arc::new(Settings {
            name: name.into(),
            config_json,
            secrets,
            files: contents,
            limits,
            usage: Arc::default(),
            log: Mutex::default(),
        }))
    }
}

/// `None` if the file has more than `limit` bytes.
pub(crate) fn read_limited(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    let file = File::open(path)?;
    let mut content = Vec::with_capacity(file.metadata()?.len().min(limit) as usize);
    file.take(limit.saturating_add(1)).read_to_end(&mut content)?;
    Ok(Some(content).filter(|content| content.len() as u64 <= limit))
}
