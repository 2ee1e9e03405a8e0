/* nvidia-modprobe: loads the uvm module and makes device nodes. Static, so that it runs under chroot. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files.h"

static char root[PATH_MAX];

static int fail(const char *what) {
    fprintf(stderr, "nvidia-modprobe: %s\n", what);
    return 1;
}

static bool locate(void) {
    if (!find_root("/proc/self/exe", 3, root)) root[0] = 0; /* under chroot */
    return reach_writable(root);
}

/* A simulator run without root has no nodes at all, which is no failure. */
static bool add_node(const char *name, uint32_t major, uint32_t minor, uint32_t mode) {
    return make_node(PATH("%s/dev/%s", root, name), major, minor, mode) || (errno == EPERM && geteuid() != 0);
}

static bool read_text(const char *path, char *text, size_t size) {
    FILE *file = fopen(path, "r");
    if (!file) return false;
    text[fread(text, 1, size - 1, file)] = 0;
    fclose(file);
    return true;
}

static bool load_uvm(const struct host *host) {
    const char *path = PATH("%s/proc/devices", root);
    char devices[4096];
    if (!read_text(path, devices, sizeof devices)) return false;
    if (strstr(devices, " nvidia-uvm\n")) return true;
    const char *rest = strstr(devices, "\nBlock devices:");
    return rest && replace_file(PATH("%s/sys/module/nvidia_uvm/version", root), "%s\n", host->driver) &&
           replace_file(path, "%.*s%3u nvidia-uvm\n%s", (int)(rest - devices), devices, host->uvm_major,
                        rest);
}

static bool add_cap_node(const struct host *host, const char *capability) {
    char text[256];
    uint32_t minor, mode;
    return read_text(PATH("%s/%s", root, capability), text, sizeof text) &&
           sscanf(text, "DeviceFileMinor: %u DeviceFileMode: %u", &minor, &mode) == 2 &&
           add_node(PATH("nvidia-caps/nvidia-cap%u", minor), host->caps_major, minor, mode);
}

static bool add_numbered_node(const struct host *host, uint32_t minor, bool uvm) {
    if (uvm)
        return add_node("nvidia-uvm", host->uvm_major, minor, 0666) &&
               add_node("nvidia-uvm-tools", host->uvm_major, minor + 1, 0666);
    return add_node(minor == CONTROL_MINOR ? "nvidiactl" : PATH("nvidia%u", minor), host->nvidia_major, minor,
                    0666);
}

int main(int argc, char **argv) {
    static const struct option known[] = {
        {"unified-memory", no_argument, NULL, 'u'},
        {"modeset", no_argument, NULL, 'm'},
        {"create-nvidia-device-file", required_argument, NULL, 'c'},
        {"nvidia-capability-device-file", required_argument, NULL, 'f'},
        {0},
    };
    bool uvm = false, modeset = false;
    uint32_t minors[argc], minor_count = 0, cap_count = 0;
    const char *capabilities[argc];
    for (int option; (option = getopt_long(argc, argv, "umc:f:", known, NULL)) != -1;) {
        if (option == '?') return 1;
        uvm |= option == 'u';
        modeset |= option == 'm';
        if (option == 'f') capabilities[cap_count++] = optarg + (*optarg == '=');
        if (option != 'c') continue;
        char *value = optarg + (*optarg == '='), *end;
        unsigned long minor = strtoul(value, &end, 10);
        if (end == value || *end || minor > CONTROL_MINOR) return fail("a minor is a number from 0 to 255");
        minors[minor_count++] = minor;
    }
    if (optind < argc) return fail("unexpected argument");

    struct host host;
    if (!locate() || host_lock(root, true, &host) < 0) return fail("the simulated kernel cannot be changed");
    if (!host.driver[0]) return fail("the nvidia module is not available");
    bool done = !uvm || load_uvm(&host);
    if (modeset) done = done && add_node("nvidia-modeset", host.nvidia_major, CONTROL_MINOR - 1, 0666);
    for (uint32_t i = 0; i < minor_count; i++) done = done && add_numbered_node(&host, minors[i], uvm);
    for (uint32_t i = 0; i < cap_count; i++) done = done && add_cap_node(&host, capabilities[i]);
    return done ? 0 : fail(strerror(errno));
}
