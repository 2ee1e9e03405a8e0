#include "mps_wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define DIGITS "0123456789"

bool socket_address(const char *directory, const char *name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = snprintf(address->sun_path, sizeof address->sun_path, "%s/%s", directory, name);
    return length < sizeof address->sun_path;
}

int connect_to_daemon(const char *directory) {
    struct sockaddr_un address;
    if (!socket_address(directory, "control", &address)) return -1;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return fd;
    close(fd);
    return -1;
}

const char *variable_or(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

bool parse_count(const char *text, uint32_t *number) {
    size_t digits = strspn(text, DIGITS);
    if (!digits || digits > 10 || text[digits] || atoll(text) >= NO_ID) return false;
    *number = atoll(text);
    return true;
}

bool parse_percentage(const char *text, double *percentage) {
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value > 0 && value <= 100)) return false;
    *percentage = value;
    return true;
}

bool parse_size(const char *text, const char *units, uint64_t *mib) {
    size_t digits = strspn(text, DIGITS);
    char unit = text[digits];
    if (!digits || digits > 12 || !unit || !strchr(units, unit) || text[digits + 1]) return false;
    uint64_t number = atoll(text);
    *mib = unit == 'G' ? number << 10 : unit == 'K' ? (number + 1023) >> 10 : number;
    return true;
}
