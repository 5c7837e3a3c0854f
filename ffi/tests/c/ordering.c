// Borrowed streams, the stream of a copy, and events that are shared with a runtime.

#include "support.h"

static int32_t two[] = {1, 2};

#define TWO LITERAL("s32[2]", LEAF(two))

// A buffer that holds its data, and its address under `hold`.
static uint64_t lend(const BufferryLiteral *literal, BufferryBuffer **buffer, BufferryExport **hold) {
    BufferryEvent *ready;
    uint64_t address;
    *buffer = upload(literal);
    OK(bufferry_export(*buffer, NULL, &address, 1, hold));
    OK(bufferry_buffer_event(*buffer, NULL, &ready));
    OK(bufferry_event_wait(ready, BUFFERRY_FOREVER));
    bufferry_event_free(ready);
    return address;
}

static void wait_at(void *gate) { becomes_one(gate); }

static void a_borrowed_stream_is_lent_again_once_its_work_is_done(void) {
    BufferryDevice *own;
    BufferryStream *first, *second;
    BufferryStreamPoolStats pool = SIZED(BufferryStreamPoolStats, 0);
    atomic_int gate = 0;
    OK(bufferry_device_open(NULL, 0, &SIZED(BufferryDeviceOptions, .max_streams = 1), &own));
    OK(bufferry_stream_try_borrow(own, BUFFERRY_PRIORITY_DEFAULT, &first));
    uint64_t raw = raw_of(first);
    FAILS(bufferry_stream_borrow(own, BUFFERRY_PRIORITY_DEFAULT, &second), BUFFERRY_INVALID_STATE, "");
    OK(bufferry_device_stream_stats(own, &pool));
    CHECK(pool.limit == 1 && pool.streams == 1 && pool.leased == 1);

    OK(bufferry_stream_run_on_host(first, wait_at, &gate));
    bufferry_stream_free(first);
    OK(bufferry_stream_try_borrow(own, BUFFERRY_PRIORITY_DEFAULT, &first));
    CHECK(first == NULL);
    gate = 1;
    OK(bufferry_stream_borrow(own, BUFFERRY_PRIORITY_DEFAULT, &second));
    CHECK(raw_of(second) == raw);
    bufferry_stream_free(second);
    OK(bufferry_device_stream_stats(own, &pool));
    CHECK(pool.leased == 0 && pool.created == 1);

    INVALID(bufferry_stream_borrow(own, 2, &second), "BufferryPriority");
    NULL_ARGUMENT(bufferry_stream_try_borrow(own, BUFFERRY_PRIORITY_DEFAULT, NULL), "stream");
    NULL_ARGUMENT(bufferry_device_stream_stats(NULL, &pool), "device");
    bufferry_device_free(own);
}

static void a_copy_runs_on_the_stream_that_it_is_given(void) {
    BufferryBuffer *source = upload(TWO), *copy, *refused;
    BufferryDevice *other;
    BufferryStream *foreign;
    BufferryEvent *ready;
    atomic_int gate = 0;
    pause_stream(&gate);
    const BufferryCopyOptions *on_ours = &SIZED(BufferryCopyOptions, .stream = stream), unsized = {0};
    OK(bufferry_copy_with_options(manager, source, NULL, manager, on_ours, &copy));
    OK(bufferry_buffer_event(copy, NULL, &ready));
    IS_HELD(ready);
    gate = 1;
    HOLDS(copy, NULL, "s32[2]", int32_t, 1, 2);

    OK(bufferry_device_open(NULL, 0, NULL, &other));
    OK(bufferry_stream_new(other, BUFFERRY_PRIORITY_DEFAULT, &foreign));
    const BufferryCopyOptions *elsewhere = &SIZED(BufferryCopyOptions, .stream = foreign);
    INVALID(bufferry_copy_with_options(manager, source, NULL, manager, elsewhere, &refused), "the stream belongs to");
    INVALID(bufferry_copy_with_options(manager, source, NULL, manager, &unsized, &refused), "`options`");
    bufferry_stream_free(foreign);
    bufferry_device_free(other);
    bufferry_event_free(ready);
    bufferry_buffer_free(source);
    bufferry_buffer_free(copy);
}

static void an_import_waits_for_an_event_that_went_through_the_runtime(void) {
    BufferryBuffer *source, *space, *imported;
    BufferryExport *holds_of[2];
    BufferryEvent *written, *adopted, *ready;
    BufferryExportedEvent *exported;
    uint64_t from = lend(TWO, &source, &holds_of[0]), raw;
    uint64_t to = lend(LITERAL("s32[2]", LEAF(((int32_t[2]){0}))), &space, &holds_of[1]);
    atomic_int gate = 0, released = 0, refused = 0;
    pause_stream(&gate);
    enqueue_copy(to, from, sizeof two);

    OK(bufferry_event_record(manager, stream, &written));
    OK(bufferry_event_export(manager, written, &raw, &exported));
    OK(bufferry_event_adopt(manager, raw, &adopted));
    bufferry_exported_event_free(exported);
    OK(bufferry_import_after(manager, shape_of("s32[2]"), &to, 1, adopted, count_release, &released, &imported));
    OK(bufferry_buffer_event(imported, NULL, &ready));
    IS_HELD(ready);
    CHECK(!is_ready(written) && !is_ready(adopted));
    gate = 1;
    HOLDS(imported, NULL, "s32[2]", int32_t, 1, 2);
    OK(bufferry_event_wait(adopted, BUFFERRY_FOREVER));
    bufferry_buffer_free(imported);
    CHECK(becomes_one(&released));

    NULL_ARGUMENT(bufferry_import_after(manager, shape_of("s32[2]"), &to, 1, NULL, count_release, &refused, &imported),
                  "ready");
    CHECK(refused == 1);
    BufferryEvent *events[] = {written, adopted, ready};
    for (size_t i = 0; i < 3; i++) bufferry_event_free(events[i]);
    for (size_t i = 0; i < 2; i++) bufferry_export_free(holds_of[i]);
    bufferry_buffer_free(source);
    bufferry_buffer_free(space);
}

static void a_cuda_event_is_adopted_and_exported(void) {
    if (is_host) return;
    enum { DISABLE_TIMING = 2, NOT_READY = 600 };
    BufferryEvent *adopted;
    BufferryExportedEvent *exported;
    uint64_t own, raw;
    atomic_int gate = 0;
    pause_stream(&gate);
    in_context("cuEventCreate", (uint64_t)&own, DISABLE_TIMING, 0, 0);
    in_context("cuEventRecord", own, raw_of(stream), 0, 0);
    OK(bufferry_event_adopt(manager, own, &adopted));
    in_context("cuEventDestroy_v2", own, 0, 0, 0);
    OK(bufferry_event_export(manager, adopted, &raw, &exported));
    IS_HELD(adopted);
    CHECK(cuda("cuEventQuery", raw, 0, 0, 0) == NOT_READY);
    gate = 1;
    in_context("cuEventSynchronize", raw, 0, 0, 0);
    OK(bufferry_event_wait(adopted, BUFFERRY_FOREVER));
    bufferry_exported_event_free(exported);
    bufferry_event_free(adopted);
}

static void an_event_that_no_stream_can_wait_for_is_not_exported(void) {
    BufferryBuffer *buffer;
    BufferryProducer *producer;
    BufferryEvent *event, *none;
    BufferryExportedEvent *exported;
    uint64_t raw;
    OK(bufferry_promise(manager, shape_of("u8[]"), &buffer, &producer));
    OK(bufferry_buffer_event(buffer, NULL, &event));
    FAILS(bufferry_event_export(manager, event, &raw, &exported), BUFFERRY_NOT_RECORDED, "promised buffer");
    bufferry_producer_free(producer);
    FAILS(bufferry_event_export(manager, event, &raw, &exported), BUFFERRY_PRODUCER_FAILED, "dropped");
    NULL_ARGUMENT(bufferry_event_export(manager, event, NULL, &exported), "raw");
    NULL_ARGUMENT(bufferry_event_adopt(manager, 0, &none), "raw");
    NULL_ARGUMENT(bufferry_event_record(manager, NULL, &none), "stream");
    bufferry_event_free(event);
    bufferry_buffer_free(buffer);
}

static void a_hold_can_outlast_all_of_the_devices_work(void) {
    BufferryBuffer *buffer;
    BufferryExport *hold;
    BufferryEvent *done;
    atomic_int gate = 0;
    lend(TWO, &buffer, &hold);
    pause_stream(&gate);
    OK(bufferry_export_note_device_use(hold));
    bufferry_export_free(hold);
    OK(bufferry_to_device_into(manager, TWO, NULL, NULL, buffer, NULL, &done));
    IS_HELD(done);
    gate = 1;
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    NULL_ARGUMENT(bufferry_export_note_device_use(NULL), "hold");
    bufferry_event_free(done);
    bufferry_buffer_free(buffer);
}

const Test ordering[] = {a_borrowed_stream_is_lent_again_once_its_work_is_done,
                         a_copy_runs_on_the_stream_that_it_is_given,
                         an_import_waits_for_an_event_that_went_through_the_runtime,
                         a_cuda_event_is_adopted_and_exported, an_event_that_no_stream_can_wait_for_is_not_exported,
                         a_hold_can_outlast_all_of_the_devices_work, NULL};
