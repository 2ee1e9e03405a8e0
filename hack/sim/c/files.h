/* Paths and files beneath the simulated host's root. */
#pragma once
#include "state.h"

/* A formatted path that lives until the end of the enclosing block. */
#define PATH(...) format_path((char[PATH_MAX]){0}, __VA_ARGS__)

FORMAT(2) char *format_path(char *path, const char *format, ...);
FORMAT(2) bool replace_file(const char *path, const char *format, ...);
bool make_node(const char *path, uint32_t major, uint32_t minor, uint32_t mode);
bool make_link(const char *path, const char *target);

/* Cuts a driver file's real path down to the root, `depth` levels up. False if no simulator is there. */
bool find_root(const char *file, int depth, char *root);
/* Swaps a read-only view of the root for the fixed mount, if that shows the same simulator. */
void prefer_writable(char *root);
/* For programs that stand for the kernel: also gets past a read-only root, and may change directory. */
bool reach_writable(char *root);
