// Offers, tickets and pulls within one process.

#include "support.h"

#include <stdio.h>

static int32_t old[] = {1, 2}, fresh[] = {3, 4};

#define TWO(array) LITERAL("s32[2]", LEAF(array))
#define OPTIONS(...) (&SIZED(BufferryEndpointOptions, __VA_ARGS__))
#define TERMS(...) (&SIZED(BufferryTerms, __VA_ARGS__))

// An offer, its ticket and its event.
typedef struct {
    BufferryOffer *offer;
    BufferryTicket *ticket;
    BufferryEvent *ended;
} Offered;

static Offered offer(const BufferryEndpoint *endpoint, const BufferryBuffer *buffer, const BufferryPart *part,
                     const BufferryTerms *terms) {
    Offered offered;
    OK(bufferry_offer(endpoint, buffer, part, terms, &offered.offer));
    OK(bufferry_offer_ticket(offered.offer, &offered.ticket));
    OK(bufferry_offer_event(offered.offer, &offered.ended));
    return offered;
}

// Waits for the offer's end, and frees it.
static BufferryError *end_of(Offered offered) {
    bufferry_offer_free(offered.offer);
    bufferry_ticket_free(offered.ticket);
    return outcome_of(offered.ended);
}

// Pulls into new memory, waits, and frees that.
static BufferryError *try_pull(const BufferryEndpoint *endpoint, const BufferryTicket *ticket, int64_t timeout_ns) {
    BufferryBuffer *buffer;
    BufferryEvent *done;
    OK(bufferry_pull(endpoint, ticket, timeout_ns, &buffer, &done));
    bufferry_buffer_free(buffer);
    return outcome_of(done);
}

static BufferryEndpointStats stats_of(const BufferryEndpoint *endpoint) {
    BufferryEndpointStats stats = SIZED(BufferryEndpointStats, 0);
    OK(bufferry_endpoint_stats(endpoint, &stats));
    return stats;
}

static void a_missing_nixl_says_how_to_install_it(void) {
    BufferryEndpoint *endpoint;
    char empty[] = "/tmp/bufferry-no-nixl-XXXXXX";
    CHECK(mkdtemp(empty));
    FAILS(bufferry_endpoint_open(manager, OPTIONS(.nixl = empty), &endpoint), BUFFERRY_UNAVAILABLE, "pip install");
    CHECK(endpoint == NULL);
    CHECK(remove(empty) == 0);
}

static void bad_arguments_need_no_nixl(void) {
    BufferryEndpoint *endpoint;
    BufferryOffer *offered;
    BufferryTicket *ticket;
    BufferryShape *shape;
    BufferryBuffer *buffer;
    BufferryEvent *done = (BufferryEvent *)&done;
    size_t size = 1;
    NULL_ARGUMENT(bufferry_endpoint_open(NULL, NULL, &endpoint), "manager");
    NULL_ARGUMENT(bufferry_endpoint_open(manager, NULL, NULL), "endpoint");
    INVALID(bufferry_endpoint_open(manager, &(BufferryEndpointOptions){0}, &endpoint), "struct_size of `options`");
    INVALID(bufferry_endpoint_open(manager, OPTIONS(.interface = "\xff"), &endpoint), "`options.interface` is not UTF-8");
    NULL_ARGUMENT(bufferry_endpoint_address(NULL, NULL, 0, NULL), "endpoint");
    NULL_ARGUMENT(bufferry_endpoint_stats(NULL, &SIZED(BufferryEndpointStats, 0)), "endpoint");
    NULL_ARGUMENT(bufferry_endpoint_shutdown(NULL, 0), "endpoint");
    NULL_ARGUMENT(bufferry_offer(NULL, NULL, NULL, NULL, &offered), "endpoint");
    INVALID(bufferry_offer(NULL, NULL, NULL, TERMS(.pulls = -2), &offered), "`terms.pulls` is -2");
    NULL_ARGUMENT(bufferry_offer_ticket(NULL, &ticket), "offer");
    NULL_ARGUMENT(bufferry_offer_withdraw(NULL), "offer");
    NULL_ARGUMENT(bufferry_pull(NULL, NULL, 0, &buffer, &done), "endpoint");
    CHECK(done == NULL);
    NULL_ARGUMENT(bufferry_offer_event(NULL, &done), "offer");
    NULL_ARGUMENT(bufferry_pull_into(NULL, NULL, NULL, NULL, 0, NULL), "endpoint");
    NULL_ARGUMENT(bufferry_ticket_shape(NULL, &shape), "ticket");
    NULL_ARGUMENT(bufferry_ticket_address(NULL, NULL, 0, NULL), "ticket");
    CHECK(bufferry_ticket_as_bytes(NULL, &size) == NULL && size == 0);
    bufferry_endpoint_free(NULL);
    bufferry_offer_free(NULL);
    bufferry_ticket_free(NULL);
}

static void other_bytes_are_no_ticket(void) {
    BufferryTicket *ticket;
    char *zeros = calloc(BUFFERRY_TICKET_MAX_BYTES + 1, 1);
    NULL_ARGUMENT(bufferry_ticket_from_bytes(NULL, 1, &ticket), "data");
    INVALID(bufferry_ticket_from_bytes(NULL, 0, &ticket), "ticket");
    INVALID(bufferry_ticket_from_bytes(zeros, 100, &ticket), "ticket");
    INVALID(bufferry_ticket_from_bytes(zeros, BUFFERRY_TICKET_MAX_BYTES + 1, &ticket), "ticket");
    CHECK(ticket == NULL);
    free(zeros);
}

const Test without_nixl[] = {a_missing_nixl_says_how_to_install_it, bad_arguments_need_no_nixl,
                             other_bytes_are_no_ticket, NULL};

static void an_endpoint_listens_on_this_machine_only(void) {
    BufferryEndpoint *endpoint = open_endpoint(NULL), *refused;
    BufferryBuffer *buffer = upload(TWO(old));
    Offered offered = offer(endpoint, buffer, NULL, NULL);
    char listens[64], named[64];
    size_t length;
    OK(bufferry_endpoint_address(endpoint, listens, sizeof listens, &length));
    OK(bufferry_ticket_address(offered.ticket, named, sizeof named, NULL));
    CHECK(strstr(listens, "127.0.0.1:") == listens && strlen(listens) == length && !strcmp(listens, named));
    FAILS(bufferry_endpoint_open(manager, OPTIONS(.interface = "no-such-link"), &refused), BUFFERRY_IO_FAILED,
          "no-such-link");

    // The offer outlives both handles.
    bufferry_buffer_free(buffer);
    bufferry_endpoint_free(endpoint);
    endpoint = open_endpoint(NULL);
    OK(bufferry_pull(endpoint, offered.ticket, BUFFERRY_FOREVER, &buffer, NULL));
    HOLDS(buffer, NULL, "s32[2]", int32_t, 1, 2);
    OK(end_of(offered));
    bufferry_buffer_free(buffer);
    close_endpoint(endpoint);
}

static void a_subtree_or_a_region_goes_into_a_part(void) {
    BufferryEndpoint *endpoint = open_endpoint(OPTIONS(.interface = "lo", .nixl = getenv("BUFFERRY_NIXL")));
    uint8_t pages[4][2] = {{0, 1}, {10, 11}, {20, 21}, {30, 31}};
    BufferryBuffer *tree = upload(LITERAL("(s32[2], u8[4,2])", LEAF(old), LEAF(pages))), *first, *cache;
    BufferryPart *rows = PART(INDICES(0, 3, 1));
    rows->index = LIST(1), rows->depth = 1;
    Offered leaf = offer(endpoint, tree, AT(0), NULL), region = offer(endpoint, tree, rows, NULL);
    BufferryShape *shape;
    BufferryEvent *done;
    BufferryOffer *refused;
    INVALID(bufferry_offer(endpoint, tree, AT(2), NULL, &refused), "{2}");
    OK(bufferry_ticket_shape(region.ticket, &shape));
    CHECK(is_shape(shape, "u8[2,2]{1,0}"));

    OK(bufferry_pull(endpoint, leaf.ticket, BUFFERRY_FOREVER, &first, NULL));
    HOLDS(first, NULL, "s32[2]", int32_t, 1, 2);

    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("u8[3,2]{0,1}"), &cache));
    INVALID(bufferry_pull_into(endpoint, region.ticket, cache, NULL, BUFFERRY_FOREVER, &done), "u8[3,2]");
    NULL_ARGUMENT(bufferry_pull_into(endpoint, region.ticket, NULL, NULL, BUFFERRY_FOREVER, &done), "buffer");
    NULL_ARGUMENT(bufferry_pull_into(endpoint, NULL, cache, NULL, BUFFERRY_FOREVER, &done), "ticket");
    OK(bufferry_pull_into(endpoint, region.ticket, cache, PART(INDICES(0, 0, 2)), BUFFERRY_FOREVER, &done));
    HOLDS(cache, NULL, "u8[3,2]", uint8_t, 30, 31, 0, 0, 10, 11);
    OK(outcome_of(done));

    OK(end_of(leaf));
    OK(end_of(region));
    bufferry_buffer_free(tree);
    bufferry_buffer_free(first);
    bufferry_buffer_free(cache);
    close_endpoint(endpoint);
}

static void one_ticket_names_parts_of_several_buffers(void) {
    BufferryEndpoint *endpoint = open_endpoint(NULL);
    BufferryBuffer *keys = upload(TWO(old)), *values = upload(TWO(fresh)), *arena;
    BufferryBufferView from[] = {{keys, NULL}, {values, PART(SLICE(0, 1, 2))}}, unset[] = {{keys, NULL}, {NULL, NULL}};
    BufferryOffer *both;
    BufferryTicket *ticket;
    BufferryShape *shape;
    BufferryEvent *done;
    NULL_ARGUMENT(bufferry_offer_all(endpoint, unset, 2, NULL, &both), "parts[1].buffer");
    OK(bufferry_offer_all(endpoint, from, 2, NULL, &both));
    OK(bufferry_offer_ticket(both, &ticket));
    OK(bufferry_ticket_shape(ticket, &shape));
    CHECK(is_shape(shape, "(s32[2]{0}, s32[1]{0})"));

    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("s32[4]"), &arena));
    BufferryBufferView to[] = {{arena, PART(SLICE(0, 2, 4))}, {arena, PART(SLICE(0, 0, 1))}};
    BufferryBufferView overlapping[] = {to[0], {arena, PART(SLICE(0, 3, 4))}};
    INVALID(bufferry_pull_into_all(endpoint, ticket, overlapping, 2, BUFFERRY_FOREVER, &done),
            "`parts[0]` and `parts[1]` overlap");
    BufferryBufferView mixed[] = {to[1], {keys, NULL}, to[0], {values, NULL}, overlapping[1]};
    INVALID(bufferry_pull_into_all(endpoint, ticket, mixed, 5, BUFFERRY_FOREVER, &done),
            "`parts[2]` and `parts[4]` overlap");
    BufferryBufferView whole[] = {{arena, PART(SLICE(0, 1, 1))}, {keys, NULL}, {arena, NULL}, to[1]};
    INVALID(bufferry_pull_into_all(endpoint, ticket, whole, 4, BUFFERRY_FOREVER, &done),
            "`parts[2]` and `parts[3]` overlap");
    INVALID(bufferry_pull_into_all(endpoint, ticket, to, 1, BUFFERRY_FOREVER, &done), "2 leaves");
    NULL_ARGUMENT(bufferry_pull_into_all(endpoint, ticket, NULL, 2, BUFFERRY_FOREVER, &done), "parts");
    OK(bufferry_pull_into_all(endpoint, ticket, to, 2, BUFFERRY_FOREVER, &done));
    HOLDS(arena, NULL, "s32[4]", int32_t, 4, 0, 1, 2);
    OK(outcome_of(done));

    bufferry_ticket_free(ticket);
    bufferry_offer_free(both);
    bufferry_buffer_free(keys);
    bufferry_buffer_free(values);
    bufferry_buffer_free(arena);
    close_endpoint(endpoint);
}

static void an_offer_holds_its_memory_until_its_terms_end_it(void) {
    BufferryEndpoint *endpoint = open_endpoint(NULL);
    BufferryBuffer *buffer = upload(TWO(old)), *pulled;
    BufferryEvent *written;
    Offered twice = offer(endpoint, buffer, NULL, TERMS(.pulls = 2, .lifetime_ns = BUFFERRY_FOREVER));
    OK(bufferry_to_device_into(manager, TWO(fresh), NULL, NULL, buffer, NULL, &written));
    OK(try_pull(endpoint, twice.ticket, BUFFERRY_FOREVER));
    IS_HELD(written);
    OK(bufferry_pull(endpoint, twice.ticket, INT64_MAX, &pulled, NULL));
    HOLDS(pulled, NULL, "s32[2]", int32_t, 1, 2);
    OK(outcome_of(written));
    FAILS(try_pull(endpoint, twice.ticket, BUFFERRY_FOREVER), BUFFERRY_EXPIRED, "expired");
    OK(end_of(twice));

    Offered open = offer(endpoint, buffer, NULL, TERMS(.pulls = BUFFERRY_UNLIMITED_PULLS, .lifetime_ns = INT64_MAX));
    for (int i = 0; i < 3; i++) OK(try_pull(endpoint, open.ticket, BUFFERRY_FOREVER));
    IS_HELD(open.ended);
    OK(bufferry_offer_withdraw(open.offer));
    FAILS(try_pull(endpoint, open.ticket, BUFFERRY_FOREVER), BUFFERRY_EXPIRED, "expired");
    OK(end_of(open));

    Offered cancelled = offer(endpoint, buffer, NULL, NULL);
    OK(bufferry_event_cancel(cancelled.ended));
    OK(end_of(cancelled));
    FAILS(end_of(offer(endpoint, buffer, NULL, TERMS(.lifetime_ns = 1))), BUFFERRY_EXPIRED, "expired");

    bufferry_buffer_free(pulled);
    bufferry_buffer_free(buffer);
    close_endpoint(endpoint);
}

static void a_pull_that_waits_can_time_out_be_cancelled_or_fail(void) {
    BufferryEndpoint *endpoint = open_endpoint(NULL);
    BufferryBuffer *late, *pulled, *target = upload(TWO(old));
    BufferryProducer *producer;
    BufferryEvent *done;
    OK(bufferry_promise(manager, shape_of("s32[2]"), &late, &producer));
    Offered offered = offer(endpoint, late, NULL, TERMS(.pulls = BUFFERRY_UNLIMITED_PULLS, .lifetime_ns = -1));
    TIMES_OUT(try_pull(endpoint, offered.ticket, MILLISECOND));

    OK(bufferry_pull(endpoint, offered.ticket, BUFFERRY_FOREVER, &pulled, &done));
    OK(bufferry_event_cancel(done));
    FAILS(outcome_of(done), BUFFERRY_CANCELLED, "cancelled");
    OK(bufferry_buffer_event(pulled, NULL, &done));
    FAILS(outcome_of(done), BUFFERRY_CANCELLED, "cancelled");
    OK(bufferry_pull_into(endpoint, offered.ticket, target, NULL, BUFFERRY_FOREVER, &done));
    OK(bufferry_event_cancel(done));
    FAILS(outcome_of(done), BUFFERRY_CANCELLED, "cancelled");

    OK(bufferry_pull_into(endpoint, offered.ticket, target, NULL, BUFFERRY_FOREVER, &done));
    OK(bufferry_producer_fail(producer, NULL, 0, "no gradient"));
    FAILS(outcome_of(done), BUFFERRY_PRODUCER_FAILED, "no gradient");

    OK(bufferry_offer_withdraw(offered.offer));
    OK(end_of(offered));
    bufferry_producer_free(producer);
    bufferry_buffer_free(late);
    bufferry_buffer_free(pulled);
    bufferry_buffer_free(target);
    close_endpoint(endpoint);
}

// Mends the CRC-32 that ends a ticket.
static void seal(uint8_t *ticket, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size - sizeof crc; i++) {
        crc ^= ticket[i];
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xedb88320 : 0);
    }
    crc = ~crc;
    memcpy(ticket + size - sizeof crc, &crc, sizeof crc);
}

static void a_bad_ticket_spoils_no_other_pull(void) {
    enum { VERSION_AT = 4, SECRET_AT = 26 };
    BufferryEndpoint *endpoint = open_endpoint(NULL);
    BufferryBuffer *buffer = upload(TWO(old));
    Offered offered = offer(endpoint, buffer, NULL, TERMS(.lifetime_ns = BUFFERRY_FOREVER));
    BufferryTicket *read;
    size_t size;
    const void *sound = bufferry_ticket_as_bytes(offered.ticket, &size);
    uint8_t *bytes = memcpy(malloc(size), sound, size);
    for (size_t cut = 0; cut < size; cut++) INVALID(bufferry_ticket_from_bytes(bytes, cut, &read), "ticket");

    bytes[SECRET_AT] ^= 1;
    INVALID(bufferry_ticket_from_bytes(bytes, size, &read), "ticket");
    seal(bytes, size);
    OK(bufferry_ticket_from_bytes(bytes, size, &read));
    FAILS(try_pull(endpoint, read, BUFFERRY_FOREVER), BUFFERRY_EXPIRED, "expired");
    bufferry_ticket_free(read);

    bytes[VERSION_AT] = 99;
    seal(bytes, size);
    FAILS(bufferry_ticket_from_bytes(bytes, size, &read), BUFFERRY_UNSUPPORTED, "99");

    OK(try_pull(endpoint, offered.ticket, BUFFERRY_FOREVER));
    OK(end_of(offered));
    free(bytes);
    bufferry_buffer_free(buffer);
    close_endpoint(endpoint);
}

static void each_side_counts_what_it_moved(void) {
    enum { SIZE = 12 << 20, STAGING = 4 << 20, EACH_PEER = 2 << 20 };
    const BufferryEndpointOptions *options =
        OPTIONS(.staging_bytes = STAGING, .held_back_limit = SIZE, .stage_device_memory = 1);
    BufferryEndpoint *sender = open_endpoint(options), *receiver = open_endpoint(options);
    BufferryBuffer *buffer;
    OK(bufferry_buffer_allocate_zeroed(manager, shape_of("u8[12,1024,1024]"), &buffer));
    Offered offered = offer(sender, buffer, NULL, TERMS(.lifetime_ns = BUFFERRY_FOREVER));
    CHECK(stats_of(sender).offers == 1 && stats_of(sender).bytes_sent == 0);
    OK(try_pull(receiver, offered.ticket, BUFFERRY_FOREVER));
    OK(end_of(offered));

    BufferryEndpointStats sent = stats_of(sender), got = stats_of(receiver);
    CHECK(sent.offers == 0 && sent.bytes_sent == SIZE && sent.bytes_received == 0 && sent.reads == 0);
    CHECK(got.pulls == 0 && got.bytes_received == SIZE && got.bytes_sent == 0 && got.reads > 0);
    CHECK(sent.registrations > 0 && sent.registrations_made >= sent.registrations && sent.held_back_bytes == 0);
    CHECK(sent.bytes_staged == (is_host ? 0 : SIZE) && got.bytes_staged == sent.bytes_staged);
    CHECK(sent.staging_bytes <= STAGING + EACH_PEER && (is_host || sent.staging_bytes > 0));
    INVALID(bufferry_endpoint_stats(sender, &(BufferryEndpointStats){0}), "struct_size of `stats`");
    bufferry_buffer_free(buffer);
    close_endpoint(sender);
    close_endpoint(receiver);
}

static void a_shutdown_fails_offers_and_pulls(void) {
    BufferryEndpoint *sender = open_endpoint(NULL), *receiver = open_endpoint(NULL);
    BufferryBuffer *late, *pulled, *none;
    BufferryProducer *producer;
    BufferryOffer *refused;
    BufferryEvent *done;
    OK(bufferry_promise(manager, shape_of("s32[2]"), &late, &producer));
    Offered offered = offer(sender, late, NULL, TERMS(.pulls = 2, .lifetime_ns = BUFFERRY_FOREVER));
    OK(bufferry_pull(receiver, offered.ticket, BUFFERRY_FOREVER, &pulled, &done));
    CHECK(stats_of(receiver).pulls == 1);

    OK(bufferry_endpoint_shutdown(receiver, BUFFERRY_FOREVER));
    FAILS(outcome_of(done), BUFFERRY_CLOSED, "shut down");
    FAILS(bufferry_pull(receiver, offered.ticket, BUFFERRY_FOREVER, &none, NULL), BUFFERRY_CLOSED, "shut down");
    OK(bufferry_endpoint_shutdown(sender, BUFFERRY_FOREVER));
    FAILS(end_of(offered), BUFFERRY_CLOSED, "shut down");
    FAILS(bufferry_offer(sender, late, NULL, NULL, &refused), BUFFERRY_CLOSED, "shut down");

    bufferry_producer_free(producer);
    bufferry_buffer_free(late);
    bufferry_buffer_free(pulled);
    close_endpoint(sender);
    close_endpoint(receiver);
}

const Test endpoints[] = {an_endpoint_listens_on_this_machine_only,
                          a_subtree_or_a_region_goes_into_a_part,
                          one_ticket_names_parts_of_several_buffers,
                          an_offer_holds_its_memory_until_its_terms_end_it,
                          a_pull_that_waits_can_time_out_be_cancelled_or_fail,
                          a_bad_ticket_spoils_no_other_pull,
                          each_side_counts_what_it_moved,
                          a_shutdown_fails_offers_and_pulls,
                          NULL};
