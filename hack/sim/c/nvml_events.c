/* NVML: event sets. A card keeps its latest events in a ring, and each set remembers how far it has read. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "call.h"

enum { EVENT_DOUBLE_BIT = 0x2, EVENT_XID = 0x8, SUPPORTED_EVENTS = 0x1 | EVENT_DOUBLE_BIT | EVENT_XID };
enum { POLL_MICROSECONDS = 5000 };

struct event_set {
    pthread_mutex_t mutex;
    uint64_t types[MAX_CARDS];
    uint32_t seen[MAX_CARDS];
    uint32_t first_xid[MAX_CARDS], first_ecc[MAX_CARDS]; /* earlier ones came before registration */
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
    REQUIRE(!call.card.wsl, NOT_SUPPORTED);
    *types = SUPPORTED_EVENTS;
    return SUCCESS;
}

API int nvmlDeviceRegisterEvents(handle device, uint64_t types, struct event_set *set) {
    BEGIN(device, CARD, READ);
    REQUIRE(set, INVALID_ARGUMENT);
    REQUIRE(!(types & ~(uint64_t)SUPPORTED_EVENTS) && !call.card.wsl, NOT_SUPPORTED);
    uint32_t slot = call.card.slot;
    pthread_mutex_lock(&set->mutex);
    if (!(set->types[slot] & EVENT_XID)) set->first_xid[slot] = call.card.event_count;
    if (!(set->types[slot] & EVENT_DOUBLE_BIT)) set->first_ecc[slot] = call.card.event_count;
    set->types[slot] |= types;
    pthread_mutex_unlock(&set->mutex);
    return SUCCESS;
}

static const struct card_event *next_event(struct event_set *set, const struct card *card) {
    uint32_t slot = card->slot, *seen = &set->seen[slot];
    if (*seen < card->first_event) *seen = card->first_event;
    if (*seen + MAX_EVENTS < card->event_count) *seen = card->event_count - MAX_EVENTS;
    while (*seen < card->event_count) {
        uint32_t number = (*seen)++;
        const struct card_event *event = &card->events[number % MAX_EVENTS];
        uint32_t first = event->type == EVENT_XID ? set->first_xid[slot] : set->first_ecc[slot];
        bool allowed = event->gi == NO_ID || !in_workload; /* an instance's events are for the privileged */
        if (set->types[slot] & event->type && number >= first && allowed) return event;
    }
    return NULL;
}

static int poll_card(struct event_set *set, const struct session *session, const struct host *host,
                     uint32_t slot, struct event *event) {
    pthread_mutex_lock(&set->mutex);
    bool registered = set->types[slot];
    pthread_mutex_unlock(&set->mutex);
    if (!registered) return TIMEOUT;
    REQUIRE(session_has_card(session, host, slot), GPU_IS_LOST);
    struct card card;
    REQUIRE(card_read(sim_root, slot, &card) == 0, UNKNOWN);

    pthread_mutex_lock(&set->mutex);
    const struct card_event *found = next_event(set, &card);
    if (found)
        *event =
            (struct event){make_handle(session, CARD, slot, 0), found->type, found->xid, found->gi, NO_ID};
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
        int outcome = poll_card(set, &session, &host, slot, event);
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
