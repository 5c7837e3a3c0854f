// Literals, buffers, uploads, downloads, copies, prepared transfers and feeds.

#include "support.h"

#include <pthread.h>

static int32_t six[] = {1, 2, 3, 4, 5, 6};
static uint8_t three[] = {7, 8, 9};

#define PAIR "(s32[2,3], u8[3])"
#define SIX LITERAL("s32[2,3]", LEAF(six))
#define NOTHING SIZED(BufferryLeaf, 0)

static void a_tree_goes_there_and_back(void) {
    BufferryBuffer *buffer = upload(LITERAL("(s32[2,3], (token[], f32[2,0,3], ()), u8[3])", LEAF(six), NOTHING, NOTHING,
                                            LEAF(three)));
    BufferryOwnedLiteral *owned;
    BufferryLiteral back = SIZED(BufferryLiteral, 0);
    BufferryShape *shape;
    OK(bufferry_from_device(manager, buffer, NULL, &owned));
    OK(bufferry_owned_literal_view(owned, &back));
    CHECK(back.leaf_count == 4 && back.leaves[2].size == 0 && back.leaves[0].size == sizeof six);
    CHECK(!memcmp(back.leaves[0].data, six, sizeof six) && !memcmp(back.leaves[3].data, three, sizeof three));
    OK(bufferry_to_device_into(manager, &back, NULL, NULL, buffer, NULL, NULL));
    bufferry_owned_literal_free(owned);

    OK(bufferry_buffer_shape(buffer, AT(1), &shape));
    CHECK(is_shape(shape, "(token[], f32[2,0,3]{2,1,0}, ())"));
    HOLDS(buffer, AT(0), "s32[2,3]{0,1}", int32_t, 1, 4, 2, 5, 3, 6);

    BufferryPart middle = SIZED(BufferryPart, .index = (size_t[]){2}, .depth = 1, .byte_range = (size_t[]){1, 2});
    OK(bufferry_to_device_into(manager, LITERAL("u8[1]", LEAF(((uint8_t[]){0}))), NULL, NULL, buffer, &middle, NULL));
    HOLDS(buffer, AT(2), "u8[3]", uint8_t, 7, 0, 9);
    middle.byte_range = (size_t[]){2, 4};
    INVALID(bufferry_from_device(manager, buffer, &middle, &owned), "2..4");
    INVALID(bufferry_buffer_shape(buffer, AT(3), &shape), "no subshape at {3}");
    INVALID(bufferry_buffer_shape(buffer, &(BufferryPart){0}, &shape), "struct_size of `part`");
    NULL_ARGUMENT(bufferry_buffer_shape(buffer, &SIZED(BufferryPart, .depth = 1), &shape), "part.index");
    NULL_ARGUMENT(bufferry_owned_literal_view(NULL, &back), "owned");
    bufferry_buffer_free(buffer);
}

#define STRIDED(array, from, ...) \
    SIZED(BufferryLeaf, .data = array, .size = sizeof array, .origin = from, .byte_strides = (ptrdiff_t[]){__VA_ARGS__})

static void strides(void) {
    BufferryBuffer *buffer = upload(LITERAL("s32[2,3]", STRIDED(six, 20, -12, -4))), *refused;
    HOLDS(buffer, NULL, "s32[2,3]", int32_t, 6, 5, 4, 3, 2, 1);
    OK(bufferry_to_device_into(manager, LITERAL("s32[2,3]", STRIDED(six, 0, 0, 8)), NULL, NULL, buffer, NULL, NULL));
    HOLDS(buffer, NULL, "s32[2,3]", int32_t, 1, 3, 5, 1, 3, 5);

    int32_t padded[8] = {-1, -1, -1, -1, -1, -1, -1, -1};
    OK(bufferry_from_device_into(manager, buffer, NULL, LITERAL("s32[2,3]", STRIDED(padded, 8, 16, -4))));
    CHECK(!memcmp(padded, (int32_t[]){5, 3, 1, -1, 5, 3, 1, -1}, sizeof padded));

    INVALID(bufferry_from_device_into(manager, buffer, NULL, LITERAL("s32[2,3]", STRIDED(padded, 0, 0, 4))), "overlap");
    INVALID(bufferry_to_device(manager, LITERAL("s32[2,3]", STRIDED(six, 0, -12, 4)), NULL, NULL, &refused), "reach");
    INVALID(bufferry_to_device(manager, LITERAL("s32[2,3]", STRIDED(six, 0, PTRDIFF_MAX, 4)), NULL, NULL, &refused),
            "reach");
    bufferry_buffer_free(buffer);
}

static void dynamic_sizes(void) {
    int32_t size = 2, got[6];
    BufferryShape *shape;
    BufferryLeaf leaf = SIZED(BufferryLeaf, .data = six, .size = sizeof six, .dynamic_sizes = &size);
    BufferryBuffer *buffer = upload(LITERAL("s32[<=6]", leaf)), *refused;
    OK(bufferry_buffer_current_shape(manager, buffer, NULL, &shape));
    CHECK(is_shape(shape, "s32[2]{0}"));

    size = 7;
    INVALID(bufferry_to_device(manager, LITERAL("s32[<=6]", leaf), NULL, NULL, &refused), "size 7");
    INVALID(bufferry_to_device(manager, LITERAL("s32[<=6]", LEAF(six)), NULL, NULL, &refused), "dynamic sizes");
    leaf.data = got;
    OK(bufferry_from_device_into(manager, buffer, NULL, LITERAL("s32[<=6]", leaf)));
    CHECK(size == 2 && got[0] == 1 && got[1] == 2);
    NULL_ARGUMENT(bufferry_buffer_current_shape(NULL, buffer, NULL, &shape), "manager");
    bufferry_buffer_free(buffer);
}

// Each call is refused, and has released once by the time that it returns.
#define REFUSED(call, words)  \
    do {                      \
        atomic_int count = 0; \
        INVALID(call, words); \
        CHECK(count == 1);    \
    } while (0)
#define COUNTED count_release, &count

static void a_refusal_releases(void) {
    BufferryBuffer *buffer = upload(SIX), *out;
    BufferryEvent *done;
    REFUSED(bufferry_to_device(NULL, SIX, COUNTED, &out), "`manager` is null");
    REFUSED(bufferry_to_device(manager, NULL, COUNTED, &out), "`literal` is null");
    REFUSED(bufferry_to_device(manager, SIX, COUNTED, NULL), "`buffer` is null");
    REFUSED(bufferry_to_device(manager, &(BufferryLiteral){0}, COUNTED, &out), "struct_size of `literal`");
    REFUSED(bufferry_to_device(manager, &SIZED(BufferryLiteral, 0), COUNTED, &out), "`literal.shape` is null");
    REFUSED(bufferry_to_device(manager, LITERAL(PAIR, LEAF(six)), COUNTED, &out), "2 leaves, but 1");
    REFUSED(bufferry_to_device(manager, LITERAL(PAIR, LEAF(six), {0}), COUNTED, &out), "struct_size of `leaves[1]`");
    REFUSED(bufferry_to_device(manager, LITERAL("s32[7]", LEAF(six)), COUNTED, &out), "28 bytes, but 24");
    REFUSED(bufferry_to_device(manager, LITERAL("u8[]", SIZED(BufferryLeaf, .size = 1)), COUNTED, &out),
            "`leaves[0].data` is null");
    REFUSED(bufferry_to_device(manager, LITERAL("s32[6]{0:T(2)}", LEAF(six)), COUNTED, &out), "tiles");
    REFUSED(bufferry_to_device_into(manager, LITERAL("s32[6]", LEAF(six)), COUNTED, buffer, NULL, &done), "differ");
    REFUSED(bufferry_to_device_into(manager, SIX, COUNTED, NULL, NULL, &done), "`buffer` is null");
    REFUSED(bufferry_from_device_async(manager, buffer, NULL, LITERAL("u8[3]", LEAF(three)), COUNTED, &done), "differ");
    REFUSED(bufferry_from_device_async(manager, buffer, NULL, SIX, COUNTED, NULL), "`done` is null");
    REFUSED(bufferry_infeed_push(NULL, SIX, COUNTED, 0), "`manager` is null");
    CHECK(!out && !done);
    HOLDS(buffer, NULL, "s32[2,3]", int32_t, 1, 2, 3, 4, 5, 6);
    bufferry_buffer_free(buffer);
}

static void pinned_memory_goes_without_staging(void) {
    enum { SIZE = 1 << 20 };
    BufferryOwnedLiteral *owned;
    BufferryLiteral pinned = SIZED(BufferryLiteral, 0);
    BufferryBuffer *buffer;
    BufferryEvent *done;
    atomic_int sent = 0, fetched = 0;
    OK(bufferry_owned_literal_new_pinned(manager, shape_of("u8[1048576]"), &owned));
    OK(bufferry_owned_literal_view(owned, &pinned));
    uint8_t *bytes = memset(pinned.leaves[0].data, 5, SIZE);
    OK(bufferry_to_device(manager, &pinned, count_release, &sent, &buffer));
    CHECK(becomes_one(&sent));

    memset(bytes, 0, SIZE);
    OK(bufferry_from_device_async(manager, buffer, NULL, &pinned, count_release, &fetched, &done));
    bufferry_buffer_free(buffer);
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(bytes[0] == 5 && bytes[SIZE - 1] == 5 && becomes_one(&fetched));
    BufferryRoute route = is_host ? BUFFERRY_ROUTE_IN_PLACE : BUFFERRY_ROUTE_DIRECT;
    CHECK(bytes_by(BUFFERRY_OPERATION_TO_DEVICE, route) == SIZE);
    CHECK(bytes_by(BUFFERRY_OPERATION_FROM_DEVICE, route) == SIZE);
    bufferry_event_free(done);
    bufferry_owned_literal_free(owned);
}

static void taking_trees_apart(void) {
    BufferryBuffer *pair = upload(LITERAL(PAIR, LEAF(six), LEAF(three))), *first, *second, *joined;
    BufferryOwnedLiteral *owned;
    OK(bufferry_buffer_take(pair, (size_t[]){0}, 1, &first));
    FAILS(bufferry_from_device(manager, pair, NULL, &owned), BUFFERRY_INVALID_STATE, "{0}");
    FAILS(bufferry_buffer_take(pair, (size_t[]){0}, 1, &second), BUFFERRY_INVALID_STATE, "taken");
    INVALID(bufferry_buffer_swap(pair, (size_t[]){1}, 1, first), "differ");
    INVALID(bufferry_buffer_swap(pair, NULL, 0, pair), "the same");
    OK(bufferry_buffer_take(pair, (size_t[]){1}, 1, &second));

    FAILS(bufferry_buffer_tuple(manager, (BufferryBuffer *[]){second, first, first}, 3, &joined),
          BUFFERRY_INVALID_STATE, "taken");
    NULL_ARGUMENT(bufferry_buffer_tuple(manager, (BufferryBuffer *[]){first, NULL}, 2, &joined), "elements[1]");
    OK(bufferry_buffer_tuple(manager, (BufferryBuffer *[]){second, first}, 2, &joined));
    HOLDS(joined, AT(0), "u8[3]", uint8_t, 7, 8, 9);
    OK(bufferry_buffer_swap(joined, (size_t[]){1}, 1, first));
    HOLDS(first, NULL, "s32[2,3]", int32_t, 1, 2, 3, 4, 5, 6);

    OK(bufferry_buffer_freeze(first));
    OK(bufferry_buffer_swap(pair, (size_t[]){0}, 1, first));
    FAILS(bufferry_to_device_into(manager, SIX, NULL, NULL, pair, AT(0), NULL), BUFFERRY_INVALID_STATE, "read-only");
    NULL_ARGUMENT(bufferry_buffer_freeze(NULL), "buffer");
    BufferryBuffer *all[] = {pair, first, second, joined};
    for (size_t i = 0; i < 4; i++) bufferry_buffer_free(all[i]);
}

static void copies_between_buffers(void) {
    BufferryDevice *elsewhere;
    BufferryManager *other;
    BufferryBuffer *here = upload(SIX), *there, *columns, *joined;
    BufferryEvent *done;
    OK(bufferry_device_open("host", 1, NULL, &elsewhere));
    OK(bufferry_manager_new(elsewhere, NULL, &other));
    OK(bufferry_buffer_allocate(manager, shape_of("s32[2,3]{0,1}"), &columns));
    FAILS(bufferry_copy(manager, columns, NULL, other, &there), BUFFERRY_INVALID_STATE, "nothing has written");

    OK(bufferry_copy(manager, here, NULL, other, &there));
    OK(bufferry_copy_into(other, there, NULL, manager, columns, NULL, &done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    HOLDS(columns, &SIZED(BufferryPart, .byte_range = (size_t[]){0, 8}), "u8[8]", int32_t, 1, 4);

    INVALID(bufferry_copy_into(manager, there, NULL, manager, columns, NULL, NULL), "belongs to host:1");
    INVALID(bufferry_buffer_tuple(manager, (BufferryBuffer *[]){here, there}, 2, &joined), "belongs to host:1");
    INVALID(bufferry_copy_into(manager, here, NULL, manager, here, NULL, NULL), "the same");
    NULL_ARGUMENT(bufferry_copy_into(manager, here, NULL, manager, NULL, NULL, NULL), "to_buffer");
    bufferry_device_free(elsewhere);
    bufferry_manager_free(other);
    bufferry_event_free(done);
    BufferryBuffer *all[] = {here, there, columns};
    for (size_t i = 0; i < 3; i++) bufferry_buffer_free(all[i]);
}

static void prepared_transfers(void) {
    const BufferryShape *tiled = shape_of("(s32[2,3]{0,1:T(2,2)}, token[], u4[3]{0:E(4)})");
    BufferryPrepared *prepared, *in_device_order, *refused;
    BufferryBuffer *buffer, *wrong = upload(SIX);
    BufferryEvent *done;
    int32_t numbers[6];
    uint8_t nibbles[3];
    void *back[] = {numbers, NULL, nibbles};
    OK(bufferry_prepare(manager, shape_of("(s32[2,3], token[], u4[3])"), tiled, &prepared));
    OK(bufferry_prepare(manager, NULL, tiled, &in_device_order));
    OK(bufferry_buffer_allocate(manager, tiled, &buffer));
    FAILS(bufferry_prepared_from_device(prepared, buffer, back, NULL), BUFFERRY_INVALID_STATE, "nothing has written");

    OK(bufferry_prepared_to_device(prepared, (const void *[]){six, NULL, three}, buffer));
    OK(bufferry_prepared_from_device(prepared, buffer, back, NULL));
    CHECK(!memcmp(numbers, six, sizeof six) && !memcmp(nibbles, three, sizeof three));
    OK(bufferry_prepared_from_device(in_device_order, buffer, back, &done));
    bufferry_prepared_free(in_device_order);
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    CHECK(!memcmp(numbers, (int32_t[]){1, 4, 2, 5, 3, 6}, sizeof numbers));

    INVALID(bufferry_prepared_from_device(prepared, wrong, back, NULL), "prepared for");
    INVALID(bufferry_prepare(manager, shape_of("u8[2]"), shape_of("u8[3]"), &refused), "differ");
    INVALID(bufferry_prepare(manager, NULL, shape_of("u8[<=3]"), &refused), "dynamic");
    NULL_ARGUMENT(bufferry_prepared_to_device(prepared, (const void *[]){six, NULL, NULL}, buffer), "leaves[2]");
    NULL_ARGUMENT(bufferry_prepared_to_device(prepared, NULL, buffer), "leaves");
    NULL_ARGUMENT(bufferry_prepared_from_device(NULL, buffer, back, NULL), "prepared");
    bufferry_event_free(done);
    bufferry_prepared_free(prepared);
    bufferry_buffer_free(buffer);
    bufferry_buffer_free(wrong);
}

enum { STEPS = 50 };

// A program that passes on what it is fed, until the infeed closes.
static void *echo(void *unused) {
    BufferryBuffer *buffer;
    BufferryError *error;
    while (!(error = bufferry_infeed_pop(manager, BUFFERRY_FOREVER, &buffer))) {
        OK(bufferry_outfeed_push(manager, buffer, NULL, BUFFERRY_FOREVER));
        bufferry_buffer_free(buffer);
    }
    FAILS(error, BUFFERRY_CLOSED, "closed");
    OK(bufferry_outfeed_close(manager));
    return unused;
}

static void feeds(void) {
    int32_t step[1] = {0};
    const BufferryLiteral *value = LITERAL("s32[]", LEAF(step));
    BufferryOwnedLiteral *owned;
    BufferryBuffer *buffer;
    BufferryStats stats = SIZED(BufferryStats, 0);
    atomic_int released = 0;
    bufferry_manager_free(manager);
    OK(bufferry_manager_new(device, &SIZED(BufferryManagerOptions, .feed_capacity = 1), &manager));
    FAILS(bufferry_infeed_pop(manager, 0, &buffer), BUFFERRY_TIMED_OUT, "");
    FAILS(bufferry_outfeed_pop(manager, MILLISECOND, &owned), BUFFERRY_TIMED_OUT, "");
    OK(bufferry_infeed_push(manager, value, NULL, NULL, 0));
    FAILS(bufferry_infeed_push(manager, value, count_release, &released, MILLISECOND), BUFFERRY_TIMED_OUT, "");
    OK(bufferry_manager_stats(manager, &stats));
    CHECK(released == 1 && stats.infeed_length == 1 && stats.outfeed_length == 0);

    pthread_t program;
    CHECK(pthread_create(&program, NULL, echo, NULL) == 0);
    while (++*step <= STEPS) {
        BufferryLiteral back = SIZED(BufferryLiteral, 0);
        OK(*step < STEPS ? bufferry_infeed_push(manager, value, NULL, NULL, BUFFERRY_FOREVER)
                         : bufferry_infeed_close(manager));
        OK(bufferry_outfeed_pop(manager, BUFFERRY_FOREVER, &owned));
        OK(bufferry_owned_literal_view(owned, &back));
        CHECK(*(int32_t *)back.leaves[0].data == *step - 1);
        bufferry_owned_literal_free(owned);
    }
    FAILS(bufferry_outfeed_pop(manager, BUFFERRY_FOREVER, &owned), BUFFERRY_CLOSED, "closed");
    CHECK(pthread_join(program, NULL) == 0);
    NULL_ARGUMENT(bufferry_outfeed_push(manager, NULL, NULL, 0), "buffer");
    NULL_ARGUMENT(bufferry_infeed_close(NULL), "manager");
    NULL_ARGUMENT(bufferry_outfeed_close(NULL), "manager");
}

static size_t device_bytes_in_use(void) {
    BufferryMemoryStats pool = SIZED(BufferryMemoryStats, 0);
    OK(bufferry_device_memory_stats(device, BUFFERRY_MEMORY_DEVICE, &pool));
    return pool.in_use;
}

static void a_name_goes_with_its_managers_last_handle(void) {
    BufferryManager *named, *second;
    BufferryBuffer *buffer = upload(SIX);
    BufferryMemoryStats pool = SIZED(BufferryMemoryStats, 0);
    OK(bufferry_manager_new(device, NULL, &named));
    OK(bufferry_manager_with_deadline(named, BUFFERRY_FOREVER, &second));
    OK(bufferry_feeds_attach("training", named));
    bufferry_manager_free(named);
    OK(bufferry_outfeed_push(second, buffer, NULL, 0));
    OK(bufferry_infeed_push(second, SIX, NULL, NULL, 0));
    bufferry_buffer_free(buffer);
    OK(bufferry_infeed_pop(second, 0, &buffer));
    bufferry_buffer_free(buffer);

    // The outfeed's value, which nobody can take any more, is the only user of the host pool.
    for (int naps = 0; pool.in_use == 0; nap(&naps)) {
        OK(bufferry_device_memory_stats(device, BUFFERRY_MEMORY_UNPINNED_HOST, &pool));
    }
    bufferry_manager_free(second);
    for (int naps = 0; pool.in_use > 0; nap(&naps)) {
        OK(bufferry_device_memory_stats(device, BUFFERRY_MEMORY_UNPINNED_HOST, &pool));
    }
}

static void a_name_keeps_what_programs_may_still_take(void) {
    BufferryManager *named;
    OK(bufferry_manager_new(device, NULL, &named));
    OK(bufferry_feeds_attach("training", named));
    OK(bufferry_infeed_push(named, SIX, NULL, NULL, 0));
    OK(bufferry_manager_shutdown(named, BUFFERRY_FOREVER));
    bufferry_manager_free(named);
    CHECK(device_bytes_in_use() > 0);
    OK(bufferry_feeds_attach("training", NULL));
    CHECK(device_bytes_in_use() == 0);
    INVALID(bufferry_feeds_attach("\xfe", manager), "`name` is not UTF-8");
}

const Test transfers[] = {a_tree_goes_there_and_back, strides, dynamic_sizes, a_refusal_releases,
                          pinned_memory_goes_without_staging, taking_trees_apart, copies_between_buffers,
                          prepared_transfers, feeds, a_name_goes_with_its_managers_last_handle,
                          a_name_keeps_what_programs_may_still_take, NULL};
