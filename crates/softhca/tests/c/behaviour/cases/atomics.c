/* Compare-and-swap and fetch-and-add. */
#include "../case.h"

#define ADD IBV_WR_ATOMIC_FETCH_AND_ADD
#define SWAP IBV_WR_ATOMIC_CMP_AND_SWP

static const struct {
    enum ibv_wr_opcode opcode;
    uint64_t compare_add, swap, before, after;
} OPERATIONS[] = {
    {ADD, 1, 0, 0xff, 0x100},
    {ADD, 1, 0, 0xffffffff, 0x100000000},
    {ADD, 2, 0, UINT64_MAX, 1},
    {ADD, 0x0102030405060708, 9, 0, 0x0102030405060708},
    {SWAP, 0x0102030405060708, 0xaa, 0x0102030405060708, 0xaa},
    {SWAP, 8, 9, 7, 7},
    {SWAP, 0x100000007, 9, 7, 7},
    {SWAP, 0, 0x1122334455667788, 0, 0x1122334455667788},
};

CASE_FOR(OPERATIONS, operands_are_whole_words) {
    CONNECT();
    ON(B) set_word(64, row.before);
    ON(A) {
        struct ibv_wc wc = DO(SUCCESS, .opcode = row.opcode, .compare_add = row.compare_add,
                              .swap = row.swap, .offset = 16, .remote_offset = 64);
        CHECK_EQUAL(wc.opcode, row.opcode == ADD ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
        CHECK_EQUAL(wc.byte_len, 8);
        EXPECT_WORD(16, row.before);
    }
    ON(B) EXPECT_WORD(64, row.after);
}

CASE(a_burst_executes_once_each_and_in_order) {
    CONNECT();
    ON(B) set_word(0, 0);
    ON(A) {
        for (int i = 0; i < 60; i++) POST(.opcode = ADD, .compare_add = 1, .offset = 8 * i);
        for (int i = 0; i < 60; i++) SENT(SUCCESS), EXPECT_WORD(8 * i, i);
    }
    ON(B) EXPECT_WORD(0, 60);
}

CASE(a_short_result_buffer_is_refused) {
    CONNECT();
    CHECK_EQUAL(post(WORK(.opcode = ADD, .length = 4)), EINVAL);
}

enum { CONTENDERS = 3, INCREMENTS = 1500 };

static void increment_repeatedly(bool by_swapping) {
    volatile uint64_t *found = (uint64_t *)buffer;
    for (uint64_t done = 0, guess = 0; done < INCREMENTS; guess = *found + (*found == guess)) {
        if (by_swapping)
            DO(SUCCESS, .opcode = SWAP, .compare_add = guess, .swap = guess + 1);
        else
            DO(SUCCESS, .opcode = ADD, .compare_add = 1);
        done += !by_swapping || *found == guess;
    }
}

/* Forks A into contenders. Each connects, waits for the others, and increments B's first word. */
static void contend(void) {
    pthread_barrier_t *start = map_shared(sizeof *start);
    pthread_barrierattr_t across_processes;
    pthread_barrierattr_init(&across_processes);
    pthread_barrierattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(start, &across_processes, CONTENDERS);

    pid_t children[CONTENDERS];
    for (int i = 0; i < CONTENDERS; i++) {
        if ((children[i] = fork())) continue;
        start_conversation();
        CONNECT();
        end_conversation();
        pthread_barrier_wait(start);
        increment_repeatedly(i == 0);
        exit(0);
    }
    for (int i = 0; i < CONTENDERS; i++) expect_child_succeeds(children[i]);
}

/* B registers the word afresh for each contender: through one mapping, or through one each. */
static const bool ALIASED[] = {false, true};

CASE_FOR(ALIASED, processes_hitting_one_word_through_different_regions_lose_nothing) {
    if (me == A) contend();
    if (me == B) {
        uint64_t *word = (row || options.shared_memory ? map_shared : map_private)(4 * KIB);
        MAKE(.memory = word, .size = 4 * KIB);
        set_word(0, 0);
        for (int i = 0; i < CONTENDERS; i++) {
            void *view = row ? mremap(word, 0, 4 * KIB, MREMAP_MAYMOVE) : word;
            self.address = (uintptr_t)view;
            self.rkey = MADE(ibv_reg_mr(pd, view, 8 * (i + 1), FULL_ACCESS))->rkey;
            qp = make_qp();
            start_conversation();
            connect_endpoint();
        }
    }
    start_conversation();
    ON(B) EXPECT_WORD(0, CONTENDERS * INCREMENTS);
}
