//! The shared, immutable tree of a shape, and the facts that each node caches.

use std::convert::Infallible;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use crate::{
    ArrayShape, MAX_DEPTH, MAX_NODES, PrimitiveType, ShapeError, ShapeIndex, Untransferable,
};

/// The type of a value: an array, a token, an opaque value, a buffer, or a tuple of shapes.
///
/// A shape is immutable and shared, so a clone is cheap, and clones compare equal at once.
/// Equality includes layouts; [`check_compatible`](Self::check_compatible) ignores them.
/// It prints as XLA's text, and parses from it.
///
/// ```
/// use bufferry_shape::{PrimitiveType, Shape};
///
/// let pair = Shape::tuple([Shape::array(PrimitiveType::F32, [2, 3])?, Shape::token()])?;
/// assert_eq!(pair, "(f32[2,3], token[])".parse()?);
/// assert_eq!(pair.subshape(&[0])?.to_string(), "f32[2,3]{1,0}");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Shape(Arc<Node>);

/// What a [`Shape`] is, for matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ShapeKind<'a> {
    /// An array.
    Array(&'a ArrayShape),
    /// A tuple of these shapes.
    Tuple(&'a [Shape]),
    /// `token[]`: it orders side effects and has no data.
    Token,
    /// `opaque[]`: a pointer-sized value that only its producer understands.
    Opaque,
    /// `b(..)`: a mutable array inside a compiled program.
    Buffer(&'a ArrayShape),
}

struct Node {
    facts: Facts,
    depth: u8,
    leaf_count: u32,
    node_count: u32,
    body: Body,
}

enum Body {
    Array(ArrayShape),
    /// `nested` is `None` when every child is a leaf, so that child positions are leaf positions.
    Tuple {
        children: Box<[Shape]>,
        nested: Option<Nested>,
    },
    Token,
    Opaque,
    Buffer(ArrayShape),
}

pub(crate) struct Nested {
    /// Where each child starts.
    pub(crate) starts: Box<[Start]>,
    pub(crate) leaves: OnceLock<Box<[Shape]>>,
}

/// How many leaves and how many nodes come before a subshape, in pre-order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Start {
    pub(crate) leaf: u32,
    pub(crate) node: u32,
}

/// A set of statements that hold for every leaf below a node.
#[derive(Clone, Copy)]
struct Facts(u8);

impl Facts {
    const STATIC: u8 = 1;
    const PLAIN: u8 = 1 << 1;
    const HOST_FORM: u8 = 1 << 2;
    const DEVICE_FORM: u8 = 1 << 3;
    const TRANSFERABLE: u8 = 1 << 4;
    const WHOLE_BYTES: u8 = 1 << 5;

    const ALL: Self = Self(u8::MAX);
    /// The facts of a leaf that has no data to move and no layout to change.
    const INERT: Self =
        Self(Self::STATIC | Self::HOST_FORM | Self::DEVICE_FORM | Self::WHOLE_BYTES);

    fn of_array(array: &ArrayShape) -> Self {
        let order_only = array.layout().is_order_only();
        Self::ALL
            .keep_if(Self::STATIC | Self::PLAIN, array.is_static())
            .keep_if(Self::HOST_FORM | Self::PLAIN, order_only)
            .keep_if(Self::DEVICE_FORM, array.has_default_device_layout())
            .keep_if(Self::TRANSFERABLE, array.untransferable().is_none())
            .keep_if(Self::WHOLE_BYTES, array.element_type().bit_width() >= 8)
    }

    fn keep_if(self, facts: u8, holds: bool) -> Self {
        if holds { self } else { Self(self.0 & !facts) }
    }
}

impl Shape {
    /// A static, row-major array.
    #[doc(alias = "MakeShape")]
    pub fn array(
        element_type: PrimitiveType,
        dimensions: impl AsRef<[usize]>,
    ) -> Result<Self, ShapeError> {
        ArrayShape::new(element_type, dimensions).map(Self::from)
    }

    /// An array of rank 0.
    pub fn scalar(element_type: PrimitiveType) -> Self {
        ArrayShape::scalar(element_type).into()
    }

    /// A tuple, unless it would pass [`MAX_DEPTH`] or [`MAX_NODES`].
    #[doc(alias = "MakeTupleShape")]
    pub fn tuple(children: impl IntoIterator<Item = Shape>) -> Result<Self, ShapeError> {
        let children = children.into_iter();
        let mut checked = Vec::with_capacity(children.size_hint().0.min(MAX_NODES));
        let mut node_count = 1;
        for child in children {
            node_count += child.node_count();
            if node_count > MAX_NODES {
                return Err(ShapeError::TooManyNodes);
            }
            if usize::from(child.0.depth) >= MAX_DEPTH {
                return Err(ShapeError::TooDeep);
            }
            checked.push(child);
        }
        Ok(Self::tuple_within_limits(checked.into()))
    }

    /// `token[]`.
    pub fn token() -> Self {
        Self::leaf(Facts::ALL, Body::Token)
    }

    /// `opaque[]`.
    pub fn opaque() -> Self {
        Self::leaf(Facts::INERT, Body::Opaque)
    }

    /// `b(..)`: the buffer type of an array. It is a leaf, and not itself an array.
    pub fn buffer(array: ArrayShape) -> Self {
        Self::leaf(Facts::INERT.keep_if(Facts::STATIC, array.is_static()), Body::Buffer(array))
    }

    fn leaf(facts: Facts, body: Body) -> Self {
        Self(Arc::new(Node { facts, depth: 0, leaf_count: 1, node_count: 1, body }))
    }

    fn tuple_within_limits(children: Box<[Shape]>) -> Self {
        let (mut facts, mut depth, mut next) = (Facts::ALL, 1, Start { leaf: 0, node: 1 });
        for child in &children {
            facts.0 &= child.0.facts.0;
            depth = depth.max(child.0.depth + 1);
        }
        let mut advance = |child: &Shape| {
            let start = next;
            next.leaf += child.0.leaf_count;
            next.node += child.0.node_count;
            start
        };
        let nested = if depth > 1 {
            Some(Nested { starts: children.iter().map(advance).collect(), leaves: OnceLock::new() })
        } else {
            children.iter().for_each(|child| _ = advance(child));
            None
        };
        let body = Body::Tuple { children, nested };
        Self(Arc::new(Node { facts, depth, leaf_count: next.leaf, node_count: next.node, body }))
    }

    /// What this shape is.
    #[inline]
    pub fn kind(&self) -> ShapeKind<'_> {
        match &self.0.body {
            Body::Array(array) => ShapeKind::Array(array),
            Body::Tuple { children, .. } => ShapeKind::Tuple(children),
            Body::Token => ShapeKind::Token,
            Body::Opaque => ShapeKind::Opaque,
            Body::Buffer(array) => ShapeKind::Buffer(array),
        }
    }

    /// The array, if this is one.
    #[inline]
    pub fn as_array(&self) -> Option<&ArrayShape> {
        match &self.0.body {
            Body::Array(array) => Some(array),
            _ => None,
        }
    }

    /// Whether this is a tuple. Every other shape is a leaf.
    #[inline]
    pub fn is_tuple(&self) -> bool {
        self.0.depth > 0
    }

    /// The elements of a tuple. A leaf has none.
    #[inline]
    #[doc(alias = "tuple_shapes")]
    pub fn children(&self) -> &[Shape] {
        match &self.0.body {
            Body::Tuple { children, .. } => children,
            _ => &[],
        }
    }

    /// The number of leaves. A token is one, and an empty tuple has none.
    #[inline]
    pub fn leaf_count(&self) -> usize {
        self.0.leaf_count as usize
    }

    /// The number of subshapes: this one, and all tuples and leaves below it.
    #[inline]
    #[doc(alias = "SubshapeCount")]
    pub fn node_count(&self) -> usize {
        self.0.node_count as usize
    }

    /// Whether no leaf has a dynamic dimension. Takes constant time.
    #[inline]
    pub fn is_static(&self) -> bool {
        self.has(Facts::STATIC)
    }

    /// Whether every leaf is a token, or a static array whose layout is only a dimension order.
    /// Such an array is the same bytes on the host and on a device. Takes constant time.
    #[inline]
    #[doc(hidden)]
    pub fn is_plain(&self) -> bool {
        self.has(Facts::PLAIN)
    }

    /// Whether some array has elements of fewer than 8 bits. Takes constant time.
    #[inline]
    #[doc(hidden)]
    pub fn has_sub_byte_elements(&self) -> bool {
        !self.has(Facts::WHOLE_BYTES)
    }

    /// Whether both are clones of one shape, which implies that they are equal.
    #[inline]
    #[doc(hidden)]
    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Refuses a shape with a leaf that no device holds. [`Untransferable`] lists them.
    /// Takes constant time when there is none.
    #[inline]
    pub fn check_transferable(&self) -> Result<(), ShapeError> {
        if self.has(Facts::TRANSFERABLE) { Ok(()) } else { self.find_untransferable() }
    }

    #[cold]
    fn find_untransferable(&self) -> Result<(), ShapeError> {
        let (mut index, mut shape) = (ShapeIndex::root(), self);
        while let Some(position) = shape.children().iter().position(|c| !c.has(Facts::TRANSFERABLE))
        {
            index.push(position);
            shape = &shape.children()[position];
        }
        let reason = match shape.kind() {
            ShapeKind::Array(array) => array.untransferable(),
            ShapeKind::Opaque => Some(Untransferable::Opaque),
            ShapeKind::Buffer(_) => Some(Untransferable::Buffer),
            ShapeKind::Tuple(_) | ShapeKind::Token => None,
        };
        reason.map_or(Ok(()), |reason| {
            Err(ShapeError::Untransferable { index, shape: shape.clone(), reason })
        })
    }

    /// The shape of this value on the host: each array keeps only its dimension order.
    /// If that changes nothing, this is a clone.
    #[inline]
    #[must_use]
    #[doc(alias = "DeviceShapeToHostShape")]
    pub fn to_host_shape(&self) -> Self {
        if self.has(Facts::HOST_FORM) {
            return self.clone();
        }
        self.establish(Facts::HOST_FORM, |array| array.with_dense_layout(None))
    }

    /// The default shape of this value on a device: the host shape, with arrays of 1, 2 and 4 bit
    /// elements packed. If that changes nothing, this is a clone.
    #[inline]
    #[must_use]
    #[doc(alias = "HostShapeToDeviceShape")]
    pub fn to_device_shape(&self) -> Self {
        if self.has(Facts::DEVICE_FORM) {
            return self.clone();
        }
        self.establish(Facts::DEVICE_FORM, |array| array.with_dense_layout(array.packed_bits()))
    }

    /// The same tree with each array replaced by what `map` returns for it, in pre-order.
    /// Subtrees that do not change are shared with this shape.
    pub fn try_map_arrays<E>(
        &self,
        mut map: impl FnMut(&ShapeIndex, &ArrayShape) -> Result<ArrayShape, E>,
    ) -> Result<Self, E> {
        self.rewrite(&mut ShapeIndex::root(), &|_| false, &mut map)
    }

    /// Applies `fix` to the arrays that lack `fact`.
    fn establish(&self, fact: u8, fix: fn(&ArrayShape) -> ArrayShape) -> Self {
        let mut map = |_: &ShapeIndex, array: &ArrayShape| Ok::<_, Infallible>(fix(array));
        let Ok(shape) = self.rewrite(&mut ShapeIndex::root(), &|shape| shape.has(fact), &mut map);
        shape
    }

    fn rewrite<E>(
        &self,
        index: &mut ShapeIndex,
        skip: &impl Fn(&Shape) -> bool,
        map: &mut impl FnMut(&ShapeIndex, &ArrayShape) -> Result<ArrayShape, E>,
    ) -> Result<Self, E> {
        if skip(self) {
            return Ok(self.clone());
        }
        if let Some(array) = self.as_array() {
            let mapped = map(index, array)?;
            return Ok(if mapped == *array { self.clone() } else { mapped.into() });
        }
        let mut children = Vec::with_capacity(self.children().len());
        for (position, child) in self.children().iter().enumerate() {
            index.push(position);
            children.push(child.rewrite(index, skip, map)?);
            index.pop();
        }
        let unchanged = children.iter().zip(self.children()).all(|(new, old)| new.ptr_eq(old));
        Ok(if unchanged { self.clone() } else { Self::tuple_within_limits(children.into()) })
    }

    #[inline]
    fn has(&self, fact: u8) -> bool {
        self.0.facts.0 & fact != 0
    }

    /// The tables of a tuple that holds tuples.
    #[inline]
    pub(crate) fn nested(&self) -> Option<&Nested> {
        match &self.0.body {
            Body::Tuple { nested, .. } => nested.as_ref(),
            _ => None,
        }
    }
}

impl From<ArrayShape> for Shape {
    fn from(array: ArrayShape) -> Self {
        Self::leaf(Facts::of_array(&array), Body::Array(array))
    }
}

impl PartialEq for Shape {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.ptr_eq(other) || self.kind() == other.kind()
    }
}

impl Eq for Shape {}

impl Hash for Shape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.kind().hash(state);
    }
}
