/* The ibv_wr_* and ibv_start_poll interfaces, and the operations that only they offer. */
#include "../case.h"

#include <time.h>

#define SENDS (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define ALL_OPERATIONS ((IBV_QP_EX_WITH_ATOMIC_WRITE << 1) - 1 - IBV_QP_EX_WITH_TSO)
#define FLUSHABLE (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT)

static struct ibv_qp_ex *start(void) {
    struct ibv_qp_ex *builder = MADE(ibv_qp_to_qp_ex(qp));
    ibv_wr_start(builder);
    builder->wr_id = 0;
    builder->wr_flags = IBV_SEND_SIGNALED;
    return builder;
}

static void set_piece(struct ibv_qp_ex *builder, size_t offset, size_t length) {
    ibv_wr_set_sge(builder, mr->lkey, (uintptr_t)buffer + offset, length);
    builder->wr_id++;
}

CASE(a_batch_before_rts_is_einval) {
    CONNECT(.send_ops = ALL_OPERATIONS, .state = IBV_QPS_RTR);
    struct ibv_qp_ex *builder = start();
    ibv_wr_send(builder), set_piece(builder, 0, 8);
    CHECK_EQUAL(ibv_wr_complete(builder), EINVAL);
}

CASE(one_batch_holds_every_kind_of_request) {
    CONNECT(.send_ops = ALL_OPERATIONS);
    ON(B) {
        for (int i = 0; i < 3; i++) RECEIVE(.offset = i * 100, .length = 100);
        set_word(800, 5);
    }
    ON(A) {
        char text[] = "inline";
        struct ibv_qp_ex *builder = start();
        ibv_wr_send(builder);
        ibv_wr_set_inline_data_list(builder, 2, (struct ibv_data_buf[]){{text, 2}, {text + 2, 4}});
        text[0] = 0;
        builder->wr_id++;
        ibv_wr_send_imm(builder, 77);
        ibv_wr_set_sge_list(builder, 2, (struct ibv_sge[]){piece(1, 10), piece(11, 20)});
        builder->wr_id++;
        ibv_wr_rdma_write_imm(builder, peer.rkey, peer.address + 300, 78),
            set_piece(builder, 3, 50);
        ibv_wr_rdma_write(builder, peer.rkey, peer.address + 400), set_piece(builder, 4, 60);
        ibv_wr_rdma_read(builder, peer.rkey, peer.address + 500), set_piece(builder, 1000, 70);
        ibv_wr_atomic_fetch_add(builder, peer.rkey, peer.address + 800, 2),
            set_piece(builder, 2000, 8);
        ibv_wr_atomic_cmp_swp(builder, peer.rkey, peer.address + 800, 7, 9),
            set_piece(builder, 2008, 8);
        ibv_wr_atomic_write(builder, peer.rkey, peer.address + 808,
                            &(uint64_t){0x0102030405060708});
        OK(ibv_wr_complete(builder));

        const enum ibv_wc_opcode kinds[] = {
            IBV_WC_SEND,      IBV_WC_SEND,      IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE,
            IBV_WC_RDMA_READ, IBV_WC_FETCH_ADD, IBV_WC_COMP_SWAP,  IBV_WC_ATOMIC_WRITE};
        for (size_t i = 0; i < COUNT(kinds); i++) {
            struct ibv_wc wc = SENT(SUCCESS);
            CHECK(wc.wr_id == i && wc.opcode == kinds[i]);
        }
        EXPECT_COPY(1000, 70, 500), EXPECT_WORD(2000, 5), EXPECT_WORD(2008, 7);
    }
    ON(B) {
        RECEIVED(SUCCESS), expect_bytes(0, "inline", 6);
        CHECK_EQUAL(RECEIVED(SUCCESS).imm_data, 77), EXPECT_COPY(100, 30, 1);
        CHECK_EQUAL(RECEIVED(SUCCESS).imm_data, 78), EXPECT_COPY(300, 50, 3);
        EXPECT_COPY(400, 60, 4), EXPECT_WORD(800, 9), EXPECT_WORD(808, 0x0102030405060708);
    }
}

enum ending { ABORTED, TOO_WIDE, TOO_MUCH_INLINE, TOO_MANY };
static const enum ending ENDINGS[] = {ABORTED, TOO_WIDE, TOO_MUCH_INLINE, TOO_MANY};

CASE_FOR(ENDINGS, a_batch_is_posted_whole_or_not_at_all) {
    CONNECT(.send_ops = ALL_OPERATIONS, .depth = 8);
    ON(A) {
        struct ibv_qp_cap cap = query_qp().cap;
        struct ibv_qp_ex *builder = start();
        for (int i = 0; i < (row == TOO_MANY ? cap.max_send_wr : 1); i++)
            ibv_wr_rdma_write(builder, peer.rkey, peer.address + 8 * KIB), set_piece(builder, 0, 8);
        ibv_wr_rdma_write(builder, peer.rkey, peer.address + 8 * KIB);
        if (row == TOO_WIDE)
            ibv_wr_set_sge_list(builder, cap.max_send_sge + 1, (struct ibv_sge[64]){});
        else if (row == TOO_MUCH_INLINE)
            ibv_wr_set_inline_data(builder, buffer, cap.max_inline_data + 1);
        else
            set_piece(builder, 0, 8);
        if (row == ABORTED)
            ibv_wr_abort(builder);
        else
            CHECK(ibv_wr_complete(builder) != 0);
        expect_no_completion(send_cq);
    }
    expect_connection_works();
}

CASE(operations_are_declared_at_creation) {
    MAKE();
    CHECK(ibv_qp_to_qp_ex(qp) == NULL);
    struct ibv_qp_init_attr_ex attr = {.send_cq = send_cq,
                                       .recv_cq = recv_cq,
                                       .cap = {1, 1, 1, 1},
                                       .qp_type = IBV_QPT_UD,
                                       .pd = pd,
                                       .comp_mask =
                                           IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                                       .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
    REFUSED(ibv_create_qp_ex(context, &attr), EOPNOTSUPP);
    attr.send_ops_flags = IBV_QP_EX_WITH_TSO;
    REFUSED(ibv_create_qp_ex(context, &attr), EOPNOTSUPP);
}

CASE(an_atomic_write_must_be_aligned) {
    CONNECT(.send_ops = ALL_OPERATIONS);
    ON(A) {
        struct ibv_qp_ex *builder = start();
        ibv_wr_atomic_write(builder, peer.rkey, peer.address + 4, &(uint64_t){0});
        OK(ibv_wr_complete(builder));
        SENT(REM_INV_REQ_ERR);
    }
}

static const struct {
    unsigned mr_rights, qp_rights;
    uint8_t type, level;
    size_t length;
    enum ibv_wc_status status;
} FLUSHES[] = {
    {FLUSHABLE, FLUSHABLE, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE, 8, IBV_WC_SUCCESS},
    {FLUSHABLE, FLUSHABLE, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR, 0, IBV_WC_SUCCESS},
    {FLUSHABLE, FLUSHABLE, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE, MIB, IBV_WC_REM_ACCESS_ERR},
    {IBV_ACCESS_FLUSH_GLOBAL, FLUSHABLE, IBV_FLUSH_PERSISTENT, IBV_FLUSH_RANGE, 8,
     IBV_WC_REM_ACCESS_ERR},
    {FLUSHABLE, 0, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE, 8, IBV_WC_REM_INV_REQ_ERR},
};

CASE_FOR(FLUSHES, a_flush_needs_its_right_on_region_and_qp) {
    CONNECT(.send_ops = ALL_OPERATIONS, .mr_access = FULL_ACCESS | row.mr_rights,
            .qp_access = REMOTE_ACCESS | row.qp_rights);
    ON(A) {
        POST(.opcode = IBV_WR_RDMA_WRITE, .flags = 0);
        struct ibv_qp_ex *builder = start();
        ibv_wr_flush(builder, peer.rkey, peer.address, row.length, row.type, row.level);
        OK(ibv_wr_complete(builder));
        struct ibv_wc wc = expect_completion(send_cq, row.status);
        if (row.status == IBV_WC_SUCCESS) CHECK_EQUAL(wc.opcode, IBV_WC_FLUSH);
    }
    ON(B) EXPECT_COPY(0, 8, 0);
}

static uint64_t nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t device_clock(void) {
    struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    OK(ibv_query_rt_values_ex(context, &values));
    return nanoseconds(values.raw_clock);
}

static uint64_t wall_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return nanoseconds(now);
}

CASE(an_extended_cq_gives_each_field_and_the_time_of_completion) {
    CONNECT(.type = IBV_QPT_UD, .send_ops = SENDS,
            .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK);
    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)recv_cq;
    struct ibv_poll_cq_attr plain = {};
    CHECK_EQUAL(ibv_start_poll(cq, &plain), ENOENT);
    uint64_t before = device_clock(), wall_before = wall_clock();
    RECEIVE(.id = 5, .length = 100);
    ON(A) {
        struct ibv_qp_ex *builder = start();
        ibv_wr_send_imm(builder, 77);
        ibv_wr_set_ud_addr(builder, ah, peer.qpn, QKEY);
        set_piece(builder, 200, 10);
        OK(ibv_wr_complete(builder));
        SENT(SUCCESS);
    }
    ON(B) {
        while (ibv_start_poll(cq, &plain) == ENOENT) relax();
        CHECK(cq->wr_id == 5 && cq->status == IBV_WC_SUCCESS);
        CHECK_EQUAL(ibv_wc_read_opcode(cq), IBV_WC_RECV);
        CHECK_EQUAL(ibv_wc_read_byte_len(cq), GRH_SIZE + 10);
        CHECK_EQUAL(ibv_wc_read_imm_data(cq), 77);
        CHECK(ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM);
        CHECK(ibv_wc_read_qp_num(cq) == qp->qp_num && ibv_wc_read_src_qp(cq) == peer.qpn);
        CHECK_EQUAL(ibv_wc_read_slid(cq), peer.lid);
        uint64_t stamp = ibv_wc_read_completion_ts(cq),
                 wall = ibv_wc_read_completion_wallclock_ns(cq);
        CHECK(before <= stamp && stamp <= device_clock());
        CHECK(wall_before <= wall && wall <= wall_clock());
        CHECK_EQUAL(ibv_next_poll(cq), ENOENT);
        ibv_end_poll(cq);
        expect_anything(0, GRH_SIZE), EXPECT_COPY(GRH_SIZE, 10, 200);
    }
}

CASE(an_extended_cq_refuses_fields_that_it_lacks) {
    open_device();
    struct ibv_cq_init_attr_ex attr = {.cqe = 8, .wc_flags = IBV_WC_EX_WITH_TM_INFO};
    REFUSED(ibv_create_cq_ex(context, &attr), EOPNOTSUPP);
    attr = (struct ibv_cq_init_attr_ex){.cqe = 8, .comp_mask = 1 << 9};
    REFUSED(ibv_create_cq_ex(context, &attr), EINVAL);
}
