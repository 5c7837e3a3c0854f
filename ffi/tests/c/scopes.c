// Steps whose transfers borrow host memory.

#include "support.h"

#include <pthread.h>

typedef struct {
    int32_t first[2], second[2], got[2];
    BufferryBuffer *buffer;
    BufferryProducer *producer;
    BufferryDownload *download;
    BufferryEvent *event;
} Step;

#define TWO(array) LITERAL("s32[2]", LEAF(array))

static Step promised_step(void) {
    Step step = {.first = {1, 2}, .second = {3, 4}};
    OK(bufferry_promise(manager, shape_of("s32[2]"), &step.buffer, &step.producer));
    return step;
}

static void end_step(Step *step) {
    bufferry_buffer_free(step->buffer);
    bufferry_producer_free(step->producer);
    bufferry_download_free(step->download);
    bufferry_event_free(step->event);
}

static BufferryError *round_trip(void *data, const BufferryScope *scope) {
    Step *step = data;
    OK(bufferry_scope_to_device(scope, TWO(step->first), &step->buffer));
    OK(bufferry_scope_download(scope, step->buffer, NULL, &step->download));
    OK(bufferry_scope_to_device_into(scope, TWO(step->second), step->buffer, NULL, NULL));
    return bufferry_scope_from_device_into(scope, step->buffer, NULL, TWO(step->got), &step->event);
}

static void all_transfers_are_over_when_a_scope_ends(void) {
    Step step = {.first = {1, 2}, .second = {3, 4}};
    BufferryOwnedLiteral *owned;
    BufferryLiteral view = SIZED(BufferryLiteral, 0);
    OK(bufferry_scope(manager, "step 1", round_trip, &step));
    CHECK(is_ready(step.event) && step.got[0] == 3 && step.got[1] == 4);
    OK(bufferry_download_take(step.download, 0, &owned));
    OK(bufferry_owned_literal_view(owned, &view));
    CHECK(!memcmp(view.leaves->data, step.first, sizeof step.first));
    bufferry_owned_literal_free(owned);
    end_step(&step);
}

static BufferryError *read_the_promise(void *data, const BufferryScope *scope) {
    Step *step = data;
    return bufferry_scope_from_device_into(scope, step->buffer, NULL, TWO(step->got), NULL);
}

static BufferryError *read_fill_and_fail(void *data, const BufferryScope *scope) {
    Step *step = data;
    OK(read_the_promise(step, scope));
    OK(bufferry_producer_fill(step->producer, NULL, 0, TWO(step->first), NULL, NULL, NULL));
    return bufferry_error_new(BUFFERRY_NOT_FOUND, "no next batch");
}

static void a_scope_gives_its_bodys_error_once_its_transfers_are_over(void) {
    Step step = promised_step();
    FAILS(bufferry_scope(manager, "", read_fill_and_fail, &step), BUFFERRY_NOT_FOUND, "no next batch");
    CHECK(step.got[0] == 1 && step.got[1] == 2);
    end_step(&step);
}

static BufferryError *watch_a_failure(void *data, const BufferryScope *scope) {
    Step *step = data;
    OK(bufferry_buffer_event(step->buffer, NULL, &step->event));
    OK(bufferry_scope_watch(scope, step->event));
    return bufferry_producer_fail(step->producer, NULL, 0, "bad batch");
}

static void a_scope_reports_what_it_watches(void) {
    Step step = promised_step();
    FAILS(bufferry_scope(manager, "", watch_a_failure, &step), BUFFERRY_PRODUCER_FAILED, "bad batch");
    end_step(&step);
}

static void *time_out(void *step) {
    BufferryManager *soon;
    OK(bufferry_manager_with_deadline(manager, MILLISECOND, &soon));
    TIMES_OUT(bufferry_scope(soon, "", read_the_promise, step));
    bufferry_manager_free(soon);
    return NULL;
}

static void a_scope_cancels_its_transfers_at_the_deadline(void) {
    Step step = promised_step();
    // That wait gives its thread a handle of Rust's. The main thread's is never freed, which valgrind would report.
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, time_out, &step) == 0 && pthread_join(thread, NULL) == 0);
    OK(bufferry_producer_fill(step.producer, NULL, 0, TWO(step.first), NULL, NULL, NULL));
    HOLDS(step.buffer, NULL, "s32[2]", int32_t, 1, 2);
    CHECK(step.got[0] == 0 && step.got[1] == 0);
    end_step(&step);
}

static BufferryError *make_mistakes(void *data, const BufferryScope *scope) {
    Step *step = data;
    BufferryBuffer *none;
    NULL_ARGUMENT(bufferry_scope_to_device(scope, NULL, &none), "literal");
    NULL_ARGUMENT(bufferry_scope_to_device(NULL, TWO(step->first), &none), "scope");
    NULL_ARGUMENT(bufferry_scope_to_device_into(scope, TWO(step->first), NULL, NULL, NULL), "buffer");
    NULL_ARGUMENT(bufferry_scope_download(scope, step->buffer, NULL, NULL), "download");
    NULL_ARGUMENT(bufferry_scope_watch(scope, NULL), "event");
    INVALID(bufferry_scope_from_device_into(scope, step->buffer, NULL, LITERAL("u8[8]", LEAF(step->got)), NULL),
            "u8[8]");
    return NULL;
}

static void a_refused_download_fails_its_scope(void) {
    Step step = promised_step();
    INVALID(bufferry_scope(manager, "", make_mistakes, &step), "u8[8]");
    NULL_ARGUMENT(bufferry_scope(manager, NULL, make_mistakes, NULL), "label");
    NULL_ARGUMENT(bufferry_scope(manager, "", NULL, NULL), "body");
    end_step(&step);
}

const Test scopes[] = {all_transfers_are_over_when_a_scope_ends,
                       a_scope_gives_its_bodys_error_once_its_transfers_are_over, a_scope_reports_what_it_watches,
                       a_scope_cancels_its_transfers_at_the_deadline, a_refused_download_fails_its_scope, NULL};
