//! The library must accept each struct at the size that programs built against the baseline give it.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};

use super::header::sized_structs;

/// Where the library records the least size that it accepts.
pub const TABLE: &str = "ffi/src/c/versioned.rs";

/// C code that compiles, after the baseline's header, only if `table` has the sizes of that header's structs. For a
/// struct that had grown by then, the baseline's own table has the size.
pub fn assertions(old_header: &str, old_table: &str, table: &str) -> Result<String> {
    let (old, new, mut code) = (rows(old_table), rows(table), String::new());
    for name in sized_structs(old_header) {
        let size = new.get(&*name).with_context(|| format!("{TABLE} has no size for {name}"))?;
        let why = format!("{TABLE} has changed the oldest size of {name}");
        match old.get(&*name) {
            Some(old) => ensure!(old == size, "{why} from {old} to {size}"),
            None => writeln!(code, "_Static_assert(sizeof({name}) == {size}, \"{why}\");")?,
        }
    }
    Ok(code)
}

/// The lines of the form `Name = 8,`.
fn rows(table: &str) -> BTreeMap<&str, usize> {
    let rows = table.lines().filter_map(|line| line.trim().strip_suffix(',')?.split_once(" = "));
    rows.filter_map(|(name, size)| Some((name, size.parse().ok()?))).collect()
}

#[cfg(test)]
mod tests {
    use super::assertions;

    const HEADER: &str = "typedef struct { size_t struct_size; size_t threads; } Options;
typedef struct { int start; } Range;";

    #[test]
    fn a_size_is_checked_against_the_first_header_and_then_never_changes() {
        let first = assertions(HEADER, "", "    Options = 24,").unwrap();
        assert!(first.starts_with("_Static_assert(sizeof(Options) == 24,"), "{first}");
        assert_eq!(assertions(HEADER, "Options = 8,", "Options = 8,").unwrap(), "");
        assert!(assertions(HEADER, "Options = 8,", "Options = 16,").is_err());
        assert!(assertions(HEADER, "", "").is_err());
    }
}
