//! What a launch writes where it lies, and leaves in its buffer.

use super::{Launch, Operand, Role};
use crate::buffer::BufferViewMut;
use crate::order::{Completion, Dependencies, Promise};
use crate::{Error, Result};

impl Launch {
    /// Adds a region, or any other view, that the kernel writes anew where it lies. Its old value does not matter, so
    /// this also mends a region that has failed.
    ///
    /// The buffer stays its owner's, and the launch may read or write its other bytes too. Until the launch ends, other
    /// work on these bytes parks.
    ///
    /// ```
    /// use bufferry::{Device, Literal, Platform, Priority, Region, TransferManager};
    ///
    /// let manager = TransferManager::new(Device::open(Platform::Host, 0)?);
    /// let stream = manager.device().create_stream(Priority::Default)?;
    /// let mut arena = manager.to_device(Literal::array(&[1u8, 2, 0, 0], [4])?)?;
    ///
    /// let mut launch = manager.launch(&stream)?;
    /// launch.read(arena.region(&Region::slice(0, 0..2))?)?;
    /// launch.overwrite(arena.region_mut(&Region::slice(0, 2..4))?)?;
    /// launch.run(|inputs, outputs| outputs[0].copy_from_slice(inputs[0]))?;
    /// assert_eq!(manager.from_device(&arena)?.to_vec::<u8>(&[])?, [1, 2, 1, 2]);
    /// # Ok::<(), bufferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`read`](Self::read), for all earlier work on these bytes (see [`BufferViewMut::recorded`]).
    /// [`Error::InvalidUse`] if another operand of this launch has one of them. Either way nothing has changed.
    pub fn overwrite<'b>(&mut self, output: impl Into<BufferViewMut<'b>>) -> Result<Operand> {
        self.write_in_place(output.into(), Role::Overwritten)
    }

    /// [`overwrite`](Self::overwrite), for a kernel that also reads the old value, or leaves some of it as it is.
    /// It is to a region what [`donate`](Self::donate) is to a leaf.
    pub fn update<'b>(&mut self, operand: impl Into<BufferViewMut<'b>>) -> Result<Operand> {
        self.write_in_place(operand.into(), Role::Updated)
    }

    fn write_in_place(&mut self, mut to: BufferViewMut<'_>, role: Role) -> Result<Operand> {
        self.manager.engine.check_for(&to.as_view())?;
        self.wait_to_write(&mut to, role)?;
        self.mark_write(&mut to)?;
        Ok(self.name(&to.as_view(), role, None))
    }

    pub(super) fn wait_to_write(&mut self, to: &mut BufferViewMut<'_>, role: Role) -> Result<()> {
        let mut dependencies = Dependencies::default();
        if role == Role::Updated {
            to.as_view().add_read_dependencies(&mut dependencies)?;
        }
        to.add_write_dependencies(&mut dependencies)?;
        self.follow(&mut dependencies)
    }

    /// Makes the launch the definition of a view that it has [waited to write](Self::wait_to_write).
    pub(super) fn mark_write(&mut self, to: &mut BufferViewMut<'_>) -> Result<()> {
        let launch = [self.promise.as_ref().ok_or(Error::Abandoned)?.completion().clone()];
        let (promise, mut displaced) = (|| Promise::after(launch[0].label(), &launch), Vec::new());
        to.redefine(to.as_view().leaves(), &mut displaced, promise, |write| {
            self.writes.push(write)
        });
        // A thread with another view of a split buffer may have merged earlier reads meanwhile.
        for (promise, earlier) in displaced {
            promise.record_after(earlier, &self.manager.engine.outcomes);
        }
        to.as_view().retain(&mut self.memory);
        Ok(())
    }

    /// Gives them the order and the outcome of the launch, which has ended.
    pub(super) fn end_writes(&mut self, launch: &Completion, error: Option<&Error>) {
        let (queue, mut ended) = (&self.manager.engine.outcomes, Dependencies::default());
        ended.reads(launch);
        for promise in self.writes.drain(..).map(|write| write.keep()) {
            match error {
                Some(error) => promise.fail_after(error.clone(), ended.clone(), queue),
                None => promise.end_with(ended.clone(), queue),
            }
        }
    }

    pub(super) fn withdraw_writes(&mut self) {
        if self.manager.device().check_process().is_err() {
            return;
        }
        let queue = &self.manager.engine.outcomes;
        self.writes.drain(..).for_each(|write| write.cancel(queue));
    }
}
