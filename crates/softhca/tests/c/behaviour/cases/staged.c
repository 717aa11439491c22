/* Cases whose test sets the scene, or steps in. */
#include "../case.h"

/* Only a requester that copies by itself can finish while its peer is stopped. */
CASE(the_fast_path_is_open) {
    CONNECT();
    expect_connection_works();
    ON(A) {
        stop_peer();
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 8 * KIB, .length = 8 * KIB,
           .remote_offset = 8 * KIB);
        OK(kill(peer.pid, SIGCONT));
    }
    ON(B) EXPECT_COPY(8 * KIB, 8 * KIB, 8 * KIB);
}

CASE(the_daemon_dies) {
    CONNECT();
    expect_connection_works();
    RECEIVE();
    ON(A) puts("ready");
    EVENT(DEVICE_FATAL);
    RECEIVED(WR_FLUSH_ERR);
    EXPECT_STATE(ERR);
    REFUSED(ibv_alloc_pd(context), EIO);
    CHECK(ibv_open_device(context->device) == NULL);
    close_endpoint();
}

/* The test puts A in a control group, and links that as "cgroup". */
static void set_frozen(bool frozen) {
    int file = open("cgroup/cgroup.freeze", O_WRONLY);
    CHECK_EQUAL(write(file, frozen ? "1" : "0", 1), 1);
    close(file);
    char events[100] = "";
    while (!strstr(events, frozen ? "frozen 1" : "frozen 0")) {
        file = open("cgroup/cgroup.events", O_RDONLY);
        CHECK(read(file, events, sizeof events - 1) > 0);
        close(file);
        relax();
    }
}

CASE(a_frozen_writer_blocks_no_verb_and_changes_nothing_later) {
    const size_t lengths[] = {8, 20 * KIB, 200 * KIB, 3 * MIB};
    ON(A) await_test();
    for (int round = 0; round < 32; round++) {
        size_t length = lengths[round % 4];
        bool destroys_qp = round / 4 % 2;
        CONNECT(.size = length, .timeout = 12, .retries = 1);
        ON(A) {
            CHECK_EQUAL(write_until_failure(length, round < 24 ? 1 : 8),
                        destroys_qp ? IBV_WC_RETRY_EXC_ERR : IBV_WC_REM_ACCESS_ERR);
        } else {
            struct ibv_mr *unrelated = MADE(ibv_reg_mr(pd, &length, sizeof length, FULL_ACCESS));
            await_write();
            usleep(random() % 3000);
            set_frozen(true);
            OK(ibv_dereg_mr(unrelated));
            OK(destroys_qp ? ibv_destroy_qp(qp) : ibv_dereg_mr(mr));
            seal(0, length);
            set_frozen(false);
        }
        meet();
    }
}

/* The test takes A's LID out of a switch's table. B calls no verb all the while. */
CASE(the_way_back_is_removed) {
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    CONNECT(.timeout = 14, .retries = 1);
    struct ibv_qp *qps[] = {qp, make_qp()};
    connect_qp(qps[1]);
    ON(A) {
        for (int i = 0; i < 80; i++) qp = qps[i % 2], DO(SUCCESS, .opcode = opcodes[i % 2]);
        await_test();
        for (int i = 0; i < 2; i++) qp = qps[i], DO(RETRY_EXC_ERR, .opcode = opcodes[i]);
    }
    ON(B) EXPECT_COPY(0, 8, 0);
}

/* The test counts the reads that were let through. */
CASE(ucx_fences_with_a_key_that_nobody_gave_it) {
    CONNECT();
    peer.address = 0;
    ON(A) {
        DO(SUCCESS, .opcode = IBV_WR_RDMA_READ, .rkey = 0xff);
        EXPECT_WORD(0, 0);
        DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_READ, .rkey = 0xff, .length = 9);
    }
}

/* The test has put a mistake in the environment. */
CASE(the_device_does_not_open) {
    REFUSED(ibv_open_device(MADE(ibv_get_device_list(NULL))[0]), EINVAL);
}
