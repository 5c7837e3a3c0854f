//! Declares C structs and enums, along with what we believe of them. `cargo xtask xla-abi` tests those beliefs.

/// Which way a field of a call's arguments goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The caller sets it.
    In,
    /// The callee sets it. It may be uninitialised until then.
    Out,
    /// Both do.
    InOut,
}

/// Where a field of a C struct lies.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Its name in C, or for a [`List`](super::List) the names of the pointer and the length.
    pub names: &'static [&'static str],
    /// Where it starts.
    pub offset: usize,
    /// Its length in bytes.
    pub size: usize,
    /// Who sets it.
    pub role: Role,
}

/// Where the fields of a C struct lie.
#[derive(Clone, Copy, Debug)]
pub struct Struct {
    /// Its name in C.
    pub name: &'static str,
    /// Its fields, in order.
    pub fields: &'static [Field],
    /// Its size with the padding at its end.
    pub size: usize,
}

impl Struct {
    /// The value of its `struct_size`: where the last field ends.
    pub const fn unpadded_size(&self) -> usize {
        let last = &self.fields[self.fields.len() - 1];
        last.offset + last.size
    }
}

/// The name of a C constant, and its value.
pub type Constant = (&'static str, i32);

/// A struct that mirrors one in C. Its default is all zeros.
pub trait Declared: Copy + Default {
    /// Where its fields lie.
    const STRUCT: Struct;
    /// The value of its `struct_size`.
    const SIZE: usize = Self::STRUCT.unpadded_size();
}

/// Declares structs whose C names are `prefix`, the Rust name and `suffix`, and lists them all in `STRUCTS`.
///
/// A field is `name: T`, `pointer + length: List<T>` or `name as c_name: T`, perhaps after `#[Out]` or `#[InOut]`.
/// Every field's type must allow zeros, and unless it is `#[Out]`, any bits at all.
macro_rules! c_structs {
    ($prefix:literal, $suffix:literal;
     $($name:ident {
         $($(#[$role:ident])? $field:ident $(+ $length:ident)? $(as $c_name:ident)?: $type:ty),* $(,)?
     })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            #[allow(dead_code, reason = "only some fields lead anywhere")]
            impl<'a> $crate::xla_abi::Given<'a, $name> {
                $(pub(crate) fn $field(self) -> $crate::xla_abi::Given<'a, $type> {
                    // SAFETY: it is a part of what was given.
                    unsafe { $crate::xla_abi::Given::new(&self.into_ref().$field) }
                })*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field allows zeros.
                    unsafe { std::mem::zeroed() }
                }
            }

            impl $crate::xla_abi::Declared for $name {
                const STRUCT: $crate::xla_abi::Struct = $crate::xla_abi::Struct {
                    name: concat!($prefix, stringify!($name), $suffix),
                    size: size_of::<Self>(),
                    fields: &[$($crate::xla_abi::Field {
                        names: &[
                            [$(stringify!($c_name),)? stringify!($field)][0],
                            $(stringify!($length))?
                        ],
                        offset: std::mem::offset_of!(Self, $field),
                        size: size_of::<$type>(),
                        role: [$($crate::xla_abi::Role::$role,)? $crate::xla_abi::Role::In][0],
                    }),*],
                };
            }
        )*

        pub const STRUCTS: &[$crate::xla_abi::Struct] =
            &[$(<$name as $crate::xla_abi::Declared>::STRUCT),*];
    };
}

/// Declares a C enum as an integer, since a caller may pass any value.
macro_rules! c_enum {
    ($(#[$doc:meta])* $name:ident, $prefix:literal { $($constant:ident = $value:literal),* $(,)? }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name(pub i32);

        #[allow(missing_docs, non_upper_case_globals, reason = "the names are the header's")]
        impl $name {
            $(pub const $constant: Self = Self($value);)*

            pub const CONSTANTS: &[$crate::xla_abi::Constant] =
                &[$((concat!($prefix, stringify!($constant)), $value)),*];
        }
    };
}

pub(crate) use {c_enum, c_structs};
