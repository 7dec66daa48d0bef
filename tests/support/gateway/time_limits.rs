//! `maxTimeMS` of a cursor, which holds for its first command and again for each `getMore`.

use std::collections::HashMap;
use std::time::Duration;

use mongoroll::doc;
use mongoroll::value::{Doc, DocBuf};

use super::commands::Command;

/// The limit of each cursor that has one.
#[derive(Default)]
pub struct TimeLimits(HashMap<i64, Duration>);

/// Whether `command` opens a cursor under a limit. `mongod` must not get that, since it sums the batches up.
pub fn opens_limited_cursor(command: Command) -> bool {
    matches!(command.name, "find" | "aggregate") && command.body.int("maxTimeMS") > Some(0)
}

impl TimeLimits {
    /// Takes in a reply that took so long, and gives it or else the error.
    pub fn settle(&mut self, command: Command, reply: DocBuf, took: Duration) -> DocBuf {
        let limit = match command.name {
            "getMore" => command.target.as_int().and_then(|id| self.0.remove(&id)),
            _ if opens_limited_cursor(command) => {
                command.body.int("maxTimeMS").map(|millis| Duration::from_millis(millis.unsigned_abs()))
            }
            _ => None,
        };
        let Some(limit) = limit else { return reply };
        if took > limit {
            return doc! { "ok": 0.0, "code": 50, "errmsg": "operation exceeded time limit" };
        }
        let id = reply.as_doc().doc("cursor").unwrap_or(Doc::EMPTY).int("id");
        self.0.extend(id.filter(|id| *id != 0).map(|id| (id, limit)));
        reply
    }
}
