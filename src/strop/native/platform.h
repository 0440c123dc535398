/* What the runtime needs from the operating system. A port replaces platform.c. */
#ifndef STROP_PLATFORM_H
#define STROP_PLATFORM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline size_t strop_round_up(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

/* Nanoseconds on a clock that never steps back. */
int64_t strop_now(void);

/* Zeroed memory between two inaccessible pages. `size` is what was asked for, rounded up. */
typedef struct {
  char *start;
  size_t size;
} strop_pages;

enum { STROP_HUGE_FROM = 256 << 10 };

/* From STROP_HUGE_FROM up, it asks for huge pages. On failure `start` is NULL. */
strop_pages strop_map(size_t size);
strop_pages strop_map_code(const void *code, size_t size);
void strop_set_writable(strop_pages pages, bool writable);
void strop_unmap(strop_pages pages);

typedef pthread_t strop_thread;
bool strop_thread_start(strop_thread *thread, void *(*body)(void *), void *argument);
void strop_thread_join(strop_thread thread);
void strop_thread_yield(void);
int strop_current_core(void);
/* If this thread is on `core`, move it to another. It is not pinned there. */
void strop_leave_core(int core);

/* Sleep unless `word` has moved on from `seen`. May return early. */
void strop_sleep_on(atomic_uint *word, unsigned seen);
void strop_wake_all(atomic_uint *word);

/* The cores that the affinity mask and the cgroup quota allow. */
int strop_usable_cores(void);
/* The quota alone, in whole cores, with /proc and /sys looked for under `root`. 0 for none. */
int strop_quota_cores(const char *root);

/* The data cache of this level that the system reports, or 0. */
int64_t strop_reported_cache_bytes(int level);
/* The system's words for the processor's model. */
void strop_reported_cpu_name(char *name, size_t size);

/* One turn of a spin loop. */
static inline void strop_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb"); /* On most cores `yield` does not pause at all. */
#endif
}

#endif
