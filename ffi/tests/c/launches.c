// Streams, events, launches and donation.

#include "support.h"

static int32_t first[] = {1, 2}, second[] = {3, 4};

static BufferryBuffer *upload_pair(void) {
    return upload(LITERAL("(s32[2], s32[2])", LEAF(first), LEAF(second)));
}

static void set(void *flag) { *(atomic_int *)flag = 1; }

static void streams(void) {
    BufferryStream *other;
    uint64_t raw;
    atomic_int gate = 0, ran = 0;
    OK(bufferry_stream_raw(stream, &raw));
    OK(bufferry_stream_adopt(device, raw, &other));
    pause_stream(&gate);
    OK(bufferry_stream_run_on_host(other, set, &ran));
    CHECK(ran == 0);
    gate = 1;
    OK(bufferry_stream_wait(other));
    CHECK(ran == 1);
    bufferry_stream_free(other);

    FAILS(bufferry_stream_adopt(device, 2, &other), is_host ? BUFFERRY_UNSUPPORTED : BUFFERRY_DEVICE_FAILED, "stream");
    INVALID(bufferry_stream_new(device, 2, &other), "`priority` is 2");
    NULL_ARGUMENT(bufferry_stream_new(NULL, BUFFERRY_PRIORITY_HIGHEST, &other), "device");
    NULL_ARGUMENT(bufferry_stream_raw(stream, NULL), "raw");
    NULL_ARGUMENT(bufferry_stream_run_on_host(stream, NULL, NULL), "function");
    NULL_ARGUMENT(bufferry_stream_wait(NULL), "stream");
}

// The first counter is for the function, and the second for the release.
static void release_second(void *counters, bool may_be_in_use) {
    count_release((atomic_int *)counters + 1, may_be_in_use);
}

static void a_host_function_is_released_once_it_has_run(void) {
    atomic_int gate = 0, queued[2] = {0}, refused[2] = {0};
    pause_stream(&gate);
    OK(bufferry_stream_run_on_host_with_release(device, stream, set, release_second, queued));
    NULL_ARGUMENT(bufferry_stream_run_on_host_with_release(device, NULL, set, release_second, refused), "stream");
    CHECK(queued[1] == 0 && refused[0] == 0 && refused[1] == 1);
    gate = 1;
    CHECK(becomes_one(&queued[1]) && queued[0] == 1);
    OK(bufferry_stream_wait(stream));
}

static void a_failure_is_safe_to_print(void) {
    BufferryLaunch *launch = begin();
    BufferryBuffer *result;
    BufferryOwnedLiteral *owned;
    OK(bufferry_launch_output(launch, shape_of("u8[]"), NULL));
    OK(bufferry_launch_take_output(launch, 0, &result));
    OK(bufferry_launch_fail(launch, "no 'k\xc3\xa9rnel'\n\x1b[2J"));
    FAILS(bufferry_from_device(manager, result, NULL, &owned), BUFFERRY_PRODUCER_FAILED,
          "no 'k\xc3\xa9rnel'\\n\\u{1b}[2J");
    bufferry_launch_free(launch);
    bufferry_buffer_free(result);
}

static void a_kernel_walks_the_index_table(void) {
    BufferryBuffer *pair = upload_pair(), *result;
    BufferryLaunch *launch = begin();
    size_t input, output;
    uint64_t root, destination, leaves[2], table[2];
    OK(bufferry_launch_read(launch, pair, NULL, &input));
    bufferry_buffer_free(pair);
    OK(bufferry_launch_output(launch, shape_of("s32[4]"), &output));
    OK(bufferry_launch_root_address(launch, input, &root));
    OK(bufferry_launch_root_address(launch, output, &destination));
    OK(bufferry_launch_addresses(launch, input, leaves, 2));
    peek(table, root, sizeof table);
    CHECK(input == 0 && output == 1 && table[0] == leaves[0] && table[1] == leaves[1]);

    INVALID(bufferry_launch_addresses(launch, input, leaves, 1), "2 leaves, but `count` is 1");
    INVALID(bufferry_launch_root_address(launch, 2, &root), "number 2");
    FAILS(bufferry_launch_take_output(launch, input, &result), BUFFERRY_INVALID_STATE, "is an input");
    NULL_ARGUMENT(bufferry_launch_read(launch, NULL, NULL, NULL), "buffer");
    NULL_ARGUMENT(bufferry_launch_output(launch, NULL, NULL), "shape");
    NULL_ARGUMENT(bufferry_launch_begin(manager, NULL, &(BufferryLaunch *){NULL}), "stream");

    enqueue_copy(destination, table[1], 8);
    enqueue_copy(destination + 8, table[0], 8);
    OK(bufferry_launch_commit(launch));
    OK(bufferry_launch_take_output(launch, output, &result));
    HOLDS(result, NULL, "s32[4]", int32_t, 3, 4, 1, 2);
    bufferry_buffer_free(result);

    FAILS(bufferry_launch_take_output(launch, output, &result), BUFFERRY_INVALID_STATE, "taken");
    FAILS(bufferry_launch_commit(launch), BUFFERRY_INVALID_STATE, "already ended");
    FAILS(bufferry_launch_cancel(launch), BUFFERRY_INVALID_STATE, "already ended");
    FAILS(bufferry_launch_addresses(launch, input, leaves, 2), BUFFERRY_INVALID_STATE, "already ended");
    FAILS(bufferry_launch_output(launch, shape_of("u8[]"), NULL), BUFFERRY_INVALID_STATE, "already ended");
    bufferry_launch_free(launch);
}

static void donation(void) {
    BufferryBuffer *pair = upload_pair(), *leaf;
    BufferryOwnedLiteral *owned;
    size_t donated;
    uint64_t before, after, source;

    BufferryLaunch *launch = begin();
    OK(bufferry_launch_output(launch, shape_of("u8[]"), NULL));
    OK(bufferry_launch_donate(launch, pair, AT(0), &donated));
    OK(bufferry_launch_root_address(launch, donated, &before));
    FAILS(bufferry_from_device(manager, pair, NULL, &owned), BUFFERRY_INVALID_STATE, "donated");
    FAILS(bufferry_launch_donate(launch, pair, AT(0), NULL), BUFFERRY_INVALID_STATE, "donated");
    OK(bufferry_launch_cancel(launch));
    FAILS(bufferry_launch_take_output(launch, 0, &leaf), BUFFERRY_INVALID_STATE, "not committed");
    OK(bufferry_launch_take_output(launch, donated, &leaf));
    OK(bufferry_buffer_swap(pair, (size_t[]){0}, 1, leaf));
    HOLDS(pair, AT(0), "s32[2]", int32_t, 1, 2);
    bufferry_buffer_free(leaf);
    bufferry_launch_free(launch);

    launch = begin();
    OK(bufferry_launch_donate(launch, pair, AT(0), NULL));
    OK(bufferry_launch_read(launch, pair, AT(1), NULL));
    OK(bufferry_launch_root_address(launch, 0, &after));
    OK(bufferry_launch_root_address(launch, 1, &source));
    enqueue_copy(after, source, 4);
    OK(bufferry_launch_commit(launch));
    OK(bufferry_launch_take_output(launch, 0, &leaf));
    CHECK(after == before);
    HOLDS(leaf, NULL, "s32[2]", int32_t, 3, 2);
    bufferry_buffer_free(leaf);
    bufferry_buffer_free(pair);
    bufferry_launch_free(launch);
}

static void succeeded(void *counter, BufferryError *error) {
    OK(error);
    count_release(counter, false);
}

static void a_download_follows_its_event_through_every_state(void) {
    BufferryBuffer *pair = upload_pair(), *result;
    BufferryLaunch *launch = begin();
    BufferryStream *other;
    BufferryEvent *defined, *done;
    BufferryStats stats = SIZED(BufferryStats, 0);
    uint64_t from, to;
    int32_t got[2] = {0, 0};
    char report[1000];
    atomic_int gate = 0, called = 0, other_ran = 0;
    OK(bufferry_stream_new(device, BUFFERRY_PRIORITY_LOWEST, &other));
    OK(bufferry_launch_read(launch, pair, AT(1), NULL));
    OK(bufferry_launch_output(launch, shape_of("s32[2]"), NULL));
    OK(bufferry_launch_root_address(launch, 0, &from));
    OK(bufferry_launch_root_address(launch, 1, &to));
    OK(bufferry_launch_take_output(launch, 1, &result));
    OK(bufferry_buffer_event(result, NULL, &defined));
    OK(bufferry_from_device_async(manager, result, NULL, LITERAL("s32[2]", LEAF(got)), NULL, NULL, &done));
    OK(bufferry_event_on_ready(done, succeeded, &called));

    FAILS(bufferry_event_wait_recorded(defined, MILLISECOND), BUFFERRY_TIMED_OUT, "");
    FAILS(bufferry_event_hold_back(defined, other), BUFFERRY_NOT_RECORDED, "launch");
    OK(bufferry_manager_stats(manager, &stats));
    OK(bufferry_manager_print(manager, report, sizeof report, NULL));
    CHECK(stats.parked == 1 && stats.launches == 1 && strstr(report, "waits for launch"));

    pause_stream(&gate);
    enqueue_copy(to, from, sizeof got);
    OK(bufferry_launch_commit(launch));
    OK(bufferry_event_wait_recorded(defined, BUFFERRY_FOREVER));
    OK(bufferry_event_hold_back(defined, other));
    OK(bufferry_stream_run_on_host(other, set, &other_ran));
    FAILS(bufferry_event_wait(done, 20 * MILLISECOND), BUFFERRY_TIMED_OUT, "");
    CHECK(!is_ready(defined) && !is_ready(done) && called == 0 && other_ran == 0);

    gate = 1;
    OK(bufferry_event_wait(done, INT64_MAX));
    CHECK(got[0] == 3 && got[1] == 4 && is_ready(defined) && becomes_one(&called) && becomes_one(&other_ran));

    NULL_ARGUMENT(bufferry_event_poll(done, NULL), "is_ready");
    NULL_ARGUMENT(bufferry_event_wait(NULL, 0), "event");
    NULL_ARGUMENT(bufferry_event_on_ready(done, NULL, NULL), "callback");
    NULL_ARGUMENT(bufferry_buffer_event(NULL, NULL, &(BufferryEvent *){NULL}), "buffer");
    bufferry_event_free(defined);
    bufferry_event_free(done);
    bufferry_stream_free(other);
    bufferry_launch_free(launch);
    bufferry_buffer_free(result);
    bufferry_buffer_free(pair);
}

static void failed(void *counter, BufferryError *error) {
    FAILS(error, BUFFERRY_PRODUCER_FAILED, "");
    count_release(counter, false);
}

static void a_launch_that_fails_or_is_freed_fails_its_readers(void) {
    for (int is_freed = 0; is_freed <= 1; is_freed++) {
        BufferryLaunch *launch = begin();
        BufferryBuffer *result;
        BufferryEvent *done;
        int32_t got[2];
        bool ready;
        atomic_int released = 0, called = 0;
        OK(bufferry_launch_output(launch, shape_of("s32[2]"), NULL));
        OK(bufferry_launch_take_output(launch, 0, &result));
        OK(bufferry_from_device_async(manager, result, NULL, LITERAL("s32[2]", LEAF(got)), count_release, &released,
                                      &done));
        OK(bufferry_event_on_ready(done, failed, &called));
        INVALID(bufferry_launch_fail(launch, "\x80"), "not UTF-8");
        if (!is_freed) OK(bufferry_launch_fail(launch, "no such kernel"));
        bufferry_launch_free(launch);

        const char *cause = is_freed ? "dropped" : "no such kernel";
        FAILS(bufferry_event_wait(done, BUFFERRY_FOREVER), BUFFERRY_PRODUCER_FAILED, cause);
        FAILS(bufferry_event_poll(done, &ready), BUFFERRY_PRODUCER_FAILED, cause);
        CHECK(ready && becomes_one(&released) && becomes_one(&called));
        bufferry_event_free(done);
        bufferry_buffer_free(result);
    }
}

static BufferryEvent *promised;

static void wait_in_callback(void *counter, BufferryError *error) {
    OK(error);
    FAILS(bufferry_event_wait(promised, BUFFERRY_FOREVER), BUFFERRY_WOULD_DEADLOCK, "callback");
    FAILS(bufferry_event_wait_recorded(promised, BUFFERRY_FOREVER), BUFFERRY_WOULD_DEADLOCK, "callback");
    count_release(counter, false);
}

static void a_callback_cannot_deadlock(void) {
    BufferryBuffer *pair = upload_pair(), *result;
    BufferryLaunch *launch = begin();
    BufferryEvent *uploaded;
    atomic_int called = 0;
    OK(bufferry_launch_output(launch, shape_of("u8[]"), NULL));
    OK(bufferry_launch_take_output(launch, 0, &result));
    OK(bufferry_buffer_event(result, NULL, &promised));
    OK(bufferry_buffer_event(pair, NULL, &uploaded));
    OK(bufferry_event_on_ready(uploaded, wait_in_callback, &called));
    bufferry_event_free(uploaded);
    CHECK(becomes_one(&called));
    bufferry_event_free(promised);
    bufferry_launch_free(launch);
    bufferry_buffer_free(result);
    bufferry_buffer_free(pair);
}

static void a_refused_donation_leaves_the_input(void) {
    BufferryBuffer *pair = upload_pair();
    BufferryLaunch *launch = begin();
    OK(bufferry_launch_read(launch, pair, AT(1), NULL));
    INVALID(bufferry_launch_donate(launch, pair, NULL, NULL), "cannot wait for itself");
    OK(bufferry_launch_cancel(launch));
    bufferry_launch_free(launch);
    HOLDS(pair, AT(0), "s32[2]", int32_t, 1, 2);
    HOLDS(pair, AT(1), "s32[2]", int32_t, 3, 4);
    bufferry_buffer_free(pair);
}

const Test launches[] = {a_refused_donation_leaves_the_input, a_host_function_is_released_once_it_has_run,
                         a_failure_is_safe_to_print,
                         streams, a_kernel_walks_the_index_table, donation,
                         a_download_follows_its_event_through_every_state,
                         a_launch_that_fails_or_is_freed_fails_its_readers, a_callback_cannot_deadlock, NULL};
