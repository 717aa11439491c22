/* Memory that goes without the hooks' knowledge is probed for.
 *
 * With INLINE_CALLS the program passes them by, which must not touch the other cases. Without it,
 * the test keeps them out. */
#include "../case.h"

#include <sys/syscall.h>

#define SIZE (256 * KIB)

static long take_away(void *start, size_t size, bool only_protect) {
#ifdef INLINE_CALLS
    long result = only_protect ? SYS_mprotect : SYS_munmap;
    asm volatile("syscall"
                 : "+a"(result)
                 : "D"(start), "S"(size), "d"(PROT_NONE)
                 : "rcx", "r11", "memory");
    return result;
#else
    return only_protect ? mprotect(start, size, PROT_NONE) : munmap(start, size);
#endif
}

static const struct {
    enum ibv_wr_opcode opcode;
    size_t length;
    bool only_protected;
} LATE_ACCESSES[] = {
    {IBV_WR_RDMA_WRITE, 8},           {IBV_WR_RDMA_WRITE, 100 * KIB},
    {IBV_WR_RDMA_WRITE, 8, true},     {IBV_WR_RDMA_READ, 8},
    {IBV_WR_RDMA_READ, 100 * KIB},    {IBV_WR_RDMA_READ, 8, true},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, 8}, {IBV_WR_ATOMIC_FETCH_AND_ADD, 8, true},
};

CASE_FOR(LATE_ACCESSES, memory_taken_away_later_fails_the_peer_and_spares_the_owner) {
    CONNECT(.memory = map_private(SIZE));
    release_buffer();
    buffer = setup.memory;
    ON(A) DO(SUCCESS, .opcode = row.opcode, .length = row.length);
    ON(B) OK(take_away(buffer, SIZE, row.only_protected));
    ON(A) {
        POST(.opcode = row.opcode, .length = row.length);
        enum ibv_wc_status status = next_completion(send_cq).status;
        CHECK(status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR);
    }
    buffer = NULL;
}

/* On hardware the data lands in pinned pages that nobody can see. */
CASE(a_receive_whose_buffer_was_unmapped_swallows_its_message) {
    CONNECT();
    ON(B) {
        uint8_t *pages = map_private(8 * KIB);
        uint32_t lkey = MADE(ibv_reg_mr(pd, pages, 8 * KIB, IBV_ACCESS_LOCAL_WRITE))->lkey;
        RECEIVE(.list = &(struct ibv_sge){(uintptr_t)pages + 4 * KIB, 100, lkey}, .count = 1);
        RECEIVE(.list = &(struct ibv_sge){(uintptr_t)pages + 4 * KIB - 50, 100, lkey}, .count = 1);
        OK(take_away(pages + 4 * KIB, 4 * KIB, false));
    }
    /* What the program could still see in part is not dropped in silence. */
    ON(A) DO(SUCCESS, .length = 100), DO(REM_OP_ERR, .length = 100);
    ON(B) CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, 100), RECEIVED(LOC_PROT_ERR);
}

#ifdef INLINE_CALLS
CASE(what_goes_through_libc_is_still_kept) {
    expect_pages_are_kept_by("munmap fixed no-access move");
}
#endif
