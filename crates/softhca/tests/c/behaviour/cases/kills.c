/* Processes that die or stop at any instruction. */
#include "../case.h"

#include <sys/prctl.h>

#define SIZE (options.long_messages ? 4 * MIB : 512 * KIB)
/* The halves of a buffer: one that is only read, and one that traffic lands in. */
#define SOURCE 0
#define LANDING (SIZE / 2)

/* Between hosts, a process keeps up to this many sockets for the sake of their source ports. */
#define SOURCE_PORTS 128

static bool is_on_this_host(struct card other) {
    return memcmp(&self.gid, &other.gid, sizeof other.gid) == 0;
}

static size_t random_length(void) {
    return options.long_messages ? (SIZE / 2 - 1) >> random() % 4 : 8 << random() % 15;
}

/* Long messages are lent, and copied by both sides, once their memory is busy. */
static void prepare_memory(void) {
    if (options.long_messages) warm_up();
}

/* Posts a send, a write, a read or an atomic, with the length as its id. */
static void post_something(enum ibv_wr_opcode opcode) {
    size_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : random_length();
    bool fetches = opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    POST(.opcode = opcode, .id = length, .length = length, .offset = fetches ? LANDING : SOURCE,
         .remote_offset = fetches ? SOURCE : LANDING);
}

static const enum ibv_wr_opcode OPCODES[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                             IBV_WR_ATOMIC_FETCH_AND_ADD};

static void offer_receive(void) {
    RECEIVE(.offset = LANDING, .length = SIZE / 2);
}

/* Whatever succeeds has brought the start of the peer's buffer. Returns the status. */
static enum ibv_wc_status await_request(void) {
    struct ibv_wc wc;
    for (;; relax()) {
        if (ibv_poll_cq(recv_cq, 1, &wc) && wc.status == IBV_WC_SUCCESS) {
            EXPECT_COPY(LANDING, wc.byte_len, SOURCE);
            offer_receive();
        }
        if (ibv_poll_cq(send_cq, 1, &wc)) break;
    }
    if (wc.status == IBV_WC_SUCCESS && wc.opcode == IBV_WC_RDMA_READ)
        EXPECT_COPY(LANDING, wc.wr_id, SOURCE);
    return wc.status;
}

static enum ibv_wc_status do_something(void) {
    post_something(OPCODES[random() % COUNT(OPCODES)]);
    return await_request();
}

/* Goes through set-up, transfer and teardown, and is killed somewhere in one of them. */
static void be_the_victim(struct card survivor, int report, int phase) {
    void *memory = (options.shared_memory ? map_shared : map_private)(SIZE);
    buffer = NULL;
    adopt_buffer(memory, SIZE);
    end_conversation();
    if (phase == 0) signal_within(SIGKILL, 2000000);
    open_device();
    MAKE(.memory = memory, .size = SIZE, .timeout = 9);
    prepare_memory();
    peer = survivor;
    advance_to(IBV_QPS_RTS);
    for (int i = 0; i < 4; i++) offer_receive();
    CHECK_EQUAL(write(report, &self, sizeof self), sizeof self);
    if (phase == 1) do_something(), signal_within(SIGKILL, 1000000);
    for (int i = 0; i < 20 && do_something() == IBV_WC_SUCCESS; i++) continue;
    if (phase == 2) signal_within(SIGKILL, 200000);
    close_endpoint();
    for (;;) pause();
}

static void survive(void) {
    advance_to(IBV_QPS_RTS);
    for (int i = 0; i < 4; i++) offer_receive();
    enum ibv_wc_status status;
    while ((status = do_something()) == IBV_WC_SUCCESS) continue;
    CHECK_EQUAL(status, IBV_WC_RETRY_EXC_ERR);
}

static void kill_one(int round) {
    ON(A) MAKE(IMPATIENT, .memory = buffer, .size = SIZE), prepare_memory();
    struct card survivor = self, victim = {};
    SHARE(A, survivor);
    pid_t child = 0;
    if (me == B) {
        int report[2];
        OK(pipe(report));
        srandom(round);
        if ((child = fork()) == 0) be_the_victim(survivor, report[1], round % 3);
        close(report[1]);
        CHECK(read(report[0], &victim, sizeof victim) >= 0);
        close(report[0]);
    }
    SHARE(B, victim);
    ON(A) {
        peer = victim;
        if (victim.qpn) survive();
        OK(ibv_destroy_qp(qp));
        OK(ibv_dereg_mr(mr));
        OK(ibv_destroy_cq(send_cq));
        OK(ibv_destroy_cq(recv_cq));
        memset(buffer + LANDING, 0, SIZE / 2);
        expect_anything(LANDING, SIZE / 2);
    }
    ON(B) {
        int status;
        kill(child, SIGKILL);
        CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) &&
              WTERMSIG(status) == SIGKILL);
    }
}

CASE(a_survivor_gets_an_error_and_keeps_its_other_connections) {
    CONNECT(.size = SIZE);
    prepare_memory();
    struct ibv_qp *lasting = qp;
    struct ibv_mr *region = mr;
    struct card bystander = peer;
    struct usage before = {};
    for (int round = 0; round <= options.rounds; round++) {
        qp = lasting, mr = region, peer = bystander, send_cq = qp->send_cq, recv_cq = qp->recv_cq;
        ON(B) offer_receive();
        ON(A) DO(SUCCESS, .offset = round, .length = 2000);
        ON(B) RECEIVED(SUCCESS), EXPECT_COPY(LANDING, 2000, round);
        /* The first kill opens the lanes that the later ones use. */
        if (round == 1) before = usage();
        if (round < options.rounds) kill_one(round);
    }
    if (!is_on_this_host(bystander)) before.descriptors += SOURCE_PORTS;
    /* The last death may still be on its way here. */
    while (usage().descriptors > before.descriptors || usage().mappings > before.mappings + 8)
        relax();
}

/* Sets up and tears down a connection to the same peer, which never answers it. */
static void churn(void) {
    struct ibv_qp *lasting = qp;
    struct ibv_mr *region = MADE(ibv_reg_mr(pd, buffer, SIZE, FULL_ACCESS));
    qp = make_qp();
    advance_to(IBV_QPS_RTS);
    OK(ibv_destroy_qp(qp));
    OK(ibv_dereg_mr(region));
    qp = lasting;
}

CASE(a_stopped_peer_blocks_no_verb_and_its_work_finishes_later) {
    MAKE(.size = SIZE);
    prepare_memory();
    exchange(&self, &peer, sizeof peer);
    /* On one host, a stop may last longer than all retries together. */
    if (is_on_this_host(peer)) setup.timeout = 8, setup.retries = 1;
    connect_endpoint();
    for (int i = 0; i < 8; i++) offer_receive();
    volatile uint8_t *done = buffer + SIZE - 1;
    *done = pattern(me, SIZE - 1);
    ON(A) {
        for (int round = 0; round < options.rounds; round++) {
            for (int i = random() % 8; i >= 0; i--) OK(do_something());
            stop_peer();
            for (size_t i = 0; i < COUNT(OPCODES); i++) post_something(OPCODES[i]);
            churn();
            usleep(5000);
            OK(kill(peer.pid, SIGCONT));
            for (size_t i = 0; i < COUNT(OPCODES); i++) OK(await_request());
        }
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = 1, .remote_offset = SIZE - 1);
        while (*done == pattern(me, SIZE - 1)) OK(do_something());
    } else {
        while (*done == pattern(me, SIZE - 1)) OK(do_something()), churn();
        for (int i = 0; i < 32; i++) offer_receive();
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = 1, .remote_offset = SIZE - 1);
    }
    meet();
    expect_anything(LANDING, SIZE / 2);
}
