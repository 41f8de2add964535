// Keeps the threads of one call on different cores.
//
// When the cores have been busy, Linux stops looking for an idle one: it wakes a thread where it last ran, even behind
// the thread that woke it. The two then take turns for milliseconds, while another core has nothing to do.

extern "C" long read(int, void*, unsigned long);
extern "C" int open(const char*, int, ...), close(int), sscanf(const char*, const char*, ...);
extern "C" int sched_yield(), sched_getcpu();
extern "C" int sched_getaffinity(int, unsigned long, void*), sched_setaffinity(int, unsigned long, const void*);

// A set of cores, laid out as a cpu_set_t.
class Cores {
 public:
  // Adds this thread's core. If it is there already, the thread first moves to a core that isn't.
  void claim() {
    if (add_own()) return;
    const Cores allowed = Cores::allowed();
    if (!allowed.has_an_idle_one()) return;
    Cores others = allowed;
    for (int at = 0; at < WORDS; ++at) others.words[at] &= ~__atomic_load_n(&words[at], __ATOMIC_RELAXED);
    if (sched_setaffinity(0, sizeof others, &others)) return;
    sched_setaffinity(0, sizeof allowed, &allowed);  // the thread is the framework's, so it isn't left pinned
    add_own();
  }

  // Lets a thread that waits behind this one run, and so move. On a busy machine the turn would go to another program.
  static void yield_if_one_is_idle() {
    if (allowed().has_an_idle_one()) sched_yield();
  }

 private:
  static constexpr int WORDS = 16;
  unsigned long words[WORDS] = {};

  // False if it was there.
  bool add_own() {
    const unsigned core = sched_getcpu();
    const unsigned long bit = 1ul << core % 64;
    return core >= 64 * WORDS || !(__atomic_fetch_or(&words[core / 64], bit, __ATOMIC_RELAXED) & bit);
  }

  static Cores allowed() {
    Cores cores;
    sched_getaffinity(0, sizeof cores, &cores);
    return cores;
  }

  // Whether one of these is idle, given that two threads share another. The count is of the whole machine.
  bool has_an_idle_one() const {
    constexpr int READ_AND_CLOSE_ON_EXEC = 02000000;
    const int file = open("/proc/loadavg", READ_AND_CLOSE_ON_EXEC);
    if (file < 0) return false;
    char text[64] = {};
    int runnable = 0, count = 0;
    read(file, text, sizeof text - 1), close(file);
    sscanf(text, "%*s %*s %*s %d", &runnable);
    for (unsigned long word : words)
      for (; word; word &= word - 1) ++count;
    return 2 <= runnable && runnable <= count;
  }
};
