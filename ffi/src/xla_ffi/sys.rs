//! The parts of XLA's `xla/ffi/api/c_api.h` that a handler needs. The header documents them.
#![allow(missing_docs, non_camel_case_types, reason = "the names are the header's")]

use std::ffi::{c_char, c_void};

use crate::xla_abi::{Code, List, Ref, c_enum, c_structs};

/// The newest major and minor version that the handlers claim. XLA takes those of at least the last year, and none
/// newer than its own.
pub const VERSION: (i32, i32) = (0, 3);
/// The first version that asks a handler for its own. Those for the CPU need nothing that came later.
pub const OLDEST_VERSION: (i32, i32) = (0, 1);

/// XLA's own error, which only XLA can make.
pub type Error = *mut c_void;
type Extensions = Ref<InternalExtension>;
/// A function that no handler calls.
type Unused = *const c_void;

c_enum!(Extension_Type, "XLA_FFI_Extension_" { Metadata = 1 });
c_enum!(ExecutionStage, "XLA_FFI_ExecutionStage_" { EXECUTE = 3 });
c_enum!(ArgType, "XLA_FFI_ArgType_" { BUFFER = 1 });
c_enum!(RetType, "XLA_FFI_RetType_" { BUFFER = 1 });
c_enum!(AttrType, "XLA_FFI_AttrType_" { SCALAR = 3, STRING = 4 });
c_enum! {
    /// Element types have the numbers of [`PrimitiveType::xla_number`](bufferry::PrimitiveType::xla_number).
    DataType, "XLA_FFI_DataType_" { S64 = 5, TOKEN = 17 }
}

// Each may go on past the fields that are declared here.
c_structs! { "XLA_FFI_", "";
    InternalExtension { struct_size: usize, kind as type: Extension_Type, next: Extensions }
    Api_Version {
        struct_size: usize,
        extension_start: Extensions,
        major_version: i32,
        minor_version: i32,
    }
    Error_Create_Args {
        struct_size: usize,
        extension_start: Extensions,
        message: *const c_char,
        errc: Code,
    }
    Error_GetDetails_Args {
        struct_size: usize,
        extension_start: Extensions,
        error: Error,
        #[Out] message: *const c_char,
        // Before version 0.4 the struct ends here, and the function is called Error_GetMessage.
        #[Out] errc: Code,
    }
    Error_Destroy_Args { struct_size: usize, extension_start: Extensions, error: Error }
    Stream_Get_Args {
        struct_size: usize,
        extension_start: Extensions,
        ctx: *mut c_void,
        #[Out] stream: *mut c_void,
    }
    DeviceOrdinal_Get_Args {
        struct_size: usize,
        extension_start: Extensions,
        ctx: *mut c_void,
        #[Out] device_ordinal: i32,
    }
    Api {
        struct_size: usize,
        extension_start: Extensions,
        api_version: Api_Version,
        internal_api: *const c_void,
        create_error as XLA_FFI_Error_Create: Option<unsafe extern "C" fn(*mut Error_Create_Args) -> Error>,
        get_error_details as XLA_FFI_Error_GetDetails: Option<unsafe extern "C" fn(*mut Error_GetDetails_Args)>,
        destroy_error as XLA_FFI_Error_Destroy: Option<unsafe extern "C" fn(*mut Error_Destroy_Args)>,
        register_handler as XLA_FFI_Handler_Register: Unused,
        get_stream as XLA_FFI_Stream_Get: Option<unsafe extern "C" fn(*mut Stream_Get_Args) -> Error>,
        register_type as XLA_FFI_Type_Register: Unused,
        get_context as XLA_FFI_InvokeContext_Get: Unused,
        set_state as XLA_FFI_State_Set: Unused,
        get_state as XLA_FFI_State_Get: Unused,
        allocate as XLA_FFI_DeviceMemory_Allocate: Unused,
        free as XLA_FFI_DeviceMemory_Free: Unused,
        schedule as XLA_FFI_ThreadPool_Schedule: Unused,
        count_threads as XLA_FFI_ThreadPool_NumThreads: Unused,
        create_future as XLA_FFI_Future_Create: Unused,
        set_available as XLA_FFI_Future_SetAvailable: Unused,
        set_error as XLA_FFI_Future_SetError: Unused,
        get_run_id as XLA_FFI_RunId_Get: Unused,
        get_device_ordinal as XLA_FFI_DeviceOrdinal_Get: Option<unsafe extern "C" fn(*mut DeviceOrdinal_Get_Args) -> Error>,
    }
    Metadata { struct_size: usize, api_version: Api_Version, traits: u32 }
    Metadata_Extension { extension_base: InternalExtension, metadata: *mut Metadata }
    Buffer {
        struct_size: usize,
        extension_start: Extensions,
        dtype: DataType,
        data: *mut u8,
        rank: usize,
        dims: Ref<i64>,
    }
    ByteSpan { ptr + len: List<u8> }
    Scalar { dtype: DataType, value: Ref<c_void> }
    Args {
        struct_size: usize,
        extension_start: Extensions,
        size: usize,
        types: Ref<ArgType>,
        args: Ref<Ref<Buffer>>,
    }
    Rets {
        struct_size: usize,
        extension_start: Extensions,
        size: usize,
        types: Ref<RetType>,
        rets: Ref<Ref<Buffer>>,
    }
    Attrs {
        struct_size: usize,
        extension_start: Extensions,
        size: usize,
        types: Ref<AttrType>,
        names: Ref<Ref<ByteSpan>>,
        attrs: Ref<Ref<c_void>>,
    }
    CallFrame {
        struct_size: usize,
        extension_start: Extensions,
        api: Ref<Api>,
        ctx: *mut c_void,
        stage: ExecutionStage,
        args: Args,
        rets: Rets,
        attrs: Attrs,
    }
}
