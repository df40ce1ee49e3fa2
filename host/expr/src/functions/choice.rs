//! The functions that evaluate only some of their arguments.

use super::{CallSite, Want};
use crate::Type;
use crate::mistake::Result;
use crate::node::{Kind, Node};

pub(crate) fn bind(mut call_site: CallSite) -> Result<Node> {
    match call_site.name {
        "AND" | "OR" => {
            call_site.takes_many(2, Want::Boolean)?;
            Ok(Node::new(
                if call_site.name == "AND" { Kind::And } else { Kind::Or },
                Type::Boolean,
                call_site.at,
                call_site.arguments,
            ))
        }
        "COALESCE" | "IFNULL" => {
            if call_site.name == "IFNULL" {
                call_site.takes(&[Want::Any; 2], &[])
            } else {
                call_site.takes_many(1, Want::Any)
            }?;
            let data_type = call_site.unify(0..call_site.arguments.len())?;
            let is_required = call_site.arguments.last().is_some_and(|last| last.is_required);
            Ok(Node {
                is_required,
                ..Node::new(Kind::Coalesce, data_type, call_site.at, call_site.arguments)
            })
        }
        _ => {
            let arms = if call_site.name == "IF" { 1 } else { call_site.arguments.len() / 2 };
            call_site.takes(
                &[&[Want::Boolean, Want::Any].repeat(arms)[..], &[Want::Any]].concat(),
                &[],
            )?;
            let data_type = call_site.unify((0..arms).map(|arm| 2 * arm + 1).chain([2 * arms]))?;
            Ok(Node::new(Kind::Case, data_type, call_site.at, call_site.arguments))
        }
    }
}
