//! The component author's tools: start a project, build it, and try it on sample rows.
//!
//! `embedded/` links to the SDKs, the WIT and the templates, which the binary holds.

mod archive;
mod call_sites;
mod embedded_files;
mod expected;
mod javascript;
mod project;
mod python;
mod python_imports;
mod rust;
mod sample;
mod script;
mod text;
mod tools;
mod trial;

pub use expected::compare;
pub use project::{Language, Project};
pub use rust::wrap;
pub use sample::{Sample, Texts};
pub use script::Script;
pub use text::encoding;
pub use tools::Tools;
pub use trial::{Outcome, Trial};
