//! `Endpoint.offer` and `bufferry.Offer`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bufferry_remote::{self as remote, Terms};
use pyo3::prelude::*;

use super::structure::Structure;
use super::ticket::{self, Ticket};
use crate::array::Array;
use crate::dtype::Cast;
use crate::error::Result;
use crate::loans::Borrower;
use crate::manager::Manager;
use crate::storage::Locked;
use crate::tree::Tree;
use crate::{upload, wait};

#[pyclass(frozen, module = "bufferry")]
pub struct Offer {
    #[pyo3(get)]
    ticket: Py<Ticket>,
    manager: Py<Manager>,
    standing: Arc<Standing>,
}

/// An offer as its arrays' loans see it. It lasts until the offer's end, even if Python drops the handle.
pub struct Standing {
    offer: remote::Offer,
    is_withdrawn: AtomicBool,
    token: Arc<()>,
}

impl Standing {
    /// Whether a write would wait for pulls that may never come. After a withdrawal it follows only those under way.
    pub fn takes_pulls(&self) -> bool {
        !self.is_withdrawn.load(Ordering::Relaxed) && self.offer.event().status().is_none()
    }
}

#[pymethods]
impl Offer {
    fn withdraw(&self) -> Result<()> {
        self.manager.get().0.device().check_process()?;
        self.standing.offer.withdraw();
        self.standing.is_withdrawn.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn has_ended(&self) -> Result<bool> {
        Ok(self.standing.offer.event().status().transpose()?.is_some())
    }

    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> Result<()> {
        wait::for_outcome(py, self.standing.offer.event(), wait::deadline(timeout)?)
    }
}

pub fn offer(
    endpoint: &remote::Endpoint,
    manager: &Bound<'_, Manager>,
    tree: &Bound<'_, PyAny>,
    terms: Terms,
) -> Result<Offer> {
    let (py, tree) = (tree.py(), Tree::new(tree)?);
    let structure = Structure::of_tree(&tree)?;
    // Before there is an offer that nobody could pull.
    ticket::json(&structure)?;

    // Another library's array is copied, since nothing could keep it from being changed or freed while it is on offer.
    let mut given = Vec::new();
    let in_place = |array: &Array| {
        given.push(array.clone());
        array.squeezed().filter(|array| array.is_on(manager.get()))
    };
    let arrays =
        Vec::from_iter(upload::to_arrays(&tree, manager, Cast::default(), false, in_place)?);

    let is_leaf = tree.is_leaf();
    let standing = wait::for_memory_unlocked(py, None, || {
        let locked = Locked::new(arrays.iter().chain(&given).map(|array| &*array.leaf))?;
        let views = arrays.iter().map(|array| array.to_read(locked.buffer(&array.leaf)));
        let mut views = views.collect::<Result<Vec<_>>>()?;
        let endpoint = endpoint.with_deadline(wait::at_once());
        let offer = match is_leaf {
            true => endpoint.offer(views.remove(0), terms),
            false => endpoint.offer_all(views, terms),
        }?;
        let standing =
            Arc::new(Standing { offer, is_withdrawn: false.into(), token: Arc::default() });
        // Also those that were copied, so that the rule for writes has no exception.
        for array in &given {
            array.lend(Borrower::Offer(Arc::downgrade(&standing)), &standing.token);
        }
        Ok(standing)
    })?;
    let kept = Arc::clone(&standing);
    standing.offer.event().on_ready(move |_| drop(kept));

    let ticket = Ticket { inner: standing.offer.ticket().clone(), structure };
    Ok(Offer { ticket: Py::new(py, ticket)?, manager: manager.clone().unbind(), standing })
}
