/* The sizes that real stacks need, and what they cost. */
#include "../case.h"

/* What the objects made since `before` have cost must lie within this. */
static void expect_cost(struct usage before, size_t bytes) {
    struct usage now = usage();
    CHECK_EQUAL(now.descriptors, before.descriptors);
    CHECK_EQUAL(now.threads, before.threads);
    CHECK(now.mappings < before.mappings + 100);
    long grown = now.resident_bytes - before.resident_bytes;
    if (grown > (long)bytes) FAIL("memory grew by %ld bytes, more than %zu", grown, bytes);
}

CASE(sixty_five_thousand_qps) {
    CONNECT(.depth = 1024);
    expect_connection_works();
    CHECK(query_device().max_qp >= 65536);
    struct usage before = usage();
    for (int i = 1; i < 65536; i++) qp = make_qp();
    expect_cost(before, 65536 * 4 * KIB);
    connect_endpoint();
    expect_connection_works();
}

CASE(a_million_regions) {
    CONNECT();
    expect_connection_works();
    CHECK(query_device().max_mr >= 1000000);
    struct usage before = usage();
    ON(B) {
        for (int i = 1; i < 1000000; i++) mr = MADE(ibv_reg_mr(pd, buffer, 8 * KIB, FULL_ACCESS));
        expect_cost(before, 1000000 * 512);
    }
    self.rkey = mr->rkey;
    reconnect();
    expect_connection_works();
}

CASE(four_million_completions) {
    enum { ENTRIES = 4000000, DEPTH = 32768 };
    open_device();
    struct usage before = usage();
    MAKE(.cq_depth = ENTRIES, .depth = DEPTH);
    expect_cost(before, 8 * MIB);
    ON(A) {
        for (int i = 0; i < ENTRIES; i++) {
            if (i % DEPTH == 0) qp = make_qp(), advance_to(IBV_QPS_INIT), force_state(IBV_QPS_ERR);
            RECEIVE(.id = i);
        }
        for (int i = 0; i < ENTRIES; i++) CHECK_EQUAL(RECEIVED(WR_FLUSH_ERR).wr_id, i);
    }
}

CASE(gibibyte_messages) {
    const size_t size = 1024 * MIB, stride = 8191;
    CONNECT();
    uint64_t *words = map_private(size);
    madvise(words, size, MADV_HUGEPAGE);
    struct ibv_mr *region = MADE(ibv_reg_mr(pd, words, size, FULL_ACCESS));
    struct ibv_sge whole = {(uintptr_t)words, size, region->lkey};
    self.address = whole.addr, self.rkey = region->rkey;
    reconnect();

    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    ON(B) RECEIVE(.list = &whole, .count = 1);
    for (size_t n = 0; n < COUNT(opcodes); n++) {
        enum side source = opcodes[n] == IBV_WR_RDMA_READ ? B : A;
        ON(source)
            for (size_t i = size / 8 - 1; i < size; i -= stride) words[i] = i + n;
        ON(A) DO(SUCCESS, .opcode = opcodes[n], .list = &whole, .count = 1);
        ON(!source)
            for (size_t i = size / 8 - 1; i < size; i -= stride) CHECK_EQUAL(words[i], i + n);
    }
    ON(B) CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, size);
}

CASE(a_message_past_the_ports_limit_fails) {
    CONNECT();
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    size_t half = port.max_msg_sz / 2 + 1;
    void *memory = map_private(half);
    struct ibv_sge part = {(uintptr_t)memory, half,
                           MADE(ibv_reg_mr(pd, memory, half, IBV_ACCESS_ON_DEMAND))->lkey};
    ON(A) DO(LOC_LEN_ERR, .list = (struct ibv_sge[]){part, part}, .count = 2);
}
