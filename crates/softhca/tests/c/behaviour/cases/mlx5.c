/* Where adapters differ, softhca does what mlx5 does. The values come from its provider's source.
 */
#include "../case.h"

#define RC IBV_QPT_RC
#define SENDS IBV_QP_EX_WITH_SEND

static const struct {
    enum ibv_qp_type type;
    uint64_t operations;
    struct ibv_qp_cap asked, granted;
} SIZES[] = {
    {RC, 0, {100, 100, 1, 0, 0}, {128, 128, 1, 1, 60}},
    {RC, 0, {1, 1, 1, 1, 0}, {1, 4, 1, 1, 60}},
    {RC, 0, {100, 1, 2, 3, 61}, {102, 1, 2, 4, 124}},
    {RC, 0, {500, 0, 5, 7, 0}, {819, 0, 5, 0, 124}},
    {RC, 0, {0, 5, 0, 2, 0}, {0, 8, 0, 2, 0}},
    {RC, SENDS, {100, 0, 1, 0, 0}, {128, 0, 1, 0, 44}},
    {RC, SENDS | IBV_QP_EX_WITH_RDMA_READ, {100, 0, 1, 0, 0}, {128, 0, 1, 0, 28}},
    {RC, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, {100, 0, 2, 0, 0}, {128, 0, 2, 0, 76}},
    {IBV_QPT_UC, 0, {3, 3, 1, 1, 0}, {4, 4, 1, 1, 60}},
    {IBV_QPT_UD, 0, {100, 100, 1, 1, 100}, {170, 128, 1, 1, 124}},
    {IBV_QPT_XRC_SEND, 0, {100, 100, 1, 1, 0}, {128, 0, 1, 0, 44}},
    /* What was granted can be asked for. */
    {RC, 0, {32768, 32768, 32, 32, 1024}, {32768, 32768, 32, 32, 1024}},
};

CASE(queue_pairs_are_rounded_up) {
    MAKE();
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        struct ibv_qp_init_attr_ex attr = {.send_cq = send_cq,
                                           .recv_cq = recv_cq,
                                           .cap = SIZES[i].asked,
                                           .qp_type = SIZES[i].type,
                                           .comp_mask = IBV_QP_INIT_ATTR_PD,
                                           .pd = pd,
                                           .send_ops_flags = SIZES[i].operations};
        if (attr.send_ops_flags) attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        qp = MADE(ibv_create_qp_ex(context, &attr));
        struct ibv_qp_cap told = attr.cap, queried = query_qp().cap;
        if (memcmp(&told, &SIZES[i].granted, sizeof told) || memcmp(&told, &queried, sizeof told))
            FAIL("size %zu is {%u, %u, %u, %u, %u}", i, told.max_send_wr, told.max_recv_wr,
                 told.max_send_sge, told.max_recv_sge, told.max_inline_data);
    }
}

CASE(shared_queues_are_rounded_up) {
    open_device();
    const struct ibv_srq_attr sizes[][2] = {{{1, 0}, {1, 1}},
                                            {{100, 2}, {127, 3}},
                                            {{128, 4}, {255, 7}},
                                            {{1 << 20, 32}, {1 << 20, 32}}};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct ibv_srq_init_attr attr = {.attr = sizes[i][0]};
        MADE(ibv_create_srq(pd, &attr));
        CHECK_EQUAL(attr.attr.max_wr, sizes[i][1].max_wr);
        CHECK_EQUAL(attr.attr.max_sge, sizes[i][1].max_sge);
    }
}

#define UNTOUCHED 0x55555555

static struct ibv_wc poll_over_junk(struct ibv_cq *cq) {
    struct ibv_wc wc;
    memset(&wc, UNTOUCHED, sizeof wc);
    while (ibv_poll_cq(cq, 1, &wc) == 0) relax();
    CHECK_EQUAL(wc.qp_num, qp->qp_num);
    return wc;
}

CASE(a_completion_sets_only_the_members_that_it_promises) {
    CONNECT();
    RECEIVE(.id = 1, .length = 0), RECEIVE(.id = 2);
    meet();
    POST(.opcode = IBV_WR_SEND_WITH_IMM, .length = 0);
    struct ibv_wc wc = poll_over_junk(send_cq);
    CHECK(wc.opcode == IBV_WC_SEND && wc.wc_flags == IBV_WC_WITH_IMM && wc.byte_len == UNTOUCHED);
    POST(.opcode = IBV_WR_RDMA_READ, .length = 77, .remote_offset = KIB);
    wc = poll_over_junk(send_cq);
    CHECK(wc.wc_flags == 0 && wc.byte_len == 77 && wc.src_qp == UNTOUCHED);
    EXPECT_COPY(0, 77, KIB);
    RECEIVED(SUCCESS);
    meet();

    force_state(IBV_QPS_ERR);
    wc = poll_over_junk(recv_cq);
    CHECK(wc.wr_id == 2 && wc.status == IBV_WC_WR_FLUSH_ERR && wc.vendor_err != UNTOUCHED);
    CHECK(wc.opcode == UNTOUCHED && wc.byte_len == UNTOUCHED && wc.src_qp == UNTOUCHED);
}

static void take_event(void) {
    struct ibv_cq *raised;
    OK(ibv_get_cq_event(channel, &raised, &(void *){0}));
    ibv_ack_cq_events(raised, 1);
}

CASE(arming_raises_an_event_for_any_entry_that_is_unpolled) {
    CONNECT(.with_channel = true);
    ON(B) RECEIVE(), RECEIVE();
    ON(A) DO(SUCCESS, .length = 0), DO(SUCCESS, .length = 0);
    ON(B) {
        OK(ibv_req_notify_cq(recv_cq, 1));
        expect_unreadable(channel->fd);
        for (int left = 2; left > 0; left--, RECEIVED(SUCCESS)) {
            OK(ibv_req_notify_cq(recv_cq, 0));
            take_event();
        }
        OK(ibv_req_notify_cq(recv_cq, 0));
        expect_unreadable(channel->fd);
    }
}

CASE(a_program_that_arms_before_it_polls_gets_one_event_for_each_entry) {
    CONNECT(.with_channel = true);
    OK(ibv_req_notify_cq(recv_cq, 0));
    for (int round = 0; round < 3; round++) {
        ON(B) RECEIVE();
        ON(A) DO(SUCCESS, .length = 0);
        ON(B) {
            take_event();
            OK(ibv_req_notify_cq(recv_cq, 0));
            RECEIVED(SUCCESS);
            expect_unreadable(channel->fd);
        }
    }
}

static const bool IS_POLLED[] = {false, true};

CASE_FOR(IS_POLLED, an_event_for_an_old_entry_uses_up_the_arming) {
    CONNECT(.with_channel = true);
    ON(B) RECEIVE(), RECEIVE(), OK(ibv_req_notify_cq(recv_cq, 0));
    ON(A) DO(SUCCESS, .length = 0);
    ON(B) {
        take_event();
        OK(ibv_req_notify_cq(recv_cq, 0));
        take_event();
        if (row) RECEIVED(SUCCESS);
    }
    ON(A) DO(SUCCESS, .length = 0);
    ON(B) expect_unreadable(channel->fd);
}

CASE(a_post_that_does_not_fit_is_enomem_for_sends_and_einval_for_receives) {
    CONNECT(.state = IBV_QPS_RTR);
    CHECK_EQUAL(post(WORK()), ENOMEM);
    advance_to(IBV_QPS_RTS);
    struct ibv_qp_cap cap = query_qp().cap;
    struct ibv_sge list[128];
    for (size_t i = 0; i < COUNT(list); i++) list[i] = piece(i, 1);
    const int counts[] = {cap.max_send_sge + 1, COUNT(list), -1};
    for (size_t i = 0; i < COUNT(counts); i++) {
        CHECK_EQUAL(post(WORK(.list = list, .count = counts[i])), ENOMEM);
        CHECK_EQUAL(post(WORK(.list = list, .count = counts[i], .flags = IBV_SEND_INLINE)), ENOMEM);
        CHECK_EQUAL(post_receive(WORK(.list = list, .count = counts[i])), EINVAL);
    }
}

static const enum ibv_wr_opcode FETCHES[] = {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD};

CASE_FOR(FETCHES, a_request_that_fetches_cannot_be_inline) {
    CONNECT();
    ON(A) DO(LOC_QP_OP_ERR, .opcode = row, .flags = IBV_SEND_INLINE, .compare_add = 1);
}

CASE(posting_goes_past_the_kernel_and_so_needs_no_handle) {
    CONNECT();
    qp->handle ^= 1 << 30;
    expect_connection_works();
    qp->handle ^= 1 << 30;
}

CASE(the_newest_flags_are_known) {
    open_device();
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(context, NULL, &device));
    /* Flush for visibility, flush for persistence, and atomic write. */
    CHECK_EQUAL(device.device_cap_flags_ex >> 38 & 7, 7);
    struct ibv_parent_domain_init_attr attr = {
        .pd = pd, .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC};
    OK(ibv_dealloc_pd(MADE(ibv_alloc_parent_domain(context, &attr))));
    attr.comp_mask <<= 1;
    REFUSED(ibv_alloc_parent_domain(context, &attr), EINVAL);
}
