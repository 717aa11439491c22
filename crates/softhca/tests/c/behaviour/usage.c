#include "case.h"

#include <dirent.h>
#include <sys/resource.h>

static long entries(const char *path) {
    DIR *directory = MADE(opendir(path));
    long count = 0;
    for (struct dirent *entry; (entry = readdir(directory));) count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

struct usage usage(void) {
    struct usage usage = {.descriptors = entries("/proc/self/fd"),
                          .threads = entries("/proc/self/task")};
    FILE *file = MADE(fopen("/proc/self/statm", "r"));
    CHECK_EQUAL(fscanf(file, "%*d %ld", &usage.resident_bytes), 1);
    usage.resident_bytes *= getpagesize();
    fclose(file);

    file = MADE(fopen("/proc/self/maps", "r"));
    for (int c; (c = getc(file)) != EOF;) usage.mappings += c == '\n';
    fclose(file);
    return usage;
}

static struct rlimit usual_limit;

void use_up_descriptors(void) {
    OK(getrlimit(RLIMIT_NOFILE, &usual_limit));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, usual_limit.rlim_max}));
    while (dup(0) >= 0) continue;
}

void free_descriptors(void) {
    OK(setrlimit(RLIMIT_NOFILE, &usual_limit));
}
