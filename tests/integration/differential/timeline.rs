//! The times of a run. It first loads history, a period at a time, and then reaches the present.
//! Future times and updates of the time count as now and would end the history, so they wait.

use bson::{Bson, DateTime};

use super::profile::Time;
use crate::fixture::{DAY, Dice, SECOND, now_millis, object_id, until};

/// How far back history starts, in periods.
const HISTORY: i64 = 60;

pub struct Timeline {
    time: Time,
    /// The starts of the periods reached so far.
    periods: Vec<i64>,
    at_present: bool,
}

impl Timeline {
    pub fn new(time: Time) -> Self {
        let first = (now_millis() / time.period() - HISTORY) * time.period();
        Self { time, periods: vec![first], at_present: false }
    }

    pub fn reach_the_present(&mut self) {
        self.at_present = true;
    }

    pub fn at_present(&self) -> bool {
        self.at_present
    }

    /// Goes on to a later period, if one can be had.
    pub async fn advance(&mut self, dice: &mut Dice) {
        let period = self.time.period();
        if !self.at_present {
            self.periods.push(self.newest_period() + period * i64::from(dice.within(1..3)));
        } else if self.time == Time::Seconds {
            let next = (now_millis() / period + 1) * period;
            until(DateTime::from_millis(next)).await;
            self.periods.push(next);
        }
        let clearance = self.periods[0] - self.time.edge().timestamp_millis();
        assert!(clearance > 120 * SECOND, "the run is about to outlast its retention; take fewer steps");
    }

    pub fn newest(&self, dice: &mut Dice) -> DateTime {
        self.within(self.newest_period(), dice)
    }

    /// A time in any period so far.
    pub fn past(&self, dice: &mut Dice) -> DateTime {
        self.within(dice.pick(&self.periods), dice)
    }

    /// Mostly the newest period; else late, expired or in the future.
    pub fn any(&self, dice: &mut Dice) -> DateTime {
        let first = self.periods[0];
        match dice.below(12) {
            0 | 1 => self.past(dice),
            2 => DateTime::from_millis(dice.pick(&[first - 31 * DAY, first - 400 * DAY, 0, -DAY, i64::MIN + 1])),
            3 if self.at_present => DateTime::from_millis(dice.pick(&[first + 4 * DAY, first + 900 * DAY, i64::MAX])),
            _ => self.newest(dice),
        }
    }

    /// Whether a value holds, at any depth, something that could be an expired time.
    pub fn mentions_expired(&self, value: &Bson) -> bool {
        match value {
            Bson::DateTime(time) => *time <= self.time.edge(),
            Bson::ObjectId(id) => *id <= object_id(self.time.edge(), 0),
            Bson::Array(values) => values.iter().any(|value| self.mentions_expired(value)),
            Bson::Document(fields) => fields.values().any(|value| self.mentions_expired(value)),
            _ => false,
        }
    }

    fn newest_period(&self) -> i64 {
        self.periods[self.periods.len() - 1]
    }

    /// Few distinct times, so that sorts have ties and bounds are hit, the period's own among them.
    fn within(&self, start: i64, dice: &mut Dice) -> DateTime {
        let period = self.time.period();
        DateTime::from_millis(start + dice.pick(&[0, 1, period / 3, period / 2, period - 1]))
    }
}
