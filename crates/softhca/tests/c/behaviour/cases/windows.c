/* Memory windows and invalidation. */
#include "../case.h"

#define START (4 * KIB)
#define LENGTH (8 * KIB)
/* Peers get at the region only through its windows. */
#define BINDABLE .mr_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND

static struct ibv_mw *window;
static uint32_t key;

static struct ibv_mw_bind_info span(unsigned access) {
    return (struct ibv_mw_bind_info){mr, (uintptr_t)buffer + START, LENGTH, access};
}

static void bind_window(struct ibv_mw_bind_info info, enum ibv_wc_status status) {
    if (window->type == IBV_MW_TYPE_1) {
        OK(ibv_bind_mw(qp, window, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, info}));
        key = window->rkey;
    } else {
        key = ibv_inc_rkey(key ?: window->rkey);
        struct ibv_send_wr *bad, request = {.opcode = IBV_WR_BIND_MW,
                                            .send_flags = IBV_SEND_SIGNALED,
                                            .bind_mw = {window, key, info}};
        OK(ibv_post_send(qp, &request, &bad));
    }
    struct ibv_wc wc = expect_completion(send_cq, status);
    if (status == IBV_WC_SUCCESS) CHECK_EQUAL(wc.opcode, IBV_WC_BIND_MW);
}

/* B opens a window, and A writes through it once. */
static void open_window_on(enum ibv_qp_type transport, enum ibv_mw_type type) {
    CONNECT(BINDABLE, .type = transport);
    ON(B) {
        window = MADE(ibv_alloc_mw(pd, type));
        bind_window(span(IBV_ACCESS_REMOTE_WRITE), IBV_WC_SUCCESS);
    }
    SHARE(B, key);
    ON(A)
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = LENGTH, .remote_offset = START,
           .rkey = key);
    ON(B) {
        while (((volatile uint8_t *)buffer)[START + LENGTH - 1] != pattern(A, LENGTH - 1)) relax();
        EXPECT_COPY(START, LENGTH, 0);
    }
}

static void open_window(enum ibv_mw_type type) {
    open_window_on(IBV_QPT_RC, type);
}

static void expect_closed(uint32_t rkey) {
    ON(A)
        DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .offset = 1, .remote_offset = START,
           .rkey = rkey);
}

static const enum ibv_mw_type TYPES[] = {IBV_MW_TYPE_1, IBV_MW_TYPE_2};

CASE_FOR(TYPES, a_window_ends_where_it_was_bound) {
    open_window(row);
    ON(A)
        DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE, .remote_offset = START + LENGTH - 7,
           .rkey = key);
}

CASE_FOR(TYPES, a_window_grants_only_its_own_rights) {
    open_window(row);
    ON(A) DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_READ, .remote_offset = START, .rkey = key);
}

CASE_FOR(TYPES, a_window_holds_its_region_and_domain_until_it_is_freed) {
    open_window(row);
    ON(B) {
        CHECK_EQUAL(ibv_dereg_mr(mr), EBUSY);
        OK(ibv_dealloc_mw(window));
        OK(ibv_dereg_mr(mr));

        struct ibv_pd *domain = MADE(ibv_alloc_pd(context));
        window = MADE(ibv_alloc_mw(domain, row));
        CHECK_EQUAL(ibv_dealloc_pd(domain), EBUSY);
    }
    expect_closed(key);
}

CASE_FOR(TYPES, a_window_must_lie_in_a_region_that_allows_it) {
    CONNECT(BINDABLE);
    window = MADE(ibv_alloc_mw(pd, row));
    struct ibv_mw_bind_info bad[] = {span(0), span(0), span(0), span(IBV_ACCESS_REMOTE_WRITE)};
    bad[0].length = setup.size;
    bad[1].addr = (uintptr_t)buffer - 1;
    bad[2].mr = MADE(ibv_reg_mr(pd, buffer, setup.size, FULL_ACCESS));
    bad[3].mr = MADE(ibv_reg_mr(pd, buffer, setup.size, IBV_ACCESS_MW_BIND));
    for (size_t i = 0; i < COUNT(bad); i++, reconnect()) bind_window(bad[i], IBV_WC_MW_BIND_ERR);
    REFUSED(ibv_alloc_mw(pd, 3), EINVAL);
}

CASE(rebinding_retires_the_old_key) {
    open_window(IBV_MW_TYPE_1);
    uint32_t old_key = key;
    ON(B) bind_window(span(IBV_ACCESS_REMOTE_WRITE), IBV_WC_SUCCESS);
    expect_closed(old_key);
}

CASE(binding_to_nothing_frees_the_region) {
    open_window(IBV_MW_TYPE_1);
    ON(B) {
        bind_window((struct ibv_mw_bind_info){}, IBV_WC_SUCCESS);
        OK(ibv_dereg_mr(mr));
    }
    SHARE(B, key);
    expect_closed(key);
}

CASE(local_invalidation_closes_a_window_for_reuse) {
    open_window(IBV_MW_TYPE_2);
    uint32_t old_key = key;
    ON(B) {
        CHECK_EQUAL(DO(SUCCESS, .opcode = IBV_WR_LOCAL_INV, .immediate = key).opcode,
                    IBV_WC_LOCAL_INV);
        bind_window(span(IBV_ACCESS_REMOTE_WRITE), IBV_WC_SUCCESS);
    }
    expect_closed(old_key);
}

CASE(a_send_can_invalidate) {
    open_window(IBV_MW_TYPE_2);
    ON(B) RECEIVE();
    ON(A) DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_INV, .immediate = key);
    ON(B) {
        struct ibv_wc wc = RECEIVED(SUCCESS);
        CHECK_EQUAL(wc.wc_flags & (IBV_WC_WITH_INV | IBV_WC_WITH_IMM), IBV_WC_WITH_INV);
        CHECK_EQUAL(wc.invalidated_rkey, key);
        EXPECT_COPY(0, 8, 0);
    }
    expect_closed(key);
}

CASE(a_bound_window_of_type_2_cannot_be_bound_again) {
    open_window(IBV_MW_TYPE_2);
    ON(B) bind_window(span(IBV_ACCESS_REMOTE_READ), IBV_WC_MW_BIND_ERR);
}

CASE(a_window_of_type_2_serves_only_its_own_qp) {
    open_window(IBV_MW_TYPE_2);
    qp = make_qp(), connect_endpoint();
    expect_closed(key);
}

CASE(an_unreliable_send_can_invalidate) {
    open_window_on(IBV_QPT_UC, IBV_MW_TYPE_2);
    ON(B) RECEIVE(.length = 3000), RECEIVE();
    ON(A) {
        DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_INV, .length = 3000, .immediate = key);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 1, .remote_offset = START, .rkey = key);
        DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_INV, .length = 0, .immediate = key);
    }
    ON(B) {
        CHECK_EQUAL(RECEIVED(SUCCESS).invalidated_rkey, key);
        EXPECT_COPY(0, 3000, 0);
        RECEIVED(MW_BIND_ERR);
    }
}

CASE(only_the_qp_that_bound_a_window_can_invalidate_it) {
    open_window(IBV_MW_TYPE_2);
    struct ibv_qp *binder = qp;
    qp = make_qp(), connect_endpoint();
    ON(B) DO(MW_BIND_ERR, .opcode = IBV_WR_LOCAL_INV, .immediate = key);
    reconnect();
    ON(B) RECEIVE();
    ON(A) DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_INV, .length = 0, .immediate = key);
    ON(B) RECEIVED(MW_BIND_ERR), EXPECT_STATE(ERR);
    qp = binder;
    ON(A)
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 1, .remote_offset = START, .rkey = key);
    ON(B) EXPECT_COPY(START, 8, 1);
}

CASE(an_ordinary_region_cannot_be_invalidated) {
    CONNECT();
    ON(B) RECEIVE();
    ON(A) DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_INV, .length = 0, .immediate = peer.rkey);
    ON(B) RECEIVED(MW_BIND_ERR);
    reconnect();
    POST(.opcode = IBV_WR_LOCAL_INV, .immediate = mr->rkey);
    CHECK(next_completion(send_cq).status != IBV_WC_SUCCESS);
    reconnect();
    expect_connection_works();
}
