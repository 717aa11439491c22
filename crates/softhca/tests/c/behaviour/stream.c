#include "case.h"

enum { DEPTH = 8, LONGEST = 40 * KIB, OFFSETS = 4093 };
/* A message's immediate data is its number, with this bit in the last one. */
#define LAST (1u << 31)

struct slot {
    uint32_t lkey;
    uint8_t bytes[LONGEST];
};

static struct stream {
    struct ibv_qp *qp;
    uint32_t qpn, peer_qpn;
    pthread_mutex_t posting;
    unsigned posted, sent;
    atomic_uint received;
    atomic_bool ending, last_posted, last_sent, last_received;
} streams[256];
static atomic_size_t stream_count;

/* Every message is a part of this, which is the same on both sides. */
static uint8_t source[OFFSETS + LONGEST];
static struct ibv_mr *source_mr;

static size_t length_of(unsigned number) {
    return 1 + number * 7919ul % (number % 16 ? 600 : LONGEST);
}

static const uint8_t *content_of(uint32_t sender, unsigned number) {
    return source + (31ul * sender + number) % OFFSETS;
}

static void send_next(struct stream *stream) {
    pthread_mutex_lock(&stream->posting);
    if (!stream->last_posted) {
        unsigned number = stream->posted++;
        stream->last_posted = stream->ending;
        uint32_t label = number | (stream->last_posted ? LAST : 0);
        struct ibv_sge sge = {(uintptr_t)content_of(stream->qpn, number), length_of(number),
                              source_mr->lkey};
        struct ibv_send_wr *bad, request = {.wr_id = label,
                                            .sg_list = &sge,
                                            .num_sge = 1,
                                            .opcode = IBV_WR_SEND_WITH_IMM,
                                            .send_flags = IBV_SEND_SIGNALED,
                                            .imm_data = label};
        OK(ibv_post_send(stream->qp, &request, &bad));
    }
    pthread_mutex_unlock(&stream->posting);
}

static void offer(struct ibv_qp *to, struct slot *slot) {
    struct ibv_sge sge = {(uintptr_t)slot->bytes, LONGEST, slot->lkey};
    struct ibv_recv_wr *bad, request = {.wr_id = (uintptr_t)slot, .sg_list = &sge, .num_sge = 1};
    OK(to->srq ? ibv_post_srq_recv(to->srq, &request, &bad) : ibv_post_recv(to, &request, &bad));
}

struct stream *start_stream(struct ibv_cq *sends, struct ibv_cq *receives, struct ibv_srq *shared) {
    if (!source_mr) {
        for (size_t i = 0; i < sizeof source; i++) source[i] = pattern(A, i);
        source_mr = MADE(ibv_reg_mr(pd, source, sizeof source, 0));
    }
    CHECK(stream_count < COUNT(streams));
    struct stream *stream = &streams[stream_count];
    OK(pthread_mutex_init(&stream->posting, NULL));
    stream->qp = make_qp_on(sends, receives, shared);
    stream->qpn = stream->qp->qp_num;
    stream->peer_qpn = connect_qp(stream->qp);
    stream_count++;
    /* An SRQ may have receives already, so nothing is sent until both sides know the stream. */
    meet();

    struct slot *slots = map_private(DEPTH * sizeof *slots);
    uint32_t lkey = MADE(ibv_reg_mr(pd, slots, DEPTH * sizeof *slots, FULL_ACCESS))->lkey;
    for (int i = 0; i < DEPTH; i++) slots[i].lkey = lkey, offer(stream->qp, &slots[i]);
    for (int i = 0; i < DEPTH; i++) send_next(stream);
    return stream;
}

/* The newest, since numbers may be given out again. */
static struct stream *stream_of(uint32_t qpn) {
    for (size_t i = stream_count; i--;)
        if (streams[i].qpn == qpn) return &streams[i];
    FAIL("a completion came for QP %u, which is no stream's", qpn);
}

static void take_message(struct stream *stream, struct ibv_wc wc) {
    struct slot *slot = (struct slot *)wc.wr_id;
    unsigned number = stream->received++;
    CHECK_EQUAL(wc.imm_data & ~LAST, number);
    CHECK_EQUAL(wc.byte_len, length_of(number));
    OK(memcmp(slot->bytes, content_of(stream->peer_qpn, number), wc.byte_len));
    offer(stream->qp, slot);
    stream->last_received = wc.imm_data & LAST;
}

void serve(struct ibv_cq *cq) {
    struct ibv_wc wc;
    int polled = ibv_poll_cq(cq, 1, &wc);
    if (polled == 0) return;
    CHECK_EQUAL(polled, 1);
    CHECK_EQUAL(wc.status, IBV_WC_SUCCESS);
    struct stream *stream = stream_of(wc.qp_num);
    if (wc.opcode == IBV_WC_RECV) return take_message(stream, wc);
    CHECK_EQUAL(wc.wr_id & ~LAST, stream->sent++);
    send_next(stream);
    stream->last_sent = wc.wr_id & LAST;
}

static void pass_time(struct ibv_cq *cq) {
    if (cq) return serve(cq), relax();
    usleep(200);
}

void await_messages(struct stream *stream, unsigned count, struct ibv_cq *cq) {
    unsigned enough = stream->received + count;
    /* The other side ends the stream only once it has had as many. */
    while (stream->received < enough && !stream->last_received) pass_time(cq);
}

void finish_stream(struct stream *stream, struct ibv_cq *cq) {
    stream->ending = true;
    while (!stream->last_sent || !stream->last_received) pass_time(cq);
    /* The acknowledgement of the other side's last message has to arrive first. */
    meet();
    OK(ibv_destroy_qp(stream->qp));
}

struct server {
    pthread_t thread;
    struct ibv_cq **cqs;
    size_t count;
    atomic_bool stopping;
};

static void *run_server(void *argument) {
    struct server *server = argument;
    for (unsigned turn = 1; !server->stopping; turn++) {
        serve(server->cqs[turn % server->count]);
        if (turn % 64 == 0) relax();
    }
    return NULL;
}

struct server *start_server(struct ibv_cq **cqs, size_t count) {
    struct server *server = MADE(malloc(sizeof *server));
    *server = (struct server){.cqs = cqs, .count = count};
    server->thread = start_thread(run_server, server);
    return server;
}

void stop_server(struct server *server) {
    server->stopping = true;
    OK(pthread_join(server->thread, NULL));
    free(server);
}
