/* Runs the chosen cases, each in a process of its own, in step with the other side. */
#include "case.h"

#include <getopt.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/un.h>

enum side me;
struct options options = {.rounds = 1};
int case_line;

static struct test_case {
    char *name;
    void (*run)(size_t row);
    size_t rows;
} cases[256];
static size_t case_count;

static struct sockaddr_un rendezvous = {.sun_family = AF_UNIX};
static int listener = -1, conversation = -1;

void add_case(const char *file, const char *name, void (*run)(size_t), size_t rows) {
    CHECK(case_count < COUNT(cases));
    struct test_case *added = &cases[case_count++];
    *added = (struct test_case){.run = run, .rows = rows};
    const char *group = basename(file);
    CHECK(asprintf(&added->name, "%.*s.%s", (int)strcspn(group, "."), group, name) > 0);
}

void fail(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("%c, after line %d: %s:%d: ", "AB"[me], case_line, file, line);
    vprintf(format, arguments);
    puts("");
    _exit(1);
}

void end_conversation(void) {
    if (conversation >= 0) close(conversation);
    conversation = -1;
}

void start_conversation(void) {
    end_conversation();
    if (me == B) {
        conversation = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    } else {
        conversation = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        OK(connect(conversation, (struct sockaddr *)&rendezvous, sizeof rendezvous));
    }
}

void exchange(const void *mine, void *theirs, size_t size) {
    if (send(conversation, mine, size, MSG_NOSIGNAL) != size ||
        TEMP_FAILURE_RETRY(recv(conversation, theirs, size, 0)) != size)
        FAIL("the other side has left");
}

void meet(void) {
    char step = 0;
    if (conversation >= 0) exchange(&step, &step, 1);
}

void outlive_peer(void) {
    char step;
    CHECK(recv(conversation, &step, 1, 0) <= 0);
    end_conversation();
}

void relax(void) {
    static _Thread_local unsigned turns;
    if (++turns % 4096 == 0 && poll(&(struct pollfd){conversation, POLLRDHUP}, 1, 0) > 0)
        FAIL("the other side has left");
    sched_yield();
}

void expect_child_succeeds(pid_t child) {
    int status;
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
}

pid_t fork_helper(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) OK(prctl(PR_SET_PDEATHSIG, SIGKILL)), alarm(20);
    return child;
}

pthread_t start_thread(void *(*run)(void *), void *argument) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, run, argument));
    return thread;
}

void signal_within(int signal, long nanoseconds) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal};
    OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1 + random() % nanoseconds}},
                     NULL));
}

void await_test(void) {
    printf("%d awaits the test\n", getpid());
    while (access("go", F_OK) != 0) usleep(1000);
}

void refuse_process_vm(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
               &(struct sock_fprog){COUNT(filter), filter}));
}

static void time_out(int signal) {
    FAIL("timed out");
}

static pid_t running_case;

/* A case whose other side stopped it and then failed could not even time out. */
static void resume_case(int signal) {
    kill(running_case, SIGCONT);
}

static bool passes(const struct test_case *test, size_t row) {
    running_case = fork();
    signal(SIGALRM, running_case == 0 ? time_out : resume_case);
    alarm(30 + options.rounds);
    if (running_case == 0) {
        start_conversation();
        test->run(row);
        meet();
        release_buffer();
        meet();
        exit(0);
    }
    int status;
    CHECK_EQUAL(waitpid(running_case, &status, 0), running_case);
    alarm(0);
    if (status != 0) printf("FAILED %s, row %zu (wait status %#x)\n", test->name, row, status);
    return status == 0;
}

static bool begins_with(const char *name, const char *start) {
    return strncmp(name, start, strlen(start)) == 0;
}

static void leave_out(const char *start) {
    for (struct test_case *test = cases; test < cases + case_count; test++)
        if (begins_with(test->name, start)) test->rows = 0;
}

static const char USAGE[] =
    "usage: behaviour [--shared-memory] [--refuse-process-vm] [--long-messages] [--rounds N]\n"
    "                 [--except CASES]... a|b SOCKET IP|local|lid CASES\n"
    "CASES is the start of a name such as errors.remote_violation. Start side b first.\n";

int main(int count, char **arguments) {
    const struct option flags[] = {
        {"shared-memory", 0, NULL, 's'}, {"refuse-process-vm", 0, NULL, 'p'},
        {"long-messages", 0, NULL, 'l'}, {"rounds", 1, NULL, 'r'},
        {"except", 1, NULL, 'x'},        {}};
    for (int flag; (flag = getopt_long(count, arguments, "", flags, NULL)) != -1;) {
        options.shared_memory |= flag == 's';
        options.long_messages |= flag == 'l';
        if (flag == 'p') refuse_process_vm();
        if (flag == 'r') options.rounds = atoi(optarg);
        if (flag == 'x') leave_out(optarg);
        if (flag == '?') return fputs(USAGE, stderr), 2;
    }
    if (count - optind != 4) return fputs(USAGE, stderr), 2;
    arguments += optind;
    me = arguments[0][0] == 'b' ? B : A;
    strncpy(rendezvous.sun_path, arguments[1], sizeof rendezvous.sun_path - 1);
    options.address = arguments[2];

    signal(SIGCHLD, SIG_DFL);
    setlinebuf(stdout);
    if (me == B) {
        listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        unlink(rendezvous.sun_path);
        OK(bind(listener, (struct sockaddr *)&rendezvous, sizeof rendezvous));
        OK(listen(listener, 16));
        puts("listening");
    }

    size_t run = 0, passed = 0;
    for (const struct test_case *test = cases; test < cases + case_count; test++)
        if (begins_with(test->name, arguments[3]))
            for (size_t row = 0; row < test->rows; row++, run++) passed += passes(test, row);
    printf("%zu of %zu passed\n", passed, run);
    return run == 0 || passed != run;
}
