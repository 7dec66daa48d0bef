//! Holding the catalog against the collections that the database has, as after a restore.
//!
//! Where they differ, the layout takes in what is there and trusts no zone, so that answers stay
//! right, and nothing is destroyed until an operator has run `mongoroll repair`.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::{Job, Roller, collections::Described};
use crate::{
    doc,
    model::{
        Layout, Namespace, Period, Placement, is_fence,
        names::{escaped, split_period_name},
    },
    value::{DocBuf, Millis},
    wire::Refusal,
};

type Stored = HashMap<String, Described>;

/// What `mongoroll repair` found.
pub struct Findings {
    pub mismatch: Option<String>,
    /// Periods that the catalog lists and the database lacks.
    pub missing: Vec<String>,
    /// Collections that are named like periods, but are not known to be.
    pub namesakes: Vec<String>,
    pub duplicates: Vec<String>,
}

/// The collections among `candidates` that a proxy made for `layout` and that it does not list, oldest first.
fn unlisted<'a>(
    layout: &Layout,
    candidates: impl Iterator<Item = (&'a String, &'a Described)>,
    lacks_some: bool,
) -> Vec<Period> {
    let kept = layout.helper_name("kept");
    let period = |(name, found): (&String, &Described)| {
        let slot = layout.slot_named(name);
        // Survivors are copies for as long as the periods that they came from are there.
        let is_ours = slot.is_some() || (lacks_some && name.starts_with(&kept));
        // A name of the operator's choosing may be that of a table which is not attached, and the mark of its validator.
        let is_sure = split_period_name(name).is_some()
            || found
                .options
                .as_doc()
                .doc("validator")
                .is_none_or(|own| own.is_empty() || is_fence(found.options.as_doc()));
        (is_ours && is_sure && found.is_marked() && layout.hidden_names().all(|listed| listed != name))
            .then(|| Period::new(name.clone(), found.uuid, slot))
    };
    let mut periods: Vec<_> = candidates.filter_map(period).collect();
    periods.sort_by(|a, b| (a.slot, &a.name).cmp(&(b.slot, &b.name)));
    periods
}

/// `layout` as it must be to match `stored`; none if it does. `strangers` are those that no layout lists.
fn matched(layout: &Layout, stored: &Stored, strangers: &[&String], now: Millis) -> Option<Layout> {
    let uuid = |name: &str| stored.get(name).and_then(|found| found.uuid);
    let periods = || layout.periods.iter().filter(|period| !layout.is_base(period));
    let changed: Vec<_> = periods().filter(|period| uuid(&period.name) != period.uuid).collect();
    let lacks_some = layout.is_base_only() || periods().any(|period| !stored.contains_key(&period.name));
    let found = unlisted(layout, strangers.iter().filter_map(|name| stored.get_key_value(*name)), lacks_some);
    let cause = match (changed.first(), found.first()) {
        (Some(period), _) if stored.contains_key(&period.name) => {
            format!("{} is not the collection that the catalog listed", period.name)
        }
        (Some(period), _) => format!("{} is gone", period.name),
        (None, Some(period)) => format!("{} was not in the catalog", period.name),
        (None, None) => return None,
    };

    let mut new = layout.clone();
    let base = layout.namespace.collection();
    new.periods.iter_mut().filter(|period| period.name != base).for_each(|period| period.uuid = uuid(&period.name));
    new.retired
        .iter_mut()
        .filter(|left| left.uuid.is_some())
        .for_each(|left| left.uuid = uuid(&left.name).or(left.uuid));
    new.aside = new.aside.and_then(|aside| Some(crate::model::Aside { uuid: uuid(&aside.name)?, ..aside }));
    for period in found {
        new.list(period, now);
    }
    // What the base holds is older than any period.
    if layout.is_base_only()
        && new.rule.placement == Placement::Current
        && new.periods.iter().any(|period| period.slot.is_some())
    {
        new.edit_periods(|periods| {
            let (base, newest) = (periods.pop(), periods.pop());
            periods.splice(0..0, base.map(|base| base.closed(now)));
            periods.extend(newest.map(|newest| Period::new(newest.name, newest.uuid, newest.slot)));
        });
    }
    new.mismatch.get_or_insert(cause);
    Some(new)
}

/// A filter for the collections that `layout` lists, or that are named like its periods.
fn named_for(layout: &Layout) -> DocBuf {
    let others: String = layout
        .hidden_names()
        .filter(|name| layout.slot_named(name).is_none())
        .map(|name| format!("|{}", escaped(name)))
        .collect();
    doc! { "name": doc! { "$regex": format!("^({}{others})$", layout.names_pattern()) } }
}

impl Job<'_> {
    pub(super) async fn audit(&self) -> Result<()> {
        let layout = self.layout()?;
        let stored = self.db()?.list(named_for(&layout)).await?;
        let strangers = strangers(self.catalog, self.namespace.db(), &stored);
        let Some(new) = matched(&layout, &stored, &strangers, self.catalog.upstream.now()) else { return Ok(()) };
        self.change(|layout| {
            (layout.periods, layout.retired) = (new.periods.clone(), new.retired.clone());
            (layout.aside, layout.mismatch) = (new.aside.clone(), new.mismatch.clone());
            layout.forget_zones(|_| true);
            layout.alter();
        })
        .await?;
        let cause = new.mismatch.unwrap_or_default();
        tracing::warn!(namespace = %self.namespace, "{cause}; nothing is destroyed until you run `mongoroll repair`");
        super::schema::conform(self).await
    }
}

/// The names in `stored` that are neither rolling collections nor listed by one.
fn strangers<'a>(catalog: &crate::catalog::Catalog, db: &str, stored: &'a Stored) -> Vec<&'a String> {
    let snapshot = catalog.snapshot();
    let is_known = |namespace: &Namespace| snapshot.layout(namespace).or(snapshot.owner_of(namespace)).is_some();
    stored
        .iter()
        .filter(|(name, found)| found.is_marked() && !is_known(&Namespace::new(db, name)))
        .map(|(name, _)| name)
        .collect()
}

impl Roller {
    /// Audits each layout of `db` that does not seem to match.
    pub(super) async fn audit(&self, db: &str) -> Result<()> {
        let stored = super::Collections::new(&self.catalog.upstream, db).list(doc! {}).await?;
        let (snapshot, strangers) = (self.catalog.snapshot(), strangers(&self.catalog, db, &stored));
        // One that is at work may differ for a moment, and is looked at the next time.
        for layout in snapshot.in_db(db).filter(|layout| layout.owner.is_none() && layout.template.can_roll()) {
            if matched(layout, &stored, &strangers, 0).is_some() {
                let job = self.take(&layout.namespace).await?;
                job.audit().await?;
                job.release().await?;
            }
        }
        Ok(())
    }

    /// The first `layout` of a collection with the periods that it has already, if its entry was lost.
    pub(super) async fn recovered(&self, layout: &Layout) -> Result<Option<Layout>> {
        let db = self.collections(&layout.namespace);
        let named = named_for(layout);
        // Names alone are quick to list, and mostly there are none.
        if db.rows(doc! { "listCollections": 1, "nameOnly": true, "filter": &named }).await?.is_empty() {
            return Ok(None);
        }
        let stored = db.list(named).await?;
        let strangers = strangers(&self.catalog, layout.namespace.db(), &stored);
        Ok(matched(layout, &stored, &strangers, self.catalog.upstream.now()))
    }

    /// Brings the layout in line with the database, and looks for keys that are held twice.
    pub async fn examine(&self, namespace: &Namespace) -> Result<Findings> {
        let job = self.take(namespace).await?;
        job.audit().await?;
        let layout = job.layout()?;
        let mut duplicates = Vec::new();
        if layout.rule.placement == Placement::Current && layout.periods.len() > 1 {
            duplicates = job.duplicates(&layout.periods, &layout.template.unique().iter().collect::<Vec<_>>()).await?;
        }
        let worded = |Refusal(error): &Refusal| Some(job.layout().ok()?.logical(error.as_doc().str("errmsg")?));
        let missing = layout.periods.iter().filter(|period| period.uuid.is_none() && !layout.is_base(period));
        let mut namesakes: Vec<_> = job.db()?.list(named_for(&layout)).await?.into_keys().collect();
        namesakes
            .retain(|name| layout.slot_named(name).is_some() && layout.hidden_names().all(|listed| listed != name));
        namesakes.sort();
        let findings = Findings {
            namesakes,
            mismatch: layout.mismatch.clone(),
            missing: missing.map(|period| period.name.clone()).collect(),
            duplicates: duplicates.iter().filter_map(worded).collect(),
        };
        job.release().await.map(|()| findings)
    }

    /// Accepts what [`Roller::examine`] found: measures all periods anew, and lets expiry go on.
    pub async fn repair(&self, namespace: &Namespace) -> Result<()> {
        let job = self.take(namespace).await?;
        let layout = job.layout()?;
        let open = layout.open();
        let remade = match open.uuid.is_none() && !layout.is_base(open) {
            true => Some(
                job.db()?
                    .create(&open.name, &layout.period_template())
                    .await
                    .context("cannot make the open period again")?,
            ),
            false => None,
        };
        // A dump may have recorded a fence, which no catalog accounts for.
        for period in &layout.periods {
            while !super::steps::lower_fence(&job, &period.name).await? {}
        }
        // What the periods have refused is tried again.
        self.catalog.edit_conflicts(namespace, |conflicts| conflicts.indexes.clear()).await?;
        job.change(|layout| {
            layout.edit(&open.name, |open| open.uuid = remade.or(open.uuid));
            layout.edit_periods(|periods| {
                periods.retain(|period| period.uuid.is_some() || period.name == namespace.collection())
            });
            layout.periods.iter_mut().for_each(|period| period.review_at = None);
            layout.mismatch = None;
            layout.forget_zones(|_| true);
            layout.alter();
        })
        .await?;
        job.release().await?;
        self.finish(namespace, None).await
    }
}
