/* Linux. */
#include "platform.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20, THREAD_STACK = 8 << 20 };

int64_t strop_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

strop_pages strop_map(size_t size) {
  size_t page = page_bytes(), unit = size >= STROP_HUGE_FROM ? HUGE_PAGE : page;
  if (size > SIZE_MAX / 2) return (strop_pages){0};
  size = strop_round_up(size ? size : 1, unit);
  size_t reserved = size + unit + page;
  char *low = mmap(NULL, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (low == MAP_FAILED) return (strop_pages){0};

  strop_pages pages = {(char *)strop_round_up((uintptr_t)low + page, unit), size};
  char *first = pages.start - page, *last = pages.start + size + page;
  if (first > low) munmap(low, first - low);
  if (last < low + reserved) munmap(last, low + reserved - last);
  if (mprotect(pages.start, size, PROT_READ | PROT_WRITE) != 0) {
    strop_unmap(pages);
    return (strop_pages){0};
  }
  if (unit == HUGE_PAGE) madvise(pages.start, size, MADV_HUGEPAGE);
  return pages;
}

strop_pages strop_map_code(const void *code, size_t size) {
  strop_pages pages = strop_map(size);
  if (!pages.start) return pages;
  memcpy(pages.start, code, size);
#if defined(__aarch64__)
  /* Written out because the library links no compiler support routines. 16 bytes is no more
     than any core's cache line. */
  for (char *at = pages.start; at < pages.start + size; at += 16)
    __asm__ volatile("dc cvau, %0" : : "r"(at) : "memory");
  __asm__ volatile("dsb ish" : : : "memory");
  for (char *at = pages.start; at < pages.start + size; at += 16)
    __asm__ volatile("ic ivau, %0" : : "r"(at) : "memory");
  __asm__ volatile("dsb ish\n isb" : : : "memory");
#endif
  if (mprotect(pages.start, pages.size, PROT_READ | PROT_EXEC) == 0) return pages;
  strop_unmap(pages);
  return (strop_pages){0};
}

void strop_set_writable(strop_pages pages, bool writable) {
  mprotect(pages.start, pages.size, writable ? PROT_READ | PROT_WRITE : PROT_READ);
}

void strop_unmap(strop_pages pages) {
  if (pages.start) munmap(pages.start - page_bytes(), pages.size + 2 * page_bytes());
}

bool strop_thread_start(strop_thread *thread, void *(*body)(void *), void *argument) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK);
  /* The program's signals belong to its own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = pthread_create(thread, &attributes, body, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

void strop_thread_join(strop_thread thread) { pthread_join(thread, NULL); }

void strop_thread_yield(void) { sched_yield(); }

int strop_current_core(void) { return sched_getcpu(); }

void strop_leave_core(int core) {
  cpu_set_t allowed, others;
  if (core < 0 || sched_getcpu() != core) return;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

void strop_sleep_on(atomic_uint *word, unsigned seen) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
}

void strop_wake_all(atomic_uint *word) {
  syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

/* The first line of folder/name, or an empty string. */
static void read_line(const char *folder, const char *name, char *line, size_t size) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file || !fgets(line, (int)size, file)) line[0] = 0;
  if (file) fclose(file);
  line[strcspn(line, "\n")] = 0;
}

static int64_t read_number(const char *folder, const char *name) {
  char line[64];
  read_line(folder, name, line, sizeof line);
  return atoll(line);
}

/* The smaller of two limits, where 0 is no limit. */
static int tighter(int a, int b) { return a && (!b || a < b) ? a : b; }

static int group_quota(const char *folder) {
  char line[64];
  long long quota, period;
  read_line(folder, "cpu.max", line, sizeof line);
  if (sscanf(line, "%lld %lld", &quota, &period) != 2) {
    quota = read_number(folder, "cpu.cfs_quota_us");
    period = read_number(folder, "cpu.cfs_period_us");
  }
  if (quota <= 0 || period <= 0) return 0;
  /* Rounded down: a thread too many gets the whole group frozen for the rest of each period. */
  return quota < period ? 1 : (int)(quota / period);
}

/* Any ancestor may hold the limit, and a container sees its own group as the top one. */
static int inherited_quota(const char *root, const char *mount, char *group) {
  int cores = 0;
  for (;;) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, mount, group);
    cores = tighter(cores, group_quota(folder));
    char *slash = strrchr(group, '/');
    if (!slash) return cores;
    *slash = 0;
  }
}

int strop_quota_cores(const char *root) {
  char line[PATH_MAX / 2];
  snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
  FILE *groups = fopen(line, "re");
  if (!groups) return 0;
  int cores = 0;
  /* Lines are "id:controllers:group". Version 1 mounts each under its controllers' names, and
     version 2 names none. */
  while (fgets(line, sizeof line, groups)) {
    line[strcspn(line, "\n")] = 0;
    char *controllers = strchr(line, ':');
    char *group = controllers ? strchr(++controllers, ':') : NULL;
    if (!group) continue;
    *group++ = 0;
    if (!*controllers || strstr(controllers, "cpu"))
      cores = tighter(cores, inherited_quota(root, controllers, group));
  }
  fclose(groups);
  return cores;
}

int strop_usable_cores(void) {
  cpu_set_t mask;
  int cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                            : (int)sysconf(_SC_NPROCESSORS_ONLN);
  return tighter(cores > 0 ? cores : 1, strop_quota_cores(""));
}

int64_t strop_reported_cache_bytes(int level) {
  for (int index = 0; index < 8; index++) {
    char folder[64], type[32];
    snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu0/cache/index%d", index);
    read_line(folder, "type", type, sizeof type);
    if (read_number(folder, "level") == level && strcmp(type, "Instruction") != 0)
      return read_number(folder, "size") << 10;
  }
  return 0;
}

void strop_reported_cpu_name(char *name, size_t size) {
  char line[32];
  read_line("/sys/devices/system/cpu/cpu0/regs/identification", "midr_el1", line, sizeof line);
  unsigned long id = strtoul(line, NULL, 16);
  snprintf(name, size, "Arm (implementer 0x%02lx, part 0x%03lx)", id >> 24 & 0xff, id >> 4 & 0xfff);
}
