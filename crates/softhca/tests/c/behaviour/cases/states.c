/* The QP state table, and what each state lets through. */
#include "../case.h"

static const enum ibv_qp_type TYPES[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

static void enter(enum ibv_qp_state state) {
    force_state(IBV_QPS_RESET);
    advance_to(state < IBV_QPS_RTS ? state : IBV_QPS_RTS);
    if (state > IBV_QPS_RTS) force_state(state);
}

static int modify(enum ibv_qp_state next, int mask) {
    enum ibv_qp_state before = qp->state;
    struct ibv_qp_attr attr = attributes_for(next);
    int result = ibv_modify_qp(qp, &attr, mask);
    CHECK_EQUAL(query_qp().qp_state, result == 0 ? next : before);
    return result;
}

/* The optional attributes of Linux's table, or -1 if there is no such transition. */
static int optional_mask(enum ibv_qp_type type, enum ibv_qp_state from, enum ibv_qp_state to) {
    bool datagram = type == IBV_QPT_UD, reliable = type == IBV_QPT_RC;
    int rights = datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS;
    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET)) return 0;
    if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) return 0;
    if (from == IBV_QPS_INIT && to == IBV_QPS_INIT) return rights | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) return rights | IBV_QP_PKEY_INDEX;
    if (from >= IBV_QPS_RTR && from <= IBV_QPS_SQD && to == IBV_QPS_RTS)
        return rights | IBV_QP_CUR_STATE | (reliable ? IBV_QP_MIN_RNR_TIMER : 0);
    if (from == IBV_QPS_RTS && to == IBV_QPS_SQD) return IBV_QP_EN_SQD_ASYNC_NOTIFY;
    if (from == IBV_QPS_SQD && to == IBV_QPS_SQD)
        return rights | IBV_QP_PKEY_INDEX | (datagram ? 0 : IBV_QP_AV) |
               (reliable
                    ? IBV_QP_PORT | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                          IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC
                    : 0);
    return -1;
}

static void check_transition(enum ibv_qp_state from, enum ibv_qp_state to) {
    int required = to == from + 1 ? required_mask(qp->qp_type, to) : IBV_QP_STATE;
    int optional = optional_mask(qp->qp_type, from, to);
    enter(from);
    if (optional < 0) {
        if (modify(to, required_mask(qp->qp_type, to)) != EINVAL) FAIL("%d to %d passed", from, to);
        return;
    }
    for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
        /* The device does not advertise path migration. */
        if (bit & (optional | IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)) continue;
        if (modify(to, required ^ bit) != EINVAL)
            FAIL("%d to %d took %#x", from, to, required ^ bit);
    }
    if (modify(to, required)) FAIL("%d to %d refused %#x", from, to, required);
    enter(from);
    if (modify(to, required | optional))
        FAIL("%d to %d refused %#x", from, to, required | optional);
}

CASE_FOR(TYPES, every_transition_takes_exactly_its_attributes) {
    const enum ibv_qp_state states[] = {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR,
                                        IBV_QPS_RTS,   IBV_QPS_SQD,  IBV_QPS_ERR};
    MAKE(.type = row);
    ON(A)
        for (size_t from = 0; from < COUNT(states); from++)
            for (size_t to = 0; to < COUNT(states); to++)
                check_transition(states[from], states[to]);
}

#define EXPECT_BAD_VALUE(state, member, value)                                                     \
    do {                                                                                           \
        enter(IBV_QPS_##state - 1);                                                                \
        struct ibv_qp_attr attr = attributes_for(IBV_QPS_##state);                                 \
        attr.member = value;                                                                       \
        CHECK_EQUAL(ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, attr.qp_state)), EINVAL);   \
        CHECK_EQUAL(query_qp().qp_state, IBV_QPS_##state - 1);                                     \
    } while (0)

CASE(values_out_of_range_are_refused) {
    MAKE();
    EXPECT_BAD_VALUE(INIT, port_num, 0);
    EXPECT_BAD_VALUE(INIT, port_num, 99);
    EXPECT_BAD_VALUE(INIT, pkey_index, 999);
    EXPECT_BAD_VALUE(INIT, qp_state, 99);
    EXPECT_BAD_VALUE(RTR, path_mtu, 0);
    EXPECT_BAD_VALUE(RTR, path_mtu, IBV_MTU_4096 + 1);
    EXPECT_BAD_VALUE(RTR, ah_attr.port_num, 99);
    EXPECT_BAD_VALUE(RTR, max_dest_rd_atomic, query_device().max_qp_rd_atom + 1);
    EXPECT_BAD_VALUE(RTS, max_rd_atomic, query_device().max_qp_init_rd_atom + 1);
    EXPECT_BAD_VALUE(RTS, timeout, 32);
    if (self.lid) return;
    EXPECT_BAD_VALUE(RTR, ah_attr.is_global, 0);
    EXPECT_BAD_VALUE(RTR, ah_attr.grh.sgid_index, 255);
}

CASE(query_returns_what_was_set) {
    CONNECT(.rnr_retries = 5, .retries = 6);
    struct ibv_qp_attr set = attributes_for(IBV_QPS_RTS), got;
    struct ibv_qp_init_attr made;
    OK(ibv_query_qp(qp, &got, (IBV_QP_DEST_QPN << 1) - 1, &made));
#define SAME(member) CHECK_EQUAL(got.member, set.member)
    SAME(qp_state), SAME(path_mtu), SAME(rq_psn), SAME(sq_psn), SAME(dest_qp_num), SAME(port_num);
    SAME(qp_access_flags), SAME(min_rnr_timer), SAME(timeout), SAME(retry_cnt), SAME(rnr_retry);
    SAME(ah_attr.dlid), SAME(ah_attr.is_global), SAME(ah_attr.grh.dgid.global.interface_id);
    SAME(ah_attr.grh.sgid_index), SAME(ah_attr.grh.hop_limit);
    CHECK(made.send_cq == send_cq && made.recv_cq == recv_cq && made.qp_type == IBV_QPT_RC);
    CHECK(made.cap.max_send_wr >= setup.depth && made.cap.max_inline_data >= 128);
    OK(memcmp(&got.cap, &made.cap, sizeof got.cap));
}

static const struct {
    uint8_t asked, granted;
} READ_DEPTHS[] = {{0, 1}, {1, 1}, {2, 2}, {3, 4}, {4, 4}, {5, 8}, {9, 16}, {16, 16}};

CASE_FOR(READ_DEPTHS, read_depths_round_up) {
    CONNECT(.reads = row.asked, .served_reads = me == A ? row.asked : row.granted);
    CHECK_EQUAL(query_qp().max_rd_atomic, row.granted);
    CHECK_EQUAL(query_qp().max_dest_rd_atomic, row.granted);
    /* Requests beyond the depth wait their turn instead of overrunning the responder. */
    ON(A) {
        for (int i = 0; i < 40; i++)
            POST(.opcode = IBV_WR_RDMA_READ, .id = i, .offset = i * 3000, .length = 3000,
                 .remote_offset = i);
        for (int i = 0; i < 40; i++) {
            CHECK_EQUAL(SENT(SUCCESS).wr_id, i);
            EXPECT_COPY(i * 3000, 3000, i);
        }
    }
}

static const struct {
    uint8_t reads;
    enum ibv_wc_status worst;
} PROMISES[] = {{2, IBV_WC_SUCCESS}, {16, IBV_WC_REM_INV_REQ_ERR}};

/* The reads pile up while the responder is stopped, and then all reach it at once. */
CASE_FOR(PROMISES, more_reads_than_the_responder_serves_are_invalid) {
    CONNECT(.reads = row.reads, .served_reads = 2);
    ON(A) {
        stop_peer();
        for (int i = 0; i < 16; i++) POST(.opcode = IBV_WR_RDMA_READ);
        OK(kill(peer.pid, SIGCONT));
        enum ibv_wc_status status = IBV_WC_SUCCESS;
        for (int i = 0; i < 16 && !status; i++) status = next_completion(send_cq).status;
        CHECK_EQUAL(status, row.worst);
        expect_anything(0, 8);
    }
}

CASE(serving_no_reads_turns_them_off) {
    CONNECT(.served_reads = 0);
    ON(A) {
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE);
        DO(REM_INV_REQ_ERR, .opcode = IBV_WR_RDMA_READ);
    }
    ON(B) EXPECT_COPY(0, 8, 0);
}

CASE_FOR(TYPES, posting_too_early_is_refused) {
    CONNECT(.type = row, .state = IBV_QPS_RESET);
    CHECK_EQUAL(post_receive(WORK()), EINVAL);
    CHECK_EQUAL(post(WORK()), ENOMEM);
    advance_to(IBV_QPS_INIT);
    RECEIVE();
    CHECK_EQUAL(post(WORK()), ENOMEM);
    advance_to(IBV_QPS_RTR);
    CHECK_EQUAL(post(WORK()), ENOMEM);
}

CASE_FOR(TYPES, the_error_state_flushes_old_and_new_work) {
    CONNECT(.type = row);
    RECEIVE(.id = 1);
    RECEIVE(.id = 2);
    force_state(IBV_QPS_ERR);
    RECEIVE(.id = 3);
    POST(.id = 4, .flags = 0);
    for (int id = 1; id <= 3; id++) CHECK_EQUAL(RECEIVED(WR_FLUSH_ERR).wr_id, id);
    struct ibv_wc wc = SENT(WR_FLUSH_ERR);
    CHECK_EQUAL(wc.wr_id, 4);
    CHECK_EQUAL(wc.qp_num, qp->qp_num);
}

CASE(reset_forgets_work_and_allows_reuse) {
    CONNECT();
    for (int round = 0; round < 3; round++) {
        expect_connection_works();
        ON(A) RECEIVE(.offset = 8 * KIB);
        ON(A) POST(); /* which finds no receive */
        ON(A) force_state(IBV_QPS_RESET);
        reconnect();
        expect_no_completion(send_cq);
        expect_no_completion(recv_cq);
    }
}

CASE(a_failed_pair_works_again_after_reset) {
    CONNECT();
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .rkey = ~peer.rkey);
    reconnect();
    expect_connection_works();
}

CASE(ready_to_receive_serves_and_reports_the_first_packet) {
    CONNECT(.state = me == B ? IBV_QPS_RTR : IBV_QPS_RTS);
    expect_connection_works();
    ON(B) {
        CHECK(EVENT(COMM_EST).element.qp == qp);
        expect_unreadable(context->async_fd);
    }
}

CASE(a_peer_that_gets_ready_late_is_retried) {
    CONNECT(.state = me == B ? IBV_QPS_INIT : IBV_QPS_RTS);
    ON(A) {
        POST(.opcode = IBV_WR_RDMA_WRITE);
        expect_no_completion(send_cq);
    }
    ON(B) advance_to(IBV_QPS_RTS);
    ON(A) SENT(SUCCESS);
    ON(B) EXPECT_COPY(0, 8, 0);
}

CASE(a_drained_queue_holds_new_requests) {
    CONNECT();
    ON(A) {
        POST(.opcode = IBV_WR_RDMA_WRITE);
        struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
        OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
        CHECK(EVENT(SQ_DRAINED).element.qp == qp);
        SENT(SUCCESS);
        CHECK_EQUAL(query_qp().sq_draining, 0);
        POST(.opcode = IBV_WR_RDMA_WRITE, .remote_offset = 8);
        expect_no_completion(send_cq);
    }
    ON(B) expect_pattern(8, 8, B, 8);
    ON(A) {
        force_state(IBV_QPS_RTS);
        SENT(SUCCESS);
    }
    ON(B) EXPECT_COPY(0, 8, 0), EXPECT_COPY(8, 8, 0);
}
