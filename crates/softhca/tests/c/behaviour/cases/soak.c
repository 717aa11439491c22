/* Mixed, checked traffic over connections that come and go, for `--rounds` seconds. */
#include "../case.h"

#include <time.h>

enum { SLOTS = 16, SLOT = 64 * KIB, SOURCE = SLOTS * SLOT, COUNTER = SOURCE + 2 * SLOT };

/* Connections enough to fill the pool of sockets that give packets their source ports. */
enum { WARM_UP = 300 };

struct step {
    enum ibv_wr_opcode opcode;
    size_t from, length;
};

static uint64_t bytes, increments;

/* Both sides draw the same steps. Each has a slot of its own to land in. */
static void burst(enum side sender) {
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM,
                                          IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                          IBV_WR_ATOMIC_FETCH_AND_ADD};
    struct step steps[SLOTS];
    int receives = 0;
    for (int i = 0; i < SLOTS; i++) {
        enum ibv_wr_opcode opcode = opcodes[random() % COUNT(opcodes)];
        size_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : random() % (2 << random() % 16);
        steps[i] = (struct step){opcode, SOURCE + random() % SLOT, length};
        bytes += length;
        if (me != sender && (opcode == IBV_WR_SEND || opcode == IBV_WR_RDMA_WRITE_WITH_IMM))
            RECEIVE(.offset = i * SLOT, .length = SLOT), receives++;
    }
    ON(sender) {
        for (int i = 0; i < SLOTS; i++) {
            bool reads = steps[i].opcode == IBV_WR_RDMA_READ,
                 adds = steps[i].opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
            POST(.opcode = steps[i].opcode, .length = steps[i].length, .compare_add = 1,
                 .offset = reads || adds ? i * SLOT : steps[i].from,
                 .remote_offset = adds    ? COUNTER
                                  : reads ? steps[i].from
                                          : i * SLOT);
        }
        for (int i = 0; i < SLOTS; i++) SENT(SUCCESS);
    }
    while (receives--) RECEIVED(SUCCESS);
    meet();
    for (int i = 0; i < SLOTS; i++) {
        if (steps[i].opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
            if (me == sender) EXPECT_WORD(i * SLOT, increments++);
        } else if ((steps[i].opcode == IBV_WR_RDMA_READ) == (me == sender)) {
            EXPECT_COPY(i * SLOT, steps[i].length, steps[i].from);
        }
    }
}

static void report(const char *when, struct usage held) {
    printf("%s: %ld descriptors, %ld mappings, %ld KiB resident\n", when, held.descriptors,
           held.mappings, held.resident_bytes / KIB);
}

CASE(no_wrong_byte_and_no_growth) {
    const size_t size = COUNTER + 8;
    adopt_buffer(map_private(size), size);
    set_word(COUNTER, 0);
    /* Keeps the library's state alive, so that a leak would add up. */
    open_device();
    struct usage warm = {};
    unsigned long connections = 0;
    for (time_t start = time(NULL), elapsed = 0;
         elapsed <= options.rounds || connections < 2 * WARM_UP; connections++) {
        open_device();
        CONNECT(.memory = buffer, .size = size, .mtu = IBV_MTU_256 + random() % 3, .timeout = 15,
                .with_srq = random() % 2, .with_channel = random() % 2);
        for (int i = random() % 8; i >= 0; i--) burst(random() % 2);
        meet();
        close_endpoint();
        /* Once warm, a long run takes rests, in which the library's threads fall asleep. */
        if (elapsed > 10 && connections > WARM_UP) usleep(random() % 60000);
        elapsed = time(NULL) - start;
        SHARE(A, elapsed);
        if (!warm.threads && elapsed > options.rounds / 4 && connections >= WARM_UP) warm = usage();
    }
    uint64_t theirs;
    exchange(&increments, &theirs, sizeof theirs);
    EXPECT_WORD(COUNTER, theirs);

    struct usage last = usage();
    printf("%lu connections, %lu MiB checked\n", connections, bytes / MIB);
    report("once warm", warm);
    report("at the end", last);
    CHECK_EQUAL(last.descriptors, warm.descriptors);
    CHECK(last.mappings <= warm.mappings + 4 &&
          last.resident_bytes <= warm.resident_bytes + 4 * MIB);
}
