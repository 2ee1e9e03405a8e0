/* What the two halves of nvidia-smi share. */
#pragma once
#include <stdbool.h>

#include "nvml.h"

struct options {
    const char *gpus, *mode, *create_instances, *instance_ids, *compute_profiles;
    bool list, mig, with_compute, create_compute, destroy_compute, destroy_instances;
    bool list_instances, list_profiles;
};

/* Prints the message with NVML's reason and returns the exit status for it. */
__attribute__((format(printf, 2, 3))) int complain(int error, const char *format, ...);
bool parse_number(const char *text, uint32_t *number);
int run_mig(const struct options *options, const uint32_t *indexes, uint32_t count);
