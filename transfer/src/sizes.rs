//! Reads a buffer's dynamic sizes alone.

use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_backend::runtime::Mutex;
use bufferry_shape::{ArrayShape, Shape};

use crate::core::Core;
use crate::host::Keeper;
use crate::order::{Label, Promise, Work};
use crate::plan::{LeafCopy, Plan, check_sizes};
use crate::{BufferView, DefinitionEvent, Result, Transfer};

impl Core {
    pub fn read_sizes(self: &Arc<Self>, of: &BufferView<'_>) -> Result<Transfer<Shape>> {
        self.check_for(of)?;
        let dynamic = of.leaves().zip(of.places()).zip(of.shape().leaves()).filter_map(
            |((leaf, place), shape)| {
                Some((leaf, place, shape.as_array().filter(|array| !array.is_static())?))
            },
        );
        let mut sizes = vec![0i32; dynamic.clone().map(|(_, _, array)| array.rank()).sum()];
        let mut next = Address::of_host(sizes.as_mut_ptr().cast());
        let copies = dynamic.map(|(leaf, place, array)| {
            let len = array.rank() * size_of::<i32>();
            let copy = LeafCopy::plain(leaf, next, place, array.payload_byte_size(), len);
            next = next.offset(len);
            copy
        });
        let plan: Plan = copies.collect();

        // Shared, so that the sizes outlive the download whatever becomes of the task below.
        let sizes = Arc::new(sizes);
        // SAFETY: the keeper holds the sizes, and nothing reads them until the download has succeeded.
        let read = unsafe {
            self.start_download(of, plan, Keeper::owning(false, Arc::clone(&sizes)), None)
        }?;
        let (shape, root) = (of.shape().clone(), of.index().clone());
        let done = Promise::new(Label::new(Work::Download), read.needs_user());
        let slot = Arc::new(Mutex::new(None));
        let transfer = Transfer::delivered(
            DefinitionEvent::new(&self.device, [done.signal().clone()].into()),
            Arc::clone(&slot),
        );
        self.outcomes.spawn_started(async move {
            let current = read.await.and_then(|()| {
                let mut rest = &sizes[..];
                shape.try_map_arrays(|index, array| {
                    if array.is_static() {
                        return Ok(array.clone());
                    }
                    let sizes = rest.split_off(..array.rank()).unwrap_or_default();
                    let dimensions = check_sizes(sizes, array, || root.join(index))?;
                    Ok(ArrayShape::new(array.element_type(), dimensions)?
                        .with_layout(array.layout().clone())?)
                })
            });
            done.settle(current.map(|current| *slot.lock() = Some(current)));
        });
        Ok(transfer)
    }
}
