/* Queue depths, shared receive queues, completion queues and their events. */
#include "../case.h"

CASE(full_queues_refuse_more) {
    CONNECT(.depth = 8);
    struct ibv_qp_cap cap = query_qp().cap;
    for (int i = 0; i < cap.max_recv_wr; i++) RECEIVE();
    CHECK_EQUAL(post_receive(WORK()), ENOMEM);

    /* A request keeps its place until its own completion, or a later one, has been polled. */
    for (int i = 1; i <= cap.max_send_wr; i++)
        POST(.opcode = IBV_WR_RDMA_WRITE, .length = 0, .flags = i == 4 ? IBV_SEND_SIGNALED : 0);
    CHECK_EQUAL(post(WORK()), ENOMEM);
    SENT(SUCCESS);
    for (int i = 0; i < 4; i++) POST(.opcode = IBV_WR_RDMA_WRITE, .length = 0, .flags = 0);
    CHECK_EQUAL(post(WORK()), ENOMEM);
}

static const struct {
    enum ibv_qp_type type;
    enum ibv_wr_opcode opcode;
} FOREIGN[] = {{IBV_QPT_UC, IBV_WR_RDMA_READ},
               {IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD},
               {IBV_QPT_UD, IBV_WR_RDMA_WRITE},
               {IBV_QPT_UD, IBV_WR_RDMA_READ},
               {IBV_QPT_RC, IBV_WR_TSO}};

CASE_FOR(FOREIGN, an_operation_of_another_transport_is_refused) {
    CONNECT(.type = row.type);
    CHECK_EQUAL(post(WORK(.opcode = row.opcode)), EINVAL);
}

CASE(qps_take_shared_receives_in_turn) {
    CONNECT(.with_srq = true);
    struct ibv_qp *qps[3] = {qp};
    for (int i = 1; i < 3; i++) qps[i] = qp = make_qp(), connect_endpoint();
    struct ibv_recv_wr own = {}, *bad;
    CHECK_EQUAL(ibv_post_recv(qp, &own, &bad), EINVAL);

    ON(B)
        for (int i = 0; i < 6; i++) RECEIVE(.id = i, .offset = i * 3000, .length = 3000);
    ON(A)
        for (int i = 0; i < 6; i++) qp = qps[i % 3], DO(SUCCESS, .offset = i, .length = 3000);
    ON(B)
        for (int i = 0; i < 6; i++) {
            struct ibv_wc wc = RECEIVED(SUCCESS);
            CHECK(wc.wr_id == i && wc.qp_num == qps[i % 3]->qp_num);
            EXPECT_COPY(i * 3000, 3000, i);
        }
}

CASE(a_failing_qp_leaves_shared_receives_alone) {
    CONNECT(.with_srq = true);
    ON(B) {
        RECEIVE(.id = 1);
        force_state(IBV_QPS_ERR);
        CHECK(EVENT(QP_LAST_WQE_REACHED).element.qp == qp);
        expect_no_completion(recv_cq);
    }
    qp = make_qp(), connect_endpoint();
    ON(A) DO(SUCCESS);
    ON(B) CHECK_EQUAL(RECEIVED(SUCCESS).wr_id, 1), EXPECT_COPY(0, 8, 0);
}

CASE(a_shared_queue_warns_once_below_its_limit) {
    CONNECT(.with_srq = true);
    struct ibv_srq_attr attr;
    ON(B) {
        OK(ibv_query_srq(srq, &attr));
        attr.srq_limit = attr.max_wr + 1;
        CHECK_EQUAL(ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT), EINVAL);
        for (int i = 0; i < 4; i++) RECEIVE();
        OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
    }
    ON(A) DO(SUCCESS, .length = 0);
    ON(B) expect_unreadable(context->async_fd);
    ON(A) DO(SUCCESS, .length = 0), DO(SUCCESS, .length = 0);
    ON(B) {
        CHECK(EVENT(SRQ_LIMIT_REACHED).element.srq == srq);
        expect_unreadable(context->async_fd);
        OK(ibv_query_srq(srq, &attr));
        CHECK_EQUAL(attr.srq_limit, 0);
    }
}

CASE(a_shared_queue_can_grow) {
    CONNECT(.with_srq = true, .depth = 2);
    struct ibv_srq_attr attr;
    OK(ibv_query_srq(srq, &attr));
    for (int i = 0; i < attr.max_wr; i++) RECEIVE(.id = i);
    CHECK_EQUAL(post_receive(WORK()), ENOMEM);
    CHECK_EQUAL(ibv_modify_srq(srq, &(struct ibv_srq_attr){attr.max_wr - 1}, IBV_SRQ_MAX_WR),
                EINVAL);
    OK(ibv_modify_srq(srq, &(struct ibv_srq_attr){attr.max_wr + 1}, IBV_SRQ_MAX_WR));
    RECEIVE(.id = attr.max_wr);
    for (int i = 0; i <= attr.max_wr; i++) {
        DO(SUCCESS, .length = 0);
        CHECK_EQUAL(RECEIVED(SUCCESS).wr_id, i);
    }
}

static void expect_cq_event(struct ibv_cq **expected) {
    struct ibv_cq *cq;
    void *tag;
    OK(ibv_get_cq_event(channel, &cq, &tag));
    CHECK(cq == *expected && tag == expected);
    ibv_ack_cq_events(cq, 1);
}

CASE(an_armed_cq_raises_one_event_for_a_new_completion) {
    CONNECT(.with_channel = true);
    ON(B)
        for (int i = 0; i < 3; i++) RECEIVE();
    ON(A) DO(SUCCESS, .length = 0);
    ON(B) {
        RECEIVED(SUCCESS);
        OK(ibv_req_notify_cq(recv_cq, 0));
        expect_unreadable(channel->fd);
    }
    ON(A) {
        OK(ibv_req_notify_cq(send_cq, 0));
        POST(.length = 0);
        expect_cq_event(&send_cq);
        SENT(SUCCESS);
        DO(SUCCESS, .length = 0);
    }
    ON(B) {
        wait_readable(channel->fd);
        expect_cq_event(&recv_cq);
        expect_unreadable(channel->fd);
        CHECK_EQUAL(ibv_poll_cq(recv_cq, 8, (struct ibv_wc[8]){}), 2);
    }
}

CASE(solicited_only_wakes_for_marked_messages_and_errors) {
    CONNECT(.with_channel = true);
    ON(B) {
        for (int i = 0; i < 3; i++) RECEIVE();
        OK(ibv_req_notify_cq(recv_cq, 1));
    }
    ON(A) DO(SUCCESS, .length = 0);
    ON(B) expect_unreadable(channel->fd);
    ON(A) DO(SUCCESS, .length = 0, .flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED);
    ON(B) {
        expect_cq_event(&recv_cq);
        RECEIVED(SUCCESS), RECEIVED(SUCCESS);
        OK(ibv_req_notify_cq(recv_cq, 1));
        expect_unreadable(channel->fd);
        force_state(IBV_QPS_ERR);
        expect_cq_event(&recv_cq);
    }
}

CASE(sleeping_on_events_never_misses_a_message) {
    CONNECT(.with_channel = true);
    RECEIVE();
    OK(ibv_req_notify_cq(recv_cq, 0));
    ON(A) DO(SUCCESS, .length = 0);
    for (int round = 0; round < 1000; round++) {
        expect_cq_event(&recv_cq);
        RECEIVED(SUCCESS);
        OK(ibv_req_notify_cq(recv_cq, 0));
        RECEIVE();
        DO(SUCCESS, .length = 0);
    }
}

CASE(event_descriptors_honour_nonblocking) {
    MAKE(.with_channel = true);
    OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
    OK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK));
    CHECK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}) == -1 && errno == EAGAIN);
    CHECK(ibv_get_async_event(context, &(struct ibv_async_event){}) == -1 && errno == EAGAIN);
}

static void raise_cq_event(void) {
    RECEIVE();
    OK(ibv_req_notify_cq(recv_cq, 0));
    force_state(IBV_QPS_ERR);
    wait_readable(channel->fd);
}

CASE(destroying_an_object_withdraws_its_unread_events) {
    CONNECT(.with_channel = true);
    raise_cq_event();
    OK(ibv_destroy_qp(qp));
    OK(ibv_destroy_cq(recv_cq));
    expect_unreadable(channel->fd);

    CONNECT(.with_srq = true);
    force_state(IBV_QPS_ERR);
    wait_readable(context->async_fd);
    OK(ibv_destroy_qp(qp));
    expect_unreadable(context->async_fd);
}

static void *destroy_recv_cq(void *unused) {
    OK(ibv_destroy_cq(recv_cq));
    return NULL;
}

CASE(destroying_a_cq_waits_for_acknowledgements) {
    CONNECT(.with_channel = true);
    raise_cq_event();
    OK(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}));
    OK(ibv_destroy_qp(qp));
    pthread_t destroyer;
    OK(pthread_create(&destroyer, NULL, destroy_recv_cq, NULL));
    expect_unreadable(channel->fd);
    CHECK_EQUAL(pthread_tryjoin_np(destroyer, NULL), EBUSY);
    ibv_ack_cq_events(recv_cq, 1);
    OK(pthread_join(destroyer, NULL));
}

CASE(an_overflowing_cq_raises_an_event_and_fails_its_qp) {
    CONNECT(.cq_depth = me == A ? 4 : 256);
    ON(A) {
        for (int i = 0; i <= send_cq->cqe; i++) POST(.opcode = IBV_WR_RDMA_WRITE, .length = 0);
        CHECK(EVENT(CQ_ERR).element.cq == send_cq);
        CHECK(EVENT(QP_FATAL).element.qp == qp);
        EXPECT_STATE(ERR);
        CHECK_EQUAL(send_cq->async_events_completed, 1);
    }
}

CASE(resizing_a_cq_keeps_its_completions) {
    CONNECT(.cq_depth = 8);
    force_state(IBV_QPS_ERR);
    for (int i = 0; i < 8; i++) RECEIVE(.id = i);
    CHECK_EQUAL(ibv_resize_cq(recv_cq, 2), EINVAL);
    CHECK_EQUAL(ibv_resize_cq(recv_cq, query_device().max_cqe + 1), EINVAL);
    OK(ibv_resize_cq(recv_cq, 40));
    CHECK(recv_cq->cqe >= 40);
    for (int i = 8; i < 40; i++) RECEIVE(.id = i);
    for (int i = 0; i < 40; i++) CHECK_EQUAL(RECEIVED(WR_FLUSH_ERR).wr_id, i);
}
