use super::{base, command, periods};
use crate::{
    array, doc,
    model::{DISABLED_TTL, Fence, Layout, RefusedIndex, SchemaConflicts, TTL, Template, testing},
    value::{DocBuf, Put},
};

const DAY: i32 = 86_400;

fn index(field: &str) -> DocBuf {
    doc! { "key": doc! { field: 1 }, "name": field }
}

fn ttl(seconds: impl Put) -> DocBuf {
    index("ts").with(TTL, seconds)
}

fn template(indexes: &[DocBuf]) -> Template {
    Template::new(doc! {}, indexes.to_vec())
}

/// It keeps 30 days, and has two periods.
fn layout(indexes: &[DocBuf]) -> Layout {
    testing::layout("", indexes.to_vec(), 2)
}

fn create(index: DocBuf) -> DocBuf {
    doc! { "createIndexes": "events", "indexes": array![index] }
}

#[test]
fn server_judges_every_ttl_that_the_template_does_not_have() {
    for (known, given, repeats, is_tried) in [
        (vec![], index("a"), false, false),
        (vec![], ttl(f64::NAN), false, true),
        (vec![ttl(60)], ttl(60.0), true, true),
        (vec![ttl(60)], ttl(60.5), false, true),
        (vec![ttl(60)], ttl(DISABLED_TTL), false, true),
        (vec![ttl(0)], ttl(f64::NAN), false, true),
        (vec![ttl(60)], index("ts"), false, true),
    ] {
        let (layout, command) = (layout(&known), create(given));
        assert_eq!(command::repeats_indexes(&layout, command.as_doc()), repeats, "{command:?}");
        assert_eq!(command::dry_run(&layout, command.as_doc()).is_some(), is_tried, "{command:?}");
    }
}

#[test]
fn base_gets_a_disabled_ttl_only_in_place_of_one_that_would_outrun_the_rule() {
    let modify = |index: DocBuf, seconds: f64| match seconds == f64::from(DISABLED_TTL) {
        true => doc! { "collMod": "events", "index": index.with(TTL, DISABLED_TTL) },
        false => doc! { "collMod": "events", "index": index.with(TTL, seconds) },
    };
    let (named, keyed) = (|| doc! { "name": "ts" }, || doc! { "keyPattern": doc! { "ts": 1.0 } });
    for (declared, given, sent) in [
        (ttl(60), create(ttl(60.7)), create(ttl(DISABLED_TTL))),
        (ttl(30 * DAY), create(ttl(30 * DAY)), create(ttl(30 * DAY))),
        (ttl(0), modify(named(), f64::NAN), modify(named(), DISABLED_TTL.into())),
        (ttl(60), modify(keyed(), 60.0), modify(keyed(), DISABLED_TTL.into())),
        (ttl(DISABLED_TTL), modify(named(), f64::INFINITY), modify(named(), f64::INFINITY)),
    ] {
        assert_eq!(command::for_base(&layout(&[declared]), given.as_doc()), sent);
    }
}

#[test]
fn template_takes_what_the_base_has_but_for_refused_and_replaced_indexes() {
    let (unique, hidden) = (index("b").with("unique", true), index("a").with("hidden", true));
    let refused = RefusedIndex { spec: unique.clone(), cause: String::new() };
    let conflicts = SchemaConflicts { indexes: vec![refused], ..SchemaConflicts::default() };
    for (found, next) in [
        (vec![ttl(DISABLED_TTL), index("a"), unique], vec![ttl(60), index("a")]),
        (vec![ttl(5), hidden.clone(), index("b")], vec![ttl(5), hidden, index("b")]),
        (vec![index("ts"), index("a").with("sparse", true)], vec![index("ts")]),
    ] {
        let layout = layout(&[ttl(60), index("a")]);
        assert_eq!(base::next_template(&layout, Some(&template(&found)), &conflicts), template(&next));
    }
}

#[test]
fn replacing_index_waits_until_the_periods_have_lost_the_old_one() {
    let (mut layout, found) = (layout(&[index("a")]), template(&[index("a").with("sparse", true)]));
    let next = |layout: &Layout| base::next_template(layout, Some(&found), &SchemaConflicts::default());

    base::set_template(&mut layout, &template(&[]));
    assert_eq!(next(&layout), template(&[]));
    layout.altering = None;
    assert_eq!(next(&layout), found);
}

#[test]
fn cached_results_do_not_outlast_a_ttl_on_another_field() {
    let other = || index("seen").with(TTL, 0);
    for (before, after, is_cached, forgets) in [
        (vec![other()], vec![], true, true),
        (vec![other()], vec![index("seen").with(TTL, DISABLED_TTL)], true, true),
        (vec![other()], vec![], false, false),
        (vec![], vec![other()], true, false),
        (vec![ttl(60), index("a")], vec![], true, false),
    ] {
        let mut layout = Layout { is_cached, ..layout(&before) };
        base::set_template(&mut layout, &template(&after));
        assert_eq!(layout.periods[0].zone_reset == layout.version, forgets, "{before:?} to {after:?}");
    }
}

#[test]
fn base_is_out_of_step_when_its_disabled_ttl_was_enabled() {
    let (layout, enabled, none) = (layout(&[ttl(60)]), template(&[ttl(60)]), SchemaConflicts::default());

    assert!(base::is_in_step(&layout, Some(&template(&[ttl(DISABLED_TTL)])), &none));
    assert!(!base::is_in_step(&layout, Some(&enabled), &none));
    let disable = doc! { "collMod": "events", "index": doc! { "name": "ts", TTL: i64::from(DISABLED_TTL) } };
    assert_eq!(base::ttl_changes(&layout, &enabled), [disable]);
}

#[test]
fn period_loses_only_the_indexes_that_the_template_had() {
    let mut layout = layout(&[index("old"), index("a"), ttl(60)]);
    base::set_template(&mut layout, &template(&[index("a").with("hidden", true), ttl(60), index("new")]));

    let changes = periods::changes(&layout, &template(&[index("old"), index("a"), ttl(5), index("foreign")]), &[]);

    let modify = [doc! { "name": "a", "hidden": true }, doc! { "name": "ts", TTL: i64::from(DISABLED_TTL) }];
    let modify = modify.map(|index| doc! { "index": index }).to_vec();
    assert_eq!(changes, periods::Changes { drop: vec!["old".into()], modify, build: vec![index("new")] });
}

#[test]
fn fence_against_late_inserts_gives_way_only_to_a_validator() {
    let (mut layout, fenced) = (layout(&[]), Template::new(Fence::Inserts.options(), Vec::new()));
    assert_eq!(periods::changes(&layout, &fenced, &[]), periods::Changes::default());

    layout.template = Template::new(doc! { "validator": doc! { "n": 1 } }, Vec::new());
    assert_eq!(periods::changes(&layout, &fenced, &[]).modify, [layout.template.validation()]);
}

#[test]
fn only_the_indexes_of_one_command_fail_together() {
    let mut layout = layout(&[index("a")]);
    base::set_template(&mut layout, &template(&["a", "b", "c", "d", "e"].map(index)));

    let groups = periods::new_indexes(&layout, &["a", "b", "d"].map(String::from));

    assert_eq!(groups, [vec!["c"], vec!["e"], vec!["b", "d"]]);
}

#[test]
fn attached_collection_keeps_the_indexes_that_do_no_harm() {
    let renamed = index("b").as_doc().set("name", "other");
    let found = template(&[index("a"), renamed, ttl(60), index("u").with("unique", true), index("own")]);

    assert_eq!(periods::obstacles(&layout(&[index("a"), index("b")]), &found), ["other", "ts", "u"]);
}
