/* XRC: one QP reaches many shared receive queues. */
#include "../case.h"

#define XRC .type = IBV_QPT_XRC_SEND

static struct ibv_xrcd *open_domain(int fd, int flags) {
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return ibv_open_xrcd(context, &attr);
}

static struct ibv_qp *open_receiver(struct ibv_xrcd *domain, uint32_t number) {
    struct ibv_qp_open_attr attr = {IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD |
                                        IBV_QP_OPEN_ATTR_TYPE,
                                    number, domain, .qp_type = IBV_QPT_XRC_RECV};
    return ibv_open_qp(context, &attr);
}

CASE(every_operation_works) {
    CONNECT(XRC);
    expect_connection_works();
    ON(B) set_word(8 * KIB, 1);
    ON(A) {
        DO(SUCCESS, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 2,
           .remote_offset = 8 * KIB);
        EXPECT_WORD(0, 1);
    }
    ON(B) EXPECT_WORD(8 * KIB, 3);
}

CASE(each_request_picks_its_queue) {
    CONNECT(XRC);
    struct ibv_qp *connected = qp;
    struct ibv_cq *cqs[2];
    uint32_t numbers[2];
    for (int i = 0; i < 2; i++) {
        ON(B) {
            MAKE(XRC, .memory = buffer);
            RECEIVE(.offset = 100 * i);
            cqs[i] = recv_cq;
        }
        numbers[i] = self.srqn;
        SHARE(B, numbers[i]);
    }
    ON(A)
        for (int i = 2; i-- > 0;) DO(SUCCESS, .offset = i + 1, .srqn = numbers[i]);
    ON(B)
        for (int i = 0; i < 2; i++) {
            CHECK_EQUAL(expect_completion(cqs[i], IBV_WC_SUCCESS).qp_num, connected->qp_num);
            EXPECT_COPY(100 * i, 8, i + 1);
        }
}

CASE(a_queue_of_another_domain_is_out_of_reach) {
    CONNECT(XRC);
    ON(B) {
        xrcd = NULL;
        MAKE(XRC, .memory = buffer);
        RECEIVE();
    }
    uint32_t foreign = self.srqn;
    SHARE(B, foreign);
    ON(A) DO(REM_INV_REQ_ERR, .srqn = foreign);
}

CASE(a_domain_in_use_cannot_be_closed) {
    CONNECT(XRC);
    ON(B) {
        CHECK_EQUAL(ibv_close_xrcd(xrcd), EBUSY);
        CHECK_EQUAL(ibv_destroy_cq(recv_cq), EBUSY);
        CHECK_EQUAL(post(WORK()), EINVAL);
    }
    ON(A) CHECK_EQUAL(post_receive(WORK()), EINVAL);
    close_endpoint();
}

CASE(a_file_names_a_domain_whose_qps_can_be_opened) {
    open_device();
    int file = memfd_create("domain", 0);
    REFUSED(open_domain(file, 0), EAGAIN);
    xrcd = MADE(open_domain(file, O_CREAT | O_EXCL));
    REFUSED(open_domain(file, O_CREAT | O_EXCL), EINVAL);
    REFUSED(open_domain(999, O_CREAT), EBADF);
    CONNECT(XRC);
    ON(B) {
        REFUSED(open_receiver(MADE(open_domain(-1, O_CREAT)), qp->qp_num), EINVAL);
        int other_file = memfd_create("another", 0);
        REFUSED(open_receiver(MADE(open_domain(other_file, O_CREAT)), qp->qp_num), EINVAL);
        struct ibv_qp *opened = MADE(open_receiver(MADE(open_domain(file, 0)), qp->qp_num));
        CHECK_EQUAL(opened->state, IBV_QPS_UNKNOWN);
        OK(ibv_destroy_qp(qp));
        qp = opened;
    }
    expect_connection_works();
}

/* B has a sibling: another process on its host, with an endpoint of its own in the same domain. */
static struct card sibling;
static int to_sibling;

static void meet_sibling(void) {
    struct card theirs;
    CHECK_EQUAL(send(to_sibling, &self, sizeof self, MSG_NOSIGNAL), sizeof self);
    CHECK_EQUAL(recv(to_sibling, &theirs, sizeof theirs, 0), sizeof theirs);
    sibling = theirs;
}

/* The sibling acts out `script` and ends. The two sides get endpoints that are not connected. */
static void make_with_sibling(void (*script)(void), struct setup wanted) {
    if (me == B) {
        int file = memfd_create("domain", 0), ends[2];
        OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
        bool is_sibling = fork_helper() == 0;
        to_sibling = ends[is_sibling];
        close(ends[!is_sibling]);
        open_device();
        if (is_sibling) {
            end_conversation();
            meet_sibling();
            REFUSED(open_domain(file, O_CREAT | O_EXCL), EINVAL);
            xrcd = MADE(open_domain(file, 0));
            make_endpoint(wanted);
            meet_sibling();
            script();
            release_buffer();
            _exit(0);
        }
        xrcd = MADE(open_domain(file, O_CREAT | O_EXCL));
        meet_sibling(), meet_sibling();
    }
    make_endpoint(wanted);
    SHARE(B, sibling);
}

#define ROUNDS 24
#define ROOM (8 * KIB)
#define LENGTH(round) ((round) % 3 * 3000 + 1)

static void post_every_receive(void) {
    for (int i = 0; i < ROUNDS; i++) RECEIVE(.id = i, .offset = i * ROOM, .length = ROOM);
}

static void expect_every_message(uint32_t qpn, size_t from) {
    for (int i = 0; i < ROUNDS; i++) {
        struct ibv_wc wc = RECEIVED(SUCCESS);
        CHECK(wc.wr_id == i && wc.byte_len == LENGTH(i) && wc.qp_num == qpn);
        EXPECT_COPY(i * ROOM, LENGTH(i), from + i);
    }
}

static void take_part_in_traffic(void) {
    post_every_receive();
    set_word(ROUNDS * ROOM, 5);
    meet_sibling(), meet_sibling();
    expect_every_message(sibling.qpn, 100);
    EXPECT_WORD(ROUNDS * ROOM, 7);
    EXPECT_COPY(ROUNDS * ROOM + 8, 5000, 0);
}

#define TO_SIBLING .srqn = sibling.srqn, .rkey = sibling.rkey

CASE(one_qp_serves_every_process_of_its_domain) {
    make_with_sibling(take_part_in_traffic, SETUP(XRC));
    connect_endpoint();
    ON(B) post_every_receive(), meet_sibling();
    ON(A) {
        for (int i = 0; i < ROUNDS; i++) {
            POST(.offset = i, .length = LENGTH(i));
            POST(TO_SIBLING, .offset = 100 + i, .length = LENGTH(i));
        }
        for (int i = 0; i < 2 * ROUNDS; i++) SENT(SUCCESS);
        size_t spare = ROUNDS * ROOM;
        peer.address = sibling.address + spare;
        POST(TO_SIBLING, .opcode = IBV_WR_RDMA_WRITE, .length = 5000, .remote_offset = 8);
        POST(TO_SIBLING, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .offset = spare, .compare_add = 2);
        POST(TO_SIBLING, .opcode = IBV_WR_RDMA_READ, .offset = spare + 8, .length = 5000,
             .remote_offset = ROOM);
        for (int i = 0; i < 3; i++) SENT(SUCCESS);
        EXPECT_WORD(spare, 5);
        EXPECT_COPY(spare + 8, 5000, spare + ROOM);
    }
    ON(B) {
        expect_every_message(qp->qp_num, 0);
        /* The sibling's completions outlast the QP. */
        OK(ibv_destroy_qp(qp));
        meet_sibling();
        expect_child_succeeds(sibling.pid);
    }
}

static void stand_by(void) {
    meet_sibling();
}

CASE(a_qp_lives_until_its_last_handle_has_gone) {
    make_with_sibling(stand_by, SETUP(XRC));
    ON(B) qp = MADE(open_receiver(xrcd, sibling.qpn)), EXPECT_STATE(RESET);
    connect_endpoint();
    ON(B) meet_sibling(), expect_child_succeeds(sibling.pid);
    expect_connection_works();
    ON(B) OK(ibv_destroy_qp(qp)), REFUSED(open_receiver(xrcd, sibling.qpn), EINVAL);
    ON(A) {
        setup = SETUP(XRC, IMPATIENT);
        force_state(IBV_QPS_RESET), advance_to(IBV_QPS_RTS);
        DO(RETRY_EXC_ERR);
    }
}

CASE(a_failure_in_one_process_fails_the_qp_for_all) {
    make_with_sibling(stand_by, SETUP(XRC));
    connect_endpoint();
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .srqn = sibling.srqn);
    ON(B) {
        EXPECT_STATE(ERR);
        CHECK(EVENT(QP_ACCESS_ERR).element.qp == qp);
    }
    reconnect();
    expect_connection_works();
    ON(A) DO(REM_INV_REQ_ERR, .srqn = 0x123456);
    ON(B) EVENT(QP_REQ_ERR), meet_sibling(), expect_child_succeeds(sibling.pid);
}
