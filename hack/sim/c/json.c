#include "json.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *skip_space(const char *text) { return text + strspn(text, " \t\r\n"); }

static const char *skip_string(const char *text) {
    for (text++; *text != '"'; text++)
        if (!*text || (*text == '\\' && !*++text)) return NULL;
    return text + 1;
}

/* Stops at the comma or bracket that follows the value. */
static const char *skip_value(const char *text) {
    for (int depth = 0; text && *text;) {
        if (!depth && strchr(",]}", *text)) return text;
        depth += (*text == '{' || *text == '[') - (*text == '}' || *text == ']');
        text = *text == '"' ? skip_string(text) : text + 1;
    }
    return NULL;
}

const char *json_member(const char *object, const char *key) {
    if (!object || *(object = skip_space(object)) != '{') return NULL;
    do {
        const char *name = skip_space(object + 1), *end = *name == '"' ? skip_string(name) : NULL;
        if (!end || *skip_space(end) != ':') return NULL;
        const char *value = skip_space(skip_space(end) + 1);
        if ((size_t)(end - name) == strlen(key) + 2 && !strncmp(name + 1, key, strlen(key))) return value;
        object = skip_value(value);
    } while (object && *object == ',');
    return NULL;
}

char *json_string(const char *value) {
    const char *end = value && *value == '"' ? skip_string(value) : NULL;
    char *copy = end ? calloc(1, end - value) : NULL, *out = copy;
    if (!copy) return NULL;
    for (value++; value < end - 1; value++) {
        unsigned code;
        if (*value != '\\') {
            *out++ = *value;
        } else if (strchr("\"\\/", *++value)) {
            *out++ = *value;
        } else if (*value == 'u' && end - value > 5 && sscanf(value + 1, "%4x", &code) == 1 && code < 128) {
            *out++ = code; /* Go writes &, < and > this way */
            value += 4;
        } else {
            free(copy);
            return NULL;
        }
    }
    return copy;
}
