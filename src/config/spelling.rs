//! Finding the name that was probably meant.

/// The candidate that `name` is most like, if it differs only by case, separators and a slip of the keyboard or two.
pub fn closest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |name: &str| name.to_lowercase().replace(['_', '-', ' '], "");
    let wanted = letters(name);
    let most_slips = (wanted.chars().count() / 4).min(2);
    let others = candidates.into_iter().filter(|candidate| *candidate != name);
    let ranked = others.map(|candidate| (strsim::osa_distance(&wanted, &letters(candidate)), candidate));
    ranked.filter(|(slips, _)| *slips <= most_slips).min().map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_allow_fewer_slips() {
        for (name, expected) in
            [("created_at", Some("createdAt")), ("craetedAt", Some("createdAt")), ("TS", Some("ts")), ("at", None)]
        {
            assert_eq!(closest(name, ["ts", "createdAt", "updatedAt"]), expected, "{name}");
        }
    }
}
