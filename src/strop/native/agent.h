/* The agent's worker: the child process that holds buffers and programs, and runs them. */
#ifndef STROP_AGENT_H
#define STROP_AGENT_H

#include "protocol.h"
#include "runtime.h"

/* ---- blocks.c: guarded memory, kept for reuse because faulting it in costs more than most
   candidates take to run ---- */

typedef struct {
  char *data; /* 64-byte aligned, or NULL if there was no memory. Its content is arbitrary. */
  size_t size;
  strop_pages pages;
  uint32_t pattern;
} block;

block block_take(size_t size);
void block_give_back(block *used);
/* Whether the zones on either side are as they were. Further out, an access is a crash. */
bool block_intact(const block *checked);

/* ---- tensors.c ---- */

typedef struct {
  uint64_t kind; /* NumPy's letter: 'f', 'i', 'u' or 'b'. */
  uint64_t size;
} element_type;

typedef struct {
  uint64_t seed;
  double low, high;
  uint64_t limit;
} fill_range;

typedef struct {
  double largest_error, largest_reference;
} difference;

bool element_type_known(element_type type);
void tensor_fill(block *tensor, element_type type, fill_range range);
difference tensor_compare(const block *actual, const block *reference, element_type type);

/* ---- timing.c ---- */

typedef struct {
  strop_session *session;
  block weights;
  bool prepared;
  double fastest; /* The shortest run so far, or 0. */
} program;

typedef struct {
  uint64_t number, repeat;
  double min_repeat_seconds;
  uint64_t cold_bytes, flush_cache, profile;
} timing_settings;

/* One program in a race, with its session pointed at memory, and where its results go. */
typedef struct {
  program *program;
  uint64_t number;
  double *samples, *profile;
} entrant;

typedef struct {
  bool out_of_memory;
  int32_t status, call;
} race_outcome;

/* Run once, and note the time in `seconds` and in `fastest`. */
int32_t program_run(program *subject, strop_pool *pool, double *seconds);
race_outcome time_programs(entrant *entrants, size_t count, strop_pool *pool,
                           timing_settings settings);

/* ---- worker.c ---- */

void worker_handle(const message *request, message *reply);

#endif
