/* The library lives in other people's programs, and must put up with whatever they do. */
#include "../case.h"

#include <glob.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>

CASE(nothing_runs_until_a_device_is_opened) {
    struct usage before = usage();
    CHECK_EQUAL(before.threads, 1);
    ibv_free_device_list(MADE(ibv_get_device_list(NULL)));
    CHECK_EQUAL(usage().threads, 1);
}

CASE(a_forked_child_uses_the_device_beside_its_parent) {
    CONNECT(.memory = map_private(256 * KIB));
    expect_connection_works();
    pid_t child = fork();
    if (child == 0) {
        start_conversation();
        open_device();
        CONNECT();
        expect_connection_works();
        meet();
        exit(0);
    }
    expect_child_succeeds(child);
    expect_connection_works();
}

CASE(a_forked_child_goes_on_with_its_parents_context_and_domain) {
    CONNECT(.memory = map_private(256 * KIB));
    int parents_events = context->async_fd;
    pid_t child = fork();
    if (child == 0) {
        start_conversation();
        CHECK_EQUAL(post(WORK()), EIO);
        CONNECT(.with_srq = true);
        expect_connection_works();
        meet();
        force_state(IBV_QPS_ERR);
        expect_unreadable(parents_events);
        CHECK(EVENT(QP_LAST_WQE_REACHED).element.qp == qp);
        exit(0);
    }
    expect_child_succeeds(child);
    expect_connection_works();
}

CASE(a_child_that_tears_down_what_it_inherited_harms_no_parent) {
    CONNECT(.memory = map_private(256 * KIB), .with_channel = true);
    expect_connection_works();
    pid_t child = fork();
    if (child == 0) {
        post(WORK(.opcode = IBV_WR_RDMA_WRITE, .remote_offset = 8 * KIB));
        ibv_poll_cq(send_cq, 1, &(struct ibv_wc){});
        ibv_destroy_qp(qp);
        ibv_destroy_cq(send_cq);
        ibv_destroy_cq(recv_cq);
        ibv_destroy_comp_channel(channel);
        ibv_dereg_mr(mr);
        ibv_dealloc_pd(pd);
        ibv_close_device(context);
        exit(0);
    }
    expect_child_succeeds(child);
    expect_connection_works();
}

static atomic_bool stop;

static void *churn(void *unused) {
    while (!stop) {
        struct ibv_qp *extra = make_qp();
        OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, mr->addr, 8 * KIB, FULL_ACCESS))));
        CHECK_EQUAL(ibv_poll_cq(recv_cq, 0, NULL), 0);
        OK(ibv_destroy_qp(extra));
        pthread_testcancel();
    }
    return NULL;
}

CASE(forking_while_threads_are_inside_verbs) {
    CONNECT();
    pthread_t thread = start_thread(churn, NULL);
    ON(A)
        for (int i = 0; i < 200; i++) {
            pid_t child = fork_helper();
            if (child == 0) {
                ibv_dereg_mr(mr);
                open_device();
                MADE(ibv_reg_mr(pd, buffer, 8, 0));
                _exit(0);
            }
            expect_child_succeeds(child);
        }
    stop = true;
    OK(pthread_join(thread, NULL));
    expect_connection_works();
}

static void *open_and_stop(void *unused) {
    open_device();
    stop = true;
    return NULL;
}

/* The children live until `lifeline` is closed at its other end. */
static void fork_while_opening(int lifeline) {
    pthread_t opener = start_thread(open_and_stop, NULL);
    for (int children = 0; !stop && children < 100; children++)
        if (fork() == 0) _exit(read(lifeline, &(char){0}, 1));
    OK(pthread_join(opener, NULL));
    CHECK(is_member(getpid()));
}

CASE(a_child_forked_during_the_first_open_does_not_hide_its_parents_death) {
    ON(A)
        for (int round = 0; round < 10; round++) {
            int lifeline[2];
            OK(pipe(lifeline));
            pid_t parent = fork_helper();
            if (parent == 0) close(lifeline[1]), fork_while_opening(lifeline[0]), _exit(0);
            expect_child_succeeds(parent);
            while (is_member(parent)) usleep(10000);
            close(lifeline[0]), close(lifeline[1]);
        }
}

static long inheritable_descriptors(void) {
    long count = 0;
    for (int fd = 0; fd < 1024; fd++) count += fcntl(fd, F_GETFD) == 0;
    return count;
}

CASE(exec_would_inherit_no_descriptor_of_ours) {
    long before = inheritable_descriptors();
    CONNECT(.with_channel = true);
    expect_connection_works();
    CHECK_EQUAL(inheritable_descriptors(), before);
}

static void *await_cq_event(void *unused) {
    return (void *)(intptr_t)(ibv_get_cq_event(channel, &(struct ibv_cq *){0}, &(void *){0}) ? errno
                                                                                             : 0);
}

static void *await_async_event(void *unused) {
    return (void *)(intptr_t)(ibv_get_async_event(context, &(struct ibv_async_event){}) ? errno
                                                                                        : 0);
}

static void *(*const BLOCKING[])(void *) = {await_cq_event, await_async_event};
static void *(*const CANCELLED[])(void *) = {await_cq_event, await_async_event, churn};

CASE_FOR(CANCELLED, a_cancelled_thread_leaves_nothing_locked) {
    CONNECT(.with_channel = true);
    for (int i = 0; i < 20; i++) {
        pthread_t thread = start_thread(row, NULL);
        usleep(i * 50);
        void *result;
        OK(pthread_cancel(thread));
        OK(pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED);
    }
    expect_connection_works();
    meet();
    close_endpoint();
}

static void ignore(int signal) {
}

CASE_FOR(BLOCKING, a_signal_interrupts_a_wait_unless_it_asks_for_a_restart) {
    CONNECT(.with_channel = true, .with_srq = true);
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    OK(sigaction(SIGUSR2, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL));
    void *result;
    pthread_t thread = start_thread(row, NULL);
    while (pthread_tryjoin_np(thread, &result) == EBUSY) pthread_kill(thread, SIGUSR1), usleep(100);
    CHECK_EQUAL(result, EINTR);

    thread = start_thread(row, NULL);
    for (int i = 0; i < 20; i++) OK(pthread_kill(thread, SIGUSR2)), usleep(100);
    OK(ibv_req_notify_cq(send_cq, 0));
    force_state(IBV_QPS_ERR);
    POST();
    OK(pthread_join(thread, &result));
    CHECK_EQUAL(result, 0);
}

CASE(a_storm_of_signals_fails_no_verb) {
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
    timer_t timer;
    OK(timer_create(CLOCK_MONOTONIC,
                    &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1},
                    &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){{0, 100000}, {0, 100000}}, NULL));
    for (int i = 0; i < 30; i++) {
        CONNECT(.size = 8 * KIB);
        expect_connection_works();
        meet();
        close_endpoint();
    }
}

static unsigned long long signal_set(const char *status_file, const char *name) {
    char text[4096] = "";
    FILE *file = MADE(fopen(status_file, "r"));
    CHECK(fread(text, 1, sizeof text - 1, file) > 0);
    fclose(file);
    /* The two signals after the classic ones are glibc's own. */
    return strtoull(MADE(strstr(text, name)) + strlen(name), NULL, 16) & ~(3ull << 31);
}

CASE(signals_stay_the_programs_business) {
    const char *own = "/proc/thread-self/status";
    unsigned long long handled = signal_set(own, "SigCgt:"), ignored = signal_set(own, "SigIgn:");
    CONNECT();
    expect_connection_works();
    CHECK(signal_set(own, "SigCgt:") == handled && signal_set(own, "SigIgn:") == ignored);
    CHECK_EQUAL(signal_set(own, "SigBlk:"), 0);

    glob_t tasks;
    OK(glob("/proc/self/task/*/status", 0, NULL, &tasks));
    int receptive = 0;
    for (size_t i = 0; i < tasks.gl_pathc; i++)
        receptive += __builtin_popcountll(signal_set(tasks.gl_pathv[i], "SigBlk:")) < 60;
    CHECK_EQUAL(receptive, 1);
}

CASE(exiting_while_threads_are_inside_verbs) {
    CONNECT(.with_channel = true);
    expect_connection_works();
    for (size_t i = 0; i < COUNT(CANCELLED); i++) start_thread(CANCELLED[i], NULL);
    usleep(2000);
}

static void close_one_by_one(int first) {
    for (int fd = first; fd < 2048; fd++) close(fd);
}

static void close_as_a_range(int first) {
    OK(close_range(first, ~0u, 0));
}

static void (*const CLOSERS[])(int) = {close_one_by_one, close_as_a_range, closefrom};

/* The numbers then go to the program's files, which must stay as they are. */
CASE_FOR(CLOSERS, closing_every_descriptor_corrupts_nothing) {
    int first_unknown = dup(0);
    CONNECT(.memory = map_private(256 * KIB), .with_channel = true);
    expect_connection_works();
    row(first_unknown);
    int file = memfd_create("innocent", 0), copies[400];
    for (size_t i = 0; i < COUNT(copies); i++) copies[i] = dup(file);

    OK(ibv_req_notify_cq(recv_cq, 0));
    usleep(20000); /* for the library's thread to fall asleep, and so need waking */
    expect_connection_works();
    meet();
    close_endpoint();
    struct stat status;
    for (size_t i = 0; i < COUNT(copies); i++)
        OK(fstat(copies[i], &status)), CHECK_EQUAL(status.st_size, 0);
}

CASE(running_out_of_descriptors_is_emfile_and_no_more) {
    struct ibv_device *device = MADE(ibv_get_device_list(NULL))[0];
    struct rlimit usual;
    OK(getrlimit(RLIMIT_NOFILE, &usual));
    struct ibv_context *opened = NULL;
    for (rlim_t limit = 0; !opened; limit++) {
        CHECK(limit < 32);
        OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, usual.rlim_max}));
        if (!(opened = ibv_open_device(device))) CHECK_EQUAL(errno, EMFILE);
    }
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){40, usual.rlim_max}));
    CONNECT();
    expect_connection_works();
    while (ibv_create_comp_channel(context)) continue;
    CHECK_EQUAL(errno, EMFILE);
    expect_connection_works();
}

CASE(a_peer_without_spare_descriptors_is_reached) {
    MAKE();
    ON(B) use_up_descriptors();
    connect_endpoint();
    expect_connection_works();
}
