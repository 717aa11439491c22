/* UD and UC messages whose receiver is behind or stopped, or whose sender has gone. */
#include "../case.h"

static size_t header_size(enum ibv_qp_type type) {
    return type == IBV_QPT_UD ? GRH_SIZE : 0;
}

static const struct {
    enum ibv_qp_type type;
    bool shares_cqs;
} NEIGHBOURS[] = {{IBV_QPT_UD, true}, {IBV_QPT_UD, false}, {IBV_QPT_UC, true}, {IBV_QPT_UC, false}};

CASE_FOR(NEIGHBOURS, messages_without_a_receive_hold_up_no_reliable_connection) {
    /* Were each of the surplus to delay the connection, the case would run out of time. */
    enum { RECEIVES = 12, SURPLUS = 500, LANDING = 4 * KIB, SOURCE = 8 * KIB };
    CONNECT(IMPATIENT, .type = row.type, .depth = RECEIVES + SURPLUS);
    struct ibv_qp *unreliable = qp;
    setup.type = IBV_QPT_RC;
    struct ibv_qp *reliable =
        row.shares_cqs ? make_qp() : make_qp_on(make_cq(NULL), make_cq(NULL), NULL);
    connect_qp(reliable);
    ON(B)
        for (int i = 0; i < RECEIVES; i++) RECEIVE(.length = GRH_SIZE + 8);
    ON(A)
        for (int i = 0; i < RECEIVES + SURPLUS; i++) POST(.flags = 0);
    qp = reliable;
    RECEIVE(.offset = LANDING, .length = 2000);
    /* First an acknowledgement follows the surplus, and then a request. */
    ON(B) POST(.offset = SOURCE, .length = 2000), expect_completion(qp->send_cq, IBV_WC_SUCCESS);
    ON(A) POST(.offset = SOURCE, .length = 2000), expect_completion(qp->send_cq, IBV_WC_SUCCESS);
    ON(A) expect_completion(qp->recv_cq, IBV_WC_SUCCESS);
    ON(B) {
        int datagrams = 0;
        for (int i = 0; i <= RECEIVES; i++) {
            struct ibv_cq *cq = i < RECEIVES ? recv_cq : reliable->recv_cq;
            datagrams += expect_completion(cq, IBV_WC_SUCCESS).qp_num == unreliable->qp_num;
        }
        CHECK_EQUAL(datagrams, RECEIVES);
        expect_anything(0, header_size(row.type));
        EXPECT_COPY(header_size(row.type), 8, 0);
    }
    EXPECT_COPY(LANDING, 2000, SOURCE);
}

static const union ibv_gid GROUP = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};
#define MULTICAST_QPN 0xffffff

/* Returns a process that has a UD QP in the group, and is stopped. */
static struct card start_stopped_receiver(void) {
    struct card *card = map_shared(sizeof *card);
    pid_t child = fork_helper();
    if (child == 0) {
        MAKE(.type = IBV_QPT_UD);
        advance_to(IBV_QPS_RTS);
        OK(ibv_attach_mcast(qp, &GROUP, 0));
        *card = self;
        raise(SIGSTOP);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    return *card;
}

static const struct {
    size_t length;
    bool multicast;
} BEATS[] = {{16, false}, {3000, false}, {16, true}, {3000, true}};

CASE_FOR(BEATS, a_stopped_receiver_keeps_no_datagram_from_the_others) {
    enum { BATCHES = 400, BATCH = 50 };
    struct card stopped = {};
    ON(B) stopped = start_stopped_receiver();
    SHARE(B, stopped);
    CONNECT(.type = IBV_QPT_UD);
    uint32_t running = peer.qpn;
    ON(B) OK(ibv_attach_mcast(qp, &GROUP, 0));
    if (row.multicast) {
        struct ibv_ah_attr path = attributes_for(IBV_QPS_RTS).ah_attr;
        path.grh.dgid = GROUP;
        ah = MADE(ibv_create_ah(pd, &path));
    }
    for (int batch = 0; batch < BATCHES; batch++) {
        ON(B)
            for (int i = 0; i < BATCH; i++) RECEIVE(.length = GRH_SIZE + row.length);
        ON(A)
            for (int i = 0; i < BATCH; i++) {
                if (!row.multicast) peer.qpn = stopped.qpn, DO(SUCCESS, .length = row.length);
                peer.qpn = row.multicast ? MULTICAST_QPN : running;
                DO(SUCCESS, .offset = batch, .length = row.length);
            }
        ON(B) {
            for (int i = 0; i < BATCH; i++) RECEIVED(SUCCESS);
            expect_anything(0, GRH_SIZE);
            EXPECT_COPY(GRH_SIZE, row.length, batch);
        }
    }
}

static const struct {
    enum ibv_qp_type type;
    size_t length;
    bool closes;
} FAREWELLS[] = {{IBV_QPT_UD, 16, true},
                 {IBV_QPT_UD, 2 * KIB, false},
                 {IBV_QPT_UC, 16, false},
                 {IBV_QPT_UC, 2 * KIB, true}};

CASE_FOR(FAREWELLS, a_message_outlives_its_sender) {
    pid_t receiver = getpid();
    SHARE(B, receiver);
    pid_t sender = me == A ? fork_helper() : 0;
    if (sender == 0) {
        CONNECT(.type = row.type);
        ON(B) RECEIVE(.length = GRH_SIZE + row.length);
        ON(A) {
            stop_peer();
            DO(SUCCESS, .offset = 5, .length = row.length);
            if (row.closes) close_endpoint();
            exit(0);
        }
    } else {
        expect_child_succeeds(sender);
        /* By then the fabric has taken back what was the sender's. */
        while (is_member(sender)) usleep(10000);
        OK(kill(receiver, SIGCONT));
    }
    ON(B) {
        CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, header_size(row.type) + row.length);
        expect_anything(0, header_size(row.type));
        EXPECT_COPY(header_size(row.type), row.length, 5);
    }
}
