//! Random documents.
//!
//! | Field | Holds |
//! | --- | --- |
//! | `ts` | a time, an array of times, something unreadable, or nothing |
//! | `g`, `n` | small integers |
//! | `x` | quarters, whose sums are exact, or null |
//! | `s`, `tags` | a word, and an array of words |
//! | `v` | anything, or nothing |
//!
//! A document breaks at most one constraint, since MongoDB does not say which of two it reports.

use bson::{Bson, DateTime, Document, bson, doc};

use super::generator::Generator;
use super::profile::Time;
use super::values::{self, WORDS};
use crate::fixture::object_id;

/// The fields under unique indexes, each named for its kind, but for the compound `pair`.
pub const KEYS: [&str; 6] = ["plain", "pair", "sparse", "multikey", "partial", "collated"];

impl Generator {
    /// A document that can be stored, with a time in the newest period.
    pub fn newest_document(&mut self) -> Document {
        let time = self.timeline.newest(&mut self.dice);
        let mut document = doc! { "_id": self.new_id(time), "ts": time };
        document.extend(self.body());
        document
    }

    /// A document with any time, which may break a constraint.
    pub fn document(&mut self) -> Document {
        let mut document = doc! { "_id": self.any_new_id() };
        document.extend(self.timed_body());
        match self.dice.below(12) {
            0 if !self.profile.placed_by_time => document.extend(doc! { "_id": self.known_id() }),
            1 | 2 if self.profile.constrained => {
                let field = self.dice.pick(&KEYS);
                document.insert(field, self.known_key(field));
            }
            3 if self.profile.constrained && self.dice.percent(30) => document.extend(doc! { "n": -1 }),
            // Missing is a key too.
            4 if self.dice.percent(30) => drop(document.remove("plain")),
            _ => {}
        }
        document
    }

    /// Every field but `_id`.
    pub fn timed_body(&mut self) -> Document {
        let mut body = self.body();
        if self.dice.percent(92) {
            body.insert("ts", self.time_value());
        }
        body
    }

    /// Every field but `_id` and `ts`, with keys that no other document has.
    pub fn body(&mut self) -> Document {
        let dice = &mut self.dice;
        let mut body = doc! {
            "g": dice.within(0..6),
            "n": dice.within(0..20),
            "x": if dice.percent(85) { bson!(f64::from(dice.within(-40..40)) / 4.0) } else { Bson::Null },
            "s": dice.pick(&WORDS),
            "tags": (0..dice.below(4)).map(|_| dice.pick(&WORDS)).collect::<Vec<_>>(),
        };
        if dice.percent(90) {
            body.insert("v", self.any_value());
        }
        if self.profile.constrained {
            body.insert("active", self.dice.percent(60));
            for field in KEYS {
                if !matches!(field, "sparse" | "multikey") || self.dice.percent(60) {
                    body.insert(field, self.new_key(field));
                }
            }
        }
        body
    }

    /// A value for `v`. The open-source DocumentDB cannot index code with a scope.
    pub fn any_value(&mut self) -> Bson {
        loop {
            let value = values::any(&mut self.dice);
            if !self.profile.is_external() || !format!("{value:?}").contains("WithScope") {
                return value;
            }
        }
    }

    pub fn time_value(&mut self) -> Bson {
        let (dice, timeline) = (&mut self.dice, &self.timeline);
        match dice.below(16) {
            0 => Bson::Null,
            1 => values::comparable(dice),
            2 => (0..dice.below(4)).map(|_| timeline.any(dice)).collect(),
            3 => bson!(["soon", timeline.any(dice)]),
            _ => timeline.any(dice).into(),
        }
    }

    pub fn any_new_id(&mut self) -> Bson {
        let time = self.timeline.any(&mut self.dice);
        self.new_id(time)
    }

    pub fn known_id(&mut self) -> Bson {
        match self.dice.pick(&self.ids) {
            Bson::Int32(number) => values::any_numeric_type(number, &mut self.dice),
            id => id,
        }
    }

    pub fn new_key(&mut self, field: &'static str) -> Bson {
        let serial = self.serial();
        self.keys.entry(field).or_default().push(serial);
        self.key(field, serial)
    }

    /// A value that the field's index takes for one given out before.
    pub fn known_key(&mut self, field: &'static str) -> Bson {
        let serial = self.keys.get(field).map_or(0, |serials| self.dice.pick(serials));
        self.key(field, serial)
    }

    fn key(&mut self, field: &str, serial: i32) -> Bson {
        match field {
            "pair" => bson!({ "a": serial % 3, "b": scrambled(serial) }),
            "sparse" => scrambled(serial).into(),
            "multikey" => bson!([-self.serial(), serial]),
            "collated" => format!("{}{serial}", self.dice.pick(&["key", "KEY", "Key"])).into(),
            // The unique indexes of the open-source DocumentDB take 1 and 1.0 for different keys.
            _ if self.profile.is_external() => serial.into(),
            _ => values::any_numeric_type(serial, &mut self.dice),
        }
    }

    /// No two are equal under any collation, so `_id` always breaks a tie.
    fn new_id(&mut self, time: DateTime) -> Bson {
        let serial = self.serial();
        let dated = if self.profile.time == Time::ObjectIds { 90 } else { 30 };
        let id = match self.dice.below(8) {
            _ if self.dice.percent(dated) => object_id(time, serial as u64).into(),
            0..3 => serial.into(),
            3..6 => scrambled(serial).into(),
            6 => bson!({ "k": serial }),
            _ => bson!(f64::from(serial) + 0.5),
        };
        self.ids.push(id.clone());
        id
    }
}

/// A key in no order, for which a period's range of keys says nothing.
fn scrambled(serial: i32) -> String {
    format!("{:010}", (serial as u32).wrapping_mul(0x9e37_79b1))
}
