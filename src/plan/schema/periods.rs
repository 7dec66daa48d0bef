//! Which changes of indexes and options make a period like the template.

use crate::{
    doc,
    model::{Alteration, DISABLED_TTL, Fence, Layout, TTL, Template, stored_ttl},
    value::{Doc, DocBuf, compare},
};

/// The options of an index that `collMod` changes without a rebuild.
const MODIFIABLE: [&str; 2] = ["hidden", TTL];
/// Those that it changes when it converts an index to or from unique.
pub(super) const UNIQUENESS: [&str; 2] = ["unique", "prepareUnique"];
/// The only option of a collection, besides validation and a TTL, that `collMod` changes.
const IMAGES: &str = "changeStreamPreAndPostImages";

#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// The names of the indexes that the template has lost. An index that it never had is somebody else's, and stays.
    pub drop: Vec<String>,
    /// The arguments of one `collMod` each.
    pub modify: Vec<DocBuf>,
    /// If the period has another index in the way of one of these, the server refuses the build.
    pub build: Vec<DocBuf>,
}

/// Whether `collMod` can make the index `found` into `wanted`. It cannot take a TTL away.
pub(super) fn same_definition(wanted: Doc, found: Doc) -> bool {
    let [a, b] = [wanted, found].map(|index| index.without(&MODIFIABLE));
    let (a, b) = (a.as_doc(), b.as_doc());
    (wanted.has(TTL) || !found.has(TTL))
        && a.iter().count() == b.iter().count()
        && a.iter().all(|(name, value)| b.get(name).is_some_and(|other| compare(value, other).is_eq()))
}

/// Whether the template has lost its index of that name in the alteration that is under way.
pub(super) fn is_leaving(layout: &Layout, name: &str) -> bool {
    matches!(&layout.altering, Some(Alteration::Change { keep }) if keep.iter().any(|kept| kept == name))
        && layout.template.index(name).is_none()
}

/// What to do to a period that has the options and indexes of `found`. It is to do `without` the indexes of these
/// names, which are left as they are.
pub fn changes(layout: &Layout, found: &Template, without: &[String]) -> Changes {
    let (rule, template) = (&layout.rule, &layout.template);
    let is_wanted = |index: &Doc| without.iter().all(|name| index.str("name") != Some(name.as_str()));
    let build = template.secondary().filter(is_wanted).map(|index| rule.period_index(index)).collect();
    let mut changes = Changes { drop: Vec::new(), modify: Vec::from_iter(option_change(template, found)), build };
    for index in found.secondary().filter(is_wanted) {
        let name = index.str("name").unwrap_or_default();
        if is_leaving(layout, name) {
            changes.drop.push(name.to_owned());
            continue;
        }
        // A new index is not made by conversion, which would not compare the keys of different periods.
        let definition = |index: Doc| index.without(if layout.has_built(name) { &UNIQUENESS } else { &[] });
        let own = definition(rule.period_index(index).as_doc());
        let is_twin = |wanted: &DocBuf| same_definition(definition(wanted.as_doc()).as_doc(), own.as_doc());
        let twin = changes.build.iter().position(is_twin).map(|at| changes.build.remove(at));
        let wanted = twin.as_ref().map_or(index, DocBuf::as_doc);
        // A TTL that somebody has put on the time field would delete what the rule keeps.
        let ttl = if rule.ttl_of(index).is_some() { Some(DISABLED_TTL.into()) } else { stored_ttl(wanted) };
        let change = doc! {
            "hidden": Some(wanted.flag("hidden")).filter(|hidden| *hidden != index.flag("hidden")),
            TTL: ttl.filter(|_| ttl != stored_ttl(index)),
        };
        let all =
            Some(change).filter(|change| !change.as_doc().is_empty()).into_iter().chain(conversions(wanted, index));
        changes.modify.extend(all.map(|change| doc! { "index": doc! { "name": name }.and(change.as_doc()) }));
    }
    changes
}

/// The options of each `collMod` that it takes to make the index `found` as unique as `wanted`.
fn conversions(wanted: Doc, found: Doc) -> impl Iterator<Item = DocBuf> + use<> {
    let [is_unique, was_unique] = [wanted, found].map(|index| index.flag("unique"));
    let is_prepared = if is_unique { !was_unique } else { wanted.flag("prepareUnique") };
    let steps = [
        (was_unique && !is_unique).then(|| doc! { "forceNonUnique": true }),
        (is_prepared != found.flag("prepareUnique")).then(|| doc! { "prepareUnique": is_prepared }),
        (is_unique && !was_unique).then(|| doc! { "unique": true }),
    ];
    steps.into_iter().flatten()
}

fn option_change(template: &Template, found: &Template) -> Option<DocBuf> {
    // A fence against late inserts stays for as long as it hides no validator.
    let keeps_fence =
        Fence::of(found.options.as_doc()) == Some(Fence::Inserts) && template.strict_validator().is_none();
    let modifiable = |template: &Template| {
        let validation = if keeps_fence { DocBuf::new() } else { template.validation() };
        validation.with(IMAGES, template.options.as_doc().doc(IMAGES).filter(|images| images.flag("enabled")))
    };
    let (wanted, found) = (modifiable(template), modifiable(found));
    let loses_images = found.as_doc().has(IMAGES) && !wanted.as_doc().has(IMAGES);
    (wanted != found).then(|| wanted.with(IMAGES, loses_images.then(|| doc! { "enabled": false })))
}

/// The names of the template's indexes that the periods have yet to build, in groups that stand or fall together.
///
/// The indexes that a client has `requested` in one command are one group. Any other is alone, so that it cannot fail
/// for another's fault.
pub fn new_indexes(layout: &Layout, requested: &[String]) -> Vec<Vec<String>> {
    let names = layout.template.secondary().filter_map(|index| index.str("name"));
    let new = names.filter(|name| !layout.has_built(name)).map(str::to_owned);
    let (together, alone): (Vec<_>, Vec<_>) = new.partition(|name| requested.contains(name));
    alone.into_iter().map(|name| vec![name]).chain((!together.is_empty()).then_some(together)).collect()
}

/// Whether an alteration only adds or removes indexes on which no answer depends, so that it is no harm if a proxy hears
/// of it late.
pub fn differs_in_plain_indexes(before: &Layout, after: &Layout) -> bool {
    let is_plain = |index: Doc| {
        index.without(&["v", "key", "name", "background"]).as_doc().is_empty()
            && index
                .doc("key")
                .is_some_and(|key| key.iter().all(|(path, how)| how.as_f64().is_some() && !path.ends_with(b"$**")))
    };
    let rest = |layout: &Layout| layout.template.retaining(|index| !is_plain(index));
    (&before.rule, &before.next_rule) == (&after.rule, &after.next_rule) && rest(before) == rest(after)
}

/// The indexes that a collection must lose to be attached: those that would block one of the template's, or that would
/// refuse or delete documents as no other period does.
pub fn obstacles<'a>(layout: &Layout, found: &'a Template) -> Vec<&'a str> {
    let wanted = layout.period_template();
    let is_obstacle = |index: &Doc| {
        let clashes = |other: Doc| ["name", "key"].iter().any(|field| other.get(field) == index.get(field));
        !wanted.secondary().any(|other| same_definition(other, *index))
            && (index.flag("unique") || index.has(TTL) || wanted.secondary().any(clashes))
    };
    found.secondary().filter(is_obstacle).filter_map(|index| index.str("name")).collect()
}
