/* The device, and what its verbs make of bad arguments. */
#include "../case.h"

CASE(list_is_the_same_every_time) {
    int count;
    struct ibv_device **first = MADE(ibv_get_device_list(&count));
    struct ibv_device *device = first[0];
    CHECK_EQUAL(count, 1);
    CHECK(first[1] == NULL);
    ibv_free_device_list(first);
    CHECK(MADE(ibv_get_device_list(NULL))[0] == device);
    OK(strcmp(ibv_get_device_name(device), "softhca0"));

    open_device();
    CHECK(context->device == device);
    CHECK_EQUAL(query_device().node_guid, ibv_get_device_guid(device));
}

CASE(port_is_active_and_has_the_default_partition) {
    open_device();
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    CHECK_EQUAL(port.state, IBV_PORT_ACTIVE);
    CHECK_EQUAL(port.link_layer, self.lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET);
    __be16 pkey;
    OK(ibv_query_pkey(context, 1, 0, &pkey));
    CHECK_EQUAL(pkey, 0xffff);
    CHECK_EQUAL(ibv_get_pkey_index(context, 1, pkey), 0);

    CHECK_EQUAL(ibv_get_pkey_index(context, 1, htons(0x1234)), -1);
    CHECK_EQUAL(ibv_query_pkey(context, 1, port.pkey_tbl_len, &pkey), -1);
    CHECK_EQUAL(ibv_query_gid(context, 1, port.gid_tbl_len, &(union ibv_gid){}), -1);
    CHECK_EQUAL(ibv_query_port(context, 0, &port), EINVAL);
    CHECK_EQUAL(ibv_query_port(context, query_device().phys_port_cnt + 1, &port), EINVAL);
}

CASE(queries_stay_within_an_older_callers_struct) {
    open_device();
    struct verbs_context *table = verbs_get_ctx(context);
    _Alignas(8) uint8_t space[512];
    memset(space, 0xee, sizeof space);
    OK((ibv_query_port)(context, 1, (void *)space));
    CHECK_EQUAL(space[48], 0xee);
    OK(table->query_port(context, 1, (void *)space, 52));
    CHECK_EQUAL(space[52], 0xee);
    OK(table->query_device_ex(context, NULL, (void *)space, 304));
    CHECK_EQUAL(space[304], 0xee);
    OK(table->query_device_ex(context, NULL, (void *)space, sizeof space));
    CHECK_EQUAL(space[sizeof space - 1], 0);
}

CASE(gid_table_agrees_with_single_queries) {
    open_device();
    struct ibv_gid_entry table[256], entry;
    ssize_t count = ibv_query_gid_table(context, table, COUNT(table), 0);
    CHECK(count > 0);
    for (ssize_t i = 0; i < count; i++) {
        OK(ibv_query_gid_ex(context, table[i].port_num, table[i].gid_index, &entry, 0));
        OK(memcmp(&entry, &table[i], sizeof entry));
        CHECK_EQUAL(entry.gid_type, self.lid ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2);
        CHECK_EQUAL(entry.ndev_ifindex == 0, self.lid != 0);
    }
    CHECK_EQUAL(ibv_query_gid_table(context, table, count - 1, 0), -EINVAL);
    CHECK_EQUAL(ibv_query_gid_ex(context, 1, 0, &entry, 1), EINVAL);
    CHECK_EQUAL(ibv_query_gid_ex(context, 1, table[count - 1].gid_index + 1, &entry, 0), ENODATA);
}

CASE(creation_past_a_limit_is_refused) {
    MAKE();
    struct ibv_device_attr limit = query_device();
    REFUSED(ibv_create_cq(context, 0, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, limit.max_cqe + 1, NULL, NULL, 0), EINVAL);
    REFUSED(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors), EINVAL);

    const struct ibv_qp_cap too_much[] = {
        {limit.max_qp_wr + 1, 1, 1, 1, 0},
        {1, limit.max_qp_wr + 1, 1, 1, 0},
        {1, 1, limit.max_sge + 1, 1, 0},
        {1, 1, 1, limit.max_sge + 1, 0},
        {1, 1, 1, 1, 1 << 20},
    };
    struct ibv_qp_init_attr attr = {.send_cq = send_cq, .recv_cq = recv_cq, .qp_type = IBV_QPT_RC};
    for (size_t i = 0; i < COUNT(too_much); i++) {
        attr.cap = too_much[i];
        REFUSED(ibv_create_qp(pd, &attr), EINVAL);
    }
    attr.cap = (struct ibv_qp_cap){limit.max_qp_wr, limit.max_qp_wr, limit.max_sge, limit.max_sge};
    MADE(ibv_create_qp(pd, &attr));
    attr.send_cq = NULL;
    REFUSED(ibv_create_qp(pd, &attr), EINVAL);

    struct ibv_srq_init_attr deep = {.attr = {limit.max_srq_wr + 1, 1}};
    struct ibv_srq_init_attr wide = {.attr = {1, limit.max_srq_sge + 1}};
    REFUSED(ibv_create_srq(pd, &deep), EINVAL);
    REFUSED(ibv_create_srq(pd, &wide), EINVAL);
}

CASE(objects_in_use_cannot_be_destroyed) {
    CONNECT(.with_srq = true, .with_channel = true);
    CHECK_EQUAL(ibv_dealloc_pd(pd), EBUSY);
    CHECK_EQUAL(ibv_destroy_cq(send_cq), EBUSY);
    CHECK_EQUAL(ibv_destroy_cq(recv_cq), EBUSY);
    CHECK_EQUAL(ibv_destroy_srq(srq), EBUSY);
    CHECK_EQUAL(ibv_destroy_comp_channel(channel), EBUSY);
    expect_connection_works();
    meet();
    close_endpoint();
}

CASE(anything_in_a_domain_keeps_it) {
    MAKE();
    struct ibv_pd *domain = MADE(ibv_alloc_pd(context));
    struct ibv_ah_attr path = attributes_for(IBV_QPS_RTR).ah_attr;
    struct ibv_ah *handle = MADE(ibv_create_ah(domain, &path));
    CHECK_EQUAL(ibv_dealloc_pd(domain), EBUSY);
    OK(ibv_destroy_ah(handle));
    struct ibv_mr *region = MADE(ibv_reg_mr(domain, buffer, 8, 0));
    CHECK_EQUAL(ibv_dealloc_pd(domain), EBUSY);
    OK(ibv_dereg_mr(region));
    struct ibv_srq *queue =
        MADE(ibv_create_srq(domain, &(struct ibv_srq_init_attr){.attr = {1, 1}}));
    CHECK_EQUAL(ibv_dealloc_pd(domain), EBUSY);
    OK(ibv_destroy_srq(queue));
    OK(ibv_dealloc_pd(domain));
}

CASE(closing_a_context_takes_its_objects_along) {
    CONNECT(IMPATIENT);
    ON(B) OK(ibv_close_device(context));
    ON(A) DO(RETRY_EXC_ERR, .opcode = IBV_WR_RDMA_WRITE);
}

CASE(what_is_not_built_says_so) {
    MAKE();
    struct ibv_qp_init_attr raw = {
        .send_cq = send_cq, .recv_cq = recv_cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RAW_PACKET};
    struct ibv_srq_init_attr_ex tags = {.attr = {1, 1},
                                        .srq_type = IBV_SRQT_TM,
                                        .pd = pd,
                                        .cq = recv_cq,
                                        .tm_cap = {1, 1},
                                        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                     IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM};
    REFUSED(ibv_create_qp(pd, &raw), EOPNOTSUPP);
    REFUSED(ibv_create_srq_ex(context, &tags), EOPNOTSUPP);
    REFUSED(ibv_create_flow(qp, &(struct ibv_flow_attr){}), EOPNOTSUPP);
    REFUSED(ibv_create_wq(context, &(struct ibv_wq_init_attr){}), EOPNOTSUPP);
    REFUSED(ibv_create_counters(context, &(struct ibv_counters_init_attr){}), EOPNOTSUPP);
    REFUSED(ibv_create_comp_cntr(context, &(struct ibv_comp_cntr_init_attr){}), EOPNOTSUPP);
    REFUSED(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0), EOPNOTSUPP);
    REFUSED(ibv_import_device(context->cmd_fd), EOPNOTSUPP);
    CHECK_EQUAL(ibv_query_ece(qp, &(struct ibv_ece){}), EOPNOTSUPP);
    CHECK_EQUAL(ibv_set_ece(qp, &(struct ibv_ece){}), EOPNOTSUPP);
}
