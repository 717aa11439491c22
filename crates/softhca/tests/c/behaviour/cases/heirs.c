/* A process id outlives its program: through exec, or by being given out again. */
#include "../case.h"

#include <sys/prctl.h>

#define SIZE (256 * KIB)
#define ADDRESS ((void *)0x10000000000)

static uint8_t *map_at_address(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    CHECK(mmap(ADDRESS, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0) == ADDRESS);
    return ADDRESS;
}

/* Has the old program's id and memory at the same address, and must be left alone. */
static void be_the_heir(void) {
    sigset_t over;
    sigemptyset(&over);
    sigaddset(&over, SIGUSR1);
    sigprocmask(SIG_BLOCK, &over, NULL);
    uint8_t *memory = map_at_address();
    prctl(PR_SET_NAME, "heir");
    sigwaitinfo(&over, NULL);
    for (size_t i = 0; i < SIZE; i++) CHECK_EQUAL(memory[i], 0);
    _exit(0);
}

__attribute__((constructor)) static void continue_after_exec(void) {
    if (getenv("HEIR")) be_the_heir();
}

static bool heir_is_ready(void) {
    char path[64], name[16] = "";
    snprintf(path, sizeof path, "/proc/%d/comm", peer.pid);
    int file = open(path, O_RDONLY);
    bool ready = read(file, name, sizeof name) > 0 && strcmp(name, "heir\n") == 0;
    close(file);
    return ready;
}

static const enum ibv_wr_opcode OPCODES[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND};

/* B returns from this once it is time to make way. */
static void act_out(enum ibv_wr_opcode opcode) {
    CONNECT(IMPATIENT, .memory = map_at_address());
    expect_connection_works();
    RECEIVE(.length = SIZE);
    ON(B) return;
    outlive_peer();
    while (!heir_is_ready()) relax();
    DO(RETRY_EXC_ERR, .opcode = opcode, .length = SIZE);
    OK(kill(peer.pid, SIGUSR1));
}

CASE_FOR(OPCODES, after_exec) {
    act_out(row);
    if (me == A) return;
    setenv("HEIR", "", 1);
    execl("/proc/self/exe", "behaviour", NULL);
    FAIL("exec: %m");
}

/* Needs a PID namespace of its own. */
CASE_FOR(OPCODES, after_reuse) {
    if (me == A) return act_out(row);
    pid_t first = fork();
    if (first == 0) act_out(row), _exit(0);
    end_conversation();
    expect_child_succeeds(first);
    FILE *last_given = MADE(fopen("/proc/sys/kernel/ns_last_pid", "w"));
    fprintf(last_given, "%d", first - 1);
    OK(fclose(last_given));
    pid_t second = fork();
    if (second == 0) be_the_heir();
    CHECK_EQUAL(second, first);
    expect_child_succeeds(second);
}
