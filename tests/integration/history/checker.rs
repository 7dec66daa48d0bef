//! Judges a history. Clients retry each write that allows it until they know its outcome, so the checks are exact.

use std::collections::BTreeMap;
use std::fmt;

use super::event::{Event, Outcome, RETENTION};
use crate::fixture::SECOND;

/// The contract allows the proxy's clock to be 100 ms off.
const CLOCK_ERROR: i64 = 100;

/// A request has stalled if it was unanswered through so many seconds in which nothing failed and others were served.
/// A slow machine slows all requests, so its seconds do not count.
const STALL_SECONDS: usize = 8;
/// Others were served in a second if so many requests began and ended in it.
const SERVED: usize = 20;

#[derive(Debug)]
pub enum Violation {
    /// An answer that the rest of the history rules out.
    Wrong(&'static str, Vec<Event>),
    Failed(String),
    Stalled(Event),
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wrong(what, evidence) => write!(f, "{what}: {evidence:?}"),
            Self::Failed(what) => write!(f, "a request failed {what}"),
            Self::Stalled(event) => write!(f, "a request stalled while others were served: {event:?}"),
        }
    }
}

fn wrong(what: &'static str, evidence: &[&Event]) -> Violation {
    Violation::Wrong(what, evidence.iter().map(|&event| event.clone()).collect())
}

pub fn check(history: &[Event]) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut counters = BTreeMap::<_, Vec<_>>::new();
    let mut slots = BTreeMap::<_, Vec<_>>::new();
    for event in history {
        match event.outcome {
            Outcome::Incremented { counter, .. } | Outcome::ReadCounter { counter, .. } => {
                counters.entry(counter).or_default().push(event);
            }
            Outcome::Claimed { slot, .. } | Outcome::ReadClaim { slot, .. } => {
                slots.entry(slot).or_default().push(event)
            }
            Outcome::Marked { targets, matched, ref copies } => {
                violations.extend(fault_of_mark(targets, matched, copies).map(|what| wrong(what, &[event])));
            }
            Outcome::Fault => {}
            Outcome::Failed(ref what) => violations.push(Violation::Failed(format!("at {}: {what}", event.ended))),
        }
    }
    violations.extend(counters.values().filter_map(|events| check_counter(events).err()));
    violations.extend(slots.iter().filter_map(|(&slot, events)| check_slot(slot, events).err()));
    violations.extend(stalls(history).cloned().map(Violation::Stalled));
    violations
}

fn fault_of_mark(targets: i64, matched: Option<i64>, copies: &[usize]) -> Option<&'static str> {
    match matched {
        _ if copies.len() as i64 != targets => Some("a read of counters missed or repeated one"),
        _ if copies.iter().any(|copies| *copies > 1) => Some("a write of several counters changed one twice"),
        Some(_) if copies.contains(&0) => Some("a write of several counters missed one"),
        Some(matched) if matched != targets => Some("a write of several counters miscounted them"),
        _ => None,
    }
}

fn stalls(history: &[Event]) -> impl Iterator<Item = &Event> {
    let (faults, requests): (Vec<_>, Vec<_>) =
        history.iter().partition(|event| matches!(event.outcome, Outcome::Fault));
    let mut served = BTreeMap::<_, usize>::new();
    for request in requests.iter().filter(|request| request.began / SECOND == request.ended / SECOND) {
        *served.entry(request.began / SECOND).or_default() += 1;
    }
    let is_faulty =
        |second: &i64| faults.iter().any(|fault| (fault.began / SECOND..=fault.ended / SECOND).contains(second));
    served.retain(|second, count| *count >= SERVED && !is_faulty(second));
    requests.into_iter().filter(move |request| {
        let seconds = request.began / SECOND + 1..request.ended / SECOND;
        seconds.filter(|second| served.contains_key(second)).count() >= STALL_SECONDS
    })
}

/// A counter is linearizable if its increments returned 1, 2, 3 and so on, and every event saw a
/// value that the counter can have had while that event ran.
fn check_counter(events: &[&Event]) -> Result<(), Violation> {
    let mut increments = Vec::new();
    let mut sightings = Vec::new();
    for &event in events {
        match &event.outcome {
            &Outcome::Incremented { value: Some(value), .. } => increments.push((value, event)),
            Outcome::ReadCounter { values, .. } if values.len() == 1 => sightings.push((values[0], event)),
            Outcome::ReadCounter { values, .. } if values.len() > 1 => {
                return Err(wrong("a counter exists twice", &[event]));
            }
            _ => return Err(wrong("a live counter was missed", &[event])),
        }
    }
    increments.sort_by_key(|&(value, _)| value);
    if let Some((_, (_, event))) = (1..).zip(&increments).find(|(expected, (value, _))| value != expected) {
        return Err(wrong("an increment was lost or doubled", &[event]));
    }
    let making = |value: i64| increments.get(usize::try_from(value - 1).ok()?).map(|&(_, event)| event);
    for &(value, event) in sightings.iter().chain(&increments) {
        if value > 0 && making(value).is_none_or(|increment| increment.began > event.ended) {
            return Err(wrong("a counter shows an increment that nobody made", &[event]));
        }
        if let Some(next) = making(value + 1).filter(|next| next.ended < event.began) {
            return Err(wrong("an acknowledged increment was not seen", &[event, next]));
        }
    }
    Ok(())
}

/// While a slot lives it has one winner at most, whom every later reader sees. Then nobody does.
fn check_slot(slot: i64, events: &[&Event]) -> Result<(), Violation> {
    let expiry = slot + RETENTION;
    let alive = |event: &Event| event.ended < expiry - CLOCK_ERROR;
    let dead = |event: &Event| event.began > expiry + CLOCK_ERROR;
    let wins = events.iter().filter_map(|&event| match event.outcome {
        Outcome::Claimed { token, won: true, .. } => Some((token, event)),
        _ => None,
    });
    let wins: Vec<_> = wins.collect();
    let sure_wins: Vec<_> = wins.iter().map(|&(_, win)| win).filter(|win| alive(win)).collect();
    if sure_wins.len() > 1 {
        return Err(wrong("a key was stored twice", &sure_wins));
    }
    for &event in events {
        let mut wins_so_far = wins.iter().filter(|(_, win)| win.began <= event.ended);
        let fault = match &event.outcome {
            Outcome::Claimed { won: false, .. } if dead(event) => "an expired document blocked its key",
            Outcome::Claimed { won: false, .. } if wins_so_far.next().is_none() => "a key that nobody held was refused",
            Outcome::ReadClaim { tokens, .. } => match tokens[..] {
                [] if alive(event) && wins.iter().any(|(_, win)| win.ended < event.began) => {
                    "a live document was missed"
                }
                [_] if dead(event) => "an expired document was seen",
                [seen] if !wins_so_far.any(|&(token, _)| token == seen) => "a refused write was seen",
                [_, _, ..] => "a key exists twice",
                _ => continue,
            },
            _ => continue,
        };
        let evidence: Vec<_> = [event].into_iter().chain(wins.iter().map(|&(_, win)| win)).collect();
        return Err(wrong(fault, &evidence));
    }
    Ok(())
}

#[test]
fn each_kind_of_wrong_answer_is_named() {
    let at = |began, outcome| Event { began, ended: began + 1, outcome };
    let increment = |began, value| at(began, Outcome::Incremented { counter: 0, value });
    let count = |began, values: &[i64]| at(began, Outcome::ReadCounter { counter: 0, values: values.into() });
    let claim = |began, token, won| at(began, Outcome::Claimed { slot: 0, token, won });
    let read = |began, tokens: &[i64]| at(began, Outcome::ReadClaim { slot: 0, tokens: tokens.into() });
    let mark = |matched, copies: &[usize]| at(30, Outcome::Marked { targets: 2, matched, copies: copies.into() });
    let late = 2 * RETENTION;

    let sound = [
        increment(10, Some(1)),
        count(10, &[0]),
        count(20, &[1]),
        claim(10, 1, true),
        claim(10, 2, false),
        read(20, &[1]),
        claim(late, 3, true),
        mark(Some(2), &[1, 1]),
        mark(None, &[1, 0]),
    ];
    assert!(check(&sound).is_empty());
    for (addition, expected) in [
        (increment(30, Some(1)), "an increment was lost or doubled"),
        (increment(30, Some(3)), "an increment was lost or doubled"),
        (increment(30, None), "a live counter was missed"),
        (count(30, &[1, 1]), "a counter exists twice"),
        (count(30, &[0]), "an acknowledged increment was not seen"),
        (count(30, &[2]), "a counter shows an increment that nobody made"),
        (claim(30, 4, true), "a key was stored twice"),
        (claim(0, 4, false), "a key that nobody held was refused"),
        (claim(late, 4, false), "an expired document blocked its key"),
        (read(30, &[]), "a live document was missed"),
        (read(30, &[2]), "a refused write was seen"),
        (read(30, &[1, 2]), "a key exists twice"),
        (read(late, &[1]), "an expired document was seen"),
        (mark(Some(2), &[1]), "a read of counters missed or repeated one"),
        (mark(None, &[2, 0]), "a write of several counters changed one twice"),
        (mark(Some(2), &[1, 0]), "a write of several counters missed one"),
        (mark(Some(1), &[1, 1]), "a write of several counters miscounted them"),
    ] {
        let violations = check(&[&sound[..], &[addition]].concat());
        assert!(
            matches!(violations[..], [Violation::Wrong(what, _)] if what == expected),
            "{expected}: {violations:?}"
        );
    }
}

#[test]
fn slow_request_is_a_stall_only_while_others_are_served_and_nothing_fails() {
    let read = |began, ended| Event { began, ended, outcome: Outcome::ReadCounter { counter: 0, values: vec![0] } };
    let fault = Event { began: 2 * SECOND, ended: 5 * SECOND, outcome: Outcome::Fault };
    for (pause_of_others, fault, is_stall) in [(10, None, true), (100, None, false), (10, Some(fault), false)] {
        let others = (0..10 * SECOND).step_by(pause_of_others).map(|began| read(began, began + 1));
        let history: Vec<_> = others.chain([read(0, 10 * SECOND)]).chain(fault).collect();
        assert_eq!(matches!(check(&history)[..], [Violation::Stalled(_)]), is_stall);
    }
}
