//! Pipelines for which each period gives partial results, such as its own groups, and how those become the result.

use super::{
    InputOrder, Window,
    accumulator::field,
    argument, fold,
    group::Grouping,
    is_field_name, is_field_sort, parts, read_metadata, removing,
    split::{is_per_document, leaves_alone},
};
use crate::{
    array, doc,
    upstream::Capabilities,
    value::{ArrayBuf, Doc, DocBuf, path},
};

/// The most documents that each period gives for a facet that only sorts and limits.
const FACET_ROWS: i64 = 1000;

#[derive(Debug, PartialEq)]
pub struct Partial {
    /// What each period runs. It depends on nothing but the pipeline and the kind of server.
    pub branch: ArrayBuf,
    pub combine: Combine,
}

/// How partial rows become the result of the pipeline. Rows must always be given in the order of their periods.
#[derive(Clone, Debug, PartialEq)]
pub struct Combine {
    step: Step,
    /// The stages that follow the step.
    later: ArrayBuf,
    /// Strings compare by a collation, which only the server knows.
    collated: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Groups(Grouping),
    /// A facet's first `count` documents, by `sort` or else as they are stored.
    FirstRows {
        sort: Option<DocBuf>,
        count: usize,
    },
    /// Each period gives one row, which has the partial rows of each facet under its name.
    Facets(Vec<(String, Combine)>),
}

/// What holds for a whole pipeline or facet while it is split.
#[derive(Clone, Copy)]
struct Splitter<'a> {
    can: &'a Capabilities,
    collated: bool,
    in_facet: bool,
}

impl Partial {
    /// None unless the first stage that needs more than one document, sorts aside, has results that can be combined.
    pub fn of(stages: &[Doc], collated: bool, can: &Capabilities) -> Option<Self> {
        Splitter { can, collated, in_facet: false }.split(stages, InputOrder::Stored)
    }
}

impl Splitter<'_> {
    fn split<'a>(self, stages: &[Doc<'a>], mut order: InputOrder<'a>) -> Option<Partial> {
        for (at, stage) in stages.iter().enumerate() {
            if let Some(sort) = argument(Some(stage), "$sort").filter(|sort| is_field_sort(*sort)) {
                order = if self.can.has_known_accumulators() { InputOrder::Sorted(sort) } else { InputOrder::Unknown };
            } else if at == 0 && parts(*stage).0 == b"$geoNear" {
                order = InputOrder::Unknown;
            } else if !is_per_document(*stage) {
                let (last, step, later) = self.step(&stages[at..], order)?;
                let combine = Combine { step, later, collated: self.collated };
                return Some(Partial { branch: stages[..at].iter().collect::<ArrayBuf>().with(last), combine });
            } else if let InputOrder::Sorted(sort) = order
                && !sort.iter().all(|(key, _)| leaves_alone(*stage, path::split(key).0))
            {
                order = InputOrder::Unknown;
            }
        }
        None
    }

    /// What each period runs in place of the first of `stages`, the step over their rows, and the stages after that.
    fn step(self, stages: &[Doc], order: InputOrder) -> Option<(DocBuf, Step, ArrayBuf)> {
        let (first, later) = stages.split_first()?;
        if let Some((partial, grouping, after)) = Grouping::split(*first, order, self.can) {
            return Some((partial, Step::Groups(grouping), array![after].and(later)));
        }
        if self.in_facet {
            let (window, _) = Window::leading(stages);
            let count = window.end().filter(|end| *end <= FACET_ROWS)?.max(1) as usize;
            let sort = match order {
                InputOrder::Stored => None,
                InputOrder::Sorted(sort) => Some(sort.to_buf()),
                InputOrder::Unknown => return None,
            };
            let step = Step::FirstRows { sort, count };
            return (!read_metadata(stages)).then(|| (doc! { "$limit": count }, step, stages.iter().collect()));
        }
        let facets = argument(Some(first), "$facet").filter(|_| self.can.has_known_accumulators())?;
        let (mut branches, mut combines) = (DocBuf::new(), Vec::new());
        for (name, facet) in facets.iter() {
            let name = str::from_utf8(name).ok().filter(|name| is_field_name(name.as_bytes()))?;
            let stages: Vec<_> = facet.as_array()?.docs().collect();
            let Partial { branch, combine } = Splitter { in_facet: true, ..self }.split(&stages, order)?;
            branches.push(name, branch);
            combines.push((name.to_owned(), combine));
        }
        Some((doc! { "$facet": branches }, Step::Facets(combines), later.iter().collect()))
    }
}

impl Combine {
    /// Whether the server needs no more memory to combine any number of partial rows than to run the pipeline whole.
    /// Otherwise it is given them only after the proxy has seen that they are few.
    pub fn suits_a_union(&self) -> bool {
        matches!(&self.step, Step::Groups(grouping) if !grouping.holds_lists())
    }

    /// Whether the partial rows are likely to be far smaller than the documents.
    pub fn reduces(&self) -> bool {
        match &self.step {
            Step::Groups(grouping) => !grouping.keeps_every_value(),
            Step::FirstRows { .. } => true,
            Step::Facets(facets) => facets.iter().all(|(_, facet)| facet.reduces()),
        }
    }

    /// The stages by which the server makes the result from partial rows.
    pub fn stages(&self) -> ArrayBuf {
        let stages = match &self.step {
            Step::Groups(grouping) => grouping.stages(),
            Step::FirstRows { sort, .. } => array![sort.as_ref().map(|sort| doc! { "$sort": sort })],
            Step::Facets(facets) => array![on_facets(facets.iter().map(|(name, facet)| (name, facet.stages())))],
        };
        stages.and(self.later.as_doc().values())
    }

    /// The partial rows of adjacent periods, as if those were one period. None if only the server can merge them.
    pub fn merge(&self, rows: Doc) -> Option<ArrayBuf> {
        match &self.step {
            Step::Groups(grouping) => fold::merge_groups(&grouping.accumulators, rows, self.collated),
            Step::FirstRows { sort: None, count } => Some(rows.docs().take(*count).collect()),
            Step::FirstRows { sort: Some(sort), count } => {
                Some(fold::sorted(rows.docs(), sort.as_doc(), self.collated)?.into_iter().take(*count).collect())
            }
            Step::Facets(facets) => {
                let mut merged = DocBuf::new();
                for (name, facet) in facets {
                    let rows = rows_of_facet(rows, name);
                    merged.push(name, facet.merge(rows.as_doc()).unwrap_or(rows));
                }
                Some(array![merged])
            }
        }
    }

    /// Takes the partial rows of all periods as far towards the result as the proxy can. Gives the rows, and the stages
    /// that the server has yet to run on them.
    pub fn conclude(&self, rows: ArrayBuf) -> (ArrayBuf, ArrayBuf) {
        if let Step::Facets(facets) = &self.step {
            let (mut row, mut left) = (DocBuf::new(), Vec::new());
            for (name, facet) in facets {
                let (rows, stages) = facet.conclude(rows_of_facet(rows.as_doc(), name));
                row.push(name, rows);
                left.push((name, stages));
            }
            let is_done = left.iter().all(|(_, stages)| stages.is_empty());
            let facets = (!is_done).then(|| on_facets(left.into_iter()));
            return (array![row], array![facets].and(self.later.as_doc().values()));
        }
        let Some(merged) = self.merge(rows.as_doc()) else { return (rows, self.stages()) };
        let Step::Groups(grouping) = &self.step else { return self.run_later(&merged) };
        match fold::finish_groups(&grouping.accumulators, merged.as_doc()) {
            Some(groups) => self.run_later(&groups),
            None => (merged, self.stages()),
        }
    }

    /// Runs the later stages on `rows` for as long as they only sort, skip and limit. Gives those that are left too.
    fn run_later(&self, rows: &ArrayBuf) -> (ArrayBuf, ArrayBuf) {
        let later: Vec<_> = self.later.as_doc().docs().collect();
        let (mut rows, mut later): (Vec<_>, _) = (rows.as_doc().docs().collect(), &later[..]);
        if later.first() == Some(&removing(["_id"]).as_doc()) {
            return (rows.iter().map(|row| row.without(&["_id"])).collect(), later[1..].iter().collect());
        }
        while let Some(sort) = argument(later.first(), "$sort").filter(|sort| is_field_sort(*sort))
            && let Some(sorted) = fold::sorted(rows.iter().copied(), sort, self.collated)
        {
            (rows, later) = (sorted, &later[1..]);
        }
        let (window, later) = Window::leading(later);
        let rows = rows.iter().skip(window.skip as usize).take(window.limit.unwrap_or(i64::MAX) as usize);
        (rows.collect(), later.iter().collect())
    }
}

fn rows_of_facet(rows: Doc, name: &str) -> ArrayBuf {
    rows.docs().flat_map(|row| row.array(name).values()).collect()
}

/// The `$facet` that runs each facet's stages on the rows that its input holds under the facet's name.
fn on_facets<'a>(facets: impl Iterator<Item = (&'a String, ArrayBuf)>) -> DocBuf {
    let facet = |(name, stages): (&'a String, ArrayBuf)| {
        let rows = array![doc! { "$unwind": field(name) }, doc! { "$replaceRoot": doc! { "newRoot": field(name) } }];
        (name, rows.and(stages.as_doc().values()))
    };
    doc! { "$facet": facets.map(facet).collect::<DocBuf>() }
}
