//! Live views: views in the database that unite a collection's periods and leave out what has expired.
//!
//! One is the rule's `direct_view`, for readers that cannot use the proxy. The others serve `$graphLookup`, which searches
//! one collection or view and takes no pipeline.

use serde::{Deserialize, Serialize};

use super::Layout;
use crate::{
    doc,
    model::{Namespace, Rule},
    value::{ArrayBuf, Doc, DocBuf},
};

/// The most views that one collection has for `$graphLookup`.
pub const MOST_SEARCH_VIEWS: usize = 16;
const COLLECTION: &str = "{collection}";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LiveView {
    pub name: String,
    /// The `collation` and the further `pipeline` that a `$graphLookup` needs; none for the `direct_view`.
    pub search: Option<DocBuf>,
    /// The [`Layout::view_digest`] for which it was last defined, or was tried to be.
    pub digest: Option<i64>,
    /// Whether the view of that name is the proxy's.
    pub is_made: bool,
    /// Why the last try failed, if it did.
    pub failure: Option<String>,
}

impl LiveView {
    fn new(name: String, search: Option<DocBuf>) -> Self {
        LiveView { name, search, digest: None, is_made: false, failure: None }
    }

    fn serves(&self, search: Doc) -> bool {
        self.search.as_ref().is_some_and(|own| own.as_doc() == search)
    }

    /// The `search` of a view that has this collation, and runs `stages` on the live documents.
    pub fn search_for(collation: Option<Doc>, stages: &[Doc]) -> DocBuf {
        let collation = collation.filter(|own| !own.is_empty() && own.str("locale") != Some("simple"));
        doc! { "collation": collation, "pipeline": stages.iter().collect::<ArrayBuf>() }
    }
}

impl Rule {
    /// The name of the `direct_view` that this rule gives a collection.
    pub fn direct_view_of(&self, namespace: &Namespace) -> Option<String> {
        Some(self.direct_view.as_ref()?.replace(COLLECTION, namespace.collection()))
    }

    /// This rule as a renamed collection takes it along. A `direct_view` with a fixed name stays with the old name.
    pub fn renamed(&self) -> Rule {
        Rule { direct_view: self.direct_view.clone().filter(|name| name.contains(COLLECTION)), ..self.clone() }
    }
}

impl Layout {
    fn direct_view_name(&self) -> Option<String> {
        self.coming_rule().direct_view_of(&self.namespace)
    }

    /// Those of the live views that have been made.
    pub fn view_names(&self) -> impl Iterator<Item = &str> {
        self.live_views.iter().filter(|view| view.is_made).map(|view| view.name.as_str())
    }

    /// The live views that it should have, each as it is listed if it is. A view would bring a dropped database back.
    pub fn wanted_views(&self) -> Vec<LiveView> {
        if !self.exists() || !self.template.can_roll() {
            return Vec::new();
        }
        let direct = self.direct_view_name().map(|name| {
            let listed = self.live_views.iter().find(|view| view.name == name && view.search.is_none());
            listed.cloned().unwrap_or_else(|| LiveView::new(name, None))
        });
        let is_plain_again = self.is_unrolling() && self.is_base_only();
        let searches = self.live_views.iter().filter(|view| view.search.is_some() && !is_plain_again);
        direct.into_iter().chain(searches.cloned()).collect()
    }

    /// A hash of all that the definitions of its live views depend on.
    pub fn view_digest(&self) -> i64 {
        let periods = self.periods.iter();
        let periods: Vec<_> = periods
            .map(|period| (&period.name, period.hidden_until, &period.former_rules, period.expires_early_at))
            .collect();
        let collation = self.template.collation().map(Doc::to_buf);
        let parts = serde_json::to_vec(&(&self.rule, periods, collation)).unwrap_or_default();
        xxhash_rust::xxh3::xxh3_64(&parts) as i64
    }

    /// Whether a live view must be made, changed or dropped.
    pub fn has_outdated_views(&self) -> bool {
        if self.live_views.is_empty() && self.coming_rule().direct_view.is_none() {
            return false;
        }
        let (wanted, digest) = (self.wanted_views(), Some(self.view_digest()));
        wanted.len() != self.live_views.len() || wanted.iter().any(|view| view.digest != digest)
    }

    /// The view for `search`, once it has been tried for the periods as they are now.
    pub fn search_view(&self, search: Doc) -> Option<&LiveView> {
        let view = self.live_views.iter().find(|view| view.serves(search));
        view.filter(|view| view.digest == Some(self.view_digest()))
    }

    pub fn lists_search(&self, search: Doc) -> bool {
        self.live_views.iter().any(|view| view.serves(search))
    }

    pub fn has_room_for_search(&self) -> bool {
        self.live_views.iter().filter(|view| view.search.is_some()).count() < MOST_SEARCH_VIEWS
    }

    /// Lists a view for `search`, for maintenance to make, if it has none and there is room.
    pub fn want_search_view(&mut self, search: Doc) {
        if !self.lists_search(search) && self.has_room_for_search() {
            let prefix = self.helper_name("view");
            let is_unused = |name: &String| self.live_views.iter().all(|view| view.name != *name);
            let name = self.unused_names(&prefix).find(is_unused).unwrap_or_default();
            self.live_views.push(LiveView::new(name, Some(search.to_buf())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::layout;

    fn in_step(mut layout: Layout) -> Layout {
        let digest = Some(layout.view_digest());
        layout.live_views = layout.wanted_views().into_iter().map(|view| LiveView { digest, ..view }).collect();
        layout
    }

    #[test]
    fn view_is_outdated_by_what_changes_its_rows_and_by_nothing_else() {
        let named = in_step(layout("direct_view = 'live_{collection}'", Vec::new(), 3));
        assert_eq!(named.live_views[0].name, "live_events");
        type Change = fn(&mut Layout);
        let changes: [(Change, bool); 8] = [
            (|layout| layout.forget_zones(|_| true), false),
            (|layout| layout.paused = true, false),
            (|layout| layout.edit_periods(|periods| drop(periods.remove(0))), true),
            (|layout| layout.edit("p0", |period| period.hidden_until = Some(5)), true),
            (|layout| layout.rule.direct_view = Some("other".into()), true),
            (|layout| layout.expire_early("p0", 5), true),
            (|layout| layout.rule.direct_view = None, true),
            (Layout::clear_all, true),
        ];
        for (at, (change, outdates)) in changes.into_iter().enumerate() {
            let mut layout = named.clone();
            change(&mut layout);
            assert_eq!(layout.has_outdated_views(), outdates, "change {at}");
            assert!(!in_step(layout).has_outdated_views(), "change {at}");
        }
    }

    #[test]
    fn each_search_gets_one_view_up_to_the_limit() {
        let mut layout = layout("", Vec::new(), 3);
        let search = |at: usize| LiveView::search_for(None, &[doc! { "$skip": at }.as_doc()]);
        for at in (0..=MOST_SEARCH_VIEWS).chain([0]) {
            layout.want_search_view(search(at).as_doc());
            assert_eq!(layout.lists_search(search(at).as_doc()), at < MOST_SEARCH_VIEWS);
        }
        assert_eq!(layout.search_view(search(1).as_doc()), None);
        assert_eq!(in_step(layout).search_view(search(1).as_doc()).unwrap().name, "events_pview_2");
    }
}
