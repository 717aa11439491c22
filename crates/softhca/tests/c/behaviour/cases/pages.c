/* A region keeps its pages, whatever its program does to the address space. Soft-RoCE passes these
 * too. */
#include "../case.h"

#define LONGEST (580 * KIB)
/* A's buffer is a source up to here, and from here on takes what comes back. */
#define BACK (LONGEST + PAGE)
/* Requests begin in a page that the program keeps. */
#define OFFSET (PAGE - 40)
#define WORD (PAGE + 8)

/* B's. */
static struct victim victim;
static struct ibv_mr *region;
/* Both sides know what it should hold. */
static _Alignas(8) uint8_t model[LONGEST];
static uint32_t key;

static struct work toward_region(struct work work, uint32_t rkey) {
    work.remote_offset += (uintptr_t)victim.start - peer.address;
    work.rkey = rkey;
    return work;
}

#define REACH(rkey, ...) (OK(post(toward_region(WORK(__VA_ARGS__), rkey))), SENT(SUCCESS))
#define IN_REGION(offset, size)                                                                    \
    .list = &(struct ibv_sge){(uintptr_t)victim.start + (offset), size, region->lkey}, .count = 1

static void expect_back(size_t offset, size_t length) {
    expect_bytes(BACK, model + offset, length);
    seal(BACK, length);
}

static void expect_region(uint32_t rkey, size_t offset) {
    ON(A) {
        size_t length = victim.size - offset;
        REACH(rkey, .opcode = IBV_WR_RDMA_READ, .offset = BACK, .length = length,
              .remote_offset = offset);
        expect_back(offset, length);
    }
}

static void expect_from_a(size_t offset, size_t length, size_t source) {
    for (size_t i = 0; i < length; i++) model[offset + i] = pattern(A, source + i);
    expect_region(key, 0);
}

static void try_as_target(size_t length) {
    expect_region(key, 0);
    ON(A) DO(SUCCESS, .offset = 1, .length = length);
    ON(B) RECEIVED(SUCCESS);
    expect_from_a(OFFSET, length, 1);
    ON(A)
        REACH(key, .opcode = IBV_WR_RDMA_WRITE, .offset = 2, .length = length,
              .remote_offset = OFFSET);
    expect_from_a(OFFSET, length, 2);
    ON(A) {
        REACH(key, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .offset = BACK, .remote_offset = WORD,
              .compare_add = 5);
        expect_back(WORD, 8);
    }
    *(uint64_t *)(model + WORD) += 5;
    expect_region(key, 0);
}

static void try_as_initiator(size_t length) {
    ON(B) DO(SUCCESS, .opcode = IBV_WR_RDMA_READ, IN_REGION(OFFSET, length), .remote_offset = 3);
    expect_from_a(OFFSET, length, 3);
    ON(B)
        DO(SUCCESS, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, IN_REGION(WORD, 8), .remote_offset = 16);
    expect_from_a(WORD, 8, 16);
    ON(B)
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, IN_REGION(OFFSET, length), .remote_offset = BACK);
    ON(A) expect_back(OFFSET, length), RECEIVE(.offset = BACK, .length = length);
    ON(B) DO(SUCCESS, IN_REGION(OFFSET, length));
    ON(A) RECEIVED(SUCCESS), expect_back(OFFSET, length);
}

static struct ibv_mw *open_window(void) {
    struct ibv_mw *window = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
    struct ibv_mw_bind_info span = {region, (uintptr_t)victim.start + PAGE, 64,
                                    IBV_ACCESS_REMOTE_WRITE};
    OK(ibv_bind_mw(qp, window, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, span}));
    SENT(SUCCESS);
    return window;
}

static void try_loss(const struct loss *loss, size_t size, size_t length) {
    struct ibv_mr *overlapping = NULL;
    struct ibv_mw *window = NULL;
    uint32_t overlapping_key = 0, window_key = 0;
    victim = (struct victim){.size = size};
    for (size_t i = 0; i < size; i++) model[i] = pattern(B, size + i);
    ON(B) {
        loss->get(&victim);
        memcpy(victim.start, model, size);
        region = MADE(ibv_reg_mr(pd, victim.start, size, FULL_ACCESS | IBV_ACCESS_MW_BIND));
        overlapping = MADE(ibv_reg_mr(pd, victim.start + WORD, size - WORD, FULL_ACCESS));
        window = open_window();
        key = region->rkey, overlapping_key = overlapping->rkey, window_key = window->rkey;
        RECEIVE(IN_REGION(OFFSET, length));
    }
    SHARE(B, victim.start);
    SHARE(B, key);
    SHARE(B, overlapping_key);
    SHARE(B, window_key);
    /* By now a peer has mapped what it can. */
    ON(A)
        for (int i = 0; i < 20; i++)
            REACH(key, .opcode = IBV_WR_RDMA_READ, .offset = BACK), expect_back(0, 8);
    ON(B) loss->lose(&victim);

    try_as_target(length);
    try_as_initiator(length);
    ON(A)
        REACH(window_key, .opcode = IBV_WR_RDMA_WRITE, .offset = 7, .length = 64,
              .remote_offset = PAGE);
    expect_from_a(PAGE, 64, 7);
    ON(B) {
        OK(ibv_dealloc_mw(window));
        OK(ibv_dereg_mr(region));
        if (victim.seen_at) {
            OK(mprotect(victim.seen_at, size, PROT_READ | PROT_WRITE));
            OK(memcmp(victim.seen_at, model, size));
            victim.seen_at[WORD]++;
        }
    }
    SHARE(B, victim.seen_at);
    model[WORD] += victim.seen_at != NULL;
    expect_region(overlapping_key, WORD);
    ON(B) OK(ibv_dereg_mr(overlapping)), expect_stranger_is_untouched(&victim);
}

static void try_both_sizes(const struct loss *loss) {
    if (!qp) CONNECT(.size = BACK + LONGEST);
    try_loss(loss, 3 * PAGE, 100);
    try_loss(loss, LONGEST, LONGEST - 2 * OFFSET);
}

CASE_FOR(LOSSES, every_request_reaches_the_old_pages_and_no_others) {
    try_both_sizes(&row);
}

void expect_pages_are_kept_by(const char *names) {
    for (char *rest = strdupa(names), *name; (name = strsep(&rest, " "));) {
        const struct loss *loss = LOSSES;
        while (strcmp(loss->name, name) != 0) CHECK(++loss < LOSSES + LOSS_COUNT);
        try_both_sizes(loss);
    }
}
