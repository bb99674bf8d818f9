// Sharing a call's items among XLA's threads, and XLA's entry points. A kernel supplies `run`.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "xla/ffi/api/c_api.h"

// Memory is kept from call to call, since fresh pages cost more than a small structure's arithmetic.
typedef struct { size_t size; char bytes[] ALIGNED; } Memory;

static Memory* at_least(Memory* memory, size_t size) {
  if (memory && memory->size >= size) return memory;
  free(memory);
  size = (size + size / 4 + 63) / 64 * 64;
  if ((memory = aligned_alloc(64, sizeof *memory + size))) memory->size = size;
  return memory;
}

static pthread_key_t thread_key;
__attribute__((constructor)) static void create_key(void) { pthread_key_create(&thread_key, free); }

static char* thread_memory(size_t size) {
  Memory* own = at_least(pthread_getspecific(thread_key), size);
  pthread_setspecific(thread_key, own);
  return own ? own->bytes : NULL;
}

// What a whole call shares is kept once, because any of XLA's threads may make the next call.
static _Atomic(Memory*) spare;
static Memory* borrow(size_t size) { return at_least(atomic_exchange(&spare, NULL), size); }
static void give_back(Memory* memory) { free(atomic_exchange(&spare, memory)); }

INLINE void* carve(char* base, size_t* used, size_t size) {
  size_t offset = *used;
  *used += (size + 63) / 64 * 64;
  return base ? base + offset : NULL;
}

// The first member of a kernel's job. A job lives on the heap, because a helper may start after the call has returned.
typedef struct Team {
  void (*do_item)(struct Team*, long item);
  long items;
  atomic_long next, done;
  atomic_int holders, failed;
} Team;

// Items are claimed in order, so those waited for are already running on some thread: this cannot deadlock.
static void wait_for(Team* team, long items) {
  while (team->done < items) sched_yield();
}

static void work(Team* team) {
  for (long item; (item = team->next++) < team->items; team->done++) team->do_item(team, item);
}

static void release(Team* team) {
  if (--team->holders == 0) free(team);
}

static void help(void* team) {
  work(team);
  release(team);
}

static int succeeded(XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, NULL, error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return !error;
}

static long pool_size(XLA_FFI_CallFrame* frame) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, NULL, frame->ctx, &threads};
  return succeeded(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? threads : 1;
}

// Runs every item on this thread and threads - 1 helpers, and gives up the job. Returns whether all went well.
static int share_out(XLA_FFI_CallFrame* frame, Team* team, long threads) {
  XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, NULL, frame->ctx, help, team};
  team->holders = threads;
  for (long k = 1; k < threads; k++)
    if (!succeeded(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&args))) team->holders--;
  work(team);
  wait_for(team, team->items);
  int ok = !team->failed;
  release(team);
  return ok;
}

// XLA maps a large step's working memory anew at every step, and small pages then cost more than the arithmetic.
static void prefer_huge_pages(const XLA_FFI_CallFrame* frame) {
#ifdef MADV_HUGEPAGE
  enum { PAGE = 1 << 21 };
  // The results lie in that memory, so all that is between them does too.
  uintptr_t start = UINTPTR_MAX, end = 0, total = 0;
  for (long k = 0; k < frame->rets.size; k++) {
    const XLA_FFI_Buffer* result = frame->rets.rets[k];
    uintptr_t size = sizeof(real), first = (uintptr_t)result->data / PAGE * PAGE;
    for (int axis = 0; axis < result->rank; axis++) size *= result->dims[axis];
    if (size >= PAGE / 8) start = MIN(start, first), end = MAX(end, (uintptr_t)result->data + size), total += size;
  }
  if (total >= PAGE) madvise((void*)start, (end - start + PAGE - 1) / PAGE * PAGE, MADV_HUGEPAGE);
#endif
}

// The task is 0 forward and 1 backward, unless a kernel has entry points of its own. Returns 0 if memory ran out.
static int run(XLA_FFI_CallFrame* frame, intptr_t task);

static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, intptr_t task) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Api_Version version = {XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = version;
    metadata->traits = 0;
    return NULL;
  }
  XLA_FFI_Error_Create_Args args = {
      XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, "no memory for a kernel", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return run(frame, task) ? NULL : frame->api->XLA_FFI_Error_Create(&args);
}

XLA_FFI_Error* forward(XLA_FFI_CallFrame* frame) { return handle(frame, 0); }
XLA_FFI_Error* backward(XLA_FFI_CallFrame* frame) { return handle(frame, 1); }

#define NEXT(buffers) (*buffers++)->data
