#include "daemon/model/gate.h"

#include <stddef.h>

bool gate_enter(struct gate *gate, struct gate_pass *pass, bool exclusive) {
    if (!pass->gate) {
        *pass = (struct gate_pass){gate, .exclusive = exclusive};
        TAILQ_INSERT_TAIL(gate, pass, link);
    }
    for (const struct gate_pass *ahead = TAILQ_FIRST(gate); ahead != pass;
         ahead = TAILQ_NEXT(ahead, link))
        if (exclusive || ahead->exclusive)
            return false;
    return true;
}

bool gate_leave(struct gate_pass *pass) {
    struct gate *gate = pass->gate;
    if (!gate)
        return false;
    TAILQ_REMOVE(gate, pass, link);
    pass->gate = NULL;
    return !TAILQ_EMPTY(gate);
}
