#include "case.h"

#include <ctype.h>

struct setup setup;
struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_xrcd *xrcd;
struct ibv_comp_channel *channel;
struct ibv_cq *send_cq, *recv_cq;
struct ibv_srq *srq;
struct ibv_qp *qp;
struct ibv_ah *ah;
struct ibv_mr *mr;
struct card self, peer;

static int gid_index;

static bool by_lid(void) {
    return strcmp(options.address, "lid") == 0;
}

static void find_own_address(void) {
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    self.lid = port.lid;
    OK(ibv_query_gid(context, 1, gid_index = 0, &self.gid));
    if (by_lid()) return;

    union ibv_gid wanted = {.raw = {[10] = 0xff, 0xff}};
    if (strcmp(options.address, "local") == 0) {
        /* IPv4 comes right after the link-local GID, if the host has any. */
        if (!ibv_query_gid(context, 1, 1, &wanted) && wanted.global.interface_id)
            gid_index = 1, self.gid = wanted;
        return;
    }
    CHECK(inet_pton(AF_INET, options.address, wanted.raw + 12) ||
          inet_pton(AF_INET6, options.address, wanted.raw));
    while (memcmp(&self.gid, &wanted, sizeof wanted) != 0)
        OK(ibv_query_gid(context, 1, ++gid_index, &self.gid));
}

void open_device(void) {
    struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
    context = MADE(ibv_open_device(MADE(devices[0])));
    ibv_free_device_list(devices);
    pd = MADE(ibv_alloc_pd(context));
    find_own_address();
}

struct ibv_cq *make_cq(void *tag) {
    if (!setup.wc_flags) return MADE(ibv_create_cq(context, setup.cq_depth, tag, channel, 0));
    struct ibv_cq_init_attr_ex attr = {
        .cqe = setup.cq_depth, .cq_context = tag, .channel = channel, .wc_flags = setup.wc_flags};
    return ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(context, &attr)));
}

static bool is_xrc_target(void) {
    return setup.type == IBV_QPT_XRC_SEND && me == B;
}

struct ibv_srq *make_srq(void) {
    struct ibv_srq_init_attr_ex attr = {.attr = {.max_wr = setup.depth, .max_sge = setup.sges},
                                        .comp_mask = IBV_SRQ_INIT_ATTR_PD,
                                        .pd = pd};
    if (!is_xrc_target()) return MADE(ibv_create_srq_ex(context, &attr));

    struct ibv_xrcd_init_attr unnamed = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                                         .fd = -1, .oflags = O_CREAT};
    attr.xrcd = xrcd = xrcd ?: MADE(ibv_open_xrcd(context, &unnamed));
    attr.comp_mask |= IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    attr.srq_type = IBV_SRQT_XRC;
    attr.cq = recv_cq;
    struct ibv_srq *numbered = MADE(ibv_create_srq_ex(context, &attr));
    OK(ibv_get_srq_num(numbered, &self.srqn));
    return numbered;
}

struct ibv_qp *make_qp_on(struct ibv_cq *sends, struct ibv_cq *receives, struct ibv_srq *shared) {
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = sends,
        .recv_cq = receives,
        .srq = shared,
        .cap = {setup.depth, setup.depth, setup.sges, setup.sges, .max_inline_data = 128},
        .qp_type = setup.type,
        .sq_sig_all = setup.signal_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD | (setup.send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
        .pd = pd,
        .send_ops_flags = setup.send_ops};
    if (is_xrc_target())
        attr = (struct ibv_qp_init_attr_ex){
            .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    return MADE(ibv_create_qp_ex(context, &attr));
}

struct ibv_qp *make_qp(void) {
    return make_qp_on(send_cq, recv_cq, srq);
}

void make_endpoint(struct setup wanted) {
    setup = wanted;
    if (!context) open_device();
    void *memory = setup.memory ?: (options.shared_memory ? map_shared : map_private)(setup.size);
    if (memory != buffer) adopt_buffer(memory, setup.size);
    mr = MADE(ibv_reg_mr(pd, buffer, setup.size, setup.mr_access));
    channel = setup.with_channel ? MADE(ibv_create_comp_channel(context)) : NULL;
    send_cq = make_cq(&send_cq);
    recv_cq = make_cq(&recv_cq);
    srq = setup.with_srq || is_xrc_target() ? make_srq() : NULL;
    qp = make_qp();
    self.address = (uintptr_t)buffer;
    self.rkey = mr->rkey;
    self.qpn = qp->qp_num;
    self.pid = getpid();
    peer = self;
}

struct ibv_qp_attr attributes_for(enum ibv_qp_state state) {
    struct ibv_ah_attr path = {.dlid = peer.lid, .is_global = !by_lid(), .port_num = 1};
    if (path.is_global)
        path.grh = (struct ibv_global_route){peer.gid, .sgid_index = gid_index, .hop_limit = 64};
    return (struct ibv_qp_attr){.qp_state = state,
                                .cur_qp_state = qp->state,
                                .port_num = 1,
                                .qkey = QKEY,
                                .qp_access_flags = setup.qp_access,
                                .ah_attr = path,
                                .path_mtu = setup.mtu,
                                .dest_qp_num = peer.qpn + setup.qpn_error,
                                .rq_psn = FIRST_PSN,
                                .sq_psn = FIRST_PSN + setup.psn_error,
                                .max_dest_rd_atomic = setup.served_reads,
                                .max_rd_atomic = setup.reads,
                                .min_rnr_timer = setup.rnr_timer,
                                .timeout = setup.timeout,
                                .retry_cnt = setup.retries,
                                .rnr_retry = setup.rnr_retries};
}

int required_mask(enum ibv_qp_type type, enum ibv_qp_state next) {
    bool datagram = type == IBV_QPT_UD, reliable = !datagram && type != IBV_QPT_UC;
    int mask = IBV_QP_STATE;
    if (next == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    if (next == IBV_QPS_RTR && !datagram)
        mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (next == IBV_QPS_RTR && reliable && type != IBV_QPT_XRC_SEND)
        mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (next == IBV_QPS_RTS) mask |= IBV_QP_SQ_PSN | (reliable ? IBV_QP_TIMEOUT : 0);
    if (next == IBV_QPS_RTS && reliable && type != IBV_QPT_XRC_RECV)
        mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    return mask;
}

static void advance(struct ibv_qp *own, enum ibv_qp_state state, uint32_t peer_qpn) {
    while (own->state < state) {
        struct ibv_qp_attr attr = attributes_for(own->state + 1);
        attr.dest_qp_num = peer_qpn + setup.qpn_error;
        OK(ibv_modify_qp(own, &attr, required_mask(own->qp_type, attr.qp_state)));
        CHECK_EQUAL(own->state, attr.qp_state);
    }
}

void advance_to(enum ibv_qp_state state) {
    advance(qp, state, peer.qpn);
}

uint32_t connect_qp(struct ibv_qp *own) {
    uint32_t peer_qpn;
    exchange(&own->qp_num, &peer_qpn, sizeof peer_qpn);
    advance(own, IBV_QPS_RTS, peer_qpn);
    meet();
    return peer_qpn;
}

void force_state(enum ibv_qp_state state) {
    OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

void connect_endpoint(void) {
    self.qpn = qp->qp_num;
    exchange(&self, &peer, sizeof peer);
    if (setup.to_self) peer = self;
    advance_to(setup.state);
    struct ibv_ah_attr path = attributes_for(setup.state).ah_attr;
    if (setup.type == IBV_QPT_UD) ah = MADE(ibv_create_ah(pd, &path));
    meet();
}

void reconnect(void) {
    meet();
    force_state(IBV_QPS_RESET);
    connect_endpoint();
}

void close_endpoint(void) {
    if (ah) OK(ibv_destroy_ah(ah));
    if (qp) OK(ibv_destroy_qp(qp));
    if (srq) OK(ibv_destroy_srq(srq));
    if (xrcd) OK(ibv_close_xrcd(xrcd));
    OK(ibv_destroy_cq(send_cq));
    OK(ibv_destroy_cq(recv_cq));
    if (channel) OK(ibv_destroy_comp_channel(channel));
    if (mr) OK(ibv_dereg_mr(mr));
    OK(ibv_dealloc_pd(pd));
    OK(ibv_close_device(context));
    ah = NULL, xrcd = NULL, context = NULL;
}

struct ibv_qp_attr query_qp(void) {
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &(struct ibv_qp_init_attr){}));
    return attr;
}

struct ibv_device_attr query_device(void) {
    struct ibv_device_attr attr;
    OK(ibv_query_device(context, &attr));
    return attr;
}

static bool is_stopped(pid_t pid) {
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = MADE(fopen(path, "r"));
    CHECK_EQUAL(fscanf(file, "%*d %*s %c", &state), 1);
    fclose(file);
    return state == 'T';
}

void stop_peer(void) {
    OK(kill(peer.pid, SIGSTOP));
    while (!is_stopped(peer.pid)) relax();
}

bool is_member(pid_t pid) {
    char entry[32], *report = NULL;
    snprintf(entry, sizeof entry, "\"pid\": %d", pid);
    FILE *status = MADE(popen("softhca status --json", "r"));
    CHECK(getdelim(&report, &(size_t){0}, 0, status) > 0);
    OK(pclose(status));
    const char *found = report;
    while ((found = strstr(found, entry)) && isdigit(found[strlen(entry)])) found++;
    bool listed = found;
    free(report);
    return listed;
}

void warm_up(void) {
    struct ibv_qp *own = qp;
    struct card other = peer;
    size_t half = setup.size / 2;
    qp = make_qp();
    peer = self, peer.qpn = qp->qp_num;
    advance_to(IBV_QPS_RTS);
    for (int pass = 0; pass < 34; pass++) {
        RECEIVE(.offset = half, .length = half);
        DO(SUCCESS, .length = half);
        RECEIVED(SUCCESS);
    }
    OK(ibv_destroy_qp(qp));
    expect_bytes(half, buffer, half);
    qp = own, peer = other;
}
