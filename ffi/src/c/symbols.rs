//! The version, and the table of functions for a JIT's linker.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

/// The header's major version. A library with another is not compatible.
pub const BUFFERRY_VERSION_MAJOR: u32 = 0;
/// The header's minor version. A later one only adds functions, constants and trailing fields.
pub const BUFFERRY_VERSION_MINOR: u32 = 5;

/// A function of this library.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct BufferrySymbol {
    /// Its name in this header.
    pub name: *const c_char,
    /// Where it is.
    pub address: *const c_void,
}

// SAFETY: both pointers are to constants.
unsafe impl Sync for BufferrySymbol {}

macro_rules! symbols {
    ($($name:ident)*) => {
        &[$(BufferrySymbol {
            name: concat!(stringify!($name), "\0").as_ptr().cast(),
            address: super::$name as *const c_void,
        }),*]
    };
}

static SYMBOLS: &[BufferrySymbol] = symbols! {
    bufferry_error_code bufferry_error_message bufferry_error_free bufferry_version bufferry_symbols bufferry_symbol
    bufferry_device_open bufferry_device_adopt_cuda_context bufferry_device_info bufferry_device_free
    bufferry_shape_parse bufferry_shape_array bufferry_shape_tuple bufferry_shape_subshape bufferry_shape_leaf
    bufferry_shape_info bufferry_shape_print bufferry_shape_free bufferry_owned_literal_new_pinned
    bufferry_owned_literal_view bufferry_owned_literal_free bufferry_stream_new bufferry_stream_adopt
    bufferry_stream_raw bufferry_stream_run_on_host bufferry_stream_wait bufferry_stream_free bufferry_event_poll
    bufferry_event_wait bufferry_event_wait_recorded bufferry_event_on_ready bufferry_event_hold_back
    bufferry_event_free bufferry_manager_new bufferry_manager_device_shape bufferry_manager_trim
    bufferry_manager_shutdown bufferry_manager_free bufferry_buffer_allocate bufferry_buffer_shape
    bufferry_buffer_current_shape bufferry_buffer_event bufferry_buffer_take bufferry_buffer_swap
    bufferry_buffer_tuple bufferry_buffer_freeze bufferry_buffer_free bufferry_to_device bufferry_to_device_into
    bufferry_from_device bufferry_from_device_into bufferry_from_device_async bufferry_copy bufferry_copy_into
    bufferry_prepare bufferry_prepared_to_device bufferry_prepared_from_device bufferry_prepared_free
    bufferry_launch_begin bufferry_launch_read bufferry_launch_output bufferry_launch_donate
    bufferry_launch_addresses bufferry_launch_root_address bufferry_launch_take_output bufferry_launch_commit
    bufferry_launch_fail bufferry_launch_cancel bufferry_launch_free bufferry_import bufferry_pin bufferry_pin_free
    bufferry_export bufferry_export_note_use bufferry_export_free bufferry_dlpack_import
    bufferry_dlpack_import_legacy bufferry_dlpack_export bufferry_dlpack_export_legacy bufferry_infeed_push
    bufferry_infeed_pop bufferry_infeed_close bufferry_outfeed_push bufferry_outfeed_pop bufferry_outfeed_close
    bufferry_feeds_attach bufferry_manager_traffic bufferry_manager_stats bufferry_device_memory_stats
    bufferry_manager_print bufferry_event_cancel bufferry_manager_with_deadline bufferry_prepared_with_deadline
    bufferry_stream_wait_timeout bufferry_stop_callbacks bufferry_stream_run_on_host_with_release bufferry_reclaim
    bufferry_dlpack_delete_capsule bufferry_pin_read_only bufferry_device_check_kernels
    bufferry_buffer_allocate_zeroed bufferry_buffer_reshape bufferry_buffer_bitcast bufferry_prepare_cast
    bufferry_prepared_to_part bufferry_prepared_from_part bufferry_launch_overwrite bufferry_launch_update
    bufferry_launch_byte_strides bufferry_launch_runs bufferry_group_new bufferry_group_with_deadline
    bufferry_group_manager bufferry_group_free bufferry_to_devices bufferry_to_devices_into bufferry_from_devices
    bufferry_from_devices_into bufferry_checkpoint_open bufferry_checkpoint_info bufferry_checkpoint_tensor
    bufferry_checkpoint_position bufferry_checkpoint_metadata bufferry_checkpoint_free bufferry_load bufferry_save
    bufferry_allocator_new bufferry_allocator_free bufferry_buffer_info bufferry_buffer_wait_recorded
    bufferry_copy_with_options bufferry_copy_into_with_options bufferry_register_copy bufferry_device_count
    bufferry_device_check bufferry_device_take_cleanup_faults bufferry_device_can_copy_from bufferry_device_is_pinned
    bufferry_download_begin bufferry_download_event bufferry_download_take bufferry_download_free bufferry_error_new
    bufferry_error_driver_code bufferry_infeed_pop_with bufferry_import_after bufferry_export_note_device_use
    bufferry_launch_event bufferry_layout_rule_new bufferry_layout_rule_free bufferry_promise bufferry_producer_fill
    bufferry_producer_write bufferry_producer_finish bufferry_producer_finish_with_zeros bufferry_producer_fail
    bufferry_producer_set_deadline bufferry_producer_free bufferry_bytes_data bufferry_bytes_free
    bufferry_shape_to_proto bufferry_shape_from_proto bufferry_literal_to_proto bufferry_owned_literal_from_proto
    bufferry_event_record bufferry_event_adopt bufferry_event_export bufferry_exported_event_free bufferry_scope
    bufferry_scope_to_device bufferry_scope_to_device_into bufferry_scope_from_device_into bufferry_scope_download
    bufferry_scope_watch bufferry_shape_with_layout bufferry_shape_to_host bufferry_shape_equals
    bufferry_shape_check_compatible bufferry_manager_staging_stats bufferry_manager_stream_stats
    bufferry_device_stream_stats bufferry_stream_borrow bufferry_stream_try_borrow
    bufferry_bind_upload bufferry_bind_download bufferry_bound_upload_enqueue bufferry_bound_download_enqueue
    bufferry_bound_upload_fill bufferry_bound_download_read bufferry_bound_upload_wait bufferry_bound_download_wait
    bufferry_bound_upload_set_deadline bufferry_bound_download_set_deadline
    bufferry_launch_replay_upload bufferry_launch_replay_download bufferry_bound_upload_free
    bufferry_bound_download_free bufferry_endpoint_open bufferry_endpoint_address bufferry_endpoint_stats
    bufferry_endpoint_shutdown bufferry_endpoint_free bufferry_ticket_from_bytes bufferry_ticket_as_bytes
    bufferry_ticket_shape bufferry_ticket_address bufferry_ticket_free bufferry_offer bufferry_offer_ticket
    bufferry_offer_event bufferry_offer_withdraw bufferry_offer_free bufferry_pull bufferry_pull_into
    bufferry_offer_all bufferry_pull_into_all
};

/// The library's version, to compare with the header's. Either argument may be null.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_version(major: Option<&mut u32>, minor: Option<&mut u32>) {
    *major.unwrap_or(&mut 0) = BUFFERRY_VERSION_MAJOR;
    *minor.unwrap_or(&mut 0) = BUFFERRY_VERSION_MINOR;
}

/// Every function of this header, for a JIT's linker. It works in a static build too, where `dlsym` does not.
/// `count`, which may be null, gets the length.
///
/// Ownership: the table lives as long as the library.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn bufferry_symbols(count: Option<&mut usize>) -> *const BufferrySymbol {
    *count.unwrap_or(&mut 0) = SYMBOLS.len();
    SYMBOLS.as_ptr()
}

/// The address of the function with this name, or null if there is none.
///
/// Ownership: borrows.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bufferry_symbol(name: *const c_char) -> *const c_void {
    // SAFETY: the caller's name is terminated, as are ours.
    let is_wanted = |symbol: &&BufferrySymbol| unsafe {
        !name.is_null() && CStr::from_ptr(name) == CStr::from_ptr(symbol.name)
    };
    SYMBOLS.iter().find(is_wanted).map_or(ptr::null(), |symbol| symbol.address)
}
