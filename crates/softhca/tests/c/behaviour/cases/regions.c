/* The kinds of region beyond the classic one. */
#include "../case.h"

#define WRITE IBV_WR_RDMA_WRITE
#define READ IBV_WR_RDMA_READ

/* From now on A's requests go to B's `region`, whose first byte they call `address`. */
static void aim_at(struct ibv_mr *region, uint64_t address) {
    uint32_t rkey = region->rkey;
    SHARE(B, rkey);
    SHARE(B, address);
    peer.rkey = rkey, peer.address = address;
}

CASE(reregistration_changes_rights_range_and_domain) {
    CONNECT(.mr_access = IBV_ACCESS_LOCAL_WRITE);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
    aim_at(mr, (uintptr_t)buffer);
    expect_connection_works();

    ON(B) {
        OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, buffer + 8 * KIB, 100, 0));
        CHECK(mr->addr == buffer + 8 * KIB && mr->length == 100);
    }
    aim_at(mr, (uintptr_t)mr->addr);
    ON(A)
        DO(SUCCESS, .opcode = WRITE, .length = 100),
            DO(REM_ACCESS_ERR, .opcode = WRITE, .length = 101);
    ON(B) EXPECT_COPY(8 * KIB, 100, 0);

    reconnect();
    ON(B) {
        struct ibv_pd *other = MADE(ibv_alloc_pd(context));
        OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0));
        CHECK(mr->pd == other);
        CHECK_EQUAL(ibv_dealloc_pd(other), EBUSY);
    }
    aim_at(mr, (uintptr_t)mr->addr);
    ON(A) DO(REM_ACCESS_ERR, .opcode = WRITE);
}

CASE(a_refused_reregistration_changes_nothing) {
    CONNECT();
    CHECK_EQUAL(ibv_rereg_mr(mr, 1 << 5, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
    CHECK_EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 8, 0),
                IBV_REREG_MR_ERR_INPUT);
    CHECK_EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, REMOTE_ACCESS),
                IBV_REREG_MR_ERR_CMD);
    CHECK_EQUAL(errno, EINVAL);
    CHECK_EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)8, 8, 0),
                IBV_REREG_MR_ERR_CMD);
    CHECK_EQUAL(errno, EFAULT);
    expect_connection_works();
}

static const struct {
    uint64_t iova;
    unsigned flags;
} NAMES[] = {{0x7700000000000000}, {0}, {0, IBV_ACCESS_ZERO_BASED}};

CASE_FOR(NAMES, a_region_answers_to_its_iova_alone) {
    CONNECT();
    struct ibv_mr *region =
        MADE(row.flags ? ibv_reg_mr(pd, buffer, setup.size, FULL_ACCESS | row.flags)
                       : ibv_reg_mr_iova(pd, buffer, setup.size, row.iova, FULL_ACCESS));
    aim_at(region, row.iova);
    struct ibv_sge source = {row.iova + 5, 5000, region->lkey};
    ON(A) DO(SUCCESS, .opcode = WRITE, .list = &source, .count = 1, .remote_offset = 100);
    ON(B) EXPECT_COPY(100, 5000, 5);
    aim_at(region, (uintptr_t)buffer);
    ON(A) DO(REM_ACCESS_ERR, .opcode = WRITE);
    REFUSED(ibv_reg_mr_iova(pd, buffer, 8, row.iova + 1, 0), EINVAL);
}

static const bool IMPLICIT[] = {false, true};

CASE_FOR(IMPLICIT, an_on_demand_region_follows_the_address_space) {
    const size_t size = 64 * KIB;
    CONNECT();
    uint8_t *hole = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned access = FULL_ACCESS | IBV_ACCESS_ON_DEMAND;
    struct ibv_mr *region =
        MADE(row ? ibv_reg_mr(pd, NULL, SIZE_MAX, access) : ibv_reg_mr(pd, hole, 2 * size, access));
    mmap(hole, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    aim_at(region, (uintptr_t)hole);
    ON(A) DO(SUCCESS, .opcode = WRITE, .length = size);
    ON(B)
        for (size_t i = 0; i < size; i++) CHECK_EQUAL(hole[i], pattern(A, i));
    ON(A) DO(REM_ACCESS_ERR, .opcode = WRITE, .remote_offset = size);

    reconnect();
    struct ibv_sge absent = {(uintptr_t)hole + size, 8, region->lkey};
    ON(A) DO(LOC_PROT_ERR, .opcode = WRITE, .list = &absent, .count = 1);
}

CASE(prefetch_brings_pages_in_and_checks_its_keys) {
    MAKE();
    const size_t size = 4 * getpagesize();
    void *memory = map_private(size);
    struct ibv_mr *region =
        MADE(ibv_reg_mr(pd, memory, size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND));
    struct ibv_sge all = {(uintptr_t)memory, size, region->lkey}, pinned = piece(0, 8);
#define ADVISE(advice, sge) ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &(sge), 1)
    uint8_t resident[4];
    OK(ADVISE(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, all));
    OK(mincore(memory, size, resident));
    CHECK_EQUAL(resident[3] & 1, 0);
    OK(ADVISE(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, all));
    OK(mincore(memory, size, resident));
    CHECK_EQUAL(resident[3] & 1, 1);

    CHECK_EQUAL(ADVISE(99, all), EOPNOTSUPP);
    CHECK_EQUAL(ADVISE(IBV_ADVISE_MR_ADVICE_PREFETCH, pinned), EINVAL);
    all.length++;
    CHECK(ADVISE(IBV_ADVISE_MR_ADVICE_PREFETCH, all) != 0);
}

CASE(the_null_region_sends_zeros_and_swallows_data) {
    CONNECT();
    struct ibv_mr *null = MADE(ibv_alloc_null_mr(pd));
    static const uint8_t zeros[20 * KIB];
    ON(B) RECEIVE(.length = sizeof zeros, .lkey = null->lkey);
    ON(A) {
        DO(SUCCESS, .length = sizeof zeros);
        DO(SUCCESS, .opcode = READ, .length = sizeof zeros, .lkey = null->lkey);
        DO(SUCCESS, .opcode = WRITE, .length = sizeof zeros, .lkey = null->lkey,
           .remote_offset = 32 * KIB);
    }
    ON(B) expect_bytes(32 * KIB, zeros, sizeof zeros);
    aim_at(null, (uintptr_t)buffer);
    ON(A) DO(REM_ACCESS_ERR, .opcode = READ);
    OK(ibv_dereg_mr(null));
}

CASE(device_memory_is_reached_by_copies_and_regions) {
    CONNECT();
    struct ibv_dm *dm = MADE(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){.length = 8 * KIB}));
    unsigned access = FULL_ACCESS | IBV_ACCESS_ZERO_BASED;
    struct ibv_mr *region = MADE(ibv_reg_dm_mr(pd, dm, 4 * KIB, 4 * KIB, access));
    OK(ibv_memcpy_to_dm(dm, 4 * KIB, buffer, 2000));
    aim_at(region, 0);
    ON(A) {
        DO(SUCCESS, .opcode = WRITE, .length = 2000, .remote_offset = 2000);
        DO(SUCCESS, .opcode = READ, .length = 2000);
        DO(REM_ACCESS_ERR, .opcode = WRITE, .remote_offset = 4 * KIB - 4);
    }
    ON(B) OK(ibv_memcpy_from_dm(buffer, dm, 4 * KIB + 2000, 2000));
    EXPECT_COPY(0, 2000, 0);

    CHECK_EQUAL(ibv_memcpy_to_dm(dm, 2, buffer, 4), EINVAL);
    CHECK_EQUAL(ibv_memcpy_to_dm(dm, 8 * KIB, buffer, 4), EFAULT);
    CHECK_EQUAL(ibv_memcpy_from_dm(buffer, dm, -4, 8), EFAULT);
    REFUSED(ibv_reg_dm_mr(pd, dm, 4 * KIB, 4 * KIB + 4, access), EINVAL);
    REFUSED(ibv_reg_dm_mr(pd, dm, 0, 8, FULL_ACCESS), EINVAL);
    CHECK_EQUAL(ibv_free_dm(dm), EBUSY);
    OK(ibv_dereg_mr(region));
    OK(ibv_free_dm(dm));
}

CASE(device_memory_runs_out) {
    open_device();
    struct ibv_device_attr_ex device;
    OK(ibv_query_device_ex(context, NULL, &device));
    struct ibv_alloc_dm_attr all = {.length = device.max_dm_size}, more = {.length = 4};
    struct ibv_dm *dm = MADE(ibv_alloc_dm(context, &all));
    REFUSED(ibv_alloc_dm(context, &more), ENOMEM);
    OK(ibv_free_dm(dm));
    MADE(ibv_alloc_dm(context, &more));
}

CASE(an_allocated_buffer_carries_traffic) {
    open_device();
    struct ibv_buf *handle;
    uint8_t *memory = MADE(ibv_alloc_buf(pd, 64 * KIB, &handle));
    CONNECT(.memory = memory, .size = 64 * KIB);
    OK(ibv_dereg_mr(mr));
    mr = MADE(ibv_reg_buf_mr(pd, handle, memory, 64 * KIB, FULL_ACCESS));
    aim_at(mr, (uintptr_t)memory);
    expect_connection_works();

    REFUSED(ibv_reg_buf_mr(pd, handle, memory + 1, 64 * KIB, 0), EINVAL);
    REFUSED(ibv_reg_buf_mr(MADE(ibv_alloc_pd(context)), handle, memory, 8, 0), EINVAL);
    CHECK(ibv_export_buf_dmabuf_fd(handle) == -1 && errno == ENODATA);
    release_buffer();
    OK(ibv_dereg_mr(mr));
    ibv_free_buf(handle);
}

CASE(a_parent_domain_shares_its_domains_keys) {
    open_device();
    struct ibv_pd *base = pd;
    struct ibv_td *td = MADE(ibv_alloc_td(context, &(struct ibv_td_init_attr){}));
    pd = MADE(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){base, td}));
    CONNECT();
    OK(ibv_dereg_mr(mr));
    mr = MADE(ibv_reg_mr(base, buffer, setup.size, FULL_ACCESS));
    aim_at(mr, (uintptr_t)buffer);
    expect_connection_works();
    meet();

    OK(ibv_dereg_mr(mr));
    CHECK_EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_qp(qp));
    CHECK_EQUAL(ibv_dealloc_td(td), EBUSY);
    CHECK_EQUAL(ibv_dealloc_pd(base), EBUSY);
    OK(ibv_dealloc_pd(pd));
    OK(ibv_dealloc_td(td));
    REFUSED(ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){}), EINVAL);
    OK(ibv_dealloc_pd(base));
}
