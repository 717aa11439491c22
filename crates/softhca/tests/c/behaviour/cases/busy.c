/* A request to a live peer on the same host never times out, however long it has to queue. */
#include "../case.h"

/* Each QP's bytes begin this much later than its neighbour's. */
#define STEP 64

static const struct {
    enum ibv_wr_opcode opcode;
    size_t qps, length;
    bool both_ways;
} LOADS[] = {
    {IBV_WR_RDMA_READ, 4000, 200 * KIB, false}, {IBV_WR_RDMA_READ, 1000, 512 * KIB + 1, true},
    {IBV_WR_RDMA_READ, 60, 9 * MIB, true},      {IBV_WR_RDMA_WRITE, 2000, 300 * KIB, false},
    {IBV_WR_RDMA_WRITE, 3000, 100 * KIB, true}, {IBV_WR_SEND, 1000, MIB, false},
    {IBV_WR_SEND, 3000, 130 * KIB, true},
};

static atomic_bool calm;

static void *spin(void *unused) {
    while (!calm) continue;
    return NULL;
}

CASE_FOR(LOADS, only_the_request_whose_peer_has_gone_times_out) {
    const size_t span = row.length + (row.qps - 1) * STEP;
    const bool reads = row.opcode == IBV_WR_RDMA_READ, sends = row.opcode == IBV_WR_SEND;
    const bool asks = me == A || row.both_ways, answers = me == B || row.both_ways;
    CONNECT(.size = 2 * span, .cq_depth = row.qps + 1, .depth = 2, .timeout = 6, .retries = 1);
    struct ibv_qp *forsaken = qp, *qps[row.qps];
    for (size_t i = 0; i < row.qps; i++) {
        connect_qp(qp = qps[i] = make_qp());
        if (sends) RECEIVE(.offset = span + i * STEP, .length = row.length);
    }
    ON(B) OK(ibv_destroy_qp(forsaken));

    meet();
    pthread_t spinner = start_thread(spin, NULL);
    for (size_t i = 0; asks && i < row.qps; i++) {
        size_t from = i * STEP, to = span + from;
        qp = qps[i];
        POST(.opcode = row.opcode, .length = row.length, .offset = reads ? to : from,
             .remote_offset = reads ? from : to);
    }
    if (me == A) {
        qp = forsaken;
        POST(.opcode = row.opcode, .id = IBV_WC_RETRY_EXC_ERR);
    }
    /* A request's id is the status that it should end in. */
    for (size_t due = asks * row.qps + (me == A); due; due--) {
        struct ibv_wc wc = next_completion(send_cq);
        CHECK_EQUAL(wc.status, wc.wr_id);
    }
    for (size_t i = 0; sends && answers && i < row.qps; i++)
        CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, row.length);
    meet();
    calm = true;
    OK(pthread_join(spinner, NULL));
    if (reads ? asks : answers) EXPECT_COPY(span, span, 0);
}
