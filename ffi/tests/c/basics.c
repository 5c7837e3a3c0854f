// Versions, symbols, errors, devices, shapes, managers and statistics.

#include "support.h"

#include <stdio.h>

static void version_and_symbols(void) {
    uint32_t major, minor;
    bufferry_version(&major, &minor);
    bufferry_version(NULL, NULL);
    CHECK(major == BUFFERRY_VERSION_MAJOR && minor == BUFFERRY_VERSION_MINOR);

    size_t count;
    const BufferrySymbol *symbols = bufferry_symbols(&count);
    CHECK(count > 0 && symbols == bufferry_symbols(NULL));
    for (size_t i = 0; i < count; i++) CHECK(bufferry_symbol(symbols[i].name) == symbols[i].address);
    CHECK(!bufferry_symbol("bufferry_nothing") && !bufferry_symbol("\xff") && !bufferry_symbol(NULL));

    BufferryError *(*parse)(const char *, BufferryShape **);
    BufferryShape *shape;
    *(const void **)&parse = bufferry_symbol("bufferry_shape_parse");
    OK(parse("u8[]", &shape));
    CHECK(is_shape(shape, "u8[]"));
}

static void null_handles_are_free_to_free(void) {
    CHECK(bufferry_error_code(NULL) == BUFFERRY_OK && *bufferry_error_message(NULL) == 0);
    bufferry_error_free(NULL);
    bufferry_device_free(NULL);
    bufferry_shape_free(NULL);
    bufferry_owned_literal_free(NULL);
    bufferry_stream_free(NULL);
    bufferry_event_free(NULL);
    bufferry_manager_free(NULL);
    bufferry_buffer_free(NULL);
    bufferry_prepared_free(NULL);
    bufferry_launch_free(NULL);
    bufferry_pin_free(NULL);
    bufferry_export_free(NULL);
    bufferry_dlpack_delete_capsule(NULL);
    bufferry_allocator_free(NULL);
    bufferry_layout_rule_free(NULL);
    bufferry_bytes_free(NULL);
    bufferry_exported_event_free(NULL);
    bufferry_download_free(NULL);
    bufferry_producer_free(NULL);
    bufferry_bound_upload_free(NULL);
    bufferry_bound_download_free(NULL);
}

static void making_errors(void) {
    BufferryError *error = bufferry_error_new(BUFFERRY_CANCELLED, "it's \x1b[2J");
    CHECK(bufferry_error_driver_code(error) == 0 && bufferry_error_driver_code(NULL) == 0);
    FAILS(error, BUFFERRY_CANCELLED, "it's \\u{1b}[2J");
    INVALID(bufferry_error_new(BUFFERRY_OK, "fine"), "`code` is 0");
    INVALID(bufferry_error_new(1000, "new"), "`code` is 1000");
    NULL_ARGUMENT(bufferry_error_new(BUFFERRY_CLOSED, NULL), "message");
}

static void asking_a_device(void) {
    size_t count;
    OK(bufferry_device_count("host", &count));
    CHECK(count == 1);
    count = 0;
    OK(bufferry_device_count(NULL, &count));
    CHECK(count >= 1);
    INVALID(bufferry_device_count("tpu", &count), "`host` or `cuda`");
    NULL_ARGUMENT(bufferry_device_count("host", NULL), "count");
    OK(bufferry_device_check(device));
    OK(bufferry_device_take_cleanup_faults(device));
    NULL_ARGUMENT(bufferry_device_check(NULL), "device");
    NULL_ARGUMENT(bufferry_device_take_cleanup_faults(NULL), "device");

    bool answer;
    BufferryDevice *host;
    OK(bufferry_device_open("host", 0, NULL, &host));
    OK(bufferry_device_can_copy_from(device, host, &answer));
    CHECK(answer == is_host);
    NULL_ARGUMENT(bufferry_device_can_copy_from(device, NULL, &answer), "other");
    bufferry_device_free(host);

    BufferryOwnedLiteral *pinned;
    BufferryLiteral view = SIZED(BufferryLiteral, 0);
    OK(bufferry_owned_literal_new_pinned(manager, shape_of("u8[100]"), &pinned));
    OK(bufferry_owned_literal_view(pinned, &view));
    OK(bufferry_device_is_pinned(device, view.leaves->data, 100, &answer));
    CHECK(answer);
    OK(bufferry_device_is_pinned(device, view.leaves->data, SIZE_MAX, &answer));
    CHECK(!answer);
    OK(bufferry_device_is_pinned(device, &count, sizeof count, &answer));
    CHECK(!answer);
    NULL_ARGUMENT(bufferry_device_is_pinned(device, &count, 1, NULL), "is_pinned");
    bufferry_owned_literal_free(pinned);
}

static void changing_and_comparing_shapes(void) {
    BufferryShape *tiled, *host;
    const BufferryShape *plain = shape_of("f32[3,5]");
    bool is_equal;
    OK(bufferry_shape_with_layout(plain, "{0,1:T(2,2)}", &tiled));
    OK(bufferry_shape_check_compatible(plain, tiled));
    OK(bufferry_shape_equals(plain, tiled, &is_equal));
    CHECK(!is_equal);
    OK(bufferry_shape_equals(shape_of("f32[3,5]{0,1:T(2,2)}"), tiled, &is_equal));
    CHECK(is_equal);
    OK(bufferry_shape_to_host(tiled, &host));
    CHECK(is_shape(host, "f32[3,5]{0,1}"));
    bufferry_shape_free(tiled);

    INVALID(bufferry_shape_check_compatible(shape_of("(u8[], u8[2])"), shape_of("(u8[], u8[3])")), "differ at {1}");
    INVALID(bufferry_shape_with_layout(plain, "{0}", &tiled), "");
    INVALID(bufferry_shape_with_layout(plain, "rows", &tiled), "");
    INVALID(bufferry_shape_with_layout(shape_of("()"), "{}", &tiled), "no array");
    NULL_ARGUMENT(bufferry_shape_with_layout(plain, NULL, &tiled), "layout");
    NULL_ARGUMENT(bufferry_shape_equals(plain, NULL, &is_equal), "other");
    NULL_ARGUMENT(bufferry_shape_to_host(NULL, &host), "shape");
}

static void asking_a_buffer(void) {
    BufferryBuffer *buffer = upload(LITERAL("u8[2,2]", LEAF(((uint8_t[]){1, 2, 3, 4}))));
    BufferryBufferInfo info = SIZED(BufferryBufferInfo, 0);
    OK(bufferry_buffer_info(buffer, PART(SLICE(0, 0, 1)), &info));
    CHECK(info.frozen == 0 && info.contiguous == 1);
    OK(bufferry_buffer_freeze(buffer));
    OK(bufferry_buffer_info(buffer, PART(SLICE(1, 0, 1)), &info));
    CHECK(info.frozen == 1 && info.contiguous == 0);
    NULL_ARGUMENT(bufferry_buffer_info(buffer, NULL, NULL), "info");
    bufferry_buffer_free(buffer);
}

static void devices(void) {
    BufferryDevice *other;
    BufferryDeviceInfo info = SIZED(BufferryDeviceInfo, 0);
    OK(bufferry_device_open("host", 3, NULL, &other));
    OK(bufferry_device_info(other, &info));
    CHECK(!strcmp(info.platform, "host") && *info.name && info.ordinal == 3);
    CHECK(info.memory_bytes > 0 && info.alignment == 64 && info.host_addressable == 1);
    bufferry_device_free(other);

    INVALID(bufferry_device_open("tpu", 0, NULL, &other), "`host` or `cuda`");
    CHECK(other == NULL);
    INVALID(bufferry_device_open("\x1b[2J", 0, NULL, &other), "\\u{1b}[2J");
    INVALID(bufferry_device_open("h\xf6st", 0, NULL, &other), "`platform` is not UTF-8");
    FAILS(bufferry_device_open("cuda", 1000, NULL, &other), BUFFERRY_UNAVAILABLE, "cuda");
    NULL_ARGUMENT(bufferry_device_open("host", 0, NULL, NULL), "device");
    NULL_ARGUMENT(bufferry_device_info(NULL, &info), "device");
    NULL_ARGUMENT(bufferry_device_info(device, NULL), "info");
}

static void a_runtimes_context(void) {
    BufferryDevice *other;
    atomic_int refused = 0, released = 0;
    NULL_ARGUMENT(bufferry_device_adopt_cuda_context(0, NULL, count_release, &refused, &other), "context");
    CHECK(refused == 1);
    if (is_host) return;

    uint64_t context;
    BufferryDeviceInfo info = SIZED(BufferryDeviceInfo, 0);
    CHECK(cuda("cuDevicePrimaryCtxRetain", (uint64_t)&context, 0, 0, 0) == 0);
    OK(bufferry_device_adopt_cuda_context(context, NULL, count_release, &released, &other));
    OK(bufferry_device_info(other, &info));
    CHECK(!strcmp(info.platform, "cuda") && info.ordinal == 0 && released == 0);
    bufferry_device_free(other);
    CHECK(becomes_one(&released));
    CHECK(cuda("cuDevicePrimaryCtxRelease_v2", 0, 0, 0, 0) == 0);
}

static void structs_of_other_sizes(void) {
    BufferryDevice *other;
    // On the heap, so that valgrind sees a read past its end.
    size_t *only_a_size = malloc(sizeof(size_t));
    *only_a_size = sizeof(size_t);
    INVALID(bufferry_device_open("host", 0, (void *)only_a_size, &other), "struct_size of `options` is 8");
    INVALID(bufferry_device_info(device, (void *)only_a_size), "struct_size of `info` is 8");
    *only_a_size = SIZE_MAX;
    INVALID(bufferry_device_open("host", 0, (void *)only_a_size, &other), "struct_size");
    free(only_a_size);

    struct {
        BufferryDeviceOptions known;
        size_t newer;
    } options = {.known.struct_size = sizeof options};
    OK(bufferry_device_open("host", 0, &options.known, &other));
    bufferry_device_free(other);
    options.newer = 1;
    FAILS(bufferry_device_open("host", 0, &options.known, &other), BUFFERRY_UNSUPPORTED, "newer");

    struct {
        BufferryDeviceInfo known;
        size_t newer;
    } info = {.known.struct_size = sizeof info, .newer = 7};
    OK(bufferry_device_info(device, &info.known));
    CHECK(info.known.struct_size == sizeof info.known && info.newer == 7);
}

static void a_struct_from_before_it_grew(void) {
    // The options of 0.1 ended here. What follows them in memory would be refused, if it were read.
    BufferryManagerOptions options = {.struct_size = offsetof(BufferryManagerOptions, in_flight_bytes),
                                      .in_flight_bytes = 1};
    BufferryManager *other;
    CHECK(options.struct_size == 96);
    OK(bufferry_manager_new(device, &options, &other));
    bufferry_manager_free(other);
    options.struct_size = sizeof options;
    INVALID(bufferry_manager_new(device, &options, &other), "in_flight_bytes");

    // Those of a device ended here in minor version 3, and this is no allocator.
    BufferryDeviceOptions limits = {.struct_size = offsetof(BufferryDeviceOptions, max_streams),
                                    .allocator = (void *)8};
    BufferryDevice *opened;
    CHECK(limits.struct_size == 48);
    OK(bufferry_device_open("host", 0, &limits, &opened));
    bufferry_device_free(opened);
}

static void building_shapes(void) {
    BufferryShape *array, *tuple, *part;
    OK(bufferry_shape_array(BUFFERRY_BF16, (size_t[]){2, 3}, 2, (size_t[]){0, 1}, &array));
    OK(bufferry_shape_tuple((const BufferryShape *[]){shape_of("(token[], s4[])"), array}, 2, &tuple));
    bufferry_shape_free(array);
    OK(bufferry_shape_subshape(tuple, (size_t[]){0, 1}, 2, &part));
    CHECK(is_shape(part, "s4[]"));
    OK(bufferry_shape_leaf(tuple, 2, &part));
    CHECK(is_shape(part, "bf16[2,3]{0,1}"));
    INVALID(bufferry_shape_subshape(tuple, (size_t[]){2}, 1, &part), "no subshape at {2}");
    INVALID(bufferry_shape_leaf(tuple, 3, &part), "no leaf 3");
    CHECK(is_shape(tuple, "((token[], s4[]), bf16[2,3]{0,1})"));
    OK(bufferry_shape_array(BUFFERRY_PRED, NULL, 0, NULL, &array));
    CHECK(is_shape(array, "pred[]"));
    OK(bufferry_shape_tuple(NULL, 0, &tuple));
    CHECK(is_shape(tuple, "()"));

    INVALID(bufferry_shape_parse("f33[2]", &part), "f33");
    INVALID(bufferry_shape_parse("f32[\xc3]", &part), "not UTF-8");
    INVALID(bufferry_shape_array(13, NULL, 0, NULL, &part), "`element_type` is 13");
    INVALID(bufferry_shape_array(BUFFERRY_F32, (size_t[]){2, 3}, 2, (size_t[]){1, 1}, &part), "each dimension");
    INVALID(bufferry_shape_array(BUFFERRY_F64, (size_t[]){1ul << 31, 1ul << 30}, 2, NULL, &part), "overflows");
    INVALID(bufferry_shape_parse("f64[2147483648,1073741824]", &part), "overflows");
    INVALID(bufferry_shape_array(BUFFERRY_F32, (size_t[]){1}, SIZE_MAX, NULL, &part), "elements long");
    NULL_ARGUMENT(bufferry_shape_parse(NULL, &part), "text");
    NULL_ARGUMENT(bufferry_shape_array(BUFFERRY_F32, NULL, 1, NULL, &part), "dimensions");
    NULL_ARGUMENT(bufferry_shape_tuple((const BufferryShape *[]){NULL}, 1, &part), "children[0]");
    NULL_ARGUMENT(bufferry_shape_subshape(NULL, NULL, 0, &part), "shape");
    NULL_ARGUMENT(bufferry_shape_leaf(NULL, 0, &part), "shape");
}

static void reading_shapes(void) {
    BufferryShapeInfo info = SIZED(BufferryShapeInfo, 0);
    OK(bufferry_shape_info(shape_of("f32[3,<=5]{0,1:T(2,2)}"), &info));
    CHECK(info.kind == BUFFERRY_SHAPE_ARRAY && info.element_type == BUFFERRY_F32 && info.rank == 2);
    CHECK(info.dimensions[0] == 3 && info.dimensions[1] == 5 && info.dynamic_dimensions == 2);
    CHECK(info.minor_to_major[0] == 0 && info.host_bytes == 60 && info.device_bytes == 4 * 6 * 4 + 2 * 4);
    OK(bufferry_shape_info(shape_of("((u8[], token[]), (), u8[])"), &info));
    CHECK(info.kind == BUFFERRY_SHAPE_TUPLE && info.child_count == 3 && info.leaf_count == 3 && !info.dimensions);
    OK(bufferry_shape_info(shape_of("token[]"), &info));
    CHECK(info.kind == BUFFERRY_SHAPE_TOKEN);
    OK(bufferry_shape_info(shape_of("opaque[]"), &info));
    CHECK(info.kind == BUFFERRY_SHAPE_OTHER);
    NULL_ARGUMENT(bufferry_shape_info(NULL, &info), "shape");

    char text[5];
    size_t length;
    OK(bufferry_shape_print(shape_of("f32[10]"), NULL, 0, &length));
    OK(bufferry_shape_print(shape_of("f32[10]"), text, sizeof text, NULL));
    CHECK(length == strlen("f32[10]{0}") && !strcmp(text, "f32["));
    NULL_ARGUMENT(bufferry_shape_print(shape_of("f32[]"), NULL, 1, NULL), "text");
}

static void manager_options(void) {
    BufferryManager *other;
    BufferryShape *shape;
#define OPTIONS(...) &SIZED(BufferryManagerOptions, __VA_ARGS__)
    INVALID(bufferry_manager_new(device, OPTIONS(.staging_bytes = 1), &other), "staging_bytes");
    INVALID(bufferry_manager_new(device, OPTIONS(.lane_bytes = 1), &other), "lane_bytes");
    INVALID(bufferry_manager_new(device, OPTIONS(.priority = INT64_C(1) << 32), &other), "`options.priority`");
    INVALID(bufferry_manager_new(device, OPTIONS(.dynamic_form = 2), &other), "BufferryDynamicForm");
    INVALID(bufferry_manager_new(device, OPTIONS(.to_device_stream = stream), &other), "all three");
    NULL_ARGUMENT(bufferry_manager_new(NULL, NULL, &other), "device");
    OK(bufferry_manager_device_shape(manager, shape_of("s4[8]"), &shape));
    CHECK(is_shape(shape, "s4[8]{0:E(4)}"));
    NULL_ARGUMENT(bufferry_manager_device_shape(manager, NULL, &shape), "host_shape");

    // A manager on the compute stream has its uploads wait behind that stream's work.
    bufferry_manager_free(manager);
    OK(bufferry_manager_new(
        device, OPTIONS(.to_device_stream = stream, .from_device_stream = stream, .device_to_device_stream = stream),
        &manager));
    atomic_int gate = 0;
    BufferryEvent *event;
    pause_stream(&gate);
    BufferryBuffer *buffer = upload(LITERAL("u8[2]", LEAF(((uint8_t[]){1, 2}))));
    OK(bufferry_buffer_event(buffer, NULL, &event));
    FAILS(bufferry_manager_shutdown(manager, MILLISECOND), BUFFERRY_TIMED_OUT, "deadline");
    CHECK(!is_ready(event));
    gate = 1;
    OK(bufferry_manager_shutdown(manager, BUFFERRY_FOREVER));
    OK(bufferry_event_wait(event, 0));
    bufferry_event_free(event);
    bufferry_buffer_free(buffer);
    FAILS(bufferry_buffer_allocate(manager, shape_of("u8[]"), &buffer), BUFFERRY_CLOSED, "shut down");
    NULL_ARGUMENT(bufferry_manager_shutdown(NULL, 0), "manager");
}

static void limits_and_statistics(void) {
    BufferryDevice *small;
    BufferryBuffer *buffer, *refused;
    BufferryOwnedLiteral *pinned;
    OK(bufferry_device_open(NULL, 0, &SIZED(BufferryDeviceOptions, .memory_limit = 1 << 20, .pinned_limit = 1 << 19),
                            &small));
    bufferry_manager_free(manager);
    OK(bufferry_manager_new(small, NULL, &manager));
    OK(bufferry_buffer_allocate(manager, shape_of("u8[524288]"), &buffer));
    FAILS(bufferry_buffer_allocate(manager, shape_of("u8[1048576]"), &refused), BUFFERRY_OUT_OF_MEMORY, "memory_limit");
    FAILS(bufferry_owned_literal_new_pinned(manager, shape_of("u8[1048576]"), &pinned), BUFFERRY_OUT_OF_MEMORY,
          "pinned_limit");

    size_t freed;
    BufferryMemoryStats pool = SIZED(BufferryMemoryStats, 0);
    OK(bufferry_device_memory_stats(small, BUFFERRY_MEMORY_DEVICE, &pool));
    CHECK(pool.limit == 1 << 20 && pool.in_use == 1 << 19 && pool.allocations == 1);
    bufferry_buffer_free(buffer);
    OK(bufferry_manager_trim(manager, &freed));
    OK(bufferry_device_memory_stats(small, BUFFERRY_MEMORY_DEVICE, &pool));
    CHECK(freed == 1 << 19 && pool.reserved == 0 && pool.peak_in_use == 1 << 19);
    OK(bufferry_device_memory_stats(small, BUFFERRY_MEMORY_PINNED_HOST, &pool));
    CHECK(pool.limit == 1 << 19);
    bufferry_device_free(small);

    char text[1000];
    bufferry_buffer_free(upload(LITERAL("u8[3]", LEAF(((uint8_t[]){1, 2, 3})))));
    CHECK(bytes_by(BUFFERRY_OPERATION_TO_DEVICE, BUFFERRY_ROUTE_ALL) == 3);
    CHECK(bytes_by(BUFFERRY_OPERATION_FROM_DEVICE, BUFFERRY_ROUTE_ALL) == 0);
    OK(bufferry_manager_print(manager, text, sizeof text, NULL));
    CHECK(strstr(text, "to_device") != NULL);

    BufferryTraffic traffic = SIZED(BufferryTraffic, 0);
    INVALID(bufferry_device_memory_stats(device, 3, &pool), "BufferryMemoryKind");
    INVALID(bufferry_manager_traffic(manager, 3, BUFFERRY_ROUTE_ALL, &traffic), "BufferryOperation");
    INVALID(bufferry_manager_traffic(manager, BUFFERRY_OPERATION_TO_DEVICE, -1, &traffic), "BufferryRoute");
    INVALID(bufferry_manager_stats(manager, &(BufferryStats){0}), "struct_size of `stats` is 0");
    NULL_ARGUMENT(bufferry_manager_trim(NULL, NULL), "manager");
    NULL_ARGUMENT(bufferry_manager_print(NULL, NULL, 0, NULL), "manager");
}

static void staging_and_stream_statistics(void) {
    BufferryStagingStats staging = SIZED(BufferryStagingStats, 0);
    BufferryStreamPoolStats pool = SIZED(BufferryStreamPoolStats, 0);
    bufferry_manager_free(manager);
    OK(bufferry_manager_new(device, OPTIONS(.staging_bytes = 1 << 20, .pooled_streams = 3), &manager));
    bufferry_buffer_free(upload(LITERAL("u8[3]", LEAF(((uint8_t[]){1, 2, 3})))));

    // The host needs neither for this upload.
    OK(bufferry_manager_staging_stats(manager, BUFFERRY_OPERATION_TO_DEVICE, &staging));
    CHECK(staging.limit == 1 << 19 && (staging.peak_pinned == 0) == is_host);
    OK(bufferry_manager_staging_stats(manager, BUFFERRY_OPERATION_FROM_DEVICE, &staging));
    CHECK(staging.limit == 1 << 19 && staging.peak_pinned == 0);
    for (BufferryOperation operation = 0; operation <= BUFFERRY_OPERATION_DEVICE_TO_DEVICE; operation++) {
        OK(bufferry_manager_stream_stats(manager, operation, &pool));
        CHECK(pool.limit == 3 && pool.created == (operation == BUFFERRY_OPERATION_TO_DEVICE && !is_host));
    }
    INVALID(bufferry_manager_staging_stats(manager, BUFFERRY_OPERATION_DEVICE_TO_DEVICE, &staging), "no staging");
    INVALID(bufferry_manager_stream_stats(manager, 3, &pool), "BufferryOperation");
}

static void a_trace_is_a_setting(void) {
    char folder[] = "/tmp/bufferry-trace-XXXXXX", path[64], text[4096] = {0};
    BufferryManager *traced;
    BufferryBuffer *buffer;
    int32_t values[3] = {0};
    CHECK(mkdtemp(folder));
    INVALID(bufferry_manager_new(device, &SIZED(BufferryManagerOptions, .trace = folder), &traced), folder);
    snprintf(path, sizeof path, "%s/trace\xff", folder);
    OK(bufferry_manager_new(device, &SIZED(BufferryManagerOptions, .trace = path), &traced));
    OK(bufferry_to_device(traced, LITERAL("s32[3]", LEAF(values)), NULL, NULL, &buffer));
    OK(bufferry_manager_shutdown(traced, BUFFERRY_FOREVER));
    bufferry_buffer_free(buffer);
    bufferry_manager_free(traced);

    FILE *file = fopen(path, "r");
    CHECK(file && fread(text, 1, sizeof text - 1, file) > 0 && fclose(file) == 0);
    CHECK(strstr(text, "to_device ") && strstr(text, "\"bytes\":12") && strstr(text, "\"route\":"));
    CHECK(remove(path) == 0 && remove(folder) == 0);
}

const Test basics[] = {version_and_symbols, null_handles_are_free_to_free, devices, a_runtimes_context,
                       structs_of_other_sizes, a_struct_from_before_it_grew, building_shapes, reading_shapes,
                       manager_options, limits_and_statistics, making_errors, asking_a_device,
                       changing_and_comparing_shapes, asking_a_buffer, staging_and_stream_statistics,
                       a_trace_is_a_setting, NULL};
