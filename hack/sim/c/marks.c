#include "marks.h"

#include <fcntl.h>
#include <unistd.h>

#include "files.h"

/* Where each field begins in an offset. Bit 0 stays clear, or the kernel would merge neighbouring locks. */
enum { PID = 1, TAG = 24, CI = TAG + TAG_BITS, GI = CI + 3, KIND = GI + 4, SLOT = KIND + 2 };

static uint32_t field(off_t offset, int from, int to) { return offset >> from & ((1u << (to - from)) - 1); }

static off_t first_offset(uint32_t slot, uint32_t kind) { return (off_t)slot << SLOT | (off_t)kind << KIND; }

int marks_open(const char *root) { return open(PATH("%s/" STATE_DIR "/mps", root), O_RDONLY | O_CLOEXEC); }

void mark_set(int fd, const struct mark *mark, bool held) {
    off_t place = mark->gi == NO_ID ? (off_t)GI_IDS << GI : (off_t)mark->gi << GI | (off_t)mark->ci << CI;
    off_t holder = (off_t)field(mark->tag, 0, TAG_BITS) << TAG | (off_t)mark->pid << PID;
    struct flock byte = {.l_type = held ? F_RDLCK : F_UNLCK,
                         .l_start = first_offset(mark->slot, mark->kind) | place | holder,
                         .l_len = 1};
    fcntl(fd, F_OFD_SETLK, &byte);
}

/* The kernel names any one lock in a range, so both sides of it are searched again. */
static uint32_t collect(int fd, off_t from, off_t to, struct mark *marks, uint32_t count) {
    struct flock range = {.l_type = F_WRLCK, .l_start = from, .l_len = to - from};
    if (from >= to || count == MAX_MARKS) return count;
    if (fcntl(fd, F_OFD_GETLK, &range) || range.l_type == F_UNLCK) return count;
    off_t at = range.l_start;
    bool whole = field(at, GI, KIND) == GI_IDS;
    marks[count++] = (struct mark){
        .slot = at >> SLOT,
        .kind = field(at, KIND, SLOT),
        .gi = whole ? NO_ID : field(at, GI, KIND),
        .ci = whole ? NO_ID : field(at, CI, GI),
        .tag = field(at, TAG, CI),
        .pid = field(at, PID, TAG),
    };
    return collect(fd, at + 1, to, marks, collect(fd, from, at, marks, count));
}

uint32_t marks_list(const char *root, uint32_t slot, uint32_t kind, struct mark *marks) {
    int fd = marks_open(root);
    if (fd < 0) return 0;
    uint32_t count = collect(fd, first_offset(slot, kind), first_offset(slot, kind + 1), marks, 0);
    close(fd);
    return count;
}

bool marks_any(const char *root, uint32_t slot, uint32_t kind, uint32_t gi, uint32_t ci) {
    struct mark marks[MAX_MARKS];
    for (uint32_t i = marks_list(root, slot, kind, marks); i--;)
        if ((gi == NO_ID || marks[i].gi == gi) && (ci == NO_ID || marks[i].ci == ci)) return true;
    return false;
}
