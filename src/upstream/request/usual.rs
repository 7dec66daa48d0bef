//! What a usual request looks like: one as drivers make it, which the proxy may take apart without asking.
//!
//! The proxy drops, rewrites and reorders parts of a command, so the server never sees the whole. Any request that is
//! not described here is therefore first judged by the server, in a dry run. Leaving something out costs those who
//! use it one round trip; putting in something that a server refuses lets the proxy accept it.

use super::{
    Capabilities, Kind, Request,
    shape::{
        Field, Fields,
        Shape::{self, *},
        Unreadable,
    },
};
use crate::{
    doc,
    value::{Doc, Tag, Value, stages},
};

const OBJECT: Shape = Typed(Tag::EmbeddedDocument);
const OBJECTS: Shape = ArrayOf(&OBJECT);
const STRING: Shape = Typed(Tag::String);
const TIMESTAMP: Shape = Typed(Tag::Timestamp);
/// Up to this, a double holds every whole number.
const EXACT: i64 = (1 << 53) - 1;
const COUNT: Shape = Whole(0, EXACT);
const INT: Shape = Whole(0, i32::MAX as i64);
const HINT: Shape = Test(|hint| STRING.fits(hint) || OBJECT.fits(hint));
const UPDATE: Shape = Test(|update| OBJECT.fits(update) || OBJECTS.fits(update));
/// The name of a collection, or the path of a field.
const NAME: Shape = Test(|name| {
    name.as_str().is_some_and(|name| name.split('.').all(|part| !part.is_empty() && !part.contains(['$', '\0'])))
});
pub(super) const CURSOR: Shape = Document(Fields::only(&[&[(&["batchSize"], COUNT)]]));

/// The fields that place a command in a session or a transaction.
pub(super) const SESSION: &[Field] = &[
    (&["lsid"], DocumentWhere(Fields::only(&[&[(&["id"], Test(is_uuid))]]), |session| !session.is_empty())),
    (&["txnNumber"], Test(|number| number.tag == Tag::Int64 && number.as_int() >= Some(0))),
    (&["autocommit"], Test(|flag| Boolean.fits(flag) && !flag.is_truthy())),
    (&["startTransaction"], Test(|flag| Boolean.fits(flag) && flag.is_truthy())),
    (&["readConcern"], Document(Fields::only(&[READ_CONCERN]))),
];
const ENVELOPE: &[Field] = &[
    (&["$db"], STRING),
    (&["$clusterTime"], DocumentWhere(Fields::only(&[CLUSTER_TIME]), |time| time.has("clusterTime"))),
    (&["$readPreference"], DocumentWhere(Fields::only(&[READ_PREFERENCE]), |preference| preference.has("mode"))),
    (&["writeConcern"], Verbatim(&Document(Fields::only(&[WRITE_CONCERN])))),
    (&["maxTimeMS"], INT),
    (&["comment"], Any),
    (&["apiVersion"], OneOf(&["1"])),
    (&["apiStrict", "apiDeprecationErrors"], Boolean),
];
const CLUSTER_TIME: &[Field] = &[(&["clusterTime"], TIMESTAMP), (&["signature"], OBJECT)];
const READ_CONCERN: &[Field] = &[
    (&["level"], OneOf(&["local", "majority", "snapshot", "available", "linearizable"])),
    (&["afterClusterTime", "atClusterTime"], TIMESTAMP),
];
const READ_PREFERENCE: &[Field] = &[
    (&["mode"], OneOf(&["primary", "primaryPreferred", "secondary", "secondaryPreferred", "nearest"])),
    (&["tags"], OBJECTS),
    (&["maxStalenessSeconds"], INT),
    (&["hedge"], OBJECT),
];
/// A replica set has at most 50 members.
const WRITE_CONCERN: &[Field] =
    &[(&["w"], Test(|w| STRING.fits(w) || Whole(0, 50).fits(w))), (&["j"], Boolean), (&["wtimeout"], INT)];

/// How documents are searched for.
const SEARCH: &[Field] = &[(&["hint"], HINT), (&["collation"], OBJECT)];
const FIND: &[Field] = &[
    (&["filter", "sort", "projection", "let", "min", "max"], OBJECT),
    (&["limit", "skip", "batchSize"], COUNT),
    (&["singleBatch", "noCursorTimeout", "tailable", "awaitData"], Boolean),
    (&["returnKey", "showRecordId", "allowPartialResults", "allowDiskUse"], Boolean),
];
const COUNT_COMMAND: &[Field] = &[(&["query"], OBJECT), (&["limit", "skip"], COUNT)];
const DISTINCT: &[Field] = &[(&["key"], NAME), (&["query"], OBJECT)];
const AGGREGATE: &[Field] = &[
    (&["pipeline"], PIPELINE),
    (&["cursor"], CURSOR),
    (&["let"], OBJECT),
    (&["allowDiskUse", "bypassDocumentValidation"], Boolean),
];

const BATCH: &[Field] = &[(&["ordered", "bypassDocumentValidation", "bypassEmptyTsReplacement"], Boolean)];
const INSERT: &[Field] = &[(&["documents"], OBJECTS)];
const UPDATE_OPTIONS: &[Field] = &[(&["multi", "upsert"], Boolean), (&["arrayFilters"], OBJECTS)];
const UPDATE_STATEMENT: &[Field] = &[(&["q", "c"], OBJECT), (&["u"], UPDATE)];
const UPDATES: &[Field] = &[
    (&["updates"], ArrayOf(&Document(Fields::only(&[UPDATE_STATEMENT, UPDATE_OPTIONS, SEARCH])))),
    (&["let"], OBJECT),
];
const SORTED_UPDATE: Shape =
    DocumentWhere(Fields::only(&[UPDATE_STATEMENT, UPDATE_OPTIONS, SEARCH, &[(&["sort"], OBJECT)]]), |update| {
        !(update.has("sort") && update.flag("multi"))
    });
const SORTED_UPDATES: &[Field] = &[(&["updates"], ArrayOf(&SORTED_UPDATE)), (&["let"], OBJECT)];
const DELETE_STATEMENT: Shape = Document(Fields::only(&[&[(&["q"], OBJECT), (&["limit"], DeleteLimit)], SEARCH]));
const DELETES: &[Field] = &[(&["deletes"], ArrayOf(&DELETE_STATEMENT)), (&["let"], OBJECT)];
const FIND_AND_MODIFY: &[Field] = &[
    (&["query", "sort", "fields", "let"], OBJECT),
    (&["update"], UPDATE),
    (&["new", "upsert", "remove", "bypassDocumentValidation"], Boolean),
    (&["arrayFilters"], OBJECTS),
];
const BULK_WRITE: &[Field] = &[
    (&["ops"], ArrayOf(&DocumentWhere(Fields::only(&[BULK_OPERATION, UPDATE_OPTIONS, SEARCH]), is_one_operation))),
    (&["nsInfo"], ArrayOf(&DocumentWhere(Fields::only(&[&[(&["ns"], STRING)]]), |entry| !entry.is_empty()))),
    (&["errorsOnly"], Boolean),
    (&["cursor"], CURSOR),
    (&["let"], OBJECT),
];
const BULK_OPERATION: &[Field] = &[
    (&["insert", "update", "delete"], Typed(Tag::Int32)),
    (&["document", "filter", "constants", "sort"], OBJECT),
    (&["updateMods"], UPDATE),
];

/// The server stores an option that is given twice as it is, and the periods could not be given that index.
const INDEX: Shape = Document(Fields::among_others(&[]));

const PIPELINE: Shape = ArrayOf(&STAGE);
/// The stages that the proxy reads. A static, since some of them hold pipelines.
static STAGE: Shape = DocumentWhere(
    Fields::among_others(&[&[
        (&["$match", "$sort"], OBJECT),
        (&["$skip"], COUNT),
        (&["$limit"], Whole(1, EXACT)),
        (&["$count"], Test(|name| NAME.fits(name) && !name.text().contains(&b'.') && name.text() != b"_id")),
        (&["$group"], DocumentWhere(Fields::among_others(&[]), |group| group.has("_id"))),
        (&["$geoNear"], Document(Fields::among_others(&[&[(&["query"], OBJECT), (&["distanceField"], NAME)]]))),
        (&["$facet"], Document(Fields { named: &[], others: Some(&ArrayOf(&STAGE)) })),
        (&["$lookup"], DocumentWhere(Fields::only(&[&LOOKUP]), is_whole_join)),
        (&["$unionWith"], Test(|source| NAME.fits(source) || UNION.fits(source))),
        (&["$graphLookup"], Document(Fields::only(&[GRAPH_SEARCH]))),
    ]]),
    |stage| stage.iter().count() == 1,
);
static UNION: Shape =
    DocumentWhere(Fields::only(&[&[(&["coll"], NAME), (&["pipeline"], PIPELINE)]]), |all| all.has("coll"));
static LOOKUP: [Field; 3] =
    [(&["from", "localField", "foreignField", "as"], NAME), (&["let"], OBJECT), (&["pipeline"], ArrayOf(&STAGE))];
const GRAPH_SEARCH: &[Field] = &[
    (&["from", "connectFromField", "connectToField", "as", "depthField"], NAME),
    (&["startWith"], Any),
    (&["maxDepth"], COUNT),
    (&["restrictSearchWithMatch"], OBJECT),
];
/// The lowest limit that a build of the server has.
const MOST_STAGES: usize = 200;

pub(super) fn is_session_field(name: &[u8]) -> bool {
    Fields::only(&[SESSION]).shape_of(name).is_some()
}

fn is_uuid(id: Value) -> bool {
    id.tag == Tag::Binary && id.bytes.len() == 21 && id.bytes[4] == 4
}

/// Whether an entry of `ops` has only the fields of the operation that its first field names.
fn is_one_operation(op: Doc) -> bool {
    let mut names = op.iter().map(|(name, _)| name);
    match names.next().unwrap_or_default() {
        b"insert" => names.all(|name| name == b"document"),
        b"delete" => names.all(|name| matches!(name, b"filter" | b"multi" | b"hint" | b"collation")),
        b"update" => names.all(|name| !matches!(name, b"insert" | b"delete" | b"document")),
        _ => false,
    }
}

fn is_whole_join(lookup: Doc) -> bool {
    let (joins_fields, has_pipeline) = (lookup.has("localField"), lookup.has("pipeline"));
    lookup.has("as")
        && joins_fields == lookup.has("foreignField")
        && (has_pipeline || (joins_fields && lookup.has("from") && !lookup.has("let")))
}

/// Whether there is an operator that the server allows only in some places, from which the proxy may move it.
fn has_restricted_operator(doc: Doc, allows_text: bool) -> bool {
    doc.iter().any(|(name, value)| match name {
        b"$where" | b"$near" | b"$nearSphere" => true,
        b"$text" => !allows_text,
        b"$meta" => doc.iter().count() > 1,
        // These hold data, and can be long.
        b"$in" | b"$nin" | b"$literal" => false,
        _ => value.nested().is_some_and(|inner| has_restricted_operator(inner, allows_text)),
    })
}

fn fields_of(kind: Kind, can: &Capabilities) -> Fields {
    match kind {
        Kind::Find => Fields::only(&[FIND, SESSION, ENVELOPE, SEARCH]),
        Kind::Count => Fields::only(&[COUNT_COMMAND, SESSION, ENVELOPE, SEARCH]),
        Kind::Distinct => Fields::only(&[DISTINCT, SESSION, ENVELOPE, SEARCH]),
        Kind::Aggregate => Fields::only(&[AGGREGATE, SESSION, ENVELOPE, SEARCH]),
        Kind::GetMore => Fields::only(&[&[(&["collection"], STRING), (&["batchSize"], INT)], SESSION, ENVELOPE]),
        Kind::Insert => Fields::only(&[INSERT, BATCH, SESSION, ENVELOPE]),
        Kind::Update if can.has_sorted_updates() => Fields::only(&[SORTED_UPDATES, BATCH, SESSION, ENVELOPE]),
        Kind::Update => Fields::only(&[UPDATES, BATCH, SESSION, ENVELOPE]),
        Kind::Delete => Fields::only(&[DELETES, BATCH, SESSION, ENVELOPE]),
        Kind::FindAndModify => Fields::only(&[FIND_AND_MODIFY, SESSION, ENVELOPE, SEARCH]),
        Kind::BulkWrite => Fields::only(&[BULK_WRITE, BATCH, SESSION, ENVELOPE]),
        Kind::ListCollections | Kind::ListIndexes => {
            Fields::among_others(&[&[(&["cursor"], CURSOR)], SESSION, ENVELOPE])
        }
        Kind::CreateIndexes => Fields::among_others(&[&[(&["indexes"], ArrayOf(&INDEX))], SESSION, ENVELOPE]),
        Kind::CollMod => Fields::among_others(&[&[(&["index"], INDEX)], SESSION, ENVELOPE]),
        // The base gets the rest of these commands as it is.
        _ => Fields::among_others(&[SESSION, ENVELOPE]),
    }
}

/// The shape of each document in the sequence of this name.
fn element_of(fields: Fields, sequence: &[u8]) -> Option<&'static Shape> {
    match (sequence, fields.shape_of(sequence)?) {
        (b"documents" | b"updates" | b"deletes" | b"ops" | b"nsInfo", ArrayOf(each)) => Some(each),
        _ => None,
    }
}

impl Request<'_> {
    /// Whether the proxy may serve the request before the server has judged it. The message must be valid BSON.
    pub fn is_usual(&self, can: &Capabilities) -> bool {
        let (fields, body, sequences) = (fields_of(self.kind, can), self.body(), &self.message.sequences);
        let sequences_fit = sequences.iter().enumerate().all(|(at, sequence)| {
            body.get(sequence.name).is_none()
                && sequences[..at].iter().all(|earlier| earlier.name != sequence.name)
                && element_of(fields, sequence.name)
                    .is_some_and(|each| sequence.docs().all(|doc| each.fits(doc.into())))
        });
        let mut is_versioned = None;
        let options = body.iter().skip(1).inspect(|(name, _)| match *name {
            b"apiVersion" => is_versioned = Some(true),
            b"apiStrict" | b"apiDeprecationErrors" => is_versioned = is_versioned.or(Some(false)),
            _ => {}
        });
        sequences_fit
            && fields.fit(options)
            && is_versioned != Some(false)
            && self.has_coherent_session()
            && self.takes_its_concerns()
            && match self.kind {
                Kind::Aggregate => body.array("pipeline").docs().enumerate().all(|(at, stage)| {
                    at < MOST_STAGES && !has_restricted_operator(stage, at == 0 && stage.has("$match"))
                }),
                Kind::FindAndModify => !body.flag("remove") || !(body.flag("new") || body.has("arrayFilters")),
                Kind::GetMore => body.has("collection"),
                Kind::BulkWrite => Whole(1, 1).fits(self.target),
                _ => true,
            }
    }

    /// Whether the fields of [`SESSION`] go together, and with the command.
    pub(super) fn has_coherent_session(&self) -> bool {
        let says_nothing =
            |concern: Option<Value>| concern.is_none_or(|concern| concern.is_nullish() || concern == Doc::EMPTY.into());
        match (self.in_transaction(), self.start_transaction.is_some()) {
            (true, is_first) => {
                self.session.is_some()
                    && self.txn_number.is_some()
                    && says_nothing(self.write_concern)
                    && (is_first || says_nothing(self.read_concern))
            }
            (false, true) => false,
            (false, false) => self.txn_number.is_none() || (self.session.is_some() && self.kind.is_write()),
        }
    }

    fn takes_its_concerns(&self) -> bool {
        let only_reads = match self.kind {
            Kind::Aggregate => !stages::end_in_output(self.body().array("pipeline")),
            kind => kind.is_read() || matches!(kind, Kind::ListCollections | Kind::Explain),
        };
        let concern = self.read_concern.and_then(Value::as_doc).unwrap_or(Doc::EMPTY);
        let is_local = concern.str("level").is_none_or(|level| level == "local") && !concern.has("atClusterTime");
        if only_reads {
            self.write_concern.is_none()
        } else {
            is_local || self.in_transaction() || self.kind == Kind::Aggregate
        }
    }

    /// The message with each value in the form that the proxy reads, and with the meaning that the server gave it
    /// when it accepted the dry run.
    pub fn normalised(&self, can: &Capabilities) -> Result<Vec<u8>, Unreadable> {
        let fields = fields_of(self.kind, can);
        let body = doc! { (self.name): self.target }.and(fields.normalise(self.body().iter().skip(1))?.as_doc());
        let mut unreadable = None;
        let frame = self.message.rewritten(body.as_doc(), |sequence, doc| {
            let normal = element_of(fields, sequence).unwrap_or(&Any).normalise(doc.into());
            let normal = normal.unwrap_or_else(|field| unreadable.replace(field).and(None));
            normal.as_ref().and_then(|normal| normal.as_value().as_doc()).unwrap_or(doc).to_buf()
        });
        unreadable.map_or(Ok(frame), Err)
    }
}
