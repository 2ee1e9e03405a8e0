/* The configuration file of MPS protocol 3. Of TOML it takes tables, and keys with one plain value. */
#include <string.h>
#include <unistd.h>

#include "mps.h"

#define LIMITS "pinned_memory_limit active_thread_percentage client_priority"
#define BLANKS " \t\r\n"

struct table {
    const char *keys; /* those that it takes */
    struct namespace *space; /* NULL: its keys have no effect here */
};

static char *trim(char *text) {
    text += strspn(text, BLANKS);
    for (size_t length = strlen(text); length && strchr(BLANKS, text[length - 1]);) text[--length] = 0;
    return text;
}

/* Takes off the first and last character if they are these. */
static bool unwrap(char **text, char first, char last) {
    size_t length = strlen(*text);
    if (length < 2 || **text != first || (*text)[length - 1] != last) return false;
    (*text)[length - 1] = 0;
    ++*text;
    return true;
}

static bool open_table(char *path, struct table *table) {
    const char *kind = strsep(&path, "."), *name = strsep(&path, "."), *child = strsep(&path, ".");
    if (!name) return false;
    if (SAME(kind, "features") && !child) {
        *table = (struct table){SAME(name, "memacct") ? "enabled audit_log" : "enabled default_socket", NULL};
        return is_among(name, "memacct context-share");
    }
    if (!SAME(kind, "servers") || !is_name(name)) return false;
    if (child && !(SAME(child, "namespaces") && path && is_name(path))) return false;
    struct server *server = find_server(name) ?: add_server(name, geteuid());
    if (!server) return false;
    table->keys = child ? LIMITS : LIMITS " allowed_devices uid locality_domains";
    table->space = find_namespace(server, child ? path : "default") ?: add_namespace(server, path);
    return table->space;
}

static bool apply_line(char *line, struct table *table) {
    if (!*line) return true;
    if (unwrap(&line, '[', ']')) return open_table(trim(line), table);
    char *key = trim(strsep(&line, "="));
    if (!line || !is_among(key, table->keys)) return false;
    char *value = trim(line);
    bool quoted = unwrap(&value, '"', '"') || unwrap(&value, '\'', '\'');
    if (is_among(key, "enabled audit_log locality_domains")) return !quoted && is_among(value, "true false");
    /* The manual's example quotes everything else but the uid, percentages too. */
    if (quoted == SAME(key, "uid")) return false;
    if (SAME(key, "schema_version")) return SAME(value, "1.0");
    if (SAME(key, "default_socket")) return is_among(value, "on off");
    for (char *c; (c = strchr(key, '_'));) *c = '-';
    return set_option(table->space, key, value);
}

bool apply_configuration(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) return perror(path), false;
    struct table table = {"schema_version", NULL};
    char line[MAX_COMMAND];
    bool valid = true;
    for (int number = 1; valid && fgets(line, sizeof line, file); number++) {
        line[strcspn(line, "#")] = 0;
        if (!(valid = apply_line(trim(line), &table))) fprintf(stderr, "%s:%d: invalid line\n", path, number);
    }
    fclose(file);
    return valid;
}
