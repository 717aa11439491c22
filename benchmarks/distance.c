/* Prints the nanoseconds that a cache line takes from the first CPU of this process to its second. */
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum { CROSSINGS = 20000, WARM_UP = 2000 };

static _Alignas(128) atomic_int turn;
static cpu_set_t allowed;

static double nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

/* Returns the time of the crossings after the warm-up. */
static double play(int side)
{
    cpu_set_t own;
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == side)
            CPU_SET(cpu, &own);
    if (sched_setaffinity(0, sizeof own, &own))
        err(1, "it takes two CPUs");
    double start = 0;
    for (int mine = side; mine < WARM_UP + CROSSINGS; mine += 2) {
        while (atomic_load(&turn) != mine)
            continue;
        if (mine == WARM_UP)
            start = nanoseconds();
        atomic_store_explicit(&turn, mine + 1, memory_order_release);
    }
    return nanoseconds() - start;
}

static void *play_second(void *unused)
{
    play(1);
    return unused;
}

int main(void)
{
    pthread_t second;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || pthread_create(&second, NULL, play_second, NULL))
        errx(1, "cannot start");
    printf("%g\n", play(0) / CROSSINGS);
}
