// Runs a kernel's tasks on the framework's own threads, and gives it scratch memory. Surefit starts no thread.

extern "C" void *malloc(unsigned long), free(void*);
extern "C" int madvise(void*, unsigned long, int);

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long divide_up(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return divide_up(a, b) * b; }

using Work = void (*)(void*);

// The threads that a call may use. It has one of the two functions, or with a single thread neither.
struct Pool {
  long threads;
  void (*parallel)(Work, void*, unsigned threads, unsigned flags);  // OpenMP's GOMP_parallel
  bool (*schedule)(const Pool*, Work, void*);  // false if no thread will come; otherwise one does, however late
};

// Asks for huge pages. Frameworks map a large array anew in each step, and faulting it in can take as long as the step.
INLINE void prefer_huge_pages(void* array, long bytes) {
  constexpr long HUGE_PAGE = 2 << 20, MADV_HUGEPAGE = 14;
  const long first = round_up((long)array, HUGE_PAGE), end = ((long)array + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (array && first < end) madvise((void*)first, end - first, MADV_HUGEPAGE);
}

// Hands out pieces of one block. Without a block it only adds up their sizes.
struct Arena {
  static constexpr long CACHE_LINE = 64;
  long start = 0, used = 0;

  template <typename T = float>
  T* take(long count) {
    const long at = used;
    used += round_up(count * sizeof(T), CACHE_LINE);
    return (T*)(start + at);
  }
};

// A block of scratch memory. A few are kept for later calls, since fresh pages cost more than a small kernel does.
class Scratch {
 public:
  explicit Scratch(long bytes) {
    for (long*& spare : spares)
      if ((block = __atomic_exchange_n(&spare, nullptr, __ATOMIC_ACQ_REL))) break;
    if (block && *block >= bytes) return;
    free(block);
    if ((block = (long*)malloc(bytes + 2 * Arena::CACHE_LINE))) *block = bytes;
    prefer_huge_pages(block, bytes);
  }

  ~Scratch() {
    for (long*& spare : spares)
      if (block) block = __atomic_exchange_n(&spare, block, __ATOMIC_ACQ_REL);
    free(block);
  }

  Arena arena() const { return {block ? round_up((long)(block + 1), Arena::CACHE_LINE) : 0}; }

 private:
  static inline long* spares[4];
  long* block;  // it starts with its size
};

// Tasks that threads draw in order.
struct Counter {
  long total, drawn, done;
  char padding[2 * Arena::CACHE_LINE];  // another core counts on the next one

  template <typename Function>
  INLINE void draw(Function run) {
    for (long task; (task = __atomic_fetch_add(&drawn, 1, __ATOMIC_RELAXED)) < total;) {
      run(task);
      __atomic_add_fetch(&done, 1, __ATOMIC_RELEASE);
    }
  }

  void await(long tasks) const {
    constexpr int SPINS = 4000;  // after them, the thread that is awaited may need this core
    for (int spins = 0; __atomic_load_n(&done, __ATOMIC_ACQUIRE) < tasks;) spins < SPINS ? ++spins : sched_yield();
  }
};

constexpr int MOST_CHAINS = 2;

// A job has opening tasks, then chains that are independent of each other, and then closing tasks. A chain is a row of
// phases, and a phase is some tasks that may run at once:
//
//   long opening_tasks(), chain_count(), phases(chain), tasks(chain, phase), closing_tasks()
//   void open(task), close(task)
//   void run(chain, phase, task, worker)   `worker` is below the number of threads, and is this thread's alone
//
// A thread keeps to one chain until all its tasks are drawn, so that their data stays in that core's caches. A task
// waits only for tasks that are running, so any number of threads will finish.
template <typename Job>
class Queue {
 public:
  static bool run(Job& job, const Pool& pool, long threads) {
    Queue* const queue = (Queue*)malloc(sizeof(Queue));  // a thread may come when the call has returned
    if (!queue) return false;
    *queue = {};
    queue->job = &job, queue->holders = 1;
    queue->opening.total = job.opening_tasks(), queue->closing.total = job.closing_tasks();
    for (long chain = 0; chain < job.chain_count(); ++chain)
      for (long phase = 0; phase < job.phases(chain); ++phase) queue->chains[chain].total += job.tasks(chain, phase);
    if (pool.parallel && threads > 1) pool.parallel(join, queue, threads, 0);
    else queue->lead(pool, threads);
    queue->await_chains();
    queue->closing.await(queue->closing.total);
    queue->leave();
    return true;
  }

 private:
  Counter opening, chains[MOST_CHAINS], closing;
  Job* job;
  long workers, holders;
  Cores cores;

  void lead(const Pool& pool, long threads) {
    long called = workers = 1;
    cores.claim();
    for (long helper = 1; helper < threads; ++helper) {
      __atomic_add_fetch(&holders, 1, __ATOMIC_RELAXED);
      if (pool.schedule(&pool, help, this)) ++called;
      else __atomic_sub_fetch(&holders, 1, __ATOMIC_RELAXED);
    }
    work(0, called);
  }

  static void help(void* pointer) {
    Queue& queue = *(Queue*)pointer;
    bool is_in_time = false;
    for (const Counter& chain : queue.chains) is_in_time |= __atomic_load_n(&chain.drawn, __ATOMIC_RELAXED) < chain.total;
    if (is_in_time) queue.cores.claim();
    join(pointer);
    queue.leave();
  }

  static void join(void* pointer) {
    Queue& queue = *(Queue*)pointer;
    queue.work(__atomic_fetch_add(&queue.workers, 1, __ATOMIC_RELAXED), 0);
  }

  // `called` is how many workers this thread expects, if it has woken them.
  void work(long worker, long called) {
    const FlushDenormals flushing;
    opening.draw([&](long task) { job->open(task); });
    if (__atomic_load_n(&workers, __ATOMIC_RELAXED) < called) Cores::yield_if_one_is_idle();
    for (long turn = 0; turn < MOST_CHAINS; ++turn) {
      const long chain = (worker + turn) % MOST_CHAINS;
      long phase = -1, first = 0, end = 0;
      chains[chain].draw([&](long task) {
        while (task >= end) first = end, end += job->tasks(chain, ++phase);
        opening.await(opening.total);
        chains[chain].await(first);
        job->run(chain, phase, task - first, worker);
      });
    }
    closing.draw([&](long task) { await_chains(), job->close(task); });
  }

  void await_chains() const {
    opening.await(opening.total);
    for (const Counter& chain : chains) chain.await(chain.total);
  }

  void leave() {
    if (!__atomic_sub_fetch(&holders, 1, __ATOMIC_ACQ_REL)) free(this);
  }
};

// Runs `Job(arguments, threads)`, which also has `lay_out(Arena&)` and then `plan()`. False if memory has run out.
template <typename Job, typename Arguments>
bool run_job(const Arguments& arguments, const Pool& pool, long threads) {
  Job job(arguments, threads);
  Arena sizes;
  job.lay_out(sizes);
  const Scratch scratch(sizes.used);
  Arena arena = scratch.arena();
  if (!arena.start) return false;
  job.lay_out(arena);
  job.plan();
  return Queue<Job>::run(job, pool, threads);
}
