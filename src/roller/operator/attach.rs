//! Making an existing collection a period.

use anyhow::{Context, Result, bail, ensure};

use crate::{
    doc,
    model::{Layout, Namespace, Period, Slot},
    plan::{operator::Spread, schema::periods::obstacles},
    roller::{Job, Roller, schema},
    value::path,
};

/// A collection that can become a period.
pub struct Attachment {
    pub name: String,
    pub slot: Slot,
    /// How many of its documents the rule would expire at once.
    pub expiring: i64,
}

impl Attachment {
    /// Reads the collection `name`, and refuses it if it cannot be a period of `layout`.
    pub async fn measure(roller: &Roller, layout: &Layout, name: &str) -> Result<Self> {
        let (Layout { namespace, rule, .. }, snapshot) = (layout, roller.catalog.snapshot());
        let (db, table) = (roller.collections(namespace), namespace.sibling(name));
        let is_known = snapshot.layout(&table).or(snapshot.owner_of(&table)).is_some();
        ensure!(!is_known, "{table} rolls, or is a period, already");
        let template = db.template(name).await?.with_context(|| format!("{table} does not exist"))?;
        ensure!(template.can_roll() && !table.is_internal(), "{table} is not an ordinary collection");
        let base = db.template(namespace.collection()).await?;
        let is_alike = base.is_none_or(|base| base.collation() == template.collation());
        ensure!(is_alike, "{table} has another collation than {namespace}");

        let mut spread = Spread::default();
        db.scan(name, path::projection(rule.placing_paths()), |row| spread.add(rule, row)).await?;
        let slot = spread.slot(layout, name)?;
        let expiring = match rule.expired(rule.cutoff(roller.catalog.upstream.now())) {
            Some(expired) => db.count(name, expired.as_doc()).await?,
            None => 0,
        };
        Ok(Attachment { name: name.to_owned(), slot, expiring })
    }

    pub async fn attach(&self, roller: &Roller, namespace: &Namespace) -> Result<()> {
        let job = roller.take(namespace).await?;
        let outcome = self.list(&job).await;
        job.release().await?;
        outcome.and(roller.finish(namespace, None).await)
    }

    async fn list(&self, job: &Job<'_>) -> Result<()> {
        let name = &self.name;
        let found = job.db()?.template(name).await?.with_context(|| format!("{name} has been dropped"))?;
        // If there is no base yet, the first collection that is attached says what it is like.
        schema::ensure_base(job, &Layout { template: found.clone(), ..Layout::clone(&*job.layout()?) }).await?;
        schema::catch_up(job).await?;

        let layout = job.layout()?;
        ensure!(layout.may_roll(), "`max_periods` is reached, or an unroll has begun");
        ensure!(layout.hidden_names().all(|taken| taken != name), "{name} is a period already");
        let uuid = job.db()?.describe(name).await?.and_then(|found| found.uuid);
        let (period, now) = (Period::new(name.clone(), uuid, Some(self.slot)), job.catalog.upstream.now());
        let mut listed = Layout::clone(&layout);
        listed.list(period.clone(), now);
        // First so that a refused collection keeps its indexes, and again for the keys written meanwhile.
        self.refuse_duplicates(job, &listed).await?;
        for index in obstacles(&layout, &found) {
            job.db()?.run(doc! { "dropIndexes": name, "index": index }).await?;
        }
        if let Some(refusal) = schema::update_period(job, &layout, name).await? {
            bail!("{name} was not attached, since it cannot have the indexes of {}: {refusal}", job.namespace);
        }
        let listed = job.change(|layout| layout.list(period.clone(), job.catalog.upstream.now())).await?;
        job.settle().await?;
        let checked = self.refuse_duplicates(job, &listed).await;
        if checked.is_err() {
            job.change(|layout| layout.edit_periods(|periods| periods.retain(|period| period.name != *name))).await?;
        }
        checked
    }

    async fn refuse_duplicates(&self, job: &Job<'_>, layout: &Layout) -> Result<()> {
        let duplicates = schema::duplicates(job, layout, |_| true).await?;
        let Some(duplicate) = duplicates.first() else { return Ok(()) };
        let message = duplicate.0.as_doc().str("errmsg").unwrap_or_default();
        bail!("{} was not attached, since a key would be held twice: {message}", self.name)
    }
}
