//! Random `$merge`s and `$out`s into the rolling collection, among rolls and other writes.

use bson::{Bson, Document, bson, doc};

use super::generator::Generator;
use super::operation::{Operation, Statement, Write};
use super::pair::Pair;
use super::profile::{Profile, oracle};
use super::seed;
use crate::fixture::{Commands, EVENTS, Server, setting};

/// A plain collection of one document, from which a pipeline makes any rows.
const ONE: &str = "one";

async fn outputs_agree_with_the_oracle(profile: Profile) {
    let mut generator = Generator::new(seed(), profile);
    let scene = profile.scene(&mut generator).await;
    for database in [&scene.app, &oracle(&scene)] {
        database.ok(doc! { "insert": ONE, "documents": [{}] }).await;
    }
    let (mut pair, steps) = (Pair::new(&scene, profile).await, setting("DIFFERENTIAL_STEPS", 80));
    generator.adapt_to(&scene).await;
    for step in 0..steps {
        // An `$out` leaves no period, so it comes once, and rolls follow.
        let operation = match step % (steps / 2) {
            0 if step > 0 => write(generator.out()),
            0..=5 => generator.roll().await,
            _ if step % 5 == 0 => Operation::Single(Statement::Write(generator.write())),
            _ if step % 7 == 0 => write(generator.merge_into_itself()),
            _ => write(generator.merge()),
        };
        if let Err(mismatch) = pair.check(&operation).await {
            panic!("DIFFERENTIAL_SEED={}, step {step}\n{operation}\n{mismatch}", seed());
        }
        // Later steps may move every document to the open period.
        if step % (steps / 2) == 5 {
            assert!(scene.holders(doc! {}).await.len() >= 4, "the documents lie in too few periods to prove anything");
        }
    }
}

#[tokio::test]
async fn with_unique_indexes() {
    outputs_agree_with_the_oracle(Profile { constrained: true, ..Profile::on(Server::Authenticated) }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn on_other_kinds_of_collection() {
    outputs_agree_with_the_oracle(Profile::on(Server::Standalone)).await;
    outputs_agree_with_the_oracle(Profile { adopted: true, ..Profile::on(Server::Authenticated) }).await;
}

fn write((collection, pipeline): (&str, Vec<Document>)) -> Operation {
    let command = doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {}, "let": { "step": 2 } };
    Operation::Single(Statement::Write(Write { command, many: true, ..Write::default() }))
}

impl Generator {
    fn merge(&mut self) -> (&'static str, Vec<Document>) {
        let by_key = self.profile.constrained && self.dice.percent(30);
        let mut merge = self.merge_options();
        merge.extend(by_key.then(|| ("on".to_owned(), "plain".into())));
        let inserts = merge.get_str("whenNotMatched").is_ok_and(|mode| mode == "insert");
        let mut rows: Vec<Bson> = Vec::new();
        // The oracle is rid of an expired document only between commands.
        while rows.len() < 12 && !rows.last().is_some_and(|row| self.timeline.mentions_expired(row)) {
            let mut row = if self.dice.percent(10) { self.document() } else { self.newest_document() };
            if self.dice.percent(40) {
                row.remove("ts");
            }
            match (self.dice.percent(70), by_key) {
                (true, true) => drop(row.insert("plain", self.known_key("plain"))),
                (true, false) => drop(row.insert("_id", self.known_id())),
                (false, _) => {}
            }
            // Each side would make up another `_id` for a new document.
            if by_key && !inserts {
                row.remove("_id");
            }
            rows.push(row.into());
        }
        let pipeline = [
            doc! { "$project": { "rows": { "$literal": rows } } },
            doc! { "$unwind": "$rows" },
            doc! { "$replaceWith": "$rows" },
            doc! { "$merge": merge },
        ];
        (ONE, pipeline.into())
    }

    fn merge_into_itself(&mut self) -> (&'static str, Vec<Document>) {
        let mut change = doc! { "n": { "$add": ["$n", 1] } };
        if self.dice.percent(50) {
            change.insert("ts", self.timeline.newest(&mut self.dice));
        }
        let (filter, merge) = (self.filter(), self.merge_options());
        let sort = doc! { "$sort": { "_id": 1 } };
        (EVENTS, vec![doc! { "$match": filter }, sort, doc! { "$set": change }, doc! { "$merge": merge }])
    }

    fn out(&mut self) -> (&'static str, Vec<Document>) {
        let kept = doc! { "$match": { "g": { "$ne": self.dice.within(0..6) } } };
        (EVENTS, vec![kept, doc! { "$set": { "x": "$$step" } }, doc! { "$out": EVENTS }])
    }

    /// Every pair of modes, also those that the server refuses.
    fn merge_options(&mut self) -> Document {
        let modes = ["insert", "insert", "insert", "discard", "fail"];
        let mut merge = doc! { "into": EVENTS, "whenNotMatched": self.dice.pick(&modes) };
        let when_matched = match self.dice.below(8) {
            0 => bson!([{ "$set": { "n": { "$add": ["$n", "$$new.n", "$$step"] } } }]),
            1 => bson!([{ "$replaceWith": { "$mergeObjects": ["$$ROOT", "$$new"] } }]),
            2 => {
                merge.insert("let", doc! { "sum": { "$add": ["$n", "$g"] }, "word": "$s" });
                bson!([{ "$set": { "n": "$$sum", "s": "$$word" } }])
            }
            _ => self.dice.pick(&["merge", "merge", "replace", "keepExisting", "fail"]).into(),
        };
        merge.insert("whenMatched", when_matched);
        merge
    }
}
