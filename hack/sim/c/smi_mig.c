/* nvidia-smi mig: listing, creating and destroying instances. */
#include <stdio.h>
#include <string.h>

#include "smi.h"
#include "state.h"

struct gpu {
    uint32_t index;
    handle device;
};

static bool get_profile(struct gpu gpu, uint32_t number, struct gi_profile_info *info) {
    info->version = STRUCT_VERSION(*info, 2);
    return nvmlDeviceGetGpuInstanceProfileInfoV(gpu.device, number, info) == SUCCESS;
}

/* A profile is named by its id or its name, with or without "MIG ". */
static bool is_named(const char *wanted, uint32_t id, const char *name) {
    uint32_t number;
    if (parse_number(wanted, &number)) return number == id;
    return !strcmp(wanted, name) || !strcmp(wanted, name + strlen("MIG "));
}

static bool find_profile(struct gpu gpu, const char *wanted, struct gi_profile_info *info) {
    for (uint32_t number = 0; number < GI_PROFILE_NUMBERS; number++)
        if (get_profile(gpu, number, info) && is_named(wanted, info->id, info->name)) return true;
    return false;
}

/* With no name, the profile with the most SMs, which fills the instance. */
static int create_compute(struct gpu gpu, handle gi, uint32_t gi_id, const char *wanted) {
    struct ci_profile_info best = {0}, info = {.version = STRUCT_VERSION(info, 2)};
    for (uint32_t number = 0; number < CI_PROFILE_NUMBERS; number++)
        if (nvmlGpuInstanceGetComputeInstanceProfileInfoV(gi, number, 0, &info) == SUCCESS &&
            (!wanted || is_named(wanted, info.id, info.name)) && info.sm_count > best.sm_count)
            best = info;
    handle ci;
    struct ci_info made;
    int error = best.sm_count ? nvmlGpuInstanceCreateComputeInstance(gi, best.id, &ci) : NOT_SUPPORTED;
    if (error || (error = nvmlComputeInstanceGetInfo_v2(ci, &made)))
        return complain(error, "Unable to create a compute instance on GPU %2u GPU instance ID %2u",
                        gpu.index, gi_id);
    printf("Successfully created compute instance ID %2u on GPU %2u GPU instance ID %2u using profile %s "
           "(ID %2u)\n",
           made.id, gpu.index, gi_id, best.name, best.id);
    return 0;
}

static int create_at(struct gpu gpu, uint32_t profile_id, const char *start, handle *gi) {
    if (!start) return nvmlDeviceCreateGpuInstance(gpu.device, profile_id, gi);
    struct placement possible[MAX_INSTANCES];
    uint32_t count = MAX_INSTANCES;
    int error = nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu.device, profile_id, possible, &count);
    if (error) return error;
    if (!parse_number(start, &possible[0].start)) return INVALID_ARGUMENT;
    return nvmlDeviceCreateGpuInstanceWithPlacement(gpu.device, profile_id, &possible[0], gi);
}

static int create_instances(struct gpu gpu, const struct options *options) {
    for (char *rest = strdupa(options->create_instances), *start; (start = strsep(&rest, ","));) {
        const char *name = strsep(&start, ":");
        struct gi_profile_info profile;
        struct gi_info made;
        handle gi;
        int error =
            find_profile(gpu, name, &profile) ? create_at(gpu, profile.id, start, &gi) : INVALID_ARGUMENT;
        if (error || (error = nvmlGpuInstanceGetInfo(gi, &made)))
            return complain(error, "Unable to create a GPU instance on GPU %2u using profile %s", gpu.index,
                            name);
        printf("Successfully created GPU instance ID %2u on GPU %2u using profile %s (ID %2u)\n", made.id,
               gpu.index, profile.name, profile.id);
        if (options->with_compute && (error = create_compute(gpu, gi, made.id, NULL))) return error;
    }
    return 0;
}

static int list_profiles(struct gpu gpu) {
    for (uint32_t number = 0; number < GI_PROFILE_NUMBERS; number++) {
        struct gi_profile_info p;
        uint32_t free;
        if (!get_profile(gpu, number, &p)) continue;
        int error = nvmlDeviceGetGpuInstanceRemainingCapacity(gpu.device, p.id, &free);
        if (error) return complain(error, "Failed to display GPU instance profiles");
        printf("| %3u  %-19s %3u  %6u/%-3u %7.2f %4u %3u %3u %3u %4u %3u |\n", gpu.index, p.name, p.id, free,
               p.max_instances, p.memory_mib / 1024.0, p.sm_count, p.copy_engines, p.decoders, p.encoders,
               p.jpeg, p.ofa);
    }
    return 0;
}

static int list_instance(struct gpu gpu, handle gi) {
    struct gi_info info;
    struct gi_profile_info profile;
    int error = nvmlGpuInstanceGetInfo(gi, &info);
    if (error) return complain(error, "Failed to display GPU instances");
    for (uint32_t number = 0; number < GI_PROFILE_NUMBERS; number++)
        if (get_profile(gpu, number, &profile) && profile.id == info.profile_id)
            printf("| %3u  %-19s %10u  %11u  %7u:%-2u |\n", gpu.index, profile.name, profile.id, info.id,
                   info.placement.start, info.placement.size);
    return 0;
}

static int destroy_computes(struct gpu gpu, handle gi, uint32_t gi_id, uint32_t *found) {
    for (uint32_t id = 0; id < MAX_COMPUTES; id++) {
        handle ci;
        if (nvmlGpuInstanceGetComputeInstanceById(gi, id, &ci)) continue;
        ++*found;
        int error = nvmlComputeInstanceDestroy(ci);
        if (error)
            return complain(error,
                            "Unable to destroy compute instance ID %2u from GPU %2u GPU instance ID %2u", id,
                            gpu.index, gi_id);
        printf("Successfully destroyed compute instance ID %2u from GPU %2u GPU instance ID %2u\n", id,
               gpu.index, gi_id);
    }
    return 0;
}

static int act_on_instance(struct gpu gpu, handle gi, uint32_t id, const struct options *options,
                           uint32_t *found) {
    if (options->destroy_compute) return destroy_computes(gpu, gi, id, found);
    ++*found;
    if (options->list_instances) return list_instance(gpu, gi);
    int error = 0;
    if (options->destroy_instances) {
        if ((error = nvmlGpuInstanceDestroy(gi)))
            return complain(error, "Unable to destroy GPU instance ID %2u from GPU %2u", id, gpu.index);
        printf("Successfully destroyed GPU instance ID %2u from GPU %2u\n", id, gpu.index);
        return 0;
    }
    if (!options->compute_profiles) return create_compute(gpu, gi, id, NULL);
    for (char *rest = strdupa(options->compute_profiles), *name; !error && (name = strsep(&rest, ","));)
        error = create_compute(gpu, gi, id, name);
    return error;
}

static bool is_selected(const char *ids, uint32_t id) {
    if (!ids) return true;
    uint32_t number;
    for (char *rest = strdupa(ids), *item; (item = strsep(&rest, ","));)
        if (parse_number(item, &number) && number == id) return true;
    return false;
}

static int act_on_card(struct gpu gpu, const struct options *options, uint32_t *found) {
    if (options->create_instances || options->list_profiles) {
        ++*found;
        return options->list_profiles ? list_profiles(gpu) : create_instances(gpu, options);
    }
    int status = 0;
    for (uint32_t id = 0; id < GI_IDS; id++) {
        handle gi;
        if (!is_selected(options->instance_ids, id)) continue;
        int error = nvmlDeviceGetGpuInstanceById(gpu.device, id, &gi);
        if (error == NOT_FOUND) continue;
        if (error) return complain(error, "Failed to find GPU instances");
        if ((error = act_on_instance(gpu, gi, id, options, found))) status = error;
    }
    return status;
}

int run_mig(const struct options *options, const uint32_t *indexes, uint32_t count) {
    uint32_t enabled = 0, found = 0, current, pending;
    int status = 0;
    for (const uint32_t *index = indexes; index < indexes + count; index++) {
        struct gpu gpu = {.index = *index};
        int error = nvmlDeviceGetHandleByIndex_v2(gpu.index, &gpu.device);
        if (error) return complain(error, "Unable to determine the device handle for GPU%u", gpu.index);
        if (nvmlDeviceGetMigMode(gpu.device, &current, &pending) || !current) continue;
        if (!enabled++) {
            if (options->list_profiles)
                puts("| GPU  Name                 ID  Free/Total     GiB   SM  CE DEC ENC JPEG OFA |");
            if (options->list_instances)
                puts("| GPU  Name                Profile ID  Instance ID  Start:Size |");
        }
        if ((error = act_on_card(gpu, options, &found))) status = error;
    }
    if (!enabled) {
        puts("No MIG-enabled devices found.");
        return NOT_FOUND;
    }
    if (!found && !status)
        return complain(NOT_FOUND, "No %s instances found", options->destroy_compute ? "compute" : "GPU");
    return status;
}
