//! `$graphLookup` from a rolling collection. A path can lead from any period to any other, and the stage takes no
//! pipeline, so it searches a live view that unites them.

use super::{Sources, argument, named_in, sources::readers_in};
use crate::{
    array, doc,
    model::{Layout, LiveView, Period},
    plan::{Context, Planned, Routing, Selector},
    value::{Doc, DocBuf},
};

const THROUGH_A_JOIN: &str =
    "$graphLookup from a view that joins it to something; search the collection, or a view that reads it alone";
const IN_TRANSACTION: &str = "$graphLookup from it in a transaction, where no union may run; run the pipeline outside";
const RESTRICTION: &str = "restrictSearchWithMatch";

/// Where a `$graphLookup` finds its documents.
enum Searched<'s> {
    /// No other period can have any.
    Period(&'s Period),
    /// In the view that has this [`LiveView::search`].
    View(DocBuf),
}

impl Sources {
    /// The options of each `$graphLookup` in `pipeline`, or in a view that it reads, that names one of these sources.
    pub fn searches<'s>(&'s self, pipeline: Doc<'s>) -> impl Iterator<Item = Doc<'s>> {
        let stages = self.pipelines(pipeline).flat_map(readers_in);
        let searches = stages.filter_map(|stage| argument(Some(&stage), "$graphLookup"));
        searches.filter(|options| options.str("from").is_some_and(|name| self.has(name)))
    }

    /// The first view that [`Sources::searches`] need and that a layout has yet to get.
    pub fn missing_view<'s>(&'s self, pipeline: Doc<'s>, context: Context) -> Option<(&'s Layout, DocBuf)> {
        self.searches(pipeline).find_map(|options| match self.searched(options, context) {
            Ok((routing, Searched::View(search))) if routing.layout.search_view(search.as_doc()).is_none() => {
                Some((&*routing.layout, search))
            }
            _ => None,
        })
    }

    fn searched(&self, options: Doc, context: Context) -> Planned<(&Routing, Searched<'_>)> {
        let (root, stages) = self.expand(options.str("from").unwrap_or_default());
        let joins = named_in(array![].and(&stages).as_doc()).iter().any(|name| self.has(name));
        let routing = self.rolling.get(root).filter(|_| !joins).ok_or(THROUGH_A_JOIN)?;
        // The collation is the outer pipeline's, so strings prune nothing.
        let selector = Selector::new(&routing.layout, options.doc(RESTRICTION).unwrap_or(Doc::EMPTY), Some(Doc::EMPTY));
        let searched = match routing.candidates(&selector)[..] {
            [only] if stages.is_empty() => Searched::Period(only),
            _ if context.in_transaction => return Err(IN_TRANSACTION.into()),
            _ => Searched::View(LiveView::search_for(self.collation.as_ref().map(DocBuf::as_doc), &stages)),
        };
        Ok((routing, searched))
    }

    /// The stage that does the work of a `$graphLookup` with these `options`.
    pub(super) fn rewrite_search(&self, options: Doc, context: Context) -> Planned<DocBuf> {
        let options = match self.searched(options, context)? {
            (routing, Searched::Period(period)) => {
                let live = routing.live(period, options.doc(RESTRICTION).unwrap_or(Doc::EMPTY));
                options.set(RESTRICTION, live).as_doc().set("from", &period.name)
            }
            (routing, Searched::View(search)) => match routing.layout.search_view(search.as_doc()) {
                Some(LiveView { name, failure: None, .. }) => options.set("from", name),
                view => {
                    let cause = view.and_then(|view| view.failure.as_deref()).unwrap_or("it has not been made yet");
                    return Err(format!("$graphLookup from it, which needs a view of its periods: {cause}"));
                }
            },
        };
        Ok(doc! { "$graphLookup": options })
    }
}
