/* Many processes, all alive at once, that send each other checked messages over RC.
 *
 *   ranks all-to-all|star COUNT BYTES [COMMAND...]
 *
 * In a star, rank 0 talks to all others. Each shell command runs after a round of messages, while
 * the ranks are alive. A rank that cannot open the device for want of descriptors takes no part,
 * so the caller should read how many did. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (printf("rank %d failed: %s: %m\n", rank, #condition), exit(1)))

static int rank = -1, count;
static size_t words;
static bool is_star;

/* These are shared by all ranks. `qpns` has a row for each. */
static pthread_barrier_t *barrier;
static bool *has_device;
static uint32_t *qpns;

static struct ibv_context *context;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
/* Each peer's message is the part of the outbox that starts at its rank. */
static uint64_t *outbox;
static struct peer {
    int rank;
    struct ibv_qp *qp;
    uint64_t *inbox;
} *peers;
static int peer_count;

static void *map(size_t size, int sharing) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void meet(void) {
    pthread_barrier_wait(barrier);
}

static uint64_t word(int sender, int round, size_t index) {
    return ((uint64_t)sender << 48 | (uint64_t)round << 40 | (index + 1)) * 0x9e3779b97f4a7c15;
}

static void open_device(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    context = devices ? ibv_open_device(devices[0]) : NULL;
    has_device[rank] = context != NULL;
    CHECK(context || errno == EMFILE);
}

static void create_qps(void) {
    CHECK(peers = calloc(count, sizeof *peers));
    for (int other = 0; other < count; other++)
        if (other != rank && has_device[other] && (!is_star || rank == 0 || other == 0))
            peers[peer_count++].rank = other;

    size_t size = (count + (1 + peer_count) * words) * sizeof *outbox;
    struct ibv_pd *pd = ibv_alloc_pd(context);
    outbox = map(size, MAP_PRIVATE);
    CHECK(pd && (mr = ibv_reg_mr(pd, outbox, size, IBV_ACCESS_LOCAL_WRITE)));
    CHECK(cq = ibv_create_cq(context, 2 * peer_count + 1, NULL, NULL, 0));
    for (int i = 0; i < peer_count; i++) {
        struct ibv_qp_init_attr attr = {.send_cq = cq,
                                        .recv_cq = cq,
                                        .cap = {1, 1, 1, 1},
                                        .qp_type = IBV_QPT_RC,
                                        .sq_sig_all = 1};
        CHECK(peers[i].qp = ibv_create_qp(pd, &attr));
        peers[i].inbox = outbox + count + (1 + i) * words;
        qpns[rank * count + peers[i].rank] = peers[i].qp->qp_num;
    }
}

static void connect_to(struct peer *peer) {
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
    };
    struct ibv_qp_attr attr = {.port_num = 1,
                               .path_mtu = IBV_MTU_4096,
                               .dest_qp_num = qpns[peer->rank * count + rank],
                               .ah_attr = {.grh.hop_limit = 1, .is_global = 1, .port_num = 1},
                               .min_rnr_timer = 12,
                               .timeout = 14,
                               .retry_cnt = 7};
    CHECK(!ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid));
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        CHECK(!(errno = ibv_modify_qp(peer->qp, &attr, IBV_QP_STATE | masks[attr.qp_state])));
}

static struct ibv_sge message_at(uint64_t *start) {
    return (struct ibv_sge){(uintptr_t)start, words * sizeof *start, mr->lkey};
}

static void await_completions(int left) {
    while (left) {
        struct ibv_wc wc;
        int found = ibv_poll_cq(cq, 1, &wc);
        CHECK(found >= 0);
        if (found && wc.status)
            printf("rank %d: %s\n", rank, ibv_wc_status_str(wc.status)), exit(1);
        if (!found) usleep(10 * count);
        left -= found;
    }
}

static void exchange_messages(int round) {
    for (size_t i = 0; outbox && i < count + words; i++) outbox[i] = word(rank, round, i);
    for (struct peer *peer = peers; peer < peers + peer_count; peer++) {
        struct ibv_sge sge = message_at(peer->inbox);
        struct ibv_recv_wr *bad, request = {.sg_list = &sge, .num_sge = 1};
        CHECK(!ibv_post_recv(peer->qp, &request, &bad));
    }
    meet();
    for (struct peer *peer = peers; peer < peers + peer_count; peer++) {
        struct ibv_sge sge = message_at(outbox + peer->rank);
        struct ibv_send_wr *bad, request = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
        CHECK(!ibv_post_send(peer->qp, &request, &bad));
    }
    await_completions(2 * peer_count);
    for (struct peer *peer = peers; peer < peers + peer_count; peer++)
        for (size_t i = 0; i < words; i++)
            CHECK(peer->inbox[i] == word(peer->rank, round, rank + i));
    meet();
}

static void be_a_rank(char **commands, int command_count) {
    /* Rank 0 goes first, so that a star is sure of its centre. */
    if (rank == 0) open_device();
    meet();
    if (rank != 0) open_device();
    meet();
    if (context) create_qps();
    meet();
    for (int i = 0; i < peer_count; i++) connect_to(&peers[i]);
    for (int round = 0; round == 0 || round < command_count; round++) {
        exchange_messages(round);
        if (rank == 0 && command_count) CHECK(system(commands[round]) == 0);
        meet();
    }
    if (rank == 0) printf("%d ranks took part\n", peer_count + 1);
}

int main(int argc, char **argv) {
    CHECK(argc >= 4);
    is_star = strcmp(argv[1], "star") == 0;
    count = atoi(argv[2]);
    words = atol(argv[3]) / sizeof *outbox;
    barrier = map(sizeof *barrier, MAP_SHARED);
    has_device = map(count * sizeof *has_device, MAP_SHARED);
    qpns = map(count * count * sizeof *qpns, MAP_SHARED);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    CHECK(!pthread_barrier_init(barrier, &shared, count));

    for (rank = 0; rank < count; rank++) {
        pid_t child = fork();
        CHECK(child >= 0);
        if (child > 0) continue;
        /* The first failure ends the parent, and so all the rest. */
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        be_a_rank(argv + 4, argc - 4);
        return 0;
    }
    for (int status; wait(&status) > 0;)
        if (status != 0) return printf("a rank ended with wait status %#x\n", status), 1;
}
