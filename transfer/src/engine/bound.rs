//! Gives a plan staging of its own, and so turns it into a fixed list of copies. No job ever runs those.

use std::time::Instant;

use bufferry_backend::{Address, Op};
use bufferry_shape::{ArrayShape, Layout, PrimitiveType};

use super::{Engine, WhenFull};
use crate::buffer::{BufferView, PINNED_HOST_SPACE, ShapedBuffer};
use crate::plan::{Batches, Direction, Plan};
use crate::{Error, Result};

/// The most runs of a region that can be bound. Each becomes a node of a graph.
const MOST_BOUND_RUNS: usize = 1 << 16;
/// A chunk that holds any plan.
const UNCUT: usize = isize::MAX as usize;

impl Engine {
    /// Pinned memory for all of a view in the device's form, as a buffer of the view's shape, and the copies between
    /// the two. The plan has the view's addresses, and only leaves in device memory.
    pub fn stage_whole(
        &self,
        direction: Direction,
        plan: &Plan,
        view: &BufferView<'_>,
        deadline: Option<Instant>,
    ) -> Result<(ShapedBuffer, Vec<Op>)> {
        let (segments, mut batches) = (&plan.segments[..], Batches::new());
        self.batcher(direction, UNCUT, None).cut(segments, 0..segments.len(), &mut batches);
        let runs: usize = batches.iter().map(|batch| batch.entries).sum();
        if plan.has_gaps() && runs > MOST_BOUND_RUNS {
            return Err(Error::InvalidUse(format!(
                "the region {} has about {runs} runs of bytes, and a bound transfer takes at most {MOST_BOUND_RUNS}; \
                 bind a contiguous buffer, and let a kernel scatter or gather",
                view.shape().brief()
            )));
        }

        let len: usize = batches.iter().map(|batch| batch.staged).sum();
        let pinned = Layout::new([0]).with_memory_space(PINNED_HOST_SPACE);
        let bytes = ArrayShape::new(PrimitiveType::U8, [len])?.with_layout(pinned)?;
        let staging = self.allocate(&bytes.into(), WhenFull::Wait(deadline))?;
        let start = staging.as_view().addresses().next().unwrap_or_default();
        if len > 0 {
            // The padding between small leaves travels with them, and must not show an earlier block's bytes.
            // SAFETY: it is idle host memory of this length, and is ours.
            unsafe { start.as_ptr().write_bytes(0, len) };
        }

        // Only a region with gaps has several batches, and its compact form runs on from one to the next.
        let (leaves, mut copies, mut slot) = (view.leaves(), Vec::new(), 0);
        let mut offsets = vec![0; leaves.len()];
        for batch in &batches {
            let parts = batch.runs.iter().flat_map(|run| run.parts(segments));
            for part in parts.filter(|part| part.range.start == 0) {
                offsets[segments[part.segment].leaf as usize - leaves.start] = slot + part.offset;
            }
            let no_scratch = Address::default();
            copies
                .extend(batch.commands(direction, segments, start.offset(slot), no_scratch).before);
            slot += batch.staged;
        }
        Ok((staging.into_tree(view.shape(), &offsets), copies))
    }
}
