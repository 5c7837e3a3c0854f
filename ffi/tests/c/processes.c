// Pulls from a second process, which is this program as `be_the_sender`.

#include "support.h"

#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define TREE "(u8[4], u32[262144])"

extern char **environ;

static uint8_t bias[] = {1, 2, 3, 4};
static uint32_t weights[262144];

static void make_weights(void) {
    for (uint32_t i = 0; i < sizeof weights / sizeof *weights; i++) weights[i] = i * 2654435761u;
}

// Its standard input is a socket. It sends a ticket there, and produces the second leaf only when it gets a byte back.
void be_the_sender(void) {
    BufferryEndpoint *endpoint = open_endpoint(NULL);
    BufferryBuffer *tree;
    BufferryProducer *producer;
    BufferryOffer *offer;
    BufferryTicket *ticket;
    BufferryEvent *ended;
    size_t size;
    OK(bufferry_promise(manager, shape_of(TREE), &tree, &producer));
    OK(bufferry_offer(endpoint, tree, NULL, &SIZED(BufferryTerms, .lifetime_ns = BUFFERRY_FOREVER), &offer));
    OK(bufferry_offer_ticket(offer, &ticket));
    OK(bufferry_offer_event(offer, &ended));
    const void *bytes = bufferry_ticket_as_bytes(ticket, &size);
    CHECK(write(STDIN_FILENO, bytes, size) == (ssize_t)size);

    OK(bufferry_producer_fill(producer, LIST(0), 1, LITERAL("u8[4]", LEAF(bias)), NULL, NULL, NULL));
    CHECK(read(STDIN_FILENO, &(char){0}, 1) == 1);
    make_weights();
    OK(bufferry_producer_fill(producer, LIST(1), 1, LITERAL("u32[262144]", LEAF(weights)), NULL, NULL, NULL));
    OK(outcome_of(ended));

    bufferry_ticket_free(ticket);
    bufferry_offer_free(offer);
    bufferry_producer_free(producer);
    bufferry_buffer_free(tree);
    close_endpoint(endpoint);
}

// A pull of which only the first leaf has landed.
typedef struct {
    pid_t sender;
    int channel;
    BufferryEndpoint *endpoint;
    BufferryBuffer *tree;
    BufferryEvent *done;
} Pull;

static Pull pull_the_first_leaf(void) {
    Pull pull;
    int ends[2];
    posix_spawn_file_actions_t actions;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    CHECK(posix_spawn_file_actions_init(&actions) == 0);
    CHECK(posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO) == 0);
    CHECK(posix_spawn(&pull.sender, program, &actions, NULL, (char *[]){program, "sender", NULL}, environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    pull.channel = ends[0];
    pull.endpoint = open_endpoint(NULL);

    char bytes[4096];
    BufferryTicket *ticket;
    ssize_t size = read(pull.channel, bytes, sizeof bytes);
    CHECK(size > 0);
    OK(bufferry_ticket_from_bytes(bytes, (size_t)size, &ticket));
    OK(bufferry_pull(pull.endpoint, ticket, BUFFERRY_FOREVER, &pull.tree, &pull.done));
    bufferry_ticket_free(ticket);
    HOLDS(pull.tree, AT(0), "u8[4]", uint8_t, 1, 2, 3, 4);
    IS_HELD(pull.done);
    return pull;
}

// Frees the pull, and gives the sender's status as `waitpid` does.
static int finish(Pull pull) {
    int status;
    CHECK(waitpid(pull.sender, &status, 0) == pull.sender);
    close(pull.channel);
    bufferry_buffer_free(pull.tree);
    close_endpoint(pull.endpoint);
    return status;
}

static void leaves_land_as_another_process_produces_them(void) {
    Pull pull = pull_the_first_leaf();
    CHECK(write(pull.channel, "!", 1) == 1);
    make_weights();
    CHECK(holds(pull.tree, AT(1), "u32[262144]", weights, sizeof weights));
    OK(outcome_of(pull.done));
    CHECK(finish(pull) == 0);
}

static void a_sender_that_dies_fails_only_the_leaves_that_it_owed(void) {
    Pull pull = pull_the_first_leaf();
    BufferryOwnedLiteral *owned;
    CHECK(kill(pull.sender, SIGKILL) == 0);
    FAILS(outcome_of(pull.done), BUFFERRY_PEER_FAILED, "127.0.0.1:");
    FAILS(bufferry_from_device(manager, pull.tree, AT(1), &owned), BUFFERRY_PEER_FAILED, "127.0.0.1:");
    HOLDS(pull.tree, AT(0), "u8[4]", uint8_t, 1, 2, 3, 4);
    int status = finish(pull);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

const Test processes[] = {leaves_land_as_another_process_produces_them,
                          a_sender_that_dies_fails_only_the_leaves_that_it_owed, NULL};
