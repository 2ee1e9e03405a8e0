#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mount.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

char *format_path(char *path, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (vsnprintf(path, PATH_MAX, format, args) >= PATH_MAX) path[0] = 0;
    va_end(args);
    return path;
}

static void make_parents(const char *path) {
    char *copy = PATH("%s", path);
    char *slash = strrchr(copy, '/');
    if (!slash || slash == copy) return;
    *slash = 0;
    if (access(copy, F_OK) == 0) return;
    make_parents(copy);
    if (mkdir(copy, 0755) == 0) chmod(copy, 0755);
}

bool replace_file(const char *path, const char *format, ...) {
    make_parents(path);
    const char *draft = PATH("%s.new", path);
    int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (fd < 0) return false;
    va_list args;
    va_start(args, format);
    bool written = vdprintf(fd, format, args) >= 0 && fchmod(fd, 0644) == 0;
    va_end(args);
    close(fd);
    return written && rename(draft, path) == 0;
}

bool make_node(const char *path, uint32_t major, uint32_t minor, uint32_t mode) {
    struct stat node;
    if (stat(path, &node) == 0 && node.st_rdev == makedev(major, minor)) return true;
    make_parents(path);
    unlink(path);
    return mknod(path, S_IFCHR, makedev(major, minor)) == 0 && chmod(path, mode) == 0;
}

bool make_link(const char *path, const char *target) {
    make_parents(path);
    return symlink(target, path) == 0 || errno == EEXIST;
}

bool find_root(const char *file, int depth, char *root) {
    if (!realpath(file, root)) return false;
    while (depth--) {
        char *slash = strrchr(root, '/');
        if (!slash) return false;
        *slash = 0;
    }
    return access(PATH("%s/" STATE_DIR "/host", root), F_OK) == 0;
}

void prefer_writable(char *root) {
    const char *state = PATH("%s/" STATE_DIR "/host", root);
    struct stat here, there;
    if (access(state, W_OK) == 0 || errno != EROFS) return;
    if (stat(state, &here) || stat(FIXED_MOUNT "/" STATE_DIR "/host", &there)) return;
    if (here.st_dev == there.st_dev && here.st_ino == there.st_ino) strcpy(root, FIXED_MOUNT);
}

/* Loading a module works from a read-only root, and a chroot hides the fixed mount. So the simulated kernel
 * writes through a detached copy of the mount, which needs CAP_SYS_ADMIN and which no other process sees. */
static void enter_writable_copy(char *root) {
    struct mount_attr writable = {.attr_clr = MOUNT_ATTR_RDONLY};
    int copy = syscall(SYS_open_tree, AT_FDCWD, PATH("%s/", root), OPEN_TREE_CLONE);
    if (copy >= 0 && syscall(SYS_mount_setattr, copy, "", AT_EMPTY_PATH, &writable, sizeof writable) == 0 &&
        fchdir(copy) == 0)
        strcpy(root, ".");
}

bool reach_writable(char *root) {
    prefer_writable(root);
    if (access(PATH("%s/" STATE_DIR "/host", root), W_OK) && errno == EROFS) enter_writable_copy(root);
    return access(PATH("%s/" STATE_DIR "/host", root), W_OK) == 0;
}
