/* unroute LID PORT...
 *
 * Takes a LID below 64 out of the forwarding table of the switch that the ports lead to. */
#include <assert.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sm.h>
#include <stdlib.h>

enum { PERMISSIVE_LID = 0xffff, NO_PORT = 255, PATIENCE_MS = 20000 };

static int file, agent;

/* Gives back the switch's answer. */
static struct umad_smp ask(struct umad_smp request) {
    void *message = umad_alloc(1, umad_size() + sizeof request);
    struct umad_smp *smp = umad_get_mad(message);
    int length = sizeof request;
    *smp = request;
    umad_set_addr(message, PERMISSIVE_LID, 0, 0, 0);
    assert(umad_send(file, agent, message, length, PATIENCE_MS, 0) == 0);
    assert(umad_recv(file, message, &length, -1) == agent && umad_status(message) == 0);
    assert(be16toh(smp->status) == UMAD_SMP_DIRECTION);
    return *smp;
}

int main(int argc, char **argv) {
    file = umad_open_port(NULL, 0);
    agent = umad_register(file, UMAD_CLASS_SUBN_DIRECTED_ROUTE, 1, 0, NULL);
    assert(agent >= 0);
    struct umad_smp request = {.base_version = 1,
                               .mgmt_class = UMAD_CLASS_SUBN_DIRECTED_ROUTE,
                               .class_version = 1,
                               .method = UMAD_METHOD_GET,
                               .hop_cnt = argc - 2,
                               .attr_id = htobe16(UMAD_SM_ATTR_LINEAR_FT),
                               .dr_slid = PERMISSIVE_LID,
                               .dr_dlid = PERMISSIVE_LID};
    for (int i = 2; i < argc; i++) request.initial_path[i - 1] = atoi(argv[i]);
    struct umad_smp table = ask(request);

    int lid = atoi(argv[1]);
    for (int i = 0; i < sizeof table.data; i++)
        request.data[i] = i == lid ? NO_PORT : table.data[i];
    request.method = UMAD_METHOD_SET;
    assert(ask(request).data[lid] == NO_PORT);
}
