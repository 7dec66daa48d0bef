//! Keeping every period like the base, whose options and indexes are the truth.

use anyhow::Result;
use bson::Uuid;
use futures_util::StreamExt;

use super::{
    Job,
    aside::purge,
    collections::{create_indexes, failed_with},
    steps::{delay_of, drop_retired, lower_fence, raise_fence},
};
use crate::{
    doc,
    model::{Alteration, Fence, Layout, PARKED, Period, Placement, Template},
    upstream::refusal_of,
    value::{Doc, DocBuf, compare},
    wire::{Code, Refusal},
};

/// The options of an index that `collMod` changes without a rebuild.
const MODIFIABLE: [&str; 2] = ["hidden", "expireAfterSeconds"];
/// The options of a collection, besides validation, that `collMod` changes.
const IMAGES: &str = "changeStreamPreAndPostImages";

/// As many as the server builds at once.
const CONCURRENT_BUILDS: usize = 3;

/// Whether two documents have the same fields, in any order.
fn same_fields(a: Doc, b: Doc) -> bool {
    a.iter().count() == b.iter().count()
        && a.iter().all(|(name, value)| b.get(name).is_some_and(|other| compare(value, other).is_eq()))
}

impl Job<'_> {
    /// The base's template, with neither fence nor parking. `declared` are indexes as a client has
    /// just asked for them.
    pub(super) async fn read_template(&self, declared: &[DocBuf]) -> Result<Template> {
        let (layout, base) = (self.layout()?, self.namespace.collection());
        let found = match self.db()?.template(base).await? {
            Some(found) => found,
            None if layout.is_base_only() => return Ok(Template::default()),
            None => return Ok(layout.template.clone()),
        };
        let unparked = |index: Doc| {
            let mut known = declared.iter().map(DocBuf::as_doc).chain(layout.template.indexes());
            let original =
                known.find(|other| other.get("key") == index.get("key") && layout.rule.ttl_of(*other).is_some());
            match original.filter(|_| layout.rule.ttl_of(index) == Some(PARKED.into())) {
                Some(original) => index.set("expireAfterSeconds", original.get("expireAfterSeconds")),
                None => index.to_buf(),
            }
        };
        Ok(found.with(layout.template.unfenced(found.options.as_doc()), found.indexes().map(unparked).collect()))
    }

    /// Readies the base for a client's command, and marks the alteration that `mark` makes of the
    /// base's UUID. No mark stands for a change of indexes or options.
    pub async fn begin_alteration(&self, mark: impl Fn(Option<Uuid>) -> Option<Alteration>) -> Result<()> {
        let (layout, base) = (self.layout()?, self.namespace.collection());
        if !layout.is_base_only() {
            self.ensure_base(&layout).await?;
        }
        while layout.retired.iter().any(|left| left.name == base) && !lower_fence(self, base).await? {}
        let mark = mark(self.db()?.describe(base).await?.and_then(|base| base.uuid));
        let marked = self.change(|layout| {
            layout.altering = mark.clone();
            layout.alter();
        });
        if marked.await?.renamed_to().is_some() { self.settle().await } else { Ok(()) }
    }

    async fn has_lost_base(&self, uuid: Option<Uuid>) -> Result<bool> {
        Ok(self.db()?.describe(self.namespace.collection()).await?.is_none_or(|base| base.uuid != uuid))
    }

    pub(super) async fn ensure_base(&self, layout: &Layout) -> Result<()> {
        let base = self.namespace.collection();
        if self.db()?.describe(base).await?.is_none() {
            self.db()?.create(base, &layout.base_template(&layout.template)).await?;
        }
        Ok(())
    }

    /// Finishes an alteration. If a period cannot take a new index, all lose it again, and this gives
    /// the server's reason.
    pub async fn conform(&self, declared: &[DocBuf]) -> Result<Option<Refusal>> {
        let (layout, base) = (self.layout()?, self.namespace.collection());
        match &layout.altering {
            Some(Alteration::Drop { base }) if self.has_lost_base(*base).await? => self.drop_periods().await?,
            Some(Alteration::Rename { to, base }) if self.has_lost_base(*base).await? => self.follow_rename(to).await?,
            _ => {}
        }
        let failure = match (self.follow_base(declared).await, &layout.altering) {
            (Ok(()), _) => None,
            (Err(error), Some(Alteration::Change { keep })) if refusal_of(&error).is_some() => {
                for index in self.db()?.indexes(base).await? {
                    if let Some(name) = index
                        .as_doc()
                        .str("name")
                        .filter(|name| *name != "_id_" && !keep.iter().any(|kept| kept == name))
                    {
                        self.db()?.run(doc! { "dropIndexes": base, "index": name }).await?;
                    }
                }
                self.follow_base(declared).await?;
                let (Refusal(error), layout) = (error.downcast()?, self.layout()?);
                Some(Refusal(
                    error.as_doc().set("errmsg", error.as_doc().str("errmsg").map(|message| layout.logical(message))),
                ))
            }
            (Err(error), _) => return Err(error),
        };
        // A retired base takes nothing while it waits to be emptied.
        while self.layout()?.retired.iter().any(|left| left.name == base) && !raise_fence(self, base).await? {}
        for scratch in
            self.change(|layout| layout.altering = None).await?.retired.iter().filter(|left| left.is_reserved())
        {
            delay_of(drop_retired(self, scratch).await)?;
        }
        Ok(failure)
    }

    pub(super) async fn drop_periods(&self) -> Result<()> {
        let layout = self.change(Layout::clear_all).await?;
        self.settle().await?;
        for left in &layout.retired {
            // One that a transaction holds is hidden, and goes later.
            delay_of(drop_retired(self, left).await)?;
        }
        Ok(())
    }

    async fn follow_base(&self, declared: &[DocBuf]) -> Result<()> {
        let template = self.read_template(declared).await?;
        let layout = self.change(|layout| {
            let keys = |template: &Template| {
                template
                    .unique()
                    .iter()
                    .map(|index| index.paths().map(str::to_owned).collect())
                    .collect::<Vec<Vec<_>>>()
            };
            if keys(&layout.template) != keys(&template) {
                layout.forget_zones(Period::is_closed);
            }
            layout.template = template.clone();
        });
        let layout = layout.await?;
        let has_data = self.has_data().await?;
        if let Some(rule) = layout.coming_rule().following(&template, Some(layout.coming_rule()), has_data)
            && rule != *layout.coming_rule()
        {
            self.set_rule(&rule, has_data).await?;
        }
        // From here on every writer probes for a new unique key, so no duplicate slips past the check.
        self.settle().await?;
        let layout = self.layout()?;
        if !layout.template.can_roll() {
            return Ok(());
        }
        let base = self.namespace.collection();
        if let Some(found) = self.db()?.describe(base).await? {
            if let Some(seconds) =
                layout.base_expiry().filter(|wanted| Some(*wanted) != found.options.as_doc().int("expireAfterSeconds"))
            {
                self.db()?.run(doc! { "collMod": base, "expireAfterSeconds": seconds }).await?;
            }
            self.conform_indexes(base, layout.template.secondary().map(|index| layout.base_index(index)).collect())
                .await?;
        }
        let builds: Vec<_> = layout
            .periods
            .iter()
            .filter(|period| !layout.is_base(period))
            .map(|period| self.conform_period(&layout, &period.name))
            .collect();
        // All are waited for, so that none runs on while a failure is undone.
        let built: Vec<_> = futures_util::stream::iter(builds).buffer_unordered(CONCURRENT_BUILDS).collect().await;
        built.into_iter().collect::<Result<()>>()?;
        let new: Vec<_> = layout.template.unique().iter().filter(|index| !layout.has_built(index.name())).collect();
        if layout.rule.placement == Placement::Current
            && layout.periods.len() > 1
            && !new.is_empty()
            && let Some(duplicate) = self.duplicates(&layout.periods, &new).await?.into_iter().next()
        {
            return Err(duplicate.into());
        }
        Ok(())
    }

    pub(super) async fn has_data(&self) -> Result<bool> {
        Ok(!self.layout()?.is_base_only() || self.db()?.has_match(self.namespace.collection(), Doc::EMPTY).await?)
    }

    pub(super) async fn conform_period(&self, layout: &Layout, name: &str) -> Result<()> {
        let Some(found) = self.db()?.describe(name).await? else { return Ok(()) };
        self.conform_options(layout, name, found.options).await?;
        self.conform_indexes(name, layout.template.secondary().map(|index| layout.rule.period_index(index)).collect())
            .await?;
        self.db()?.register(name, &layout.template).await
    }

    async fn conform_options(&self, layout: &Layout, name: &str, found: DocBuf) -> Result<()> {
        let wanted = |template: &Template| template.validation().with(IMAGES, template.options.as_doc().get(IMAGES));
        let (found, mut options) = (wanted(&Template::new(found, Vec::new())), wanted(&layout.template));
        // A fence against late inserts stays for as long as it hides no validator.
        let keeps_fence = Fence::of(found.as_doc()) == Some(Fence::Inserts)
            && layout.template.strict_validator().is_none()
            && found.as_doc().get(IMAGES) == options.as_doc().get(IMAGES);
        if found != options && !keeps_fence {
            if found.as_doc().has(IMAGES) && !options.as_doc().has(IMAGES) {
                options.push(IMAGES, doc! { "enabled": false });
            }
            self.db()?.run(self.db()?.modification(name, options.as_doc()).await).await?;
        }
        Ok(())
    }

    async fn conform_indexes(&self, name: &str, mut missing: Vec<DocBuf>) -> Result<()> {
        let found = Template::new(DocBuf::new(), self.db()?.indexes(name).await?);
        for index in found.secondary() {
            let is_twin = |wanted: &DocBuf| {
                let keeps_ttl = wanted.as_doc().has("expireAfterSeconds") || !index.has("expireAfterSeconds");
                keeps_ttl
                    && same_fields(wanted.as_doc().without(&MODIFIABLE).as_doc(), index.without(&MODIFIABLE).as_doc())
            };
            let Some(wanted) = missing.iter().position(is_twin).map(|at| missing.remove(at)) else {
                self.db()?.run(doc! { "dropIndexes": name, "index": index.get("name") }).await?;
                continue;
            };
            let (hidden, ttl) = (wanted.as_doc().flag("hidden"), wanted.as_doc().int("expireAfterSeconds"));
            if (hidden, ttl) != (index.flag("hidden"), index.int("expireAfterSeconds")) {
                let change = doc! { "name": index.get("name"), "hidden": (hidden != index.flag("hidden")).then_some(hidden), "expireAfterSeconds": ttl };
                self.db()?.run(doc! { "collMod": name, "index": change }).await?;
            }
        }
        let Some(build) = create_indexes(name, self.layout()?.template.options.as_doc(), missing.into_iter()) else {
            return Ok(());
        };
        let build = build.with("commitQuorum", &self.commit_quorum);
        match self.db()?.run(build.clone()).await {
            Err(error) if failed_with(&error, Code::DuplicateKey) && purge(self, name).await? => {
                self.db()?.run(build).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }
}
