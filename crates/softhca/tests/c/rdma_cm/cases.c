/* cm_cases NAME: each case plays both ends on one host, through two event channels. */
#include "cm.h"

#include <fcntl.h>
#include <infiniband/ib.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#define LOCAL address("127.0.0.1", PORT)
#define OWN address("192.0.2.1", PORT)

static struct rdma_event_channel *client, *server;
static struct rdma_cm_id *active, *passive;

static struct rdma_cm_event *request(struct sockaddr *remote, struct rdma_conn_param *offer) {
    resolve(active, remote);
    OK(rdma_connect(active, offer));
    struct rdma_cm_event *event = EXPECT(server, CONNECT_REQUEST);
    equip(passive = event->id);
    return event;
}

/* Returns the active side's event. */
static struct rdma_cm_event establish(struct rdma_conn_param *answer) {
    OK(rdma_accept(passive, answer));
    struct rdma_cm_event event = *EXPECT(client, ESTABLISHED);
    EXPECT(server, ESTABLISHED);
    send_message(active, 1, NULL);
    receive_message(passive, 1);
    send_message(passive, 2, NULL);
    receive_message(active, 2);
    return event;
}

static struct ibv_qp_attr attributes_of(struct rdma_cm_id *id) {
    struct ibv_qp_attr attributes;
    int mask = IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;
    OK(ibv_query_qp(id->qp, &attributes, mask, &(struct ibv_qp_init_attr){}));
    return attributes;
}

static int is_readable(struct rdma_event_channel *channel) {
    return poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, 0);
}

static void set_flag(struct rdma_cm_id *id, int option) {
    OK(rdma_set_option(id, RDMA_OPTION_ID, option, &(int){1}, sizeof(int)));
}

static uint8_t data[255];
#define WITH_DATA(length)                                                                          \
    (&(struct rdma_conn_param){.private_data = data, .private_data_len = length, .retry_count = 7})

static void expect_data(struct rdma_cm_event *event, int length) {
    CHECK(event->param.conn.private_data_len == length);
    OK(memcmp(event->param.conn.private_data, data, length));
}

static void private_data(void) {
    listen_at(server, RDMA_PS_TCP, LOCAL);
    expect_data(request(LOCAL, WITH_DATA(56)), 56);
    struct rdma_cm_event established = establish(WITH_DATA(196));
    expect_data(&established, 196);

    resolve(active = new_id(client, RDMA_PS_TCP), LOCAL);
    FAILS(rdma_connect(active, WITH_DATA(57)), EINVAL);
    OK(rdma_connect(active, NULL));
    passive = EXPECT(server, CONNECT_REQUEST)->id;
    FAILS(rdma_reject(passive, data, 149), EINVAL);
    OK(rdma_reject(passive, data, 148));
    expect_data(expect(client, RDMA_CM_EVENT_REJECTED, 28), 148);
}

static void read_depths(void) {
    listen_at(server, RDMA_PS_TCP, LOCAL);
    struct rdma_conn_param offer = {.responder_resources = 3, .initiator_depth = 5, .retry_count = 7};
    struct rdma_conn_param seen = request(LOCAL, &offer)->param.conn;
    CHECK(seen.responder_resources == 5 && seen.initiator_depth == 3);
    seen = establish(NULL).param.conn;
    CHECK(seen.responder_resources == 3 && seen.initiator_depth == 5);
    struct ibv_qp_attr near = attributes_of(active), far = attributes_of(passive);
    CHECK(near.max_dest_rd_atomic == 4 && near.max_rd_atomic == 8);
    CHECK(far.max_dest_rd_atomic == 8 && far.max_rd_atomic == 4);
}

static void disconnection(void) {
    listen_at(server, RDMA_PS_TCP, LOCAL);
    request(LOCAL, NULL);
    establish(NULL);
    CHECK(rdma_get_src_port(active) == rdma_get_dst_port(passive));
    OK(rdma_disconnect(passive));
    EXPECT(client, DISCONNECTED);
    OK(rdma_disconnect(active));
    EXPECT(server, DISCONNECTED);
    EXPECT(client, TIMEWAIT_EXIT);
    EXPECT(server, TIMEWAIT_EXIT);
    dispose(active);
    dispose(passive);
}

static void no_listener(void) {
    resolve(active, LOCAL);
    OK(rdma_connect(active, NULL));
    CHECK(is_readable(client));
    expect(client, RDMA_CM_EVENT_REJECTED, 8);
}

static void late_listener(void) {
    struct rdma_cm_id *listener = new_id(server, RDMA_PS_TCP);
    OK(rdma_bind_addr(listener, LOCAL));
    resolve(active, LOCAL);
    OK(rdma_connect(active, NULL));
    OK(rdma_listen(listener, 0));
    EXPECT(server, CONNECT_REQUEST);
}

static void foreign_address(void) {
    FAILS(rdma_bind_addr(active, address("192.0.2.200", PORT)), EADDRNOTAVAIL);
    OK(rdma_resolve_addr(active, NULL, address("192.0.2.200", PORT), 2000));
    expect(client, RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH);
}

static void wildcard(void) {
    struct rdma_cm_id *listener = listen_at(server, RDMA_PS_TCP, address("::", 0));
    int port = ntohs(rdma_get_src_port(listener));
    CHECK(port != 0 && listener->verbs == NULL);
    const char *ips[] = {"127.0.0.1", "127.0.1.1", "::1", "192.0.2.1", "2001:db8::1"};
    for (size_t i = 0; i < sizeof ips / sizeof *ips; i++) {
        active = new_id(client, RDMA_PS_TCP);
        CHECK(request(address(ips[i], port), NULL)->listen_id == listener);
        OK(memcmp(rdma_get_local_addr(passive), address(ips[i], port), 8));
        establish(NULL);
    }
}

static void loopback(void) {
    struct rdma_cm_id *listener = listen_at(server, RDMA_PS_TCP, LOCAL);
    CHECK(listener->verbs == NULL);
    FAILS(rdma_bind_addr(new_id(server, RDMA_PS_TCP), OWN), EADDRNOTAVAIL);
    CHECK(request(OWN, NULL)->listen_id == listener);
    establish(NULL);
}

static void flush_rights(void) {
    listen_at(server, RDMA_PS_TCP, OWN);
    for (int reads = 0; reads < 2; reads++, active = new_id(client, RDMA_PS_TCP)) {
        request(OWN, &(struct rdma_conn_param){.initiator_depth = reads});
        struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT};
        OK(rdma_init_qp_attr(passive, &attributes, &(int){0}));
        CHECK((attributes.qp_access_flags & 0x300) == (reads ? 0x300 : 0));
    }
}

static void absent_host(void) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    OK(rdma_resolve_addr(active, NULL, address("192.0.2.99", PORT), 300));
    expect(client, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
    clock_gettime(CLOCK_MONOTONIC, &end);
    CHECK((end.tv_sec - start.tv_sec) * 1000 + (end.tv_nsec - start.tv_nsec) / 1000000 >= 299);
    resolve(active, OWN);
}

/* Connects, and leaves the peer's disconnection and one of its messages waiting. */
static void leave_a_message_and_disconnect(int looks_first) {
    request(LOCAL, NULL);
    establish(NULL);
    OK(fcntl(server->fd, F_SETFL, O_NONBLOCK));
    if (looks_first) FAILS(rdma_get_cm_event(server, &(struct rdma_cm_event *){0}), EAGAIN);
    send_message(active, 3, NULL);
    OK(rdma_disconnect(active));
}

static void completions_come_before_a_disconnection(void) {
    listen_at(server, RDMA_PS_TCP, LOCAL);
    leave_a_message_and_disconnect(1);
    int waiter = epoll_create(1);
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
    OK(epoll_ctl(waiter, EPOLL_CTL_ADD, server->fd, &edge));
    CHECK(epoll_wait(waiter, &edge, 1, -1) == 1);
    FAILS(rdma_get_cm_event(server, &(struct rdma_cm_event *){0}), EAGAIN);
    CHECK(epoll_wait(waiter, &edge, 1, 0) == 1);
    EXPECT(server, DISCONNECTED);
}

static void a_readable_channel_has_its_event(void) {
    listen_at(server, RDMA_PS_TCP, LOCAL);
    leave_a_message_and_disconnect(0);
    CHECK(is_readable(server));
    EXPECT(server, DISCONNECTED);
    receive_message(passive, 3);
}

/* Says when it is ready for the test to do something to the device. */
static struct rdma_cm_id *connect_and_await(enum rdma_cm_event_type type) {
    listen_at(server, RDMA_PS_TCP, address("0.0.0.0", PORT + 1));
    struct rdma_cm_id *listener = listen_at(server, RDMA_PS_TCP, OWN);
    request(OWN, NULL);
    establish(NULL);
    puts("ready"), fflush(stdout);
    CHECK(expect(client, type, 0)->id == active);
    struct rdma_cm_id *first = expect(server, type, 0)->id, *second = expect(server, type, 0)->id;
    CHECK(first == listener ? second == passive : first == passive && second == listener);
    CHECK(!is_readable(client) && !is_readable(server));
    return listener;
}

static void address_change(void) {
    connect_and_await(RDMA_CM_EVENT_ADDR_CHANGE);
    send_message(active, 3, NULL);
    receive_message(passive, 3);
}

static void device_removal(void) {
    struct rdma_cm_id *listener = connect_and_await(RDMA_CM_EVENT_DEVICE_REMOVAL);
    FAILS(rdma_listen(listener, 0), ENXIO);
    dispose(active), dispose(passive);
    OK(rdma_destroy_id(listener));
}

static void options(void) {
    struct rdma_cm_id *first = new_id(server, RDMA_PS_TCP), *second = new_id(server, RDMA_PS_TCP);
    set_flag(first, RDMA_OPTION_ID_REUSEADDR);
    OK(rdma_bind_addr(first, OWN));
    FAILS(rdma_bind_addr(second, OWN), EADDRINUSE);
    set_flag(second, RDMA_OPTION_ID_REUSEADDR);
    OK(rdma_bind_addr(second, OWN));
    FAILS(rdma_listen(first, 0), EADDRINUSE);
    OK(rdma_destroy_id(second));
    OK(rdma_listen(first, 0));

    second = new_id(server, RDMA_PS_TCP);
    FAILS(rdma_bind_addr(second, address("::", PORT)), EADDRNOTAVAIL);
    set_flag(second, RDMA_OPTION_ID_AFONLY);
    OK(rdma_bind_addr(second, address("::", PORT)));

    OK(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){104}, 1));
    OK(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){19}, 1));
    FAILS(rdma_set_option(active, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(int){0}, 4), EINVAL);
    request(OWN, NULL);
    establish(NULL);
    struct ibv_qp_attr near = attributes_of(active), far = attributes_of(passive);
    CHECK(near.timeout == 19 && far.timeout == 19);
    if (near.ah_attr.is_global)
        CHECK(near.ah_attr.grh.traffic_class == 104 && far.ah_attr.grh.traffic_class == 104);
}

static void polled_channel(void) {
    struct rdma_cm_event *event;
    OK(fcntl(client->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(client, &event), EAGAIN);
    CHECK(!is_readable(client));
    struct rdma_cm_id *other = new_id(client, RDMA_PS_TCP);
    OK(rdma_resolve_addr(active, NULL, LOCAL, 2000));
    OK(rdma_resolve_addr(other, NULL, LOCAL, 2000));
    CHECK(EXPECT(client, ADDR_RESOLVED)->id == active);
    CHECK(is_readable(client));
    OK(rdma_destroy_id(other));
    CHECK(!is_readable(client));
    FAILS(rdma_get_cm_event(client, &event), EAGAIN);
}

static void *await_address(void *unused) {
    EXPECT(client, ADDR_RESOLVED);
    return NULL;
}

static void *await_interruption(void *unused) {
    FAILS(rdma_get_cm_event(client, &(struct rdma_cm_event *){NULL}), EINTR);
    return NULL;
}

static void ignore(int signal) {}

static void blocking_channel(void) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, await_address, NULL));
    OK(rdma_resolve_addr(active, NULL, LOCAL, 2000));
    OK(pthread_join(thread, NULL));

    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(pthread_create(&thread, NULL, await_interruption, NULL));
    while (pthread_tryjoin_np(thread, NULL) == EBUSY) {
        pthread_kill(thread, SIGUSR1);
        usleep(1000);
    }

    void *result;
    OK(pthread_create(&thread, NULL, await_address, NULL));
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
    OK(rdma_resolve_route(active, 2000));
    EXPECT(client, ROUTE_RESOLVED);
}

static atomic_int waiters;

/* Returns the errno of a wait that should never end. */
static void *await_nothing(void *channel) {
    struct rdma_event_channel copy = *(struct rdma_event_channel *)channel;
    struct rdma_cm_event *event;
    waiters++;
    rdma_get_cm_event(&copy, &event);
    return (void *)(long)errno;
}

/* The wait goes on, unless the close came first. rping exits like this. */
static void channel_closed_under_a_waiter(void) {
    int survivors = 0;
    for (int round = 0; round < 200; round++) {
        struct rdma_event_channel *channel = new_channel();
        pthread_t thread;
        void *result;
        OK(pthread_create(&thread, NULL, await_nothing, channel));
        while (waiters == round) sched_yield();
        for (int turn = 0; turn < round / 2; turn++) sched_yield();
        rdma_destroy_event_channel(channel);
        usleep(1000);
        pthread_cancel(thread);
        OK(pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED || result == (void *)EBADF);
        survivors += result == PTHREAD_CANCELED;
    }
    CHECK(survivors > 0);
}

static void migration(void) {
    struct rdma_event_channel *old = server;
    struct rdma_cm_id *listener = listen_at(old, RDMA_PS_TCP, LOCAL);
    resolve(active, LOCAL);
    OK(rdma_connect(active, NULL));
    OK(rdma_migrate_id(listener, server = new_channel()));
    CHECK(is_readable(server) && !is_readable(old));
    rdma_destroy_event_channel(old);
    equip(passive = EXPECT(server, CONNECT_REQUEST)->id);
    OK(rdma_migrate_id(passive, server = new_channel()));
    establish(NULL);
}

static void killed_peer(void) {
    int ready[2];
    OK(pipe(ready));
    pid_t child = fork();
    if (child == 0) {
        listen_at(server = new_channel(), RDMA_PS_TCP, LOCAL);
        close(ready[1]);
        equip(passive = EXPECT(server, CONNECT_REQUEST)->id);
        OK(rdma_accept(passive, NULL));
        EXPECT(server, ESTABLISHED);
        send_message(passive, 1, NULL);
        pause();
    }
    close(ready[1]);
    OK(read(ready[0], data, 1));
    resolve(active, LOCAL);
    OK(rdma_connect(active, NULL));
    EXPECT(client, ESTABLISHED);
    receive_message(active, 1);
    OK(kill(child, SIGKILL));
    CHECK(waitpid(child, NULL, 0) == child);
    listen_at(server, RDMA_PS_TCP, LOCAL);
    EXPECT(client, DISCONNECTED);
}

/* From the kernel's rdma_user_cm.h, which cannot be included beside librdmacm's header. */
enum { CREATE_ID = 0, DESTROY_ID = 1, LISTEN = 7, GET_OPTION = 13, JOIN_MCAST = 22 };
struct header {
    uint32_t command;
    uint16_t in, out;
};

static ssize_t command(int fd, uint32_t number, const void *body, uint16_t size, uint16_t out) {
    struct {
        struct header header;
        char body[512];
    } whole = {{number, size, out}};
    memcpy(whole.body, body, size);
    return write(fd, &whole, sizeof whole.header + size);
}

static void malformed_commands(void) {
    listen_at(server, RDMA_PS_TCP, LOCAL);
    request(LOCAL, NULL);
    int fd = new_channel()->fd;
    FAILS(write(fd, "abc", 3), EINVAL);
    FAILS(write(fd, &(struct header){LISTEN, 8, 0}, 8), EINVAL);
    FAILS(command(fd, 1000, data, 8, 0), EINVAL);
    for (int number = 0; number <= JOIN_MCAST; number++)
        if (number != GET_OPTION) FAILS(command(fd, number, data, 2, 512), EINVAL);
    /* The first handles belong to the other channels. */
    for (uint32_t id = 0; id < 3; id++) {
        struct {
            uint64_t response;
            uint32_t id, reserved;
        } destroy = {(uintptr_t)data, id};
        FAILS(command(fd, DESTROY_ID, &destroy, sizeof destroy, 4), EINVAL);
    }
    struct {
        uint64_t user, response;
        uint16_t space;
    } create = {.response = 8, .space = RDMA_PS_TCP};
    FAILS(command(fd, CREATE_ID, &create, sizeof create, 4), EFAULT);
    establish(NULL);
}

static void infiniband_addresses(void) {
    struct sockaddr_ib ib = {.sib_family = AF_IB, .sib_pkey = 0xffff};
    struct rdma_cm_id *listener = listen_at(server, RDMA_PS_IB, (struct sockaddr *)&ib);
    ib = *(struct sockaddr_ib *)rdma_get_local_addr(listener);
    CHECK(be64toh(ib.sib_sid) >> 16 == RDMA_PS_IB);
    OK(ibv_query_gid(rdma_get_devices(NULL)[0], 1, 0, (union ibv_gid *)&ib.sib_addr));
    active = new_id(client, RDMA_PS_IB);
    expect_data(request((struct sockaddr *)&ib, WITH_DATA(92)), 92);
    establish(NULL);
}

static void datagram_lookup(void) {
    listen_at(server, RDMA_PS_UDP, LOCAL);
    active = new_id(client, RDMA_PS_UDP);
    expect_data(request(LOCAL, WITH_DATA(180)), 180);
    OK(rdma_accept(passive, WITH_DATA(136)));
    struct rdma_cm_event *event = EXPECT(client, ESTABLISHED);
    expect_data(event, 136);
    CHECK(event->param.ud.qp_num == passive->qp->qp_num && event->param.ud.qkey == RDMA_UDP_QKEY);
    send_message(active, 1, &event->param.ud);
    receive_message(passive, 1);
}

static void multicast_in(const char *own, const char *group) {
    struct rdma_cm_id *members[3];
    struct rdma_ud_param to;
    for (int i = 0; i < 3; i++) {
        OK(rdma_bind_addr(members[i] = new_id(client, RDMA_PS_UDP), address(own, 0)));
        equip(members[i]);
        OK(rdma_join_multicast(members[i], address(group, 0), &members[i]));
        to = EXPECT(client, MULTICAST_JOIN)->param.ud;
        CHECK(to.private_data == &members[i]);
    }
    send_message(members[0], 1, &to);
    for (int i = 0; i < 3; i++) receive_message(members[i], 1);

    OK(rdma_leave_multicast(members[2], address(group, 0)));
    send_message(members[0], 2, &to);
    for (int i = 0; i < 2; i++) receive_message(members[i], 2);
    /* Had it heard the second message, that would have taken its one receive. */
    OK(rdma_join_multicast(members[2], address(group, 0), NULL));
    EXPECT(client, MULTICAST_JOIN);
    send_message(members[0], 3, &to);
    for (int i = 0; i < 3; i++) receive_message(members[i], 3);
}

static void multicast(void) {
    multicast_in("192.0.2.1", "239.1.2.3");
    multicast_in("2001:db8::1", "ff05::1234");
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(private_data),       CASE(read_depths),          CASE(disconnection),
        CASE(no_listener),        CASE(foreign_address),      CASE(wildcard),
        CASE(options),            CASE(polled_channel),       CASE(blocking_channel),
        CASE(migration),          CASE(killed_peer),          CASE(malformed_commands),
        CASE(infiniband_addresses), CASE(datagram_lookup),    CASE(multicast),
        CASE(loopback),           CASE(flush_rights),         CASE(absent_host),
        CASE(address_change),     CASE(device_removal),       CASE(a_readable_channel_has_its_event),
        CASE(channel_closed_under_a_waiter), CASE(completions_come_before_a_disconnection),
        CASE(late_listener),
    };
    for (size_t i = 0; i < sizeof data; i++) data[i] = i + 1;
    client = new_channel(), server = new_channel();
    active = new_id(client, RDMA_PS_TCP);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        if (argc == 2 && strcmp(argv[1], cases[i].name) == 0) return cases[i].run(), 0;
    fprintf(stderr, "no such case\n");
    return 2;
}
