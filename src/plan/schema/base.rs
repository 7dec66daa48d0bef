//! What a layout takes from the base as the server lists it, and which of the base's TTLs the proxy changes.

use super::periods::{is_leaving, same_definition};
use crate::{
    doc,
    model::{Alteration, DISABLED_TTL, Layout, Period, Rule, SchemaConflicts, TTL, Template, UniqueIndex, stored_ttl},
    value::{Doc, DocBuf},
};

/// The template that `layout` should have, now that the base is as `found`.
///
/// It leaves out the indexes that the periods have refused. It also leaves out one that was replaced by another of the
/// same name, so that the periods first lose the old index; the next look at the base finds the new one.
pub fn next_template(layout: &Layout, found: Option<&Template>, conflicts: &SchemaConflicts) -> Template {
    let Some(found) = found else {
        return if layout.is_base_only() { Template::default() } else { layout.template.clone() };
    };
    let is_replaced = |index: Doc| {
        let (name, rule) = (index.str("name").unwrap_or_default(), &layout.rule);
        match layout.template.index(name) {
            Some(known) => !same_definition(rule.period_index(index).as_doc(), rule.period_index(known).as_doc()),
            None => is_leaving(layout, name),
        }
    };
    let is_refused = |index: Doc| conflicts.indexes.iter().any(|refused| same_definition(refused.spec.as_doc(), index));
    layout.declared_template(found).retaining(|index| {
        !is_refused(index) && (layout.is_base_only() || index.str("name") == Some("_id_") || !is_replaced(index))
    })
}

/// Gives `layout` a new template, and marks the periods as having to follow.
pub fn set_template(layout: &mut Layout, template: &Template) {
    layout.altering.take_if(|alteration| !matches!(alteration, Alteration::Change { .. }));
    layout.alter();
    if let Some(Alteration::Change { keep }) = &mut layout.altering {
        // An index whose build was cut short may be on some periods.
        let leaving = layout.template.index_names().filter(|name| template.index(name).is_none());
        keep.extend(leaving.map(str::to_owned));
    }
    replace_template(layout, template.clone());
}

/// Zones describe the unique keys, and so do not outlast a change of those.
///
/// They are also forgotten when a TTL stops deleting from the periods. Its deletes set no marks, so the results that were
/// cached before it began must not come back into use.
pub fn replace_template(layout: &mut Layout, template: Template) {
    let paths = |index: &UniqueIndex| index.paths().map(str::to_owned).collect::<Vec<_>>();
    let changes_keys = !layout.template.unique().iter().map(paths).eq(template.unique().iter().map(paths));
    let had_other_ttl = layout.has_other_ttl();
    layout.template = template;
    if changes_keys || (layout.is_cached && had_other_ttl && !layout.has_other_ttl()) {
        layout.forget_zones(Period::is_closed);
    }
}

/// Whether the template is all that changes: there is no period to follow it, and no TTL for the rule to follow.
pub fn changes_template_alone(layout: &Layout, template: &Template) -> bool {
    let is_bare = |template: &Template| {
        template.can_roll() && template.secondary().next().is_none() && !template.options.as_doc().has(TTL)
    };
    layout.is_base_only() && is_bare(&layout.template) && is_bare(template)
}

/// The rule that the TTL indexes of `template` call for, if that is not the one that `layout` has.
pub fn followed_rule(layout: &Layout, template: &Template, has_data: bool) -> Option<Rule> {
    let rule = layout.coming_rule();
    rule.following(template, Some(rule), has_data, layout.format).filter(|followed| followed != rule)
}

/// The `collMod` commands that disable TTLs of the base, or enable them again. The proxy changes nothing else there.
pub fn ttl_changes(layout: &Layout, found: &Template) -> Vec<DocBuf> {
    let base = layout.namespace.collection();
    let of_collection = layout.base_expiry().filter(|wanted| Some(*wanted) != stored_ttl(found.options.as_doc()));
    let of_index = |index: Doc| {
        let wanted = layout.base_index(layout.template.index(index.str("name")?).unwrap_or(index));
        let ttls = [stored_ttl(wanted.as_doc())?, stored_ttl(index)?];
        // Any other difference is a change that somebody has just made.
        let seconds = (ttls[0] != ttls[1] && ttls.contains(&DISABLED_TTL.into())).then_some(ttls[0])?;
        Some(doc! { "collMod": base, "index": doc! { "name": index.get("name"), TTL: seconds } })
    };
    let of_collection = of_collection.map(|seconds| doc! { "collMod": base, TTL: seconds });
    of_collection.into_iter().chain(found.secondary().filter_map(of_index)).collect()
}

/// `conflicts` without those whose index or period has gone.
pub fn lasting_conflicts(layout: &Layout, found: Option<&Template>, conflicts: &SchemaConflicts) -> SchemaConflicts {
    let mut lasting = conflicts.clone();
    let is_on_base = |spec: Doc| found.is_some_and(|found| found.indexes().any(|index| same_definition(spec, index)));
    lasting.indexes.retain(|refused| is_on_base(refused.spec.as_doc()) && !layout.is_base_only());
    lasting.periods.retain(|period| layout.period(&period.name).is_some());
    lasting
}

/// Whether the catalog says all that there is to say of the base, and the base needs no change.
pub fn is_in_step(layout: &Layout, found: Option<&Template>, conflicts: &SchemaConflicts) -> bool {
    next_template(layout, found, conflicts) == layout.template
        && found.is_none_or(|found| ttl_changes(layout, found).is_empty())
        && lasting_conflicts(layout, found, conflicts) == *conflicts
}

/// Whether the base has a TTL that keeps more than the rule which is to follow it.
pub fn has_longer_ttl(layout: &Layout, found: Option<&Template>) -> bool {
    let followed = found.and_then(|found| followed_rule(layout, &layout.declared_template(found), true));
    followed.is_some_and(|rule| !layout.coming_rule().covers(&rule))
}
