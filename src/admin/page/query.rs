//! Which collections a request for the page asks for. Pure.

use url::form_urlencoded;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query {
    pub search: String,
    /// Counted from 1.
    pub page: usize,
}

impl Query {
    pub fn parse(query: &str) -> Self {
        let value = |wanted| form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == wanted);
        let page = value("page").and_then(|(_, page)| page.parse().ok()).unwrap_or(1);
        Query { search: value("q").map(|(_, search)| search.into_owned()).unwrap_or_default(), page: page.max(1) }
    }

    /// Whether `name` has every word of the search, whatever their case and the spaces in the name.
    pub fn matches(&self, name: &str) -> bool {
        let name: String = name.to_lowercase().split_whitespace().collect();
        self.search.to_lowercase().split_whitespace().all(|word| name.contains(word))
    }

    pub fn link_to(&self, page: usize) -> String {
        let mut link = form_urlencoded::Serializer::new(String::new());
        if !self.search.is_empty() {
            link.append_pair("q", &self.search);
        }
        format!("?{}", link.append_pair("page", &page.to_string()).finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn search_ignores_case_and_spaces() {
        for (query, name, expected) in [
            ("q=+APP.Events+", "app.events", true),
            ("q=page+views", "app.Page_Views", true),
            ("q=myevents", "app.my events", true),
            ("q=app+orders", "app.events", false),
            ("", "app.events", true),
        ] {
            assert_eq!(Query::parse(query).matches(name), expected, "{query}");
        }
    }

    #[test]
    fn link_keeps_the_search_and_an_odd_page_is_the_first() {
        let query = Query { search: "a&page=9 #".into(), page: 3 };
        assert_eq!(Query::parse(&query.link_to(3)[1..]), query);
        assert_eq!(["page=0", "page=-1", "page=x"].map(|query| Query::parse(query).page), [1; 3]);
    }
}
