//! What an update does to one document that has been read, or that an upsert inserts: how its new keys are learnt,
//! whether they are probed, and whether it must move.

use crate::{
    array, doc,
    model::{Period, UniqueIndex},
    plan::{
        Change, Statement, WriteContext, probes_for,
        target::Target,
        unique::{evicts_by_time, may_probe},
    },
    value::{ArrayBuf, Doc, DocBuf, path},
};

/// Which of the fields that routing depends on a statement may write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Writes {
    /// The time, or anything else in [`crate::model::Layout::moving_paths`].
    pub time: bool,
    /// A unique key other than `_id`.
    pub keys: bool,
}

impl Writes {
    pub fn of(cx: WriteContext, statement: &Statement) -> Self {
        let writes = |path| statement.change.writes(path);
        Writes { time: cx.layout().moving_paths().any(writes), keys: cx.layout().template.key_paths().any(writes) }
    }

    /// Whether what the statement makes of a document must be known before it is sent.
    pub(super) fn needs_prediction(self, cx: WriteContext) -> bool {
        let layout = cx.layout();
        (self.keys && (layout.next().is_some() || may_probe(cx, layout.open())))
            || (self.time && cx.places_by_time() && !layout.is_base_only())
    }

    /// Whether the write must not run once the lease has ended. A transaction needs no deadline: it is checked after
    /// each write, and no fence can rise before it ends.
    pub fn need_deadline(self, cx: WriteContext) -> bool {
        self.keys && !cx.places_by_time() && !cx.in_transaction && cx.can.takes_variables()
    }
}

/// How to learn the keys that an update will write, or under `placement = "time"` the time.
#[derive(Debug, PartialEq)]
pub enum Prediction {
    /// No other period can be affected.
    Unneeded,
    /// The update spells them out. `after` has them, as long as the document matches `guard`.
    Literal { after: DocBuf, guard: DocBuf },
    /// Run the update's pipeline as a read. If it `is_volatile`, send that result in place of the update.
    Read { is_volatile: bool },
    /// Run the update in a transaction that is aborted; likewise.
    DryRun { is_volatile: bool },
    /// Write first and probe then, since a conflict undoes the client's transaction.
    Afterwards,
    /// The update is refused, for this cause.
    Impossible(&'static str),
}

impl Prediction {
    /// For the document `before`, which was found in `period`.
    pub fn of_update(cx: WriteContext, statement: &Statement, period: &Period, before: Doc) -> Self {
        if !Writes::of(cx, statement).needs_prediction(cx) {
            return Prediction::Unneeded;
        }
        let paths = if cx.places_by_time() { cx.layout().rule.placing_paths().collect() } else { key_paths(cx) };
        let is_volatile = || statement.is_volatile(&paths);
        match statement.change.applied_to(before, &paths) {
            Some(after) => Prediction::Literal { after, guard: unchanged(statement, before, &paths) },
            // The base takes any time.
            None if cx.places_by_time() && cx.layout().is_base(period) => Prediction::Unneeded,
            None if statement.change.reshaping_stages().is_some() => Prediction::Read { is_volatile: is_volatile() },
            None if cx.in_transaction && cx.places_by_time() => Prediction::Impossible(NO_DRY_RUN),
            None => Prediction::by_running(cx, statement, &paths),
        }
    }

    pub fn is_volatile(&self) -> bool {
        matches!(self, Prediction::Read { is_volatile: true } | Prediction::DryRun { is_volatile: true })
    }

    fn by_running(cx: WriteContext, statement: &Statement, paths: &[&str]) -> Self {
        match (cx.in_transaction, cx.can.has_transactions()) {
            (true, _) => Prediction::Afterwards,
            (false, true) => Prediction::DryRun { is_volatile: statement.is_volatile(paths) },
            (false, false) => Prediction::Impossible(NO_DRY_RUN),
        }
    }
}

fn key_paths<'a>(cx: WriteContext<'a>) -> Vec<&'a str> {
    ["_id"].into_iter().chain(cx.layout().template.key_paths()).collect()
}

/// A filter that holds while the top-level fields under `paths` are as in `doc`. A replacement does not depend on them.
fn unchanged(statement: &Statement, doc: Doc, paths: &[&str]) -> DocBuf {
    let same = |root: &str| match doc.get(root) {
        Some(value) => doc! { "$expr": doc! { "$eq": array![format!("${root}"), doc! { "$literal": value }] } },
        None => doc! { root: doc! { "$exists": false } },
    };
    let tests: ArrayBuf = paths.iter().map(|path| path::root(path)).filter(|root| *root != "_id").map(same).collect();
    doc! { "$and": (!tests.is_empty() && !matches!(statement.change, Change::Replace(_))).then_some(tests) }
}

/// The insert that ends an upsert which found nothing.
#[derive(Debug, PartialEq)]
pub struct UpsertPlan<'a> {
    pub target: Target<'a>,
    pub prediction: Prediction,
}

impl<'a> UpsertPlan<'a> {
    pub fn new(cx: WriteContext<'a>, statement: &Statement) -> Self {
        let target = cx.target(match statement.upserted(&cx.layout().rule.placing_paths().collect::<Vec<_>>()) {
            Some(doc) => cx.routing.target_of(doc.as_doc()),
            // A computed time counts as the present. Under `placement = "time"` the base takes it, whatever it is.
            None => cx.routing.target_at((!cx.places_by_time()).then_some(cx.routing.now)),
        });
        let prediction = (may_probe(cx, target.period) || evicts_by_time(cx)).then(|| key_paths(cx)).map(|paths| {
            match statement.upserted(&paths) {
                Some(after) => Prediction::Literal { after, guard: Doc::EMPTY.to_buf() },
                None => Prediction::by_running(cx, statement, &paths),
            }
        });
        UpsertPlan { target, prediction: prediction.unwrap_or(Prediction::Unneeded) }
    }

    /// Whether it can go to the open period with no roll and no probe.
    pub(super) fn is_free(&self, cx: WriteContext<'a>) -> bool {
        let is_unprobed = || match &self.prediction {
            Prediction::Literal { after, .. } => probes_for(cx, &[after.as_doc()], self.target.period).is_empty(),
            other => *other == Prediction::Unneeded,
        };
        self.target.is(cx.layout().open()) && is_unprobed()
    }
}

#[derive(Debug, PartialEq)]
pub struct DocumentPlan {
    /// It gets a new key, which must be probed before the update.
    pub probes_keys: bool,
    pub relocation: Relocation,
}

/// What must happen before a document is updated, since a closed period may gain no key and no time.
#[derive(Debug, PartialEq)]
pub enum Relocation {
    None,
    Move,
    /// Move it, or failing that do as [`Relocation::UnboundTimes`].
    MoveIfPossible,
    /// Tell all readers that the period's zone no longer bounds its times, and update the document there.
    UnboundTimes,
    /// The update is refused, for this cause.
    Impossible(&'static str),
}

const LEAVES_PERIOD: &str =
    "an update that takes a document out of its period under `placement = \"time\"`; delete it and insert it again";
pub(super) const NO_DRY_RUN: &str = "an update that computes a unique key, or the time under `placement = \"time\"`, \
    where it cannot be tried out in a transaction; give the value with $set, or use a replica set";
const CANNOT_MOVE: &str = "a change to a unique key of a document in a closed period, on a standalone server; use a \
                           replica set, or delete the document and insert it again";

impl DocumentPlan {
    /// For the document `before` in `period`. `after` is what `prediction` gave, if it gives anything.
    pub fn new(
        cx: WriteContext,
        statement: &Statement,
        period: &Period,
        before: Doc,
        prediction: &Prediction,
        after: Option<Doc>,
    ) -> Self {
        let layout = cx.layout();
        if cx.places_by_time() {
            let stays = after.is_none_or(|after| belongs_in(cx, period, after));
            let relocation = if stays { Relocation::None } else { Relocation::Impossible(LEAVES_PERIOD) };
            return DocumentPlan { probes_keys: false, relocation };
        }
        let differs = |after: Doc, path: &[u8]| path::index_keys(before, &[path]) != path::index_keys(after, &[path]);
        let changes = |after: Doc, index: &UniqueIndex| {
            index.paths().any(|path| differs(after, path.as_bytes())) || index.keys(before) != index.keys(after)
        };
        let indexes = &layout.template.unique()[1..];
        let probes_keys = after.is_some_and(|after| indexes.iter().any(|index| changes(after, index)));
        let gains_key = probes_keys || *prediction == Prediction::Afterwards;
        let gains_time = || {
            let zoned: Vec<_> = layout.moving_paths().collect();
            let is_new = |after: DocBuf| zoned.iter().any(|path| differs(after.as_doc(), path.as_bytes()));
            Writes::of(cx, statement).time && statement.change.applied_to(before, &zoned).is_none_or(is_new)
        };
        let relocation = match (gains_key, cx.can.has_transactions()) {
            _ if !period.is_closed() || !(gains_key || gains_time()) => Relocation::None,
            (true, true) => Relocation::Move,
            (true, false) => Relocation::Impossible(CANNOT_MOVE),
            (false, true) if !cx.in_transaction => Relocation::MoveIfPossible,
            (false, _) => Relocation::UnboundTimes,
        };
        DocumentPlan { probes_keys, relocation }
    }
}

/// Under `placement = "time"`: whether reads would look for `doc` in `period`, and see it there if it is live.
fn belongs_in(cx: WriteContext, period: &Period, doc: Doc) -> bool {
    let rule = &cx.layout().rule;
    let is_hidden = |time| Some(time) <= period.hidden_until && Some(time) > rule.retention.edge(cx.routing.now);
    period.slot.is_none_or(|slot| {
        rule.place_of(doc).is_some_and(|(time, part)| slot.holds(time) && slot.part == part && !is_hidden(time))
    })
}
