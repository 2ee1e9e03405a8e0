/* NVML: event sets. A card keeps its latest Xids in a ring, and each set remembers how far it has read. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "call.h"

enum { EVENT_XID = 0x8, SUPPORTED_EVENTS = 0x1 | 0x2 | EVENT_XID, POLL_MICROSECONDS = 5000 };

struct event_set {
    pthread_mutex_t mutex;
    uint64_t types[MAX_CARDS];
    uint32_t seen[MAX_CARDS];
};

API int nvmlEventSetCreate(struct event_set **set) {
    BEGIN(0, NO_HANDLE, READ);
    REQUIRE(set, INVALID_ARGUMENT);
    REQUIRE(*set = calloc(1, sizeof **set), OUT_OF_MEMORY);
    pthread_mutex_init(&(*set)->mutex, NULL);
    return SUCCESS;
}

API int nvmlEventSetFree(struct event_set *set) {
    BEGIN(0, NO_HANDLE, READ);
    REQUIRE(set, INVALID_ARGUMENT);
    free(set);
    return SUCCESS;
}

API int nvmlDeviceGetSupportedEventTypes(handle device, uint64_t *types) {
    BEGIN(device, CARD, READ);
    REQUIRE(types, INVALID_ARGUMENT);
    *types = SUPPORTED_EVENTS;
    return SUCCESS;
}

API int nvmlDeviceRegisterEvents(handle device, uint64_t types, struct event_set *set) {
    BEGIN(device, CARD, READ);
    REQUIRE(set, INVALID_ARGUMENT);
    REQUIRE(!(types & ~(uint64_t)SUPPORTED_EVENTS), NOT_SUPPORTED);
    uint32_t slot = call.card.slot;
    pthread_mutex_lock(&set->mutex);
    if (!(set->types[slot] & EVENT_XID)) set->seen[slot] = call.card.xid_count;
    set->types[slot] |= types;
    pthread_mutex_unlock(&set->mutex);
    return SUCCESS;
}

static int poll_card(struct event_set *set, const struct session *session, uint32_t slot,
                     struct event *event) {
    pthread_mutex_lock(&set->mutex);
    bool registered = set->types[slot];
    pthread_mutex_unlock(&set->mutex);
    if (!registered) return TIMEOUT;
    struct card card;
    REQUIRE(card_read(sim_root, slot, &card) == 0, UNKNOWN);

    pthread_mutex_lock(&set->mutex);
    uint32_t *seen = &set->seen[slot];
    bool found = set->types[slot] & EVENT_XID && *seen < card.xid_count;
    if (found) {
        if (card.xid_count - *seen > MAX_XIDS) *seen = card.xid_count - MAX_XIDS;
        uint32_t xid = card.xids[(*seen)++ % MAX_XIDS];
        *event = (struct event){make_handle(session, CARD, slot, 0), EVENT_XID, xid, NO_ID, NO_ID};
    }
    pthread_mutex_unlock(&set->mutex);
    return found ? SUCCESS : card.lost ? GPU_IS_LOST : TIMEOUT;
}

static int poll_cards(struct event_set *set, struct event *event) {
    struct session session;
    struct host host;
    int result = session_get(&session, &host);
    if (result) return result;
    result = TIMEOUT;
    for (uint32_t slot = 0; slot < host.cards; slot++) {
        int outcome = poll_card(set, &session, slot, event);
        if (outcome == SUCCESS) return SUCCESS;
        if (outcome != TIMEOUT) result = outcome;
    }
    return result;
}

static uint64_t milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000ull + now.tv_nsec / 1000000;
}

API int nvmlEventSetWait_v2(struct event_set *set, struct event *event, uint32_t timeout) {
    BEGIN(0, NO_HANDLE, READ);
    REQUIRE(set && event, INVALID_ARGUMENT);
    for (uint64_t deadline = milliseconds() + timeout;; usleep(POLL_MICROSECONDS)) {
        int result = poll_cards(set, event);
        if (result != TIMEOUT || milliseconds() >= deadline) return result;
    }
}
