//! Which tensors of a checkpoint a load wants, and in what form.

use bufferry_shape::{
    ArrayShape, Layout, Pick, Picks, PrimitiveType, Region, Resolved, Shape, ShapeIndex,
};

use crate::engine::Sources;
use crate::error::TensorName;
use crate::plan::Casts;
use crate::{Checkpoint, Error, Result};

/// Tensors of a [`Checkpoint`], as an array or a tuple. A name converts to one.
///
/// ```
/// use bufferry::{Layout, PrimitiveType, Region, Selection};
///
/// let rows = Selection::tensor("embedding").region(&Region::slice(0, 0..1024));
/// let transposed = Selection::tensor("weight").layout(Layout::column_major(2));
/// let block = Selection::tuple([rows, transposed, "bias".into()]).cast(PrimitiveType::F16);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Selection {
    kind: Kind,
    /// Each is a region of the one before it.
    regions: Vec<Region>,
    cast: Option<PrimitiveType>,
    layout: Option<Layout>,
}

#[derive(Clone, Debug)]
enum Kind {
    All,
    Tensor(String),
    Tuple(Vec<Selection>),
}

/// A selection in one checkpoint. The lists have an entry for each leaf.
pub(super) struct Found {
    /// The host shape of what is read.
    pub shape: Shape,
    pub sources: Sources,
    pub casts: Vec<Casts>,
    pub layouts: Vec<Option<Layout>>,
}

impl Selection {
    fn new(kind: Kind) -> Self {
        Self { kind, regions: Vec::new(), cast: None, layout: None }
    }

    /// Every tensor, in the checkpoint's own [shape](Checkpoint::shape).
    pub fn all() -> Self {
        Self::new(Kind::All)
    }

    /// One tensor.
    pub fn tensor(name: impl Into<String>) -> Self {
        Self::new(Kind::Tensor(name.into()))
    }

    /// A tuple of names, or of other selections.
    pub fn tuple(elements: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::new(Kind::Tuple(elements.into_iter().map(Into::into).collect()))
    }

    /// Only a [slice](Region::slice), a [window](Region::window) or some [indices](Region::indices) of one tensor.
    /// The other rows are not read.
    pub fn region(mut self, region: &Region) -> Self {
        self.regions.push(region.clone());
        self
    }

    /// Casts floating-point tensors, as [`Source::cast`](crate::Source::cast) does. An element's own cast comes first.
    pub fn cast(self, to: PrimitiveType) -> Self {
        Self { cast: Some(to), ..self }
    }

    /// The layout of one tensor's new memory, in place of the [manager's choice](crate::TransferManager::device_shape).
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self }
    }

    pub(super) fn find(&self, checkpoint: &Checkpoint) -> Result<Found> {
        let (sources, casts, layouts) = Default::default();
        let mut found = Found { shape: Shape::token(), sources, casts, layouts };
        found.shape = self.add_to(&mut found, checkpoint, 0)?;
        Ok(found)
    }

    /// Adds its leaves to the lists, and gives its shape.
    fn add_to(&self, found: &mut Found, checkpoint: &Checkpoint, depth: usize) -> Result<Shape> {
        let first = found.sources.len();
        let mut shape = match &self.kind {
            Kind::All => {
                found
                    .sources
                    .extend((0..checkpoint.tensors().len()).map(|position| (position, None)));
                checkpoint.shape().clone()
            }
            Kind::Tensor(name) => {
                let shape = checkpoint.tensor(name)?.shape().clone();
                found.sources.extend(checkpoint.position(name).map(|position| (position, None)));
                shape
            }
            Kind::Tuple(_) if depth > crate::MAX_DEPTH => {
                return Err(Error::InvalidUse(
                    "the selection's tuples are nested too deeply".into(),
                ));
            }
            Kind::Tuple(elements) => {
                let shapes = elements.iter().map(|it| it.add_to(found, checkpoint, depth + 1));
                Shape::tuple(shapes.collect::<Result<Vec<_>>>()?)?
            }
        };
        found.casts.resize(found.sources.len(), Casts::None);
        found.layouts.resize(found.sources.len(), None);
        let is_for_one = !self.regions.is_empty() || self.layout.is_some();
        if is_for_one && shape.is_tuple() {
            return Err(Error::InvalidUse(
                "a region or a layout is for one tensor, and not for a tuple".into(),
            ));
        }
        if is_for_one {
            let (position, picks) = &mut found.sources[first];
            let tensor = &checkpoint.tensors()[*position];
            for region in &self.regions {
                shape =
                    narrow(&shape, picks, region).map_err(|it| TensorName::of(tensor).blame(it))?;
            }
            found.layouts[first].clone_from(&self.layout);
        }
        if let Some(to) = self.cast {
            let named = |error| match shape.is_tuple() {
                true => error,
                false => TensorName::of(&checkpoint.tensors()[found.sources[first].0]).blame(error),
            };
            Casts::To(to).check(&shape).map_err(named)?;
            for (cast, leaf) in found.casts[first..].iter_mut().zip(shape.leaves()) {
                if *cast == Casts::None && Casts::To(to).check(leaf).is_ok() {
                    *cast = Casts::To(to);
                }
            }
        }
        Ok(shape)
    }
}

/// Takes a region of what `picks` have taken so far, and gives its shape.
fn narrow(shape: &Shape, picks: &mut Option<Picks>, region: &Region) -> Result<Shape> {
    let refused = |problem| Error::Region {
        index: ShapeIndex::root(),
        cause: region.refusal(shape, problem),
    };
    let resolved = region.resolve(shape, ArrayShape::host_byte_size).map_err(refused)?;
    let (Resolved::Picks(inner), Some(array)) = (resolved, shape.as_array()) else {
        return Err(Error::InvalidUse(format!(
            "a load takes a slice, a window or indices, and not {region}; take that of the buffer"
        )));
    };
    let sizes = Vec::from_iter(inner.iter().map(Pick::len));
    *picks = Some(match picks {
        Some(outer) => outer.iter().zip(&inner).map(|(outer, inner)| outer.then(inner)).collect(),
        None => inner,
    });
    Ok(ArrayShape::new(array.element_type(), sizes)?.with_layout(array.layout().clone())?.into())
}

impl From<&str> for Selection {
    fn from(name: &str) -> Self {
        Self::tensor(name)
    }
}

impl From<String> for Selection {
    fn from(name: String) -> Self {
        Self::tensor(name)
    }
}
