/* Sends, writes and reads on connected QPs. */
#include "../case.h"

#include <sys/param.h>

static const struct transfer {
    enum ibv_qp_type type;
    enum ibv_wr_opcode opcode;
    enum ibv_wc_opcode completes_as;
} TRANSFERS[] = {
    {IBV_QPT_RC, IBV_WR_SEND, IBV_WC_SEND},
    {IBV_QPT_RC, IBV_WR_SEND_WITH_IMM, IBV_WC_SEND},
    {IBV_QPT_RC, IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE},
    {IBV_QPT_RC, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE},
    {IBV_QPT_RC, IBV_WR_RDMA_READ, IBV_WC_RDMA_READ},
    {IBV_QPT_UC, IBV_WR_SEND, IBV_WC_SEND},
    {IBV_QPT_UC, IBV_WR_SEND_WITH_IMM, IBV_WC_SEND},
    {IBV_QPT_UC, IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE},
    {IBV_QPT_UC, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE},
};

static bool is_send(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static bool has_immediate(enum ibv_wr_opcode opcode) {
    return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

/* Does `work` from A, and returns to both sides once it has taken effect. A send lands where a
 * write would. */
static void carry_out(struct transfer how, struct work work, size_t length) {
    bool takes_receive = is_send(how.opcode) || has_immediate(how.opcode);
    work.opcode = how.opcode, work.id = 7, work.immediate = htonl(0x01020304);
    ON(B)
        RECEIVE(.id = 9, .offset = work.remote_offset,
                .length = is_send(how.opcode) ? length + 5 : 0);
    ON(A) {
        OK(post(work));
        struct ibv_wc wc = SENT(SUCCESS);
        CHECK(wc.wr_id == 7 && wc.qp_num == qp->qp_num && wc.opcode == how.completes_as);
        if (how.opcode == IBV_WR_RDMA_READ) CHECK_EQUAL(wc.byte_len, length);
        if (!takes_receive) DO(SUCCESS, .length = 0);
    }
    ON(B) {
        struct ibv_wc wc = RECEIVED(SUCCESS);
        bool written = how.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        CHECK(wc.wr_id == 9 && wc.qp_num == qp->qp_num);
        CHECK_EQUAL(wc.opcode, written ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV);
        CHECK_EQUAL(wc.byte_len, takes_receive ? length : 0);
        CHECK_EQUAL(wc.wc_flags & IBV_WC_WITH_IMM, has_immediate(how.opcode) ? IBV_WC_WITH_IMM : 0);
        if (has_immediate(how.opcode)) CHECK_EQUAL(ntohl(wc.imm_data), 0x01020304);
    }
}

CASE_FOR(TRANSFERS, every_size_arrives_intact) {
    const size_t sizes[] = {0,         1,          7,    8,    63,   64,   65,       255,
                            256,       1023,       1024, 1025, 4096, 4097, 16 * KIB, 64 * KIB + 3,
                            300 * KIB, 2 * MIB + 5};
    CONNECT(.type = row.type, .size = 3 * MIB);
    size_t offset = 0;
    for (size_t i = 0; i < COUNT(sizes); offset += sizes[i++] + 13) {
        /* Nothing paces an unreliable sender, so a network may rightly drop a long burst. */
        if (row.type == IBV_QPT_UC && sizes[i] > 100 * KIB) break;
        carry_out(row, WORK(.offset = offset + 3, .length = sizes[i], .remote_offset = offset),
                  sizes[i]);
        if (row.opcode == IBV_WR_RDMA_READ && me == A) EXPECT_COPY(offset + 3, sizes[i], offset);
        if (row.opcode != IBV_WR_RDMA_READ && me == B) EXPECT_COPY(offset, sizes[i], offset + 3);
    }
}

CASE_FOR(TRANSFERS, lists_are_gathered_and_scattered) {
    CONNECT(.type = row.type);
    for (size_t scale = 1, target = 0; scale <= 1000; scale *= 10, target += 20 * KIB) {
        const size_t starts[] = {200 * KIB, 5, 100 * KIB + 1, 150 * KIB};
        const size_t lengths[] = {3 * scale, 17 * scale, 0, 11 * scale};
        struct ibv_sge list[4];
        for (int i = 0; i < 4; i++) list[i] = piece(starts[i], lengths[i]);
        carry_out(row, WORK(.list = list, .count = 4, .remote_offset = target), 31 * scale);
        for (size_t i = 0, at = target; i < 4; at += lengths[i++]) {
            if (row.opcode == IBV_WR_RDMA_READ && me == A) EXPECT_COPY(starts[i], lengths[i], at);
            if (row.opcode != IBV_WR_RDMA_READ && me == B) EXPECT_COPY(at, lengths[i], starts[i]);
        }
    }
}

static const size_t LENGTHS[] = {40, 3000, 90 * KIB};

CASE_FOR(LENGTHS, a_send_fills_a_receives_pieces_in_order) {
    CONNECT();
    size_t first = row / 3, second = row / 2;
    struct ibv_sge list[] = {piece(200 * KIB, first), piece(7, 0), piece(100 * KIB + 1, second),
                             piece(9, row)};
    ON(B) RECEIVE(.list = list, .count = 4);
    ON(A) DO(SUCCESS, .length = row);
    ON(B) {
        CHECK_EQUAL(RECEIVED(SUCCESS).byte_len, row);
        EXPECT_COPY(200 * KIB, first, 0);
        EXPECT_COPY(100 * KIB + 1, second, first);
        EXPECT_COPY(9, row - first - second, first + second);
    }
}

CASE_FOR(TRANSFERS, an_empty_message_needs_no_key_or_list) {
    CONNECT(.type = row.type);
    peer.address = 0;
    carry_out(row, WORK(.list = &(struct ibv_sge){}, .count = 0, .rkey = 0), 0);
}

CASE(inline_data_is_copied_at_once_and_needs_no_key) {
    CONNECT();
    char text[] = "unregistered";
    ON(A) {
        struct ibv_sge list[] = {{(uintptr_t)text, 2}, {(uintptr_t)text + 2, 10, .lkey = 0xbad}};
        /* No receive is posted yet, so both have to wait. */
        POST(.list = list, .count = 2, .flags = IBV_SEND_INLINE);
        POST(.opcode = IBV_WR_RDMA_WRITE, .list = list, .count = 2, .remote_offset = 100,
             .flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED);
        memset(text, 0, sizeof text);
    }
    ON(B) RECEIVE(.length = 12);
    ON(A) SENT(SUCCESS);
    ON(B) expect_bytes(0, text, 12), expect_bytes(100, text, 12);
}

CASE(inline_data_has_a_limit) {
    CONNECT();
    size_t limit = query_qp().cap.max_inline_data;
    unsigned flags = IBV_SEND_INLINE | IBV_SEND_SIGNALED;
    ON(A) {
        CHECK(post(WORK(.opcode = IBV_WR_RDMA_WRITE, .length = limit + 1, .flags = flags)) != 0);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = limit, .flags = flags);
    }
    ON(B) EXPECT_COPY(0, limit, 0);
}

static const bool BOTH_WAYS[] = {false, true};

CASE_FOR(BOTH_WAYS, only_signalled_requests_complete) {
    CONNECT(.signal_all = row);
    ON(A) {
        for (int i = 1; i <= 12; i++)
            POST(.opcode = IBV_WR_RDMA_WRITE, .id = i, .flags = i % 4 ? 0 : IBV_SEND_SIGNALED);
        for (int i = 1; i <= 12; i++)
            if (row || i % 4 == 0) CHECK_EQUAL(SENT(SUCCESS).wr_id, i);
        expect_no_completion(send_cq);
    }
    ON(B) EXPECT_COPY(0, 8, 0);
}

CASE_FOR(LENGTHS, a_fence_waits_for_earlier_reads) {
    CONNECT();
    ON(A) {
        POST(.opcode = IBV_WR_RDMA_READ, .length = row, .flags = 0);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = row, .remote_offset = 128 * KIB,
           .flags = IBV_SEND_FENCE | IBV_SEND_SIGNALED);
        EXPECT_COPY(0, row, 0);
    }
    ON(B) expect_pattern(128 * KIB, row, B, 0);
}

CASE_FOR(LENGTHS, requests_take_effect_in_order) {
    CONNECT();
    ON(A) {
        POST(.length = row, .offset = 1, .flags = 0);
        POST(.opcode = IBV_WR_RDMA_WRITE, .length = row / 2, .offset = 2, .flags = 0);
        POST(.opcode = IBV_WR_RDMA_READ, .length = row, .offset = 128 * KIB);
        expect_no_completion(send_cq);
    }
    ON(B) {
        expect_pattern(0, row, B, 0);
        RECEIVE(.length = row);
    }
    ON(A) SENT(SUCCESS);
    size_t at = me == A ? 128 * KIB : 0;
    ON(B) RECEIVED(SUCCESS);
    expect_pattern(at, row / 2, A, 2);
    expect_pattern(at + row / 2, row - row / 2, A, 1 + row / 2);
}

CASE_FOR(LENGTHS, the_last_byte_of_a_write_shows_last) {
    CONNECT();
    volatile uint8_t *last = buffer + row - 1;
    *last = 0;
    meet();
    for (int round = 1; round <= 250; round++) {
        if (me == (round % 2 ? A : B)) {
            memset(buffer + 128 * KIB, round, row);
            DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 128 * KIB, .length = row);
            continue;
        }
        for (int spins = 0; *last != round; spins++)
            if (spins > 20000) relax();
        atomic_thread_fence(memory_order_acquire);
        for (size_t i = row; i-- > 0;) CHECK_EQUAL(buffer[i], round);
    }
    expect_anything(0, setup.size);
}

CASE_FOR(LENGTHS, a_qp_can_talk_to_itself) {
    CONNECT(.to_self = true, .size = 512 * KIB);
    RECEIVE(.offset = 100 * KIB, .length = row);
    DO(SUCCESS, .length = row);
    RECEIVED(SUCCESS);
    DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 1, .length = row,
       .remote_offset = 200 * KIB);
    DO(SUCCESS, .opcode = IBV_WR_RDMA_READ, .offset = 300 * KIB, .length = row, .remote_offset = 2);
    for (int i = 0; i < 3; i++) expect_pattern((i + 1) * 100 * KIB, row, me, i);
}

CASE(a_list_of_requests_stops_at_the_first_bad_one) {
    CONNECT();
    struct ibv_sge data = piece(0, 8);
    struct ibv_send_wr list[3], *bad;
    for (int i = 0; i < 3; i++)
        list[i] = (struct ibv_send_wr){.wr_id = i,
                                       .next = i < 2 ? &list[i + 1] : NULL,
                                       .sg_list = &data,
                                       .num_sge = 1,
                                       .opcode = i == 1 ? 99 : IBV_WR_RDMA_WRITE,
                                       .send_flags = IBV_SEND_SIGNALED,
                                       .wr.rdma = {peer.address + 8 * i, peer.rkey}};
    ON(A) {
        CHECK_EQUAL(ibv_post_send(qp, list, &bad), EINVAL);
        CHECK(bad == &list[1]);
        CHECK_EQUAL(SENT(SUCCESS).wr_id, 0);
        expect_no_completion(send_cq);
    }
    ON(B) EXPECT_COPY(0, 8, 0);
}

CASE(an_unreliable_send_without_a_receive_is_lost) {
    CONNECT(.type = IBV_QPT_UC);
    ON(A) {
        DO(SUCCESS, .offset = 100);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = 1, .remote_offset = 50);
    }
    ON(B) {
        while (*(volatile uint8_t *)(buffer + 50) != pattern(A, 0)) relax();
        EXPECT_COPY(50, 1, 0);
        RECEIVE();
    }
    ON(A) DO(SUCCESS, .offset = 200);
    ON(B) RECEIVED(SUCCESS), EXPECT_COPY(0, 8, 200);
}

/* Both sides send and poll at once, so that rings fill and wrap under a polling receiver. */
CASE(a_two_way_stream_keeps_order_and_content) {
    enum { MESSAGES = 3000, SLOTS = 16, SLOT = 80 * KIB, SOURCE = SLOTS * SLOT };
#define LENGTH(i) ((size_t)(i)*7919 % ((i) % 64 ? 600 : SLOT))
    CONNECT(.size = SOURCE + SLOT + MESSAGES, .depth = SLOTS);
    for (int i = 0; i < SLOTS; i++) RECEIVE(.id = i, .offset = i * SLOT, .length = SLOT);
    for (int posted = 0, sent = 0, received = 0; MIN(sent, received) < MESSAGES; relax()) {
        for (; posted < MIN(MESSAGES, sent + SLOTS); posted++)
            POST(.id = posted, .offset = SOURCE + posted, .length = LENGTH(posted));
        struct ibv_wc wc;
        for (; ibv_poll_cq(send_cq, 1, &wc); sent++) CHECK(!wc.status && wc.wr_id == sent);
        for (; ibv_poll_cq(recv_cq, 1, &wc); received++) {
            CHECK(!wc.status && wc.wr_id == received && wc.byte_len == LENGTH(received));
            EXPECT_COPY(received % SLOTS * SLOT, wc.byte_len, SOURCE + received);
            RECEIVE(.id = received + SLOTS, .offset = received % SLOTS * SLOT, .length = SLOT);
        }
    }
}

/* In a quick exchange an ACK may wait for the answer to its message, which here never comes. */
CASE(a_send_that_was_received_succeeds_though_the_receiver_dies_at_once) {
    CONNECT();
    RECEIVE(.length = 0);
    meet();
    for (int round = 0; round <= 200; round++) {
        if (me == A) POST(.length = 0);
        if (me == A && round == 200) break;
        if (me == A) SENT(SUCCESS);
        RECEIVED(SUCCESS);
        if (round == 200) _exit(0);
        RECEIVE(.length = 0);
        if (me == B) DO(SUCCESS, .length = 0);
    }
    outlive_peer();
    SENT(SUCCESS);
}
