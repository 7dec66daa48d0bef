//! Random update expressions: of plain fields, of the time, of unique keys, and faulty ones.

use bson::{Bson, Document, bson, doc};

use super::documents::KEYS;
use super::generator::Generator;
use super::values::WORDS;

/// An update expression, with any options that it needs beside it.
pub struct Change {
    pub update: Bson,
    pub options: Document,
    pub changes_key: bool,
}

impl From<Bson> for Change {
    fn from(update: Bson) -> Self {
        Self { update, options: doc! {}, changes_key: false }
    }
}

impl Generator {
    /// An update that fails on no document and changes every one.
    pub fn sure_change(&mut self) -> Change {
        let mut change =
            if self.may_write_time() && self.dice.percent(50) { self.time_change() } else { self.plain_change() };
        let mark = self.serial();
        match &mut change.update {
            Bson::Array(stages) => stages.push(bson!({ "$set": { "mark": mark } })),
            Bson::Document(operators) => operators.extend(doc! { "$max": { "mark": mark } }),
            other => unreachable!("{other} is no update"),
        }
        change
    }

    /// Any update, for one determined document. It may fail, or change nothing.
    pub fn change(&mut self) -> Change {
        match self.dice.below(12) {
            0..3 if self.profile.constrained => Change { changes_key: true, ..self.key_change().into() },
            3 if self.may_write_time() => self.replacement(),
            4..8 if self.may_write_time() => self.time_change(),
            8 => self
                .dice
                .pick(&[
                    bson!({ "$inc": { "s": 1 } }),
                    bson!({ "$set": { "_id": "other" } }),
                    bson!({ "$set": { "n": -1 } }),
                    bson!({ "$set": { "x": 1.0 }, "$unset": { "x": 1 } }),
                    bson!({ "$unknown": { "x": 1 } }),
                ])
                .into(),
            _ => self.plain_change(),
        }
    }

    pub fn replacement(&mut self) -> Change {
        Change { changes_key: self.profile.constrained, ..Bson::from(self.timed_body()).into() }
    }

    pub fn may_write_time(&self) -> bool {
        self.timeline.at_present() && !self.profile.placed_by_time
    }

    fn plain_change(&mut self) -> Change {
        let word = self.dice.pick(&WORDS);
        match self.dice.below(8) {
            0 => bson!({ "$set": { "v": self.any_value() } }).into(),
            1 => bson!({ "$unset": { "v": 1 } }).into(),
            2 => bson!({ "$addToSet": { "tags": word }, "$set": { "s": word } }).into(),
            3 => bson!({ "$pull": { "tags": word } }).into(),
            4 => Change {
                options: doc! { "arrayFilters": [{ "tag": { "$gte": word } }] },
                ..bson!({ "$set": { "tags.$[tag]": "a" } }).into()
            },
            5 if self.timeline.at_present() => bson!([{ "$set": { "n": { "$add": ["$n", "$g"] } } }]).into(),
            _ => bson!({ "$inc": { "n": 1 } }).into(),
        }
    }

    fn time_change(&mut self) -> Change {
        let time = self.timeline.any(&mut self.dice);
        let is_date = bson!({ "$eq": [{ "$type": "$ts" }, "date"] });
        match self.dice.below(10) {
            0 => bson!({ "$unset": { "ts": 1 } }),
            1 => bson!({ "$min": { "ts": time } }),
            2 => bson!({ "$rename": { "ts": "former" } }),
            3 => bson!({ "$rename": { "former": "ts" } }),
            4 => bson!([{ "$set": { "ts": { "$cond": [is_date, { "$max": ["$ts", time] }, time] } } }]),
            5 => bson!([{ "$replaceWith": { "$mergeObjects": ["$$ROOT", { "ts": time }] } }]),
            6 => bson!([{ "$unset": "ts" }]),
            _ => bson!({ "$set": { "ts": self.time_value() }, "$inc": { "n": 1 } }),
        }
        .into()
    }

    fn key_change(&mut self) -> Bson {
        let field = self.dice.pick(&KEYS);
        match self.dice.below(10) {
            0 => bson!({ "$unset": { field: 1 } }),
            1 => bson!({ "$set": { "active": self.dice.percent(70) } }),
            2 => bson!({ "$addToSet": { "multikey": self.dice.pick(&self.keys["plain"]) } }),
            3 => {
                bson!(
                    { "$inc": { "plain": self.dice.pick(&self.keys["plain"]) - self.dice.pick(&self.keys["plain"]) } }
                )
            }
            4 if self.timeline.at_present() => {
                bson!([{ "$set": { "collated": { "$concat": ["key", { "$toString": "$n" }] } } }])
            }
            5 | 6 => bson!({ "$set": { field: self.new_key(field) } }),
            _ => bson!({ "$set": { field: self.known_key(field) } }),
        }
    }
}
