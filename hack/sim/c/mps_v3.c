/* The commands of MPS protocol 3. */
#include <string.h>

#include "mps.h"

int run_v3(char **words, uint32_t uid, FILE *out) {
    (void)uid;
    if (SAME(words[0], "quit")) return begin_quit(0), 0;
    return fputs("Error: unknown module\n", out), 1;
}

bool apply_configuration(const char *path) { return !path; }
