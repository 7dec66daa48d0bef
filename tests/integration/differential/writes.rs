//! Random write commands.

use bson::{Bson, Document, doc};

use super::generator::Generator;
use super::operation::Write;
use super::updates::Change;
use crate::fixture::EVENTS;

/// An update statement, before it takes the form of `update` or of `findAndModify`.
struct Update {
    filter: Document,
    change: Change,
    upsert: bool,
}

impl Update {
    fn statement(self) -> Document {
        let mut statement = doc! { "q": self.filter, "u": self.change.update, "upsert": self.upsert };
        statement.extend(self.change.options);
        statement
    }
}

impl Generator {
    pub fn write(&mut self) -> Write {
        match self.dice.below(23) {
            20.. => self.keyed_bulk(),
            0 | 5 if self.has_8_0_writes => self.bulk_write(),
            0..5 => self.inserts(),
            5..8 => self.update_one(),
            8 | 9 => self.updates(),
            10..13 => self.update_by_filter(),
            13..17 => self.find_and_modify(),
            17 => self.deletes(),
            _ => self.delete_by_filter(),
        }
    }

    fn inserts(&mut self) -> Write {
        self.batch("insert", "documents", Self::document)
    }

    fn update_one(&mut self) -> Write {
        let update = self.pinned_update();
        let changes_key = update.change.changes_key;
        Write { command: doc! { "update": EVENTS, "updates": [update.statement()] }, changes_key, ..Write::default() }
    }

    fn updates(&mut self) -> Write {
        self.batch("update", "updates", |generator| generator.update_for_a_batch().statement())
    }

    /// A longer bulk whose statements all name the same field, so that the proxy runs them in groups.
    fn keyed_bulk(&mut self) -> Write {
        let (by_key, deletes) = (self.profile.constrained && self.dice.percent(30), self.dice.percent(15));
        let filter = move |generator: &mut Self| match generator.dice.below(8) {
            _ if by_key => doc! { "plain": generator.known_key("plain") },
            0 => doc! { "_id": generator.known_id(), "$and": [generator.filter()] },
            _ => doc! { "_id": generator.known_id() },
        };
        let write = match deletes {
            true => self.batch_of(8, "delete", "deletes", |generator| doc! { "q": filter(generator), "limit": 1 }),
            false => self.batch_of(20, "update", "updates", |generator| {
                let update = generator.update_for_a_batch();
                if update.upsert && !by_key {
                    update
                } else {
                    Update { filter: filter(generator), upsert: false, ..update }
                }
                .statement()
            }),
        };
        // A bulk without a transaction number leaves no record, and takes other ways.
        Write { many: self.dice.percent(25), ..write }
    }

    /// One that may not be refused, since the oracle could not follow half a batch.
    fn update_for_a_batch(&mut self) -> Update {
        loop {
            let update = self.pinned_update();
            if self.profile.has_transactions() || !update.change.changes_key {
                return update;
            }
        }
    }

    /// Writes of every kind to the rolling collection, among inserts into a plain one.
    fn bulk_write(&mut self) -> Write {
        let mut write = self.batch("bulkWrite", "ops", |generator| match generator.dice.below(6) {
            0 => doc! { "insert": 1, "document": { "_id": generator.serial() } },
            1 | 2 => doc! { "insert": 0, "document": generator.document() },
            3 => doc! { "delete": 0, "filter": generator.pinned_filter() },
            _ => {
                let Update { filter, change, upsert } = generator.update_for_a_batch();
                let mut op = doc! { "update": 0, "filter": filter, "updateMods": change.update, "upsert": upsert };
                op.extend(change.options);
                op
            }
        });
        write.command.extend(doc! { "bulkWrite": 1, "nsInfo": [EVENTS, "plain"], "errorsOnly": self.dice.percent(50) });
        write
    }

    fn update_by_filter(&mut self) -> Write {
        let many = self.dice.percent(55);
        let change = self.sure_change();
        let wide = !many || !self.timeline.at_present();
        let filter = if wide { self.filter() } else { self.narrow_filter() };
        let mut statement = Update { filter, change, upsert: false }.statement();
        statement.insert("multi", many);
        if self.has_8_0_writes && !many && self.dice.percent(60) {
            statement.insert("sort", self.sort());
        }
        self.collate(&mut statement);
        self.hint(&mut statement);
        Write { command: doc! { "update": EVENTS, "updates": [statement] }, picks: !many, many, ..Write::default() }
    }

    fn find_and_modify(&mut self) -> Write {
        let mut command = doc! { "findAndModify": EVENTS };
        let picks = self.dice.percent(30);
        let update = if picks {
            if self.dice.percent(70) {
                command.insert("sort", self.sort());
            }
            self.collate(&mut command);
            Update { filter: self.filter(), change: self.sure_change(), upsert: false }
        } else if self.dice.percent(30) {
            command.insert("sort", self.total_sort());
            Update { filter: self.filter(), change: self.change(), upsert: false }
        } else {
            self.pinned_update()
        };
        command.insert("query", update.filter);
        if self.dice.percent(30) {
            command.insert("fields", self.projection());
        }
        if self.dice.percent(15) {
            command.insert("remove", true);
            return Write { command, picks, ..Write::default() };
        }
        command.extend(doc! { "update": update.change.update, "upsert": update.upsert, "new": self.dice.percent(50) });
        command.extend(update.change.options);
        Write { command, picks, changes_key: update.change.changes_key, ..Write::default() }
    }

    fn deletes(&mut self) -> Write {
        self.batch("delete", "deletes", |generator| doc! { "q": generator.pinned_filter(), "limit": 1 })
    }

    fn delete_by_filter(&mut self) -> Write {
        let many = self.dice.percent(50);
        let filter = if many { self.narrow_filter() } else { self.filter() };
        let mut statement = doc! { "q": filter, "limit": i32::from(!many) };
        self.collate(&mut statement);
        Write { command: doc! { "delete": EVENTS, "deletes": [statement] }, picks: !many, many, ..Write::default() }
    }

    fn pinned_update(&mut self) -> Update {
        if self.dice.percent(35) {
            self.upsert()
        } else {
            Update { filter: self.pinned_filter(), change: self.change(), upsert: false }
        }
    }

    /// Always names the `_id`, since each side would make up a different one.
    fn upsert(&mut self) -> Update {
        let id = if self.dice.percent(50) { self.known_id() } else { self.any_new_id() };
        let mut filter = doc! { "_id": id };
        if self.may_write_time() && self.dice.percent(20) {
            return Update { filter, change: self.replacement(), upsert: true };
        }
        let mut on_insert = self.body();
        let mut update = doc! { "$inc": { "n": on_insert.remove("n") } };
        if self.may_write_time() {
            match self.dice.below(3) {
                0 => update.insert("$set", doc! { "ts": self.time_value() }),
                1 => on_insert.insert("ts", self.time_value()),
                _ => filter.insert("ts", self.timeline.any(&mut self.dice)),
            };
        }
        if self.profile.constrained && self.dice.percent(40) {
            filter.insert("_id", self.any_new_id());
            if self.dice.percent(50) {
                on_insert.insert("collated", self.known_key("collated"));
            } else {
                on_insert.extend(std::mem::replace(&mut filter, doc! { "plain": self.known_key("plain") }));
                on_insert.remove("plain");
            }
        }
        update.insert("$setOnInsert", on_insert);
        Update { filter, change: Bson::from(update).into(), upsert: true }
    }

    fn batch(&mut self, name: &str, field: &str, statement: impl FnMut(&mut Self) -> Document) -> Write {
        self.batch_of(6, name, field, statement)
    }

    /// Ends the batch at a statement that may leave an expired document, since the oracle is only
    /// rid of those between commands.
    fn batch_of(
        &mut self,
        most: i32,
        name: &str,
        field: &str,
        mut statement: impl FnMut(&mut Self) -> Document,
    ) -> Write {
        let mut statements: Vec<Bson> = Vec::new();
        for _ in 0..self.dice.within(1..most + 1) {
            let changes_class =
                |last: &Bson| self.profile.classes.is_some_and(|all| all.may_expire_by(name, &last.to_string()));
            if statements.last().is_some_and(|last| self.timeline.mentions_expired(last) || changes_class(last)) {
                break;
            }
            statements.push(statement(self).into());
        }
        let command = doc! { name: EVENTS, field: statements, "ordered": self.dice.percent(50) };
        Write { command, ..Write::default() }
    }
}
