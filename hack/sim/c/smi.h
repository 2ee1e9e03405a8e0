/* What the parts of nvidia-smi share. */
#pragma once
#include <stdbool.h>

#include "nvml.h"

struct options {
    const char *gpus, *mode, *create_instances, *instance_ids, *compute_profiles, *compute_mode, *time_slice;
    const char *persistence;
    bool list, mig, with_compute, create_compute, destroy_compute, destroy_instances;
    bool list_instances, list_profiles, policy, list_policies;
};

/* Prints the message with NVML's reason and returns the exit status for it. */
__attribute__((format(printf, 2, 3))) int complain(int error, const char *format, ...);
bool parse_number(const char *text, uint32_t *number);
int run_mig(const struct options *options, const uint32_t *indexes, uint32_t count);
int run_policy(const struct options *options, const uint32_t *indexes, uint32_t count);
bool parse_compute_mode(const char *text, uint32_t *mode);
int set_compute_mode(uint32_t index, handle device, const char *name);
