// A stand-in for the CUDA runtime, the driver and cuBLAS. Device memory is host memory, and nothing launches.
// It keeps the rules that a program can break without running a kernel. runtime.py turns every function that
// torch imports and this file lacks into one that does nothing.

#include <driver_types.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Settings, which runtime.py writes.
size_t card_memory;
int card_arch, card_shared;
int waits_forbidden, uploads_forbidden, pinned_uploads_allowed;

static size_t card_used;
static int forked;
static __thread cudaError_t last_error;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void note_fork(void) { forked = 1; }
__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, note_fork); }

static cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// Streams and captures

enum { MAX_WORKSPACES = 32 };
typedef struct {
  void *workspaces[MAX_WORKSPACES];
  int count;
} Graph;
typedef struct {
  enum cudaStreamCaptureStatus status;
  unsigned long long id;
  Graph *graph;
} Stream;
typedef struct {
  unsigned long long capture;  // 0 if it was recorded outside any
} Event;

static Stream *capturing;  // there is one capture at a time
static pthread_t capturer;
static unsigned long long captures;

static int is_captured(Stream *stream) { return stream && stream == capturing; }

static cudaError_t spoil(cudaError_t error) {
  capturing->status = cudaStreamCaptureStatusInvalidated;
  return fail(error);
}

static cudaError_t enqueue(Stream *stream) {
  if (forked) return fail(cudaErrorInitializationError);
  int spoilt = is_captured(stream) && stream->status == cudaStreamCaptureStatusInvalidated;
  return spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(Stream **stream) {
  *stream = calloc(1, sizeof(Stream));
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(Stream **stream) { return cudaStreamCreateWithFlags(stream); }

cudaError_t cudaStreamBeginCapture(Stream *stream) {
  if (!stream || capturing) return fail(cudaErrorIllegalState);
  *stream = (Stream){cudaStreamCaptureStatusActive, ++captures, calloc(1, sizeof(Graph))};
  capturing = stream;
  capturer = pthread_self();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(Stream *stream, Graph **graph) {
  if (!is_captured(stream)) return fail(cudaErrorIllegalState);
  cudaError_t error = enqueue(stream);
  *graph = error ? NULL : stream->graph;
  capturing = NULL;
  return error;
}

cudaError_t cudaStreamIsCapturing(Stream *stream, enum cudaStreamCaptureStatus *status) {
  *status = is_captured(stream) ? stream->status : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(Stream *stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, Graph **graph) {
  if (id && is_captured(stream)) *id = stream->id;
  if (graph && is_captured(stream)) *graph = stream->graph;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(Event **event) {
  *event = calloc(1, sizeof(Event));
  return cudaSuccess;
}
cudaError_t cudaEventRecord(Event *event, Stream *stream) {
  event->capture = is_captured(stream) ? stream->id : 0;
  return enqueue(stream);
}
cudaError_t cudaEventRecordWithFlags(Event *event, Stream *stream) { return cudaEventRecord(event, stream); }

// A real capture can spread to a second stream. None here needs to, and by accident it is a fault.
cudaError_t cudaStreamWaitEvent(Stream *stream, Event *event) {
  if (capturing && is_captured(stream) != (event->capture == capturing->id))
    return spoil(cudaErrorStreamCaptureIsolation);
  return cudaSuccess;
}

static cudaError_t wait_for(int captured_work) {
  if (captured_work) return spoil(cudaErrorStreamCaptureUnsupported);
  // Beside a capture, torch itself waits once, when it sets a generator up for the graph.
  return waits_forbidden && !capturing ? fail(cudaErrorNotPermitted) : enqueue(NULL);
}
cudaError_t cudaStreamSynchronize(Stream *stream) { return wait_for(is_captured(stream)); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for(capturing != NULL); }
cudaError_t cudaEventSynchronize(Event *event) { return wait_for(capturing && event->capture == capturing->id); }

cudaError_t cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **args, size_t shared, Stream *stream) {
  return enqueue(stream);
}

// Memory

typedef struct {
  char *start;
  size_t size;
  enum cudaMemoryType type;
} Block;

static Block *blocks;
static size_t block_count;

static Block *find(const void *address) {
  for (Block *block = blocks; block < blocks + block_count; block++)
    if ((size_t)((const char *)address - block->start) < block->size) return block;
  return NULL;
}

static enum cudaMemoryType type_of(const void *address) {
  pthread_mutex_lock(&lock);
  Block *block = find(address);
  enum cudaMemoryType type = block ? block->type : cudaMemoryTypeUnregistered;
  pthread_mutex_unlock(&lock);
  return type;
}

static void *map(void *address, size_t size, int access) {
  return mmap(address, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}

static cudaError_t allocate(void **address, size_t size, enum cudaMemoryType type) {
  size_t cost = type == cudaMemoryTypeDevice ? size : 0;
  if (forked) return fail(cudaErrorInitializationError);
  if (!size) return *address = NULL, cudaSuccess;
  if (cost && card_used + cost > card_memory) return fail(cudaErrorMemoryAllocation);
  if ((*address = map(NULL, size, PROT_READ | PROT_WRITE)) == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  pthread_mutex_lock(&lock);
  blocks = realloc(blocks, (block_count + 1) * sizeof(Block));
  blocks[block_count++] = (Block){*address, size, type};
  card_used += cost;
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}
cudaError_t cudaMalloc(void **address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void **address, size_t size) { return allocate(address, size, cudaMemoryTypeHost); }

// The addresses are never handed out again, so a graph that still uses them is caught.
cudaError_t cudaFree(void *address) {
  if (forked) return cudaSuccess;
  pthread_mutex_lock(&lock);
  Block *block = find(address);
  if (block) {
    map(block->start, block->size, PROT_NONE);
    if (block->type == cudaMemoryTypeDevice) card_used -= block->size;
    *block = blocks[--block_count];
  }
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = card_memory > card_used ? card_memory - card_used : 0;
  *total = card_memory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
  *attributes = (struct cudaPointerAttributes){.type = type_of(address)};
  return cudaSuccess;
}

// Copies within the device are left to ops.py, which can put them in a graph.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, Stream *stream) {
  int download = type_of(to) != cudaMemoryTypeDevice, upload = type_of(from) != cudaMemoryTypeDevice;
  if (forked || !(download || upload)) return enqueue(stream);
  if (pinned_uploads_allowed && !download && type_of(from) == cudaMemoryTypeHost) return enqueue(stream);
  if (is_captured(stream)) return spoil(cudaErrorStreamCaptureUnsupported);
  if (download ? waits_forbidden : uploads_forbidden) return fail(cudaErrorNotPermitted);
  memmove(to, from, size);
  return cudaSuccess;
}

// Graphs, and the workspaces of cuBLAS that they hold

static int use_workspace(Stream *stream, void *workspace) {
  if (!workspace || !is_captured(stream)) return 0;
  Graph *graph = stream->graph;
  for (int i = 0; i < graph->count; i++)
    if (graph->workspaces[i] == workspace) return 0;
  if (graph->count == MAX_WORKSPACES) abort();
  graph->workspaces[graph->count++] = workspace;
  return 0;
}

int cublasCreate_v2(Stream ***handle) {
  *handle = calloc(1, sizeof(Stream *));
  if (!capturing || !pthread_equal(capturer, pthread_self())) return 0;
  spoil(cudaErrorStreamCaptureUnsupported);  // it allocates
  return 1;
}
int cublasSetStream_v2(Stream **handle, Stream *stream) {
  *handle = stream;
  return 0;
}
int cublasSetWorkspace_v2(Stream **handle, void *workspace) { return use_workspace(*handle, workspace); }

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm,
                   void *workspace, size_t size, Stream *stream) {
  return use_workspace(stream, workspace);
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

cudaError_t cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
  *executable = graph;
  return cudaSuccess;
}

// A replay writes to its workspaces, which faults if they are gone and corrupts whatever has moved in.
cudaError_t cudaGraphLaunch(Graph *graph) {
  for (int i = 0; i < graph->count; i++) {
    if (type_of(graph->workspaces[i]) != cudaMemoryTypeDevice) return fail(cudaErrorIllegalAddress);
    memset(graph->workspaces[i], 0xff, 4096);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(Graph *graph, void *nodes, size_t *count) {
  *count = 1;
  return cudaSuccess;
}

// The card

enum { PROCESSORS = 132, THREADS = 1024, REGISTERS = 65536, VERSION = 13000 };

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "stand-in (rehearsal)",
      .major = card_arch / 10,
      .minor = card_arch % 10,
      .totalGlobalMem = card_memory,
      .multiProcessorCount = PROCESSORS,
      .warpSize = 32,
      .maxThreadsPerBlock = THREADS,
      .maxThreadsPerMultiProcessor = 2 * THREADS,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {THREADS, THREADS, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .regsPerBlock = REGISTERS,
      .regsPerMultiprocessor = REGISTERS,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = card_shared,
      .sharedMemPerMultiprocessor = card_shared,
  };
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = card_arch / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card_arch % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = PROCESSORS; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    default: *value = card_shared;  // the others that torch and CUB ask for are sizes of shared memory
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  *attributes = (struct cudaFuncAttributes){
      .ptxVersion = card_arch, .binaryVersion = card_arch, .maxThreadsPerBlock = THREADS};
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, int *found) {
  *function = NULL;
  if (found) *found = cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *active = 1;
  return 0;
}

#define ANSWER(name, type, value) \
  int name(type *answer) {        \
    *answer = value;              \
    return 0;                     \
  }
ANSWER(cudaGetDeviceCount, int, 1)
ANSWER(cudaGetDevice, int, 0)
ANSWER(cudaDriverGetVersion, int, VERSION)
ANSWER(cudaRuntimeGetVersion, int, VERSION)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cuCtxGetCurrent, void *, &lock)
