#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#include "files.h"

/* Every caller opens the file anew, so that flock keeps threads apart as well as processes. */
static int lock_record(const char *path, bool write, void *record, size_t size) {
    int fd = open(path, (write ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    if (fd < 0) return -errno;
    while (flock(fd, write ? LOCK_EX : LOCK_SH) && errno == EINTR) continue;
    if (pread(fd, record, size, 0) == (ssize_t)size) return fd;
    state_unlock(fd);
    return -EIO;
}

void state_unlock(int fd) {
    flock(fd, LOCK_UN); /* a child forked meanwhile would keep the lock past our close */
    close(fd);
}

int host_lock(const char *root, bool write, struct host *host) {
    return lock_record(PATH("%s/" STATE_DIR "/host", root), write, host, sizeof *host);
}

int card_lock(const char *root, uint32_t slot, bool write, struct card *card) {
    const char *path = PATH("%s/" STATE_DIR "/card%u", root, slot);
    int fd = lock_record(path, write, card, sizeof *card);
    if (fd < 0 || !card->unpublished) return fd;

    /* The last writer was killed halfway through procfs. Finish for it, if we may write. */
    state_unlock(fd);
    fd = lock_record(path, true, card, sizeof *card);
    if (fd < 0) return lock_record(path, write, card, sizeof *card);
    card_commit(root, fd, card);
    return fd;
}

static int read_only(int fd) {
    if (fd < 0) return fd;
    state_unlock(fd);
    return 0;
}

int host_read(const char *root, struct host *host) { return read_only(host_lock(root, false, host)); }

int card_read(const char *root, uint32_t slot, struct card *card) {
    return read_only(card_lock(root, slot, false, card));
}

bool host_commit(int fd, const struct host *host) {
    return pwrite(fd, host, sizeof *host, 0) == sizeof *host;
}

bool card_commit(const char *root, int fd, struct card *card) {
    card->unpublished = 1;
    if (pwrite(fd, card, sizeof *card, 0) != sizeof *card) return false;
    card_publish(root, card);
    card->unpublished = 0;
    return pwrite(fd, card, sizeof *card, 0) == sizeof *card;
}

void state_log(const char *root, const char *log, const char *format, ...) {
    int fd = open(PATH("%s/" STATE_DIR "/%s", root, log), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0) return;
    char line[256];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    dprintf(fd, "%s\n", line);
    close(fd);
}

int clients_open(const char *root) {
    return open(PATH("%s/" STATE_DIR "/clients", root), O_RDONLY | O_CLOEXEC);
}

void client_attach(int fd, uint32_t binding) {
    fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = binding, .l_len = 1});
}

bool client_exists(int fd, uint32_t binding) {
    struct flock byte = {.l_type = F_WRLCK, .l_start = binding, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &byte) == 0 && byte.l_type != F_UNLCK;
}

/* Lets state.py check its mirror of the structures. */
const uint32_t host_size = sizeof(struct host), card_size = sizeof(struct card);
