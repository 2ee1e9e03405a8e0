#include "mig.h"

#include <stdio.h>
#include <string.h>

enum { CI_ONE_SLICE = 0, CI_ONE_SLICE_WIDE = 7 };
static const uint32_t ci_slices[CI_PROFILE_NUMBERS] = {1, 2, 3, 4, 7, 8, 6, 1, 0};

const struct profile *mig_profile_by_id(const struct card *card, uint32_t id) {
    for (uint32_t i = 0; i < card->profile_count; i++)
        if (card->profiles[i].id == id) return &card->profiles[i];
    return NULL;
}

struct instance *mig_instance_by_id(const struct card *card, uint32_t id) {
    EACH_INSTANCE(gi, card) {
        if (gi->id == id) return gi;
    }
    return NULL;
}

static uint32_t span(uint32_t start, uint32_t size) { return ((1u << size) - 1) << start; }

/* The card has as much of an engine as its greediest profile takes. */
static uint32_t budget(const struct card *card, int resource) {
    uint32_t most = 0;
    for (uint32_t i = 0; i < card->profile_count; i++)
        if (card->profiles[i].needs[resource] > most) most = card->profiles[i].needs[resource];
    return most;
}

static bool fits(const struct card *card, const struct profile *wanted, uint32_t start) {
    uint32_t used[RESOURCES] = {0}, alike = 0;
    EACH_INSTANCE(gi, card) {
        const struct profile *profile = &card->profiles[gi->profile];
        if (span(gi->start, profile->size) & span(start, wanted->size)) return false;
        alike += profile == wanted;
        for (int r = 0; r < RESOURCES; r++) used[r] += profile->needs[r];
    }
    for (int r = 0; r < RESOURCES; r++)
        if (used[r] + wanted->needs[r] > budget(card, r)) return false;
    return alike < wanted->max_instances;
}

/* Filling from the top reproduces the known case: on A100, 3g fails after 1g, 1g, 2g but not before them. */
static uint32_t last_free_start(const struct card *card, const struct profile *profile) {
    for (uint32_t start = card->units; start--;)
        if (profile->starts >> start & 1 && fits(card, profile, start)) return start;
    return NO_ID;
}

int mig_create_instance(struct card *card, uint32_t profile_id, uint32_t start, uint32_t *id) {
    if (!card->mig) return NOT_SUPPORTED;
    const struct profile *profile = mig_profile_by_id(card, profile_id);
    if (!profile) return INVALID_ARGUMENT;
    if (start == NO_ID && (start = last_free_start(card, profile)) == NO_ID) return INSUFFICIENT_RESOURCES;
    if (start >= card->units || !(profile->starts >> start & 1)) return INVALID_ARGUMENT;
    if (!fits(card, profile, start)) return INSUFFICIENT_RESOURCES;

    struct instance *gi = card->instances;
    while (gi->serial) gi++; /* the slice budget is smaller than the array */
    /* Ids number the nodes of a binary tree over the card's memory. */
    *id = card->units / profile->size - 1 + start / profile->size;
    *gi = (struct instance){
        .serial = ++card->last_serial, .id = *id, .profile = profile - card->profiles, .start = start};
    return SUCCESS;
}

static bool has_profile_of(const struct card *card, uint32_t slices) {
    for (uint32_t i = 0; i < card->profile_count; i++)
        if (card->profiles[i].needs[SLICES] == slices) return true;
    return false;
}

int mig_compute_profile(const struct card *card, const struct instance *gi, uint32_t number,
                        struct ci_profile_info *info) {
    if (number >= CI_PROFILE_NUMBERS) return INVALID_ARGUMENT;
    const struct profile *parent = &card->profiles[gi->profile];
    uint32_t slices = ci_slices[number], all_slices = parent->needs[SLICES];
    uint32_t sm_per_slice = card->profiles[0].sm_count;
    /* The double-memory 1g of Hopper and later has extra SMs, which only profile 7 reaches. */
    bool wide = all_slices == 1 && parent->sm_count > sm_per_slice;
    if (slices > all_slices || !has_profile_of(card, slices)) return NOT_SUPPORTED;
    if (number == CI_ONE_SLICE_WIDE && !wide) return NOT_SUPPORTED;

    bool whole = slices == all_slices && !(wide && number == CI_ONE_SLICE);
    *info = (struct ci_profile_info){
        .version = STRUCT_VERSION(*info, 2),
        .id = number,
        .slices = slices,
        .max_instances = all_slices / slices,
        .sm_count = whole ? parent->sm_count : slices * sm_per_slice,
        .copy_engines = parent->needs[COPY_ENGINES],
        .decoders = parent->needs[DECODERS],
        .encoders = parent->needs[ENCODERS],
        .jpeg = parent->needs[JPEG],
        .ofa = parent->needs[OFA],
    };
    mig_device_name(card, gi, slices, info->name);
    return SUCCESS;
}

uint32_t mig_whole_compute_profile(const struct card *card, uint32_t gi_id) {
    const struct instance *gi = mig_instance_by_id(card, gi_id);
    struct ci_profile_info info;
    for (uint32_t number = 0; gi && number < CI_PROFILE_NUMBERS; number++)
        if (mig_compute_profile(card, gi, number, &info) == SUCCESS &&
            info.sm_count == card->profiles[gi->profile].sm_count)
            return number;
    return NO_ID;
}

int mig_create_compute(struct card *card, uint32_t gi_id, uint32_t profile_id, uint32_t *id) {
    struct instance *gi = mig_instance_by_id(card, gi_id);
    if (!gi) return INVALID_ARGUMENT;
    struct ci_profile_info info;
    int error = mig_compute_profile(card, gi, profile_id, &info);
    if (error) return error;

    uint32_t taken = 0;
    for (struct compute *ci = gi->computes; ci < gi->computes + MAX_COMPUTES; ci++)
        if (ci->serial) taken |= span(ci->start, ci->slices);
    for (uint32_t start = 0; start + info.slices <= card->profiles[gi->profile].needs[SLICES]; start++) {
        if (taken & span(start, info.slices)) continue;
        for (*id = 0; gi->computes[*id].serial; ++*id) continue;
        gi->computes[*id] = (struct compute){++card->last_serial, info.id, info.sm_count, start, info.slices};
        return SUCCESS;
    }
    return INSUFFICIENT_RESOURCES;
}

void mig_device_name(const struct card *card, const struct instance *gi, uint32_t slices, char *name) {
    const struct profile *profile = &card->profiles[gi->profile];
    if (slices == profile->needs[SLICES])
        snprintf(name, TEXT_SIZE, "MIG %s", profile->name);
    else
        snprintf(name, TEXT_SIZE, "MIG %uc.%s", slices, profile->name);
}

static uint64_t mix(uint64_t x) {
    for (int round = 0; round < 3; round++) x = (x ^ x >> 29) * 0x9e3779b97f4a7c15u + 1;
    return x;
}

/* Sources disagree on whether a re-created instance gets its old UUID. So on every second card it does. */
void mig_device_uuid(const struct card *card, const struct instance *gi, uint32_t ci, char *uuid) {
    uint64_t seed = card->slot % 2 ? gi->id * MAX_COMPUTES + ci : gi->computes[ci].serial;
    for (const char *c = card->uuid; *c; c++) seed = mix(seed) + *c;
    unsigned long long high = mix(seed), low = mix(high);
    snprintf(uuid, TEXT_SIZE, "MIG-%08llx-%04llx-5%03llx-%04llx-%012llx", high >> 32, high >> 16 & 0xffff,
             high & 0xfff, 0x8000 | low >> 50, low & 0xffffffffffff);
}

bool mig_has_process(const struct card *card, uint32_t gi, uint32_t ci) {
    for (const struct process *p = card->processes; p < card->processes + MAX_PROCESSES; p++)
        if (p->pid && (gi == NO_ID || p->gi == gi) && (ci == NO_ID || p->ci == ci)) return true;
    return false;
}

bool mig_has_instances(const struct card *card) {
    EACH_INSTANCE(gi, card) { return true; }
    return false;
}

void mig_activate_mode(struct card *card) {
    if (card->mig != card->mig_pending && card->architecture == AMPERE) {
        /* The reset may bring the card back under another minor. Here it always does. */
        uint32_t old = card->minor;
        card->minor = card->spare_minor;
        card->spare_minor = old;
    }
    card->mig = card->mig_pending;
}
