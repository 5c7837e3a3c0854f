// Regions of buffers and of literals, and casts.

#include "support.h"

#include <pthread.h>

#define TABLE "s32[4,3]"
#define ROWS(start, end) PART(SLICE(0, start, end))
#define VALUES(text, type, ...) LITERAL(text, LEAF(((type[]){__VA_ARGS__})))
#define WRITE(buffer, part, ...) bufferry_to_device_into(manager, VALUES(__VA_ARGS__), NULL, NULL, buffer, part, NULL)
#define COPY(buffer, from, to) bufferry_copy_into(manager, buffer, from, manager, buffer, to, NULL)
#define HOLDS_TABLE(buffer, ...) HOLDS(buffer, NULL, TABLE, int32_t, __VA_ARGS__)
#define CAST(type) (&SIZED(BufferryPart, .cast = type))

static int32_t table[] = {0, 1, 2, 10, 11, 12, 20, 21, 22, 30, 31, 32};

static BufferryBuffer *upload_table(void) { return upload(LITERAL(TABLE, LEAF(table))); }

static bool is_unchanged(const BufferryBuffer *buffer) { return holds(buffer, NULL, TABLE, table, sizeof table); }

static BufferryLiteral *with_regions(BufferryLiteral *literal, const BufferryPart *part) {
    literal->regions = part->regions;
    literal->region_count = part->region_count;
    return literal;
}

// The region has these values, whether it is taken from the host's table or from the device's.
static void check_region(const BufferryPart *part, const char *text, const void *bytes, size_t size) {
    BufferryBuffer *whole = upload_table(), *sent = upload(with_regions(LITERAL(TABLE, LEAF(table)), part)), *copy;
    OK(bufferry_copy(manager, whole, part, manager, &copy));
    CHECK(holds(whole, part, text, bytes, size));
    CHECK(holds(sent, NULL, text, bytes, size));
    CHECK(holds(copy, NULL, text, bytes, size));
    bufferry_buffer_free(whole);
    bufferry_buffer_free(sent);
    bufferry_buffer_free(copy);
}

#define GIVES(part, text, type, ...) check_region(part, text, (type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}))

static void every_kind_of_region_is_read(void) {
    BufferryRegion window = REGION(WINDOW, .count = 2, .starts = LIST(1, 0), .sizes = LIST(2, 2));
    GIVES(ROWS(2, 3), "s32[1,3]", int32_t, 20, 21, 22);
    GIVES(PART(window), "s32[2,2]", int32_t, 10, 11, 20, 21);
    window.steps = LIST(2, 2);
    GIVES(PART(window), "s32[2,2]", int32_t, 10, 12, 30, 32);
    GIVES(PART(INDICES(0, 3, 0, 3), SLICE(1, 1, 2)), "s32[3,1]", int32_t, 31, 1, 31);
    GIVES(PART(REGION(AT, .offset = 12, .shape = shape_of("s32[2,2]{0,1}"))), "s32[2,2]", int32_t, 10, 12, 11, 20);
    GIVES(PART(REGION(STRIDED, .offset = 36, .shape = shape_of("s32[2,2]"), .byte_strides = (ptrdiff_t[]){-12, 0})),
          "s32[2,2]", int32_t, 30, 30, 20, 20);
    GIVES(PART(RESHAPE(6, 2), SLICE(0, 1, 2)), "s32[1,2]", int32_t, 2, 10);
    GIVES(PART(SLICE(0, 3, 4), BITCAST("u16[6]")), "u16[6]", uint16_t, 30, 0, 31, 0, 32, 0);
}

static void regions_follow_an_index_and_a_byte_range(void) {
    BufferryBuffer *pair = upload(LITERAL("(s32[4,3], s32[4,3])", LEAF(table), LEAF(table)));
    BufferryPart *part = PART(BITCAST("s32[3]"), INDICES(0, 2, 0));
    BufferryShape *shape;
    part->index = LIST(1), part->depth = 1, part->byte_range = LIST(12, 24);
    OK(WRITE(pair, part, "s32[2]", int32_t, 7, 8));
    OK(bufferry_buffer_shape(pair, part, &shape));
    CHECK(is_shape(shape, "s32[2]{0}"));
    HOLDS(pair, AT(1), TABLE, int32_t, 0, 1, 2, 8, 11, 7, 20, 21, 22, 30, 31, 32);
    OK(COPY(pair, AT(0), AT(1)));
    CHECK(holds(pair, AT(1), TABLE, table, sizeof table));

    // A program from an earlier header has other data where the newer fields are.
    part->struct_size = offsetof(BufferryPart, regions);
    HOLDS(pair, part, "u8[12]", int32_t, 10, 11, 12);
    BufferryLiteral *old = with_regions(LITERAL(TABLE, LEAF(table)), ROWS(0, 1));
    old->struct_size = offsetof(BufferryLiteral, regions);
    OK(bufferry_to_device_into(manager, old, NULL, NULL, pair, AT(1), NULL));
    bufferry_buffer_free(pair);
}

static void pages_are_scattered_gathered_and_copied(void) {
    BufferryBuffer *cache;
    BufferryEvent *done;
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of(TABLE), &cache));
    OK(WRITE(cache, PART(INDICES(0, 3, 0)), "s32[2,3]", int32_t, 1, 2, 3, 4, 5, 6));
    HOLDS_TABLE(cache, 4, 5, 6, 0, 0, 0, 0, 0, 0, 1, 2, 3);
    OK(COPY(cache, PART(INDICES(0, 3, 3)), ROWS(1, 3)));
    OK(COPY(cache, PART(SLICE(1, 2, 3)), PART(SLICE(1, 0, 1))));
    HOLDS_TABLE(cache, 6, 5, 6, 3, 2, 3, 3, 2, 3, 3, 2, 3);

    int32_t host[9] = {0};
    BufferryLiteral *to = with_regions(LITERAL("s32[3,3]", LEAF(host)), PART(INDICES(0, 2, 0)));
    OK(bufferry_from_device_async(manager, cache, ROWS(0, 2), to, NULL, NULL, &done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(memcmp(host, (int32_t[]){3, 2, 3, 0, 0, 0, 6, 5, 6}, sizeof host) == 0);
    bufferry_event_free(done);
    bufferry_buffer_free(cache);
}

static void a_prepared_transfer_takes_a_region(void) {
    BufferryBuffer *buffer = upload_table();
    BufferryPrepared *column;
    BufferryEvent *done;
    int32_t got[4];
    OK(bufferry_prepare(manager, NULL, shape_of("s32[4,1]"), &column));
    OK(bufferry_prepared_from_part(column, buffer, PART(SLICE(1, 2, 3)), (void *[]){got}, NULL));
    OK(bufferry_prepared_to_part(column, (const void *[]){got}, buffer, PART(SLICE(1, 0, 1))));
    HOLDS_TABLE(buffer, 2, 1, 2, 12, 11, 12, 22, 21, 22, 32, 31, 32);
    OK(bufferry_prepared_from_part(column, buffer, PART(SLICE(1, 1, 2)), (void *[]){got}, &done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(got[0] == 1 && got[3] == 31);
    INVALID(bufferry_prepared_to_part(column, (const void *[]){got}, buffer, ROWS(0, 1)), "prepared for");
    bufferry_event_free(done);
    bufferry_prepared_free(column);
    bufferry_buffer_free(buffer);
}

static void only_a_region_without_gaps_is_exported(void) {
    BufferryBuffer *buffer = upload_table();
    BufferryExport *hold;
    BufferryEvent *parked;
    uint64_t address;
    int32_t row[3];
    CHECK(is_unchanged(buffer));
    INVALID(bufferry_export(buffer, PART(SLICE(1, 0, 1)), &address, 1, &hold), "not one run of bytes");
    OK(bufferry_export(buffer, ROWS(1, 2), &address, 1, &hold));
    OK(bufferry_to_device_into(manager, VALUES("s32[1,3]", int32_t, 7, 7, 7), NULL, NULL, buffer, ROWS(1, 2), &parked));
    OK(WRITE(buffer, ROWS(0, 1), "s32[1,3]", int32_t, 8, 8, 8));
    HOLDS(buffer, ROWS(0, 1), "s32[1,3]", int32_t, 8, 8, 8);
    peek(row, address, sizeof row);
    CHECK(row[0] == 10 && !is_ready(parked));
    bufferry_export_free(hold);
    HOLDS(buffer, ROWS(1, 2), "s32[1,3]", int32_t, 7, 7, 7);
    bufferry_event_free(parked);
    bufferry_buffer_free(buffer);
}

static void a_buffer_takes_another_shape(void) {
    BufferryBuffer *buffer = upload_table(), *output;
    BufferryLaunch *launch = begin();
    OK(bufferry_buffer_reshape(buffer, LIST(2, 6), 2));
    HOLDS(buffer, ROWS(1, 2), "s32[1,6]", int32_t, 20, 21, 22, 30, 31, 32);
    OK(bufferry_buffer_bitcast(buffer, shape_of("u8[48]")));
    INVALID(bufferry_buffer_reshape(buffer, LIST(7), 1), "the reshape to [7]");
    INVALID(bufferry_buffer_bitcast(buffer, shape_of("u8[7]")), "the bitcast to u8[7]");
    CHECK(holds(buffer, NULL, "u8[48]", table, sizeof table));

    INVALID(bufferry_launch_donate(launch, buffer, ROWS(0, 4), NULL), "only a part");
    OK(bufferry_launch_donate(launch, buffer, PART(BITCAST("s32[12]"), RESHAPE(4, 3)), NULL));
    OK(bufferry_launch_commit(launch));
    OK(bufferry_launch_take_output(launch, 0, &output));
    CHECK(is_unchanged(output));
    bufferry_launch_free(launch);
    bufferry_buffer_free(buffer);
    bufferry_buffer_free(output);
}

static void a_launch_writes_in_place(void) {
    BufferryBuffer *arena = upload_table(), *none;
    BufferryLaunch *launch = begin();
    size_t input, output, updated, count;
    uint64_t from, to;
    ptrdiff_t strides[2];
    BufferryRun runs[3] = {0};
    OK(bufferry_launch_read(launch, arena, PART(SLICE(1, 0, 1), INDICES(0, 3, 0, 1)), &input));
    OK(bufferry_launch_overwrite(launch, arena, PART(SLICE(0, 0, 3), SLICE(1, 2, 3)), &output));
    OK(bufferry_launch_update(launch, arena, PART(SLICE(0, 3, 4), SLICE(1, 1, 3)), &updated));
    INVALID(bufferry_launch_update(launch, arena, ROWS(0, 1), NULL), "another of its operands");

    OK(bufferry_launch_runs(launch, input, runs, 2, &count));
    CHECK(count == 3 && runs[1].size == 4 && runs[2].size == 0);
    OK(bufferry_launch_runs(launch, input, runs, 3, &count));
    FAILS(bufferry_launch_byte_strides(launch, input, strides, 2), BUFFERRY_UNSUPPORTED, "not evenly spaced");
    INVALID(bufferry_launch_byte_strides(launch, output, strides, 1), "`rank` is 1");
    OK(bufferry_launch_byte_strides(launch, output, strides, 2));
    OK(bufferry_launch_addresses(launch, output, &to, 1));
    for (size_t i = 0; i < count; i++) enqueue_copy(to + i * strides[0], runs[i].address, runs[i].size);
    OK(bufferry_launch_runs(launch, updated, NULL, 0, &count));
    CHECK(count == 1);
    OK(bufferry_launch_root_address(launch, updated, &from));
    enqueue_copy(from + 4, from, 4);
    OK(bufferry_launch_commit(launch));

    HOLDS_TABLE(arena, 0, 1, 30, 10, 11, 0, 20, 21, 10, 30, 31, 31);
    FAILS(bufferry_launch_take_output(launch, output, &none), BUFFERRY_INVALID_STATE, "written in place");
    FAILS(bufferry_launch_runs(launch, input, runs, 3, &count), BUFFERRY_INVALID_STATE, "ended");
    bufferry_launch_free(launch);
    bufferry_buffer_free(arena);
}

static void a_failure_spoils_only_its_region(void) {
    BufferryBuffer *cache = upload_table();
    BufferryLaunch *failed = begin(), *cancelled = begin();
    BufferryEvent *bad, *good;
    OK(bufferry_launch_overwrite(failed, cache, ROWS(1, 2), NULL));
    OK(bufferry_launch_overwrite(cancelled, cache, ROWS(2, 3), NULL));
    OK(bufferry_launch_fail(failed, "no kernel"));
    OK(bufferry_launch_cancel(cancelled));
    OK(bufferry_buffer_event(cache, ROWS(0, 2), &bad));
    OK(bufferry_buffer_event(cache, PART(INDICES(0, 0, 2, 3)), &good));
    FAILS(bufferry_event_wait(bad, BUFFERRY_FOREVER), BUFFERRY_PRODUCER_FAILED, "no kernel");
    OK(bufferry_event_wait(good, BUFFERRY_FOREVER));
    OK(WRITE(cache, ROWS(1, 2), "s32[1,3]", int32_t, 10, 11, 12));
    CHECK(is_unchanged(cache));
    bufferry_event_free(bad);
    bufferry_event_free(good);
    bufferry_launch_free(failed);
    bufferry_launch_free(cancelled);
    bufferry_buffer_free(cache);
}

static void bad_regions_are_named_and_change_nothing(void) {
    BufferryBuffer *buffer = upload_table(), *fresh;
    int32_t host[6] = {0};
#define REFUSED(part, words) INVALID(WRITE(buffer, part, "s32[2,3]", int32_t, 9, 9, 9, 9, 9, 9), words)
    REFUSED(ROWS(3, 5), "the slice 3..5 of axis 0");
    REFUSED(PART(INDICES(0, 1, 1)), "the indices [1, 1] of axis 0");
    REFUSED(PART(REGION(AT, .offset = 2, .shape = shape_of("s32[2,3]"))), "byte 2 is misaligned");
    REFUSED(PART(REGION(STRIDED, .shape = shape_of("s32[2,3]"), .byte_strides = (ptrdiff_t[]){0, 4})), "only be read");
    REFUSED(PART(SLICE(0, 0, 2), BITCAST("f32[2,3]")), "f32[2,3]");
    REFUSED(PART(SLICE(0, 0, 2), SIZED(BufferryRegion, .kind = 8)), "`part.regions[1].kind` is 8");
    REFUSED(PART(REGION(SLICE, .end = 2, .steps = LIST(2))), "a field of another kind");
    REFUSED(PART(REGION(INDICES, .count = 2)), "`part.regions[0].indices` is null");
    REFUSED(PART(REGION(BITCAST, .shape = NULL)), "`part.regions[0].shape` is null");
    REFUSED(PART({0}), "struct_size of `part.regions[0]`");
    REFUSED(&SIZED(BufferryPart, .region_count = SIZE_MAX), "`part.regions[0]` is null");
    INVALID(COPY(buffer, ROWS(0, 2), PART(INDICES(0, 3, 1))),
            "the slice 0..2 of axis 0 of the buffer over the indices [3, 1] of axis 0 of the buffer: they overlap");
    INVALID(COPY(buffer, PART(INDICES(0, 3, 2, 1, 0)), NULL), "overlap");
    INVALID(bufferry_from_device_into(manager, buffer, ROWS(0, 2),
                                      with_regions(LITERAL("s32[2,3]", LEAF(host)), PART(INDICES(0, 1, 1)))),
            "repeated");
    CHECK(is_unchanged(buffer) && memcmp(host, (int32_t[6]){0}, sizeof host) == 0);

    INVALID(bufferry_to_device(manager, with_regions(LITERAL(TABLE, LEAF(table)), ROWS(0, 5)), NULL, NULL, &fresh),
            "the slice 0..5 of axis 0");
    OK(bufferry_buffer_allocate(manager, shape_of(TABLE), &fresh));
    FAILS(WRITE(fresh, ROWS(0, 1), "s32[1,3]", int32_t, 1, 2, 3), BUFFERRY_INVALID_STATE, "nothing has written");
    bufferry_buffer_free(fresh);
    bufferry_buffer_free(buffer);
}

// 257 is halfway between two `bf16`s, and 259 between the next two.
static float wide[] = {1, 257, 259}, rounded[] = {1, 256, 260};
static uint16_t narrow[] = {0x3f80, 0x4380, 0x4382};

static void uploads_and_copies_cast_when_asked(void) {
    BufferryLiteral *literal = LITERAL("f32[3]", LEAF(wide));
    BufferryBuffer *floats = upload(literal), *sent, *copy;
    literal->cast = BUFFERRY_BF16;
    sent = upload(literal);
    OK(bufferry_copy(manager, floats, CAST(BUFFERRY_BF16), manager, &copy));
    CHECK(holds(sent, NULL, "bf16[3]", narrow, sizeof narrow) && holds(copy, NULL, "bf16[3]", narrow, sizeof narrow));

    INVALID(bufferry_copy_into(manager, sent, NULL, manager, floats, NULL, NULL), "bf16[3]");
    INVALID(bufferry_copy_into(manager, sent, NULL, manager, floats, CAST(BUFFERRY_F32), NULL), "`to_part.cast` is f32");
    INVALID(bufferry_copy_into(manager, sent, CAST(-1), manager, floats, NULL, NULL), "`part.cast` is -1");
    INVALID(bufferry_copy_into(manager, sent, CAST(BUFFERRY_S32), manager, floats, NULL, NULL), "cannot be cast");
    CHECK(holds(floats, NULL, "f32[3]", wide, sizeof wide));
    OK(bufferry_copy_into(manager, sent, CAST(BUFFERRY_F32), manager, floats, NULL, NULL));
    CHECK(holds(floats, NULL, "f32[3]", rounded, sizeof rounded));
    bufferry_buffer_free(floats);
    bufferry_buffer_free(sent);
    bufferry_buffer_free(copy);
}

static void downloads_and_prepared_transfers_cast_when_asked(void) {
    BufferryPrepared *prepared;
    BufferryBuffer *buffer;
    BufferryOwnedLiteral *owned;
    BufferryEvent *done;
    float got[3] = {0};
    BufferryLiteral *to = LITERAL("f32[3]", LEAF(got)), view = SIZED(BufferryLiteral, 0);
    INVALID(bufferry_prepare(manager, to->shape, shape_of("bf16[3]"), &prepared), "bf16[3]");
    OK(bufferry_prepare_cast(manager, to->shape, shape_of("bf16[3]"), &prepared));
    OK(bufferry_buffer_allocate(manager, shape_of("bf16[3]"), &buffer));
    OK(bufferry_prepared_to_device(prepared, (const void *[]){wide}, buffer));
    CHECK(holds(buffer, NULL, "bf16[3]", narrow, sizeof narrow));
    CHECK(holds(buffer, CAST(BUFFERRY_F32), "f32[3]", rounded, sizeof rounded));

    OK(bufferry_from_device(manager, buffer, CAST(BUFFERRY_F32), &owned));
    OK(bufferry_owned_literal_view(owned, &view));
    CHECK(view.leaves->size == sizeof rounded && memcmp(view.leaves->data, rounded, sizeof rounded) == 0);
    INVALID(bufferry_from_device_async(manager, buffer, NULL, to, NULL, NULL, &done), "bf16[3]");
    OK(bufferry_from_device_async(manager, buffer, CAST(BUFFERRY_F32), to, NULL, NULL, &done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(memcmp(got, rounded, sizeof got) == 0);
    to->cast = BUFFERRY_F32;
    INVALID(bufferry_from_device_into(manager, buffer, NULL, to), "`literal.cast` is f32");
    INVALID(bufferry_outfeed_push(manager, buffer, CAST(BUFFERRY_F32), 0), "`part.cast` is f32");
    bufferry_event_free(done);
    bufferry_owned_literal_free(owned);
    bufferry_prepared_free(prepared);
    bufferry_buffer_free(buffer);
}

enum { PAGES = 4, PAGE = 4096, ROUNDS = 50 };

typedef struct {
    BufferryManager *manager;
    BufferryBuffer *cache;
    const BufferryShape *shape;
    size_t page;
    pthread_t thread;
} Worker;

static void *rewrite_page(void *data) {
    Worker *worker = data;
    uint8_t sent[PAGE], got[PAGE];
    BufferryLiteral from = SIZED(BufferryLiteral, .shape = worker->shape, .leaves = &LEAF(sent), .leaf_count = 1);
    BufferryLiteral to = SIZED(BufferryLiteral, .shape = worker->shape, .leaves = &LEAF(got), .leaf_count = 1);
    const BufferryPart *page = ROWS(worker->page, worker->page + 1);
    for (size_t round = 0; round < ROUNDS; round++) {
        memset(sent, (int)(round * PAGES + worker->page), PAGE);
        OK(bufferry_to_device_into(worker->manager, &from, NULL, NULL, worker->cache, page, NULL));
        OK(bufferry_from_device_into(worker->manager, worker->cache, page, &to));
        CHECK(memcmp(sent, got, PAGE) == 0);
    }
    return NULL;
}

static void a_thread_that_blocks_on_one_page_holds_up_no_other(void) {
    BufferryManager *no_room, *strict;
    BufferryBuffer *cache;
    BufferryLaunch *launch = begin();
    BufferryStats stats = SIZED(BufferryStats, 0);
    Worker workers[PAGES];
    // With no room to set a page aside, the upload behind the launch blocks its caller. Without a deadline it would
    // set the page aside anyway after a second, which the other threads may take on a busy machine.
    OK(bufferry_manager_new(device, &SIZED(BufferryManagerOptions, .spill_bytes = 1), &no_room));
    OK(bufferry_manager_with_deadline(no_room, 60000 * MILLISECOND, &strict));
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("u8[4,4096]"), &cache));
    OK(bufferry_launch_read(launch, cache, ROWS(0, 1), NULL));
    for (size_t page = 0; page < PAGES; page++) {
        workers[page] = (Worker){.manager = strict, .cache = cache, .shape = shape_of("u8[1,4096]"), .page = page};
        CHECK(pthread_create(&workers[page].thread, NULL, rewrite_page, &workers[page]) == 0);
        for (int naps = 0; page == 0 && stats.parked == 0; nap(&naps)) OK(bufferry_manager_stats(strict, &stats));
    }
    for (size_t page = 1; page < PAGES; page++) CHECK(pthread_join(workers[page].thread, NULL) == 0);
    OK(bufferry_manager_stats(strict, &stats));
    CHECK(stats.parked == 1 && stats.spilled_bytes == 0);
    OK(bufferry_launch_commit(launch));
    CHECK(pthread_join(workers[0].thread, NULL) == 0);
    HOLDS(cache, PART(SLICE(1, 9, 10)), "u8[4,1]", uint8_t, 196, 197, 198, 199);
    bufferry_launch_free(launch);
    bufferry_buffer_free(cache);
    bufferry_manager_free(strict);
    bufferry_manager_free(no_room);
}

static void the_kernels_route_is_counted_where_there_is_one(void) {
    BufferryError *missing = bufferry_device_check_kernels(device);
    BufferryBuffer *rows = upload_table(), *columns;
    BufferryDevice *plain;
    CHECK(!is_host || bufferry_error_code(missing) == BUFFERRY_UNSUPPORTED);
    OK(bufferry_buffer_allocate(manager, shape_of(TABLE "{0,1}"), &columns));
    OK(bufferry_copy_into(manager, rows, NULL, manager, columns, NULL, NULL));
    CHECK(is_unchanged(columns));
    CHECK(bytes_by(BUFFERRY_OPERATION_DEVICE_TO_DEVICE, BUFFERRY_ROUTE_KERNEL) == (missing ? 0 : sizeof table));

    OK(bufferry_device_open(NULL, 0, &SIZED(BufferryDeviceOptions, .no_kernels = 1), &plain));
    FAILS(bufferry_device_check_kernels(plain), BUFFERRY_UNSUPPORTED, "runs no kernels");
    bufferry_device_free(plain);
    bufferry_error_free(missing);
    bufferry_buffer_free(rows);
    bufferry_buffer_free(columns);
}

const Test regions[] = {every_kind_of_region_is_read,
                        regions_follow_an_index_and_a_byte_range,
                        pages_are_scattered_gathered_and_copied,
                        a_prepared_transfer_takes_a_region,
                        only_a_region_without_gaps_is_exported,
                        a_buffer_takes_another_shape,
                        a_launch_writes_in_place,
                        a_failure_spoils_only_its_region,
                        bad_regions_are_named_and_change_nothing,
                        uploads_and_copies_cast_when_asked,
                        downloads_and_prepared_transfers_cast_when_asked,
                        a_thread_that_blocks_on_one_page_holds_up_no_other,
                        the_kernels_route_is_counted_where_there_is_one,
                        NULL};
