//! The commonest operations, which more than one group measures.

use crate::command::{Command, count};
use crate::dataset::Dataset;
use crate::measure::Workload;
use crate::read::Read;

pub fn find_by_id(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, n| Command::find_one(name, dataset.by_id(dataset.any(n))))
}

/// Right only until something is inserted.
pub fn latest_50(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, _| Read::latest_50().on(name).expecting(dataset.latest_50()))
}

pub fn update_by_id(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, n| Command::update_one(name, dataset.by_id(dataset.any(n)), count()))
}

pub fn insert(dataset: &Dataset, batch: usize) -> Workload<'_> {
    Workload::new(move |name, _| Command::insert(name, dataset.new_documents(batch)))
}
