//! Bound transfers as a part of a launch's work.

use bufferry_backend::Address;

use super::{Launch, Operand, Role};
use crate::api::{BoundDownload, BoundUpload};
use crate::buffer::{BufferView, BufferViewMut};
use crate::order::Dependencies;
use crate::{Error, Result};

impl Launch {
    /// Says that the launch's work includes a bound upload, in a graph or [enqueued](BoundUpload::enqueue) directly.
    /// It [overwrites](Self::overwrite) `to`, which kernels may then use too, and guards the staging.
    ///
    /// If the launch already writes all of those bytes through other operands, it adds only the staging.
    ///
    /// # Errors
    /// As [`overwrite`](Self::overwrite). [`Error::InvalidUse`] if `to` is not the memory that was bound, or if nothing
    /// has filled the staging. Either way nothing has changed.
    pub fn replay_upload<'b>(
        &mut self,
        upload: &BoundUpload,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Operand> {
        let (binding, to) = (&upload.0, to.into());
        let staging = binding.staging.as_view();
        self.manager.engine.check_for(&staging)?;
        self.manager.engine.check_for(&to.as_view())?;
        binding.place.check(&to.as_view())?;
        if binding.is_unwritten() {
            return Err(Error::InvalidUse(
                "the bound upload has no value yet; fill it before its first replay".into(),
            ));
        }
        // Both sides get their chance to refuse before either is marked.
        let mut filled = Dependencies::default();
        staging.add_read_dependencies(&mut filled)?;
        self.follow(&mut filled)?;
        let operand = match self.writes_all_of(&to.as_view()) {
            true => Operand::of(&to.as_view()),
            false => self.overwrite(to)?,
        };
        self.has_bound_transfers = true;
        self.mark_read(&staging);
        Ok(operand)
    }

    /// Says that the launch's work includes a bound download, in a graph or [enqueued](BoundDownload::enqueue)
    /// directly. It [reads](Self::read) `from`, and the launch's outcome becomes that of the staging.
    ///
    /// To download what the launch itself writes, name the write first. It must then have every byte of `from`.
    ///
    /// # Errors
    /// As [`read`](Self::read), also for an earlier launch of this download that has not ended. [`Error::InvalidUse`]
    /// if `from` is not the memory that was bound. Either way nothing has changed.
    pub fn replay_download<'b>(
        &mut self,
        download: &mut BoundDownload,
        from: impl Into<BufferView<'b>>,
    ) -> Result<Operand> {
        let (binding, from) = (&mut download.0, from.into());
        let mut staging = BufferViewMut::from(&mut binding.staging);
        self.manager.engine.check_for(&staging.as_view())?;
        self.manager.engine.check_for(&from)?;
        binding.place.check(&from)?;
        // Both sides get their chance to refuse before either is marked.
        self.wait_to_write(&mut staging, Role::Overwritten)?;
        let operand = if self.writes_all_of(&from) { Operand::of(&from) } else { self.read(from)? };
        self.has_bound_transfers = true;
        self.mark_write(&mut staging)?;
        Ok(operand)
    }

    /// Whether each leaf's share of the view lies within one operand that the launch writes.
    fn writes_all_of(&self, view: &BufferView<'_>) -> bool {
        let [_, written] = self.operands();
        let mut whole_leaves = Vec::<Address>::new();
        for named in written {
            let Some(theirs) = &named.region else {
                whole_leaves.extend(named.operand.addresses());
                continue;
            };
            let [leaf] = view.memory() else { continue };
            let has_all = match view.leaf_region() {
                Some(ours) => theirs.footprint.contains(&ours.footprint),
                None => theirs.footprint.is_all(leaf.len),
            };
            if has_all && named.operand.address() == leaf.address.offset(theirs.start) {
                return true;
            }
        }
        whole_leaves.sort_unstable();
        let mut leaves = view.memory().iter().filter(|leaf| leaf.len > 0);
        leaves.all(|leaf| whole_leaves.binary_search(&leaf.address).is_ok())
    }
}
