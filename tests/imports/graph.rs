//! Which file of a crate imports from which.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::tokens::{take_paths, tokens};

/// The segments of a path. Those of the crate's own modules start with `crate`.
pub type Name = Vec<String>;

#[derive(Default)]
struct Module {
    /// What each name that a `use` brings in stands for.
    aliases: BTreeMap<String, Name>,
    /// The paths that its code depends on. A mere re-export is not among them.
    paths: Vec<Name>,
}

#[derive(Default)]
pub struct Graph(BTreeMap<Name, Module>);

impl Graph {
    pub fn of_crate(root: &Path) -> Self {
        let mut graph = Graph::default();
        graph.read(vec!["crate".into()], root, root.parent().unwrap());
        graph
    }

    /// Adds the module in `file`, and its submodules, which lie in `directory`.
    fn read(&mut self, name: Name, file: &Path, directory: &Path) {
        // A module with a `#[path]` is not found. It lies outside the tree, and imports nothing from it.
        let source = fs::read_to_string(file).unwrap_or_default();
        let (all, mut module) = (tokens(&source), Module::default());
        let mut rest = &all[..];
        while !rest.is_empty() {
            match rest {
                ["mod", child, ";", after @ ..] => {
                    let directory = directory.join(child);
                    let file =
                        if directory.is_dir() { directory.join("mod.rs") } else { directory.with_extension("rs") };
                    self.read([&name[..], &[child.to_string()]].concat(), &file, &directory);
                    rest = after;
                }
                ["pub" | ")", "use", after @ ..] => {
                    rest = after;
                    let exports = take_paths(&mut rest, &[]);
                    let used =
                        exports.iter().filter(|(alias, _)| all.iter().filter(|token| *token == alias).count() > 1);
                    module.paths.extend(
                        used.filter(|(alias, path)| !path[..path.len() - 1].contains(alias))
                            .map(|(_, path)| path.clone()),
                    );
                    module.aliases.extend(exports);
                }
                ["use", after @ ..] => {
                    rest = after;
                    let imports = take_paths(&mut rest, &[]);
                    module.paths.extend(imports.iter().map(|(_, path)| path.clone()));
                    module.aliases.extend(imports);
                }
                [_, "::", ..] => module.paths.extend(take_paths(&mut rest, &[]).into_iter().map(|(_, path)| path)),
                _ => rest = &rest[1..],
            }
        }
        self.0.insert(name, module);
    }

    /// The module that defines what `path` names in the module `from`. Another crate's path stays as it is.
    fn resolve(&self, from: &[String], path: &[String]) -> Name {
        let mut at = from.to_vec();
        for (position, segment) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(segment)].concat();
            match segment.as_str() {
                "crate" => at.truncate(1),
                "super" => drop(at.pop()),
                "self" => {}
                _ if self.0.contains_key(&child) => at = child,
                _ => {
                    return match self.0[&at].aliases.get(segment).filter(|target| target[0] != *segment) {
                        Some(target) => self.resolve(&at, &[target, &path[position + 1..]].concat()),
                        None if position == 0 => path.to_vec(),
                        None => at,
                    };
                }
            }
        }
        at
    }

    /// Each module under `parent`, with each thing that it imports.
    pub fn imports(&self, parent: &[String]) -> BTreeSet<(Name, Name)> {
        let modules = self.0.iter().filter(|(name, _)| name.starts_with(parent));
        modules
            .flat_map(|(name, module)| module.paths.iter().map(|path| (name.clone(), self.resolve(name, path))))
            .collect()
    }

    pub fn modules_under(&self, parent: &[String]) -> impl Iterator<Item = &Name> {
        self.0.keys().filter(move |name| name.starts_with(parent))
    }

    /// The imports that are part of a circle among the children of `parent` and its own file.
    pub fn circles(&self, parent: &[String]) -> Vec<String> {
        let child = |name: &Name| name.get(parent.len()).cloned();
        let mut imports = self.imports(parent);
        imports.retain(|(from, to)| to.starts_with(parent) && child(from) != child(to));
        let leads_back = |(from, to): &&(Name, Name)| {
            let mut reached = BTreeSet::from([child(to)]);
            while let Some((_, next)) =
                imports.iter().find(|(from, to)| reached.contains(&child(from)) && !reached.contains(&child(to)))
            {
                reached.insert(child(next));
            }
            reached.contains(&child(from))
        };
        imports.iter().filter(leads_back).map(describe).collect()
    }
}

pub fn describe((from, to): &(Name, Name)) -> String {
    format!("{} imports {}", from.join("::"), to.join("::"))
}
