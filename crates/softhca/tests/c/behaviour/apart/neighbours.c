/* Other libraries that hook the same functions. */
#include "../case.h"

#include <dlfcn.h>
#include <rdma/fi_domain.h>

#define LIBCS_WAYS "reuse fixed dontneed realloc shmdt no-access free heap brk"
#define FUNCTION(library, name) ((long (*)())MADE(dlsym(library, name)))

/* How often the neighbour has reported an unmapping. */
static atomic_int reports;

static void count_report(void) {
    reports++;
}

static void expect_report(void) {
    int before = reports;
    OK(munmap(map_private(PAGE), PAGE));
    CHECK(reports > before);
}

static void *load(const char *name) {
    return MADE(dlopen(name, RTLD_NOW | RTLD_GLOBAL));
}

static const bool OURS_FIRST[] = {false, true};

/* $UCS is the path of one version's libucs, which brings the hooks with it. */
CASE_FOR(OURS_FIRST, ucx) {
    enum { UNMAPPED = 1 << 17 };
    if (row) expect_pages_are_kept_by("reuse");
    OK((int8_t)FUNCTION(load(getenv("UCS")), "ucm_set_event_handler")(UNMAPPED, 1000, count_report,
                                                                      NULL));
    expect_pages_are_kept_by(LIBCS_WAYS);
    expect_report();
}

CASE_FOR(OURS_FIRST, open_mpi) {
    if (row) expect_pages_are_kept_by("reuse");
    void *opal = load("libopen-pal.so");
    void *memory = MADE(dlsym(opal, "opal_memory_base_framework"));
    void *patcher = MADE(dlsym(opal, "opal_patcher_base_framework"));
    OK((int)FUNCTION(opal, "opal_init")(NULL, NULL));
    OK((int)FUNCTION(opal, "mca_base_framework_open")(memory, 0));
    OK((int)FUNCTION(opal, "opal_mem_hooks_register_release")(count_report, NULL));
    expect_pages_are_kept_by(LIBCS_WAYS);
    expect_report();
    /* This takes its hooks out again. */
    int before = reports;
    OK((int)FUNCTION(opal, "mca_base_framework_close")(patcher));
    expect_pages_are_kept_by("reuse dontneed");
    CHECK_EQUAL(reports, before);
}

CASE_FOR(OURS_FIRST, libfabric) {
    if (row) expect_pages_are_kept_by("reuse");
    setenv("FI_MR_CACHE_MONITOR", "memhooks", true);
    struct fi_info *offer, *hints = fi_allocinfo();
    hints->fabric_attr->prov_name = strdup("verbs");
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    OK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &offer));
    OK(fi_fabric(offer->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, offer, &domain, NULL));
    /* Its hook begins by loading an address. */
    CHECK_EQUAL(*(volatile uint8_t *)munmap, 0x49);
    expect_pages_are_kept_by(LIBCS_WAYS);
    OK(fi_close(&domain->fid));
    expect_pages_are_kept_by("reuse dontneed");
}
