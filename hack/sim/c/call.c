#include "call.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "files.h"

handle make_handle(const struct session *session, enum kind kind, uint32_t slot, uint32_t serial) {
    return (handle)(session->epoch & 0xffff) << 48 | (handle)kind << 40 | (handle)slot << 32 | serial;
}

/* The length of a function's name without its `_v2` or `V`. */
static int stem(const char *function) {
    size_t length = strcspn(function, "_");
    return length - (function[length - 1] == 'V');
}

static bool matches(const struct rule *rule, uint32_t kind, const char *function, uint32_t slot) {
    if (rule->kind != kind || (rule->slot != NO_ID && rule->slot != slot)) return false;
    int length = stem(function);
    return strncmp(rule->call, function, length) == 0 && !rule->call[length];
}

/* The test holds the file's lock, so a test that dies lets the call go. */
static void wait_for_release(uint32_t number) {
    int fd = open(PATH("%s/" STATE_DIR "/hold%u", sim_root, number), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0) return;
    if (write(fd, ".", 1) == 1)
        while (flock(fd, LOCK_SH) && errno == EINTR) continue;
    close(fd);
}

static void pause_for(uint32_t microseconds) {
    struct timespec left = {microseconds / 1000000, microseconds % 1000000 * 1000L};
    while (nanosleep(&left, &left) && errno == EINTR) continue;
}

static struct rule *find_failure(struct host *host, const char *function, uint32_t slot) {
    for (struct rule *rule = host->rules; rule < host->rules + MAX_RULES; rule++)
        if (matches(rule, RULE_FAIL, function, slot)) return rule;
    return NULL;
}

static int take_failure(const char *function, uint32_t slot) {
    struct host host;
    int fd = host_lock(sim_root, true, &host), code = SUCCESS;
    if (fd < 0) return SUCCESS;
    struct rule *rule = find_failure(&host, function, slot);
    if (rule) {
        code = rule->value;
        if (--rule->times == 0) rule->kind = 0;
        host_commit(fd, &host);
    }
    state_unlock(fd);
    return code;
}

int apply_rules(const char *function, uint32_t slot) {
    struct host host;
    /* A pod's nvidia-smi must not use up a fault that is meant for the plugin. */
    if (in_workload || host_read(sim_root, &host)) return SUCCESS;
    bool waited = false;
    for (const struct rule *rule = host.rules; rule < host.rules + MAX_RULES; rule++) {
        if (matches(rule, RULE_HOLD, function, slot)) wait_for_release(rule->value), waited = true;
        if (matches(rule, RULE_DELAY, function, slot)) pause_for(rule->value), waited = true;
    }
    return waited || find_failure(&host, function, slot) ? take_failure(function, slot) : SUCCESS;
}

static bool resolve(struct call *call, enum kind kind, uint32_t serial) {
    if (kind == CARD) return true;
    EACH_INSTANCE(gi, &call->card) {
        call->gi = gi;
        if (kind == GPU_INSTANCE) {
            if (gi->serial == serial) return true;
            continue;
        }
        for (call->ci = gi->computes; call->ci < gi->computes + MAX_COMPUTES; call->ci++)
            if (serial && call->ci->serial == serial) return true;
    }
    return false;
}

int call_begin(struct call *call, const char *function, handle target, int kinds, enum access access) {
    call->fd = -1;
    call->gi = NULL;
    call->ci = NULL;
    enum kind kind = target >> 40 & 0xff;
    uint32_t slot = kinds == NO_HANDLE ? NO_ID : target >> 32 & 0xff, serial = (uint32_t)target;

    /* Waits come first and hold no lock: the test may change the hardware meanwhile. */
    int injected = apply_rules(function, slot);
    int error = session_get(&call->session, &call->host);
    if (error) return error;
    if (kinds == NO_HANDLE) return injected;
    REQUIRE(kind & kinds && slot < call->host.cards, INVALID_ARGUMENT);
    REQUIRE(target == make_handle(&call->session, kind, slot, serial), INVALID_ARGUMENT);
    REQUIRE(access == READ || !in_workload, NO_PERMISSION);

    call->fd = card_lock(sim_root, slot, access == CHANGE, &call->card);
    if (call->fd < 0) return call->fd == -EACCES || call->fd == -EROFS ? NO_PERMISSION : UNKNOWN;
    if (access == CHANGE) state_log(sim_root, "changes", "%.*s %s", stem(function), function, call->card.pci);
    if (injected) return injected;
    REQUIRE(!call->card.lost && call->card.bound, GPU_IS_LOST);
    REQUIRE(session_has_card(&call->session, &call->host, slot), GPU_IS_LOST);
    return resolve(call, kind, serial) ? SUCCESS : INVALID_ARGUMENT;
}

int call_commit(struct call *call) {
    return card_commit(sim_root, call->fd, &call->card) ? SUCCESS : UNKNOWN;
}

void call_end(struct call *call) {
    if (call->fd >= 0) state_unlock(call->fd);
}
