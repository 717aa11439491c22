/* Behaviour cases: scripts that two processes, A and B, act out together.
 *
 * Both run every line of a case. ON(side) waits until the other has come as far, then lets one
 * side take a step while the other calls no verb. When a case ends, each side's whole buffer
 * must hold what it began with, except where the case expected a change. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* runner.c: cases, steps and checks. */

enum side { A, B };
extern enum side me;
#define OTHER ((enum side) !me)

/* What the command line asked for. */
extern struct options {
    const char *address; /* this side's IP address, "local" for any of the host's, or "lid" */
    bool shared_memory;
    bool long_messages; /* for kills and stops */
    unsigned rounds; /* for cases that repeat */
} options;

void add_case(const char *file, const char *name, void (*run)(size_t), size_t rows);
#define DEFINE_CASE(name, rows)                                                                    \
    static void name(size_t);                                                                      \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        add_case(__FILE__, #name, name, rows);                                                     \
    }                                                                                              \
    static void name(size_t row_number)
#define CASE(name) DEFINE_CASE(name, 1)
/* Runs once for each row of `table`, as `row`, in fresh processes. */
#define CASE_FOR(table, name)                                                                      \
    static void name##_row(typeof(table[0]) row);                                                  \
    DEFINE_CASE(name, COUNT(table)) {                                                              \
        name##_row(table[row_number]);                                                             \
    }                                                                                              \
    static void name##_row(typeof(table[0]) row)

/* The last line of the case that was reached, for failures inside helpers. */
extern int case_line;
#define HERE (case_line = __LINE__)

void meet(void);
#define ON(side) if (HERE, meet(), me == (side))
/* Hands the other side `size` bytes and takes as many. */
void exchange(const void *mine, void *theirs, size_t size);
/* Gives the other side's `variable` the value that it has on `side`. */
#define SHARE(side, variable)                                                                      \
    do {                                                                                           \
        typeof(variable) theirs;                                                                   \
        exchange(&(variable), &theirs, sizeof theirs);                                             \
        if (me != (side)) variable = theirs;                                                       \
    } while (0)
/* Pairs this process with the next one on the other side that does the same. */
void start_conversation(void);
void end_conversation(void);
/* Waits for the other side's process to end, and goes on alone. */
void outlive_peer(void);
/* One turn of a loop that waits. Fails the case if the other side has failed. */
void relax(void);
void expect_child_succeeds(pid_t child);
/* A child that ends with its parent, and has a time limit of its own. */
pid_t fork_helper(void);
pthread_t start_thread(void *(*run)(void *), void *argument);
/* Sends this process the signal at a random moment. */
void signal_within(int signal, long nanoseconds);
/* Prints this process's id, and waits until the test has stepped in. */
void await_test(void);
/* As a container's default filter used to, in all threads. */
void refuse_process_vm(void);

__attribute__((noreturn, format(printf, 3, 4))) void fail(const char *file, int line,
                                                          const char *format, ...);
#define FAIL(...) fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s (errno %d)", #condition, errno))
#define CHECK_EQUAL(actual, expected)                                                              \
    ({                                                                                             \
        long long is = (long long)(actual), should = (long long)(expected);                        \
        if (is != should) FAIL("%s is %lld, not %s (%lld)", #actual, is, #expected, should);       \
    })
#define OK(call) CHECK_EQUAL(call, 0)
/* The result of a call that must not return NULL. */
#define MADE(call)                                                                                 \
    ({                                                                                             \
        typeof(call) made = (call);                                                                \
        made ? made : (FAIL("%s: %m", #call), made);                                               \
    })
/* The call must return NULL and set errno. */
#define REFUSED(call, code) (errno = 0, CHECK(!(call)), CHECK_EQUAL(errno, code))

/* endpoint.c: the objects that most cases need, one of each on either side. */

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS)
#define QKEY 0x11223344
#define GRH_SIZE 40
/* So that every case of a few packets sees the PSN wrap. */
#define FIRST_PSN 0xfffffd

struct setup {
    enum ibv_qp_type type; /* XRC_SEND makes B's an XRC_RECV */
    enum ibv_qp_state state;
    void *memory; /* the buffer, if it is not to be a fresh mapping */
    size_t size;
    unsigned mr_access, qp_access;
    unsigned depth, sges, cq_depth;
    bool signal_all, with_srq, with_channel, to_self;
    uint64_t send_ops, wc_flags; /* for an extended QP and extended CQs */
    enum ibv_mtu mtu;
    uint8_t timeout, retries, rnr_retries, rnr_timer, reads, served_reads;
    uint32_t psn_error, qpn_error; /* added to what the peer said */
};

#define SETUP(...)                                                                                 \
    ((struct setup){.type = IBV_QPT_RC,                                                            \
                    .state = IBV_QPS_RTS,                                                          \
                    .size = 256 * KIB,                                                             \
                    .mr_access = FULL_ACCESS,                                                      \
                    .qp_access = REMOTE_ACCESS,                                                    \
                    .depth = 64,                                                                   \
                    .sges = 4,                                                                     \
                    .cq_depth = 256,                                                               \
                    .mtu = IBV_MTU_1024,                                                           \
                    .timeout = 17,                                                                 \
                    .retries = 7,                                                                  \
                    .rnr_retries = 7,                                                              \
                    .rnr_timer = 8,                                                                \
                    .reads = 4,                                                                    \
                    .served_reads = 4,                                                             \
                    __VA_ARGS__})
/* For a case in which retries are meant to run out. */
#define IMPATIENT .timeout = 10, .retries = 2

extern struct setup setup;
extern struct ibv_context *context;
extern struct ibv_pd *pd;
extern struct ibv_xrcd *xrcd;
extern struct ibv_comp_channel *channel;
extern struct ibv_cq *send_cq, *recv_cq;
extern struct ibv_srq *srq;
extern struct ibv_qp *qp;
extern struct ibv_ah *ah;
extern struct ibv_mr *mr;
extern uint8_t *buffer;
extern struct card {
    union ibv_gid gid;
    uint64_t address;
    uint32_t rkey, qpn, srqn;
    uint16_t lid;
    pid_t pid;
} self, peer;

/* Sets `context` and `pd`. */
void open_device(void);
void make_endpoint(struct setup);
struct ibv_cq *make_cq(void *tag);
struct ibv_srq *make_srq(void);
struct ibv_qp *make_qp(void);
struct ibv_qp *make_qp_on(struct ibv_cq *sends, struct ibv_cq *receives, struct ibv_srq *);
/* Connects a further QP to the one that the other side passes. Returns that one's number. */
uint32_t connect_qp(struct ibv_qp *);
/* Swaps cards, and takes `qp` to the setup's state. */
void connect_endpoint(void);
#define MAKE(...) (HERE, make_endpoint(SETUP(__VA_ARGS__)))
#define CONNECT(...) (MAKE(__VA_ARGS__), connect_endpoint())
/* Connects the same QPs anew, through RESET. */
void reconnect(void);
/* Destroys the endpoint's objects and closes the device. */
void close_endpoint(void);

/* Valid values for every attribute, on the way to `state`. */
struct ibv_qp_attr attributes_for(enum ibv_qp_state state);
int required_mask(enum ibv_qp_type, enum ibv_qp_state next);
void advance_to(enum ibv_qp_state);
void force_state(enum ibv_qp_state);
struct ibv_qp_attr query_qp(void);
struct ibv_device_attr query_device(void);

/* Sends the buffer's first half to its second so often that softhca wants both on huge pages. */
void warm_up(void);
/* Returns once the other side has taken a SIGSTOP. */
void stop_peer(void);
/* Whether `softhca status` lists the process. */
bool is_member(pid_t);

/* buffer.c: memory whose every byte is accounted for. */

void *map_private(size_t size);
void *map_shared(size_t size);
void adopt_buffer(void *memory, size_t size);
/* What `side`'s buffer begins with at `offset`. The two sides never agree. */
uint8_t pattern(enum side, size_t offset);
void expect_bytes(size_t offset, const void *bytes, size_t length);
void expect_pattern(size_t offset, size_t length, enum side from, size_t from_offset);
void expect_anything(size_t offset, size_t length);
#define EXPECT_COPY(offset, length, from) (HERE, expect_pattern(offset, length, OTHER, from))
void set_word(size_t offset, uint64_t value);
#define EXPECT_WORD(offset, value) (HERE, expect_bytes(offset, &(uint64_t){value}, 8))
/* Fills a part of the buffer with bytes that must stay as they are. */
void seal(size_t offset, size_t length);
/* Checks the whole buffer for the last time. */
void release_buffer(void);

/* work.c: requests, completions and events. */

struct work {
    enum ibv_wr_opcode opcode;
    uint64_t id;
    unsigned flags;
    size_t offset, length, remote_offset;
    struct ibv_sge *list; /* in place of offset, length and lkey */
    int count;
    uint32_t lkey, rkey, qkey, srqn;
    uint32_t immediate; /* or the key to invalidate */
    uint64_t compare_add, swap;
};

#define WORK(...)                                                                                  \
    (HERE, (struct work){.opcode = IBV_WR_SEND,                                                    \
                         .flags = IBV_SEND_SIGNALED,                                               \
                         .length = 8,                                                              \
                         .lkey = mr->lkey,                                                         \
                         .rkey = peer.rkey,                                                        \
                         .qkey = QKEY,                                                             \
                         .srqn = peer.srqn,                                                        \
                         __VA_ARGS__})
struct ibv_sge piece(size_t offset, size_t length);
int post(struct work);
int post_receive(struct work);
#define POST(...) OK(post(WORK(__VA_ARGS__)))
#define RECEIVE(...) OK(post_receive(WORK(__VA_ARGS__)))

struct ibv_wc next_completion(struct ibv_cq *);
struct ibv_wc expect_completion(struct ibv_cq *, enum ibv_wc_status);
#define SENT(status) (HERE, expect_completion(send_cq, IBV_WC_##status))
#define RECEIVED(status) (HERE, expect_completion(recv_cq, IBV_WC_##status))
/* Posts one request and waits for it to end in `status`. */
#define DO(status, ...) (POST(__VA_ARGS__), SENT(status))
/* Nothing comes of waiting a moment. */
void expect_no_completion(struct ibv_cq *);
void expect_unreadable(int fd);
void wait_readable(int fd);

/* Takes and acknowledges the next asynchronous event. */
struct ibv_async_event expect_event(enum ibv_event_type);
#define EVENT(type) (HERE, expect_event(IBV_EVENT_##type))
#define EXPECT_STATE(state) CHECK_EQUAL(query_qp().qp_state, IBV_QPS_##state)
/* A send, a write and a read from A all arrive intact. They use the first 6 KiB. */
void expect_connection_works(void);
/* Writes to the start of the peer's buffer, `depth` at a time. Returns the first bad status. */
enum ibv_wc_status write_until_failure(size_t length, int depth);
/* Waits for the first byte of such a write. */
void await_write(void);

/* stream.c: further connections, on which both sides send numbered and checked messages.
 *
 * Each completion brings the next request, so a stream flows while threads serve its CQs. */

struct stream;
/* Both sides call this at the same point. */
struct stream *start_stream(struct ibv_cq *sends, struct ibv_cq *receives, struct ibv_srq *);
/* Deals with one completion, if there is one. */
void serve(struct ibv_cq *);
/* Waits until `count` more messages have come. Serves the CQ meanwhile, unless it is NULL. */
void await_messages(struct stream *, unsigned count, struct ibv_cq *);
/* Waits in the same way for the last message in each direction, and destroys the QP. */
void finish_stream(struct stream *, struct ibv_cq *);

/* A thread that serves CQs in turn. */
struct server;
struct server *start_server(struct ibv_cq **cqs, size_t count);
void stop_server(struct server *);

/* losses.c: the ways in which a program can lose pages that are registered. */

#define PAGE (4 * KIB)

/* The program loses all of it but its first and last page, or more. */
struct victim {
    uint8_t *start;
    size_t size;
    /* What `get` needs to be remembered. */
    void *block;
    int id;
    /* Where the program can still see all of the region's pages, if anywhere. */
    uint8_t *seen_at;
    /* What has come to be at its addresses, if anything. */
    uint8_t *stranger;
    size_t stranger_size;
};
struct loss {
    const char *name;
    void (*get)(struct victim *), (*lose)(struct victim *);
};
enum { LOSS_COUNT = 26 };
extern const struct loss LOSSES[LOSS_COUNT];
void expect_stranger_is_untouched(const struct victim *);

/* cases/pages.c */

/* Tries every kind of request on regions that lose their pages in these ways, which are named with
 * spaces between them. It connects if need be. */
void expect_pages_are_kept_by(const char *names);

/* usage.c: what this process holds. */

struct usage {
    long descriptors, threads, mappings, resident_bytes;
};
struct usage usage(void);
/* Leaves no descriptor to be had, until the next function is called. */
void use_up_descriptors(void);
void free_descriptors(void);
