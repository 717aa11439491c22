/* Loads the library as NCCL does, uses it, unloads it while its thread runs, and starts over. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#define CALL(name, ...) ((typeof(name) *)dlsym(library, #name))(__VA_ARGS__)

int main(void) {
    for (int round = 0; round < 20; round++) {
        void *library = dlopen("libibverbs.so", RTLD_NOW);
        struct ibv_context *context = CALL(ibv_open_device, CALL(ibv_get_device_list, NULL)[0]);
        if (!context || !CALL(ibv_alloc_pd, context)) return 1;
        if (round % 2 && CALL(ibv_close_device, context)) return 1;
        if (dlclose(library)) return 1;
        usleep(1000);
    }
}
