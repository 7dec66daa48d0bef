//! A carry: the copying of many survivors to a period of their own, while requests go on using the originals.

use serde::{Deserialize, Serialize};

use super::{Layout, ProxyId};
use crate::{
    model::{Period, Retired},
    value::Millis,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Carry {
    /// The proxy that copies. Only its memory says how far it has got, so the carry ends with it.
    pub proxy: ProxyId,
    /// The names of the periods that will be retired, which follow each other in the layout.
    pub from: Vec<String>,
    /// The period that will take their place. Nothing reads it until then.
    pub into: Period,
    /// The documents that are live at this time are copied.
    pub at: Millis,
}

impl Layout {
    pub fn is_carried(&self, period: &Period) -> bool {
        self.carry.as_ref().is_some_and(|carry| carry.from.contains(&period.name))
    }

    /// The periods that `carry` copies from; none if it cannot go on.
    pub fn sources_of(&self, carry: &Carry) -> Option<Vec<&Period>> {
        let is_disturbed =
            self.is_halted() || self.is_unrolling() || self.altering.is_some() || self.next_rule.is_some();
        let first = self.periods.iter().position(|period| carry.from.first() == Some(&period.name))?;
        let sources = self.periods.get(first..first + carry.from.len())?;
        let are_listed = sources.iter().map(|period| &period.name).eq(&carry.from);
        (self.carry.as_ref() == Some(carry) && are_listed && !is_disturbed).then(|| sources.iter().collect())
    }

    /// Marks the copies that have been made so far to be dropped.
    pub fn abandon_carry(&mut self) {
        let into = self.carry.take().map(|carry| carry.into);
        self.retired.extend(into.map(|into| Retired::discarded(&into.name, into.uuid, self.version)));
    }
}
