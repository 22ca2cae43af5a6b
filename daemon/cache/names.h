/* Which rows a ticket or a prefetch still names, so that eviction takes them last.
 * Plans are numbered, and a slot keeps the number of the newest one that named it. Ending a plan
 * then frees all its rows at once. This is a hint: only the last NAME_WINDOW plans count. */
#ifndef EMBC_NAMES_H
#define EMBC_NAMES_H

#include <stdbool.h>
#include <stdint.h>

enum { NAME_WINDOW = 1024 };

struct names {
    uint32_t newest;
    uint64_t ended; /* how many plans have */
    uint32_t live[NAME_WINDOW];
};

static inline uint32_t names_begin(struct names *names) {
    names->newest += names->newest == UINT32_MAX ? 2 : 1;
    names->live[names->newest % NAME_WINDOW] = names->newest;
    return names->newest;
}

static inline bool names_live(const struct names *names, uint32_t name) {
    return name != 0 && names->live[name % NAME_WINDOW] == name;
}

static inline void names_end(struct names *names, uint32_t name) {
    if (names_live(names, name)) {
        names->live[name % NAME_WINDOW] = 0;
        names->ended++;
    }
}

static inline uint32_t newer_name(uint32_t a, uint32_t b) {
    return (int32_t)(a - b) > 0 ? a : b;
}

#endif
