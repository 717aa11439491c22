/* DMA handles, by the rules of Linux's RDMA core. */
#include "../case.h"

#include <glob.h>

#define CPU IBV_DMAH_INIT_ATTR_MASK_CPU_ID
#define HINT IBV_DMAH_INIT_ATTR_MASK_PH
#define TYPE IBV_DMAH_INIT_ATTR_MASK_TPH_MEM_TYPE
#define ALL (CPU | HINT | TYPE)

static struct ibv_dmah *allocate(uint32_t mask, uint32_t cpu, uint8_t hint, uint8_t type) {
    return ibv_alloc_dmah(context, &(struct ibv_dmah_init_attr){mask, cpu, hint, type});
}

static struct ibv_mr_init_attr whole_buffer(struct ibv_dmah *handle) {
    return (struct ibv_mr_init_attr){setup.size, FULL_ACCESS,
                                     IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_DMAH, .addr = buffer,
                                     .dmah = handle};
}

static cpu_set_t allowed_cpus(void) {
    cpu_set_t set;
    OK(sched_getaffinity(0, sizeof set, &set));
    return set;
}

static void pin_to(int cpu) {
    cpu_set_t set = {};
    CPU_SET(cpu, &set);
    OK(sched_setaffinity(0, sizeof set, &set));
}

CASE(any_subset_of_fields_is_taken_and_the_rest_ignored) {
    open_device();
    for (int mask = 0; mask <= ALL; mask++) {
        struct ibv_dmah *handle =
            MADE(allocate(mask, mask & CPU ? sched_getcpu() : 0xffff, mask & HINT ? 3 : 4,
                          mask & TYPE ? IBV_TPH_MEM_TYPE_PM : 0xfe));
        CHECK(handle->context == context);
        OK(ibv_dealloc_dmah(handle));
    }
}

CASE(bad_fields_are_refused_in_the_kernels_order) {
    open_device();
    int cpu = sched_getcpu();
    REFUSED(allocate(ALL + 1, cpu, 0, 0), EOPNOTSUPP);
    REFUSED(allocate(ALL, cpu, 0, 2), EOPNOTSUPP);
    REFUSED(allocate(ALL, 0xffff, 4, 0xfe), EOPNOTSUPP);
    REFUSED(allocate(ALL, 0xffff, 0, 0), EINVAL);
    REFUSED(allocate(ALL, cpu, 4, 0), EINVAL);
}

static void *try_every_cpu_from_one(void *unused) {
    int own = sched_getcpu();
    pin_to(own);
    MADE(allocate(CPU, own, 0, 0));
    for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); cpu++)
        if (cpu != own) REFUSED(allocate(ALL, cpu, 4, 0), EPERM);
    return NULL;
}

CASE(the_cpu_must_be_one_that_the_calling_thread_may_use) {
    open_device();
    pthread_t pinned;
    OK(pthread_create(&pinned, NULL, try_every_cpu_from_one, NULL));
    OK(pthread_join(pinned, NULL));
    cpu_set_t allowed = allowed_cpus();
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed)) MADE(allocate(CPU, cpu, 0, 0));
}

CASE(registration_checks_its_mask) {
    MAKE();
    const struct {
        uint64_t mask;
        int error;
    } refused[] = {
        {0, EINVAL},
        {IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD_OFFSET, EINVAL},
        {IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD, EINVAL},
        {IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_IOVA, EINVAL},
        {IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA, EINVAL}, /* for the iova's page offset */
        {IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA, EOPNOTSUPP},
        {IBV_REG_MR_MASK_ADDR | 1 << 20, EOPNOTSUPP},
    };
    struct ibv_mr_init_attr attr = whole_buffer(MADE(allocate(HINT, 0, 0, 0)));
    attr.access |= IBV_ACCESS_ON_DEMAND;
    REFUSED(ibv_reg_mr_ex(pd, &attr), EOPNOTSUPP);
    OK(ibv_dealloc_dmah(attr.dmah));

    attr.access = 0, attr.iova = attr.fd_offset = 1;
    for (size_t i = 0; i < COUNT(refused); i++) {
        attr.comp_mask = refused[i].mask;
        REFUSED(ibv_reg_mr_ex(pd, &attr), refused[i].error);
    }
}

static void use_region_with(struct ibv_dmah *handle) {
    struct ibv_mr_init_attr attr = whole_buffer(handle);
    mr = MADE(ibv_reg_mr_ex(pd, &attr));
    self.rkey = mr->rkey;
    reconnect();
}

CASE(a_handle_carries_traffic_and_is_busy_until_its_last_region_goes) {
    CONNECT();
    struct ibv_dmah *handle = MADE(allocate(ALL, sched_getcpu(), 2, IBV_TPH_MEM_TYPE_VM));
    struct ibv_mr *regions[2];
    for (int i = 0; i < 2; i++) use_region_with(handle), regions[i] = mr;
    for (int i = 0; i < 2; i++) {
        CHECK_EQUAL(ibv_dealloc_dmah(handle), EBUSY);
        expect_connection_works();
        meet();
        OK(ibv_dereg_mr(regions[i]));
    }
    OK(ibv_dealloc_dmah(handle));
}

/* Where the library's engine thread last ran. */
static int library_threads_cpu(void) {
    glob_t tasks;
    OK(glob("/proc/self/task/*/stat", 0, NULL, &tasks));
    char line[1024] = "";
    for (size_t i = 0; !strstr(line, "(softhca)"); i++) {
        CHECK(i < tasks.gl_pathc);
        FILE *file = MADE(fopen(tasks.gl_pathv[i], "r"));
        CHECK(fgets(line, sizeof line, file));
        fclose(file);
    }
    char *field = strrchr(line, ')');
    for (int number = 2; number < 39; number++) field = strchr(field + 1, ' ');
    return atoi(field);
}

CASE(the_librarys_thread_places_data_on_the_named_cpu) {
    CONNECT();
    cpu_set_t allowed = allowed_cpus();
    /* Each round names another CPU than the last, so that staying put cannot pass. */
    for (int round = 0, cpu = 0; round < 8; round++) {
        do cpu = (cpu + 1) % CPU_SETSIZE;
        while (!CPU_ISSET(cpu, &allowed));
        use_region_with(MADE(allocate(CPU, cpu, 0, 0)));
        ON(B) RECEIVE(.length = 1000);
        ON(A) DO(SUCCESS, .offset = round, .length = 1000);
        ON(B) {
            CHECK_EQUAL(library_threads_cpu(), cpu);
            RECEIVED(SUCCESS), EXPECT_COPY(0, 1000, round);
        }
    }
}
