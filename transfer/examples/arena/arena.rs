//! Runs operations on the regions of one buffer.
//!
//! Nothing here knows which tensors share bytes. Each write follows the earlier reads and writes of its own range,
//! whichever streams they are on.

use bufferry::{
    ArrayShape, BufferViewMut, Layout, Literal, OwnedLiteral, PrimitiveType, Priority, Region,
    Result, Shape, ShapedBuffer, Stream, Transfer, TransferManager,
};

use crate::graph::{Kernel, Op, Tensor};

pub struct Arena {
    manager: TransferManager,
    compute: Stream,
    bytes: ShapedBuffer,
}

fn region(tensor: Tensor) -> Result<Region> {
    Ok(Region::at(tensor.offset, &Shape::array(tensor.element, tensor.size)?))
}

/// The same bytes as the transposed matrix, which then lies column by column.
fn transposed_region(tensor: Tensor) -> Result<Region> {
    let array = ArrayShape::new(tensor.element, [tensor.size[1], tensor.size[0]])?;
    Ok(Region::at(tensor.offset, &array.with_layout(Layout::column_major(2))?.into()))
}

impl Arena {
    pub fn new(manager: &TransferManager, len: usize) -> Result<Self> {
        Ok(Self {
            manager: manager.clone(),
            compute: manager.device().create_stream(Priority::Default)?,
            bytes: manager.allocate_zeroed(&Shape::array(PrimitiveType::U8, [len])?)?,
        })
    }

    pub fn bytes(&self) -> &ShapedBuffer {
        &self.bytes
    }

    pub fn upload(&mut self, values: &[f32], to: Tensor) -> Result<Transfer> {
        let source = Literal::array(values, to.size)?;
        self.manager.to_device_into(source, self.bytes.region_mut(&region(to)?)?)
    }

    pub fn download(&self, from: Tensor) -> Result<Transfer<OwnedLiteral>> {
        Ok(self.manager.from_device_async(self.bytes.region(&region(from)?)?))
    }

    /// Starts an operation.
    pub fn run(&mut self, output: Tensor, op: Op, tokens: &[usize]) -> Result<()> {
        match op {
            Op::Lookup(table) => {
                let regions = [&region(table)?, &region(output)?];
                let mut views = BufferViewMut::from(&mut self.bytes).split(regions)?;
                let rows = Region::indices(0, tokens);
                let (to, table) = (views.remove(1), views[0].as_view());
                self.manager.copy(table.region(&rows)?).over(&self.manager, to)?;
            }
            Op::Cast(input) => {
                let regions = [&region(input)?, &region(output)?];
                let mut views = BufferViewMut::from(&mut self.bytes).split(regions)?;
                let (to, from) = (views.remove(1), views[0].as_view());
                self.manager.copy(from).cast(output.element).over(&self.manager, to)?;
            }
            Op::Transpose(input) => {
                let (from, to) = (region(input)?, transposed_region(output)?);
                self.manager.copy_within(&mut self.bytes, &from, &to)?;
            }
            Op::Compute(kernel, inputs) | Op::Update(kernel, inputs) => {
                let updates = matches!(op, Op::Update(..));
                match self.manager.device().info().host_addressable {
                    true => self.launch(kernel, inputs, output, updates)?,
                    false => self.run_on_cpu(kernel, inputs, output, updates)?,
                }
            }
        }
        Ok(())
    }

    /// One launch reads some regions of the arena, and writes another in place.
    fn launch(
        &mut self,
        kernel: Kernel,
        inputs: &[Tensor],
        to: Tensor,
        updates: bool,
    ) -> Result<()> {
        let mut launch = self.manager.launch(&self.compute)?;
        for &input in inputs {
            launch.read(self.bytes.region(&region(input)?)?)?;
        }
        let output = self.bytes.region_mut(&region(to)?)?;
        if updates { launch.update(output) } else { launch.overwrite(output) }?;
        launch.run(move |inputs, outputs| {
            let mut values = floats(outputs[0]);
            kernel(&Vec::from_iter(inputs.iter().copied().map(floats)), &mut values);
            for (bytes, value) in outputs[0].as_chunks_mut().0.iter_mut().zip(values) {
                *bytes = value.to_ne_bytes();
            }
        })?;
        Ok(())
    }

    /// A GPU cannot run a closure, so this is a runtime's fallback for an operation that has no kernel there. With
    /// one, it would give that the addresses of the same launch's operands, and call `Launch::commit`.
    fn run_on_cpu(
        &mut self,
        kernel: Kernel,
        inputs: &[Tensor],
        to: Tensor,
        updates: bool,
    ) -> Result<()> {
        let fetch = |tensor| Ok(self.download(tensor)?.wait()?.to_vec::<f32>(&[])?);
        let inputs = inputs.iter().copied().map(fetch).collect::<Result<Vec<_>>>()?;
        let mut values = if updates { fetch(to)? } else { vec![0.0; to.count()] };
        kernel(&inputs, &mut values);
        self.upload(&values, to).map(drop)
    }
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
}
