//! The I/O of maintenance steps, on the real catalog and database.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bson::Uuid;

use super::{
    Collections, Job, aside, audit,
    collections::code_of,
    delete_events, index_retention, measure, schema,
    steps::{self, Io},
    survivors::survivors,
    unroll,
};
use crate::{
    array,
    catalog::Level,
    doc,
    model::{Cause, Cutoff, DelayCause, Layout, READER_GRACE, Retired, Rule, Template, Zone},
    plan::{
        audit::Described,
        maintenance::{IndexStep, Now},
        rules::most_periods,
        schema::base::has_longer_ttl,
    },
    value::{ArrayBuf, Doc, DocBuf, Millis, ValueBuf, path},
};

/// A sample of this size tells a share to within five in a hundred. The server draws it without a scan from 8,000 on.
const SAMPLE: usize = 400;
/// Without a change stream, a carry reads its periods once more while writes to them wait.
const MOST_COMPARED: i64 = 1_000_000;

/// How the server refuses to change a collection while it builds an index on it.
const BUILDING: [i64; 2] = [12586, 12587];

impl Job<'_> {
    /// The command that gives a collection these options, of which an empty validator lifts a fence.
    pub(super) fn modification(&self, name: &str, options: Doc) -> DocBuf {
        let is_base = name == self.namespace.collection();
        let options = if is_base { self.can.validation(options) } else { self.can.period_validation(options) };
        doc! { "collMod": name }.and(options.as_doc())
    }
}

impl Io for Job<'_> {
    fn clock(&self) -> Now {
        self.catalog.clock()
    }

    fn instant(&self) -> Instant {
        Instant::now()
    }

    fn layout(&self) -> Result<Arc<Layout>> {
        self.layout()
    }

    async fn change(&self, edit: impl FnMut(&mut Layout)) -> Result<Arc<Layout>> {
        self.change(edit).await
    }

    async fn announce(&self) -> Result<()> {
        self.catalog.announce().await.map(drop)
    }

    async fn settle_within(&self, version: i64, level: Level, limit: Duration) -> Result<bool> {
        self.catalog.settle(&self.namespace, version, level, limit).await
    }

    async fn late_writes(&self) -> Result<Option<Millis>> {
        Ok(self.catalog.expects_late_writes().await?.then(|| self.catalog.longest_late_write()))
    }

    async fn has_insert_fences(&self) -> Result<bool> {
        Ok(self.catalog.upstream.can().await.has_moderate_validation() && !self.catalog.may_have_older_proxy().await?)
    }

    async fn await_majority(&self) -> Result<bool> {
        self.catalog.await_majority().await
    }

    async fn delays_majority_reads(&self) -> bool {
        self.catalog.upstream.can().await.delays_majority_reads()
    }

    async fn has_room_for_period(&self) -> Result<bool> {
        let (upstream, mut count) = (&self.catalog.upstream, 0);
        let Some(most) = most_periods(&self.can) else { return Ok(true) };
        for db in upstream.client().list_database_names().authorized_databases(true).await? {
            if !matches!(db.as_str(), "admin" | "local" | "config") {
                count += Collections::new(upstream, &db).entries(Doc::EMPTY, true).await?.len();
            }
        }
        Ok(count < most)
    }

    async fn describe(&self, name: &str) -> Result<Option<Described>> {
        self.db()?.describe(name).await
    }

    async fn free_name(&self, prefix: &str) -> Result<String> {
        self.db()?.free_name(&*self.layout()?, prefix).await
    }

    async fn create(&self, name: &str, template: &Template) -> Result<Uuid> {
        let (db, layout) = (self.db()?, self.layout()?);
        let (uuid, filters) = tokio::join!(db.create(name, template), db.index_filters(&layout.open().name));
        for filter in filters {
            db.attempt_on_plans(doc! { "planCacheSetFilter": name }.and(filter.as_doc())).await;
        }
        uuid
    }

    async fn set_validation(&self, name: &str, options: DocBuf) -> Result<bool> {
        let modification = self.modification(name, options.as_doc());
        let modify = || async {
            match self.db()?.run_briefly(modification.clone()).await {
                Err(error) if code_of(&error).is_some_and(|code| BUILDING.contains(&code)) => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        let mut outcome = modify().await?;
        if outcome.is_none() && self.abort_build(name).await? {
            outcome = modify().await?;
        }
        Ok(outcome.ok_or(DelayCause::IndexBuild)?)
    }

    async fn destroy(&self, retired: &Retired, uuid: Option<Uuid>) -> Result<bool> {
        crate::archive::confirm_before_drop(self.catalog, &*self.layout()?, retired).await?;
        if !retired.is_reserved() {
            self.catalog.discard_filters(&*self.layout()?).await?;
        }
        if retired.name == self.namespace.collection() {
            return empty_base(self).await;
        }
        let by_uuid = self.catalog.upstream.can().await.drops_by_uuid();
        let drop = doc! { "drop": &retired.name, "collectionUUID": uuid.filter(|_| by_uuid) };
        let is_dropped = self.db()?.run_briefly(drop).await?;
        if let Some(uuid) =
            uuid.filter(|_| is_dropped && self.layout().is_ok_and(|layout| layout.marks_since.is_some()))
        {
            self.catalog.forget_generation(&self.namespace, uuid).await?;
        }
        Ok(is_dropped)
    }

    async fn is_empty(&self, name: &str) -> Result<bool> {
        Ok(!self.db()?.has_match(name, Doc::EMPTY).await?)
    }

    async fn survivors(&self, name: &str, cutoff: Cutoff<'_>, most: usize) -> Result<Option<ArrayBuf>> {
        survivors(self, name, cutoff, most).await
    }

    async fn count(&self, name: &str) -> Result<i64> {
        self.db()?.estimate(name).await
    }

    async fn sample(&self, name: &str, cutoff: Cutoff<'_>) -> Result<ArrayBuf> {
        let fields = path::projection(self.layout()?.rule.paths_at(cutoff));
        let stages = array![doc! { "$sample": doc! { "size": SAMPLE } }, doc! { "$project": fields }];
        let sample = doc! { "aggregate": name, "pipeline": stages, "cursor": doc! { "batchSize": SAMPLE + 1 } };
        Ok(self.db()?.rows(sample).await?.iter().collect())
    }

    async fn can_carry(&self, documents: i64) -> bool {
        // Amazon DocumentDB's streams would show the delete of a copy, though its `_id` may be in use again by then.
        let shows_copies = self.layout().is_ok_and(|layout| layout.template.is_watched);
        self.can.has_one_oplog() || (documents <= MOST_COMPARED && !shows_copies)
    }

    async fn insert(&self, name: &str, documents: ArrayBuf) -> Result<Option<ValueBuf>> {
        let reply = self.db()?.run(doc! { "insert": name, "documents": documents }).await?;
        Ok(reply.as_doc().get("operationTime").map(ValueBuf::new))
    }

    async fn sweep(&self, name: &str, cutoff: Cutoff<'_>) -> Result<(usize, bool)> {
        if !delete_events::remove_outdated(self, name).await? {
            return Ok((0, true));
        }
        // Old versions stay for as long as their times do.
        let rule = Rule { lineage: false, ..self.layout()?.rule.clone() };
        let Some(expired) = rule.expired(cutoff) else { return Ok((0, false)) };
        // Where no index leads past the live documents, each search reads them again, so it takes more at a time.
        let documents = if rule.has_one_retention() { 0 } else { self.db()?.estimate(name).await? as usize };
        let most = (documents / 100).clamp(aside::BATCH, 20 * aside::BATCH);
        let (found, is_complete) = aside::remove_expired(self, name, expired.as_doc(), Some(most)).await?;
        Ok((found, found == most || !is_complete))
    }

    async fn measure(&self, name: &str) -> Result<Zone> {
        measure::zone_of(self, &*self.layout()?, name).await
    }

    async fn ensure_base(&self) -> Result<()> {
        schema::ensure_base(self, &*self.layout()?).await
    }

    async fn follow_direct_changes(&self) -> Result<bool> {
        if !self.is_beside_builds() {
            return Ok(!schema::take_in(self).await?);
        }
        // Nothing is taken in until the alteration has ended, so a longer TTL stops expiry until then.
        let found = self.db()?.template(self.namespace.collection()).await?;
        ensure!(!has_longer_ttl(&*self.layout()?, found.as_ref()), DelayCause::IndexBuild);
        Ok(true)
    }

    async fn may_replace_base(&self) -> Result<bool> {
        Ok(!schema::has_search_indexes(self).await?)
    }

    async fn audit(&self) -> Result<()> {
        ensure!(!self.is_beside_builds(), DelayCause::IndexBuild);
        audit::collection(self).await
    }

    async fn conform(&self) -> Result<()> {
        schema::conform(self).await
    }

    async fn drop_indexes(&self, step: &IndexStep) -> Result<()> {
        index_retention::take(self, step).await
    }

    async fn update_views(&self) -> Result<()> {
        Box::pin(super::live_views::update(self)).await
    }

    async fn unfreeze(&self) -> Result<()> {
        unroll::unfreeze(self, true).await
    }

    async fn send_delete_events(&self) -> Result<()> {
        delete_events::send_due(self).await
    }

    async fn give_up_batches(&self) -> Result<()> {
        delete_events::give_up(self).await
    }

    async fn catch_up_events(&self, name: &str) -> Result<()> {
        delete_events::catch_up(self, name).await
    }

    async fn finish_events(&self, name: &str, leaving: DocBuf) -> Result<()> {
        delete_events::finish(self, name, leaving.as_doc()).await
    }
}

/// Puts an empty twin in the base's place, in one step.
async fn empty_base(job: &Job<'_>) -> Result<bool> {
    let (layout, base) = (job.layout()?, &job.namespace);
    if job.is_empty(base.collection()).await? {
        return steps::lower_fence(job, base.collection()).await;
    }
    if !job.may_replace_base().await? {
        // The other retired collections get their turn first.
        let later = Cause::Expired { grace_until: Some(job.clock().now + 2 * READER_GRACE) };
        let put_off = |layout: &mut Layout| {
            for retired in layout.retired.iter_mut().filter(|retired| retired.name == base.collection()) {
                retired.cause = later;
            }
        };
        job.change(put_off).await?;
        anyhow::bail!("the retired base is not emptied, since that would destroy its Atlas Search indexes");
    }
    let template = schema::base_twin(job).await?;
    let (twin, _) = steps::create_reserved(job, &layout.helper_name("empty"), &template).await?;
    let from = base.sibling(&twin);
    let rename = doc! { "renameCollection": from.as_str(), "to": base.as_str(), "dropTarget": true };
    let is_replaced = job.db()?.run_briefly(rename).await?;
    if is_replaced && template.is_watched && !job.db()?.is_watched(base.collection()).await? {
        // Amazon DocumentDB keeps the switch of change streams by name, and may have dropped it with the old base.
        job.db()?.register(base.collection(), &template).await?;
    }
    Ok(is_replaced)
}
