//! Dotted paths: the values they reach, the index keys they make, and edits along them.

use super::{Doc, DocBuf, Tag, Value};

/// The first segment of a path, and the rest if there is any.
pub fn split(path: &[u8]) -> (&[u8], Option<&[u8]>) {
    match path.iter().position(|&byte| byte == b'.') {
        Some(dot) => (&path[..dot], Some(&path[dot + 1..])),
        None => (path, None),
    }
}

/// The top-level field that a path starts in.
pub fn root(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

/// The projection that keeps all that `paths` can reach.
pub fn projection<'a>(paths: impl Iterator<Item = &'a str>) -> DocBuf {
    paths.map(root).collect::<std::collections::BTreeSet<_>>().into_iter().map(|root| (root, 1)).collect()
}

fn is_position(segment: &[u8]) -> bool {
    !segment.is_empty() && segment.iter().all(u8::is_ascii_digit)
}

/// Whether a segment of the path could name a position in an array.
pub fn has_position(path: &str) -> bool {
    path.split('.').skip(1).any(|segment| is_position(segment.as_bytes()))
}

/// Whether `path` consists of field names, with no operator and no position.
pub fn is_of_names(path: &str) -> bool {
    let is_odd = |name: &str| name.is_empty() || name.starts_with('$') || name.contains('\0');
    !path.split('.').any(is_odd) && !has_position(path)
}

/// Whether writing one path could change what the other reaches.
pub fn overlap(a: &[u8], b: &[u8]) -> bool {
    fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
        let segments = path.split(|&byte| byte == b'.').enumerate();
        segments.filter(|(at, name)| *at == 0 || !(is_position(name) || name.starts_with(b"$"))).map(|(_, name)| name)
    }
    names(a).zip(names(b)).all(|(a, b)| a == b)
}

/// The value at `path`, if the way to it leads only through documents.
pub fn sole<'a>(doc: Doc<'a>, path: &[u8]) -> Option<Value<'a>> {
    path.split(|&byte| byte == b'.').try_fold(doc.into(), |value: Value, name| value.as_doc()?.get(name))
}

/// Calls `visit` with each value that a comparison on `path` would test.
pub fn visit<'a>(doc: Doc<'a>, path: &[u8], each: &mut impl FnMut(Value<'a>)) {
    let (name, rest) = split(path);
    let Some(value) = doc.get(name) else { return };
    match (rest, value.as_array()) {
        (None, None) => each(value),
        (None, Some(array)) => array.values().for_each(each),
        (Some(rest), None) => value.as_doc().into_iter().for_each(|doc| visit(doc, rest, each)),
        (Some(rest), Some(array)) => array.docs().for_each(|doc| visit(doc, rest, each)),
    }
}

/// The keys that an index on `paths` holds for `doc`; `None` stands for a missing field.
///
/// Paths through one array advance together, element by element, as they do in the server.
/// A document with parallel arrays, which the server refuses, has no keys.
pub fn index_keys<'a>(doc: Doc<'a>, paths: &[&[u8]]) -> Vec<Vec<Option<Value<'a>>>> {
    let mut keys = Vec::new();
    expand(paths.iter().map(|path| descend(doc.into(), Some(path))).collect(), &mut keys);
    keys
}

/// The value by which `doc` sorts on `path`. Of several, that is the least, or in a descending sort the greatest.
pub fn sort_key<'a>(doc: Doc<'a>, path: &[u8], descending: bool) -> Value<'a> {
    if let Reached::End(value) = descend(doc.into(), Some(path)) {
        return value.unwrap_or(Value::NULL);
    }
    let values = index_keys(doc, &[path]).into_iter().map(|key| key[0].unwrap_or(Value::NULL));
    let by_value = |a: &Value, b: &Value| super::compare(*a, *b);
    (if descending { values.max_by(by_value) } else { values.min_by(by_value) }).unwrap_or(Value::NULL)
}

#[derive(Clone, Copy)]
enum Reached<'a, 'p> {
    End(Option<Value<'a>>),
    Array(Doc<'a>, Option<&'p [u8]>),
}

fn descend<'a, 'p>(value: Value<'a>, path: Option<&'p [u8]>) -> Reached<'a, 'p> {
    let Some((name, rest)) = path.map(split) else {
        return Reached::End(Some(value));
    };
    let Some(child) = value.as_doc().or(value.as_array()).and_then(|doc| doc.get(name)) else {
        return Reached::End(None);
    };
    match child.as_array() {
        Some(array) if rest.is_none_or(|rest| array.get(split(rest).0).is_none()) => Reached::Array(array, rest),
        _ => descend(child, rest),
    }
}

fn expand<'a>(fields: Vec<Reached<'a, '_>>, keys: &mut Vec<Vec<Option<Value<'a>>>>) {
    let mut arrays = fields.iter().filter_map(|field| match field {
        Reached::Array(array, _) => Some(*array),
        Reached::End(_) => None,
    });
    let Some(array) = arrays.next() else {
        let value = |field| if let Reached::End(value) = field { value } else { None };
        return keys.push(fields.into_iter().map(value).collect());
    };
    if arrays.any(|other| !std::ptr::eq(other.bytes(), array.bytes())) {
        return;
    }
    for element in array.values().chain(array.is_empty().then_some(Value::UNDEFINED)) {
        let step = |field: &_| match *field {
            Reached::Array(_, Some(_)) if element.tag != Tag::EmbeddedDocument => Reached::End(None),
            Reached::Array(_, rest) => descend(element, rest),
            end => end,
        };
        expand(fields.iter().map(step).collect(), keys);
    }
}

/// `doc` with `path` set to `value`, or removed. `None` when the way leads through anything but
/// documents, where only the server knows the result.
pub fn assign(doc: Doc, path: &[u8], value: Option<Value>) -> Option<DocBuf> {
    if path.iter().filter(|&&byte| byte == b'.').count() > super::MAX_DEPTH {
        return None;
    }
    match split(path) {
        (name, _) if name.starts_with(b"$") => None,
        (name, None) => Some(doc.set(name, value)),
        (name, Some(rest)) => match doc.get(name) {
            None if value.is_none() => Some(doc.to_buf()),
            None => Some(doc.set(name, assign(Doc::EMPTY, rest, value)?)),
            Some(child) => Some(doc.set(name, assign(child.as_doc()?, rest, value)?)),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{array, doc};

    fn keys(doc: &DocBuf, paths: &[&[u8]]) -> String {
        format!("{:?}", index_keys(doc.as_doc(), paths))
    }

    #[test]
    fn paths_through_one_array_advance_together() {
        let doc = doc! { "a": array![doc! { "x": 1, "y": 2 }, doc! { "x": 3 }] };
        assert_eq!(keys(&doc, &[b"a.x", b"a.y"]), "[[Some(1), Some(2)], [Some(3), None]]");
    }

    #[test]
    fn path_does_not_lead_into_the_scope_of_code() {
        let code = bson::JavaScriptCodeWithScope { code: "f()".into(), scope: bson::doc! { "x": 1 } };
        let bytes = bson::doc! { "a": code }.to_vec().unwrap();
        assert_eq!(keys(&Doc::at(&bytes).unwrap().to_buf(), &[b"a.x"]), "[[None]]");
    }

    #[test]
    fn empty_array_is_keyed_as_undefined() {
        assert_eq!(keys(&doc! { "a": array![] }, &[b"a"]), "[[Some(undefined)]]");
        assert_eq!(keys(&doc! { "a": array![] }, &[b"a.x"]), "[[None]]");
    }

    #[test]
    fn positional_segments_do_not_hide_an_overlap() {
        assert!(overlap(b"a.$[x].ts", b"a.ts") && overlap(b"a.0", b"a.ts") && overlap(b"a", b"a.ts"));
        assert!(!overlap(b"a.0.n", b"a.ts") && !overlap(b"tsx", b"ts"));
    }
}
