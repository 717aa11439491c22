/* look_up LIBRARY NAME@@VERSION...: each symbol must come from softhca's library. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    int missing = 0;
    for (int i = 2; i < count; i++) {
        char *name = strtok(arguments[i], "@"), *version = strtok(NULL, "@");
        /* Providers link to private symbols; only programs ask for versions by hand. */
        void *symbol =
            strstr(version, "PRIVATE") ? dlsym(library, name) : dlvsym(library, name, version);
        Dl_info found;
        if (!symbol || !dladdr(symbol, &found) || !strstr(found.dli_fname, "softhca"))
            missing += printf("%s@%s is missing\n", name, version);
    }
    return !library || missing || count < 100;
}
