//! Visiting every period while they roll, so that no document is missed.
//!
//! Documents move only towards the end, and survivors take the place of the period that they left.
//! So it is enough to go on, each time, from the last period visited in the layout as it is then.

use std::sync::Arc;

use anyhow::Result;
use bson::Uuid;
use serde::{Deserialize, Serialize};

use crate::{
    archive::archiver::{Archiver, TICK},
    model::{Layout, Period},
    plan::Routing,
    value::{Doc, DocBuf},
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Walk {
    visited: Vec<(String, Option<Uuid>)>,
    /// The base has been visited again, after all others.
    has_returned: bool,
}

pub struct Visit {
    layout: Arc<Layout>,
    pub period: Period,
    is_return: bool,
}

impl Visit {
    /// `filter`, for the documents that the application can see.
    pub fn live(&self, archiver: &Archiver, filter: Doc) -> DocBuf {
        Routing::new(self.layout.clone(), archiver.now()).without_zones().live(&self.period, filter)
    }
}

impl Walk {
    pub async fn next(&self, archiver: &Archiver) -> Result<Option<Visit>> {
        let mut layout = archiver.latest_layout().await?;
        while archiver.is_being_replaced(&layout) {
            tokio::time::sleep(TICK).await;
            layout = archiver.layout()?;
        }
        let is_visited = |period: &Period| self.visited.iter().any(|seen| *seen == (period.name.clone(), period.uuid));
        let rest = layout.periods.iter().rposition(is_visited).map_or(0, |last| last + 1);
        // A period that is not open yet holds nothing, but could gain what moves while an earlier one is read.
        let period = layout.periods[rest..].iter().find(|period| !period.is_next()).cloned();
        // An unroll moves documents back to the base, so then the base is visited once more at the end.
        let base = layout.period(layout.namespace.collection()).filter(|_| layout.is_unrolling() && !self.has_returned);
        let is_return = period.is_none();
        Ok(period.or(base.cloned()).map(|period| Visit { layout, period, is_return }))
    }

    pub fn leave(&mut self, visit: &Visit) {
        self.visited.push((visit.period.name.clone(), visit.period.uuid));
        self.has_returned |= visit.is_return;
    }
}
