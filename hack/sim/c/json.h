/* Just enough JSON to follow a path of keys through the OCI state and configuration. */
#pragma once

/* The text of the member's value in an object, or NULL. Both pass a NULL argument through. */
const char *json_member(const char *object, const char *key);
/* A newly allocated copy of a string value without its escapes, or NULL. */
char *json_string(const char *value);
