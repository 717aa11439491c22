/* cm_cycles COUNT...: two processes connect, exchange checked messages and close, again and again.
 *
 * After each COUNT of cycles it prints the rate and the two process ids, then stops itself if
 * another COUNT follows, so that its caller can look at what the processes hold. */
#include "cm.h"

#include <signal.h>
#include <sys/wait.h>
#include <time.h>

static void serve(struct rdma_event_channel *channel, unsigned cycle) {
    struct rdma_cm_id *id = EXPECT(channel, CONNECT_REQUEST)->id;
    equip(id);
    OK(rdma_accept(id, NULL));
    EXPECT(channel, ESTABLISHED);
    receive_message(id, cycle);
    send_message(id, ~cycle, NULL);
    EXPECT(channel, DISCONNECTED);
    OK(rdma_disconnect(id));
    dispose(id);
}

static void call(struct rdma_event_channel *channel, unsigned cycle) {
    struct rdma_cm_id *id = new_id(channel, RDMA_PS_TCP);
    resolve(id, address("127.0.0.1", PORT));
    OK(rdma_connect(id, NULL));
    EXPECT(channel, ESTABLISHED);
    send_message(id, cycle, NULL);
    receive_message(id, ~cycle);
    OK(rdma_disconnect(id));
    EXPECT(channel, DISCONNECTED);
    dispose(id);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int listening[2], status;
    OK(pipe(listening));
    pid_t server = fork();
    struct rdma_event_channel *channel = new_channel();
    if (server == 0) listen_at(channel, RDMA_PS_TCP, address("127.0.0.1", PORT));
    close(listening[1]);
    OK(read(listening[0], &status, 1));

    for (int batch = 1; batch < argc; batch++) {
        unsigned count = atoi(argv[batch]);
        double start = seconds();
        for (unsigned cycle = 0; cycle < count; cycle++) (server ? call : serve)(channel, cycle);
        if (server == 0) continue;
        printf("%.0f connections/s between %d and %d\n", count / (seconds() - start), getpid(), server);
        fflush(stdout);
        if (batch + 1 < argc) raise(SIGSTOP);
    }
    if (server) CHECK(waitpid(server, &status, 0) == server && status == 0);
}
