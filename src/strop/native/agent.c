/* The agent: it serves frames on its standard input and output until the input ends.

   This process runs no generated code, so it can always answer. All else is done by a worker, a
   child that lives until a program crashes it or is stopped. Messages pass between the two in
   shared memory, and a byte on a socket says whose turn it is. */
#include "agent.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_BAD_FRAME = 2 };

static struct mailbox {
  message request, reply;
} *mailbox;

static struct {
  pid_t pid; /* 0 while there is none. */
  int doorbell;
  bool busy;
  uint32_t sequence; /* Of the request that it is busy with. */
} worker;

/* Returns the signal that ended it: SIGKILL, unless it had already died. */
static int stop_worker(void) {
  if (!worker.pid) return 0;
  int status = 0;
  kill(worker.pid, SIGKILL);
  while (waitpid(worker.pid, &status, 0) < 0 && errno == EINTR) {}
  close(worker.doorbell);
  worker.pid = 0;
  worker.busy = false;
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

static _Noreturn void finish(int status) {
  stop_worker();
  exit(status);
}

static bool read_exactly(int from, void *to, size_t size) {
  for (char *at = to; size > 0;) {
    ssize_t count = read(from, at, size);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    at += count, size -= (size_t)count;
  }
  return true;
}

static bool write_exactly(int to, const void *from, size_t size) {
  for (const char *at = from; size > 0;) {
    ssize_t count = write(to, at, size);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    at += count, size -= (size_t)count;
  }
  return true;
}

static void send_frame(uint32_t sequence, uint16_t kind, const void *payload, size_t size) {
  frame_header header = {FRAME_MAGIC, PROTOCOL_VERSION, kind, sequence, (uint32_t)size};
  if (!write_exactly(STDOUT_FILENO, &header, sizeof header) ||
      !write_exactly(STDOUT_FILENO, payload, size))
    finish(EXIT_SUCCESS);
}

static void send_refusal(uint32_t sequence, const char *reason) {
  send_frame(sequence, REPLY_REFUSED, reason, strlen(reason));
}

static _Noreturn void be_worker(int doorbell, pid_t agent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != agent) _exit(EXIT_FAILURE);
  prctl(PR_SET_DUMPABLE, 0); /* Crashes are routine, and a core dump takes seconds. */
  close(STDIN_FILENO);
  close(STDOUT_FILENO);
  for (char turn; read_exactly(doorbell, &turn, 1);) {
    worker_handle(&mailbox->request, &mailbox->reply);
    if (!write_exactly(doorbell, &turn, 1)) break;
  }
  _exit(EXIT_SUCCESS);
}

static bool start_worker(void) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) return false;
  pid_t agent = getpid(), child = fork();
  if (child == 0) {
    close(ends[0]);
    be_worker(ends[1], agent);
  }
  close(ends[1]);
  if (child < 0) {
    close(ends[0]);
    return false;
  }
  worker.pid = child;
  worker.doorbell = ends[0];
  return true;
}

static void greet(uint32_t sequence) {
  struct {
    uint64_t threads;
    char processor[256];
  } greeting = {.threads = (uint64_t)strop_default_threads(STROP_MOST_THREADS)};
  strop_probe(greeting.processor, sizeof greeting.processor);
  send_frame(sequence, REPLY_DONE, &greeting, sizeof greeting.threads + strlen(greeting.processor));
}

/* After a frame that cannot be read, nobody knows where the next one starts. */
static frame_header receive_frame(void) {
  frame_header header;
  if (!read_exactly(STDIN_FILENO, &header, sizeof header)) finish(EXIT_SUCCESS);
  const char *fault = header.magic != FRAME_MAGIC          ? "this is not Strop's protocol"
                      : header.version != PROTOCOL_VERSION ? "unknown protocol version"
                      : header.size > MOST_PAYLOAD         ? "the frame is too large"
                      : header.size > 0 && worker.busy     ? "a request is in progress"
                                                           : NULL;
  if (fault) {
    send_refusal(header.sequence, fault);
    finish(EXIT_BAD_FRAME);
  }
  if (!read_exactly(STDIN_FILENO, mailbox->request.payload, header.size)) finish(EXIT_BAD_FRAME);
  return header;
}

static void take_request(void) {
  frame_header header = receive_frame();
  if (header.kind == REQUEST_HELLO) {
    greet(header.sequence);
  } else if (header.kind == REQUEST_ABORT) {
    stop_worker();
    send_frame(header.sequence, REPLY_DONE, NULL, 0);
  } else if (worker.busy) {
    send_refusal(header.sequence, "a request is in progress");
  } else if (!worker.pid && !start_worker()) {
    send_refusal(header.sequence, "cannot start a process");
  } else {
    mailbox->request.kind = header.kind;
    mailbox->request.size = header.size;
    worker.sequence = header.sequence;
    worker.busy = true;
    write_exactly(worker.doorbell, "", 1); /* If it is dead, the next poll says so. */
  }
}

static void pass_on_reply(void) {
  char turn;
  const message *reply = &mailbox->reply;
  /* A stray write in the worker can reach the mailbox, so its size is not taken on trust. */
  if (!read_exactly(worker.doorbell, &turn, 1) || reply->size > MOST_PAYLOAD) {
    int64_t signal_number = stop_worker();
    send_frame(worker.sequence, REPLY_CRASHED, &signal_number, sizeof signal_number);
    return;
  }
  worker.busy = false;
  if (reply->kind == REPLY_OVERRAN) stop_worker();
  send_frame(worker.sequence, reply->kind, reply->payload, reply->size);
}

int main(void) {
  signal(SIGPIPE, SIG_IGN);
  signal(SIGCHLD, SIG_DFL); /* An inherited SIG_IGN would hide how the worker ended. */
  mailbox = mmap(NULL, sizeof *mailbox, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (mailbox == MAP_FAILED) return EXIT_FAILURE;
  for (;;) {
    struct pollfd ends[] = {{STDIN_FILENO, POLLIN, 0}, {worker.doorbell, POLLIN, 0}};
    if (poll(ends, worker.busy ? 2 : 1, -1) < 0 && errno != EINTR) finish(EXIT_FAILURE);
    if (ends[1].revents) pass_on_reply();
    else if (ends[0].revents) take_request();
  }
}
