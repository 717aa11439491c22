/*
 * echo rc|ud GID_INDEX PKEY_INDEX NAME PEER [first]
 *
 * Two of these meet through the files NAME and PEER. The first sends a pattern, the other checks
 * it and sends it back, and the first checks it again. A GID index of -1 addresses by LID alone.
 */
#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GRH = 40, QKEY = 7, RC_LENGTH = 1 << 20, UD_LENGTH = 4096 };

struct address {
    union ibv_gid gid;
    uint32_t qpn;
    uint16_t lid;
};

static uint8_t pattern[RC_LENGTH], landing[GRH + RC_LENGTH];

static void publish(const char *name, const char *step, const struct address *address)
{
    char path[256], draft[256];
    snprintf(path, sizeof path, "%s.%s", name, step);
    snprintf(draft, sizeof draft, "%s.draft", name);
    FILE *file = fopen(draft, "w");
    assert(file && fwrite(address, sizeof *address, 1, file) == 1 && fclose(file) == 0);
    assert(rename(draft, path) == 0);
}

static struct address await(const char *name, const char *step)
{
    char path[256];
    snprintf(path, sizeof path, "%s.%s", name, step);
    FILE *file;
    while (!(file = fopen(path, "r")))
        usleep(1000);
    struct address address;
    assert(fread(&address, sizeof address, 1, file) == 1);
    fclose(file);
    unlink(path);
    return address;
}

static struct ibv_wc complete(struct ibv_cq *cq)
{
    struct ibv_wc completion;
    while (ibv_poll_cq(cq, 1, &completion) == 0)
        usleep(100);
    if (completion.status != IBV_WC_SUCCESS) {
        puts(ibv_wc_status_str(completion.status));
        exit(1);
    }
    return completion;
}

static void connect_qp(struct ibv_qp *qp, int pkey_index, struct ibv_ah_attr way, uint32_t peer)
{
    int reliable = qp->qp_type == IBV_QPT_RC;
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .pkey_index = pkey_index, .qkey = QKEY,
        .ah_attr = way, .dest_qp_num = peer, .path_mtu = IBV_MTU_4096, .min_rnr_timer = 12,
        .timeout = 12, .retry_cnt = 7, .rnr_retry = 7,
    };
    int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (reliable ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    int receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    assert(ibv_modify_qp(qp, &attr, IBV_QP_STATE | init) == 0);
    attr.qp_state = IBV_QPS_RTR;
    assert(ibv_modify_qp(qp, &attr, IBV_QP_STATE | (reliable ? receive : 0)) == 0);
    attr.qp_state = IBV_QPS_RTS;
    assert(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | (reliable ? send : 0)) == 0);
}

static void send_from(struct ibv_qp *qp, struct ibv_sge piece, struct ibv_ah *ah, uint32_t peer)
{
    struct ibv_send_wr *bad, request = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED,
        .wr.ud = {.ah = ah, .remote_qpn = peer, .remote_qkey = QKEY},
    };
    assert(ibv_post_send(qp, &request, &bad) == 0);
    complete(qp->send_cq);
}

int main(int argc, char **argv)
{
    int reliable = strcmp(argv[1], "rc") == 0, gid_index = atoi(argv[2]), first = argc > 6;
    uint32_t length = reliable ? RC_LENGTH : UD_LENGTH, skip = reliable ? 0 : GRH;
    for (uint32_t i = 0; i < length; i++)
        pattern[i] = i * 2654435761u >> 24;

    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *source = ibv_reg_mr(pd, pattern, sizeof pattern, 0);
    struct ibv_mr *target = ibv_reg_mr(pd, landing, sizeof landing, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = ibv_create_cq(context, 1, NULL, NULL, 0),
        .recv_cq = ibv_create_cq(context, 1, NULL, NULL, 0),
        .cap = {1, 1, 1, 1}, .qp_type = reliable ? IBV_QPT_RC : IBV_QPT_UD,
    });
    struct ibv_port_attr port;
    assert(source && target && qp && ibv_query_port(context, 1, &port) == 0);
    struct address own = {.qpn = qp->qp_num, .lid = port.lid};
    assert(gid_index < 0 || ibv_query_gid(context, 1, gid_index, &own.gid) == 0);
    publish(argv[4], "address", &own);
    struct address peer = await(argv[5], "address");

    struct ibv_ah_attr way = {
        .port_num = 1, .dlid = peer.lid, .is_global = gid_index >= 0,
        .grh = {.dgid = peer.gid, .sgid_index = gid_index < 0 ? 0 : gid_index, .hop_limit = 1},
    };
    connect_qp(qp, atoi(argv[3]), way, peer.qpn);
    struct ibv_sge room = {(uintptr_t)landing, skip + length, target->lkey};
    struct ibv_recv_wr *bad, receive = {.sg_list = &room, .num_sge = 1};
    assert(ibv_post_recv(qp, &receive, &bad) == 0);
    publish(argv[4], "ready", &own);
    await(argv[5], "ready");

    if (first) {
        struct ibv_sge piece = {(uintptr_t)pattern, length, source->lkey};
        send_from(qp, piece, reliable ? NULL : ibv_create_ah(pd, &way), peer.qpn);
    }
    struct ibv_wc arrival = complete(qp->recv_cq);
    assert(arrival.byte_len == skip + length && memcmp(landing + skip, pattern, length) == 0);
    struct ibv_grh *grh = (struct ibv_grh *)landing;
    if (!first) {
        struct ibv_sge piece = {(uintptr_t)landing + skip, length, target->lkey};
        struct ibv_ah *back = reliable ? NULL : ibv_create_ah_from_wc(pd, &arrival, grh, 1);
        send_from(qp, piece, back, peer.qpn);
    }
    char gid[INET6_ADDRSTRLEN] = "none";
    if (!reliable && arrival.wc_flags & IBV_WC_GRH)
        inet_ntop(AF_INET6, &grh->sgid, gid, sizeof gid);
    printf("port lid %#x, source lid %#x, source gid %s\n", port.lid, arrival.slid, gid);
    publish(argv[4], "done", &own);
    await(argv[5], "done");
}
