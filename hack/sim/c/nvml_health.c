/* NVML: what can be polled about a card's health, and persistence mode. */
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

#include "call.h"
#include "files.h"

#define SOCKET "/run/nvidia-persistenced/socket"

enum { FIELD_RECOVERY_ACTION = 230, FIRST_DRIVER_WITH_RECOVERY_ACTION = 570, VALUE_UNSIGNED_INT = 1 };
enum { CORRECTED, UNCORRECTED };
enum { VOLATILE, AGGREGATE };
enum { VOLTA = 5 };

/* The call succeeds even if no field does: each value has a code of its own. */
API int nvmlDeviceGetFieldValues(handle device, int count, struct field_value *values) {
    BEGIN(device, CARD, READ);
    REQUIRE(values && count > 0, INVALID_ARGUMENT);
    bool has_action = atoi(call.host.driver) >= FIRST_DRIVER_WITH_RECOVERY_ACTION;
    for (struct field_value *field = values; field < values + count; field++) {
        field->result = field->id == FIELD_RECOVERY_ACTION && has_action ? SUCCESS : NOT_SUPPORTED;
        if (field->result) continue;
        field->timestamp = time(NULL) * 1000000ll;
        field->type = VALUE_UNSIGNED_INT;
        field->value.number = call.card.recovery_action;
    }
    return SUCCESS;
}

API int nvmlDeviceGetTotalEccErrors(handle device, uint32_t type, uint32_t counter, uint64_t *count) {
    BEGIN(device, CARD, READ);
    REQUIRE(count && type <= UNCORRECTED && counter <= AGGREGATE, INVALID_ARGUMENT);
    *count = type == CORRECTED ? 0 : counter == VOLATILE ? call.card.ecc_volatile : call.card.ecc_aggregate;
    return SUCCESS;
}

API int nvmlDeviceGetTotalEnergyConsumption(handle device, uint64_t *millijoules) {
    BEGIN(device, CARD, READ);
    REQUIRE(millijoules, INVALID_ARGUMENT);
    REQUIRE(call.card.architecture >= VOLTA, NOT_SUPPORTED);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t milliseconds = now.tv_sec * 1000ll + now.tv_nsec / 1000000 - call.card.up_since;
    *millijoules = milliseconds > 0 ? milliseconds * IDLE_WATTS : 0;
    return SUCCESS;
}

API int nvmlDeviceGetPersistenceMode(handle device, uint32_t *mode) {
    BEGIN(device, CARD, READ);
    REQUIRE(mode, INVALID_ARGUMENT);
    *mode = call.card.legacy_persistence || call.card.persistenced == PERSISTENCED_HOLDS;
    return SUCCESS;
}

API int nvmlDeviceSetPersistenceMode(handle device, uint32_t mode) {
    BEGIN(device, CARD, CHANGE);
    REQUIRE(mode <= 1, INVALID_ARGUMENT);
    call.card.legacy_persistence = mode;
    return call_commit(&call);
}

static bool reaches_persistenced(void) {
    struct stat found, own;
    return stat("/var" SOCKET, &found) == 0 && stat(PATH("%s" SOCKET, sim_root), &own) == 0 &&
           found.st_dev == own.st_dev && found.st_ino == own.st_ino;
}

/* What `nvidia-smi -pm` does: it asks the daemon, and sets the legacy flag if it finds none. */
API int nvmlInternalSetPersistenceMode(handle device, uint32_t mode) {
    if (!reaches_persistenced()) return nvmlDeviceSetPersistenceMode(device, mode);
    BEGIN(device, CARD, CHANGE);
    REQUIRE(!mode || call.card.persistenced != PERSISTENCED_UNAWARE, UNKNOWN);
    if (call.card.persistenced) call.card.persistenced = mode ? PERSISTENCED_HOLDS : PERSISTENCED_KNOWS;
    if (!mode) call.card.legacy_persistence = 0;
    return call_commit(&call);
}
