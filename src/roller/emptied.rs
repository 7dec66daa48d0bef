//! Finding closed periods that clients have emptied, where no retention would ever retire them.

use std::collections::VecDeque;

use anyhow::Result;

use super::Collections;
use crate::{catalog::Catalog, model::Namespace, plan::maintenance::may_be_emptied, value::Doc};

/// The most periods that are looked at in one round.
const ROUND: usize = 25;

/// The periods that are yet to be looked at, before all are again.
#[derive(Default)]
pub struct EmptiedPeriods(VecDeque<(Namespace, String)>);

impl EmptiedPeriods {
    /// Makes a review due for each period of the next round that is empty.
    pub async fn look(&mut self, catalog: &Catalog) -> Result<()> {
        if self.0.is_empty() {
            for layout in catalog.snapshot().layouts() {
                let periods = layout.periods.iter().filter(|period| may_be_emptied(layout, period));
                self.0.extend(periods.map(|period| (layout.namespace.clone(), period.name.clone())));
            }
        }
        for (namespace, name) in self.0.drain(..self.0.len().min(ROUND)) {
            if !Collections::new(&catalog.upstream, namespace.db()).has_match(&name, Doc::EMPTY).await? {
                let review = catalog.change(&namespace, |layout| {
                    layout.edit(&name, |period| period.review_at = Some(catalog.upstream.now()));
                    Ok(())
                });
                review.await?;
            }
        }
        Ok(())
    }
}
