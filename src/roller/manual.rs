//! What an operator does by hand: adding, attaching and dropping periods, and pausing expiry.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};

use super::{
    Action, Job, Roller, TICK, schema,
    steps::{self, Survivors},
};
use crate::{
    catalog::Level,
    doc,
    model::{Layout, Namespace, Period, Placement, Slot},
    plan::schema::periods::obstacles,
    value::{Millis, instant, path},
};

/// A collection that can become a period.
pub struct Attachment {
    pub name: String,
    pub slot: Slot,
    /// How many of its documents the rule would expire at once.
    pub expiring: i64,
}

impl Roller {
    pub fn rolling(&self, namespace: &Namespace) -> Result<Arc<Layout>> {
        let layout = self.catalog.snapshot().rolling(namespace).cloned();
        layout.with_context(|| {
            format!("{namespace} is not a rolling collection; `mongoroll status` lists those that are")
        })
    }

    /// The layout of `namespace`, which starts to roll now if the config says so and it has no data.
    pub async fn started(&self, namespace: &Namespace) -> Result<Arc<Layout>> {
        if self.catalog.layout(namespace).is_none() {
            let proposal = self.propose(namespace.clone(), false).await?;
            let proposal = proposal.with_context(|| format!("no rule of the config covers {namespace}"))?;
            ensure!(!proposal.needs_apply(), "{namespace} has data; run `mongoroll apply` first");
            ensure!(!matches!(proposal.action, Action::Refuse(_)), "{proposal}");
            self.start(namespace).await?;
        }
        self.rolling(namespace)
    }

    /// Makes the period of `time` and `part`, or else closes the open one. Gives the new one's name.
    pub async fn add_period(&self, namespace: &Namespace, time: Millis, part: u16) -> Result<String> {
        let job = self.take(namespace).await?;
        let layout = job.layout()?;
        let mut slot = Slot { part, ..layout.rule.period.slot(time).context("that time is outside the calendar")? };
        let refusal = match layout.rule.placement {
            _ if !layout.may_roll() => Some("`max_periods` is reached, or an unroll has begun".to_owned()),
            Placement::Time => layout
                .periods
                .iter()
                .find(|period| period.slot == Some(slot))
                .map(|period| format!("{} is that period", period.name)),
            Placement::Current => {
                slot = layout.open().slot.map_or(slot, |open| open.max(slot));
                None
            }
        };
        while refusal.is_none() && job.layout()?.next().is_none() {
            steps::prepare(&job, slot).await?;
            job.finish_unfinished(true).await?;
        }
        let name = job.layout()?.next().map(|next| next.name.clone());
        job.release().await?;
        if let Some(cause) = refusal {
            bail!("no period was added: {cause}");
        }
        self.finish(namespace, None).await?;
        name.context("no period was added")
    }

    /// Retires a period with all that it holds.
    pub async fn drop_period(&self, namespace: &Namespace, name: &str) -> Result<()> {
        loop {
            let job = self.take(namespace).await?;
            let layout = job.layout()?;
            let outcome = async {
                let period = droppable(&layout, name)?;
                let would_lose_search = layout.is_base(period) && schema::has_search_indexes(&job).await?;
                ensure!(!would_lose_search, "{name} has Atlas Search indexes, which would go with it; drop them first");
                steps::retire(&job, period, Survivors::Dropped).await
            }
            .await;
            job.release().await?;
            if steps::delay_of(outcome)?.is_none() {
                return self.finish(namespace, None).await;
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// Measures the collection `name`, and refuses it if it cannot be a period of `layout`.
    pub async fn attachment(&self, layout: &Layout, name: &str) -> Result<Attachment> {
        let (db, rule, sibling) = (self.collections(&layout.namespace), &layout.rule, layout.namespace.sibling(name));
        let snapshot = self.catalog.snapshot();
        ensure!(
            snapshot.layout(&sibling).or(snapshot.owner_of(&sibling)).is_none() && sibling != layout.namespace,
            "{sibling} rolls, or is a period, already"
        );
        let template = db.template(name).await?.with_context(|| format!("{sibling} does not exist"))?;
        ensure!(template.can_roll() && !sibling.is_internal(), "{sibling} is not an ordinary collection");
        let own = db.template(layout.namespace.collection()).await?;
        ensure!(
            own.is_none_or(|own| own.collation() == template.collation()),
            "{sibling} has another collation than {}",
            layout.namespace
        );

        let (mut range, mut misplaced) = (None::<(Slot, Slot)>, false);
        let by_time = rule.placement == Placement::Time;
        db.scan(name, path::projection(rule.placing_paths()), |row| {
            let place = if by_time { rule.place_of(row) } else { rule.time_of(row).map(|time| (time, 0)) };
            misplaced |= by_time && place.is_none();
            if let Some((start, part)) = place {
                let own = Slot { start, end: start.saturating_add(1), part };
                misplaced |= range.is_some_and(|(first, _)| first.part != part);
                range = Some(range.map_or((own, own), |(first, last)| (first.min(own), last.max(own))));
            }
        })
        .await?;
        ensure!(
            !misplaced,
            "{sibling} has documents without exactly one readable time, or of several values of `split_by`"
        );
        let slot = match range {
            None => layout
                .slot_named(name)
                .with_context(|| format!("{sibling} has no readable time in {}", rule.time_field))?,
            Some((first, last)) if by_time => {
                let slot = rule.period.slot(first.start).filter(|slot| slot.holds(last.start));
                let spread = || {
                    format!(
                        "the times in {sibling} run from {} to {}, which is not one period of {}",
                        instant(first.start),
                        instant(last.start),
                        rule.period
                    )
                };
                Slot { part: first.part, ..slot.with_context(spread)? }
            }
            Some((first, last)) => Slot { end: last.end, ..first },
        };
        let expired = rule.expired(rule.cutoff(self.catalog.upstream.now()));
        let expiring = match expired {
            Some(expired) => db.count(name, expired.as_doc()).await?,
            None => 0,
        };
        Ok(Attachment { name: name.to_owned(), slot, expiring })
    }

    pub async fn attach(&self, namespace: &Namespace, attachment: &Attachment) -> Result<()> {
        let job = self.take(namespace).await?;
        let outcome = job.attach(attachment).await;
        job.release().await?;
        outcome.and(self.finish(namespace, None).await)
    }

    /// Stops or resumes destruction, and returns once every proxy has.
    pub async fn set_paused(&self, namespaces: &[Namespace], paused: bool) -> Result<()> {
        // All are stopped before any is waited for.
        for namespace in namespaces {
            // Once the TTL is disabled, a direct change that disabled it before can no longer be seen.
            self.check_base(namespace, &Default::default()).await.ok();
            self.catalog
                .change(namespace, |layout| {
                    layout.paused = paused;
                    layout.alter();
                    Ok(())
                })
                .await?;
        }
        for namespace in namespaces {
            self.catalog
                .settle(namespace, self.catalog.snapshot().version(namespace), Level::Write, Duration::MAX)
                .await?;
            // The base's TTL index is parked, or let run again.
            let job = self.take(namespace).await?;
            job.change(Layout::alter).await?;
            schema::conform(&job).await?;
            job.release().await?;
        }
        Ok(())
    }
}

/// The period of that name, if an operator may drop it.
pub fn droppable<'a>(layout: &'a Layout, name: &str) -> Result<&'a Period> {
    let period = layout
        .period(name)
        .with_context(|| format!("{} has no period {name}; `mongoroll period list` shows them", layout.namespace))?;
    ensure!(!layout.is_halted(), "{} is paused, or waits for `mongoroll repair`", layout.namespace);
    ensure!(
        period.name != layout.open().name && !period.is_next(),
        "{name} takes the writes; under `placement = \"current\"`, close it first with `mongoroll period add`"
    );
    Ok(period)
}

impl Job<'_> {
    async fn attach(&self, Attachment { name, slot, .. }: &Attachment) -> Result<()> {
        let base = self.namespace.collection();
        let found = self.db()?.template(name).await?.with_context(|| format!("{name} has been dropped"))?;
        if self.db()?.describe(base).await?.is_none() {
            // The first that is attached says what the collection is like.
            schema::base::create_if_absent(
                self,
                &Layout { template: found.clone(), ..Layout::clone(&*self.layout()?) },
            )
            .await?;
        }
        schema::catch_up(self).await?;

        let layout = self.layout()?;
        ensure!(layout.may_roll(), "`max_periods` is reached, or an unroll has begun");
        ensure!(layout.hidden_names().all(|taken| taken != name), "{name} is a period already");
        let uuid = self.db()?.describe(name).await?.and_then(|found| found.uuid);
        let period = Period::new(name.clone(), uuid, Some(*slot));
        let mut listed = Layout::clone(&layout);
        listed.list(period.clone(), 0);
        // First so that a refused collection keeps its indexes, and again for the keys written meanwhile.
        self.refuse_duplicates(&listed, name).await?;
        for index in obstacles(&layout, &found) {
            self.db()?.run(doc! { "dropIndexes": name, "index": index }).await?;
        }
        if let (_, Some(refusal)) = schema::periods::update(self, &layout, name).await? {
            bail!("{name} was not attached, since it cannot have the indexes of {}: {refusal}", self.namespace);
        }
        let now = self.catalog.upstream.now();
        let listed = self.change(|layout| layout.list(period.clone(), now)).await?;
        self.settle().await?;
        let checked = self.refuse_duplicates(&listed, name).await;
        if checked.is_err() {
            self.change(|layout| layout.edit_periods(|periods| periods.retain(|period| period.name != *name))).await?;
        }
        checked
    }

    async fn refuse_duplicates(&self, layout: &Layout, name: &str) -> Result<()> {
        let indexes: Vec<_> = layout.template.unique().iter().collect();
        if layout.rule.placement == Placement::Current
            && let Some(duplicate) = self.duplicates(&layout.periods, &indexes).await?.first()
        {
            let message = self.layout()?.logical(duplicate.0.as_doc().str("errmsg").unwrap_or_default());
            bail!("{name} was not attached, since a key would be held twice: {message}");
        }
        Ok(())
    }
}
