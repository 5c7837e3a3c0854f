//! From messages to literals. The literal's block is allocated only once all its elements are
//! known to be there.

use bufferry_shape::{ArrayShape, MAX_NODES, Shape, ShapeIndex};
use prost::Message;
use prost::bytes::{Buf, Bytes};

use super::LiteralProtoError;
use super::wire::{Census, LiteralProto};
use crate::copy::fill_with_bounds;
use crate::{Literal, OwnedLiteral, check, dense};

type Result<T> = std::result::Result<T, LiteralProtoError>;

pub(super) fn literal(bytes: &[u8]) -> Result<OwnedLiteral> {
    let mut reader = Reader::default();
    let message = reader.message(bytes, MAX_NODES)?;
    // XLA keeps tiles and padding in a literal's shape, but its elements are dense all the same.
    let shape = check::host_shape(&reader.shape(&message)?.to_host_shape())?;
    reader.node(&shape, message)?;
    let leaves = reader.leaves.iter().map(|(bytes, sizes)| dense::leaf(bytes, sizes));
    let literal = Literal::from_leaves(&shape, leaves)?;
    literal.check_values()?;
    Ok(OwnedLiteral::from_literal(&literal)?)
}

#[derive(Default)]
struct Reader {
    index: ShapeIndex,
    /// The elements and the dynamic sizes of each leaf so far.
    leaves: Vec<(Bytes, Vec<i32>)>,
}

impl Reader {
    /// Boxed, since the message is large and the reader recurses.
    fn message(&self, bytes: impl Buf + Clone, max_children: usize) -> Result<Box<LiteralProto>> {
        let census = Census::decode(bytes.clone()).map_err(|error| self.malformed(error))?;
        match census.tuple_literals.len() {
            count if count > max_children => {
                Err(self.malformed(format!("it has {count} children, above {max_children}")))
            }
            _ => Box::decode(bytes).map_err(|error| self.malformed(error)),
        }
    }

    fn shape(&self, message: &LiteralProto) -> Result<Shape> {
        if message.shape.is_empty() {
            return Err(self.malformed("it has no shape"));
        }
        Ok(Shape::from_proto(&message.shape.concat())?)
    }

    fn node(&mut self, shape: &Shape, mut message: Box<LiteralProto>) -> Result<()> {
        let (expected, given) = (shape.children().len(), message.tuple_literals.len());
        if given != expected {
            return Err(self.malformed(format!("it has {given} children, not {expected}")));
        }
        if let Some(array) = shape.as_array() {
            return self.array(array, &mut message);
        }
        if !shape.is_tuple() {
            self.leaves.push(Default::default());
        }
        let children = shape.children().iter().zip(message.tuple_literals);
        for (position, (expected, bytes)) in children.enumerate() {
            self.index.push(position);
            let child = self.message(bytes, expected.children().len())?;
            self.check_shape(&child, expected)?;
            self.node(expected, child)?;
            self.index.pop();
        }
        Ok(())
    }

    fn check_shape(&self, message: &LiteralProto, expected: &Shape) -> Result<()> {
        let given = self.shape(message).map_err(|error| match error {
            LiteralProtoError::Shape(cause) => self.malformed(cause),
            other => other,
        })?;
        if given.to_host_shape() == *expected {
            return Ok(());
        }
        let (given, expected) = (given.brief(), expected.brief());
        Err(self.malformed(format!("it is {given}, but its tuple says {expected}")))
    }

    fn array(&mut self, array: &ArrayShape, message: &mut LiteralProto) -> Result<()> {
        let mut sizes = std::mem::take(&mut message.dynamic_sizes);
        // Writers from before this field mean the bounds.
        if sizes.is_empty() && !array.is_static() {
            sizes.resize(array.rank(), 0);
            fill_with_bounds(&mut sizes, array);
        }
        self.leaves.push((message.field(array.element_type())?.take(), sizes));
        Ok(())
    }

    fn malformed(&self, reason: impl ToString) -> LiteralProtoError {
        LiteralProtoError::Malformed { index: self.index.clone(), reason: reason.to_string() }
    }
}
