/* The runtime: it executes a plan on a thread pool, in Python and in the agent alike.
   docs/formats.md describes the plan and the kernel ABI. */
#ifndef STROP_RUNTIME_H
#define STROP_RUNTIME_H

#include "platform.h"

#define STROP_EXPORT __attribute__((visibility("default")))

enum {
  STROP_MOST_THREADS = 1024,
  STROP_SLACK = 64,    /* Readable bytes after the arena, the weights and each scratch. */
  STROP_BAD_INDEX = 1, /* A kernel's status. */
};

/* ---- probe.c ---- */

/* Three lines: the instruction set, the three cache sizes (0 if unknown), and the model. */
STROP_EXPORT void strop_probe(char *report, int size);
int64_t strop_cache_bytes(int level);
/* The count that the environment names, or else the usable cores up to `built_for`. */
STROP_EXPORT int strop_default_threads(int built_for);

/* ---- pool.c ---- */

typedef int32_t strop_kernel(void *const *buffers, void *scratch, int64_t begin, int64_t end,
                             const void *services);

typedef struct {
  strop_kernel *kernel;
  void **buffers;
  char *scratch; /* Thread n has the bytes from n * scratch_stride. */
  size_t scratch_stride;
  uint32_t tasks;
} strop_job;

/* One thread at a time may use a pool, and counts as one of its `threads`. */
typedef struct strop_pool strop_pool;
strop_pool *strop_pool_create(int threads);
void strop_pool_destroy(strop_pool *pool);
/* Between these two the workers stay awake. They are started by the first `begin`. */
void strop_pool_begin(strop_pool *pool);
void strop_pool_end(strop_pool *pool);
/* Run every task once, and return 0 or the status of one that failed. */
int32_t strop_pool_run(strop_pool *pool, const strop_job *job);
/* In the child of a fork: forget the parent's threads and whatever they were doing. */
void strop_pool_after_fork(strop_pool *pool);

/* ---- session.c ---- */

typedef struct {
  uint32_t version, inputs, outputs, prepare_steps, steps, arguments;
  uint64_t arena_bytes, weights_bytes, scratch_bytes;
} strop_plan_header;

typedef struct {
  uint32_t opcode, tasks, first_argument, arguments;
  uint64_t entry;
} strop_step;

typedef struct {
  uint32_t space, index;
  uint64_t offset;
} strop_argument;

/* A checked plan with its code mapped. It owns no data: the caller points it at memory. */
typedef struct {
  /* The caller sets these before a run, and may change them between runs. */
  char **tensors; /* The inputs, then the outputs. */
  char *weights, *arena, *scratch;

  const strop_plan_header *plan;
  const uint64_t *tensor_bytes;
  size_t scratch_stride; /* `scratch` needs this much for each thread. */
  int32_t failed_call;   /* After a failed run. Prepare steps count from below 0. */

  const strop_step *steps;
  const strop_argument *arguments;
  strop_pages code;
  strop_job *jobs;
  void **buffers;
  bool parallel;
} strop_session;

/* Copies the plan and the code. On failure, returns NULL and sets `problem`. */
strop_session *strop_session_open(const void *plan, size_t plan_bytes, const void *code,
                                  size_t code_bytes, const char **problem);
void strop_session_close(strop_session *session);
/* These return 0 or a kernel's status. If `seconds` is given, each call adds its time to it. */
int32_t strop_session_prepare(strop_session *session, strop_pool *pool);
int32_t strop_session_run(strop_session *session, strop_pool *pool, double *seconds);

#endif
