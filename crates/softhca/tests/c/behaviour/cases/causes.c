/* Mistakes that only causes.rs needs, which reads what softhca says about them. */
#include "../case.h"

CASE(missing_and_forbidden_attributes) {
    CONNECT(.state = IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes_for(IBV_QPS_RTR);
    int mask = required_mask(IBV_QPT_RC, IBV_QPS_RTR);
    ON(A) CHECK_EQUAL(ibv_modify_qp(qp, &attr, mask & ~IBV_QP_MIN_RNR_TIMER), EINVAL);
    ON(A) CHECK_EQUAL(ibv_modify_qp(qp, &attr, mask | IBV_QP_SQ_PSN), EINVAL);
}

CASE(no_grh) {
    CONNECT(.state = IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes_for(IBV_QPS_RTR);
    attr.ah_attr.is_global = 0;
    ON(A) CHECK_EQUAL(ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR)), EINVAL);
}

CASE(wrong_gid_index) {
    CONNECT(IMPATIENT, .state = IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes_for(IBV_QPS_RTR);
    if (me == A) attr.ah_attr.grh.sgid_index = 0;
    OK(ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR)));
    advance_to(IBV_QPS_RTS);
    ON(A) DO(RETRY_EXC_ERR);
}

CASE(absent_host) {
    CONNECT(.state = IBV_QPS_INIT);
    struct ibv_qp_attr attr = attributes_for(IBV_QPS_RTR);
    attr.ah_attr.grh.dgid.raw[15] = 99;
    ON(A) {
        int error = ibv_modify_qp(qp, &attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR));
        REFUSED(ibv_create_ah(pd, &attr.ah_attr), error);
        fprintf(stderr, "%s\n", strerrorname_np(error));
    }
}

CASE(wrong_qp_number) {
    CONNECT(IMPATIENT, .qpn_error = me == A ? 7 : 0);
    ON(A) DO(RETRY_EXC_ERR);
}

CASE(unknown_key) {
    CONNECT();
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .rkey = 0x1234);
}

CASE(stale_key) {
    CONNECT();
    uint32_t key = 0;
    ON(B) {
        struct ibv_mr *region = MADE(ibv_reg_mr(pd, buffer, 8, FULL_ACCESS));
        key = region->rkey;
        OK(ibv_dereg_mr(region));
    }
    SHARE(B, key);
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .rkey = key);
}

CASE(out_of_range) {
    CONNECT();
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_READ, .remote_offset = setup.size - 4);
}

CASE(missing_right) {
    CONNECT(.mr_access = FULL_ACCESS & ~IBV_ACCESS_REMOTE_READ);
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_READ);
}

CASE(no_receive) {
    CONNECT(.rnr_retries = 1);
    ON(A) DO(RNR_RETRY_EXC_ERR);
}

CASE(short_receive) {
    CONNECT();
    ON(B) RECEIVE(.length = 100);
    ON(A) DO(REM_INV_REQ_ERR, .length = 101);
    ON(B) RECEIVED(LOC_LEN_ERR), expect_anything(0, 100);
}

CASE(repeats) {
    MAKE();
    ON(A)
        for (int i = 0; i < 10000; i++) CHECK_EQUAL(ibv_dealloc_pd(pd), EBUSY);
}

/* Holds still, with a send that waits for a receive, until the file "go" appears. */
CASE(starving) {
    if (me == A) OK(pthread_setname_np(pthread_self(), "\033[2J\"\n"));
    CONNECT();
    ON(A) {
        struct ibv_dmah_init_attr hints = {.comp_mask = IBV_DMAH_INIT_ATTR_MASK_PH, .ph = 2};
        MADE(ibv_alloc_dmah(context, &hints));
        POST();
        await_test();
    }
    ON(B) RECEIVE(), RECEIVED(SUCCESS), EXPECT_COPY(0, 8, 0);
}
