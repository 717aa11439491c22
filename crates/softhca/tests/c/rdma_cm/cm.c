#include "cm.h"

#include <netdb.h>
#include <rdma/rdma_verbs.h>
#include <sched.h>

struct equipment {
    struct ibv_mr *mr;
    struct ibv_cq *cq;
    /* A receive can complete while we wait for a send. */
    int sent, received;
    uint8_t outgoing[MESSAGE_SIZE], incoming[GRH_SIZE + MESSAGE_SIZE];
};

struct rdma_event_channel *new_channel(void) {
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    return channel;
}

struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space) {
    struct rdma_cm_id *id;
    OK(rdma_create_id(channel, &id, NULL, space));
    return id;
}

struct sockaddr *address(const char *ip, int port) {
    static struct sockaddr_storage storage;
    struct addrinfo *found;
    OK(getaddrinfo(ip, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &found));
    memcpy(&storage, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    /* Both families keep the port in the same place. */
    ((struct sockaddr_in *)&storage)->sin_port = htons(port);
    return (struct sockaddr *)&storage;
}

struct rdma_cm_event *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type,
                             int status) {
    static __thread struct rdma_cm_event copy;
    static __thread uint8_t private_data[256];
    struct rdma_cm_event *event;
    for (;;) {
        OK(rdma_get_cm_event(channel, &event));
        /* This one comes when it will. */
        if (event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT || type == event->event) break;
        OK(rdma_ack_cm_event(event));
    }
    if (event->event != type || event->status != status) {
        fprintf(stderr, "%s with status %d instead of %s with %d\n", rdma_event_str(event->event),
                event->status, rdma_event_str(type), status);
        exit(1);
    }
    copy = *event;
    if (copy.param.conn.private_data_len)
        copy.param.conn.private_data =
            memcpy(private_data, copy.param.conn.private_data, copy.param.conn.private_data_len);
    OK(rdma_ack_cm_event(event));
    return &copy;
}

struct rdma_cm_id *listen_at(struct rdma_event_channel *channel, enum rdma_port_space space,
                             struct sockaddr *local) {
    struct rdma_cm_id *id = new_id(channel, space);
    OK(rdma_bind_addr(id, local));
    OK(rdma_listen(id, 0));
    return id;
}

void resolve(struct rdma_cm_id *id, struct sockaddr *remote) {
    OK(rdma_resolve_addr(id, NULL, remote, 2000));
    EXPECT(id->channel, ADDR_RESOLVED);
    OK(rdma_resolve_route(id, 2000));
    EXPECT(id->channel, ROUTE_RESOLVED);
    equip(id);
}

static void post_receive(struct rdma_cm_id *id) {
    struct equipment *own = id->context;
    OK(rdma_post_recv(id, NULL, own->incoming, sizeof own->incoming, own->mr));
}

void equip(struct rdma_cm_id *id) {
    struct equipment *own = id->context = calloc(1, sizeof *own);
    CHECK(own->mr = rdma_reg_msgs(id, own, sizeof *own));
    CHECK(own->cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0));
    struct ibv_qp_init_attr attributes = {
        .send_cq = own->cq, .recv_cq = own->cq, .cap = {2, 2, 1, 1}, .qp_type = id->qp_type};
    OK(rdma_create_qp(id, NULL, &attributes));
    post_receive(id);
}

void dispose(struct rdma_cm_id *id) {
    struct equipment *own = id->context;
    rdma_destroy_qp(id);
    OK(ibv_destroy_cq(own->cq));
    OK(ibv_dereg_mr(own->mr));
    free(own);
    OK(rdma_destroy_id(id));
}

static void await(struct equipment *own, int *count) {
    while (*count == 0) {
        struct ibv_wc completion;
        if (ibv_poll_cq(own->cq, 1, &completion) == 0) {
            sched_yield();
            continue;
        }
        CHECK(completion.status == IBV_WC_SUCCESS);
        ++*(completion.opcode & IBV_WC_RECV ? &own->received : &own->sent);
    }
    --*count;
}

static void fill(uint8_t *message, unsigned seed) {
    for (int i = 0; i < MESSAGE_SIZE; i++) message[i] = rand_r(&seed);
}

void send_message(struct rdma_cm_id *id, unsigned seed, struct rdma_ud_param *to) {
    struct equipment *own = id->context;
    struct ibv_ah *ah = NULL;
    fill(own->outgoing, seed);
    if (to) {
        CHECK(ah = ibv_create_ah(id->pd, &to->ah_attr));
        OK(rdma_post_ud_send(id, NULL, own->outgoing, MESSAGE_SIZE, own->mr, IBV_SEND_SIGNALED, ah,
                             to->qp_num));
    } else {
        OK(rdma_post_send(id, NULL, own->outgoing, MESSAGE_SIZE, own->mr, IBV_SEND_SIGNALED));
    }
    await(own, &own->sent);
    if (ah) OK(ibv_destroy_ah(ah));
}

void receive_message(struct rdma_cm_id *id, unsigned seed) {
    struct equipment *own = id->context;
    uint8_t expected[MESSAGE_SIZE];
    fill(expected, seed);
    await(own, &own->received);
    OK(memcmp(own->incoming + (id->qp_type == IBV_QPT_UD ? GRH_SIZE : 0), expected, MESSAGE_SIZE));
    post_receive(id);
}
