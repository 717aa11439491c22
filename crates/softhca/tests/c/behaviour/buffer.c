#include "case.h"

uint8_t *buffer;
/* What the buffer should hold. */
static uint8_t *shadow;
static size_t buffer_size;

static void *map(size_t size, int flags, int fd) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void *map_private(size_t size) {
    return map(size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
}

void *map_shared(size_t size) {
    int fd = memfd_create("buffer", MFD_CLOEXEC);
    OK(ftruncate(fd, size));
    return map(size, MAP_SHARED, fd);
}

uint8_t pattern(enum side side, size_t offset) {
    return side << 7 | (uint32_t)(offset * 2654435761u) >> 25;
}

void adopt_buffer(void *memory, size_t size) {
    release_buffer();
    buffer = memory;
    buffer_size = size;
    shadow = MADE(malloc(size));
    for (size_t i = 0; i < size; i++) shadow[i] = pattern(me, i);
    memcpy(buffer, shadow, size);
}

static void compare(size_t offset, size_t length) {
    if (memcmp(buffer + offset, shadow + offset, length) == 0) return;
    while (buffer[offset] == shadow[offset]) offset++;
    FAIL("byte %zu of the buffer is %#x, not %#x", offset, buffer[offset], shadow[offset]);
}

void expect_bytes(size_t offset, const void *bytes, size_t length) {
    memcpy(shadow + offset, bytes, length);
    compare(offset, length);
}

void expect_pattern(size_t offset, size_t length, enum side from, size_t from_offset) {
    for (size_t i = 0; i < length; i++) shadow[offset + i] = pattern(from, from_offset + i);
    compare(offset, length);
}

void expect_anything(size_t offset, size_t length) {
    memcpy(shadow + offset, buffer + offset, length);
}

void set_word(size_t offset, uint64_t value) {
    memcpy(buffer + offset, &value, sizeof value);
    expect_anything(offset, sizeof value);
}

void seal(size_t offset, size_t length) {
    memset(buffer + offset, 0xff, length);
    memset(shadow + offset, 0xff, length);
}

void release_buffer(void) {
    if (buffer) compare(0, buffer_size);
    free(shadow);
    buffer = shadow = NULL;
}
