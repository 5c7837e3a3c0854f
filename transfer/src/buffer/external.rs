//! Memory that other code writes by address, with no stream to give its order.

use std::sync::Arc;

use bufferry_backend::Block;
use bufferry_backend::runtime::WorkQueue;

use super::{Blocks, BufferViewMut, PendingWrite, slab};
use crate::order::{Dependencies, Label, Promise, WaitMode, Work, unregister_on_drop};
use crate::{Error, Result};

/// A write by address that other code is to make, such as a network engine. It is to a write what an
/// [`Export`](crate::Export) is to a read.
///
/// ```
/// use bufferry::{BufferViewMut, Device, Error, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let mut buffer = manager.allocate(&"u8[4]".parse()?)?;
/// let (_write, mut groups) = BufferViewMut::from(&mut buffer).write_externally([1])?;
///
/// groups.remove(0).fail(Error::Closed);
/// assert!(matches!(manager.from_device(&buffer), Err(Error::Closed)));
/// # Ok::<(), bufferry::Error>(())
/// ```
#[derive(Debug)]
pub struct ExternalWrite {
    memory: Blocks,
    earlier: Dependencies,
}

/// Neighbouring leaves of an [`ExternalWrite`] that become ready together. Their readers park until it is ended, and
/// dropping it fails them.
#[derive(Debug)]
pub struct ExternalGroup {
    writes: Vec<PendingWrite>,
    /// `None` once it is ending.
    hold: Option<WriteHold>,
    queue: WorkQueue,
}

/// Makes later writes to a group's bytes park, even once the group has failed, for a write that cannot be called back.
/// It does not keep the memory alive.
#[derive(Clone, Debug)]
pub struct WriteHold(#[expect(dead_code, reason = "held for its drop")] Arc<Hold>);

#[derive(Debug)]
struct Hold(Promise);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.settle(Ok(()));
    }
}

impl BufferViewMut<'_> {
    /// Fails if a write to the view would be refused, as when a leaf is read-only or has been taken.
    pub fn check_writable(&mut self) -> Result<()> {
        self.as_view().device().check_process()?;
        self.add_write_dependencies(&mut Dependencies::default())
    }

    /// Gives the view to other code to write, at its [runs](crate::BufferView::runs). It does not wait: see
    /// [`ExternalWrite::writable`]. `groups` says how many leaves are in each group.
    pub fn write_externally(
        &mut self,
        groups: impl IntoIterator<Item = usize>,
    ) -> Result<(ExternalWrite, Vec<ExternalGroup>)> {
        let (view, counts) = (self.as_view(), Vec::from_iter(groups));
        view.device().check_process()?;
        let (mut leaves, queue) = (view.leaves(), view.watcher());
        if counts.iter().try_fold(0, |sum, count| count.checked_add(sum)) != Some(leaves.len()) {
            return Err(Error::InvalidUse(format!(
                "the groups must have the {} leaves of {} between them",
                leaves.len(),
                view.shape().brief()
            )));
        }
        let mut earlier = Dependencies::default();
        self.add_write_dependencies(&mut earlier)?;
        let memory = slab::blocks_of(&self.as_view().buffer().memory, leaves.clone());

        let (label, mut displaced) = (Label::new(Work::External), Vec::new());
        let groups = counts.into_iter().map(|count| {
            let (group, mut writes) = (leaves.start..leaves.start + count, Vec::new());
            leaves.start = group.end;
            let promise = || Promise::by_user(label);
            self.redefine(group.clone(), &mut displaced, promise, |write| writes.push(write));
            // As a read, it holds back later writes and lets readers see a failure at once.
            let hold = promise();
            self.as_view().note_read_of(group, hold.completion());
            let hold = Some(WriteHold(Arc::new(Hold(hold))));
            ExternalGroup { writes, hold, queue: queue.clone() }
        });
        let groups = groups.collect();
        for (promise, earlier) in displaced {
            promise.record_after(earlier, &queue);
        }
        Ok((ExternalWrite { memory, earlier }, groups))
    }
}

impl ExternalWrite {
    /// The memory, as [`Export::blocks`](crate::Export::blocks) gives it. Keep a block for as long as it may be written.
    pub fn blocks(&self) -> &[Arc<Block>] {
        &self.memory
    }

    /// Resolves once all earlier work on the view has stopped. It fails only if the device is lost.
    pub async fn writable(&mut self) -> Result<()> {
        unregister_on_drop(async {
            self.earlier.recorded().await;
            self.earlier.reached(WaitMode::Async).await
        })
        .await
    }
}

impl ExternalGroup {
    /// A hold for a write of its bytes that may outlast it.
    pub fn hold(&self) -> WriteHold {
        self.hold.clone().expect("it has its hold until it ends")
    }

    /// Makes its leaves ready.
    ///
    /// # Safety
    /// The view has become [writable](ExternalWrite::writable). Since then every byte of these leaves has been
    /// written, and nothing is still writing them.
    pub unsafe fn finish(mut self) {
        self.end().for_each(|write| write.keep().settle(Ok(())));
    }

    /// Fails its leaves: whatever reads them gets `error`.
    pub fn fail(mut self, error: Error) {
        self.fail_with(&error);
    }

    /// Leaves its leaves their old value. Those that had none fail with [`Error::Cancelled`].
    ///
    /// # Safety
    /// Nothing has written a byte of them, and nothing will.
    pub unsafe fn withdraw(mut self) {
        for write in self.end() {
            write.hand_over();
            write.cancel(&self.queue);
        }
    }

    fn fail_with(&mut self, error: &Error) {
        for write in self.end() {
            write.keep().fail_after(error.clone(), Dependencies::default(), &self.queue);
        }
    }

    fn end(&mut self) -> impl Iterator<Item = PendingWrite> + use<> {
        // First, so that whoever sees the outcome finds the leaves free to write.
        self.hold = None;
        std::mem::take(&mut self.writes).into_iter()
    }
}

impl Drop for ExternalGroup {
    fn drop(&mut self) {
        self.fail_with(&Error::Abandoned);
    }
}
