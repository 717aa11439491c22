#include "case.h"

#include <malloc.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#define WRITABLE (PROT_READ | PROT_WRITE)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)
#define MIDDLE(victim) (victim)->start + PAGE, (victim)->size - 2 * PAGE
#define MAPPED(call) CHECK((call) != MAP_FAILED)
#define STRANGE 0xee
/* Allocators give a block this large back to the kernel. */
#define LARGE (40 * MIB)

static void settle_stranger(struct victim *victim, void *start, size_t size) {
    victim->stranger = memset(start, STRANGE, size);
    victim->stranger_size = size;
}

void expect_stranger_is_untouched(const struct victim *victim) {
    for (size_t i = 0; i < victim->stranger_size; i++) CHECK_EQUAL(victim->stranger[i], STRANGE);
}

static uint8_t *next_page(void *address) {
    return (uint8_t *)(((uintptr_t)address + PAGE) & -PAGE);
}

static void map(struct victim *victim) {
    victim->start = (options.shared_memory ? map_shared : map_private)(victim->size);
}

static void map_file_as(struct victim *victim, int flags) {
    victim->id = memfd_create("victim", MFD_CLOEXEC);
    OK(ftruncate(victim->id, victim->size));
    MAPPED(victim->start = mmap(NULL, victim->size, WRITABLE, flags, victim->id, 0));
}

static void map_file(struct victim *victim) {
    map_file_as(victim, MAP_SHARED);
}

static void map_file_privately(struct victim *victim) {
    map_file_as(victim, MAP_PRIVATE);
}

static void map_shared_without_file(struct victim *victim) {
    MAPPED(victim->start = mmap(NULL, victim->size, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

static void *attach(void *address, size_t size, int flags) {
    int id = shmget(IPC_PRIVATE, size, 0600);
    MAPPED(address = shmat(id, address, flags));
    OK(shmctl(id, IPC_RMID, NULL));
    return address;
}

static void attach_segment(struct victim *victim) {
    victim->start = attach(NULL, victim->size, 0);
}

static void unmap(struct victim *victim) {
    OK(munmap(MIDDLE(victim)));
}

static void fill_hole(struct victim *victim) {
    MAPPED(mmap(MIDDLE(victim), WRITABLE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0));
    settle_stranger(victim, MIDDLE(victim));
}

static void unmap_and_reuse(struct victim *victim) {
    unmap(victim);
    fill_hole(victim);
}

static void unmap_by_number(struct victim *victim) {
    OK(syscall(SYS_munmap, MIDDLE(victim)));
    fill_hole(victim);
}

static void map_over(struct victim *victim) {
    MAPPED(mmap(MIDDLE(victim), WRITABLE, ANONYMOUS | MAP_FIXED, -1, 0));
    settle_stranger(victim, MIDDLE(victim));
}

static void fail_to_map_over(struct victim *victim) {
    CHECK(mmap(MIDDLE(victim), WRITABLE, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED);
    CHECK_EQUAL(errno, EBADF);
    victim->seen_at = victim->start;
}

static void expect_zeros_and_reuse(struct victim *victim) {
    for (size_t i = PAGE; i < victim->size - PAGE; i++) CHECK_EQUAL(victim->start[i], 0);
    settle_stranger(victim, MIDDLE(victim));
}

static void discard(struct victim *victim) {
    OK(madvise(MIDDLE(victim), MADV_DONTNEED));
    if (options.shared_memory)
        victim->seen_at = victim->start;
    else
        expect_zeros_and_reuse(victim);
}

/* The kernel reclaims no page that is pinned. */
static void free_lazily(struct victim *victim) {
    if (!options.shared_memory) OK(madvise(MIDDLE(victim), MADV_FREE));
    OK(madvise(MIDDLE(victim), MADV_PAGEOUT));
    victim->seen_at = victim->start;
}

static void punch_hole(struct victim *victim) {
    OK(madvise(MIDDLE(victim), MADV_REMOVE));
    expect_zeros_and_reuse(victim);
}

static void truncate_file(struct victim *victim) {
    OK(ftruncate(victim->id, PAGE));
}

static void *move(void *from, size_t size, void *to) {
    MAPPED(mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to));
    return to;
}

static void move_away(struct victim *victim) {
    victim->seen_at = move(victim->start, victim->size, map_private(victim->size));
    fill_hole(victim);
}

static void move_and_unmap(struct victim *victim) {
    OK(munmap(move(MIDDLE(victim), map_private(victim->size)), victim->size));
    fill_hole(victim);
}

static void move_onto(struct victim *victim) {
    move(map_private(victim->size), victim->size - 2 * PAGE, victim->start + PAGE);
    settle_stranger(victim, MIDDLE(victim));
}

static void shrink(struct victim *victim) {
    MAPPED(mremap(victim->start, victim->size, PAGE, 0));
    fill_hole(victim);
}

static void detach(struct victim *victim) {
    OK(shmdt(victim->start));
    fill_hole(victim);
}

static void attach_over(struct victim *victim) {
    attach(MIDDLE(victim), SHM_REMAP);
    settle_stranger(victim, MIDDLE(victim));
}

/* Both of these are undone before the program looks. */
static void forbid_writing(struct victim *victim) {
    OK(mprotect(MIDDLE(victim), PROT_READ));
    victim->seen_at = victim->start;
}

static void forbid_all(struct victim *victim) {
    OK(mprotect(MIDDLE(victim), PROT_NONE));
    victim->seen_at = victim->start;
}

static void forbid_and_unmap(struct victim *victim) {
    OK(mprotect(victim->start, victim->size, PROT_NONE));
    unmap_and_reuse(victim);
}

/* Leaves so much free at the top of the heap that it will not grow during the case. */
static void raise_break(struct victim *victim) {
    mallopt(M_MMAP_THRESHOLD, 16 * MIB);
    mallopt(M_TRIM_THRESHOLD, 64 * MIB);
    void *volatile room = malloc(8 * MIB);
    free(room);
    victim->start = next_page(victim->block = sbrk(victim->size + PAGE));
}

static void lower_break(struct victim *victim) {
    CHECK(sbrk(0) == victim->block + victim->size + PAGE);
    OK(brk(victim->start + PAGE));
    OK(brk(victim->block + victim->size + PAGE));
    expect_zeros_and_reuse(victim);
}

/* The region lies so deep in the block that the allocator keeps nothing there. */
static void allocate(struct victim *victim) {
    victim->start = next_page((victim->block = MADE(malloc(LARGE))) + LARGE / 2);
}

/* Later allocations go into the room below it, so it stays at the top. */
static void allocate_on_heap(struct victim *victim) {
    mallopt(M_MMAP_MAX, 0);
    void *volatile room = malloc(4 * MIB);
    allocate(victim);
    free(room);
}

static void free_and_allocate(struct victim *victim) {
    free(victim->block);
    uint8_t *again = MADE(malloc(LARGE));
    settle_stranger(victim, again + (victim->start - (uint8_t *)victim->block), victim->size);
}

static void trim_below_another(struct victim *victim) {
    static void *volatile above;
    above = MADE(malloc(LARGE));
    CHECK(above > victim->block);
    free(victim->block);
    CHECK(malloc_trim(0));
    CHECK_EQUAL(victim->start[PAGE], 0);
    uint8_t *again = MADE(malloc(LARGE));
    settle_stranger(victim, again + LARGE / 2, victim->size + PAGE);
}

static void *allocate_in_arena(void *victim) {
    allocate_on_heap(victim);
    return NULL;
}

static void allocate_in_thread(struct victim *victim) {
    OK(pthread_join(start_thread(allocate_in_arena, victim), NULL));
}

static void free_in_arena(struct victim *victim) {
    unsigned char is_resident;
    free(victim->block);
    CHECK(mincore(victim->start, PAGE, &is_resident) != 0 || !(is_resident & 1));
}

static void reallocate(struct victim *victim) {
    size_t offset = victim->start - (uint8_t *)victim->block;
    victim->seen_at = (uint8_t *)MADE(realloc(victim->block, 32 * LARGE)) + offset;
    CHECK(victim->seen_at != victim->start);
    fill_hole(victim);
}

const struct loss LOSSES[LOSS_COUNT] = {
    {"munmap", map, unmap},
    {"reuse", map, unmap_and_reuse},
    {"syscall", map, unmap_by_number},
    {"private-file", map_file_privately, unmap_and_reuse},
    {"shared-anonymous", map_shared_without_file, unmap_and_reuse},
    {"fixed", map, map_over},
    {"failure", map, fail_to_map_over},
    {"dontneed", map, discard},
    {"lazy-free", map, free_lazily},
    {"remove", map_file, punch_hole},
    {"truncate", map_file, truncate_file},
    {"move", map, move_away},
    {"move-and-unmap", map, move_and_unmap},
    {"move-onto", map, move_onto},
    {"shrink", map, shrink},
    {"shmdt", attach_segment, detach},
    {"shmat", map, attach_over},
    {"read-only", map, forbid_writing},
    {"no-access", map, forbid_all},
    {"no-access-and-unmap", map, forbid_and_unmap},
    {"brk", raise_break, lower_break},
    {"free", allocate, free_and_allocate},
    {"heap", allocate_on_heap, free_and_allocate},
    {"trim", allocate_on_heap, trim_below_another},
    {"arena", allocate_in_thread, free_in_arena},
    {"realloc", allocate, reallocate},
};
