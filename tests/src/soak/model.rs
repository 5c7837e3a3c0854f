//! What a buffer must hold, in plain vectors.

use bufferry::{
    ArrayShape, Error, Layout, Literal, OwnedLiteral, PINNED_HOST_SPACE, PrimitiveType, Shape,
    UNPINNED_HOST_SPACE,
};
use fastrand::Rng;

use super::Checked;

/// A matrix, and how one side holds it.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    width: usize,
    rows: usize,
    columns: usize,
    by_column: bool,
    pub space: u32,
}

impl Matrix {
    /// From empty to a few dozen of the smallest chunks.
    fn draw(random: &mut Rng) -> Self {
        let longest = [3, 12, 12, 40, 90][random.usize(..5)];
        let (rows, columns) = (random.usize(..longest), random.usize(1..longest));
        Self { width: [1, 4][random.usize(..2)], rows, columns, by_column: false, space: 0 }
    }

    pub fn len(self) -> usize {
        self.width * self.rows * self.columns
    }

    fn shape(self) -> Shape {
        let element = if self.width == 1 { PrimitiveType::U8 } else { PrimitiveType::U32 };
        let layout = if self.by_column { Layout::column_major(2) } else { Layout::row_major(2) };
        let array = ArrayShape::new(element, [self.rows, self.columns]);
        array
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
    Failed,
}

#[derive(Clone, Debug)]
pub struct Leaf {
    pub matrix: Matrix,
    pub content: Content,
}

impl Leaf {
    /// A leaf that is one row of bytes, as a range of another is.
    pub fn row(len: usize, content: Content) -> Self {
        let matrix = Matrix { width: 1, rows: 1, columns: len, by_column: false, space: 0 };
        Self { matrix, content }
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
    Range,
}

impl Tree {
    pub fn draw(random: &mut Rng) -> Self {
        let form = if random.u8(..3) == 0 { Form::Matrix } else { Form::Tuple };
        let count = if form == Form::Tuple { random.usize(1..8) } else { 1 };
        let leaf = |_| Leaf { matrix: Matrix::draw(random), content: Content::Undefined };
        Self { leaves: (0..count).map(leaf).collect(), form }
    }

    /// The same dimensions, with new random bytes in random orders.
    pub fn refilled(&self, random: &mut Rng) -> Self {
        let mut tree = self.clone();
        for Leaf { matrix, content } in &mut tree.leaves {
            (matrix.by_column, matrix.space) = (self.form != Form::Range && random.u8(..4) == 0, 0);
            let mut bytes = vec![0; matrix.len()];
            random.fill(&mut bytes);
            *content = Content::Bytes(bytes);
        }
        tree
    }

    /// The same dimensions, newly allocated in random orders and kinds of memory.
    pub fn reallocated(&self, random: &mut Rng) -> Self {
        let mut tree = self.clone();
        let is_mixed = random.u8(..4) == 0;
        for Leaf { matrix, content } in &mut tree.leaves {
            let spaces = [0, 0, PINNED_HOST_SPACE, UNPINNED_HOST_SPACE];
            matrix.space = if is_mixed { spaces[random.usize(..4)] } else { 0 };
            matrix.by_column = is_mixed && random.bool();
            *content = if matrix.len() == 0 { Content::Bytes(vec![]) } else { Content::Undefined };
        }
        tree
    }

    pub fn shape(&self) -> Shape {
        let first = self.leaves[0].matrix;
        match self.form {
            Form::Tuple => {
                Shape::tuple(self.leaves.iter().map(|leaf| leaf.matrix.shape())).unwrap()
            }
            Form::Matrix => first.shape(),
            Form::Range => Shape::array(PrimitiveType::U8, [first.len()]).unwrap(),
        }
    }

    pub fn literal(&self) -> Literal<'_> {
        Literal::from_bytes(&self.shape(), self.leaves.iter().filter_map(Leaf::bytes)).unwrap()
    }

    pub fn has(&self, content: &Content) -> bool {
        self.leaves.iter().any(|leaf| leaf.content == *content)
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
        if from.has(&Content::Failed) {
            return self.set_all(&Content::Failed);
        }
        for (to, from) in self.leaves.iter_mut().zip(&from.leaves) {
            let bytes = from.bytes().map(|bytes| from.matrix.reorder(bytes, to.matrix));
            to.content = bytes.map_or(Content::Undefined, Content::Bytes);
        }
    }

    /// Checks that an operation on this tree had a reason to give `error`.
    pub fn explain(&self, error: &Error) -> Checked {
        let reason = match error {
            Error::Undefined { .. } => Content::Undefined,
            Error::Taken { .. } => Content::Taken,
            Error::Producer(_) | Error::Abandoned => Content::Failed,
            _ => return Err(format!("{}: {error}", self.shape()).into()),
        };
        match self.has(&reason) {
            true => Ok(()),
            false => {
                Err(format!("{} has no leaf that is {reason:?}: {error}", self.shape()).into())
            }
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
        let Some(literal) = self.check_outcome(download)? else { return Ok(()) };
        for (position, (got, leaf)) in literal.leaves().zip(&self.leaves).enumerate() {
            let (got, expected) = (got.bytes(), leaf.bytes().unwrap_or_default());
            if got != expected {
                let byte = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
                return Err(
                    format!("leaf {position} of {} differs at byte {byte}", self.shape()).into()
                );
            }
        }
        Ok(())
    }
}
