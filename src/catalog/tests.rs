use bson::Bson;

use super::*;

/// The value with every document's fields in the order of their names, which is all that may differ.
fn sorted(value: Bson) -> Bson {
    match value {
        Bson::Array(values) => values.into_iter().map(sorted).collect(),
        Bson::Document(fields) => {
            let mut fields: Vec<_> = fields.into_iter().map(|(name, value)| (name, sorted(value))).collect();
            fields.sort_by(|a, b| a.0.cmp(&b.0));
            Bson::Document(fields.into_iter().collect())
        }
        other => other,
    }
}

/// A proxy of 0.1.0 may share the catalog. It needs every field that it wrote, and erases any other.
#[test]
fn layouts_of_the_last_release_are_stored_again_as_they_were() {
    for line in include_str!("../../tests/fixtures/b7b8c79/layouts.jsonl").lines() {
        let stored: Document = serde_json::from_str(line).unwrap();
        let layout = decode(&RawDocumentBuf::try_from(&stored).unwrap(), &Snapshot::default()).unwrap();
        let again = Document::try_from(encode(&layout).unwrap()).unwrap();
        assert_eq!(sorted(again.into()), sorted(stored.into()));
    }
}
