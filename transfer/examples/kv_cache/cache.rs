//! The cache as a server would have it: one buffer of pages on the device, and one of swap space in pinned memory.
//!
//! No call here waits for the device. Each follows the earlier work on its own pages, and on no others.

use bufferry::{
    BufferView, Frontier, Layout, Literal, Op, OwnedLiteral, PINNED_HOST_SPACE, PrimitiveType,
    Priority, Region, Result, Shape, ShapedBuffer, Stream, Transfer, TransferManager, bf16,
};

/// The values of one token.
pub const TOKEN: usize = 512;
pub const TOKENS_PER_PAGE: usize = 16;
/// The values of one page, which make 16 KiB.
pub const PAGE: usize = TOKENS_PER_PAGE * TOKEN;

pub struct Cache {
    manager: TransferManager,
    compute: Stream,
    pages: ShapedBuffer,
    swap: ShapedBuffer,
}

/// The shape of so many pages.
pub fn pages_shape(count: usize) -> Result<Shape> {
    Ok(Shape::array(PrimitiveType::BF16, [count, TOKENS_PER_PAGE, TOKEN])?)
}

fn listed(pages: &[usize]) -> Region {
    Region::indices(0, pages)
}

impl Cache {
    pub fn new(manager: &TransferManager, pages: usize, swap_pages: usize) -> Result<Self> {
        let pinned = Layout::row_major(3).with_memory_space(PINNED_HOST_SPACE);
        let swap =
            pages_shape(swap_pages)?.try_map_arrays(|_, it| it.with_layout(pinned.clone()))?;
        Ok(Self {
            manager: manager.clone(),
            compute: manager.device().create_stream(Priority::Default)?,
            pages: manager.allocate_zeroed(&pages_shape(pages)?)?,
            swap: manager.allocate_zeroed(&swap)?,
        })
    }

    /// Scatters values from the host over some pages.
    pub fn prefill(&mut self, values: &[bf16], to: &[usize]) -> Result<Transfer> {
        let source = Literal::from_slice(&pages_shape(to.len())?, values)?;
        self.manager.to_device_into(source, self.pages.region_mut(&listed(to))?)
    }

    /// Scatters another buffer over some pages, once it has its data.
    pub fn receive(&mut self, from: &ShapedBuffer, to: &[usize]) -> Result<Transfer> {
        self.manager.copy(from).over(&self.manager, self.pages.region_mut(&listed(to))?)
    }

    /// The pages may be given to another request at once, since its writes follow this read.
    pub fn swap_out(&mut self, from: &[usize], to: &[usize]) -> Result<Transfer> {
        let (from, to) = (self.pages.region(&listed(from))?, self.swap.region_mut(&listed(to))?);
        self.manager.copy(from).over(&self.manager, to)
    }

    pub fn swap_in(&mut self, from: &[usize], to: &[usize]) -> Result<Transfer> {
        let (from, to) = (self.swap.region(&listed(from))?, self.pages.region_mut(&listed(to))?);
        self.manager.copy(from).over(&self.manager, to)
    }

    pub fn copy(&mut self, from: &[usize], to: &[usize]) -> Result<Transfer> {
        self.manager.copy_within(&mut self.pages, &listed(from), &listed(to))
    }

    /// One launch, which reads a request's full pages and writes a token into a slot of its last page.
    ///
    /// Device copies stand in for an attention kernel, so that this runs on every backend. Its result is all that
    /// it has read.
    pub fn decode(
        &mut self,
        full: &[usize],
        (page, slot): (usize, usize),
        token: &[bf16],
    ) -> Result<Transfer<OwnedLiteral>> {
        let token = self.manager.to_device(Literal::array(token, [TOKEN])?)?;
        let slot = Region::window([page, slot, 0], [1, 1, TOKEN], [1, 1, 1]);

        let mut launch = self.manager.launch(&self.compute)?;
        let history = launch.read(self.pages.region(&listed(full))?)?;
        let from = launch.read(&token)?.address();
        let to = launch.overwrite(self.pages.region_mut(&slot)?)?.address();
        let mut next = launch.output(history.shape())?.address();

        let mut kernel = vec![Op::Copy { from, to, len: TOKEN * size_of::<bf16>() }];
        for (from, len) in history.runs() {
            kernel.push(Op::Copy { from, to: next, len });
            next = next.offset(len);
        }
        // SAFETY: the kernel stays within the launch's operands, and writes all of the slot and of the output.
        let outputs = unsafe {
            self.compute.submit(&Frontier::default(), &kernel)?;
            launch.commit()
        }?;
        Ok(self.manager.from_device_async(&outputs[0]))
    }

    /// Some pages, to read.
    pub fn pages(&self, pages: &[usize]) -> Result<BufferView<'_>> {
        self.pages.region(&listed(pages))
    }

    /// All of the pages, and all of the swap space.
    pub fn buffers(&self) -> [&ShapedBuffer; 2] {
        [&self.pages, &self.swap]
    }
}
