/* What perftest cannot ask for.
 *
 *     scale send|write|post SIZE COUNT SGES POOL THREADS QPS    messages a second, in millions
 *     scale register SIZE COUNT                                 microseconds for each region
 *     scale unmap COUNT REGIONS                                 nanoseconds to unmap another page
 *     scale connect COUNT                                       microseconds for each pair of QPs
 *     scale loop COUNT THREADS      messages a second, in millions, each thread sending to itself
 *     scale bounce COUNT            microseconds for a message between two CQs of one thread
 *     scale echo COUNT QPS          replies a second, in millions, from a thread with a CQ for each QP
 *     scale idle COUNT PEERS        nanoseconds for an empty poll
 *
 * In the first form, traffic goes to a child process. Buffers start at odd addresses, and walk
 * through POOL bytes, so that a large pool is never in the cache. `post` writes with ibv_wr_*. Each
 * thread has QPS pairs. In the last four forms, messages are sends of 8 bytes.
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NEED(value) ({ __auto_type got = (value); if (!got) err(1, #value); got; })
#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

enum { DEPTH = 128, MOST_SGES = 32 };

struct lane {
    pthread_t thread;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp **qps;
    struct ibv_sge outgoing, incoming; /* for short sends */
};

static struct ibv_pd *pd;
static struct ibv_mr *mr, peer_mr;
static const char *mode;
static size_t size, count, sges = 1, pool, threads, qps, peers, regions;

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void open_device(void)
{
    pd = NEED(ibv_alloc_pd(NEED(ibv_open_device(NEED(ibv_get_device_list(NULL))[0]))));
}

static void *map(size_t length)
{
    return mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static struct ibv_qp *create_qp(struct lane *lane)
{
    return NEED(ibv_create_qp_ex(pd->context, &(struct ibv_qp_init_attr_ex){
        .send_cq = lane->cq, .recv_cq = lane->cq, .srq = lane->srq, .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = DEPTH, .max_send_sge = sges}, .sq_sig_all = 1, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE}));
}

static void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
    static const int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC};
    static union ibv_gid gid;
    NEED(gid.global.interface_id || !ibv_query_gid(pd->context, 1, 0, &gid));
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = RIGHTS, .path_mtu = IBV_MTU_4096, .dest_qp_num = peer,
        .ah_attr = {.is_global = 1, .grh.dgid = gid, .port_num = 1},
        .timeout = 14, .retry_cnt = 7, .rnr_retry = 7, .min_rnr_timer = 12};
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]));
}

static struct lane create_lane(void)
{
    return (struct lane){
        .cq = NEED(ibv_create_cq(pd->context, 4 * DEPTH, NULL, NULL, 0)),
        .srq = NEED(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {4 * DEPTH, sges}}))};
}

static size_t offset_of(size_t message)
{
    return 1 + message * (size + 2) % pool;
}

static struct ibv_sge *describe(struct ibv_sge *list, size_t message)
{
    for (size_t i = 0; i < sges; i++)
        list[i] = (struct ibv_sge){(uintptr_t)mr->addr + offset_of(message) + i * (size / sges), size / sges, mr->lkey};
    return list;
}

static size_t reap(struct lane *lane)
{
    struct ibv_wc done[16];
    int found = ibv_poll_cq(lane->cq, 16, done);
    for (int i = 0; i < found; i++)
        NEED(done[i].status == IBV_WC_SUCCESS);
    return found;
}

static void *send_all(void *argument)
{
    struct lane *lane = argument;
    struct ibv_sge list[MOST_SGES];
    struct ibv_send_wr *bad, request = {.sg_list = list, .num_sge = sges, .wr.rdma.rkey = peer_mr.rkey};
    request.opcode = *mode == 's' ? IBV_WR_SEND : IBV_WR_RDMA_WRITE;
    for (size_t posted = 0, done = 0; done < count; done += reap(lane)) {
        for (; posted < count && posted - done < DEPTH; posted++) {
            struct ibv_qp *qp = lane->qps[posted % qps];
            describe(list, posted);
            request.wr.rdma.remote_addr = (uintptr_t)peer_mr.addr + offset_of(posted);
            if (*mode != 'p') {
                NEED(!ibv_post_send(qp, &request, &bad));
                continue;
            }
            struct ibv_qp_ex *builder = ibv_qp_to_qp_ex(qp);
            ibv_wr_start(builder);
            ibv_wr_rdma_write(builder, peer_mr.rkey, request.wr.rdma.remote_addr);
            ibv_wr_set_sge_list(builder, sges, list);
            NEED(!ibv_wr_complete(builder));
        }
    }
    return NULL;
}

static void *receive_all(void *argument)
{
    struct lane *lane = argument;
    struct ibv_sge list[MOST_SGES];
    struct ibv_recv_wr *bad, request = {.sg_list = list, .num_sge = sges};
    for (size_t posted = 0, done = 0; *mode == 's' && done < count; done += reap(lane))
        for (; posted - done < 4 * DEPTH; posted++) {
            describe(list, posted);
            NEED(!ibv_post_srq_recv(lane->srq, &request, &bad));
        }
    return NULL;
}

static void swap(int socket, const void *ours, void *theirs, size_t length)
{
    NEED(write(socket, ours, length) == (ssize_t)length);
    NEED(read(socket, theirs, length) == (ssize_t)length);
}

static void meet(int socket)
{
    char step = 0;
    swap(socket, &step, &step, 1);
}

/* Returns 1 in the parent and 0 in the child, and gives each its end of a socket. */
static int split(int *socket)
{
    int sockets[2];
    NEED(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t child = fork();
    NEED(child >= 0);
    int is_parent = child > 0;
    *socket = sockets[is_parent];
    close(sockets[!is_parent]);
    return is_parent;
}

static struct ibv_qp *connect_through(int socket, struct lane *lane)
{
    uint32_t peer;
    struct ibv_qp *qp = create_qp(lane);
    swap(socket, &qp->qp_num, &peer, sizeof peer);
    connect_qp(qp, peer);
    return qp;
}

/* Returns the seconds that the threads took. */
static double run_threads(struct lane *lanes, void *(*work)(void *))
{
    double start = seconds();
    for (size_t i = 0; i < threads; i++)
        NEED(!pthread_create(&lanes[i].thread, NULL, work, &lanes[i]));
    for (size_t i = 0; i < threads; i++)
        pthread_join(lanes[i].thread, NULL);
    return seconds() - start;
}

static double traffic(void)
{
    int socket, is_sender = split(&socket);
    open_device();
    mr = NEED(ibv_reg_mr(pd, memset(map(pool + size), 1, pool + size), pool + size, RIGHTS));
    swap(socket, mr, &peer_mr, sizeof *mr);
    struct lane lanes[threads];
    for (struct lane *lane = lanes; lane < lanes + threads; lane++) {
        *lane = create_lane();
        lane->qps = NEED(calloc(qps, sizeof *lane->qps));
        for (size_t i = 0; i < qps; i++)
            lane->qps[i] = connect_through(socket, lane);
    }
    meet(socket);
    double took = run_threads(lanes, is_sender ? send_all : receive_all);
    meet(socket);
    if (!is_sender)
        exit(0);
    wait(NULL);
    return threads * count / took / 1e6;
}

/* In both of these, everything exists at once before any of it goes. */
static double registration(void)
{
    open_device();
    char *memory = map(size);
    struct ibv_mr **all = NEED(calloc(count, sizeof *all));
    double start = seconds();
    for (size_t i = 0; i < count; i++)
        all[i] = NEED(ibv_reg_mr(pd, memory, size, RIGHTS));
    for (size_t i = 0; i < count; i++)
        NEED(!ibv_dereg_mr(all[i]));
    return (seconds() - start) / count * 1e6;
}

/* The pages that go are untouched, so the kernel has little to do, and lie between the regions. */
static double unmapping(void)
{
    enum { PAGE = 4096, AT_ONCE = 1000 };
    open_device();
    char *memory = map(2 * AT_ONCE * PAGE);
    for (size_t i = 0; i < regions; i++)
        NEED(ibv_reg_mr(pd, memory + 2 * (i % AT_ONCE) * PAGE, PAGE, RIGHTS));
    double took = 0;
    for (size_t round = 0; round < count / AT_ONCE; round++) {
        double start = seconds();
        for (size_t i = 0; i < AT_ONCE; i++)
            NEED(!munmap(memory + (2 * i + 1) * PAGE, PAGE));
        took += seconds() - start;
        for (size_t i = 0; i < AT_ONCE; i++)
            mmap(memory + (2 * i + 1) * PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    }
    return took / count * 1e9;
}

static double connection(void)
{
    open_device();
    struct lane lane = create_lane();
    struct ibv_qp **all = NEED(calloc(2 * count, sizeof *all));
    double start = seconds();
    for (size_t i = 0; i < 2 * count; i++)
        all[i] = create_qp(&lane);
    for (size_t i = 0; i < 2 * count; i++)
        connect_qp(all[i], all[i ^ 1]->qp_num);
    for (size_t i = 0; i < 2 * count; i++)
        NEED(!ibv_destroy_qp(all[i]));
    return (seconds() - start) / count * 1e6;
}

static void offer_short(struct lane *lane)
{
    struct ibv_recv_wr *bad, request = {.sg_list = &lane->incoming, .num_sge = 1};
    NEED(!ibv_post_srq_recv(lane->srq, &request, &bad));
}

/* A lane for short sends, with its receives posted. Its bytes are on a page of their own. */
static struct lane create_short_lane(size_t qp_count)
{
    struct lane lane = create_lane();
    struct ibv_mr *page = NEED(ibv_reg_mr(pd, map(4096), 4096, RIGHTS));
    lane.outgoing = (struct ibv_sge){(uintptr_t)page->addr, 8, page->lkey};
    lane.incoming = (struct ibv_sge){(uintptr_t)page->addr + 2048, 8, page->lkey};
    lane.qps = NEED(calloc(qp_count, sizeof *lane.qps));
    for (size_t i = 0; i < 2 * DEPTH; i++)
        offer_short(&lane);
    return lane;
}

static void send_short(struct lane *lane, size_t qp)
{
    struct ibv_send_wr *bad, request = {.sg_list = &lane->outgoing, .num_sge = 1, .opcode = IBV_WR_SEND};
    NEED(!ibv_post_send(lane->qps[qp], &request, &bad));
}

/* Polls once, and returns how many messages came. */
static size_t receive_short(struct lane *lane)
{
    struct ibv_wc done[16];
    size_t messages = 0;
    for (int i = 0, found = ibv_poll_cq(lane->cq, 16, done); i < found; i++) {
        NEED(done[i].status == IBV_WC_SUCCESS);
        if (done[i].opcode == IBV_WC_RECV)
            offer_short(lane), messages++;
    }
    return messages;
}

static void await_short(struct lane *lane)
{
    while (!receive_short(lane))
        continue;
}

static void join(struct ibv_qp *one, struct ibv_qp *other)
{
    connect_qp(one, other->qp_num);
    connect_qp(other, one->qp_num);
}

/* In batches, so that neither queue can fill. */
static void *send_to_self(void *lane)
{
    enum { BATCH = DEPTH / 4 };
    for (size_t sent = 0, received = 0; sent < count;) {
        for (size_t i = 0; i < BATCH; i++, sent++)
            send_short(lane, 0);
        while (received < sent)
            received += receive_short(lane);
    }
    return NULL;
}

static double loop(void)
{
    open_device();
    struct lane lanes[threads];
    for (struct lane *lane = lanes; lane < lanes + threads; lane++) {
        *lane = create_short_lane(1);
        join(lane->qps[0] = create_qp(lane), create_qp(lane));
    }
    return threads * count / run_threads(lanes, send_to_self) / 1e6;
}

static double bounce(void)
{
    open_device();
    struct lane ends[] = {create_short_lane(1), create_short_lane(1)};
    join(ends[0].qps[0] = create_qp(&ends[0]), ends[1].qps[0] = create_qp(&ends[1]));
    double start = seconds();
    for (size_t i = 0; i < count; i++) {
        send_short(&ends[i % 2], 0);
        await_short(&ends[1 - i % 2]);
    }
    return (seconds() - start) / count * 1e6;
}

static void answer(int socket, size_t requests)
{
    struct lane lanes[qps];
    for (struct lane *lane = lanes; lane < lanes + qps; lane++) {
        *lane = create_short_lane(1);
        lane->qps[0] = connect_through(socket, lane);
    }
    meet(socket);
    while (requests)
        for (struct lane *lane = lanes; lane < lanes + qps; lane++)
            for (size_t due = receive_short(lane); due; due--, requests--)
                send_short(lane, 0);
    meet(socket);
}

/* The client has one CQ. It asks on every QP, and then waits for all the replies. */
static double echo(void)
{
    NEED(qps <= DEPTH);
    size_t rounds = count / qps;
    int socket, is_client = split(&socket);
    open_device();
    if (!is_client)
        answer(socket, rounds * qps), exit(0);
    struct lane lane = create_short_lane(qps);
    for (size_t i = 0; i < qps; i++)
        lane.qps[i] = connect_through(socket, &lane);
    meet(socket);
    double start = seconds();
    for (size_t round = 0; round < rounds; round++) {
        for (size_t i = 0; i < qps; i++)
            send_short(&lane, i);
        for (size_t replies = 0; replies < qps;)
            replies += receive_short(&lane);
    }
    double took = seconds() - start;
    meet(socket);
    wait(NULL);
    return rounds * qps / took / 1e6;
}

/* Connects, and trades one message. */
static void greet(int socket, struct lane *lane, size_t qp)
{
    lane->qps[qp] = connect_through(socket, lane);
    meet(socket);
    send_short(lane, qp);
    await_short(lane);
    meet(socket);
}

static double idle(void)
{
    int sockets[peers];
    for (size_t i = 0; i < peers; i++) {
        if (split(&sockets[i]))
            continue;
        /* So that each peer sees its own socket close when the parent ends. */
        for (size_t earlier = 0; earlier < i; earlier++)
            close(sockets[earlier]);
        open_device();
        struct lane lane = create_short_lane(1);
        greet(sockets[i], &lane, 0);
        exit(read(sockets[i], &(char){0}, 1));
    }
    open_device();
    struct lane lane = create_short_lane(peers);
    for (size_t i = 0; i < peers; i++)
        greet(sockets[i], &lane, i);
    usleep(100000); /* for the peers' threads to fall asleep */
    double start = seconds();
    for (size_t i = 0; i < count; i++)
        reap(&lane);
    double took = seconds() - start;
    for (size_t i = 0; i < peers; i++)
        close(sockets[i]), wait(NULL);
    return took / count * 1e9;
}

static const struct {
    const char *name;
    double (*measure)(void);
    size_t *arguments[7];
} MODES[] = {
    {"send", traffic, {&size, &count, &sges, &pool, &threads, &qps}},
    {"write", traffic, {&size, &count, &sges, &pool, &threads, &qps}},
    {"post", traffic, {&size, &count, &sges, &pool, &threads, &qps}},
    {"register", registration, {&size, &count}},
    {"unmap", unmapping, {&count, &regions}},
    {"connect", connection, {&count}},
    {"loop", loop, {&count, &threads}},
    {"bounce", bounce, {&count}},
    {"echo", echo, {&count, &qps}},
    {"idle", idle, {&count, &peers}},
};

int main(int argc, char **argv)
{
    mode = argc > 1 ? argv[1] : "";
    for (size_t i = 0; i < sizeof MODES / sizeof *MODES; i++) {
        int given = 2;
        size_t *const *next = MODES[i].arguments;
        if (strcmp(mode, MODES[i].name) != 0)
            continue;
        while (*next && given < argc)
            **next++ = strtoull(argv[given++], NULL, 0);
        if (*next || given < argc)
            break;
        NEED(sges <= MOST_SGES);
        printf("%g\n", MODES[i].measure());
        return 0;
    }
    errx(2, "see the head of scale.c for its arguments");
}
