/* The library's threads serve peers, so they must run while the program's own thread spins. */
#include "../case.h"

#include <glob.h>

/* What is wrong with the first of the library's threads that has a fault, or NULL. */
static const char *find_fault(const cpu_set_t *allowed) {
    const char *fault = NULL;
    int found = 0;
    glob_t names;
    OK(glob("/proc/self/task/*/comm", 0, NULL, &names));
    for (size_t i = 0; i < names.gl_pathc && !fault; i++) {
        pid_t thread = atoi(names.gl_pathv[i] + strlen("/proc/self/task/"));
        if (thread == gettid()) continue;
        found++;
        char name[16] = "";
        int file = open(names.gl_pathv[i], O_RDONLY);
        CHECK(read(file, name, sizeof name - 1) > 0);
        close(file);
        cpu_set_t cpus;
        OK(sched_getaffinity(thread, sizeof cpus, &cpus));
        CPU_AND(&cpus, &cpus, allowed);
        if (strncmp(name, "softhca", strlen("softhca")) != 0) fault = "has another name";
        if (!CPU_EQUAL(&cpus, allowed)) fault = "is pinned";
        if (sched_getscheduler(thread) != SCHED_OTHER) fault = "has another policy";
    }
    globfree(&names);
    return found ? fault : "is missing";
}

/* B opens the device while it is pinned, and has the policy. */
static void expect_ordinary_threads(int policy) {
    cpu_set_t allowed, one = {}, kept;
    OK(sched_getaffinity(0, sizeof allowed, &allowed));
    CPU_SET(sched_getcpu(), &one);
    ON(B) OK(sched_setaffinity(0, sizeof one, &one));
    CONNECT();
    expect_connection_works();
    ON(B) {
        /* A thread may still be setting itself up. */
        for (int tries = 0; find_fault(&allowed) && tries < 1000; tries++) usleep(10000);
        if (find_fault(&allowed)) FAIL("a thread of the library %s", find_fault(&allowed));
        OK(sched_getaffinity(0, sizeof kept, &kept));
        CHECK(CPU_EQUAL(&kept, &one) && sched_getscheduler(0) == policy);
    }
}

CASE(a_batch_opener_passes_on_neither_policy_nor_pinning) {
    ON(B) OK(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){}));
    expect_ordinary_threads(SCHED_BATCH);
}

/* The test sets the policy, which takes root. */
CASE(a_real_time_opener_passes_on_neither_policy_nor_pinning) {
    ON(B) await_test();
    expect_ordinary_threads(SCHED_FIFO);
}
