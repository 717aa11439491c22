/* Sends datagrams 0 to COUNT - 1 to itself, and prints those that arrive, in order of arrival.
 *
 *   numbered COUNT AWAITED
 *
 * Once AWAITED have come, it takes only what is there. The last line is the milliseconds spent. */
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define ROOM 512
#define QKEY 7

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int main(int argc, char **argv) {
    static struct {
        struct ibv_grh grh;
        int number;
    } inbox[ROOM];
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = ibv_reg_mr(pd, inbox, sizeof inbox, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_cq *cq = ibv_create_cq(context, ROOM, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {ROOM, ROOM, 1, 1, 4}, .qp_type = IBV_QPT_UD};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    struct ibv_qp_attr attr = {.port_num = 1, .qkey = QKEY, .ah_attr = {.is_global = 1, .port_num = 1}};
    int masks[] = {[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, [IBV_QPS_RTS] = IBV_QP_SQ_PSN};
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        assert(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
    assert(!ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid));
    struct ibv_ah *ah = ibv_create_ah(pd, &attr.ah_attr);

    for (int i = 0; i < ROOM; i++) {
        struct ibv_sge sge = {(uintptr_t)&inbox[i], sizeof *inbox, mr->lkey};
        struct ibv_recv_wr *bad, wr = {i, NULL, &sge, 1};
        assert(!ibv_post_recv(qp, &wr, &bad));
    }
    long start = milliseconds();
    for (int number = 0; number < atoi(argv[1]); number++) {
        struct ibv_sge sge = {(uintptr_t)&number, sizeof number};
        struct ibv_send_wr *bad, wr = {0, NULL, &sge, 1, IBV_WR_SEND, IBV_SEND_INLINE, .wr.ud = {ah, qp->qp_num, QKEY}};
        assert(!ibv_post_send(qp, &wr, &bad));
    }
    /* This takes in all that has been sent. */
    assert(!ibv_query_qp(qp, &attr, 0, &init));
    struct ibv_wc wc;
    for (int found, arrived = 0; (found = ibv_poll_cq(cq, 1, &wc)) || arrived < atoi(argv[2]); arrived += found)
        if (found) printf("%d\n", inbox[wc.wr_id].number);
    printf("%ld\n", milliseconds() - start);
    return 0;
}
