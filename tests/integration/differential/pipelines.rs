//! Random pipelines. A stage that depends on the order of its input gets a sort without ties first.

use bson::{Bson, Document, bson, doc};

use super::generator::Generator;
use super::operation::{Operation, Statement, Write};
use super::pair::Pair;
use super::profile::{Profile, WIRE_6_0, WIRE_8_0};
use super::seed;
use crate::fixture::{EVENTS, Server, setting};

/// The other runs draw few pipelines among their writes.
#[tokio::test]
async fn split_by_period() {
    let profile = Profile::on(Server::Authenticated);
    let mut generator = Generator::new(seed(), profile);
    let scene = profile.scene(&mut generator).await;
    let mut pair = Pair::new(&scene, profile).await;
    generator.adapt_to(&scene).await;
    for step in 0..setting("DIFFERENTIAL_STEPS", 400) {
        let operation = match step {
            0..10 if step % 2 == 0 => generator.roll().await,
            0..10 => {
                let documents: Vec<_> = (0..12).map(|_| generator.document()).collect();
                let command = doc! { "insert": EVENTS, "documents": documents, "ordered": false };
                Operation::Single(Statement::Write(Write { command, ..Write::default() }))
            }
            _ if step % 10 == 0 => Operation::Transaction { statements: vec![generator.aggregate()], commit: true },
            _ if step % 20 == 1 => Operation::Single(generator.graph_lookup()),
            _ => Operation::Single(generator.aggregate()),
        };
        if let Err(mismatch) = pair.check(&operation).await {
            panic!("DIFFERENTIAL_SEED={}, step {step}\n{operation}\n{mismatch}", seed());
        }
    }
}

impl Generator {
    pub fn aggregate(&mut self) -> Statement {
        let mut pipeline = Vec::new();
        if self.dice.percent(70) {
            pipeline.push(doc! { "$match": self.filter() });
        }
        // A `$group` of MongoDB 8.0 can turn MinKey into `{"": MinKey}`, depending on the stage after it.
        if self.wire_version >= WIRE_8_0 {
            pipeline.push(doc! { "$match": { "v": { "$not": { "$type": "minKey" } } } });
        }
        for _ in 0..self.dice.pick(&[0, 0, 0, 1, 1, 2]) {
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
        // Under these no two words are equal, of which a group could show either.
        if self.dice.percent(20) {
            let collations =
                [doc! { "locale": "en", "numericOrdering": true }, doc! { "locale": "fr", "caseFirst": "upper" }];
            command.insert("collation", self.dice.pick(&collations));
        }
        Statement::Aggregate { command, sorted }
    }

    /// Not for a transaction, which refuses it.
    fn graph_lookup(&mut self) -> Statement {
        let (from, to) = self.dice.pick(&[("n", "g"), ("tags", "s"), ("x", "n"), ("g", "_id")]);
        let search = doc! {
            "from": EVENTS, "startWith": format!("${from}"), "connectFromField": from, "connectToField": to,
            "as": "found", "depthField": "depth", "maxDepth": self.dice.within(0..5),
            "restrictSearchWithMatch": self.filter(),
        };
        let sums =
            doc! { "found": { "$size": "$found" }, "depth": { "$sum": "$found.depth" }, "n": { "$sum": "$found.n" } };
        let first = [doc! { "$sort": self.total_sort() }, doc! { "$limit": 4 }];
        let pipeline = [first, [doc! { "$graphLookup": search }, doc! { "$project": sums }]].concat();
        Statement::Aggregate { command: doc! { "aggregate": EVENTS, "pipeline": pipeline, "cursor": {} }, sorted: true }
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
        let unsorted = match self.dice.below(24) {
            0 | 1 => return (vec![sort, doc! { "$project": { "s": 1, "ts": 1 } }], true),
            2 | 16 => return (self.top_groups(), true),
            3 | 4 | 17 => self.group(false),
            5 => vec![doc! { "$count": "total" }],
            // As drivers write `countDocuments`.
            6 => vec![
                doc! { "$skip": self.dice.within(0..9) },
                doc! { "$limit": 30 },
                doc! { "$group": { "_id": 1, "n": { "$sum": 1 } } },
            ],
            7 => vec![doc! { "$unwind": "$tags" }, doc! { "$sortByCount": "$tags" }],
            8 | 18 | 19 => [vec![sort], self.group(true)].concat(),
            9 | 20 => return (self.bucket(), true),
            10 | 21 | 22 => self.facet(),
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

    /// A `$group`. Its accumulators may depend on the order of its input if that `is_sorted`.
    fn group(&mut self, is_sorted: bool) -> Vec<Document> {
        let mut group = self.dice.pick(&[
            doc! { "_id": null },
            doc! { "_id": "$g" },
            doc! { "_id": "$s" },
            doc! { "_id": "$tags" },
            doc! { "_id": { "g": "$g", "kind": { "$type": "$ts" }, "none": "$none" } },
        ]);
        let (outputs, settle) = self.outputs(is_sorted);
        group.extend(outputs);
        [doc! { "$group": group }].into_iter().chain(settle).collect()
    }

    fn top_groups(&mut self) -> Vec<Document> {
        let order = doc! { "$sort": { "count": -1, "_id": 1 } };
        let (mut stages, window) =
            (self.group(false), [doc! { "$skip": self.dice.within(0..2) }, doc! { "$limit": 4 }]);
        // Arrays with the same least element tie.
        if stages[0].get_document("$group").is_ok_and(|group| group.get_str("_id").is_ok_and(|id| id == "$tags")) {
            return self.top_groups();
        }
        stages.extend([order].into_iter().chain(window));
        stages
    }

    fn bucket(&mut self) -> Vec<Document> {
        // The open-source DocumentDB gives buckets in any order.
        let order = self.profile.is_external().then(|| doc! { "$sort": { "_id": 1 } });
        self.bucket_stages().into_iter().chain(order).collect()
    }

    fn bucket_stages(&mut self) -> Vec<Document> {
        let mut bucket = doc! { "groupBy": "$n", "boundaries": [0, 5, 10], "default": self.dice.pick(&[-1, 10]) };
        let is_sorted = self.dice.percent(30);
        let (outputs, settle) = self.outputs(is_sorted);
        if self.dice.percent(20) {
            return vec![doc! { "$bucket": bucket }];
        }
        bucket.insert("output", outputs);
        let sort = is_sorted.then(|| doc! { "$sort": self.total_sort() });
        sort.into_iter().chain([doc! { "$bucket": bucket }]).chain(settle).collect()
    }

    fn facet(&mut self) -> Vec<Document> {
        let (mut facets, is_sorted) = (Document::new(), self.dice.percent(30));
        for name in ["a", "b", "c"].into_iter().take(1 + self.dice.below(3)) {
            let page = [doc! { "$skip": self.dice.within(0..4) }, doc! { "$limit": 3 }];
            let stages = match self.dice.below(6) {
                0 => vec![doc! { "$match": self.filter() }, doc! { "$count": "n" }],
                1 => self.bucket(),
                2 if is_sorted => page.to_vec(),
                2 | 3 => [&[doc! { "$sort": self.total_sort() }], &page[..]].concat(),
                4 => vec![doc! { "$sortByCount": "$s" }, doc! { "$sort": { "_id": 1 } }],
                _ => self.top_groups(),
            };
            facets.insert(name, stages);
        }
        let sort = is_sorted.then(|| doc! { "$sort": self.total_sort() });
        sort.into_iter().chain([doc! { "$facet": facets }]).collect()
    }

    /// Accumulators, and the stages that settle what MongoDB leaves open in their results.
    fn outputs(&mut self, is_sorted: bool) -> (Document, Vec<Document>) {
        // Depending on the plan, these versions turn MinKey into a document, and a symbol or code into a string.
        let any = if [WIRE_6_0, WIRE_8_0].contains(&self.wire_version) { "$x" } else { "$v" };
        let (value, n) = (self.dice.pick(&[any, "$s", "$$ROOT", "$none"]), self.dice.pick(&[1, 3, 100]));
        let ranked = doc! { "sortBy": self.total_sort(), "output": value };
        let ranked_n = doc! { "sortBy": self.total_sort(), "output": value, "n": n };
        let number = self.dice.pick(&["$x", "$n", "$s"]);
        // The open-source DocumentDB merges null as a field without a name, at a place that depends on the order.
        let nothing = if self.profile.is_external() { bson!({}) } else { Bson::Null };
        let mut choices = vec![
            doc! { "sum": { "$sum": number } },
            doc! { "long": { "$sum": { "$toLong": "$n" } } },
            doc! { "decimal": { "$sum": { "$toDecimal": "$n" } } },
            doc! { "mean": { "$avg": number } },
            doc! { "least": { "$min": "$_id" } },
            doc! { "most": { "$max": "$s" } },
            doc! { "size": { "$count": {} } },
            doc! { "deviation": { self.dice.pick(&["$stdDevPop", "$stdDevSamp"]): number } },
            doc! { "set": { "$addToSet": self.dice.pick(&["$s", "$x", "$tags", "$none"]) } },
            doc! { "object": { "$mergeObjects": { "$cond": ["$g", { "a": 1 }, nothing] } } },
            doc! { "extremes": { self.dice.pick(&["$minN", "$maxN"]): { "input": number, "n": n } } },
            doc! { "top": { self.dice.pick(&["$top", "$bottom"]): ranked } },
            doc! { "tops": { self.dice.pick(&["$topN", "$bottomN"]): ranked_n } },
        ];
        let in_order = [
            doc! { "first": { "$first": value } },
            doc! { "last": { "$last": value } },
            doc! { "all": { "$push": value } },
            doc! { "state": { "$mergeObjects": { "v": "$v", "s": "$s" } } },
            doc! { "some": { self.dice.pick(&["$firstN", "$lastN"]): { "input": value, "n": n } } },
        ];
        choices.extend(in_order.iter().cycle().take(if is_sorted { 15 } else { 0 }).cloned());
        let mut outputs = doc! { "count": { "$sum": 1 } };
        for _ in 0..self.dice.below(5) {
            outputs.extend(self.dice.pick(&choices));
        }
        let settlements = [
            ("deviation", doc! { "$round": ["$deviation", 9] }),
            ("set", doc! { "$sortArray": { "input": "$set", "sortBy": 1 } }),
        ];
        let settle = settlements.into_iter().filter(|(name, _)| outputs.contains_key(name));
        let settle = settle.map(|(name, settled)| doc! { "$addFields": { name: settled } }).collect();
        (outputs, settle)
    }
}
