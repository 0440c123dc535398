/* Appended to every kernel file: compilers call these two even in freestanding code.
   The linker drops them when nothing does. */

typedef char strop_chunk __attribute__((vector_size(32), aligned(1)));

void *memset(void *to, int value, __SIZE_TYPE__ size) {
  char *at = to;
  for (; size >= 32; size -= 32, at += 32) *(strop_chunk *)at = (strop_chunk){0} + (char)value;
  while (size--) *at++ = (char)value;
  return to;
}

void *memcpy(void *to, const void *from, __SIZE_TYPE__ size) {
  char *at = to;
  const char *next = from;
  for (; size >= 32; size -= 32, at += 32, next += 32) *(strop_chunk *)at = *(strop_chunk *)next;
  while (size--) *at++ = *next++;
  return to;
}
