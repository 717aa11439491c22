/* XRC: one QP reaches many shared receive queues. */
#include "../case.h"

#define XRC .type = IBV_QPT_XRC_SEND

static struct ibv_xrcd *open_domain(int fd, int flags) {
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
    return ibv_open_xrcd(context, &attr);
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
        struct ibv_qp_open_attr attr = {
            IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE, qp->qp_num,
            MADE(open_domain(-1, O_CREAT)), .qp_type = IBV_QPT_XRC_RECV};
        REFUSED(ibv_open_qp(context, &attr), EINVAL);
        attr.xrcd = MADE(open_domain(file, 0));
        struct ibv_qp *opened = MADE(ibv_open_qp(context, &attr));
        OK(ibv_destroy_qp(qp));
        qp = opened;
    }
    expect_connection_works();
}
