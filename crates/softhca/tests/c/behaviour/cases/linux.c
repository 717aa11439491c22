/* What libibverbs and the kernel's core do for every adapter. These pass on Soft-RoCE too. */
#include "../case.h"

CASE(the_state_member_follows_only_masks_that_name_it) {
    CONNECT(.rnr_retries = 0);
    ON(A) {
        struct ibv_qp_attr attr = {.min_rnr_timer = 3};
        DO(RNR_RETRY_EXC_ERR);
        OK(ibv_query_qp(qp, &attr, IBV_QP_AV | IBV_QP_DEST_QPN, &(struct ibv_qp_init_attr){}));
        CHECK_EQUAL(qp->state, IBV_QPS_RTS);
        EXPECT_STATE(ERR);
        CHECK_EQUAL(qp->state, IBV_QPS_ERR);
    }
    ON(B) {
        qp->state = IBV_QPS_UNKNOWN;
        OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.min_rnr_timer = 3}, IBV_QP_MIN_RNR_TIMER));
        CHECK_EQUAL(qp->state, IBV_QPS_UNKNOWN);
    }
}

CASE(acknowledgements_and_a_channels_users_are_counted_in_public) {
    CONNECT(.with_channel = true, .with_srq = true);
    CHECK_EQUAL(channel->refcnt, 2);
    OK(ibv_destroy_cq(make_cq(NULL)));
    CHECK_EQUAL(channel->refcnt, 2);
    RECEIVE(), RECEIVE();
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
    OK(ibv_req_notify_cq(recv_cq, 0));
    meet();
    DO(SUCCESS, .length = 0);
    OK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}));
    CHECK_EQUAL(recv_cq->comp_events_completed, 0);
    ibv_ack_cq_events(recv_cq, 1);
    CHECK_EQUAL(recv_cq->comp_events_completed, 1);
    EVENT(SRQ_LIMIT_REACHED);
    CHECK_EQUAL(srq->events_completed, 1);
    force_state(IBV_QPS_ERR);
    EVENT(QP_LAST_WQE_REACHED);
    CHECK_EQUAL(qp->events_completed, 1);
}

static struct ibv_qp *qp_on(struct ibv_cq *sends, struct ibv_cq *receives, struct ibv_srq *shared) {
    return ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = sends,
                                                        .recv_cq = receives,
                                                        .srq = shared,
                                                        .cap = {1, 1, 1, 1},
                                                        .qp_type = IBV_QPT_RC});
}

CASE(objects_of_another_context_are_refused) {
    open_device();
    /* In the kernel, a low handle would name one of the second context's own objects. */
    for (int i = 0; i < 50; i++) MADE(ibv_alloc_pd(context));
    pd = MADE(ibv_alloc_pd(context));
    MAKE(.with_channel = true, .with_srq = true);
    struct ibv_pd *their_pd = pd;
    struct ibv_cq *their_cq = send_cq;
    struct ibv_srq *their_srq = srq;
    struct ibv_comp_channel *their_channel = channel;

    open_device();
    MAKE(.memory = buffer);
    CHECK(!qp_on(their_cq, recv_cq, NULL) && !qp_on(send_cq, their_cq, NULL));
    CHECK(!qp_on(send_cq, recv_cq, their_srq));
    CHECK(!ibv_create_cq(context, 4, NULL, their_channel, 0));
    CHECK_EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, their_pd, NULL, 0, 0),
                IBV_REREG_MR_ERR_CMD);
    close_endpoint();
}

/* The check holds while the object's handle is overwritten. */
#define DAMAGED(object, check) ((object)->handle ^= 1 << 30, check, (object)->handle ^= 1 << 30)

CASE(a_damaged_handle_is_refused_and_its_object_lives_on) {
    CONNECT(.type = IBV_QPT_UD, .with_srq = true);
    struct ibv_qp_attr attr = attributes_for(IBV_QPS_ERR);
    struct ibv_mw *window = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
    DAMAGED(pd, REFUSED(ibv_reg_mr(pd, buffer, 8, 0), ENOENT));
    DAMAGED(pd, CHECK(!ibv_create_ah(pd, &attr.ah_attr) && !qp_on(send_cq, recv_cq, NULL)));
    DAMAGED(send_cq, CHECK(!qp_on(send_cq, recv_cq, NULL)));
    DAMAGED(send_cq, CHECK_EQUAL(ibv_resize_cq(send_cq, 1000), ENOENT));
    DAMAGED(srq, CHECK_EQUAL(ibv_query_srq(srq, &(struct ibv_srq_attr){}), ENOENT));
    DAMAGED(qp, CHECK_EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE), ENOENT));
    DAMAGED(qp, CHECK_EQUAL(ibv_query_qp(qp, &attr, 0, &(struct ibv_qp_init_attr){}), ENOENT));
    DAMAGED(window, CHECK_EQUAL(ibv_dealloc_mw(window), ENOENT));
    DAMAGED(ah, CHECK_EQUAL(ibv_destroy_ah(ah), ENOENT));
    DAMAGED(qp, CHECK_EQUAL(ibv_destroy_qp(qp), ENOENT));
    DAMAGED(srq, CHECK_EQUAL(ibv_destroy_srq(srq), ENOENT));
    DAMAGED(send_cq, CHECK_EQUAL(ibv_destroy_cq(send_cq), ENOENT));
    DAMAGED(mr, CHECK_EQUAL(ibv_dereg_mr(mr), ENOENT));
    DAMAGED(pd, CHECK_EQUAL(ibv_dealloc_pd(pd), ENOENT));
    DO(SUCCESS);
    OK(ibv_dealloc_mw(window));
    meet();
    close_endpoint();
}

CASE(an_empty_region_needs_a_page) {
    MAKE();
    OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, buffer + 64, 0, FULL_ACCESS))));
    REFUSED(ibv_reg_mr(pd, buffer + PAGE, 0, FULL_ACCESS), EINVAL);
    REFUSED(ibv_reg_mr(pd, (void *)64, 0, FULL_ACCESS), EFAULT);
}

static const bool WITH_SRQ[] = {false, true};

CASE_FOR(WITH_SRQ, a_datagram_that_is_too_long_is_dropped) {
    CONNECT(.type = IBV_QPT_UD, .with_srq = row);
    ON(B) for (int i = 0; i <= row; i++) RECEIVE(.length = GRH_SIZE + 100);
    ON(A) DO(SUCCESS, .length = 101), DO(SUCCESS, .offset = 1, .length = 100);
    ON(B) {
        if (row) RECEIVED(REM_INV_REQ_ERR);
        CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, GRH_SIZE + 100);
        expect_anything(0, GRH_SIZE);
        EXPECT_COPY(GRH_SIZE, 100, 1);
        EXPECT_STATE(RTS);
    }
}

static const size_t LENGTHS[] = {0, 8, 5000};

CASE_FOR(LENGTHS, a_send_that_invalidates_a_bad_key_fails_only_its_receiver) {
    CONNECT();
    ON(B) RECEIVE(.length = row + 1);
    ON(A) DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_INV, .length = row, .immediate = 0x7654321);
    ON(B) {
        CHECK(next_completion(recv_cq).status != IBV_WC_SUCCESS);
        expect_anything(0, row);
    }
}

CASE(an_address_that_cannot_be_resolved_is_refused) {
    CONNECT(.state = IBV_QPS_INIT);
    if (self.lid) return;
    struct ibv_qp_attr good = attributes_for(IBV_QPS_RTR), zero = good, mixed = good;
    zero.ah_attr.grh.dgid = (union ibv_gid){};
    bool is_ipv4 = IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&self.gid);
    CHECK(inet_pton(AF_INET6, is_ipv4 ? "fe80::1" : "::ffff:127.0.0.1", &mixed.ah_attr.grh.dgid));
    struct ibv_qp_attr *bad[] = {&zero, &mixed};
    for (size_t i = 0; i < COUNT(bad); i++) {
        CHECK_EQUAL(ibv_modify_qp(qp, bad[i], required_mask(IBV_QPT_RC, IBV_QPS_RTR)), EINVAL);
        REFUSED(ibv_create_ah(pd, &bad[i]->ah_attr), EINVAL);
    }
    advance_to(IBV_QPS_RTS);
    expect_connection_works();
}

CASE(a_connection_takes_the_hop_limit_of_its_route) {
    CONNECT(.state = IBV_QPS_INIT);
    if (self.lid) return;
    struct ibv_qp_attr attr = attributes_for(IBV_QPS_RTR);
    attr.ah_attr.grh.hop_limit = 1;
    OK(ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR)));
    CHECK_EQUAL(query_qp().ah_attr.grh.hop_limit, 64);
}
