//! The built-in functions and operators. Each checks its arguments, and gives a type and a kernel.

mod arithmetic;
mod call_site;
mod cast;
pub(crate) mod choice;
pub(crate) mod compare;
pub(crate) mod interval;
pub(crate) mod like;
mod nested;
mod regexp;
mod temporal;
mod text;
mod variant;

pub(crate) use call_site::{CallSite, Want};

use crate::mistake::Result;
use crate::node::Node;

type Bind = fn(CallSite) -> Result<Node>;
type Family = &'static [(&'static str, Bind)];

const FAMILIES: [Family; 10] = [
    compare::ALL,
    arithmetic::ALL,
    cast::ALL,
    text::ALL,
    like::ALL,
    regexp::ALL,
    temporal::ALL,
    interval::ALL,
    nested::ALL,
    variant::ALL,
];

pub(crate) fn names<'a>() -> impl Iterator<Item = &'a str> {
    FAMILIES.into_iter().flatten().map(|(name, _)| *name)
}

pub(crate) fn bind(call_site: CallSite) -> Result<Node> {
    let found = FAMILIES.into_iter().flatten().find(|(name, _)| *name == call_site.name);
    let (_, bind) = found.ok_or_else(|| {
        call_site.at.mistake(format!("there is no function `{}`", call_site.name))
    })?;
    bind(call_site)
}
