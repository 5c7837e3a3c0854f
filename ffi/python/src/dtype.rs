//! NumPy's dtypes and XLA's element types.

use bufferry::PrimitiveType::{self, *};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::{PyImportError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{Failure, Result, UnsupportedError};

/// NumPy's own types: the name, and the letter of the kind.
const NUMPY: [(PrimitiveType, &str, u8); 14] = [
    (F32, "float32", b'f'),
    (F64, "float64", b'f'),
    (F16, "float16", b'f'),
    (S32, "int32", b'i'),
    (S64, "int64", b'i'),
    (S16, "int16", b'i'),
    (S8, "int8", b'i'),
    (U8, "uint8", b'u'),
    (U16, "uint16", b'u'),
    (U32, "uint32", b'u'),
    (U64, "uint64", b'u'),
    (Pred, "bool", b'b'),
    (C64, "complex64", b'c'),
    (C128, "complex128", b'c'),
];

/// The types of the package `ml_dtypes`.
const ML_DTYPES: [(PrimitiveType, &str); 18] = [
    (BF16, "bfloat16"),
    (F8E4M3FN, "float8_e4m3fn"),
    (F8E5M2, "float8_e5m2"),
    (F8E3M4, "float8_e3m4"),
    (F8E4M3, "float8_e4m3"),
    (F8E4M3FNUZ, "float8_e4m3fnuz"),
    (F8E4M3B11FNUZ, "float8_e4m3b11fnuz"),
    (F8E5M2FNUZ, "float8_e5m2fnuz"),
    (F8E8M0FNU, "float8_e8m0fnu"),
    (F6E2M3FN, "float6_e2m3fn"),
    (F6E3M2FN, "float6_e3m2fn"),
    (F4E2M1FN, "float4_e2m1fn"),
    (S4, "int4"),
    (U4, "uint4"),
    (S2, "int2"),
    (U2, "uint2"),
    (S1, "int1"),
    (U1, "uint1"),
];

/// NumPy numbers the types of other packages from here, and gives them any kind.
const FIRST_USER_TYPE: i32 = 256;

/// The types among which the library casts.
const CASTABLE: [PrimitiveType; 5] = [F32, F16, BF16, F8E4M3FN, F8E5M2];

fn names() -> impl Iterator<Item = (PrimitiveType, &'static str)> {
    NUMPY.iter().map(|&(element, name, _)| (element, name)).chain(ML_DTYPES)
}

fn named(name: &str) -> Option<PrimitiveType> {
    names().find(|known| known.1 == name).map(|known| known.0)
}

/// Its name in Python.
pub fn name(element: PrimitiveType) -> &'static str {
    names().find(|known| known.0 == element).map_or(element.name(), |known| known.1)
}

/// The element type of a dtype, in either byte order.
pub fn element_type(dtype: &Bound<'_, PyArrayDescr>) -> Result<PrimitiveType> {
    let found = if (0..FIRST_USER_TYPE).contains(&dtype.num()) {
        let (kind, width) = (dtype.kind(), dtype.itemsize());
        NUMPY
            .iter()
            .find(|known| known.2 == kind && known.0.byte_width() == width)
            .map(|known| known.0)
    } else {
        named(dtype.typeobj().name()?.to_str()?).filter(|it| it.byte_width() == dtype.itemsize())
    };
    let refusal = || {
        PyTypeError::new_err(format!(
            "the dtype {dtype} is not a type of number that a device can hold"
        ))
    };
    Ok(found.ok_or_else(refusal)?)
}

/// The element type that an argument names: a dtype of NumPy, JAX or PyTorch, or its name.
pub fn parse(dtype: &Bound<'_, PyAny>) -> Result<PrimitiveType> {
    if dtype.is_none() {
        return Err(PyTypeError::new_err("a dtype is needed, and not None").into());
    }
    // By name first, since NumPy knows neither PyTorch's dtypes nor, without ml_dtypes, "bfloat16".
    let text = dtype.str()?;
    let text = text.to_str()?;
    match named(text.strip_prefix("torch.").unwrap_or(text)) {
        Some(element) => Ok(element),
        None => element_type(&PyArrayDescr::new(dtype.py(), dtype)?),
    }
}

/// The NumPy dtype.
pub fn dtype(py: Python<'_>, element: PrimitiveType) -> Result<Bound<'_, PyArrayDescr>> {
    const COUNT: usize = NUMPY.len() + ML_DTYPES.len();
    static DTYPES: [PyOnceLock<Py<PyArrayDescr>>; COUNT] = [const { PyOnceLock::new() }; COUNT];
    let position = names().position(|known| known.0 == element);
    let position = position
        .ok_or_else(|| Failure::unsupported(format!("NumPy has no dtype for {element}")))?;
    let find = || {
        if position < NUMPY.len() {
            return PyArrayDescr::new(py, name(element));
        }
        let missing = |cause| {
            let error = UnsupportedError::new_err(format!(
                "NumPy has {} only with a recent ml_dtypes: pip install --upgrade ml_dtypes",
                name(element)
            ));
            error.set_cause(py, Some(cause));
            error
        };
        let module = py.import(intern!(py, "ml_dtypes"));
        let module = module.map_err(|error| {
            if error.is_instance_of::<PyImportError>(py) { missing(error) } else { error }
        })?;
        PyArrayDescr::new(py, module.getattr(name(element)).map_err(missing)?)
    };
    Ok(DTYPES[position].get_or_try_init(py, || find().map(Bound::unbind))?.bind(py).clone())
}

/// Its `typestr` in NumPy's array interface, which knows the types of `ml_dtypes` only as bytes.
pub fn typestr(element: PrimitiveType) -> String {
    let kind = NUMPY.iter().find(|known| known.0 == element).map_or(b'V', |known| known.2);
    let order = if element.byte_width() == 1 || kind == b'V' { '|' } else { '<' };
    format!("{order}{}{}", char::from(kind), element.byte_width())
}

/// Refuses a value of another type than the array that it is written to.
pub fn check_written(value: PrimitiveType, array: PrimitiveType) -> Result<()> {
    if value == array {
        return Ok(());
    }
    let (value, array) = (name(value), name(array));
    Err(PyTypeError::new_err(format!(
        "a value of {value} cannot be written to an array of {array}; convert it first"
    ))
    .into())
}

/// The argument `cast`: the type that floating-point arrays become, if any.
#[derive(Clone, Copy, Default)]
pub struct Cast(pub Option<PrimitiveType>);

impl Cast {
    pub fn parse(cast: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        match cast.map(parse).transpose()? {
            Some(to) if !CASTABLE.contains(&to) => Err(Failure::invalid(format!(
                "cannot cast to {}; casts are among {}",
                name(to),
                CASTABLE.map(name).join(", ")
            ))),
            to => Ok(Self(to)),
        }
    }

    pub fn apply(self, from: PrimitiveType) -> PrimitiveType {
        self.0.filter(|_| CASTABLE.contains(&from)).unwrap_or(from)
    }

    /// The cast that gives `from` the type `to`, if one is needed and there is one.
    pub fn between(from: PrimitiveType, to: PrimitiveType) -> Self {
        Self(Some(to).filter(|_| from != to && CASTABLE.contains(&from) && CASTABLE.contains(&to)))
    }
}
