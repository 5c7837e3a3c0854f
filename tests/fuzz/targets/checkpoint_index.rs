//! The reader of an index of shards.

#![no_main]

use std::collections::HashSet;
use std::path::Path;

use bufferry_literal::checkpoint::Index;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    match Index::parse(Path::new("index.json"), bytes) {
        Ok(Index(shards)) => {
            let mut seen = HashSet::new();
            for (shard, names) in shards {
                let steps = Vec::from_iter(shard.to_str().unwrap().split('/'));
                assert!(steps.iter().all(|step| !["", ".", ".."].contains(step)), "{shard:?}");
                assert!(!names.is_empty() && names.into_iter().all(|name| seen.insert(name)));
            }
        }
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
});
