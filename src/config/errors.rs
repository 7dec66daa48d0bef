//! The TOML parser's errors, in the config's own terms. They never quote a line, which may hold a password.

use toml::{
    Spanned,
    de::{DeTable, DeValue, Error},
};

use super::spelling::closest;
use crate::model::Span;

/// The keys that take a length of time, or a table of them.
const LENGTHS_OF_TIME: [&str; 6] =
    ["retention", "period", "lease", "max_clock_skew", "stream_interval", "index_retention"];

/// What people write for a key, knowing it from MongoDB or from other tools.
const SYNONYMS: [(&str, &[&str]); 4] = [
    ("retention", &["ttl", "expireAfterSeconds", "expire_after", "keep"]),
    ("time_field", &["field", "timestamp"]),
    ("namespace", &["ns", "db", "database", "collection"]),
    ("upstream", &["uri", "connection_string"]),
];

/// Says whether the top level, or else a rule, has a key.
pub struct Levels {
    pub is_top_level_key: fn(&str) -> bool,
    pub is_rule_key: fn(&str) -> bool,
}

pub fn explain(text: &str, error: &Error, levels: Levels) -> String {
    let (mut offset, message) = (error.span().map_or(0, |span| span.start), error.message());
    let cause = match DeTable::parse(text) {
        Ok(table) => {
            let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
            match place_in_rule(root.get_ref(), message) {
                Some(place) => {
                    offset = place;
                    message.to_owned()
                }
                None => {
                    let found = find(&root, offset, &mut Vec::new());
                    found.and_then(|(keys, value)| misused(&keys, value, message, levels)).unwrap_or(message.into())
                }
            }
        }
        Err(_) => malformed(text.lines().nth(line_of(text, offset)).unwrap_or_default(), message),
    };
    format!("line {}: {cause}", line_of(text, offset) + 1)
}

/// Counted from zero.
fn line_of(text: &str, offset: usize) -> usize {
    text.get(..offset).unwrap_or_default().matches('\n').count()
}

/// For the message of a rule's own checks, which the parser places at the first rule: where the key is that it names.
fn place_in_rule(root: &DeValue, message: &str) -> Option<usize> {
    root.get("collection")?.get_ref().as_array()?.iter().find_map(|rule| {
        let namespace = rule.get_ref().get("namespace")?.get_ref().as_str()?;
        let cause = message.strip_prefix(&format!("in the rule for \"{namespace}\": "))?;
        let mut named = cause.split('`').skip(1).step_by(2).filter_map(|key| key.split(['.', ' ']).next());
        Some(named.find_map(|key| rule.get_ref().get(key)).unwrap_or(rule).span().start)
    })
}

/// The innermost value that is at `offset`, or whose key is, with the keys that lead to it.
fn find<'a>(
    value: &'a Spanned<DeValue<'a>>,
    offset: usize,
    keys: &mut Vec<&'a str>,
) -> Option<(Vec<&'a str>, &'a DeValue<'a>)> {
    for (key, inner) in value.get_ref().as_table().into_iter().flatten() {
        keys.push(key.get_ref());
        let found = find(inner, offset, keys);
        let found = found.or_else(|| key.span().contains(&offset).then(|| (keys.clone(), inner.get_ref())));
        keys.pop();
        if found.is_some() {
            return found;
        }
    }
    let mut elements = value.get_ref().as_array().into_iter().flat_map(|array| array.iter());
    let found = elements.find_map(|element| find(element, offset, keys));
    found.or_else(|| value.span().contains(&offset).then(|| (keys.clone(), value.get_ref())))
}

/// For a file that is TOML, but has a key or a value that the config does not take.
fn misused(keys: &[&str], value: &DeValue, message: &str, levels: Levels) -> Option<String> {
    let key = *keys.last()?;
    let quoted = || message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field") {
        return Some(unknown(keys, &quoted().skip(1).collect::<Vec<_>>(), levels));
    }
    if message.starts_with("missing field") {
        let table = if key == "collection" { "[[collection]]".to_owned() } else { format!("`{key}`") };
        return Some(format!("{table} needs the key `{}`", quoted().next()?));
    }
    if message.starts_with("unknown variant") {
        let choices: Vec<_> = quoted().skip(1).map(|choice| format!("\"{choice}\"")).collect();
        return Some(format!("`{key}` must be one of {}", choices.join(", ")));
    }
    let expected = match message.rsplit_once(", expected ") {
        Some((_, expected)) if message.starts_with("invalid ") => expected,
        _ if message.starts_with("wanted string") => "a string",
        _ => return None,
    };
    let is_length = keys.iter().rev().take(2).any(|key| LENGTHS_OF_TIME.contains(key));
    let wanted = match (key, expected) {
        ("collection", _) => return Some("each rule starts with [[collection]], in double brackets".into()),
        ("max_size", _) => "a size with a unit, in quotes, such as \"50GB\"".into(),
        ("archive", _) => "a table, such as { url = \"s3://bucket/prefix\" }".into(),
        ("retention_for", _) => "a list, such as [{ match = { level = \"error\" }, retention = \"90d\" }]".into(),
        ("index_retention", _) => "a table of index names, such as { user_1 = \"7d\" }".into(),
        _ if keys.contains(&"index_retention") && value.is_table() => {
            return Some(
                "the name of an index needs quotes if it has a dot, as in { \"meta.user_1\" = \"7d\" }".into(),
            );
        }
        (_, "a string") if is_length => length_of_time(value),
        (_, "a string" | "path string") => "text in quotes".into(),
        (_, "a boolean") => "true or false, without quotes".into(),
        (_, "a sequence") => "a list in square brackets".into(),
        (_, "a map") => "a table in braces".into(),
        (_, "u16") => "port numbers from 1 to 65535, without quotes".into(),
        (_, "usize" | "u64") => "a whole number from 0 up, without quotes".into(),
        (_, "a nonzero u32") => "a whole number from 1 up, without quotes".into(),
        _ if expected.starts_with("struct") => "a table in braces".into(),
        _ => expected.to_owned(),
    };
    Some(format!("`{key}` must be {wanted}"))
}

fn length_of_time(value: &DeValue) -> String {
    let example = match value.as_integer().and_then(|number| number.to_string().parse::<i64>().ok()) {
        // So large a number is probably an `expireAfterSeconds`.
        Some(seconds @ 600..) => format!("; for {seconds} seconds, write \"{}\"", Span::Seconds(seconds)),
        Some(number @ 0..) => format!(", such as \"{number}s\" or \"{number}d\""),
        _ => ", such as \"30d\"".into(),
    };
    format!("a number with a unit, in quotes{example}")
}

/// `known` are the keys of the table that has the unknown one.
fn unknown(keys: &[&str], known: &[&str], levels: Levels) -> String {
    let key = keys.last().copied().unwrap_or_default();
    let synonym = SYNONYMS.iter().find(|(ours, theirs)| known.contains(ours) && theirs.contains(&key));
    match closest(key, known.iter().copied()).or(synonym.map(|(ours, _)| *ours)) {
        Some(meant) => format!("unknown key `{key}`; did you mean `{meant}`?"),
        None if keys.len() > 1 && (levels.is_top_level_key)(key) => {
            format!("`{key}` is not a key of a rule; move it above the first [[collection]]")
        }
        None if keys.len() != 2 && (levels.is_rule_key)(key) => {
            format!("`{key}` is a key of a rule; move it directly below a [[collection]] line")
        }
        None => format!("unknown key `{key}`; the keys here are {}", known.join(", ")),
    }
}

/// For a `line` that is not TOML.
fn malformed(line: &str, message: &str) -> String {
    let (key, value) = line.split_once('=').map_or((line.trim(), ""), |(key, value)| (key.trim(), value.trim()));
    let is_plain_key = key.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
    let is_unquoted = !value.is_empty() && !value.contains(['"', '\'', '[', '{']);
    match line.chars().find_map(pasted_character) {
        Some(what) => format!("it has {what}, which TOML does not allow"),
        None if message.starts_with("duplicate key") && is_plain_key => {
            format!("`{key}` is set twice; remove one, or start another rule with [[collection]]")
        }
        None if message.starts_with("duplicate key") && key.starts_with("[collection]") => {
            "each rule starts with [[collection]], in double brackets".into()
        }
        None if is_plain_key && is_unquoted => {
            format!("the value of `{key}` needs double quotes, unless it is true, false or a whole number")
        }
        None if value.is_empty() && !key.starts_with('[') => "write key = value, or start a comment with #".into(),
        None if message.starts_with("invalid unquoted key") && line.contains('$') => {
            "an operator needs quotes, as in { \"$gte\" = 500 }".into()
        }
        None if message.starts_with("missing assignment") && line.contains(':') => {
            "a table has = where JSON has a colon, as in { level = \"error\" }".into()
        }
        None => format!("this is not TOML: {message}"),
    }
}

/// The name of a character that comes along with text copied from a page, and that TOML refuses.
fn pasted_character(character: char) -> Option<&'static str> {
    match character {
        '`' => Some("a backtick, as of a code fence"),
        '‘' | '’' | '“' | '”' => Some("a curly quote"),
        '\u{200b}' => Some("a zero-width space"),
        _ => (character.is_whitespace() && !character.is_ascii()).then_some("a non-breaking or other special space"),
    }
}
