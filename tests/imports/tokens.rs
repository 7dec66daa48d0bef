//! Just enough of Rust's syntax to find a file's imports.

/// The words, `::` and other punctuation of `source`, without comments, literals and what only tests compile.
pub fn tokens(source: &str) -> Vec<&str> {
    let (mut tokens, mut rest) = (Vec::new(), source.trim_start());
    while !rest.is_empty() {
        let (length, is_code) = first_token(rest);
        tokens.extend(is_code.then(|| &rest[..length]));
        rest = rest[length..].trim_start();
    }
    while let Some(start) = tokens.windows(5).position(|five| five == ["[", "cfg", "(", "test", ")"]) {
        tokens.drain(start..start + item_length(&tokens[start..]));
    }
    tokens
}

/// The length of the token that `text` starts with, and whether it is code.
fn first_token(text: &str) -> (usize, bool) {
    let through = |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
    let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    match text.as_bytes() {
        [b'/', b'/', ..] => (through(2, "\n"), false),
        [b'r', b'"', ..] => (through(2, "\""), false),
        [b'r', b'#', b'"', ..] => (through(3, "\"#"), false),
        [b'\'', b'\\', ..] => (through(3, "'"), false),
        [b'\'', _, b'\'', ..] => (3, false),
        [b'"', rest @ ..] => {
            let mut at = 0;
            while rest[at] != b'"' {
                at += if rest[at] == b'\\' { 2 } else { 1 };
            }
            (at + 2, false)
        }
        [b':', b':', ..] => (2, true),
        _ => (word.max(text.ceil_char_boundary(1)), true),
    }
}

/// How many of `tokens` the first item has: up to its semicolon, or the end of its block.
fn item_length(tokens: &[&str]) -> usize {
    let mut depth = 0;
    let is_last = |token: &&str| {
        depth += i32::from(*token == "{") - i32::from(*token == "}");
        depth <= 0 && matches!(*token, ";" | "}")
    };
    tokens.iter().position(is_last).map_or(tokens.len(), |last| last + 1)
}

/// Takes one path off `tokens`, or the several of a `use` tree, each with the name under which it would be imported.
pub fn take_paths(tokens: &mut &[&str], prefix: &[String]) -> Vec<(String, Vec<String>)> {
    let mut path = prefix.to_vec();
    while let [segment, "::", rest @ ..] = *tokens {
        path.push(segment.to_string());
        *tokens = rest;
    }
    let last = *tokens.split_off_first().expect("the end of a path");
    if last == "{" {
        let mut paths = Vec::new();
        while tokens[0] != "}" {
            paths.extend(take_paths(tokens, &path));
            *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
        }
        *tokens = &tokens[1..];
        return paths;
    }
    path.extend((last != "self").then(|| last.to_owned()));
    let name = match *tokens {
        ["as", name, rest @ ..] => {
            *tokens = rest;
            name.to_string()
        }
        _ => path[path.len() - 1].clone(),
    };
    vec![(name, path)]
}
