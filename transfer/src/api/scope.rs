//! Transfers that borrow host memory beyond their own call.

use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;

use bufferry_backend::runtime::Mutex;
use bufferry_literal::{LiteralMut, OwnedLiteral};

use super::{Destination, Source, TransferManager};
use crate::Result;
use crate::buffer::{BufferView, BufferViewMut, ShapedBuffer};
use crate::engine::{Call, WhenFull};
use crate::order::{DefinitionEvent, Dependencies, Transfer, check_may_block};

/// A labelled step whose transfers never block, may borrow from outside it, and are all over when it ends.
///
/// ```
/// use bufferry::{Device, Literal, LiteralMut, TransferManager};
///
/// let manager = TransferManager::new(Device::open_default()?);
/// let (input, mut output) = ([1u32, 2, 3], [0u32; 3]);
/// manager.scope("step 1", |step| {
///     let buffer = step.to_device(Literal::array(&input, [3])?)?;
///     step.from_device_into(&buffer, LiteralMut::array(&mut output, [3])?)?;
///     Ok(())
/// })?;
/// assert_eq!(output, input);
/// # Ok::<(), bufferry::Error>(())
/// ```
pub struct Scope<'scope, 'env: 'scope> {
    manager: &'env TransferManager,
    label: &'env str,
    /// With whether the scope began it, and so may cancel it.
    unfinished: Mutex<Vec<(DefinitionEvent, bool)>>,
    /// Each transfer that borrows memory has a clone, until it is done with that memory.
    loan: Mutex<Option<mpsc::Sender<Infallible>>>,
    /// Both lifetimes are invariant, as in [`std::thread::Scope`], so that no borrow can be shortened.
    _invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl TransferManager {
    /// Runs `body`, then waits for every transfer that it began through the [`Scope`], even if it panics.
    /// The error is `body`'s, or else that of the first of them that failed. `label` names the step in spans.
    ///
    /// At the handle's [deadline](Self::with_deadline) it cancels those transfers, and waits only until they have let
    /// go of what they borrowed.
    pub fn scope<'env, R>(
        &'env self,
        label: &'env str,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let _span = tracing::debug_span!("step", step = label, device = %self.device()).entered();
        let _in_file = (self.engine.trace_file.as_ref())
            .map(|file| file.begin("step", serde_json::json!({ "step": label })));
        let (loan, loans) = mpsc::channel();
        let (unfinished, loan) = (Mutex::default(), Mutex::new(Some(loan)));
        let scope = Scope { manager: self, label, unfinished, loan, _invariant: PhantomData };
        let ending = Ending { scope: &scope, loans };
        let result = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let outcome = ending.wait();
        let value = result.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        outcome.map(|()| value)
    }
}

/// Dropping it waits until no transfer of the scope borrows anything.
struct Ending<'a, 'scope, 'env> {
    scope: &'a Scope<'scope, 'env>,
    loans: mpsc::Receiver<Infallible>,
}

impl Ending<'_, '_, '_> {
    fn wait(self) -> Result<()> {
        let unfinished = std::mem::take(&mut *self.scope.unfinished.lock());
        let mut outcome = Ok(());
        for (event, is_ours) in &unfinished {
            let waited = event.wait_until(self.scope.manager.deadline);
            if *is_ours && waited.is_err() {
                event.cancel();
            }
            outcome = outcome.and(waited);
        }
        outcome
    }
}

impl Drop for Ending<'_, '_, '_> {
    fn drop(&mut self) {
        // A forked child has none of the threads that hold the loans.
        if self.scope.manager.device().check_process().is_ok() {
            self.scope.loan.lock().take();
            _ = self.loans.recv();
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// [`TransferManager::to_device`], with a borrow that lasts to the end of the scope.
    pub fn to_device(&'scope self, source: impl Into<Source<'scope>>) -> Result<ShapedBuffer> {
        let source = self.lend(source.into());
        let mut buffer = self.manager.allocate_for(&source, WhenFull::TakeBusy)?;
        self.include::<()>(self.manager.upload(source, (&mut buffer).into(), self.call())?);
        Ok(buffer)
    }

    /// [`TransferManager::to_device_into`], with a borrow that lasts to the end of the scope.
    pub fn to_device_into<'b>(
        &'scope self,
        source: impl Into<Source<'scope>>,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Transfer> {
        let (source, mut to) = (self.lend(source.into()), to.into());
        self.check_may_wait(|| {
            let mut dependencies = Dependencies::default();
            to.add_write_dependencies(&mut dependencies).is_ok() && dependencies.needs_user()
        })?;
        Ok(self.include(self.manager.upload(source, to, self.call())?))
    }

    /// [`TransferManager::download`] without blocking. Borrowed memory can be read once the scope has ended.
    /// A refusal comes through the transfer, and is the scope's error too.
    pub fn download<'b, T>(
        &'scope self,
        from: impl Into<BufferView<'b>>,
        to: impl Into<Destination<'scope, T>>,
    ) -> Transfer<T> {
        let (from, to) = (from.into(), self.lend_destination(to.into()));
        self.include(to.start(self.manager, &from, self.call(), self.check_may_read(&from)))
    }

    /// [`TransferManager::from_device_into`] without blocking. The memory can be read once the scope has ended.
    pub fn from_device_into<'b>(
        &'scope self,
        from: impl Into<BufferView<'b>>,
        to: LiteralMut<'scope>,
    ) -> Result<Transfer> {
        self.try_download(&from.into(), self.lend_destination(to.into()))
    }

    /// [`TransferManager::from_device_async`], as part of this step.
    pub fn from_device<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
    ) -> Result<Transfer<OwnedLiteral>> {
        self.try_download(&from.into(), Destination::allocated())
    }

    /// Makes the scope also wait for other work, such as a launch or a copy, and report its failure.
    pub fn watch(&self, event: &DefinitionEvent) -> Result<()> {
        event.check_may_block()?;
        self.note(event, false);
        Ok(())
    }

    fn call(&self) -> Call<'_> {
        Call { step: Some(self.label), deadline: None }
    }

    fn lend(&'scope self, source: Source<'scope>) -> Source<'scope> {
        // SAFETY: the scope ends only when its loans have been dropped, and the borrow outlasts the scope.
        unsafe { source.lent_until(self.loan.lock().clone()) }
    }

    fn lend_destination<T>(&'scope self, to: Destination<'scope, T>) -> Destination<'scope, T> {
        // SAFETY: as for a source.
        unsafe { to.lent_until(self.loan.lock().clone()) }
    }

    fn try_download<T>(
        &self,
        from: &BufferView<'_>,
        to: Destination<'_, T>,
    ) -> Result<Transfer<T>> {
        self.check_may_read(from)?;
        Ok(self.include(to.try_start(self.manager, from, self.call())?))
    }

    fn check_may_read(&self, from: &BufferView<'_>) -> Result<()> {
        self.check_may_wait(|| from.definition_event().needs_user())
    }

    /// The end of a scope cannot refuse to wait, so work that could deadlock it there is refused here.
    fn check_may_wait(&self, needs_user: impl FnOnce() -> bool) -> Result<()> {
        self.manager.engine.check()?;
        check_may_block(self.manager.device(), || self.manager.deadline.is_none() && needs_user())
    }

    fn include<T>(&self, transfer: Transfer<T>) -> Transfer<T> {
        self.note(transfer.event(), true);
        transfer
    }

    fn note(&self, event: &DefinitionEvent, is_ours: bool) {
        let mut unfinished = self.unfinished.lock();
        // Pruning only when full, and leaving room behind, keeps a long step linear and small.
        if unfinished.len() == unfinished.capacity() {
            unfinished.retain(|(event, _)| !event.has_succeeded());
            let kept = unfinished.len();
            unfinished.reserve(kept);
        }
        unfinished.push((event.clone(), is_ours));
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("label", &self.label).finish_non_exhaustive()
    }
}
