/* The rules of MIG, on a card record in memory. NVML and the Python controls share them. */
#pragma once
#include "nvml.h"
#include "state.h"

#define EACH_INSTANCE(gi, card)                                                                              \
    for (struct instance *gi = (struct instance *)(card)->instances; gi < (card)->instances + MAX_INSTANCES; \
         gi++)                                                                                               \
        if (gi->serial)

const struct profile *mig_profile_by_id(const struct card *card, uint32_t id);
struct instance *mig_instance_by_id(const struct card *card, uint32_t id);

/* These return an NVML code, and the new instance's id. A start of NO_ID leaves the choice to the driver. */
int mig_create_instance(struct card *card, uint32_t profile_id, uint32_t start, uint32_t *id);
int mig_create_compute(struct card *card, uint32_t gi_id, uint32_t profile_id, uint32_t *id);

int mig_compute_profile(const struct card *card, const struct instance *gi, uint32_t number,
                        struct ci_profile_info *info);
uint32_t mig_whole_compute_profile(const struct card *card, uint32_t gi_id);
void mig_device_name(const struct card *card, const struct instance *gi, uint32_t slices, char *name);
void mig_device_uuid(const struct card *card, const struct instance *gi, uint32_t ci, char *uuid);

/* NO_ID stands for any. */
bool mig_has_process(const struct card *card, uint32_t gi, uint32_t ci);
bool mig_has_instances(const struct card *card);
void mig_activate_mode(struct card *card);
