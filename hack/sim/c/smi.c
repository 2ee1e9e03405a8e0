/* nvidia-smi: the command line, the card listings and the MIG mode. It knows only what NVML tells it. */
#include "smi.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SELECTED = 64 };

int complain(int error, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vprintf(format, args);
    va_end(args);
    printf(": %s\n", nvmlErrorString(error));
    return error == UNKNOWN ? 255 : error;
}

bool parse_number(const char *text, uint32_t *number) {
    size_t length = strlen(text);
    if (!length || length > 9 || strspn(text, "0123456789") != length) return false;
    *number = atoi(text);
    return true;
}

static bool parse(char **args, struct options *o) {
    if (*args && strcmp(*args, "mig") == 0) o->mig = true, args++;
    if (!o->mig && *args && strcmp(*args, "compute-policy") == 0) o->policy = true, args++;
    bool plain = !o->mig && !o->policy;
    const struct {
        const char *brief, *full;
        bool applies, *flag;
        const char **value;
    } known[] = {
        {"-i", "--id", true, NULL, &o->gpus},
        {"-L", "--list-gpus", plain, &o->list, NULL},
        {"-mig", "--multi-instance-gpu", plain, NULL, &o->mode},
        {"-c", "--compute-mode", plain, NULL, &o->compute_mode},
        {"-pm", "--persistence-mode", plain, NULL, &o->persistence},
        {"-l", "--list", o->policy, &o->list_policies, NULL},
        {"--set-timeslice", "--set-timeslice", o->policy, NULL, &o->time_slice},
        {"-cgi", "--create-gpu-instance", o->mig, NULL, &o->create_instances},
        {"-C", "--default-compute-instance", o->mig, &o->with_compute, NULL},
        {"-cci", "--create-compute-instance", o->mig, &o->create_compute, &o->compute_profiles},
        {"-dci", "--destroy-compute-instance", o->mig, &o->destroy_compute, NULL},
        {"-dgi", "--destroy-gpu-instance", o->mig, &o->destroy_instances, NULL},
        {"-gi", "--gpu-instance-id", o->mig, NULL, &o->instance_ids},
        {"-lgi", "--list-gpu-instances", o->mig, &o->list_instances, NULL},
        {"-lgip", "--list-gpu-instance-profiles", o->mig, &o->list_profiles, NULL},
    }, *end = known + sizeof known / sizeof *known, *option;

    for (; *args; args++) {
        char *value = strchr(*args, '=');
        if (value) *value++ = 0;
        for (option = known; option < end; option++)
            if (option->applies && (!strcmp(*args, option->brief) || !strcmp(*args, option->full))) break;
        if (option == end || (value && !option->value)) return false;
        if (option->value && !value && args[1] && args[1][0] != '-') value = *++args;
        if (!value && !option->flag) return false;
        if (option->flag) *option->flag = true;
        if (value) *option->value = value;
    }
    if (o->mode && strcmp(o->mode, "0") && strcmp(o->mode, "1")) return false;
    if (o->persistence && strcmp(o->persistence, "0") && strcmp(o->persistence, "1")) return false;
    if (o->compute_mode && !parse_compute_mode(o->compute_mode, &(uint32_t){0})) return false;
    if (o->policy) return o->list_policies != !!o->time_slice;
    int actions = !!o->create_instances + o->create_compute + o->destroy_compute + o->destroy_instances +
                  o->list_instances + o->list_profiles;
    return actions == o->mig && o->list + !!o->mode + !!o->compute_mode + !!o->persistence <= 1;
}

static bool find_index(const char *name, uint32_t total, uint32_t *index) {
    handle device;
    if (parse_number(name, index)) return *index < total;
    int error = strchr(name, ':') ? nvmlDeviceGetHandleByPciBusId_v2(name, &device)
                                  : nvmlDeviceGetHandleByUUID(name, &device);
    return !error && nvmlDeviceGetIndex(device, index) == SUCCESS;
}

static uint32_t select_cards(const char *names, uint32_t *indexes) {
    uint32_t total = 0, count = 0;
    nvmlDeviceGetCount_v2(&total);
    if (!names) {
        for (; count < total; count++) indexes[count] = count;
        return count;
    }
    for (char *rest = strdupa(names), *name; (name = strsep(&rest, ","));)
        if (count == MAX_SELECTED || !find_index(name, total, &indexes[count++])) return 0;
    return count;
}

static int list_card(uint32_t index, handle device) {
    char name[TEXT_SIZE], uuid[TEXT_SIZE];
    int error = nvmlDeviceGetName(device, name, sizeof name);
    if (error || (error = nvmlDeviceGetUUID(device, uuid, sizeof uuid)))
        return complain(error, "Unable to query GPU %u", index);
    printf("GPU %u: %s (UUID: %s)\n", index, name, uuid);
    handle part;
    for (uint32_t i = 0; nvmlDeviceGetMigDeviceHandleByIndex(device, i, &part) == SUCCESS; i++)
        if (!nvmlDeviceGetName(part, name, sizeof name) && !nvmlDeviceGetUUID(part, uuid, sizeof uuid))
            printf("  %-15s Device %2u: (UUID: %s)\n", strstr(name, "MIG "), i, uuid);
    return 0;
}

static int summarize_card(uint32_t index, handle device) {
    char name[TEXT_SIZE], usage[48] = "N/A";
    struct pci_info pci;
    struct memory_info memory;
    uint32_t current, pending;
    int error = nvmlDeviceGetName(device, name, sizeof name);
    if (error || (error = nvmlDeviceGetPciInfo_v3(device, &pci)))
        return complain(error, "Unable to query GPU %u", index);
    if (nvmlDeviceGetMemoryInfo(device, &memory) == SUCCESS)
        snprintf(usage, sizeof usage, "%uMiB / %uMiB", (unsigned)(memory.used >> 20),
                 (unsigned)(memory.total >> 20));
    bool has_mig = nvmlDeviceGetMigMode(device, &current, &pending) == SUCCESS;
    printf("%3u  %-44s  %-16s  %21s  %s%s\n", index, name, pci.bus_id, usage,
           !has_mig ? "N/A" : current ? "Enabled" : "Disabled", has_mig && current != pending ? "*" : "");
    return 0;
}

static int set_mode(uint32_t index, handle device, bool enable) {
    struct pci_info pci;
    int status, error = nvmlDeviceGetPciInfo_v3(device, &pci);
    const char *verb = enable ? "enable" : "disable";
    if (error) return complain(error, "Unable to query GPU %u", index);
    if ((error = nvmlDeviceSetMigMode(device, enable, &status)))
        return complain(error, "Unable to %s MIG Mode for GPU %s", verb, pci.bus_id);
    if (status) /* only a warning, as in the real one: scripts that trust the exit status are fooled */
        printf("Warning: MIG mode is in pending %s state for GPU %s:%s\n", verb, pci.bus_id,
               nvmlErrorString(status));
    else
        printf("%s MIG Mode for GPU %s\n", enable ? "Enabled" : "Disabled", pci.bus_id);
    return 0;
}

static int set_persistence(uint32_t index, handle device, bool enable) {
    struct pci_info pci;
    int error = nvmlDeviceGetPciInfo_v3(device, &pci);
    if (error) return complain(error, "Unable to query GPU %u", index);
    if ((error = nvmlInternalSetPersistenceMode(device, enable)))
        return complain(error, "Unable to set persistence mode for GPU %s", pci.bus_id);
    printf("%s persistence mode for GPU %s.\n", enable ? "Enabled" : "Disabled", pci.bus_id);
    return 0;
}

static int change_card(const struct options *options, uint32_t index, handle device) {
    if (options->mode) return set_mode(index, device, options->mode[0] == '1');
    if (options->persistence) return set_persistence(index, device, options->persistence[0] == '1');
    return set_compute_mode(index, device, options->compute_mode);
}

static int run(const struct options *options) {
    uint32_t indexes[MAX_SELECTED], count = select_cards(options->gpus, indexes);
    if (!count) {
        puts(options->list ? "No devices found." : "No devices were found");
        return NOT_FOUND;
    }
    if (options->mig) return run_mig(options, indexes, count);
    if (options->policy) return run_policy(options, indexes, count);

    bool changes = options->mode || options->compute_mode || options->persistence;
    if (!options->list && !changes) {
        char version[TEXT_SIZE] = "";
        nvmlSystemGetDriverVersion(version, sizeof version);
        printf("NVIDIA-SMI %s    Driver Version: %s\n", version, version);
        printf("GPU  %-44s  %-16s  %21s  MIG M.\n", "Name", "Bus-Id", "Memory-Usage");
    }
    int status = 0;
    for (const uint32_t *index = indexes; index < indexes + count; index++) {
        handle device;
        int error = nvmlDeviceGetHandleByIndex_v2(*index, &device);
        error = error           ? complain(error, "Unable to determine the device handle for GPU%u", *index)
                : options->list ? list_card(*index, device)
                : changes       ? change_card(options, *index, device)
                                : summarize_card(*index, device);
        if (error) status = error;
    }
    if (changes && !status) puts("All done.");
    return status;
}

int main(int argc, char **argv) {
    struct options options = {0};
    if (argc < 1 || !parse(argv + 1, &options)) {
        puts("Invalid combination of input arguments. The simulated nvidia-smi takes:\n"
             "  nvidia-smi [-i GPU,...] [-L | -mig 0|1 | -pm 0|1 | -c MODE]\n"
             "  nvidia-smi compute-policy [-i GPU,...] -l | --set-timeslice 0..3\n"
             "  nvidia-smi mig [-i GPU,...] -lgip | -lgi | -cgi PROFILE[:START],... [-C]\n"
             "  nvidia-smi mig [-i GPU,...] [-gi ID,...] -cci [PROFILE,...] | -dci | -dgi");
        return INVALID_ARGUMENT;
    }
    int error = nvmlInitWithFlags(0);
    if (error == DRIVER_NOT_LOADED) {
        puts("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. "
             "Make sure that the latest NVIDIA driver is installed and running.\n");
        return error;
    }
    if (error) return complain(error, "Failed to initialize NVML");
    int status = run(&options);
    nvmlShutdown();
    return status;
}
