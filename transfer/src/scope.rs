//! Transfers that borrow host memory beyond their own call.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};

use bufferry_backend::runtime::Mutex;
use bufferry_literal::{LiteralMut, OwnedLiteral};

use crate::host::Keeper;
use crate::order::{Gate, check_may_block};
use crate::{
    BufferView, BufferViewMut, DefinitionEvent, Result, ShapedBuffer, Source, Transfer,
    TransferManager,
};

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
    unfinished: Mutex<Vec<DefinitionEvent>>,
    /// Both lifetimes are invariant, as in [`std::thread::Scope`], so that no borrow can be shortened.
    _invariant: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl TransferManager {
    /// Runs `body`, then waits for every transfer that it began through the [`Scope`], even if it panics.
    /// The error is `body`'s, or else that of the first of them that failed. `label` names the step in spans.
    pub fn scope<'env, R>(
        &'env self,
        label: &'env str,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let _span = tracing::debug_span!("step", step = label, device = %self.device()).entered();
        let scope =
            Scope { manager: self, label, unfinished: Mutex::default(), _invariant: PhantomData };
        let result = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let unfinished = std::mem::take(&mut *scope.unfinished.lock());
        let outcome =
            unfinished.iter().map(DefinitionEvent::wait_regardless).fold(Ok(()), Result::and);
        let value = result.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        outcome.map(|()| value)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// [`TransferManager::to_device`], with a borrow that lasts to the end of the scope.
    pub fn to_device(&'scope self, source: impl Into<Source<'scope>>) -> Result<ShapedBuffer> {
        // SAFETY: the scope outlasts the transfer, and the borrow outlasts the scope.
        let (buffer, transfer) =
            self.manager.upload_new(unsafe { source.into().scoped() }, Some(self.label))?;
        self.include(transfer.event());
        Ok(buffer)
    }

    /// [`TransferManager::to_device_into`], with a borrow that lasts to the end of the scope.
    pub fn to_device_into<'b>(
        &'scope self,
        source: impl Into<Source<'scope>>,
        to: impl Into<BufferViewMut<'b>>,
    ) -> Result<Transfer> {
        let (source, mut to) = (source.into(), to.into());
        self.check_may_wait(|| {
            let mut gate = Gate::default();
            to.gate_write(&mut gate).is_ok() && gate.needs_user()
        })?;
        // SAFETY: the scope outlasts the transfer, and the borrow outlasts the scope.
        let transfer = self.manager.0.upload(unsafe { source.scoped() }, to, Some(self.label))?;
        self.include(transfer.event());
        Ok(transfer)
    }

    /// [`TransferManager::from_device_into`] without blocking. The memory can be read once the scope has ended.
    pub fn from_device_into<'b>(
        &'scope self,
        from: impl Into<BufferView<'b>>,
        mut to: LiteralMut<'scope>,
    ) -> Result<Transfer> {
        let from = from.into();
        let plan = self.manager.plan_download(&from, &mut to)?;
        self.check_may_wait(|| from.definition_event().needs_user())?;
        // SAFETY: the scope outlasts the transfer, and the exclusive borrow outlasts the scope.
        let done = unsafe {
            self.manager.0.start_download(&from, plan, Keeper::scoped(), Some(self.label))
        }?;
        self.include(&done);
        Ok(Transfer::new(done, ()))
    }

    /// [`TransferManager::from_device_async`], as part of this step.
    pub fn from_device<'b>(
        &self,
        from: impl Into<BufferView<'b>>,
    ) -> Result<Transfer<OwnedLiteral>> {
        let from = from.into();
        self.check_may_wait(|| from.definition_event().needs_user())?;
        let transfer = self.manager.download_new(&from, Some(self.label))?;
        self.include(transfer.event());
        Ok(transfer)
    }

    /// Makes the scope also wait for other work, such as a launch or a copy, and report its failure.
    pub fn watch(&self, event: &DefinitionEvent) -> Result<()> {
        event.check_may_block()?;
        self.include(event);
        Ok(())
    }

    /// The end of a scope cannot refuse to wait, so work that could deadlock it there is refused here.
    fn check_may_wait(&self, needs_user: impl FnOnce() -> bool) -> Result<()> {
        self.manager.0.check()?;
        check_may_block(self.manager.device(), needs_user)
    }

    fn include(&self, event: &DefinitionEvent) {
        let mut unfinished = self.unfinished.lock();
        // Pruning only when full, and leaving room behind, keeps a long step linear and small.
        if unfinished.len() == unfinished.capacity() {
            unfinished.retain(|event| !event.has_succeeded());
            let kept = unfinished.len();
            unfinished.reserve(kept);
        }
        unfinished.push(event.clone());
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("label", &self.label).finish_non_exhaustive()
    }
}
