/* A verb that fails changes nothing. */
#include "../case.h"

static void expect_attributes(struct ibv_qp_attr before) {
    struct ibv_qp_attr now = query_qp();
#define SAME(member) CHECK_EQUAL(now.member, before.member)
    SAME(qp_state), SAME(path_mtu), SAME(qkey), SAME(rq_psn), SAME(sq_psn), SAME(dest_qp_num);
    SAME(qp_access_flags), SAME(pkey_index), SAME(port_num), SAME(min_rnr_timer), SAME(timeout);
    SAME(retry_cnt), SAME(rnr_retry), SAME(max_rd_atomic), SAME(max_dest_rd_atomic);
    SAME(ah_attr.dlid), SAME(ah_attr.is_global), SAME(ah_attr.port_num);
    SAME(ah_attr.grh.dgid.global.interface_id), SAME(ah_attr.grh.sgid_index);
    SAME(ah_attr.grh.hop_limit);
    CHECK_EQUAL(qp->state, before.qp_state);
}

/* Every other attribute is valid, and differs from what the QP has. */
#define EXPECT_REFUSAL(state, mask, member, value)                                                 \
    do {                                                                                           \
        struct ibv_qp_attr before = query_qp(), attr = attributes_for(IBV_QPS_##state);            \
        attr.qp_access_flags = IBV_ACCESS_REMOTE_READ, attr.min_rnr_timer++, attr.retry_cnt--;     \
        attr.member = value;                                                                       \
        HERE;                                                                                      \
        CHECK_EQUAL(ibv_modify_qp(qp, &attr, mask), EINVAL);                                       \
        expect_attributes(before);                                                                 \
    } while (0)

CASE(a_refused_transition_keeps_every_attribute) {
    CONNECT(.state = IBV_QPS_RESET);
    int mask = required_mask(IBV_QPT_RC, IBV_QPS_INIT);
    EXPECT_REFUSAL(INIT, mask, port_num, 99);
    EXPECT_REFUSAL(INIT, mask, pkey_index, 999);
    advance_to(IBV_QPS_INIT);

    mask = required_mask(IBV_QPT_RC, IBV_QPS_RTR) | IBV_QP_ACCESS_FLAGS;
    EXPECT_REFUSAL(RTR, mask, path_mtu, IBV_MTU_4096 + 1);
    EXPECT_REFUSAL(RTR, mask, ah_attr.port_num, 99);
    EXPECT_REFUSAL(RTR, mask, ah_attr.grh.sgid_index, 255);
    EXPECT_REFUSAL(RTR, mask, max_dest_rd_atomic, query_device().max_qp_rd_atom + 1);
    EXPECT_REFUSAL(RTR, mask | IBV_QP_SQ_PSN, sq_psn, 5);
    advance_to(IBV_QPS_RTR);

    int optional = IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    mask = required_mask(IBV_QPT_RC, IBV_QPS_RTS) | optional;
    EXPECT_REFUSAL(RTS, mask, timeout, 32);
    EXPECT_REFUSAL(RTS, mask, max_rd_atomic, query_device().max_qp_init_rd_atom + 1);
    advance_to(IBV_QPS_RTS);
    EXPECT_REFUSAL(RTS, IBV_QP_STATE | optional | IBV_QP_DEST_QPN, dest_qp_num, 5);
    expect_connection_works();
}

/* Between hosts, a connection may need a socket. */
CASE(a_transition_without_spare_descriptors_happens_wholly_or_not_at_all) {
    CONNECT(.state = IBV_QPS_INIT);
    ON(A) {
        struct ibv_qp_attr before = query_qp(), attr = attributes_for(IBV_QPS_RTR);
        use_up_descriptors();
        int error = ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR));
        free_descriptors();
        if (error) expect_attributes(before);
        if (error) CHECK_EQUAL(error, EMFILE);
        if (!error) EXPECT_STATE(RTR);
    }
    advance_to(IBV_QPS_RTS);
    expect_connection_works();
}

CASE(a_refused_qp_holds_on_to_nothing) {
    CONNECT(.with_srq = true);
    struct ibv_device_attr limits = query_device();
    const struct ibv_qp_cap excesses[] = {
        {limits.max_qp_wr + 1, 1, 1, 1}, {1, 1, limits.max_sge + 1, 1}, {1, 1, 1, 1, MIB}};
    struct ibv_pd *domain = MADE(ibv_alloc_pd(context));
    struct ibv_cq *cq = make_cq(NULL);
    for (size_t i = 0; i < COUNT(excesses); i++) {
        struct ibv_qp_init_attr attr = {.send_cq = cq,
                                        .recv_cq = recv_cq,
                                        .srq = srq,
                                        .cap = excesses[i],
                                        .qp_type = IBV_QPT_RC};
        REFUSED(ibv_create_qp(domain, &attr), EINVAL);
    }
    OK(ibv_destroy_cq(cq));
    OK(ibv_dealloc_pd(domain));
    expect_connection_works();
    meet();
    close_endpoint();
}

CASE(a_refused_attachment_joins_no_group) {
    const union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};
    MAKE();
    CHECK_EQUAL(ibv_attach_mcast(qp, &group, 0), EINVAL);
    setup.type = IBV_QPT_UD;
    struct ibv_qp *extra = make_qp();
    CHECK_EQUAL(ibv_attach_mcast(extra, &self.gid, 0), EINVAL);

    size_t room = query_device().max_mcast_qp_attach;
    struct ibv_qp *members[room];
    ON(A) {
        for (size_t i = 0; i < room; i++) OK(ibv_attach_mcast(members[i] = make_qp(), &group, 0));
        CHECK_EQUAL(ibv_attach_mcast(extra, &group, 0), ENOMEM);
        CHECK_EQUAL(ibv_detach_mcast(extra, &group, 0), EINVAL);
        for (size_t i = 0; i < room; i++)
            OK(ibv_detach_mcast(members[i], &group, 0)), OK(ibv_destroy_qp(members[i]));
    }
    /* A QP that is in a group cannot be destroyed. */
    OK(ibv_destroy_qp(extra));
    close_endpoint();
}

CASE(a_refused_reregistration_stays_in_its_domain) {
    CONNECT();
    struct ibv_pd *other = MADE(ibv_alloc_pd(context));
    const int move = IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_TRANSLATION;
    CHECK_EQUAL(
        ibv_rereg_mr(mr, move | IBV_REREG_MR_CHANGE_ACCESS, other, buffer, 8, REMOTE_ACCESS),
        IBV_REREG_MR_ERR_CMD);
    CHECK_EQUAL(ibv_rereg_mr(mr, move, other, (void *)8, 8, 0), IBV_REREG_MR_ERR_CMD);
    CHECK(mr->pd == pd && mr->addr == buffer && mr->length == setup.size);
    OK(ibv_dealloc_pd(other));
    expect_connection_works();
    meet();
    close_endpoint();
}

CASE(a_refused_change_to_a_shared_queue_keeps_its_size_and_limit) {
    CONNECT(.with_srq = true);
    struct ibv_srq_attr before, now;
    OK(ibv_query_srq(srq, &before));
    for (int i = 0; i < 4; i++) RECEIVE(.id = i);
    /* In each, one of the two values is good. */
    struct ibv_srq_attr changes[] = {
        {.max_wr = 2 * before.max_wr, .srq_limit = 4 * before.max_wr},
        {.max_wr = 3, .srq_limit = 2},
        {.max_wr = query_device().max_srq_wr + 1, .srq_limit = 2},
    };
    for (size_t i = 0; i < COUNT(changes); i++) {
        CHECK_EQUAL(ibv_modify_srq(srq, &changes[i], IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), EINVAL);
        OK(ibv_query_srq(srq, &now));
        CHECK(now.max_wr == before.max_wr && now.srq_limit == before.srq_limit);
    }
    for (int i = 0; i < 4; i++) DO(SUCCESS, .length = 0), CHECK_EQUAL(RECEIVED(SUCCESS).wr_id, i);
    expect_unreadable(context->async_fd);
}
