/* The worker's requests. Each handler returns NULL, or its reason for refusing. */
#include <stdlib.h>
#include <string.h>

#include "agent.h"

static const char MALFORMED[] = "the request is malformed";
static const char NO_MEMORY[] = "out of memory";

enum { NAN_BYTE = 0xff };

/* ---- Reading a request and writing its reply ---- */

typedef struct {
  const char *at, *end;
} reader;

static size_t unread(const reader *from) { return (size_t)(from->end - from->at); }

static bool take(reader *from, void *to, size_t size) {
  if (unread(from) < size) return false;
  memcpy(to, from->at, size);
  from->at += size;
  return true;
}
#define TAKE(from, variable) take(from, &(variable), sizeof(variable))

static const char *answer(message *reply, uint16_t kind, const void *payload, size_t size) {
  reply->kind = kind;
  reply->size = (uint32_t)size;
  memcpy(reply->payload, payload, size);
  return NULL;
}

static const char *answer_status(message *reply, int64_t status, int64_t call) {
  return answer(reply, REPLY_STATUS, (int64_t[]){status, call}, 2 * sizeof(int64_t));
}

/* ---- Buffers and programs, by the handles that the client chose ---- */

typedef struct object {
  struct object *next;
  uint64_t handle;
  block buffer;    /* Either this has data, */
  program program; /* or this has a session. */
} object;

static object *objects;

static object **link_to(uint64_t handle) {
  object **link = &objects;
  while (*link && (*link)->handle != handle) link = &(*link)->next;
  return link;
}

static void free_object(uint64_t handle) {
  object **link = link_to(handle), *found = *link;
  if (!found) return;
  *link = found->next;
  block_give_back(&found->buffer);
  block_give_back(&found->program.weights);
  strop_session_close(found->program.session);
  free(found);
}

static const char *add_object(object content) {
  object *added = malloc(sizeof *added);
  if (!added) {
    block_give_back(&content.buffer);
    block_give_back(&content.program.weights);
    strop_session_close(content.program.session);
    return NO_MEMORY;
  }
  free_object(content.handle);
  content.next = objects;
  *added = content;
  objects = added;
  return NULL;
}

static block *find_buffer(uint64_t handle) {
  object *found = *link_to(handle);
  return found && found->buffer.data ? &found->buffer : NULL;
}

static block *take_buffer(reader *request) {
  uint64_t handle;
  return TAKE(request, handle) ? find_buffer(handle) : NULL;
}

static program *take_program(reader *request) {
  uint64_t handle;
  object *found = TAKE(request, handle) ? *link_to(handle) : NULL;
  return found && found->program.session ? &found->program : NULL;
}

static const char *handle_allocate(reader *request) {
  uint64_t handle, size;
  if (!TAKE(request, handle) || !TAKE(request, size)) return MALFORMED;
  block buffer = block_take(size);
  return buffer.data ? add_object((object){.handle = handle, .buffer = buffer}) : NO_MEMORY;
}

static const char *handle_fill(reader *request) {
  block *buffer = take_buffer(request);
  element_type type;
  fill_range range;
  if (!buffer || !TAKE(request, type) || !TAKE(request, range)) return MALFORMED;
  if (!element_type_known(type)) return "unknown element type";
  tensor_fill(buffer, type, range);
  return NULL;
}

static bool holds_span(const block *buffer, uint64_t offset, uint64_t size) {
  return offset <= buffer->size && size <= buffer->size - offset;
}

static const char *handle_write(reader *request) {
  block *buffer = take_buffer(request);
  uint64_t offset;
  if (!buffer || !TAKE(request, offset) || !holds_span(buffer, offset, unread(request)))
    return MALFORMED;
  take(request, buffer->data + offset, unread(request));
  return NULL;
}

static const char *handle_read(reader *request, message *reply) {
  block *buffer = take_buffer(request);
  uint64_t offset, size;
  if (!buffer || !TAKE(request, offset) || !TAKE(request, size)) return MALFORMED;
  if (!holds_span(buffer, offset, size) || size > MOST_PAYLOAD) return MALFORMED;
  return answer(reply, REPLY_DONE, buffer->data + offset, size);
}

static const char *handle_free(reader *request) {
  for (uint64_t handle; TAKE(request, handle);) free_object(handle);
  return NULL;
}

static const char *handle_compare(reader *request, message *reply) {
  block *actual = take_buffer(request), *reference = take_buffer(request);
  element_type type;
  if (!actual || !reference || !TAKE(request, type)) return MALFORMED;
  if (!element_type_known(type)) return "unknown element type";
  difference found = tensor_compare(actual, reference, type);
  return answer(reply, REPLY_DONE, &found, sizeof found);
}

/* Uses up the three buffers. The weights stay where they were uploaded. */
static const char *handle_load(reader *request) {
  struct {
    uint64_t program, plan, code, weights;
  } handles;
  if (!TAKE(request, handles)) return MALFORMED;
  block *plan = find_buffer(handles.plan), *code = find_buffer(handles.code);
  block *uploaded = find_buffer(handles.weights), weights;
  if (!plan || !code || (handles.weights && !uploaded)) return MALFORMED;

  const char *problem;
  strop_session *session =
      strop_session_open(plan->data, plan->size, code->data, code->size, &problem);
  if (!session) return problem;
  if (uploaded) {
    weights = *uploaded;
    *uploaded = (block){0};
  } else {
    weights = block_take(session->plan->weights_bytes);
    if (weights.data) memset(weights.data, 0, weights.size);
  }
  free_object(handles.plan), free_object(handles.code), free_object(handles.weights);
  if (weights.data && weights.size == session->plan->weights_bytes)
    return add_object((object){.handle = handles.program, .program = {session, weights}});
  problem = weights.data ? "the weights do not fit the plan" : NO_MEMORY;
  block_give_back(&weights);
  strop_session_close(session);
  return problem;
}

/* ---- Running ---- */

static strop_pool *pool;
static uint64_t pool_threads;

static bool take_threads(reader *request) {
  uint64_t threads;
  if (!TAKE(request, threads) || threads < 1 || threads > STROP_MOST_THREADS) return false;
  if (threads != pool_threads) {
    strop_pool_destroy(pool);
    pool = strop_pool_create((int)threads);
    pool_threads = pool ? threads : 0;
  }
  return pool != NULL;
}

/* Point the session's first `count` tensors at the buffers that the request names. */
static bool bind_tensors(reader *request, strop_session *session, size_t count) {
  for (size_t i = 0; i < count; i++) {
    block *buffer = take_buffer(request);
    if (!buffer || buffer->size != session->tensor_bytes[i]) return false;
    session->tensors[i] = buffer->data;
  }
  return true;
}

static int32_t prepare_once(program *subject) {
  if (subject->prepared) return 0;
  subject->session->weights = subject->weights.data;
  int32_t status = strop_session_prepare(subject->session, pool);
  subject->prepared = status == 0;
  return status;
}

/* The next candidate reads the same inputs, so a write to one must be a crash. */
static void protect_inputs(reader tensors, const strop_session *session, bool writable) {
  for (size_t i = 0; i < session->plan->inputs; i++)
    strop_set_writable(take_buffer(&tensors)->pages, writable);
}

static void poison(const strop_session *session, block *arena, block *scratch) {
  size_t inputs = session->plan->inputs;
  for (size_t i = inputs; i < inputs + session->plan->outputs; i++)
    memset(session->tensors[i], NAN_BYTE, session->tensor_bytes[i]);
  memset(arena->data, NAN_BYTE, arena->size);
  memset(scratch->data, NAN_BYTE, scratch->size);
}

/* Between one thread's scratch and the next one's, the poison is the guard zone. */
static bool scratch_intact(const strop_session *session, const block *scratch) {
  for (size_t start = 0; start < scratch->size; start += session->scratch_stride)
    for (size_t at = session->plan->scratch_bytes; at < session->scratch_stride; at++)
      if ((unsigned char)scratch->data[start + at] != NAN_BYTE) return false;
  return block_intact(scratch);
}

static const char *overrun_place(reader tensors, const program *subject, const block *arena,
                                 const block *scratch) {
  const strop_plan_header *plan = subject->session->plan;
  for (size_t i = 0; i < (size_t)plan->inputs + plan->outputs; i++)
    if (!block_intact(take_buffer(&tensors))) return "its output";
  if (!block_intact(&subject->weights)) return "its weights";
  if (!block_intact(arena)) return "its arena";
  return scratch_intact(subject->session, scratch) ? NULL : "its scratch";
}

static const char *run_under_guard(reader tensors, program *subject, block *arena, block *scratch,
                                   message *reply) {
  strop_session *session = subject->session;
  session->arena = arena->data;
  session->scratch = scratch->data;
  poison(session, arena, scratch);
  protect_inputs(tensors, session, false);
  double seconds = 0;
  int32_t status = prepare_once(subject);
  if (!status) status = program_run(subject, pool, &seconds);
  protect_inputs(tensors, session, true);

  const char *place = overrun_place(tensors, subject, arena, scratch);
  if (place) return answer(reply, REPLY_OVERRAN, place, strlen(place));
  if (status) return answer_status(reply, status, session->failed_call);
  return answer(reply, REPLY_DONE, &seconds, sizeof seconds);
}

static const char *handle_run(reader *request, message *reply) {
  program *subject = take_threads(request) ? take_program(request) : NULL;
  if (!subject) return MALFORMED;
  strop_session *session = subject->session;
  reader tensors = *request;
  if (!bind_tensors(request, session, (size_t)session->plan->inputs + session->plan->outputs))
    return MALFORMED;
  block arena = block_take(session->plan->arena_bytes);
  block scratch = block_take(pool_threads * session->scratch_stride);
  const char *problem = NO_MEMORY;
  if (arena.data && scratch.data)
    problem = run_under_guard(tensors, subject, &arena, &scratch, reply);
  block_give_back(&scratch), block_give_back(&arena);
  return problem;
}

/* ---- Timing ---- */

/* Lay out a program's arena, scratch and outputs from `start`, and return the bytes they take.
   Programs that are timed together share this memory, so none is luckier in its pages. */
static size_t place_activations(strop_session *session, char *start) {
  const strop_plan_header *plan = session->plan;
  size_t scratch_at = strop_round_up(plan->arena_bytes + STROP_SLACK, 128);
  size_t used = scratch_at + pool_threads * session->scratch_stride;
  if (start) session->arena = start, session->scratch = start + scratch_at;
  for (size_t i = plan->inputs; i < (size_t)plan->inputs + plan->outputs; i++) {
    if (session->tensor_bytes[i] > SIZE_MAX / 4 || used > SIZE_MAX / 4) return SIZE_MAX;
    if (start) session->tensors[i] = start + used;
    used += strop_round_up(session->tensor_bytes[i], 128);
  }
  return used;
}

/* Each program's part of the reply is its number of runs, its samples, and then its profile. */
static const char *read_entrants(reader *request, entrant *entrants, size_t count,
                                 timing_settings settings, message *reply) {
  double *results = (double *)reply->payload;
  size_t used = 0;
  for (entrant *e = entrants; e < entrants + count; e++) {
    e->program = take_program(request);
    strop_session *session = e->program ? e->program->session : NULL;
    if (!session || !bind_tensors(request, session, session->plan->inputs)) return MALFORMED;
    size_t values = 1 + settings.repeat + (settings.profile ? session->plan->steps : 0);
    if (values > MOST_PAYLOAD / sizeof(double) - used) return "too many samples for one request";
    memset(results + used, 0, values * sizeof(double));
    e->samples = results + used + 1;
    e->profile = settings.profile ? e->samples + settings.repeat : NULL;
    used += values;
  }
  reply->size = (uint32_t)(used * sizeof(double));
  return NULL;
}

static const char *race_in(block *activations, entrant *entrants, size_t count,
                           timing_settings settings, message *reply) {
  /* What an earlier user left could be denormal numbers, which some processors are slow on. */
  memset(activations->data, 0, activations->size);
  for (entrant *e = entrants; e < entrants + count; e++) {
    place_activations(e->program->session, activations->data);
    int32_t status = prepare_once(e->program);
    if (status) return answer_status(reply, status, e->program->session->failed_call);
  }
  race_outcome outcome = time_programs(entrants, count, pool, settings);
  if (outcome.out_of_memory) return NO_MEMORY;
  if (outcome.status) return answer_status(reply, outcome.status, outcome.call);
  for (entrant *e = entrants; e < entrants + count; e++) e->samples[-1] = (double)e->number;
  return NULL;
}

static const char *handle_time(reader *request, message *reply) {
  timing_settings settings;
  uint64_t count;
  if (!take_threads(request) || !TAKE(request, settings) || !TAKE(request, count)) return MALFORMED;
  if (count > unread(request) || settings.number < 1 || settings.repeat < 1) return MALFORMED;
  if (settings.repeat > MOST_PAYLOAD) return "too many samples for one request";
  entrant *entrants = calloc(count + 1, sizeof *entrants);
  if (!entrants) return NO_MEMORY;
  const char *problem = read_entrants(request, entrants, count, settings, reply);
  if (!problem) {
    size_t most = 0;
    for (entrant *e = entrants; e < entrants + count; e++) {
      size_t bytes = place_activations(e->program->session, NULL);
      if (bytes > most) most = bytes;
    }
    block activations = block_take(most);
    problem = NO_MEMORY;
    if (activations.data) problem = race_in(&activations, entrants, count, settings, reply);
    block_give_back(&activations);
  }
  free(entrants);
  return problem;
}

static const char *dispatch(uint16_t kind, reader *request, message *reply) {
  switch (kind) {
  case REQUEST_ALLOCATE: return handle_allocate(request);
  case REQUEST_FILL: return handle_fill(request);
  case REQUEST_WRITE: return handle_write(request);
  case REQUEST_READ: return handle_read(request, reply);
  case REQUEST_FREE: return handle_free(request);
  case REQUEST_LOAD: return handle_load(request);
  case REQUEST_RUN: return handle_run(request, reply);
  case REQUEST_COMPARE: return handle_compare(request, reply);
  case REQUEST_TIME: return handle_time(request, reply);
  default: return "unknown request";
  }
}

void worker_handle(const message *request, message *reply) {
  reader payload = {request->payload, request->payload + request->size};
  answer(reply, REPLY_DONE, "", 0);
  const char *problem = dispatch(request->kind, &payload, reply);
  if (problem) answer(reply, REPLY_REFUSED, problem, strlen(problem));
}
