// Promised buffers, and what waits for them.

#include "support.h"

static uint8_t four[] = {1, 2, 3, 4};

#define FOUR LITERAL("u8[4]", LEAF(four))

static BufferryProducer *promise(const char *shape, BufferryBuffer **buffer) {
    BufferryProducer *producer;
    OK(bufferry_promise(manager, shape_of(shape), buffer, &producer));
    return producer;
}

static BufferryError *write_at(BufferryProducer *producer, size_t leaf, size_t offset, const void *data, size_t size) {
    return bufferry_producer_write(producer, &leaf, 1, offset, data, size, NULL, NULL, NULL);
}

static void each_leaf_is_ready_when_its_producer_says_so(void) {
    BufferryBuffer *buffer;
    BufferryProducer *producer = promise("(u8[4], u8[4], u8[4])", &buffer);
    BufferryEvent *second, *done;
    atomic_int released[3] = {0};
    OK(bufferry_buffer_event(buffer, AT(1), &second));

    OK(bufferry_producer_fill(producer, LIST(0), 1, FOUR, count_release, &released[0], &done));
    OK(bufferry_event_wait(done, BUFFERRY_FOREVER));
    HOLDS(buffer, AT(0), "u8[4]", uint8_t, 1, 2, 3, 4);
    INVALID(bufferry_producer_fill(producer, LIST(0), 1, FOUR, count_release, &released[1], NULL), "already finished");

    OK(bufferry_producer_write(producer, LIST(1), 1, 2, four, 2, count_release, &released[2], NULL));
    INVALID(bufferry_producer_finish(producer, LIST(1), 1), "bytes 0..2");
    OK(write_at(producer, 1, 0, four + 2, 2));
    IS_HELD(second);
    OK(bufferry_producer_finish(producer, LIST(1), 1));
    OK(bufferry_event_wait(second, BUFFERRY_FOREVER));
    HOLDS(buffer, AT(1), "u8[4]", uint8_t, 3, 4, 1, 2);

    OK(write_at(producer, 2, 1, four, 1));
    OK(write_at(producer, 2, 0, NULL, 0));
    OK(bufferry_producer_finish_with_zeros(producer, LIST(2), 1));
    bufferry_producer_free(producer);
    HOLDS(buffer, AT(2), "u8[4]", uint8_t, 0, 1, 0, 0);

    for (size_t i = 0; i < 3; i++) CHECK(becomes_one(&released[i]));
    bufferry_event_free(second);
    bufferry_event_free(done);
    bufferry_buffer_free(buffer);
}

static void a_failed_or_freed_producer_fails_its_readers(void) {
    BufferryBuffer *buffer;
    BufferryProducer *producer = promise("(u8[4], u8[4])", &buffer);
    BufferryOwnedLiteral *owned;
    OK(bufferry_producer_fail(producer, LIST(0), 1, "no shard\n"));
    FAILS(bufferry_from_device(manager, buffer, AT(0), &owned), BUFFERRY_PRODUCER_FAILED, "no shard\\n");
    bufferry_producer_free(producer);
    FAILS(bufferry_from_device(manager, buffer, AT(1), &owned), BUFFERRY_PRODUCER_FAILED, "dropped");
    bufferry_buffer_free(buffer);
}

static void bad_arguments_leave_a_producer_as_it_was(void) {
    BufferryBuffer *buffer, *other;
    BufferryProducer *producer = promise("(u8[4])", &buffer), *none = producer;
    atomic_int released[2] = {0};
    NULL_ARGUMENT(bufferry_promise(manager, shape_of("u8[]"), NULL, &none), "buffer");
    CHECK(none == NULL);
    NULL_ARGUMENT(bufferry_promise(manager, shape_of("u8[]"), &other, NULL), "producer");
    NULL_ARGUMENT(bufferry_producer_fill(NULL, NULL, 0, FOUR, count_release, &released[0], NULL), "producer");
    NULL_ARGUMENT(bufferry_producer_write(producer, LIST(0), 1, 0, NULL, 1, count_release, &released[1], NULL), "data");
    CHECK(released[0] == 1 && released[1] == 1);
    NULL_ARGUMENT(bufferry_producer_finish(producer, NULL, 1), "index");
    NULL_ARGUMENT(bufferry_producer_fail(producer, NULL, 0, NULL), "message");
    NULL_ARGUMENT(bufferry_producer_set_deadline(NULL, 0), "producer");
    INVALID(write_at(producer, 0, 1, four, 4), "1..5");
    INVALID(write_at(producer, 0, SIZE_MAX, four, 4), "");
    INVALID(write_at(producer, 1, 0, four, 4), "");

    OK(bufferry_producer_set_deadline(producer, BUFFERRY_FOREVER));
    OK(bufferry_producer_fill(producer, LIST(0), 1, FOUR, NULL, NULL, NULL));
    HOLDS(buffer, AT(0), "u8[4]", uint8_t, 1, 2, 3, 4);
    bufferry_producer_free(producer);
    bufferry_buffer_free(buffer);
}

static void a_download_gives_its_value_once(void) {
    BufferryBuffer *buffer;
    BufferryProducer *producer = promise("f32[]", &buffer);
    BufferryDownload *download, *cancelled, *refused;
    BufferryOwnedLiteral *owned, *again;
    BufferryLiteral view = SIZED(BufferryLiteral, 0);
    BufferryEvent *done;
    OK(bufferry_download_begin(manager, buffer, &SIZED(BufferryPart, .cast = BUFFERRY_BF16), &download));
    OK(bufferry_download_begin(manager, buffer, NULL, &cancelled));
    INVALID(bufferry_download_begin(manager, buffer, AT(0), &refused), "");
    bufferry_buffer_free(buffer);
    OK(bufferry_download_event(cancelled, &done));
    OK(bufferry_event_cancel(done));
    FAILS(bufferry_download_take(cancelled, BUFFERRY_FOREVER, &owned), BUFFERRY_CANCELLED, "cancelled");
    TIMES_OUT(bufferry_download_take(download, MILLISECOND, &owned));

    OK(bufferry_producer_fill(producer, NULL, 0, LITERAL("f32[]", LEAF(((float[]){1}))), NULL, NULL, NULL));
    OK(bufferry_download_take(download, BUFFERRY_FOREVER, &owned));
    FAILS(bufferry_download_take(download, BUFFERRY_FOREVER, &again), BUFFERRY_INVALID_STATE, "already");
    bufferry_download_free(download);
    OK(bufferry_owned_literal_view(owned, &view));
    CHECK(view.leaves->size == 2 && *(uint16_t *)view.leaves->data == 0x3f80);
    NULL_ARGUMENT(bufferry_download_take(NULL, 0, &again), "download");
    bufferry_owned_literal_free(owned);
    bufferry_download_free(cancelled);
    bufferry_event_free(done);
    bufferry_producer_free(producer);
}

static void a_donation_can_wait_for_a_buffers_readers(void) {
    BufferryBuffer *buffer = upload(FOUR);
    BufferryLaunch *reader = begin(), *writer = begin();
    BufferryEvent *read;
    OK(bufferry_launch_read(reader, buffer, NULL, NULL));
    OK(bufferry_launch_event(reader, &read));
    FAILS(bufferry_launch_donate(writer, buffer, NULL, NULL), BUFFERRY_NOT_RECORDED, "");
    TIMES_OUT(bufferry_buffer_wait_recorded(buffer, NULL, MILLISECOND));
    IS_HELD(read);

    OK(bufferry_launch_commit(reader));
    OK(bufferry_buffer_wait_recorded(buffer, NULL, BUFFERRY_FOREVER));
    OK(bufferry_launch_donate(writer, buffer, NULL, NULL));
    OK(bufferry_event_wait(read, BUFFERRY_FOREVER));
    bufferry_event_free(read);
    FAILS(bufferry_launch_event(reader, &read), BUFFERRY_INVALID_STATE, "ended");
    NULL_ARGUMENT(bufferry_buffer_wait_recorded(NULL, NULL, 0), "buffer");
    bufferry_launch_free(reader);
    bufferry_launch_free(writer);
    bufferry_buffer_free(buffer);
}

static BufferryError *read_into(void *literal, const BufferryBuffer *buffer) {
    return bufferry_from_device_into(manager, buffer, NULL, literal);
}

static void a_value_that_its_reader_refuses_stays_in_the_infeed(void) {
    uint8_t few[3], got[4];
    OK(bufferry_infeed_push(manager, FOUR, NULL, NULL, BUFFERRY_FOREVER));
    INVALID(bufferry_infeed_pop_with(manager, 0, read_into, LITERAL("u8[3]", LEAF(few))), "u8[3]");
    NULL_ARGUMENT(bufferry_infeed_pop_with(manager, 0, NULL, NULL), "read");
    OK(bufferry_infeed_pop_with(manager, 0, read_into, LITERAL("u8[4]", LEAF(got))));
    CHECK(!memcmp(got, four, sizeof four));
    TIMES_OUT(bufferry_infeed_pop_with(manager, 0, read_into, NULL));
}

const Test promises[] = {each_leaf_is_ready_when_its_producer_says_so, a_failed_or_freed_producer_fails_its_readers,
                         bad_arguments_leave_a_producer_as_it_was, a_download_gives_its_value_once,
                         a_donation_can_wait_for_a_buffers_readers,
                         a_value_that_its_reader_refuses_stays_in_the_infeed, NULL};
