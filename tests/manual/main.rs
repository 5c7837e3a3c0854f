//! Every example in the manual is run by some test, and every link leads somewhere.
//!
//! CONTRIBUTING.md says which test runs which kind of example.

#[cfg(target_os = "linux")]
mod examples;

use std::fs;
use std::path::Path;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// `tests/python/test_manual.py` has the same list.
const FOLDERS: [&str; 4] = ["", "docs/", "benches/", "ffi/python/"];
const DOCTESTS: &str = include_str!("../src/lib.rs");
const COPIES: &str = include_str!("examples.rs");

/// Each page's path from the root, and its text.
fn pages() -> Vec<(String, String)> {
    let mut pages = Vec::new();
    for folder in FOLDERS {
        for entry in fs::read_dir(Path::new(ROOT).join(folder)).unwrap() {
            let entry = entry.unwrap();
            let page = format!("{folder}{}", entry.file_name().display());
            if page.ends_with(".md") {
                pages.push((page, fs::read_to_string(entry.path()).unwrap()));
            }
        }
    }
    assert!(pages.iter().any(|(page, _)| page == "docs/runtime.md"));
    pages
}

/// The prose of a page, and each code block's opening line and code.
fn split(text: &str) -> (Vec<&str>, Vec<(&str, Vec<&str>)>) {
    let is_fence = |line: &str| ["```", "~~~"].iter().any(|mark| line.trim().starts_with(mark));
    let (mut prose, mut blocks, mut lines) = (Vec::new(), Vec::new(), text.lines());
    while let Some(line) = lines.next() {
        if is_fence(line) {
            blocks.push((line, lines.by_ref().take_while(|line| !is_fence(line)).collect()));
        } else {
            prose.push(line);
        }
    }
    (prose, blocks)
}

/// Code without its spacing, and without the lines that rustdoc hides.
fn squeeze<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    lines.filter(|line| !line.starts_with("# ")).flat_map(str::split_whitespace).collect()
}

/// The opening lines of the examples that no test runs.
fn unrun<'a>(page: &str, text: &'a str) -> Vec<&'a str> {
    let is_run = |fence, code: &[&str]| match fence {
        "```rust" => DOCTESTS.contains(&format!("include_str!(\"../../{page}\")")),
        "```rust,no_run" => squeeze(COPIES.lines()).contains(&squeeze(code.iter().copied())),
        "```c" => page == "docs/c-api.md",
        "```python" => true,
        // Commands, output and data.
        "```sh" | "```text" | "```toml" | "```json" => true,
        _ => false,
    };
    let blocks = split(text).1.into_iter();
    blocks.filter(|(fence, code)| !is_run(*fence, code)).map(|(fence, _)| fence).collect()
}

/// The relative links whose file or heading does not exist.
fn broken_links<'a>(page: &str, text: &'a str) -> Vec<&'a str> {
    let anchor = |heading: &str| -> String {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    };
    let has_heading = |text: &str, name: &str| {
        split(text).0.iter().any(|line| line.starts_with('#') && anchor(line) == name)
    };
    let beside = |file: &str| Path::new(ROOT).join(page).parent().unwrap().join(file);
    let exists = |link: &str| match link.split_once('#') {
        None => beside(link).exists(),
        Some(("", name)) => has_heading(text, name),
        Some((file, name)) => {
            fs::read_to_string(beside(file)).is_ok_and(|to| has_heading(&to, name))
        }
    };
    // Every second piece between backticks is code.
    let prose = split(text).0.into_iter().flat_map(|line| line.split('`').step_by(2));
    let links = prose.flat_map(|prose| prose.split("](").skip(1));
    let links = links.filter_map(|rest| Some(rest.split_once(')')?.0));
    links.filter(|link| !link.contains("://") && !exists(link)).collect()
}

fn in_all_pages(find: for<'a> fn(&str, &'a str) -> Vec<&'a str>) -> Vec<String> {
    let mut found = Vec::new();
    for (page, text) in pages() {
        found.extend(find(&page, &text).iter().map(|what| format!("{page}: {what}")));
    }
    found
}

#[test]
fn every_example_is_run() {
    let found = in_all_pages(unrun);
    assert!(found.is_empty(), "no test runs these; see CONTRIBUTING.md: {found:#?}");
}

#[test]
fn every_link_leads_somewhere() {
    let found = in_all_pages(broken_links);
    assert!(found.is_empty(), "these links are broken: {found:#?}");
}

#[test]
fn the_checks_notice_what_they_look_for() {
    let fences =
        ["```rust", "```rust,no_run", "```rust,ignore", "```c", "```py", "```", "  ```python"];
    for fence in fences {
        assert_eq!(unrun("docs/new.md", &format!("{fence}\nnew_example();\n```\n")), [fence]);
    }
    let text = "# A `b`\n[1](#a-b) [2](#c) [`3`](gone.md) [4](runtime.md#gone) [5](runtime.md)";
    assert_eq!(broken_links("docs/new.md", text), ["#c", "gone.md", "runtime.md#gone"]);
}
