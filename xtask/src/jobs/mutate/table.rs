//! The safeguards that `cargo xtask mutate` removes. `cargo test -p xtask` checks that each `text`
//! is in its file exactly once.

use super::Mutation;

pub const MUTATIONS: &[Mutation] = &[
    Mutation {
        name: "wait-for-definition",
        file: "transfer/src/order/dependencies.rs",
        text: "self.after(producer);",
        replacement: "",
    },
    Mutation {
        name: "wait-before-reuse",
        file: "backend/src/memory/cache.rs",
        text: "if uses.is_reached() {",
        replacement: "if true {",
    },
    Mutation {
        name: "wait-before-overwrite",
        file: "transfer/src/buffer/hazards/mod.rs",
        text: "self.reads.iter().for_each(|read| dependencies.after(read));",
        replacement: "",
    },
    Mutation {
        name: "wait-before-overwriting-a-region",
        file: "transfer/src/buffer/hazards/parts.rs",
        text: "writes.chain(reads).for_each",
        replacement: "writes.chain(reads.take(0)).for_each",
    },
    Mutation {
        name: "wait-before-refill",
        file: "transfer/src/engine/ring.rs",
        text: "self.holders == 0 && self.copies.is_reached()",
        replacement: "self.holders == 0",
    },
    Mutation {
        name: "failure-propagation",
        file: "transfer/src/order/dependencies.rs",
        text: "self.producers.push(producer.clone());",
        replacement: "",
    },
    Mutation {
        name: "wait-before-loading",
        file: "transfer/src/engine/file/member.rs",
        text: "job.wait_for_dependencies().await?;",
        replacement: "",
    },
    Mutation {
        name: "wait-before-reading-into-a-slot",
        file: "transfer/src/engine/file/read.rs",
        text: "Some(slot) => slot.note_use(&event),",
        replacement: "Some(_) => {}",
    },
    Mutation {
        name: "zero-the-padding-of-bands",
        file: "transfer/src/engine/file/lanes.rs",
        text: "queued.tensor.zero().await;",
        replacement: "",
    },
];
