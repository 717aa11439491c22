/* Long messages on one host, which are lent, or copied by both sides at once.
 * accelerations.rs runs them with loans forced on, and sees that there were some. */
#include "../case.h"

#include <sys/param.h>
#include <sys/prctl.h>

#define HALF (10 * MIB)
#define SIZE (2 * HALF)
#define HUGE_PAGE (2 * MIB)
#define ADVICE_COLLAPSE 25

static const struct way {
    enum ibv_wr_opcode opcode;
    bool warm;
} WAYS[] = {
    {IBV_WR_SEND, true},        {IBV_WR_RDMA_WRITE_WITH_IMM, true}, {IBV_WR_RDMA_WRITE, true},
    {IBV_WR_RDMA_WRITE, false}, {IBV_WR_RDMA_READ, true},           {IBV_WR_RDMA_READ, false},
};

static bool takes_receive(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Between the first half of one buffer and the second of the other. */
static void post_transfer(enum ibv_wr_opcode opcode, size_t from, size_t to, size_t length) {
    bool reads = opcode == IBV_WR_RDMA_READ;
    POST(.opcode = opcode, .length = length, .offset = reads ? HALF + to : from,
         .remote_offset = reads ? from : HALF + to);
}

/* B polls all the while, so it is at hand to help. */
static void transfer(enum ibv_wr_opcode opcode, size_t from, size_t to, size_t length) {
    ON(B) RECEIVE(.offset = HALF + to, .length = length);
    ON(A) {
        post_transfer(opcode, from, to, length);
        SENT(SUCCESS);
        if (!takes_receive(opcode)) DO(SUCCESS, .length = 0);
    } else {
        CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, takes_receive(opcode) ? length : 0);
    }
    if (me == (opcode == IBV_WR_RDMA_READ ? A : B)) EXPECT_COPY(HALF + to, length, from);
}

CASE_FOR(WAYS, every_length_arrives_intact) {
    const size_t lengths[] = {256 * KIB - 1, 256 * KIB, 512 * KIB,   512 * KIB + 1, MIB + 7,
                              3 * MIB - 1,   8 * MIB,   8 * MIB + 1, 9 * MIB + 13};
    CONNECT(.size = SIZE);
    if (row.warm) warm_up();
    for (size_t i = 0; i < COUNT(lengths); i++) {
        size_t near_start = 1 + 5 * i, near_end = HALF - lengths[i] - i;
        transfer(row.opcode, near_start, near_end, lengths[i]);
        transfer(row.opcode, near_end, near_start, lengths[i]);
    }
}

CASE(a_deep_queue_keeps_its_order) {
    CONNECT(.size = SIZE);
    ON(B) for (size_t i = 0; i < 8; i++) RECEIVE(.offset = HALF + i * MIB, .length = MIB);
    ON(A) {
        /* Each read must bring what the send left and the write then changed. */
        for (size_t at = HALF; at < HALF + 8 * MIB; at += MIB) {
            POST(.offset = 1, .length = MIB);
            POST(.opcode = IBV_WR_RDMA_WRITE, .offset = 2, .length = 600 * KIB,
                 .remote_offset = at);
            POST(.opcode = IBV_WR_RDMA_READ, .offset = at, .length = MIB, .remote_offset = at);
        }
        for (size_t i = 0; i < 8 * 3; i++) SENT(SUCCESS);
    }
    meet();
    for (size_t at = HALF; at < HALF + 8 * MIB; at += MIB) {
        expect_pattern(at, 600 * KIB, A, 2);
        expect_pattern(at + 600 * KIB, MIB - 600 * KIB, A, 1 + 600 * KIB);
    }
}

CASE(a_lent_send_waits_for_its_receive_and_fills_its_pieces) {
    CONNECT(.size = SIZE);
    ON(A) POST(.offset = 3, .length = 2 * MIB), expect_no_completion(send_cq);
    ON(B) {
        struct ibv_sge list[] = {piece(HALF + 4 * MIB, 5), piece(HALF, 3 * MIB)};
        RECEIVE(.list = list, .count = COUNT(list));
        CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, 2 * MIB);
        EXPECT_COPY(HALF + 4 * MIB, 5, 3);
        EXPECT_COPY(HALF, 2 * MIB - 5, 8);
        RECEIVE(.offset = HALF, .length = MIB - 1);
    }
    ON(A) SENT(SUCCESS), DO(REM_INV_REQ_ERR, .length = MIB);
    ON(B) RECEIVED(LOC_LEN_ERR), expect_anything(HALF, MIB - 1);
}

CASE(the_null_region_is_not_taken_for_low_addresses) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    uint8_t *low = mmap((void *)MIB, HALF, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(low != MAP_FAILED);
    CONNECT(.size = SIZE);
    uint32_t lkey = MADE(ibv_alloc_null_mr(pd))->lkey;
    ON(A) DO(SUCCESS, .opcode = IBV_WR_RDMA_READ, .length = HALF - 1, .lkey = lkey);
    CHECK(*low == 0 && memcmp(low, low + 1, HALF - 1) == 0);
}

static const enum ibv_wr_opcode WRITES[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM};

CASE_FOR(WRITES, the_last_byte_shows_last) {
    const size_t length = 3 * MIB;
    CONNECT(.size = SIZE);
    warm_up();
    volatile uint8_t *last = buffer + HALF + length - 1;
    *last = 0;
    for (int round = 1; round <= 40; round++) {
        ON(B) RECEIVE();
        ON(A) {
            memset(buffer, round, length);
            DO(SUCCESS, .opcode = row, .length = length, .remote_offset = HALF);
        } else {
            while (*last != round) relax();
            atomic_thread_fence(memory_order_acquire);
            for (size_t i = 0; i < length; i += 4 * KIB) CHECK_EQUAL(last[-i], round);
        }
    }
    expect_anything(0, SIZE);
}

enum recall { DEREGISTER, FLUSH, RESET, DESTROY };
static const enum recall RECALLS[] = {DEREGISTER, FLUSH, RESET, DESTROY};

CASE_FOR(RECALLS, a_buffer_that_was_taken_back_is_not_read_again) {
    CONNECT(.size = SIZE);
    expect_connection_works();
    ON(B) memset(buffer + HALF, 0x80, HALF), RECEIVE(.offset = HALF, .length = HALF);
    ON(A) {
        stop_peer();
        POST(.offset = MIB, .length = 8 * MIB);
        if (row == DEREGISTER) OK(ibv_dereg_mr(mr));
        if (row == FLUSH) force_state(IBV_QPS_ERR), SENT(WR_FLUSH_ERR);
        if (row == RESET) force_state(IBV_QPS_RESET);
        if (row == DESTROY) OK(ibv_destroy_qp(qp));
        memset(buffer, 0xff, HALF);
        OK(kill(peer.pid, SIGCONT));
        if (row == DEREGISTER) SENT(LOC_PROT_ERR);
    }
    ON(B) expect_no_completion(recv_cq), CHECK(!memchr(buffer + HALF, 0xff, HALF));
    expect_anything(0, SIZE);
}

static const enum recall REVOCATIONS[] = {DEREGISTER, RESET, DESTROY};

CASE_FOR(REVOCATIONS, no_byte_changes_once_access_is_revoked) {
    uint8_t *memory = map_private(SIZE), *landing = memory + HALF;
    for (int round = 0; round < 6; round++) {
        CONNECT(.memory = memory, .size = SIZE, .timeout = 12, .retries = 1);
        if (round % 2) warm_up();
        ON(B) *landing = ~pattern(A, 0);
        ON(A) {
            do post_transfer(IBV_WR_RDMA_WRITE, 0, 0, HALF);
            while (next_completion(send_cq).status == IBV_WC_SUCCESS);
        } else {
            while (*(volatile uint8_t *)landing != pattern(A, 0))
                OK(ibv_poll_cq(recv_cq, 1, &(struct ibv_wc){})), relax();
            if (row == DEREGISTER) OK(ibv_dereg_mr(mr));
            if (row == RESET) force_state(IBV_QPS_RESET);
            if (row == DESTROY) OK(ibv_destroy_qp(qp));
            memset(landing, 0xff, HALF);
        }
        ON(B) CHECK(*landing == 0xff && memcmp(landing, landing + 1, HALF - 1) == 0);
        expect_anything(HALF, HALF);
    }
}

static void *stop_peer_soon(void *stopped) {
    usleep(random() % 1000);
    stop_peer();
    *(atomic_bool *)stopped = true;
    return NULL;
}

CASE(a_helper_that_is_stopped_holds_nothing_up_and_writes_nothing_later) {
    CONNECT(.size = SIZE);
    expect_connection_works();
    ON(B) RECEIVE(.length = 0);
    ON(A) {
        for (int round = 0; round < 30; round++) {
            atomic_bool stopped = false;
            pthread_t stopper;
            OK(pthread_create(&stopper, NULL, stop_peer_soon, &stopped));
            do post_transfer(IBV_WR_RDMA_READ, MIB + round, 0, 2 * MIB), SENT(SUCCESS);
            while (!stopped);
            OK(pthread_join(stopper, NULL));
            EXPECT_COPY(HALF, 2 * MIB, MIB + round);
            memset(buffer + HALF, 0, 2 * MIB);
            expect_anything(HALF, 2 * MIB);
            OK(kill(peer.pid, SIGCONT));
            usleep(2000);
            CHECK(buffer[HALF] == 0 && !memcmp(buffer + HALF, buffer + HALF + 1, 2 * MIB - 1));
        }
        DO(SUCCESS, .length = 0);
    } else {
        RECEIVED(SUCCESS);
    }
}

static const enum side SIDES[] = {A, B};

CASE_FOR(SIDES, losing_process_vm_at_one_end_costs_no_retry) {
    CONNECT(.size = SIZE, .retries = 0, .rnr_retries = 0, .timeout = 20);
    warm_up();
    for (size_t round = 0; round < 2; round++) {
        for (size_t i = 0; i < COUNT(WAYS); i++)
            transfer(WAYS[i].opcode, 2 * i + round, 0, 9 * MIB);
        if (round == 0 && me == row) refuse_process_vm();
    }
}

/* In the buffer's mapping. */
static size_t bytes_on_huge_pages(void) {
    void *start, *end = NULL;
    size_t kibibytes = 0;
    char line[300];
    FILE *file = MADE(fopen("/proc/self/smaps", "r"));
    while (end <= (void *)buffer)
        sscanf(MADE(fgets(line, sizeof line, file)), "%p-%p", &start, &end);
    while (!sscanf(MADE(fgets(line, sizeof line, file)), "AnonHugePages: %zu", &kibibytes))
        continue;
    fclose(file);
    return kibibytes * KIB;
}

static uint8_t *map_aligned(size_t size) {
    return (uint8_t *)roundup((uintptr_t)map_private(size + HUGE_PAGE), HUGE_PAGE);
}

static bool has_huge_pages(void) {
    uint8_t *page = memset(map_aligned(HUGE_PAGE), 1, HUGE_PAGE);
    return system("grep -qF '[never]' /sys/kernel/mm/transparent_hugepage/enabled") != 0 &&
           madvise(page, HUGE_PAGE, ADVICE_COLLAPSE) == 0;
}

CASE(only_registered_memory_that_is_busy_moves_to_huge_pages) {
    /* It starts on small pages even where huge ones are the rule. */
    OK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
    CONNECT(.memory = map_aligned(SIZE + HUGE_PAGE) + 4 * KIB, .size = SIZE);
    transfer(IBV_WR_SEND, 0, 0, HALF);
    OK(prctl(PR_SET_THP_DISABLE, 0, 0, 0, 0));
    for (int pass = 0; pass < 3; pass++) transfer(IBV_WR_SEND, 0, 0, HALF);
    CHECK_EQUAL(bytes_on_huge_pages(), 0);
    warm_up();
    size_t moved = bytes_on_huge_pages();
    /* The kernel may refuse some. The region's two ends share theirs with other memory. */
    CHECK(moved <= SIZE - HUGE_PAGE && (moved > 0) == has_huge_pages());
}
