/* Finding out what this processor can do, and how many threads to use on it. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime.h"

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
  unsigned a, b, c, d;
} cpuid_leaf;

/* Zeros for a leaf that this processor lacks. */
static cpuid_leaf read_cpuid(unsigned leaf, unsigned subleaf) {
  cpuid_leaf r = {0};
  __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
  return r;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Kernels are built for the levels x86-64-v2, v3 and v4, so the whole of a level is required. */
static const char *instruction_set(void) {
  unsigned basic = read_cpuid(1, 0).c, extended = read_cpuid(7, 0).b;
  if (!has_all(basic, bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT)) return "none";
  if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) ||
      !has_all(extended, bit_AVX2 | bit_BMI | bit_BMI2) ||
      !has_all(read_cpuid(0x80000001, 0).c, bit_LZCNT))
    return "sse4.2";

  /* Wide registers are usable only if the system saves them when it switches threads. */
  enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
  unsigned saved, high;
  __asm__("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if (!has_all(saved, SAVES_YMM)) return "sse4.2";
  unsigned avx512 = bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return has_all(extended, avx512) && has_all(saved, SAVES_ZMM) ? "avx512" : "avx2";
}

int64_t strop_cache_bytes(int level) {
  enum { NO_MORE = 0, INSTRUCTIONS = 2 };
  static const unsigned leaves[] = {4, 0x8000001d}; /* Intel's and AMD's, in one format. */
  for (int vendor = 0; vendor < 2; vendor++) {
    for (unsigned index = 0; index < 8; index++) {
      cpuid_leaf r = read_cpuid(leaves[vendor], index);
      if ((r.a & 31) == NO_MORE) break;
      if ((r.a & 31) == INSTRUCTIONS || (int)(r.a >> 5 & 7) != level) continue;
      int64_t ways = (r.b >> 22) + 1, partitions = (r.b >> 12 & 1023) + 1, line = (r.b & 4095) + 1;
      return ways * partitions * line * ((int64_t)r.c + 1);
    }
  }
  return strop_reported_cache_bytes(level);
}

/* Virtual machines blur the brand, so the family and model go with it. */
static void cpu_name(char *name, size_t size) {
  cpuid_leaf brand[3];
  for (unsigned part = 0; part < 3; part++) brand[part] = read_cpuid(0x80000002 + part, 0);
  unsigned id = read_cpuid(1, 0).a;
  snprintf(name, size, "%.48s (family %u, model %u)", (const char *)brand,
           (id >> 8 & 15) + (id >> 20 & 255), (id >> 4 & 15) | (id >> 12 & 240));
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static const char *instruction_set(void) {
  return getauxval(AT_HWCAP) & HWCAP_ASIMD ? "neon" : "none";
}

int64_t strop_cache_bytes(int level) { return strop_reported_cache_bytes(level); }

static void cpu_name(char *name, size_t size) { strop_reported_cpu_name(name, size); }

#else
#error "The runtime supports x86-64 and aarch64."
#endif

void strop_probe(char *report, int size) {
  char name[128];
  cpu_name(name, sizeof name);
  snprintf(report, (size_t)size, "%s\n%lld %lld %lld\n%s", instruction_set(),
           (long long)strop_cache_bytes(1), (long long)strop_cache_bytes(2),
           (long long)strop_cache_bytes(3), name);
}

int strop_default_threads(int built_for) {
  static const char *const variables[] = {"STROP_NUM_THREADS", "TVM_NUM_THREADS",
                                          "OMP_NUM_THREADS"};
  for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
    const char *value = getenv(variables[i]);
    long count = value ? strtol(value, NULL, 10) : 0; /* OpenMP's may be a list: take its first. */
    if (count >= 1 && count <= STROP_MOST_THREADS) return (int)count;
  }
  int cores = strop_usable_cores();
  return cores < built_for ? cores : built_for;
}
