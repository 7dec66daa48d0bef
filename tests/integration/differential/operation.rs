//! What a run does in one step, and how much of the outcome MongoDB leaves open.

use std::fmt;

use bson::Document;

pub enum Operation {
    Single(Statement),
    /// A retryable write, sent again after another client's insert, which may roll.
    Retried {
        write: Write,
        meanwhile: Write,
    },
    Transaction {
        statements: Vec<Statement>,
        commit: bool,
    },
}

pub enum Statement {
    /// Ties, and so the whole of an unsorted result, may come in any order.
    Find(Document),
    /// The result is determined, and so is its order if `sorted`.
    Aggregate {
        command: Document,
        sorted: bool,
    },
    Count(Document),
    Distinct(Document),
    Write(Write),
}

#[derive(Default)]
pub struct Write {
    pub command: Document,
    /// Its one statement may pick any of several matches, and changes the one it picks.
    pub picks: bool,
    /// Its one statement changes a unique key, which a standalone may refuse.
    pub changes_key: bool,
    /// It is not sent as retryable, which a statement for many documents cannot be.
    pub many: bool,
}

impl Statement {
    pub fn command(&self) -> &Document {
        match self {
            Self::Find(command)
            | Self::Aggregate { command, .. }
            | Self::Count(command)
            | Self::Distinct(command)
            | Self::Write(Write { command, .. }) => command,
        }
    }
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.command().fmt(f)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Single(statement) => write!(f, "{statement}"),
            Self::Retried { write, meanwhile } => {
                write!(f, "{}\nretried after {}", write.command, meanwhile.command)
            }
            Self::Transaction { statements, commit } => {
                writeln!(f, "in a transaction:")?;
                statements.iter().try_for_each(|statement| writeln!(f, "  {statement}"))?;
                write!(f, "then {}", if *commit { "commit" } else { "abort" })
            }
        }
    }
}
