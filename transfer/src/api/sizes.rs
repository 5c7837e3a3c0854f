//! Reads a buffer's dynamic sizes alone.

use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_shape::{ArrayShape, Shape};

use super::TransferManager;
use crate::Result;
use crate::buffer::BufferView;
use crate::engine::{HostHold, PlanRef, Request};
use crate::order::{Delivery, Transfer, Value};
use crate::plan::{check_sizes, sizes_segment};

impl TransferManager {
    /// Reads only the run-time sizes of the dynamic leaves, and gives the static shape that they make.
    #[doc(alias = "ReadDynamicShapes")]
    #[must_use = "the shape, or the error, comes through the transfer"]
    pub fn current_shape<'b>(&self, of: impl Into<BufferView<'b>>) -> Transfer<Shape> {
        let delivery = Delivery::default();
        self.read_sizes(&of.into(), Arc::clone(&delivery))
            .map_or_else(
                |error| Transfer::refused(self.device(), error),
                Transfer::cancelled_on_drop,
            )
            .with(Value::Delivered(delivery))
    }

    fn read_sizes(&self, of: &BufferView<'_>, delivery: Delivery<Shape>) -> Result<Transfer> {
        self.engine.check_for(of)?;
        let dynamic = of.leaves().zip(of.memory()).zip(of.shape().leaves()).filter_map(
            |((leaf, memory), shape)| {
                Some((leaf, memory, shape.as_array().filter(|array| !array.is_static())?))
            },
        );
        let mut sizes = vec![0i32; dynamic.clone().map(|(_, _, array)| array.rank()).sum()];
        let mut next = Address::of_host(sizes.as_mut_ptr().cast());
        let segments = dynamic.map(|(leaf, memory, array)| {
            let segment =
                sizes_segment(leaf, next, memory, of.leaf_region().map(Arc::as_ref), array);
            next = next.offset(segment.len);
            segment
        });
        let mut plan = segments.collect();

        let (shape, root) = (of.shape().clone(), of.index().clone());
        let hold = HostHold::then(move |outcome| {
            outcome?;
            let mut rest = &sizes[..];
            let current = shape.try_map_arrays(|index, array| -> Result<_> {
                if array.is_static() {
                    return Ok(array.clone());
                }
                let sizes = rest.split_off(..array.rank()).unwrap_or_default();
                let dimensions = check_sizes(sizes, array, || root.join(index))?;
                Ok(ArrayShape::new(array.element_type(), dimensions)?
                    .with_layout(array.layout().clone())?)
            })?;
            *delivery.lock() = Some(current);
            Ok(())
        });
        // SAFETY: the hold has the sizes, and reads them only when it is released.
        self.engine.start(
            unsafe { Request::download(of, PlanRef::Own(&mut plan), Some(hold)) },
            self.call(),
        )
    }
}
