/*
 * walk SEED STEPS
 *
 * A random walk over the verbs, checked against a model. There are several worlds of objects on one
 * device, each with its own random numbers. Threads take turns in them, so calls on different
 * worlds overlap and every object is used by every thread. All worlds add to one shared counter.
 * Every other world has its memory in a file, which the library can map a second time. Now and then
 * a world unmaps, moves or frees its memory, and its regions must keep their pages.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { THREADS = 4, WORLDS = 6, PDS = 2, CQS = 2, MRS = 5, QPS = 4, DEPTH = 4, MEMORY = 8192 };
enum { ALL_RIGHTS = 15 /* local write, and remote write, read and atomic */, MTU = 1024 };
enum { PAGE = 4096, PAGES = MEMORY / PAGE, FRAMES = (MRS + 2) * PAGES, OWN_MAPPING = 1 << 20 };
enum { SHORT = 200, LONG = MTU + 300 };

struct region {
    struct ibv_mr *mr;
    int pd, rights;
    uint32_t start, length;
    /* The keys outlive the region, so that stale ones get used. */
    uint32_t lkey, rkey;
    /* The address and the frames that the world's memory had when it was registered. */
    uint8_t *memory;
    int frames[PAGES];
};

/* Bytes of a world's memory, named through a region as it was at the time. */
struct piece {
    int region;
    uint32_t lkey, start, length;
};

struct queue_pair {
    struct ibv_qp *qp;
    int pd, cq, receive_count;
    enum ibv_qp_state state;
    /* The QP that it was last connected to, while that one listens to nobody else. */
    struct queue_pair *peer;
    struct piece receives[DEPTH];
    uint64_t receives_done, sends_done;
};

struct expected {
    uint32_t qpn, length;
    uint64_t id;
    enum ibv_wc_status status;
};

struct world {
    pthread_mutex_t turn;
    unsigned short random[3];
    int step;
    struct ibv_pd *pds[PDS];
    struct ibv_cq *cqs[CQS];
    struct region regions[MRS];
    struct queue_pair qps[QPS];
    struct expected expected[2 * DEPTH + 2];
    int expected_count;
    uint8_t *memory;
    /* The file that it lies in, or 0; and the block from malloc that it lies in, or NULL. */
    int file;
    void *block;
    /* What each page of memory holds, and which of them are the world's now. */
    uint8_t model[FRAMES][PAGE];
    int frames[PAGES];
};

static struct ibv_context *context;
static union ibv_gid gid;
static struct world worlds[WORLDS];
static int steps;
static uint64_t counter;
static atomic_ulong additions, outcomes[IBV_WC_GENERAL_ERR];

static _Thread_local struct world *w;

#define AGREE(actual, modelled) agree(actual, modelled, #actual, __LINE__)

static void agree(long actual, long modelled, const char *what, int line)
{
    if (actual == modelled)
        return;
    printf("line %d, world %td, step %d: %s is %ld, not %ld\n", line, w - worlds, w->step, what,
           actual, modelled);
    exit(1);
}

static uint32_t below(uint32_t limit)
{
    return nrand48(w->random) % limit;
}

static bool rarely(void)
{
    return below(24) == 0;
}

static uint8_t *modelled(const int *frames, uint32_t offset)
{
    return &w->model[frames[offset / PAGE]][offset % PAGE];
}

static void read_model(struct piece piece, void *bytes)
{
    for (uint32_t i = 0; i < piece.length; i++)
        ((uint8_t *)bytes)[i] = *modelled(w->regions[piece.region].frames, piece.start + i);
}

static void write_model(struct piece piece, const void *bytes)
{
    for (uint32_t i = 0; i < piece.length; i++)
        *modelled(w->regions[piece.region].frames, piece.start + i) = ((uint8_t *)bytes)[i];
}

static void copy_in_model(struct piece from, struct piece to)
{
    uint8_t bytes[MEMORY];
    read_model(from, bytes);
    write_model(to, bytes);
}

/* Receives have odd ids and sends even ones, each counted in order. */
static void expect(struct queue_pair *q, bool receive, enum ibv_wc_status status, uint32_t length)
{
    uint64_t id = receive ? 2 * q->receives_done++ + 1 : 2 * q->sends_done++;
    w->expected[w->expected_count++] = (struct expected){q->qp->qp_num, length, id, status};
    if (receive)
        memmove(q->receives, q->receives + 1, --q->receive_count * sizeof *q->receives);
}

static void enter_error(struct queue_pair *q)
{
    q->state = IBV_QPS_ERR;
    while (q->receive_count)
        expect(q, true, IBV_WC_WR_FLUSH_ERR, 0);
}

/* A completion must be the first that is expected of its work queue. */
static void check_completion(const struct ibv_wc *seen)
{
    struct expected *next = w->expected, *end = next + w->expected_count;
    while (next < end && (next->qpn != seen->qp_num || (next->id ^ seen->wr_id) & 1))
        next++;
    AGREE(next < end, true);
    AGREE(seen->wr_id, next->id);
    AGREE(seen->status, next->status);
    if (seen->status == IBV_WC_SUCCESS && seen->wr_id & 1)
        AGREE(seen->byte_len, next->length);
    outcomes[seen->status]++;
    memmove(next, next + 1, (end - next - 1) * sizeof *next);
    w->expected_count--;
}

static void settle(void)
{
    for (int polls = 0; polls == 0 || w->expected_count; polls++) {
        struct ibv_wc seen;
        for (int i = 0; i < CQS; i++)
            while (w->cqs[i] && ibv_poll_cq(w->cqs[i], 1, &seen) == 1)
                check_completion(&seen);
        if (polls > 10)
            usleep(100);
    }
    for (int page = 0; page < PAGES; page++)
        AGREE(memcmp(w->memory + page * PAGE, w->model[w->frames[page]], PAGE), 0);
}

static void toggle_pd(void)
{
    int index = below(PDS), users = 0;
    for (int i = 0; i < MRS; i++)
        users += w->regions[i].mr && w->regions[i].pd == index;
    for (int i = 0; i < QPS; i++)
        users += w->qps[i].qp && w->qps[i].pd == index;
    if (!w->pds[index]) {
        AGREE(!(w->pds[index] = ibv_alloc_pd(context)), false);
        return;
    }
    AGREE(ibv_dealloc_pd(w->pds[index]), users ? EBUSY : 0);
    if (!users)
        w->pds[index] = NULL;
}

static void toggle_cq(void)
{
    int index = below(CQS), users = 0;
    for (int i = 0; i < QPS; i++)
        users += w->qps[i].qp && w->qps[i].cq == index;
    if (!w->cqs[index]) {
        AGREE(!(w->cqs[index] = ibv_create_cq(context, 4 * DEPTH, NULL, NULL, 0)), false);
        return;
    }
    AGREE(ibv_destroy_cq(w->cqs[index]), users ? EBUSY : 0);
    if (!users)
        w->cqs[index] = NULL;
}

static void toggle_region(void)
{
    struct region *r = &w->regions[below(MRS)];
    int pd = rarely(), rights = below(4) ? ALL_RIGHTS : below(16);
    uint32_t start = below(MEMORY / 2), length = 16 + below(MEMORY / 2 - 16);
    if (r->mr && !below(4)) {
        AGREE(ibv_dereg_mr(r->mr), 0);
        r->mr = NULL;
    } else if (!r->mr && w->pds[pd]) {
        bool writable = rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
        struct ibv_mr *mr = ibv_reg_mr(w->pds[pd], w->memory + start, length, rights);
        AGREE(mr ? 0 : errno, writable && !(rights & IBV_ACCESS_LOCAL_WRITE) ? EINVAL : 0);
        if (!mr)
            return;
        *r = (struct region){mr, pd, rights, start, length, mr->lkey, mr->rkey, w->memory};
        memcpy(r->frames, w->frames, sizeof r->frames);
    }
}

static void lose_peers(struct queue_pair *q)
{
    for (int i = 0; i < QPS; i++)
        if (w->qps[i].peer == q)
            w->qps[i].peer = NULL;
}

static void toggle_qp(void)
{
    struct queue_pair *q = &w->qps[below(QPS)];
    int pd = rarely(), cq = below(CQS);
    if (q->qp && !below(4)) {
        AGREE(ibv_destroy_qp(q->qp), 0);
        lose_peers(q);
        q->qp = NULL;
    } else if (!q->qp && w->pds[pd] && w->cqs[cq]) {
        struct ibv_qp_init_attr wanted = {
            .send_cq = w->cqs[cq], .recv_cq = w->cqs[cq], .cap = {DEPTH, DEPTH, 1, 1},
            .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
        };
        *q = (struct queue_pair){.qp = ibv_create_qp(w->pds[pd], &wanted), .pd = pd, .cq = cq};
        AGREE(q->qp ? wanted.cap.max_recv_wr : 0, DEPTH);
    }
}

static void modify(struct queue_pair *q, enum ibv_qp_state to, struct queue_pair *peer, int psn)
{
    static const int masks[IBV_QPS_ERR + 1] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
    };
    struct ibv_qp_attr attributes = {
        .qp_state = to, .port_num = 1, .qp_access_flags = ALL_RIGHTS, .path_mtu = IBV_MTU_1024,
        .ah_attr = {.port_num = 1, .dlid = 1, .is_global = 1, .grh = {.dgid = gid, .hop_limit = 1}},
        .dest_qp_num = peer->qp->qp_num, .rq_psn = psn, .sq_psn = psn, .min_rnr_timer = 1,
        .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 8, .retry_cnt = 7,
    };
    bool legal = to == IBV_QPS_RESET || (to == IBV_QPS_ERR ? q->state != IBV_QPS_RESET
                 : to == q->state + 1 || (to == IBV_QPS_INIT && q->state == to));
    AGREE(ibv_modify_qp(q->qp, &attributes, IBV_QP_STATE | masks[to]), legal ? 0 : EINVAL);
    if (!legal)
        return;
    q->state = to;
    if (to == IBV_QPS_ERR)
        enter_error(q);
    if (to == IBV_QPS_RTR)
        lose_peers(q);
    if (to == IBV_QPS_RESET) {
        q->receive_count = 0;
        q->peer = NULL;
    }
}

static void change_state(struct queue_pair *q)
{
    enum ibv_qp_state to = below(5);
    modify(q, to > IBV_QPS_RTS ? IBV_QPS_ERR : to, q, 0);
}

static void reconnect(struct queue_pair *q)
{
    struct queue_pair *peer = &w->qps[below(QPS)];
    if (peer == q || !peer->qp || (q->state == IBV_QPS_RTS && q->peer && !rarely()))
        return;
    uint32_t psn = 0xffffff - below(16);
    for (enum ibv_qp_state to = IBV_QPS_RESET; to <= IBV_QPS_RTS; to++) {
        modify(q, to, peer, psn);
        modify(peer, to, q, psn);
    }
    q->peer = peer;
    peer->peer = q;
}

static void query(struct queue_pair *q)
{
    struct ibv_qp_attr attributes;
    struct ibv_qp_init_attr initial;
    AGREE(ibv_query_qp(q->qp, &attributes, IBV_QP_STATE, &initial), 0);
    AGREE(attributes.qp_state, q->state);
}

/* Mostly within a live region. It is never empty, and never outside the world's memory. */
static struct piece some_piece(uint32_t length, uint32_t alignment)
{
    int index = below(MRS);
    for (int tries = 0; tries < 2 && !w->regions[index].mr; tries++)
        index = below(MRS);
    struct region *r = &w->regions[index];
    bool fits = length + alignment <= r->length && !rarely();
    uint32_t start = fits ? r->start + below(r->length - length - alignment + 1)
                          : below(MEMORY / 2);
    return (struct piece){index, r->lkey, (start + alignment - 1) / alignment * alignment, length};
}

static bool allows(const struct queue_pair *q, struct piece piece, int rights)
{
    const struct region *r = &w->regions[piece.region];
    return r->mr && r->lkey == piece.lkey && r->pd == q->pd && (r->rights & rights) == rights &&
           piece.start >= r->start && piece.start + piece.length <= r->start + r->length;
}

static struct ibv_sge element(struct piece piece)
{
    uint8_t *memory = w->regions[piece.region].memory;
    return (struct ibv_sge){(uintptr_t)memory + piece.start, piece.length, piece.lkey};
}

static void post_receive(struct queue_pair *q)
{
    struct piece piece = some_piece(rarely() ? 8 : below(4) ? SHORT : LONG, 1);
    struct ibv_sge sge = element(piece);
    uint64_t id = 2 * (q->receives_done + q->receive_count) + 1;
    struct ibv_recv_wr *bad, request = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
    int error = q->state == IBV_QPS_RESET ? EINVAL : q->receive_count == DEPTH ? ENOMEM : 0;
    AGREE(ibv_post_recv(q->qp, &request, &bad), error);
    if (!error)
        q->receives[q->receive_count++] = piece;
    if (q->state == IBV_QPS_ERR)
        enter_error(q);
}

static enum ibv_wc_status model_send(struct queue_pair *peer, struct piece source)
{
    if (!peer->receive_count)
        return IBV_WC_RNR_RETRY_EXC_ERR;
    struct piece room = peer->receives[0];
    bool is_short = room.length < source.length;
    room.length = source.length; /* Only the bytes that move are checked. */
    if (!is_short && allows(peer, room, IBV_ACCESS_LOCAL_WRITE)) {
        copy_in_model(source, room);
        expect(peer, true, IBV_WC_SUCCESS, source.length);
        return IBV_WC_SUCCESS;
    }
    expect(peer, true, is_short ? IBV_WC_LOC_LEN_ERR : IBV_WC_LOC_PROT_ERR, 0);
    enter_error(peer);
    return is_short ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR;
}

static enum ibv_wc_status model_access(struct queue_pair *peer, enum ibv_wr_opcode opcode,
                                       struct piece local, struct piece remote)
{
    int right = opcode == IBV_WR_RDMA_WRITE ? IBV_ACCESS_REMOTE_WRITE
                : opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_ATOMIC;
    if (!allows(peer, remote, right)) {
        enter_error(peer);
        return IBV_WC_REM_ACCESS_ERR;
    }
    if (opcode == IBV_WR_RDMA_WRITE)
        copy_in_model(local, remote);
    else
        copy_in_model(remote, local);
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        uint64_t word;
        read_model(remote, &word);
        write_model(remote, &(uint64_t){word + 1});
    }
    return IBV_WC_SUCCESS;
}

static bool is_listening(const struct queue_pair *q)
{
    return q->state == IBV_QPS_RTR || q->state == IBV_QPS_RTS;
}

/* A send of several packets goes only to a sound receive, since it could fail half placed. */
static bool takes_long_send(const struct queue_pair *peer)
{
    return peer && peer->receive_count && peer->receives[0].length == LONG &&
           allows(peer, peer->receives[0], IBV_ACCESS_LOCAL_WRITE);
}

static void post_send(struct queue_pair *q)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    enum ibv_wr_opcode opcode = opcodes[below(4)];
    bool atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD, send = opcode == IBV_WR_SEND;
    bool fetches = atomic || opcode == IBV_WR_RDMA_READ, active = q->state == IBV_QPS_RTS;
    bool long_send = send && takes_long_send(q->peer);
    uint32_t length = atomic ? 8
                      : long_send ? LONG - below(SHORT)
                                  : 1 + below(send || below(4) ? SHORT : 3 * MTU);
    struct piece local = some_piece(length, 1), remote = some_piece(length, atomic ? 8 : 1);
    bool local_is_sound = allows(q, local, fetches ? IBV_ACCESS_LOCAL_WRITE : 0);

    /* Left out: what the specification leaves open, and most of the slow and the dull failures. */
    uint32_t far_start = long_send ? q->peer->receives[0].start : remote.start;
    bool overlap = (!send || long_send) && abs((int)local.start - (int)far_start) < length;
    if (overlap || (active && (!q->peer || (fetches && !local_is_sound))))
        return;
    if (active && send && q->peer->receive_count && q->peer->receives[0].length < length &&
        !allows(q->peer, q->peer->receives[0], IBV_ACCESS_LOCAL_WRITE))
        return;
    bool unready = active && (!is_listening(q->peer) || (send && !q->peer->receive_count));
    if ((unready || !local_is_sound) && !rarely())
        return;

    enum ibv_wc_status status = !active ? IBV_WC_WR_FLUSH_ERR
                                : !local_is_sound ? IBV_WC_LOC_PROT_ERR
                                : !is_listening(q->peer) ? IBV_WC_RETRY_EXC_ERR
                                : send ? model_send(q->peer, local)
                                       : model_access(q->peer, opcode, local, remote);
    struct ibv_sge sge = element(local);
    struct ibv_send_wr *bad, request = {
        .wr_id = 2 * q->sends_done, .sg_list = &sge, .num_sge = 1, .opcode = opcode,
        .wr.rdma = {element(remote).addr, w->regions[remote.region].rkey},
    };
    if (atomic) {
        request.wr.atomic.rkey = w->regions[remote.region].rkey;
        request.wr.atomic.compare_add = 1;
    }
    bool accepted = active || q->state == IBV_QPS_ERR;
    AGREE(ibv_post_send(q->qp, &request, &bad), accepted ? 0 : ENOMEM);
    if (accepted)
        expect(q, false, status, 0);
    if (accepted && status != IBV_WC_SUCCESS)
        enter_error(q);
}

/* Through a region of its own, which comes and goes while other worlds use theirs. */
static void add_to_counter(struct queue_pair *q)
{
    if (q->state != IBV_QPS_RTS || !q->peer || !is_listening(q->peer))
        return;
    uint64_t before;
    struct ibv_mr *target = ibv_reg_mr(w->pds[q->peer->pd], &counter, 8, ALL_RIGHTS);
    struct ibv_mr *result = ibv_reg_mr(w->pds[q->pd], &before, 8, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_sge sge = {(uintptr_t)&before, 8, result->lkey};
    struct ibv_send_wr *bad, request = {
        .wr_id = 2 * q->sends_done, .sg_list = &sge, .num_sge = 1,
        .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
        .wr.atomic = {.remote_addr = (uintptr_t)&counter, .compare_add = 1, .rkey = target->rkey},
    };
    uint64_t at_least = additions;
    AGREE(ibv_post_send(q->qp, &request, &bad), 0);
    expect(q, false, IBV_WC_SUCCESS, 0);
    settle();
    AGREE(before >= at_least, true);
    additions++;
    AGREE(ibv_dereg_mr(target) || ibv_dereg_mr(result), 0);
}

/* Reads a whole region, parts of which the program may not see. */
static void check_region(struct queue_pair *q)
{
    int index = below(MRS);
    struct region *r = &w->regions[index];
    if (!r->mr || r->pd != q->pd || q->state != IBV_QPS_RTS || !q->peer || !is_listening(q->peer))
        return;
    uint8_t found[MEMORY], expected[MEMORY];
    struct piece whole = {index, r->lkey, r->start, r->length};
    struct ibv_mr *target = ibv_reg_mr(w->pds[q->peer->pd], found, MEMORY, ALL_RIGHTS);
    struct ibv_sge sge = element(whole);
    struct ibv_send_wr *bad, request = {
        .wr_id = 2 * q->sends_done, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .wr.rdma = {(uintptr_t)found, target->rkey},
    };
    AGREE(ibv_post_send(q->qp, &request, &bad), 0);
    expect(q, false, IBV_WC_SUCCESS, 0);
    settle();
    read_model(whole, expected);
    AGREE(memcmp(found, expected, r->length) || ibv_dereg_mr(target), 0);
}

/* Gives a page of the world a frame of zeros that no region has. */
static void renew_frame(int page)
{
    bool is_used[FRAMES] = {};
    for (int other = 0; other < PAGES; other++) {
        is_used[w->frames[other]] = true;
        for (int i = 0; i < MRS; i++)
            is_used[w->regions[i].frames[other]] = true;
    }
    w->frames[page] = (bool *)memchr(is_used, false, FRAMES) - is_used;
    memset(w->model[w->frames[page]], 0, PAGE);
}

/* Maps new pages, over those at `address` unless that is NULL. */
static uint8_t *map_pages(uint8_t *address, size_t size)
{
    int flags = (w->file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS) | (address ? MAP_FIXED : 0);
    off_t end = w->file ? lseek(w->file, 0, SEEK_END) : 0;
    AGREE(w->file && ftruncate(w->file, end + size), 0);
    address = mmap(address, size, PROT_READ | PROT_WRITE, flags, w->file ?: -1, end);
    AGREE(address == MAP_FAILED, false);
    return address;
}

static void replace_memory(void)
{
    if (w->block)
        free(w->block);
    else if (w->memory)
        AGREE(munmap(w->memory, MEMORY), 0);
    w->block = !w->file && below(2) ? calloc(1, OWN_MAPPING) : NULL;
    w->memory = w->block ? (uint8_t *)(((uintptr_t)w->block + PAGE) & -PAGE) : map_pages(NULL, MEMORY);
    for (int page = 0; page < PAGES; page++)
        renew_frame(page);
}

/* The pages stay the same. */
static void move_memory(void)
{
    if (w->block) {
        size_t offset = w->memory - (uint8_t *)w->block;
        w->block = realloc(w->block, OWN_MAPPING << below(4));
        w->memory = (uint8_t *)w->block + offset;
        return;
    }
    uint8_t *moved = map_pages(NULL, MEMORY);
    for (int at = 0; at < MEMORY; at += PAGE)
        AGREE(mremap(w->memory + at, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, moved + at) == MAP_FAILED, false);
    w->memory = moved;
}

static void replace_page(void)
{
    int page = below(PAGES);
    if (w->block || below(2))
        AGREE(madvise(w->memory + page * PAGE, PAGE, w->file ? MADV_REMOVE : MADV_DONTNEED), 0);
    else
        map_pages(w->memory + page * PAGE, PAGE);
    renew_frame(page);
}

static void step(void)
{
    static void (*const on_objects[])(void) = {toggle_pd, toggle_cq, toggle_region, toggle_qp};
    static void (*const on_qp[])(struct queue_pair *) = {
        post_send, post_send, post_send, post_send, post_send, post_send,
        post_receive, post_receive, reconnect, reconnect, query, add_to_counter, check_region,
    };
    static void (*const on_memory[])(void) = {replace_memory, move_memory, replace_page};
    struct queue_pair *q = &w->qps[below(QPS)];
    uint32_t place = below(MEMORY);
    w->memory[place] = *modelled(w->frames, place) = below(256);
    if (!below(150))
        on_memory[below(3)]();
    else if (!q->qp || !below(8))
        on_objects[below(4)]();
    else if (rarely())
        change_state(q);
    else
        on_qp[below(sizeof on_qp / sizeof *on_qp)](q);
    settle();
}

static void *wander(void *first)
{
    for (int index = (intptr_t)first, idle = 0; idle < WORLDS; index++) {
        w = &worlds[index % WORLDS];
        pthread_mutex_lock(&w->turn);
        idle = w->step < steps ? 0 : idle + 1;
        for (int i = 0; i < 7 && w->step < steps; i++, w->step++)
            step();
        pthread_mutex_unlock(&w->turn);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    steps = atoi(argv[2]);
    context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    if (!context || ibv_query_gid(context, 1, 0, &gid))
        return 1;
    mallopt(M_MMAP_THRESHOLD, OWN_MAPPING / 2);
    for (int i = 0; i < WORLDS; i++) {
        *(w = &worlds[i]) = (struct world){PTHREAD_MUTEX_INITIALIZER, .random = {1, i, atoi(argv[1])},
                                           .file = i % 2 ? memfd_create("world", 0) : 0};
        replace_memory();
    }

    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, wander, (void *)i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);

    w = worlds;
    AGREE(counter, additions);
    for (int status = 0; status < IBV_WC_GENERAL_ERR; status++)
        if (outcomes[status])
            printf("%lu: %s\n", outcomes[status], ibv_wc_status_str(status));
}
