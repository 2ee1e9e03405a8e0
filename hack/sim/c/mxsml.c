/* MetaX's management library: the calls that the plugin makes, over ROOT/.sim/metax.
 *
 * A change is lock, read, edit, rename, so kill -9 cannot tear the state. metax.py mirrors `struct node`. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files.h"

#define API __attribute__((visibility("default")))
#define OWN "%s/" STATE_DIR "/metax/"

enum { OK, FAILURE, NO_DEVICE, NOT_SUPPORTED, READ_ERROR, WRITE_ERROR, BAD_DEVICE, BAD_INPUT = 9, TOO_SMALL };
enum { MAX_SGPUS = 16, STEP_MIB = 128, ALIAS_SIZE = 32, SCHEDULING_CLASSES = 3, DRIVER_VERSION = 1 };

struct sgpu {
    uint32_t exists, minor, compute, memory;
    char alias[ALIAS_SIZE];
};

struct board {
    char pci[16], uuid[48];
    uint32_t memory, quota_memory, has_sgpu, virtualization, enabled, scheduling;
    struct sgpu sgpus[MAX_SGPUS];
    struct {
        uint32_t pid; /* 0: unused */
        int32_t sgpu; /* -1: on the whole card */
    } users[2 * MAX_PROCESSES];
};

struct node {
    char driver[32];
    uint32_t sgpu_major, count;
    struct board boards[MAX_CARDS];
};

/* These four are laid out as the real library fills them. */
struct device_info {
    uint32_t index, type;
    char pci[32];
    uint32_t gpu_id, node_id;
    char uuid[96];
    uint32_t brand, virtualization;
    char name[32];
};

struct sgpu_info {
    uint32_t parent, id, memory, software_priority, compute, minor, device_priority;
    char uuid[96];
};

struct memory_info {
    long visible_kib, visible_used, total_kib, used, system_kib, system_used;
};

struct process_info {
    uint32_t pid;
    char name[64];
    uint32_t count;
    struct {
        char pci[32];
        uint32_t gpu_id;
        unsigned long bytes;
        uint32_t die;
        int32_t sgpu;
    } cards[64];
};

struct call {
    const char *root;
    int lock;
    struct node node;
    struct board *board;
};

static char own_root[PATH_MAX];
static uint32_t listed, slot_at_index[MAX_CARDS]; /* fixed by the first initialization that succeeds */

__attribute__((constructor)) static void locate(void) {
    Dl_info self;
    if (dladdr(own_root, &self) && find_root(self.dli_fname, 4, own_root))
        prefer_writable(own_root);
    else
        strcpy(own_root, FIXED_MOUNT);
}

static int refuse(int code, int cause) {
    errno = cause;
    return code;
}

/* A hold is a locked file, to which each caller adds a byte. A failure is one byte of a file: its code. */
static int apply_rules(const char *name) {
    int fd = open(PATH(OWN "hold.%s", own_root, name), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd >= 0) {
        if (write(fd, "x", 1) == 1) flock(fd, LOCK_SH);
        close(fd);
    }
    if ((fd = open(PATH(OWN "fail.%s", own_root, name), O_RDWR | O_CLOEXEC)) < 0) return OK;
    unsigned char code = OK;
    flock(fd, LOCK_EX);
    off_t left = lseek(fd, 0, SEEK_END);
    if (left > 0 && (pread(fd, &code, 1, left - 1) != 1 || ftruncate(fd, left - 1))) code = FAILURE;
    close(fd);
    return refuse(code, EIO);
}

static bool is_bound(const char *root, const struct board *board) {
    return access(PATH("%s/sys/bus/pci/drivers/metax/%s", root, board->pci), F_OK) == 0;
}

static int open_state(struct call *call, const char *root, uint32_t slot) {
    call->root = root;
    call->board = &call->node.boards[slot];
    if ((call->lock = open(PATH(OWN "lock", root), O_RDONLY | O_CLOEXEC)) < 0) return READ_ERROR;
    flock(call->lock, LOCK_EX);
    int fd = open(PATH(OWN "state", root), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return READ_ERROR;
    bool whole = read(fd, &call->node, sizeof call->node) == sizeof call->node;
    close(fd);
    return whole ? OK : refuse(READ_ERROR, EIO);
}

static void end(struct call *call) {
    int cause = errno;
    if (call->lock >= 0) close(call->lock);
    errno = cause;
}

static int commit(struct call *call) {
    const char *draft = PATH(OWN "draft", call->root);
    int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (fd < 0) return WRITE_ERROR;
    bool whole = write(fd, &call->node, sizeof call->node) == sizeof call->node && fchmod(fd, 0644) == 0;
    close(fd);
    return whole && rename(draft, PATH(OWN "state", call->root)) == 0 ? OK : WRITE_ERROR;
}

static int begin(struct call *call, const char *name, uint32_t index, bool needs_sgpu) {
    int error = apply_rules(name);
    if (error) return error;
    if (index >= listed) return BAD_DEVICE;
    if ((error = open_state(call, own_root, slot_at_index[index]))) return error;
    if (!is_bound(own_root, call->board)) return refuse(READ_ERROR, ENOENT);
    return needs_sgpu && (!call->board->has_sgpu || call->board->virtualization) ? NOT_SUPPORTED : OK;
}

#define CALL __attribute__((cleanup(end))) struct call call = {.lock = -1}
#define BEGIN(needs_sgpu)                                  \
    CALL;                                                  \
    int error = begin(&call, __func__, index, needs_sgpu); \
    if (error) return error;                               \
    struct board *board = call.board
#define BEGIN_ON_SGPU                                                       \
    BEGIN(true);                                                            \
    if (id >= MAX_SGPUS || !board->sgpus[id].exists) return NOT_SUPPORTED; \
    struct sgpu *sgpu = &board->sgpus[id]
#define EACH_USER(i) for (size_t i = 0; i < 2 * MAX_PROCESSES; i++) if (board->users[i].pid)

static int harm(struct call *call, const char *what) {
    int fd = open(PATH(OWN "harm", call->root), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd >= 0) {
        dprintf(fd, "%s: %s\n", call->board->pci, what);
        close(fd);
    }
    return refuse(WRITE_ERROR, EBUSY);
}

static bool has_users(const struct board *board) {
    EACH_USER(i) return true;
    return false;
}

static int give_text(const char *text, char *out, uint32_t *size) {
    if (!out || !size) return BAD_INPUT;
    uint32_t room = *size;
    *size = strlen(text) + 1;
    if (room < *size) return TOO_SMALL;
    strcpy(out, text);
    return OK;
}

static void count_free(const struct board *board, uint32_t *memory, uint32_t *compute) {
    *memory = board->quota_memory;
    *compute = 100;
    for (uint32_t id = 0; id < MAX_SGPUS; id++) {
        *memory -= board->sgpus[id].memory;
        *compute -= board->sgpus[id].compute;
    }
}

static uint32_t free_minor(const struct node *node) {
    bool taken[MAX_CARDS * MAX_SGPUS] = {0};
    for (uint32_t slot = 0; slot < node->count; slot++)
        for (uint32_t id = 0; id < MAX_SGPUS; id++)
            if (node->boards[slot].sgpus[id].exists) taken[node->boards[slot].sgpus[id].minor] = true;
    uint32_t minor = 0;
    while (taken[minor]) minor++;
    return minor;
}

static int create(struct call *call, uint32_t memory, uint32_t compute, uint32_t *out) {
    struct board *board = call->board;
    uint32_t id = 0, free_memory, free_compute;
    if (!out) return BAD_INPUT;
    if (!board->enabled) return NOT_SUPPORTED;
    if (!memory || memory % STEP_MIB || compute > 100) return refuse(WRITE_ERROR, EINVAL);
    while (id < MAX_SGPUS && board->sgpus[id].exists) id++;
    count_free(board, &free_memory, &free_compute);
    if (id == MAX_SGPUS || memory > free_memory || compute > free_compute) return refuse(WRITE_ERROR, ENOSPC);

    uint32_t minor = free_minor(&call->node), major = call->node.sgpu_major;
    board->sgpus[id] = (struct sgpu){.exists = 1, .minor = minor, .compute = compute, .memory = memory};
    snprintf(board->sgpus[id].alias, ALIAS_SIZE, "sgpu%u", id);
    /* The files come first and go last, so that a death never leaves an instance without them. */
    if (!replace_file(PATH("%s/sys/class/mxcd/sgpu%03u/dev", call->root, minor), "%u:%u\n", major, minor))
        return WRITE_ERROR;
    replace_file(PATH("%s/sys/bus/pci/devices/%s/sgpu/sgpu%u/minor", call->root, board->pci, id), "%u\n", minor);
    make_node(PATH("%s/dev/sgpu%03u", call->root, minor), major, minor, 0660);
    *out = id;
    return commit(call);
}

/* For metax.py: another program makes an instance. No rule applies. */
API int sim_create(const char *root, uint32_t slot, uint32_t memory, uint32_t compute, uint32_t *id) {
    CALL;
    int error = open_state(&call, root, slot);
    return error ? error : create(&call, memory, compute, id);
}

API int mxSmlInit(void) {
    CALL;
    int error = apply_rules(__func__);
    if (error || listed) return error;
    if (open_state(&call, own_root, 0)) return NO_DEVICE;
    uint32_t count = 0;
    for (uint32_t slot = call.node.count; slot--;) /* against the order of the bus */
        if (is_bound(own_root, &call.node.boards[slot])) slot_at_index[count++] = slot;
    listed = count;
    return count ? OK : NO_DEVICE;
}

API uint32_t mxSmlGetDeviceCount(void) { return listed; }

API uint32_t mxSmlGetMaxSgpuCount(void) { return MAX_SGPUS; }

API const char *mxSmlGetErrorString(int code) {
    switch (code) {
    case OK: return "Success";
    case NO_DEVICE: return "No device";
    case NOT_SUPPORTED: return "Operation not supported";
    case READ_ERROR: return "Sysfs error";
    case WRITE_ERROR: return "Sysfs write error";
    case BAD_DEVICE: return "Invalid device id";
    case BAD_INPUT: return "Invalid input";
    case TOO_SMALL: return "Insufficient size";
    default: return "Failure";
    }
}

API int mxSmlGetDeviceInfo(uint32_t index, struct device_info *info) {
    BEGIN(false);
    if (!info) return BAD_INPUT;
    *info = (struct device_info){
        .index = index, .brand = 2, .virtualization = board->virtualization, .name = "MXC500"};
    strcpy(info->pci, board->pci);
    strcpy(info->uuid, board->uuid);
    return OK;
}

API int mxSmlGetDeviceVersion(uint32_t index, uint32_t unit, char *version, uint32_t *size) {
    BEGIN(false);
    (void)board;
    return give_text(unit == DRIVER_VERSION ? call.node.driver : "1.0.0.0", version, size);
}

API int mxSmlGetMemoryInfo(uint32_t index, struct memory_info *info) {
    BEGIN(false);
    *info = (struct memory_info){.visible_kib = 256 << 10, .total_kib = (long)board->memory << 10};
    return OK;
}

/* A list that does not fit is cut without an error. */
API int mxSmlGetSingleGpuProcess_v3(uint32_t index, uint32_t *count, struct process_info *infos) {
    BEGIN(false);
    if (!count || !infos) return BAD_INPUT;
    uint32_t room = *count;
    *count = 0;
    EACH_USER(i) {
        if (*count == room) break;
        struct process_info *info = &infos[(*count)++];
        *info = (struct process_info){.pid = board->users[i].pid, .name = "python", .count = 2};
        /* Each also uses a card that is not the one asked about. */
        strcpy(info->cards[0].pci, "0000:ff:00.0");
        strcpy(info->cards[1].pci, board->pci);
        info->cards[1].sgpu = board->users[i].sgpu;
    }
    return OK;
}

API int mxSmlGetSgpuToggle(uint32_t index, uint32_t *enabled) {
    BEGIN(true);
    *enabled = board->enabled;
    return OK;
}

API int mxSmlSetSgpuToggle(uint32_t index, uint32_t enabled) {
    BEGIN(true);
    if (enabled > 1) return refuse(WRITE_ERROR, EINVAL);
    if (enabled == board->enabled) return OK;
    if (has_users(board)) return harm(&call, "changed the sGPU mode under a process");
    for (uint32_t id = 0; id < MAX_SGPUS; id++)
        if (board->sgpus[id].exists) return harm(&call, "turned sGPU off with instances present");
    board->enabled = enabled;
    board->scheduling = 0;
    return commit(&call);
}

API int mxSmlGetDeviceSchedClass(uint32_t index, uint32_t *scheduling) {
    BEGIN(true);
    if (!board->enabled) return NOT_SUPPORTED;
    *scheduling = board->scheduling;
    return OK;
}

API int mxSmlSetDeviceSchedClass(uint32_t index, uint32_t scheduling) {
    BEGIN(true);
    if (!board->enabled) return NOT_SUPPORTED;
    if (scheduling >= SCHEDULING_CLASSES) return refuse(WRITE_ERROR, EINVAL);
    if (has_users(board)) return harm(&call, "changed the scheduling class under a process");
    board->scheduling = scheduling;
    return commit(&call);
}

API int mxSmlGetSgpuAvailableQuota(uint32_t index, uint32_t quota[3]) {
    BEGIN(true);
    if (!quota) return BAD_INPUT;
    quota[0] = board->quota_memory;
    count_free(board, &quota[1], &quota[2]);
    return OK;
}

API int mxSmlCreateSgpu(uint32_t index, uint32_t memory, uint32_t compute, uint32_t *id) {
    BEGIN(true);
    (void)board;
    return create(&call, memory, compute, id);
}

API int mxSmlRemoveSgpu(uint32_t index, uint32_t id) {
    BEGIN_ON_SGPU;
    EACH_USER(i) {
        if (board->users[i].sgpu == (int32_t)id) return harm(&call, "removed an sGPU that is in use");
    }
    uint32_t minor = sgpu->minor;
    *sgpu = (struct sgpu){0};
    if ((error = commit(&call))) return error;
    unlink(PATH("%s/dev/sgpu%03u", own_root, minor));
    unlink(PATH("%s/sys/class/mxcd/sgpu%03u/dev", own_root, minor));
    rmdir(PATH("%s/sys/class/mxcd/sgpu%03u", own_root, minor));
    unlink(PATH("%s/sys/bus/pci/devices/%s/sgpu/sgpu%u/minor", own_root, board->pci, id));
    rmdir(PATH("%s/sys/bus/pci/devices/%s/sgpu/sgpu%u", own_root, board->pci, id));
    return OK;
}

API int mxSmlGetSgpuInfo(uint32_t index, uint32_t id, struct sgpu_info *info) {
    BEGIN_ON_SGPU;
    if (!info) return BAD_INPUT;
    *info = (struct sgpu_info){
        .parent = index, .id = id, .memory = sgpu->memory, .compute = sgpu->compute, .minor = sgpu->minor};
    snprintf(info->uuid, sizeof info->uuid, "%s-%u", board->uuid, id);
    return OK;
}

API int mxSmlGetSgpuAlias(uint32_t index, uint32_t id, char *alias, uint32_t *size) {
    BEGIN_ON_SGPU;
    return give_text(sgpu->alias, alias, size);
}

/* A name that is too long is cut without an error. */
API int mxSmlSetSgpuAlias(uint32_t index, uint32_t id, const char *alias) {
    BEGIN_ON_SGPU;
    if (!alias) return BAD_INPUT;
    snprintf(sgpu->alias, ALIAS_SIZE, "%s", alias);
    return commit(&call);
}
