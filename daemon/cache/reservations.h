/* Reservations: which rows a ticket or a prefetch is going to use, so that eviction takes them
 * last. Each reservation has a number, and a slot keeps the number of the newest one that includes
 * its row. Ending a reservation so releases all its rows without visiting them.
 * They are a hint, and only the newest RESERVATION_WINDOW count. */
#ifndef EMBC_RESERVATIONS_H
#define EMBC_RESERVATIONS_H

#include <stdbool.h>
#include <stdint.h>

enum { RESERVATION_WINDOW = 1024 };

struct reservations {
    uint32_t newest;
    uint64_t ended_count;
    uint32_t live[RESERVATION_WINDOW]; /* each at its number modulo the window; 0 once it ends */
};

/* Numbers wrap, and skip 0, which means "not reserved". */
static inline uint32_t reservation_begin(struct reservations *all) {
    all->newest += all->newest == UINT32_MAX ? 2 : 1;
    all->live[all->newest % RESERVATION_WINDOW] = all->newest;
    return all->newest;
}

static inline bool reservation_is_live(const struct reservations *all, uint32_t number) {
    return number != 0 && all->live[number % RESERVATION_WINDOW] == number;
}

static inline void reservation_end(struct reservations *all, uint32_t number) {
    if (reservation_is_live(all, number)) {
        all->live[number % RESERVATION_WINDOW] = 0;
        all->ended_count++;
    }
}

static inline uint32_t newer_reservation(uint32_t a, uint32_t b) {
    return (int32_t)(a - b) > 0 ? a : b;
}

#endif
