#include "kernels/machine.h"

#include "protocol/base/util.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Reads one cgroup's limit from its folder. UINT64_MAX means none. */
typedef uint64_t limit_reader(const char *folder);

/* The file's word number `index`. "max", -1 and a missing file all give UINT64_MAX. */
static uint64_t read_number(const char *folder, const char *name, int index) {
    char path[2 * PATH_MAX], words[2][32] = {"", ""};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return UINT64_MAX;
    int count = fscanf(file, "%31s %31s", words[0], words[1]);
    fclose(file);
    uint64_t number = count > index ? strtoull(words[index], NULL, 10) : 0;
    return number ? number : UINT64_MAX;
}

static uint64_t cpus_of(uint64_t quota, uint64_t period) {
    return quota == UINT64_MAX || period == UINT64_MAX ? UINT64_MAX : divide_up(quota, period);
}

static uint64_t read_cpus(const char *folder) {
    return min_u64(cpus_of(read_number(folder, "cpu.max", 0), read_number(folder, "cpu.max", 1)),
                   cpus_of(read_number(folder, "cpu.cfs_quota_us", 0),
                           read_number(folder, "cpu.cfs_period_us", 0)));
}

/* Above memory.high the kernel does not kill, but throttles so hard that nothing gets done. */
static uint64_t read_memory(const char *folder) {
    return min_u64(
        min_u64(read_number(folder, "memory.max", 0), read_number(folder, "memory.high", 0)),
        read_number(folder, "memory.limit_in_bytes", 0));
}

/* A container may see only its own cgroup, at the root of the mount, under its path on the host.
 * The walk up to that root covers this too. */
static uint64_t lowest_on_path(const char *hierarchy, const char *path, limit_reader *read_limit) {
    char folder[PATH_MAX];
    int root_length = snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s", hierarchy);
    snprintf(folder + root_length, sizeof folder - (size_t)root_length, "%s", path);
    uint64_t lowest = read_limit(folder);
    for (char *slash; (slash = strrchr(folder + root_length, '/'));) {
        *slash = '\0';
        lowest = min_u64(lowest, read_limit(folder));
    }
    return lowest;
}

static bool is_listed(char *list, const char *name) {
    while (list)
        if (strcmp(strsep(&list, ","), name) == 0)
            return true;
    return false;
}

/* A line is ID:CONTROLLERS:PATH. That of v2 names no controllers. */
static uint64_t lowest_limit(const char *controller, limit_reader *read_limit) {
    uint64_t lowest = UINT64_MAX;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return lowest;
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (path && !*controllers)
            lowest = min_u64(lowest, lowest_on_path("", path, read_limit));
        else if (path && is_listed(controllers, controller))
            lowest = min_u64(lowest, lowest_on_path(controller, path, read_limit));
    }
    fclose(file);
    return lowest;
}

uint32_t machine_cpus(void) {
    cpu_set_t cpus;
    long count = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus)
                                                               : sysconf(_SC_NPROCESSORS_ONLN);
    return (uint32_t)min_u64(count > 0 ? (uint64_t)count : 1, lowest_limit("cpu", read_cpus));
}

uint64_t machine_memory_limit(void) {
    return lowest_limit("memory", read_memory);
}
