//! Random `find`, `count` and `distinct` commands.

use bson::{Document, doc};

use super::generator::Generator;
use super::operation::Statement;
use crate::fixture::EVENTS;

impl Generator {
    pub fn find(&mut self) -> Statement {
        let filter = if self.dice.percent(15) { self.pinned_filter() } else { self.filter() };
        let mut command = doc! { "find": EVENTS, "filter": filter };
        if self.dice.percent(70) {
            command.insert("sort", self.sort());
        }
        if self.dice.percent(35) {
            command.insert("projection", self.projection());
        }
        if self.dice.percent(40) {
            command.insert("batchSize", self.dice.pick(&[0, 2, 7, 25, 1000]));
        }
        if self.dice.percent(8) {
            command.insert("singleBatch", true);
        }
        self.window(&mut command);
        self.collate(&mut command);
        self.hint(&mut command);
        Statement::Find(command)
    }

    pub fn count(&mut self) -> Statement {
        let mut command = doc! { "count": EVENTS, "query": self.filter() };
        self.window(&mut command);
        self.collate(&mut command);
        self.hint(&mut command);
        Statement::Count(command)
    }

    /// Only of fields whose equal values are identical: MongoDB may return 1 or 1.0 for both.
    pub fn distinct(&mut self) -> Statement {
        let key = self.dice.pick(&["g", "s", "tags", "x", "_id", "absent"]);
        Statement::Distinct(doc! { "distinct": EVENTS, "key": key, "query": self.filter() })
    }

    fn window(&mut self, command: &mut Document) {
        if self.dice.percent(30) {
            command.insert("skip", self.dice.pick(&[0, 1, 3, 12, 40, 5000]));
        }
        if self.dice.percent(50) {
            command.insert("limit", self.dice.pick(&[0, 1, 1, 5, 14, 60]));
        }
    }
}
