/* Any memory can be registered, and registering changes nothing about it. */
#include "../case.h"

#include <sys/shm.h>

#define SIZE (256 * KIB)
#define WRITABLE (PROT_READ | PROT_WRITE)

static void *file_mapping(int flags, bool unlinked) {
    char name[] = "mapped-XXXXXX";
    int fd = mkstemp(name);
    OK(ftruncate(fd, SIZE + 64 * KIB));
    void *memory = mmap(NULL, SIZE, WRITABLE, flags, fd, 64 * KIB);
    close(fd);
    if (unlinked) unlink(name);
    return memory;
}

static void *heap(void) {
    return (char *)malloc(SIZE + 8) + 8;
}
static void *static_data(void) {
    static uint64_t data[SIZE / 8];
    return data;
}
static void *shared_file(void) {
    return file_mapping(MAP_SHARED, false);
}
static void *deleted_file(void) {
    return file_mapping(MAP_SHARED, true);
}
static void *private_file(void) {
    return file_mapping(MAP_PRIVATE, false);
}
static void *memfd(void) {
    return (char *)map_shared(SIZE + 24) + 24;
}
static void *anonymous_shared(void) {
    return mmap(NULL, SIZE, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static void *system_v(void) {
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    void *memory = shmat(id, NULL, 0);
    OK(shmctl(id, IPC_RMID, NULL));
    return memory;
}

static void *half_shared(void) {
    char *memory = map_shared(SIZE);
    mmap(memory + SIZE / 2, SIZE / 2, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return memory;
}

static void exercise(void *memory) {
    CONNECT(.memory = memory, .size = SIZE);
    expect_connection_works();
    ON(B) set_word(8 * KIB, 41), RECEIVE(.offset = 10 * KIB, .length = 40 * KIB);
    ON(A) {
        DO(SUCCESS, .offset = 10 * KIB + 1, .length = 40 * KIB);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 100 * KIB + 1, .length = 60 * KIB,
           .remote_offset = 100 * KIB);
        DO(SUCCESS, .opcode = IBV_WR_RDMA_READ, .offset = 200 * KIB, .length = 56 * KIB,
           .remote_offset = 200 * KIB);
        DO(SUCCESS, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1, .offset = 8 * KIB,
           .remote_offset = 8 * KIB);
        EXPECT_COPY(200 * KIB, 56 * KIB, 200 * KIB);
        EXPECT_WORD(8 * KIB, 41);
    }
    ON(B) {
        EXPECT_COPY(10 * KIB, 40 * KIB, 10 * KIB + 1);
        EXPECT_COPY(100 * KIB, 60 * KIB, 100 * KIB + 1);
        EXPECT_WORD(8 * KIB, 42);
    }
    release_buffer();
}

static void *(*const KINDS[])(void) = {heap,         static_data, shared_file,      deleted_file,
                                       private_file, memfd,       anonymous_shared, system_v,
                                       half_shared};

CASE_FOR(KINDS, every_kind_of_memory_works) {
    exercise(row());
}

CASE(the_stack_works) {
    uint64_t stack[SIZE / 8];
    exercise(stack);
}

CASE(unaligned_regions_may_overlap_and_outlive_each_other) {
    CONNECT();
    struct ibv_mr *first = MADE(ibv_reg_mr(pd, buffer + 3, 5001, FULL_ACCESS));
    struct ibv_mr *second = MADE(ibv_reg_mr(pd, buffer + 4001, 2002, FULL_ACCESS));
    CHECK(second->addr == buffer + 4001 && second->length == 2002 && second->pd == pd);
    uint32_t first_key = first->rkey, second_key = second->rkey;
    SHARE(B, first_key);
    SHARE(B, second_key);
    ON(A)
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = 5001, .remote_offset = 3,
           .rkey = first_key);
    ON(B) {
        EXPECT_COPY(3, 5001, 0);
        OK(ibv_dereg_mr(first));
        OK(ibv_dereg_mr(mr));
    }
    ON(A)
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .length = 2002, .remote_offset = 4001,
           .rkey = second_key);
    ON(B) EXPECT_COPY(4001, 2002, 0);
}

CASE(memory_that_is_not_there_is_efault) {
    open_device();
    size_t page = getpagesize();
    char *memory = map_private(4 * page);
    OK(munmap(memory + page, page));
    OK(mprotect(memory + 3 * page, page, PROT_NONE));
    REFUSED(ibv_reg_mr(pd, memory + page, page, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, memory, page + 1, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, memory, 3 * page, FULL_ACCESS), EFAULT);
    REFUSED(ibv_reg_mr(pd, memory + 3 * page, page, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, NULL, 8, 0), EFAULT);
    REFUSED(ibv_reg_mr(pd, memory, SIZE_MAX, 0), EINVAL);
}

CASE(rights_are_checked_at_registration) {
    MAKE();
    REFUSED(ibv_reg_mr(pd, buffer, 8, IBV_ACCESS_REMOTE_WRITE), EINVAL);
    REFUSED(ibv_reg_mr(pd, buffer, 8, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
    REFUSED(ibv_reg_mr(pd, buffer, 8, 1 << 15), EINVAL);
    MADE(ibv_reg_mr(pd, buffer, 8, FULL_ACCESS | IBV_ACCESS_OPTIONAL_RANGE));
}

CASE(read_only_memory_can_only_be_a_source) {
    static const char text[] = "constant";
    CONNECT();
    REFUSED(ibv_reg_mr(pd, (void *)text, 8, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    struct ibv_sge source = {(uintptr_t)text, 8, MADE(ibv_reg_mr(pd, (void *)text, 8, 0))->lkey};
    ON(A) DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .list = &source, .count = 1);
    ON(B) expect_bytes(0, text, 8);
}

CASE(private_memory_stays_private_across_fork) {
    CONNECT(.memory = map_private(SIZE));
    expect_connection_works();
    int go[2];
    OK(pipe(go));
    pid_t child = fork();
    if (child == 0) {
        set_word(8 * KIB, 0);
        CHECK_EQUAL(read(go[0], &(char){0}, 1), 1);
        release_buffer();
        exit(0);
    }
    ON(A)
        DO(SUCCESS, .opcode = IBV_WR_RDMA_WRITE, .offset = 8 * KIB, .length = 100 * KIB,
           .remote_offset = 9 * KIB);
    ON(B) EXPECT_COPY(9 * KIB, 100 * KIB, 8 * KIB);
    CHECK_EQUAL(write(go[1], "", 1), 1);
    expect_child_succeeds(child);
    expect_connection_works();
}

static atomic_bool stop;

static void *count_in_every_page(void *memory) {
    volatile uint64_t *words = memory;
    for (uint64_t round = 0; !stop; round++)
        for (size_t i = 0; i < SIZE / 8; i += 512) CHECK_EQUAL(words[i]++, round);
    return NULL;
}

CASE(registering_loses_no_store_of_another_thread) {
    open_device();
    ON(A) {
        void *memory = map_private(SIZE);
        pthread_t counter;
        OK(pthread_create(&counter, NULL, count_in_every_page, memory));
        for (int i = 0; i < 2000; i++)
            OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, memory, SIZE, FULL_ACCESS))));
        stop = true;
        OK(pthread_join(counter, NULL));
    }
}

enum revocation { DEREGISTER, DESTROY, RESET };
static const enum revocation REVOCATIONS[] = {DEREGISTER, DESTROY, RESET};

CASE_FOR(REVOCATIONS, no_byte_changes_once_access_is_revoked) {
    void *memory = (options.shared_memory ? map_shared : map_private)(SIZE);
    for (int round = 0; round < 10; round++) {
        CONNECT(.memory = memory, .timeout = 12, .retries = 1);
        if (me == B) *buffer = ~pattern(A, 0);
        ON(A) {
            do POST(.opcode = IBV_WR_RDMA_WRITE, .length = round % 2 ? SIZE : 64);
            while (next_completion(send_cq).status == IBV_WC_SUCCESS);
        } else {
            while (*(volatile uint8_t *)buffer != pattern(A, 0)) relax();
            if (row == DEREGISTER) OK(ibv_dereg_mr(mr));
            if (row == DESTROY) OK(ibv_destroy_qp(qp));
            if (row == RESET) force_state(IBV_QPS_RESET);
            memset(buffer, 0xff, SIZE);
        }
        ON(B) {
            for (size_t i = 0; i < SIZE; i++) CHECK_EQUAL(buffer[i], 0xff);
            expect_anything(0, SIZE);
        }
    }
}
