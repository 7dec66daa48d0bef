//! Mutated messages through every parser of ours, and through the routing that reads what they give.
//!
//! `FUZZ_SEED=7 FUZZ_CASES=10000000 cargo test --lib fuzz`

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    Change, Routing, Selector, Stamp,
    pipeline::{Sources, hoisted, split},
    stream,
};
use crate::{
    array,
    config::Config,
    doc,
    model::{Layout, Namespace, Template},
    upstream::Request,
    value::{Date, Doc, DocBuf, TimeFormat, Value, compare, path, write_canonical},
    wire::{Compressor, Message, encode_request, frame_length},
};

const CONFIG: &str = "upstream = 'mongodb://127.0.0.1'\n[[collection]]\nnamespace = 'd.c'\ntime_field = 'ts'\n\
    retention = '30 days'\nplacement = 'time'\nname = '{collection}_{value}_%Y-%m-%d'\nsplit_by = { field = 'k', values = ['a'] }\n";

fn seeds() -> Vec<Vec<u8>> {
    let filter = doc! { "_id": doc! { "$in": array![1, "a", 2.5] }, "$or": array![doc! { "ts": doc! { "$gt": Date(5) } }], "k": "a" };
    let stored = doc! { "_id": bson::oid::ObjectId::new(), "ts": array!["2015-01-01T10:00:00.5+05:30", Date(1)], "a": array![doc! { "b": 1_i64 }] };
    let lookup = doc! { "$lookup": doc! { "from": "c", "localField": "a", "foreignField": "b", "as": "x", "pipeline": array![doc! { "$limit": 1 }] } };
    let group = doc! { "$group": doc! { "_id": "$k", "n": doc! { "$avg": "$n" } } };
    let stages =
        array![doc! { "$match": &filter }, lookup, doc! { "$sort": doc! { "ts": -1 } }, doc! { "$skip": 3 }, group];
    let update =
        doc! { "q": &filter, "u": doc! { "$set": doc! { "a.0.b": 1, "ts": Date(2) }, "$rename": doc! { "x": "ts" } } };
    let plain = [
        encode_request(doc! { "aggregate": "c", "pipeline": stages, "$db": "d" }.as_doc(), None),
        encode_request(
            doc! { "update": "c", "$db": "d" }.as_doc(),
            Some(("updates", &[update.as_doc(), stored.as_doc()])),
        ),
    ];
    let packed =
        [Compressor::Snappy, Compressor::Zlib, Compressor::Zstd].map(|compressor| compressor.pack(&plain[1]).unwrap());
    plain.iter().cycle().take(8).cloned().chain(packed).collect()
}

fn mutate(dice: &mut StdRng, bytes: &mut Vec<u8>) {
    for _ in 0..dice.random_range(1..4) {
        let (at, other) = (dice.random_range(0..bytes.len()), dice.random_range(0..bytes.len()));
        match dice.random_range(0..8) {
            0 => bytes.truncate(at.max(16)),
            1 => bytes.insert(at, bytes[other]),
            2 | 3 => bytes[at] = bytes[other],
            // A type, or a small length.
            4 | 5 => bytes[at] = dice.random_range(0..20),
            _ => bytes[at] = dice.random(),
        }
    }
}

/// Reads `doc` in every way, and then what is inside it.
fn exercise(routing: &Routing, doc: Doc) {
    let (layout, stages) = (&routing.layout, doc.docs().collect::<Vec<_>>());
    routing.candidates(&Selector::new(layout, doc, None));
    routing.target_of(doc);
    routing.is_live(layout.open(), doc);
    path::index_keys(doc, &[b"a.b", b"a.0"]);
    split(&hoisted(&stages), false, &crate::upstream::Capabilities::replica_set()).ok();
    Sources { rolling: [("c".to_owned(), routing.clone())].into(), ..Sources::default() }
        .rewrite(
            "c",
            &stages,
            super::Context { can: &crate::upstream::Capabilities::replica_set(), in_transaction: false },
        )
        .ok();
    stream::logical(doc, |_, _| Some("c"));
    Stamp::of(&layout.rule, 0).map(|stamp| stamp.statement(doc, "u"));
    for value in doc.values() {
        assert_eq!(compare(value, doc.into()), compare(doc.into(), value).reverse(), "{doc}");
        write_canonical(value, &mut |_| {});
        for format in [TimeFormat::EpochS, TimeFormat::EpochMs, TimeFormat::Iso8601] {
            format.read(value);
        }
        value.as_str().map(|name| layout.slot_named(name));
        Change::of_update(value).map(|change| change.upserted_by(doc, &["ts", "a.b"]));
    }
    doc.values().filter_map(Value::nested).for_each(|inner| exercise(routing, inner));
}

#[test]
fn no_message_or_config_causes_a_panic() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (mut dice, cases, seeds) =
        (StdRng::seed_from_u64(setting("FUZZ_SEED", 1)), setting("FUZZ_CASES", 20_000), seeds());
    let namespace = Namespace::new("d", "c");
    let rule = Config::parse(CONFIG, |_| None).unwrap().rules.find(&namespace).unwrap().clone();
    let template = Template::new(DocBuf::new(), vec![doc! { "name": "u", "key": doc! { "a.b": 1 }, "unique": true }]);
    let routing = Routing::new(Layout::new(namespace, rule, template, 200).into(), 1 << 40);

    let mut valid = 0;
    for case in 0..cases {
        if case % 50 == 0 {
            let mut text = CONFIG.as_bytes().to_vec();
            mutate(&mut dice, &mut text);
            Config::parse(&String::from_utf8_lossy(&text), |_| None).ok();
        }
        let mut frame = seeds[dice.random_range(0..seeds.len())].clone();
        mutate(&mut dice, &mut frame);
        frame_length(&frame).ok();
        let Ok((frame, _)) = Compressor::unpack(frame.into()) else { continue };
        let Ok(message) = Message::parse(&frame) else { continue };
        Request::new(&message).arguments(&[]);
        if message.is_valid() {
            valid += 1;
            assert!(Message::parse(&message.with_body(message.body)).is_ok_and(|again| again.body == message.body));
            message
                .documents("updates")
                .into_iter()
                .flatten()
                .chain([message.body])
                .for_each(|doc| exercise(&routing, doc));
        }
    }
    assert!(valid > cases / 20, "only {valid} of {cases} messages got past the first parser");
}
