/* Fault injection for every build but the release. A process is armed from its environment:
 *
 *   EMBC_FAULT_FAIL=KIND:N[:COUNT]  fail the Nth (from 1) alloc, read, write or sync, and COUNT - 1
 *                                   more after it; a COUNT of 0 fails all from there on
 *   EMBC_FAULT_WHILE=KIND:PATH      fail every operation of that kind while PATH exists
 *   EMBC_FAULT_STALL=KIND:PATH      hold them up instead, printing "fault: stalled KIND in THREAD"
 *   EMBC_FAULT_KILL=POINT:N         SIGKILL at the Nth visit of a named point
 *   EMBC_FAULT_SABOTAGE=NAME,NAME   leave the named safeguards out
 *   EMBC_FAULT_POWER=FOLDER         record syncs there, for a simulated power loss (power.c)
 *
 * The first counted failure prints "fault: KIND N" on stderr, and a kill prints "fault: POINT N".
 * A C suite arms itself with the calls below. */
#ifndef EMBC_TESTS_FAULTS_H
#define EMBC_TESTS_FAULTS_H

#include "protocol/base/fault.h"

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* As EMBC_FAULT_FAIL, counting from now. */
void faults_fail(enum fault_kind kind, uint64_t nth, uint64_t count);

/* Ends faults_fail(), and returns how many operations it failed. */
uint64_t faults_clear(void);

/* As EMBC_FAULT_SABOTAGE; NULL for none. The string must stay. */
void faults_sabotage(const char *names);

#ifdef __cplusplus
}
#endif
#endif
