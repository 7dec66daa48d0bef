//! The definition of a live view. It judges expiry by the server's clock, so it stays right with no proxy running.

use super::pipeline::{argument, union_of};
use crate::{
    array, doc,
    model::{Layout, LiveView, Namespace, Period},
    value::{Doc, DocBuf},
};

/// How the `$comment` of a live view's first stage starts. The name of its rolling collection follows.
const SIGN: &str = "kept up to date by mongoroll for ";

/// The `viewOn`, `pipeline` and `collation` of `view`.
///
/// The server copies a `$match` that follows a union into each branch, and a reader's own after it.
pub fn definition(layout: &Layout, view: &LiveView) -> DocBuf {
    let without = |expired: Option<DocBuf>| expired.map(|expired| doc! { "$match": doc! { "$nor": array![expired] } });
    let branch = |period: &Period| array![without(layout.rule.expired_earlier(period))];
    let (periods, search): (Vec<_>, _) = (layout.periods.iter().collect(), view.search.as_ref().map(DocBuf::as_doc));
    let stages = array![doc! { "$match": doc! { "$comment": [SIGN, layout.namespace.collection()].concat() } }]
        .and(union_of(&periods, &branch).as_doc().values())
        .with(without(layout.rule.expired_by_server_clock()))
        .and(search.unwrap_or(Doc::EMPTY).array("pipeline").values());
    let collation = search.map_or(layout.template.collation(), |search| search.doc("collation"));
    doc! { "viewOn": &periods[0].name, "pipeline": stages, "collation": collation }
}

/// The name of the rolling collection whose live view has these `options`; none if they are anything else's.
pub fn collection_of(options: Doc<'_>) -> Option<&str> {
    argument(options.array("pipeline").docs().next().as_ref(), "$match")?.str("$comment")?.strip_prefix(SIGN)
}

/// How a view is made to have a `definition`.
#[derive(Debug, PartialEq)]
pub enum Change {
    None,
    Create,
    Modify,
    /// Its collation differs, which `collMod` cannot change.
    Recreate,
    /// The name is somebody else's.
    Refuse,
}

impl Change {
    /// For a live view of `namespace`, whose name now has the options `found`. A search's collation never changes, but the
    /// server lists it in its own words.
    pub fn of(namespace: &Namespace, view: &LiveView, definition: Doc, found: Option<Doc>) -> Self {
        let Some(found) = found else { return Change::Create };
        let differs = |option| found.get(option) != definition.get(option);
        match () {
            _ if collection_of(found) != Some(namespace.collection()) => Change::Refuse,
            _ if !view.is_made && view.search.is_some() => Change::Recreate,
            _ if differs("collation") && view.search.is_none() => Change::Recreate,
            _ if differs("viewOn") || differs("pipeline") => Change::Modify,
            _ => Change::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::testing::layout, plan::read::testing::names};

    #[test]
    fn only_the_collections_own_view_is_ever_changed() {
        let [now, earlier] = [3, 2].map(|days| layout("direct_view = 'live'", Vec::new(), days));
        let view = &now.wanted_views()[0];
        let [wanted, old] = [&now, &earlier].map(|layout| definition(layout, view));
        assert_eq!(names(wanted.as_doc().array("pipeline")), "$match $unionWith $unionWith $match");
        let mut other = now.clone();
        other.namespace = Namespace::new("app", "others");
        for (found, expected) in [
            (None, Change::Create),
            (Some(wanted.clone()), Change::None),
            (Some(old), Change::Modify),
            (Some(wanted.clone().with("collation", doc! { "locale": "fr" })), Change::Recreate),
            (Some(doc! {}), Change::Refuse),
            (Some(doc! { "viewOn": "events", "pipeline": array![] }), Change::Refuse),
            (Some(definition(&other, view)), Change::Refuse),
        ] {
            let change = Change::of(&now.namespace, view, wanted.as_doc(), found.as_ref().map(DocBuf::as_doc));
            assert_eq!(change, expected, "{found:?}");
        }
    }
}
