//! What a `find`'s projection leaves of the fields that a merge needs.

use crate::value::{Doc, DocBuf, Value, path};

/// A projection that also keeps what `sort` needs, and the top-level fields to take out again; none
/// if the client's leaves a part of one.
pub fn widened(projection: Doc, sort: Doc) -> Option<(DocBuf, Vec<String>)> {
    let (mut wide, mut hidden) = (projection.to_buf(), Vec::<String>::new());
    let is_kept = |value: Value| value.is_switch() && value.is_truthy();
    let picks = |(name, how): (&[u8], Value)| {
        is_kept(how) && (name != b"_id" || projection.iter().count() == 1)
            || how.as_doc().is_some_and(|how| how.has("$elemMatch"))
    };
    let includes = projection.iter().any(picks);
    for (field, _) in sort.iter().filter(|(_, direction)| direction.as_f64().is_some()) {
        let root = path::split(field).0;
        let named: Vec<_> = projection.iter().filter(|(name, _)| path::split(name).0 == root).collect();
        let covers = |(name, how): &(&[u8], Value)| {
            is_kept(*how) && field.strip_prefix(*name).is_some_and(|rest| rest.first().is_none_or(|dot| *dot == b'.'))
        };
        let root = String::from_utf8_lossy(root).into_owned();
        match named[..] {
            _ if named.iter().any(covers) || hidden.contains(&root) => continue,
            [] if !includes || root == "_id" => continue,
            [] => wide.push(&root, 1),
            [(name, how)] if name == root.as_bytes() && how.is_switch() => wide = wide.as_doc().without(&[&root]),
            _ if !includes && named.iter().all(|(name, _)| !path::overlap(name, field)) => continue,
            _ => return None,
        }
        hidden.push(root);
    }
    Some((wide, hidden))
}

/// Whether a projection keeps `_id`, by which a moved document is recognised. None if it gives another value for it.
pub fn keeps_id(projection: Doc) -> Option<bool> {
    let Some((path, how)) = projection.iter().find(|(path, _)| path::split(path).0 == b"_id") else {
        return Some(true);
    };
    (path == b"_id" && how.is_switch()).then(|| how.is_truthy())
}
