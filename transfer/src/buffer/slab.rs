//! Splits a slab when its leaves part ways, so that freeing a leaf frees its bytes whoever its neighbours are.
//!
//! A slab stays one block for as long as its leaves share a fate. Work that already holds the whole keeps every part.

use std::ops::Range;
use std::sync::Arc;

use bufferry_backend::{Address, Block, MemoryKind};
use smallvec::SmallVec;

use super::{Blocks, LeafMemory};

/// More leaves than this on one side of a cut are halved as well, so that taking them one by one is not quadratic.
const LONGEST_RUN: usize = 64;

/// Gives the `chosen` leaves blocks that no other leaf is in.
pub(super) fn separate(memory: &mut [LeafMemory], chosen: Range<usize>) {
    if chosen.len() == memory.len() {
        return;
    }
    let mut settled = std::ptr::null();
    for position in chosen.clone() {
        while let Some(slab) =
            shared_block(&memory[position]).filter(|it| Arc::as_ptr(it) != settled)
        {
            let members = members(memory, position, slab);
            if all_within(&members, &chosen) {
                settled = Arc::as_ptr(slab);
                break;
            }
            let slab = Arc::clone(slab);
            let parts = split(memory, &slab, &members, &chosen);
            for member in members {
                let leaf = &mut memory[member];
                leaf.block = Some(Arc::clone(part_at(parts, leaf.address)));
            }
        }
    }
}

/// Blocks that hold the `chosen` leaves, in their order, and no other. The leaves themselves keep the blocks that they have.
pub(super) fn blocks_of(memory: &[LeafMemory], chosen: Range<usize>) -> Blocks {
    let mut blocks = Blocks::new();
    if chosen.len() == memory.len() {
        LeafMemory::retain_all(memory, &mut blocks);
        return blocks;
    }
    let mut settled: Option<&Arc<Block>> = None;
    for position in chosen.clone() {
        let leaf = &memory[position];
        let Some(mut block) = shared_block(leaf) else {
            blocks.extend(leaf.block.clone());
            continue;
        };
        if let Some(slab) = settled.filter(|settled| holds(settled, leaf)) {
            // It comes again after a leaf that lies elsewhere, to keep the order of the leaves.
            if !blocks.last().is_some_and(|last| Arc::ptr_eq(last, slab)) {
                blocks.push(Arc::clone(slab));
            }
            continue;
        }
        loop {
            let mut parts = block.parts();
            if parts.is_empty() {
                let members = members(memory, position, block);
                if all_within(&members, &chosen) {
                    break;
                }
                parts = split(memory, block, &members, &chosen);
            }
            block = part_at(parts, leaf.address);
        }
        blocks.push(Arc::clone(settled.insert(block)));
    }
    blocks
}

/// The leaf's block, if that has room for other leaves.
fn shared_block(leaf: &LeafMemory) -> Option<&Arc<Block>> {
    leaf.block.as_ref().filter(|block| block.size() > leaf.len && holds(block, leaf))
}

/// Whether a leaf lies in this slab, or part of one.
fn holds(slab: &Block, leaf: &LeafMemory) -> bool {
    leaf.kind == MemoryKind::Device
        && leaf.block.as_ref().is_some_and(|block| block.is_pooled())
        && (slab.address()..slab.address().offset(slab.size())).contains(&leaf.address)
}

/// The positions of a slab's leaves, of which `known` is one. They are in the order of their addresses, though other
/// leaves may come between them.
fn members(memory: &[LeafMemory], known: usize, slab: &Block) -> Vec<usize> {
    let is_member = |position: &usize| holds(slab, &memory[*position]);
    let mut members = Vec::new();
    for position in (0..=known).rev().filter(is_member) {
        members.push(position);
        if memory[position].address == slab.address() {
            break;
        }
    }
    members.reverse();
    let end = slab.address().offset(slab.size());
    let mut later = (known + 1..memory.len()).filter(is_member);
    let mut last = &memory[known];
    while Address(last.address.offset(last.len).0.next_multiple_of(slab.alignment() as u64)) < end {
        let Some(position) = later.next() else { break };
        members.push(position);
        last = &memory[position];
    }
    members
}

fn all_within(members: &[usize], chosen: &Range<usize>) -> bool {
    members.iter().all(|member| chosen.contains(member))
}

/// Cuts a slab where the `chosen` leaves start and end. One that another holder has cut keeps its parts.
fn split<'a>(
    memory: &[LeafMemory],
    slab: &'a Block,
    members: &[usize],
    chosen: &Range<usize>,
) -> &'a [Arc<Block>] {
    let [start, end] =
        [chosen.start, chosen.end].map(|edge| members.partition_point(|member| *member < edge));
    let middle = |run: Range<usize>| (run.len() > LONGEST_RUN).then(|| run.start.midpoint(run.end));
    let cuts = [middle(0..start), Some(start), Some(end), middle(end..members.len())];
    let cuts = cuts.into_iter().flatten().filter(|cut| (1..members.len()).contains(cut));
    let offsets: SmallVec<[usize; 4]> =
        cuts.map(|cut| (memory[members[cut]].address.0 - slab.address().0) as usize).collect();
    slab.split(&offsets)
}

fn part_at(parts: &[Arc<Block>], address: Address) -> &Arc<Block> {
    &parts[parts.partition_point(|part| part.address() <= address) - 1]
}
