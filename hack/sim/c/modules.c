/* modprobe, for the vfio modules of the simulated kernel only. Static, so that it runs under chroot. */
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "files.h"

enum { VFIO_MINOR = 196, NAME_SIZE = 64 };

static char root[PATH_MAX];

/* Lists the modules that have this name or alias, and gives the last. */
static bool find_modules(const char *name, bool print, char *found) {
    FILE *aliases = fopen(PATH("%s/lib/modules/simulated/modules.alias", root), "r");
    char pattern[128], module[NAME_SIZE], plain[NAME_SIZE];
    snprintf(plain, sizeof plain, "%s", name);
    for (char *dash; (dash = strchr(plain, '-'));) *dash = '_';
    found[0] = 0;
    while (aliases && fscanf(aliases, " alias %127s %63s", pattern, module) == 2) {
        if (strcmp(module, found) == 0 || (fnmatch(pattern, name, 0) && strcmp(module, plain))) continue;
        strcpy(found, module);
        if (print) puts(module);
    }
    if (aliases) fclose(aliases);
    return found[0];
}

static bool load(const struct host *host, const char *module) {
    const char *driver = strcmp(module, "vfio_pci") ? module : "vfio-pci";
    const char *directory = PATH("%s/sys/bus/pci/drivers/%s", root, driver);
    /* A simulator run without root has no nodes at all, which is no failure. */
    return (make_node(PATH("%s/dev/vfio/vfio", root), host->misc_major, VFIO_MINOR, 0666) || geteuid()) &&
           replace_file(PATH("%s/sys/class/misc/vfio/dev", root), "%u:%u\n", host->misc_major, VFIO_MINOR) &&
           make_link(PATH("%s/bind", directory), PATH("../../../../" WRITES_DIR "/bind:%s", driver)) &&
           make_link(PATH("%s/unbind", directory), PATH("../../../../" WRITES_DIR "/unbind:%s", driver)) &&
           make_link(PATH("%s/module", directory), PATH("../../../../module/%s", module)) &&
           make_link(PATH("%s/sys/module/%s/drivers/pci:%s", root, module, driver),
                     PATH("../../../bus/pci/drivers/%s", driver));
}

static int fatal(const char *name, const char *problem) {
    fprintf(stderr, "modprobe: FATAL: Module %s %s\n", name, problem);
    return 1;
}

int main(int argc, char **argv) {
    bool resolve = argc == 3 && (!strcmp(argv[1], "--resolve-alias") || !strcmp(argv[1], "-R"));
    if (!resolve && (argc != 2 || argv[1][0] == '-')) {
        fputs("The simulated modprobe takes: MODULE | --resolve-alias ALIAS\n", stderr);
        return 1;
    }
    const char *name = argv[argc - 1];
    char module[NAME_SIZE];
    if (!find_root("/proc/self/exe", 3, root) && !find_root(argv[0], 3, root)) root[0] = 0;
    if (!find_modules(name, resolve, module))
        return fatal(name, "not found in directory /lib/modules/simulated");
    if (resolve) return 0;

    struct host host;
    if (!reach_writable(root) || host_lock(root, true, &host) < 0 || !load(&host, module))
        return fatal(name, "could not be inserted: Operation not permitted");
    return 0;
}
