//! The mix of operations. The sibling modules add the parts: documents, filters, reads and writes.

use std::collections::HashMap;

use bson::{Bson, doc};

use super::operation::{Operation, Statement, Write};
use super::profile::{Profile, WIRE_8_0, wire_version};
use super::timeline::Timeline;
use crate::fixture::{Dice, EVENTS, Scene, Server};

pub struct Generator {
    pub dice: Dice,
    pub profile: Profile,
    pub timeline: Timeline,
    /// Every `_id` given out. Its document may since have gone, or never have been stored.
    pub ids: Vec<Bson>,
    /// Likewise the serial numbers from which each unique field has had a value.
    pub keys: HashMap<&'static str, Vec<i32>>,
    /// The server's `maxWireVersion`.
    pub wire_version: i64,
    /// It has `bulkWrite` and a sort in `update`, with the oracle's errors.
    pub has_8_0_writes: bool,
    serial: i32,
}

impl Generator {
    pub fn new(seed: u64, profile: Profile) -> Self {
        Self {
            dice: Dice::new(seed),
            profile,
            timeline: Timeline::new(profile.time),
            ids: Vec::new(),
            keys: HashMap::new(),
            wire_version: 0,
            has_8_0_writes: false,
            serial: 0,
        }
    }

    /// Takes note of the version of the scene's server.
    pub async fn adapt_to(&mut self, scene: &Scene) {
        self.wire_version = wire_version(scene).await;
        self.has_8_0_writes = self.wire_version >= WIRE_8_0 && self.profile.has_exact_errors();
    }

    /// A number not given before.
    pub fn serial(&mut self) -> i32 {
        self.serial += 1;
        self.serial
    }

    /// An insert that starts in the newest period and ends in the next. Half the time it comes
    /// between a write and its retry.
    pub async fn roll(&mut self) -> Operation {
        let retried = (!self.ids.is_empty() && self.dice.percent(50))
            .then(|| self.allowed(|generator| Statement::Write(generator.write())));
        let mut documents: Vec<_> = (0..2).map(|_| self.newest_document()).collect();
        self.timeline.advance(&mut self.dice).await;
        documents.extend((0..6).map(|_| self.newest_document()));
        let insert = Write { command: doc! { "insert": EVENTS, "documents": documents }, ..Write::default() };
        match retried {
            Some(Statement::Write(write)) if self.can_retry(&write) => Operation::Retried { write, meanwhile: insert },
            _ => Operation::Single(Statement::Write(insert)),
        }
    }

    pub fn operation(&mut self) -> Operation {
        if self.profile.has_transactions() && self.dice.percent(8) {
            let statements = (0..self.dice.within(1..6)).map(|_| self.statement_in_a_transaction()).collect();
            return Operation::Transaction { statements, commit: self.dice.percent(75) };
        }
        match self.allowed(Self::statement) {
            Statement::Write(write) if self.can_retry(&write) && self.dice.percent(15) => {
                let command = doc! { "insert": EVENTS, "documents": [self.newest_document()] };
                Operation::Retried { write, meanwhile: Write { command, ..Write::default() } }
            }
            statement => Operation::Single(statement),
        }
    }

    fn allowed(&mut self, statement: impl Fn(&mut Self) -> Statement) -> Statement {
        let profile = self.profile;
        std::iter::repeat_with(|| statement(self))
            .find(|statement| profile.allows(statement))
            .expect("an endless supply")
    }

    fn statement_in_a_transaction(&mut self) -> Statement {
        let mut statement = self.allowed(Self::statement);
        // Amazon DocumentDB has no `getMore` there.
        match &mut statement {
            _ if !matches!(self.profile.server, Server::DocumentDb(_)) => {}
            Statement::Find(command) => drop(command.insert("batchSize", 10_000)),
            Statement::Aggregate { command, .. } => drop(command.insert("cursor", doc! { "batchSize": 10_000 })),
            _ => {}
        }
        statement
    }

    fn statement(&mut self) -> Statement {
        match self.dice.below(20) {
            0..5 => self.find(),
            5..8 => self.aggregate(),
            8 if self.dice.percent(50) => self.count(),
            8 => self.distinct(),
            _ => Statement::Write(self.write()),
        }
    }

    fn can_retry(&self, write: &Write) -> bool {
        self.profile.retries_writes() && !write.many
    }
}
