//! What the base gets for a client's `create`, `createIndexes` or `collMod`.
//!
//! That is the client's own command, unless it would start a TTL that must be disabled. The proxy never judges a TTL's
//! value: it replaces one only after the server has accepted it in a dry run, or if the template has it already.

use super::periods::UNIQUENESS;
use crate::{
    doc,
    model::{DISABLED_COLLECTION_TTL, DISABLED_TTL, Layout, TTL, Template, stored_ttl},
    value::{ArrayBuf, Doc, DocBuf, Value, compare},
};

/// The arguments that can name a TTL, and the one that says how those are read.
const ARGUMENTS: [&str; 4] = ["indexes", "index", TTL, "ignoreUnknownIndexOptions"];

fn same(a: Option<Value>, b: Option<Value>) -> bool {
    a.zip(b).map_or(a == b, |(a, b)| compare(a, b).is_eq())
}

/// The index that a command names in `given`, by its name or by its key.
fn named_index<'t>(template: &'t Template, given: Doc) -> Option<Doc<'t>> {
    template.secondary().find(|index| match given.get("name") {
        Some(name) => index.get("name") == Some(name),
        None => same(index.get("key"), given.get("keyPattern")),
    })
}

/// The index that a `collMod` is to make unique, if its keys must first be compared across periods. The server converts
/// only one that has `prepareUnique`.
pub fn becoming_unique<'l>(layout: &'l Layout, command: Doc) -> Option<Doc<'l>> {
    let given = command.doc("index").filter(|given| given.flag("unique") && !layout.is_base_only())?;
    named_index(&layout.template, given).filter(|index| index.flag("prepareUnique"))
}

/// `template` once `command` has succeeded, if that is a `collMod` which converts an index of `before` to or from unique.
pub fn converted(before: &Layout, template: &Template, command: Doc) -> Template {
    let given = command.doc("index").unwrap_or(Doc::EMPTY);
    let Some(old) = named_index(&before.template, given) else { return template.clone() };
    let given = if command.flag("dryRun") { Doc::EMPTY } else { given };
    let is_unique = given.flag("unique") || (old.flag("unique") && !given.flag("forceNonUnique"));
    let is_prepared = !is_unique && given.get("prepareUnique").map_or(old.flag("prepareUnique"), Value::is_truthy);
    let options = match (is_unique, is_prepared) == (old.flag("unique"), old.flag("prepareUnique")) {
        true => old.only(&UNIQUENESS),
        false => doc! { "unique": is_unique.then_some(true), "prepareUnique": is_prepared.then_some(true) },
    };
    let convert = |index: Doc| match index.get("name") == old.get("name") {
        true => index.without(&UNIQUENESS).and(options.as_doc()),
        false => index.to_buf(),
    };
    template.with(template.options.clone(), template.indexes().map(convert).collect())
}

/// Whether a `createIndexes` names only indexes that all periods have, each with its declared TTL.
pub fn repeats_indexes(layout: &Layout, command: Doc) -> bool {
    command.array("indexes").docs().all(|index| {
        let known =
            index.str("name").filter(|name| layout.has_built(name)).and_then(|name| layout.template.index(name));
        known.is_some_and(|known| same(known.get(TTL), index.get(TTL)))
    })
}

/// The arguments to try on an empty copy of the collection, if the base cannot be given them or would misjudge them.
pub fn dry_run(layout: &Layout, command: Doc) -> Option<DocBuf> {
    if command.has("create") {
        return layout.exists().then(|| command.without(&["create"]));
    }
    let arguments = command.only(&ARGUMENTS);
    let mut definitions = command.array("indexes").docs().chain(command.doc("index")).chain([command]);
    let may_start_ttl = !layout.obeys_any_ttl() && definitions.any(|definition| definition.has(TTL));
    let is_needed = may_start_ttl || (layout.has_disabled_ttl() && !arguments.as_doc().is_empty());
    (is_needed && (command.has("createIndexes") || (command.has("collMod") && layout.exists()))).then_some(arguments)
}

/// The indexes of `declared` that `before` lacks, and that the base gets with a disabled TTL.
pub fn new_disabled<'a>(before: &Layout, declared: &'a Layout) -> Vec<Doc<'a>> {
    let is_new = |index: &Doc| index.str("name").is_some_and(|name| before.template.index(name).is_none());
    declared.template.secondary().filter(|index| is_new(index) && declared.must_disable(*index)).collect()
}

/// `command` for the base. `declared` has the template that the command would leave on a plain collection.
pub fn for_base(declared: &Layout, command: Doc) -> DocBuf {
    let disabled = |given: Doc| {
        let index = named_index(&declared.template, given).filter(|index| declared.must_disable(*index));
        if index.is_some() && given.has(TTL) { given.set(TTL, DISABLED_TTL) } else { given.to_buf() }
    };
    if let Some(indexes) = command.get("indexes").and_then(Value::as_array)
        && indexes.values().all(|index| index.as_doc().is_some())
    {
        return command.set("indexes", indexes.docs().map(disabled).collect::<ArrayBuf>());
    }
    let command = command.doc("index").map_or_else(|| command.to_buf(), |index| command.set("index", disabled(index)));
    match command.as_doc().has(TTL) && declared.base_expiry() != declared.own_expiry() {
        true => command.as_doc().set(TTL, DISABLED_COLLECTION_TTL),
        false => command,
    }
}

/// `createIndexes` for a server that refuses the disabled TTL there, as early releases of 5.0 do. A new index gets the
/// longest TTL that it takes, and one that `exists` with a disabled TTL is left out.
pub fn with_accepted_ttls(command: Doc, exists: impl Fn(&str) -> bool) -> DocBuf {
    let accepted = |index: Doc| match stored_ttl(index) == Some(DISABLED_TTL.into()) {
        true => (!exists(index.str("name")?)).then(|| index.set(TTL, DISABLED_COLLECTION_TTL as i32)),
        false => Some(index.to_buf()),
    };
    command.set("indexes", command.array("indexes").docs().filter_map(accepted).collect::<ArrayBuf>())
}

/// A `create` of a collection that exists, which succeeds only if its options are the same. The declared TTL and the
/// disabled one change places, so that the base agrees to the first and to no other.
pub fn repeated_create(layout: &Layout, command: Doc) -> DocBuf {
    match (stored_ttl(command), layout.own_expiry(), layout.base_expiry()) {
        (given, own, base) if own != base && given == own => command.set(TTL, base),
        (given, own, base) if own != base && given == base => command.set(TTL, own),
        _ => command.to_buf(),
    }
}

/// A `create` that spells out two defaults, as the base does once a fence has been lifted from it.
pub fn with_default_validation(command: Doc) -> DocBuf {
    let default = |option, value| (!command.has(option)).then_some((option, value));
    let defaults = [default("validationLevel", "strict"), default("validationAction", "error")];
    command.to_buf().and(defaults.into_iter().flatten().collect::<DocBuf>().as_doc())
}

/// The base's reply, with the old and new TTL that the dry run reported.
pub fn declared_reply(reply: Doc, dry_run: Doc) -> DocBuf {
    const REPORTED: [&str; 2] = ["expireAfterSeconds_old", "expireAfterSeconds_new"];
    let reported = dry_run.only(&REPORTED);
    match reply.flag("ok") && !reported.as_doc().is_empty() {
        true => reported.and(reply.without(&REPORTED).as_doc()),
        false => reply.to_buf(),
    }
}
