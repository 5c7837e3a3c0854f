//! The way into every function of the table, from callers of any version.

use super::Error;
use super::sys::args::Args;
use crate::xla_abi::{Field, Ref, Result, Role, Status};

/// A function of the table. It gives null, or an error that the caller must destroy.
///
/// # Safety
/// The argument is null or has as many bytes as its `struct_size` says. Each pointer in it is null or live, and the
/// memory that it lends stays so for as long as the header demands.
pub type Slot<A> = unsafe extern "C" fn(*mut A) -> Ref<Error>;

/// Runs `function` on a copy of the arguments, and copies its results back if it succeeds.
///
/// The caller's struct may be shorter or longer than ours and is partly uninitialised, so it is never borrowed.
///
/// # Safety
/// As for a [`Slot`].
#[inline]
pub(super) unsafe fn serve<A: Args>(
    theirs: *mut A,
    function: impl FnOnce(&mut A) -> Result<()>,
) -> Ref<Error> {
    Error::from_outcome(Status::catch(|| {
        // SAFETY: every version starts with its size.
        let size = if theirs.is_null() { 0 } else { unsafe { theirs.cast::<usize>().read() } };
        if size < A::OLDEST_SIZE {
            return Err(too_short(A::STRUCT.name, size, A::OLDEST_SIZE));
        }
        let mut ours = A::default();
        // SAFETY: theirs has `size` bytes, and a field that the caller sets allows any bits.
        unsafe { copy_fields(theirs, &mut ours, size, Role::Out) };
        function(&mut ours)?;
        // SAFETY: theirs has `size` bytes.
        unsafe { copy_fields(&ours, theirs, size, Role::In) };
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
