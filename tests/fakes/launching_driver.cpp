// Stands in for libcuda.so.1, so that Surefit's calls pass through the real bindings. It prints what arrives.
//
// GPUs 0 and 1 are of one kind, and GPU 2 is one with clusters. Like the driver, it refuses more than 48 KiB of shared
// memory or 8 blocks a cluster unless that was allowed on the device, and a query or default stream with no context.
// GPU 1 admits one process, and GPU 2 is nearly full.

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

namespace {
constexpr int SUCCESS = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_CONTEXT = 201;
constexpr int GPUS = 3, MOST_SHARED_BYTES = 99 * 1024, MULTIPROCESSORS = 40;
int current_context = 0, allowed_shared_bytes[GPUS] = {48 * 1024, 48 * 1024, 48 * 1024};
bool large_clusters_allowed = false;

struct Attribute {
  int id, padding;
  unsigned value[16];
};

struct Configuration {
  unsigned grid[3], block[3], shared_bytes;
  intptr_t stream;
  Attribute* attributes;
  unsigned attribute_count;
};

constexpr int COOPERATIVE = 2, CLUSTER_DIMENSION = 4, EXCLUSIVE_PROCESS = 3;
}  // namespace

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return SUCCESS;
}

int cuInit(unsigned) { return SUCCESS; }
int cuGetExportTable() { return INVALID_VALUE; }  // NVRTC asks any driver that it finds
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, ordinal < GPUS ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Fake GPU"), SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 8: return *value = 48 * 1024, SUCCESS;
    case 12: return *value = 64 * 1024, SUCCESS;
    case 16: return *value = MULTIPROCESSORS, SUCCESS;
    case 20: return *value = device == 1 ? EXCLUSIVE_PROCESS : 0, SUCCESS;
    case 75: return *value = device < 2 ? 8 : 9, SUCCESS;
    case 76: return *value = device < 2 ? 6 : 0, SUCCESS;
    case 95: return *value = 1, SUCCESS;
    case 97: return *value = MOST_SHARED_BYTES, SUCCESS;
    default: return INVALID_VALUE;
  }
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, SUCCESS; }
int cuCtxPushCurrent(intptr_t next) { return current_context ? INVALID_CONTEXT : (current_context = next, SUCCESS); }
int cuCtxPopCurrent(intptr_t* context) { return *context = current_context, current_context = 0, SUCCESS; }

int cuMemGetInfo(size_t* free, size_t* total) {
  *total = 8ul << 30, *free = current_context == 3 ? 300 << 20 : *total / 4;
  return current_context ? SUCCESS : INVALID_CONTEXT;
}

int cuLibraryLoadData(intptr_t* library, const char* image) {
  return *library = 1, memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

int cuLibraryGetKernel(char** kernel, intptr_t, const char* name) { return *kernel = strdup(name), SUCCESS; }

int cuKernelSetAttribute(int attribute, int value, char*, int device) {
  if (attribute == 14) return large_clusters_allowed = value, SUCCESS;
  if (attribute != 8 || value > MOST_SHARED_BYTES) return INVALID_VALUE;
  return allowed_shared_bytes[device] = value, SUCCESS;
}

int cuKernelGetFunction(char** function, char* kernel) {
  return *function = kernel, current_context ? SUCCESS : INVALID_CONTEXT;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, char*, int threads, size_t) {
  return *blocks = threads <= 1024, current_context ? SUCCESS : INVALID_CONTEXT;
}

// The multiprocessors lie in two groups of 20, and a cluster stays within one.
int cuOccupancyMaxActiveClusters(int* clusters, char*, const Configuration* launch) {
  if (current_context != 3) return INVALID_CONTEXT;
  if (launch->attribute_count != 1 || launch->attributes->id != CLUSTER_DIMENSION) return INVALID_VALUE;
  const unsigned size = launch->attributes->value[0];
  if (size > 8 && !large_clusters_allowed) return INVALID_VALUE;
  return *clusters = launch->block[0] <= 1024 ? 20 / size * 2 : 0, SUCCESS;
}

// A stream's number is its context's, which is one more than its device's.
int cuLaunchKernelEx(const Configuration* launch, char* kernel, uint64_t** parameters, void** extra) {
  const int context = launch->stream ? launch->stream : current_context;
  if (!context) return INVALID_CONTEXT;
  if (extra || (int)launch->shared_bytes > allowed_shared_bytes[context - 1]) return INVALID_VALUE;
  const unsigned *grid = launch->grid, *block = launch->block;
  printf("%s<<<(%u, %u, %u), (%u, %u, %u), %u>>>(%lx, %lx) on %d", kernel, grid[0], grid[1], grid[2], block[0],
         block[1], block[2], launch->shared_bytes, parameters[0][0], parameters[0][1], context - 1);
  for (const Attribute* at = launch->attributes; at < launch->attributes + launch->attribute_count; ++at) {
    if (at->id == COOPERATIVE && at->value[0]) printf(", cooperative");
    if (at->id == CLUSTER_DIMENSION) printf(", in clusters of (%u, %u, %u)", at->value[0], at->value[1], at->value[2]);
  }
  return puts(""), fflush(stdout);
}
}
