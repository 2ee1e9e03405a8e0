/* A stand-in for nvidia-cdi-hook. The runtime starts it with the container's OCI state on stdin. */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "files.h"
#include "json.h"

enum { MAX_VALUES = 256 };

struct arguments {
    char *values[MAX_VALUES]; /* of --link or --folder */
    int count;
    const char *state, *ldconfig, *driver_version, *compat_folder;
};

static char root[PATH_MAX];
static int root_fd;

static char *read_all(const char *path) {
    FILE *file = path && strcmp(path, "-") ? fopen(path, "r") : stdin;
    char *text = NULL;
    size_t size = 0;
    if (!file) err(1, "cannot read %s", path);
    return getdelim(&text, &size, 0, file) < 0 ? NULL : text;
}

static void open_container_root(const char *state) {
    const char *bundle = json_string(json_member(read_all(state), "bundle"));
    if (!bundle) errx(1, "failed to load container state: it names no bundle");
    const char *config = read_all(PATH("%s/config.json", bundle));
    const char *path = json_string(json_member(json_member(config, "root"), "path"));
    if (!path) errx(1, "%s/config.json names no root", bundle);
    format_path(root, "%s%s%s", *path == '/' ? "" : bundle, *path == '/' ? "" : "/", path);
    if ((root_fd = open(root, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0) err(1, "cannot open %s", root);
    struct stat container, host;
    if (fstat(root_fd, &container) || stat("/", &host) ||
        (container.st_dev == host.st_dev && container.st_ino == host.st_ino))
        errx(1, "the container's root is the system's root");
}

/* The image's links are resolved as the container would, so none leads out of it. */
static int open_inside(const char *path, int flags) {
    struct open_how how = {.flags = flags, .mode = flags & O_CREAT ? 0644 : 0, .resolve = RESOLVE_IN_ROOT};
    int fd;
    /* EAGAIN: something was mounted meanwhile, anywhere on the machine. */
    while ((fd = syscall(SYS_openat2, root_fd, path, &how, sizeof how)) < 0 && errno == EAGAIN) continue;
    return fd;
}

/* Opens the directory that holds `path`, making it if need be, and finds the name within it. */
static int open_parent(const char *path, const char **name) {
    const char *slash = strrchr(path, '/');
    *name = slash ? slash + 1 : path;
    const char *parent = slash && slash > path ? PATH("%.*s", (int)(slash - path), path) : "/";
    int fd = open_inside(parent, O_PATH | O_DIRECTORY);
    if (fd < 0 && errno == ENOENT) {
        const char *parent_name;
        int above = open_parent(parent, &parent_name);
        mkdirat(above, parent_name, 0755);
        close(above);
        fd = open_inside(parent, O_PATH | O_DIRECTORY);
    }
    if (fd < 0) err(1, "cannot make %s in the container", parent);
    return fd;
}

static void write_lines(const char *path, int flags, char *const *lines, int count) {
    const char *name;
    close(open_parent(path, &name));
    int fd = open_inside(path, O_WRONLY | O_CREAT | flags);
    if (fd < 0 && errno == EEXIST) return;
    if (fd < 0) err(1, "cannot write %s in the container", path);
    for (int i = 0; i < count; i++) dprintf(fd, "%s\n", lines[i]);
    close(fd);
}

static void create_symlinks(const struct arguments *arguments) {
    for (int i = 0; i < arguments->count; i++) {
        char *target = arguments->values[i], *link = strstr(target, "::"), present[PATH_MAX] = "";
        if (!link || strstr(link + 2, "::")) errx(1, "invalid symlink specification %s", target);
        *link = 0;
        link += 2;
        const char *name;
        int parent = open_parent(link, &name);
        if (readlinkat(parent, name, present, sizeof present - 1) < 0 || strcmp(present, target)) {
            if (unlinkat(parent, name, 0) && errno != ENOENT) err(1, "failed to replace %s", link);
            if (symlinkat(target, parent, name)) err(1, "failed to create link %s", link);
        }
        close(parent);
    }
}

static void update_ldcache(const struct arguments *arguments) {
    write_lines("/etc/ld.so.conf", O_EXCL, (char *[]){"include /etc/ld.so.conf.d/*.conf"}, 1);
    write_lines("/etc/ld.so.conf.d/00-nvcr-sim.conf", O_APPEND, arguments->values, arguments->count);
    /* Ubuntu's ldconfig is a script for dpkg; the program has the other name. */
    const char *real = PATH("%s.real", arguments->ldconfig);
    const char *program = access(real, X_OK) == 0 ? real : arguments->ldconfig;
    execl(program, program, "-r", root, "-f", "/etc/ld.so.conf", "-C", "/etc/ld.so.cache", NULL);
    err(1, "cannot run %s", program);
}

/* The image's own libcuda wins if it is of a later driver branch than the host's. */
static void enable_cuda_compat(const struct arguments *arguments) {
    int host_branch, branch, release;
    if (!arguments->driver_version) return;
    if (sscanf(arguments->driver_version, "%d", &host_branch) != 1)
        errx(1, "invalid driver version '%s'", arguments->driver_version);
    DIR *folder = fdopendir(open_inside(arguments->compat_folder, O_RDONLY | O_DIRECTORY));
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (sscanf(entry->d_name, "libcuda.so.%d.%d", &branch, &release) == 2 && branch > host_branch)
            write_lines("/etc/ld.so.conf.d/00-compat-sim.conf", O_TRUNC,
                        (char *[]){(char *)arguments->compat_folder}, 1);
}

/* The simulated NVML never makes device nodes, so there is nothing to stop. */
static void disable_device_node_modification(const struct arguments *arguments) { (void)arguments; }

#define FLAG(name, letter) {name, required_argument, NULL, letter}
#define STATE_FLAG FLAG("container-spec", 's')

static const struct hook {
    const char *name;
    void (*run)(const struct arguments *);
    struct option flags[5];
} hooks[] = {
    {"create-symlinks", create_symlinks, {STATE_FLAG, FLAG("link", 'v')}},
    {"update-ldcache", update_ldcache, {STATE_FLAG, FLAG("folder", 'v'), FLAG("ldconfig-path", 'l')}},
    {"enable-cuda-compat",
     enable_cuda_compat,
     {STATE_FLAG, FLAG("host-driver-version", 'd'), FLAG("host-cuda-version", 'u'),
      FLAG("cuda-compat-container-root", 'c')}},
    {"disable-device-node-modification", disable_device_node_modification, {STATE_FLAG}},
    {0},
};

/* By hand, because getopt would accept abbreviations that the real program refuses. */
static void parse(const struct hook *hook, char **args, struct arguments *arguments) {
    for (; *args; args++) {
        char *value = *args + strspn(*args, "-");
        const char *name = strsep(&value, "=");
        const struct option *flag = hook->flags;
        while (flag->name && strcmp(flag->name, name)) flag++;
        if (!flag->name || **args != '-') errx(1, "flag provided but not defined: %s", *args);
        if (!value && !(value = *++args)) errx(1, "flag needs an argument: --%s", name);
        if (flag->val == 's') arguments->state = value;
        if (flag->val == 'l') arguments->ldconfig = value;
        if (flag->val == 'd') arguments->driver_version = value;
        if (flag->val == 'c') arguments->compat_folder = value;
        while (flag->val == 'v' && value) {
            if (arguments->count == MAX_VALUES) errx(1, "too many values of --%s", name);
            arguments->values[arguments->count++] = strsep(&value, ",");
        }
    }
}

int main(int argc, char **argv) {
    char **args = argv + (argc > 0);
    while (*args && (!strcmp(*args, "--debug") || !strcmp(*args, "-d") || !strcmp(*args, "--quiet"))) args++;
    const struct hook *hook = hooks;
    while (hook->name && (!*args || strcmp(hook->name, *args))) hook++;
    /* The real one only warns here, which would hide a misspelt hook. */
    if (!hook->name) errx(1, "unsupported CDI hook: %s", *args ? *args : "(none)");

    struct arguments arguments = {.ldconfig = "/sbin/ldconfig", .compat_folder = "/usr/local/cuda/compat"};
    parse(hook, args + 1, &arguments);
    umask(022);
    open_container_root(arguments.state);
    hook->run(&arguments);
    return 0;
}
