//! Random pipelines. A stage that depends on the order of its input gets a sort without ties first.

use bson::{Document, doc};

use super::generator::Generator;
use super::operation::Statement;
use crate::fixture::EVENTS;

impl Generator {
    pub fn aggregate(&mut self) -> Statement {
        let mut pipeline = Vec::new();
        if self.dice.percent(70) {
            pipeline.push(doc! { "$match": self.filter() });
        }
        for _ in 0..self.dice.below(3) {
            pipeline.extend(self.middle_stages());
        }
        let (last, sorted) = self.last_stages();
        pipeline.extend(last);
        let cursor = if self.dice.percent(30) {
            doc! { "batchSize": self.dice.pick(&[0, 3, 20]) }
        } else {
            doc! {}
        };
        let mut command = doc! { "aggregate": EVENTS, "pipeline": pipeline, "cursor": cursor };
        self.hint(&mut command);
        Statement::Aggregate { command, sorted }
    }

    /// Stages after which `_id` is still unique and the fields keep their types.
    fn middle_stages(&mut self) -> Vec<Document> {
        match self.dice.below(8) {
            0 | 1 => vec![doc! { "$match": self.filter() }],
            2 => vec![doc! { "$addFields": { "n": { "$add": ["$n", "$g"] } } }],
            // A later match or sort on `ts` no longer speaks of the stored time.
            // It reads the old value: where an unread field ends up depends on the server's plan.
            3 => {
                let time = self.timeline.past(&mut self.dice);
                vec![doc! { "$set": { "ts": { "$cond": [{ "$isArray": "$ts" }, "$ts", time] } } }]
            }
            4 => vec![doc! { "$unset": self.dice.pick(&["ts", "v"]) }],
            5 => vec![doc! { "$sort": self.total_sort() }, doc! { "$skip": self.dice.within(0..15) }],
            _ => vec![doc! { "$sort": self.total_sort() }, doc! { "$limit": self.dice.within(1..50) }],
        }
    }

    /// The end of a pipeline, and whether it fixes the order of the result.
    fn last_stages(&mut self) -> (Vec<Document>, bool) {
        let sort = doc! { "$sort": self.total_sort() };
        let unsorted = match self.dice.below(16) {
            0 | 1 => return (vec![sort, doc! { "$project": { "s": 1, "ts": 1 } }], true),
            2 => {
                return (vec![self.group(), doc! { "$sort": { "count": -1, "_id": 1 } }, doc! { "$limit": 4 }], true);
            }
            3 | 4 => vec![self.group()],
            5 => vec![doc! { "$count": "total" }],
            // As drivers write `countDocuments`.
            6 => vec![
                doc! { "$skip": self.dice.within(0..9) },
                doc! { "$limit": 30 },
                doc! { "$group": { "_id": 1, "n": { "$sum": 1 } } },
            ],
            7 => vec![doc! { "$unwind": "$tags" }, doc! { "$sortByCount": "$tags" }],
            8 => vec![
                sort,
                doc! {
                    "$group": {
                        "_id": "$g",
                        "first": { "$first": "$_id" },
                        "last": { "$last": "$s" },
                        "all": { "$push": "$n" },
                    },
                },
            ],
            9 => vec![doc! { "$bucket": { "groupBy": "$n", "boundaries": [0, 5, 10], "default": "more" } }],
            10 => vec![doc! { "$facet": { "total": [{ "$count": "n" }], "top": [sort, { "$limit": 3 }] } }],
            11 => vec![doc! { "$setWindowFields": {
                "partitionBy": "$g",
                "sortBy": { "_id": 1 },
                "output": { "running": { "$sum": "$n", "window": { "documents": ["unbounded", "current"] } } },
            } }],
            12 => vec![
                sort,
                doc! { "$limit": 5 },
                doc! { "$lookup": { "from": EVENTS, "localField": "n", "foreignField": "g", "as": "peers" } },
                doc! { "$project": { "peers": { "$size": "$peers" }, "sum": { "$sum": "$peers.n" } } },
            ],
            13 => vec![doc! { "$unionWith": { "coll": EVENTS, "pipeline": [{ "$match": self.filter() }] } }],
            14 => vec![doc! { "$sample": { "size": 7 } }, doc! { "$count": "sampled" }],
            _ => vec![],
        };
        (unsorted, false)
    }

    fn group(&mut self) -> Document {
        let mut group = self.dice.pick(&[
            doc! { "_id": null },
            doc! { "_id": "$g" },
            doc! { "_id": "$s" },
            doc! { "_id": { "g": "$g", "kind": { "$type": "$ts" } } },
        ]);
        group.insert("count", doc! { "$sum": 1 });
        let accumulators = [
            doc! { "sum": { "$sum": "$x" } },
            doc! { "mean": { "$avg": "$x" } },
            doc! { "least": { "$min": "$_id" } },
            doc! { "most": { "$max": "$s" } },
            doc! { "size": { "$count": {} } },
            doc! { "top": { "$topN": { "n": 2, "sortBy": { "n": -1, "_id": 1 }, "output": "$_id" } } },
        ];
        for _ in 0..self.dice.below(4) {
            group.extend(self.dice.pick(&accumulators));
        }
        doc! { "$group": group }
    }
}
