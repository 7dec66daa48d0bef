//! Random filters, sorts, projections and collations.

use bson::{Bson, Document, doc};

use super::documents::KEYS;
use super::generator::Generator;
use super::values::{self, WORDS};
use crate::fixture::object_id;

const COMPARISONS: [&str; 6] = ["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"];

impl Generator {
    pub fn filter(&mut self) -> Document {
        match self.dice.below(12) {
            0 | 1 => doc! {},
            2 => doc! { "$and": [self.filter(), self.condition()] },
            3 | 4 => doc! { "$or": [self.condition(), self.condition()] },
            5 => doc! { "$nor": [self.condition()] },
            6 => self.condition().into_iter().chain(self.condition()).collect(),
            _ => self.condition(),
        }
    }

    /// A filter with few matches, so that deleting them leaves the periods populated.
    pub fn narrow_filter(&mut self) -> Document {
        doc! { "g": self.dice.within(0..6), "n": { "$mod": [5, self.dice.within(0..5)] }, "$and": [self.filter()] }
    }

    /// A filter with one match at most.
    pub fn pinned_filter(&mut self) -> Document {
        match self.dice.below(8) {
            0 | 1 if self.profile.constrained => doc! { "plain": self.known_key("plain") },
            2 => doc! { "_id": { "$in": [self.known_id()] } },
            3 => doc! { "_id": self.known_id(), "$or": [self.condition(), self.condition()] },
            _ => doc! { "_id": self.known_id() },
        }
    }

    /// At most one field may hold arrays: MongoDB cannot sort by two.
    pub fn sort(&mut self) -> Document {
        let fields: &[&str] = self.dice.pick(&[
            &["ts"][..],
            &["ts"],
            &["ts", "n"],
            &["g", "ts"],
            &["_id"],
            &["v"],
            &["v", "s"],
            &["v.a"],
            &["s"],
            &["s", "x"],
            &["tags"],
            &["g", "n"],
            &["x", "_id"],
        ]);
        fields.iter().map(|&field| (field.into(), self.direction())).collect()
    }

    /// A sort without ties.
    pub fn total_sort(&mut self) -> Document {
        let mut sort = self.sort();
        sort.insert("_id", self.direction());
        sort
    }

    /// None is covered by an index, where a missing field would come back as null.
    pub fn projection(&mut self) -> Document {
        self.dice.pick(&[
            doc! { "s": 1 },
            doc! { "_id": 0, "s": 1, "n": 1 },
            doc! { "_id": 0, "ts": 0, "v": 0 },
            doc! { "tags": { "$slice": 1 }, "x": 0 },
            doc! { "s": 1, "v.a": 1, "ts": 1 },
            doc! { "s": 1, "ts": "$n", "sum": { "$add": ["$g", "$n"] } },
        ])
    }

    /// Sometimes adds a collation to a command or statement.
    pub fn collate(&mut self, target: &mut Document) {
        let collations = [
            doc! { "locale": "en" },
            doc! { "locale": "en", "strength": 1 },
            doc! { "locale": "en", "strength": 2, "numericOrdering": true },
            doc! { "locale": "fr", "caseFirst": "upper" },
        ];
        if self.dice.percent(20) {
            target.insert("collation", self.dice.pick(&collations));
        }
    }

    /// Sometimes adds a hint to a command or statement.
    pub fn hint(&mut self, target: &mut Document) {
        let hints: [Bson; 4] =
            ["time".into(), "_id_".into(), doc! { "g": 1, "n": -1 }.into(), doc! { "$natural": 1 }.into()];
        if self.profile.drops_indexes && self.dice.percent(50) {
            target.insert("hint", self.dice.pick(&["group".into(), hints[2].clone()]));
        } else if self.dice.percent(12) {
            target.insert("hint", self.dice.pick(&hints));
        }
    }

    fn direction(&mut self) -> Bson {
        self.dice.pick(&[1, -1]).into()
    }

    fn condition(&mut self) -> Document {
        let comparison = self.dice.pick(&COMPARISONS);
        match self.dice.below(16) {
            0..5 => doc! { "ts": self.time_condition() },
            5 => doc! { "_id": { comparison: self.known_id() } },
            6 => doc! { "_id": { "$in": [self.known_id(), self.known_id(), self.known_id()] } },
            7 => doc! { "_id": { comparison: object_id(self.timeline.past(&mut self.dice), 0) } },
            8 => doc! { "v": { comparison: values::comparable(&mut self.dice) } },
            9 => {
                doc! { "v": { "$type": self.dice.pick(&["number", "string", "array", "object", "date"]) } }
            }
            10 => doc! { "s": { comparison: self.dice.pick(&WORDS) } },
            11 => doc! { "tags": self.dice.pick(&WORDS) },
            12 => doc! { "$expr": { comparison: ["$n", { "$multiply": ["$g", 3] }] } },
            13 if self.profile.constrained => {
                let field = self.dice.pick(&KEYS);
                doc! { field: { self.dice.pick(&["$eq", "$eq", "$gte"]): self.known_key(field) } }
            }
            _ => doc! { "g": { comparison: self.dice.within(0..6) } },
        }
    }

    fn time_condition(&mut self) -> Document {
        let dice = &mut self.dice;
        let (comparison, time, other) = (dice.pick(&COMPARISONS), self.timeline.past(dice), self.timeline.any(dice));
        match dice.below(12) {
            0 | 1 => doc! { "$gte": time.min(other), "$lt": time.max(other) },
            // Only an array can satisfy both.
            2 => doc! { "$gte": time.max(other), "$lte": time.min(other) },
            3 => doc! { dice.pick(&["$in", "$nin"]): [time, other, Bson::Null] },
            4 => doc! { "$not": { comparison: time } },
            5 => doc! { "$elemMatch": { comparison: time } },
            6 => doc! { "$exists": dice.percent(50) },
            7 => doc! { comparison: values::comparable(dice) },
            8 => doc! { comparison: other },
            _ => doc! { comparison: time },
        }
    }
}
