// What the forward and the backward pass share: their arguments, and the order in which they take rows and steps.
//
// Shapes: B rows, T steps, F features, H units, G gates. Arrays are dense float32, in time order in either direction.
// Every field of an argument is one 8-byte word; cpu_plan.py passes them in this order.

struct Operands {
  float* kernel;            // [F, G * H]
  float* bias;              // [G * H], or null
  float* recurrent_kernel;  // [H, G * H]
  float* recurrent_bias;    // [G * H], where the last product is apart, or null
  float* input_dropout;     // [B, 1 or G, F], or null
  float* state_dropout;     // [B, G, H], or null
  float* initial[STATES];   // [B, H]
};

// What the forward pass keeps of each line, as vectors of the layer's width; cells.h says what they are. It is two arrays
// because malloc recycles none over 32 MiB, and faulting one in anew can add a tenth to a step.
struct Saved {
  static constexpr int EXTRA = STATES, STATE_VECTORS = STATES + Cell::HAS_EXTRA;
  float *sums, *states;  // null for inference

  INLINE Saved from(long line, long width) const {
    return sums ? Saved{sums + line * G * width, states + line * STATE_VECTORS * width} : *this;
  }

  INLINE Upcoming upcoming_sums(long lines, long width) const { return {sums, from(lines, width).sums}; }
};

struct Direction : Operands {
  long go_backwards, input_masks;
  Saved saved;
};

struct Layer {
  long most_threads, rows, steps, features, units, direction_count;
  float* sequences;     // [B, T, F]
  unsigned char* mask;  // [B, T]: zero where the state passes through a step unchanged, or null

  // H, padded to whole vectors. What lies in the padding never reaches a real unit.
  INLINE long width() const { return round_up(units, LANES); }
  INLINE bool is_wide() const { return G * units * (features + units) > 1 << 18; }  // weights outgrow a core's cache
  INLINE float* input(long row, long time) const { return sequences + (row * steps + time) * features; }
  INLINE bool counts(long row, long time) const { return !mask || mask[row * steps + time]; }

  INLINE float* input_dropout(const Direction& d, long row, int gate) const {
    return d.input_dropout ? d.input_dropout + (row * d.input_masks + gate % d.input_masks) * features : nullptr;
  }

  INLINE float* state_dropout(const Direction& d, long row, int gate) const {
    return d.state_dropout ? d.state_dropout + (row * G + gate) * units : nullptr;
  }
};

// How the gates' sums are cut into products. Where all gates multiply the same vectors, one product serves them, and
// only its end is padded. Otherwise each gate has its own.
struct Gates {
  int together;  // in a product
  long columns;  // of a product
  long stride;   // from one gate's sums to the next's

  INLINE static Gates of(const Layer& layer, const Direction& d) {
    const bool are_alike = !Cell::HAS_EXTRA && !d.state_dropout && d.input_masks <= 1;
    return are_alike ? Gates{G, G * layer.units, layer.units} : Gates{1, layer.units, layer.width()};
  }
};

constexpr bool HAS_LATE_GATE = Cell::EARLY_GATES < G;
constexpr long MOST_ROWS = BLOCK_ROWS;  // that one thread takes through the steps together

struct Span {
  long first, end;
};

// Which steps are computed. Masked ones are left out, so a row's step k is its k-th that counts.
struct Lengths {
  int *order, *lengths;  // the rows, longest first, and the length of each row
  int* times;            // [B, T]: of each row's steps, or null without a mask

  void lay_out(Arena& arena, const Layer& layer) {
    order = arena.take<int>(layer.rows), lengths = arena.take<int>(layer.rows);
    times = layer.mask ? arena.take<int>(layer.rows * layer.steps) : nullptr;
    longer = arena.take<int>(layer.steps + 1);
  }

  void measure(const Layer& layer) {
    const long rows = layer.rows, steps = layer.steps;
    for (long k = 0; k <= steps; ++k) longer[k] = 0;
    for (long row = 0; row < rows; ++row) {
      long length = times ? 0 : steps;
      for (long time = 0; times && time < steps; ++time)
        if (layer.counts(row, time) || !is_finite(layer.input(row, time), layer.features))
          times[row * steps + length++] = time;
      ++longer[lengths[row] = length];
    }
    for (long k = steps, above = 0; k >= 0; --k) above += longer[k], longer[k] = above - longer[k];
    for (long row = 0; row < rows; ++row) order[longer[lengths[row]]++] = row;
  }

 private:
  int* longer;

  // Keras computes a masked step and drops it, which lets a NaN or an infinity there into the gradients.
  static bool is_finite(const float* input, long features) {
    constexpr unsigned EXPONENT = 0x7f800000;
    Bits found = {};
    long at = 0;
    for (; at + LANES <= features; at += LANES) found |= (Bits)(((Bits)load(input + at) & EXPONENT) == EXPONENT);
    for (; at < features; ++at) found[0] |= !__builtin_isfinite(input[at]);
    for (int lane = 1; lane < LANES; ++lane) found[0] |= found[lane];
    return !found[0];
  }
};

// The order in which one chain takes its rows and steps.
//
// Its rows are ranked by length, longest first, so those that have a step k are the first few. A line is one step of one
// row; lines are numbered by step and then by rank.
class Schedule {
 public:
  long rows;

  // Of every `parts`-th row by length, from the `part`-th on. So the parts have about equally many lines.
  void lay_out(Arena& arena, const Layer& layer, long part, long parts) {
    first = part, stride = parts, rows = divide_up(layer.rows - part, parts), steps = layer.steps;
    order = arena.take<int>(rows), first_lines = arena.take<long>(steps + 1);
  }

  void plan(const Lengths& all, long first_line) {
    lengths = all.lengths, times = all.times;
    for (long rank = 0; rank < rows; ++rank) order[rank] = all.order[first + rank * stride];
    first_lines[0] = first_line;
    for (long k = 0, count = rows; k < steps; ++k) {
      while (count && length(count - 1) <= k) --count;
      first_lines[k + 1] = first_lines[k] + count;
    }
  }

  INLINE long row(long rank) const { return order[rank]; }
  INLINE long length(long rank) const { return lengths[order[rank]]; }
  INLINE long line(long k, long rank = 0) const { return first_lines[k] + rank; }
  INLINE long longest() const { return rows ? length(0) : 0; }

  // How many of `ranks` have a step k.
  INLINE long active(Span ranks, long k) const { return most(0, least(ranks.end, line(k + 1) - line(k)) - ranks.first); }

  // Of a row's step k. After its last, it is the time just past the end of the walk.
  INLINE long time(const Direction& d, long rank, long k) const {
    const long count = length(rank), at = d.go_backwards ? count - 1 - k : k;
    return k == count ? (d.go_backwards ? -1 : steps) : times ? times[row(rank) * steps + at] : at;
  }

  // The times whose output is the state after step k: its own, and the masked ones up to the next. k may be -1.
  INLINE Span shown(const Direction& d, long rank, long k) const {
    const long own = k >= 0 ? time(d, rank, k) : d.go_backwards ? steps - 1 : 0, next = time(d, rank, k + 1);
    return d.go_backwards ? Span{next + 1, own + 1} : Span{own, next};
  }

  // One of `parts` stretches of ranks that have about equally many lines within `span`.
  Span share(long part, long parts, Span span) const {
    return {edge(part, parts, span), part + 1 == parts ? rows : edge(part + 1, parts, span)};
  }

 private:
  long first, stride, steps, *first_lines;
  int *order, *lengths, *times;

  long edge(long part, long parts, Span span) const {
    const long wanted = (line(span.end) - line(span.first)) * part / parts;
    long rank = 0;
    for (long lines = 0; lines < wanted; ++rank) lines += least(length(rank), span.end) - span.first;
    return rank;
  }
};

// A layer's work as independent chains: its two directions, or the two halves of one direction's rows.
//
// Each half sums the weights' gradients by itself, so two cores exchange nothing until the end. A wide layer isn't
// halved: it computes much for each byte that they exchange, and a second sum would crowd the cache. The halves don't
// depend on the number of threads, since they decide the rounding.
struct Chains {
  const long parts, count;  // of each direction, and in all
  const long shares;        // into which each chain's rows are cut. Few and large ones use each weight most often.
  Schedule schedules[MOST_CHAINS];

  Chains(const Layer& layer, long threads)
      : parts(is_halved(layer) ? 2 : 1),
        count(parts * layer.direction_count),
        shares(most(1, least(threads % count ? threads : threads / count, divide_up(layer.rows, 2 * parts)))) {}

  void lay_out(Arena& arena, const Layer& layer) {
    lengths.lay_out(arena, layer);
    for (long chain = 0; chain < count; ++chain) schedules[chain].lay_out(arena, layer, chain % parts, parts);
  }

  void plan(const Layer& layer) {
    lengths.measure(layer);
    for (long chain = 0; chain < count; ++chain)
      schedules[chain].plan(lengths, chain % parts ? schedules[chain - 1].line(layer.steps) : 0);
  }

  INLINE int direction(long chain) const { return chain / parts; }
  INLINE long lines(const Layer& layer) const { return schedules[count - 1].line(layer.steps); }  // of a direction

 private:
  Lengths lengths;

  static bool is_halved(const Layer& layer) { return layer.direction_count == 1 && layer.rows >= 16 && !layer.is_wide(); }
};

// Calls `function` with stretches of `ranks` that have at most MOST_ROWS.
template <typename Function>
INLINE void in_tiles(Span ranks, Function function) {
  const long count = ranks.end - ranks.first, tiles = divide_up(count, MOST_ROWS);
  for (long tile = 0; tile < tiles; ++tile)
    function(Span{ranks.first + count * tile / tiles, ranks.first + count * (tile + 1) / tiles});
}

template <typename Job, typename Arguments>
bool run_layer(const long* words, const Pool& pool) {
  const Arguments& layer = *(const Arguments*)words;
  // A thread gets 20 microseconds of work at least: waking it takes about as long.
  const long a_line = G * layer.width() * (layer.features + layer.units + 32);
  const long worth_waking = layer.rows * layer.steps * layer.direction_count / divide_up(1000000, a_line);
  return run_job<Job>(layer, pool, most(1, least(least(pool.threads, layer.most_threads), worth_waking)));
}
