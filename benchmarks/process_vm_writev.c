/* Prints the median one-way latency, in microseconds, of a bare 8-byte process_vm_writev
 * between two pinned processes: the least that a write into private memory can cost. */
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 100000 };

static _Alignas(64) volatile long inbox;
static double round_trips[ROUNDS];

static void pin_to_allowed_cpu(int skipped) {
    cpu_set_t allowed, chosen = {};
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skipped-- == 0) CPU_SET(cpu, &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen)) errx(1, "this needs two CPUs");
}

static void write_to(pid_t peer, long value) {
    struct iovec local = {&value, sizeof value}, remote = {(void *)&inbox, sizeof value};
    if (process_vm_writev(peer, &local, 1, &remote, 1, 0) < 0) err(1, "process_vm_writev");
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *left, const void *right) {
    return (*(double *)left > *(double *)right) - (*(double *)left < *(double *)right);
}

int main(void) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pid_t parent = getpid(), child = fork();
    pin_to_allowed_cpu(child == 0);
    if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (long round = 1; round <= ROUNDS; round++) {
        double start = child ? microseconds() : 0;
        if (child) write_to(child, round);
        while (inbox != round) continue;
        if (child) round_trips[round - 1] = microseconds() - start;
        else write_to(parent, round);
    }
    qsort(round_trips, ROUNDS, sizeof *round_trips, ascending);
    if (child) printf("%.3f\n", round_trips[ROUNDS / 2] / 2);
}
