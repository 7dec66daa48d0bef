//! `stamp`: setting the time field to now in whatever a client writes.

use super::{Change, statement::supplied};
use crate::{
    doc,
    model::Rule,
    value::{ArrayBuf, Doc, DocBuf, Millis, Value, ValueBuf, path},
};

pub struct Stamp {
    field: String,
    time: ValueBuf,
}

impl Stamp {
    pub fn of(rule: &Rule, now: Millis) -> Option<Self> {
        Some(Stamp { field: rule.time_field.clone(), time: rule.time_format.write(now)? })
    }

    pub fn document(&self, doc: Doc) -> DocBuf {
        doc.set(&self.field, &self.time)
    }

    /// The stage that stamps the rows of a pipeline.
    pub fn stage(&self) -> DocBuf {
        doc! { "$set": doc! { (&self.field): &self.time } }
    }

    /// A statement whose update is in `key`. One that has none, or a malformed one, stays as it is.
    pub fn statement(&self, fields: Doc, key: &str) -> DocBuf {
        let setting = doc! { (&self.field): &self.time };
        match fields.get(key).and_then(Change::of_update) {
            None | Some(Change::Delete) => fields.to_buf(),
            Some(Change::Replace(doc)) => fields.set(key, self.document(doc)),
            Some(Change::Pipeline(stages)) => {
                let stamped = fields.set(key, stages.values().collect::<ArrayBuf>().with(self.stage()));
                let constants =
                    fields.doc("c").zip(supplied(fields)).map(|(all, new)| all.set("new", self.document(new)));
                constants.map_or_else(|| stamped.clone(), |constants| stamped.as_doc().set("c", constants))
            }
            Some(Change::Operators(operators)) => {
                // The server refuses two operators on one field, so the client's own give way.
                let spared = |fields: Value| match fields.as_doc() {
                    Some(fields) => {
                        let others = fields.iter().filter(|(name, _)| path::split(name).0 != self.field.as_bytes());
                        Some(others.collect::<DocBuf>()).filter(|others| !others.as_doc().is_empty()).map(ValueBuf::new)
                    }
                    None => Some(ValueBuf::new(fields)),
                };
                let update: DocBuf = operators.iter().map(|(operator, fields)| (operator, spared(fields))).collect();
                let set = update.as_doc().get("$set").map_or(Some(Doc::EMPTY), Value::as_doc);
                let stamped = set.map(|set| update.as_doc().set("$set", set.to_buf().and(setting.as_doc())));
                fields.set(key, stamped.unwrap_or(update))
            }
        }
    }
}
