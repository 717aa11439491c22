/* Moves checked data over RC by every operation, on any RoCE device: softhca's or Linux's.
 *
 *   transfer [-q QPS] [-n ROUNDS] [-s BYTES] [-f FLOW_LABEL] [-p] OWN_ADDRESS PORT [SERVER]
 *
 * With -p, it stops itself after the first round.
 * The client acts on all QPs at once. Both ends print failures and asynchronous events. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("failed: %s: %m\n", #condition), exit(1)))
#define ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define TRAFFIC_CLASS 0x68
#define HOP_LIMIT 17

/* Each QP has a word for atomics, then two buffers. */
enum part { WORD, OUTGOING, INCOMING };

struct card {
    union ibv_gid gid;
    uint64_t address;
    uint32_t rkey, qpn, mtu;
};

static int count = 1, rounds = 10, size = 100001, flow_label, pauses, channel;
static struct ibv_context *context;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static struct ibv_qp **qps;
static struct card peer;

static size_t offset(int qp, enum part part) {
    size_t buffer = (size + 7) & ~7;
    return qp * (8 + 2 * buffer) + (part == WORD ? 0 : 8 + (part - 1) * buffer);
}

static uint8_t *at(int qp, enum part part) {
    return (uint8_t *)mr->addr + offset(qp, part);
}

static uint8_t pattern(int qp, int round, int index) {
    return index + index / 251 + 7 * qp + 13 * round;
}

static void expect_pattern(enum part part, int round) {
    for (int qp = 0; qp < count; qp++)
        for (int i = 0; i < size; i++) CHECK(at(qp, part)[i] == pattern(qp, round, i));
}

static void swap(void *mine, void *theirs, size_t length) {
    CHECK(write(channel, mine, length) == length);
    CHECK(recv(channel, theirs, length, MSG_WAITALL) == length);
}

static void meet(void) {
    char byte = 0;
    swap(&byte, &byte, 1);
}

static void open_channel(const char *own, const char *port, const char *server) {
    struct addrinfo *found;
    CHECK(!getaddrinfo(server ? server : own, port, NULL, &found));
    channel = socket(found->ai_family, SOCK_STREAM, 0);
    if (server) return CHECK(!connect(channel, found->ai_addr, found->ai_addrlen));
    setsockopt(channel, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    CHECK(!bind(channel, found->ai_addr, found->ai_addrlen) && !listen(channel, 1));
    channel = accept(channel, NULL, NULL);
}

static int find_gid(const char *address, union ibv_gid *gid) {
    uint8_t wanted[16] = {[10] = 0xff, 0xff};
    CHECK(inet_pton(AF_INET, address, wanted + 12) || inet_pton(AF_INET6, address, wanted));
    for (int index = 0;; index++) {
        CHECK(!ibv_query_gid(context, 1, index, gid));
        if (!memcmp(gid, wanted, 16)) return index;
    }
}

static struct ibv_qp *connect_qp(const char *address) {
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {2, 2, 1, 1}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(mr->pd, &init);
    struct ibv_port_attr port;
    CHECK(qp && !ibv_query_port(context, 1, &port));
    struct card self = {{}, (uintptr_t)mr->addr, mr->rkey, qp->qp_num, port.active_mtu};
    int index = find_gid(address, &self.gid);
    swap(&self, &peer, sizeof self);
    printf("QP %u is connected to %u\n", self.qpn, peer.qpn);

    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = ACCESS, .path_mtu = self.mtu, .dest_qp_num = peer.qpn,
        .rq_psn = 0xffff00, .sq_psn = 0xffff00, .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12, .timeout = 15, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {{peer.gid, flow_label, index, HOP_LIMIT, TRAFFIC_CLASS}, .is_global = 1, .port_num = 1},
    };
    int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
    return qp;
}

static void print_events(void) {
    struct ibv_async_event event;
    while (!ibv_get_async_event(context, &event)) {
        printf("event: %s\n", ibv_event_type_str(event.event_type));
        ibv_ack_async_event(&event);
        if (event.event_type == IBV_EVENT_CQ_ERR) _exit(1);
    }
}

static void await_completions(void) {
    for (int left = count; left;) {
        struct ibv_wc wc;
        int found = ibv_poll_cq(cq, 1, &wc);
        CHECK(found >= 0);
        if (found && wc.status) printf("completion: %s\n", ibv_wc_status_str(wc.status)), exit(1);
        if (!found) print_events(), usleep(10);
        left -= found;
    }
}

static void on_every_qp(enum ibv_wr_opcode opcode, enum part local, uint64_t first, uint64_t second) {
    for (int qp = 0; qp < count; qp++) {
        struct ibv_sge sge = {(uintptr_t)at(qp, local), local == WORD ? 8 : size, mr->lkey};
        struct ibv_send_wr *bad, wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
        if (local == WORD)
            wr.wr.atomic = (typeof(wr.wr.atomic)){peer.address + offset(qp, WORD), first, second, peer.rkey};
        else
            wr.wr.rdma = (typeof(wr.wr.rdma)){peer.address + offset(qp, OUTGOING), peer.rkey};
        CHECK(!ibv_post_send(qps[qp], &wr, &bad));
    }
    await_completions();
}

static void expect_words(uint64_t value) {
    for (int qp = 0; qp < count; qp++) CHECK(*(uint64_t *)at(qp, WORD) == value);
}

/* Each round raises the server's words by this, in two steps that carry between their halves. */
static const uint64_t ADDED = 0x1ffffffff, STEP = 0x300000003;

static void act(int round) {
    for (int qp = 0; qp < count; qp++)
        for (int i = 0; i < size; i++) at(qp, OUTGOING)[i] = pattern(qp, round, i);
    on_every_qp(IBV_WR_RDMA_WRITE, OUTGOING, 0, 0);
    on_every_qp(IBV_WR_RDMA_READ, INCOMING, 0, 0);
    expect_pattern(INCOMING, round);
    on_every_qp(IBV_WR_ATOMIC_FETCH_AND_ADD, WORD, ADDED, 0);
    expect_words(round * STEP);
    on_every_qp(IBV_WR_ATOMIC_CMP_AND_SWP, WORD, round * STEP + ADDED, (round + 1) * STEP);
    expect_words(round * STEP + ADDED);
    on_every_qp(IBV_WR_SEND, OUTGOING, 0, 0);
}

static void serve(int round) {
    for (int qp = 0; qp < count; qp++) {
        struct ibv_sge sge = {(uintptr_t)at(qp, INCOMING), size, mr->lkey};
        struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
        CHECK(!ibv_post_recv(qps[qp], &wr, &bad));
    }
    await_completions();
    expect_pattern(OUTGOING, round);
    expect_pattern(INCOMING, round);
    expect_words((round + 1) * STEP);
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    for (int flag; (flag = getopt(argc, argv, "q:n:s:f:p")) > 0;)
        if (flag == 'p') pauses = 1;
        else *(flag == 'q' ? &count : flag == 'n' ? &rounds : flag == 's' ? &size : &flow_label) = strtol(optarg, NULL, 0);
    const char *own = argv[optind], *server = argv[optind + 2];

    CHECK(context = ibv_open_device(ibv_get_device_list(NULL)[0]));
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    atexit(print_events);
    size_t length = offset(count, WORD);
    CHECK(mr = ibv_reg_mr(ibv_alloc_pd(context), calloc(length, 1), length, ACCESS | IBV_ACCESS_LOCAL_WRITE));
    CHECK(cq = ibv_create_cq(context, 2 * count, NULL, NULL, 0));
    open_channel(own, argv[optind + 1], server);
    setsockopt(channel, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    qps = calloc(count, sizeof *qps);
    for (int qp = 0; qp < count; qp++) qps[qp] = connect_qp(own);
    meet();
    for (int round = 0; round < rounds; round++) {
        (server ? act : serve)(round);
        meet();
        if (!round) puts("under way");
        if (!round && pauses) raise(SIGSTOP);
    }
    puts("verified");
    return 0;
}
