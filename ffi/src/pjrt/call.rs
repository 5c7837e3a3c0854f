//! The way into every function of the table, from callers of any version.

use std::ops::Deref;

use super::Error;
use super::sys::args::Args;
use crate::xla_abi::{Field, Given, Ref, Result, Role, Status};

/// A function of the table. It gives null, or an error that the caller must destroy.
///
/// # Safety
/// The argument is null or has as many bytes as its `struct_size` says. Each pointer in it is null or live, and the
/// memory that it lends stays so for as long as the header demands.
pub type Slot<A> = unsafe extern "C" fn(*mut A) -> Ref<Error>;

/// One call. It dereferences to the arguments as they were given.
pub(super) struct Call<'a, A> {
    given: Given<'a, A>,
    /// The arguments as they go back.
    pub out: A,
}

impl<'a, A> Deref for Call<'a, A> {
    type Target = Given<'a, A>;

    fn deref(&self) -> &Self::Target {
        &self.given
    }
}

/// Runs `function` on a copy of the arguments, and copies its results back if it succeeds.
///
/// The caller's struct may be shorter or longer than ours and is partly uninitialised, so it is never borrowed.
///
/// # Safety
/// As for a [`Slot`].
#[inline]
pub(super) unsafe fn serve<A: Args>(
    theirs: *mut A,
    function: impl FnOnce(&mut Call<A>) -> Result<()>,
) -> Ref<Error> {
    Error::from_outcome(Status::catch(|| {
        // SAFETY: every version starts with its size.
        let size = if theirs.is_null() { 0 } else { unsafe { theirs.cast::<usize>().read() } };
        let size = if Some(size) == A::UNDERSTATED_SIZE { A::SIZE } else { size };
        if size < A::OLDEST_SIZE {
            return Err(too_short(A::STRUCT.name, size, A::OLDEST_SIZE));
        }
        let (mut given, mut out) = (A::default(), A::default());
        for ours in [&mut given, &mut out] {
            // SAFETY: theirs has `size` bytes, and a field that the caller sets allows any bits.
            unsafe { copy_fields(theirs, ours, size, Role::Out) };
        }
        // SAFETY: the caller's promise. The fields that it did not set are null.
        let mut call = Call { given: unsafe { Given::new(&given) }, out };
        function(&mut call)?;
        // SAFETY: theirs has `size` bytes.
        unsafe { copy_fields(&call.out, theirs, size, Role::In) };
        Ok(())
    }))
}

/// # Safety
/// Both sides have every field that ends within `size`.
#[inline]
unsafe fn copy_fields<A: Args>(from: *const A, to: *mut A, size: usize, skipped: Role) {
    for &Field { offset, size: len, role, .. } in A::STRUCT.fields {
        if role != skipped && offset + len <= size {
            // SAFETY: the caller's promise.
            unsafe { from.cast::<u8>().add(offset).copy_to(to.cast::<u8>().add(offset), len) };
        }
    }
}

#[cold]
fn too_short(name: &str, size: usize, least: usize) -> Status {
    Status::invalid(format!("{name} has {size} bytes, but every version has at least {least}"))
}
