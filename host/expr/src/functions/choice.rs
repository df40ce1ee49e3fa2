//! The functions that evaluate only some of their arguments.

use super::{Site, Want};
use crate::Type;
use crate::mistake::Result;
use crate::node::{Kind, Node};

pub(crate) fn bind(mut site: Site) -> Result<Node> {
    match site.name {
        "AND" | "OR" => {
            site.takes_many(2, Want::Boolean)?;
            Ok(Node::new(
                if site.name == "AND" { Kind::And } else { Kind::Or },
                Type::Boolean,
                site.at,
                site.arguments,
            ))
        }
        "COALESCE" | "IFNULL" => {
            if site.name == "IFNULL" {
                site.takes(&[Want::Any; 2], &[])
            } else {
                site.takes_many(1, Want::Any)
            }?;
            let data_type = site.unify(0..site.arguments.len())?;
            let is_required = site.arguments.last().is_some_and(|last| last.is_required);
            Ok(Node {
                is_required,
                ..Node::new(Kind::Coalesce, data_type, site.at, site.arguments)
            })
        }
        _ => {
            let arms = if site.name == "IF" { 1 } else { site.arguments.len() / 2 };
            site.takes(
                &[&[Want::Boolean, Want::Any].repeat(arms)[..], &[Want::Any]].concat(),
                &[],
            )?;
            let data_type = site.unify((0..arms).map(|arm| 2 * arm + 1).chain([2 * arms]))?;
            Ok(Node::new(Kind::Case, data_type, site.at, site.arguments))
        }
    }
}
