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
