/* What this process may use of the machine. Limits of its cgroup and of that one's parents count,
 * under cgroup v1 and v2, and are read anew at each call. */
#ifndef EMBC_MACHINE_H
#define EMBC_MACHINE_H

#include <stdint.h>

/* The CPUs that it may run on, or fewer where a quota allows it less time than they have. */
uint32_t machine_cpus(void);

/* The lowest limit on its memory, or UINT64_MAX. */
uint64_t machine_memory_limit(void);

#endif
