//! WASI's file system, read-only, over the files that a component carries. It never touches a disk.
//!
//! Values are dynamic here, so that the cases of WASI's types need only be named where they occur.

use std::collections::HashMap;
use std::sync::Arc;

use wasmtime::component::{LinkerInstance, Resource, Val};
use wasmtime::{Result, StoreContextMut, bail, ensure, format_err};
use xxhash_rust::xxh3::xxh3_64;

use crate::bundle::Bundle;
use crate::instance::State;

/// Every resource of WASI. Only its number means something.
pub(crate) struct Handle;

/// Lower numbers are those of the standard streams.
const FIRST_HANDLE: u32 = 16;
const MAX_PATH_BYTES: usize = 4096;

/// The inner error is a case of WASI's `error-code`.
type Reply = std::result::Result<Val, &'static str>;

#[derive(Clone)]
enum Open {
    Folder(String),
    File(String, Arc<[u8]>),
    /// With how far it has been read.
    Stream(Arc<[u8]>, usize),
    /// A folder, and the last of its names that has been read.
    Listing(String, Option<String>),
}

/// What one instance has open.
pub(crate) struct Files {
    pub(crate) bundle: Arc<Bundle>,
    open: HashMap<u32, Open>,
    handles_made: u32,
    /// How many more bytes of content may be open.
    room: u64,
}

impl Open {
    fn bytes(&self) -> u64 {
        match self {
            Open::File(_, content) | Open::Stream(content, _) => content.len() as u64,
            Open::Folder(_) | Open::Listing(..) => 0,
        }
    }
}

impl Files {
    pub(crate) fn new(bundle: Arc<Bundle>, room: u64) -> Self {
        Files { bundle, open: HashMap::new(), handles_made: 0, room }
    }

    fn add(&mut self, open: Open) -> Result<Resource<Handle>> {
        ensure!(open.bytes() <= self.room, "its open files are larger than its memory limit");
        let handle = FIRST_HANDLE + self.handles_made % (u32::MAX - FIRST_HANDLE);
        (self.room, self.handles_made) = (self.room - open.bytes(), handle - FIRST_HANDLE + 1);
        self.open.insert(handle, open);
        Ok(Resource::new_own(handle))
    }

    pub(crate) fn close(&mut self, handle: u32) {
        self.room += self.open.remove(&handle).map_or(0, |open| open.bytes());
    }

    /// The bundle's top folders, each with its path.
    pub(crate) fn preopen(&mut self) -> Result<Vec<(Resource<Handle>, String)>> {
        const MOST: usize = 8;
        let bundle = self.bundle.clone();
        let names =
            std::iter::successors(bundle.next_in("", None), |name| bundle.next_in("", Some(name)));
        let folders = names.take(MOST).filter_map(|name| name.strip_suffix('/'));
        folders.map(|name| Ok((self.add(Open::Folder(name.into()))?, format!("/{name}")))).collect()
    }

    /// `None` at the end of the stream.
    pub(crate) fn read(&mut self, handle: u32, most_bytes: u64) -> Option<Vec<u8>> {
        let Open::Stream(content, offset) = self.open.get_mut(&handle)? else { return None };
        let rest = content.get(*offset..).filter(|rest| !rest.is_empty())?;
        let part = &rest[..rest.len().min(most_bytes as usize)];
        *offset += part.len();
        Some(part.into())
    }

    fn descriptor_type(&self, path: &str) -> Reply {
        match self.bundle.file(path) {
            Some(_) => Ok(Val::Enum("regular-file".into())),
            None if self.bundle.is_folder(path) => Ok(Val::Enum("directory".into())),
            None => Err("no-entry"),
        }
    }

    fn stat(&self, path: &str) -> Reply {
        Ok(record([
            ("type", self.descriptor_type(path)?),
            ("link-count", Val::U64(1)),
            ("size", Val::U64(self.bundle.file(path).map_or(0, |file| file.size))),
            ("data-access-timestamp", Val::Option(None)),
            ("data-modification-timestamp", Val::Option(None)),
            ("status-change-timestamp", Val::Option(None)),
        ]))
    }

    fn metadata_hash(&self, path: &str) -> Reply {
        self.descriptor_type(path)?;
        Ok(record([("lower", Val::U64(xxh3_64(path.as_bytes()))), ("upper", Val::U64(0))]))
    }

    fn next_entry(&mut self, handle: u32) -> Reply {
        let Some(Open::Listing(folder, last)) = self.open.get_mut(&handle) else {
            return Err("bad-descriptor");
        };
        let Some(name) = self.bundle.next_in(folder, last.as_deref()) else {
            return Ok(Val::Option(None));
        };
        *last = Some(name.into());
        let kind = if name.ends_with('/') { "directory" } else { "regular-file" };
        let name = Val::String(name.trim_end_matches('/').into());
        Ok(Val::Option(Some(record([("type", Val::Enum(kind.into())), ("name", name)]).into())))
    }
}

fn record<const N: usize>(fields: [(&str, Val); N]) -> Val {
    Val::Record(fields.map(|(name, value)| (name.into(), value)).into())
}

/// The path that `relative` names from `folder`.
fn resolve(folder: &str, relative: &str) -> std::result::Result<String, &'static str> {
    if folder.len() + relative.len() > MAX_PATH_BYTES {
        return Err("name-too-long");
    }
    let mut parts = Vec::new();
    for part in folder.split('/').chain(relative.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop().filter(|_| !parts.is_empty()).ok_or("not-permitted")?),
            name => parts.push(name),
        }
    }
    Ok(parts.join("/"))
}

/// `name` is that of a method in `wasi:filesystem/types`, all of which give a `result`.
pub(crate) fn define(instance: &mut LinkerInstance<State>, name: &str) -> Result<()> {
    let method = name.rsplit('.').next().unwrap_or_default().to_owned();
    instance.func_new(name, move |mut context, _, arguments, results| {
        let (Some(Val::Resource(resource)), [result]) = (arguments.first(), results) else {
            bail!("it calls `{method}` with the wrong types");
        };
        let handle = resource.try_into_resource::<Handle>(&mut context)?.rep();
        *result = Val::Result(match answer(&mut context, &method, handle, &arguments[1..])? {
            Ok(value) => Ok(Some(value.into())),
            Err(code) => Err(Some(Val::Enum(code.into()).into())),
        });
        Ok(())
    })
}

fn answer(
    context: &mut StoreContextMut<State>,
    method: &str,
    handle: u32,
    arguments: &[Val],
) -> Result<Reply> {
    let files = &mut context.data_mut().files;
    let (path, content) = match files.open.get(&handle).cloned() {
        Some(Open::Listing(..)) => return Ok(files.next_entry(handle)),
        Some(Open::Folder(path)) => (path, None),
        Some(Open::File(path, content)) => (path, Some(content)),
        Some(Open::Stream(..)) | None => return Ok(Err("bad-descriptor")),
    };
    let path = match arguments {
        [Val::Flags(_), Val::String(relative), ..] | [Val::String(relative), ..] => {
            match resolve(&path, relative) {
                Ok(path) => path,
                Err(code) => return Ok(Err(code)),
            }
        }
        _ => path,
    };
    let opened = match (method, arguments, content) {
        ("get-type", ..) => return Ok(files.descriptor_type(&path)),
        ("get-flags", ..) => return Ok(Ok(Val::Flags(vec!["read".into()]))),
        ("stat" | "stat-at", ..) => return Ok(files.stat(&path)),
        ("metadata-hash" | "metadata-hash-at", ..) => return Ok(files.metadata_hash(&path)),
        ("readlink-at", ..) => return Ok(files.descriptor_type(&path).and(Err("invalid"))),
        ("read-directory", _, None) => Open::Listing(path, None),
        ("read-directory", ..) => return Ok(Err("not-directory")),
        ("read-via-stream", [Val::U64(offset)], Some(content)) => {
            Open::Stream(content, *offset as usize)
        }
        ("read-via-stream", ..) => return Ok(Err("is-directory")),
        ("open-at", [_, _, Val::Flags(open_flags), Val::Flags(access)], _) => {
            let has = |wanted: &str| open_flags.iter().chain(access).any(|flag| flag == wanted);
            match files.bundle.file(&path) {
                _ if has("create") || has("truncate") || has("write") => {
                    return Ok(Err("read-only"));
                }
                Some(_) if has("directory") => return Ok(Err("not-directory")),
                Some(_) => {
                    let content = files.bundle.read(&path, files.room);
                    Open::File(path, content.map_err(|error| format_err!("{error}"))?.into())
                }
                None if files.bundle.is_folder(&path) => Open::Folder(path),
                None => return Ok(Err("no-entry")),
            }
        }
        ("read" | "advise", ..) => return Ok(Err("unsupported")),
        _ => return Ok(Err("read-only")),
    };
    let resource = files.add(opened)?;
    Ok(Ok(Val::Resource(resource.try_into_resource_any(context)?)))
}

#[cfg(test)]
mod tests {
    use super::resolve;

    #[test]
    fn a_path_stays_below_its_top_folder() {
        assert_eq!(resolve("2/a", "./b//../../c"), Ok("2/c".into()));
        assert_eq!(resolve("2/a", "../../0/c"), Err("not-permitted"));
    }
}
