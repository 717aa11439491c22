/* Clean-up verbs in a signal handler that has interrupted another verb. */
#include "../case.h"

static void clean_up_and_exit(int signal) {
    force_state(IBV_QPS_ERR);
    close_endpoint();
    _exit(0);
}

static const struct loop {
    enum ibv_wr_opcode opcode;
    size_t length; /* 0 if it only polls */
    bool peer_writes;
} LOOPS[] = {
    {.length = 0},          {.length = 0, .peer_writes = true},
    {IBV_WR_RDMA_WRITE, 8}, {IBV_WR_RDMA_READ, 200 * KIB},
    {IBV_WR_SEND, 3000},
};

/* It never yields, so that the signal finds it inside a verb. */
static void loop_until_interrupted(struct loop loop) {
    signal(SIGUSR1, clean_up_and_exit);
    signal_within(SIGUSR1, 3000000);
    for (;;) {
        if (setup.to_self) RECEIVE(.offset = loop.length, .length = loop.length);
        if (loop.length) POST(.opcode = loop.opcode, .length = loop.length);
        struct ibv_wc wc;
        while (ibv_poll_cq(send_cq, 1, &wc) == 0) continue;
        CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
        if (setup.to_self) RECEIVED(SUCCESS);
    }
}

CASE_FOR(LOOPS, every_object_can_be_destroyed) {
    for (int round = 0; round < 20; round++) {
        srandom(round);
        pid_t child = me == A ? fork_helper() : 0;
        if (child == 0) {
            CONNECT(.timeout = 11, .retries = 1, .to_self = row.opcode == IBV_WR_SEND);
            if (me == A) loop_until_interrupted(row);
            if (row.peer_writes) write_until_failure(3000, 16);
        } else {
            expect_child_succeeds(child);
        }
        ON(B) close_endpoint(), expect_anything(0, 8);
    }
}

static struct ibv_mr *_Atomic doomed;

static void deregister(int signal) {
    OK(ibv_dereg_mr(doomed));
    doomed = NULL;
}

CASE(a_region_is_gone_once_the_handler_returns_and_other_traffic_goes_on) {
    CONNECT();
    signal(SIGUSR1, deregister);
    struct ibv_cq *cq = make_cq(NULL);
    struct stream *stream = start_stream(cq, cq, NULL);
    /* B keeps to one thread, which the signal must then interrupt. */
    struct server *server = me == A ? start_server(&cq, 1) : NULL;
    for (int round = 0; round < 30; round++) {
        uint32_t rkey = 0;
        ON(B) rkey = (doomed = MADE(ibv_reg_mr(pd, buffer, 8, FULL_ACCESS)))->rkey;
        SHARE(B, rkey);
        ON(A) DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .rkey = rkey);
        ON(B) {
            signal_within(SIGUSR1, 1000000);
            while (doomed) serve(cq);
        }
        ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .offset = 100, .rkey = rkey);
        ON(B) EXPECT_COPY(0, 8, 0), await_messages(stream, 20, cq);
        reconnect();
    }
    finish_stream(stream, server ? NULL : cq);
    if (server) stop_server(server);
}
