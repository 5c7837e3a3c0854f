//! Compares two versions of the C header, as cbindgen writes it.

use std::collections::BTreeSet;

const SIZE_FIELD: &str = "size_t struct_size ;";

/// Each constant, type and function of `old` that `new` has dropped or changed. A struct that starts
/// with its size may gain fields at its end, and the minor version may change.
pub fn breaks(old: &str, new: &str) -> Vec<String> {
    let (old, new) = (declarations(old), declarations(new));
    let has_grown = |old: &str| {
        let Some((name, fields)) = as_struct(old) else { return false };
        let mut structs = new.iter().filter_map(|new| as_struct(new));
        structs.any(|(new_name, new_fields)| {
            let may_grow = fields.starts_with(SIZE_FIELD);
            new_name == name && (new_fields == fields || may_grow && new_fields.starts_with(fields))
        })
    };
    old.difference(&new).filter(|old| !has_grown(old)).cloned().collect()
}

/// The names of the structs that start with their size.
pub fn sized_structs(header: &str) -> Vec<String> {
    let all = declarations(header);
    let structs = all.iter().filter_map(|declaration| as_struct(declaration));
    structs
        .filter(|(_, fields)| fields.starts_with(SIZE_FIELD))
        .map(|(name, _)| name.into())
        .collect()
}

/// The name and fields of a `typedef struct`.
fn as_struct(declaration: &str) -> Option<(&str, &str)> {
    let (_tag, rest) = declaration.strip_prefix("typedef struct ")?.split_once("{ ")?;
    let (fields, name) = rest.rsplit_once(" } ")?;
    Some((name, fields))
}

/// The header's constants, and its other declarations with one space between tokens.
fn declarations(header: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let (mut current, mut depth, mut is_for_cpp) = (Vec::new(), 0, false);
    let header = without_comments(header);
    for line in header.lines().map(str::trim_end) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#ifdef", "__cplusplus"] => is_for_cpp = true,
            ["#endif"] => is_for_cpp = false,
            ["#define", name, _, ..] if name != "BUFFERRY_VERSION_MINOR" => {
                found.insert(line.to_owned());
            }
            _ if is_for_cpp || line.starts_with('#') => {}
            _ => {
                for token in tokens(line) {
                    depth += i32::from(token == "{") - i32::from(token == "}");
                    if token == ";" && depth == 0 {
                        found.insert(std::mem::take(&mut current).join(" "));
                    } else {
                        current.push(token);
                    }
                }
            }
        }
    }
    found
}

fn without_comments(mut rest: &str) -> String {
    let mut code = String::new();
    while let Some((before, after)) = rest.split_once('/') {
        code += before;
        rest = if after.starts_with('/') {
            after.find('\n').map_or("", |end| &after[end..])
        } else if let Some(comment) = after.strip_prefix('*') {
            comment.split_once("*/").map_or("", |(_, rest)| rest)
        } else {
            code.push('/');
            after
        };
    }
    code + rest
}

/// Words, and each other character alone.
fn tokens(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        line = line.trim_start();
        let first = line.chars().next()?.len_utf8();
        let word = line.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(line.len());
        let token;
        (token, line) = line.split_at(word.max(first));
        Some(token)
    })
}

#[cfg(test)]
mod tests {
    use super::breaks;

    const OLD: &str = "#define BUFFERRY_VERSION_MINOR 1
#define BUFFERRY_OK 0
typedef struct Handle Handle; // Opaque.
typedef struct { size_t struct_size; int threads; } Options;
typedef struct { int start; } Range;
#ifdef __cplusplus
extern \"C\" {
#endif // __cplusplus
/* Opens it. */
int bufferry_open(const Options *options,
                  Handle **handle);
#ifdef __cplusplus
}
#endif
";

    fn breaks_after(from: &str, to: &str) -> Vec<String> {
        assert!(OLD.contains(from));
        breaks(OLD, &OLD.replace(from, to))
    }

    #[test]
    fn additions_comments_and_spacing_break_nothing() {
        for (from, to) in [
            ("MINOR 1", "MINOR 2"),
            ("int threads;", "int threads; int chunks;"),
            ("/* Opens it. */", "void bufferry_close(void); // New."),
            ("options,\n", "options,"),
        ] {
            assert_eq!(breaks_after(from, to), [""; 0], "{to}");
        }
    }

    #[test]
    fn any_other_change_is_a_break() {
        for (from, to) in [
            ("OK 0", "OK 1"),
            ("typedef struct Handle Handle;", ""),
            ("int threads;", "int chunks; int threads;"),
            ("int threads;", ""),
            ("int start;", "int start; int end;"),
            ("} Range", "} Span"),
            ("const Options *", "Options *"),
        ] {
            assert_eq!(breaks_after(from, to).len(), 1, "{from}");
        }
    }
}
