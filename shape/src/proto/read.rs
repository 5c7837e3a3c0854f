//! From messages to shapes. Limits are checked before a tuple's children are stored or entered.

use prost::Message;
use prost::bytes::Buf;

use super::ShapeProtoError;
use super::wire::{self, Census, LayoutProto, SENTINEL, ShapeProto, SplitConfigProto, TileProto};
use crate::{
    ArrayShape, Dimension, Layout, MAX_DEPTH, MAX_NODES, MAX_RANK, PrimitiveType, Shape,
    ShapeError, ShapeIndex, SplitConfig, Tile, TileDimension,
};

type Result<T> = std::result::Result<T, ShapeProtoError>;

#[derive(Default)]
pub(super) struct Reader {
    index: ShapeIndex,
    /// The children that the tuples entered so far have.
    descendants: usize,
}

impl Reader {
    pub(super) fn shape(&mut self, bytes: impl Buf + Clone) -> Result<Shape> {
        let message = self.message(bytes)?;
        if let Some(element_type) = PrimitiveType::from_xla_number(message.element_type) {
            return self.array(element_type, &message).map(Shape::from);
        }
        match message.element_type {
            wire::TUPLE => self.tuple(message),
            wire::BUFFER => self.buffer(&message),
            wire::TOKEN => self.dataless(&message).map(|()| Shape::token()),
            wire::OPAQUE => self.dataless(&message).map(|()| Shape::opaque()),
            0 => Err(self.bad("element_type", "it is missing")),
            number => Err(self.bad("element_type", format!("no known type has number {number}"))),
        }
    }

    fn message(&self, bytes: impl Buf + Clone) -> Result<ShapeProto> {
        let malformed = |error: prost::DecodeError| ShapeProtoError::Malformed {
            index: self.index.clone(),
            reason: error.to_string(),
        };
        if Census::decode(bytes.clone()).map_err(malformed)?.tuple_shapes.len() >= MAX_NODES {
            return Err(self.invalid(ShapeError::TooManyNodes));
        }
        ShapeProto::decode(bytes).map_err(malformed)
    }

    fn tuple(&mut self, message: ShapeProto) -> Result<Shape> {
        self.no_elements(&message)?;
        self.descendants += message.tuple_shapes.len();
        if self.descendants >= MAX_NODES {
            return Err(self.invalid(ShapeError::TooManyNodes));
        }
        if self.index.len() == MAX_DEPTH {
            return Err(self.invalid(ShapeError::TooDeep));
        }
        let mut children = Vec::<Shape>::with_capacity(message.tuple_shapes.len());
        for (position, child) in message.tuple_shapes.iter().enumerate() {
            // Long tuples tend to repeat a leaf, and shared leaves are smaller and compare at once.
            let repeats =
                |last: &&Shape| !last.is_tuple() && message.tuple_shapes[position - 1] == child;
            self.index.push(position);
            children.push(match children.last().filter(repeats) {
                Some(last) => last.clone(),
                None => self.shape(child.clone())?,
            });
            self.index.pop();
        }
        Shape::tuple(children).map_err(|cause| self.invalid(cause))
    }

    fn buffer(&self, message: &ShapeProto) -> Result<Shape> {
        self.no_elements(message)?;
        let not_one_array = || self.bad("tuple_shapes", "a buffer holds exactly one array");
        let [inner] = &message.tuple_shapes[..] else { return Err(not_one_array()) };
        let inner = self.message(inner.clone())?;
        let element_type = PrimitiveType::from_xla_number(inner.element_type);
        self.array(element_type.ok_or_else(not_one_array)?, &inner).map(Shape::buffer)
    }

    fn dataless(&self, message: &ShapeProto) -> Result<()> {
        self.no_elements(message)?;
        self.no_children(message)
    }

    fn no_elements(&self, message: &ShapeProto) -> Result<()> {
        if !message.dimensions.is_empty() || !message.is_dynamic_dimension.is_empty() {
            return Err(self.bad("dimensions", "only an array has any"));
        }
        match message.layout.as_ref().map(|layout| self.layout(layout)).transpose()? {
            Some(layout) if layout != Layout::row_major(0) => {
                Err(self.bad("layout", "only an array has one"))
            }
            _ => Ok(()),
        }
    }

    fn no_children(&self, message: &ShapeProto) -> Result<()> {
        if message.tuple_shapes.is_empty() {
            return Ok(());
        }
        Err(self.bad("tuple_shapes", "only a tuple or a buffer has any"))
    }

    fn array(&self, element_type: PrimitiveType, message: &ShapeProto) -> Result<ArrayShape> {
        self.no_children(message)?;
        let (rank, flags) = (message.dimensions.len(), &message.is_dynamic_dimension);
        if rank > MAX_RANK {
            return Err(self.invalid(ShapeError::RankTooHigh));
        }
        if !flags.is_empty() && flags.len() != rank {
            let reason = format!("{} flags for {rank} dimensions", flags.len());
            return Err(self.bad("is_dynamic_dimension", reason));
        }
        let dimensions = message.dimensions.iter().enumerate().map(|(position, &size)| {
            match (flags.get(position), size) {
                (Some(true), SENTINEL) => Ok(Dimension::Unbounded),
                (Some(true), _) => self.number("dimensions", size).map(Dimension::Bounded),
                _ => self.number("dimensions", size).map(Dimension::Static),
            }
        });
        let dimensions = dimensions.collect::<Result<Vec<_>>>()?;
        let array = ArrayShape::from_dimensions(element_type, dimensions);
        let array = array.map_err(|cause| self.invalid(cause))?;
        let Some(layout) = &message.layout else { return Ok(array) };
        array.with_layout(self.layout(layout)?).map_err(|cause| self.invalid(cause))
    }

    fn layout(&self, message: &LayoutProto) -> Result<Layout> {
        let sparse = [
            ("dim_level_types", message.dim_level_types.iter().any(|&level| level != 0)),
            ("physical_shape", message.physical_shape.is_some()),
            ("index_primitive_type", message.index_primitive_type != 0),
            ("pointer_primitive_type", message.pointer_primitive_type != 0),
        ];
        if let Some((field, _)) = sparse.into_iter().find(|&(_, is_set)| is_set) {
            return Err(self.bad(field, "it describes a sparse array, and arrays must be dense"));
        }
        let tiles = message.tiles.iter().map(|tile| self.tile(tile));
        let splits = message.split_configs.iter().map(|split| self.split(split));
        let alignment = message.tail_padding_alignment_in_elements;
        let alignment: usize = self.number("tail_padding_alignment_in_elements", alignment)?;
        let prefix = message.dynamic_shape_metadata_prefix_bytes;
        let bits = self.number("element_size_in_bits", message.element_size_in_bits)?;
        Ok(Layout::new(self.numbers("minor_to_major", &message.minor_to_major)?)
            .with_tiles(tiles.collect::<Result<Vec<_>>>()?)
            // Writers from before this field leave it at 0.
            .with_tail_padding_alignment(alignment.max(1))
            .with_element_size_in_bits(bits)
            .with_memory_space(self.number("memory_space", message.memory_space)?)
            .with_split_configs(splits.collect::<Result<Vec<_>>>()?)
            .with_metadata_prefix_bytes(
                self.number("dynamic_shape_metadata_prefix_bytes", prefix)?,
            ))
    }

    fn tile(&self, message: &TileProto) -> Result<Tile> {
        let entries = message.dimensions.iter().map(|&entry| match entry {
            SENTINEL => Ok(TileDimension::Combine),
            size => self.number("tiles", size).map(TileDimension::Size),
        });
        entries.collect::<Result<Vec<_>>>().map(Tile::new)
    }

    fn split(&self, message: &SplitConfigProto) -> Result<SplitConfig> {
        Ok(SplitConfig {
            dimension: self.number("split_configs", message.dimension)?,
            split_indices: self.numbers("split_configs", &message.split_indices)?,
        })
    }

    fn numbers(&self, field: &'static str, values: &[i64]) -> Result<Vec<usize>> {
        values.iter().map(|&value| self.number(field, value)).collect()
    }

    fn number<T: TryFrom<i64>>(&self, field: &'static str, value: i64) -> Result<T> {
        T::try_from(value).map_err(|_| self.bad(field, format!("{value} is out of range")))
    }

    fn bad(&self, field: &'static str, reason: impl Into<String>) -> ShapeProtoError {
        ShapeProtoError::Field { index: self.index.clone(), field, reason: reason.into() }
    }

    fn invalid(&self, cause: ShapeError) -> ShapeProtoError {
        ShapeProtoError::Invalid { index: self.index.clone(), cause: cause.into() }
    }
}
