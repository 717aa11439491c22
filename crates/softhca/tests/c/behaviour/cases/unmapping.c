/* Registered memory that goes while other things are going on, and what is left afterwards. */
#include "../case.h"

#define SIZE (512 * KIB)
#define WRITABLE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define STRANGE 0xee
enum { PIECES = 16, PIECE = 2 * SIZE / PIECES };

/* Each side has one. It is registered whole, and lost piece by piece. */
static uint8_t *doomed;
static uint8_t *strangers[PIECES];
static atomic_int next_piece, lost_pieces;

static void lose_piece(int index) {
    uint8_t *piece = doomed + index * PIECE;
    switch (index * 7 % 5 + (options.shared_memory && index * 7 % 5 == 0)) {
    case 0:
        OK(madvise(piece, PIECE, MADV_DONTNEED));
        break;
    case 1:
        CHECK(mmap(piece, PIECE, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) == piece);
        break;
    case 2:
        OK(mprotect(piece, PIECE, PROT_NONE));
        return;
    case 3:
        OK(munmap(piece, PIECE));
        return;
    case 4:
        void *elsewhere = map_private(PIECE);
        CHECK(mremap(piece, PIECE, PIECE, MREMAP_MAYMOVE | MREMAP_FIXED, elsewhere) == elsewhere);
        CHECK(mmap(elsewhere, PIECE, WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0) == elsewhere);
        piece = elsewhere;
    }
    strangers[index] = memset(piece, STRANGE, PIECE);
}

static void *lose_pieces(void *unused) {
    for (int index; (index = next_piece++) < PIECES; lost_pieces++) {
        usleep(random() % 200);
        lose_piece(index);
    }
    return unused;
}

static void unmap_in_handler(int signal) {
    int saved = errno;
    if (next_piece < PIECES) OK(munmap(doomed + next_piece++ * PIECE, PIECE)), lost_pieces++;
    errno = saved;
}

/* Passes a stretch of A's buffer through both doomed regions and back. */
static void relay(struct ibv_mr *own, struct ibv_mr theirs, size_t length) {
    size_t source = random() % (SIZE - length + 1), there = (uintptr_t)theirs.addr - peer.address;
    struct ibv_sge middle = {(uintptr_t)doomed + random() % (2 * SIZE - length), length, own->lkey};
    size_t first = there + random() % (SIZE - length + 1), second = first + SIZE;
#define ACCESS(kind, where, ...)                                                                   \
    DO(SUCCESS, .opcode = IBV_WR_RDMA_##kind, .rkey = theirs.rkey, .remote_offset = where,         \
       __VA_ARGS__)
    ACCESS(WRITE, first, .offset = source, .length = length);
    ACCESS(READ, first, .list = &middle, .count = 1);
    ACCESS(WRITE, second, .list = &middle, .count = 1);
    ACCESS(READ, second, .offset = SIZE, .length = length);
    expect_pattern(SIZE, length, A, source);
}

static const bool IN_HANDLERS[] = {false, true};

CASE_FOR(IN_HANDLERS, no_byte_strays_under_traffic) {
    CONNECT(.size = 2 * SIZE);
    timer_t timer;
    signal(SIGUSR1, unmap_in_handler);
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGUSR1}, &timer));
    for (unsigned round = 0; round < 10 + options.rounds; round++) {
        doomed = (options.shared_memory ? map_shared : map_private)(2 * SIZE);
        struct ibv_mr theirs, *own = MADE(ibv_reg_mr(pd, doomed, 2 * SIZE, FULL_ACCESS));
        memset(strangers, 0, sizeof strangers);
        next_piece = lost_pieces = 0;
        if (me == B) RECEIVE(.length = 0);
        exchange(own, &theirs, sizeof theirs);

        pthread_t threads[2];
        struct timespec often = {0, 170000};
        if (row) OK(timer_settime(timer, 0, &(struct itimerspec){often, often}, NULL));
        for (size_t i = 0; !row && i < COUNT(threads); i++)
            threads[i] = start_thread(lose_pieces, NULL);
        ON(A) {
            do relay(own, theirs, (size_t[]){8, 3000, 70 * KIB, SIZE}[random() % 4]);
            while (lost_pieces < PIECES);
            DO(SUCCESS, .length = 0);
        }
        /* In every other round, B's own thread places the data. */
        if (round % 2) meet();
        if (me == B) RECEIVED(SUCCESS);
        while (lost_pieces < PIECES) usleep(100);
        for (size_t i = 0; !row && i < COUNT(threads); i++) OK(pthread_join(threads[i], NULL));
        OK(timer_settime(timer, 0, &(struct itimerspec){}, NULL));

        ON(A) relay(own, theirs, SIZE);
        meet();
        for (int index = 0; index < PIECES; index++)
            for (size_t i = 0; strangers[index] && i < PIECE; i++)
                CHECK_EQUAL(strangers[index][i], STRANGE);
        OK(ibv_dereg_mr(own));
    }
}

static void cycle(size_t size, size_t regions) {
    uint8_t *memory = memset(map_private(size), 1, size);
    struct ibv_mr *all[regions];
    for (size_t i = 0; i < regions; i++) {
        size_t offset = random() % size;
        all[i] = MADE(ibv_reg_mr(pd, memory + offset, 1 + random() % (size - offset), FULL_ACCESS));
    }
    OK(madvise(memory + size / 4, size / 4, MADV_DONTNEED));
    OK(munmap(memory, size));
    for (size_t i = 0; i < regions; i++) OK(ibv_dereg_mr(all[i]));
}

CASE(pages_that_were_kept_go_with_their_last_region) {
    open_device();
    ON(A) {
        const size_t size = 64 * MIB;
        cycle(MIB, 50);
        struct usage before = usage();
        uint8_t *memory = memset(map_private(size), 1, size);
        struct ibv_mr *whole = MADE(ibv_reg_mr(pd, memory, size, 0));
        struct ibv_mr *quarter = MADE(ibv_reg_mr(pd, memory + size / 2, size / 4, 0));
#define EXPECT_QUARTERS(count)                                                                     \
    CHECK_EQUAL((usage().resident_bytes - before.resident_bytes + size / 8) / (size / 4), count)
        OK(munmap(memory, size));
        EXPECT_QUARTERS(4);
        OK(ibv_dereg_mr(whole));
        EXPECT_QUARTERS(1);
        OK(ibv_dereg_mr(quarter));
        for (int i = 0; i < 100; i++) cycle(MIB, 1 + i % 50);
        EXPECT_QUARTERS(0);
        CHECK_EQUAL(usage().mappings, before.mappings);
    }
}

CASE(untouched_memory_takes_none) {
    open_device();
    ON(A) {
        const size_t size = 16 * KIB * MIB;
        uint8_t *memory = map_private(size);
        long before = usage().resident_bytes;
        MADE(ibv_reg_mr(pd, memory, size, FULL_ACCESS));
        OK(munmap(memory, size));
        CHECK(usage().resident_bytes - before < 8 * (long)MIB);
    }
}

static atomic_bool is_over;

static void *churn(void *unused) {
    while (!is_over) cycle(64 * KIB, 3);
    return unused;
}

CASE(a_forked_child_has_none_of_its_parents_pins) {
    CONNECT(.memory = map_private(256 * KIB));
    ON(B) {
        pthread_t thread = start_thread(churn, NULL);
        for (int i = 0; i < 40; i++) {
            /* The second kind runs no handlers. */
            pid_t child = i % 2 ? fork() : _Fork();
            if (child == 0) {
                OK(munmap(buffer, setup.size));
                if (i % 2) cycle(64 * KIB, 3);
                _exit(0);
            }
            expect_child_succeeds(child);
        }
        is_over = true;
        OK(pthread_join(thread, NULL));
    }
    expect_connection_works();
}

static void *map_and_unmap(void *unused) {
    while (!is_over)
        OK(munmap(mremap(map_private(PAGE), PAGE, 2 * PAGE, MREMAP_MAYMOVE), 2 * PAGE));
    return unused;
}

CASE(the_hooks_go_in_with_the_first_region_while_threads_use_them) {
    uint8_t before[64];
    memcpy(before, munmap, sizeof before);
    open_device();
    OK(memcmp(before, munmap, sizeof before));
    pthread_t threads[] = {start_thread(map_and_unmap, NULL), start_thread(map_and_unmap, NULL)};
    usleep(2000);
    expect_pages_are_kept_by("fixed");
    CHECK(memcmp(before, munmap, sizeof before) != 0);
    is_over = true;
    for (size_t i = 0; i < COUNT(threads); i++) OK(pthread_join(threads[i], NULL));
}

CASE(reregistering_keeps_the_pages_unless_it_names_an_address) {
    CONNECT(.memory = map_private(256 * KIB));
    ON(B) {
        OK(madvise(buffer, PAGE, MADV_DONTNEED));
        expect_bytes(0, (uint8_t[PAGE]){}, PAGE);
        OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL_ACCESS));
    }
    ON(A) DO(SUCCESS, .opcode = IBV_WR_RDMA_READ), EXPECT_COPY(0, 8, 0);
    ON(B) OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, buffer, setup.size, 0));
    ON(A) DO(SUCCESS, .opcode = IBV_WR_RDMA_READ), EXPECT_WORD(0, 0);
}

CASE(an_on_demand_region_keeps_nothing) {
    CONNECT(.memory = map_private(256 * KIB), .mr_access = FULL_ACCESS | IBV_ACCESS_ON_DEMAND);
    ON(B) {
        MADE(ibv_reg_mr(pd, buffer, PAGE, FULL_ACCESS));
        OK(madvise(buffer, PAGE, MADV_DONTNEED));
        expect_bytes(0, (uint8_t[PAGE]){}, PAGE);
    }
    ON(A) DO(SUCCESS, .opcode = IBV_WR_RDMA_READ), EXPECT_WORD(0, 0);
}

/* The test has it give large blocks back at once. */
CASE(under_another_allocator) {
    expect_pages_are_kept_by("free reuse dontneed");
}

/* The test runs it under valgrind, a sanitizer or a debugger. */
CASE(under_a_tool) {
    expect_pages_are_kept_by("munmap fixed dontneed failure shrink");
}
