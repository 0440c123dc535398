/* The agent's frames. device/protocol.py is the other side; docs/formats.md describes them. */
#ifndef STROP_PROTOCOL_H
#define STROP_PROTOCOL_H

#include <stdint.h>

enum { FRAME_MAGIC = 0x50525453 /* "STRP" */, PROTOCOL_VERSION = 1, MOST_PAYLOAD = 4 << 20 };

enum {
  REQUEST_HELLO = 1,
  REQUEST_ABORT,
  REQUEST_ALLOCATE,
  REQUEST_FILL,
  REQUEST_WRITE,
  REQUEST_READ,
  REQUEST_FREE,
  REQUEST_LOAD,
  REQUEST_RUN,
  REQUEST_COMPARE,
  REQUEST_TIME,
};

enum { REPLY_DONE = 128, REPLY_REFUSED, REPLY_STATUS, REPLY_CRASHED, REPLY_OVERRAN };

typedef struct {
  uint32_t magic;
  uint16_t version, kind;
  uint32_t sequence, size;
} frame_header;

typedef struct {
  uint16_t kind;
  uint32_t size;
  _Alignas(64) char payload[MOST_PAYLOAD];
} message;

#endif
