//! Trying out the `collMod` that makes an index unique, on the keys of all periods together.

use std::collections::HashSet;

use anyhow::Result;

use crate::{
    array,
    catalog::Level,
    doc,
    model::{TTL, Template, UniqueIndex},
    plan::{Routing, pipeline},
    roller::{Job, steps::create_reserved},
    value::{Doc, path},
    wire::Refusal,
};

/// The server's refusal to make `index` unique, which lists the live documents that share a key; none if there are none.
///
/// The index has `prepareUnique`, so no key is being doubled meanwhile. The keys are gathered in one collection, which is
/// dropped when the alteration ends.
pub async fn try_conversion(job: &Job<'_>, index: Doc<'_>) -> Result<Option<Refusal>> {
    let (_pin, layout) = (job.catalog.pin(Some(&job.namespace), Level::Read).await?, job.layout()?);
    let options = layout.template.options.as_doc().only(&["collation"]);
    let template = Template::new(options, vec![index.without(&[TTL, "prepareUnique", "hidden"])]);
    let (scratch, _) = create_reserved(job, &layout.helper_name("keys"), &template).await?;
    let fields = path::projection(UniqueIndex::new(index).paths());
    let gather = async {
        let mut gathered = HashSet::new();
        loop {
            // A document can move to a period that opens meanwhile.
            let routing = Routing::new(job.layout()?, job.catalog.upstream.now());
            let Some(period) = routing.layout.periods.iter().find(|period| gathered.insert(period.name.clone())) else {
                return anyhow::Ok(());
            };
            let stages = array![
                doc! { "$match": routing.live(period, Doc::EMPTY) },
                doc! { "$project": &fields },
                doc! { "$merge": doc! { "into": &scratch, "whenMatched": "replace" } },
            ];
            job.db()?.run(pipeline::command(&period.name, &stages, 1)).await?;
        }
    };
    job.maintaining(gather).await??;
    let change = |option: &str| doc! { "collMod": &scratch, "index": index.only(&["name"]).with(option, true) };
    job.db()?.run(change("prepareUnique")).await?;
    match job.db()?.run(change("unique").with("dryRun", true)).await {
        Ok(_) => Ok(None),
        Err(error) => Ok(Some(error.downcast()?)),
    }
}
