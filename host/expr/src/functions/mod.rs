//! The built-in functions and operators. Each checks its arguments, and gives a type and a kernel.

mod arithmetic;
mod cast;
pub(crate) mod choice;
pub(crate) mod compare;
pub(crate) mod interval;
mod nested;
mod regexp;
mod site;
mod temporal;
mod text;
mod variant;

pub(crate) use site::{Site, Want};

use crate::mistake::Result;
use crate::node::Node;

type Bind = fn(Site) -> Result<Node>;
type Family = &'static [(&'static str, Bind)];

const FAMILIES: [Family; 9] = [
    compare::ALL,
    arithmetic::ALL,
    cast::ALL,
    text::ALL,
    regexp::ALL,
    temporal::ALL,
    interval::ALL,
    nested::ALL,
    variant::ALL,
];

pub(crate) fn names<'a>() -> impl Iterator<Item = &'a str> {
    FAMILIES.into_iter().flatten().map(|(name, _)| *name)
}

pub(crate) fn bind(site: Site) -> Result<Node> {
    let found = FAMILIES.into_iter().flatten().find(|(name, _)| *name == site.name);
    let (_, bind) =
        found.ok_or_else(|| site.at.mistake(format!("there is no function `{}`", site.name)))?;
    bind(site)
}
