/* Where tests inject faults. A release build compiles these away; the others link tests/faults/. */
#ifndef EMBC_FAULT_H
#define EMBC_FAULT_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

enum fault_kind { FAULT_ALLOC, FAULT_READ, FAULT_WRITE, FAULT_SYNC };

#ifdef EMBC_FAULTS
/* Whether this operation is to fail. */
bool fault_strikes(enum fault_kind kind);
/* A named place at which a test may kill the process. */
void fault_point(const char *name);
/* Whether a test asked for the named safeguard to be left out, to show that it fails without it. */
bool fault_sabotaged(const char *name);
#else
#define fault_strikes(kind) false
#define fault_point(name) ((void)0)
#define fault_sabotaged(name) false
#endif

#ifdef __cplusplus
}
#endif
#endif
