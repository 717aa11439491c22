/* Threads that call verbs at the same time, on objects of their own and on shared ones. */
#include "../case.h"

static const struct {
    size_t threads, cqs_each;
} CREWS[] = {{2, 1}, {5, 3}, {1, 130}, {3, 50}};

CASE_FOR(CREWS, each_moves_checked_data_on_its_own_qps_and_cqs) {
    CONNECT();
    size_t count = row.threads * row.cqs_each;
    struct ibv_cq *cqs[count];
    struct stream *streams[count];
    struct server *servers[row.threads];
    for (size_t i = 0; i < count; i++) {
        cqs[i] = make_cq(NULL);
        streams[i] = start_stream(cqs[i], cqs[i], NULL);
    }
    for (size_t i = 0; i < row.threads; i++)
        servers[i] = start_server(cqs + i * row.cqs_each, row.cqs_each);
    await_messages(streams[count - 1], 20000 / count, NULL);
    for (size_t i = 0; i < count; i++) finish_stream(streams[i], NULL);
    for (size_t i = 0; i < row.threads; i++) stop_server(servers[i]);
    for (size_t i = 0; i < count; i++) OK(ibv_destroy_cq(cqs[i]));
}

enum tie { BY_CQS, BY_SRQ };
static const enum tie TIES[] = {BY_CQS, BY_SRQ};

CASE_FOR(TIES, a_new_qp_ties_two_busy_threads_together_and_nothing_is_lost) {
    CONNECT();
    for (int round = 0; round < 12; round++) {
        struct ibv_cq *cqs[] = {make_cq(NULL), make_cq(NULL)};
        struct ibv_srq *shared = row == BY_SRQ ? make_srq() : NULL;
        struct server *servers[] = {start_server(&cqs[0], 1), start_server(&cqs[1], 1)};
        struct stream *streams[3];
        streams[0] = start_stream(cqs[0], cqs[0], shared);
        streams[1] = start_stream(cqs[1], cqs[1], NULL);
        for (size_t i = 0; i < 2; i++) await_messages(streams[i], 50, NULL);

        streams[2] = row == BY_SRQ ? start_stream(cqs[1], cqs[1], shared)
                                   : start_stream(cqs[round % 2], cqs[1 - round % 2], NULL);
        for (size_t i = 0; i < 3; i++) await_messages(streams[i], 100, NULL);
        /* In some rounds the tie goes first, and in others it stays to the end. */
        for (size_t i = 0; i < 3; i++) finish_stream(streams[(round + i) % 3], NULL);
        for (size_t i = 0; i < 2; i++) stop_server(servers[i]);
        if (shared) OK(ibv_destroy_srq(shared));
        for (size_t i = 0; i < 2; i++) OK(ibv_destroy_cq(cqs[i]));
    }
}

CASE(a_cq_gets_its_first_qp_while_it_is_being_polled) {
    CONNECT();
    for (int round = 0; round < 40; round++) {
        struct ibv_cq *cq = make_cq(NULL);
        struct server *server = start_server(&cq, 1);
        usleep(round * 10);
        struct stream *stream = start_stream(cq, cq, NULL);
        await_messages(stream, 20, NULL);
        finish_stream(stream, NULL);
        stop_server(server);
        OK(ibv_destroy_cq(cq));
    }
}

static const struct {
    size_t length;
    int depth;
} WRITES[] = {{8, 1}, {3000, 16}, {100 * KIB, 1}, {100 * KIB, 16}, {3 * MIB, 4}};

CASE_FOR(WRITES, no_byte_changes_after_deregistration_while_another_thread_polls) {
    for (int round = 0; round < 6; round++) {
        CONNECT(.size = row.length);
        ON(A) {
            CHECK_EQUAL(write_until_failure(row.length, row.depth), IBV_WC_REM_ACCESS_ERR);
        } else {
            struct server *poller = start_server(&recv_cq, 1);
            await_write();
            usleep(round * 100);
            OK(ibv_dereg_mr(mr));
            seal(0, row.length);
            EVENT(QP_ACCESS_ERR);
            stop_server(poller);
        }
        meet();
    }
}

#define LONG (256 * MIB)

static struct {
    enum ibv_wr_opcode opcode;
    struct ibv_qp *qp;
    struct ibv_mr *own, theirs;
} copy;

/* Whichever thread finds a completion tells the one that waits for it. */
static void transfer(struct ibv_qp *through, enum ibv_wr_opcode opcode, struct ibv_sge local,
                     size_t remote_offset) {
    atomic_bool done = false;
    struct ibv_send_wr *bad,
        request = {.wr_id = (uintptr_t)&done,
                   .sg_list = &local,
                   .num_sge = 1,
                   .opcode = opcode,
                   .send_flags = IBV_SEND_SIGNALED,
                   .wr.rdma = {(uintptr_t)copy.theirs.addr + remote_offset, copy.theirs.rkey}};
    OK(ibv_post_send(through, &request, &bad));
    for (struct ibv_wc wc; !done; relax()) {
        if (ibv_poll_cq(through->send_cq, 1, &wc) == 0) continue;
        CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
        *(atomic_bool *)wc.wr_id = true;
    }
}

static void *copy_all(void *unused) {
    struct ibv_sge whole = {(uintptr_t)copy.own->addr, LONG, copy.own->lkey};
    transfer(copy.qp, copy.opcode, whole, 0);
    return NULL;
}

/* A byte of the long copy's destination, as it is after a round trip on the other QP. */
static uint8_t peek(size_t offset) {
    transfer(qp, IBV_WR_RDMA_READ, piece(0, 1), offset);
    expect_anything(0, 1);
    return copy.opcode == IBV_WR_RDMA_READ ? ((volatile uint8_t *)copy.own->addr)[offset] : *buffer;
}

/* Whether whole round trips fit between an early byte of the copy and its last. */
static bool overtakes_a_copy(uint8_t mark) {
    pthread_t copier = start_thread(copy_all, NULL);
    while (peek(LONG / 4) != mark) continue;
    bool overtook = peek(LONG - 1) != mark && peek(LONG - 1) != mark;
    OK(pthread_join(copier, NULL));
    CHECK_EQUAL(peek(LONG - 1), mark);
    return overtook;
}

static const struct {
    enum ibv_wr_opcode opcode;
    bool shares_cq;
} COPIES[] = {{IBV_WR_RDMA_WRITE, false},
              {IBV_WR_RDMA_WRITE, true},
              {IBV_WR_RDMA_READ, false},
              {IBV_WR_RDMA_READ, true}};

CASE_FOR(COPIES, verbs_finish_during_another_threads_long_copy) {
    CONNECT();
    uint8_t *memory = map_private(LONG);
    struct ibv_cq *cq = row.shares_cq ? send_cq : make_cq(NULL);
    copy.opcode = row.opcode;
    copy.own = MADE(ibv_reg_mr(pd, memory, LONG, FULL_ACCESS));
    connect_qp(copy.qp = make_qp_on(cq, cq, NULL));
    exchange(copy.own, &copy.theirs, sizeof copy.theirs);

    /* The scheduler may keep a thread away for one whole copy, but not for all of them. */
    bool overtook = false;
    for (int mark = 1; mark <= 20 && !overtook; mark++) {
        ON(row.opcode == IBV_WR_RDMA_READ ? B : A) memory[LONG / 4] = memory[LONG - 1] = mark;
        ON(A) overtook = overtakes_a_copy(mark);
        SHARE(A, overtook);
    }
    CHECK(overtook);
}
