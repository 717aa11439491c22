/* Checks, and the steps of a connection, for programs that use librdmacm. */
#pragma once

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s (%m)\n", __FILE__, __LINE__, #condition), exit(1)))
#define OK(call) CHECK((call) == 0)
#define FAILS(call, code) CHECK((call) == -1 && errno == (code))

#define PORT 7471
#define MESSAGE_SIZE 64
#define GRH_SIZE 40

struct rdma_event_channel *new_channel(void);
struct rdma_cm_id *new_id(struct rdma_event_channel *, enum rdma_port_space);
/* Valid until the next call. */
struct sockaddr *address(const char *ip, int port);

/* The next event, which must be this one. The copy is valid until the next call. */
struct rdma_cm_event *expect(struct rdma_event_channel *, enum rdma_cm_event_type, int status);
#define EXPECT(channel, type) expect(channel, RDMA_CM_EVENT_##type, 0)

struct rdma_cm_id *listen_at(struct rdma_event_channel *, enum rdma_port_space, struct sockaddr *);
/* Resolves the address and the route, and makes a QP. */
void resolve(struct rdma_cm_id *, struct sockaddr *);

/* Gives `id` a QP, a CQ and a registered buffer, with one receive posted. */
void equip(struct rdma_cm_id *);
/* Destroys all that, and the identifier. */
void dispose(struct rdma_cm_id *);
/* Sends a message made from `seed`: to the peer, or if `to` is given, as a datagram. */
void send_message(struct rdma_cm_id *, unsigned seed, struct rdma_ud_param *to);
/* Waits for that message, and posts the receive again. */
void receive_message(struct rdma_cm_id *, unsigned seed);
