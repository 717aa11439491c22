/* What a mistake does at both ends. Every case also proves that no stray byte changed. */
#include "../case.h"

#define WRITE IBV_WR_RDMA_WRITE
#define READ IBV_WR_RDMA_READ
#define ADD IBV_WR_ATOMIC_FETCH_AND_ADD

enum mistake { WRONG_KEY, STALE_KEY, BEFORE_START, PAST_END, WRAPS, OTHER_PD, NO_RIGHT };

struct violation {
    enum ibv_wr_opcode opcode;
    size_t length;
    enum mistake mistake;
};

#define EVERY_MISTAKE(opcode, length)                                                              \
    {opcode, length, WRONG_KEY}, {opcode, length, STALE_KEY}, {opcode, length, BEFORE_START},      \
        {opcode, length, PAST_END}, {opcode, length, WRAPS}, {                                     \
        opcode, length, OTHER_PD                                                                   \
    }

static unsigned right_for(enum ibv_wr_opcode opcode) {
    return opcode == READ  ? IBV_ACCESS_REMOTE_READ
           : opcode == ADD ? IBV_ACCESS_REMOTE_ATOMIC
                           : IBV_ACCESS_REMOTE_WRITE;
}

/* A place in this side's buffer that is wrong in just the given way. */
static struct ibv_sge faulty_piece(struct violation how, unsigned lacking, bool remote) {
    uint8_t *start = buffer + 4 * KIB;
    struct ibv_pd *domain = how.mistake == OTHER_PD ? MADE(ibv_alloc_pd(context)) : pd;
    unsigned access = FULL_ACCESS & ~(how.mistake == NO_RIGHT ? lacking : 0);
    struct ibv_mr *region = MADE(ibv_reg_mr(domain, start, how.length, access));
    struct ibv_sge place = {(uintptr_t)start, how.length, remote ? region->rkey : region->lkey};
    int step = how.opcode == ADD ? 8 : 1;
    if (how.mistake == WRONG_KEY) place.lkey ^= 1;
    if (how.mistake == BEFORE_START) place.addr -= step;
    if (how.mistake == PAST_END) place.addr += step;
    if (how.mistake == WRAPS) place.addr = -8;
    if (how.mistake == STALE_KEY) {
        OK(ibv_dereg_mr(region));
        MADE(ibv_reg_mr(domain, start, how.length, access));
    }
    return place;
}

/* The failed request completes though unsignalled, and the one behind it is flushed. */
static void expect_failure(struct work work, enum ibv_wc_status status) {
    work.id = 1, work.flags = 0;
    OK(post(work));
    POST(.opcode = WRITE, .id = 2, .flags = 0);
    struct ibv_wc wc = expect_completion(send_cq, status);
    CHECK(wc.wr_id == 1 && wc.qp_num == qp->qp_num);
    CHECK_EQUAL(SENT(WR_FLUSH_ERR).wr_id, 2);
    EXPECT_STATE(ERR);
}

static const struct violation REMOTE[] = {
    EVERY_MISTAKE(WRITE, 8),   {WRITE, 8, NO_RIGHT}, EVERY_MISTAKE(WRITE, 100 * KIB),
    EVERY_MISTAKE(READ, 3000), {READ, 8, NO_RIGHT},  EVERY_MISTAKE(ADD, 8),
    {ADD, 8, NO_RIGHT},
};

CASE_FOR(REMOTE, a_remote_violation_fails_both_ends) {
    CONNECT();
    RECEIVE();
    struct ibv_sge target = faulty_piece(row, right_for(row.opcode), true);
    SHARE(B, target);
    peer.address = target.addr;
    ON(A) {
        expect_failure(
            WORK(.opcode = row.opcode, .length = row.length, .rkey = target.lkey, .compare_add = 1),
            IBV_WC_REM_ACCESS_ERR);
    }
    ON(B) CHECK(EVENT(QP_ACCESS_ERR).element.qp == qp);
    RECEIVED(WR_FLUSH_ERR);
    EXPECT_STATE(ERR);
}

static const struct violation LOCAL[] = {
    EVERY_MISTAKE(IBV_WR_SEND, 8),
    EVERY_MISTAKE(WRITE, 100 * KIB),
    EVERY_MISTAKE(READ, 3000),
    {READ, 8, NO_RIGHT},
};

CASE_FOR(LOCAL, a_local_violation_fails_only_the_requester) {
    CONNECT();
    ON(B) RECEIVE();
    ON(A) {
        struct ibv_sge source = faulty_piece(row, FULL_ACCESS, false);
        OK(post(WORK(.opcode = row.opcode, .list = &source, .count = 1, .flags = 0)));
        SENT(LOC_PROT_ERR);
        EXPECT_STATE(ERR);
        /* The packets before the bad byte may have landed, inside the region. */
        if (row.opcode == READ && row.mistake == PAST_END)
            expect_anything(4 * KIB + 1, row.length - 1);
    }
    ON(B) {
        EXPECT_STATE(RTS);
        /* As on hardware, what came before the bad byte may have gone out. */
        if (row.opcode == WRITE && row.mistake == PAST_END) expect_anything(0, row.length - 1);
    }
}

static const struct violation RECEIVES[] = {
    EVERY_MISTAKE(IBV_WR_SEND, 8),
    {IBV_WR_SEND, 8, NO_RIGHT},
    {IBV_WR_SEND, 100 * KIB, STALE_KEY},
};

CASE_FOR(RECEIVES, a_bad_receive_fails_both_ends) {
    CONNECT();
    ON(B) {
        struct ibv_sge target = faulty_piece(row, FULL_ACCESS, false);
        RECEIVE(.list = &target, .count = 1);
    }
    ON(A) expect_failure(WORK(.length = row.length), IBV_WC_REM_OP_ERR);
    ON(B) RECEIVED(LOC_PROT_ERR), EXPECT_STATE(ERR);
}

static const size_t LENGTHS[] = {8, 3000, 100 * KIB};

CASE_FOR(LENGTHS, a_short_receive_fails_both_ends) {
    CONNECT();
    ON(B) RECEIVE(.id = 1, .length = row - 1), RECEIVE(.id = 2, .length = row);
    ON(A) expect_failure(WORK(.length = row), IBV_WC_REM_INV_REQ_ERR);
    ON(B) {
        CHECK_EQUAL(RECEIVED(LOC_LEN_ERR).wr_id, 1);
        CHECK_EQUAL(RECEIVED(WR_FLUSH_ERR).wr_id, 2);
        EXPECT_STATE(ERR);
        expect_anything(0, row - 1);
    }
}

static const enum ibv_wr_opcode ONE_SIDED[] = {WRITE, READ, ADD};

CASE_FOR(ONE_SIDED, an_operation_that_the_qp_forbids_is_an_invalid_request) {
    CONNECT(.qp_access = REMOTE_ACCESS & ~right_for(row));
    ON(A) expect_failure(WORK(.opcode = row, .compare_add = 1), IBV_WC_REM_INV_REQ_ERR);
    ON(B) EVENT(QP_REQ_ERR), EXPECT_STATE(ERR);
}

CASE(a_misaligned_atomic_is_an_invalid_request) {
    CONNECT();
    ON(A)
        expect_failure(WORK(.opcode = ADD, .compare_add = 1, .remote_offset = 4),
                       IBV_WC_REM_INV_REQ_ERR);
    ON(B) EVENT(QP_ACCESS_ERR), EXPECT_STATE(ERR);
}

CASE(requests_before_a_bad_one_succeed) {
    CONNECT();
    ON(A) {
        POST(.opcode = WRITE, .length = 5000);
        POST(.opcode = READ, .offset = 8 * KIB, .length = 5000, .remote_offset = 8 * KIB);
        POST(.opcode = WRITE, .lkey = ~mr->lkey);
        SENT(SUCCESS), SENT(SUCCESS), SENT(LOC_PROT_ERR);
        EXPECT_COPY(8 * KIB, 5000, 8 * KIB);
    }
    ON(B) EXPECT_COPY(0, 5000, 0);
}

CASE(an_unreliable_violation_is_dropped_in_silence) {
    CONNECT(.type = IBV_QPT_UC);
    ON(B) RECEIVE();
    ON(A) DO(SUCCESS, .opcode = WRITE, .rkey = ~peer.rkey), DO(SUCCESS, .length = 0);
    ON(B) RECEIVED(SUCCESS), EXPECT_STATE(RTS);
}

static const struct {
    enum ibv_wr_opcode opcode;
    uint8_t retries;
} UNREADY[] = {{IBV_WR_SEND, 0}, {IBV_WR_SEND, 3}, {IBV_WR_RDMA_WRITE_WITH_IMM, 1}};

CASE_FOR(UNREADY, rnr_retries_run_out) {
    CONNECT(.rnr_retries = row.retries);
    ON(A) expect_failure(WORK(.opcode = row.opcode), IBV_WC_RNR_RETRY_EXC_ERR);
    ON(B) EXPECT_STATE(RTS);
}

CASE(endless_rnr_waits_for_a_receive_and_blocks_no_other_qp) {
    CONNECT(.rnr_timer = 1);
    ON(A) POST(.offset = 8 * KIB, .length = 5000);
    struct ibv_qp *waiting = qp;
    qp = make_qp(), connect_endpoint();
    expect_connection_works();
    ON(A) expect_no_completion(send_cq);
    qp = waiting;
    ON(B) RECEIVE(.offset = 8 * KIB, .length = 5000);
    ON(A) SENT(SUCCESS);
    ON(B) RECEIVED(SUCCESS), EXPECT_COPY(8 * KIB, 5000, 8 * KIB);
}

enum absence { DESTROYED, FAILED, RESET, NEVER_WAS, EXITED };
static const struct {
    enum absence absence;
    enum ibv_wr_opcode opcode;
} ABSENCES[] = {{DESTROYED, WRITE}, {FAILED, WRITE},       {RESET, READ},  {NEVER_WAS, WRITE},
                {EXITED, WRITE},    {EXITED, IBV_WR_SEND}, {EXITED, READ}, {EXITED, ADD}};

CASE_FOR(ABSENCES, a_dead_peer_uses_up_the_retries) {
    CONNECT(IMPATIENT, .qpn_error = row.absence == NEVER_WAS ? 1000 : 0);
    ON(B) {
        if (row.absence == DESTROYED) OK(ibv_destroy_qp(qp));
        if (row.absence == FAILED) force_state(IBV_QPS_ERR);
        if (row.absence == RESET) force_state(IBV_QPS_RESET);
        if (row.absence == EXITED) _exit(0);
    }
    if (row.absence == EXITED) outlive_peer();
    ON(A) expect_failure(WORK(.opcode = row.opcode), IBV_WC_RETRY_EXC_ERR);
}

CASE(a_peer_that_dies_during_rnr_is_noticed) {
    CONNECT(IMPATIENT);
    ON(A) POST();
    ON(B) _exit(0);
    outlive_peer();
    SENT(RETRY_EXC_ERR);
}

CASE_FOR(ONE_SIDED, a_psn_ahead_of_the_peers_uses_up_the_retries) {
    CONNECT(IMPATIENT, .psn_error = 5);
    ON(A) expect_failure(WORK(.opcode = row, .compare_add = 1), IBV_WC_RETRY_EXC_ERR);
    ON(B) EXPECT_STATE(RTS);
}

static const enum side LARGER_MTU[] = {A, B};

CASE_FOR(LARGER_MTU, unequal_mtus_fail_once_a_message_shows_it) {
    CONNECT(.mtu = me == row ? IBV_MTU_1024 : IBV_MTU_256);
    ON(A) {
        DO(SUCCESS, .opcode = WRITE, .length = 256);
        expect_failure(WORK(.opcode = WRITE, .length = 600), IBV_WC_REM_INV_REQ_ERR);
    }
    ON(B) EXPECT_COPY(0, 256, 0);
}
