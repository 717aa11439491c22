/* Files that lack pages. The test makes /dev/shm hold only 1 MiB. */
#include "../case.h"

static void *map_file_of(size_t file_size, int flags) {
    int fd = open("/dev/shm", O_RDWR | O_TMPFILE, 0600);
    OK(ftruncate(fd, file_size));
    return mmap(NULL, 2 * MIB, PROT_READ | PROT_WRITE, flags, fd, 0);
}

static const int SHARINGS[] = {MAP_SHARED, MAP_PRIVATE};

CASE_FOR(SHARINGS, a_file_that_cannot_give_its_pages_is_efault) {
    CONNECT();
    REFUSED(ibv_reg_mr(pd, map_file_of(PAGE, row), 2 * PAGE, 0), EFAULT);
    uint8_t *sparse = map_file_of(2 * MIB, row);
    ON(B) {
        REFUSED(ibv_reg_mr(pd, sparse, 2 * MIB, FULL_ACCESS), EFAULT);
        peer.rkey = MADE(ibv_reg_mr(pd, sparse, 2 * MIB, FULL_ACCESS | IBV_ACCESS_ON_DEMAND))->rkey;
    }
    SHARE(B, peer.rkey);
    SHARE(B, sparse);
    ON(A)
        DO(REM_ACCESS_ERR, .opcode = IBV_WR_RDMA_WRITE,
           .remote_offset = (uintptr_t)sparse + 2 * MIB - 8 - peer.address);
}
