//! What to write for a type that is spelled as in another language or library.

use crate::PrimitiveType::{self, *};

/// What an unknown name stands for.
enum Meaning {
    One(PrimitiveType),
    /// Libraries disagree. Each type comes with who means it.
    Either([(PrimitiveType, &'static str); 2]),
}

/// The one type that `name` can mean.
pub(super) fn suggest_type(name: &str) -> Option<PrimitiveType> {
    match meaning(name)? {
        Meaning::One(element_type) => Some(element_type),
        Meaning::Either(_) => None,
    }
}

pub(super) fn advise(name: &str) -> String {
    match meaning(name) {
        Some(Meaning::One(element_type)) => format!("write `{element_type}`"),
        Some(Meaning::Either([(first, whose), (second, others)])) => {
            format!("write `{first}` for {whose}, or `{second}` for {others}")
        }
        None => {
            let names: Vec<_> = PrimitiveType::ALL.iter().map(|known| known.name()).collect();
            format!("the types are {}", names.join(", "))
        }
    }
}

fn meaning(name: &str) -> Option<Meaning> {
    use Meaning::{Either, One};
    let folded = name.to_ascii_lowercase();
    let folded = folded.strip_suffix("_t").unwrap_or(&folded).replace('_', "");
    Some(match (name, folded.as_str()) {
        ("Complex64", _) => Either([(C128, "num-complex's"), (C64, "NumPy's complex64")]),
        (_, "float") => Either([(F32, "C's and PyTorch's"), (F64, "Python's and NumPy's")]),
        (_, "int") => Either([(S32, "C's and PyTorch's"), (S64, "NumPy's")]),
        // NumPy's codes count bytes.
        (_, "i1") => Either([(Pred, "MLIR's"), (S8, "NumPy's")]),
        (_, "i2") => Either([(S2, "2 bits"), (S16, "NumPy's 2 bytes")]),
        (_, "i4") => Either([(S4, "4 bits"), (S32, "NumPy's 4 bytes")]),
        (_, "i8") => Either([(S8, "8 bits"), (S64, "NumPy's 8 bytes")]),
        (_, "bool" | "boolean") => One(Pred),
        (_, "half") => One(F16),
        (_, "double") => One(F64),
        (_, "f8e8m0") => One(F8E8M0FNU),
        (_, folded) => match by_prefix(folded)? {
            F8E4M3 => Either([
                (F8E4M3FN, "the E4M3 of safetensors and CUDA"),
                (F8E4M3, "the type with infinities"),
            ]),
            element_type => One(element_type),
        },
    })
}

fn by_prefix(name: &str) -> Option<PrimitiveType> {
    const PREFIXES: [(&str, &str); 8] = [
        ("", ""),
        ("float", "f"),
        ("fp", "f"),
        ("bfloat", "bf"),
        ("int", "s"),
        ("i", "s"),
        ("uint", "u"),
        ("complex", "c"),
    ];
    PREFIXES.iter().find_map(|(theirs, ours)| {
        PrimitiveType::from_name(&format!("{ours}{}", name.strip_prefix(theirs)?))
    })
}
