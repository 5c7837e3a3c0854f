//! PJRT's C declarations, as of the version in [`VERSION`]. The header documents them.
#![allow(missing_docs, non_camel_case_types, non_snake_case, reason = "the names are the header's")]

pub mod args;

use std::ffi::c_void;
use std::fmt;

use bufferry::PrimitiveType;

use crate::xla_abi::{Code, List, Ref, c_enum, c_structs};

/// The major and minor version.
pub const VERSION: (i32, i32) = (0, 115);

pub type Deleter<T> = Option<unsafe extern "C" fn(Ref<T>)>;
pub type Destructor = Option<unsafe extern "C" fn(*mut c_void)>;
type Extensions = Ref<Extension_Base>;

c_enum!(Extension_Type, "PJRT_Extension_Type_" { Layouts = 4 });
c_enum!(NamedValue_Type, "PJRT_NamedValue_" { kString = 0, kInt64 = 1 });
c_enum!(Buffer_MemoryLayout_Type, "PJRT_Buffer_MemoryLayout_Type_" { Tiled = 0, Strides = 1 });
c_enum!(HostBufferSemantics, "PJRT_HostBufferSemantics_" {
    kImmutableOnlyDuringCall = 0,
    kImmutableUntilTransferCompletes = 1,
    kImmutableZeroCopy = 2,
    kMutableZeroCopy = 3,
});
c_enum!(Buffer_Type, "PJRT_Buffer_Type_" { TOKEN = 23 });

impl Buffer_Type {
    /// The element types by their numbers, which are not those of XLA's own enum.
    #[rustfmt::skip]
    pub const ELEMENTS: &[(PrimitiveType, i32)] = {
        use PrimitiveType::*;
        &[
            (Pred, 1), (S8, 2), (S16, 3), (S32, 4), (S64, 5), (U8, 6), (U16, 7), (U32, 8), (U64, 9),
            (F16, 10), (F32, 11), (F64, 12), (BF16, 13), (C64, 14), (C128, 15),
            (F8E5M2, 16), (F8E4M3FN, 17), (F8E4M3B11FNUZ, 18), (F8E5M2FNUZ, 19), (F8E4M3FNUZ, 20),
            (S4, 21), (U4, 22), (S2, 24), (U2, 25), (F8E4M3, 26), (F8E3M4, 27), (F8E8M0FNU, 28),
            (F4E2M1FN, 29), (S1, 30), (U1, 31), (F6E2M3FN, 32), (F6E3M2FN, 33),
        ]
    };

    pub fn element_type(self) -> Option<PrimitiveType> {
        Self::ELEMENTS.iter().find(|(_, number)| *number == self.0).map(|(element, _)| *element)
    }
}

impl From<PrimitiveType> for Buffer_Type {
    fn from(wanted: PrimitiveType) -> Self {
        let found = Self::ELEMENTS.iter().find(|(element, _)| *element == wanted);
        found.map_or_else(Self::default, |(_, number)| Self(*number))
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union Value {
    pub string: *const u8,
    pub int64: i64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union TiledOrStrides {
    pub tiled: Buffer_MemoryLayout_Tiled,
    pub strides: Buffer_MemoryLayout_Strides,
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl fmt::Debug for TiledOrStrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

// SAFETY: the one pointer is only an address, as a `Ref` is.
unsafe impl Send for Value {}
// SAFETY: likewise.
unsafe impl Sync for Value {}

type Error = Ref<super::Error>;
type Memory = Ref<super::Memory>;
pub type CallbackError = Option<unsafe extern "C" fn(Code, *const u8, usize) -> Error>;
pub type PayloadVisitor =
    Option<unsafe extern "C" fn(*const u8, usize, *const u8, usize, *mut c_void)>;

// XLA leaves the `struct_size` of nested structs uninitialised, so it is never read.
c_structs! { "PJRT_", "";
    Extension_Base { struct_size: usize, kind as type: Extension_Type, next: Extensions }
    Api_Version {
        struct_size: usize,
        extension_start: Extensions,
        major_version: i32,
        minor_version: i32,
    }
    Error_FunctionTable {
        struct_size: usize,
        instance_size: usize,
        extension_start: Extensions,
        destroy: Deleter<super::Error>,
        message: Option<unsafe extern "C" fn(Error, *mut *const u8, *mut usize)>,
        get_code: Option<unsafe extern "C" fn(Error) -> Code>,
        for_each_payload: Option<unsafe extern "C" fn(Error, PayloadVisitor, *mut c_void)>,
    }
    Memory_FunctionTable {
        struct_size: usize,
        extension_start: Extensions,
        instance_struct_size: usize,
        get_user_data: Option<unsafe extern "C" fn(Memory, *const c_void) -> *mut c_void>,
        set_user_data: Option<unsafe extern "C" fn(Memory, *const c_void, *mut c_void, Destructor)>,
    }
    KeyValueGetCallback_Args {
        struct_size: usize,
        extension_start: Extensions,
        key + key_size: List<u8>,
        timeout_in_ms: i32,
        callback_error: *const CallbackError,
        user_arg: *mut c_void,
        value + value_size: List<u8>,
        value_deleter_callback: Option<unsafe extern "C" fn(*mut u8)>,
    }
    KeyValuePutCallback_Args {
        struct_size: usize,
        extension_start: Extensions,
        key + key_size: List<u8>,
        value + value_size: List<u8>,
        callback_error: *const CallbackError,
        user_arg: *mut c_void,
    }
    NamedValue {
        struct_size: usize,
        extension_start: Extensions,
        name + name_size: List<u8>,
        kind as type: NamedValue_Type,
        value as int64_value: Value,
        value_size: usize,
    }
    Buffer_MemoryLayout_Tiled {
        struct_size: usize,
        extension_start: Extensions,
        minor_to_major + minor_to_major_size: List<i64>,
        tile_dims: Ref<i64>,
        tile_dim_sizes + num_tiles: List<usize>,
    }
    Buffer_MemoryLayout_Strides {
        struct_size: usize,
        extension_start: Extensions,
        byte_strides + num_byte_strides: List<i64>,
    }
    Buffer_MemoryLayout {
        struct_size: usize,
        extension_start: Extensions,
        form as tiled: TiledOrStrides,
        kind as type: Buffer_MemoryLayout_Type,
    }
    ShapeSpec {
        struct_size: usize,
        extension_start: Extensions,
        dims + num_dims: List<i64>,
        element_type: Buffer_Type,
    }
}

impl NamedValue {
    /// A value that points into `name` and `text`.
    pub fn string(name: &str, text: &str) -> Self {
        let value = Value { string: text.as_ptr() };
        Self {
            kind: NamedValue_Type::kString,
            value,
            value_size: text.len(),
            ..Self::int64(name, 0)
        }
    }

    /// A value that points into `name`.
    pub fn int64(name: &str, int64: i64) -> Self {
        Self {
            struct_size: <Self as crate::xla_abi::Declared>::SIZE,
            extension_start: Ref::NULL,
            name: name.into(),
            kind: NamedValue_Type::kInt64,
            value: Value { int64 },
            value_size: 1,
        }
    }
}
