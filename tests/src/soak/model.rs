//! What a buffer must hold, in plain vectors.

use bufferry::{
    ArrayShape, Dimension, Error, Layout, Literal, OwnedLiteral, PINNED_HOST_SPACE, PrimitiveType,
    Shape, UNPINNED_HOST_SPACE,
};
use fastrand::Rng;

use super::Checked;
use super::faults::Since;

/// A matrix, and how one side holds it.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    width: usize,
    rows: usize,
    columns: usize,
    by_column: bool,
    /// Whether `rows` and `columns` are only bounds.
    is_dynamic: [bool; 2],
    pub space: u32,
}

impl Matrix {
    /// From empty to a few dozen of the smallest chunks.
    fn draw(random: &mut Rng, may_be_dynamic: bool) -> Self {
        let longest = [3, 12, 12, 40, 90][random.usize(..5)];
        let (rows, columns) = (random.usize(..longest), random.usize(1..longest));
        // An empty one stays static, so that `len` tells whether a leaf has anything to write.
        let is_dynamic = [(); 2].map(|()| may_be_dynamic && rows > 0 && random.bool());
        let width = [1, 4][random.usize(..2)];
        Self { width, rows, columns, by_column: false, is_dynamic, space: 0 }
    }

    fn draw_sizes(self, random: &mut Rng) -> [i32; 2] {
        let bounds = [self.rows as i32, self.columns as i32];
        [0, 1].map(|axis| match self.is_dynamic[axis] {
            true => random.i32(0..=bounds[axis]),
            false => bounds[axis],
        })
    }

    pub fn is_static(self) -> bool {
        self.is_dynamic == [false; 2]
    }

    /// Whether a byte belongs to an element within `sizes`. The others mean nothing.
    fn is_in_use(self, byte: usize, sizes: [i32; 2]) -> bool {
        let element = byte / self.width;
        let (row, column) = match self.by_column {
            true => (element % self.rows, element / self.rows),
            false => (element / self.columns, element % self.columns),
        };
        (row as i32) < sizes[0] && (column as i32) < sizes[1]
    }

    pub fn len(self) -> usize {
        self.width * self.rows * self.columns
    }

    fn shape(self) -> Shape {
        let element = if self.width == 1 { PrimitiveType::U8 } else { PrimitiveType::U32 };
        let layout = if self.by_column { Layout::column_major(2) } else { Layout::row_major(2) };
        let dimensions = [self.rows, self.columns].into_iter().zip(self.is_dynamic);
        let dimensions = dimensions.map(|(size, is_dynamic)| match is_dynamic {
            true => Dimension::Bounded(size),
            false => Dimension::Static(size),
        });
        ArrayShape::from_dimensions(element, dimensions)
            .and_then(|array| array.with_layout(layout.with_memory_space(self.space)))
            .unwrap()
            .into()
    }

    /// The same elements as `bytes`, in the order of `other`.
    pub fn reorder(self, bytes: &[u8], other: Self) -> Vec<u8> {
        if self.by_column == other.by_column {
            return bytes.to_vec();
        }
        let (outer, inner) =
            if self.by_column { (self.columns, self.rows) } else { (self.rows, self.columns) };
        let mut reordered = Vec::with_capacity(bytes.len());
        for position in (0..inner).flat_map(|i| (0..outer).map(move |o| o * inner + i)) {
            reordered.extend_from_slice(&bytes[position * self.width..][..self.width]);
        }
        reordered
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Bytes(Vec<u8>),
    Undefined,
    Taken,
    Failed(Reasons),
}

/// Why a leaf has failed. One that comes from several may report the reason of any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reasons {
    producer: bool,
    cancellation: bool,
}

impl Reasons {
    pub const PRODUCER: Self = Self { producer: true, cancellation: false };
    pub const CANCELLATION: Self = Self { producer: false, cancellation: true };

    /// Whether a read may give this error.
    pub fn allow(self, error: &Error) -> bool {
        match error {
            Error::Producer(_) | Error::Abandoned => self.producer,
            Error::Cancelled => self.cancellation,
            _ => false,
        }
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            producer: self.producer || other.producer,
            cancellation: self.cancellation || other.cancellation,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Leaf {
    pub matrix: Matrix,
    pub content: Content,
    /// The rows and columns in use, if the matrix is dynamic.
    pub sizes: [i32; 2],
    /// When the oldest value that went into this one was made.
    pub since: Since,
}

impl Leaf {
    pub fn dynamic_sizes(&self) -> Option<&[i32]> {
        (!self.matrix.is_static()).then_some(&self.sizes)
    }

    /// Where a download of this leaf is wrong, if it is.
    fn difference(&self, got: &bufferry::Leaf<'_>) -> Option<String> {
        let expected = self.bytes().unwrap_or_default();
        if got.dynamic_sizes() != self.dynamic_sizes() || got.bytes().len() != expected.len() {
            return Some(format!("in its sizes, {:?} for {:?}", got.dynamic_sizes(), self.sizes));
        }
        if got.bytes() == expected {
            return None;
        }
        let counts = |byte| self.matrix.is_static() || self.matrix.is_in_use(byte, self.sizes);
        let wrong =
            (0..expected.len()).find(|&byte| got.bytes()[byte] != expected[byte] && counts(byte));
        wrong.map(|byte| format!("at byte {byte}"))
    }

    pub fn bytes(&self) -> Option<&[u8]> {
        if let Content::Bytes(bytes) = &self.content { Some(bytes) } else { None }
    }
}

/// A flat tuple of matrices, or a lone one.
#[derive(Clone, Debug)]
pub struct Tree {
    pub leaves: Vec<Leaf>,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Tuple,
    Matrix,
}

impl Tree {
    pub fn draw(random: &mut Rng, now: &Since) -> Self {
        let form = if random.u8(..3) == 0 { Form::Matrix } else { Form::Tuple };
        let count = if form == Form::Tuple { random.usize(1..8) } else { 1 };
        let may_be_dynamic = random.u8(..4) == 0;
        let leaf = |_| {
            let matrix = Matrix::draw(random, may_be_dynamic);
            Leaf { matrix, content: Content::Undefined, sizes: [0; 2], since: now.clone() }
        };
        Self { leaves: (0..count).map(leaf).collect(), form }
    }

    /// The same dimensions, with new random bytes and sizes in random orders.
    pub fn refilled(&self, random: &mut Rng) -> Self {
        let (mut tree, now) = (self.clone(), self.leaves[0].since.renewed());
        for Leaf { matrix, content, sizes, since } in &mut tree.leaves {
            (*sizes, *since) = (matrix.draw_sizes(random), now.clone());
            (matrix.by_column, matrix.space) = (random.u8(..4) == 0, 0);
            let mut bytes = vec![0; matrix.len()];
            random.fill(&mut bytes);
            *content = Content::Bytes(bytes);
        }
        tree
    }

    /// The same value, or the same lack of one, in random orders.
    pub fn relaid(&self, random: &mut Rng) -> Self {
        let mut tree = self.refilled(random);
        for (to, from) in tree.leaves.iter_mut().zip(&self.leaves) {
            let bytes = from.bytes().map(|bytes| from.matrix.reorder(bytes, to.matrix));
            to.content = bytes.map_or_else(|| from.content.clone(), Content::Bytes);
            (to.sizes, to.since) = (from.sizes, from.since.clone());
        }
        tree
    }

    /// The same dimensions, newly allocated in random orders and kinds of memory.
    pub fn reallocated(&self, random: &mut Rng) -> Self {
        let mut tree = self.clone();
        let is_mixed = random.u8(..4) == 0;
        for Leaf { matrix, content, .. } in &mut tree.leaves {
            let spaces = [0, 0, PINNED_HOST_SPACE, UNPINNED_HOST_SPACE];
            matrix.space = if is_mixed { spaces[random.usize(..4)] } else { 0 };
            matrix.by_column = is_mixed && random.bool();
            *content = if matrix.len() == 0 { Content::Bytes(vec![]) } else { Content::Undefined };
        }
        tree
    }

    pub fn shape(&self) -> Shape {
        match self.form {
            Form::Tuple => {
                Shape::tuple(self.leaves.iter().map(|leaf| leaf.matrix.shape())).unwrap()
            }
            Form::Matrix => self.leaves[0].matrix.shape(),
        }
    }

    pub fn literal(&self) -> Literal<'_> {
        let leaves = self.leaves.iter().filter_map(|leaf| {
            let lent = bufferry::Leaf::new(leaf.bytes()?);
            Some(leaf.dynamic_sizes().into_iter().fold(lent, bufferry::Leaf::with_dynamic_sizes))
        });
        Literal::from_leaves(&self.shape(), leaves).unwrap()
    }

    /// When the oldest value that went into any leaf was made.
    pub fn since(&self) -> Since {
        self.leaves.iter().map(|leaf| leaf.since.clone()).reduce(Since::earlier).unwrap()
    }

    /// Whether each of its leaves could go into the other's.
    pub fn fits(&self, other: &Self) -> bool {
        let arrays = |tree: &Self| {
            let array = |it: Matrix| (it.width, it.rows, it.columns, it.is_dynamic);
            Vec::from_iter(tree.leaves.iter().map(|leaf| array(leaf.matrix)))
        };
        self.form == other.form && arrays(self) == arrays(other)
    }

    pub fn has(&self, content: &Content) -> bool {
        self.leaves.iter().any(|leaf| leaf.content == *content)
    }

    /// Why a read fails, if a leaf has failed.
    pub fn failure(&self) -> Option<Reasons> {
        let reasons = self.leaves.iter().filter_map(|leaf| match leaf.content {
            Content::Failed(reasons) => Some(reasons),
            _ => None,
        });
        reasons.reduce(Reasons::or)
    }

    /// Whether it holds a value whose sizes are only known at run time.
    pub fn has_dynamic_value(&self) -> bool {
        self.leaves.iter().all(|leaf| leaf.bytes().is_some())
            && self.leaves.iter().any(|leaf| !leaf.matrix.is_static())
    }

    /// Whether a read is refused outright.
    pub fn is_unreadable(&self) -> bool {
        self.has(&Content::Undefined) || self.has(&Content::Taken)
    }

    pub fn set_all(&mut self, content: &Content) {
        self.leaves.iter_mut().for_each(|leaf| leaf.content = content.clone());
    }

    /// Takes on another tree's value, or its failure, and keeps its own layouts.
    pub fn assign(&mut self, from: &Self) {
        let since = from.since();
        for (to, from) in self.leaves.iter_mut().zip(&from.leaves) {
            (to.sizes, to.since) = (from.sizes, since.clone());
        }
        if let Some(reasons) = from.failure() {
            return self.set_all(&Content::Failed(reasons));
        }
        for (to, from) in self.leaves.iter_mut().zip(&from.leaves) {
            let bytes = from.bytes().map(|bytes| from.matrix.reorder(bytes, to.matrix));
            to.content = bytes.map_or(Content::Undefined, Content::Bytes);
        }
    }

    /// Checks that an operation on this tree had a reason to give `error`.
    pub fn explain(&self, error: &Error) -> Checked {
        let has_reason = match error {
            _ if self.since().excuses(error) => true,
            Error::Undefined { .. } => self.has(&Content::Undefined),
            Error::Taken { .. } => self.has(&Content::Taken),
            _ => self.failure().is_some_and(|reasons| reasons.allow(error)),
        };
        match has_reason {
            true => Ok(()),
            false => Err(format!("no leaf of {} is a reason for: {error}", self.shape()).into()),
        }
    }

    /// Checks the outcome of work that read this tree.
    pub fn check_outcome<T>(&self, outcome: bufferry::Result<T>) -> Checked<Option<T>> {
        match outcome {
            Err(error) => self.explain(&error).map(|()| None),
            Ok(value) if self.leaves.iter().all(|leaf| leaf.bytes().is_some()) => Ok(Some(value)),
            Ok(_) => Err(format!("{} was read, though a leaf has no value", self.shape()).into()),
        }
    }

    /// Checks a download, which has this tree's layouts.
    pub fn check(&self, download: bufferry::Result<OwnedLiteral>) -> Checked {
        download.map_or_else(|error| self.explain(&error), |literal| self.check_value(&literal))
    }

    /// Checks a download that has succeeded.
    pub fn check_value(&self, literal: &OwnedLiteral) -> Checked {
        self.check_outcome(Ok(()))?;
        for (position, (got, leaf)) in literal.leaves().zip(&self.leaves).enumerate() {
            if let Some(difference) = leaf.difference(&got) {
                return Err(
                    format!("leaf {position} of {} differs {difference}", self.shape()).into()
                );
            }
        }
        Ok(())
    }

    /// Checks the static shape that the sizes make.
    pub fn check_current_shape(&self, current: bufferry::Result<Shape>) -> Checked {
        let Some(current) = self.check_outcome(current)? else { return Ok(()) };
        let mut expected = self.clone();
        for Leaf { matrix, sizes, .. } in &mut expected.leaves {
            if !matrix.is_static() {
                [matrix.rows, matrix.columns] = sizes.map(|size| size as usize);
                matrix.is_dynamic = [false; 2];
            }
        }
        match current == expected.shape() {
            true => Ok(()),
            false => {
                Err(format!("the current shape is {current}, not {}", expected.shape()).into())
            }
        }
    }
}
