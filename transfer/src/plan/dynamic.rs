//! The half of a download's plan that has to wait until the dynamic sizes have come from the device.

use std::sync::Arc;

use bufferry_backend::Address;
use bufferry_literal::relayout::{PlanCache, Values};
use bufferry_shape::{ArrayShape, Shape};

use super::leaf::{HostLeaf, LeafPlanner, Sizes, bounds};
use super::{Direction, Plan, Segment};
use crate::Result;
use crate::buffer::{LeafMemory, LeafRegion};

#[derive(Clone, Debug, Default)]
pub(crate) struct DynamicLeaves(Vec<DynamicLeaf>);

#[derive(Clone, Debug)]
pub(super) struct DynamicLeaf {
    leaf: usize,
    host: HostLeaf,
    host_array: ArrayShape,
    array: ArrayShape,
    /// Without its block, which the job holds.
    memory: LeafMemory,
    region: Option<Arc<LeafRegion>>,
    /// The bounds, until the device's sizes arrive.
    sizes: Sizes,
}

impl DynamicLeaf {
    pub fn new(planner: &LeafPlanner<'_>, host: HostLeaf) -> Self {
        Self {
            leaf: planner.leaf,
            host,
            host_array: planner.host_array.clone(),
            array: planner.array.clone(),
            memory: planner.memory.unowned(),
            region: planner.region.cloned(),
            sizes: bounds(planner.array),
        }
    }
}

impl DynamicLeaves {
    pub(super) fn push(&mut self, leaf: DynamicLeaf) {
        self.0.push(leaf);
    }

    pub(super) fn bind_host(&mut self, leaf: usize, host: HostLeaf) {
        if let Ok(position) = self.0.binary_search_by_key(&leaf, |dynamic| dynamic.leaf) {
            self.0[position].host = host;
        }
    }

    /// The most that the leaves may come to.
    pub fn bound_bytes(&self) -> usize {
        self.0.iter().map(|leaf| leaf.array.device_byte_size()).sum()
    }

    /// Segments that bring the sizes here. They point into `self`, which must not be touched while they run.
    pub fn plan_sizes(&mut self) -> Plan {
        let segments =
            self.0.iter_mut().map(|DynamicLeaf { leaf, array, memory, region, sizes, .. }| {
                let host = Address::of_host(sizes.as_mut_ptr().cast());
                sizes_segment(*leaf, host, memory, region.as_deref(), array)
            });
        segments.collect()
    }

    /// Checks the sizes that have come, and adds segments of just the bytes that hold valid elements.
    pub fn plan_elements(&self, cache: &PlanCache, tree: &Shape, plan: &mut Plan) -> Result<()> {
        for DynamicLeaf { leaf, host, host_array, array, memory, region, sizes } in &self.0 {
            let (direction, values, leaf) = (Direction::FromDevice, Values::Unchecked, *leaf);
            let planner = LeafPlanner {
                direction,
                values,
                cache,
                tree,
                leaf,
                host_array,
                array,
                memory,
                region: region.as_ref(),
                device: None,
            };
            let dimensions = planner.check_sizes(sizes)?;
            plan.push(planner.dynamic_payload(host, &dimensions)?);
        }
        Ok(())
    }

    /// Gives the destinations their sizes.
    ///
    /// # Safety
    /// The literal that was planned for is still borrowed or owned by the transfer.
    pub unsafe fn store_sizes(&self) {
        for DynamicLeaf { host, sizes, .. } in &self.0 {
            if let Some(at) = host.extras.as_ref().and_then(|extras| extras.sizes_at) {
                // SAFETY: a dynamic leaf has an aligned `i32` for each dimension, and the caller keeps it ours.
                unsafe {
                    at.as_ptr().cast::<i32>().copy_from_nonoverlapping(sizes.as_ptr(), sizes.len())
                };
            }
        }
    }
}

/// The sizes of `array`, which is a region of a leaf or else the leaf. A static array has none.
pub(crate) fn sizes_segment(
    leaf: usize,
    host: Address,
    memory: &LeafMemory,
    region: Option<&LeafRegion>,
    array: &ArrayShape,
) -> Segment {
    let (start, payload) = (region.map_or(0, |region| region.start), array.payload_byte_size());
    Segment::plain(leaf, host, memory, start + payload, array.device_byte_size() - payload)
}
