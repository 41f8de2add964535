// Makes a kernel callable by XLA, on XLA's threads and with no Python. bridges/xla_ffi.py does so for GPUs, and
// bridges/xla_ffi.py describes the words.
//
// The structs are the leading fields of those in xla/ffi/api/c_api.h, which are the same in API 0.1 to 0.4.

namespace xla {

constexpr int NEWEST_KNOWN_MINOR = 4, METADATA_QUERY = 1, RESOURCE_EXHAUSTED = 8, MOST_WORDS = 128, WORDS_A_BUFFER = 8;

struct Version { long size; void* extension; int major, minor; };
struct Metadata { long size; Version version; unsigned traits; };
struct Extension { long size; int type; void* next; Metadata* metadata; };
struct Buffer { long size; void* extension; int dtype; void* data; long rank; long* dimensions; };
struct Buffers { long size; void* extension; long count; void* types; Buffer** buffers; };
struct Integers { int dtype; long count; long* values; };
struct Attributes { long size; void* extension; long count; void *types, *names; Integers** values; };
struct ErrorRequest { long size; void* extension; const char* message; int code; };
struct ErrorRelease { long size; void* extension; void* error; };
struct ScheduleRequest { long size; void *extension, *context; Work work; void* data; };
struct ThreadsRequest { long size; void *extension, *context; long* threads; };

struct Api {
  long size;
  void* extension;
  Version version;
  void* internal;
  void* (*create_error)(ErrorRequest*);
  void* read_error;
  void (*destroy_error)(ErrorRelease*);
  void* others[8];
  void* (*schedule)(ScheduleRequest*);
  void* (*count_threads)(ThreadsRequest*);

  bool succeeded(void* error) const {
    ErrorRelease release = {sizeof release, nullptr, error};
    if (error) destroy_error(&release);
    return !error;
  }
};

struct CallFrame {
  long size;
  Extension* extension;
  Api* api;
  void* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

struct IntraOpPool : Pool {
  const CallFrame* frame;

  explicit IntraOpPool(const CallFrame* frame) : Pool{1, nullptr, schedule_on_xla}, frame(frame) {
    ThreadsRequest request = {sizeof request, nullptr, frame->context, &threads};
    if (!frame->api->succeeded(frame->api->count_threads(&request))) threads = 1;  // this program has no pool
  }

  static bool schedule_on_xla(const Pool* pool, Work work, void* data) {
    const CallFrame* const frame = ((const IntraOpPool*)pool)->frame;
    ScheduleRequest request = {sizeof request, nullptr, frame->context, work, data};
    return frame->api->succeeded(frame->api->schedule(&request));
  }
};

inline void* handle(const CallFrame* frame, bool (*kernel)(const long*, const Pool*)) {
  if (frame->extension && frame->extension->type == METADATA_QUERY) {
    const int minor = frame->api ? least(frame->api->version.minor, NEWEST_KNOWN_MINOR) : 1;  // 0.1 asks with no API
    frame->extension->metadata->version = {sizeof(Version), nullptr, 0, minor};
    frame->extension->metadata->traits = 0;
    return nullptr;
  }
  const Integers& given = *frame->attributes.values[0];
  long words[MOST_WORDS];
  for (long at = 0; at < least(given.count, MOST_WORDS); ++at) {
    if ((words[at] = given.values[at]) >= 0) continue;
    const long index = ~words[at] / WORDS_A_BUFFER, part = ~words[at] % WORDS_A_BUFFER, operands = frame->operands.count;
    const Buffer& buffer = index < operands ? *frame->operands.buffers[index] : *frame->results.buffers[index - operands];
    words[at] = part ? buffer.dimensions[part - 1] : (long)buffer.data;
  }
  const IntraOpPool pool(frame);
  if (kernel(words, &pool)) return nullptr;
  ErrorRequest request = {sizeof request, nullptr, "Surefit's kernel ran out of host memory", RESOURCE_EXHAUSTED};
  return frame->api->create_error(&request);
}

}  // namespace xla

#define EXPORT extern "C" __attribute__((visibility("default")))
#define EXPORT_TO_XLA(kernel) \
  EXPORT void* xla_##kernel(const xla::CallFrame* frame) { return xla::handle(frame, kernel); }
