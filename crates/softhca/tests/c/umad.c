/* Uses the management files as the kernel's headers describe them. The host has LID 1. */
#include <assert.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/ib_user_mad.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define FAILS(call, error) assert((call) == -1 && errno == (error))

enum { MAD = 256, SA = 3, SA_HEADERS = 56, GET = 1, GET_TABLE = 0x12, NODE_INFO = 0x11 };

struct message {
    struct ib_user_mad_hdr header;
    uint8_t mad[8192];
};
static const size_t HEADER = sizeof(struct ib_user_mad_hdr);

static int open_umad(void)
{
    int file = open("/dev/infiniband/umad0", O_RDWR);
    assert(file >= 0);
    return file;
}

static uint32_t register_agent(int file, uint8_t class, uint8_t version, uint64_t methods)
{
    struct ib_user_mad_reg_req2 request = {
        .qpn = class == SA, .mgmt_class = class, .mgmt_class_version = version,
        .method_mask = {methods}, .rmpp_version = class == SA,
    };
    assert(ioctl(file, IB_USER_MAD_REGISTER_AGENT2, &request) == 0);
    return request.id;
}

static struct message request(uint8_t class, uint8_t version, uint8_t method, uint16_t lid)
{
    static uint8_t transaction;
    return (struct message){
        .header = {.lid = htobe16(lid), .qpn = htobe32(class == SA), .qkey = htobe32(0x80010000),
                   .timeout_ms = 60000},
        .mad = {version == 0x80 ? 0x80 : 1, class, version, method, [15] = ++transaction,
                [17] = NODE_INFO},
    };
}

static void send_mad(int file, const struct message *message, size_t length)
{
    assert(write(file, message, HEADER + length) == HEADER + length);
}

static void short_header(void)
{
    const size_t header = sizeof(struct ib_user_mad_hdr_old);
    struct ib_user_mad_reg_req registration = {.mgmt_class = 1, .mgmt_class_version = 1};
    int file = open_umad();
    assert(ioctl(file, IB_USER_MAD_REGISTER_AGENT, &registration) == 0 && registration.id == 0);
    FAILS(ioctl(file, IB_USER_MAD_ENABLE_PKEY), EINVAL);

    struct message message = request(1, 1, GET, 2);
    uint8_t *mad = memmove((uint8_t *)&message + header, message.mad, MAD);
    assert(write(file, &message, header + MAD) == header + MAD);
    FAILS(read(file, &message, header + MAD - 1), EINVAL);
    assert(read(file, &message, header + MAD) == header + MAD);
    assert(message.header.length == header + MAD && be16toh(message.header.lid) == 2);
    assert(mad[3] == 0x81 && mad[64 + 2] == 2 /* a switch */);
}

static void refusals(void)
{
    int file = open_umad();
    struct message message = request(1, 1, GET, 2), reply;
    FAILS(write(file, &message, HEADER + MAD), EIO);
    uint32_t agent = register_agent(file, 1, 1, 0);
    message.header.id = 32;
    FAILS(write(file, &message, HEADER + MAD), EINVAL);
    message.header.id = agent;
    FAILS(write(file, &message, HEADER + 35), EINVAL);
    FAILS(write(file, &message, HEADER + MAD + 1), EINVAL);
    for (int i = 0; i < 3; i++) {
        send_mad(file, &message, MAD);
        assert(read(file, &reply, sizeof reply) == HEADER + MAD && reply.header.status == 0);
    }
    struct message astray = request(0x81, 1, GET, 0xffff);
    memset(astray.mad + 32, 0xff, 4);
    astray.mad[7] = 1;
    astray.mad[129] = 2; /* The first hop is by a port that is not this file's. */
    FAILS(write(file, &astray, HEADER + MAD), EINVAL);

    assert(ioctl(file, IB_USER_MAD_UNREGISTER_AGENT, &agent) == 0);
    FAILS(ioctl(file, IB_USER_MAD_UNREGISTER_AGENT, &agent), EINVAL);
    FAILS(write(file, &message, HEADER + MAD), EIO);
    struct ib_user_mad_reg_req2 unknown = {.flags = 6};
    FAILS(ioctl(file, IB_USER_MAD_REGISTER_AGENT2, &unknown), EINVAL);
    assert(unknown.flags == IB_USER_MAD_USER_RMPP);
    fcntl(file, F_SETFL, O_NONBLOCK);
    FAILS(read(file, &reply, sizeof reply), EAGAIN);
    FAILS(open("/dev/infiniband/umad1", O_RDWR), ENOENT);
}

static void timeout(void)
{
    int file = open_umad();
    register_agent(file, 1, 1, 0);
    struct message message = request(1, 1, GET, 99), reply;
    message.header.timeout_ms = 5;
    message.header.retries = 2;
    send_mad(file, &message, MAD);
    assert(read(file, &reply, sizeof reply) == HEADER + 24 && reply.header.status == ETIMEDOUT);
    assert(memcmp(reply.mad + 12, message.mad + 12, 12) == 0);
}

/* Far more than a socket holds, before reading any. */
static void backlog(void)
{
    int file = open_umad();
    register_agent(file, 1, 1, 0);
    struct message message = request(1, 1, GET, 2);
    for (uint32_t i = 0; i < 3000; i++) {
        memcpy(message.mad + 12, &i, 4);
        send_mad(file, &message, MAD);
    }
    for (uint32_t i = 0; i < 3000; i++) {
        assert(read(file, &message, sizeof message) == HEADER + MAD);
        assert(memcmp(message.mad + 12, &i, 4) == 0);
    }
}

static void long_message(void)
{
    const size_t length = SA_HEADERS + 5001;
    int server = open_umad(), client = open_umad();
    register_agent(server, SA, 2, 1 << GET_TABLE);
    register_agent(client, SA, 2, 0);
    struct message table = request(SA, 2, GET_TABLE, 1), reply;
    send_mad(client, &table, MAD);
    assert(read(server, &table, sizeof table) == HEADER + MAD);
    table.mad[3] |= 0x80;
    table.mad[26] = 1; /* RMPP is active. */
    for (size_t i = SA_HEADERS; i < length; i++)
        table.mad[i] = i % 251;
    send_mad(server, &table, length);
    struct message behind = request(SA, 2, GET, 1);
    send_mad(client, &behind, MAD);

    FAILS(read(client, &reply, HEADER + MAD - 1), EINVAL);
    FAILS(read(client, &reply, HEADER + MAD), ENOSPC);
    assert(reply.header.length == HEADER + length);
    assert(poll(&(struct pollfd){client, POLLIN}, 1, 0) == 1);
    assert(read(client, &reply, reply.header.length) == HEADER + length);
    assert(memcmp(reply.mad + SA_HEADERS, table.mad + SA_HEADERS, length - SA_HEADERS) == 0);
    assert(read(client, &reply, sizeof reply) == HEADER + MAD && reply.mad[15] == behind.mad[15]);
    assert(poll(&(struct pollfd){client, POLLIN}, 1, 0) == 0);
}

static int is_manager(void)
{
    unsigned mask;
    FILE *file = fopen("/sys/class/infiniband/softhca0/ports/1/cap_mask", "r");
    assert(file && fscanf(file, "%x", &mask) == 1);
    fclose(file);
    return mask >> 1 & 1;
}

static void *take_issm(void *file)
{
    *(int *)file = open("/dev/infiniband/issm0", O_RDWR);
    return NULL;
}

static void issm(void)
{
    assert(!is_manager());
    int first = open("/dev/infiniband/issm0", O_NONBLOCK), second = -1;
    assert(first >= 0 && is_manager());
    pthread_t waiter;
    pthread_create(&waiter, NULL, take_issm, &second);
    FAILS(open("/dev/infiniband/issm0", O_NONBLOCK), EAGAIN);
    close(first);
    pthread_join(waiter, NULL);
    assert(second >= 0 && is_manager());
    close(second);
    while (is_manager())
        usleep(1000);
}

/* Sends an OPA Get(NodeInfo) by LID, and prints where its answer came from. */
static void opa_smp(uint32_t lid, uint16_t pkey_index)
{
    int file = open_umad();
    register_agent(file, 1, 0x80, 0);
    struct message message = request(1, 0x80, GET, lid);
    uint64_t gid[2] = {htobe64(0xfe80ull << 48), htobe64(0x00066aull << 40 | lid)};
    memcpy(message.header.gid, gid, sizeof gid);
    message.header.grh_present = 1;
    message.header.pkey_index = pkey_index;
    message.header.timeout_ms = 1;
    send_mad(file, &message, 2048);
    ssize_t length = read(file, &message, sizeof message) - HEADER;
    memcpy(gid, message.header.gid, sizeof gid);
    if (message.header.status)
        puts(strerror(message.header.status));
    else
        printf("%zd bytes from LID %#x, GID %016llx\n", length, be16toh(message.header.lid),
               (unsigned long long)be64toh(gid[1]));
}

int main(int argc, char **argv)
{
    if (argc == 3) {
        opa_smp(strtoul(argv[1], NULL, 0), atoi(argv[2]));
        return 0;
    }
    short_header();
    refusals();
    timeout();
    backlog();
    long_message();
    issm();
}
