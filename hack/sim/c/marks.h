/* What MPS has on a card: daemons, servers and clients. Open NVML sessions are marked the same way,
 * under slot 0, with the module's generation as their tag.
 *
 * A mark is a daemon's read lock on one byte of an empty file, and the byte's offset spells out the facts.
 * So it goes when the daemon dies, means the same in every PID namespace, and needs no writable root. */
#pragma once
#include "state.h"

enum mark_kind { MARK_DAEMON, MARK_SERVER, MARK_CLIENT, MARK_SESSION };
enum { MAX_MARKS = 1024, TAG_BITS = 22 };

/* state.py mirrors this. */
struct mark {
    uint32_t slot, kind;
    uint32_t gi, ci; /* NO_ID: the whole card */
    uint32_t tag; /* tells holders apart, which pids from different namespaces do not */
    uint32_t pid;
};

int marks_open(const char *root);
void mark_set(int fd, const struct mark *mark, bool held);
/* Fills an array of MAX_MARKS and returns the count. */
uint32_t marks_list(const char *root, uint32_t slot, uint32_t kind, struct mark *marks);
/* NO_ID stands for any. */
bool marks_any(const char *root, uint32_t slot, uint32_t kind, uint32_t gi, uint32_t ci);
