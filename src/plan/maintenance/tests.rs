use std::time::{Duration, Instant};

use super::*;
use crate::{
    model::{Carry, Contents, Delay, DelayCause, ProxyId, Span, testing::*},
    value::DAY,
};

type Edit = fn(&mut Layout);

fn at(now: Millis) -> Now {
    Now { now, doubt: None }
}

/// Periods `p0` to `p2`, of which the last is open, under a retention of 30 days.
fn three_days(edit: Edit) -> Layout {
    let mut layout = layout("", Vec::new(), 3);
    edit(&mut layout);
    layout
}

fn list_next(layout: &mut Layout) {
    layout.list_next(Period::new("p3".into(), None, Some(day(3))));
}

fn retire_first(layout: &mut Layout) {
    layout.edit_periods(|periods| drop(periods.remove(0)));
    layout.retire("p0", None, Contents::All, Some(noon(31)));
}

fn steps(layout: &Layout, now: Millis) -> Vec<Step> {
    plan(layout, &Requested::default(), &at(now)).steps
}

#[test]
fn layout_and_time_decide_the_next_step() {
    let review = |name: &str| Some(Step::Review(name.into()));
    let cases: [(&str, Edit, i64, Option<Step>); 14] = [
        ("nothing has expired", |_| {}, 30, None),
        ("the first period has", |_| {}, 31, review("p0")),
        ("a roll has begun", list_next, 31, Some(Step::Switch)),
        ("it has switched", |layout| (list_next(layout), layout.switch(0)).1, 31, Some(Step::Lift("p2".into()))),
        (
            "a zone is missing",
            |layout| layout.edit("p1", |period| period.zone = None),
            31,
            Some(Step::Measure("p1".into())),
        ),
        ("paused", |layout| layout.paused = true, 31, None),
        ("a longer retention waits", |layout| layout.next_rule = Some(rule("")), 31, Some(Step::Prepare(day(2)))),
        ("indexes change", Layout::alter, 31, Some(Step::Conform)),
        ("an unroll was cut short", |layout| layout.unroll = Unroll::Frozen(None), 31, Some(Step::Unfreeze)),
        ("an owner may be dead", |layout| layout.owner = Some(ProxyId::new()), 30, Some(Step::Release)),
        ("reviewed lately", |layout| layout.edit("p0", |period| period.review_at = Some(noon(32))), 31, None),
        (
            "a review far ahead",
            |layout| layout.edit("p0", |period| period.review_at = Some(noon(400))),
            31,
            review("p0"),
        ),
        (
            "it outlasts a shorter `period`",
            |layout| layout.rule = rule("period = '1h'"),
            2,
            Some(Step::Prepare(Span::Seconds(3600).slot(noon(2)).unwrap())),
        ),
        ("the open period lies ahead", |_| {}, 0, Some(Step::Prepare(day(0)))),
    ];
    for (case, edit, today, expected) in cases {
        assert_eq!(steps(&three_days(edit), noon(today)).into_iter().next(), expected, "{case}");
    }
}

#[test]
fn retired_period_is_dropped_unless_it_waits_for_an_archive_or_a_pause() {
    let mut layout = three_days(retire_first);
    assert_eq!(steps(&layout, noon(31)), [Step::Drop(layout.retired[0].clone())]);
    layout.retired[0].unarchived = true;
    assert_eq!(
        plan(&layout, &Requested::default(), &at(noon(31))),
        Plan { steps: vec![], obstacles: vec![Obstacle::Archive(1)] }
    );
    (layout.retired[0].unarchived, layout.paused) = (false, true);
    assert_eq!(
        plan(&layout, &Requested::default(), &at(noon(31))),
        Plan { steps: vec![], obstacles: vec![Obstacle::Paused] }
    );
}

#[test]
fn delayed_roll_is_not_overtaken_by_a_review_of_the_open_period() {
    let mut layout = layout("retention = '0s'", Vec::new(), 1);
    list_next(&mut layout);
    layout.fencing = false;
    assert_eq!(steps(&layout, noon(9)), [Step::Switch]);
}

#[test]
fn several_open_or_next_periods_are_closed_but_for_the_last() {
    let mut layout = three_days(|_| {});
    layout.edit_periods(|periods| periods.extend((3..5).map(|at| Period::new(format!("p{at}"), None, Some(day(at))))));
    (5..7).for_each(|at| layout.list_next(Period::new(format!("p{at}"), None, Some(day(at)))));

    let closed: Vec<_> = layout.periods.iter().filter(|period| period.is_closed()).map(|period| &period.name).collect();
    assert_eq!(closed, ["p0", "p1", "p2", "p3", "p5"]);
    assert_eq!((layout.open().name.as_str(), layout.next().unwrap().name.as_str()), ("p4", "p6"));
}

#[test]
fn doubtful_clock_stops_destruction_but_not_the_rolls_that_writes_ask_for() {
    let doubtful = Now { now: noon(400), doubt: Some("it jumped".into()) };
    let requested = Requested { rolls: [day(400)].into(), ..Requested::default() };
    let planned = plan(&three_days(retire_first), &requested, &doubtful);
    assert_eq!(planned.steps, [Step::Prepare(day(400))]);
    assert_eq!(planned.obstacles[0], Obstacle::DoubtfulClock("it jumped".into()));
}

#[test]
fn expired_open_period_is_closed_as_soon_as_there_is_room_and_else_swept() {
    let (mut layout, now) = (layout("", Vec::new(), 1), noon(40));
    assert_eq!(Review::of(&layout, layout.open(), now), Review::Close(day(10)));

    layout.rule.max_periods = 3;
    layout.retire("old", None, Contents::All, None);
    layout.retired[0].unarchived = true;
    assert_eq!(steps(&layout, now), []);
    layout.retired.clear();
    assert_eq!(steps(&layout, now), [Step::Review("p0".into())]);

    layout.rule.max_periods = 2;
    assert_eq!(Review::of(&layout, layout.open(), now), Review::Sweep);
}

#[test]
fn survivors_are_copied_only_out_of_a_closed_period() {
    let kind = |keys: &str, name: &str, today: i64| {
        let layout = layout(keys, Vec::new(), 3);
        match Review::of(&layout, layout.period(name).unwrap(), noon(today)) {
            Review::Retire { patience } => format!("wait until day {} at most", patience / DAY),
            other => format!("{other:?}"),
        }
    };
    assert_eq!([31, 70].map(|today| kind("", "p0", today)), ["wait until day 63 at most"; 2]);
    assert_eq!(kind("retention_for = [{ match.n = 1, retention = '7d' }]", "p0", 9), "wait until day 40 at most");
    assert_eq!(kind("retention = 'forever'", "p0", 31), "RetireIfExpired");
    assert_eq!(kind("placement = 'time'", "p0", 31), "RetireIfExpired");
    assert_eq!(kind("placement = 'time'", "events", 31), "Sweep");
}

#[test]
fn delay_is_an_obstacle_once_it_has_lasted_and_until_it_is_forgotten() {
    let mut layout = three_days(|_| {});
    layout.delay = Some(Delay::after(None, DelayCause::Transactions, noon(2)));
    let obstacles = |after: Millis| plan(&layout, &Requested::default(), &at(noon(2) + after)).obstacles;
    assert_eq!(
        [1000, 6000, 11_000].map(obstacles),
        [vec![], vec![Obstacle::Delayed(DelayCause::Transactions)], vec![]]
    );
}

#[test]
fn step_that_was_delayed_lets_others_go_first_until_its_pause_has_passed() {
    let (layout, clock, start) = (three_days(|_| {}), at(noon(31)), Instant::now());
    let mut schedule = Schedule::default();
    schedule.requested(&layout).rolls.insert(day(31));
    let roll = schedule.next_step(&layout, &clock, start).unwrap();
    assert_eq!(roll, Step::Prepare(day(31)));

    schedule.delayed(&roll, DelayCause::SlowProxy, start);
    assert_eq!(schedule.next_step(&layout, &clock, start), Some(Step::Review("p0".into())));
    assert_eq!(
        (schedule.delay(), schedule.roll_patience(&layout, ProxyId::new(), Duration::ZERO)),
        (Some(DelayCause::SlowProxy), Duration::ZERO)
    );
    assert_eq!(schedule.next_step(&layout, &clock, start + Duration::from_secs(1)), Some(roll));
}

#[test]
fn limit_of_periods_is_blamed_on_retired_ones_only_if_dropping_them_makes_room() {
    let obstacles = |max_periods| {
        let mut layout = three_days(|layout| layout.retire("old", None, Contents::All, None));
        layout.rule.max_periods = max_periods;
        plan(&layout, &Requested::default(), &at(noon(2))).obstacles
    };
    assert_eq!([4, 5, 6].map(obstacles), [vec![Obstacle::PeriodLimit], vec![Obstacle::FullOfRetired(1)], vec![]]);
}

#[test]
fn steps_beside_index_builds_leave_the_base_and_reserved_collections_alone() {
    let beside = |layout: &Layout, today| {
        beside_builds(layout, &Requested { rolls: [day(today)].into(), ..Requested::default() }, &at(noon(today)))
    };
    let mut altered = three_days(Layout::alter);
    altered.retired.push(Retired::reserved("keys"));
    assert_eq!(beside(&altered, 31), [Step::Prepare(day(31)), Step::Review("p0".into())]);
    list_next(&mut altered);
    assert_eq!(beside(&altered, 31), [Step::Switch]);

    let mut base_only = layout("", Vec::new(), 0);
    base_only.alter();
    assert_eq!(beside(&base_only, 31), []);
}

#[test]
fn roll_is_passed_on_once_to_a_proxy_that_builds_indexes() {
    let (mut layout, mut schedule) = (three_days(|_| {}), Schedule::default());
    schedule.requested(&layout).rolls.insert(day(3));
    assert_eq!(schedule.roll_to_pass_on(&layout), None);

    layout.alter();
    layout.wanted_roll = schedule.roll_to_pass_on(&layout);
    assert_eq!(schedule.roll_to_pass_on(&layout), None);
    assert_eq!(beside_builds(&layout, &Requested::default(), &at(noon(3))), [Step::Prepare(day(3))]);
}

#[test]
fn other_periods_expire_while_one_is_carried() {
    let layout = three_days(|layout| {
        let into = Period::new("kept".into(), None, None);
        layout.carry = Some(Carry { proxy: ProxyId::new(), from: vec!["p0".into()], into, at: noon(31) });
    });
    assert_eq!(plan(&layout, &Requested::default(), &at(noon(32))).steps, [Step::Review("p1".into())]);
}

#[test]
fn period_that_had_expired_under_former_classes_is_reviewed_under_a_rule_that_keeps_all() {
    for (day, expected) in [(7, vec![]), (8, vec![Step::Review("p0".into())])] {
        let mut layout = layout("retention_for = [{ match.n = 1, retention = '7d' }]", Vec::new(), 3);
        layout.lengthen(rule("retention = 'forever'"), noon(day));
        layout.altering = None;
        assert_eq!(plan(&layout, &Requested::default(), &at(noon(99))).steps, expected);
    }
}
