//! One band as a lane's work, and the way that its bytes take.

use std::ops::Range;
use std::sync::Arc;

use super::member::Member;
use super::tensor::Tensor;
use crate::engine::Engine;
use crate::plan::Direction;

/// A band of a tensor.
pub(super) struct Task {
    pub tensor: Arc<Tensor>,
    pub band: usize,
}

/// Where a band's bytes are between the file and the leaves.
#[derive(Clone, Copy)]
pub(super) enum Way<'a> {
    /// Nowhere, since its tensor has failed.
    Skip,
    /// The CPU reaches its one leaf, which has the same bytes.
    InPlace(&'a Member),
    /// In a slot of this engine's staging, which DMA takes as it is.
    Slot(&'a Engine),
    /// On the heap. They are converted from there, or copied.
    Heap,
}

impl Task {
    /// Where the file has it, with any padding.
    pub fn bytes(&self) -> Range<u64> {
        self.tensor.bytes_of(self.band)
    }

    /// The same, counted from `start`.
    pub fn bytes_from(&self, start: u64) -> Range<usize> {
        let bytes = self.bytes();
        (bytes.start - start) as usize..(bytes.end - start) as usize
    }

    /// Where the file has neighbouring tasks, and how long they are together.
    pub fn span(tasks: &[&Self]) -> (u64, usize) {
        let start = tasks[0].bytes().start;
        (start, tasks[tasks.len() - 1].bytes_from(start).end)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.tensor.members_of(self.band)
    }

    pub fn way(&self, direction: Direction) -> Way<'_> {
        let (tensor, members) = (&self.tensor, Vec::from_iter(self.members()));
        let len = Self::span(&[self]).1;
        if tensor.has_failed() {
            return Way::Skip;
        }
        if !members.iter().all(|member| member.share.is_straight()) {
            return Way::Heap;
        }
        if let Some(first) = members.iter().find(|member| !member.share.is_on_host()) {
            // A device that is lost may go on writing, so none is given another's staging to write.
            let is_alike =
                |it: &&Member| Arc::ptr_eq(&it.engine, &first.engine) && !it.share.is_on_host();
            let suits = direction == Direction::ToDevice || members.iter().all(is_alike);
            let room = tensor.reader.as_ref().map_or(len, |reader| reader.room_for(len));
            let fits = room <= first.engine.channel(direction).ring.chunk_bytes();
            return if suits && fits { Way::Slot(&first.engine) } else { Way::Heap };
        }
        let is_direct = tensor.reader.as_ref().is_some_and(|reader| reader.is_direct());
        let has_all =
            |it| tensor.segment(it, self.band, std::ptr::null()).is_some_and(|it| it.len == len);
        match members[..] {
            [only] if !is_direct && has_all(only) => Way::InPlace(only),
            _ => Way::Heap,
        }
    }
}

impl Way<'_> {
    /// Whether a neighbour can share its call of the system.
    pub fn goes_with(self, next: &Task, direction: Direction) -> bool {
        match self {
            Self::Slot(ours) => {
                matches!(next.way(direction), Way::Slot(it) if std::ptr::eq(it, ours))
            }
            Self::Heap => matches!(next.way(direction), Way::Heap),
            Self::Skip | Self::InPlace(_) => false,
        }
    }
}
