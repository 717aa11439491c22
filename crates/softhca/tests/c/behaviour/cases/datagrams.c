/* UD queue pairs and address handles. */
#include "../case.h"

static size_t port_mtu(void) {
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    return 128 << port.active_mtu;
}

static struct ibv_wc received_datagram(size_t length, size_t from) {
    struct ibv_wc wc = RECEIVED(SUCCESS);
    CHECK_EQUAL(wc.byte_len, GRH_SIZE + length);
    CHECK_EQUAL(wc.src_qp, peer.qpn);
    CHECK_EQUAL(wc.slid, peer.lid);
    CHECK_EQUAL(wc.wc_flags & IBV_WC_GRH, self.lid ? 0 : IBV_WC_GRH);
    expect_anything(0, GRH_SIZE);
    EXPECT_COPY(GRH_SIZE, length, from);
    return wc;
}

CASE(data_follows_room_for_a_header) {
    CONNECT(.type = IBV_QPT_UD);
    const size_t sizes[] = {0, 1, 100, port_mtu()};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        ON(B) RECEIVE(.length = GRH_SIZE + sizes[i]);
        ON(A)
            DO(SUCCESS, .opcode = IBV_WR_SEND_WITH_IMM, .immediate = i, .offset = i,
               .length = sizes[i]);
        ON(B) CHECK_EQUAL(received_datagram(sizes[i], i).imm_data, i);
    }
}

CASE(the_header_may_go_to_a_piece_of_its_own) {
    CONNECT(.type = IBV_QPT_UD);
    ON(B) RECEIVE(.list = (struct ibv_sge[]){piece(500, GRH_SIZE), piece(0, 64)}, .count = 2);
    ON(A) DO(SUCCESS, .length = 64);
    ON(B) {
        RECEIVED(SUCCESS);
        expect_anything(500, GRH_SIZE);
        EXPECT_COPY(0, 64, 0);
    }
}

CASE(a_completion_is_enough_to_reply) {
    CONNECT(.type = IBV_QPT_UD);
    RECEIVE(.length = GRH_SIZE + 8);
    ON(A) DO(SUCCESS, .offset = 100);
    ON(B) {
        struct ibv_wc wc = received_datagram(8, 100);
        struct ibv_ah_attr back;
        OK(ibv_init_ah_from_wc(context, 1, &wc, (struct ibv_grh *)buffer, &back));
        CHECK(self.lid || memcmp(&back.grh.dgid, &peer.gid, sizeof peer.gid) == 0);
        ah = MADE(ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)buffer, 1));
        DO(SUCCESS, .offset = 200);
    }
    ON(A) received_datagram(8, 200);
}

CASE(a_wrong_qkey_is_dropped_and_a_controlled_one_means_our_own) {
    CONNECT(.type = IBV_QPT_UD);
    ON(B) RECEIVE(.length = GRH_SIZE + 8);
    ON(A) {
        DO(SUCCESS, .offset = 100, .qkey = QKEY + 1);
        DO(SUCCESS, .offset = 200, .qkey = 0x80000000);
    }
    ON(B) received_datagram(8, 200);
}

CASE(a_datagram_to_nobody_still_completes) {
    CONNECT(.type = IBV_QPT_UD);
    peer.qpn += 100;
    DO(SUCCESS);
    EXPECT_STATE(RTS);
}

CASE(a_datagram_longer_than_the_mtu_fails) {
    CONNECT(.type = IBV_QPT_UD);
    ON(B) RECEIVE(.length = 8 * KIB);
    ON(A) DO(LOC_LEN_ERR, .length = port_mtu() + 1);
    ON(B) expect_no_completion(recv_cq);
}

CASE(a_datagram_that_is_too_long_costs_a_shared_queue_one_receive) {
    CONNECT(.type = IBV_QPT_UD, .with_srq = true);
    ON(B) RECEIVE(.length = 100), RECEIVE(.length = 100);
    ON(A) DO(SUCCESS, .length = 100);
    ON(B) CHECK_EQUAL(RECEIVED(REM_INV_REQ_ERR).qp_num, qp->qp_num);
    qp = make_qp(), connect_endpoint();
    ON(A) DO(SUCCESS, .length = 100 - GRH_SIZE);
    ON(B) CHECK_EQUAL(received_datagram(100 - GRH_SIZE, 0).qp_num, qp->qp_num);
}

CASE(a_send_error_stops_only_the_send_queue) {
    CONNECT(.type = IBV_QPT_UD);
    RECEIVE(.length = GRH_SIZE + 8);
    ON(A) {
        DO(LOC_PROT_ERR, .lkey = ~mr->lkey);
        EXPECT_STATE(SQE);
        DO(WR_FLUSH_ERR);
    }
    ON(B) DO(SUCCESS, .offset = 100);
    ON(A) {
        received_datagram(8, 100);
        force_state(IBV_QPS_RTS);
        DO(SUCCESS, .offset = 200);
    }
    ON(B) received_datagram(8, 200);
}

CASE(a_bad_address_is_refused) {
    MAKE(.type = IBV_QPT_UD);
    struct ibv_ah_attr good = attributes_for(IBV_QPS_RTS).ah_attr, bad = good;
    bad.port_num = 99;
    REFUSED(ibv_create_ah(pd, &bad), EINVAL);
    bad = good, bad.is_global = 1, bad.grh.sgid_index = 255;
    REFUSED(ibv_create_ah(pd, &bad), EINVAL);
    bad = good, bad.is_global = 0;
    if (!self.lid) REFUSED(ibv_create_ah(pd, &bad), EINVAL);
}
