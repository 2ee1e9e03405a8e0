/* How every NVML call begins: apply injected faults, check the session, lock the card, find the handle. */
#pragma once
#include "mig.h"
#include "session.h"

enum kind { NO_HANDLE = 0, CARD = 1, MIG_DEVICE = 2, GPU_INSTANCE = 4, COMPUTE_INSTANCE = 8 };
enum access { READ, PRIVILEGED_READ, CHANGE };

struct call {
    int fd;
    struct session session;
    struct host host;
    struct card card;
    struct instance *gi; /* what the handle names, inside `card` */
    struct compute *ci;
};

/* Declares `call`, whose card stays locked until the function returns. */
#define BEGIN(target, kinds, access)                                        \
    __attribute__((cleanup(call_end))) struct call call;                    \
    do {                                                                    \
        int refusal = call_begin(&call, __func__, target, kinds, access);   \
        if (refusal) return refusal;                                        \
    } while (0)

#define REQUIRE(condition, code)         \
    do {                                 \
        if (!(condition)) return (code); \
    } while (0)

int call_begin(struct call *call, const char *function, handle target, int kinds, enum access access);
int call_commit(struct call *call);
void call_end(struct call *call);
handle make_handle(const struct session *session, enum kind kind, uint32_t slot, uint32_t serial);

/* Holds, delays or fails the call as the test has asked. */
int apply_rules(const char *function, uint32_t slot);
