//! `Endpoint.pull` and `Endpoint.pull_into`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bufferry::{ArrayShape, BufferViewMut, Region, Shape, Transfer};
use bufferry_remote as remote;
use pyo3::prelude::*;

use super::ticket::Ticket;
use crate::array::Array;
use crate::dtype::{self, Cast};
use crate::error::{Failure, Result};
use crate::like::Framework;
use crate::manager::Manager;
use crate::source::from_dlpack;
use crate::storage::Locked;
use crate::{copy, download, wait};

pub struct Pull<'a, 'py> {
    pub endpoint: &'a remote::Endpoint,
    pub manager: &'a Bound<'py, Manager>,
    pub ticket: &'a Ticket,
    pub deadline: Instant,
    pub non_blocking: bool,
}

impl<'py> Pull<'_, 'py> {
    pub fn to_new(&self, like: Option<Framework>) -> Result<Bound<'py, PyAny>> {
        if like.is_some() && self.non_blocking {
            return Err(Failure::invalid(
                "a framework's array cannot report a failed pull, so like goes without non_blocking",
            ));
        }
        let (py, tree) = (self.manager.py(), self.ticket.tree(self.manager.py())?);
        let arrays = self.allocate(self.ticket.arrays()?)?;
        self.fill(&arrays)?;

        let is_download = like == Some(Framework::NumPy) && self.manager.get().is_cuda();
        let (like, blame) = (like.filter(|_| !is_download), |leaf, why| tree.blame(leaf, why));
        let pulled = tree.rebuild(py, Framework::give_all(like, py, arrays.into_iter(), blame)?)?;
        if is_download { download::from_device(&pulled, None) } else { Ok(pulled) }
    }

    pub fn over(&self, out: &Bound<'py, PyAny>) -> Result<()> {
        let (py, tree) = (out.py(), self.ticket.tree(out.py())?);
        let mut places = tree.leaves_of(out)?.into_iter().zip(self.ticket.arrays()?);
        // All are checked before the offer is asked, since that uses up one of its pulls.
        let targets = tree.try_map(|_| {
            let (object, offered) = places.next().expect("one for each leaf");
            self.target(&object, &offered)
        })?;
        check_apart(&targets, |leaf, failure| tree.blame(leaf, failure))?;

        let direct = Vec::from_iter(targets.iter().map(|to| self.direct(to)));
        let others = targets.iter().zip(&direct).filter(|(_, direct)| direct.is_none());
        let others = Vec::from_iter(others.map(|(to, _)| to));
        let between =
            self.allocate(others.iter().map(|to| to.row_major()).collect::<Result<_>>()?)?;
        let mut spare = between.iter().cloned();
        self.fill(&Vec::from_iter(
            direct.into_iter().filter_map(|to| to.or_else(|| spare.next())),
        ))?;

        let copies = between.iter().zip(others).map(|(from, to)| {
            let from = from.recast(Region::reshape(to.view_dimensions()))?;
            copy::over(py, &from, to, Cast::default())
        });
        copies.collect::<Result<Vec<_>>>()?.iter().try_for_each(|copy| self.finish(copy))
    }

    /// The array that a leaf of `out` stands for, if it fits and may be written.
    fn target(&self, object: &Bound<'py, PyAny>, offered: &ArrayShape) -> Result<Array> {
        if self.non_blocking && !object.is_exact_instance_of::<Array>() {
            return Err(Failure::invalid(
                "a framework's array cannot wait for a pull, so non_blocking takes only bufferry.Arrays",
            ));
        }
        let to = from_dlpack(object, Some(false), None)?;
        if to.row_major()? != *offered {
            let (name, wanted) = (dtype::name(offered.element_type()), offered.dimensions());
            let (own, found) = (dtype::name(to.element()), to.dimensions());
            return Err(Failure::invalid(format!(
                "out is {own}{found:?}, but the offer has {name}{wanted:?}"
            )));
        }
        match to.write(|view| Ok(view.as_view().is_frozen()?))? {
            true => Err(Failure::invalid("out is read-only")),
            false => Ok(to),
        }
    }

    /// The array as NIXL may write it, or `None` if its data goes through a temporary one.
    ///
    /// A read cannot be called back, and may land after its pull has failed. Our own later writes follow it, but
    /// another library's would not.
    fn direct(&self, to: &Array) -> Option<Array> {
        to.squeezed().filter(|to| to.is_on(self.manager.get()) && !to.leaf.storage.is_foreign)
    }

    fn allocate(&self, arrays: Vec<ArrayShape>) -> Result<Vec<Array>> {
        let (py, transfers) = (self.manager.py(), &self.manager.get().0);
        let shape = transfers.device_shape(&Shape::tuple(arrays.into_iter().map(Shape::from))?)?;
        let buffer = wait::for_memory(py, transfers, |soon| Ok(soon.allocate(&shape)?))?;
        Ok(Array::all_of(self.manager, buffer).collect())
    }

    /// Pulls into an array for each of the ticket's. They share no byte.
    fn fill(&self, arrays: &[Array]) -> Result<()> {
        let Self { endpoint, ticket, deadline, .. } = *self;
        let transfer = wait::for_memory_until(self.manager.py(), |end| {
            let locked = Locked::new(arrays.iter().map(|array| &*array.leaf))?;
            let views = arrays.iter().map(|array| {
                let buffer = locked.buffer(&array.leaf);
                array.check_loans(buffer, true)?;
                // SAFETY: the lock keeps other calls away, and this one writes no byte twice.
                array.leaf.view_mut(unsafe { BufferViewMut::shared(buffer) }, array.regions())
            });
            let views = views.collect::<Result<Vec<_>>>()?;
            Ok(endpoint.with_deadline(end).pull_into_all(&ticket.inner, views, deadline)?)
        })?;
        self.finish(&transfer)
    }

    fn finish(&self, transfer: &Transfer) -> Result<()> {
        if self.non_blocking { Ok(()) } else { wait::finish(self.manager.py(), transfer) }
    }
}

/// Refuses arrays that share bytes. `blame` is told the position of the later one.
fn check_apart(arrays: &[Array], blame: impl Fn(usize, Failure) -> Failure) -> Result<()> {
    let mut by_leaf = HashMap::<_, Vec<&Array>>::new();
    for (position, array) in arrays.iter().enumerate() {
        let earlier = by_leaf.entry(Arc::as_ptr(&array.leaf)).or_default();
        for other in earlier.iter() {
            if array.overlaps(other)? {
                let refusal = Failure::invalid("it shares bytes with an earlier array of out");
                return Err(blame(position, refusal));
            }
        }
        earlier.push(array);
    }
    Ok(())
}
