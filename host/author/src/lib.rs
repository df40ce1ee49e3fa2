//! The component author's tools: start a project, build it, and try it on sample rows.
//!
//! `embedded/` links to the SDKs, the WIT and the templates, which the binary holds.

mod embedded_files;
mod expected;
mod project;
mod sample;
mod text;
mod toolchain;
mod trial;

pub use expected::compare;
pub use project::{Language, Project};
pub use sample::{Sample, Texts};
pub use text::encoding;
pub use toolchain::wrap;
pub use trial::{Outcome, Trial};
