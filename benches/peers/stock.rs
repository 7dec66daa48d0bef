//! The lab and the datasets that several groups share. Each is made when a row first needs it.

use std::cell::RefCell;
use std::collections::HashSet;

use tokio::sync::OnceCell;

use crate::dataset::{Dataset, LARGE, Shape};
use crate::lab::Lab;
use crate::measure::in_parallel;

pub struct Stock {
    pub events: Dataset,
    pub orders: Dataset,
    pub traces: Dataset,
    pub sessions: Dataset,
    pub large: Dataset,
    lab: OnceCell<Lab>,
    loaded: RefCell<HashSet<String>>,
}

impl Stock {
    pub fn new() -> Self {
        Self {
            events: Dataset::new("events", Shape::Event, 10_000),
            orders: Dataset::new("orders", Shape::Order, 5_000),
            traces: Dataset::new("traces", Shape::Trace, 5_000),
            sessions: Dataset::new("sessions", Shape::Session, 5_000),
            large: Dataset::new("large", Shape::Session, 200).with_text(LARGE),
            lab: OnceCell::new(),
            loaded: RefCell::default(),
        }
    }

    /// The lab, with `dataset` in a plain and in a rolling collection.
    pub async fn lab_with(&self, dataset: &Dataset) -> &Lab {
        let all = [&self.events, &self.orders, &self.traces, &self.sessions, &self.large];
        let lab = self.lab.get_or_init(|| Lab::start(&all)).await;
        if self.loaded.borrow_mut().insert(dataset.name.clone()) {
            in_parallel([lab.plain(dataset), lab.rolling(dataset)], |peer| dataset.load(&peer));
            lab.settle(dataset).await;
        }
        lab
    }

    /// Stops the servers, whose background work would disturb other groups.
    pub fn close(&mut self) {
        self.lab.take();
        self.loaded.take();
    }
}
