//! Each layer of `src` uses only those below it.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

/// From the bottom.
const LAYERS: [&str; 5] = ["order", "buffer", "plan", "engine", "api"];
/// What all layers use, and so uses none.
const SHARED: [&str; 3] = ["error", "options", "stats"];

fn height(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| *layer == module)
}

/// The words and signs of some source, without its comments, strings and characters.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let skipped = comment_len(text).or_else(|| literal_len(text));
        let sign = if text.starts_with("::") { 2 } else { first.len_utf8() };
        let (token, rest) = text.split_at(skipped.unwrap_or(word.max(sign)));
        tokens.extend((skipped.is_none() && !first.is_whitespace()).then_some(token));
        text = rest;
    }
    tokens
}

fn comment_len(text: &str) -> Option<usize> {
    if text.starts_with("//") {
        return text.find('\n').or(Some(text.len()));
    }
    let mut rest = text.strip_prefix("/*")?;
    while !rest.starts_with("*/") {
        rest = &rest[comment_len(rest)
            .filter(|_| rest.starts_with("/*"))
            .unwrap_or(rest.chars().next()?.len_utf8())..];
    }
    Some(text.len() - rest.len() + 2)
}

fn literal_len(text: &str) -> Option<usize> {
    if let Some(raw) = text.strip_prefix('r').or(text.strip_prefix("br")) {
        let body = raw.trim_start_matches('#');
        let end = format!("\"{}", &raw[..raw.len() - body.len()]);
        let body = body.strip_prefix('"')?;
        return Some(text.len() - body.len() + body.find(&end)? + end.len());
    }
    let mut chars = text.char_indices();
    let (_, quote) = chars.next().filter(|(_, first)| "\"'".contains(*first))?;
    // A lifetime has no closing quote.
    if quote == '\'' && !text.starts_with("'\\") && text.chars().nth(2) != Some('\'') {
        return None;
    }
    loop {
        match chars.next()? {
            (_, '\\') => _ = chars.next(),
            (at, last) if last == quote => return Some(at + 1),
            _ => {}
        }
    }
}

/// A full path, and the name that a `use` of it binds.
type Use<'a> = (Vec<&'a str>, &'a str);

/// Reads one path or tree of paths, which starts in the module `path`.
fn read_tree<'a>(tokens: &mut &[&'a str], mut path: Vec<&'a str>, found: &mut Vec<Use<'a>>) {
    match *tokens.split_off_first().unwrap() {
        "{" => {
            while tokens[0] != "}" {
                read_tree(tokens, path.clone(), found);
                *tokens = tokens.strip_prefix(&[","]).unwrap_or(tokens);
            }
            *tokens = &tokens[1..];
            return;
        }
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        "self" => {}
        name => path.push(name),
    }
    match *tokens {
        ["::", rest @ ..] => {
            *tokens = rest;
            read_tree(tokens, path, found);
        }
        ["as", name, rest @ ..] => {
            *tokens = rest;
            found.push((path, name));
        }
        _ => found.push((path.clone(), path.last().copied().unwrap_or_default())),
    }
}

/// The paths into this crate that the source of `module` has, in imports or anywhere else.
fn uses<'a>(module: &[&'a str], text: &'a str) -> Vec<Use<'a>> {
    let (tokens, mut found) = (tokens(text), Vec::new());
    // For each open brace, the module that it begins.
    let (mut rest, mut open) = (&tokens[..], Vec::new());
    loop {
        match rest {
            [] => return found,
            ["crate" | "super" | "self", "::", ..] | ["crate" | "super", "as", ..] => {
                let here = module.iter().chain(open.iter().flatten()).copied().collect();
                read_tree(&mut rest, here, &mut found);
                continue;
            }
            ["mod", name, "{", ..] => {
                open.push(Some(*name));
                rest = &rest[2..];
            }
            ["{", ..] => open.push(None),
            ["}", ..] => _ = open.pop(),
            _ => {}
        }
        rest = &rest[1..];
    }
}

/// The layer behind each name in the crate's root.
struct Root<'a>(HashMap<&'a str, usize>);

impl<'a> Root<'a> {
    fn new(text: &'a str) -> Self {
        let mut layers: HashMap<_, _> = LAYERS.into_iter().zip(0..).collect();
        let words = tokens(text);
        let is_bare = |pair: &[&str]| pair[0] == "use" && height(pair[1]).is_some();
        assert!(!words.windows(2).any(is_bare), "the root must name its layers through `self::`");
        for (path, name) in uses(&[], text) {
            if let Some(layer) = height(path[0]) {
                assert_ne!(name, "*", "a glob hides which names are {}'s", path[0]);
                layers.insert(name, layer);
            }
        }
        // All of the root, by a glob or under another name, reaches the top.
        layers.extend(["*", ""].map(|all| (all, LAYERS.len() - 1)));
        Self(layers)
    }

    /// The paths by which `module` uses a layer above its own.
    fn upward(&self, module: &[&str], text: &str) -> Vec<String> {
        let layer = |path: &[&str]| self.0.get(path.first().unwrap_or(&"")).copied();
        let paths = uses(module, text).into_iter().map(|(path, _)| path);
        paths.filter(|path| layer(path) > height(module[0])).map(|path| path.join("::")).collect()
    }
}

/// The module and the text of each file.
fn sources(folder: &Path, module: &[String]) -> Vec<(Vec<String>, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let sources = paths.flat_map(|path| {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module: Vec<_> =
            module.iter().cloned().chain((name != "mod").then_some(name)).collect();
        match path.extension() {
            None if path.is_dir() => sources(&path, &module),
            Some(ending) if ending == "rs" => vec![(module, fs::read_to_string(path).unwrap())],
            _ => Vec::new(),
        }
    });
    sources.collect()
}

const ROOT: &str = include_str!("../src/lib.rs");

#[test]
fn no_module_uses_a_layer_above_its_own() {
    let (root, mut upward) = (Root::new(ROOT), Vec::new());
    let sources = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[]);
    for (module, text) in sources.iter().filter(|(module, _)| module[0] != "lib") {
        let module: Vec<_> = module.iter().map(String::as_str).collect();
        assert!(
            height(module[0]).is_some() || SHARED.contains(&module[0]),
            "{module:?} has no layer"
        );
        let paths = root.upward(&module, text).into_iter();
        upward.extend(paths.map(|path| format!("{} uses crate::{path}", module.join("::"))));
    }
    assert!(upward.is_empty(), "{upward:#?}");
    for expected in LAYERS.iter().chain(&SHARED) {
        assert!(
            sources.iter().any(|(module, _)| module[0] == *expected),
            "{expected} was not read"
        );
    }
}

#[test]
fn every_way_to_reach_a_higher_layer_is_caught() {
    let (root, job) = (Root::new(ROOT), &["engine", "job"][..]);
    let samples = [
        (job, "use crate::api::Scope;", "api::Scope"),
        (job, "use crate::TransferManager;", "TransferManager"),
        (job, "use crate::{Error, order::{self, Label}, Launch as Kernel, Result};", "Launch"),
        (job, "use crate::{\n    api::{self},\n};", "api"),
        (job, "use super::super::api::*;", "api::*"),
        (job, "use crate::*;", "*"),
        (job, "use crate as root;", ""),
        (job, "fn f<'a>(_: &'a crate::Scope<'a, 'a>) {}", "Scope"),
        (job, "fn f() { g('\"', \"//\", r#\"\"\"#, crate::Source::owned); }", "Source::owned"),
        (job, "mod tests { use super::*; } use super::super::Launch;", "Launch"),
        (&["order"], "use super::ShapedBuffer;", "ShapedBuffer"),
        (&["buffer", "view"], "use crate::plan::Plan;", "plan::Plan"),
        (&["plan"], "use crate::Wait;", "Wait"),
        (&["error"], "struct Failed(crate::Transfer);", "Transfer"),
    ];
    for (module, text, path) in samples {
        assert_eq!(root.upward(module, text), [path], "{text}");
    }
}

#[test]
fn comments_strings_and_lower_layers_are_let_through() {
    let text = r#"
        //! See [`Launch`](crate::Launch).
        use crate::{Error, ShapedBuffer, Wait, engine::Job, plan::{self, Plan}};
        /* crate::api /* crate::api */ crate::api */
        /// As [`crate::TransferManager::copy`] does.
        pub(crate) fn f() -> &'static str { "\" crate::api::Scope" } // crate::api
        mod tests { use super::*; }
    "#;
    assert_eq!(Root::new(ROOT).upward(&["engine"], text), [""; 0]);
}
