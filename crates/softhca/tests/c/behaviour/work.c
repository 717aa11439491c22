#include "case.h"

/* How long to watch for something that must not happen. */
#define MOMENT_MS 10

struct ibv_sge piece(size_t offset, size_t length) {
    return (struct ibv_sge){(uintptr_t)buffer + offset, length, mr->lkey};
}

int post(struct work work) {
    struct ibv_sge only = {(uintptr_t)buffer + work.offset, work.length, work.lkey};
    struct ibv_send_wr *bad = NULL, request = {.wr_id = work.id,
                                               .sg_list = work.list ?: &only,
                                               .num_sge = work.list ? work.count : 1,
                                               .opcode = work.opcode,
                                               .send_flags = work.flags,
                                               .imm_data = work.immediate,
                                               .qp_type.xrc.remote_srqn = work.srqn};
    uint64_t target = peer.address + work.remote_offset;
    if (qp->qp_type == IBV_QPT_UD)
        request.wr.ud = (typeof(request.wr.ud)){ah, peer.qpn, work.qkey};
    else if (work.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || work.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        request.wr.atomic =
            (typeof(request.wr.atomic)){target, work.compare_add, work.swap, work.rkey};
    else
        request.wr.rdma = (typeof(request.wr.rdma)){target, work.rkey};
    int result = ibv_post_send(qp, &request, &bad);
    CHECK(result == 0 || bad == &request);
    return result;
}

int post_receive(struct work work) {
    struct ibv_sge only = {(uintptr_t)buffer + work.offset, work.length, work.lkey};
    struct ibv_recv_wr *bad = NULL, request = {.wr_id = work.id,
                                               .sg_list = work.list ?: &only,
                                               .num_sge = work.list ? work.count : 1};
    int result = srq ? ibv_post_srq_recv(srq, &request, &bad) : ibv_post_recv(qp, &request, &bad);
    CHECK(result == 0 || bad == &request);
    return result;
}

struct ibv_wc next_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int polled;
    while ((polled = ibv_poll_cq(cq, 1, &wc)) == 0) relax();
    CHECK_EQUAL(polled, 1);
    return wc;
}

struct ibv_wc expect_completion(struct ibv_cq *cq, enum ibv_wc_status status) {
    struct ibv_wc wc = next_completion(cq);
    if (wc.status != status)
        FAIL("request %lu ended in \"%s\", not \"%s\"", wc.wr_id, ibv_wc_status_str(wc.status),
             ibv_wc_status_str(status));
    return wc;
}

void expect_no_completion(struct ibv_cq *cq) {
    usleep(MOMENT_MS * 1000);
    CHECK_EQUAL(ibv_poll_cq(cq, 1, &(struct ibv_wc){}), 0);
}

void expect_unreadable(int fd) {
    CHECK_EQUAL(poll(&(struct pollfd){fd, POLLIN}, 1, MOMENT_MS), 0);
}

void wait_readable(int fd) {
    CHECK_EQUAL(poll(&(struct pollfd){fd, POLLIN}, 1, 20000), 1);
}

struct ibv_async_event expect_event(enum ibv_event_type type) {
    struct ibv_async_event event;
    wait_readable(context->async_fd);
    OK(ibv_get_async_event(context, &event));
    ibv_ack_async_event(&event);
    if (event.event_type != type)
        FAIL("the event is \"%s\", not \"%s\"", ibv_event_type_str(event.event_type),
             ibv_event_type_str(type));
    return event;
}

void expect_connection_works(void) {
    int line = case_line;
    ON(B) RECEIVE(.length = 100);
    ON(A) {
        DO(SUCCESS, .offset = 4500, .length = 100);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 1, .length = 1500, .remote_offset = 200);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_READ, .offset = 2000, .length = 1500,
           .remote_offset = 4500);
        EXPECT_COPY(2000, 1500, 4500);
    }
    ON(B) {
        RECEIVED(SUCCESS);
        EXPECT_COPY(0, 100, 4500);
        EXPECT_COPY(200, 1500, 1);
    }
    case_line = line;
}

enum ibv_wc_status write_until_failure(size_t length, int depth) {
    enum ibv_wc_status status;
    for (int i = 1; i < depth; i++) POST(.opcode = IBV_WR_RDMA_WRITE, .length = length);
    do POST(.opcode = IBV_WR_RDMA_WRITE, .length = length);
    while ((status = next_completion(send_cq).status) == IBV_WC_SUCCESS);
    for (int i = 1; i < depth; i++) SENT(WR_FLUSH_ERR);
    return status;
}

void await_write(void) {
    while (*(volatile uint8_t *)buffer != pattern(OTHER, 0)) relax();
}
